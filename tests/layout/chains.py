"""Hypothesis strategies for chains of views, each with a NumPy twin that says what it should give.

A step names a ``Tensor`` method, which is also the name of its calculator, so one chain drives all three::

    chain.on_numpy(array); chain.on_layout(layout); chain.on_tensor(tensor)
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from math import prod

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

from asynctensor.layout import Layout, default_strides
from asynctensor.layout._registry import apply_view


def seeded(examples):
    """Settings under which a property test draws the same examples on every run, however slow the machine."""
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


@dataclass(frozen=True)
class Step:
    name: str
    args: tuple
    twin: Callable = field(repr=False)
    piece: int | None = None  # which result to go on with, where there are several

    def pick(self, result):
        return result if self.piece is None else result[self.piece]


@dataclass(frozen=True)
class Chain:
    """Views to take one after another of a contiguous tensor of ``shape``. None of them changes the dtype."""

    shape: tuple[int, ...]
    steps: tuple[Step, ...]

    def base(self, dtype="int64"):
        """A contiguous array whose elements are their own offsets."""
        return np.arange(prod(self.shape)).astype(dtype).reshape(self.shape)

    def on_numpy(self, array):
        for step in self.steps:
            array = step.pick(step.twin(array))
        return array

    def on_layout(self, layout=None):
        layout = layout or Layout(self.shape, default_strides(self.shape))
        for step in self.steps:
            layout = step.pick(apply_view(step.name, layout, *step.args))
        return layout

    def on_tensor(self, tensor):
        for step in self.steps:
            tensor = step.pick(getattr(tensor, step.name)(*step.args))
        return tensor


def through(layout, storage):
    """The NumPy view of ``storage`` that ``layout`` describes. NumPy refuses one that is out of bounds."""
    size = storage.itemsize
    strides = [stride * size for stride in layout.strides]
    return np.ndarray(layout.shape, storage.dtype, storage, layout.offset * size, strides)


def shapes(min_rank=0, max_rank=4):
    # Zeros and ones are the edge cases, but too many of them would leave nothing to compare.
    sizes = st.sampled_from([*[4, 3, 2, 6, 5, 1] * 4, 0])
    ranks = [rank for rank in range(max_rank, min_rank - 1, -1) for _ in range(rank + 1)]
    return st.sampled_from(ranks).flatmap(lambda rank: st.tuples(*[sizes] * rank))


def dims(rank):
    return st.integers(-rank, rank - 1)


@st.composite
def regroupings(draw, shape):
    """Another shape with as many elements, at times with a -1."""
    if 0 in shape:
        return tuple(draw(st.permutations([0, *draw(shapes(max_rank=2))])))
    sizes = []
    left = prod(shape)
    for _ in range(draw(st.integers(0, 3))):
        sizes.append(draw(st.sampled_from([size for size in range(1, left + 1) if left % size == 0])))
        left //= sizes[-1]
    if left > 1 or draw(st.booleans()):
        sizes.append(left)
    if sizes and draw(st.booleans()):
        sizes[draw(dims(len(sizes)))] = -1
    return tuple(sizes)


def reshaped_view(array, shape):
    """NumPy's reshape, or None where it would copy."""
    try:
        return array.reshape(shape, copy=False)
    except ValueError:
        return None


def _along(array, dim, item):
    # The trailing ellipsis makes NumPy give a view of rank 0 rather than a scalar.
    return array[(slice(None),) * (dim % array.ndim) + (item, ...)]


def _index(draw, array):
    key = draw(basic_indices(array.shape, allow_newaxis=True, max_dims=array.ndim + 2))
    items = key if isinstance(key, tuple) else (key,)
    twin_key = items if ... in items else (*items, ...)
    return Step("__getitem__", (key,), lambda x: x[twin_key])


def _stride(draw, array):
    """Slices that keep most elements, which arbitrary indices seldom do."""
    key = tuple(slice(None, None, draw(st.sampled_from([1, -1, 2, -2]))) for _ in array.shape)
    return Step("__getitem__", (key,), lambda x: x[(*key, ...)])


