"""The verbs with DTensors, on the two ranks of `dcp_checkpointer_ranks.py`."""

import pytest
import torch
import torch._dynamo  # which each rank's optimizer would import
import torch.distributed as dist
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import asynctensor as at
from asynctensor.integrations.dcp import Checkpointer

WHOLE = {"rows": torch.arange(15.0).view(5, 3), "columns": torch.arange(10.0).view(2, 5), "one": torch.ones(1, 2)}
WHOLE |= {"copies": torch.arange(3.0), "plain": torch.arange(4)}
PLACEMENTS = {"rows": Shard(0), "columns": Shard(1), "one": Shard(0), "copies": Replicate()}


def sharded(mesh, factor=1):
    tree = {name: tensor * factor for name, tensor in WHOLE.items()}
    return tree | {name: distribute_tensor(tree[name], mesh, [placement]) for name, placement in PLACEMENTS.items()}


def assert_whole(tree, expected):
    gathered = {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in tree.items()}
    torch.testing.assert_close(gathered, expected, rtol=0, atol=0)


def a_load_reads_only_the_shards(mesh, folder):
    for suffix in ("safetensors", "pt"):
        file = f"{folder}/{dist.get_rank()}.{suffix}"
        at.save(WHOLE, file).result()
        out = sharded(mesh, 0)
        loading = at.load(file, out=out)
        assert loading.result()["rows"] is out["rows"]
        assert loading.progress[1] == 32 + sum(out[name].to_local().nbytes for name in PLACEMENTS)
        assert_whole(out, WHOLE)
    with pytest.raises(at.MismatchError, match=r"'rows' has shape \(5, 3\), but \(2, 5\)"):
        at.load(file, out={"rows": out["columns"]}, strict=False).result()
    with pytest.raises(ValueError, match="not boxes of the whole"):
        at.load(file, out={"copies": DTensor.from_local(torch.ones(3), mesh, [Partial()])})


def a_run_grows_from_one_process_and_back(folder):
    def build(seed, shards):
        torch.manual_seed(seed)
        model = torch.nn.Linear(3, 5)
        if shards:
            fully_shard(model)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), foreach=False)}

    def train(state):
        state["optimizer"].zero_grad()
        state["model"](torch.ones(3)).square().sum().backward()
        state["optimizer"].step()

    alone, many, back = build(0, False), build(1, True), build(2, False)
    train(alone)
    if dist.get_rank() == 0:
        with at.Checkpointer(f"{folder}/grown") as checkpointer:
            checkpointer.save(1, alone).result()
    dist.barrier()
    with Checkpointer(f"{folder}/grown") as checkpointer:
        checkpointer.restore(out=many).result()
        train(many)
        checkpointer.save(2, many).result()
    assert at.Checkpointer(f"{folder}/grown").restore(out=back).result()[0] == 2
    for state in (alone, alone, back):
        train(state)
    torch.testing.assert_close(back["model"].state_dict(), alone["model"].state_dict())


def what_out_lacks_is_sharded_like_the_rest(mesh, folder):
    def by_rows(factor):
        spec = ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
        return sharded_tensor.full(spec, (4, 2), float(factor * (1 + dist.get_rank())))

    with Checkpointer(f"{folder}/lacking") as checkpointer:
        checkpointer.save(1, {"model": sharded(mesh), "average": sharded(mesh), "older": by_rows(1)}).result()
        out = {"model": sharded(mesh, 0), "average": {}, "older": by_rows(0)}
        checkpointer.restore(out=out).result()
    assert_whole(out["average"], WHOLE)
    assert {name: out["average"][name].placements[0] for name in PLACEMENTS} == PLACEMENTS
    assert out["older"].local_tensor().tolist() == [[1 + dist.get_rank()] * 2] * 2


def a_copy_moves_the_shards(mesh):
    assert_whole(at.tensor_copy(sharded(mesh), "cpu").result(), WHOLE)
    half = at.tensor_copy(sharded(mesh)["rows"], dtype="float16").result()
    assert (half.dtype, half.placements, half.full_tensor().tolist()) == (
        torch.half,
        (Shard(0),),
        WHOLE["rows"].tolist(),
    )
    out = sharded(mesh, 0)
    assert at.tensor_copy(sharded(mesh), out=out).result()["rows"] is out["rows"]
    assert_whole(out, WHOLE)
    rows = DTensor.from_local(torch.ones(2, 2), mesh, [Shard(0)])
    for other in (DTensor.from_local(torch.ones(2, 2), mesh, [Shard(1)]), torch.ones(2, 2)):
        with pytest.raises(at.MismatchError, match=r"over \[2\] S\(1\)|one side only"):
            at.tensor_copy(rows, out=other)


def every_rank_publishes(mesh, folder):
    def weights(factor):
        tree = sharded(mesh, factor)
        return tree | {"tied": tree["one"].detach()}

    with at.Publisher(f"{folder}/weights", dtype="bfloat16") as publisher:
        for number in (1, 2):
            pending = publisher.publish(tree := weights(number)).result()
            for tensor in tree.values():
                tensor.zero_()
        assert pending.result() == 2
        with at.Publisher(f"{folder}/weights") as second, pytest.raises(BlockingIOError):
            second.publish(tree).result().result()
        with pytest.raises(ValueError, match="lacks '1'"):
            publisher.publish({dist.get_rank(): tree["rows"]}).result().result()
    with at.Subscriber(f"{folder}/weights") as subscriber:
        found = subscriber.fetch().result().apply(framework="torch").result()
    assert found.pop("tied") is found["one"]
    assert_whole(found, {name: each * 2 if name == "plain" else each.bfloat16() * 2 for name, each in WHOLE.items()})


def run(folder):
    mesh = init_device_mesh("cpu", (2,))
    a_load_reads_only_the_shards(mesh, folder)
    a_run_grows_from_one_process_and_back(folder)
    what_out_lacks_is_sharded_like_the_rest(mesh, folder)
    a_copy_moves_the_shards(mesh)
    every_rank_publishes(mesh, folder)
