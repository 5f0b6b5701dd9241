"""Chunks run side by side, but a stream takes its bytes in order: this queue stands between them.

The coroutines here are our own (see `_runtime/tasks.py`), also where an event loop serves the queue.
"""

import heapq
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from asynctensor._runtime.future import Future
from asynctensor._runtime.settings import MIB
from asynctensor._runtime.tasks import first_of
from asynctensor._stores.base import Halted, Sink, Source

_TAIL_BYTES = 16  # the widest element: two pieces both read one that straddles their border


@dataclass(order=True, slots=True)
class Request:
    offset: int
    views: Sequence[memoryview] = field(compare=False)
    done: Future[None] = field(compare=False, default_factory=Future)


class Sequencer:
    """Chunks call `request`. One pump, on a loop or a thread, calls `take` and then `complete`."""

    def __init__(self) -> None:
        self.position = 0
        self.on_request: Callable[[], object] = lambda: None
        self._waiting: list[Request] = []
        self._serving = False
        self._lock = threading.Lock()

    async def request(self, offset: int, views: Sequence[memoryview], halt: Future[None], *, abandon: bool) -> None:
        """With `abandon`, a halt need not wait for the pump, since the views are private buffers."""
        request = Request(offset, views)
        with self._lock:
            heapq.heappush(self._waiting, request)
        self.on_request()
        await first_of(request.done, halt)
        if not request.done.done():
            with self._lock:
                unserved = any(each is request for each in self._waiting)
                self._waiting = sorted(each for each in self._waiting if each is not request)
            if unserved or abandon:
                raise Halted
            await request.done.ended()
        request.done.result()

    def take(self) -> Request | None:
        with self._lock:
            if self._serving or not self._waiting or self._waiting[0].offset > self.position:
                return None
            self._serving = True
            return heapq.heappop(self._waiting)

    def complete(self, request: Request, error: BaseException | None = None) -> None:
        """After an error nothing more is served, and the other chunks leave when the transfer halts."""
        if error is None:
            with self._lock:
                self.position = max(self.position, request.offset + sum(map(len, request.views)))
                self._serving = False
        request.views = ()
        request.done.set(error=error)


class _Sequential:
    route = "stream"
    waits_on_peer = True
    patience = 0.0
    piece_bytes: int | None = 2 * MIB
    window: int | None = 3  # one piece with the peer, one with the device, and one ready


class SequentialSource(_Sequential, Source):
    """Its size is negative until a header has told it."""

    smallest_gap = math.inf

    def __init__(self, name: str) -> None:
        self.name = name
        self.size = -1
        self.sequencer = Sequencer()
        self._tail = b""

    def read(self, offset: int, nbytes: int) -> bytes:
        raise NotImplementedError("whoever owns the stream reads its header")

    async def read_into(self, offset: int, views: Sequence[memoryview], halt: Future[None]) -> None:
        return await self.sequencer.request(offset, views, halt, abandon=self.keeps_buffers)

    def unfilled(self, request: Request) -> list[memoryview]:
        """What the pump must read for `request`, after any bytes that it has read already."""
        again = self._tail[len(self._tail) - (self.sequencer.position - request.offset) :]
        views = []
        for view in request.views:
            count = min(len(again), len(view))
            view[:count], again = again[:count], again[count:]
            if count < len(view):
                views.append(view[count:])
        return views

    def filled(self, views: Sequence[memoryview]) -> None:
        for view in views[-_TAIL_BYTES:]:
            self._tail = (self._tail + view[-_TAIL_BYTES:])[-_TAIL_BYTES:]


class SequentialSink(_Sequential, Sink):
    keeps_buffers = True  # a transport may hold what it was given after it has drained

    def __init__(self, name: str) -> None:
        self.name = name
        self.sequencer = Sequencer()

    async def write(self, offset: int, views: Sequence[memoryview], halt: Future[None]) -> None:
        return await self.sequencer.request(offset, views, halt, abandon=self.keeps_buffers and not self.can_patch)


def as_bytes(view: memoryview) -> bytes:
    """Without a copy, where the view is all of a private buffer."""
    return view.obj if type(view.obj) is bytes and len(view.obj) == len(view) else bytes(view)
