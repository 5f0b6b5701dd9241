"""A few bytes of each source, read at the call and again when the job has read them all.

Kernels, NumPy and fused optimizers count no writes, so comparing bytes is the only way to see them. The points lie
evenly from an array's first byte to its last, and only on its own elements. An update of a whole array changes some.
"""

import math
import resource
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from asynctensor._devices.backend import SamplePoints
from asynctensor._devices.memory import array_at
from asynctensor._devices.pinned import PinnedMemory
from asynctensor._devices.place import Place
from asynctensor._devices.registry import backend_of
from asynctensor._engine.footprint import lattice_of
from asynctensor._engine.regions import Regions, pick
from asynctensor._engine.transport.device_work import DeviceWork
from asynctensor.layout._dtypes import UINT8

Numbers: TypeAlias = npt.NDArray[np.int64]
Points: TypeAlias = list[tuple[Numbers, SamplePoints]]  # each with the row of each of its starts

HOST_POINTS = 4096  # for a whole call, as each costs a cache miss; every array gets `_FEWEST` all the same
DEVICE_POINTS = 1024
_FEWEST, _MOST = 3, 32  # for one array
_MOST_APART = 4  # for a strided array on a device, where a backend may need an operator for each
_WIDTH = 32  # bytes of a point: whole elements, and several
_THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


def width_within(nbytes: int) -> int:
    return min(_WIDTH, 1 << (nbytes.bit_length() - 1))


def evenly_spaced(last: int, count: int) -> Numbers:
    """From 0 to `last`, at a fifth of the cost of `np.linspace`."""
    return np.arange(count, dtype=np.int64) * last // max(1, count - 1)


def points_of(regions: Regions, rows: Sequence[int], *, on_host: bool) -> Points:
    count = min(_MOST, max(_FEWEST, (HOST_POINTS if on_host else DEVICE_POINTS) // len(rows)))
    numbers = np.array(rows, np.int64)
    starts = np.array(pick(regions.addresses, rows), np.int64)
    sizes = np.array(pick(regions.sizes, rows), np.int64)
    points: Points = []
    for position in _strided(regions, rows):
        region = regions[rows[position]]
        lattice = lattice_of(region)
        starts[position] = lattice.start
        sizes[position] = lattice.run_bytes
        if lattice.shape:
            sizes[position] = 0
            taken = count if on_host else min(count, _MOST_APART)
            runs = evenly_spaced(math.prod(lattice.shape) - 1, taken)
            offsets = np.array(np.unravel_index(runs, lattice.shape)).T @ np.array(lattice.strides)
            points.append(across_runs(np.full(taken, rows[position]), lattice.start + offsets, lattice.run_bytes))
    width = _WIDTH
    while width and sizes.any():
        chosen = sizes >= width
        if chosen.any():
            steps = (sizes[chosen] - width) // (count - 1)
            points.append((numbers[chosen], SamplePoints(starts[chosen], steps, count, width)))
            sizes[chosen] = 0
        width //= 2
    return points


def _strided(regions: Regions, rows: Sequence[int]) -> list[int]:
    """Positions in `rows`."""
    strided = {row for row, region in regions.irregular.items() if region.strides is not None and region.nbytes}
    if not strided:
        return []
    return [position for position, row in enumerate(rows) if row in strided]


def across_runs(rows: Numbers, runs: Numbers, run_bytes: int) -> tuple[Numbers, SamplePoints]:
    """A point in each of the runs that begin at these addresses, from the start of the first to the end of the last."""
    width = width_within(run_bytes)
    within = evenly_spaced(run_bytes - width, len(runs))
    return rows, SamplePoints(runs + within, np.zeros_like(runs), 1, width)


def _changed_rows(points: Points, first: Sequence[npt.NDArray[Any]], last: Sequence[npt.NDArray[Any]]) -> list[int]:
    changed: list[int] = []
    for (rows, _), before, after in zip(points, first, last, strict=True):
        if before.tobytes() != after.tobytes():
            differs = before.view(np.uint8) != after.view(np.uint8)
            changed += rows[differs.reshape(len(rows), -1).any(axis=1)].tolist()
    return changed


@cache
def _memory_as_points(width: int) -> npt.NDArray[np.void]:
    """Indexed by address, less one: NumPy takes address 0 for no memory."""
    return array_at(1, (1 << 57,), (1,), np.dtype(f"V{width}"))


def _read(addresses: Numbers, width: int) -> npt.NDArray[np.void]:
    return _memory_as_points(width)[addresses - 1]


def _disk_faults() -> int:
    return resource.getrusage(_THIS_THREAD).ru_majflt


class HostSample:
    """Making one reads it, unless that waits for a disk, as in a mapped file. `finish` then reads the rest."""

    def __init__(self, points: Points) -> None:
        self._points = points
        self._addresses = [each.addresses() for _, each in points]
        self._first = [np.empty(len(each.starts) * each.per_start, f"V{each.width}") for _, each in points]
        self._unread: list[tuple[int, int]] = []  # a position in `points`, and the first of its points that is unread
        faults = _disk_faults()
        batch = 2
        for position, (addresses, values) in enumerate(zip(self._addresses, self._first, strict=True)):
            done = 0
            while done < len(addresses) and not self._unread:
                values[done : done + batch] = _read(addresses[done : done + batch], values.itemsize)
                done += batch
                batch = min(16 * batch, HOST_POINTS)
                if _disk_faults() > faults:
                    break
            if done < len(addresses):
                self._unread.append((position, done))

    @property
    def is_finished(self) -> bool:
        return not self._unread

    def finish(self) -> None:
        """It may wait for a disk."""
        for position, done in self._unread:
            values = self._first[position]
            values[done:] = _read(self._addresses[position][done:], values.itemsize)
        self._unread = []

    def changed_rows(self) -> list[int]:
        last = [_read(each, values.itemsize) for each, values in zip(self._addresses, self._first, strict=True)]
        return _changed_rows(self._points, self._first, last)


class DeviceSample:
    """Both readings land in pinned memory, so keep this until the streams have passed them."""

    def __init__(self, place: Place, points: Points) -> None:
        self.place = place
        self._points = points
        self._nbytes = sum(each.nbytes for _, each in points)
        self._memory = PinnedMemory(2 * self._nbytes, backend_of(place), place.index)

    def add_reading(self, work: DeviceWork, *, is_last: bool) -> None:
        address = self._memory.address + (self._nbytes if is_last else 0)
        for _, each in self._points:
            work.sample(address, each)
            address += each.nbytes

    def changed_rows(self) -> list[int]:
        first, last = array_at(self._memory.address, (2, self._nbytes), None, UINT8.numpy, self._memory)
        ends = np.cumsum([each.nbytes for _, each in self._points])[:-1]
        return _changed_rows(self._points, np.split(first, ends), np.split(last, ends))
