"""The plan for store to regions. Chunks are cut by file offset, so that they suit direct I/O and checksums.

A target is *plain* if it takes a run of the file's bytes as they are, and *converted* if it needs a cast, other strides
or another byte order. The ranges that the targets want are merged across short gaps, widened to whatever the checksums
cover, and cut into chunks. Each piece of a chunk is read straight into its targets if those are plain, are on the host
and tile it. Otherwise it is read into a buffer, hashed there and scattered.

An element that straddles two pieces belongs to the first, which reads a few bytes more for it.
"""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain, pairwise
from operator import add, itemgetter
from typing import Literal, TypeAlias

import numpy as np

from asynctensor._devices.memory import MEMORY, address_of
from asynctensor._devices.place import CPU, PINNED, Place
from asynctensor._devices.staging import Lease, staging
from asynctensor._engine.checksums import Checks, Digests, Hasher
from asynctensor._engine.pipeline import MOST_VIEWS, Pipeline
from asynctensor._engine.plans.in_place import InPlaceRead
from asynctensor._engine.plans.shared_blocks import Block, SharedBlock, room_for_blocks, shared_blocks
from asynctensor._engine.plans.stored import elements_before, in_file_order, offset_of, ranges_of
from asynctensor._engine.region import Region, is_bytewise
from asynctensor._engine.regions import RunIndex, Runs, distinct
from asynctensor._engine.transport.mover import Mover, scratch_for
from asynctensor._runtime import tracing
from asynctensor._runtime.settings import PAGE, round_up
from asynctensor._runtime.statistics import counters
from asynctensor._runtime.tasks import Coro
from asynctensor._stores.base import Source
from asynctensor._stores.sequence import SequentialSource

# The elements of a converted tensor that start in one piece: its target, its stored form, and their range.
_Elements = tuple[Region, Region, int, int]

# Which of the checksum blocks that a read wants only a part of are shared with other reads of the source: those at the
# ends of each range, or also those within it, as between columns. A shared block is never read directly.
Sharing: TypeAlias = Literal["ends", "all"] | None
_MOST_SHARED_WITHIN = 256  # blocks of one range; each is a chunk of its own


class Targets:
    """What is to be read from one file, and where to."""

    def __init__(self) -> None:
        self.plain = Runs([], [], [], [])
        self.converted: list[tuple[int, int, Region, Region]] = []  # a range of the file, a target and its stored form

    def add_plain(self, runs: Runs) -> None:
        for ours, theirs in zip(self.plain, runs, strict=True):
            ours += theirs  # type: ignore[operator]

    def add(self, stored: Region, target: Region) -> "Targets":
        """`stored` has the target's shape, and its offset in the file as its address."""
        if not stored.nbytes:
            return self
        for part, view in in_file_order(stored, target):
            if is_bytewise(view, part):
                self.add_plain(Runs([part.address], [part.nbytes], [view.address], [view.place]))
            else:
                self.converted.append((*part.bounds(), view, part))
        return self

    def ranges(self) -> Iterator[tuple[int, int]]:
        """Where in the file each target starts and ends."""
        yield from zip(self.plain.positions, map(add, self.plain.positions, self.plain.sizes), strict=True)
        for start, end, _, _ in self.converted:
            yield start, end


async def read_regions(
    pipeline: Pipeline,
    source: Source,
    targets: Targets,
    digests: Checks | None = None,
    *,
    counted: bool = True,
    sharing: Sharing = None,
) -> None:
    """With `digests`, every block that holds a wanted byte is read whole and compared. The caller holds the targets."""
    plan = _Plan(pipeline, source, targets, digests, counted)
    if sharing and isinstance(digests, Digests) and 4 * digests.block_bytes <= room_for_blocks(pipeline):
        chunks = plan.chunks_that_share(digests, sharing)
    else:
        chunks = plan.chunks(plan.wanted_ranges())
    await pipeline.run(chunks, pipeline.window_for(source))


