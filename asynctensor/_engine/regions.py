"""Many regions in columns, since a tree may have 100,000 tensors and an object for each would dominate its cost."""

import bisect
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, compress, repeat
from math import prod
from operator import add, attrgetter, le, mul
from typing import NamedTuple, TypeVar, final

from asynctensor._devices.place import Place
from asynctensor._engine.region import Region, Shape, dense_order
from asynctensor.layout._dtypes import DType

T = TypeVar("T")
Row = tuple[int, int, int]  # a run of bytes to copy: its destination, its source and its length


def pick(column: Sequence[T], rows: Iterable[int]) -> list[T]:
    if type(rows) is range and type(column) is list and rows.step == 1 and 0 <= rows.start <= rows.stop <= len(column):
        return column[rows.start : rows.stop]
    return list(map(column.__getitem__, rows))


def is_uniform(column: Sequence[object]) -> bool:
    """Whether all its items are one object, or equal to it. `count` compares only those that are not that object."""
    return not column or (column[0] is column[-1] and column.count(column[0]) == len(column))


def distinct(column: Sequence[T]) -> list[T]:
    """By identity, and in order. Hashing a `Place` runs Python code, so it is avoided."""
    if is_uniform(column):
        return list(column[:1])
    return list(dict(zip(map(id, column), column, strict=True)).values())


def repeats(keys: Iterable[tuple[int, Hashable]]) -> dict[int, int]:
    """Given rows with their keys: for each row whose key came before, the first row that had it."""
    firsts: dict[Hashable, int] = {}
    found = {}
    for row, key in keys:
        first = firsts.setdefault(key, row)
        if first != row:
            found[row] = first
    return found


def sizes_of(shapes: Iterable[Shape], dtypes: Iterable[DType]) -> list[int]:
    return list(map(mul, map(prod, shapes), map(attrgetter("itemsize"), dtypes)))


def split_rows(sizes: Sequence[int], shard_bytes: int) -> list[list[int]]:
    """In order. A tensor is never cut, so one that is too large gets a shard of its own."""
    shards: list[list[int]] = [[]]
    used = 0
    for row, size in enumerate(sizes):
        if used and size and used + size > shard_bytes:
            shards.append([])
            used = 0
        shards[-1].append(row)
        used += size
    return shards


def _is_irregular(region: Region) -> bool:
    return region.strides is not None or bool(region.flags) or region.readonly or region.resolve is not None


@final
@dataclass(slots=True)
class Regions:
    """A row for each tensor. Most are writable, in C order and ready, and the columns say all about them.

    Any other row has its `Region` in `irregular` as well, which then holds the owner. Indexing gives a `Region` for
    every row, so only code that runs for each of many tensors need know the difference.
    """

    places: list[Place] = field(default_factory=list)
    addresses: list[int] = field(default_factory=list)
    shapes: list[Shape] = field(default_factory=list)
    dtypes: list[DType] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)  # in bytes
    owners: list[object] = field(default_factory=list)
    irregular: dict[int, Region] = field(default_factory=dict)

    @staticmethod
    def of(regions: Iterable[Region]) -> "Regions":
        table = Regions()
        for row, region in enumerate(regions):
            table.places.append(region.place)
            table.addresses.append(region.address)
            table.shapes.append(region.shape)
            table.dtypes.append(region.dtype)
            table.sizes.append(region.nbytes)
            table.owners.append(region.owner)
            if _is_irregular(region):
                table.irregular[row] = region
                table.owners[row] = None
        return table

    def _columns(self) -> tuple[list[object], ...]:
        return self.places, self.addresses, self.shapes, self.dtypes, self.sizes, self.owners  # type: ignore[return-value]

    def __len__(self) -> int:
        return len(self.addresses)

    def __iter__(self) -> Iterator[Region]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, row: int) -> Region:
        return self.irregular.get(row) or Region(
            self.places[row], self.addresses[row], self.shapes[row], None, self.dtypes[row], self.owners[row]
        )

    def __setitem__(self, row: int, region: Region) -> None:
        self.places[row] = region.place
        self.addresses[row] = region.address
        self.shapes[row] = region.shape
        self.dtypes[row] = region.dtype
        self.sizes[row] = region.nbytes
        self.owners[row] = region.owner
        self.irregular.pop(row, None)
        if _is_irregular(region):
            self.irregular[row] = region
            self.owners[row] = None

    def __iadd__(self, other: "Regions") -> "Regions":
        self.irregular.update({len(self) + row: region for row, region in other.irregular.items()})
        for ours, theirs in zip(self._columns(), other._columns(), strict=True):
            ours += theirs
        return self

    def joined(self, other: "Regions") -> "Regions":
        """As `+=`, but an empty table gives way to `other` itself, which is quicker."""
        return self.__iadd__(other) if self.addresses else other

    def take(self, rows: Sequence[int]) -> "Regions":
        """A new table of these rows."""
        whole = len(rows) == len(self.addresses) and list(rows) == list(range(len(rows)))
        taken = Regions()
        irregular = self.irregular
        for new, column in zip(taken._columns(), self._columns(), strict=True):
            new += column if whole else map(column.__getitem__, rows)
        if irregular:
            taken.irregular = {position: irregular[row] for position, row in enumerate(rows) if row in irregular}
        return taken

    def all_owners(self) -> list[object]:
        """With those of the irregular rows."""
        owners = self.owners.copy()
        for row, region in self.irregular.items():
            owners[row] = region.owner
        return owners

    @property
    def nbytes(self) -> int:
        return sum(self.sizes)

    def ties(self, kind_of: Callable[[int], Hashable]) -> dict[int, int]:
        """For each row that is the same tensor as an earlier one, the first such row.

        Two rows are that if they view the same elements in the same way, and `kind_of` gives the same for both.
        """
        addresses = self.addresses
        if len(set(addresses)) == len(addresses):
            return {}
        shared = {address for address, count in Counter(addresses).items() if count > 1}
        rows = compress(range(len(addresses)), map(shared.__contains__, addresses))
        return repeats((row, (self[row].identity(), kind_of(row))) for row in rows if self.sizes[row])

    def dim_orders(self) -> dict[int, Shape]:
        """The order of the dims in memory, for each row that is dense in another than C order."""
        orders = {row: dense_order(region) for row, region in self.irregular.items()}
        return {row: order for row, order in orders.items() if order is not None}

    def converted_rows(self, dtypes: list[DType]) -> set[int]:
        """The rows whose bytes are not their values in C order as `dtypes`."""
        rows = {row for row, region in self.irregular.items() if region.strides is not None or region.flags}
        if dtypes != self.dtypes:
            rows.update(row for row, (a, b) in enumerate(zip(dtypes, self.dtypes, strict=True)) if a is not b)
        return rows


