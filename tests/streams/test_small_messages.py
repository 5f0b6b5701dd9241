"""`dumps` and `loads`, and the messages that need no job. They must agree with those that have one."""

import asyncio
import io
import pathlib
import socket
from collections import OrderedDict

import anyio
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import asynctensor as at
from asynctensor._runtime.job import Job
from tests.streams.links import items
from tests.support import KIB, MIB, assert_same, held_stream, noise, pattern

W = pattern((6, 5))
TREES = {
    "flat": {"b": noise(3), "a": W, "c": pattern(7, "int64")},
    "one array": W,
    "nothing": {},
    "empty and scalar": [pattern((2, 0)), pattern(()), pattern(0)],
    "values": OrderedDict(w=W, rest=(1, -0.0, None, "é", b"\0", np.int8(3), {2: True})),
    "a path": {"w": W, "path": pathlib.PurePosixPath("a/b")},
    "tied": {"a": W, "b": W, "c": W[:2]},
    "strided": {"t": W.T, "s": W[::2, ::-1], "swapped": W.astype(">f4")},
    "bfloat16": {"w": W.astype(ml_dtypes.bfloat16)},
    "many": {str(index): noise(index, index) for index in range(100)},
    "read in place": {"b": noise(3), "a": pattern(100 * KIB), "none": noise(0)},
    "several blocks": {"b": noise(3), "a": noise(5 * MIB)},
}


def described(tree):
    """With all that a reader must keep."""
    if isinstance(tree, np.ndarray):
        assert tree.flags.writeable and tree.flags.aligned
        return tree.dtype, tree.shape, tree.flags.c_contiguous, tree.tobytes()
    if isinstance(tree, dict):
        return type(tree), [(key, described(each)) for key, each in tree.items()], tree.get("a") is tree.get("b")
    return (type(tree), list(map(described, tree))) if isinstance(tree, list | tuple) else repr(tree)


@pytest.mark.parametrize("options", [{}, {"checksum": True}, {"dtype": "float16"}], ids=str)
@pytest.mark.parametrize("name", TREES)
@pytest.mark.asyncio
async def test_they_give_what_save_and_load_give(name, options):
    await at.save(TREES[name], file := io.BytesIO(), **options)
    expected = described(await at.load(file.getvalue()))
    data = at.dumps(TREES[name], **options)
    for tree in (at.loads(data), at.loads(bytearray(data)), await at.load(data), await at.receive(items(data, 999))):
        assert described(tree) == expected
    assert described(at.loads(file.getvalue())) == expected
    assert b"".join([part async for part in at.iter_bytes(TREES[name], **options)]) == data


def test_a_message_is_a_short_safetensors_file():
    data = at.dumps(tree := {"ids": np.arange(128)})
    assert len(data) < KIB + 400
    assert (
        described(safetensors.numpy.load(data)) == described(at.loads(safetensors.numpy.save(tree))) == described(tree)
    )


def test_a_remembered_header_shares_nothing():
    first = at.loads(at.dumps({"w": [np.zeros(3)], "n": 0.0}))
    first["w"].append(1)
    second = at.loads(at.dumps({"w": [np.ones(3)], "n": -0.0}))
    assert described(second) == described({"w": [np.ones(3)], "n": -0.0})
    assert described(at.loads(at.dumps({"w": [np.ones(3)], "n": 0.0}))) == described({"w": [np.ones(3)], "n": 0.0})
    assert not first["w"][0].any()


@pytest.mark.parametrize("count", [3, 100 * KIB])
@pytest.mark.asyncio
async def test_pytorch(count):
    torch = pytest.importorskip("torch")
    plain = {"ids": torch.arange(count), "half": torch.ones(2, 3).bfloat16(), "none": torch.ones(0)}
    for tree in (plain, {**plain, "t": torch.rand(2, 3).T, "conj": torch.rand(2, dtype=torch.complex64).conj()}):
        data = at.dumps(tree)
        assert type(at.loads(data)["ids"]) is np.ndarray
        results = [at.loads(data, framework=each) for each in ("torch", "saved")]
        for result in (*results, await at.receive(items(data, 999), framework="torch")):
            assert all(torch.equal(result[name], each) for name, each in tree.items())


def test_what_loads_refuses():
    data = at.dumps({"w": W}, checksum=True)
    for wrong, error, message in [
        (b"", at.FormatError, "cut short"),
        (data[:20], at.FormatError, "cut short"),
        (data[:-1], at.FormatError, "truncated"),
        (data + b"\0", at.FormatError, "last tensor ends"),
        (data[:-1] + b"\1", at.ChecksumError, "'w'"),
        (data.replace(b'"w"', b'"v"'), at.ChecksumError, "header"),
        ("model.safetensors", TypeError, "load takes paths"),
    ]:
        with pytest.raises(error, match=message):
            at.loads(wrong)
    with pytest.raises(at.LimitError, match="max_bytes is 119"):
        at.loads(data, max_bytes=W.nbytes - 1)
    with pytest.raises(ValueError, match="framework is 'numbers'"):
        at.loads(data, framework="numbers")


