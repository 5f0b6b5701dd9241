"""One way to read and write each kind of byte stream, on the caller's event loop. None reads ahead.

Every coroutine here is an event loop's, not one of ours.
"""

import inspect
import os
import socket
import sys
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar, NamedTuple, TypeAlias, TypeVar

import anyio
import anyio.lowlevel

from asynctensor._runtime.loops import drain, until_done
from asynctensor._runtime.settings import KIB, MIB
from asynctensor._runtime.tasks import submit
from asynctensor._runtime.threads import unbounded
from asynctensor._stores import file_object
from asynctensor._stores.sequence import as_bytes
from asynctensor._stores.stream import web

if TYPE_CHECKING:
    import asyncio
    import ssl

T = TypeVar("T")
Bytes: TypeAlias = bytes | bytearray | memoryview

_MOST_PER_TURN = MIB  # copied on the loop before other tasks get a turn
_SLICE_BYTES = 512 * KIB  # of a copy for a transport: it stays in the cache, and is all that a stalled peer holds
_FILE_SLICE_BYTES = 4 * MIB  # each write to a file object costs a hop to a thread and back
_GROWTH_BYTES = 256 * KIB  # of a buffer that is allocated before its bytes have come
_ASYNCIO_READ_BYTES = 256 * KIB  # what its transports receive at once
_NO_BYTES = memoryview(b"")


class Reader(NamedTuple):
    name: str
    read: Callable[[int], Awaitable[Bytes]]  # up to that many bytes, and none at the end
    read_into: Callable[[memoryview], Awaitable[int]] | None = None  # where that spares a copy
    keeps_buffers: bool = False
    file: Any = None  # set if it can seek at no cost

    async def read_some(self, view: memoryview) -> int:
        """Fill the start of `view`, and give the count: 0 at the end."""
        if self.read_into is not None:
            return await self.read_into(view)
        data = await self.read(len(view))
        view[: len(data)] = data
        return len(data)


class Writer(NamedTuple):
    """`write` takes all of a view, and nothing touches the view once it has returned or been cancelled."""

    name: str
    write: Callable[[memoryview], Awaitable[object]]
    slice_bytes: int = _SLICE_BYTES  # the most to give it at once
    flush: Callable[[], Awaitable[object]] | None = None
    is_file: bool = False
    can_seek: bool = False  # so its owner can take back a part of a message
    is_atomic: bool = False  # a write that fails or is cancelled has passed on all of its bytes or none


def reader_for(stream: Any) -> Reader:
    asyncio = sys.modules.get("asyncio")
    if asyncio is not None and isinstance(stream, asyncio.StreamReader):
        return Reader("the stream", partial(_read_exactly, stream))
    if _is_tls_socket(stream):
        return _file_reader(_TlsFile(stream), "the socket")
    if isinstance(stream, socket.socket):
        sock = _stream_socket(stream)
        return Reader("the socket", partial(_read_from_socket, sock), partial(_receive_from_socket, sock))
    if (body := web.body_of(stream)) is not None:
        return Reader("the WebSocket" if web.is_websocket(stream) else "the body", _Unread.of(stream).reader(body))
    from anyio.abc import ByteReceiveStream

    stream = web.content_of(stream)
    if isinstance(stream, ByteReceiveStream):
        return Reader("the stream", partial(_read_with, stream.receive))
    if hasattr(stream, "receive_some"):
        return Reader("the stream", partial(_read_with, stream.receive_some))
    is_iterable = hasattr(stream, "__aiter__")
    if _is_async(getattr(stream, "read", None)):
        if not is_iterable or inspect.signature(stream.read).parameters:  # that of a gRPC call takes no size
            return Reader("the stream", partial(_read_with, stream.read))
    elif hasattr(stream, "read") or hasattr(stream, "readinto"):
        file_object.check_binary(stream, "read")
        return _file_reader(stream, file_object.name_of(stream))
    if is_iterable:
        return Reader("the stream", _Unread.of(stream).reader(lambda: stream))
    advice = web.advice_for(stream, sending=False) or (
        "give an anyio byte stream, an asyncio StreamReader, a socket, a binary file object, "
        "an async iterable of bytes, a WebSocket, or a request or response of httpx or aiohttp"
    )
    raise TypeError(f"cannot read from a {type(stream).__name__}; {advice}")


def reader_for_one_message(items: AsyncIterable[object], name: str) -> Reader:
    """For an iterable that nobody will read again, and so need not keep what follows the message."""
    return Reader(name, _Unread().reader(lambda: items))


