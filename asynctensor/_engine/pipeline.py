"""The one loop over chunks.

A plan turns a job into a lazy sequence of chunks, each a coroutine that moves a few MiB. `Pipeline.run` keeps a window
of them in the queue of the lanes, and adds the next at the back when one ends, so transfers take turns. A chunk that
waits for a device, a disk or staging memory holds no lane meanwhile. The chunks of a small transfer skip the lanes,
and run one after another in the job's own task.

Background work is *quiet* until the user waits for it. Each time one of our threads retakes the GIL, the user's thread
loses it, so quiet work makes few and large calls, on lanes of its own.

The first failure, or a cancellation, sets `halt`. No further chunk starts, and those that wait give up with `Halted`.
`run` comes back only when every chunk has stopped, so that nothing touches the caller's memory afterwards, and then
raises the cause.
"""

import copy
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any, TypeVar

from asynctensor._devices.backend import Backend
from asynctensor._devices.channels import Channel, ChannelName, Event
from asynctensor._devices.context import DeviceContext, channels_of
from asynctensor._devices.place import PINNED, Place
from asynctensor._devices.registry import backend_of
from asynctensor._devices.staging import Lease, largest_lease, staging
from asynctensor._engine.checksums import Checks
from asynctensor._runtime import tracing
from asynctensor._runtime.future import Future
from asynctensor._runtime.job import Job
from asynctensor._runtime.settings import MIB, PAGE, round_up, usable_cpus
from asynctensor._runtime.statistics import counters
from asynctensor._runtime.tasks import Coro, Task
from asynctensor._runtime.threads import DISK_QUEUE, lanes, quiet_lanes
from asynctensor._stores.base import Endpoint, Halted

T = TypeVar("T")

SMALL_BYTES = MIB  # a transfer up to this size has its own streams, and waits for no lane
MOST_VIEWS = 32  # a piece of more tensors than this is packed, since each view costs a turn of the GIL to hash
_QUIET_WINDOW = 3
_QUIET_PIECE, _QUIET_RUN = 2, 32  # in units of the setting `chunk_bytes`


class Countdown:
    """Calls `finished` once, when all of `total` has been counted."""

    def __init__(self, total: int, finished: Callable[[], Awaitable[object] | None]) -> None:
        self._left = total
        self._finished = finished
        self._has_finished = False
        self._lock = threading.Lock()

    def count(self, amount: int) -> Awaitable[object] | None:
        """Gives what `finished` gave, if this call was the last."""
        with self._lock:
            self._left -= amount
            last = self._left == 0 and amount > 0
            self._has_finished |= last
        return self._finished() if last else None

    def take_back(self, amount: int) -> bool:
        """Have this much be counted again. False if it is too late."""
        with self._lock:
            if not self._has_finished:
                self._left += amount
            return not self._has_finished

    async def count_and_wait(self, amount: int) -> None:
        if (finishing := self.count(amount)) is not None:
            await finishing


