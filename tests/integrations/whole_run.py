"""A whole training state on four ranks, killed, preempted and resumed.

`python -m tests.integrations.whole_run LAYOUT... [--s3] [--torchrun]`
"""

import argparse
import json
import os
import signal
import sys
import tempfile
from contextlib import ExitStack, suppress

import pytest
import torch
import torch._dynamo  # which each rank's optimizer would import
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import asynctensor as at
from asynctensor.integrations.dcp import Checkpointer
from tests.integrations import forked
from tests.support import ROOT, end_rank, torchrun

LAST_STEP = 7


class Loader:
    def __init__(self, replica):
        self.position = 1000 * replica

    def __iter__(self):
        while True:
            self.position += 1
            yield torch.randn(4, 7, generator=torch.Generator().manual_seed(self.position))

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Average:
    """It has no tensors until its first update."""

    def __init__(self):
        self.weights = {}

    def update(self, model):
        for name, weight in model.state_dict().items():
            self.weights[name] = self.weights.get(name, weight) * 0.9 + weight * 0.1

    def state_dict(self):
        return self.weights

    def load_state_dict(self, state):
        self.weights = state


def build(layout):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(7, 20), torch.nn.Linear(20, 5), torch.nn.Dropout(0.3))
    model.unused = torch.nn.Parameter(torch.ones(2))  # it gets no moments, and some ranks get none of it
    if layout == "fsdp":
        fully_shard(model)
    else:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
        if layout == "tp":
            parallelize_module(model, mesh["inner"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        fully_shard(model, mesh=mesh["outer"] if layout == "tp" else mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    replica = dist.get_rank() // 2 if layout == "tp" else dist.get_rank()  # parallel ranks must see the same
    torch.manual_seed(1 + replica)
    return {
        "model": model,
        "optimizer": optimizer,
        "extras": {"scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 6]), "average": Average()},
        "data": at.prefetch(Loader(replica), "cpu"),
        "random": torch.default_generator,
    }


def whole(state):
    moments = state["optimizer"].state_dict()["state"]
    tensors = [*state["model"].state_dict().values(), *state["extras"]["average"].weights.values()]
    tensors += [tensor for entry in moments.values() for tensor in entry.values()]
    gathered = [each.full_tensor() if isinstance(each, DTensor) else each for each in tensors]
    return [each.tolist() for each in gathered], list(moments), state["optimizer"].param_groups[0]["lr"]


def record(state, file):
    with open(f"{file}.{dist.get_rank()}", "w") as opened:
        json.dump([whole(state), torch.rand(3).tolist(), state["data"].state_dict()], opened)


def recorded(file, rank):
    with open(f"{file}.{rank}") as opened:
        return json.load(opened)


def train(layout, root, options, file, fate):
    state = build(layout)
    model, optimizer = state["model"], state["optimizer"]
    stopping = []
    signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
    with Checkpointer(root, keep=2, storage_options=options) as ckpt:
        done = 0
        with suppress(at.NoCheckpoint):
            done, _ = ckpt.restore(out=state).result()
        assert done in {"preempted": (2, 4), "resumed": (5,)}.get(fate, (0,))
        for step, batch in zip(range(done + 1, LAST_STEP + 1), state["data"], strict=False):
            optimizer.zero_grad()
            model(batch).square().sum().backward()
            optimizer.step()
            state["extras"]["scheduler"].step()
            state["extras"]["average"].update(model)
            if (fate, step, dist.get_rank()) == ("preempted", 5, 2):
                signal.raise_signal(signal.SIGTERM)
            stop = torch.tensor(len(stopping))
            dist.all_reduce(stop)
            if stop or step % 2 == 0 or step == LAST_STEP:
                ckpt.save(step, state, changed_by=optimizer).result()
            if (fate, step) == ("killed", 4):
                os.kill(os.getpid(), signal.SIGKILL)
            if stop:
                break
        record(state, file)
    dist.destroy_process_group()


def resize(_, root, options, file, fate):
    state = build("fsdp")
    with Checkpointer(root, storage_options=options) as ckpt:
        with pytest.raises(at.MismatchError, match=r"4 ranks.* 3, .*'data.position', 'random'.*per_rank"):
            ckpt.restore(out=state).result()
        assert not state["optimizer"].state
        assert ckpt.restore(out=state, per_rank="first").result()[0] == LAST_STEP
    record(state, file)
    state["model"](torch.ones(2, 7)).sum().backward()
    state["optimizer"].step()
    state["extras"]["average"].update(state["model"])
    dist.destroy_process_group()


def check(arguments, layout):
    def launch(fate, root="run", ranks=4):
        call = [layout, f"{arguments.root}/{layout}-{root}", arguments.options, file(fate), fate]
        if not arguments.torchrun:
            return forked.run(ranks, resize if fate == "resized" else train, *call)
        os.chdir(ROOT)
        try:
            torchrun(ranks, "--module", "tests.integrations.whole_run", json.dumps(call))
        except AssertionError:
            if fate != "killed":
                raise
            return {-signal.SIGKILL}
        return {0}

    def file(fate):
        return f"{arguments.folder}/{layout}.{fate}"

    assert launch("unbroken", "unbroken") == {0}
    assert -signal.SIGKILL in launch("killed")
    assert launch("preempted") == launch("resumed") == launch("resized", ranks=3) == {0}
    ends = [recorded(file("unbroken"), rank) for rank in range(4)]
    assert ends[0][1] != ends[2][1]
    assert [recorded(file("resumed"), rank) for rank in range(4)] == ends
    assert [recorded(file("resized"), rank) for rank in range(3)] == [ends[0]] * 3


if __name__ == "__main__" and "RANK" in os.environ:
    call = json.loads(sys.argv[1])
    dist.init_process_group("gloo")
    (resize if call[-1] == "resized" else train)(*call)
    end_rank()
elif __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("layouts", nargs="+", choices=["fsdp", "hsdp", "tp"])
    parser.add_argument("--s3", action="store_true")
    parser.add_argument("--torchrun", action="store_true")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        arguments.root = arguments.folder = stack.enter_context(tempfile.TemporaryDirectory())
        arguments.options = None
        if arguments.s3:
            from tests.stores.servers import s3_server

            server = stack.enter_context(s3_server())
            arguments.root, arguments.options = server.new_bucket(), server.options
        for layout in arguments.layouts:
            check(arguments, layout)
