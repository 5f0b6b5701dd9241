"""Chosen rows of some arrays as a job's sources. The arrays' other rows may change at any time."""

import math
from collections.abc import Hashable, Sequence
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
from asynctensor._engine.sources.sample import HOST_POINTS, Points, across_runs, evenly_spaced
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
        self.sizes = [each.nbytes for each in chosen]  # of the chosen rows of each array
        self._footprint = footprint_of(chosen)
        self.copied: set[int] = set()  # the arrays whose region in the sources holds only the chosen rows, in order

    @property
    def nbytes(self) -> int:
        return sum(self.sizes)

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
        for alike in self._by_pattern(rows):
            first = self._chosen[alike[0]]
            (runs,) = runs_of(first)
            count = math.prod(runs.shape)
            taken = evenly_spaced(count - 1, min(most, _FEWEST_POINTS * count))
            _, within = across_runs(taken, runs.addresses_at(taken) - first.region.address, runs.nbytes)
            addresses = np.array([self._chosen[row].region.address for row in alike], np.int64)
            starts = (addresses[:, None] + within.starts).ravel()
            points.append((np.repeat(alike, len(taken)), within._replace(starts=starts, steps=np.zeros_like(starts))))
        return points

    def _by_pattern(self, rows: Sequence[int]) -> list[list[int]]:
        """The arrays that have any bytes chosen, in groups whose runs need working out only once."""
        groups: dict[Hashable, list[int]] = {}
        for row in rows:
            if self.sizes[row]:
                groups.setdefault(self._chosen[row].pattern, []).append(row)
        return list(groups.values())

    def copy_offsets(self, rows: Sequence[int]) -> tuple[list[int], int]:
        *offsets, end = accumulate((round_up(self.sizes[row], COPY_ALIGNMENT) for row in rows), initial=0)
        return offsets, end

    def copy_of(self, row: int, place: Place, address: int, owner: object) -> Region:
        self.copied.add(row)
        chosen = self._chosen[row]
        return Region(place, address, chosen.shape, None, chosen.region.dtype, owner, chosen.region.flags)

    def copy(self, rows: Sequence[int], copies: Regions, work: DeviceWork | None) -> None:
        flats = []
        for alike in self._by_pattern(rows):
            first = self._chosen[alike[0]]
            _, runs = runs_of(Rows(copies[alike[0]], first.dim, None), first)  # in the order of the copy
            count = math.prod(runs.shape)
            if count > _MOST_LISTED and (work is None or not copies.places[alike[0]].is_host):
                for row in alike:
                    _gather(copies[row], self._chosen[row], work)
                continue
            offsets = (runs.addresses(0, count) - first.region.address).tolist()
            for row in alike:
                source = self._chosen[row].region.address
                for index, offset in enumerate(offsets):
                    flats.append((copies.addresses[row] + index * runs.nbytes, source + offset, runs.nbytes))
        if work is None:
            copy_rows(flats)
        elif flats:
            work.flats(flats)


def _gather(copy: Region, chosen: Rows, work: DeviceWork | None) -> None:
    _, runs = runs_of(Rows(copy, chosen.dim, None), chosen)
    runs = runs.cut(math.gcd(runs.nbytes, *runs.strides))
    table, numbers = runs.in_table(0, math.prod(runs.shape))
    if work is None:
        gather_on_host(as_block(copy, len(numbers)), table, numbers)
    else:
        work.indexed(copy.address, table.address, numbers, runs.nbytes, scatter=False)
