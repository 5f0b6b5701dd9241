"""Where a tensor's elements lie in its storage. Strides and offsets count elements, not bytes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol, TypeGuard, cast

import numpy as np

MAX_RANK = 64  # NumPy's limit


class Layout(NamedTuple):
    """Where a tensor's elements lie in its storage.

    Element ``(i, j, ...)`` lies at ``offset + i * strides[0] + j * strides[1] + ...``.

    Attributes:
        shape: The size of each dim.
        strides: How many elements lie between neighbours along each dim.
        offset: The position of the first element in the storage, in elements.

    Example:
        >>> at.layout.is_contiguous(at.layout.Layout((2, 3), (3, 1)))
        True
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0


# For the calculators: a named tuple's own constructor runs Python code, which is a tenth of what a view costs.
new_layout: Callable[[tuple[tuple[int, ...], tuple[int, ...], int]], Layout] = partial(tuple.__new__, Layout)


class Strided(Protocol):
    """A ``Layout``, a ``Tensor``, or anything else with a shape and strides."""

    @property
    def shape(self) -> Sequence[int]: ...

    @property
    def strides(self) -> Sequence[int]: ...


def is_laid_out(value: object) -> TypeGuard[Strided]:
    """Whether ``value`` is a ``Layout`` or a ``Tensor``, rather than a list of numbers."""
    # A NumPy array has a shape and strides too, but its strides count bytes, and it may itself hold a shape.
    return hasattr(value, "offset") and not isinstance(value, np.ndarray)  # a memmap has an offset


def shape_of(value: Sequence[int] | Strided) -> Sequence[int]:
    return value.shape if is_laid_out(value) else as_numbers(value)


def as_numbers(value: object) -> Sequence[int]:
    """For a shape, strides or a dim order. An array of data would give an answer about its elements."""
    rank = getattr(value, "ndim", 1)
    if rank != 1:
        raise TypeError(
            f"expected a list of integers, a Layout or a Tensor, not an array of rank {rank}; use as_tensor"
        )
    return cast("Sequence[int]", value)


def default_strides(shape: Sequence[int] | Strided) -> tuple[int, ...]:
    """Return the row-major strides of a shape. A size of 0 counts as 1, as in PyTorch, so no stride is 0.

    Args:
        shape: A shape, a ``Layout`` or a ``Tensor``.

    Raises:
        ValueError: A size is negative.

    Example:
        >>> at.layout.default_strides((2, 3, 4))
        (12, 4, 1)
    """
    if type(shape) is not tuple:
        shape = shape_of(shape)
    if len(shape) and min(shape) < 0:
        raise _no_strides(shape)
    return row_major_strides(shape)


def row_major_strides(shape: Sequence[int], step: int = 1) -> tuple[int, ...]:
    """Unchecked. `step` is the last stride: 1 to count elements, or an element's size to count bytes."""
    strides = []
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    strides.reverse()
    return tuple(strides)


def is_row_major(shape: Sequence[int], strides: Sequence[int], step: int = 1) -> bool:
    """Whether these are `row_major_strides`, wherever that matters."""
    dim = len(shape)
    while dim:
        dim -= 1
        if strides[dim] != step and shape[dim] != 1:
            return 0 in shape
        step *= shape[dim]
    return True


def dense_dim_order(shape: Sequence[int], strides: Sequence[int], step: int = 1) -> tuple[int, ...] | None:
    """The dims, outermost first, if the elements lie without gaps in an order other than C order."""
    if is_row_major(shape, strides, step):
        return None
    order = tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim]))
    if is_row_major([shape[dim] for dim in order], [strides[dim] for dim in order], step):
        return order
    return None


def is_contiguous(shape: Sequence[int] | Strided, strides: Sequence[int] | None = None) -> bool:
    """Return whether the elements lie in row-major order without gaps.

    Dims of size 1 and the offset never matter, and a shape without elements is contiguous.

    Args:
        shape: A shape, a ``Layout`` or a ``Tensor``.
        strides: The strides in elements. They are needed only with a plain shape.

    Raises:
        TypeError: A plain shape came without strides.
        ValueError: The shape and the strides differ in length.

    Example:
        >>> at.layout.is_contiguous((2, 3), (1, 2))
        False
    """
    if strides is None:
        if not is_laid_out(shape):
            raise TypeError(f"expected a shape and strides, a Layout or a Tensor, not a lone {type(shape).__name__}")
        strides = shape.strides
    sizes = shape_of(shape)
    if len(sizes) != len(strides):
        raise ValueError(f"shape {tuple(sizes)} has {len(sizes)} dims, but strides {tuple(strides)} has {len(strides)}")
    return is_row_major(sizes, strides)


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the elements fill one block that starts at the first of them, in any dim order."""
    order = sorted(range(len(shape)), key=strides.__getitem__, reverse=True)
    return is_row_major([shape[dim] for dim in order], [strides[dim] for dim in order])


def strides_for(shape: Sequence[int], dim_order: Sequence[int]) -> tuple[int, ...]:
    """Strides that leave no gaps, with the dims nested as ``dim_order`` lists them, outermost first."""
    if sorted(dim_order) != list(range(len(shape))):
        raise ValueError(
            f"dim order {tuple(dim_order)} must name each of the {len(shape)} dims of shape {tuple(shape)} once"
        )
    strides = [0] * len(shape)
    step = 1
    for dim in reversed(dim_order):
        if shape[dim] < 0:
            raise _no_strides(shape)
        strides[dim] = step
        step *= shape[dim] or 1
    return tuple(strides)


def extent(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """The lowest and one past the highest element offset, relative to the first element; (0, 0) when empty."""
    low, high = 0, 1
    for dim, size in enumerate(shape):
        if size == 0:
            return 0, 0
        reach = (size - 1) * strides[dim]
        if reach < 0:
            low += reach
        else:
            high += reach
    return low, high


def _no_strides(shape: Sequence[int]) -> ValueError:
    return ValueError(f"shape {tuple(shape)} has a negative (unknown) size, so it has no strides")
