"""What a read keeps beside the elements: ties, dim orders, plain values, the types of keys and the framework."""

import asyncio
import collections
import enum
import io
import json
import subprocess
import sys
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import asynctensor as at
from asynctensor.integrations.dcp import Writer

MIB = 1 << 20
Phase = enum.IntEnum("Phase", "WARM COLD")


def saved(tree, **options):
    at.save(tree, file := io.BytesIO(), **options).result()
    return file.getvalue()


def apply(tree, root, **options):
    with at.Publisher(root) as publisher:
        publisher.publish(tree)
    with at.Subscriber(root) as subscriber:
        return subscriber.fetch().result().apply(**options).result()


FILLS = {
    "load": lambda tree, out, _: at.load(saved(tree), out=out).result(),
    "torch file": lambda tree, out, _: at.load(saved(tree, format="torch"), out=out).result(),
    "receive": lambda tree, out, _: asyncio.run(at.receive(io.BytesIO(saved(tree)), out=out)),
    "apply": lambda tree, out, root: apply(tree, root, out=out),
    "tensor_copy": lambda tree, out, _: at.tensor_copy(tree, out=out).result(),
    "copy_rows": lambda tree, out, _: at.copy_rows(tree, out).result(),
}


@pytest.mark.parametrize("fill", FILLS)
@pytest.mark.parametrize("size", [6, MIB])
def test_a_tied_out_takes_equal_tensors_and_refuses_different_ones(fill, size, place, tmp_path):
    values = np.arange(size, dtype="f4").reshape(2, -1)
    shared = at.tensor_copy(np.zeros_like(values), place).result()
    out = {"embed": shared, "head": shared}
    FILLS[fill]({"embed": values, "head": values.copy(order="F")}, out, tmp_path / "equal")
    assert np.array_equal(at.tensor_copy(shared, "cpu", framework="numpy").result(), values)
    other = values.copy()
    other[-1, -1] = -1
    with pytest.raises(at.MismatchError, match="'embed' and 'head' differ, but are one array in out"):
        FILLS[fill]({"embed": values, "head": other}, out, tmp_path / "different")


def test_a_tied_tensor_takes_a_devices_memory_once(tmp_path):
    at.register_backend(device := at.SimBackend("counts_ties"))
    tied = np.ones(MIB, "f4")
    tree = {"a": tied, "b": np.ones(1), "c": tied}
    for make in (
        lambda: at.tensor_copy(tree, "counts_ties:0").result(),
        lambda: at.load(saved(tree), "counts_ties:0").result(),
        lambda: apply(tree, tmp_path, place="counts_ties:0"),
    ):
        before = device.memory_in_use(0)
        result = make()
        assert result["a"] is result["c"]
        assert device.memory_in_use(0) - before < 1.5 * tied.nbytes


def test_what_only_shares_an_array_by_chance_is_not_tied():
    import jax

    zeros = jax.numpy.zeros(3)
    moments = {"mu": zeros, "nu": zeros}
    for result in (
        at.load(saved(moments), framework="numpy").result(),
        at.tensor_copy(moments, framework="numpy").result(),
        *at.prefetch([dict.fromkeys(moments, np.zeros(3))], "cpu"),
    ):
        result["mu"] += 1
        assert result["nu"].tolist() == [0, 0, 0]


def test_a_stream_ties_across_its_batches_and_then_lets_go():
    tied = np.ones(3)
    data = saved({"a": tied, "large": np.zeros(40 * MIB, "u1"), "b": tied, "c": tied}, checksum=False)
    with at.open(data) as file:
        found = dict(stream := file.stream())
    assert found["a"] is found["b"] is found["c"]
    assert not stream._held


def test_the_usual_reader_gets_each_name_in_c_order():
    tied = torch.arange(24.0).reshape(2, 3, 4).permute(2, 0, 1)
    found = safetensors.torch.load(saved({"a": tied, "b": tied}))
    assert [torch.equal(each, tied) and each.is_contiguous() for each in found.values()] == [True, True]


def test_ties_do_not_outlive_another_tools_changes(tmp_path):
    tied = torch.ones(4)
    at.save({"a": tied, "b": tied}, tmp_path, shard_bytes=16).result()
    shard = tmp_path / "model-00002-of-00002.safetensors"
    with safetensors.safe_open(shard, "pt") as file:
        metadata = file.metadata()
    assert json.loads(metadata["asynctensor.v1"])["ties"] == {"b": "a"}
    safetensors.torch.save_file({"b": torch.zeros(4)}, shard, metadata)
    assert [each.sum() for each in at.load(tmp_path).result().values()] == [4, 0]


def test_views_of_one_storage_are_tied_only_if_they_are_the_same():
    square = torch.arange(4.0).reshape(2, 2)
    torch.save({"a": square, "b": square.detach(), "c": square.T, "d": square[:1]}, file := io.BytesIO())
    found = at.load(file.getvalue()).result()
    assert [each is found["a"] for each in found.values()] == [True, True, False, False]
    assert found["c"].tolist() == square.T.tolist()


def test_a_template_gives_its_dim_order_to_a_file_that_has_none():
    conv = torch.randn(2, 3, 4, 5)
    like = {"w": torch.empty(2, 3, 4, 5, device="meta", memory_format=torch.channels_last)}
    found = at.load(safetensors.torch.save({"w": conv}), like=like).result()["w"]
    assert (torch.equal(found, conv), found.stride()) == (True, like["w"].stride())


