"""Paths, dtypes, sizes and frameworks as people type them."""

import os
import pickle

import numpy as np
import pytest

import asynctensor as at
from asynctensor._cli import main
from asynctensor.layout._dtypes import as_dtype

TREE = {"a": np.ones(100, "float32"), "b": np.ones(100, "float32")}


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    for name in ("home", "here"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "here")
    with at.trace("~/trace.json"), at.Checkpointer("~/run") as checkpoints, at.Publisher("~/published") as publisher:
        checkpoints.save(1, TREE).result()
        publisher.publish(TREE).result()
    at.save(TREE, "~/shards", shard_bytes=400).result()
    with at.open("~/shards") as file:
        copy = pickle.loads(pickle.dumps(file))
    assert copy.read("a").result().sum() == 100
    assert sorted(os.listdir(tmp_path / "home")) == ["published", "run", "shards", "trace.json"]
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("bfloat16", ["bf16", "BF16", "BFloat16", "torch.bfloat16", "jnp.bfloat16"]),
        ("float16", ["fp16", "F16", "half", "torch.half", " np.float16 ", "f2"]),
        ("float32", ["fp32", "torch.float", "f"]),
        ("float64", ["Double", "torch.double", "f8"]),
        ("int32", ["torch.int"]),
        ("int8", ["b"]),
        ("uint8", ["B"]),
    ],
)
def test_the_names_of_dtypes(name, spellings):
    assert {as_dtype(each).name for each in spellings} == {name}


@pytest.mark.parametrize("name", ["float", "FLOAT", "np.float", "int"])
def test_a_name_of_two_widths_is_refused(name):
    with pytest.raises(ValueError, match=r"32 to PyTorch and \w+64 to NumPy"):
        as_dtype(name)


def test_the_command_line_takes_the_same_names(tmp_path, capsys):
    at.save(TREE, tmp_path / "in", dtype="bf16").result()
    command = ["convert", str(tmp_path / "in"), str(tmp_path / "out"), "--dtype"]
    assert main([*command, "torch.float16"]) == 0
    assert at.load(tmp_path / "out").result()["a"].dtype == "float16"
    with pytest.raises(SystemExit):
        main([*command, "float"])
    assert "float32 to PyTorch" in capsys.readouterr().err


def test_a_size_as_text(tmp_path):
    at.save(TREE, tmp_path, shard_bytes="0.4KB").result()
    assert len(list(tmp_path.glob("*-of-00002.safetensors"))) == 2
    with pytest.raises(ValueError, match="shard_bytes is '5 apples', which is not a size"):
        at.save(TREE, tmp_path, shard_bytes="5 apples")


def test_the_names_of_frameworks(tmp_path):
    torch = pytest.importorskip("torch")
    at.save(TREE, tmp_path / "x").result()
    assert type(at.load(tmp_path / "x", framework="pt").result()["a"]) is torch.Tensor
    assert type(at.tensor_copy(torch.ones(2), "cpu", framework="np").result()) is np.ndarray


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_in_safetensors_is_refused_as_that(tmp_path):
    torch = pytest.importorskip("torch")
    from torch.distributed.checkpoint import filesystem, save

    writer = filesystem.FileSystemWriter(tmp_path, serialization_format=filesystem.SerializationFormat.SAFETENSORS)
    save({"w": torch.ones(3), "step": 1}, storage_writer=writer)
    with pytest.raises(at.FormatError, match=r"saved with SerializationFormat\.SAFETENSORS"):
        at.load(tmp_path).result()
