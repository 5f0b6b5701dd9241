"""Move the parts of one chunk between any two places, through scratch memory where there is no direct way."""

from collections.abc import Callable, Iterable
from functools import partial

from asynctensor._devices.backend import Direction, device_errors
from asynctensor._devices.memory import copy_rows, copy_rows_in_one_call
from asynctensor._devices.place import PINNED, Place
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.region import Region, align, boxes, is_bytewise
from asynctensor._engine.regions import Row
from asynctensor._engine.transport.batch import Batch
from asynctensor._engine.transport.convert import convert
from asynctensor._engine.transport.device_work import device_converts
from asynctensor._runtime.future import Future
from asynctensor._runtime.settings import round_up
from asynctensor._runtime.tasks import all_ended, all_of

ALIGNMENT = 16  # of each part in scratch, for wide loads on a device
_SLACK = 2 * ALIGNMENT


def is_direct(pipeline: Pipeline, dst: Place, src: Place) -> bool:
    """Whether a run of bytes goes from one place to the other without scratch."""
    if dst.is_host or src.is_host:
        return (dst.is_host and src.is_host) or dst is PINNED or src is PINNED
    if dst is src or dst.kind != src.kind:
        return dst is src
    with device_errors(dst, f"reach {src}"):
        return pipeline.backend_of(dst).can_copy_peer(dst.index, src.index)


def scratch_per_element(pipeline: Pipeline, dst: Region, src: Region) -> int:
    """The bytes of scratch that `Mover.elements` needs for each element."""
    if dst.place.is_host and src.place.is_host:
        return 0
    if is_bytewise(dst, src):
        return 0 if is_direct(pipeline, dst.place, src.place) else src.dtype.itemsize
    if _device_does_it_all(pipeline, dst, src):
        return 0
    widest = max(dst.dtype.itemsize, src.dtype.itemsize)
    return widest if dst.place.is_host or src.place.is_host else 2 * widest


def _device_converts(pipeline: Pipeline, dst: Region, src: Region) -> bool:
    return device_converts(pipeline.backend_of(src.place if dst.place.is_host else dst.place), dst, src)


def _device_does_it_all(pipeline: Pipeline, dst: Region, src: Region) -> bool:
    if dst.place is src.place:
        return (dst.dtype is src.dtype and dst.flags == src.flags) or _device_converts(pipeline, dst, src)
    host = dst if dst.place.is_host else src
    is_aligned = not host.address % host.dtype.itemsize  # on a full device, a kernel uses this memory itself
    return host.place is PINNED and host.strides is None and is_aligned and _device_converts(pipeline, dst, src)


