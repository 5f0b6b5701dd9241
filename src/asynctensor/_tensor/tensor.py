"""`Tensor`: a typed, strided view of memory on any place."""

import math
from typing import Any, final

import numpy as np
import numpy.typing as npt

from asynctensor._devices.place import Place
from asynctensor._devices.registry import usable_place
from asynctensor._engine.caller import CallerStreams, allocate
from asynctensor._engine.region import Region, Shape
from asynctensor._errors import PlaceError
from asynctensor.layout._dims import checked_shape
from asynctensor.layout._dtypes import DType, as_dtype
from asynctensor.layout._lod import Lod


@final
class Tensor:
    def __init__(self, region: Region, lod: Lod | None = None) -> None:
        self._memory = region
        self._lod = lod

    @property
    def shape(self) -> Shape:
        return self._memory.shape

    @property
    def strides(self) -> Shape:
        return tuple(stride // self._dtype.itemsize for stride in self._memory.byte_strides)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype.numpy

    @property
    def place(self) -> Place:
        return self._memory.place

    @property
    def lod(self) -> Lod | None:
        return self._lod

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self._dtype.itemsize

    def numpy(self) -> npt.NDArray[Any]:
        if not self.place.is_host:
            raise PlaceError(f"this tensor is on {self.place}; await tensor_copy(t, 'cpu') to bring it to the host")
        return self._memory.array()

    # What the verbs need of a tensor.

    @staticmethod
    def _from_region(region: Region, lod: Lod | None = None) -> "Tensor":
        return Tensor(region, lod)

    @property
    def _dtype(self) -> DType:
        return self._memory.dtype

    def _region(self) -> Region:
        """Its memory as it is bound now. The region keeps that memory alive."""
        return self._memory

    def _resize_problem(self, shape: Shape) -> str | None:
        """Why a copy of this shape cannot go here, if it cannot."""
        return None

    def _resize_for_copy(self, shape: Shape, order: Shape | None) -> None:
        """Take the shape and dim order of a copy that will overwrite every element."""
        self._memory = _allocate_now(self.place, shape, self._dtype, order)

    def _set_lod(self, lod: Lod | None) -> None:
        self._lod = lod


def empty(shape: Any, dtype: Any, place: Any = "cpu", *, dim_order: Shape | None = None) -> Tensor:
    return Tensor(_allocate_now(usable_place(place), checked_shape(shape), as_dtype(dtype), dim_order))


def _allocate_now(place: Place, shape: Shape, dtype: DType, order: Shape | None) -> Region:
    streams = CallerStreams()
    streams.add(place)
    return allocate(place, shape, dtype, order, streams.first(place))
