"""CuPy arrays."""

from collections.abc import Sequence
from typing import Any

from asynctensor._devices.context import current_streams
from asynctensor._devices.place import Place
from asynctensor._devices.registry import usable_place
from asynctensor._engine.caller import allocate
from asynctensor._engine.region import Region, Shape
from asynctensor._interop.framework import Framework
from asynctensor.layout._dtypes import DType, from_numpy


class CupyArrays(Framework):
    name = "cupy"  # no `module` to look for: a usable cuda place has imported it

    def describe(self, array: Any) -> Region:
        place = usable_place(array.device)
        return Region(place, array.data.ptr, array.shape, array.strides, from_numpy(array.dtype), array)

    def current_streams(self, place: Place) -> Sequence[Any]:
        return current_streams(place)[:1]

    def lives_on(self, place: Place) -> bool:
        return place.kind == "cuda"

    def check_dtype(self, dtype: DType) -> None:
        if not (dtype.in_numpy or dtype.name == "bfloat16"):
            raise TypeError(f"CuPy has no dtype for {dtype.name}")

    def allocate(self, place: Place, shape: Shape, dtype: DType, order: Shape | None, stream: Any) -> Region:
        import cupy

        region = allocate(place, shape, dtype, order, stream)
        with cupy.cuda.Device(place.index):  # the cuda backend's owner is a CuPy pointer, and None when empty
            region.owner = cupy.ndarray(shape, dtype.numpy, region.owner, strides=region.strides)
        return region
