"""The sources of a small transfer, which the call copies so that the caller may change them at once."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from asynctensor._devices.backend import Direction, device_errors
from asynctensor._devices.channels import Event
from asynctensor._devices.context import completion_of
from asynctensor._devices.memory import MEMORY
from asynctensor._devices.pinned import PinnedMemory
from asynctensor._devices.place import CPU, PINNED, Place
from asynctensor._devices.registry import backend_of, pinning_backend
from asynctensor._engine.footprint import NOTHING, Footprint
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.region import Region
from asynctensor._engine.regions import Regions, distinct
from asynctensor._engine.sources import readers
from asynctensor._engine.sources.arrays import Arrays, Group
from asynctensor._engine.sources.base import Sources, wait_for_all
from asynctensor._errors import DeviceError, SourceChanged
from asynctensor._runtime.future import Future
from asynctensor._runtime.job import Completion
from asynctensor._runtime.tasks import all_of, call, spawn
from asynctensor._runtime.threads import unbounded

_OPERATOR_SECONDS = 0.02  # PyTorch counts a write when its operator has ended, which for 1 MiB is far sooner than this
_AMBIGUOUS = (
    "is a view of pinned memory that changed after the call, either by a copy that was queued before it or by a later "
    "write; wait for the transfer's `released` before writing to any part of that memory"
)


class CopiedSources(Sources):
    """Arrays on a device are copied to pinned memory, which is where most jobs need them.

    With `stay_on_device` they are copied within their device, unless that is full, and the host need not wait for it.
    """

    def __init__(self, arrays: Arrays, groups: Sequence[Group], *, stay_on_device: bool) -> None:
        super().__init__(arrays, groups)
        self.regions = arrays.regions.take(range(len(arrays.regions)))
        self._downloaded_from: Place | None = None
        self._refilled: Future[None] | None = None
        self._covers_all = sum(len(group.rows) for group in self._groups) == len(self.regions)
        # With one place besides the CPU, the statistics can tell where the bytes in pinned memory came from.
        stays = stay_on_device or len(set(distinct(arrays.regions.places)) - {CPU}) > 1
        for group in self._groups:
            self._allocate(group, stays)
        self._take_all()
        if arrays.streams.holds_the_host:
            self._follow_pinned()

    def _allocate(self, group: Group, stay_on_device: bool) -> None:
        offsets, nbytes = self._arrays.copy_offsets(group.rows)
        place, address, owner = _new_memory(group, nbytes, stay_on_device)
        if place is not group.place:
            self._downloaded_from = group.place
        for row, offset in zip(group.rows, offsets, strict=True):
            copy = self._arrays.copy_of(row, place, address + offset, owner)
            pending = self.regions.irregular.get(row)
            if pending is not None and pending.resolve is not None:
                copy.resolve = partial(
                    _once_resolved, pending.resolve, copy.viewed(copy.address, copy.shape, copy.strides)
                )
            self.regions[row] = copy

    def _take(self, group: Group, after: Sequence[Event]) -> None:
        if group.place.is_host:
            self._arrays.copy(group.rows, self.regions, None)
        else:
            direction: Direction = "download" if self.regions.places[group.rows[0]].is_host else "local"
            self._queue(group, after, direction, partial(self._arrays.copy, group.rows, self.regions))

    def _follow_pinned(self) -> None:
        """A copy that is queued on the caller's stream may be still to fill a pinned array, and nothing tells of that.

        So the array is read again when the stream has got there. If its bytes then differ although its version counter
        does not, a device wrote them, and they are its values. Otherwise the caller has changed it since the call.
        A view shares its counter with its neighbours, so there a difference can be either, and fails the transfer.
        """
        versions = self._arrays.versions()
        pinned = [row for group in self._groups if group.place is PINNED for row in group.rows]
        pinned = [row for row in pinned if not self._arrays.is_untouched(row)]
        if counted := {row: versions[row] for row in pinned if versions[row] is not None}:
            self._refilled = spawn(self._refill(counted, self._arrays.pinned_events()))
            readers.add_brief(self.footprint, self._refilled)  # a fused step would pass for a device

    async def _refill(self, versions: dict[int, int | None], events: list[Event]) -> None:
        await all_of([*self._late, *map(completion_of, events)])
        uncounted = set(self._uncounted(versions))
        rows = [row for row in versions if row in uncounted or not self._arrays.owns_version(row)]
        if not rows or self._arrays.moved_row() is not None:
            return
        offsets, nbytes = self._arrays.copy_offsets(rows)
        address, owner = backend_of(CPU).allocate(0, nbytes, None)
        again = self.regions.take(range(len(self.regions)))
        for row, offset in zip(rows, offsets, strict=True):
            again[row] = self._arrays.copy_of(row, CPU, address + offset, owner)
        self._arrays.copy(rows, again, None)
        differing = {row: versions[row] for row in rows if _bytes_of(again, row) != _bytes_of(self.regions, row)}
        if differing:
            await call(unbounded, time.sleep, _OPERATOR_SECONDS)
            uncounted = set(self._uncounted(differing))
            for row in differing:
                if row in uncounted:
                    _bytes_of(self.regions, row)[:] = _bytes_of(again, row)
                elif not self._arrays.owns_version(row):
                    raise SourceChanged(f"{self._arrays.label(row)} {_AMBIGUOUS}")

    def _uncounted(self, versions: dict[int, int | None]) -> list[int]:
        """Those of these rows that PyTorch has not written since they had these versions."""
        now = self._arrays.versions()
        return [row for row, version in versions.items() if now[row] == version]

    @property
    def _unfinished(self) -> list[Future[None]]:
        return [*self._late, *self._arrivals, *([] if self._refilled is None else [self._refilled])]

    @property
    def claimed(self) -> Footprint:
        return self.footprint if self._unfinished or not self._covers_all else NOTHING

    def attach(self, pipeline: Pipeline, writes: Footprint) -> None:
        pipeline.downloaded_from = self._downloaded_from
        if self._covers_all:
            self._release_when_taken(partial(Completion.release, pipeline.job))

    def _release_when_taken(self, release: Callable[[], object]) -> None:
        """Whatever else the job is waiting for."""
        for future in self._unfinished:
            if not future.done():
                future.add_callback(partial(self._release_when_taken, release))
                return
        release()

    async def ready(self, pipeline: Pipeline) -> None:
        await super().ready(pipeline)
        pipeline.events += self._events
        if self._refilled is not None:
            await wait_for_all(pipeline.job, [self._refilled])
        if self._downloaded_from is not None:
            await wait_for_all(pipeline.job, self._arrivals)


def _new_memory(group: Group, nbytes: int, stay_on_device: bool) -> tuple[Place, int, object]:
    place = group.place
    backend = backend_of(group.place)
    if place is CPU:
        return place, *backend.allocate(0, nbytes, None)
    if stay_on_device and not place.is_host:
        # Out of memory; any other fault will also fail the copy.
        with suppress(DeviceError), device_errors(place, "allocate"), backend._beside_captures():
            return place, *backend._allocate_scratch(place.index, max(nbytes, 1), group.streams[0])
    pinner = pinning_backend() if place.is_host else backend
    with (pinner or backend)._beside_captures():
        memory = PinnedMemory(nbytes, pinner, None if place.is_host else place.index)
    return PINNED, memory.address, memory


def _once_resolved(resolve: Callable[[], Region], copy: Region) -> Region:
    """It raises if the values never came."""
    resolve()
    return copy


def _bytes_of(regions: Regions, row: int) -> memoryview:
    return MEMORY[regions.addresses[row] : regions.addresses[row] + regions.sizes[row]]