class Pipeline:
    """What the chunks of one job share: their size and pace, the streams they use, and the first failure.

    `background` work is quiet unless its job is hurried. A `snapshot` is queued whole, on streams of its own.
    """

    def __init__(
        self,
        job: Job[Any],
        events: Iterable[Event] = (),
        *,
        context: DeviceContext | None = None,
        background: bool = False,
        snapshot: bool = False,
    ) -> None:
        self.job = job
        self.events = list(events)  # the work of the caller's streams that ours must wait for
        self.context = context
        self.snapshot = snapshot
        self.halt: Future[None] = Future()
        self.error: BaseException | None = None
        self.last_events: dict[Channel, Event] = {}
        self.ordered: dict[Channel, int] = {}  # how many of `events` each channel waits for already
        self.touches_pinned = True  # False if only devices read and write the caller's pinned arrays
        self.downloaded_from: Place | None = None  # the device of the sources that the call copied to pinned memory
        self._background = background
        self._piece_bytes = 0
        job.cancellation.add_callback(self.halt.set)

    @property
    def is_quiet(self) -> bool:
        return self._background and not self.job.is_hurried

    @property
    def piece_bytes(self) -> int:
        """It is fixed when a plan first asks, by when a caller that means to wait is waiting."""
        if not self._piece_bytes:
            settings = self.job.settings
            wanted = settings.chunk_bytes
            if self.is_quiet and not self.events:  # on a device, larger pieces would delay the user's own copies
                wanted *= _QUIET_PIECE
            # A lease holds a piece, as much again of scratch and some margin; and two should fit in the pool.
            room = min(largest_lease(settings.staging_bytes) // 3, settings.staging_bytes // 4)
            self._piece_bytes = min(round_up(wanted, PAGE), 1 << (room.bit_length() - 1))
        return self._piece_bytes

    @property
    def run_bytes(self) -> int:
        """The size of a piece that needs no buffer and no device."""
        if self.is_quiet:
            return round_up(self.job.settings.chunk_bytes * _QUIET_RUN, PAGE)
        return self.piece_bytes

    @property
    def window(self) -> int:
        """More chunks than CPUs would only take turns with each other, and with the event loop."""
        return min(self.job.settings.lanes, _QUIET_WINDOW if self.is_quiet else max(2, usable_cpus()))

    @property
    def is_small(self) -> bool:
        return self.job.total_bytes <= SMALL_BYTES

    def piece_and_chunk_bytes(self, store: Endpoint | None, digests: Checks | None) -> tuple[int, int]:
        """A piece is what one buffer holds. A chunk is whole checksum blocks, and so may be several pieces."""
        block_bytes = digests.block_bytes if digests else 1
        piece = self.piece_bytes
        if store is not None and store.piece_bytes is not None:
            piece = max(store.piece_bytes, min(block_bytes, piece))
        return piece, round_up(piece, block_bytes)

    def window_for(self, store: Endpoint) -> int | None:
        """A chunk that waits for a disk holds no lane, so more of them are in flight."""
        if (store.direct or store.is_cold) and not self.is_quiet:
            return DISK_QUEUE + self.window
        return store.window

    def backend_of(self, place: Place) -> Backend:
        return channels_of(place, self.context).backend

    def channel(self, place: Place, bulk: ChannelName) -> Channel:
        name = bulk
        if self.snapshot:
            name = "snapshot"
        elif self.is_small:
            name = "small"
        return channels_of(place, self.context).channel(name)

    async def lease(self, nbytes: int, devices: Iterable[Place]) -> Lease:
        """Staging memory, pinned for `devices`. The caller gives it back with `staging.give_back`."""
        began = tracing.now()
        lease = await staging.take(nbytes, urgent=self.is_small, unless=self.halt)
        if lease is None:
            raise Halted
        try:
            for place in devices:
                lease.slab.block.pin(backend_of(place), place.index)
        except BaseException:
            staging.give_back(lease)
            raise
        tracing.record("wait for staging", began, track="staging", bytes=nbytes)
        return lease

    def count_moved(self, source: Place, destination: object, nbytes: int) -> None:
        if source is PINNED and self.downloaded_from is not None:
            source = self.downloaded_from
        counters.moved(source, destination, nbytes)

    def check(self) -> None:
        if self.halt.done():
            raise Halted
        self.job.watch.check_if_due()

    def fail(self, error: BaseException) -> None:
        if self.error is None and not isinstance(error, Halted):
            self.error = error
        elif error is not self.error:
            error.__traceback__ = error.__context__ = None  # a future in one of its frames may hold it
        self.halt.set()

    @contextmanager
    def branch(self) -> Iterator["Pipeline"]:
        """A pipeline that halts with this one, but whose failure leaves this one running."""
        branch = copy.copy(self)
        branch.halt = Future()

        def follow() -> None:
            branch.fail(self.error or Halted())

        self.halt.add_callback(follow)
        try:
            yield branch
        finally:
            self.halt.remove_callback(follow)
            branch.error = None  # its traceback leads back here

    def raise_if_halted(self) -> None:
        if self.error is not None:
            raise self.error
        self.job.check()

    async def guard(self, work: Coro[T]) -> T:
        """A failure in `work` stops the rest of this pipeline, and what stopped `work` is raised in its place."""
        try:
            return await work
        except Exception as error:
            self.fail(error)
        self.raise_if_halted()
        raise AssertionError("a chunk halted without a cause")

    async def run(self, chunks: Iterable[Coro[None]], window: int | None = None, share: int = 1) -> None:
        """Ends when no chunk is running any more, whether all are done, one has failed or the job is cancelled."""
        if self.is_small:
            for chunk in chunks:
                with closing(chunk):
                    self.raise_if_halted()
                    self.job.watch.check_if_due()
                    await self.guard(chunk)
        else:
            run = _Run(self, iter(chunks), window, share)
            del chunks
            run.refill()
            await run.idle
        self.raise_if_halted()


class _Run:
    """Keeps a window of chunks in the lanes' queue. Each new one joins at the back, behind other transfers'."""

    def __init__(self, pipeline: Pipeline, chunks: Iterator[Coro[None]], window: int | None, share: int) -> None:
        self.idle: Future[None] = Future()
        self._pipeline = pipeline
        self._chunks = chunks
        self._window = window
        self._share = share
        self._running = 0
        self._lock = threading.Lock()

    def refill(self, ended: int = 0) -> None:
        pipeline = self._pipeline
        pool = quiet_lanes if pipeline.is_quiet else lanes
        # A chunk that waits for a device holds no lane, so pipelines with devices keep more in flight.
        window = self._window or pipeline.window + (4 if pipeline.events else 1)
        tasks = []
        with self._lock:
            self._running -= ended
            while self._running * self._share < window and (chunk := self._next()) is not None:
                self._running += 1
                tasks.append(Task(self._contained(chunk), pool))
            idle = not self._running
        for task in tasks:
            task.outcome.add_callback(self._chunk_ended)
            task.schedule()
        if idle:
            self._chunks = iter(())  # the plan holds the caller's arrays
            self.idle.set()

    def _chunk_ended(self) -> None:
        self.refill(1)

    def _next(self) -> Coro[None] | None:
        try:
            return None if self._pipeline.halt.done() else next(self._chunks, None)
        except BaseException as error:
            self._pipeline.fail(error)
            return None

    async def _contained(self, chunk: Coro[None]) -> None:
        try:
            self._pipeline.check()
            await chunk
        except GeneratorExit:
            raise
        except BaseException as error:
            self._pipeline.fail(error)
        finally:
            chunk.close()
