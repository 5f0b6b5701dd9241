"""`flatten`: pack many arrays into a few buffers, after MindSpore's tensor fusion."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from asynctensor._devices.place import Place
from asynctensor._engine.allocate import allocate
from asynctensor._engine.launch import launch
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.plans.copy import copy_regions
from asynctensor._engine.region import Region
from asynctensor._engine.regions import Regions
from asynctensor._engine.streams import CallerStreams
from asynctensor._interop.capture import Captured, capture, label
from asynctensor._runtime.arguments import byte_count
from asynctensor._runtime.job import Job
from asynctensor._runtime.transfer import Transfer
from asynctensor._tensor.tensor import Tensor
from asynctensor._trees.walk import Branch, unflatten
from asynctensor._types import Tree
from asynctensor.layout._dtypes import DType


@dataclass
class _Buffer:
    place: Place
    dtype: DType
    size: int = 0
    starts: dict[int, int] = field(default_factory=dict)  # in elements, by the row of each array in it


def flatten(arrays: Tree, *, fusion_bytes: int | str = 0) -> Transfer[Any]:
    """Start to copy arrays into one buffer for each dtype and place, in order and without padding.

    Args:
        arrays: A list or a tree of arrays.
        fusion_bytes: The most bytes that a buffer may hold, after which another is begun. 0 means no limit.

    Returns:
        A transfer whose result is the same tree, made of ``Tensor`` objects. Each is a window onto its buffer, which is
        its ``base``.

    Raises:
        TypeError: ``arrays`` is not a tree of arrays, or ``fusion_bytes`` is neither a whole number nor text.
        ValueError: ``fusion_bytes`` is not a size such as ``"64MB"``, or one array alone is larger.

    Example:
        >>> weight, bias = await at.flatten([np.ones((2, 3)), np.ones(2)])
        >>> weight.base.shape
        (8,)
    """
    limit = byte_count("fusion_bytes", fusion_bytes, least=0)
    streams = CallerStreams()
    source = capture(arrays, streams, keep_types=True)
    if not source.leaves and not isinstance(source.skeleton, Branch):
        raise TypeError(f"flatten takes a list or tree of arrays, not a {type(arrays).__name__}")
    buffers = _plan(source, limit)
    for place in source.places:
        streams.add(place)
    job = Job[Any]("flatten", kind="flatten", total_bytes=source.regions.nbytes)
    work = partial(_pack, source, buffers, streams)
    events = streams.events()
    return launch(job, work, reads=source.take(), events=events, places=source.places)


def _plan(source: Captured, limit: int) -> list[_Buffer]:
    buffers: list[_Buffer] = []
    newest: dict[tuple[Place, DType], _Buffer] = {}
    for row, (name, region) in enumerate(zip(source.names, source.regions, strict=True)):
        if 0 < limit < region.nbytes:
            raise ValueError(f"{label(name)} has {region.nbytes} bytes, more than fusion_bytes={limit}")
        key = (region.place, region.dtype)
        buffer = newest.get(key)
        if buffer is None or 0 < limit < buffer.size * region.dtype.itemsize + region.nbytes:
            buffers.append(buffer := _Buffer(*key))
            newest[key] = buffer
        buffer.starts[row] = buffer.size
        buffer.size += region.size
    return buffers


async def _pack(source: Captured, buffers: list[_Buffer], streams: CallerStreams, pipeline: Pipeline) -> Any:
    windows: dict[int, Tensor] = {}
    targets: dict[int, Region] = {}
    for buffer in buffers:
        memory = allocate(buffer.place, (buffer.size,), buffer.dtype, None, streams.first(buffer.place))
        whole = Tensor._from_region(memory)
        for row, start in buffer.starts.items():
            shape = source.regions.shapes[row]
            windows[row] = whole._window(start, shape, source.lods[row])
            targets[row] = memory.viewed(memory.address + start * buffer.dtype.itemsize, shape, None)
    pipeline.events += streams.events((place, "") for place in source.places)
    await copy_regions(pipeline, Regions.of(targets.values()), source.regions.take(list(targets)))
    return unflatten(source.skeleton, windows)
