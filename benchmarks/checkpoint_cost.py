"""The training time that a checkpoint takes: `python -m benchmarks.checkpoint_cost [lost] [whole_run]`.

In `lost`, the trainer has one thread and makes many tiny calls of PyTorch, as one that launches kernels does. Its
optimizer steps every quarter of a second. What is lost is the time from the call to the commit, less the CPU time that
training got, so a busy memory bus is not counted. It draws its figures in `build/checkpoint-cost.png`.

`whole_run` trains distilgpt2's architecture and counts the steps a second, which leaves nothing out.
"""

import importlib.util
import itertools
import os
import statistics
import time
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import asynctensor as at
from benchmarks.measure import GIB, in_turns, run_parts, target
from benchmarks.peers import check_equal

CHART = Path("build/checkpoint-cost.png")
DEFERRING, COPYING, PLAIN = "asynctensor, changed_by", "asynctensor, without it", "a plain save of other tensors"
STEP_SECONDS = 0.25


class Ours:
    """A contender's `save` gives something with `done` and `result`, for the commit. A step runs inside `stepping`."""

    stepping = nullcontext

    def __init__(self, folder, optimizer, *, defers=True):
        self.checkpoints = at.Checkpointer(folder, keep=1)
        self.changed_by = optimizer if defers else None

    def save(self, step, state):
        return self.checkpoints.save(step, state, changed_by=self.changed_by).result()

    def close(self):
        with self.checkpoints:
            pass


class PlainSave:
    stepping = nullcontext

    def __init__(self, folder, optimizer, others):
        folder.mkdir()
        self.path, self.others = folder / "others.safetensors", others

    def save(self, step, state):
        return at.save(self.others, self.path)

    def close(self):
        pass


class Dcp:
    """With a stager that reuses its memory and copies beside training, and a step that waits for it."""

    def __init__(self, folder, optimizer, *, kind):
        on_gpu = optimizer.param_groups[0]["params"][0].is_cuda
        self.folder, self.kind, self.saving = folder, AsyncCheckpointerType(kind), None
        self.stager = DefaultStager(StagingOptions(on_gpu, kind == "process", True, on_gpu))

    def save(self, step, state):
        if self.saving is not None:
            self.saving.upload_completion.result()
        self.saving = dcp.async_save(
            state, checkpoint_id=self.folder, async_checkpointer_type=self.kind, async_stager=self.stager
        )
        return self.saving.upload_completion

    @contextmanager
    def stepping(self):
        if self.saving is not None:
            self.saving.staging_completion.result()
        yield

    def close(self):
        self.stager.close()


class TorchCheckpointing:
    """It neither syncs nor hashes."""

    def __init__(self, folder, optimizer):
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        storage = LocalFileSystemStorageConfig(use_direct_io=False)
        self.manager = CheckpointManager(CheckpointManager.Config(storage_config=storage))
        self.folder, self.stepping, self.close = folder, self.manager.lock, self.manager.close

    def save(self, step, state):
        return self.manager.save(f"{self.folder}/{step}", {"model": state})


def contenders():
    found = {DEFERRING: Ours, COPYING: partial(Ours, defers=False)}
    if torch.__version__ >= "2.13":  # before that, DCP's stager fails on its second use
        found["dcp.async_save, thread"] = partial(Dcp, kind="thread")
        found["dcp.async_save, process"] = partial(Dcp, kind="process")
    if importlib.util.find_spec("torch_checkpointing"):
        found["torch-checkpointing"] = TorchCheckpointing
    return found


@contextmanager
def group_of_one():
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


class Cost(NamedTuple):
    """In milliseconds."""

    call: float
    commit: float
    lost: float
    lost_after_call: float

    def __str__(self):
        return f"lost {self.lost:.0f} ms; the call {self.call:.1f} ms; until the commit {self.commit:.0f} ms"


