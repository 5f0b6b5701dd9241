"""The `cuda` backend on PyTorch alone: for NVIDIA's GPUs without CuPy, and for AMD's, which ROCm also calls `cuda`.

Addresses are real here, so the memory of other libraries works too.
"""

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch

from asynctensor._devices.accelerator.base import TorchBackend
from asynctensor._devices.backend import EventHandle
from asynctensor._devices.cuda.selection import relax_capture_mode, relaxed_capture_mode
from asynctensor._devices.cuda.streams import LEGACY, device_of, portable, spare_or_new, stream_handle, torch_stream
from asynctensor._devices.dlpack import CUDA_DEVICE, ROCM_DEVICE
from asynctensor._types import Stream

_PORTABLE = 1
_NON_BLOCKING = 1


@cache
def _runtime() -> ctypes.CDLL:
    """A name is looked up in a library's dependencies too, so this finds the very runtime that PyTorch uses."""
    return ctypes.CDLL(torch._C.__file__)


class TorchCudaBackend(TorchBackend):
    def __init__(self) -> None:
        super().__init__("cuda")
        self._is_rocm = bool(torch.version.hip)
        self._dlpack_type = ROCM_DEVICE if self._is_rocm else CUDA_DEVICE
        self._spare_streams: defaultdict[int, list[int]] = defaultdict(list)  # by device

    def _storage_at(self, device: int, address: int, nbytes: int) -> tuple[Any, int]:
        return torch._C._construct_storage_from_data_pointer(address, torch.device("cuda", device), nbytes), 0

    def _own(self, device: int, stream: Stream) -> Any:
        return torch_stream(device_of(stream, device), stream)

    def _check_stream(self, stream: Stream) -> None:
        stream_handle(stream)

    def _on_device(self, device: int) -> AbstractContextManager[object]:
        torch.cuda.init()  # or the selection would do nothing, and the driver might refuse the next call
        if not self._is_rocm:
            relax_capture_mode()
        return super()._on_device(device)

    def create_stream(self, device: int) -> Stream:
        """Not `torch.cuda.Stream()`, which deals from a pool of 32: a later stream of the user's would be this one."""
        spares = self._spare_streams[device]
        with self._on_device(device):
            handle = spare_or_new(spares, self._new_stream)
            stream = torch.cuda.ExternalStream(handle, device)
        weakref.finalize(stream, spares.append, handle).atexit = False
        return stream

    def _new_stream(self) -> int:
        """PyTorch wraps only the call that makes a blocking stream, so this asks the runtime that it has loaded."""
        create = getattr(_runtime(), "hipStreamCreateWithFlags", None) or _runtime().cudaStreamCreateWithFlags
        handle = ctypes.c_void_p()
        torch.cuda.check_error(create(ctypes.byref(handle), _NON_BLOCKING))
        return handle.value or 0

    def current_streams(self, device: int) -> Sequence[Stream]:
        return [portable(torch.cuda.current_stream(device))]

    def _record(self, stream: Any) -> EventHandle:
        # The generic event spins while it waits, and starts the current GPU of the thread that drops it.
        return stream.record_event(torch.cuda.Event(blocking=True))

    def _device_to_pin_with(self) -> int:
        return next(iter(self.started_devices()), int(torch.cuda.current_device()))

    def started_devices(self) -> Sequence[int]:
        return list(filter(torch._C._cuda_hasPrimaryContext, range(self.device_count())))

    def _beside_captures(self) -> AbstractContextManager[object]:
        return nullcontext() if self._is_rocm else relaxed_capture_mode()

    def pin(self, device: int, address: int, nbytes: int) -> None:
        with self._on_device(device):
            status = torch.cuda.cudart().cudaHostRegister(address, nbytes, _PORTABLE)
            if int(status):
                with suppress(RuntimeError):  # PyTorch would blame this thread's next kernel for the error
                    torch.ones(1, device="cuda")
            torch.cuda.check_error(status)

    def unpin(self, device: int, address: int, nbytes: int) -> None:
        with self._on_device(device):
            torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(address))

    def _device_of_pointer(self, address: int) -> int | None:
        interface = {"version": 2, "shape": (1,), "typestr": "|u1", "data": (address, False)}
        with self._on_any_device(), suppress(RuntimeError):
            return int(torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface)).get_device())
        return None

    def _stream_number(self, stream: Stream) -> int:
        return stream_handle(stream) or (0 if self._is_rocm else LEGACY)

    def describe(self) -> str:
        if self._is_rocm:
            return f"{super().describe()} on ROCm"
        return (
            f"{super().describe()}. CuPy would add one launch for many small tensors, casts on the GPU, direct "
            "copies between GPUs, and CuPy and JAX results"
        )
