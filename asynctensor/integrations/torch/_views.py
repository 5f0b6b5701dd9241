"""Tensors move as the bytes that they span, and are then viewed again. That keeps strides, and what views share."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import torch

from asynctensor.layout._layout import extent

_ALIGNMENT = 256  # kept by a move, since libraries choose their kernels, and so their rounding, by it


class View(NamedTuple):
    """How a tensor lies in its storage."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int  # in bytes
    is_conj: bool
    is_neg: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        start = tensor.storage_offset() * tensor.itemsize
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), start, tensor.is_conj(), tensor.is_neg())

    @property
    def stop(self) -> int:
        _, elements = extent(self.shape, self.strides)
        return int(self.start + elements * self.dtype.itemsize)

    def over(self, data: torch.Tensor, span: range) -> torch.Tensor:
        """The tensor again, over `data`, which holds the bytes that were at `span` in its storage."""
        offset = max(0, data.storage_offset() + self.start - span.start) // self.dtype.itemsize
        tensor = data.new_empty(0, dtype=self.dtype).set_(data.untyped_storage(), offset, self.shape, self.strides)
        if self.is_conj:
            tensor = tensor.conj()
        if self.is_neg:
            tensor = torch._neg_view(tensor)
        return tensor


def span_of(views: Iterable[View]) -> range:
    """The bytes of one storage that hold all these views."""
    views = [view for view in views if 0 not in view.shape]
    start = min((view.start for view in views), default=0)
    stop = max((view.stop for view in views), default=0)
    return range(start - start % _ALIGNMENT, stop)


def bytes_at(tensor: torch.Tensor, span: range) -> torch.Tensor:
    """A view of these bytes of the tensor's storage."""
    flat = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return flat.set_(tensor.untyped_storage(), span.start, (len(span),), (1,))