def writer_for(stream: Any) -> Writer:
    asyncio = sys.modules.get("asyncio")
    if asyncio is not None and type(stream) is asyncio.StreamWriter:  # the commonest, without the tests below
        return _draining_writer(stream)
    if _is_tls_socket(stream):
        return _file_writer(_TlsFile(stream), "the socket")
    if isinstance(stream, socket.socket):
        return Writer("the socket", partial(_send_to_socket, _stream_socket(stream)), _MOST_PER_TURN)
    if web.is_websocket(stream):
        return Writer("the WebSocket", partial(_send_copy, stream.send_bytes), is_atomic=True)
    for method in () if web.is_http_client(stream) else ("send_all", "send", "write"):
        if _is_async(getattr(stream, method, None)):
            flush = getattr(stream, "flush", None)
            return Writer(
                "the stream",
                partial(_send_copy, getattr(stream, method)),
                flush=flush if _is_async(flush) else None,
                can_seek=hasattr(stream, "seek"),
            )
    if hasattr(stream, "drain") and hasattr(stream, "write"):
        return _draining_writer(stream)
    if hasattr(stream, "write"):
        file_object.check_binary(stream, "write")
        return _file_writer(stream, file_object.name_of(stream))._replace(slice_bytes=_FILE_SLICE_BYTES)
    advice = web.advice_for(stream, sending=True) or (
        "give an anyio byte stream, an asyncio StreamWriter, a socket, a WebSocket or a binary file object"
    )
    raise TypeError(f"cannot write to a {type(stream).__name__}; {advice}")


def _draining_writer(stream: Any) -> Writer:
    slice_bytes = _SLICE_BYTES // 2  # asyncio copies it again
    return Writer("the stream", partial(_write_and_drain, stream), slice_bytes, is_atomic=True)


def _file_reader(file: Any, name: str) -> Reader:
    """A read from a pipe cannot be stopped, so a cancellation leaves it behind, with a private buffer."""
    pipe = not file_object.is_seekable(file)
    read_into = partial(in_thread, file_object.read_fully, file, abandon=pipe)

    async def read(most: int) -> Bytes:
        view = memoryview(bytearray(min(most, _GROWTH_BYTES)))
        return view[: await read_into(view)]

    return Reader(name, read, read_into, keeps_buffers=pipe, file=None if pipe or _is_compressed(file) else file)


def _is_compressed(file: object) -> bool:
    """Such a file seeks by decompressing, so asking its size for each message would read it whole each time."""
    return type(file).__module__.partition(".")[0] in ("gzip", "bz2", "lzma", "zipfile", "compression")


def _file_writer(file: Any, name: str) -> Writer:
    pipe = not file_object.is_seekable(file)
    return Writer(
        name,
        lambda view: in_thread(file_object.write_fully, file, as_bytes(view), abandon=pipe),
        _MOST_PER_TURN,
        partial(in_thread, file.flush, abandon=pipe) if hasattr(file, "flush") else None,
        is_file=True,
        can_seek=not pipe,
    )


async def in_thread(function: Callable[..., T], *args: object, abandon: bool = False) -> T:
    """Unless told to `abandon` it, a cancellation waits for the call, which may be using the caller's memory."""
    future = submit(unbounded, function, *args)
    try:
        await until_done(future)
    except anyio.get_cancelled_exc_class():
        if not abandon:
            await drain(future)
        raise
    return future.result()


def bytes_left(file: BinaryIO) -> int:
    position = file.tell()
    file.seek(0, os.SEEK_END)
    end = file.tell()
    file.seek(position)
    return max(0, end - position)


def _is_async(method: object) -> bool:
    return inspect.iscoroutinefunction(method)


async def _read_with(receive: Callable[[int], Awaitable[Bytes | str]], most: int) -> Bytes:
    try:
        data = await receive(min(most, _MOST_PER_TURN))
    except anyio.EndOfStream:
        return b""
    if isinstance(data, str):
        raise TypeError("the stream gave text, not bytes; open it in binary mode")
    if len(data) > most:
        raise ValueError(f"the stream gave {len(data)} bytes when it was asked for {most}")
    return data


async def _read_exactly(reader: "asyncio.StreamReader", most: int) -> bytes:
    """With `read`, asyncio empties its buffer each time and allocates the next just behind the bytes received.

    They are then 16 bytes apart within their pages, which makes the copy ten times slower on AMD's Zen.
    """
    try:
        return await reader.readexactly(min(most, _ASYNCIO_READ_BYTES))
    except sys.modules["asyncio"].IncompleteReadError as ended:
        return bytes(ended.partial)


