"""Chosen rows of some arrays as a job's sources. The arrays' other rows may change at any time."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from asynctensor._devices.memory import copy_rows
from asynctensor._devices.place import Place
from asynctensor._engine.footprint import Footprint
from asynctensor._engine.plans.rows import Rows, footprint_of, runs_of
from asynctensor._engine.region import Region
from asynctensor._engine.regions import Regions
from asynctensor._engine.row_moves import as_block, gather_on_host
from asynctensor._engine.sources.arrays import COPY_ALIGNMENT, Arrays, Group
from asynctensor._engine.sources.sample import HOST_POINTS, Points, across_runs
from asynctensor._engine.transport.device_work import DeviceWork
from asynctensor._runtime.settings import round_up

_MOST_LISTED = 64  # runs of one array; more are gathered by their numbers
_DEVICE_POINTS = 256  # for a whole call; a backend may need an operator for each
_FEWEST_POINTS = 2


class ChosenRows(Arrays):
    """`chosen` has an entry for each of the arrays in `whole`."""

    def __init__(self, whole: Arrays, chosen: list[Rows]) -> None:
        super().__init__(whole.regions, whole.streams)
        self._whole = whole
        self._chosen = chosen
        self._footprint = footprint_of(chosen)
        self.copied: set[int] = set()  # the arrays whose region in the sources holds only the chosen rows, in order

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._chosen)

    def footprint(self) -> Footprint:
        return self._footprint

    def rows_in(self, footprint: Footprint) -> list[int]:
        return [row for row, each in enumerate(self._chosen) if footprint.overlaps(footprint_of([each]))]

    def groups(self) -> list[Group]:
        return self._whole.groups()

    def label(self, row: int) -> str:
        return self._whole.label(row)

    def moved_row(self) -> int | None:
        return self._whole.moved_row()

    def after_reading(self, regions: Regions) -> None:
        self._whole.after_reading(regions)

    def sample_points(self, rows: Sequence[int], *, on_host: bool) -> Points:
        most = max(_FEWEST_POINTS, (HOST_POINTS if on_host else _DEVICE_POINTS) // len(rows))
        points = []
        for row in rows:
            if self._chosen[row].nbytes:
                (runs,) = runs_of(self._chosen[row])
                count = math.prod(runs.shape)
                taken = np.linspace(0, count - 1, min(most, _FEWEST_POINTS * count)).astype(np.int64)
                points.append(across_runs(np.full(len(taken), row), runs.addresses_at(taken), runs.nbytes))
        return points

    def copy_offsets(self, rows: Sequence[int]) -> tuple[list[int], int]:
        *offsets, end = accumulate((round_up(self._chosen[row].nbytes, COPY_ALIGNMENT) for row in rows), initial=0)
        return offsets, end

    def copy_of(self, row: int, place: Place, address: int, owner: object) -> Region:
        self.copied.add(row)
        chosen = self._chosen[row]
        return Region(place, address, chosen.shape, None, chosen.region.dtype, owner, chosen.region.flags)

    def copy(self, rows: Sequence[int], copies: Regions, work: DeviceWork | None) -> None:
        for row in rows:
            if self._chosen[row].nbytes:
                _copy(copies[row], self._chosen[row], work)


def _copy(copy: Region, chosen: Rows, work: DeviceWork | None) -> None:
    _, runs = runs_of(Rows(copy, chosen.dim, None), chosen)  # in the order of the copy
    count = math.prod(runs.shape)
    if count <= _MOST_LISTED or (work is not None and copy.place.is_host):
        addresses = runs.addresses(0, count).tolist()
        flats = [(copy.address + index * runs.nbytes, address, runs.nbytes) for index, address in enumerate(addresses)]
        if work is None:
            copy_rows(flats)
        else:
            work.flats(flats)
        return
    runs = runs.cut(math.gcd(runs.nbytes, *runs.strides))
    table, numbers = runs.in_table(0, math.prod(runs.shape))
    if work is None:
        gather_on_host(as_block(copy, len(numbers)), table, numbers)
    else:
        work.indexed(copy.address, table.address, numbers, runs.nbytes, scatter=False)
