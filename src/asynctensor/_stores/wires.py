"""One way to read and write each kind of byte stream, on the caller's event loop. None reads ahead."""

import os
import socket
import sys
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple, TypeVar

import anyio
import anyio.lowlevel

from asynctensor._runtime.loops import drain, until_done
from asynctensor._runtime.settings import MIB
from asynctensor._runtime.steps import submit
from asynctensor._runtime.threads import unbounded
from asynctensor._stores import file_object
from asynctensor._stores.sequence import as_bytes

T = TypeVar("T")

_MOST_PER_TURN = MIB  # copied on the loop before other tasks get a turn


class Reader(NamedTuple):
    name: str
    read_some: Callable[[memoryview], Awaitable[int]]  # 0 at the end
    keeps_buffers: bool = False
    file: Any = None  # set if it can seek


class Writer(NamedTuple):
    name: str
    write: Callable[[memoryview], Awaitable[object]]
    keeps_buffers: bool = True
    flush: Callable[[], Awaitable[object]] | None = None


def reader_for(stream: Any) -> Reader:
    from anyio.abc import ByteReceiveStream

    name = _name(stream)
    asyncio = sys.modules.get("asyncio")
    if isinstance(stream, socket.socket):
        if hasattr(stream, "cipher"):  # TLS sockets take no flags, and buffer beyond what `select` sees
            return Reader(name, lambda view: in_thread(stream.recv_into, view, abandon=True), keeps_buffers=True)
        return Reader(name, lambda view: _use_socket(stream, stream.recv_into, anyio.wait_readable, view))
    if isinstance(stream, ByteReceiveStream):
        return Reader(name, _filling(stream.receive))
    if asyncio is not None and isinstance(stream, asyncio.StreamReader):
        return Reader(name, _filling(stream.read))
    if hasattr(stream, "receive_some"):
        return Reader(name, _filling(stream.receive_some))
    if _is_async(getattr(stream, "read", None)):
        return Reader(name, _filling(stream.read))
    if hasattr(stream, "read") or hasattr(stream, "readinto"):
        file_object.check_binary(stream, "read")
        pipe = not file_object.is_seekable(stream)
        return Reader(
            file_object.name_of(stream),
            lambda view: in_thread(file_object.read_some, stream, view, abandon=pipe),
            keeps_buffers=pipe,
            file=None if pipe else stream,
        )
    if hasattr(stream, "__aiter__"):
        return Reader(name, _filling(_Unread(stream).read))
    raise TypeError(
        f"cannot read from a {type(stream).__name__}; give an anyio byte stream, an asyncio StreamReader, "
        "a socket, a binary file object or an async iterable of bytes"
    )


def writer_for(stream: Any) -> Writer:
    name = _name(stream)
    if isinstance(stream, socket.socket):
        if hasattr(stream, "cipher"):
            return Writer(name, lambda view: in_thread(stream.sendall, view, abandon=True))
        return Writer(name, lambda view: _send_to_socket(stream, view), keeps_buffers=False)
    if hasattr(stream, "drain") and hasattr(stream, "write"):
        return Writer(name, lambda view: _write_and_drain(stream, view))
    for method in ("send_all", "send", "write"):
        if _is_async(send := getattr(stream, method, None)):
            return Writer(name, lambda view: send(as_bytes(view)))  # type: ignore[misc]
    if hasattr(stream, "write"):
        file_object.check_binary(stream, "write")
        pipe = not file_object.is_seekable(stream)
        return Writer(
            file_object.name_of(stream),
            lambda view: in_thread(file_object.write_fully, stream, as_bytes(view), abandon=pipe),
            flush=(lambda: in_thread(stream.flush, abandon=pipe)) if hasattr(stream, "flush") else None,
        )
    raise TypeError(
        f"cannot write to a {type(stream).__name__}; give an anyio byte stream, an asyncio StreamWriter, "
        "a socket or a binary file object"
    )


async def in_thread(function: Callable[..., T], *args: Any, abandon: bool = False) -> T:
    """Unless told to `abandon` it, a cancellation waits for the call, which may be using the caller's memory."""
    future = submit(unbounded, function, *args)
    try:
        await until_done(future)
    except anyio.get_cancelled_exc_class():
        if not abandon:
            await drain(future)
        raise
    return future.result()


def bytes_left(file: Any) -> int:
    position = file.tell()
    file.seek(0, os.SEEK_END)
    end = file.tell()
    file.seek(position)
    return max(0, int(end - position))


def _name(stream: Any) -> str:
    return "the socket" if isinstance(stream, socket.socket) else "the stream"


def _is_async(method: Any) -> bool:
    import inspect

    return inspect.iscoroutinefunction(method)


def _filling(receive: Callable[[int], Awaitable[Any]]) -> Callable[[memoryview], Awaitable[int]]:
    async def read_some(view: memoryview) -> int:
        try:
            data = await receive(min(len(view), _MOST_PER_TURN))
        except anyio.EndOfStream:
            return 0
        view[: len(data)] = data
        return len(data)

    return read_some


async def _use_socket(
    sock: socket.socket, move: Callable[..., int], ready: Callable[[Any], Awaitable[None]], view: memoryview
) -> int:
    """Leaves the socket's mode alone. One with a timeout would wait inside the call, so it is polled first."""
    view = view[:_MOST_PER_TURN]
    await (ready(sock) if sock.gettimeout() else anyio.lowlevel.checkpoint())
    while True:
        with suppress(BlockingIOError):
            return move(view, *((len(view),) if ready is anyio.wait_readable else ()), socket.MSG_DONTWAIT)
        await ready(sock)


async def _send_to_socket(sock: socket.socket, view: memoryview) -> None:
    while len(view):
        view = view[await _use_socket(sock, sock.send, anyio.wait_writable, view) :]


async def _write_and_drain(writer: Any, view: memoryview) -> None:
    for start in range(0, len(view), _MOST_PER_TURN):
        writer.write(view[start : start + _MOST_PER_TURN])
        await writer.drain()


class _Unread:
    """An iterable gives items of any size, so what follows one message is kept with it for the next."""

    _by_stream: ClassVar[weakref.WeakKeyDictionary[Any, list[Any]]] = weakref.WeakKeyDictionary()

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        state: list[Any] = [None, memoryview(b"")]  # its iterator if that is another object, and the bytes
        try:
            self._state = vars(stream).setdefault("_asynctensor_unread", state)
        except TypeError:
            try:
                self._state = self._by_stream.setdefault(stream, state)
            except TypeError:
                raise TypeError(f"a {type(stream).__name__} cannot keep unread bytes; wrap it in a generator") from None

    async def read(self, most: int) -> memoryview:
        iterator: AsyncIterator[Any] = self._state[0] or aiter(self._stream)
        if iterator is not self._stream:
            self._state[0] = iterator
        await anyio.lowlevel.checkpoint()
        while not len(self._state[1]):
            try:
                item = await anext(iterator)
            except StopAsyncIteration:
                break
            if not isinstance(item, bytes | bytearray | memoryview):
                raise TypeError(f"the iterable gave a {type(item).__name__}, not bytes")
            self._state[1] = memoryview(bytes(item))
        data: memoryview = self._state[1][:most]
        self._state[1] = self._state[1][most:] or memoryview(b"")
        return data
