"""Byte streams belong to an event loop, so the task that called us carries each chunk's bytes across.

Every coroutine defined here is an event loop's. The inherited `read_into` and `write` are our own (see
`_runtime/tasks.py`): they queue a request with the `Sequencer`, and `pump` serves it on the loop.
"""

import errno
import os
import threading
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import anyio
import anyio.lowlevel
import numpy as np

from asynctensor._runtime.fork import after_fork
from asynctensor._runtime.future import Future
from asynctensor._runtime.job import Job
from asynctensor._runtime.loops import drain, until_done
from asynctensor._runtime.settings import KIB, MIB
from asynctensor._runtime.tracing import now
from asynctensor._stores.base import Halted
from asynctensor._stores.sequence import Request, Sequencer, SequentialSink, SequentialSource, as_bytes
from asynctensor._stores.stream import adapters

T = TypeVar("T")

_PRIVATE_PIECE_BYTES = MIB  # where a piece may need a buffer, which a stalled peer would hold
ITEM_BYTES = 512 * KIB
_JOINED_BYTES = 128 * KIB
_LONGEST_TURN_NS = 2_000_000

_being_read: set[int] = set()


class _Turn(threading.local):
    """A stream that is always ready may never yield to the loop by itself, nor may a loop over small messages."""

    _began = 0

    @property
    def is_long(self) -> bool:
        return now() - self._began > _LONGEST_TURN_NS

    async def end(self) -> None:
        await anyio.lowlevel.checkpoint()
        self._began = now()

    def begin_message(self) -> Awaitable[None]:
        """Lets a cancellation in, and other tasks too if they are due."""
        return self.end() if self.is_long else anyio.lowlevel.checkpoint_if_cancelled()


_turn = _Turn()


class StreamSource(SequentialSource):
    """Offsets count from the start of the message. Inside `with`, it is the stream's only reader."""

    piece_bytes: int = 4 * MIB  # a buffer is committed only as it fills, so a stalled peer holds one at most

    def __init__(self, stream: object, reader: adapters.Reader | None = None) -> None:
        """A `reader` is given for a stream that holds one message, as a request's body does."""
        self._has_many_messages = reader is None
        self._reader = reader or adapters.reader_for(stream)
        super().__init__(self._reader.name)
        self.keeps_buffers = self._reader.keeps_buffers
        self.can_seek = self._reader.file is not None
        self._stream_id = id(stream)
        self._consumed = 0  # of the stream, with what is in `_early`
        self._awaited = 0
        self._early: deque[memoryview] = deque()  # what `wait_for` has received, and no chunk has read yet

    def __enter__(self) -> None:
        if self._stream_id in _being_read:
            raise RuntimeError(f"another task is reading a message from {self.name}; two would get parts of each")
        _being_read.add(self._stream_id)

    def __exit__(self, *exception: object) -> None:
        _being_read.discard(self._stream_id)
        self._early.clear()

    async def bytes_left(self) -> int:
        """For a file that can seek."""
        return await adapters.in_thread(adapters.bytes_left, self._reader.file)

    async def take_first(self, nbytes: int) -> bytes:
        """The start of a message. A cancellation that comes before its first byte has consumed nothing."""
        if self._has_many_messages:
            await _turn.begin_message()
        return bytes(await self.take(nbytes))

    async def take(self, nbytes: int) -> adapters.Bytes:
        """The next bytes, to be used at once. The buffer grows as they arrive, since `nbytes` is only a peer's word."""
        self.size = max(self.size, self._consumed + nbytes)
        data = bytearray()
        while len(data) < nbytes:
            part = await self._reader.read(nbytes - len(data))
            self._count(len(part))
            self.sequencer.position = self._consumed
            if len(part) == nbytes:
                return part
            data += part
            if _turn.is_long:
                await _turn.end()
        return data

    async def wait_for(self, nbytes: int, halt: Future[None]) -> None:
        """One of our own coroutines: wait until the next `nbytes` have arrived. They are kept for the chunks."""
        self._awaited = nbytes
        await self.read_into(self.sequencer.position, [], halt)

    async def skip_to(self, offset: int) -> None:
        if self.can_seek and offset > self._consumed:
            await adapters.in_thread(self._reader.file.seek, offset - self._consumed, os.SEEK_CUR)
            self._consumed = offset
        while self._consumed < offset:
            await self.fill(memoryview(bytearray(min(offset - self._consumed, MIB))))
        self.sequencer.position = self._consumed

    async def has_ended(self) -> bool:
        """Takes a byte if it has not."""
        return not await self._reader.read(1)

    async def fill(self, view: memoryview) -> None:
        end = self._consumed + len(view)
        while self._consumed < end:
            self._count(await self._reader.read_some(view[self._consumed - end :]))
            if _turn.is_long:
                await _turn.end()

    def _count(self, nbytes: int) -> None:
        """Note what a read gave, which is nothing at the end of the stream."""
        if not nbytes:
            if not self._consumed:
                raise EOFError(f"{self.name} has ended")
            raise self.cut_short(self._consumed, self.size)
        self._consumed += nbytes

    async def pump(self, job: Job[T]) -> T:
        """Leaves the stream after the message, also where the job wanted only a part."""
        result = await _pump(job, self.sequencer, self._serve)
        await self.skip_to(self.size)
        return result

    async def _serve(self, request: Request) -> None:
        while self._awaited:
            part = np.empty(min(self._awaited, MIB), np.uint8).data
            await self.fill(part)
            self._early.append(part)
            self._awaited -= len(part)
        views = self.unfilled(request)
        for view in views:
            await self.fill(await self._fill_from_early(view) if self._early else view)
        self.filled(views)

    async def _fill_from_early(self, view: memoryview) -> memoryview:
        """Gives the part of `view` that is still unfilled."""
        while self._early and len(view):
            part = self._early.popleft()
            count = min(len(part), len(view))
            view[:count] = part[:count]
            view = view[count:]
            if count < len(part):
                self._early.appendleft(part[count:])
            if _turn.is_long:
                await _turn.end()
        return view


