"""PyTorch tensors."""

import math
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from itertools import compress, count, filterfalse
from operator import add, attrgetter, le, lt, methodcaller, mul, not_, or_
from types import ModuleType
from typing import Any

from asynctensor._devices.accelerator import has_started
from asynctensor._devices.backend import device_errors
from asynctensor._devices.memory import advise_huge_pages, array_at, join_huge_pages
from asynctensor._devices.pinned import PinnedMemory
from asynctensor._devices.place import CPU, PINNED, Place
from asynctensor._devices.registry import backend_of, frameworks_on, gpu_place, pinning_backend, usable_place
from asynctensor._engine.region import CONJ, NEG, Region, Shape, host_place, host_places
from asynctensor._engine.regions import Regions, distinct, sizes_of
from asynctensor._interop.frameworks.base import FindMoved, Framework, Orders
from asynctensor._runtime.settings import HUGE_PAGE, MIB
from asynctensor._types import Array, Stream
from asynctensor.layout._dtypes import DTYPES, UINT8, DType
from asynctensor.layout._layout import default_strides, strides_for

_MOST_PINNED_BY_TORCH = 1024 * MIB  # of one call's results

_dtypes: dict[Any, DType] = {}
_plain_types: set[type] = set()
_pinned_results: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by their ids


class TorchArrays(Framework):
    """A described region's owner is the storage, since assigning to `tensor.data` would drop the storage."""

    name = module = "torch"

    def describe(self, array: Array) -> Region:
        torch = sys.modules["torch"]
        if type(array) not in _plain_types:
            _check_type(torch, type(array))
        if array.layout is not torch.strided or array.is_nested:
            kind, advice = ("nested", "unbind") if array.is_nested else (array.layout, "to_dense")
            raise TypeError(f"a {kind} tensor is not dense; use .{advice}()")
        dtype = _dtypes.get(array.dtype) or _dtypes.setdefault(array.dtype, _dtype_of(array))
        address = array.data_ptr()
        storage = array.untyped_storage()
        itemsize = dtype.itemsize
        if array.is_cuda:
            place = gpu_place(array.get_device())
        elif array.is_cpu:
            place = PINNED if has_started(torch) and array.is_pinned() else host_place(address)
        elif array.is_meta:
            raise ValueError("a meta tensor has no data")
        else:
            place = usable_place(array.device)
            address = backend_of(place)._address_of(array) if address else 0
        strides = None if array.is_contiguous() else tuple([each * itemsize for each in array.stride()])
        flags = (CONJ if dtype.kind == "c" and array.is_conj() else 0) | (NEG if array.is_neg() else 0)
        region = Region(place, address, tuple(array.shape), strides, dtype, storage, flags)
        spanned = region.nbytes if strides is None else region.bounds()[1] - address
        needed = array.storage_offset() * itemsize + spanned
        if region.nbytes and needed > storage.nbytes():
            raise ValueError(
                f"it needs {needed} bytes, but its storage has {storage.nbytes()}; was that freed or resized?"
            )
        if region.nbytes and not address:
            raise ValueError("it has no memory of its own, as autograd's zero tensors have none; pass .clone()")
        return region

    def describe_all(self, arrays: list[Array]) -> tuple[Regions, Iterable[int]] | None:
        torch = sys.modules["torch"]
        tensor = torch.Tensor
        try:
            for kind in set(map(type, arrays)) - _plain_types:
                _check_type(torch, kind)
            addresses = list(map(tensor.data_ptr, arrays))
            storages = list(map(tensor.untyped_storage, arrays))
            shapes = list(map(tuple, map(attrgetter("shape"), arrays)))
            dtypes = list(map(_dtypes.__getitem__, map(attrgetter("dtype"), arrays)))
            sizes = list(map(attrgetter("nbytes"), arrays))
        except (TypeError, RuntimeError, KeyError):  # `describe` tells why, or learns the dtype
            return None
        if all(map(attrgetter("is_cpu"), arrays)):
            places = host_places(addresses)
            if has_started(torch):
                places = [PINNED if array.is_pinned() else place for array, place in zip(arrays, places, strict=True)]
        elif all(map(attrgetter("is_cuda"), arrays)):
            places = list(map(gpu_place, map(tensor.get_device, arrays)))
        else:
            return None
        offsets = list(map(tensor.storage_offset, arrays))
        ends = map(add, sizes, map(mul, offsets, map(attrgetter("itemsize"), dtypes))) if any(offsets) else sizes
        needed = [
            list(map(tensor.is_contiguous, arrays)),
            list(map(le, ends, map(torch.UntypedStorage.nbytes, storages))),
            addresses,
        ]
        barred = [list(map(tensor.is_neg, arrays))]
        if any(dtype.kind == "c" for dtype in distinct(dtypes)):
            barred.append(list(map(tensor.is_conj, arrays)))
        unusual = {row for column in needed if not all(column) for row in compress(count(), map(not_, column))}
        unusual.update(*(compress(count(), column) for column in barred if any(column)))
        return Regions(places, addresses, shapes, dtypes, sizes, storages), unusual

    def current_streams(self, place: Place) -> Sequence[Stream] | None:
        import torch  # noqa: F401

        return [backend_of(place).torch_stream(place.index)] if self.name in frameworks_on(place) else None

    def version_all(self, arrays: list[Array]) -> list[int | None]:
        try:
            return list(map(attrgetter("_version"), arrays))
        except RuntimeError:  # an inference tensor has none
            return [None if array.is_inference() else array._version for array in arrays]

    def owns_version(self, array: Array, nbytes: int) -> bool:
        return bool(nbytes == array.untyped_storage().nbytes())  # a view shares its counter with its base

    def is_untouched(self, array: Array) -> bool:
        return id(array) in _pinned_results and array._version == 0

    def find_moved(self, arrays: list[Array], regions: Regions) -> FindMoved:
        """`share_memory_` and `resize_` give a storage new memory, and free the old at once."""
        storages: list[Any] = regions.all_owners()
        kind = sys.modules["torch"].UntypedStorage
        sound = regions.addresses  # where they begin, unless they are views

        def find() -> int | None:
            nonlocal sound
            starts = list(map(kind.data_ptr, storages))
            if starts != sound:
                ends = list(map(add, starts, map(kind.nbytes, storages)))
                lows, highs = regions.addresses.copy(), list(map(add, regions.addresses, regions.sizes))
                for row, region in regions.irregular.items():
                    lows[row], highs[row] = region.bounds()
                outside = map(or_, map(lt, lows, starts), map(lt, ends, highs))
                for row in filter(regions.sizes.__getitem__, compress(count(), outside)):
                    if not backend_of(regions.places[row])._has_made_up_addresses:
                        return row
                sound = starts
            return None

        return find

    def will_write_all(self, arrays: list[Array]) -> None:
        increment = sys.modules["torch"].autograd.graph.increment_version
        try:
            increment(arrays)
        except (TypeError, RuntimeError):  # before PyTorch 2.5 it takes one, which must not be an inference tensor
            for array in filterfalse(methodcaller("is_inference"), arrays):
                increment(array)

    def lives_on(self, place: Place) -> bool:
        if place.is_host or self.name not in frameworks_on(place):
            return place.is_host
        import torch

        return bool(getattr(torch, place.kind).is_available())

    def check_dtype(self, dtype: DType) -> None:
        import torch

        if not isinstance(getattr(torch, dtype.name, None), torch.dtype):
            raise TypeError(f"PyTorch has no dtype for {dtype.name}")

    def allocate(self, place: Place, shape: Shape, dtype: DType, order: Shape | None, stream: Stream) -> Region:
        import torch

        if place is CPU and not torch.is_inference_mode_enabled():
            return _empty(torch, place, "cpu", shape, dtype, order)
        return self.allocate_all(place, [shape], [dtype], {0: order} if order else {}, stream)[0]

    def allocate_all(
        self, place: Place, shapes: list[Shape], dtypes: list[DType], orders: Orders, stream: Stream
    ) -> Regions:
        import torch

        device = torch.device("cpu") if place.is_host else torch.device(place.kind, place.index)
        with ExitStack() as stack:
            if torch.is_inference_mode_enabled():  # only small copies run on the caller's thread, and must not differ
                stack.enter_context(torch.inference_mode(False))
            if not place.is_host:
                stack.enter_context(device_errors(place, "allocate a tensor"))
                stack.enter_context(backend_of(place).use_torch_stream(place.index, stream))
            pins_itself = place is PINNED and _pins_itself(torch, sum(sizes_of(shapes, dtypes)), stack)
            if orders or place is PINNED:
                return Regions.of(
                    _empty(torch, place, device, shape, dtypes[row], orders.get(row), pins_itself)
                    for row, shape in enumerate(shapes)
                )
            # `empty_like` takes half the time of `empty`, so the first of each kind is the pattern for the rest.
            first_of_kind: dict[tuple[Shape, DType], int] = {}
            firsts = list(map(first_of_kind.setdefault, zip(shapes, dtypes, strict=True), count()))
            patterns = {}
            for (shape, dtype), row in first_of_kind.items():
                patterns[row] = torch.empty(shape, dtype=getattr(torch, dtype.name), device=device)
            empty_like = torch.empty_like
            tensors = [
                patterns[row] if row == first else empty_like(patterns[first]) for row, first in enumerate(firsts)
            ]
        addresses = list(map(_address_getter(torch, place), tensors))
        size_of_first = {row: math.prod(shape) * dtype.itemsize for (shape, dtype), row in first_of_kind.items()}
        sizes = list(map(size_of_first.__getitem__, firsts))
        if place is CPU and max(sizes, default=0) >= HUGE_PAGE:
            for address, size in zip(addresses, sizes, strict=True):
                advise_huge_pages(address, size)
            join_huge_pages(addresses, sizes)
        return Regions([place] * len(tensors), addresses, shapes, dtypes, sizes, tensors)


