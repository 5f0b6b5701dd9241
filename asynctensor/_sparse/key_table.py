"""Keys with columns of numbers beside them. A key keeps its position until it is removed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from asynctensor._sparse.growing import GrowingArray
from asynctensor._sparse.index import ABSENT, KeyIndex, Keys, Positions, distinct

_SPARE_BELOW = 1 << 18  # keys; a smaller index grows fourfold, since its memory matters less than rebuilding it


class KeyTable:
    """Every position below `extent` is used or free, and knows the `epoch` in which it last changed.

    Free positions form a stack, and each holds its depth in place of a key. So the columns say all there
    is, and a table that is rebuilt from them hands out the same positions as the original.
    """

    def __init__(self, columns: Mapping[str, npt.DTypeLike]) -> None:
        self.dtypes = {name: np.dtype(dtype) for name, dtype in {"keys": np.int64, **columns}.items()}
        self.epoch = 1
        self.clear()

    def clear(self) -> None:
        self._columns = {name: GrowingArray(dtype) for name, dtype in self.dtypes.items()}
        self._changed = GrowingArray(np.int32)  # the epoch, with its bits inverted where the position is free
        self._free = GrowingArray(np.intp)
        self._index = KeyIndex(0)
        self.extent = self.count = 0

    def __getitem__(self, column: str) -> npt.NDArray[Any]:
        """A view that is good until the table grows."""
        return self._columns[column].array[: self.extent]

    def find(self, keys: Keys) -> Positions:
        return self._index.find(keys, self["keys"]) if self.count else np.full(len(keys), ABSENT, np.intp)

    def search(self, keys: Keys) -> tuple[Positions, Positions | None]:
        """As `find`, with the `ends` that speed up an `add` of the absent ones, unless the index may grow first."""
        if not (self.count and self.has_room(len(keys))):
            return self.find(keys), None
        ends = np.empty(len(keys), np.intp)
        return self._index.find(keys, self["keys"], ends), ends

    def is_used(self) -> npt.NDArray[np.bool_]:
        return self._changed.array[: self.extent] >= 0

    def used(self, where: npt.NDArray[np.bool_] | None = None) -> Positions:
        return np.flatnonzero(self.is_used() if where is None else where & self.is_used())

    def changed_after(self, epoch: int) -> Positions:
        changed = self._changed.array[: self.extent]
        return np.flatnonzero((changed > epoch) | (changed < ~epoch))

    def has_room(self, more: int) -> bool:
        """Whether `make_room` would be quick."""
        return more <= self._index.room

    def make_room(self, more: int) -> None:
        """After this, adding so many keys needs no memory that lasts, and so will not fail half way."""
        wanted = self.count + more
        self._reserve(wanted)
        if not self.has_room(more):
            # With a margin, or a table that is nearly full would be rebuilt after every few removals.
            self._reindex(max(wanted, self.count * 3 if wanted < _SPARE_BELOW else self.count * 5 // 4))

    def _reserve(self, extent: int) -> None:
        for column in (*self._columns.values(), self._changed, self._free):
            column.reserve(extent)

    def _reindex(self, keys_wanted: int) -> None:
        index = KeyIndex(keys_wanted)
        index.fill(self["keys"], self.used())
        self._index = index

    def next_positions(self, count: int) -> Positions:
        """Those that `add` will give to that many keys."""
        free = self.extent - self.count
        fresh = np.arange(self.extent, self.extent + count - free)
        return np.concatenate([self._free.array[max(0, free - count) : free], fresh]) if free else fresh

    def add(self, keys: Keys, ends: Positions | None = None, /, **columns: npt.ArrayLike) -> Positions:
        """For distinct keys that are absent, after `make_room`."""
        positions = self.next_positions(len(keys))
        where = slice(self.extent, self.extent + len(keys)) if self.extent == self.count else positions
        self._index.add(keys, positions, ends)
        self.count += len(keys)
        self.extent = max(self.extent, self.count)
        self.change(where, keys=keys, **columns)
        return positions

    def change(self, positions: Positions | slice, **columns: npt.ArrayLike) -> None:
        self._changed.array[positions] = self.epoch
        for name, values in columns.items():
            self[name][positions] = values

    def remove(self, positions: Positions) -> None:
        """For distinct positions that are used."""
        if len(positions):
            free = self.extent - self.count
            self._index.remove(self["keys"][positions], positions)
            self._free.array[free : free + len(positions)] = positions
            self["keys"][positions] = np.arange(free, free + len(positions))
            self._changed.array[positions] = ~self.epoch
            self.count -= len(positions)

    def positions_of(self, keys: Keys) -> Positions:
        """The distinct positions of those keys that are present."""
        positions = self.find(keys)
        present: Positions = positions[positions != ABSENT]
        return present.take(distinct(present)[0])

    def discard(self, keys: Keys) -> None:
        if self.count:
            self.remove(self.positions_of(keys))

    # Rebuilding: `overwrite` for each stored part in turn, and then `index_again`.

    def overwrite(
        self, extent: int, positions: Positions | slice, used: npt.NDArray[np.bool_], columns: Mapping[str, Any]
    ) -> None:
        self._reserve(extent)
        self.extent = extent
        self._changed.array[positions] = np.where(used, 0, ~0)
        for name, values in columns.items():
            self[name][positions] = values

    def index_again(self) -> None:
        """Raises ValueError unless the columns are those of a table."""
        is_used = self.is_used()
        used = np.flatnonzero(is_used)
        free = np.flatnonzero(~is_used)
        depths = self["keys"][free]
        if not np.array_equal(np.sort(depths), np.arange(len(free))):
            raise ValueError(f"its {len(free)} free positions are not numbered from 0")
        if repeats := len(used) - len(distinct(self["keys"][used])[0]):
            raise ValueError(f"{repeats} of its {len(used)} keys are repeats")
        self._free.array[depths] = free
        self.count = len(used)
        self._reindex(self.count)
