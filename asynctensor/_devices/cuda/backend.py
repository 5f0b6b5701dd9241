"""The `cuda` backend on CuPy.

Streams and events are never destroyed, only used again. Destroying one would start the GPU that is current on
whichever thread dropped it, and PyTorch's allocator may wait on a stream long after its context is gone.
"""

import math
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import numpy.typing as npt

from asynctensor._devices.backend import Backend, Direction, EventHandle, RowNumbers, SamplePoints, StridedMemory
from asynctensor._devices.cuda import kernels
from asynctensor._devices.cuda.selection import on_device, relaxed_capture_mode, started_device, started_devices
from asynctensor._devices.cuda.streams import (
    LEGACY,
    borrowed,
    device_of,
    on_stream,
    on_torch_stream,
    portable,
    spare_or_new,
    stream_handle,
    torch_stream,
)
from asynctensor._devices.dlpack import CUDA_DEVICE
from asynctensor._devices.memory import array_at
from asynctensor._devices.pinned import PinnedMemory
from asynctensor._errors import DeviceError, LimitError
from asynctensor._runtime.settings import KIB, MIB
from asynctensor._runtime.threads import unbounded
from asynctensor._trees.walk import flatten
from asynctensor._types import Stream, Tree
from asynctensor.layout._dtypes import DTYPES
from asynctensor.layout._layout import extent

_PORTABLE_AND_MAPPED = 1 | 2
_PEER_ACCESS_ALREADY_ENABLED = 704
_FEWEST_ROWS_FOR_A_KERNEL = 8
_LARGEST_HOST_ROW_FOR_A_KERNEL = 256 * KIB  # above it, the copy engine is quicker and leaves the cores free
_BYTES_PER_BLOCK = MIB
_THREADS_PER_BLOCK = 256
_MOST_BLOCKS = 65535  # enough to fill any GPU; each thread loops over the rest
_CAN_USE_HOST_POINTERS = 91  # cudaDevAttrCanUseHostPointerForRegisteredMem, which is 0 under WSL2
_LEFT_TO_OTHERS = 64 * MIB  # of a device's free memory, which scratch never takes; arbitrary
_DEVICE_MEMORY, _MANAGED_MEMORY = 2, 3


class _Event:
    """Lends an event from `spares`. Recording it anew does not disturb the streams that were told to wait for it."""

    __slots__ = ("_event", "_spares", "ptr")

    def __init__(self, event: Any, spares: list[Any]) -> None:
        self._event, self._spares, self.ptr = event, spares, event.ptr

    def __del__(self) -> None:
        self._spares.append(self._event)


