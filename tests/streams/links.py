"""Both ends of each kind of byte stream."""

import asyncio
import io
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

import anyio
import anyio.abc
import pytest
from anyio.streams.tls import TLSStream

from tests.streams.certificates import loopback_tls


class Link(NamedTuple):
    writer: Any
    reader: Any
    end: Callable[[], Awaitable[object]]  # tells the reader that no more will come


def tcp_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return socket.create_connection(listener.getsockname()), listener.accept()[0]


async def together(*functions):
    """Their results. The first failure is raised as it is."""
    results = [None] * len(functions)

    async def run(index, function):
        results[index] = await function()

    try:
        async with anyio.create_task_group() as group:
            for index, function in enumerate(functions):
                group.start_soon(run, index, function)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return results


def _in_thread(function, *arguments, **options):
    return partial(anyio.to_thread.run_sync, partial(function, *arguments, **options))


async def _sockets(stack, timeout=None):
    pair = [stack.enter_context(each) for each in tcp_pair()]
    for each in pair:
        each.settimeout(timeout)
    return Link(*pair, _in_thread(pair[0].shutdown, socket.SHUT_WR))


async def _tls_sockets(stack):
    (near, far), tls = tcp_pair(), loopback_tls()
    pair = await together(
        _in_thread(tls.client.wrap_socket, near, server_hostname="127.0.0.1"),
        _in_thread(tls.server.wrap_socket, far, server_side=True),
    )
    return Link(*map(stack.enter_context, pair), _in_thread(pair[0].shutdown, socket.SHUT_WR))


async def _anyio_streams(stack):
    pair = [await stack.enter_async_context(await anyio.abc.SocketStream.from_socket(each)) for each in tcp_pair()]
    return Link(*pair, pair[0].send_eof)


async def _anyio_tls(stack):
    (near, far, end), tls = await _anyio_streams(stack), loopback_tls()
    pair = await together(
        partial(TLSStream.wrap, near, hostname="127.0.0.1", ssl_context=tls.client, standard_compatible=False),
        partial(TLSStream.wrap, far, server_side=True, ssl_context=tls.server, standard_compatible=False),
    )
    return Link(*pair, end)


def _on_asyncio():
    return asyncio._get_running_loop() is not None


async def _native_streams(stack):
    """asyncio's StreamWriter and StreamReader, or trio's own streams."""
    if not _on_asyncio():
        import trio

        pair = [trio.SocketStream(trio.socket.from_stdlib_socket(each)) for each in tcp_pair()]
        return Link(*[await stack.enter_async_context(each) for each in pair], pair[0].send_eof)
    (_, writer), (reader, other) = [await asyncio.open_connection(sock=each) for each in tcp_pair()]
    stack.callback(writer.transport.abort)
    stack.callback(lambda: other.transport.abort())  # it would close the socket if it were dropped

    async def end():
        writer.write_eof()

    return Link(writer, reader, end)


async def _pipe(stack, buffering):
    readable, writable = os.pipe()
    reader = stack.enter_context(open(readable, "rb", buffering=buffering))  # noqa: SIM115
    writer = stack.enter_context(open(writable, "wb", buffering=buffering))  # noqa: SIM115
    return Link(writer, reader, _in_thread(writer.close))


async def _async_files(stack):
    writer, reader, end = await _pipe(stack, -1)
    return Link(anyio.wrap_file(writer), anyio.wrap_file(reader), end)


async def _iterable(stack):
    writer, reader = map(stack.enter_context, anyio.create_memory_object_stream(1))
    return Link(writer, reader, writer.aclose)


KINDS = {
    "socket": _sockets,
    "non-blocking socket": partial(_sockets, timeout=0),
    "socket with a timeout": partial(_sockets, timeout=60),
    "TLS socket": _tls_sockets,
    "anyio": _anyio_streams,
    "anyio TLS": _anyio_tls,
    "native": _native_streams,
    "raw pipe": partial(_pipe, buffering=0),
    "buffered pipe": partial(_pipe, buffering=-1),
    "async file": _async_files,
    "iterable": _iterable,
}
every_kind = pytest.mark.parametrize("kind", KINDS)
network_kinds = pytest.mark.parametrize("kind", ["socket", "anyio", "native"])


@asynccontextmanager
async def link(kind):
    async with AsyncExitStack() as stack:
        yield await KINDS[kind](stack)


async def items(data, size):
    for start in range(0, len(data), size):
        yield data[start : start + size]


class TwelveAtATime(io.RawIOBase):
    """A file that cannot seek, and moves 12 bytes a call."""

    def __init__(self, data=b""):
        self.inner = io.BytesIO(data)

    def readinto(self, view):
        return self.inner.readinto(memoryview(view)[:12])

    def write(self, data):
        return self.inner.write(data[:12])


class TwelveAtATimeAsync(anyio.abc.ByteReceiveStream):
    def __init__(self, data=b""):
        self.inner = io.BytesIO(data)

    async def receive(self, max_bytes=65536):
        if data := self.inner.read(min(max_bytes, 12)):
            return data
        raise anyio.EndOfStream

    async def write(self, data):
        return self.inner.write(data[:12])

    async def aclose(self):
        pass


# Ways to read given bytes.
READERS = {
    "seekable": io.BytesIO,
    "12 at a time": TwelveAtATime,
    "12 at a time, async": TwelveAtATimeAsync,
    "items of 12": partial(items, size=12),
    "one item": partial(items, size=1 << 30),
}
every_reader = pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
