"""The plan for memory to a store: the values back to back, in C order, cut into chunks by file offset.

A region is *plain* if its memory already holds the stored bytes, and *converted* if it needs a cast, a gather into C
order or a fetch. A piece of plain host regions can be written from where it lies. Any other is gathered in a buffer.
"""

import bisect
from collections.abc import Awaitable, Callable, Iterator
from itertools import accumulate
from operator import add, ne
from typing import NamedTuple, TypeAlias

from asynctensor._devices.memory import MEMORY, address_of_buffer
from asynctensor._devices.place import CPU, PINNED, Place
from asynctensor._devices.staging import Lease, staging
from asynctensor._engine.checksums import BlockHasher, Digests
from asynctensor._engine.pipeline import MOST_VIEWS, Countdown, Pipeline
from asynctensor._engine.region import Region
from asynctensor._engine.regions import Regions, RunIndex, Runs, distinct, sizes_of
from asynctensor._engine.transport.mover import Mover, scratch_for
from asynctensor._runtime import tracing
from asynctensor._runtime.settings import PAGE, round_up
from asynctensor._runtime.tasks import Coro
from asynctensor._stores.base import Sink
from asynctensor.layout._dtypes import DType

# Given (region, first element, last + 1) for regions that are not in memory, it reads those elements into some.
Fetch: TypeAlias = Callable[[list[tuple[Region, int, int]]], Awaitable[list[Region]]]

ELSEWHERE = Place("elsewhere", 0)  # the place of a region that must be fetched; its owner tells `Fetch` which it is
_HEADER = DType("header", 1, "V")


def header_region(data: bytes | bytearray) -> Region:
    """Bytes to write among the tensors that do not count as progress."""
    return Region(CPU, address_of_buffer(data), (len(data),), None, _HEADER, data)


class _Segment(NamedTuple):
    """What a converted region gives to a piece: bytes `start` to `end` of its stored form, which is at `offset`."""

    region: Region
    dtype: DType
    offset: int
    start: int
    end: int

    @property
    def elements(self) -> tuple[int, int]:
        """Those that hold its bytes. The first and the last may reach beyond the piece."""
        return self.start // self.dtype.itemsize, -(-self.end // self.dtype.itemsize)


class _Stored:
    """Regions that lie in a file as `dtypes`, from `offsets` on. The last offset is the end."""

    def __init__(self, regions: Regions, dtypes: list[DType], offsets: list[int]) -> None:
        self.regions = regions
        self.dtypes = dtypes
        self.offsets = offsets
        converted = regions.converted_rows(dtypes)
        self._converted = sorted(converted)
        self._plain = RunIndex(Runs.of(regions, offsets[:-1], converted))
        self._headers: list[int] = []
        if _HEADER in dtypes:
            self._headers = [row for row, dtype in enumerate(dtypes) if dtype is _HEADER]

    def segments(self, low: int, high: int, among: list[int] | range) -> list[_Segment]:
        offsets = self.offsets
        first = bisect.bisect_right(offsets, low) - 1
        after = bisect.bisect_left(offsets, high)
        return [
            _Segment(self.regions[row], self.dtypes[row], at, max(low - at, 0), min(high, end) - at)
            for row in among[bisect.bisect_left(among, first) : bisect.bisect_left(among, after)]
            if (at := offsets[row]) < (end := offsets[row + 1])
        ]

    def between(self, low: int, high: int) -> tuple[Runs, list[_Segment], int]:
        """The plain runs, the converted segments, and how many bytes of the former are headers."""
        headers = sum(each.end - each.start for each in self.segments(low, high, self._headers))
        return self._plain.between(low, high), self.segments(low, high, self._converted), headers

    async def fetched(self, low: int, high: int, fetch: Fetch) -> "_Stored":
        """The part from `low` to `high`, all in memory."""
        segments = self.segments(low, high, range(len(self.regions)))
        absent = [(each.region, *each.elements) for each in segments if each.region.place is ELSEWHERE]
        arrived = iter(await fetch(absent) if absent else ())
        regions = []
        offsets = []
        for each in segments:
            is_absent = each.region.place is ELSEWHERE
            regions.append(next(arrived) if is_absent else each.region)
            offsets.append(each.offset + (each.elements[0] * each.dtype.itemsize if is_absent else 0))
        return _Stored(Regions.of(regions), [each.dtype for each in segments], [*offsets, high])


