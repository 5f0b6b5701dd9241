"""Host arrays that grow without being copied, and whose spare capacity costs no memory."""

import math
import mmap
from contextlib import suppress
from typing import Any

import numpy as np
import numpy.typing as npt

from asynctensor._runtime.settings import HUGE_PAGE, round_up


class GrowingArray:
    """`array` is replaced by `reserve`. Its elements are undefined until they are written."""

    def __init__(self, dtype: npt.DTypeLike, row_shape: tuple[int, ...] = ()) -> None:
        self.array: npt.NDArray[Any] = np.empty((0, *row_shape), dtype)
        self._mapping: mmap.mmap | None = None

    def reserve(self, count: int) -> None:
        held = len(self.array)
        row_shape = self.array.shape[1:]
        dtype = self.array.dtype
        if count <= held:
            return
        count = max(count, held + held // 2)
        row_bytes = math.prod(row_shape) * dtype.itemsize
        if count * row_bytes < HUGE_PAGE:
            grown = np.empty((count, *row_shape), dtype)
            mapping = None
        else:
            nbytes = round_up(count * row_bytes, HUGE_PAGE)
            if self._remap(nbytes):
                return
            mapping = _map(nbytes)
            grown = _rows_in(mapping, dtype, row_shape)
        grown[:held] = self.array
        self.array = grown
        self._mapping = mapping

    def _remap(self, nbytes: int) -> bool:
        """Have the system move the pages. It declines where it has no such call, or while a view of them lives."""
        if self._mapping is None:
            return False
        row_shape = self.array.shape[1:]
        dtype = self.array.dtype
        del self.array
        with suppress(BufferError, OSError, OverflowError, SystemError):
            self._mapping.resize(nbytes)
        self.array = _rows_in(self._mapping, dtype, row_shape)
        return len(self._mapping) == nbytes


def _map(nbytes: int) -> mmap.mmap:
    try:
        mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"a MapTensor could not get {nbytes} bytes of host memory: {error}") from None
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)  # reads at random would otherwise miss the TLB every time
    return mapping


def _rows_in(mapping: mmap.mmap, dtype: np.dtype[Any], row_shape: tuple[int, ...]) -> npt.NDArray[Any]:
    width = math.prod(row_shape)
    count = len(mapping) // (width * dtype.itemsize)
    return np.frombuffer(mapping, dtype, count * width).reshape(count, *row_shape)