class CudaBackend(Backend):
    name = "cuda"
    frameworks = ("cupy", "torch", "jax")
    survives_fork = False
    _dlpack_type = CUDA_DEVICE

    def __init__(self) -> None:
        import cupy

        self._cupy = cupy
        self._runtime = cupy.cuda.runtime
        self._count = int(self._runtime.getDeviceCount())
        self._spare_events: defaultdict[int, list[Any]] = defaultdict(list)  # by device
        self._spare_streams: defaultdict[int, list[Any]] = defaultdict(list)
        self._scratch: dict[int, tuple[int, Any]] = {}  # by the handle of each stream of ours: a size and its memory
        # Not the program's allocator, which may hand out memory that its queued kernels still use.
        self._scratch_pool = cupy.cuda.MemoryPool()
        self._takes_host_pointers: dict[int, bool] = {}
        self._peers: dict[tuple[int, int], bool] = {}

    def device_count(self) -> int:
        return self._count

    def allocate(self, device: int, nbytes: int, stream: Stream) -> tuple[int, object]:
        with on_stream(device, stream):
            memory = self._cupy.cuda.alloc(nbytes)
        return memory.ptr, memory

    def free_memory(self, device: int) -> tuple[int, int]:
        with on_device(device):
            free, total = self._runtime.memGetInfo()
            return free + self._cupy.get_default_memory_pool().free_bytes(), total

    def _device_to_pin_with(self) -> int:
        return started_device()

    def _on_any_device(self) -> on_device:
        return on_device(started_device())

    def started_devices(self) -> Sequence[int]:
        return started_devices()

    def is_idle(self, device: int, stream: Stream) -> bool:
        handle = stream_handle(stream)
        with on_device(device), relaxed_capture_mode():
            return bool(self._runtime.streamIsCapturing(handle)) or not self._runtime.streamQuery(handle)

    def has_passed(self, device: int, event: EventHandle) -> bool:
        with on_device(device), relaxed_capture_mode():
            return not self._runtime.eventQuery(event.ptr)

    def _beside_captures(self) -> relaxed_capture_mode:
        return relaxed_capture_mode()

    def describe(self) -> str:
        return f"CuPy {self._cupy.__version__}"

    def _device_of_pointer(self, address: int) -> int | None:
        with self._on_any_device():
            attributes = self._runtime.pointerGetAttributes(address)
        return attributes.device if attributes.type in (_DEVICE_MEMORY, _MANAGED_MEMORY) else None

    def pin(self, device: int, address: int, nbytes: int) -> None:
        with on_device(device):
            self._runtime.hostRegister(address, nbytes, _PORTABLE_AND_MAPPED)

    def unpin(self, device: int, address: int, nbytes: int) -> None:
        with on_device(device):
            self._runtime.hostUnregister(address)

    def create_stream(self, device: int) -> Stream:
        with on_device(device):
            own = spare_or_new(self._spare_streams[device], partial(self._cupy.cuda.Stream, non_blocking=True))
        stream = borrowed(own.ptr, own)
        stream.device_id = device
        self._scratch[own.ptr] = (0, None)
        weakref.finalize(stream, self._take_back, device, own).atexit = False
        return stream

    def _take_back(self, device: int, stream: Stream) -> None:
        del self._scratch[stream.ptr]
        self._spare_streams[device].append(stream)

    def _check_stream(self, stream: Stream) -> None:
        stream_handle(stream)

    def _stream_number(self, stream: Stream) -> int:
        return stream_handle(stream) or LEGACY

    def torch_stream(self, device: int) -> Stream:
        return portable(sys.modules["torch"].cuda.current_stream(device))

    def use_torch_stream(self, device: int, stream: Stream) -> AbstractContextManager[object]:
        return on_torch_stream(device, stream)

    def current_streams(self, device: int) -> Sequence[Any]:
        streams = [self._cupy.cuda.get_current_stream(device)]
        torch = sys.modules.get("torch")
        if torch is not None and torch.cuda.is_initialized():
            streams.append(torch.cuda.current_stream(device))
        return list(map(portable, streams))

    @contextmanager
    def use_stream(self, device: int, stream: Stream) -> Iterator[None]:
        with on_stream(device, stream), ExitStack() as stack:
            torch = sys.modules.get("torch")
            if torch is not None and torch.cuda.is_available():
                stack.enter_context(on_torch_stream(device, stream))
            yield

    def share_arrays(self, device: int, tree: Tree, stream: Stream, users: Sequence[Stream]) -> None:
        kinds = (self._cupy.ndarray, getattr(sys.modules.get("torch"), "Tensor", ()))
        arrays = []
        with suppress(LimitError):  # a function may return anything, even what contains itself
            arrays = flatten(tree, lambda node: isinstance(node, kinds), keep_types=True).leaves
        for array in arrays:
            if isinstance(array, self._cupy.ndarray):  # its pool has nothing like `record_stream`
                owner = array if array.base is None else array.base
                release = partial(self._release_after, device, owner.data, stream, users)
                weakref.finalize(owner, unbounded.submit, release).atexit = False
            elif array.is_cuda and array.get_device() == device:
                with suppress(NotImplementedError):  # a sparse tensor
                    for user in users:
                        array.record_stream(torch_stream(device, user))

    def _release_after(self, device: int, memory: object, stream: Stream, users: Sequence[Stream]) -> None:
        """`memory` goes back to the pool of `stream` when this returns."""
        for user in users:
            with suppress(DeviceError):  # it is capturing, and so had ended its earlier work
                self.wait_event(device, stream, self.record_event(device, user))

    def record_event(self, device: int, stream: Stream) -> EventHandle:
        handle, spares = stream_handle(stream), self._spare_events[device]
        with on_device(device):
            if self._runtime.streamIsCapturing(handle):
                raise DeviceError(
                    f"the current stream of cuda:{device} is capturing a graph, which cannot hold a transfer"
                )
            new = partial(self._cupy.cuda.Event, block=True, disable_timing=True)  # blocking, so a waiter does not spin
            event = _Event(spare_or_new(spares, new), spares)
            self._runtime.eventRecord(event.ptr, handle)
        return event

    def wait_event(self, device: int, stream: Stream, event: EventHandle) -> None:
        with on_device(device_of(stream, device)):
            self._runtime.streamWaitEvent(stream_handle(stream), event.ptr, 0)

    def synchronize_event(self, device: int, event: EventHandle) -> None:
        with on_device(device):
            self._runtime.eventSynchronize(event.ptr)

    def copy(self, device: int, stream: Stream, dst: int, src: int, nbytes: int, direction: Direction) -> None:
        with on_device(device):
            self._runtime.memcpyAsync(dst, src, nbytes, self._runtime.memcpyDefault, stream_handle(stream))

    def copy_many(
        self, device: int, stream: Stream, rows: Sequence[tuple[int, int, int]], direction: Direction
    ) -> object:
        batched, large = rows, []
        if direction != "local":
            large = [row for row in rows if row[2] > _LARGEST_HOST_ROW_FOR_A_KERNEL]
            batched = [row for row in rows if row[2] <= _LARGEST_HOST_ROW_FOR_A_KERNEL] if large else rows
        if len(batched) < _FEWEST_ROWS_FOR_A_KERNEL:
            return super().copy_many(device, stream, rows, direction)
        super().copy_many(device, stream, large, direction)
        columns = np.fromiter(chain.from_iterable(batched), np.uint64, 3 * len(batched)).reshape(-1, 3)
        return self._copy_in_one_launch(device, stream, columns, direction)

    def _gather_sample(self, device: int, stream: Stream, dst: int, points: SamplePoints) -> object:
        addresses = points.addresses()
        columns = np.empty((len(addresses), 3), np.uint64)
        columns[:, 0] = self._as_kernels_see(device, dst) + points.width * np.arange(len(addresses))
        columns[:, 1] = addresses
        columns[:, 2] = points.width
        return self._copy_in_one_launch(device, stream, columns, "local")

    def _copy_in_one_launch(
        self, device: int, stream: Stream, columns: npt.NDArray[np.uint64], direction: Direction
    ) -> object:
        if direction != "local" and not self._can_use_host_pointers(device):
            host = columns[:, int(direction == "upload")]
            host[:] = [self._as_kernels_see(device, address) for address in host.tolist()]
        blocks = kernels.split_rows(columns, _BYTES_PER_BLOCK)
        table = PinnedMemory(blocks.nbytes, self, device)  # the kernel reads it in place
        array_at(table.address, blocks.shape, None, blocks.dtype)[...] = blocks
        with on_stream(device, stream):
            address = np.uint64(self._as_kernels_see(device, table.address))
            kernels.copy_rows()((len(blocks),), (_THREADS_PER_BLOCK,), (address,))
        return table

    def _can_use_host_pointers(self, device: int) -> bool:
        if device not in self._takes_host_pointers:
            self._takes_host_pointers[device] = bool(self._runtime.deviceGetAttribute(_CAN_USE_HOST_POINTERS, device))
        return self._takes_host_pointers[device]

    def _as_kernels_see(self, device: int, pinned: int) -> int:
        if self._can_use_host_pointers(device):
            return pinned
        with on_device(device):
            return int(self._runtime.pointerGetAttributes(pinned).devicePointer)

    def _allocate_scratch(self, device: int, nbytes: int, stream: Stream) -> tuple[int, object]:
        with on_stream(device, LEGACY):  # the pool keeps blocks by stream, and these are for all
            may_need_more = self._scratch_pool.free_bytes() < nbytes
            if may_need_more and self._runtime.memGetInfo()[0] < nbytes + _LEFT_TO_OTHERS:
                raise MemoryError("the device is full")
            memory = self._scratch_pool.malloc(nbytes)
        return memory.ptr, memory

    def _scratch_for(self, device: int, stream: Stream, nbytes: int) -> Any:
        """Device memory for the next work on a stream of ours, or None if the device is full.

        The caller keeps it until that work has ended, so it is idle when it goes back to the pool.
        """
        handle = stream_handle(stream)
        size, memory = self._scratch.get(handle, (0, None))
        if size < nbytes:
            size = 1 << (nbytes - 1).bit_length()
            try:
                memory = self._allocate_scratch(device, size, stream)[1]
            except MemoryError:
                return None
            if handle in self._scratch:
                self._scratch[handle] = size, memory
        return memory

    def gather_rows(self, device: int, stream: Stream, dst: int, src: int, rows: RowNumbers, row_bytes: int) -> object:
        return self._move_rows(device, stream, dst, src, rows, row_bytes, scatter=False)

    def scatter_rows(self, device: int, stream: Stream, dst: int, src: int, rows: RowNumbers, row_bytes: int) -> object:
        return self._move_rows(device, stream, dst, src, rows, row_bytes, scatter=True)

    def _move_rows(
        self, device: int, stream: Stream, dst: int, src: int, rows: RowNumbers, row_bytes: int, *, scatter: bool
    ) -> object:
        word = math.gcd(dst, src, row_bytes, max(kernels.WORDS))
        words = len(rows) * row_bytes // word
        blocks = min(-(-words // _THREADS_PER_BLOCK), _MOST_BLOCKS)
        pinned = PinnedMemory(rows.nbytes, self, device)  # a copy from pageable memory would block this thread
        array_at(pinned.address, rows.shape, None, rows.dtype)[...] = rows
        scratch = self._scratch_for(device, stream, rows.nbytes)
        if scratch is not None:
            self.copy(device, stream, scratch.ptr, pinned.address, rows.nbytes, "upload")
        numbers = self._as_kernels_see(device, pinned.address) if scratch is None else scratch.ptr
        with on_stream(device, stream):
            arguments = map(np.uint64, (dst, src, numbers, words, row_bytes // word))
            kernels.move_rows(word)((blocks,), (_THREADS_PER_BLOCK,), (*arguments, np.int32(scatter)))
        return pinned, scratch

    def can_copy_strided(self, dst_dtype: str, src_dtype: str) -> bool:
        return dst_dtype in DTYPES if dst_dtype == src_dtype else (dst_dtype, src_dtype) in kernels.CASTS

    def copy_strided(
        self,
        device: int,
        stream: Stream,
        dst: StridedMemory,
        src: StridedMemory,
        shape: tuple[int, ...],
        direction: Direction,
    ) -> object:
        """The copy engine moves a host side through scratch. On a full device, the kernel crosses the link itself."""
        sides, scratch = [dst, src], None
        if direction != "local":
            on_host = int(direction == "upload")
            host = sides[on_host]
            nbytes = math.prod(shape) * host.itemsize
            scratch = self._scratch_for(device, stream, nbytes)
            address = self._as_kernels_see(device, host.address) if scratch is None else scratch.ptr
            sides[on_host] = host._replace(address=address)
        with on_stream(device, stream):
            kernel, *dtypes = kernels.converter(dst.dtype, src.dtype)
            target, source = (
                device_array(device, side.address, shape, side.strides, dtype, None)
                for side, dtype in zip(sides, dtypes, strict=True)
            )
            if scratch is not None and direction == "upload":
                self.copy(device, stream, scratch.ptr, src.address, nbytes, direction)
            kernel(source, target)
            if scratch is not None and direction == "download":
                self.copy(device, stream, dst.address, scratch.ptr, nbytes, direction)
        return scratch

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
        self, device: int, stream: Stream, dst_device: int, dst: int, src_device: int, src: int, nbytes: int
    ) -> None:
        with on_device(device):
            self._runtime.memcpyPeerAsync(dst, dst_device, src, src_device, nbytes, stream_handle(stream))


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
