"""Read and write parts of weights wherever they lie: whole segments, or single elements by position."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from asynctensor._devices.memory import MEMORY
from asynctensor._devices.place import Place
from asynctensor._devices.staging import staging
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.region import Region, region_of_array
from asynctensor._engine.regions import Regions
from asynctensor._engine.row_moves import block_of, gather, new_memory, scatter
from asynctensor._engine.transport.batch import Batch
from asynctensor._engine.transport.mover import ALIGNMENT, Mover, scratch_for, scratch_per_element
from asynctensor._errors import DeviceError
from asynctensor._formats.published.delta import Bits, Positions, Segments
from asynctensor._publish.encoding import bits_of
from asynctensor._runtime.settings import round_up
from asynctensor._runtime.statistics import counters
from asynctensor.layout._dtypes import UINT8


class Elements(NamedTuple):
    """Some elements of one tensor. `indices` count them in memory, from the lowest address of `region`."""

    region: Region
    indices: Positions
    values: Bits


def is_indexable(region: Region) -> bool:
    """Whether single elements can be picked: their bytes are their values, and lie whole elements apart."""
    return not (region.flags or any(stride % region.dtype.itemsize for stride in region.strides or ()))


def indices_in(region: Region, positions: Positions) -> Positions:
    """From positions in C order."""
    if region.strides is None:
        return positions
    coordinates = np.unravel_index(positions, region.shape)
    offsets = sum(each * stride for each, stride in zip(coordinates, region.strides, strict=True))
    return np.asarray((offsets + region.address - region.bounds()[0]) // region.dtype.itemsize)


async def move_elements(pipeline: Pipeline, parts: Sequence[Elements], *, write: bool) -> None:
    """Fill the `values` of each part from its region, or `write` them to it. Nothing else crosses a link."""
    on_devices: defaultdict[Place, list[Elements]] = defaultdict(list)
    for part in parts:
        region, indices, values = part
        if not region.place.is_host:
            on_devices[region.place].append(part)
            continue
        low, high = region.bounds()
        memory = np.frombuffer(MEMORY[low:high], values.dtype)
        if write:
            memory[indices] = values
        else:
            memory.take(indices, out=values, mode="clip")  # the default mode would copy twice
    for place, own in on_devices.items():
        await _move_on_device(pipeline, place, own, write)


async def _move_on_device(pipeline: Pipeline, place: Place, parts: list[Elements], write: bool) -> None:
    """Move the values of all parts over the link together, and gather or scatter them on the device."""
    *offsets, end = accumulate((round_up(part.values.nbytes, ALIGNMENT) for part in parts), initial=0)
    try:
        near = new_memory(pipeline, place, (end,))
    except DeviceError:  # out of memory; any other fault will also fail these copies
        for part in parts:
            await _move_alone(pipeline, part, write)
        return
    packed = np.empty(end, np.uint8)
    slots = [
        packed[offset : offset + part.values.nbytes].view(part.values.dtype)
        for part, offset in zip(parts, offsets, strict=True)
    ]
    if write:
        for part, slot in zip(parts, slots, strict=True):
            slot[:] = part.values
        await _copy(pipeline, near, region_of_array(packed), 0, end)
    batch = Batch(pipeline, place, "local")
    for (region, indices, values), offset in zip(parts, offsets, strict=True):
        tensor = region.bounds()[0]
        scratch = near.address + offset
        if write:
            batch.indexed(tensor, scratch, indices, values.itemsize, scatter=True)
        else:
            batch.indexed(scratch, tensor, indices, values.itemsize, scatter=False)
    await (await batch.start())
    if not write:
        await _copy(pipeline, region_of_array(packed), near, 0, end)
        for part, slot in zip(parts, slots, strict=True):
            part.values[:] = slot


async def _move_alone(pipeline: Pipeline, part: Elements, write: bool) -> None:
    """Move one part as the rows of a table, which needs less of a device's memory, or none."""
    region, indices, values = part
    low, high = region.bounds()
    table = Region(region.place, low, ((high - low) // values.itemsize, values.itemsize), None, UINT8, region.owner)
    if write:
        await scatter(pipeline, table, indices, block_of(values))
    else:
        await gather(pipeline, block_of(values), table, indices)


async def read_segment(pipeline: Pipeline, regions: Regions, segments: Segments, segment: int) -> Bits:
    """The weights' own memory if that is plain bytes on the host, and otherwise a copy."""
    row = segments.rows[segment]
    if regions.places[row].is_host and row not in regions.irregular:
        return bits_of(regions, segments, segment)
    region = regions[row]
    values = np.empty(segments.sizes[segment], np.uint8).view(region.dtype.bits)
    start = segments.starts[segment] // values.itemsize
    await _copy(pipeline, _as_part_of(region, values, start), region, start, start + len(values))
    return values


async def write_segment(pipeline: Pipeline, regions: Regions, segments: Segments, segment: int, values: Bits) -> None:
    region = regions[segments.rows[segment]]
    start = segments.starts[segment] // values.itemsize
    await _copy(pipeline, region, _as_part_of(region, values, start), start, start + len(values))


def _as_part_of(region: Region, values: Bits, start: int) -> Region:
    """A tensor like `region`, of which only `values` exist: its elements from `start` on."""
    flat = region_of_array(values)
    return Region(flat.place, flat.address - start * values.itemsize, region.shape, None, region.dtype, values)


async def _copy(pipeline: Pipeline, dst: Region, src: Region, start: int, stop: int) -> None:
    scratch = scratch_for(pipeline, scratch_per_element(pipeline, dst, src), stop - start)
    devices = [place for place in (dst.place, src.place) if not place.is_host]
    lease = await pipeline.lease(scratch, devices) if scratch else None
    try:
        mover = Mover(pipeline) if lease is None else Mover(pipeline, lease.address, lease.nbytes)
        await mover.elements(dst, src, start, stop)
        await mover.flush()
    finally:
        if lease is not None:
            staging.give_back(lease)
    counters.moved(src.place, dst.place, (stop - start) * src.dtype.itemsize)
