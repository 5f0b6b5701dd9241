"""The plan for memory to memory: large tensors are cut, and small ones packed together.

A pair whose bytes can be copied as they are is *flat*, and all of those between two places are one table of runs. Any
other pair is a *part*, which moves element by element. Both are cut into chunks of about a piece each, except for what
needs no pacing, which is queued at once.
"""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate
from operator import attrgetter, eq, itemgetter
from typing import NamedTuple

from asynctensor._devices.memory import copy_bytes, copy_rows
from asynctensor._devices.place import CPU, Place
from asynctensor._devices.staging import staging
from asynctensor._engine import ordering
from asynctensor._engine.allocate import allocate
from asynctensor._engine.footprint import Footprint
from asynctensor._engine.pipeline import SMALL_BYTES, Countdown, Pipeline
from asynctensor._engine.region import Region, align, dense_order
from asynctensor._engine.regions import Regions, Row, Runs, distinct, is_uniform
from asynctensor._engine.sources.base import Sources
from asynctensor._engine.transport.convert import convert
from asynctensor._engine.transport.mover import ALIGNMENT, Mover, is_direct, scratch_for, scratch_per_element
from asynctensor._runtime import tracing
from asynctensor._runtime.settings import MIB, PAGE
from asynctensor._runtime.statistics import counters

_MOST_PARTS = 2048  # in one chunk, which holds the GIL while it walks them
# Copying an array of a page costs less than watching it for changes, and a job would hold the GIL for it all the same.
_INLINE_BYTES_PER_ARRAY = PAGE
_MOST_INLINE_BYTES = 16 * MIB


class _Part(NamedTuple):
    """The elements from `start` to `stop` of a pair that is not copied byte for byte."""

    dst: Region
    src: Region
    start: int
    stop: int


class _Chunk(NamedTuple):
    flats: list[tuple[Place, Place, list[Row]]]  # by destination and source
    parts: list[_Part]
    scratch: int = 0


async def copy_regions(
    pipeline: Pipeline, dsts: Regions, srcs: Regions, all_queued: Callable[[], None] | None = None
) -> None:
    """Row by row. No destination may overlap a source. `all_queued` is called once only devices have work left."""
    queued = Countdown(srcs.nbytes, all_queued or (lambda: None))
    await pipeline.run(_move(pipeline, chunk, queued) for chunk in _chunks(pipeline, dsts, srcs))


async def copy_overlapping(
    pipeline: Pipeline, dsts: Regions, srcs: Regions, sources: Sources, all_queued: Callable[[], None] | None = None
) -> None:
    """For destinations that the caller chose: a source that any of them overlaps is first set aside."""
    if any(map(eq, dsts.addresses, srcs.addresses)):
        moving = [row for row in range(len(srcs)) if dsts[row].identity() != srcs[row].identity()]
        dsts = dsts.take(moving)
        srcs = srcs.take(moving)
    written = Footprint(dsts)
    if written.overlaps(Footprint(srcs)):
        rows = written.rows_in(srcs)
        endangered = srcs.take(rows)
        srcs = srcs.take(range(len(srcs)))
        aside = Regions.of(allocate(CPU, src.shape, src.dtype, dense_order(src)) for src in endangered)
        pipeline.job.total_bytes += aside.nbytes
        await copy_regions(pipeline, aside, endangered)
        await sources.verify(pipeline)
        for row, spare in zip(rows, aside, strict=True):
            srcs[row] = spare
    await copy_regions(pipeline, dsts, srcs, all_queued)


def may_copy_inline(srcs: Regions, dsts: Regions | None) -> bool:
    """Whether a copy is small, on the host, and in nobody's way. Without `dsts` it goes to new memory."""
    if srcs.nbytes > max(SMALL_BYTES, min(len(srcs) * _INLINE_BYTES_PER_ARRAY, _MOST_INLINE_BYTES)):
        return False
    for side in (srcs,) if dsts is None else (srcs, dsts):
        if any(map(attrgetter("resolve"), side.irregular.values())):
            return False
        if not all(place.is_host for place in distinct(side.places)):
            return False
    if dsts is None:
        return not ordering.is_memory_claimed() or ordering.is_free(Footprint(srcs))
    reads = Footprint(srcs)
    writes = Footprint(dsts)
    return not reads.overlaps(writes) and ordering.is_free(reads, writes)


def copy_inline(dsts: Regions, srcs: Regions) -> None:
    """On the caller's thread."""
    is_plain = not (dsts.irregular or srcs.irregular) and dsts.dtypes == srcs.dtypes
    if srcs.nbytes and is_plain and is_uniform(dsts.places) and is_uniform(srcs.places):
        copy_rows(zip(dsts.addresses, srcs.addresses, srcs.sizes, strict=True))
        counters.moved(srcs.places[0], dsts.places[0], srcs.nbytes)
        return
    for row, nbytes in enumerate(srcs.sizes):
        if not nbytes:
            continue
        if row in dsts.irregular or row in srcs.irregular or dsts.dtypes[row] is not srcs.dtypes[row]:
            convert(dsts[row], srcs[row])
        else:
            copy_bytes(dsts.addresses[row], srcs.addresses[row], nbytes)
        counters.moved(srcs.places[row], dsts.places[row], nbytes)