@pytest.mark.parametrize("writer", [Writer, dcp.FileSystemWriter])
def test_a_template_gives_the_keys_of_a_dcp_folder_their_types(writer, tmp_path):
    schedule = {"milestones": collections.Counter([2, 4]), "by_phase": {Phase.WARM: 0.5}, "epoch": 3}
    conv = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    state = {"moments": {0: torch.ones(1)}, "schedule": schedule, "conv": conv, "tied": conv}
    with warnings.catch_warnings(action="ignore"):
        dcp.save(state, storage_writer=writer(tmp_path), no_dist=True)
    fresh = {"milestones": collections.Counter([2, 9]), "by_phase": {Phase.WARM: 0.0}}
    found = at.load(tmp_path, like=state | {"schedule": fresh}).result()
    assert (repr(found["schedule"]), list(found["moments"])) == (repr(schedule), [0])
    if writer is Writer:
        found = at.load(tmp_path).result()
        assert (found["tied"] is found["conv"], found["conv"].stride()) == (True, conv.stride())


def test_a_template_gives_plain_values_their_enums():
    Mode = enum.IntFlag("Mode", "READ WRITE")
    data = saved({"phase": Phase.COLD, "mode": Mode.READ | Mode.WRITE, "lost": 7})
    found = at.load(data, like={"phase": Phase.WARM, "mode": Mode.READ, "lost": Phase.WARM}).result()
    assert repr(found) == repr({"phase": Phase.COLD, "mode": Mode.READ | Mode.WRITE, "lost": 7})


def test_a_dtensor_without_memory_is_no_template_for_a_whole_tensor():
    from torch.distributed.tensor import DTensor

    abstract = torch.Tensor._make_wrapper_subclass(DTensor, (4,), device="meta")  # it needs no process group
    with pytest.raises(TypeError, match="'w' of like is a DTensor"):
        at.load(saved({"w": torch.ones(4)}), like={"w": abstract})


def test_rename_keeps_plain_values_whole_where_it_can():
    tree = {"net": {"w": np.ones(1), "by_step": {3: 0.5}, "tags": {"a"}}, "old": {"lr": 0.1}, "betas": (1, 2), "e": {}}
    data = saved(tree)

    def values(rename, **options):
        found = at.load(data, rename=rename, **options).result()
        return {name: value for name, value in found.items() if not isinstance(value, np.ndarray)}

    rest = {"old": {"lr": 0.1}, "betas": (1, 2), "e": {}}
    assert values(lambda name: name.removeprefix("net.")) == {"by_step": {3: 0.5}, "tags": {"a"}, **rest}
    assert values({"net.w": "w", "old.lr": "lr"}.get) == {"lr": 0.1}
    assert values({"net.w": "w"}.__getitem__) == {"net.by_step": {3: 0.5}, "net.tags": {"a"}, **rest}
    assert values(lambda name: "w" if name in ("net.w", "betas") else None) == {"betas": (1, 2)}
    for key in "lr", "old.lr":
        assert values(lambda name: name.removeprefix("old."), keys=key) == {"lr": 0.1}


def test_missing_keep_leaves_values_and_abstract_arrays_and_never_half_a_tensor():
    from torchao.optim.subclass_8bit import OptimState8bit

    data = saved({"w": torch.ones(1)})
    like = {"w": torch.zeros(1), "new": torch.empty(2, device="meta"), "epoch": 5, "m": OptimState8bit.zeros((256,))}
    found = at.load(data, like=like, missing="keep").result()
    assert [found[name] is like[name] for name in like] == [False, True, True, True]
    half = saved({"m.codes": like["m"].codes})
    for role in "out", "like":
        with pytest.raises(at.MismatchError, match=r"no source for 'm\.scale'"):
            at.load(half, missing="keep", **{role: {"m": like["m"]}}).result()


def test_deltas_follow_a_renamed_part_of_the_weights(tmp_path):
    weights = {"net": {"a": np.zeros(4096), "b": np.zeros(4096)}, "critic": np.zeros(4096)}
    out = {"b": np.ones(4096), "a": np.ones(4096), "cache": np.ones(1)}
    options = {"rename": lambda name: name.removeprefix("net."), "strict": False, "missing": "keep"}
    with at.Publisher(tmp_path) as publisher, at.Subscriber(tmp_path) as subscriber:
        for step in range(1, 4):
            weights["net"]["b"][step] = weights["critic"][0] = step
            publisher.publish(weights).result().result()
            update = subscriber.fetch().result()
            update.apply(out, **options).result()
    assert update.nbytes < weights["critic"].nbytes
    assert (out["b"][:5].tolist(), out["a"].any(), out["cache"].tolist()) == ([0, 1, 2, 3, 0], False, [1])


def test_a_file_chooses_the_framework_and_a_peer_does_not():
    data = saved({"t": torch.ones(1), "n": np.ones(1), "ours": at.as_tensor(np.ones(1))})
    assert list(map(type, at.load(data).result().values())) == [torch.Tensor, np.ndarray, at.Tensor]
    assert set(map(type, asyncio.run(at.receive(io.BytesIO(data))).values())) == {np.ndarray}
    for metadata, kind in ({"format": "pt"}, torch.Tensor), ({"format": "flax"}, np.ndarray), (None, np.ndarray):
        assert type(at.load(safetensors.torch.save({"w": torch.ones(1)}, metadata)).result()["w"]) is kind


def test_a_load_imports_neither_pytorch_nor_the_code_for_zip_archives(tmp_path):
    at.save({"w": torch.ones(1)}, tmp_path / "a").result()
    script = """if True:
        import sys, asynctensor as at
        tree = at.load(sys.argv[1]).result()
        at.save(tree, sys.argv[1]).result()
        print(type(tree["w"]).__name__, "torch" in sys.modules, "zlib_ng" in sys.modules)
    """
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "a"], text=True)
    assert output.split() == ["ndarray", "False", "False"]
