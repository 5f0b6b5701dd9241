"""The sources of a large transfer, which the job reads where they are, and so must compare with the call's."""

from collections.abc import Iterable, Sequence
from copy import copy
from functools import partial

from asynctensor._devices.channels import Event
from asynctensor._devices.context import completion_of
from asynctensor._devices.place import PINNED
from asynctensor._engine.footprint import Footprint
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.sources import readers
from asynctensor._engine.sources.arrays import Arrays, Group
from asynctensor._engine.sources.base import Sources, wait_for_all
from asynctensor._engine.sources.sample import DeviceSample, HostSample, Points
from asynctensor._engine.transport.batch import Batch
from asynctensor._engine.transport.device_work import DeviceWork
from asynctensor._errors import SourceChanged
from asynctensor._runtime import tracing
from asynctensor._runtime.future import Future
from asynctensor._runtime.tasks import all_ended, all_of, call, spawn
from asynctensor._runtime.threads import unbounded
from asynctensor._runtime.watch import Watch


class WatchedSources(Sources):
    """`advice` ends the message of a `SourceChanged`, with what to do instead in this call.

    `copied` has the rows that are in none of the `groups`, since the call has copied them. With `is_strict`, a write
    that is counted for a view is taken for a change of it, so none of those rows may share its storage.
    """

    def __init__(
        self,
        arrays: Arrays,
        groups: Sequence[Group],
        advice: str,
        copied: Sources | None = None,
        *,
        is_strict: bool = False,
    ) -> None:
        super().__init__(arrays, groups)
        self._is_strict = is_strict
        self._copied = copied
        if copied is not None:
            self.regions = copied.regions
        self._advice = advice
        self.fence: Future[list[Event]] = Future()  # set by `all_queued`: work behind these may change device memory
        self._in_place: Footprint | None = None
        self._taken_at = tracing.now()
        self._versions: list[int | None] = [None] * len(self.regions)
        self._on_host: list[HostSample] = []
        self._in_pinned: list[HostSample] = []  # those of `_on_host` that a device may be reading
        self._on_devices: list[DeviceSample] = []
        self._filled: list[Future[None]] = []  # each is done when pinned rows that a stream may be filling are sampled
        self._last_readings: list[Future[None]] = []
        self._superseded: dict[object, set[int]] = {}  # by sample, the rows that have been written and sampled since
        self._overwritten: set[int] = set()  # by the job itself
        self._spoiled: str | None = None
        self._watch: Watch | None = None  # of the job, once there is one
        self._uploads_pinned = False
        self._is_followed = False  # the caller may be changing device memory behind the fence
        self._is_released = False
        self._take_all()

    def _take(self, group: Group, after: Sequence[Event]) -> None:
        versions = self._arrays.versions()
        if len(group.rows) == len(versions):
            self._versions = versions
        else:
            for row in group.rows:
                self._versions[row] = versions[row]
        if self._late:
            for sample in (*self._on_host, *self._on_devices):
                self._superseded.setdefault(sample, set()).update(group.rows)
        if group.place is PINNED and self._arrays.streams.holds_the_host:
            self._filled.append(spawn(self._sample_once_filled(group, self._arrays.pinned_events())))
        elif group.place.is_host:
            self._sample_on_host(group)
        elif points := self._arrays.sample_points(group.rows, on_host=False):
            self._queue(group, after, "download", partial(self._sample_on_device, group, points))

    def _sample_on_host(self, group: Group) -> None:
        self._on_host.append(sample := HostSample(self._arrays.sample_points(group.rows, on_host=True)))
        if group.place is PINNED:
            self._in_pinned.append(sample)

    async def _sample_once_filled(self, group: Group, events: list[Event]) -> None:
        await all_of(map(completion_of, events))
        self.check_unmoved()
        self._sample_on_host(group)

    def _sample_on_device(self, group: Group, points: Points, work: DeviceWork) -> None:
        self._on_devices.append(sample := DeviceSample(group.place, points))
        sample.add_reading(work, is_last=False)

    def for_launch(self) -> Sources:
        if self._watch is None:
            return self
        again = copy(self)  # it is compared with the same call
        again.fence = Future()
        again._watch = None
        again._last_readings = []
        again._is_followed = again._is_released = False
        return again

    @property
    def read_in_place(self) -> Footprint:
        if self._copied is None:
            return self.footprint
        if self._in_place is None:
            self._in_place = Footprint(self._arrays.regions.take([row for each in self._groups for row in each.rows]))
        return self._in_place

    def attach(self, pipeline: Pipeline, writes: Footprint) -> None:
        if writes and writes.overlaps(self.footprint):
            self._overwritten = set(self._arrays.rows_in(writes))
        self._watch = pipeline.job.watch
        self._watch.add(self._check_usable, len(self.regions), since=self._taken_at, is_source=True)
        if self._copied is not None:
            self._copied.attach(pipeline, writes)
        readers.add(self, pipeline)

    def spoil(self, message: str) -> SourceChanged:
        """The arrays have changed or are about to, so every later check fails."""
        self._spoiled = f"{message}; {self._advice}"
        return SourceChanged(self._spoiled)

    async def ready(self, pipeline: Pipeline) -> None:
        if self._copied is not None:
            await self._copied.ready(pipeline)
        await super().ready(pipeline)
        if pipeline.touches_pinned:
            await wait_for_all(pipeline.job, self._filled)
        self._check_usable()
        for sample in self._on_host:
            if not sample.is_finished:
                await call(unbounded, sample.finish)

    def _check_usable(self) -> None:
        if self._spoiled is not None:
            raise SourceChanged(self._spoiled)
        self.check_unmoved()

    def check_on_host(self) -> None:
        if self.fence.done():
            return
        self._check_usable()
        self._raise_for(self._counted_changes(), but=self._overwritten)
        self._compare(self._on_host, but=self._overwritten)

    def _counted_changes(self) -> list[int]:
        versions = self._arrays.versions()
        if versions == self._versions:
            return []
        pairs = enumerate(zip(self._versions, versions, strict=True))
        counted = [row for row, (before, now) in pairs if before is not None and now not in (None, before)]
        if not self._is_strict or self._late:  # an earlier job's write may be counted for the neighbours too
            return list(filter(self._arrays.owns_version, counted))
        return counted

    def follow_fence(self) -> None:
        if not self._is_followed and not self._is_released:
            self._check_devices_counters()
        self._is_followed = True

    def _check_devices_counters(self) -> None:
        places = self._arrays.regions.places
        if not all(group.place.is_host for group in self._groups):
            changed = [row for row in self._counted_changes() if not places[row].is_host]
            if not self._is_followed:  # another thread may just have followed it
                self._raise_for(changed, but=self._overwritten)

    def all_queued(self, pipeline: Pipeline, *, uploads_pinned: bool = False) -> None:
        if self.fence.done():
            return
        self.check_on_host()
        self._last_readings = self._read_devices_again(pipeline)
        self._uploads_pinned = uploads_pinned and any(group.place is PINNED for group in self._groups)
        if self._watch is not None:
            self._watch.forget_sources()  # whoever follows the fence may free them
        self.fence.set(list(pipeline.last_events.values()))

    async def all_read(self, pipeline: Pipeline) -> None:
        if self._is_released:
            return
        was_queued = self.fence.done()
        self.all_queued(pipeline)
        await all_of([*self._arrivals, *self._filled, *self._last_readings])
        if self._spoiled is not None:
            raise SourceChanged(self._spoiled)
        if was_queued and not self._is_followed:
            self._check_devices_counters()
        if self._uploads_pinned:
            self.check_unmoved()
            places = self._arrays.regions.places
            self._raise_for([row for row in self._counted_changes() if places[row] is PINNED], but=self._overwritten)
            self._compare(self._in_pinned, but=self._overwritten)
        self._compare(self._on_devices, but=self._overwritten)
        self._is_released = True
        await super().all_read(pipeline)

    async def stop(self) -> None:
        await all_ended(self._last_readings)

    async def verify(self, pipeline: Pipeline) -> None:
        self._check_usable()
        await all_of([*self._arrivals, *self._read_devices_again(pipeline)])
        self._compare([*self._on_host, *self._on_devices], but=set())

    def _read_devices_again(self, pipeline: Pipeline) -> list[Future[None]]:
        """Behind all the copies that the job has queued."""
        readings = []
        for sample in self._on_devices:
            batch = Batch(pipeline, sample.place, "download", bulk="local")
            sample.add_reading(batch, is_last=True)
            readings.append(batch.start_at_once(after=list(pipeline.last_events.values())))
        return readings

    def _compare(self, samples: Iterable[HostSample | DeviceSample], *, but: set[int]) -> None:
        for sample in samples:
            self._raise_for(sample.changed_rows(), but=but | self._superseded.get(sample, set()))

    def _raise_for(self, changed: Iterable[int], *, but: set[int]) -> None:
        for row in changed:
            if row not in but:
                raise self.spoil(f"{self._arrays.label(row)} was changed in place while it was being read")
