"""Gather and scatter rows on any place. A block is a contiguous region of shape (rows, bytes in a row).

Rows are picked where they lie, so only those asked for cross a link. Only `copy` can be cancelled.
"""

from collections.abc import Iterable
from typing import Any

import numpy.typing as npt

from asynctensor._devices.channels import record_event
from asynctensor._devices.context import channels_of
from asynctensor._devices.place import CPU, Place
from asynctensor._engine.allocate import allocate
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.plans.copy import copy_regions
from asynctensor._engine.region import Region, Shape, region_of_array
from asynctensor._engine.regions import Regions
from asynctensor._engine.transport.batch import Batch
from asynctensor._engine.transport.convert import convert
from asynctensor._errors import DeviceError
from asynctensor._runtime.settings import MIB
from asynctensor.layout._dtypes import UINT8, DType
from asynctensor.layout._row_numbers import RowNumbers

_SCRATCH_BYTES = 64 * MIB  # of device memory for rows on their way elsewhere


def as_block(region: Region, count: int) -> Region:
    """For a contiguous region."""
    return Region(region.place, region.address, (count, region.nbytes // (count or 1)), None, UINT8, region.owner)


def block_of(array: npt.NDArray[Any]) -> Region:
    return as_block(region_of_array(array), len(array))


def part_of(block: Region, start: int, stop: int) -> Region:
    row_bytes = block.shape[1]
    return block.viewed(block.address + start * row_bytes, (min(stop, block.shape[0]) - start, row_bytes), None)


def rows_at_once(row_bytes: int) -> int:
    return max(1, _SCRATCH_BYTES // (row_bytes or 1))


def is_near(first: Place, second: Place) -> bool:
    return first is second or (first.is_host and second.is_host)


def new_memory(pipeline: Pipeline, place: Place, shape: Shape, dtype: DType = UINT8) -> Region:
    if place.is_host:
        return allocate(place, shape, dtype)
    stream = channels_of(place).channel("small").stream  # it never holds much, and its freed memory is used again
    region = allocate(place, shape, dtype, None, stream)
    pipeline.events.append(record_event(place, stream))
    return region


def scratch_on(pipeline: Pipeline, place: Place, shape: Shape, dtype: DType = UINT8) -> Region:
    return new_memory(pipeline, CPU if place.is_host else place, shape, dtype)


async def copy(pipeline: Pipeline, dst: Region, src: Region) -> None:
    if not src.nbytes:
        return
    if dst.place.is_host and src.place.is_host and src.nbytes <= pipeline.piece_bytes:
        convert(dst, src)  # one chunk gains nothing from the lanes
    else:
        pipeline.job.total_bytes += src.nbytes
        await copy_regions(pipeline, Regions.of([dst]), Regions.of([src]))


async def brought_to(pipeline: Pipeline, place: Place, src: Region) -> Region:
    """`src` as plain contiguous memory near `place`: itself if it is that already."""
    if is_near(place, src.place) and src.strides is None and not src.flags:
        return src
    near = scratch_on(pipeline, place, src.shape, src.dtype)
    await copy(pipeline, near, src)
    return near


async def picked(pipeline: Pipeline, src: Region, count: int, rows: RowNumbers | None) -> Region:
    """A block on the place of `src`, with these of its `count` rows. They are in order, and None is all of them."""
    block = as_block((await brought_to(pipeline, src.place, src)), count)
    if rows is None or len(rows) == count:
        return block
    some = scratch_on(pipeline, src.place, (len(rows), block.shape[1]))
    await gather(pipeline, some, block, rows)
    return some


async def gather(pipeline: Pipeline, dst: Region, table: Region, rows: RowNumbers) -> None:
    """`dst[i] = table[rows[i]]`, for blocks on any places."""
    if not dst.nbytes:
        return
    if dst.place.is_host and table.place.is_host:
        gather_on_host(dst, table, rows)
    elif dst.place is table.place:
        await _on_device(pipeline, dst, table, rows, scatter=False)
    else:
        at_once = rows_at_once(dst.shape[1])
        for start in range(0, len(rows), at_once):
            part = part_of(dst, start, start + at_once)
            some = rows[start : start + at_once]
            try:
                near = scratch_on(pipeline, table.place, part.shape)
            except DeviceError:
                await _row_by_row(pipeline, part, range(len(some)), table, some.tolist())
                continue
            await gather(pipeline, near, table, some)
            await copy(pipeline, part, near)


def gather_on_host(dst: Region, table: Region, rows: RowNumbers) -> None:
    _elements(table).take(rows, out=_elements(dst), mode="clip")  # the default mode would copy twice


async def scatter(pipeline: Pipeline, table: Region, rows: RowNumbers, src: Region) -> None:
    """`table[rows[i]] = src[i]`. On the host the last of a repeated row wins; on a device none may repeat."""
    try:
        src = await brought_to(pipeline, table.place, src)
    except DeviceError:  # out of memory; any other fault will also fail these copies
        if table.place.is_host:
            raise
        await _row_by_row(pipeline, table, rows.tolist(), src, range(len(rows)))
        return
    if not src.nbytes:
        return
    if table.place.is_host:
        _elements(table).put(rows, _elements(src), mode="clip")
    else:
        await _on_device(pipeline, table, src, rows, scatter=True)


async def _row_by_row(
    pipeline: Pipeline, dst: Region, dst_rows: Iterable[int], src: Region, src_rows: Iterable[int]
) -> None:
    """For a device that has no room for scratch."""
    dsts = Regions.of(part_of(dst, row, row + 1) for row in dst_rows)
    pipeline.job.total_bytes += dsts.nbytes
    await copy_regions(pipeline, dsts, Regions.of(part_of(src, row, row + 1) for row in src_rows))


def _elements(block: Region) -> npt.NDArray[Any]:
    """With a row to an element, which NumPy moves several times as fast as a row of a matrix."""
    return block.array().view(f"V{block.shape[1]}")[:, 0]


async def _on_device(pipeline: Pipeline, dst: Region, src: Region, rows: RowNumbers, *, scatter: bool) -> None:
    nbytes = len(rows) * dst.shape[1]
    pipeline.job.total_bytes += nbytes
    batch = Batch(pipeline, dst.place, "local")
    batch.indexed(dst.address, src.address, rows, dst.shape[1], scatter=scatter)
    await (await batch.start())
    pipeline.job.advance(nbytes)
