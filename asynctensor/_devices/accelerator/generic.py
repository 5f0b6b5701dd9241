"""XPU and PrivateUse1 devices, through PyTorch's public, device-generic API.

A data pointer may be a handle there, and nothing public turns an address back into a tensor. So each storage is given
a range of made-up addresses, on which the engine does its arithmetic as usual.
"""

import itertools
import sys
import threading
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from asynctensor._devices.accelerator.base import TorchBackend
from asynctensor._devices.backend import NotAStream, device_errors
from asynctensor._devices.dlpack import EXTENSION_DEVICE, ONEAPI_DEVICE
from asynctensor._devices.staging import staging
from asynctensor._runtime.settings import PAGE
from asynctensor._types import Array, Stream

_RANGE = 1 << 40  # of one storage
_FIRST_RANGE = 1 << 22  # so the addresses lie beyond any of the host's, and still fit an int64
_PLAIN_ASCEND_FORMATS = (0, 1, 2, 30, 31)  # NCHW, NHWC, ND, NCDHW and NDHWC


class AcceleratorBackend(TorchBackend):
    _has_made_up_addresses = _lends_pinned_memory = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._dlpack_type = ONEAPI_DEVICE if name == "xpu" else EXTENSION_DEVICE
        self._lock = threading.RLock()  # a finalizer may start a transfer
        self._ranges: dict[int, int] = {}  # by the identity of a storage
        self._storages: dict[int, weakref.ref[Any]] = {}  # by range
        self._free_ranges: list[int] = []
        self._new_ranges = itertools.count(_FIRST_RANGE)
        self._device_in_use: int | None = None

    def _address_of(self, tensor: Array) -> int:
        ascend = sys.modules.get("torch_npu")
        if ascend is not None and (code := int(ascend.get_npu_format(tensor))) not in _PLAIN_ASCEND_FORMATS:
            raise ValueError(
                f"it is kept in a tiled format of Ascend's ({'FRACTAL_NZ' if code == 29 else f'number {code}'}), "
                "whose bytes its strides do not describe; pass torch_npu.npu_format_cast(tensor, 2), which is plain"
            )
        storage = tensor.untyped_storage()  # the same object for as long as any tensor has it
        with self._lock:
            number = self._ranges.get(id(storage))
            if number is None:
                number = self._free_ranges.pop() if self._free_ranges else next(self._new_ranges)
                self._ranges[id(storage)] = number
                self._storages[number] = weakref.ref(storage, partial(self._forget, id(storage)))
        return int(number * _RANGE + tensor.storage_offset() * tensor.itemsize)

    def _forget(self, identity: int, _: object) -> None:
        self._free_ranges.append(self._ranges.pop(identity))

    def _storage_at(self, device: int, address: int, nbytes: int) -> tuple[Any, int]:
        number, offset = divmod(address, _RANGE)
        storage = self._storages[number]()
        if storage is None or offset + nbytes > storage.nbytes():  # `set_` would quietly allocate it anew
            raise RuntimeError("a tensor's storage was freed or resized during the transfer")
        return storage, offset

    def _pointer_to(self, device: int, address: int) -> int:
        storage, offset = self._storage_at(device, address, 0)
        return int(storage.data_ptr() + offset)

    def _own(self, device: int, stream: Stream) -> Any:
        if not isinstance(stream, torch.Stream) or stream.device.type != self.name:
            raise NotAStream(f"{stream!r:.80} is not a stream of {self.name!r}; give a torch.Stream of that device")
        return stream

    def create_stream(self, device: int) -> Stream:
        if self._device_in_use is None:
            self._device_in_use = device
            staging.borrow_from(self)
        with self._on_device(device):
            return torch.Stream(torch.device(self.name, device))

    def current_streams(self, device: int) -> Sequence[Stream]:
        return [torch.accelerator.current_stream(device)]

    def _device_to_pin_with(self) -> int:
        return int(torch.accelerator.current_device_index()) if self._device_in_use is None else self._device_in_use

    def started_devices(self) -> Sequence[int]:
        return [self._device_to_pin_with()]

    def _lend_pinned_memory(self, nbytes: int) -> tuple[int, object]:
        """The API cannot pin memory of ours. It rounds sizes up to a power of two, so padding is the last resort."""
        with device_errors(self.name, f"pin {nbytes} bytes of host memory"), self._on_any_device():
            tensor = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
            if tensor.data_ptr() % PAGE:
                tensor = torch.empty(nbytes + PAGE, dtype=torch.uint8, device="cpu", pin_memory=True)
        return tensor.data_ptr() + -tensor.data_ptr() % PAGE, tensor