@dataclass(slots=True)
class _Line:
    """What the sends that are in progress on one stream share. They take turns."""

    senders: int = 0
    is_in_message: bool = False
    first: Future[None] | None = None  # the end of a send without a job, which found the line empty


_lines: dict[int, _Line] = {}
_lines_lock = threading.RLock()  # a collection may end an abandoned send while it is held


def _join_line(stream_id: int, *, only_if_empty: bool = False) -> _Line | None:
    with _lines_lock:
        line = _lines.get(stream_id)
        if line is None:
            line = _lines[stream_id] = _Line(first=Future() if only_if_empty else None)
        elif only_if_empty:
            return None
        line.senders += 1
        return line


def _leave_line(stream: object, line: _Line, *, can_seek: bool) -> None:
    """If the last sender leaves a message unfinished, it keeps its place while the stream lives, to stop later ones."""
    with _lines_lock:
        if line.senders == 1 and line.is_in_message and not can_seek:
            with suppress(TypeError):  # it has no weak references
                weakref.finalize(stream, _lines.pop, id(stream), None)
                return
        line.senders -= 1
        if not line.senders:
            _lines.pop(id(stream), None)


@after_fork
def _discard_lines() -> None:
    global _lines_lock
    _lines_lock = threading.RLock()
    _lines.clear()


class MessageSink(SequentialSink):
    keeps_buffers = False  # what a transport might keep is copied
    piece_bytes: int = _PRIVATE_PIECE_BYTES
    size: int  # of the whole message

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.before_last_byte: Callable[[], object] = lambda: None  # by raising, it leaves the message incomplete

    def announce(self, size: int) -> None:
        """The job calls this before its first write."""
        self.size = size

    def _parts(self, request: Request, most: int) -> Iterator[tuple[memoryview, int]]:
        """Each with the number of the message's bytes that follow it."""
        left = self.size - request.offset
        for view in _slices(request.views, most):
            left -= len(view)
            if not left:
                view = memoryview(bytes(view))
                self.before_last_byte()
            yield view, left


