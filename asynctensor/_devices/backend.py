"""What a kind of device must provide. All the logic of chunks, staging and order lives above it."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from asynctensor._errors import AsyncTensorError, DeviceError
from asynctensor._types import Array, Stream, Tree

Direction: TypeAlias = Literal["upload", "download", "local"]
EventHandle: TypeAlias = Any  # whatever a backend's `record_event` returns
RowNumbers: TypeAlias = npt.NDArray[np.intp]

ROWS_PER_CALL = 16384  # of `copy_many`, whose rows are Python objects


class StridedMemory(NamedTuple):
    """One side of a strided copy. ``address`` is that of the first element, and ``strides`` are in bytes."""

    address: int
    strides: tuple[int, ...]
    dtype: str
    itemsize: int


class SamplePoints(NamedTuple):
    """From each of `starts`, `per_start` runs of `width` bytes, which begin its entry of `steps` apart."""

    starts: npt.NDArray[np.int64]
    steps: npt.NDArray[np.int64]
    per_start: int
    width: int

    @property
    def nbytes(self) -> int:
        return len(self.starts) * self.per_start * self.width

    def addresses(self) -> npt.NDArray[np.int64]:
        return (self.starts[:, None] + self.steps[:, None] * np.arange(self.per_start)).reshape(-1)


class Backend(ABC):
    """The operations that a kind of device provides. Subclass it, and pass an instance to ``register_backend``.

    Seven methods are abstract, and the rest have defaults. Any thread may call any method. An exception from any
    method reaches the caller as a ``DeviceError``.

    Every ``device`` is an index, and a ``stream`` is one of that device. Streams and events are whatever objects suit
    the backend, and are destroyed by dropping them. ``dst`` is the address to write, and ``src`` the one to read.

    The methods that copy queue their work on the stream and return at once. Where they return an object, it is kept
    alive until the copies have ended.

    Attributes:
        name: The kind of its places, which are ``"<name>:<index>"``.
        frameworks: The frameworks whose arrays can live on its devices, such as ``("torch",)``. The backend is built on
            the first. With none, results are ``Tensor`` objects. For PyTorch, ``name`` is its type of device.
        survives_fork: If it is False, a forked child that uses the devices gets a ``PlaceError``.

    Example:
        >>> class Logged(at.SimBackend):
        ...     def copy(self, device, stream, dst, src, nbytes, direction):
        ...         print(direction, nbytes)
        ...         super().copy(device, stream, dst, src, nbytes, direction)
        >>> at.register_backend(Logged("logged"))
    """

    name: str
    frameworks: tuple[str, ...] = ()
    survives_fork = True

    @abstractmethod
    def device_count(self) -> int:
        """Return the number of devices, which are numbered from 0.

        A forked child calls this again before any other method. Raise ``PlaceError`` there if the runtime does not
        survive a fork.
        """

    @abstractmethod
    def allocate(self, device: int, nbytes: int, stream: Stream) -> tuple[int, object]:
        """Allocate memory on a stream, whose earlier work may still be using it.

        Returns:
            The address, and an owner that frees the memory when it is dropped. Dropping it must not block.
        """

    @abstractmethod
    def create_stream(self, device: int) -> Stream:
        """Return a new stream, which runs its work in order."""

    @abstractmethod
    def record_event(self, device: int, stream: Stream) -> EventHandle:
        """Return a new event that completes after all the work that a stream holds now."""

    @abstractmethod
    def wait_event(self, device: int, stream: Stream, event: EventHandle) -> None:
        """Hold later work on a stream until an event completes. The host does not wait.

        The event is from ``record_event``, and may be of another of this backend's devices.
        """

    @abstractmethod
    def synchronize_event(self, device: int, event: EventHandle) -> None:
        """Block, without holding the GIL, until the work before an event has stopped. Raise if that work failed."""

    @abstractmethod
    def copy(self, device: int, stream: Stream, dst: int, src: int, nbytes: int, direction: Direction) -> None:
        """Queue a copy of contiguous bytes.

        ``direction`` is ``"upload"`` from the host, ``"download"`` to the host, or ``"local"`` within the device.
        """

    # The rest is optional.

    def current_streams(self, device: int) -> Sequence[Stream]:
        """Return the streams that this thread's work goes to: one for each framework that keeps its own."""
        stream = _current.streams.get((id(self), device))
        if stream is not None:
            return [stream]
        defaults = vars(self).setdefault("_default_streams", {})
        key = (os.getpid(), device)
        if key not in defaults:
            defaults.setdefault(key, self.create_stream(device))  # another thread may have been faster
        return [defaults[key]]

    @contextmanager
    def use_stream(self, device: int, stream: Stream) -> Iterator[None]:
        """Make a stream current on this thread, for the length of a ``with`` block."""
        key = (id(self), device)
        previous = _current.streams.get(key)
        _current.streams[key] = stream
        try:
            yield
        finally:
            _current.streams[key] = previous

    def pin(self, device: int, address: int, nbytes: int) -> None:  # noqa: B027
        """Prepare host memory for fast copies with every device of this backend. The default does nothing.

        ``address`` is aligned to a page, and ``device`` is one to do it with.
        """

    def unpin(self, device: int, address: int, nbytes: int) -> None:  # noqa: B027
        """Undo ``pin``, given the same arguments."""

    def free_memory(self, device: int) -> tuple[int, int] | None:
        """Return the bytes that ``allocate`` could still give and the device's total, or None if they are unknown."""
        return None

    def copy_many(
        self, device: int, stream: Stream, rows: Sequence[tuple[int, int, int]], direction: Direction
    ) -> object:
        """Queue a copy for each ``(dst, src, nbytes)`` of ``rows``. The default calls ``copy`` for each."""
        for dst, src, nbytes in rows:
            self.copy(device, stream, dst, src, nbytes, direction)
        return None

    def gather_rows(self, device: int, stream: Stream, dst: int, src: int, rows: RowNumbers, row_bytes: int) -> object:
        """Queue ``dst[i] = src[rows[i]]`` within a device. The default uses ``copy_many``.

        ``rows`` are on the host. There is at least one, and they stay unchanged until the copies have ended.
        """
        return self._copy_rows(device, stream, dst, np.arange(len(rows)), src, rows, row_bytes)

    def scatter_rows(self, device: int, stream: Stream, dst: int, src: int, rows: RowNumbers, row_bytes: int) -> object:
        """Queue ``dst[rows[i]] = src[i]`` within a device. The default uses ``copy_many``.

        ``rows`` are as in ``gather_rows``, and no row is named twice.
        """
        return self._copy_rows(device, stream, dst, rows, src, np.arange(len(rows)), row_bytes)

    def _copy_rows(
        self,
        device: int,
        stream: Stream,
        dst: int,
        dst_rows: RowNumbers,
        src: int,
        src_rows: RowNumbers,
        row_bytes: int,
    ) -> list[object]:
        kept = []
        for start in range(0, len(dst_rows), ROWS_PER_CALL):
            targets = dst_rows[start : start + ROWS_PER_CALL].tolist()
            sources = src_rows[start : start + ROWS_PER_CALL].tolist()
            rows = [
                (dst + target * row_bytes, src + source * row_bytes, row_bytes)
                for target, source in zip(targets, sources, strict=True)
            ]
            kept.append(self.copy_many(device, stream, rows, "local"))
        return kept

    def can_copy_strided(self, dst_dtype: str, src_dtype: str) -> bool:
        """Return whether ``copy_strided`` takes the dtypes of these names. The default is False.

        If the two differ, the copy casts.
        """
        return False

    def copy_strided(
        self,
        device: int,
        stream: Stream,
        dst: StridedMemory,
        src: StridedMemory,
        shape: tuple[int, ...],
        direction: Direction,
    ) -> object:
        """Queue a copy of elements with any strides. It is called only where ``can_copy_strided`` allows.

        ``dst`` and ``src`` each have an ``address``, ``strides`` in bytes, a ``dtype`` and an ``itemsize``, and both
        are of ``shape``. Both are aligned, and a side on the host is contiguous.
        """
        raise NotImplementedError

    def can_copy_peer(self, dst_device: int, src_device: int) -> bool:
        """Return whether ``copy_peer`` works between two devices. If not, as by default, copies go through the host."""
        return False

    def copy_peer(
        self, device: int, stream: Stream, dst_device: int, dst: int, src_device: int, src: int, nbytes: int
    ) -> None:
        """Queue a copy straight from one device to another. It is called only where ``can_copy_peer`` allows.

        ``device``, whose stream it is, is one of the two.
        """
        raise NotImplementedError

    def describe(self) -> str:
        """Return what serves the devices, which ``asynctensor doctor`` prints. The default is the class's name."""
        return f"{type(self).__module__}.{type(self).__qualname__}"

    def started_devices(self) -> Sequence[int]:
        """Return the devices on which the program may have queued work of its own. The default is none."""
        return ()

    def is_idle(self, device: int, stream: Stream) -> bool:
        """Return whether a stream is known to hold no work that will run, without waiting. The default is False.

        A stream that is capturing a graph holds none.
        """
        return False

    def has_passed(self, device: int, event: EventHandle) -> bool:
        """Return whether an event is known to be complete, without waiting. The default is False.

        Freed pinned memory is not reused until its events have passed, so implement this with ``started_devices``.
        """
        return False

    def torch_stream(self, device: int) -> Stream:
        """Return PyTorch's current stream, as one of this backend's. It is needed if ``frameworks`` has PyTorch."""
        raise NotImplementedError

    def use_torch_stream(self, device: int, stream: Stream) -> AbstractContextManager[object]:
        """Make a stream PyTorch's current one in a ``with`` block. It is needed with ``torch_stream``."""
        raise NotImplementedError

    def share_arrays(self, device: int, tree: Tree, stream: Stream, users: Sequence[Stream]) -> None:  # noqa: B027
        """Tell a framework's allocator that the arrays in ``tree`` will be used and freed on the streams ``users``.

        They may have been allocated on ``stream``. The default does nothing.
        """

    # The hooks below serve only the built-in backends, for what is peculiar to CUDA, DLPack and PyTorch's devices.

    _dlpack_type: int | None = None
    _has_made_up_addresses = False  # so a tensor's is `_address_of` it, and other libraries need `_pointer_to`
    _lends_pinned_memory = False  # through `_lend_pinned_memory`, as it cannot `pin` ours

    def _fork_problem(self) -> str:
        name = self.name.upper()
        return f"{name} cannot be used in a process forked after it started; use the 'spawn' start method"

    def _address_of(self, tensor: Array) -> int:
        """Of a PyTorch tensor. Raises ValueError if its strides do not describe its bytes."""
        return int(tensor.data_ptr())

    def _pointer_to(self, device: int, address: int) -> int:
        return address

    def _device_of_pointer(self, address: int) -> int | None:
        """None if no device has this memory."""
        raise NotImplementedError

    def _stream_number(self, stream: Stream) -> int:
        """As DLPack and the CUDA array interface name it."""
        raise NotImplementedError

    def _lend_pinned_memory(self, nbytes: int) -> tuple[int, object]:
        """A page-aligned address on the host, and its owner."""
        raise NotImplementedError

    def _on_any_device(self) -> AbstractContextManager[object]:
        """Select a device that is in use already, for a call that would start the current one."""
        return nullcontext()

    def _check_stream(self, stream: Stream) -> None:  # noqa: B027
        """Raise `NotAStream` for a caller's argument that is not one of this backend's streams."""

    def _device_to_pin_with(self) -> int:
        """For memory that no device has asked for yet."""
        return 0

    def _beside_captures(self) -> AbstractContextManager[object]:
        """For a caller's thread that allocates or queries, which could invalidate a graph that another is capturing."""
        return nullcontext()

    def _allocate_scratch(self, device: int, nbytes: int, stream: Stream) -> tuple[int, object]:
        """As `allocate`, for memory that no caller sees, and that is dropped only when no stream uses it any more."""
        return self.allocate(device, nbytes, stream)

    def _gather_sample(self, device: int, stream: Stream, dst: int, points: SamplePoints) -> object:
        """Queue a download of the points, back to back, to pinned memory. Gives what must be kept until then."""
        addresses = points.addresses().tolist()
        rows = [(dst + index * points.width, address, points.width) for index, address in enumerate(addresses)]
        return self.copy_many(device, stream, rows, "download")


class NotAStream(TypeError):
    """The caller's mistake, and so never turned into a `DeviceError`."""


class _CurrentStreams(threading.local):
    def __init__(self) -> None:
        self.streams: dict[tuple[int, int], Stream] = {}


_current = _CurrentStreams()


class device_errors:
    """Turns a backend's exception into a `DeviceError`. A class, as a generator would cost four times as much."""

    __slots__ = ("_action", "_place")

    def __init__(self, place: object, action: str) -> None:
        self._place, self._action = place, action

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, AsyncTensorError | NotAStream):
            reason = str(error) or type(error).__name__
            raise DeviceError(f"{self._place} failed to {self._action}: {reason}") from error
