"""CuPy arrays."""

from collections.abc import Sequence

from asynctensor._devices.backend import device_errors
from asynctensor._devices.cuda import on_stream, portable
from asynctensor._devices.place import Place
from asynctensor._devices.registry import frameworks_on, gpu_place
from asynctensor._engine.allocate import unallocated
from asynctensor._engine.region import Region, Shape
from asynctensor._engine.regions import Regions
from asynctensor._interop.frameworks.base import Framework, Orders
from asynctensor._types import Array, Stream
from asynctensor.layout._dtypes import DType, from_numpy


class CupyArrays(Framework):
    name = "cupy"  # no `module` to look for: a usable cuda place has imported it

    def describe(self, array: Array) -> Region:
        memory = array.data
        strides = None if array.flags.c_contiguous else array.strides
        return Region(gpu_place(memory.device_id), memory.ptr, array.shape, strides, from_numpy(array.dtype), array)

    def current_streams(self, place: Place) -> Sequence[Stream]:
        import cupy

        return [portable(cupy.cuda.get_current_stream(place.index))]

    def lives_on(self, place: Place) -> bool:
        return self.name in frameworks_on(place)

    def check_dtype(self, dtype: DType) -> None:
        if not (dtype.in_numpy or dtype.name == "bfloat16"):
            raise TypeError(f"CuPy has no dtype for {dtype.name}")

    def allocate_all(
        self, place: Place, shapes: list[Shape], dtypes: list[DType], orders: Orders, stream: Stream
    ) -> Regions:
        import cupy

        regions = [unallocated(place, shape, dtypes[row], orders.get(row)) for row, shape in enumerate(shapes)]
        with device_errors(place, "allocate an array"), on_stream(place.index, stream):
            for region in regions:
                memory = cupy.cuda.alloc(region.nbytes)
                region.address = memory.ptr
                region.owner = cupy.ndarray(region.shape, region.dtype.numpy, memory, strides=region.strides)
        return Regions.of(regions)