async def hash_data(pipeline: Pipeline, source: Source, digests: Checks, *, counted: bool) -> None:
    """Feed all of their range to `digests`, and keep none of the bytes."""
    plan = _Plan(pipeline, source, Targets(), digests, counted)
    await pipeline.run(plan.chunks([(digests.start, digests.end)]), pipeline.window_for(source))


class _Plan:
    def __init__(
        self, pipeline: Pipeline, source: Source, targets: Targets, digests: Checks | None, counted: bool
    ) -> None:
        self._pipeline = pipeline
        self._source = source
        self._digests = digests
        self._counted = counted
        self._plain = RunIndex(targets.plain)
        self._converted = sorted(targets.converted, key=itemgetter(0))
        self._starts = list(map(itemgetter(0), self._converted))
        self._reach = list(accumulate(map(itemgetter(1), self._converted), max))  # the furthest end so far
        self._places = distinct(targets.plain.places + [each[2].place for each in self._converted])
        self._devices = [place for place in self._places if not place.is_host]
        total = pipeline.job.total_bytes
        source.expect(total, on_host=0 if self._devices else total)
        self._piece_bytes, self._chunk_bytes = pipeline.piece_and_chunk_bytes(source, digests)

    def wanted_ranges(self) -> Iterator[tuple[int, int]]:
        if not self._places:
            return
        starts = np.sort(np.array(self._plain.runs.positions + self._starts, np.int64))
        reach = np.sort(np.array(self._plain.reach + self._reach, np.int64))
        if isinstance(self._source, SequentialSource):  # it cannot skip
            end = int(reach[-1])
            yield self._source.sequencer.position, self._digests.cover(end, end)[1] if self._digests else end
            return
        breaks = (np.flatnonzero(starts[1:] - reach[:-1] >= self._source.smallest_gap) + 1).tolist()
        pending = None
        for first, after in zip([0, *breaks], [*breaks, len(starts)], strict=True):
            wanted = int(starts[first]), int(reach[after - 1])
            start, end = self._digests.cover(*wanted) if self._digests else wanted
            if pending is not None and start <= pending[1]:
                start = pending[0]
            elif pending is not None:
                yield pending
            pending = start, end
        if pending is not None:
            yield pending

    def chunks(self, ranges: Iterable[tuple[int, int]]) -> Iterator[Coro[None]]:
        origin = self._digests.start if self._digests else 0
        for start, end in ranges:
            while start < end:
                stop = min(end, start - (start - origin) % self._chunk_bytes + self._chunk_bytes)
                yield self._chunk(start, stop)
                start = stop

    def chunks_that_share(self, digests: Digests, sharing: Sharing) -> Iterator[Coro[None]]:
        """The shared blocks of a range come first, so that the reads on both sides of one want it at the same time."""
        size = digests.block_bytes
        room = room_for_blocks(self._pipeline)
        for start, end in self.wanted_ranges():
            blocks = range(start, end, size)
            own = []
            within = sharing == "all" and len(blocks) <= _MOST_SHARED_WITHIN
            shareable = blocks if within else sorted({*blocks[:1], *blocks[-1:]})
            spans = [(low, min(end, low + size)) for low in shareable]
            spans = [span for span in spans if self._wants_a_part(*span)]
            # The next block is held already, since a read that waits for one goes to the back of the queue.
            found = chain((shared_blocks.find(self._source, *span, room) for span in spans), [SharedBlock()])
            for (low, high), (shared, _) in zip(spans, pairwise(found), strict=True):
                yield self._from_shared_block(shared, digests, low, high)
                own.append((start, low))
                start = high
            yield from self.chunks([*own, (start, end)])

    def _wants_a_part(self, low: int, high: int) -> bool:
        """Whether the targets want less than all of a block, and no element of theirs reaches into the next."""
        plain, converted = self._wanted(low, high)
        nbytes = sum(plain.sizes) + sum((stop - start) * stored.dtype.itemsize for _, stored, start, stop in converted)
        return nbytes < high - low and _end_of(converted, high) == high

    async def _from_shared_block(self, shared: SharedBlock, digests: Digests, start: int, end: int) -> None:
        pipeline = self._pipeline
        block = await shared.get(pipeline, partial(self._block, digests, start, end))
        plain, converted = self._wanted(start, end)
        lease = None
        if self._devices:
            lease = await pipeline.lease(self._scratch_for(converted, end - start), self._devices)
        try:
            began = tracing.now()
            mover = Mover(pipeline, lease.address, lease.nbytes) if lease else Mover(pipeline)
            await _scatter(mover, CPU, address_of(block) - start, plain, converted)
            tracing.record("scatter", began, track="chunk", bytes=end - start)
        finally:
            if lease is not None:
                staging.give_back(lease)
        self._count(start, end, plain, converted)

    async def _block(self, digests: Digests, start: int, end: int) -> Block:
        block = np.empty(end - start, np.uint8)
        began = tracing.now()
        await self._source.read_into(start, [block.data], self._pipeline.halt)
        self._note_read(began, end - start, "shared")
        digests.hasher(start).update([block.data])
        return block

    async def _chunk(self, start: int, end: int) -> None:
        hasher = self._digests.hasher(start) if self._digests else None
        for low in range(start, end, self._piece_bytes):
            self._pipeline.check()
            await self._piece(low, min(end, low + self._piece_bytes), hasher)

    def _wanted(self, low: int, high: int) -> tuple[Runs, list[_Elements]]:
        nearby = self._converted[bisect.bisect_right(self._reach, low) : bisect.bisect_left(self._starts, high)]
        return self._plain.between(low, high), [
            (target, stored, start, stop)
            for _, _, target, stored in nearby
            if (start := elements_before(stored, low)) < (stop := elements_before(stored, high))
        ]

    async def _piece(self, low: int, high: int, hasher: Hasher | None) -> None:
        plain, converted = self._wanted(low, high)
        ranges = self._ranges(low, high, plain, converted, whole=hasher is not None)
        direct = len(ranges) == 1 and self._source.prefers_direct(ranges[0][0], ranges[0][1] - ranges[0][0])
        if len(ranges) == 1 and not direct:
            await self._source.fetch(ranges[0][0], ranges[0][1] - ranges[0][0])
        views = None if direct or converted else self._views_in_place(low, high, plain)
        if views:
            began = tracing.now()
            await self._source.read_into(low, views, self._pipeline.halt)
            self._note_read(began, high - low, "in place")
            if hasher is not None:
                hasher.update(views)
        elif ranges:
            await self._through_buffer(low, high, ranges, direct, plain, converted, hasher)
        self._count(low, high, plain, converted)

    def _ranges(
        self, low: int, high: int, plain: Runs, converted: list[_Elements], *, whole: bool
    ) -> list[tuple[int, int]]:
        gap = self._source.smallest_gap
        end = _end_of(converted, high)
        if whole or gap >= high - low or all(stored.strides is None for _, stored, _, _ in converted):
            return [(low, end)] if whole or plain.sizes or converted or gap > self._chunk_bytes else []
        wanted = [(start, start + size) for start, size in zip(plain.positions, plain.sizes, strict=True)]
        wanted += [each for _, stored, start, stop in converted for each in ranges_of(stored, start, stop, gap)]
        merged: list[tuple[int, int]] = []
        for start, stop in sorted(wanted):
            if merged and start - merged[-1][1] < gap:
                start, previous = merged.pop()
                stop = max(stop, previous)
            merged.append((start, stop))
        return merged

    def _views_in_place(self, low: int, high: int, plain: Runs) -> list[memoryview] | None:
        """The targets themselves, if they are on the host and tile the piece."""
        if len(plain.sizes) > MOST_VIEWS or self._source.keeps_buffers:
            return None
        views = []
        position = low
        for start, size, address, place in zip(*plain, strict=True):
            if start != position or not place.is_host:
                return None
            views.append(MEMORY[address : address + size])
            position += size
        return views if position == high else None

    async def _through_buffer(
        self,
        low: int,
        high: int,
        ranges: list[tuple[int, int]],
        direct: bool,
        plain: Runs,
        converted: list[_Elements],
        hasher: Hasher | None,
    ) -> None:
        source = self._source
        pipeline = self._pipeline
        first = ranges[0][0] // PAGE * PAGE
        nbytes = round_up(ranges[-1][1], PAGE) - first
        scratch = self._scratch_for(converted, nbytes) if self._devices and (converted or source.waits_on_peer) else 0
        lease: Lease | None = None
        try:
            if source.waits_on_peer:
                private = np.empty(nbytes, np.uint8)
                place = CPU
                address = address_of(private)
                buffer = private.data
            else:
                lease = await pipeline.lease(nbytes + scratch, self._devices)
                place = PINNED
                address = lease.address
                buffer = MEMORY[lease.address : lease.address + nbytes]
            began = tracing.now()
            may_land = direct and not converted and self._plain.are_disjoint
            placement = InPlaceRead(address - first, plain, in_place=may_land)
            if direct:
                placement.commit_pages()
                await source.read_direct(first, placement.views(first, first + nbytes), ranges[0][1] - first)
                placement.copy_edges()
            else:
                for start, end in ranges:
                    await source.read_into(start, [buffer[start - first : end - first]], pipeline.halt)
            self._note_read(began, sum(end - start for start, end in ranges), placement.way if direct else "buffered")
            if hasher is not None:
                hasher.update(placement.views(low, high))
            if lease is None and scratch:  # only now, when the peer has been heard
                lease = await pipeline.lease(scratch, self._devices)
            if lease is None:
                mover = Mover(pipeline)
            else:
                mover = Mover(pipeline, lease.address + lease.nbytes - round_up(scratch, PAGE), scratch)
            began = tracing.now()
            await _scatter(mover, place, address - first, placement.buffered, converted)
            tracing.record("scatter", began, track="chunk", bytes=high - low)
        finally:
            if lease is not None:
                staging.give_back(lease)

    def _scratch_for(self, converted: list[_Elements], nbytes: int) -> int:
        widest = max([16, *(stored.dtype.itemsize for _, stored, _, _ in converted)])
        return scratch_for(self._pipeline, widest, 2 * nbytes // widest + 1)

    def _note_read(self, began: int, nbytes: int, way: str) -> None:
        track = "peer" if self._source.waits_on_peer else None
        tracing.record("read", began, track=track, source=self._source.name, bytes=nbytes, way=way)

    def _count(self, low: int, high: int, plain: Runs, converted: list[_Elements]) -> None:
        if not self._counted:
            return
        moved = [(place, sum(runs.sizes)) for place, runs in plain.by_place()]
        moved += [(target.place, (stop - start) * stored.dtype.itemsize) for target, stored, start, stop in converted]
        for place, nbytes in moved:
            counters.moved(self._source.route, place, nbytes)
        self._pipeline.job.advance(sum(map(itemgetter(1), moved)) if self._places else high - low)


def _end_of(converted: list[_Elements], high: int) -> int:
    return max([high, *(offset_of(stored, stop - 1) + stored.dtype.itemsize for _, stored, _, stop in converted)])


async def _scatter(mover: Mover, place: Place, base: int, plain: Runs, converted: Sequence[_Elements]) -> None:
    """`base` is the address that the file's first byte would have in the buffer."""
    for destination, runs in plain.by_place():
        await mover.flats(destination, place, runs.rows_from(base))
    for target, stored, start, stop in converted:
        in_buffer = stored.viewed(base + stored.address, stored.shape, stored.strides, place)
        await mover.elements(target, in_buffer, start, stop)
    await mover.flush()
