import os
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest
import safetensors.numpy

import asynctensor as at
from tests.support import MIB, assert_same, eventually, noise, pattern

X = pattern((50, 60, 7))
INDICES = np.s_[
    ..., 3, -1, 5:40:3, ::-1, 0:0, None, (1, 2, 3), (slice(None), 4), (..., slice(6, 1, -2)), (2, None, slice(3, 9))
]


@pytest.fixture
def anyio_backend(every_loop):
    return every_loop


@pytest.fixture
def bytes_read(monkeypatch):
    counts, real = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: counts.append(count := real(*arguments)) or count)
    return counts


@pytest.mark.parametrize("writer", ["ours", "foreign", "fortran", "big-endian"])
def test_any_basic_index(tmp_path, place, writer, tiny_chunks):
    path = tmp_path / "x.npy"
    if writer == "ours":
        at.save({"before": noise(3), "": X}, path, format="safetensors").result()
    elif writer == "foreign":
        safetensors.numpy.save_file({"": X}, path)
    else:
        np.save(path, np.asfortranarray(X) if writer == "fortran" else X.astype(">f4"))
    with at.open(path) as file:
        for index in INDICES:
            assert_same(file.read("", index, place).result(60), np.asarray(X[index]))


@pytest.mark.anyio
async def test_in_a_loop(tmp_path):
    await at.save({"x": X, "y": X[0]}, tmp_path / "x", metadata={"a": "b"})
    async with at.open(tmp_path / "x") as file:
        await at.save({}, tmp_path / "x")  # the open file stays the version that it was
        info = file.info("x")
        assert (file.keys(), file.metadata, info.dtype, info.shape, info.nbytes, info.lod) == (
            ["x", "y"], {"a": "b"}, X.dtype, X.shape, X.nbytes, None,
        )  # fmt: skip
        out = np.zeros((60, 7), "f4")
        assert await file.read("x", index=4, out=out) is out
        assert_same(out, X[4])
        assert [name async for name, _ in file.stream()] == ["x", "y"]
        unawaited = file.read("y")
    assert_same(unawaited.result(0), X[0])
    with pytest.raises(ValueError, match="not open"):
        file.read("x")


@pytest.mark.anyio
async def test_a_cancelled_block_closes_its_file(tmp_path):
    await at.save([noise(8 * MIB)] * 8, tmp_path / "x")
    with anyio.CancelScope() as scope:
        async with at.open(tmp_path / "x") as file:
            async for _ in file.stream():
                scope.cancel()
    assert scope.cancelled_caught
    assert str(tmp_path / "x") not in [
        os.path.realpath(f"/proc/self/fd/{each}") for each in os.listdir("/proc/self/fd")
    ]


def test_mistakes(tmp_path):
    at.save({"weight": X}, tmp_path / "x").result()
    with at.open(tmp_path / "x") as file:
        with pytest.raises(KeyError, match=r"\['weight'\]"):
            file.read("wieght")
        with pytest.raises(IndexError, match="50"):
            file.read("weight", 50)
        with pytest.raises(at.MismatchError, match="shape"):
            file.read("weight", 0, out=np.zeros(3, "f4")).result()
    with pytest.raises(FileNotFoundError), at.open(tmp_path / "missing"):
        pass


@pytest.mark.parametrize(
    ("index", "verify", "most"), [(np.s_[300:556], True, 1 / 4), (np.s_[:, 1024:2048], False, 1 / 8)]
)
def test_a_slice_reads_little_more_than_itself(tmp_path, bytes_read, index, verify, most):
    x = noise(64 * MIB).view("u4").reshape(2048, 8192)
    at.save(x, tmp_path / "x", durable=False).result()
    with at.open(tmp_path / "x", verify=verify) as file:
        assert sum(bytes_read) < 20_000
        bytes_read.clear()
        assert_same(file.read("", index).result(), x[index])
    assert sum(bytes_read) <= most * x.nbytes


def test_a_partial_read_is_verified(tmp_path):
    at.save(X, tmp_path / "x").result()
    data = bytearray((tmp_path / "x").read_bytes())
    data[4096] ^= 1
    with at.open(data) as file, pytest.raises(at.ChecksumError):
        file.read("", 0).result()


def test_read_ahead_is_bounded(tmp_path, bytes_read):
    at.save([np.zeros(8 * MIB, np.uint8) for _ in range(20)], tmp_path / "x", durable=False).result()
    with at.open(tmp_path / "x") as file:
        stream = file.stream()
        next(stream)
        eventually(lambda: not at.statistics().transfers_in_flight)
        assert 16 * MIB < sum(bytes_read) < 50 * MIB


@pytest.fixture
def many(tmp_path):
    tree = {f"{index:04d}": np.zeros(6 * MIB if index < 12 else 1, np.uint8) for index in range(2500)}
    at.save(tree, tmp_path / "many", durable=False).result()
    return tmp_path / "many", list(tree)


@pytest.mark.anyio
async def test_tasks_that_share_a_stream_get_each_tensor_once(many):
    path, names = many
    seen = []

    async def consume(stream):
        async for name, _ in stream:
            seen.append(name)

    async with at.open(path) as file, anyio.create_task_group() as tasks:
        for stream in [file.stream()] * 3:
            tasks.start_soon(consume, stream)
    assert sorted(seen) == names


def test_threads_that_share_a_stream_get_each_tensor_once(many):
    path, names = many
    with at.open(path) as file, ThreadPoolExecutor(3) as threads:
        parts = threads.map(lambda stream: [name for name, _ in stream], [file.stream()] * 3)
        assert sorted(name for part in parts for name in part) == names
