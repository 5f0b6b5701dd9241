"""What an earlier release stored opens, whole."""

import asyncio
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import asynctensor as at
from tests.promises.stored import sample, sequences
from tests.support import ROOT

PLUG_INS = ROOT / "tests/data/stored/plug-ins-v1"


@pytest.fixture(params=sorted((ROOT / "tests/data/stored").glob("v*")), ids=lambda path: path.name)
def folder(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def assert_sample(tree, step=1):
    assert repr(tree) == repr(sample(step))
    assert tree["model"]._metadata == {"": {"version": 1}}


@pytest.mark.parametrize("name", ["tree.safetensors", "unchecked.safetensors", "shards", "message"])
def test_trees(folder, name):
    assert_sample(at.load(folder / name).result())


def test_metadata_lod_and_messages(folder):
    with at.open(folder / "tree.safetensors") as file, open(folder / "message", "rb") as message:
        assert file.metadata == {"note": "kept"}
        assert_sample(asyncio.run(at.receive(message)))
    tensor = at.load(folder / "lod.safetensors", framework="saved").result()
    assert (tensor.equals(sequences()), tensor.lod) == (True, sequences().lod)


def test_checksums_are_still_checked(folder):
    with pytest.raises(at.ChecksumError):
        at.load((folder / "tree.safetensors").read_bytes()[:-1] + b"\x55").result()


def test_checkpoints_and_tables(folder):
    with at.Checkpointer(folder / "steps") as checkpointer:
        assert checkpointer.steps() == [1, 2]
        step, tree = checkpointer.restore().result()
    assert (step, tree["tied"] is tree["state"]["frozen"]) == (2, True)
    assert_sample(tree["state"], 2)
    fresh = at.MapTensor("int64", "float32", (2,), default_value="normal", seed=5)
    for table in (tree["table"], at.load(folder / "table.safetensors").result()):
        assert sorted(table.keys().result()) == [-2, -1, 0, *range(3, 40)]
        assert table.get(np.array([39])).result().tolist() == [[1, 1]]
        # A key's first value is stored here, so this also pins the initializer.
        assert np.allclose(table.get(np.array([-1, -2])).result(), fresh.get(np.array([-1, -2])).result())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_plug_ins(folder):
    import torch.distributed.checkpoint as dcp

    from asynctensor.integrations.dcp import Reader
    from asynctensor.integrations.lightning import CheckpointIO

    state = {"w": torch.zeros(2, 3), "step": 0}
    dcp.load(state, storage_reader=Reader(folder / "dcp"), no_dist=True)
    assert (state["w"].flatten().tolist(), state["step"]) == ([0, 1, 2, 3, 4, 5], 4)
    loaded = CheckpointIO().load_checkpoint(folder / "lightning.ckpt")
    assert loaded["hparams"] == {"path": Path("a"), "dtype": torch.half, "tags": {1}}
    assert torch.equal(loaded["state_dict"]["w"], torch.ones(2))


def test_a_newer_version_is_refused_by_name(folder):
    data = (
        (folder / "tree.safetensors").read_bytes().replace(b'"asynctensor.version":"1"', b'"asynctensor.version":"9"')
    )
    with pytest.raises(at.FormatError, match=r"format version 9.*upgrade"):
        at.load(data).result()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_root_of_a_checkpointer_for_many_ranks(tmp_path):
    from asynctensor.integrations.dcp import Checkpointer
    from tests.promises.stored_plug_ins import weights

    def restored(step):
        step, state = checkpointer.restore(step, out={"model": {"w": torch.zeros(4, 3)}, "step": 0}).result()
        assert (state["model"]["w"].tolist(), state["step"]) == (weights(step).tolist(), step)
        return step

    root = shutil.copytree(PLUG_INS / "steps", tmp_path / "steps")
    with Checkpointer(root, keep=2, keep_best=1, best_by=("loss", "min")) as checkpointer:
        assert (checkpointer.steps(), checkpointer.metrics(10)) == ([20, 30, 10], {"loss": 0.5})
        assert [restored(step) for step in (None, "best", 30)] == [10, 20, 30]
        checkpointer.save(11, {"model": {"w": weights(11)}, "step": 11}).result().result()
        assert (checkpointer.steps(), restored(None)) == ([20, 10, 11], 11)


def test_a_run_goes_on_in_the_root_of_an_earlier_release(folder):
    with at.Checkpointer(folder / "steps", keep=2, incremental=True) as checkpointer:
        checkpointer.save(0, sample(3)).result().result()
        assert checkpointer.steps() == [2, 0]
        assert_sample(checkpointer.restore().result()[1], 3)


def test_the_dim_orders_in_the_metadata_of_a_lightning_file():
    from asynctensor.integrations.lightning import CheckpointIO
    from tests.promises.stored_plug_ins import channels_last

    loaded = CheckpointIO().load_checkpoint(PLUG_INS / "channels-last.ckpt")["state_dict"]["w"]
    torch.testing.assert_close(loaded, channels_last(), check_stride=True)
