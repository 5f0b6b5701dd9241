"""Two ranks' own values and faults: `python -m tests.integrations.dcp_checkpointer_ranks FOLDER`."""

import os
import sys
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import asynctensor as at
from asynctensor._background import DcpFolder, Detached
from asynctensor._checkpoint import replicas
from asynctensor._io.read import tree
from asynctensor._stores.local.sink import LocalSink
from asynctensor.integrations.dcp import Checkpointer
from asynctensor.integrations.dcp._steps import StepWriter
from tests.integrations import dtensor_ranks, forked, stored_ranks
from tests.support import eventually
from tests.training.helpers import no_space


def state(step):
    return {f"of rank {dist.get_rank()}": torch.full((4,), step)}


def on_second_rank(owner, name):
    return mock.patch.object(owner, name, no_space) if dist.get_rank() == 1 else ExitStack()


def failures_reach_every_rank(root):
    with Checkpointer(root, keep=1) as checkpointer:
        checkpointer.save(1, state(1)).result().result()
        for fault in on_second_rank(LocalSink, "finish"), on_second_rank(Detached, "result"):
            with fault, pytest.raises(OSError, match="No space"):
                checkpointer.save(2, state(2)).result().result()
        dist.barrier()
        assert sorted(os.listdir(root)) == [".checkpointer.lock", "step-00000001"]

        with on_second_rank(LocalSink, "finish"):  # no rank sees this one, so it costs the next save
            pending = checkpointer.save(2, state(2)).result()
            eventually(pending.done)
        with pytest.raises(OSError, match="No space"):
            checkpointer.save(3, state(3)).result()
        assert checkpointer.steps() == [1]

        with on_second_rank(LocalSink, "finish"):  # one rank sees this one, so the next goes ahead
            pending = checkpointer.save(2, state(2)).result()
            eventually(pending.done)
        if dist.get_rank() == 0:
            with pytest.raises(OSError, match="No space"):
                pending.result()
        checkpointer.save(4, state(4)).result().result()

        with Checkpointer(root) as second, pytest.raises(BlockingIOError, match="only one Checkpointer"):
            second.save(5, state(5)).result().result()
    with checkpointer:  # with a new group
        assert checkpointer.restore(out=state(0)).result()[0] == 4
        with pytest.raises(at.NoCheckpoint):
            checkpointer.restore(5, out=state(0)).result()


def closing_frees_the_group(root):
    def descriptors_after(count):
        for _ in range(count):
            with Checkpointer(root) as checkpointer:
                checkpointer.restore(out=state(0)).result()
        return len(os.listdir("/proc/self/fd"))

    assert descriptors_after(1) + 4 >= descriptors_after(6)


def each_rank_gets_its_own(root):
    rank = dist.get_rank()
    own = {"same": torch.ones(3), "value": [1, 1.0][rank], "tags": {"a", "b"}, "seen": {rank: torch.full((rank,), 2)}}
    own |= {"list": [torch.full((2,), rank)] * (rank + 1), "order": dict.fromkeys(["ab", "ba"][rank], 0)}
    with Checkpointer(root) as checkpointer:
        checkpointer.save(1, own).result().result()
        restored = checkpointer.restore().result()[1]
        assert (restored.pop("tags"), repr(restored)) == (own.pop("tags"), repr(own))
        first = checkpointer.restore(per_rank="first").result()[1]
        assert (repr(first["value"]), len(first["list"]), list(first["seen"])) == ("1", 1, [0])
        assert sorted(DcpFolder(checkpointer.path(1), None).read().items) == [
            *("list.0", "list.0@rank1", "list.1", "same", "seen.0", "seen.1")
        ]
        with pytest.raises(at.MismatchError, match=r"'value', 'list', 'order', 'list.0', 'seen.0', 'seen.1'"):
            at.Checkpointer(root).restore().result()
        with pytest.raises(ValueError, match="different steps"):
            checkpointer.save(2 + rank, own).result().result()
        with pytest.raises(at.MismatchError, match="'same' has shape"):
            checkpointer.restore(out={"same": torch.ones(3 + rank)}).result()
        with on_second_rank(replicas, "copy_regions"), pytest.raises(OSError, match="No space"):
            checkpointer.restore().result()


def a_rollback_takes_no_moments_of_another_rank(root):
    experts = [torch.nn.Parameter(torch.ones(2)) for _ in range(2)]
    optimizer = torch.optim.Adam(experts)
    with Checkpointer(root) as checkpointer:
        for step, used in enumerate([experts[dist.get_rank()], sum(experts)]):
            used.sum().backward()
            optimizer.step()
            checkpointer.save(step, {"optimizer": optimizer}).result()
        checkpointer.restore(0, out={"optimizer": optimizer}).result()
    assert list(optimizer.state_dict()["state"]) == [dist.get_rank()]


class Holder:
    def __init__(self, entries):
        self.entries = entries

    def state_dict(self):
        return self.entries.state_dict() if isinstance(self.entries, torch.nn.Module) else self.entries

    def load_state_dict(self, state):
        self.loaded = state


def an_object_gets_its_own_entries_unless_its_layers_moved(root):
    rank = dist.get_rank()

    def stage(layer):
        return torch.nn.ParameterDict({f"layer{layer}": torch.full((2,), float(rank))})

    with Checkpointer(root) as checkpointer:
        state = {"cache": Holder({rank: torch.ones(2)}), "wrapper": Holder(stage(rank)), "model": stage(rank)}
        checkpointer.save(1, state).result().result()
        state["cache"].entries[1 - rank] = torch.ones(2)
        checkpointer.restore(out=state).result()
        assert list(state["cache"].loaded) == [rank]
        checkpointer.restore(out={"wrapper": (wrapper := Holder(stage(1 - rank)))}).result()
        checkpointer.restore(out={"model": (model := stage(1 - rank))}).result()
    for moved in (wrapper.loaded, model):
        assert {key: value.tolist() for key, value in moved.items()} == {f"layer{1 - rank}": [1 - rank] * 2}


