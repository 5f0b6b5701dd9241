"""PyTorch tensors."""

from collections.abc import Sequence
from typing import Any

from asynctensor._devices.backend import device_errors
from asynctensor._devices.memory import advise_huge_pages, array_at
from asynctensor._devices.place import CPU, PINNED, Place
from asynctensor._devices.registry import usable_place
from asynctensor._engine.caller import allocate
from asynctensor._engine.region import CONJ, NEG, Region, Shape, host_place
from asynctensor._interop.framework import Framework
from asynctensor.layout._dtypes import DTYPES, UINT8, DType
from asynctensor.layout._layout import default_strides, strides_for

_dtypes: dict[Any, DType] = {}


class TorchArrays(Framework):
    """A described region holds the storage too, since assigning to `tensor.data` would drop the storage."""

    name = module = "torch"

    def describe(self, array: Any) -> Region:
        import torch

        _check_dense(torch, array)
        dtype = _dtypes.get(array.dtype) or _dtypes.setdefault(array.dtype, _dtype_of(array))
        address, storage = array.data_ptr(), array.untyped_storage()
        if not array.is_cpu:
            place = usable_place(array.device)
        elif torch.cuda.is_initialized() and array.is_pinned():
            place = PINNED
        else:
            place = host_place(address)
        strides = None if array.is_contiguous() else tuple(each * dtype.itemsize for each in array.stride())
        flags = (CONJ if dtype.kind == "c" and array.is_conj() else 0) | (NEG if array.is_neg() else 0)
        region = Region(place, address, tuple(array.shape), strides, dtype, (array, storage), flags)
        needed = array.storage_offset() * dtype.itemsize + region.bounds()[1] - address
        if region.nbytes and needed > storage.nbytes():
            raise ValueError(
                f"it needs {needed} bytes, but its storage has {storage.nbytes()}; was that freed or resized?"
            )
        return region

    def current_streams(self, place: Place) -> Sequence[Any] | None:
        import torch

        return [torch.cuda.current_stream(place.index)] if place.kind == "cuda" else None

    def version(self, array: Any) -> int | None:
        # A view shares its counter with its base, so only a tensor that spans its storage can be judged.
        if array.is_inference() or array.nbytes != array.untyped_storage().nbytes():
            return None
        return int(array._version)

    def will_write(self, array: Any) -> None:
        import torch

        if not array.is_inference():
            torch.autograd.graph.increment_version(array)

    def lives_on(self, place: Place) -> bool:
        if place.kind != "cuda":
            return place.is_host
        import torch

        return bool(torch.cuda.is_available())

    def check_dtype(self, dtype: DType) -> None:
        import torch

        if not isinstance(getattr(torch, dtype.name, None), torch.dtype):
            raise TypeError(f"PyTorch has no dtype for {dtype.name}")

    def allocate(self, place: Place, shape: Shape, dtype: DType, order: Shape | None, stream: Any) -> Region:
        import torch

        kind = getattr(torch, dtype.name)
        strides = default_strides(shape) if order is None else strides_for(shape, order)
        if place is PINNED and 0 not in shape:
            memory = allocate(place, shape, dtype)
            flat = torch.from_numpy(array_at(memory.address, (memory.nbytes,), None, UINT8.numpy, memory.owner))
            tensor = torch.empty(0, dtype=kind, device="cpu").set_(flat.untyped_storage(), 0, shape, strides)
        elif place.is_host:
            tensor = torch.empty_strided(shape, strides, dtype=kind, device="cpu")
        else:
            with device_errors(place, f"allocate {dtype.name}{list(shape)}"), torch.cuda.stream(stream):
                tensor = torch.empty_strided(shape, strides, dtype=kind, device=str(place))
        byte_strides = None if order is None else tuple(each * dtype.itemsize for each in strides)
        region = Region(place, tensor.data_ptr(), shape, byte_strides, dtype, tensor)
        if place is CPU:
            advise_huge_pages(region.address, region.nbytes)
        return region


def _check_dense(torch: Any, tensor: Any) -> None:
    cls = type(tensor)
    if cls is not torch.Tensor and cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        if cls.__name__ == "DTensor":
            raise TypeError("a DTensor is spread over ranks; use asynctensor.integrations.dcp, or pass .to_local()")
        raise TypeError(f"a {cls.__name__} does not keep its values in memory of its own; pass a plain tensor")
    if tensor.is_meta:
        raise ValueError("a meta tensor has no data")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"a {'nested' if tensor.is_nested else tensor.layout} tensor is not dense; use .to_dense()")


def _dtype_of(tensor: Any) -> DType:
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise TypeError(f"torch.{name} is not supported; for a quantized tensor, pass .int_repr() or .dequantize()")
    return DTYPES[name]
