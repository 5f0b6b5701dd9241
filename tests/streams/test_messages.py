"""What `send` writes and what `receive` accepts."""

import asyncio
import gc
import io
import json
import socket

import anyio
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import asynctensor as at
from asynctensor._stores.stream import pump
from tests.streams.links import TwelveAtATime, TwelveAtATimeAsync, every_reader, items, link
from tests.support import KIB, MIB, assert_same, eventually, held_stream, noise, pattern


async def encoded(tree, **options):
    await at.send(file := io.BytesIO(), tree, **options)
    return file.getvalue()


def header_of(entries):
    text = json.dumps(entries).encode()
    return len(text).to_bytes(8, "little") + text


def announcing(nbytes):
    return header_of({"w": {"dtype": "U8", "shape": [nbytes], "data_offsets": [0, nbytes]}})


@pytest.mark.parametrize("checksum", [False, True])
@pytest.mark.asyncio
async def test_the_bytes_are_a_safetensors_file(place, checksum):
    tree = {"a": pattern((300, 1000)), "b": noise(3), "c": pattern(7, "int64")}
    data = await encoded(await at.tensor_copy(tree, place), checksum=checksum)
    for theirs in (safetensors.numpy.load(data), await at.load(data)):
        for name, array in tree.items():
            assert_same(theirs[name], array)


@every_reader
@pytest.mark.asyncio
async def test_messages_of_the_reference_writer_in_a_row(reader, place):
    trees = [{"w": pattern((9, 11), seed=seed), "odd": noise(5)} for seed in range(3)]
    stream = reader(b"".join(map(safetensors.numpy.save, trees)))
    for tree in trees:
        assert_same((await at.receive(stream, place))["w"], tree["w"])
    for _ in range(2):
        with pytest.raises(EOFError):
            await at.receive(stream)


@pytest.mark.parametrize("writer", [TwelveAtATime, TwelveAtATimeAsync])
@pytest.mark.asyncio
async def test_writes_of_12_bytes(writer):
    await at.send(stream := writer(), tree := {"w": pattern(500), "step": 1})
    assert stream.inner.getvalue() == await encoded(tree)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)])
@pytest.mark.parametrize("layout", ["x", "xw", "wxw", "wx"])
@pytest.mark.asyncio
async def test_empty_and_scalar_shapes(place, shape, layout):
    tree = [pattern(shape if each == "x" else 3) for each in layout]
    stream = items(2 * await encoded(await at.tensor_copy(tree, place)), 50)
    for _ in range(2):
        for actual, expected in zip(await at.receive(stream, place), tree, strict=True):
            assert_same(actual, expected)


@pytest.mark.parametrize("checksum", [False, True])
@pytest.mark.asyncio
async def test_casts_and_strides_across_the_borders_of_pieces(place, checksum):
    wide = pattern((1100, 1001), "float64")
    data = await encoded(
        {"w": await at.tensor_copy(wide.T, place), "odd": noise(1)}, dtype="float32", checksum=checksum
    )
    out = await at.tensor_copy({"w": np.zeros((1100, 1001)).T, "odd": noise(1, seed=5)}, place)
    result = await at.receive(items(data, 100_003), out=out, cast=True)
    assert result["w"] is out["w"]
    assert_same(out["w"], wide.T.astype("float32").astype("float64"))


@pytest.mark.asyncio
async def test_elements_that_straddle_pieces_and_a_small_pool(device, tiny_chunks):
    wide = pattern(1_100_000)
    entries = {
        "odd": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]},
        "w": {"dtype": "F32", "shape": [wide.size], "data_offsets": [1, 1 + wide.nbytes]},
    }
    stream = items(2 * (header_of(entries) + b"\7" + wide.tobytes()), MIB)
    out = await at.tensor_copy({"odd": noise(1), "w": np.zeros(wide.size)}, device)
    await at.receive(stream, out=out, cast=True)
    assert_same(out["w"], wide.astype("float64"))
    assert_same((await at.receive(stream, device))["w"], wide)


@pytest.mark.parametrize("checksum", [False, True])
@pytest.mark.asyncio
async def test_large_host_arrays_across_the_borders_of_their_larger_pieces(checksum):
    tree = {"a": noise(17 * MIB + 1), "b": noise(5), "c": noise(16 * MIB, seed=1)}
    received = await at.receive(items(await encoded(tree, checksum=checksum), MIB + 1))
    for name, array in tree.items():
        assert_same(received[name], array)


