"""Copies for one device in one direction, gathered so that they can be queued on a stream together."""

from collections.abc import Callable, Sequence

from asynctensor._devices.backend import ROWS_PER_CALL, Backend, Direction, RowNumbers, SamplePoints, StridedMemory
from asynctensor._devices.place import Place
from asynctensor._engine.region import Region, align, is_bytewise, offsets_of
from asynctensor._engine.regions import Row
from asynctensor._types import Stream


def device_converts(backend: Backend, dst: Region, src: Region) -> bool:
    """Whether the device that is one side or both can apply its strides and the cast."""
    aligned = all(
        each.place.is_host or not any(value % each.dtype.itemsize for value in (each.address, *(each.strides or ())))
        for each in (dst, src)
    )
    plain = dst.flags == src.flags and (dst.dtype is src.dtype or not dst.flags)
    return aligned and plain and backend.can_copy_strided(dst.dtype.name, src.dtype.name)


class DeviceWork:
    """Once it has been queued, keep this until the stream has passed it: it holds the backend's tables and scratch."""

    def __init__(self, backend: Backend, place: Place, stream: Stream, direction: Direction) -> None:
        self._backend = backend
        self._device = place.index
        self._stream = stream
        self._direction = direction
        self._rows: list[Row] = []
        self._others: list[Callable[[], object]] = []
        self._nbytes = 0
        self._kept: list[object] = []

    def queue(self) -> None:
        self._queue_rows(self._rows)
        others, self._others = self._others, []  # they refer to this object
        for operation in others:
            operation()

    def elements(self, dst: Region, src: Region) -> None:
        """Between regions of one shape, in the quickest way that the backend has."""
        if is_bytewise(dst, src):
            self.flat(dst.address, src.address, src.nbytes)
        elif device_converts(self._backend, dst, src):
            self.strided(dst, src)
        else:
            self.runs(dst, src)

    def sample(self, dst: int, points: SamplePoints) -> None:
        arguments = (self._device, self._stream, dst, points)
        self._others.append(lambda: self._kept.append(self._backend._gather_sample(*arguments)))

    def flat(self, dst: int, src: int, nbytes: int) -> None:
        self._nbytes += nbytes
        self._rows.append((dst, src, nbytes))

    def flats(self, rows: Sequence[Row]) -> None:
        self._nbytes += sum([row[2] for row in rows])
        self._rows += rows

    def peer(self, dst_place: Place, dst: int, src_place: Place, src: int, nbytes: int) -> None:
        self._nbytes += nbytes
        arguments = (self._device, self._stream, dst_place.index, dst, src_place.index, src, nbytes)
        self._others.append(lambda: self._backend.copy_peer(*arguments))

    def strided(self, dst: Region, src: Region) -> None:
        """For what the backend's `can_copy_strided` takes."""
        self._nbytes += src.nbytes
        sides = [
            StridedMemory(each.address, each.byte_strides, each.dtype.name, each.dtype.itemsize) for each in (dst, src)
        ]
        arguments = (self._device, self._stream, sides[0], sides[1], dst.shape, self._direction)
        self._others.append(lambda: self._kept.append(self._backend.copy_strided(*arguments)))

    def indexed(self, dst: int, src: int, rows: RowNumbers, row_bytes: int, *, scatter: bool) -> None:
        """Within the device: gather `rows` of `src`, or scatter to `rows` of `dst`, which are then distinct."""
        self._nbytes += len(rows) * row_bytes
        move = self._backend.scatter_rows if scatter else self._backend.gather_rows
        self._others.append(lambda: self._kept.append(move(self._device, self._stream, dst, src, rows, row_bytes)))

    def runs(self, dst: Region, src: Region) -> None:
        """For any strides and any backend: a flat copy of each run of bytes that both sides have."""
        self._nbytes += src.nbytes
        self._others.append(lambda: self._queue_runs(*align(dst, src)))

    def _queue_runs(self, dst: Region, src: Region) -> None:
        shape = dst.shape
        dst_strides = dst.byte_strides
        src_strides = src.byte_strides
        run = dst.dtype.itemsize
        while shape and dst_strides[-1] == src_strides[-1] == run:
            run = run * shape[-1]
            shape = shape[:-1]
            dst_strides = dst_strides[:-1]
            src_strides = src_strides[:-1]
        count = dst.nbytes // run
        for start in range(0, count, ROWS_PER_CALL):
            stop = min(count, start + ROWS_PER_CALL)
            targets = offsets_of(shape, dst_strides, start, stop).tolist()
            sources = offsets_of(shape, src_strides, start, stop).tolist()
            self._queue_rows([(dst.address + a, src.address + b, run) for a, b in zip(targets, sources, strict=True)])

    def _queue_rows(self, rows: list[Row]) -> None:
        if len(rows) == 1:
            self._backend.copy(self._device, self._stream, *rows[0], self._direction)
        elif rows:
            self._kept.append(self._backend.copy_many(self._device, self._stream, rows, self._direction))
