"""The rows of a tensor that is being written in pieces: its declared shape, and which have been given."""

import bisect
import math
from collections.abc import Sequence
from typing import Any

from asynctensor._formats.safetensors.writer import Entry, check_entry
from asynctensor._formats.table import checked_nbytes
from asynctensor.layout._dims import checked_shape
from asynctensor.layout._dtypes import as_dtype

Spec = tuple[Sequence[int | None], Any]


class RowRanges:
    """A scalar has one row. A tensor that `grows` is as long as its furthest row."""

    def __init__(self, name: str, spec: Spec) -> None:
        if not (isinstance(name, str) and isinstance(spec, tuple | list) and len(spec) == 2):
            raise TypeError(f"create takes a mapping of names to (shape, dtype), but has {name!r}: {spec!r}")
        shape: Any = spec[0]
        self.dtype = as_dtype(spec[1])
        self.name = name
        self.grows = isinstance(shape, tuple | list) and len(shape) > 0 and shape[0] is None
        if isinstance(shape, tuple | list) and None in shape[1:]:
            raise ValueError(f"{name!r} has shape {shape}, but only the first dim may be None")
        self.shape = checked_shape((0, *shape[1:]) if self.grows else shape)
        check_entry(name, self.dtype, self.shape)
        checked_nbytes(self.shape, self.dtype.itemsize, repr(name))
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self.end = 0  # one past the furthest row given, which is where `append` goes on
        self._given: list[tuple[int, int]] = []

    @property
    def length(self) -> int:
        if self.grows:
            return self.end
        return self.shape[0] if self.shape else 1

    def entry(self) -> Entry:
        shape = (self.end, *self.shape[1:]) if self.grows else self.shape
        return Entry(self.name, self.dtype, shape, self.length * self.row_bytes)

    def give(self, start: int, stop: int) -> None:
        if start < 0 or (stop > self.length and not self.grows):
            raise ValueError(f"rows {start} to {stop} are outside {self.name!r}, which has {self.length}")
        if start == stop:
            return
        position = bisect.bisect_left(self._given, (start, stop))
        for low, high in self._given[max(0, position - 1) : position + 1]:
            if low < stop and start < high:
                raise ValueError(f"rows {max(low, start)} to {min(high, stop)} of {self.name!r} were written already")
        self.end = max(self.end, stop)
        if position and self._given[position - 1][1] == start:
            position -= 1
            start = self._given.pop(position)[0]
        if position < len(self._given) and self._given[position][0] == stop:
            stop = self._given.pop(position)[1]
        self._given.insert(position, (start, stop))

    def take_back(self, start: int, stop: int) -> None:
        parts = (part for low, high in self._given for part in ((low, min(high, start)), (max(low, stop), high)))
        self._given = [(low, high) for low, high in parts if low < high]

    def gaps(self) -> list[str]:
        edges = [0, *(edge for given in self._given for edge in given), self.length]
        gaps = zip(edges[::2], edges[1::2], strict=True)
        return [f"rows {low} to {high} of {self.name!r}" for low, high in gaps if low < high and self.row_bytes]