@pytest.mark.asyncio
async def test_many_small_tensors(place):
    tree = {str(index): noise(KIB + index, index) for index in range(1500)}
    received = await at.receive(items(await encoded(await at.tensor_copy(tree, place)), MIB), place)
    received = await at.tensor_copy(received, "cpu", framework="numpy")
    assert all(received[name].tobytes() == array.tobytes() for name, array in tree.items())


@pytest.mark.asyncio
async def test_bfloat16_and_frameworks():
    torch = pytest.importorskip("torch")
    data = await encoded({"w": (tensor := torch.arange(6.0).reshape(2, 3))}, dtype="bfloat16")
    assert (await at.receive(io.BytesIO(data)))["w"].dtype == ml_dtypes.bfloat16
    assert torch.equal((await at.receive(io.BytesIO(data), framework="torch"))["w"], tensor.bfloat16())


@pytest.mark.asyncio
async def test_a_tied_out_still_consumes_the_whole_message():
    w, tied = noise(5 * MIB), np.zeros(5 * MIB, "uint8")
    stream = items(await encoded({"a": w, "b": w}) + await encoded(w[:3]), MIB)
    await at.receive(stream, out={"a": tied, "b": tied})
    assert_same(tied, w)
    assert_same(await at.receive(stream), w[:3])


@every_reader
@pytest.mark.parametrize("kept", [1, 8, 20, -1])
@pytest.mark.asyncio
async def test_an_end_inside_a_message_is_not_a_clean_one(reader, kept):
    with pytest.raises(at.FormatError, match="cut short"):
        await at.receive(reader((await encoded(pattern(50)))[:kept]))


@pytest.mark.parametrize("data", [bytes(8), b"GET / HTTP/1.1\r\n", header_of([1]), header_of({"w": {"dtype": "F5"}})])
@pytest.mark.asyncio
async def test_what_is_not_a_message(data):
    with pytest.raises(at.FormatError):
        await at.receive(items(data, 12))


@pytest.mark.asyncio
async def test_a_checksum_finds_damage(place):
    data = bytearray(await encoded({"w": noise(9 * MIB)}, checksum=True))
    data[5 * MIB] ^= 1
    with pytest.raises(at.ChecksumError, match="'w'"):
        await at.receive(items(data, MIB), place)


@pytest.mark.asyncio
async def test_max_bytes_is_checked_before_any_allocation(sim):
    sim.memory = 0
    for nbytes, limit in [((1 << 30) + 1, None), (1001, 1000), (1 << 60, 1 << 40)]:
        with pytest.raises(at.LimitError, match=f"{nbytes} bytes of tensors, and max_bytes is {limit or 1 << 30}"):
            await at.receive(items(announcing(nbytes), 12), "sim:0", max_bytes=limit)
    with pytest.raises(at.LimitError, match="header of 50000000 bytes"):
        await at.receive(items((50_000_000).to_bytes(8, "little"), 12), max_bytes=1000)
    with pytest.raises(at.FormatError, match="cut short"):
        await at.receive(io.BytesIO(announcing(1 << 29)), "sim:0")


@pytest.mark.parametrize("way", ["place", "like", "record"])
@pytest.mark.asyncio
async def test_a_peer_gets_device_memory_only_once_it_has_sent_a_quarter(sim, way):
    array = noise(9 * MIB + 1)
    await (at.tensor_to_stream if way == "record" else at.send)(file := io.BytesIO(), array)
    data = file.getvalue()
    options = {"like": await at.tensor_copy(array, "sim:0")} if way == "like" else {"place": "sim:0"}
    in_use = []

    async def peer():
        for part in (data[:KIB], data[KIB : 2 * MIB], data[2 * MIB : 5 * MIB], data[5 * MIB :]):
            yield part
            in_use.append(sim.memory_in_use(0) - before)

    before = sim.memory_in_use(0)
    assert_same(await (at.tensor_from_stream if way == "record" else at.receive)(peer(), **options), array)
    assert in_use[:2] == [0, 0]
    assert in_use[2] >= array.nbytes


@pytest.mark.asyncio
async def test_max_bytes_counts_the_tensors():
    assert (await at.receive(items(announcing(1000) + bytes(1000), 99), max_bytes=1000))["w"].shape == (1000,)


