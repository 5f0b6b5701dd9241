"""What each rank runs for test_dcp_ranks.py: `torchrun dcp_ranks.py save|load ROOT`."""

import errno
import sys
import threading
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh

from asynctensor._stores.local.sink import LocalSink
from asynctensor.integrations.dcp import Reader, Stager, Writer
from tests.support import end_rank


def whole(seed):
    random = torch.Generator().manual_seed(seed)
    return {
        "matrix": torch.randn(1201, 1003, generator=random),  # uneven, and more than one checksum block
        "cube": torch.randn(5, 7, 11, generator=random).bfloat16(),
        "one_row": torch.randn(1, 4, generator=random),  # some ranks hold nothing of it
        "replicated": torch.randint(100, (9, 2), generator=random),
        "legacy": torch.randn(10, 6, generator=random),
    }


def spread(mesh, seed, dims):
    tensors = whole(seed)
    legacy = tensors.pop("legacy")
    state = {
        name: distribute_tensor(tensor, mesh, [Shard(dims[name]) if name in dims else Replicate()], src_data_rank=None)
        for name, tensor in tensors.items()
    }
    spec = ChunkShardingSpec(dims["legacy"], [f"rank:{rank}/cpu" for rank in range(mesh.size())])
    state["legacy"] = sharded_tensor.empty(spec, *legacy.shape)
    for shard in state["legacy"].local_shards():
        shard.tensor.copy_(part_of(legacy, shard))
    return state | {"step": torch.tensor(seed), "notes": {"seed": seed, "losses": [seed / 2]}}


def part_of(tensor, shard):
    box = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes, strict=True)
    return tensor[tuple(slice(start, start + size) for start, size in box)]


def check_holds(mesh, folder, seed):
    state = spread(mesh, 99, {"matrix": 1, "cube": 0, "replicated": 0, "one_row": 0, "legacy": 1})
    dcp.load(state, storage_reader=Reader(folder))
    expected = whole(seed)
    (shard,) = state["legacy"].local_shards()
    assert torch.equal(shard.tensor, part_of(expected.pop("legacy"), shard))
    for name, tensor in expected.items():
        assert torch.equal(state[name].full_tensor(), tensor), name
    assert (state["step"], state["notes"]) == (seed, {"seed": seed, "losses": [seed / 2]})


def trained(mesh, steps):
    torch.manual_seed(steps)
    model = fully_shard(torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 4)), mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        model(torch.randn(3, 5)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def gathered(model, optimizer):
    return [
        tensor.full_tensor().detach() if isinstance(tensor, DTensor) else tensor
        for parameter in model.parameters()
        for tensor in (parameter, *(optimizer.state[parameter][key] for key in ("exp_avg", "step")))
    ]


class HeldWriter(Writer):
    go = threading.Event()

    def write_data(self, plan, planner):
        assert self.go.wait(60)
        return super().write_data(plan, planner)


def save(mesh, root):
    dims = {"matrix": 0, "cube": 2, "one_row": 0, "legacy": 0}
    for seed in (0, 1):
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        dcp.save(spread(mesh, seed, dims), storage_writer=Writer(root / "saved_twice"), planner=planner)

    dcp.save(spread(mesh, 2, dims), storage_writer=Writer(root / "survivor"))
    finish = LocalSink.finish if dist.get_rank() == 0 else mock.Mock(side_effect=OSError(errno.ENOSPC, "Full"))
    for folder in ("survivor", "never_committed"):
        with mock.patch.object(LocalSink, "finish", finish), pytest.raises(dcp.CheckpointException) as failure:
            dcp.save(spread(mesh, 3, dims), storage_writer=Writer(root / folder))
        assert {rank: error.errno for rank, (error, _) in failure.value.failures.items()} == {1: errno.ENOSPC}

    with pytest.raises(dcp.CheckpointException, match="All ranks must share the folder"):
        dcp.save(spread(mesh, 3, dims), storage_writer=Writer(root / f"unshared{dist.get_rank()}"))
    with pytest.raises(ValueError, match="use_collectives=True"):
        dcp.save(spread(mesh, 3, dims), storage_writer=Writer(root / "alone"), use_collectives=False)

    state, stager = spread(mesh, 4, dims), Stager()
    staged = stager.stage(state).result()
    assert all(type(staged[name]) is type(state[name]) for name in state)
    assert staged["cube"].placements == state["cube"].placements
    response = dcp.async_save(state, storage_writer=HeldWriter(root / "background"), async_stager=stager)
    state["matrix"].to_local().zero_()
    state["legacy"].local_shards()[0].tensor.zero_()
    state["notes"]["losses"].append(0.0)
    stager.stage(state).result()
    HeldWriter.go.set()
    response.upload_completion.result()

    model, optimizer = trained(mesh, 2)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.async_save(state, storage_writer=Writer(root / "fsdp"), async_stager=stager).upload_completion.result()
    expected = gathered(model, optimizer)
    if dist.get_rank() == 0:
        torch.save(expected, root / "fsdp.pt")


def load(mesh, root):
    for folder, seed in (("saved_twice", 1), ("survivor", 2), ("background", 4)):
        check_holds(mesh, root / folder, seed)
    with pytest.raises(dcp.CheckpointException, match="No checkpoint was committed"):
        check_holds(mesh, root / "never_committed", 3)
    with pytest.raises(dcp.CheckpointException, match="different checkpoints"):
        check_holds(mesh, root / ("survivor" if dist.get_rank() else "background"), 2)

    model, optimizer = trained(mesh, 1)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, storage_reader=Reader(root / "fsdp"))
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    torch.testing.assert_close(gathered(model, optimizer), torch.load(root / "fsdp.pt"), rtol=0, atol=0)


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    {"save": save, "load": load}[sys.argv[1]](init_device_mesh("cpu", (dist.get_world_size(),)), Path(sys.argv[2]))
    dist.barrier()
    end_rank()