def _chunks(pipeline: Pipeline, dsts: Regions, srcs: Regions) -> Iterator[_Chunk]:
    """There is nothing to pace where no link is crossed or the caller is waiting, so all that is queued at once."""
    converted = dsts.converted_rows(dsts.dtypes) | srcs.converted_rows(dsts.dtypes)
    at_once = _Chunk([], [])
    flats = []
    parts = []

    def is_paced(dst: Place, src: Place, is_staged: bool) -> bool:
        return is_staged or (dst.is_host and src.is_host) or not (pipeline.snapshot or dst is src)

    for dst_place, src_place, rows in _plain_rows(dsts, srcs, converted):
        is_staged = not is_direct(pipeline, dst_place, src_place)
        if is_paced(dst_place, src_place, is_staged):
            flats.append(_cut_rows(pipeline, dst_place, src_place, rows, is_staged))
        else:
            at_once.flats.append((dst_place, src_place, rows))
    for dst, src in (align(dsts[row], srcs[row]) for row in sorted(converted) if srcs.sizes[row]):
        cost = scratch_per_element(pipeline, dst, src)
        if is_paced(dst.place, src.place, bool(cost)):
            parts.append((dst, src, cost))
        else:
            at_once.parts.append(_Part(dst, src, 0, src.size))
    if at_once.flats or at_once.parts:
        yield at_once
    for chunks in flats:
        yield from chunks
    yield from _cut_parts(pipeline, parts)


def _plain_rows(dsts: Regions, srcs: Regions, converted: set[int]) -> Iterator[tuple[Place, Place, list[Row]]]:
    if len(distinct(dsts.places)) == 1:
        for src_place, runs in Runs.of(srcs, dsts.addresses, converted).by_place():
            yield dsts.places[0], src_place, runs.rows_into(0)
        return
    by_place = defaultdict(list)
    for row, place in enumerate(dsts.places):
        if row not in converted:
            by_place[place].append(row)
    for rows in by_place.values():
        yield from _plain_rows(dsts.take(rows), srcs.take(rows), set())


def _cut_rows(pipeline: Pipeline, dst: Place, src: Place, rows: list[Row], is_staged: bool) -> Iterator[_Chunk]:
    ends = list(accumulate(map(itemgetter(2), rows)))
    low = first = 0
    while low < ends[-1]:
        most = pipeline.run_bytes if dst.is_host and src.is_host else pipeline.piece_bytes
        high = min(low + most, ends[min(first + _MOST_PARTS, len(ends)) - 1])
        last = bisect.bisect_left(ends, high)
        part = rows[first : last + 1]
        skipped = low - (ends[first] - rows[first][2])
        part[0] = (part[0][0] + skipped, part[0][1] + skipped, part[0][2] - skipped)
        part[-1] = (*part[-1][:2], part[-1][2] - (ends[last] - high))
        scratch = scratch_for(pipeline, 1, high - low + len(part) * ALIGNMENT) if is_staged else 0
        yield _Chunk([(dst, src, part)], [], scratch)
        low = high
        first = last + (ends[last] == high)


def _cut_parts(pipeline: Pipeline, pairs: list[tuple[Region, Region, int]]) -> Iterator[_Chunk]:
    """Each pair comes with its bytes of scratch for an element."""
    parts: list[_Part] = []
    room = pipeline.piece_bytes
    scratch = 0
    most = 0
    for dst, src, cost in pairs:
        width = max(cost, dst.dtype.itemsize, src.dtype.itemsize)
        start = 0
        size = src.size
        while start < size:
            if parts and (room < min(width * (size - start), pipeline.piece_bytes // 4) or len(parts) == _MOST_PARTS):
                yield _Chunk([], parts, min(scratch, most))
                parts = []
                room = pipeline.piece_bytes
                scratch = 0
                most = 0
            taken = min(size - start, max(1, room // width))
            parts.append(_Part(dst, src, start, start + taken))
            scratch += scratch_for(pipeline, cost, taken)
            most = max(most, scratch_for(pipeline, cost, pipeline.piece_bytes))
            room = room - taken * width
            start = start + taken
    if parts:
        yield _Chunk([], parts, min(scratch, most))


async def _move(pipeline: Pipeline, chunk: _Chunk, queued: Countdown) -> None:
    moved = [(src, dst, sum(map(itemgetter(2), rows))) for dst, src, rows in chunk.flats]
    moved += [(src.place, dst.place, (stop - start) * src.dtype.itemsize) for dst, src, start, stop in chunk.parts]
    nbytes = sum(map(itemgetter(2), moved))
    lease = None
    if chunk.scratch:
        devices = {place for src, dst, _ in moved for place in (src, dst) if not place.is_host}
        lease = await pipeline.lease(chunk.scratch, devices)
    try:
        began = tracing.now()
        mover = Mover(pipeline) if lease is None else Mover(pipeline, lease.address, lease.nbytes)
        for flat in chunk.flats:
            await mover.flats(*flat)
        for part in chunk.parts:
            await mover.elements(*part)
        await mover.flush(lambda: queued.count(nbytes))
        tracing.record("copy", began, track="chunk", bytes=nbytes)
    finally:
        if lease is not None:
            staging.give_back(lease)
    for each in moved:
        pipeline.count_moved(*each)
    pipeline.job.advance(nbytes)