def _reshape(draw, array):
    shape = draw(regroupings(array.shape))
    if reshaped_view(array, shape) is None:
        shape = array.shape
    return Step(draw(st.sampled_from(["view", "reshape"])), (shape,), lambda x: x.reshape(shape))


def _permute(draw, array):
    order = tuple(dim - array.ndim * draw(st.booleans()) for dim in draw(st.permutations(range(array.ndim))))
    return Step("permute", (order,), lambda x: x.transpose(order))


def _broadcast_to(draw, array):
    grown = tuple(draw(st.integers(1, 2)) if size == 1 else size for size in array.shape)
    shape = draw(shapes(max_rank=1)) + grown
    return Step("broadcast_to", (shape,), lambda x: np.broadcast_to(x, shape))


def _expand_dims(draw, array):
    dim = draw(dims(array.ndim + 1))
    return Step("expand_dims", (dim,), lambda x: np.expand_dims(x, dim))


def _squeeze(draw, array):
    dim = draw(st.none() | dims(array.ndim)) if array.ndim else None
    return Step("squeeze", (dim,), lambda x: x.squeeze(dim) if dim is None or x.shape[dim] == 1 else x)


def _transpose(draw, array):
    a, b = draw(dims(array.ndim)), draw(dims(array.ndim))
    return Step("transpose", (a, b), lambda x: x.swapaxes(a, b))


def _narrow(draw, array):
    dim = draw(dims(array.ndim))
    size = array.shape[dim]
    length = size - draw(st.integers(0, size))
    start = draw(st.integers(0, size - length))
    given = start - size if start < size and draw(st.booleans()) else start
    return Step("narrow", (dim, given, length), lambda x: _along(x, dim, slice(start, start + length)))


def _split(draw, array):
    dim = draw(dims(array.ndim))
    total = array.shape[dim]
    if draw(st.booleans()):
        sizes = draw(st.integers(1, total + 1))
        cuts = list(range(sizes, total, sizes))
    else:
        first = draw(st.integers(0, total))
        second = draw(st.integers(0, total - first))
        sizes = [first, second, total - first - second]
        cuts = list(accumulate(sizes[:2]))
    return Step("split", (sizes, dim), lambda x: np.split(x, cuts, dim), draw(st.integers(0, len(cuts))))


def _chunk(draw, array):
    dim, count = draw(dims(array.ndim)), draw(st.integers(1, 4))
    total = array.shape[dim]
    size = -(-total // count)
    cuts = list(range(size, total, size)) if total else [0] * (count - 1)
    return Step("chunk", (count, dim), lambda x: np.split(x, cuts, dim), draw(st.integers(0, len(cuts))))


def _select(draw, array):
    dim = draw(dims(array.ndim))
    position = draw(dims(array.shape[dim]))
    return Step("select", (dim, position), lambda x: _along(x, dim, position))


def _unstack(draw, array):
    dim = draw(dims(array.ndim))
    size = array.shape[dim]
    piece = draw(st.integers(0, size - 1))
    return Step("unstack", (dim,), lambda x: [_along(x, dim, position) for position in range(size)], piece)


def _diagonal(draw, array):
    a, b = draw(st.permutations(range(array.ndim)))[:2]
    offset = draw(st.integers(-2, 2))
    return Step("diagonal", (offset, a, b), lambda x: x.diagonal(offset, a, b))


@st.composite
def steps(draw, array):
    """One view that ``array`` allows."""
    makers = [_stride, _permute, _reshape, _index, _broadcast_to, _expand_dims, _squeeze]
    if array.ndim > 0:
        makers += [_transpose, _narrow, _split, _chunk]
    if array.ndim > 0 and array.size > 0:
        makers += [_select, _unstack]
    if array.ndim > 1:
        makers.append(_diagonal)
    return draw(st.sampled_from(makers))(draw, array)


@st.composite
def chains(draw, max_steps=5):
    shape = draw(shapes())
    array = np.empty(shape, np.int8)
    taken = []
    for _ in range(draw(st.integers(1, max_steps))):
        step = draw(steps(array))
        array = step.pick(step.twin(array))
        taken.append(step)
    return Chain(shape, tuple(taken))
