"""Make DLPack capsules.

NumPy makes each one, for an array of plain bits that it never reads, and its type and device are then
relabelled. So the deleter is NumPy's C function, and no Python callback has to outlive the interpreter.
"""

from typing import Any

import numpy as np

from asynctensor._devices.channels import current_streams
from asynctensor._devices.dlpack import BACKEND_NAMES, CPU_DEVICE, EXTENSION_DEVICE
from asynctensor._devices.place import Place
from asynctensor._devices.registry import backend_of
from asynctensor._engine.allocate import allocate
from asynctensor._engine.region import Region
from asynctensor._tensor.copying import fetch, order_after_current, settled, start_copy
from asynctensor._tensor.dlpack_import import TYPE_CODES, open_capsule, versioned_tensor

_IS_COPIED = 2
_FIRST_CODE_OF_1_1 = 7
_DEFAULT_STREAM, _NO_ORDERING = 0, -1


def dlpack_device(place: Place) -> tuple[int, int]:
    """Pinned memory counts as the CPU's, which every consumer takes."""
    if place.is_host:
        return CPU_DEVICE, 0
    return backend_of(place)._dlpack_type or EXTENSION_DEVICE, place.index


def export(
    region: Region,
    stream: int | None,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> Any:
    own_device = dlpack_device(region.place)
    device = own_device if dl_device is None else (int(dl_device[0]), int(dl_device[1]))
    versioned = max_version is not None and max_version[0] >= 1
    copied = bool(copy) or device != own_device
    if region.dtype.name not in TYPE_CODES:
        raise BufferError(f"DLPack has no type for {region.dtype.name}; view_dtype can give its bits")
    if device != own_device and (copy is False or device != (CPU_DEVICE, 0)):
        raise BufferError(f"the tensor is on {region.place}, and cannot be shared with DLPack device {device}")
    if device[0] != CPU_DEVICE and backend_of(region.place)._dlpack_type is None:
        raise BufferError(f"DLPack cannot describe memory on {region.place}; tensor_copy it to 'cpu' first")
    if region.readonly and not (versioned or copied):
        raise BufferError("the tensor is read-only, which only a versioned capsule can say; pass max_version=(1, 0)")
    _check_stream(stream, device, region.place)
    region = settled(region)
    if copied:
        region = fetch(region) if device[0] == CPU_DEVICE else _copy_on_device(region)
    if device[0] in BACKEND_NAMES and stream != _NO_ORDERING:
        order_after_current(region.place, stream or backend_of(region.place)._stream_number(_DEFAULT_STREAM))
    return capsule_of(region, versioned=versioned, copied=copied)


def _check_stream(stream: object, device: tuple[int, int], place: Place) -> None:
    if stream is None or stream == _NO_ORDERING:
        return
    if device[0] == CPU_DEVICE:
        raise ValueError(f"a tensor on the host takes stream=None, not {stream!r}")
    if device[0] not in BACKEND_NAMES:
        raise ValueError(f"a tensor on {place} is ready on the current stream, and takes stream=None, not {stream!r}")
    if not isinstance(stream, int) or stream < backend_of(place)._stream_number(_DEFAULT_STREAM):
        raise ValueError(f"stream is {stream!r}; DLPack wants a CUDA handle, 1 or 2 for a default stream, or -1")


def _copy_on_device(region: Region) -> Region:
    copied = allocate(region.place, region.shape, region.dtype, None, current_streams(region.place)[0])
    start_copy("the copy for DLPack", copied, region, kind="copy").result()
    return copied


def capsule_of(region: Region, *, versioned: bool, copied: bool = False) -> Any:
    carrier = region.array(np.dtype(np.complex128) if region.dtype.itemsize == 16 else region.dtype.bits)
    carrier.flags.writeable = not region.readonly
    capsule = carrier.__dlpack__(max_version=(1, 0) if versioned else None)
    tensor = open_capsule(capsule)[0]
    tensor.code = TYPE_CODES[region.dtype.name]
    tensor.device_type, tensor.device_id = dlpack_device(region.place)
    if not (region.nbytes or region.place.is_host):
        tensor.data = 0  # the empty carrier's is a host address
    elif not region.place.is_host:
        tensor.data = backend_of(region.place)._pointer_to(region.place.index, region.address)
    if versioned:
        managed = versioned_tensor(capsule)
        managed.flags |= _IS_COPIED if copied else 0
        managed.minor = max(managed.minor, int(tensor.code >= _FIRST_CODE_OF_1_1))
    return capsule
