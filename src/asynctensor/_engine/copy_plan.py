"""The plan for region to region: large tensors are cut, and small ones packed together."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from asynctensor._devices.place import CPU, Place
from asynctensor._devices.staging import staging
from asynctensor._engine.caller import allocate
from asynctensor._engine.mover import Mover, scratch_for, scratch_per_element
from asynctensor._engine.order import Spans
from asynctensor._engine.pipeline import Countdown, Route
from asynctensor._engine.region import Region, align, dense_order
from asynctensor._runtime import tracing
from asynctensor._runtime.statistics import counters
from asynctensor._runtime.steps import Steps

Pair = tuple[Region, Region]  # destination, source

_MOST_PARTS = 2048  # in one chunk, which holds the GIL while it walks them


class _Part(NamedTuple):
    dst: Region
    src: Region
    start: int
    stop: int


def copy_regions(route: Route, pairs: Sequence[Pair], all_queued: Callable[[], object] | None = None) -> Steps[None]:
    """No destination may overlap a source. `all_queued` is called once only the devices have work left."""
    pairs = [pair for pair in pairs if pair[1].nbytes]
    queued = Countdown(sum(src.nbytes for _, src in pairs), all_queued or (lambda: None))
    yield from route.run(_chunk(route, parts, scratch, queued) for parts, scratch in _packed(route, pairs))


def copy_overlapping(
    route: Route, pairs: Sequence[Pair], all_queued: Callable[[], object] | None = None
) -> Steps[None]:
    """For destinations that the caller chose: a source that any of them overlaps is first set aside."""
    pairs = [(dst, src) for dst, src in pairs if dst.identity() != src.identity()]
    written = Spans(dst for dst, _ in pairs)
    aside = {
        index: allocate(CPU, src.shape, src.dtype, dense_order(src))
        for index, (_, src) in enumerate(pairs)
        if src.nbytes and written.touches(*src.bounds())
    }
    if aside:
        route.job.total_bytes += sum(spare.nbytes for spare in aside.values())
        yield from copy_regions(route, [(spare, pairs[index][1]) for index, spare in aside.items()])
    yield from copy_regions(route, [(dst, aside.get(index, src)) for index, (dst, src) in enumerate(pairs)], all_queued)


def _packed(route: Route, pairs: Sequence[Pair]) -> Iterator[tuple[list[_Part], int]]:
    parts: list[_Part] = []
    scratch = 0
    room = route.piece_bytes
    at_once: list[_Part] = []
    for dst, src in (align(*pair) for pair in pairs):
        cost, size = scratch_per_element(route, dst, src), src.size
        on_device = not (dst.place.is_host and src.place.is_host)
        if on_device and not cost and (route.snapshot or dst.place is src.place):
            at_once.append(_Part(dst, src, 0, size))  # nothing to pace: no link is crossed, or the caller is waiting
            continue
        width, start = max(cost, dst.dtype.itemsize, src.dtype.itemsize), 0
        while start < size:
            if parts and (room < min(width * (size - start), route.piece_bytes // 4) or len(parts) == _MOST_PARTS):
                yield parts, scratch
                parts, scratch, room = [], 0, route.piece_bytes
            count = min(size - start, max(1, room // width))
            parts.append(_Part(dst, src, start, start + count))
            scratch += scratch_for(route, cost, count)
            room -= count * width
            start += count
    if at_once:
        yield at_once, 0
    if parts:
        yield parts, scratch


def _chunk(route: Route, parts: list[_Part], scratch: int, queued: Countdown) -> Steps[None]:
    moved: Counter[tuple[Place, Place]] = Counter()
    for dst, src, start, stop in parts:
        moved[src.place, dst.place] += (stop - start) * src.dtype.itemsize
    nbytes = moved.total()
    lease = None
    if scratch:
        devices = {place for places in moved for place in places if not place.is_host}
        widest = max(max(part.dst.dtype.itemsize, part.src.dtype.itemsize) for part in parts)
        lease = yield from route.lease(min(scratch, scratch_for(route, 2 * widest, scratch)), devices)
    try:
        began = tracing.now()
        mover = Mover(route) if lease is None else Mover(route, lease.address, lease.nbytes)
        for part in parts:
            yield from mover.elements(*part)
        yield from mover.flush(lambda: queued.count(nbytes))
        tracing.record("copy", began, track="chunk", bytes=nbytes)
    finally:
        if lease is not None:
            staging.give_back(lease)
    for (source, destination), count in moved.items():
        counters.moved(source, destination, count)
    route.job.advance(nbytes)