class Runs(NamedTuple):
    """Runs of plain bytes in memory, each with its position in a file or in other memory."""

    positions: list[int]
    sizes: list[int]
    addresses: list[int]
    places: list[Place]

    @staticmethod
    def of(regions: Regions, positions: list[int], without: set[int]) -> "Runs":
        """Empty rows are left out too."""
        runs = Runs(positions, regions.sizes, regions.addresses, regions.places)
        if not without and 0 not in runs.sizes:
            return runs
        return runs.where([bool(size) and row not in without for row, size in enumerate(runs.sizes)])

    def where(self, chosen: Sequence[object]) -> "Runs":
        return Runs(*(list(compress(column, chosen)) for column in self))  # type: ignore[arg-type]

    def by_place(self) -> list[tuple[Place, "Runs"]]:
        places = distinct(self.places)
        if len(places) == 1:
            return [(places[0], self)]
        return [(place, self.where([each is place for each in self.places])) for place in places]

    def rows_from(self, base: int) -> Iterable[Row]:
        """To fill the runs from a buffer in which position 0 would lie at the address `base`.

        They are made as they are used, since thousands of live tuples set off the garbage collector.
        """
        return zip(self.addresses, map(add, self.positions, repeat(base)), self.sizes, strict=True)

    def rows_into(self, base: int) -> list[Row]:
        return list(zip(map(add, self.positions, repeat(base)), self.addresses, self.sizes, strict=True))


class RunIndex:
    """Runs by position, so that a chunk finds its own. Several may share bytes of a file, as tied tensors do."""

    def __init__(self, runs: Runs) -> None:
        if runs.positions != sorted(runs.positions):
            order = sorted(range(len(runs.positions)), key=runs.positions.__getitem__)
            runs = Runs(*(pick(column, order) for column in runs))  # type: ignore[arg-type]
        self.runs = runs
        ends = list(map(add, runs.positions, runs.sizes))
        self.are_disjoint = all(map(le, ends, runs.positions[1:]))
        self.reach = ends if self.are_disjoint else list(accumulate(ends, max))  # the furthest end so far

    def between(self, low: int, high: int) -> Runs:
        """The parts of the runs from position `low` to `high`."""
        rows = slice(bisect.bisect_right(self.reach, low), bisect.bisect_left(self.runs.positions, high))
        found = positions, sizes, addresses, _ = Runs(*(column[rows] for column in self.runs))  # type: ignore[arg-type]
        for row in (0, -1) if self.are_disjoint and sizes else range(len(sizes)):
            start, end = max(positions[row], low), min(positions[row] + sizes[row], high)
            addresses[row] += start - positions[row]
            positions[row] = start
            sizes[row] = max(0, end - start)
        return found if self.are_disjoint else found.where(sizes)