def subclasses_come_back_or_are_refused(root):
    from torchao.optim.subclass_8bit import OptimState8bit

    def moments(value):
        local = OptimState8bit.zeros((256,))
        local.codes.fill_(value)
        return local, DTensor.from_local(local, mesh, [Shard(0)], run_check=False)

    mesh = init_device_mesh("cpu", (2,))
    own, sharded = moments(value := 1 + dist.get_rank())
    optimizer = torch.optim.SGD([weight := torch.nn.Parameter(torch.ones(2))])
    optimizer.state[weight] = {"moment": sharded}
    with Checkpointer(root) as checkpointer:
        with pytest.raises(TypeError, match="get_state_dict"):
            checkpointer.save(1, {"optimizer": optimizer})
        checkpointer.save(1, {"own": own, "sharded": sharded}).result().result()
        restored = checkpointer.restore(out={"sharded": moments(0)[1]}).result()[1]
    assert restored["own"].codes.tolist() == restored["sharded"]._local_tensor.codes.tolist() == [value] * 256


def a_call_that_fails_on_one_rank_keeps_the_ranks_in_step(root):
    whole = {"model": torch.nn.Linear(2, 2)}
    mirror = Checkpointer(f"{root}/mirror")
    with Checkpointer(f"{root}/run", mirror=mirror) as checkpointer:
        with on_second_rank(whole["model"], "state_dict"), pytest.raises(OSError, match="No space"):
            checkpointer.save(1, whole).result().result()
        checkpointer.save(2, whole).result().result()
        with on_second_rank(whole["model"], "state_dict"), pytest.raises(OSError, match="No space"):
            checkpointer.restore(out=whole).result()
        assert checkpointer.restore(out=whole).result()[0] == 2
    assert mirror.steps() == [2]


def the_stages_of_a_pipeline_stay_apart(root):
    rank = dist.get_rank()
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("stage", "shard"))["shard"]

    def stage(layer, value):
        weight = DTensor.from_local(torch.full((2,), value), mesh, [Shard(0)])
        return {"layers": {layer: weight}, "by position": weight.clone()}

    with Checkpointer(root) as checkpointer:
        checkpointer.save(1, stage(rank, 10 + rank)).result().result()
        restored = checkpointer.restore(out=stage(rank, 0)).result()[1]
        assert (list(restored["layers"]), restored["by position"].to_local()[0]) == ([rank], 10 + rank)
        swapped = checkpointer.restore(out=stage(1 - rank, 0)).result()[1]["layers"]
        assert {layer: weight.to_local()[0] for layer, weight in swapped.items()} == {1 - rank: 11 - rank}
    assert list(at.load(checkpointer.path(1)).result()["layers"]) == [0, 1]


def replicas_are_read_once(root):
    weights = {str(number): torch.arange(50_000.0).view(100, 500) + number for number in range(4)}
    with Checkpointer(root) as checkpointer:
        checkpointer.save(1, weights).result().result()
        out = {name: torch.zeros(500, 100).t() for name in weights}
        with mock.patch.object(tree, "read_rows", wraps=tree.read_rows) as reading:
            checkpointer.restore(out=out).result()
    torch.testing.assert_close(out, weights, rtol=0, atol=0)
    assert len(reading.call_args.args[2]) == 2


def damage_that_one_rank_reads_sends_all_back(root):
    with Checkpointer(root) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, {name: torch.full((100,), step) for name in "ab"}).result().result()
        if dist.get_rank() == 1:
            (file,) = checkpointer.path(2).glob("rank00001-*")
            file.write_bytes(file.read_bytes()[:-1] + b"x")
        dist.barrier()
        with pytest.warns(RuntimeWarning, match="step 2 .* is damaged"):
            step, restored = checkpointer.restore(fallback=True).result()
    assert (step, restored["a"].tolist(), restored["b"].tolist()) == (1, [1] * 100, [1] * 100)


def run(folder, made_before_the_group):
    with made_before_the_group as checkpointer:
        checkpointer.save(1, state(1)).result().result()
    assert len(at.load(checkpointer.path(1)).result()) == 2
    failures_reach_every_rank(f"{folder}/run")
    closing_frees_the_group(f"{folder}/run")
    each_rank_gets_its_own(f"{folder}/own")
    stored_ranks.check_own()
    a_rollback_takes_no_moments_of_another_rank(f"{folder}/rollback")
    an_object_gets_its_own_entries_unless_its_layers_moved(f"{folder}/entries")
    subclasses_come_back_or_are_refused(f"{folder}/subclasses")
    a_call_that_fails_on_one_rank_keeps_the_ranks_in_step(f"{folder}/declined")
    the_stages_of_a_pipeline_stay_apart(f"{folder}/stages")
    replicas_are_read_once(f"{folder}/replicas")
    damage_that_one_rank_reads_sends_all_back(f"{folder}/damaged")
    dtensor_ranks.run(folder)

    write = StepWriter.write

    def end_the_group_first(*arguments):
        dist.barrier()
        dist.destroy_process_group()  # which takes the Checkpointer's with it
        write(*arguments)

    with Checkpointer(f"{folder}/run") as checkpointer, mock.patch.object(StepWriter, "write", end_the_group_first):
        with pytest.raises(RuntimeError, match="process group has ended"):
            checkpointer.save(9, state(9)).result().result()
        assert checkpointer.steps() == [4]


if __name__ == "__main__":
    assert forked.run(2, run, sys.argv[1], Checkpointer(f"{sys.argv[1]}/early")) == {0}