def test_what_dumps_refuses():
    with pytest.raises(at.PlaceError, match="sim:0"):
        at.dumps(at.tensor_copy(W, "sim:0").result())
    with pytest.raises(TypeError, match="'x'"):
        at.dumps({"x": object()})
    with pytest.raises(ValueError, match=r"both be named 'a\.b'"):
        at.dumps({"a": {"b": W}, "a.b": noise(1)})
    with pytest.raises(at.FormatError, match="complex128"):
        at.dumps({"x": np.zeros(2, "complex128")})


@pytest.mark.asyncio
async def test_an_array_that_a_transfer_is_still_to_fill_is_sent_with_its_new_values(sim):
    source = await at.tensor_copy(W, "sim:0")
    with held_stream():
        at.tensor_copy(source, out=(out := np.zeros_like(W)))
        iterator = at.iter_bytes(out)
        dumped = asyncio.ensure_future(asyncio.to_thread(at.dumps, out))
        await asyncio.sleep(0.02)
    assert_same(await at.receive(iterator), W)
    assert_same(at.loads(await dumped), W)


@pytest.mark.asyncio
async def test_a_small_message_needs_no_job_and_is_counted(monkeypatch):
    monkeypatch.setattr(Job, "start", None)
    before = at.statistics()
    near, far = socket.socketpair()
    with near, far:
        await at.send(near, {"w": W.T, "step": 1}, dtype="float16")
        await at.send(near, {"w": W, "step": 2})
        assert at.loads(far.recv(len(at.dumps({"w": W.T, "step": 1}, dtype="float16"))))["step"] == 1
        assert_same((await at.receive(far))["w"], W)
    after = at.statistics()
    assert [after.transfers[kind] - before.transfers.get(kind, 0) for kind in ("send", "receive")] == [2, 1]
    assert after.routes["stream->cpu"] - before.routes.get("stream->cpu", 0) == W.nbytes


@pytest.mark.asyncio
async def test_small_and_large_sends_keep_their_order_behind_a_slow_peer():
    arrays = [noise(nbytes, seed) for seed, nbytes in enumerate([MIB, 10, 2 * MIB, 10, MIB])]
    near, far = socket.socketpair()
    with near, far:
        sending = asyncio.gather(*(at.send(near, array) for array in arrays))
        for array in arrays:
            assert_same(await at.receive(far), array)
        await sending


@pytest.mark.asyncio
async def test_a_loop_of_small_messages_lets_other_tasks_run_and_can_be_cancelled():
    class Bottomless:
        async def send(self, data):
            pass

    async def endless():
        while True:
            yield data

    data, stream = at.dumps(W), endless()
    for call in (lambda: at.send(Bottomless(), W), lambda: at.receive(stream)):
        with anyio.move_on_after(0.01) as scope:
            for _ in range(100_000):
                await call()
        assert scope.cancelled_caught


@pytest.mark.parametrize("nbytes", [10, 5 * MIB])
@pytest.mark.asyncio
async def test_each_failed_call_counts_once_and_a_clean_end_does_not(nbytes):
    data = at.dumps(noise(nbytes), checksum=True)
    near, far = socket.socketpair()
    far.close()
    with near:
        for kind, call, count in [
            ("send", at.send(near, noise(nbytes)), 1),
            ("send", at.tensor_to_stream(near, noise(nbytes)), 1),
            ("receive", at.receive(items(b"no tensors at all", 9)), 1),
            ("receive", at.receive(items(data[:3], MIB)), 1),
            ("receive", at.receive(items(data[:-1], MIB)), 1),
            ("receive", at.receive(items(data[:-1] + bytes([data[-1] ^ 1]), MIB)), 1),
            ("receive", at.receive(items(data, MIB), max_bytes=1), 1),
            ("receive", at.receive(items(b"", 1)), 0),
            ("read", at.tensor_from_stream(items(data, MIB)), 1),
        ]:
            before = at.statistics()
            with pytest.raises((OSError, EOFError, at.FormatError)):
                await call
            after = at.statistics()
            assert after.failures.get(kind, 0) - before.failures.get(kind, 0) == count
            assert after.transfers.get(kind, 0) - before.transfers.get(kind, 0) == count


@pytest.mark.parametrize("kept", [[], [999], [3, 500, 999]])
def test_the_erased_rows_of_a_table_take_no_memory(kept):
    table = at.MapTensor("int64", "float32", 256, evict_filter_value=5)
    rows = pattern((1000, 256))
    table.put(np.arange(1000), rows)
    table.erase(np.setdiff1d(np.arange(1000), kept))
    message = at.dumps(table)
    for received in at.loads(message), asyncio.run(at.receive(io.BytesIO(message), "sim:0")):
        assert received.keys().result().tolist() == kept
        received.put([2000], rows[:1]).result()
        assert_same(received.values().result(), rows[[*kept, 0]])
        assert_same(received.get(np.array([2000, *kept])).result(), rows[[0, *kept]])
        assert received._table.rows.block.nbytes < len(message)
