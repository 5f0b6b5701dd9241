"""With the collector off, no verb keeps an array that its caller has dropped, whether it succeeds or fails."""

import asyncio
import io
import socket
import time
import weakref
from contextlib import suppress

import numpy as np
import pytest
from starlette.exceptions import HTTPException
from starlette.requests import Request

import asynctensor as at
from asynctensor.integrations.asgi import TensorResponse, read_tensors
from tests.streams.links import items
from tests.support import KIB, MIB, noise

VERBS = {}


def verb(function):
    """It takes a tree, the same tree as a message, and a folder. It gives any array that it was given."""
    VERBS[function.__name__] = function
    return function


def place_of(tree):
    return "cpu" if isinstance(tree["w"], np.ndarray) else "sim:0"


def request_with(body):
    async def receive():
        return {"type": "http.request", "body": body}

    return Request({"type": "http", "headers": []}, receive)


async def ignore(message):
    pass


@verb
async def copies(tree, message, folder):
    copy = await at.tensor_copy_sync(tree)
    await at.tensor_copy(tree, out=copy)
    await at.copy_rows(tree, copy, src_rows=[1], out_rows=[0])
    return copy["w"]


@verb
async def files(tree, message, folder):
    await at.save(tree, folder / "file")
    await at.load(folder / "file", out=tree)
    return (await at.load(folder / "file", place_of(tree)))["w"]


@verb
async def failing_files(tree, message, folder):
    with pytest.raises(OSError):
        await at.save(tree, folder)
    with pytest.raises(at.ChecksumError):
        await at.load(message[:-1] + bytes([message[-1] ^ 1]), out=tree)
    with pytest.raises(at.MismatchError):
        await at.load(message, out={"v": tree["w"]})


@verb
async def open_files(tree, message, folder):
    async with at.create(folder / "file", {"w": (tuple(tree["w"].shape), "uint8")}) as writer:
        await writer.write("w", tree["w"])
    async with at.open(folder / "file") as file:
        await file.read("w", out=tree["w"])
        async for _, array in file.stream(place_of(tree)):
            last = array
    return last


@verb
async def checkpoints(tree, message, folder):
    async with at.Checkpointer(folder) as checkpointer:
        await checkpointer.save(1, tree)
        await checkpointer.wait()
        await checkpointer.restore(out=tree)


@verb
async def publishing(tree, message, folder):
    async with at.Publisher(folder) as publisher:
        await publisher.publish(tree)
    update = await at.Subscriber(folder).fetch()
    await update.apply(out=tree)


@verb
async def prefetching(tree, message, folder):
    async for batch in at.prefetch([tree, tree], "sim:0"):
        last = batch["w"]
    return last


@verb
async def submitting(tree, message, folder):
    return await at.get_context(place_of(tree)).submit(lambda given: given["w"], tree)


@verb
async def streams(tree, message, folder):
    near, far = socket.socketpair()
    with near, far:
        _, received = await asyncio.gather(at.send(near, tree), at.receive(far, place_of(tree)))
    await at.receive(at.iter_bytes(tree), out=received)
    await at.tensor_to_stream(file := io.BytesIO(), tree["w"])
    return received["w"], await at.tensor_from_stream(io.BytesIO(file.getvalue()), place_of(tree))


@verb
async def failing_streams(tree, message, folder):
    near, far = socket.socketpair()
    far.close()
    with near, pytest.raises(ConnectionError):
        await at.send(near, tree)
    with pytest.raises(at.FormatError):
        await at.receive(items(message[:-1], MIB), out=tree)
    with pytest.raises(at.FormatError):
        await at.receive(items(message[:-1], MIB), place_of(tree))
    with pytest.raises(at.ChecksumError):
        await at.receive(items(message[:-1] + bytes([message[-1] ^ 1]), MIB), place_of(tree))


@verb
async def cancelled_streams(tree, message, folder):
    near, far = socket.socketpair()
    with near, far:
        near.sendall(message[:500])
        for call in (at.receive(far, out=tree), at.send(near, tree)):
            with suppress(TimeoutError):
                async with asyncio.timeout(0.02):
                    await call
    iterator = at.iter_bytes(tree)
    await anext(iterator)
    await iterator.aclose()


@verb
async def handlers(tree, message, folder):
    await TensorResponse(tree)({"type": "http"}, asyncio.Event().wait, ignore)
    await TensorResponse(tree)({"type": "http", "method": "HEAD"}, asyncio.Event().wait, ignore)
    return (await read_tensors(request_with(message), place_of(tree)))["w"]


@verb
async def failing_handlers(tree, message, folder):
    async def disconnect():
        return {"type": "http.disconnect"}

    async def hang_up(message):
        raise ConnectionResetError

    async def break_down(message):
        raise RuntimeError

    await TensorResponse(tree)({"type": "http"}, disconnect, ignore)
    await TensorResponse(tree)({"type": "http"}, asyncio.Event().wait, hang_up)
    with pytest.raises(RuntimeError):
        await TensorResponse(tree)({"type": "http"}, asyncio.Event().wait, break_down)
    for body in (message[:-1], message + b" "):
        with pytest.raises(HTTPException):
            await read_tensors(request_with(body), place_of(tree))
        with pytest.raises(HTTPException):
            await read_tensors(request_with(body), out=tree)


@pytest.mark.parametrize("place", ["cpu", "sim:0"])
@pytest.mark.parametrize("nbytes", [KIB, 5 * MIB])
@pytest.mark.parametrize("name", VERBS)
@pytest.mark.asyncio
async def test_arrays_are_freed_at_once(sim, no_collector, tmp_path, name, nbytes, place):
    array = noise(nbytes).reshape(2, -1)
    tree = await at.tensor_copy({"w": array}, place)
    given = await VERBS[name](tree, at.dumps({"w": array}, checksum=True), tmp_path)
    arrays = [tree["w"], *(given if isinstance(given, tuple) else [given])]
    references = [weakref.ref(each) for each in arrays if isinstance(each, np.ndarray)]
    del tree, given, arrays

    def held():
        return [each() is not None for each in references].count(True), sim.memory_in_use(0)

    deadline = time.monotonic() + 10  # our threads let go a moment after the caller has woken
    while held() != (0, 0) and time.monotonic() < deadline:
        await asyncio.sleep(0.005)
    assert held() == (0, 0)
