"""Whether two tensors on any places have the same values, in bounded memory."""

import numpy as np

from asynctensor._devices.memory import address_of
from asynctensor._devices.place import CPU
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.plans.copy import copy_regions
from asynctensor._engine.region import Region, boxes
from asynctensor._engine.regions import Regions
from asynctensor._runtime.job import Job
from asynctensor.layout._dtypes import DType

_PIECES_AT_ONCE = 4


def uncounted(pipeline: Pipeline, nbytes: int) -> Pipeline:
    """A pipeline that follows the same events, for moving `nbytes` that are no progress of the job."""
    return Pipeline(
        Job[None](pipeline.job.label, kind=pipeline.job.kind, total_bytes=nbytes),
        pipeline.events,
        context=pipeline.context,
    )


async def have_same_values(pipeline: Pipeline, first: Region, second: Region, dtype: DType) -> bool:
    """Whether both, which have one shape, would leave the same bytes in an array of `dtype`."""
    copying = uncounted(pipeline, first.nbytes + second.nbytes)
    step = max(1, _PIECES_AT_ONCE * pipeline.piece_bytes // dtype.itemsize)
    for start in range(0, first.size, step):
        pipeline.raise_if_halted()
        stop = min(first.size, start + step)
        ours = await _elements(copying, first, start, stop, dtype)
        theirs = await _elements(copying, second, start, stop, dtype)
        if not np.array_equal(ours, theirs):
            return False
    return True


async def _elements(pipeline: Pipeline, source: Region, start: int, stop: int, dtype: DType) -> np.ndarray:
    """The bytes of a range of the elements, counted in C order, on the host."""
    data = np.empty((stop - start) * dtype.itemsize, np.uint8)
    whole = Region(CPU, address_of(data) - start * dtype.itemsize, source.shape, None, dtype, data)
    targets, sources = zip(*boxes(whole, source, start, stop), strict=True)
    await copy_regions(pipeline, Regions.of(targets), Regions.of(sources))
    return data
