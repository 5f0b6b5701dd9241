"""Direct reads that land in their targets, and so need no copy out of staging."""

import os
import re
from typing import NamedTuple

import numpy as np

from asynctensor._devices.memory import MEMORY, address_of, advise_small_pages, copy_bytes, populate
from asynctensor._devices.place import CPU
from asynctensor._engine.region import Region, Shape
from asynctensor._engine.regions import Runs
from asynctensor._runtime.settings import HUGE_PAGE, KIB, PAGE, round_up
from asynctensor.layout._dtypes import DType

LARGE_BYTES = 2 * HUGE_PAGE  # from here on, NumPy asks for huge pages
_SHORTEST_RUN = 256 * KIB  # a shorter one is copied faster than it is hashed on its own

# Before Linux 5.8, a write after a fork copied a whole huge page, and so lost the reads in flight to the rest of it.
_IS_SAFE = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (5, 8)


def allocate_for(offset: int, shape: Shape, dtype: DType, alignment: int) -> Region:
    """Host memory for a large tensor at `offset` in a file: on huge pages, and as far into a page as it is there.

    The latter gives way to `alignment`. The slack is never touched, and so never committed.
    """
    region = Region(CPU, 0, shape, None, dtype)
    region.owner = block = np.empty(HUGE_PAGE + PAGE + region.nbytes, np.uint8)
    region.address = round_up(address_of(block), HUGE_PAGE) + (0 if offset % alignment else offset % PAGE)
    tail = (region.address + region.nbytes) // HUGE_PAGE * HUGE_PAGE
    advise_small_pages(tail, address_of(block) + block.nbytes - tail)
    return region


class _Run(NamedTuple):
    """The bytes from `start` to `end` of the file, whose place in memory is `shift` further on."""

    start: int
    end: int
    shift: int

    @property
    def pages(self) -> tuple[int, int]:
        return round_up(self.start, PAGE), self.end // PAGE * PAGE


class InPlaceRead:
    """Where one piece goes. `base` is where the file's first byte would be in its buffer."""

    def __init__(self, base: int, plain: Runs, *, in_place: bool) -> None:
        self._base = base
        self._runs: list[_Run] = []
        self.buffered = plain  # the runs that are still to be copied out of the buffer
        if in_place and _IS_SAFE and max(plain.sizes, default=0) >= _SHORTEST_RUN:
            lands = [
                size >= _SHORTEST_RUN and place.is_host and not (address - start) % PAGE
                for start, size, address, place in zip(*plain, strict=True)
            ]
            landing = zip(*plain.where(lands), strict=True)
            self._runs = [_Run(start, start + size, address - start) for start, size, address, _ in landing]
            self.buffered = plain.where([not each for each in lands])

    @property
    def way(self) -> str:
        return "direct, in place" if self._runs else "direct"

    def views(self, start: int, end: int) -> list[memoryview]:
        """The memory for a range of the file that covers the piece."""
        views = []
        for run in self._runs:
            first, last = run.pages
            views += [MEMORY[self._base + start : self._base + first], MEMORY[run.shift + first : run.shift + last]]
            start = last
        return [view for view in (*views, MEMORY[self._base + start : self._base + end]) if len(view)]

    def commit_pages(self) -> None:
        """On a lane. Left to the reads, it would keep as many CPUs busy as there are reads in flight."""
        for run in self._runs:
            first, last = run.pages
            populate(run.shift + first, last - first)

    def copy_edges(self) -> None:
        """The parts of pages at either end of each run have landed in the buffer."""
        for run in self._runs:
            first, last = run.pages
            for start, end in ((run.start, first), (last, run.end)):
                copy_bytes(run.shift + start, self._base + start, end - start)