def _stream_socket(sock: socket.socket) -> socket.socket:
    if sock.type != socket.SOCK_STREAM:  # a read of part of a packet would drop the rest
        raise TypeError(f"the socket is not a byte stream: its type is {sock.type!r}, not SOCK_STREAM")
    return sock


# A socket's mode is left alone. One with a timeout would wait inside the call, so it is polled first.


def _read_from_socket(sock: socket.socket, most: int) -> Awaitable[bytes]:
    return _once_readable(sock, sock.recv, min(most, _GROWTH_BYTES))


def _receive_from_socket(sock: socket.socket, view: memoryview) -> Awaitable[int]:
    return _once_readable(sock, sock.recv_into, view, min(len(view), _MOST_PER_TURN))


async def _once_readable(sock: socket.socket, receive: Callable[..., T], *args: object) -> T:
    if sock.gettimeout():
        await anyio.wait_readable(sock)
    while True:
        with suppress(BlockingIOError):
            return receive(*args, socket.MSG_DONTWAIT)
        await anyio.wait_readable(sock)


async def _send_to_socket(sock: socket.socket, view: memoryview) -> None:
    while len(view):
        if sock.gettimeout():
            await anyio.wait_writable(sock)
        try:
            view = view[sock.send(view, socket.MSG_DONTWAIT) :]
        except BlockingIOError:
            await anyio.wait_writable(sock)


async def _send_copy(send: Callable[[bytes], Awaitable[object]], view: memoryview) -> None:
    while len(view):
        count = await send(as_bytes(view))  # raw files and trio's sockets may take a part, and say how much
        view = view[count if type(count) is int else len(view) :]


async def _write_and_drain(writer: "asyncio.StreamWriter", view: memoryview) -> None:
    writer.write(as_bytes(view))  # a transport may hold what it was given after it has drained
    await writer.drain()


def _is_tls_socket(stream: object) -> bool:
    ssl = sys.modules.get("ssl")
    return ssl is not None and isinstance(stream, ssl.SSLSocket)


class _TlsFile:
    """A TLS socket takes no flags, and buffers beyond what `select` sees, so it is used as a pipe is."""

    def __init__(self, sock: "ssl.SSLSocket") -> None:
        if sock.gettimeout() == 0:
            raise ValueError("a TLS socket must be in blocking mode; or use anyio's TLSStream or asyncio's streams")
        self.readinto, self.write = sock.recv_into, sock.sendall


class _Unread:
    """An iterable gives items of any size, so what follows one message is kept with it for the next."""

    _by_stream: ClassVar[weakref.WeakKeyDictionary[Any, "_Unread"]] = weakref.WeakKeyDictionary()

    def __init__(self, owner: object = None) -> None:
        self._owner_id = id(owner)  # of the object that this is kept with
        self._iterator: AsyncIterator[object] | None = None
        self._empty_items = 0  # in a row
        self._bytes = _NO_BYTES

    @classmethod
    def of(cls, stream: Any) -> "_Unread":
        with suppress(TypeError):
            return vars(stream).setdefault("_asynctensor_unread", cls(stream))  # type: ignore[no-any-return]
        with suppress(TypeError):
            return cls._by_stream.setdefault(stream, cls(stream))
        with suppress(TypeError):
            if (iterator := aiter(stream)) is aiter(stream):  # as with the requests of a gRPC server
                return cls._by_stream.setdefault(iterator, cls(iterator))
        raise TypeError(f"a {type(stream).__name__} cannot keep unread bytes; wrap it in a generator")

    def reader(self, items: Callable[[], AsyncIterable[object]]) -> Callable[[int], Awaitable[Bytes]]:
        return partial(self._read, items)

    async def _read(self, items: Callable[[], AsyncIterable[object]], most: int) -> memoryview:
        while not len(self._bytes):
            try:
                item = await anext(self._iterator_of(items))
            except StopAsyncIteration:
                break
            if not isinstance(item, bytes | bytearray | memoryview):
                raise TypeError(f"the iterable gave a {type(item).__name__}, not bytes")
            self._bytes = memoryview(bytes(item))
            self._empty_items = 0 if item else self._empty_items + 1
            if self._empty_items > 1:  # nothing else would let a cancellation in, if they never ended
                await anyio.lowlevel.checkpoint()
        most = min(most, _MOST_PER_TURN)
        data = self._bytes[:most]
        self._bytes = self._bytes[most:] or _NO_BYTES
        return data

    def _iterator_of(self, items: Callable[[], AsyncIterable[object]]) -> AsyncIterator[object]:
        if self._iterator is not None:
            return self._iterator
        iterator = aiter(items())
        if id(iterator) != self._owner_id:  # or this would keep its owner alive
            self._iterator = iterator
        return iterator