class IteratorSink(MessageSink):
    """For a client that pulls the bytes."""

    async def items(self, job: Job[None]) -> AsyncGenerator[bytes, None]:
        request = None
        try:
            while (request := await _next_request(job, self.sequencer)) is not None:
                for view, _ in self._parts(request, ITEM_BYTES):
                    job.watch.check_if_due()
                    yield as_bytes(view)
                    if _turn.is_long:
                        await _turn.end()
                self.sequencer.complete(request)
                request = None
        except BaseException:
            _abandon(job, self.sequencer, request)
            await drain(job.outcome)
            raise
        job.collect()


class StreamSink(MessageSink):
    def __init__(self, stream: object) -> None:
        self._writer = adapters.writer_for(stream)
        super().__init__(self._writer.name)
        self.piece_bytes = max(self.piece_bytes, self._writer.slice_bytes)
        self.stream = stream

    async def write_if_free(self, message: bytes) -> bool:
        """Write a whole message without a job. False if it must take turns with other sends, or with saves."""
        if self._writer.is_file or (line := _join_line(id(self.stream), only_if_empty=True)) is None:
            return False
        try:
            await _turn.begin_message()
            line.is_in_message = not self._writer.is_atomic or len(message) > self._writer.slice_bytes
            view = memoryview(message)
            for start in range(0, len(view), self._writer.slice_bytes):
                await self._writer.write(view[start : start + self._writer.slice_bytes])
            line.is_in_message = False
        finally:
            _leave_line(self.stream, line, can_seek=self._writer.can_seek)
            if line.senders and line.first is not None:
                line.first.set()
        if self._writer.flush is not None:
            await self._writer.flush()
        return True

    async def pump(self, job: Job[T]) -> T:
        line = _join_line(id(self.stream))
        assert line is not None
        try:
            result = await _pump(job, self.sequencer, partial(self._serve, line))
        finally:
            _leave_line(self.stream, line, can_seek=self._writer.can_seek)
        if self._writer.flush is not None:
            await self._writer.flush()
        return result

    async def _serve(self, line: _Line, request: Request) -> None:
        if line.first is not None and not line.first.done():
            await until_done(line.first)
        if line.is_in_message and not request.offset:  # the peer would take these bytes for the other's tensors
            raise OSError(errno.ECONNABORTED, f"An earlier send to {self.name} stopped in mid-message; close it")
        for view, left in self._parts(request, self._writer.slice_bytes):
            line.is_in_message = not self._writer.is_atomic or len(view) < self.size
            await self._writer.write(view)
            line.is_in_message = bool(left)
            if _turn.is_long:
                await _turn.end()


def _slices(views: Sequence[memoryview], most: int) -> Iterator[memoryview]:
    """Short views are joined: a header that left alone would make the rest wait for a delayed TCP ack."""
    short: list[memoryview] = []
    for view in views:
        if short and sum(map(len, short)) + len(view) > _JOINED_BYTES:
            yield memoryview(b"".join(short))
            short = []
        if len(view) <= _JOINED_BYTES:
            short.append(view)
        else:
            yield from (view[start : start + most] for start in range(0, len(view), most))
    if short:
        yield memoryview(b"".join(short))


async def _pump(job: Job[T], sequencer: Sequencer, serve: Callable[[Request], Awaitable[None]]) -> T:
    """Serve requests until the job ends. However this returns, the job has let go of the caller's memory."""
    request = None
    try:
        while (request := await _next_request(job, sequencer)) is not None:
            job.watch.check_if_due()
            await serve(request)
            sequencer.complete(request)
            request = None
    except BaseException as error:
        _abandon(job, sequencer, request)
        if not isinstance(error, GeneratorExit):
            await drain(job.outcome)
        raise
    return job.collect()


async def _next_request(job: Job[T], sequencer: Sequencer) -> Request | None:
    """None once the job has ended."""
    while not job.outcome.done():
        arrived: Future[None] = Future()
        sequencer.on_request = arrived.set
        if (request := sequencer.take()) is not None:
            return request
        await until_done(arrived, job.outcome)
    return None


def _abandon(job: Job[T], sequencer: Sequencer, request: Request | None) -> None:
    job.cancel()
    if request is not None:
        sequencer.complete(request, Halted())
