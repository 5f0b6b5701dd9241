"""The rules of a table. One call runs at a time, on our threads.

A call first does all that can fail or be cancelled, writing only rows that no key has yet. Only then
does it change keys, counters and statuses.
"""

import weakref
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

from asynctensor._devices.place import Place
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.region import Region
from asynctensor._engine.row_moves import block_of, brought_to, copy, gather, part_of, picked, scatter
from asynctensor._runtime.tasks import call
from asynctensor._runtime.threads import unbounded
from asynctensor._sparse.index import ABSENT, Keys, Positions, distinct
from asynctensor._sparse.initializers import first_rows
from asynctensor._sparse.key_table import KeyTable
from asynctensor._sparse.options import Options
from asynctensor._sparse.rows import RowMemory

UNCHANGED, MODIFIED, ERASED = 0, 1, 2
COMPLETE = 3  # ends a delta that lists every live key in place of the erasures, once for each of `origins` as a key
_IMPORTED = 0  # as a period: before every export


class Reader(Protocol):
    async def keep(self, pipeline: Pipeline, positions: Positions) -> None:
        """These rows are about to be overwritten."""


class SparseTable:
    """Each export ends a period. A key is modified, or its erasure is pending, if its period is after `exported`."""

    def __init__(self, options: Options, place: Place) -> None:
        self.options = options
        stamps = {} if options.evict_filter_value is None else {"stamps": np.int64}
        self.live = KeyTable({"periods": np.uint32, **stamps})
        self.erased = KeyTable({"periods": np.uint32})
        self.pending = KeyTable({"counts": np.int64, **stamps})
        self.rows = RowMemory(place, options.row_bytes)
        self.readers: weakref.WeakSet[Reader] = weakref.WeakSet()
        self.clock = 0
        self.period = 1
        self.exported = 0
        self.may_have_replicas = False  # until the first export or import, erasures are not noted
        # A saved copy may become a replica before that. These three let the first delta bring it up to date.
        # Until then a load ends a period, and a save gives it a random number. So two tables that descend from one
        # file can tell the keys that they had in common from those that each has written since.
        self.origins: list[int] = []  # of the periods from 1 on
        self.loaded_periods = 0  # how many of those came with the file
        self.has_unnoted_erasures = False

    async def get(self, pipeline: Pipeline, keys: Keys, out: Region, *, insert: bool) -> None:
        positions = self.live.find(keys)
        (missing,) = (positions == ABSENT).nonzero()
        if len(missing) < len(keys):  # a missing key reads row 0, until its own is put there
            await gather(pipeline, out, self.rows.block, np.maximum(positions, 0) if len(missing) else positions)
        if len(missing):
            await self._get_missing(pipeline, keys.take(missing), out, missing, insert)
        else:
            pipeline.job.check()
        if self.options.refresh_on_read and insert and self.options.evict_filter_value is not None:
            self.live.change(positions[positions != ABSENT], stamps=self.clock)

    async def _get_missing(self, pipeline: Pipeline, keys: Keys, out: Region, targets: Positions, insert: bool) -> None:
        chosen, which = distinct(keys)
        keys = keys.take(chosen)
        counted = self.pending.find(keys)
        is_counted = counted != ABSENT
        counts = np.bincount(which)
        counts[is_counted] += self.pending["counts"][counted[is_counted]]
        waits = counts < self.options.permit_filter_value if insert else is_counted
        first = first_rows(self.options, keys)
        first.view(np.uint8)[waits] = 0
        await scatter(pipeline, out, targets, block_of(first.take(which, 0) if len(keys) < len(which) else first))
        if not insert:
            return pipeline.job.check()
        admitted = keys[~waits]
        await self._make_room(pipeline, len(admitted))
        await _make_room_in(self.pending, int(np.count_nonzero(waits & ~is_counted)))
        await self._write_new(pipeline, block_of(first[~waits] if len(admitted) < len(keys) else first))
        pipeline.job.check()
        self._admit(admitted, None, self.period, self.clock)
        stamps = self._stamps(self.clock)
        self.pending.change(counted[waits & is_counted], counts=counts[waits & is_counted], **stamps)
        self.pending.add(keys[waits & ~is_counted], None, counts=counts[waits & ~is_counted], **stamps)

    async def put(self, pipeline: Pipeline, keys: Keys, values: Region) -> None:
        positions, ends = self.live.search(keys)
        present = positions != ABSENT
        chosen: Positions | None = None
        if self.options.permit_filter_value > 1:
            (chosen,) = present.nonzero()
            if not self.rows.place.is_host:
                chosen = chosen.take(distinct(keys.take(chosen))[0])
        elif not (self.rows.place.is_host and present.all()):  # or else repeats do no harm
            chosen = distinct(keys)[0]
        block = await picked(pipeline, values, len(keys), chosen)
        if chosen is not None and len(chosen) < len(keys):
            keys = keys.take(chosen)
            positions = positions.take(chosen)
            ends = _some(ends, chosen)
        await self._write(pipeline, keys, positions, ends, block, self.period, self.clock + 1)
        self.clock += 1

    async def update(self, pipeline: Pipeline, keys: Keys, values: Region, statuses: npt.NDArray[Any]) -> None:
        is_end = statuses == COMPLETE
        common_periods = 1 + np.flatnonzero(np.isin(self.origins[: self.loaded_periods], keys[is_end]))
        (chosen,) = (~is_end).nonzero()
        chosen = chosen.take(distinct(keys.take(chosen))[0])
        is_erased = statuses.take(chosen) == ERASED
        gone = keys.take(chosen[is_erased])
        chosen = chosen[~is_erased]
        block = await picked(pipeline, values, len(keys), chosen)
        keys = keys.take(chosen)
        await self._write(pipeline, keys, *self.live.search(keys), block, _IMPORTED, self.clock)
        self.may_have_replicas = True
        self.live.discard(gone)
        self.pending.discard(gone)
        if len(common_periods):  # each key that its source still has is imported by now
            self.live.remove(self.live.used(np.isin(self.live["periods"], common_periods)))

    async def _write(
        self,
        pipeline: Pipeline,
        keys: Keys,
        positions: Positions,
        ends: Positions | None,
        block: Region,
        period: int,
        stamp: int,
    ) -> None:
        """Give each key its row of `block`. Those that are absent must be distinct."""
        (new,) = (positions == ABSENT).nonzero()
        await self._make_room(pipeline, len(new))
        if len(new) == len(keys):
            await self._write_new(pipeline, block)
            pipeline.job.check()
        else:
            old = positions
            if len(new):
                old = positions[positions != ABSENT]
                positions[new] = self.live.next_positions(len(new))
            block = await brought_to(pipeline, self.rows.place, block)
            await self._warn_readers(pipeline, positions)
            pipeline.job.check()
            try:
                await scatter(pipeline, self.rows.block, positions, block)
            except BaseException:  # a device may have written some of them, so the next delta must have them all
                self.live.change(old, periods=self.period)
                raise
            self.live.change(old, **self._columns(period, stamp))
            keys = keys.take(new)
            ends = _some(ends, new)
        self._admit(keys, ends, period, stamp)

    async def _write_new(self, pipeline: Pipeline, block: Region) -> None:
        """Fill the rows that the next keys to be admitted will have."""
        count = block.shape[0]
        end = self.live.extent
        if self.live.count == end:
            await copy(pipeline, part_of(self.rows.block, end, end + count), block)
        else:
            positions = self.live.next_positions(count)
            await self._warn_readers(pipeline, positions)
            await scatter(pipeline, self.rows.block, positions, block)

    async def _warn_readers(self, pipeline: Pipeline, positions: Positions) -> None:
        for reader in list(self.readers):
            await reader.keep(pipeline, positions)

    def _admit(self, keys: Keys, ends: Positions | None, period: int, stamp: int) -> None:
        if len(keys):
            self.live.add(keys, ends, **self._columns(period, stamp))
            self.erased.discard(keys)
            self.pending.discard(keys)

    def _columns(self, period: int, stamp: int) -> dict[str, int]:
        return {"periods": period, **self._stamps(stamp)}

    def _stamps(self, stamp: int) -> dict[str, int]:
        return {} if self.options.evict_filter_value is None else {"stamps": stamp}

    async def reserve(self, pipeline: Pipeline, count: int) -> None:
        await self._make_room(pipeline, count - self.live.count)

    async def _make_room(self, pipeline: Pipeline, more: int) -> None:
        if more > 0:
            extent = self.live.extent
            await self.rows.reserve(pipeline, max(extent, self.live.count + more), extent)
            await _make_room_in(self.live, more)

    async def erase(self, pipeline: Pipeline, keys: Keys) -> None:
        await self._remove(pipeline, self.live.positions_of(keys))
        self.pending.discard(keys)

    async def evict(self, pipeline: Pipeline) -> int:
        expired = self.expired(self.live)
        await self.remove_expired(pipeline, expired)
        return len(expired)

    def expired(self, keys: KeyTable) -> Positions:
        limit = self.options.evict_filter_value
        if limit is None or limit >= self.clock:
            return np.empty(0, np.intp)
        return keys.used(keys["stamps"] < self.clock - limit)

    async def remove_expired(self, pipeline: Pipeline, positions: Positions) -> None:
        """Remove these live keys, and forget the counts that have expired."""
        await self._remove(pipeline, positions)
        self.pending.remove(self.expired(self.pending))

    async def _remove(self, pipeline: Pipeline, positions: Positions) -> None:
        noted = positions if self.may_have_replicas else positions[:0]
        await _make_room_in(self.erased, len(noted))
        pipeline.job.check()
        self.erased.add(self.live["keys"][noted], periods=self.period)
        self.live.remove(positions)
        if self.origins and len(noted) < len(positions):
            self.has_unnoted_erasures = True

    def is_modified(self) -> npt.NDArray[np.bool_]:
        """By position."""
        modified: npt.NDArray[np.bool_] = self.live["periods"] > self.exported
        return modified

    def end_period(self) -> int:
        self.period += 1
        return self.period - 1

    def mark_exported(self, period: int) -> None:
        """The caller has all the changes up to the end of that period."""
        self.exported = max(self.exported, period)
        self.has_unnoted_erasures = False
        delivered = self.erased.used(self.erased["periods"] <= period)
        if len(delivered) == self.erased.count:
            self.erased.clear()
        else:
            self.erased.remove(delivered)

    async def mark_unexported(self, keys: Keys, had_unnoted_erasures: bool) -> None:
        """For the distinct keys of an export that did not reach the caller after all."""
        self.has_unnoted_erasures |= had_unnoted_erasures
        positions = self.live.find(keys)
        gone = keys[positions == ABSENT]
        gone = gone[self.erased.find(gone) == ABSENT]
        await _make_room_in(self.erased, len(gone))
        self.erased.add(gone, periods=self.period)
        self.live.change(positions[positions != ABSENT], periods=self.period)

    def new_values(self, count: int) -> npt.NDArray[Any]:
        return np.empty((count, *self.options.value_shape), self.options.value_dtype.numpy)

    async def read(self, pipeline: Pipeline, positions: Positions, values: npt.NDArray[Any]) -> None:
        await gather(pipeline, block_of(values), self.rows.block, positions)


def _some(ends: Positions | None, which: Positions) -> Positions | None:
    return None if ends is None else ends.take(which)


async def _make_room_in(keys: KeyTable, more: int) -> None:
    if keys.has_room(more):
        keys.make_room(more)
    else:  # the index is built anew, which is too long for a thread that other jobs share
        await call(unbounded, keys.make_room, more)
