"""`ExportData`, and the snapshot that an export reads from."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.region import region_of_array
from asynctensor._engine.row_moves import gather
from asynctensor._sparse.growing import GrowingArray
from asynctensor._sparse.index import ABSENT, Keys, Positions
from asynctensor._sparse.table import COMPLETE, ERASED, MODIFIED, SparseTable


class ExportData(NamedTuple):
    """What ``MapTensor.export`` gives: three NumPy arrays of equal length.

    As a tuple it is a tree, so ``save`` and ``send`` take it.

    Attributes:
        keys: The keys.
        values: The row of each key. An erased key's row is zeros.
        statuses: For each key, 0 if it is unchanged, 1 if it is modified and 2 if it is erased. The first delta
            of a table that was saved may end with entries of status 3, which are no keys and are meant for ``update``.

    Example:
        >>> keys, values, statuses = at.MapTensor("int64", "float32", 4).export().result()
    """

    keys: npt.NDArray[Any]
    values: npt.NDArray[Any]
    statuses: npt.NDArray[np.int32]


class Snapshot:
    """What an export lists: the live keys, and then the erased ones. Making it changes nothing.

    Rows stay in the table. While this is one of the table's readers, those that are about to be
    overwritten are first set aside here.
    """

    def __init__(self, table: SparseTable, incremental: bool) -> None:
        live = table.live
        self._table = table
        self._expired = table.expired(live)
        remains = live.is_used()
        remains[self._expired] = False
        self.had_unnoted_erasures = table.has_unnoted_erasures
        modified = np.flatnonzero(remains if self.had_unnoted_erasures else remains & table.is_modified())
        self._positions = modified if incremental else np.flatnonzero(remains)  # in rising order
        erased = table.erased["keys"][table.erased.used()]
        self.changed_keys: Keys = np.concatenate([live["keys"][modified], erased, live["keys"][self._expired]])
        self._keys = self.changed_keys if incremental else live["keys"][self._positions]
        self._key_count = len(self._keys)
        if incremental and self.had_unnoted_erasures:
            self._keys = np.append(self._keys, np.array(table.origins, np.int64))
        self.length = len(self._keys)
        self.delivered = 0  # rows before this one will not be read again
        self._aside = GrowingArray(np.uint8, (table.options.row_bytes,))
        self._aside_count = 0
        self._aside_at: Positions | None = None  # for each of `_positions`

    async def end_period(self, pipeline: Pipeline) -> int:
        """Evict what was found expired, before any other call. Gives the period that this export covers."""
        self._table.may_have_replicas = True
        await self._table.remove_expired(pipeline, self._expired)
        return self._table.end_period()

    async def keep(self, pipeline: Pipeline, positions: Positions) -> None:
        start = self.delivered
        unread = self._positions[start:]
        if not len(unread):
            return
        positions = np.sort(positions)
        entries = unread.searchsorted(positions)
        entries = entries[unread.take(entries, mode="clip") == positions] + start
        if self._aside_at is None:
            self._aside_at = np.full(len(self._positions), ABSENT, np.intp)
        entries = entries[self._aside_at[entries] == ABSENT]
        first = self._aside_count
        end = self._aside_count + len(entries)
        self._aside.reserve(end)
        aside = region_of_array(self._aside.array[first:end])
        await gather(pipeline, aside, self._table.rows.block, self._positions[entries])
        self._aside_at[entries] = np.arange(first, end)
        self._aside_count = end

    async def read(self, pipeline: Pipeline, start: int, stop: int) -> ExportData:
        table = self._table
        keys = self._keys[start:stop].astype(table.options.key_dtype.numpy)
        positions = self._positions[start:stop]
        values = table.new_values(len(keys))
        statuses = np.full(len(keys), ERASED, np.int32)
        live = values[: len(positions)]
        statuses[: len(positions)] = MODIFIED
        statuses[max(0, self._key_count - start) :] = COMPLETE
        values[len(positions) :].view(np.uint8)[...] = 0
        await table.read(pipeline, positions, live)
        if self._aside_at is not None and live.size:
            where = self._aside_at[start:stop]
            (overwritten,) = (where != ABSENT).nonzero()
            live.reshape(len(live), -1).view(np.uint8)[overwritten] = self._aside.array[where[overwritten]]
        return ExportData(keys, values, statuses)
