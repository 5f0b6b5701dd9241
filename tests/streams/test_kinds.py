"""Every kind of stream, on every loop."""

import gzip
import io
import socket
import time
from functools import partial

import anyio
import numpy as np
import pytest

import asynctensor as at
from tests.streams.links import every_kind, link, network_kinds, together
from tests.support import MIB, assert_same, noise, pattern

pytestmark = pytest.mark.anyio

LARGE = noise(5 * MIB + 3)
ENDLESS = np.broadcast_to(np.zeros(MIB, "uint8"), (1000, MIB))


@pytest.fixture
def anyio_backend(every_loop):
    return every_loop


@every_kind
async def test_messages_and_records_in_a_row_and_then_the_end(kind, device):
    matrix = pattern((600, 700))
    on_device = await at.tensor_copy(matrix, device)
    async with link(kind) as (writer, reader, end):

        async def write():
            await at.send(writer, {"large": LARGE, "step": 3, "rest": [matrix.T, pattern(())]})
            await at.send(writer, {})
            await at.tensor_to_stream(writer, on_device)
            await at.send(writer, on_device, checksum=True)
            await end()

        async def read():
            results = [await at.receive(reader), await at.receive(reader)]
            results += [await at.tensor_from_stream(reader, seek=700, shape=(2, 700)), await at.receive(reader, device)]
            with pytest.raises(EOFError):
                await at.receive(reader)
            return results

        _, (tree, empty, rows, last) = await together(write, read)
    assert (tree["step"], empty) == (3, {})
    for actual, expected in [(tree["large"], LARGE), (tree["rest"][0], matrix.T), (rows, matrix[1:3]), (last, matrix)]:
        assert_same(actual, expected)


@every_kind
async def test_a_message_arrives_without_the_stream_ending(kind):
    async with link(kind) as (writer, reader, _):
        with anyio.fail_after(20):
            _, array = await together(partial(at.send, writer, LARGE[:5]), partial(at.receive, reader))
    assert_same(array, LARGE[:5])


@network_kinds
async def test_a_peer_that_does_not_read_holds_the_sender_back_until_it_is_cancelled(kind):
    before = at.statistics().transfers_in_flight
    async with link(kind) as (writer, _, _):
        with anyio.move_on_after(0.1) as scope:
            await at.send(writer, ENDLESS)
        assert scope.cancelled_caught
        assert (at.statistics().transfers_in_flight, at.statistics().staging_in_use) == (before, 0)


@pytest.mark.parametrize("kind", ["socket", "raw pipe"])
async def test_a_cancelled_receive_writes_no_more_into_out(kind):
    await at.send(file := io.BytesIO(), np.ones(40_000, "uint8"))
    data, out = file.getvalue(), np.zeros(40_000, "uint8")
    async with link(kind) as (writer, reader, _):
        write = writer.sendall if kind == "socket" else writer.write
        write(data[:-1000])
        with anyio.move_on_after(0.1) as scope:
            await at.receive(reader, out=out)
        assert (scope.cancelled_caught, at.statistics().transfers_in_flight) == (True, 0)
        out[:] = 0
        write(data[-1000:])
        time.sleep(0.02)
    assert not out.any()


@network_kinds
async def test_a_timeout_between_messages_loses_nothing(kind):
    async with link(kind) as (writer, reader, _):
        with anyio.move_on_after(0.01):
            await at.receive(reader)
        await at.send(writer, LARGE[:100])
        assert_same(await at.receive(reader), LARGE[:100])


@network_kinds
async def test_concurrent_sends_do_not_interleave(kind):
    arrays = [noise(2 * MIB, seed) for seed in range(4)]
    async with link(kind) as (writer, reader, _):

        async def read():
            return [await at.receive(reader) for _ in arrays]

        received, *_ = await together(read, *(partial(at.send, writer, array) for array in arrays))
    assert sorted(each.tobytes() for each in received) == sorted(each.tobytes() for each in arrays)


async def test_concurrent_receives_are_refused():
    async with link("socket") as (_, reader, _):
        with pytest.raises(RuntimeError, match="another task is reading"):
            await together(partial(at.receive, reader), partial(at.receive, reader))


async def test_one_socket_sends_and_receives_at_once():
    async with link("socket") as (near, far, _):
        sends = partial(at.send, near, LARGE), partial(at.send, far, LARGE[::-1])
        _, _, there, back = await together(*sends, partial(at.receive, far), partial(at.receive, near))
        assert near.gettimeout() is None
    assert_same(there, LARGE)
    assert_same(back, LARGE[::-1])


async def test_a_peer_that_hangs_up_fails_the_send():
    async with link("socket") as (writer, reader, _):
        reader.shutdown(socket.SHUT_RDWR)
        reader.close()
        with pytest.raises(ConnectionError):
            await at.send(writer, ENDLESS)


async def test_a_compressed_file_is_read_once_for_all_its_messages():
    class Counting(io.BytesIO):
        count = 0

        def read(self, most=-1):
            self.count += len(data := super().read(most))
            return data

    stored = Counting()
    with gzip.open(stored, "wb") as file:
        for seed in range(8):
            await at.send(file, noise(50_000, seed))
    stored.seek(0)
    with gzip.open(stored) as file:
        for seed in range(8):
            assert_same(await at.receive(file), noise(50_000, seed))
    assert stored.count == len(stored.getvalue())
