"""An error names its cause on every route, and whatever it advises works for the call that raised it."""

import asyncio
import gzip
import io
import pickle
import re
import tarfile

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import asynctensor as at
from asynctensor._cli import main
from asynctensor.integrations.dcp import Reader

ONES = np.ones(4, "f4")


def receive(data, **options):
    return asyncio.run(at.receive(io.BytesIO(data), **options))


def refusal(call, *args, **options):
    with pytest.raises((at.AsyncTensorError, OSError, TypeError)) as raised:
        call(*args, **options).result()
    return str(raised.value)


def saved(tree, **options):
    at.save(tree, output := io.BytesIO(), **options).result()
    return output.getvalue()


class Unseekable(io.BytesIO):
    def seekable(self):
        return False


@pytest.fixture
def reads(tmp_path):
    """Each way to read one stored tensor into `out`, and the file that holds it."""
    with at.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"w": ONES + 1}).result().result()
        [path] = tmp_path.glob("step-*/*.safetensors")

        def read(out, **options):
            with at.open(path, verify=options.pop("verify", True)) as file:
                file.read("w", out=out["w"], **options).result()

        yield (
            path,
            {
                "load": lambda **options: at.load(path, **options).result(),
                "restore": lambda **options: checkpointer.restore(1, **options).result(),
                "receive": lambda **options: receive(path.read_bytes(), **options),
                "tensor_copy": lambda **options: at.tensor_copy({"w": ONES}, **options).result(),
                "read": read,
            },
        )


def advised(call, **options):
    """The options that the call's error mentions."""
    with pytest.raises(at.AsyncTensorError) as raised:
        call(**options)
    return set(re.findall(r"\b(cast|keys|rename|strict|missing|verify)=", str(raised.value)))


def test_options_are_advised_where_they_exist(reads):
    path, calls = reads
    for call in calls.values():
        assert advised(call, out={"w": ONES.astype("f2")}) == {"cast"}
        call(out={"w": ONES.astype("f2")}, cast=True)
    other = {"v": ONES.copy()}
    for name in ("load", "receive"):
        assert advised(calls[name], out=other) == {"rename", "keys", "strict", "missing"}
        calls[name](out=other, strict=False, missing="keep")
    assert advised(calls["restore"], out=other) >= {"rename", "keys"}
    assert advised(calls["tensor_copy"], out=other) == set()
    for name in ("load", "restore", "receive"):
        calls[name](out=other, rename={"w": "v"}.get)

    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    out = {"w": ONES.copy()}
    for name in ("load", "read", "receive"):
        assert advised(calls[name], out=out) == {"verify"}
        calls[name](out=out, verify=False)


def test_the_command_line_advises_its_own_options(tmp_path, capsys):
    (path := tmp_path / "a.safetensors").write_bytes(saved({"w": ONES}))
    (folder := tmp_path / "folder").mkdir()
    assert main(["convert", str(path), str(folder)]) == 1
    assert "give --shard-size" in capsys.readouterr().err
    assert main(["convert", str(path), str(folder), "--shard-size", "1MB"]) == 0
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    assert main(["convert", str(path), str(tmp_path / "b.safetensors")]) == 1
    assert "verify=" not in capsys.readouterr().err


def test_create_advises_no_shards(tmp_path):
    with pytest.raises(IsADirectoryError, match=r"name a file:"), at.create(tmp_path, {"w": ((1,), "f4")}):
        pass


@pytest.mark.parametrize("format", ["safetensors", "npy", "paddle", "torch"])
@pytest.mark.parametrize(
    "array",
    [
        *(np.zeros(4, dtype) for dtype in ("c16", "U2", "M8[s]", ml_dtypes.int4, ml_dtypes.float4_e2m1fn)),
        *(np.zeros(4, dtype) for dtype in (ml_dtypes.bfloat16, ml_dtypes.float8_e3m4)),
        *(torch.zeros(4, dtype=torch.uint8).view(dtype) for dtype in (torch.bits8, torch.float4_e2m1fn_x2)),
    ],
    ids=lambda array: str(array.dtype),
)
def test_a_format_that_is_advised_holds_the_dtype(array, format):
    try:
        data = saved(array, format=format)
    except at.FormatError as error:
        advice = str(error).partition("; ")[2]
        assert advice
        for other in re.findall("safetensors|npy|torch", advice):
            assert at.load(saved(array, format=other)).result().shape == (4,)
    else:
        assert at.load(data).result().shape == (4,)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"<!DOCTYPE html><html>Not found</html>", "page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (gzip.compress(b"weights", mtime=1), "gzip"),
    ],
)
def test_a_wrong_file_is_named_on_every_route(data, cause, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(data)
    for source in (data, tmp_path, tmp_path / "model.safetensors", io.BytesIO(data), Unseekable(data)):
        assert cause in refusal(at.load, source)
    assert cause in refusal(receive, data)


@pytest.mark.parametrize(("format", "named"), [("npy", ".npy"), ("torch", "torch.save")])
def test_another_format_on_a_stream_is_named(format, named):
    data = saved(ONES, format=format)
    for message in refusal(receive, data), refusal(at.load, Unseekable(data)):
        assert named in message
        assert "load reads that from bytes" in message
    assert at.load(data).result().tolist() == ONES.tolist()


def test_files_that_look_like_others(tmp_path):
    value = b"\n\x01w\x12\x76\x08\x1a\x12\x07Float32\x1a\x68" + bytes(104)
    (path := tmp_path / "a.ckpt").write_bytes(b"\n{" + value)  # its length is "{"
    assert "MindSpore" in refusal(at.load, path)
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as archive:
        archive.addfile(tarfile.TarInfo("sys_info"))
    assert "torch.load" in refusal(at.load, path)
    assert "written by pickle instead of torch.save" in refusal(at.load, pickle.dumps({"w": torch.ones(1)}))


def test_a_key_of_plain_values_says_how_to_get_them():
    data = saved({"w": ONES, "config": {"lr": 0.5}})
    assert "in full: 'config.lr'" in refusal(at.load, data, keys="config")
    assert at.load(data, keys="config.lr").result() == {"config.lr": 0.5}


@pytest.mark.filterwarnings("ignore")
def test_tensors_that_are_not_dense():
    for tensor in torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), torch.eye(2).to_sparse():
        [method] = re.findall(r"use \.(\w+)\(\)", refusal(at.save, tensor, io.BytesIO()))
        assert len(at.load(saved(getattr(tensor, method)())).result()) == 2


@pytest.mark.filterwarnings("ignore")
def test_a_folder_of_pytorchs_dcp_is_named(tmp_path):
    dcp.save({"w": torch.ones(2), "b": torch.ones(1)}, checkpoint_id=tmp_path)
    assert "several saves" in refusal(at.load, tmp_path / "__0_0.distcp")
    (tmp_path / ".metadata").unlink()
    assert "no .metadata" in refusal(at.load, tmp_path)


@pytest.mark.filterwarnings("ignore")
def test_dcp_keeps_the_readers_error(tmp_path):
    state, reader = {"w": torch.zeros(1)}, Reader(tmp_path)
    for expected in (FileNotFoundError, at.FormatError):
        with pytest.raises(dcp.CheckpointException) as raised:
            dcp.load(state, storage_reader=reader)
        assert [isinstance(failure, expected) for failure, _ in raised.value.failures.values()] == [True]
        with pytest.raises(expected):
            reader.read_metadata()
        dcp.save(state, checkpoint_id=tmp_path)