def _address_getter(torch: ModuleType, place: Place) -> Callable[[Array], int]:
    backend = backend_of(place)
    return backend._address_of if backend._has_made_up_addresses else torch.Tensor.data_ptr


def _pins_itself(torch: ModuleType, nbytes: int, stack: ExitStack) -> bool:
    """Whether pinned results come from PyTorch's own allocator. If so, this selects a device for it on `stack`.

    Only that allocator learns of each `.to(device, non_blocking=True)`, on whichever stream, and so when a dropped
    tensor may be used again. But it rounds sizes up to powers of two and never frees, so bulk results are ours.
    """
    backend = pinning_backend()
    if nbytes > _MOST_PINNED_BY_TORCH or backend is None or not getattr(torch, backend.name).is_available():
        return False
    stack.enter_context(device_errors(backend.name, f"pin {nbytes} bytes of host memory"))
    stack.enter_context(backend._on_any_device())
    if backend.name == "cuda":
        torch.cuda.init()  # or `describe` would not ask whether a tensor is pinned
    return True


def _empty(
    torch: ModuleType,
    place: Place,
    device: object,
    shape: Shape,
    dtype: DType,
    order: Shape | None,
    pins_itself: bool = False,
) -> Region:
    kind = getattr(torch, dtype.name)
    strides = default_strides(shape) if order is None else strides_for(shape, order)
    if place is PINNED and 0 not in shape and not pins_itself:
        nbytes = math.prod(shape) * dtype.itemsize
        memory = PinnedMemory(nbytes, pinning_backend(), use="once")
        flat = torch.from_numpy(array_at(memory.address, (nbytes,), None, UINT8.numpy, memory))
        tensor = torch.empty(0, dtype=kind, device=device).set_(flat.untyped_storage(), 0, shape, strides)
    else:
        tensor = torch.empty_strided(shape, strides, dtype=kind, device=device, pin_memory=pins_itself)
    byte_strides = None if order is None else tuple(each * dtype.itemsize for each in strides)
    region = Region(place, _address_getter(torch, place)(tensor), shape, byte_strides, dtype, tensor)
    if place is CPU:
        advise_huge_pages(region.address, region.nbytes)
    elif place is PINNED:
        _pinned_results[id(tensor)] = tensor
    return region


def _check_type(torch: ModuleType, cls: type[Array]) -> None:
    if cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        if cls.__name__ == "DTensor":
            raise TypeError("a DTensor is spread over ranks; use asynctensor.integrations.dcp, or pass .to_local()")
        raise TypeError(f"a {cls.__name__} does not keep its values in memory of its own; pass a plain tensor")
    _plain_types.add(cls)


def _dtype_of(tensor: Array) -> DType:
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise TypeError(f"torch.{name} is not supported; for a quantized tensor, pass .int_repr() or .dequantize()")
    return DTYPES[name]
