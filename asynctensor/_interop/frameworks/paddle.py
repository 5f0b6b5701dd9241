"""Paddle's tensors, and the `DenseTensor` inside one, which carries the LoD."""

import sys
from collections.abc import Sequence

from asynctensor._devices.place import CPU, PINNED, Place
from asynctensor._devices.registry import usable_place
from asynctensor._engine.allocate import allocate
from asynctensor._engine.region import Region, Shape, host_place
from asynctensor._engine.regions import Regions
from asynctensor._errors import PlaceError
from asynctensor._interop.frameworks.base import Framework
from asynctensor._tensor.dlpack_export import capsule_of
from asynctensor._types import Array, PlaceLike, Stream
from asynctensor.layout._dtypes import DTYPES, DType
from asynctensor.layout._lod import Lod, checked_lod

# Most of Paddle reads uint16 as bfloat16, and has no kernels for the wider unsigned types.
_RESULT_TYPES = frozenset(
    "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128 "  # noqa: SIM905
    "float8_e4m3fn float8_e5m2".split()
)


def is_paddle_array(value: object) -> bool:
    # Not `import paddle`; and while another thread imports it, these names are still missing.
    tensor = getattr(sys.modules.get("paddle"), "Tensor", ())
    return isinstance(value, (tensor, getattr(sys.modules.get("paddle.base.libpaddle"), "DenseTensor", ())))


class PaddleArrays(Framework):
    """Read by pointer and Paddle's own dtype: its NumPy form shows bfloat16 as uint16, and DLPack refuses gradients."""

    name = module = "paddle"

    def describe(self, array: Array) -> Region:
        import paddle

        if isinstance(array, paddle.Tensor):
            if array.is_dist() or not array.is_dense():
                raise TypeError("a sparse or distributed Paddle tensor is not dense; pass its dense or local values")
            dense = array.get_tensor()
        else:
            dense = array
        shape = tuple(dense.shape())
        if not dense._is_initialized():
            if 0 not in shape:
                raise ValueError(f"a Paddle tensor of shape {shape} has no memory; it was cleared or never filled")
            return Region(CPU, 0, shape, None, _dtype_of(array.dtype if dense is not array else dense._dtype()))
        # A second holder of the allocation, as Paddle may point the caller's tensor at other memory.
        holder = paddle.base.core.DenseTensor()
        holder._share_data_with(dense)
        tensor = array if dense is not array else paddle.Tensor(value=holder, place=holder._place())
        dtype = _dtype_of(tensor.dtype)
        address = tensor.data_ptr()
        strides = tuple(each * dtype.itemsize for each in tensor.strides)
        return Region(_place_of(tensor.place, address), address, shape, strides, dtype, holder)

    def current_streams(self, place: Place) -> Sequence[Stream] | None:
        import paddle

        return [paddle.device.current_stream(f"gpu:{place.index}")] if place.kind == "cuda" else None

    def lod_all(self, arrays: list[Array]) -> list[Lod | None]:
        dense = [array.get_tensor() if hasattr(array, "get_tensor") else array for array in arrays]
        return [checked_lod(each.lod(), each.shape()) for each in dense]

    def will_write_all(self, arrays: list[Array]) -> None:
        for array in arrays:
            if hasattr(array, "_bump_inplace_version"):
                array._bump_inplace_version()

    def lives_on(self, place: Place) -> bool:
        return place is CPU

    def check_dtype(self, dtype: DType) -> None:
        if dtype.name not in _RESULT_TYPES:
            raise TypeError(f"Paddle cannot compute with {dtype.name}")

    def allocate(self, place: Place, shape: Shape, dtype: DType, order: Shape | None, stream: Stream) -> Region:
        return allocate(place, shape, dtype)  # C order, which every kernel of Paddle's takes

    def finish_all(self, regions: Regions, lods: list[Lod | None]) -> list[Array]:
        return list(map(self._finish, regions, lods))

    def _finish(self, region: Region, lod: Lod | None) -> Array:
        """Runs no operator of Paddle's, since those depend on the thread's mode and current device."""
        import paddle

        dense = paddle.base.core.from_dlpack(capsule_of(region, versioned=False))
        dense.set_lod([list(level) for level in lod or ()])
        return paddle.Tensor(value=dense, place=paddle.CPUPlace())


def _dtype_of(dtype: object) -> DType:
    name = str(dtype).removeprefix("paddle.")
    if name not in DTYPES:
        raise TypeError(f"Paddle's {name} is not supported")
    return DTYPES[name]


def _place_of(place: PlaceLike, address: int) -> Place:
    if place.is_cpu_place():
        return host_place(address)
    if place.is_cuda_pinned_place():
        return PINNED
    if place.is_gpu_place():
        return usable_place(Place("cuda", place.gpu_device_id()))
    raise PlaceError(f"Paddle's {place} is not the host or a CUDA device")
