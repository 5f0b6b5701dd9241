"""`Sources`: a job gets the values that the caller's arrays had at the call, or it fails.

Jobs run later and on other threads, while the caller's code goes on. So on the caller's thread, and on a device in the
order of the caller's stream, the call *takes* something of each array:

- Of a small transfer it takes everything (`copied.py`). The job reads those copies, and the arrays are free at once.
- Of a large one it takes a sample and the version counters (`watched.py`). The job reads the arrays themselves, and
  compares at the end. An optimizer's step waits for such a job, or fails it (`readers.py`).

An array that an earlier job of ours is still to write has no values yet. It is taken by that job's thread, just before
the caller learns that the job has ended.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from asynctensor._devices.backend import Direction, device_errors
from asynctensor._devices.channels import Event, order_after, record_event
from asynctensor._devices.context import completion_of
from asynctensor._devices.registry import backend_of
from asynctensor._engine import ordering
from asynctensor._engine.footprint import Footprint
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.regions import Regions
from asynctensor._engine.sources.arrays import Arrays, Group
from asynctensor._engine.transport.device_work import DeviceWork
from asynctensor._errors import SourceChanged
from asynctensor._runtime.future import Future
from asynctensor._runtime.job import Job
from asynctensor._runtime.tasks import all_of, submit
from asynctensor._runtime.threads import unbounded

_RESOLVED_AT_ONCE = 8  # resolving a sharded array gathers it, which one thread does slower than a disk writes


class Sources:
    """Made on the caller's thread. This class itself takes nothing, and is for memory that only we can change."""

    def __init__(self, arrays: Arrays, groups: Sequence[Group] = ()) -> None:
        self.regions: Regions = arrays.regions  # what the job is to read
        self._arrays = arrays
        self._groups = groups  # the rows to take
        self._footprint: Footprint | None = None
        self._late: list[Future[None]] = []  # each is done when the rows that one earlier job writes are taken
        self._arrivals: list[Future[None]] = []  # each is done when a stream has passed what was taken on it
        self._events: list[Event] = []  # of the same

    @property
    def footprint(self) -> Footprint:
        if self._footprint is None:
            self._footprint = self._arrays.footprint()
        return self._footprint

    def attach(self, pipeline: Pipeline, writes: Footprint) -> None:
        """For `launch`, which does not start the job before this, and claims `claimed` for it."""

    def for_launch(self) -> "Sources":
        """These, unless an earlier job has used them up, as when one response is sent twice."""
        return self

    @property
    def claimed(self) -> Footprint:
        return self.footprint

    async def ready(self, pipeline: Pipeline) -> None:
        """Wait until `regions` may be read, by the host or by device work that follows the pipeline's events."""
        await wait_for_all(pipeline.job, self._late)
        await self._resolve(pipeline.job)

    async def _resolve(self, job: Job[Any]) -> None:
        """Wait for the arrays that were still being computed at the call."""
        pending = [(row, each.resolve) for row, each in self.regions.irregular.items() if each.resolve is not None]
        for start in range(0, len(pending), _RESOLVED_AT_ONCE):
            some = dict(pending[start : start + _RESOLVED_AT_ONCE])
            regions = await all_of(submit(unbounded, resolve) for resolve in some.values())
            for row, region in zip(some, regions, strict=True):
                self.regions[row] = region
            job.check()

    def check_on_host(self) -> None:
        """Raise `SourceChanged` for a change that shows without waiting for a device."""

    def all_queued(self, pipeline: Pipeline, *, uploads_pinned: bool = False) -> None:
        """Only devices have reading left, of their own memory or with `uploads_pinned` of pinned memory too.

        Work that is ordered after the pipeline's `last_events` can then no longer disturb it.
        """

    def follow_fence(self) -> None:
        """Such work may change the arrays on devices from now on. Raises if they have changed before."""

    async def all_read(self, pipeline: Pipeline) -> None:
        """Raise if they have changed, and otherwise release them. Later calls do nothing."""
        self._arrays.after_reading(self.regions)
        pipeline.job.release()

    async def stop(self) -> None:
        """Before the job ends, wait for the device work that this has queued on its behalf."""

    async def verify(self, pipeline: Pipeline) -> None:
        """Raise if they have changed so far. A job that writes its own sources calls this before it does."""

    def _take(self, group: Group, after: Sequence[Event]) -> None:
        """Take these rows now. On a device, the events `after` complete their values."""

    def _take_all(self) -> None:
        """The last step of a subclass's constructor."""
        writers = ordering.writers_of(self.footprint) if ordering.has_writers() else []
        late = [set(self._arrays.rows_in(writer.footprint)) for writer in writers]
        unwritten = set[int]().union(*late)
        for group in self._groups:
            if unwritten:
                group = group._replace(rows=[row for row in group.rows if row not in unwritten])
            if group.rows:
                self._take(group, ())
        for writer, rows in zip(writers, late, strict=True):
            self._late.append(taken := Future[None]())
            writer.written.add_callback(partial(self._take_late, rows, writer.written, taken))

    def _take_late(self, rows: set[int], written: Future[list[Event]], taken: Future[None]) -> None:
        """On the thread of the job that wrote them."""
        try:
            self.check_unmoved()
            for group in self._groups:
                if own := [row for row in group.rows if row in rows]:
                    self._take(group._replace(rows=own), written.result())
        except Exception as error:
            taken.set(None, error.with_traceback(None))
        taken.set()

    def _queue(
        self, group: Group, after: Sequence[Event], direction: Direction, add: Callable[[DeviceWork], object]
    ) -> None:
        """Put what `add` gives on the caller's streams: behind their work so far, and before all that follows."""
        place = group.place
        (stream, *others) = group.streams
        backend = backend_of(place)
        if self._late:
            record_event(place, stream, backend)  # it raises if the stream has begun to capture a graph since the call
        order_after(place, stream, [*after, *(record_event(place, each, backend) for each in others)], backend)
        work = DeviceWork(backend, place, stream, direction)
        try:
            with device_errors(place, "queue a copy"), backend._beside_captures():
                add(work)
                work.queue()
        finally:  # part of it may be queued
            event = record_event(place, stream, backend)
            arrival = completion_of(event)
            arrival.add_callback(partial(_let_go, work, add, self._arrays))
        for each in others:
            order_after(place, each, [event], backend)
        self._events.append(event)
        self._arrivals.append(arrival)

    def check_unmoved(self) -> None:
        """Rows outside the groups are not read from where they lie, and so may move."""
        if self._arrays.moved_row() is None:
            return
        if (row := self._arrays.moved_among([row for group in self._groups for row in group.rows])) is not None:
            raise SourceChanged(f"{self._arrays.label(row)} {MOVED}")


MOVED = (
    "was moved to other memory during the transfer, as share_memory_(), a multiprocessing queue and resizing do; "
    "do that before the call, or wait for the transfer first"
)


def _let_go(*held: object) -> None:
    """As a callback, this keeps the memory that queued work uses until that has ended, whatever becomes of the job."""


async def wait_for_all(job: Job[Any], futures: list[Future[None]]) -> None:
    for future in futures:
        await job.until(future)
        future.result()
