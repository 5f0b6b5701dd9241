"""Read a DLPack capsule's description of its memory. The capsule, left unconsumed, is that memory's owner."""

import ctypes
from typing import Any

from asynctensor._devices.context import current_streams
from asynctensor._devices.cuda import stream_handle
from asynctensor._devices.place import PINNED, Place
from asynctensor._devices.registry import usable_place
from asynctensor._engine.region import Region, host_place
from asynctensor._errors import PlaceError
from asynctensor.layout._dtypes import DTYPES

CPU_DEVICE, CUDA_DEVICE, CUDA_HOST_DEVICE, CUDA_MANAGED_DEVICE = 1, 2, 3, 13
READ_ONLY = 1

# By DLPack's (code, bits).
TYPE_NAMES = {
    **{(0, bits): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
    **{(5, bits): f"complex{bits}" for bits in (32, 64, 128)},
    (4, 16): "bfloat16",
    (6, 8): "bool",
    **{
        (code, 8): f"float8_{variant}"
        for code, variant in enumerate(
            ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"), start=7
        )
    },
}


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def open_capsule(capsule: Any) -> tuple[DLTensor, int]:
    """The tensor inside, which is valid while the capsule lives, and its flags."""
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return DLTensor.from_address(_capsule_pointer(capsule, name)), 0
    if name != b"dltensor_versioned":
        raise ValueError(f"the capsule is named {name!r}: it is not DLPack, or has been used already")
    managed = DLManagedTensorVersioned.from_address(_capsule_pointer(capsule, name))
    if managed.major != 1:
        raise ValueError(f"the capsule is of DLPack {managed.major}.{managed.minor}, and only 1.x is known")
    return managed.tensor, managed.flags


def region_of_producer(producer: Any) -> Region:
    """A CUDA producer orders the current stream after its own work."""
    device_type, device_id = producer.__dlpack_device__()
    options = {}
    if device_type in (CUDA_DEVICE, CUDA_MANAGED_DEVICE):
        stream = current_streams(usable_place(Place("cuda", device_id)))[0]
        options["stream"] = stream_handle(stream) or 1  # DLPack calls the default stream 1
    try:
        capsule = producer.__dlpack__(max_version=(1, 1), **options)
    except TypeError:  # from before versioned capsules
        capsule = producer.__dlpack__(**options)
    return region_of_capsule(capsule)


def region_of_capsule(capsule: Any) -> Region:
    tensor, flags = open_capsule(capsule)
    name = TYPE_NAMES.get((tensor.code, tensor.bits))
    if name is None or tensor.lanes != 1:
        raise TypeError(f"DLPack type code {tensor.code} of {tensor.bits} bits and {tensor.lanes} lanes is unknown")
    dtype, address = DTYPES[name], tensor.data + tensor.byte_offset
    if tensor.device_type in (CUDA_DEVICE, CUDA_MANAGED_DEVICE):
        place = usable_place(Place("cuda", tensor.device_id))
    elif tensor.device_type in (CPU_DEVICE, CUDA_HOST_DEVICE):
        place = PINNED if tensor.device_type == CUDA_HOST_DEVICE else host_place(address)
    else:
        raise PlaceError(f"the array is on DLPack device type {tensor.device_type}, which is not the host or CUDA")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(each * dtype.itemsize for each in tensor.strides[: tensor.ndim]) if tensor.strides else None
    return Region(place, address, shape, strides, dtype, capsule, readonly=bool(flags & READ_ONLY))
