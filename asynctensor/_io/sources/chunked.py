"""Tensors that are stored as boxes in several files: whether those make a whole, and which hold a wanted part.

The row of such a tensor describes it as if it lay in C order at offset 0, so indexing needs to know nothing of boxes.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from operator import mul
from typing import NamedTuple

import numpy as np

from asynctensor._engine.region import IN_FILE, Region, Shape, index_boxes
from asynctensor._formats.table import Chunked, Detail, StoredBox
from asynctensor._io.sources.catalog import flags_of
from asynctensor.layout._dtypes import DType
from asynctensor.layout._layout import row_major_strides


class Overlap(NamedTuple):
    """The elements of a wanted part that one box holds."""

    box: StoredBox
    corner: Shape  # of the first, within the box
    steps: list[tuple[int, int]]  # for each dim of `target`: a dim of the box, and the step along it
    target: Region

    def stored(self, dtype: DType, offset: int, detail: Detail | None) -> Region:
        """How they lie in the file, given how the box does."""
        detail = detail or Detail()
        units = [each * dtype.itemsize for each in detail.strides or row_major_strides(self.box.shape)]
        address = offset + sum(map(mul, self.corner, units))
        strides = tuple(units[d] * by for d, by in self.steps)
        return Region(IN_FILE, address, self.target.shape, strides, dtype, flags=flags_of(detail, dtype))


def chunked(shape: Shape, boxes: Sequence[StoredBox]) -> Chunked:
    """Sort the boxes along the first dim that is split, so that a part's are found by bisection."""
    for dim in range(len(shape)):
        if len({box.corner[dim] for box in boxes}) > 1:
            ordered = sorted(boxes, key=lambda box: box.corner[dim])
            return Chunked(shape, ordered, dim, max(box.shape[dim] for box in boxes))
    return Chunked(shape, boxes)


def _boxes_near(tensor: Chunked, low: int, high: int) -> Sequence[StoredBox]:
    """At least those that hold an index from `low` to `high` of the dim that they are sorted along."""

    def start_of(box: StoredBox) -> int:
        return box.corner[tensor.dim]

    first = bisect_right(tensor.boxes, low - tensor.longest, key=start_of)
    return tensor.boxes[first : bisect_right(tensor.boxes, high, key=start_of)]


def overlaps(tensor: Chunked, wanted: Region, target: Region) -> Iterator[Overlap]:
    """`wanted` is a flat range of the tensor's elements, or what a basic index makes of it."""
    if not wanted.nbytes:
        return
    units = row_major_strides(tensor.shape)
    itemsize = wanted.dtype.itemsize
    first = wanted.address // itemsize
    if len(wanted.shape) != 1 or wanted.strides is not None or not tensor.shape:
        yield from _overlaps(tensor, first, [each // itemsize for each in wanted.byte_strides], target)
        return
    [stride] = target.byte_strides
    for corner, shape in index_boxes(tensor.shape, first, first + wanted.size):
        start = sum(map(mul, corner, units))
        own = units[len(corner) - 1 :]
        part = target.viewed(target.address + (start - first) * stride, shape, tuple(unit * stride for unit in own))
        yield from _overlaps(tensor, start, own, part)


def _overlaps(tensor: Chunked, first: int, strides: Sequence[int], target: Region) -> Iterator[Overlap]:
    units = row_major_strides(tensor.shape)
    origin = [first // unit % size for unit, size in zip(units, tensor.shape, strict=True)]
    walks: dict[int, tuple[int, int, int]] = {}  # by dim of the tensor: the count, the step and the target's stride
    for count, stride, theirs in zip(target.shape, strides, target.byte_strides, strict=True):
        if count > 1:  # so the step is shorter than its dim, and than the unit of any dim before it
            dim = next(dim for dim, unit in enumerate(units) if unit <= abs(stride))
            walks[dim] = count, stride // units[dim], theirs
    steps = [(dim, step) for dim, (_, step, _) in walks.items()]
    target_strides = tuple(theirs for _, _, theirs in walks.values())
    boxes = tensor.boxes
    if tensor.longest:
        count, step, _ = walks.get(tensor.dim, (1, 1, 0))
        ends = (origin[tensor.dim], origin[tensor.dim] + (count - 1) * step)
        boxes = _boxes_near(tensor, min(ends), max(ends))
    for box in boxes:
        corner = []
        counts = []
        address = target.address
        for dim, (start, low, size) in enumerate(zip(origin, box.corner, box.shape, strict=True)):
            count, step, theirs = walks.get(dim, (1, 1, 0))
            near, far = (low, low + size - 1) if step > 0 else (low + size - 1, low)
            begin, end = max(0, -((start - near) // step)), min(count, (far - start) // step + 1)
            if begin >= end:
                break
            corner.append(start + begin * step - low)
            counts.append(end - begin)
            address += begin * theirs
        else:
            part = target.viewed(address, tuple(counts[dim] for dim in walks), target_strides)
            yield Overlap(box, tuple(corner), steps, part)


def is_tiled(shape: Shape, boxes: Sequence[StoredBox]) -> bool:
    """Whether each element lies in exactly one of `boxes`, none of which is empty."""
    if any(not len(box.corner) == len(box.shape) == len(shape) for box in boxes):
        return False
    if sum(math.prod(box.shape) for box in boxes) != math.prod(shape):
        return False
    spans = [sorted({(box.corner[d], box.corner[d] + box.shape[d]) for box in boxes}) for d in range(len(shape))]
    if any(end > size for size, own in zip(shape, spans, strict=True) for _, end in own):
        return False
    if all(a[1] <= b[0] for own in spans for a, b in pairwise(own)):  # cells of one grid, as nearly always
        return len({box.corner for box in boxes}) == len(boxes)
    lows = np.array([box.corner for box in boxes])
    highs = lows + np.array([box.shape for box in boxes])
    return not any(((lows[:at] < highs[at]) & (lows[at] < highs[:at])).all(1).any() for at in range(1, len(boxes)))
