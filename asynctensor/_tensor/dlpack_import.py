"""Take over the memory that a DLPack capsule describes."""

import ctypes
import threading

from asynctensor._devices.channels import current_streams
from asynctensor._devices.dlpack import BACKEND_NAMES, CPU_DEVICE, PINNED_DEVICES
from asynctensor._devices.place import PINNED, Place
from asynctensor._devices.registry import backend_of, usable_place
from asynctensor._engine.region import Region, host_place
from asynctensor._errors import PlaceError
from asynctensor._runtime.fork import after_fork, keep_forever
from asynctensor._types import Array
from asynctensor.layout._dims import check_rank, checked_shape
from asynctensor.layout._dtypes import DTYPES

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
TYPE_CODES = {name: code for (code, _), name in TYPE_NAMES.items()}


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


class DLManagedTensor(ctypes.Structure):
    _fields_ = (("tensor", DLTensor), ("manager_ctx", ctypes.c_void_p), ("deleter", ctypes.c_void_p))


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
_rename_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_SetName", ctypes.pythonapi)
)
_Deleter = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)

_LEGACY, _VERSIONED = b"dltensor", b"dltensor_versioned"
_USED_NAMES = {_LEGACY: b"used_dltensor", _VERSIONED: b"used_dltensor_versioned"}
keep_forever(_USED_NAMES)  # a capsule points at its name, and may outlive this module
_consuming = threading.RLock()


@after_fork
def _discard_lock() -> None:
    global _consuming
    _consuming = threading.RLock()


class _Consumed:
    """Owns what a capsule held, and calls the producer's deleter when it is dropped."""

    def __init__(self, managed: DLManagedTensor | DLManagedTensorVersioned) -> None:
        self._address = ctypes.addressof(managed)
        self._deleter = _Deleter(managed.deleter) if managed.deleter else None

    def __del__(self) -> None:
        if self._deleter is not None:
            self._deleter(self._address)


def is_capsule(value: object) -> bool:
    return type(value).__name__ == "PyCapsule"


def versioned_tensor(capsule: object) -> DLManagedTensorVersioned:
    return DLManagedTensorVersioned.from_address(_capsule_pointer(capsule, _VERSIONED))


def _managed_tensor(capsule: object) -> DLManagedTensor | DLManagedTensorVersioned:
    if not is_capsule(capsule):
        raise TypeError(f"expected a DLPack capsule, not a {type(capsule).__name__}")
    name = _capsule_name(capsule)
    if name == _LEGACY:
        return DLManagedTensor.from_address(_capsule_pointer(capsule, name))
    if name in _USED_NAMES.values():
        raise ValueError("the DLPack capsule has been used already, and each can be used only once")
    if name != _VERSIONED:
        raise ValueError(f"the capsule is named {name!r}, so it is not DLPack")
    managed = versioned_tensor(capsule)
    if managed.major != 1:
        raise ValueError(f"the capsule is of DLPack {managed.major}.{managed.minor}, and only 1.x is known")
    return managed


def open_capsule(capsule: object) -> tuple[DLTensor, int]:
    """The tensor inside, which is valid while the capsule lives, and its flags. The capsule stays unused."""
    managed = _managed_tensor(capsule)
    return managed.tensor, getattr(managed, "flags", 0)


def region_of_producer(producer: Array) -> Region:
    """A producer on a GPU orders the current stream after its own work."""
    device_type, device_id = producer.__dlpack_device__() if hasattr(producer, "__dlpack_device__") else (None, 0)
    options = {}
    if device_type in BACKEND_NAMES:
        place = usable_place(Place(BACKEND_NAMES[device_type], device_id))
        options["stream"] = backend_of(place)._stream_number(current_streams(place)[0])
    try:
        capsule = producer.__dlpack__(max_version=(1, 1), **options)
    except TypeError:  # from before versioned capsules
        capsule = producer.__dlpack__(**options)
    return region_of_capsule(capsule)


def region_of_capsule(capsule: object) -> Region:
    """Uses the capsule up, unless it raises."""
    with _consuming:
        region = _describe(*open_capsule(capsule))
        managed = _managed_tensor(capsule)
        _rename_capsule(capsule, _USED_NAMES[_capsule_name(capsule)])
        region.owner = _Consumed(managed)
    return region


def _describe(tensor: DLTensor, flags: int) -> Region:
    name = TYPE_NAMES.get((tensor.code, tensor.bits))
    if name is None or tensor.lanes != 1:
        raise TypeError(f"DLPack type code {tensor.code} of {tensor.bits} bits and {tensor.lanes} lanes is unknown")
    dtype, address = DTYPES[name], tensor.data + tensor.byte_offset
    if tensor.device_type in BACKEND_NAMES:
        place = usable_place(Place(BACKEND_NAMES[tensor.device_type], tensor.device_id))
    elif tensor.device_type in (CPU_DEVICE, *PINNED_DEVICES):
        place = PINNED if tensor.device_type in PINNED_DEVICES else host_place(address)
    else:
        raise PlaceError(
            f"the array is on DLPack device type {tensor.device_type}, which is not the host, CUDA or ROCm; "
            "if PyTorch has that device, pass torch.from_dlpack(array)"
        )
    check_rank(tensor.ndim)
    shape = checked_shape(tensor.shape[: tensor.ndim])
    if not tensor.data and 0 not in shape:
        raise ValueError(f"the DLPack capsule gives a null pointer for shape {shape}")
    strides = tuple(each * dtype.itemsize for each in tensor.strides[: tensor.ndim]) if tensor.strides else None
    return Region(place, address, shape, strides, dtype, readonly=bool(flags & READ_ONLY))
