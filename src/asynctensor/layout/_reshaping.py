"""Views of the same elements in the same row-major order, under another shape."""

from collections.abc import Iterable
from math import prod

from asynctensor.layout._dims import as_ints, check_rank, checked_shape, wrap_dim
from asynctensor.layout._layout import MAX_RANK, Layout, default_strides


def reshape(layout: Layout, shape: int | Iterable[int]) -> Layout | None:
    """The elements under ``shape``, in which one -1 is inferred; None if only a copy could have that shape."""
    old_shape, old_strides, offset = layout
    count = prod(old_shape)
    shape = as_ints(shape, "a shape")
    if prod(shape) != count or len(shape) > MAX_RANK or (shape and min(shape) < 0):
        shape = _inferred(shape, old_shape, count)
    if count == 0:
        return layout if shape == old_shape else Layout(checked_shape(shape), default_strides(shape), offset)

    # From the innermost dim outwards, each new dim is cut from a run of `left` evenly spaced positions, `step`
    # apart. A run that the new size does not divide must go on into the next old dim without a jump.
    strides: tuple[int, ...] = ()
    dim = len(old_shape)
    left = step = 1
    for size in shape[::-1]:
        while left % size:
            dim -= 1
            if old_shape[dim] != 1:
                if left == 1:
                    step = old_strides[dim]
                elif old_strides[dim] != step * left:
                    return None
                left *= old_shape[dim]
        strides += (step,)
        step *= size
        left //= size
    return Layout(shape, strides[::-1], offset)


def view(layout: Layout, shape: int | Iterable[int]) -> Layout:
    """As ``reshape``, but a shape that needs a copy is a ``ValueError``."""
    reshaped = reshape(layout, shape)
    if reshaped is None:
        raise ValueError(
            f"shape {layout.shape} with strides {layout.strides} cannot be viewed as {shape}; "
            "make a contiguous copy with tensor_copy first"
        )
    return reshaped


def expand_dims(layout: Layout, dim: int) -> Layout:
    """A new dim of size 1, at position ``dim`` of the result."""
    shape, strides, offset = layout
    rank = len(shape)
    dim = wrap_dim(dim, rank + 1)
    check_rank(rank + 1)
    # Any stride would do; this one sorts the new dim just outside its neighbour in the dim order.
    stride = strides[dim] * (shape[dim] or 1) if dim < rank else 1
    return Layout((*shape[:dim], 1, *shape[dim:]), (*strides[:dim], stride, *strides[dim:]), offset)


def squeeze(layout: Layout, dim: int | Iterable[int] | None = None) -> Layout:
    """Without the dims of size 1: all of them, or those named. A named dim of another size stays."""
    shape, strides, offset = layout
    rank = len(shape)
    if dim is None:
        kept = [each for each in range(rank) if shape[each] != 1]
    else:
        dims = (dim,) if type(dim) is int else as_ints(dim, "dims")
        named = [wrap_dim(each, rank, allow_scalar=True) for each in dims] or range(rank)
        kept = [each for each in range(rank) if shape[each] != 1 or each not in named]
    return Layout(tuple([shape[each] for each in kept]), tuple([strides[each] for each in kept]), offset)


def _inferred(shape: tuple[int, ...], old_shape: tuple[int, ...], count: int) -> tuple[int, ...]:
    """``shape`` with its -1 filled in so that it holds ``count`` elements."""
    check_rank(len(shape))
    unknown = None
    for dim, size in enumerate(shape):
        if size < 0:
            if size != -1 or unknown is not None:
                raise ValueError(f"shape {shape} may have one -1 and no other negative size")
            unknown = dim
    if unknown is not None:
        known = -prod(shape)
        if known and count % known == 0:
            sizes = list(shape)
            sizes[unknown] = count // known
            return tuple(sizes)
        if known == count == 0:
            raise ValueError(f"the -1 in shape {shape} could be any size, since shape {old_shape} has 0 elements")
    raise ValueError(f"shape {shape} cannot hold exactly the {count} elements of shape {old_shape}")
