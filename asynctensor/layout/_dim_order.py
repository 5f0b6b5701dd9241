"""Dim order: a tensor's dims listed by how they nest in memory, outermost first."""

import operator
from collections.abc import Iterable, Sequence
from itertools import pairwise
from numbers import Integral
from typing import Any

from asynctensor.layout._layout import MAX_RANK, Strided, as_numbers, is_laid_out

_CHANNELS_LAST = {4: (0, 2, 3, 1), 5: (0, 2, 3, 4, 1)}


def dim_order(strides: Sequence[int] | Strided) -> tuple[int, ...]:
    """Return the dims from the longest stride to the shortest. On a tie, the lower dim comes first.

    Ties can hide the order that the strides were made from, so a ``Tensor`` answers with the one it has stored.

    Args:
        strides: Strides, a ``Layout`` or a ``Tensor``.

    Example:
        >>> at.layout.dim_order((1, 12, 3))
        (1, 2, 0)
    """
    if is_laid_out(strides):
        stored: tuple[int, ...] | None = getattr(strides, "dim_order", None)
        return dim_order(strides.strides) if stored is None else stored
    lengths = [abs(stride) for stride in as_numbers(strides)]
    return tuple(sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True))


def is_valid_dim_order(order: Iterable[int]) -> bool:
    """Return whether ``order`` names each of the dims 0 to ``len(order) - 1`` once.

    Args:
        order: The dims, outermost first.

    Example:
        >>> at.layout.is_valid_dim_order((0, 2, 2))
        False
    """
    try:
        dims = sorted(map(operator.index, order))
    except TypeError:
        return False
    return len(dims) <= MAX_RANK and dims == list(range(len(dims)))


def is_channels_last(order: Sequence[int] | Strided) -> bool:
    """Return whether a dim order is ``(0, 2, 3, 1)`` or ``(0, 2, 3, 4, 1)``.

    Args:
        order: A dim order, or a ``Layout`` or ``Tensor``, which is judged by its strides.

    Example:
        >>> at.layout.is_channels_last((0, 2, 3, 1))
        True
    """
    if is_laid_out(order):
        wanted = _CHANNELS_LAST.get(len(order.shape))
        return wanted is not None and nests_in_order(order.shape, order.strides, wanted)
    return tuple(as_numbers(order)) in _CHANNELS_LAST.values()


def same_dim_order(*tensors: Any) -> bool:
    """Return whether all tensors have the default order, or all are channels-last.

    Fewer than two tensors always pass. Otherwise any other order fails, even if all share it. Ranks may differ, and
    dims of size 1 fit any order.

    Args:
        *tensors: Tensors, layouts or dim orders, one by one or as one list.

    Example:
        >>> at.layout.same_dim_order((0, 1), (0, 1, 2))
        True
    """
    if len(tensors) == 1 and isinstance(tensors[0], list | tuple) and not is_laid_out(tensors[0]):
        tensors = tuple(each for each in tensors[0] if not isinstance(each, Integral))  # or else it is one dim order
    return len(tensors) < 2 or all(map(_is_default, tensors)) or all(map(is_channels_last, tensors))


def _is_default(order: Sequence[int] | Strided) -> bool:
    if is_laid_out(order):
        return nests_in_order(order.shape, order.strides, range(len(order.shape)))
    return all(dim == position for position, dim in enumerate(as_numbers(order)))


def nests_in_order(shape: Sequence[int], strides: Sequence[int], order: Iterable[int]) -> bool:
    """Whether the strides never grow along ``order``, leaving out dims of size 1."""
    lengths = [abs(strides[dim]) for dim in order if shape[dim] != 1]
    return all(outer >= inner for outer, inner in pairwise(lengths))