@pytest.mark.asyncio
async def test_out_is_the_default_limit_and_is_checked_before_a_byte_moves():
    out = {"w": np.ones(10, "uint8")}
    with pytest.raises(at.LimitError, match="room for 10"):
        await at.receive(items(announcing(11) + bytes(11), 12), out=out)
    with pytest.raises(at.MismatchError, match="'w'"):
        await at.receive(items(announcing(9) + bytes(9), 12), out=out)
    assert out["w"].all()


@pytest.mark.asyncio
async def test_wrong_arguments_move_no_bytes():
    file = io.BytesIO(data := await encoded(pattern(3)))
    for error, attempt in [
        (TypeError, lambda: at.send(file, {"x": object()})),
        (TypeError, lambda: at.send("a path", pattern(3))),
        (TypeError, lambda: at.send(io.StringIO(), pattern(3))),
        (TypeError, lambda: at.receive(data)),
        (TypeError, lambda: at.receive(items("text", 2))),
        (ValueError, lambda: at.receive(file, max_bytes=-1)),
        (at.PlaceError, lambda: at.receive(file, "moon")),
    ]:
        with pytest.raises(error):
            await attempt()
    assert (file.tell(), file.getvalue()) == (0, data)


class Collector:
    """Keeps what it is given, as a transport may."""

    def __init__(self, after_write=lambda: None):
        self.parts, self._after_write = [], after_write

    def write(self, data):
        self.parts.append(data)

    async def drain(self):
        self._after_write()


@pytest.mark.asyncio
async def test_a_transport_never_holds_the_callers_memory():
    array = noise(3 * MIB)
    expected = await encoded(array)
    await at.send(stream := Collector(), array)
    array[:] = 0
    assert b"".join(stream.parts) == expected
    assert max(map(len, stream.parts)) <= 512 * KIB


@pytest.mark.asyncio
async def test_a_tensor_changed_in_mid_send_is_not_delivered():
    tensor = pytest.importorskip("torch").zeros(MIB)
    with pytest.raises(at.AsyncTensorError, match="changed in place"):
        await at.send(stream := Collector(lambda: tensor.add_(1)), tensor)
    with pytest.raises(at.FormatError, match="cut short"):
        await at.receive(io.BytesIO(b"".join(stream.parts)))


@pytest.mark.asyncio
async def test_a_send_waits_for_the_callers_stream(sim):
    source = await at.tensor_copy(pattern(1000), "sim:0")
    with held_stream():
        sending = asyncio.create_task(at.send(stream := Collector(), source))
        await asyncio.sleep(0.05)
        assert stream.parts == []
    await sending
    assert_same(await at.receive(io.BytesIO(b"".join(stream.parts))), source)


@pytest.mark.asyncio
async def test_the_device_and_the_network_overlap(sim):
    source, data = await at.tensor_copy(noise(24 * MIB), "sim:0"), await encoded(noise(24 * MIB))
    sim.fail(after=8)
    with pytest.raises(at.DeviceError):
        await at.send(stream := Collector(), source)
    assert 0 < sum(map(len, stream.parts)) < 24 * MIB
    sim.recover()
    sim.fail()
    with pytest.raises(at.DeviceError):
        await at.receive(file := io.BytesIO(data), "sim:0")
    assert file.tell() < len(data)


@pytest.mark.asyncio
async def test_a_task_cancelled_twice_has_let_go_when_it_ends(sim):
    sim.latency = 0.05
    async with link("socket") as (writer, _, _):
        task = asyncio.create_task(at.send(writer, await at.tensor_copy(noise(8 * MIB), "sim:0")))
        for _ in range(2):
            await asyncio.sleep(0.01)
            task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert (at.statistics().transfers_in_flight, at.statistics().staging_in_use) == (0, 0)


@pytest.mark.asyncio
async def test_a_send_behind_one_that_stopped_in_mid_message_writes_nothing():
    """Its bytes would complete the first message, which would arrive with wrong values."""
    written, stalled = [], anyio.Event()

    class Stalling:
        async def send(self, data):
            written.append(data)
            if len(written) == 2:
                stalled.set()
                await anyio.sleep_forever()

    async def first():
        with scope:
            await at.send(stream, noise(MIB))

    async def second():
        with pytest.raises(ConnectionAbortedError, match="stopped in mid-message"):
            await at.send(stream, noise(MIB, 1))

    stream, scope = Stalling(), anyio.CancelScope()
    async with anyio.create_task_group() as group:
        group.start_soon(first)
        await stalled.wait()
        group.start_soon(second)
        await anyio.wait_all_tasks_blocked()
        scope.cancel()
    assert len(written) == 2


