"""The `cuda` backend, on CuPy. A stream is a CuPy or PyTorch stream, a raw handle, or has `__cuda_stream__`."""

import math
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any, ClassVar

import numpy as np

from asynctensor._devices import cuda_kernels
from asynctensor._devices.backend import Backend, Direction, RowNumbers, StridedMemory
from asynctensor._devices.memory import array_at
from asynctensor._devices.pinned import PinnedMemory
from asynctensor._errors import DeviceError, PlaceError
from asynctensor._runtime.settings import KIB, MIB
from asynctensor._runtime.steps import running
from asynctensor.layout._dtypes import DTYPES
from asynctensor.layout._layout import extent

_PORTABLE_AND_MAPPED = 1 | 2
_PEER_ACCESS_ALREADY_ENABLED = 704
_FEWEST_ROWS_FOR_A_KERNEL = 8
_LARGEST_HOST_ROW_FOR_A_KERNEL = 256 * KIB  # above it, the copy engine is quicker and leaves the cores free
_BYTES_PER_BLOCK = MIB
_THREADS_PER_BLOCK = 256
_MOST_BLOCKS = 65535  # enough to fill any GPU; each thread loops over the rest
_INSTALL = "install the extra that matches the driver's CUDA version: asynctensor[cuda13] or asynctensor[cuda12]"


def stream_handle(stream: Any) -> int:
    if isinstance(stream, int):
        return stream
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if hasattr(stream, "cuda_stream"):
        return int(stream.cuda_stream)
    raise TypeError(f"{stream!r} is not a CUDA stream")


class on_device:
    """Selects a device, which is per thread. Selecting one also starts it, at the cost of its context's memory.

    So a thread of ours goes back only to a device that has been started, unless a user's code is running on it.
    """

    __slots__ = ("_device", "_previous", "_runtime")
    _started: ClassVar[set[int]] = set()

    def __init__(self, device: int) -> None:
        self._device = device
        self._runtime = sys.modules["cupy"].cuda.runtime

    def __enter__(self) -> None:
        self._previous = self._runtime.getDevice()
        self._runtime.setDevice(self._device)
        self._started.add(self._device)

    def __exit__(self, *exception: object) -> None:
        if self._previous != self._device and (
            self._previous in self._started
            or running.job is not None
            or not threading.current_thread().name.startswith("asynctensor-")
        ):
            self._runtime.setDevice(self._previous)


def cupy_stream(stream: Any) -> Any:
    own = sys.modules["cupy"].cuda.Stream
    return stream if isinstance(stream, own) else own.from_external(_Handle(stream_handle(stream), stream))


