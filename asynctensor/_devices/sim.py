"""A strict simulated device: the device path runs on it without a GPU, and a missing wait shows."""

import bisect
import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any, ClassVar

import numpy as np
import numpy.typing as npt

from asynctensor._devices.backend import Backend, Direction, NotAStream, RowNumbers, StridedMemory
from asynctensor._devices.memory import address_of, array_at, copy_bytes
from asynctensor._errors import DeviceError
from asynctensor._runtime.fork import after_fork
from asynctensor._runtime.future import Future
from asynctensor._runtime.settings import KIB
from asynctensor._runtime.threads import ThreadPool
from asynctensor._types import Stream
from asynctensor.layout._dtypes import DTYPES
from asynctensor.layout._layout import extent

_POISON = 0xDB
_POISONED_BYTES = 256 * KIB  # at the start of an allocation; filling all of a large one would dominate its copies
_FIRST_ADDRESS = 1 << 60  # beyond any host mapping, so sim memory can be reached only through a copy


class _Allocation:
    def __init__(self, backend: "SimBackend", device: int, nbytes: int) -> None:
        self.data = np.empty(nbytes, np.uint8)
        self.where = (backend.name, device)
        with _Space.lock:
            self.address = _Space.next_address
            _Space.next_address += (nbytes // 256 + 2) * 256  # never used again, and with a gap after it
            _Space.forget_freed()
            _Space.starts.append(self.address)
            _Space.live[self.address] = self
        weakref.finalize(self, backend._free, device, self.data).atexit = False


class _Space:
    """One address space for all simulated devices."""

    lock = threading.RLock()  # finalizers take it too
    next_address = _FIRST_ADDRESS
    starts: ClassVar[list[int]] = []  # also of freed memory: a finalizer may run in the middle of a look-up
    live: ClassVar[weakref.WeakValueDictionary[int, _Allocation]] = weakref.WeakValueDictionary()

    @classmethod
    def forget_freed(cls) -> None:
        """Once they are the majority, which keeps the cost for each allocation constant."""
        if len(cls.starts) > 2 * len(cls.live):
            cls.starts = list(filter(cls.live.__contains__, cls.starts))


class SimStream:
    """A thread that runs what is queued on it, in order and later."""

    def __init__(self, backend: "SimBackend", device: int) -> None:
        self.place = f"{backend.name}:{device}"
        self._backend = backend
        self._device = device
        self._thread = ThreadPool(f"stream-{self.place}", lambda: 1)
        self._unfinished: list[None] = []  # an entry for each function that is queued or running

    def launch(self, fn: Callable[..., object], /, *args: object) -> None:
        """Queue ``fn(*args)`` as a kernel would be queued. If it raises, the device has failed.

        Args:
            fn: The function, which runs on the stream's thread.
            *args: Its arguments.
        """
        self._unfinished.append(None)
        self._thread.submit(partial(self._run, fn, args))

    def _run(self, fn: Callable[..., object], args: tuple[Any, ...]) -> None:
        if self._device not in self._backend._faults:
            try:
                fn(*args)
            except Exception as error:
                self._backend._faults.setdefault(self._device, str(error) or repr(error))
        self._unfinished.pop()


class SimBackend(Backend):
    """A device made of threads and host memory, for tests and for machines without a GPU.

    One named ``"sim"`` is always available. The attributes ``bandwidth``, ``latency`` and ``memory`` may be changed
    later. ``Backend`` describes the methods that this class overrides.

    Args:
        name: The kind of its places.
        devices: The number of devices.
        bandwidth: Bytes per second for each device and direction, or None for no limit.
        latency: Seconds that each copy waits before it moves any bytes.
        memory: The bytes that each device has, or None for no limit.

    Raises:
        ValueError: ``devices`` or ``bandwidth`` is not positive, or ``latency`` or ``memory`` is negative.

    Example:
        >>> at.register_backend(at.SimBackend("pcie", bandwidth=12e9))
        >>> on_device = at.tensor_copy(np.ones(4), "pcie:0").result()
    """

    def __init__(
        self,
        name: str = "sim",
        *,
        devices: int = 2,
        bandwidth: float | None = None,
        latency: float = 0.0,
        memory: int | None = None,
    ) -> None:
        if devices < 1 or latency < 0 or (bandwidth is not None and bandwidth <= 0) or (memory or 0) < 0:
            raise ValueError(
                "devices and bandwidth must be positive, and latency and memory not negative: "
                f"got {devices=}, {bandwidth=}, {latency=}, {memory=}"
            )
        self.name = name.lower()
        self.bandwidth = bandwidth
        self.latency = latency
        self.memory = memory
        self._used = [0] * devices
        self._busy_until: dict[tuple[int, str], float] = {}
        self._faults: dict[int, str] = {}
        self._copies = count()
        self._failing_copy: int | None = None

    def fail(self, after: int = 0) -> None:
        """Make a later copy fail. Its device then stays failed, as a GPU does, until ``recover``.

        Args:
            after: How many copies succeed first.
        """
        self._copies, self._failing_copy = count(), after

    def recover(self) -> None:
        """Undo ``fail``, once the work that was queued has ended."""
        self._failing_copy = None
        self._faults.clear()

    def memory_in_use(self, device: int = 0) -> int:
        """Return the number of bytes that are allocated on a device.

        Args:
            device: The device's index.
        """
        return self._used[device]

    def device_count(self) -> int:
        return len(self._used)

    def allocate(self, device: int, nbytes: int, stream: Stream) -> tuple[int, object]:
        with _Space.lock:
            if self.memory is not None and self._used[device] + nbytes > self.memory:
                raise DeviceError(
                    f"{self.name}:{device} is out of memory: {nbytes} bytes were asked for, "
                    f"and {self._used[device]} of {self.memory} are in use"
                )
            allocation = _Allocation(self, device, nbytes)
            self._used[device] += nbytes
        # As with a caching allocator, the stream's earlier work may still write this memory.
        stream.launch(allocation.data[:_POISONED_BYTES].fill, _POISON)
        return allocation.address, allocation

    def _free(self, device: int, data: npt.NDArray[np.uint8]) -> None:
        data[:_POISONED_BYTES] = _POISON
        with _Space.lock:
            self._used[device] -= data.nbytes

    def free_memory(self, device: int) -> tuple[int, int] | None:
        return None if self.memory is None else (self.memory - self._used[device], self.memory)

    def create_stream(self, device: int) -> SimStream:
        return SimStream(self, device)

    def _check_stream(self, stream: Stream) -> None:
        _checked(stream)

    def is_idle(self, device: int, stream: Stream) -> bool:
        return not _checked(stream)._unfinished

    def record_event(self, device: int, stream: Stream) -> Future[str | None]:
        event: Future[str | None] = Future()
        _checked(stream)._thread.submit(lambda: event.set(stream._backend._faults.get(stream._device)))
        return event

    def wait_event(self, device: int, stream: Stream, event: Future[str | None]) -> None:
        _checked(stream).launch(_block_on, event)

    def synchronize_event(self, device: int, event: Future[str | None]) -> None:
        _block_on(event)

    def copy(self, device: int, stream: Stream, dst: int, src: int, nbytes: int, direction: Direction) -> None:
        self._queue(device, stream, direction, nbytes, partial(self._move, device, [(dst, src, nbytes)], direction))

    def copy_many(
        self, device: int, stream: Stream, rows: Sequence[tuple[int, int, int]], direction: Direction
    ) -> None:
        nbytes = sum(row[2] for row in rows)
        self._queue(device, stream, direction, nbytes, partial(self._move, device, rows, direction))

    def gather_rows(self, device: int, stream: Stream, dst: int, src: int, rows: RowNumbers, row_bytes: int) -> None:
        def move() -> None:
            packed, table = self._rows(device, dst, src, rows, row_bytes)
            table.take(rows, out=packed, mode="clip")

        self._queue(device, stream, "local", len(rows) * row_bytes, move)

    def scatter_rows(self, device: int, stream: Stream, dst: int, src: int, rows: RowNumbers, row_bytes: int) -> None:
        def move() -> None:
            packed, table = self._rows(device, src, dst, rows, row_bytes)
            if not np.diff(np.sort(rows)).all():
                raise RuntimeError("a scatter named a row twice, which is a race on a real device")
            table[rows] = packed

        self._queue(device, stream, "local", len(rows) * row_bytes, move)

    def _rows(self, device: int, packed: int, table: int, rows: RowNumbers, row_bytes: int) -> list[Any]:
        """Both sides of a gather or a scatter, with a row to an element."""
        if rows.min() < 0:
            raise RuntimeError(f"row {rows.min()} lies before its table")
        return [
            array_at(self._reach(device, address, count * row_bytes), (count,), None, np.dtype(f"V{row_bytes}"))
            for address, count in ((packed, len(rows)), (table, int(rows.max()) + 1))
        ]

    def can_copy_strided(self, dst_dtype: str, src_dtype: str) -> bool:
        return dst_dtype == src_dtype or {dst_dtype, src_dtype} <= {"float16", "bfloat16", "float32"}

    def copy_strided(
        self,
        device: int,
        stream: Stream,
        dst: StridedMemory,
        src: StridedMemory,
        shape: tuple[int, ...],
        direction: Direction,
    ) -> None:
        def view(side: StridedMemory, on_device: bool) -> Any:
            if side.address % math.gcd(side.itemsize, 16):
                raise RuntimeError(f"the address {side.address:#x} is not aligned for {side.dtype}")
            low, high = extent(shape, side.strides)
            start = self._reach(device if on_device else None, side.address + low, high - low - 1 + side.itemsize)
            dtype = np.dtype(f"V{side.itemsize}") if dst.dtype == src.dtype else DTYPES[side.dtype].numpy
            return array_at(start - low, shape, side.strides, dtype)

        def move() -> None:
            with np.errstate(all="ignore"):
                np.copyto(view(dst, direction != "download"), view(src, direction != "upload"), casting="unsafe")

        nbytes = math.prod(shape) * (dst if direction == "download" else src).itemsize
        self._queue(device, stream, direction, nbytes, move)

    def can_copy_peer(self, dst_device: int, src_device: int) -> bool:
        return dst_device // 2 == src_device // 2  # linked in pairs, so that both routes between devices exist

    def copy_peer(
        self, device: int, stream: Stream, dst_device: int, dst: int, src_device: int, src: int, nbytes: int
    ) -> None:
        def move() -> None:
            copy_bytes(self._reach(dst_device, dst, nbytes), self._reach(src_device, src, nbytes), nbytes)

        self._queue(device, stream, "peer", nbytes, move)

    def _queue(self, device: int, stream: Stream, link: str, nbytes: int, move: Callable[[], None]) -> None:
        seconds = nbytes / self.bandwidth if self.bandwidth and link != "local" else 0.0
        with _Space.lock:  # one engine serves all streams, in the order of queueing
            due = max(time.monotonic(), self._busy_until.get((device, link), 0.0)) + seconds
            self._busy_until[device, link] = due

        def run() -> None:
            if next(self._copies) == self._failing_copy:
                raise RuntimeError("a copy failed, as SimBackend.fail asked")
            began = time.monotonic()
            if self.latency:  # before the bytes move, so that a reader who does not wait finds none of them
                time.sleep(self.latency)
            move()
            if seconds:
                time.sleep(max(0.0, max(due, began + seconds) + self.latency - time.monotonic()))

        _checked(stream).launch(run)

    def _move(self, device: int, rows: Sequence[tuple[int, int, int]], direction: Direction) -> None:
        for dst, src, nbytes in rows:
            target = self._reach(None if direction == "download" else device, dst, nbytes)
            copy_bytes(target, self._reach(None if direction == "upload" else device, src, nbytes), nbytes)

    def _reach(self, device: int | None, address: int, nbytes: int) -> int:
        """The host address behind a range that must be live memory of `device`, or of the host for None."""
        if device is None:
            if address >= _FIRST_ADDRESS:
                raise RuntimeError(f"the device address {address:#x} was used as a host address")
            return address
        with _Space.lock:
            starts = _Space.starts
            position = bisect.bisect_right(starts, address)
            found = _Space.live.get(starts[position - 1]) if position else None
        if found is None or found.where != (self.name, device) or address + nbytes > found.address + found.data.nbytes:
            raise RuntimeError(f"{nbytes} bytes at {address:#x} are freed, or are not memory of this device")
        return address_of(found.data) + address - found.address


def _checked(stream: object) -> SimStream:
    if not isinstance(stream, SimStream):
        raise NotAStream(f"{stream!r:.80} is not a stream of a simulated device")
    return stream


def _block_on(event: Future[str | None]) -> None:
    """Not `blocks_until`: on a borrowed thread, that would run later tasks inside this one, which they may wait for."""
    if not event.done():
        event.add_callback((reached := threading.Event()).set)
        reached.wait()
    if event.result() is not None:
        raise RuntimeError(event.result())


@after_fork
def _discard_lock() -> None:
    _Space.lock = threading.RLock()