class WritePlan:
    """`dtypes` are the stored ones. The bytes begin at `start` in the file and end at `end`."""

    def __init__(
        self, pipeline: Pipeline, regions: Regions, dtypes: list[DType], start: int, fetch: Fetch | None = None
    ) -> None:
        self._pipeline = pipeline
        self._fetch = fetch
        sizes = regions.sizes if dtypes == regions.dtypes else sizes_of(regions.shapes, dtypes)
        self._stored = _Stored(regions, dtypes, list(accumulate(sizes, initial=start)))
        self._reads_devices = not all(place.is_host for place in distinct(regions.places))
        self.start = start
        self.end = self._stored.offsets[-1]

    async def write(self, sink: Sink, digests: Digests | None, gathered: Countdown, share: int = 1) -> None:
        """`gathered` counts stored bytes as their sources are needed no more. `share` files are being written."""
        # What is fetched lies outside the staging pool, so only the window bounds it.
        window = self._pipeline.window_for(sink) if self._fetch is None else sink.window
        await self._pipeline.run(self._chunks(sink, digests, gathered), window, share)

    async def hash(self, digests: Digests) -> None:
        """A first pass, for a sink whose header cannot be patched."""
        await self._pipeline.run(self._chunks(None, digests, None))

    def _chunks(self, sink: Sink | None, digests: Digests | None, gathered: Countdown | None) -> Iterator[Coro[None]]:
        piece_bytes, chunk_bytes = self._pipeline.piece_and_chunk_bytes(sink, digests)
        if self._pipeline.is_quiet and piece_bytes == chunk_bytes:
            piece_bytes = chunk_bytes = self._quiet_piece_bytes(sink, chunk_bytes)

        async def chunk(start: int, end: int) -> None:
            hasher = digests.hasher(start) if digests else None
            for low in range(start, end, piece_bytes):
                self._pipeline.check()
                await self._piece(low, min(end, low + piece_bytes), sink, hasher, gathered)

        return (chunk(start, min(self.end, start + chunk_bytes)) for start in range(self.start, self.end, chunk_bytes))

    def _quiet_piece_bytes(self, sink: Sink | None, usual: int) -> int:
        """Plain host regions need no scratch, and a Checkpointer's snapshot no buffer, so their pieces are larger."""
        if self._fetch is not None or self._reads_devices or (sink is not None and sink.piece_bytes is not None):
            return usual
        plain, segments, _ = self._stored.between(self.start, self.end)
        if segments or not plain.sizes:
            return usual
        if _views_in_place(plain, self.start, sink) is None:
            return 2 * usual
        return round_up(self._pipeline.run_bytes, usual)

    async def _piece(
        self, low: int, high: int, sink: Sink | None, hasher: BlockHasher | None, gathered: Countdown | None
    ) -> None:
        stored = self._stored if self._fetch is None else await self._stored.fetched(low, high, self._fetch)
        plain, segments, header_bytes = stored.between(low, high)
        nbytes = high - low - header_bytes
        views = None if segments or self._must_gather(sink) else _views_in_place(plain, low, sink)
        in_place = views is not None
        lease: Lease | None = None
        try:
            if views is None:
                lease, views = await self._gather(plain, segments, low, high, sink)
                if gathered is not None:
                    await gathered.count_and_wait(nbytes)
            if hasher is not None:
                hasher.update(views)
            if sink is None:
                return
            began = tracing.now()
            await sink.write(low, views, self._pipeline.halt)
            way = "in place" if in_place else "buffered"
            if sink.direct:
                way = "direct"
            track = "peer" if sink.waits_on_peer else None
            tracing.record("write", began, track=track, sink=sink.name, bytes=high - low, way=way)
        finally:
            if lease is not None:
                staging.give_back(lease)
        if in_place and gathered is not None:
            await gathered.count_and_wait(nbytes)
        for place, runs in plain.by_place():
            if moved := sum(runs.sizes) - (header_bytes if place is CPU else 0):
                self._pipeline.count_moved(place, sink.route, moved)
        for segment in segments:
            self._pipeline.count_moved(segment.region.place, sink.route, segment.end - segment.start)
        self._pipeline.job.advance(nbytes)

    def _must_gather(self, sink: Sink | None) -> bool:
        """A device's arrays are checked once all have been read, and a peer must not have the last byte by then."""
        return sink is not None and sink.waits_on_peer and self._reads_devices

    async def _gather(
        self, plain: Runs, segments: list[_Segment], low: int, high: int, sink: Sink | None
    ) -> tuple[Lease | None, list[memoryview]]:
        """Fill a buffer with the piece. The caller gives back the lease, if the buffer is one."""
        first = min([low, *(each.offset + each.elements[0] * each.dtype.itemsize for each in segments[:1])])
        last = max([high, *(each.offset + each.elements[1] * each.dtype.itemsize for each in segments[-1:])])
        private = sink is not None and sink.waits_on_peer
        converting = [each.region.place for each in segments if not each.region.place.is_host]
        devices = [place for place in distinct(plain.places + converting) if not place.is_host]
        needs_scratch = converting or (devices and private)
        scratch = round_up(scratch_for(self._pipeline, 16, (high - low) // 8 + 1), PAGE) if needs_scratch else 0
        if not private:
            first -= first % PAGE  # addresses then agree with offsets, as direct I/O needs
        nbytes = 0 if private else round_up(last - first, PAGE)
        lease = await self._pipeline.lease(nbytes + scratch, devices) if nbytes + scratch else None
        try:
            began = tracing.now()
            if private or lease is None:
                # Streams want `bytes`. This one is filled before anyone else has seen it.
                buffer = memoryview(bytes(last - first))
                place = CPU
                base = address_of_buffer(buffer) - first
            else:
                place = PINNED
                base = lease.address - first
                buffer = MEMORY[lease.address : lease.address + nbytes]
            mover = Mover(self._pipeline) if lease is None else Mover(self._pipeline, lease.address + nbytes, scratch)
            for segment in segments:
                stored = Region(place, base + segment.offset, segment.region.shape, None, segment.dtype)
                await mover.elements(stored, segment.region, *segment.elements)
            for source, runs in plain.by_place():
                await mover.flats(place, source, runs.rows_into(base))
            await mover.flush()
            tracing.record("gather", began, track="chunk", bytes=high - low)
            kept, lease = (None, lease) if private else (lease, None)
            return kept, [buffer[low - first : high - first]]
        finally:
            if lease is not None:
                staging.give_back(lease)


def _views_in_place(plain: Runs, low: int, sink: Sink | None) -> list[memoryview] | None:
    """The sources themselves, if they are on the host and the sink can take them. Neighbours in memory are joined."""
    if (sink is not None and sink.keeps_buffers) or not all(place.is_host for place in distinct(plain.places)):
        return None
    starts = plain.addresses
    ends = list(map(add, plain.addresses, plain.sizes))
    is_break = list(map(ne, ends, starts[1:]))
    if sum(is_break) > MOST_VIEWS or (sink is not None and sink.direct and (any(is_break) or (starts[0] - low) % PAGE)):
        return None
    lasts = [row for row, breaks in enumerate([*is_break, True]) if breaks]
    return [MEMORY[starts[before + 1] : ends[last]] for before, last in zip([-1, *lasts], lasts, strict=False)]
