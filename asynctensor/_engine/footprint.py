"""`Footprint`: exactly which bytes some regions occupy, to tell whether two transfers touch the same memory."""

import bisect
import math
from collections.abc import Iterator
from itertools import accumulate
from operator import add, ge
from typing import NamedTuple, final

import numpy as np

from asynctensor._devices.memory import array_at
from asynctensor._engine.region import Region, Shape, align, offsets_of
from asynctensor._engine.regions import Regions

_MOST_RUNS = 64  # a strided region with more stays a lattice, which is as exact and costs no list
_MOST_WORK = 10_000  # for NumPy's solver; past it, two lattices count as overlapping


class Span(NamedTuple):
    """Runs of `run_bytes` from `start` to `end`, which begin a multiple of `period` apart. One run has period 0."""

    start: int
    end: int
    period: int
    run_bytes: int

    def within(self, period: int) -> tuple[int, int]:
        """A range that holds all its addresses modulo `period`. It may end beyond `period`, and so wrap around."""
        length = self.end - self.start if self.period % period else self.run_bytes
        return self.start % period, self.start % period + min(length, period)


class Lattice(NamedTuple):
    """Runs of `run_bytes`, one at each index of `shape`. They lie between `start` and `end`."""

    start: int
    end: int
    shape: Shape
    strides: Shape
    run_bytes: int

    def overlaps(self, other: "Lattice") -> bool:
        if self.end <= other.start or other.end <= self.start:
            return False
        # NumPy only does arithmetic on these addresses, so they may be a device's.
        ours, theirs = [
            array_at(each.start, (*each.shape, each.run_bytes), (*each.strides, 1), np.dtype(np.uint8))
            for each in (self, other)
        ]
        try:
            return bool(np.shares_memory(ours, theirs, max_work=_MOST_WORK))  # type: ignore[arg-type,unused-ignore]
        except np.exceptions.TooHardError:
            return True


def lattice_of(region: Region) -> Lattice:
    region = align(region, region)[0]
    dims = [(size, stride) for size, stride in zip(region.shape, region.byte_strides, strict=True) if stride]
    run_bytes = region.dtype.itemsize
    while dims and dims[-1][1] <= run_bytes:
        size, stride = dims.pop()
        run_bytes += (size - 1) * stride
    return Lattice(*region.bounds(), tuple(size for size, _ in dims), tuple(stride for _, stride in dims), run_bytes)


@final
class Footprint:
    """Sorted, separate ranges, and lattices. Two devices' addresses may collide, which only costs a wait."""

    __slots__ = ("_ends", "_hash", "_lattices", "_reach", "_starts")

    def __init__(self, regions: Regions) -> None:
        starts = regions.addresses
        sizes = regions.sizes
        lattices = set()
        if strided := {row: each for row, each in regions.irregular.items() if each.strides and each.nbytes}:
            starts = starts.copy()
            sizes = sizes.copy()
            for row, region in strided.items():
                lattice = lattice_of(region)
                sizes[row] = 0
                if (count := int(np.prod(lattice.shape))) > _MOST_RUNS:
                    lattices.add(lattice)
                else:
                    starts += [
                        lattice.start + at for at in offsets_of(lattice.shape, lattice.strides, 0, count).tolist()
                    ]
                    sizes += [lattice.run_bytes] * count
        self._starts, self._ends = _merged(starts, sizes)
        self._lattices = sorted(lattices)
        self._reach = list(accumulate([each.end for each in self._lattices], max))  # the furthest end so far
        self._hash = hash((len(self._starts), *self._starts[:16], *self._ends[-16:], *self._lattices[:4]))

    @staticmethod
    def of(*regions: Region) -> "Footprint":
        return Footprint(Regions.of(regions))

    def __len__(self) -> int:
        return len(self._starts) + len(self._lattices)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        ours = (self._starts, self._ends, self._lattices)
        return isinstance(other, Footprint) and ours == (other._starts, other._ends, other._lattices)

    def spans(self) -> Iterator[Span]:
        for start, end in zip(self._starts, self._ends, strict=True):
            yield Span(start, end, 0, end - start)
        for lattice in self._lattices:
            yield Span(lattice.start, lattice.end, math.gcd(*lattice.strides), lattice.run_bytes)

    def overlaps(self, other: "Footprint") -> bool:
        few, many = (self, other) if len(self._starts) < len(other._starts) else (other, self)
        if few._starts and few._starts[0] < many._ends[-1] and many._starts[0] < few._ends[-1]:
            starts = many._starts
            ends = many._ends
            count = len(many._starts)
            for start, end in zip(few._starts, few._ends, strict=True):
                if (position := bisect.bisect_right(ends, start)) < count and starts[position] < end:
                    return True
        return any(map(few._meets, many._lattices)) or any(map(many._meets_ranges, few._lattices))

    def rows_in(self, regions: Regions) -> list[int]:
        """The rows of `regions` that overlap this."""
        rows = []
        for row, (start, size) in enumerate(zip(regions.addresses, regions.sizes, strict=True)):
            if self._lattices or row in regions.irregular:
                overlaps = self.overlaps(Footprint.of(regions[row]))
            else:
                position = bisect.bisect_right(self._ends, start)
                overlaps = size > 0 and position < len(self._starts) and self._starts[position] < start + size
            if overlaps:
                rows.append(row)
        return rows

    def _meets(self, lattice: Lattice) -> bool:
        near = slice(
            bisect.bisect_right(self._reach, lattice.start), bisect.bisect_left(self._lattices, (lattice.end,))
        )
        return self._meets_ranges(lattice) or any(map(lattice.overlaps, self._lattices[near]))

    def _meets_ranges(self, lattice: Lattice) -> bool:
        near = slice(bisect.bisect_right(self._ends, lattice.start), bisect.bisect_left(self._starts, lattice.end))
        ranges = zip(self._starts[near], self._ends[near], strict=True)
        return any(lattice.overlaps(Lattice(start, end, (), (), end - start)) for start, end in ranges)


def _merged(starts: list[int], sizes: list[int]) -> tuple[list[int], list[int]]:
    """Ranges without bytes, or without an address yet, are left out."""
    if 0 not in sizes and 0 not in starts:
        firsts = sorted(starts)
        lasts = sorted(map(add, starts, sizes))
    else:
        kept = [(start, start + size) for start, size in zip(starts, sizes, strict=True) if start and size]
        firsts = sorted([start for start, _ in kept])
        lasts = sorted([end for _, end in kept])
    if not any(map(ge, lasts, firsts[1:])):
        return firsts, lasts
    # With both ends sorted on their own, a gap is wherever the nth end comes before the next start.
    gaps = [index for index, (end, start) in enumerate(zip(lasts, firsts[1:], strict=False)) if end < start]
    return [firsts[0], *[firsts[index + 1] for index in gaps]], [*[lasts[index] for index in gaps], lasts[-1]]


NOTHING = Footprint.of()