def cost_of(make, folder, state, rounds):
    """The medians, without the first save, which allocates."""
    optimizer = torch.optim.SGD([torch.nn.Parameter(tensor) for tensor in state.values()])
    tiny = torch.ones(16, device=next(iter(state.values())).device)
    costs = []
    with closing(make(folder, optimizer)) as saver:
        for step in range(1 + rounds):
            start = time.perf_counter()
            pending = saver.save(step, state)
            call = time.perf_counter() - start
            trained = 0.0
            while not pending.done():
                due, cpu = time.perf_counter() + STEP_SECONDS, time.thread_time()
                while time.perf_counter() < due and not pending.done():
                    for _ in range(100):
                        tiny.add_(1)
                trained += time.thread_time() - cpu
                with saver.stepping():
                    optimizer.step()  # there are no gradients, so this only marks the moment
                if tiny.is_cuda:  # a wait of the stream is lost too
                    torch.cuda.current_stream().synchronize()
            total = time.perf_counter() - start
            pending.result()
            costs.append([1e3 * each for each in (call, total, total - trained, total - trained - call)])
        if isinstance(saver, Ours):
            restored = saver.checkpoints.restore(place=tiny.device).result()[1]
            check_equal("the checkpoint", restored, state)
    return Cost(*map(statistics.median, zip(*costs[1:], strict=True)))


def draw(costs):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 2.4), layout="constrained")
    axes = figure.subplots()
    names = sorted(costs, key=lambda name: -costs[name].lost)
    colors = ["tab:blue" if name.startswith("asynctensor") else "darkgray" for name in names]
    axes.bar_label(axes.barh(names, [costs[name].lost for name in names], color=colors), fmt="%.0f", padding=3)
    axes.set(title="Training lost to a checkpoint of 1 GiB", xlabel="milliseconds")
    axes.margins(x=0.1)
    CHART.parent.mkdir(exist_ok=True)
    figure.savefig(CHART, dpi=100)


def lost(folder):
    torch.set_num_threads(1)
    state = {f"layer{index}.weight": torch.randn(1 << 19) for index in range(512)}
    others = {name: tensor.clone() for name, tensor in state.items()}
    costs = {}
    with group_of_one():
        for position, (name, make) in enumerate({PLAIN: partial(PlainSave, others=others), **contenders()}.items()):
            costs[name] = cost_of(make, folder / str(position), state, rounds=9 if "async_save" not in name else 5)
            print(f"  {name:32}{costs[name]}", flush=True)
    plain = costs.pop(PLAIN)
    draw(costs)
    best_peer = min(cost.lost for name, cost in costs.items() if name not in (DEFERRING, COPYING))
    target("lost with changed_by, over the best peer", costs[DEFERRING].lost / best_peer, at_most=0.1)
    target("the call with changed_by", costs[DEFERRING].call, at_most=4, unit=" ms")
    target("lost after the call, without it", costs[COPYING].lost_after_call, at_most=15, unit=" ms")
    target("lost to a plain save", plain.lost, at_most=40, unit=" ms")


def whole_run(folder, rounds=3, steps=6, every=3):
    """The contenders take turns. Each turn ends when its last save is committed."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.set_num_threads(1)
    model = GPT2LMHeadModel(GPT2Config(n_layer=6))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    tokens = torch.randint(50257, (1, 128))

    numbers = itertools.count()

    def train(saver, count):
        pending = None
        for step in range(count):
            if saver is not None and step % every == 0:
                pending = saver.save(next(numbers), {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
            optimizer.zero_grad(set_to_none=False)
            model(tokens, labels=tokens).loss.backward()
            with nullcontext() if saver is None else saver.stepping():
                optimizer.step()
        if pending is not None:
            pending.result()

    train(None, 2)
    with group_of_one(), ExitStack() as stack:
        turns = {"no checkpoints": partial(train, None, steps)}
        for position, (name, make) in enumerate(contenders().items()):
            saver = stack.enter_context(closing(make(folder / str(position), optimizer)))
            train(saver, 1)
            turns[name] = partial(train, saver, steps)
        for name, timing in in_turns(turns, rounds, lambda _: os.sync(), prime_bytes=2 * GIB).items():
            median, slowest, fastest = (steps / seconds for seconds in (timing.median, timing.high, timing.low))
            print(f"  {name:32}{median:.3f} steps a second ({slowest:.3f} to {fastest:.3f})")


if __name__ == "__main__":
    run_parts(lost, whole_run)