class Mover:
    """Host work happens at once. Device work gathers until scratch is full or `flush` is called.

    Nothing is in flight between calls, so the chunk may give its buffer back whenever one returns or raises.
    """

    def __init__(self, pipeline: Pipeline, scratch: int = 0, scratch_bytes: int = 0) -> None:
        self._pipeline = pipeline
        self._start = self._free = scratch
        self._end = scratch + scratch_bytes
        self._batches: dict[tuple[Place, Direction], Batch] = {}
        self._afterwards: list[Callable[[], object]] = []  # host work that needs what the batches download

    async def flats(self, dst_place: Place, src_place: Place, rows: Iterable[Row]) -> None:
        """Copy runs of bytes between two places. Many in one call cost far less than a call each."""
        if is_direct(self._pipeline, dst_place, src_place):
            self._direct(dst_place, src_place, rows)
            return
        into: list[Row] = []
        out_of: list[Row] = []
        free = self._free
        end = self._end
        for dst, src, nbytes in rows:
            while nbytes:
                if free >= end:
                    self._staged(dst_place, src_place, into, out_of, free)
                    await self._make_room()
                    into = []
                    out_of = []
                    free = self._free
                count = nbytes if nbytes < end - free else end - free
                into.append((free, src, count))
                out_of.append((dst, free, count))
                free = (free + count + ALIGNMENT - 1) & -ALIGNMENT
                dst = dst + count
                src = src + count
                nbytes = nbytes - count
        self._staged(dst_place, src_place, into, out_of, free)

    def _staged(self, dst_place: Place, src_place: Place, into: list[Row], out_of: list[Row], free: int) -> None:
        """Copy into the scratch below `free`, and then out of it."""
        self._free = free
        if into:
            self._direct(PINNED, src_place, into)
            if src_place.is_host:
                self._direct(dst_place, PINNED, out_of)
            else:
                self._afterwards.append(partial(self._direct, dst_place, PINNED, out_of))

    def _direct(self, dst_place: Place, src_place: Place, rows: Iterable[Row]) -> None:
        if dst_place.is_host and src_place.is_host:
            if self._pipeline.is_quiet:
                copy_rows_in_one_call(list(rows))
            else:
                copy_rows(rows)
        elif dst_place.is_host or src_place.is_host or dst_place is src_place:
            self._batch(dst_place, src_place).flats(list(rows))
        else:
            batch = self._batch(dst_place, src_place)
            for dst, src, nbytes in rows:
                batch.peer(dst_place, dst, src_place, src, nbytes)

    async def elements(self, dst: Region, src: Region, start: int, stop: int) -> None:
        """Copy the elements from `start` to `stop`, counted in C order, between regions of one shape."""
        if is_bytewise(dst, src):
            skipped = start * src.dtype.itemsize
            nbytes = (stop - start) * src.dtype.itemsize
            await self.flats(dst.place, src.place, [(dst.address + skipped, src.address + skipped, nbytes)])
            return
        cost = scratch_per_element(self._pipeline, dst, src)
        # A backend may need scratch of its own for a strided copy, so no call is larger than a piece.
        most = max(1, self._pipeline.piece_bytes // max(dst.dtype.itemsize, src.dtype.itemsize))
        while start < stop:
            if cost and self._end - self._free - _SLACK < cost:
                await self._make_room()
            room = (self._end - self._free - _SLACK) // cost if cost else most
            # One box at a time, as each takes up to `_SLACK` more than its elements.
            dst_box, src_box = next(boxes(dst, src, start, min(stop, start + min(room, most))))
            self._box(dst_box, src_box, staged=bool(cost))
            start += dst_box.size

    def _box(self, dst: Region, src: Region, *, staged: bool) -> None:
        if dst.place.is_host and src.place.is_host:
            convert(dst, src)
        elif not staged:
            self._on_device(dst, src)
        elif src.place.is_host:
            self._upload(dst, src, self._take(dst.size * max(dst.dtype.itemsize, src.dtype.itemsize)))
        else:
            room = dst.size * max(dst.dtype.itemsize, src.dtype.itemsize)
            dst, stage = self._download(dst, src, self._take(room))
            finish = convert if dst.place.is_host else partial(self._upload, scratch=self._take(room))
            self._afterwards.append(partial(finish, dst, stage))

    def _upload(self, dst: Region, src: Region, scratch: int) -> None:
        converts = _device_converts(self._pipeline, dst, src)
        if converts:  # the host copies in its own order, and the device reorders and casts
            src, dst = align(src, dst)
        else:
            dst, src = align(dst, src)
        like = src if converts else dst
        stage = Region(PINNED, scratch, dst.shape, None, like.dtype, flags=like.flags)
        convert(stage, src)
        self._on_device(dst, stage)

    def _download(self, dst: Region, src: Region, scratch: int) -> tuple[Region, Region]:
        """Gives `dst`, its dims perhaps reordered, and what is to be copied to it."""
        like = Region(PINNED, scratch, dst.shape, None, dst.dtype, flags=dst.flags)
        if _device_converts(self._pipeline, like, src):
            dst, src = align(dst, src)
        else:
            src, dst = align(src, dst)
            like = src
        stage = Region(PINNED, scratch, src.shape, None, like.dtype, flags=like.flags)
        self._on_device(stage, src)
        return dst, stage

    def _on_device(self, dst: Region, src: Region) -> None:
        self._batch(dst.place, src.place).elements(dst, src)

    def _batch(self, dst: Place, src: Place) -> Batch:
        direction: Direction = "local"
        if src.is_host:
            direction = "upload"
        elif dst.is_host:
            direction = "download"
        context = self._pipeline.context
        on_source = dst.is_host or (not src.is_host and context is not None and context.place is src)
        key = (src if on_source else dst, direction)
        return self._batches.get(key) or self._batches.setdefault(key, Batch(self._pipeline, *key))

    def _take(self, nbytes: int) -> int:
        address, self._free = self._free, round_up(self._free + nbytes, ALIGNMENT)
        return address

    async def _make_room(self) -> None:
        assert self._free > self._start, "the plan gave too little scratch"
        await self.flush()
        self._pipeline.check()

    async def flush(self, all_queued: Callable[[], object] | None = None) -> None:
        """Finish everything. `all_queued` is called as soon as only the devices have work left."""
        while self._batches:
            batches = list(self._batches.values())
            afterwards = self._afterwards
            self._batches = {}
            self._afterwards = []
            started: list[Future[None]] = []
            try:
                for batch in batches:
                    started.append(await batch.start())
                if all_queued is not None and not afterwards and all(batch.queued for batch in batches):
                    all_queued()
                    all_queued = None
            except Exception:
                await all_ended(started)
                raise
            await all_of(started)
            for work in afterwards:
                work()
        self._free = self._start
        if all_queued is not None:
            all_queued()


def scratch_for(pipeline: Pipeline, cost: int, count: int) -> int:
    """What to set aside for `count` elements at `cost` each. A chunk with less makes several rounds."""
    return min(cost * count, max(pipeline.piece_bytes, cost)) + 2 * _SLACK if cost else 0