class CudaBackend(Backend):
    name = "cuda"

    def __init__(self) -> None:
        try:
            import cupy
        except ImportError as error:
            driver = "" if os.path.exists("/proc/driver/nvidia") else " No NVIDIA driver was found either."
            reason = "is not installed" if error.name == "cupy" else f"failed to import ({str(error).strip()})"
            raise PlaceError(
                f"the place 'cuda' needs CuPy, which {reason}; {_INSTALL}.{driver} 'sim:0' works without a GPU"
            ) from error
        self._cupy = cupy
        self._runtime = cupy.cuda.runtime
        try:
            self._count = int(self._runtime.getDeviceCount())
        except RuntimeError as error:
            raise PlaceError(
                f"the place 'cuda' needs an NVIDIA GPU and its driver, and CuPy found none ({error}). "
                f"Check nvidia-smi and CUDA_VISIBLE_DEVICES, and {_INSTALL}. 'sim:0' works without a GPU"
            ) from error
        self.last_device = 0  # pinning needs a device, and one not in use would gain a context of its own
        self._peers: dict[tuple[int, int], bool] = {}

    def device_count(self) -> int:
        return self._count

    def allocate(self, device: int, nbytes: int, stream: Any) -> tuple[int, object]:
        with on_device(device), cupy_stream(stream):
            memory = self._cupy.cuda.alloc(nbytes)
        return memory.ptr, memory

    def free_memory(self, device: int) -> tuple[int, int]:
        with on_device(device):
            free, total = self._runtime.memGetInfo()
            return free + self._cupy.get_default_memory_pool().free_bytes(), total

    def pin(self, device: int, address: int, nbytes: int) -> None:
        with on_device(device):
            self._runtime.hostRegister(address, nbytes, _PORTABLE_AND_MAPPED)

    def unpin(self, device: int, address: int, nbytes: int) -> None:
        with on_device(device):
            self._runtime.hostUnregister(address)

    def create_stream(self, device: int) -> Any:
        self.last_device = device
        with on_device(device):
            return self._cupy.cuda.Stream(non_blocking=True)

    def current_streams(self, device: int) -> Sequence[Any]:
        with on_device(device):
            streams = [self._cupy.cuda.get_current_stream()]
        torch = sys.modules.get("torch")
        if torch is not None and torch.cuda.is_initialized():
            streams.append(torch.cuda.current_stream(device))
        return streams

    @contextmanager
    def use_stream(self, device: int, stream: Any) -> Iterator[None]:
        with on_device(device), cupy_stream(stream), ExitStack() as stack:
            torch = sys.modules.get("torch")
            if torch is not None and torch.cuda.is_available():
                stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(stream_handle(stream), device=device)))
            yield

    def record_event(self, device: int, stream: Any) -> Any:
        handle = stream_handle(stream)
        with on_device(device):
            if self._runtime.streamIsCapturing(handle):
                raise DeviceError(
                    f"the current stream of cuda:{device} is capturing a graph, which cannot hold a transfer"
                )
            event = self._cupy.cuda.Event(block=True, disable_timing=True)  # blocking, so a waiter does not spin
            self._runtime.eventRecord(event.ptr, handle)
        return event

    def wait_event(self, device: int, stream: Any, event: Any) -> None:
        with on_device(device):
            self._runtime.streamWaitEvent(stream_handle(stream), event.ptr, 0)

    def synchronize_event(self, device: int, event: Any) -> None:
        with on_device(device):
            self._runtime.eventSynchronize(event.ptr)

    def copy(self, device: int, stream: Any, dst: int, src: int, nbytes: int, direction: Direction) -> None:
        with on_device(device):
            self._runtime.memcpyAsync(dst, src, nbytes, self._runtime.memcpyDefault, stream_handle(stream))

    def copy_many(self, device: int, stream: Any, rows: Sequence[tuple[int, int, int]], direction: Direction) -> object:
        batched, large = rows, []
        if direction != "local":
            large = [row for row in rows if row[2] > _LARGEST_HOST_ROW_FOR_A_KERNEL]
            batched = [row for row in rows if row[2] <= _LARGEST_HOST_ROW_FOR_A_KERNEL] if large else rows
        if len(batched) < _FEWEST_ROWS_FOR_A_KERNEL:
            return super().copy_many(device, stream, rows, direction)
        super().copy_many(device, stream, large, direction)
        columns = np.fromiter(chain.from_iterable(batched), np.uint64, 3 * len(batched)).reshape(-1, 3)
        blocks = cuda_kernels.split_rows(columns, _BYTES_PER_BLOCK)
        table = PinnedMemory(blocks.nbytes, self, device)  # the kernel reads it in place
        array_at(table.address, blocks.shape, None, blocks.dtype)[...] = blocks
        with on_device(device), cupy_stream(stream):
            cuda_kernels.copy_rows()((len(blocks),), (_THREADS_PER_BLOCK,), (np.uint64(table.address),))
        return table

    def gather_rows(self, device: int, stream: Any, dst: int, src: int, rows: RowNumbers, row_bytes: int) -> object:
        return self._move_rows(device, stream, dst, src, rows, row_bytes, scatter=False)

    def scatter_rows(self, device: int, stream: Any, dst: int, src: int, rows: RowNumbers, row_bytes: int) -> object:
        return self._move_rows(device, stream, dst, src, rows, row_bytes, scatter=True)

    def _move_rows(
        self, device: int, stream: Any, dst: int, src: int, rows: RowNumbers, row_bytes: int, *, scatter: bool
    ) -> object:
        word = math.gcd(dst, src, row_bytes, max(cuda_kernels.WORDS))
        words = len(rows) * row_bytes // word
        blocks = min(-(-words // _THREADS_PER_BLOCK), _MOST_BLOCKS)
        pinned = PinnedMemory(rows.nbytes, self, device)  # a copy from pageable memory would block this thread
        array_at(pinned.address, rows.shape, None, rows.dtype)[...] = rows
        with on_device(device), cupy_stream(stream):
            kernel, numbers = cuda_kernels.move_rows(word), self._cupy.cuda.alloc(rows.nbytes)
            self.copy(device, stream, numbers.ptr, pinned.address, rows.nbytes, "upload")
            arguments = map(np.uint64, (dst, src, numbers.ptr, words, row_bytes // word))
            kernel((blocks,), (_THREADS_PER_BLOCK,), (*arguments, np.int32(scatter)))
        return pinned, numbers

    def can_copy_strided(self, dst_dtype: str, src_dtype: str) -> bool:
        return dst_dtype in DTYPES if dst_dtype == src_dtype else (dst_dtype, src_dtype) in cuda_kernels.CASTS

    def copy_strided(
        self,
        device: int,
        stream: Any,
        dst: StridedMemory,
        src: StridedMemory,
        shape: tuple[int, ...],
        direction: Direction,
    ) -> None:
        dst_type, src_type, convert = cuda_kernels.converter(dst.dtype, src.dtype)
        # The pool gives a freed scratch block only to later work on this same stream, so it needs no keeping.
        with on_device(device), cupy_stream(stream):
            empty = self._cupy.empty
            source = empty(shape, src_type) if direction == "upload" else self._view(device, src, shape, src_type)
            target = empty(shape, dst_type) if direction == "download" else self._view(device, dst, shape, dst_type)
            if direction == "upload":
                self.copy(device, stream, source.data.ptr, src.address, source.nbytes, direction)
            convert(target, source)
            if direction == "download":
                self.copy(device, stream, dst.address, target.data.ptr, target.nbytes, direction)

    def _view(self, device: int, side: StridedMemory, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return device_array(device, side.address, shape, side.strides, dtype, owner=None)

    def can_copy_peer(self, dst_device: int, src_device: int) -> bool:
        pair = (dst_device, src_device)
        if pair not in self._peers:
            self._peers[pair] = self._enable_peer(*pair) and self._enable_peer(*pair[::-1])
        return self._peers[pair]

    def _enable_peer(self, device: int, peer: int) -> bool:
        if not self._runtime.deviceCanAccessPeer(device, peer):
            return False
        try:
            with on_device(device):
                self._runtime.deviceEnablePeerAccess(peer)
        except self._runtime.CUDARuntimeError as error:
            return bool(error.status == _PEER_ACCESS_ALREADY_ENABLED)
        return True

    def copy_peer(
        self, device: int, stream: Any, dst_device: int, dst: int, src_device: int, src: int, nbytes: int
    ) -> None:
        with on_device(device):
            self._runtime.memcpyPeerAsync(dst, dst_device, src, src_device, nbytes, stream_handle(stream))


class _Handle:
    def __init__(self, handle: int, owner: object) -> None:
        self._handle, self._owner = handle, owner

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


def device_array(
    device: int, address: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any], owner: object
) -> Any:
    """A CuPy view of device memory that keeps `owner` alive. `strides` are in bytes."""
    import cupy

    if 0 in shape:
        with on_device(device):
            return cupy.empty(shape, dtype)
    low, high = extent(shape, strides)
    memory = cupy.cuda.UnownedMemory(address + low, high - low - 1 + dtype.itemsize, owner, device_id=device)
    forward = cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides=tuple(map(abs, strides)))
    return forward[tuple(slice(None, None, -1 if stride < 0 else 1) for stride in strides)] if low else forward
