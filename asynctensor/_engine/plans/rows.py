"""The plan for chosen rows of one array to chosen rows of another.

Along any dim and with any strides, rows are runs of bytes of one length. A chunk gathers some of the runs where they
lie, takes them across a link in one copy, and scatters them there.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from asynctensor._devices.place import CPU, PINNED
from asynctensor._devices.staging import staging
from asynctensor._engine.allocate import allocate
from asynctensor._engine.compare import have_same_values, uncounted
from asynctensor._engine.footprint import Footprint
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.plans.copy import copy_regions
from asynctensor._engine.region import Region, Shape, offsets_of
from asynctensor._engine.regions import Regions
from asynctensor._engine.row_moves import copy, gather, is_near, part_of, scatter, scratch_on
from asynctensor._engine.sources.base import Sources
from asynctensor._runtime.settings import KIB
from asynctensor._runtime.statistics import counters
from asynctensor._runtime.tasks import Coro
from asynctensor.layout._dtypes import UINT8
from asynctensor.layout._row_numbers import RowNumbers

# From these lengths on, a run is worth a copy of its own, which spares the pass through a buffer.
_LONG_ON_THE_HOST = 4 * KIB
_LONG = 256 * KIB
_LEAST_CHARGE = 64  # of a chunk's bytes for each run, whose number takes memory too
_MOST_CLAIMED = 1 << 16  # runs; listing more would hold up the caller's loop, so their arrays are claimed whole


class Rows(NamedTuple):
    """`numbers` are in range, and None is all rows in order."""

    region: Region
    dim: int
    numbers: RowNumbers | None

    @property
    def shape(self) -> Shape:
        shape = self.region.shape
        if self.numbers is None:
            return shape
        return (*shape[: self.dim], len(self.numbers), *shape[self.dim + 1 :])

    @property
    def nbytes(self) -> int:
        region = self.region
        if self.numbers is None or not region.nbytes:
            return region.nbytes
        return region.nbytes // region.shape[self.dim] * len(self.numbers)

    @property
    def pattern(self) -> Hashable:
        """Equal for sides that differ only in their address, as the layers of a cache do, while both live."""
        region = self.region
        return region.shape, region.strides, region.dtype.itemsize, self.dim, id(self.numbers)


class _Runs(NamedTuple):
    """A run of `nbytes` at each index of `shape`, where an index at `dim` stands for that entry of `rows.numbers`."""

    rows: Rows
    shape: Shape
    strides: Shape
    dim: int
    nbytes: int

    def addresses(self, start: int, stop: int) -> RowNumbers:
        shape = self.shape
        strides = self.strides
        dim = self.dim
        numbers = self.rows.numbers
        if numbers is None:
            offsets = offsets_of(shape, strides, start, stop)
        elif len(shape) == 1:
            offsets = numbers[start:stop] * strides[0]
        else:
            offsets = numbers[np.arange(start, stop) // math.prod(shape[dim + 1 :]) % shape[dim]] * strides[dim]
            offsets += offsets_of(shape, (*strides[:dim], 0, *strides[dim + 1 :]), start, stop)
        return offsets + self.rows.region.address

    def addresses_at(self, runs: RowNumbers) -> RowNumbers:
        """For a few runs that lie far apart."""
        indices = np.array(np.unravel_index(runs, self.shape))
        if self.rows.numbers is not None:
            indices[self.dim] = self.rows.numbers[indices[self.dim]]
        addresses: RowNumbers = self.rows.region.address + np.array(self.strides) @ indices
        return addresses

    def cut(self, nbytes: int) -> "_Runs":
        if nbytes == self.nbytes:
            return self
        return self._replace(shape=(*self.shape, self.nbytes // nbytes), strides=(*self.strides, nbytes), nbytes=nbytes)

    def in_table(self, start: int, stop: int) -> tuple[Region, RowNumbers]:
        """The array's memory as a block of runs, and the numbers of these runs. `nbytes` divides all strides."""
        region = self.rows.region
        low, high = region.bounds()
        table = Region(region.place, low, ((high - low) // self.nbytes, self.nbytes), None, UINT8, region.owner)
        return table, (self.addresses(start, stop) - low) // self.nbytes

    def as_regions(self) -> Regions:
        addresses = self.addresses(0, math.prod(self.shape)).tolist()
        return _flat_regions(self.rows.region, addresses, [self.nbytes] * len(addresses))


def runs_of(*sides: Rows) -> list[_Runs]:
    """The longest runs that all sides have, in the order in which the first has them."""
    shape = sides[0].shape
    row_dim = sides[0].dim
    strides = [side.region.byte_strides for side in sides]
    dims = [dim for dim, size in enumerate(shape) if size != 1 and dim != row_dim]
    dims.sort(key=lambda dim: -abs(strides[0][dim]))
    nbytes = sides[0].region.dtype.itemsize
    while dims and all(each[dims[-1]] == nbytes for each in strides):
        nbytes *= shape[dims.pop()]
    dims = sorted([*dims, row_dim], key=lambda dim: -abs(strides[0][dim]))
    return [
        _Runs(side, tuple(shape[dim] for dim in dims), tuple(own[dim] for dim in dims), dims.index(row_dim), nbytes)
        for side, own in zip(sides, strides, strict=True)
    ]


def _flat_regions(like: Region, addresses: list[int], sizes: list[int]) -> Regions:
    count = len(sizes)
    return Regions([like.place] * count, addresses, list(zip(sizes)), [UINT8] * count, sizes, [like.owner] * count)


def footprint_of(sides: Sequence[Rows]) -> Footprint:
    """Exactly the rows, so that copies of different blocks of one cache do not wait for each other."""
    whole = []
    addresses: list[int] = []
    sizes: list[int] = []
    by_pattern: dict[Hashable, tuple[int, list[int], list[int]] | None] = {}
    left = _MOST_CLAIMED
    for side in sides:
        region = side.region
        if not region.address:
            continue
        if (pattern := side.pattern) not in by_pattern:
            by_pattern[pattern] = _ranges_of(side, left)
        ranges = by_pattern[pattern]
        if ranges is None or ranges[0] > left:
            whole.append(region)
            continue
        count, offsets, lengths = ranges
        left -= count
        addresses += map(region.address.__add__, offsets)
        sizes += lengths
    regions = Regions.of(whole)
    if addresses:  # a footprint knows neither places nor owners
        regions += _flat_regions(sides[0].region, addresses, sizes)
    return Footprint(regions)


def _ranges_of(side: Rows, most_runs: int) -> tuple[int, list[int], list[int]] | None:
    """The number of runs, and the offsets and lengths of the ranges that they form. None to claim the whole array."""
    if not side.nbytes:
        return 0, [], []
    if side.numbers is None:
        return None
    (runs,) = runs_of(side)
    count = math.prod(runs.shape)
    if count > most_runs:
        return None
    starts = np.sort(runs.addresses(0, count)) - side.region.address
    gaps = np.flatnonzero(starts[1:] - starts[:-1] > runs.nbytes)
    firsts = np.concatenate([starts[:1], starts[gaps + 1]])
    lasts = np.concatenate([starts[gaps], starts[-1:]])
    return count, firsts.tolist(), (lasts + runs.nbytes - firsts).tolist()


async def move_rows(
    pipeline: Pipeline, pairs: Sequence[tuple[Rows, Rows]], sources: Sources, *, may_overlap: bool
) -> None:
    """Each pair is a destination, in which no row repeats, and a source of the same shape and dtype."""
    pairs = [pair for pair in pairs if pair[1].nbytes]
    if not may_overlap and all(dst.region.flags == src.region.flags for dst, src in pairs):
        return await _move_all(pipeline, pairs)
    # Otherwise all rows are gathered on the host first, and converted there if the flags of two sides differ.
    job = pipeline.job
    nbytes = job.total_bytes
    aside = [(_spare_for(src), src) for _, src in pairs]
    job.total_bytes += nbytes
    await _move_all(pipeline, aside)
    await sources.verify(pipeline)
    back = []
    for (dst, _), (spare, _) in zip(pairs, aside, strict=True):
        if dst.region.flags == spare.region.flags:
            back.append((dst, spare))
        else:
            converted = _spare_for(dst)
            await copy(pipeline, converted.region, spare.region)
            back.append((dst, converted))
    await _move_all(pipeline, back)
    job.total_bytes = nbytes


async def have_same_rows(pipeline: Pipeline, first: Rows, second: Rows) -> bool:
    """Whether two sides of one shape and dtype have the same values. Both are gathered on the host for that."""
    if not first.nbytes:
        return True
    aside = [(_spare_for(side), side) for side in (first, second)]
    await _move_all(uncounted(pipeline, 2 * first.nbytes), aside)
    return await have_same_values(pipeline, aside[0][0].region, aside[1][0].region, first.region.dtype)


def _spare_for(side: Rows) -> Rows:
    region = allocate(CPU, side.shape, side.region.dtype)
    region.flags = side.region.flags
    return Rows(region, side.dim, None)


async def _move_all(pipeline: Pipeline, pairs: Sequence[tuple[Rows, Rows]]) -> None:
    """Copy long runs as regions of their own, and gather and scatter the short ones in chunks."""
    dsts = Regions()
    srcs = Regions()
    short = []
    for pair in pairs:
        dst, src = runs_of(*pair)
        on_host = dst.rows.region.place.is_host and src.rows.region.place.is_host
        nbytes = math.gcd(src.nbytes, *dst.strides, *src.strides)
        takes_one_call = nbytes == src.nbytes and (dst.rows.numbers is None or src.rows.numbers is None)
        long_run = _LONG_ON_THE_HOST if on_host and not takes_one_call else _LONG
        if src.nbytes >= min(long_run, pipeline.piece_bytes):
            dsts += dst.as_regions()
            srcs += src.as_regions()
        else:
            short.append((dst.cut(nbytes), src.cut(nbytes)))
    if srcs:
        await copy_regions(pipeline, dsts, srcs)
    if short:
        # A job of its own counts each step of a chunk, so that the caller's counts each row once.
        steps = uncounted(pipeline, pipeline.job.total_bytes)
        pipeline.halt.add_callback(steps.job.cancel)
        await pipeline.run(_chunks(pipeline, steps, short))


def _chunks(pipeline: Pipeline, steps: Pipeline, pairs: list[tuple[_Runs, _Runs]]) -> Iterator[Coro[None]]:
    for dst, src in pairs:
        count = math.prod(src.shape)
        at_once = pipeline.piece_bytes // max(src.nbytes, _LEAST_CHARGE)
        for start in range(0, count, at_once):
            yield _chunk(pipeline, steps, dst, src, start, min(count, start + at_once))


async def _chunk(pipeline: Pipeline, steps: Pipeline, dst_runs: _Runs, src_runs: _Runs, start: int, stop: int) -> None:
    """Move the runs from `start` to `stop`, in one step if the runs of a side follow each other, and else in two."""
    dst, dst_rows = dst_runs.in_table(start, stop)
    src, src_rows = src_runs.in_table(start, stop)
    packed_dst = _packed(dst, dst_rows)
    packed_src = _packed(src, src_rows)
    shape = (stop - start, src_runs.nbytes)
    near = is_near(dst.place, src.place)
    if packed_dst is not None and packed_src is not None and not near:
        # Both sides are one block, which crosses the link as it is.
        await copy(steps, packed_dst, packed_src)
    elif packed_dst is not None and (near or not src.place.is_host):
        # The runs are gathered where they lie, and that step delivers them.
        await gather(steps, packed_dst, src, src_rows)
    elif packed_src is not None and (near or not dst.place.is_host):
        # The block is scattered where its runs belong, and that step fetches it.
        await scatter(steps, dst, dst_rows, packed_src)
    else:
        # The runs pass through a buffer: staging, or between two devices scratch on the source's.
        devices = [place for place in (dst.place, src.place) if not place.is_host]
        lease = None if len(devices) == 2 else await pipeline.lease(math.prod(shape), devices)
        try:
            if lease is None:
                between = scratch_on(steps, src.place, shape)
            else:
                between = Region(PINNED, lease.address, shape, None, UINT8)
            if packed_src is None:
                await gather(steps, between, src, src_rows)
            else:
                await copy(steps, between, packed_src)
            if packed_dst is None:
                await scatter(steps, dst, dst_rows, between)
            else:
                await copy(steps, packed_dst, between)
        finally:
            if lease is not None:
                staging.give_back(lease)
    if near:  # what crosses a link is counted by its copy
        counters.moved(src.place, dst.place, math.prod(shape))
    pipeline.job.advance(math.prod(shape))


def _packed(table: Region, rows: RowNumbers) -> Region | None:
    """The rows themselves, if they follow each other."""
    first = int(rows[0])
    last = int(rows[-1])
    if last - first != len(rows) - 1 or not (np.diff(rows) == 1).all():
        return None
    return part_of(table, first, last + 1)
