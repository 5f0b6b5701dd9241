"""Byte streams belong to an event loop, so the task that called us carries each chunk's bytes across."""

import os
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio
import anyio.lowlevel

from asynctensor._runtime.future import Future
from asynctensor._runtime.job import Job
from asynctensor._runtime.loops import drain, until_done
from asynctensor._runtime.settings import KIB, MIB
from asynctensor._runtime.tracing import now
from asynctensor._stores import wires
from asynctensor._stores.base import Halted
from asynctensor._stores.sequence import Request, Sequencer, SequentialSink, SequentialSource

T = TypeVar("T")

_LONGEST_TURN_NS = 1_000_000  # a stream with bytes ready may never yield to the loop by itself


class StreamSource(SequentialSource):
    """Offsets count from the start of the message."""

    def __init__(self, stream: Any) -> None:
        self._reader = wires.reader_for(stream)
        super().__init__(self._reader.name)
        self.keeps_buffers = self._reader.keeps_buffers
        self._consumed = 0
        self._turn_began = now()

    async def bytes_left(self) -> int | None:
        """Known only for a file that can seek."""
        return None if self._reader.file is None else await wires.in_thread(wires.bytes_left, self._reader.file)

    async def take(self, nbytes: int) -> bytes:
        """The next bytes of a header. The buffer grows as they arrive, since `nbytes` is only the peer's word."""
        data = bytearray()
        while len(data) < nbytes:
            part = bytearray(min(nbytes - len(data), 256 * KIB))
            await self._fill(memoryview(part))
            data += part
        self.sequencer.position = self._consumed
        return bytes(data)

    async def skip_to(self, offset: int) -> None:
        if self._reader.file is not None and offset > self._consumed:
            await wires.in_thread(self._reader.file.seek, offset - self._consumed, os.SEEK_CUR)
            self._consumed = offset
        while self._consumed < offset:
            await self._fill(memoryview(bytearray(min(offset - self._consumed, MIB))))
        self.sequencer.position = self._consumed

    async def _fill(self, view: memoryview) -> None:
        end = self._consumed + len(view)
        while self._consumed < end:
            count = await self._reader.read_some(view[self._consumed - end :])
            if not count:
                if not self._consumed:
                    raise EOFError(f"{self.name} has ended")
                raise self.cut_short(self._consumed, max(self.size, end))
            self._consumed += count
            if now() - self._turn_began > _LONGEST_TURN_NS:
                await anyio.lowlevel.checkpoint()
                self._turn_began = now()

    async def pump(self, job: Job[T]) -> T:
        return await _pump(job, self.sequencer, self._serve)

    async def _serve(self, request: Request) -> None:
        views = self.unfilled(request)
        for view in views:
            await self._fill(view)
        self.filled(views)


class StreamSink(SequentialSink):
    size: int  # of the whole message

    def __init__(self, stream: Any) -> None:
        self._writer = wires.writer_for(stream)
        super().__init__(self._writer.name)
        self.keeps_buffers = self._writer.keeps_buffers

    async def pump(self, job: Job[T]) -> T:
        result = await _pump(job, self.sequencer, self._serve)
        if self._writer.flush is not None:
            await self._writer.flush()
        return result

    async def _serve(self, request: Request) -> None:
        for view in request.views:
            await self._writer.write(view)
            await anyio.lowlevel.checkpoint()


async def _pump(job: Job[T], sequencer: Sequencer, serve: Callable[[Request], Awaitable[None]]) -> T:
    """Serve requests until the job ends. However this returns, the job has let go of the caller's memory."""
    request = None
    try:
        while not job.outcome.done():
            arrived: Future[None] = Future()
            sequencer.on_request = arrived.set
            if (request := sequencer.take()) is None:
                await until_done(arrived, job.outcome)
            else:
                await serve(request)
                sequencer.complete(request)
                request = None
    except BaseException as error:
        job.cancel()
        if request is not None:
            sequencer.complete(request, Halted())
        if not isinstance(error, GeneratorExit):
            await drain(job.outcome)
        raise
    return job.collect()