@pytest.mark.parametrize("nbytes", [900 * KIB, 4 * MIB], ids=["without a job", "with one"])
@pytest.mark.asyncio
async def test_a_send_that_is_tried_again_does_not_complete_the_first_message(nbytes):
    near, far = socket.socketpair()
    with near, far:
        near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16 * KIB)
        sending = asyncio.create_task(at.send(near, noise(nbytes)))
        await anyio.wait_readable(far)
        sending.cancel()
        await asyncio.wait([sending])
        for size in (1, nbytes):
            with pytest.raises(ConnectionAbortedError, match="stopped in mid-message"):
                await asyncio.wait_for(at.send(near, noise(size)), 60)
    key = id(near)
    del near, sending

    def is_forgotten():
        gc.collect()
        return key not in pump._lines

    await asyncio.sleep(0)  # the loop lets go of the tasks
    eventually(is_forgotten)


@pytest.mark.asyncio
async def test_a_small_send_that_is_cancelled_as_it_drains_leaves_the_stream_usable():
    near, far = socket.socketpair()
    near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16 * KIB)
    with far:
        _, writer = await asyncio.open_connection(sock=near)
        for value in range(3):
            held = writer.transport.get_write_buffer_size()
            sending = asyncio.create_task(at.send(writer, np.full(200 * KIB, value, np.uint8)))
            while not sending.done() and writer.transport.get_write_buffer_size() <= held:
                await asyncio.sleep(0)
            sending.cancel()
            await asyncio.wait([sending])
            assert sending.cancelled()
        assert [(await at.receive(far))[-1] for _ in range(3)] == [0, 1, 2]
        writer.close()


@pytest.mark.parametrize("place", ["cpu", "sim:0"], ids=["without a job", "with one"])
@pytest.mark.asyncio
async def test_a_websocket_that_refused_a_whole_frame_stays_usable(place):
    websockets, events = pytest.importorskip("starlette.websockets"), []

    async def connect():
        return {"type": "websocket.connect"}

    async def send(event):
        events.append(event)

    websocket = websockets.WebSocket({"type": "websocket"}, connect, send)
    array = at.tensor_copy(noise(10), place).result()
    with pytest.raises(RuntimeError):
        await at.send(websocket, array)
    await websocket.accept()
    await at.send(websocket, array)
    assert_same(at.loads(events[-1]["bytes"]), noise(10))


@pytest.mark.asyncio
async def test_a_file_can_be_rewound_after_a_send_that_stopped():
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError("it is full")

    with pytest.raises(OSError, match="it is full"):
        await at.send(file := Full(), noise(10))
    file.write = super(Full, file).write
    await at.send(file, noise(10))
    assert_same(at.loads(file.getvalue()), noise(10))


@pytest.mark.asyncio
async def test_a_datagram_socket_is_refused():
    near, far = socket.socketpair(type=socket.SOCK_DGRAM)
    with near, far:
        with pytest.raises(TypeError, match="not a byte stream"):
            await at.send(near, noise(3))
        with pytest.raises(TypeError, match="not a byte stream"):
            await at.receive(far)


@pytest.mark.asyncio
async def test_a_limit_that_is_no_whole_number_is_named():
    with pytest.raises(TypeError, match="max_bytes must be a whole number"):
        await at.receive(io.BytesIO(), max_bytes=1e9)


def test_a_tree_has_only_the_keys_that_could_be_sent_back():
    def holding(key):
        return header_of({"__metadata__": {"asynctensor.v1": json.dumps({"tree": {"dict": [[key], [1]]}})}})

    assert at.loads(holding(3)) == {3: 1}
    for key in (None, 1.5, {"bytes": ""}):
        assert at.loads(holding(key)) == {}  # an unsealed description that does not fit is passed over


def test_a_limit_may_be_a_size_as_text():
    assert_same(at.loads(at.dumps(noise(1000)), max_bytes="1kB"), noise(1000))
    with pytest.raises(at.LimitError, match="max_bytes is 1000"):
        at.loads(at.dumps(noise(1001)), max_bytes="1kB")
