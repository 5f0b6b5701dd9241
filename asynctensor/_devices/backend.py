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

    Seven methods are abstract, and the rest have defaults. Any thread may call any method. Streams and events are
    whatever objects suit the backend, and are destroyed by dropping them. Methods that take a stream queue work on it
    and return at once. An exception from any method reaches the caller as a ``DeviceError``.

    Attributes:
        name: The kind of its places, which are ``"<name>:<index>"``.

    Example:
        >>> class Logged(at.SimBackend):
        ...     def copy(self, device, stream, dst, src, nbytes, direction):
        ...         print(direction, nbytes)
        ...         super().copy(device, stream, dst, src, nbytes, direction)
        >>> at.register_backend(Logged("logged"))
    """

    name: str

    @abstractmethod
    def device_count(self) -> int:
        """Return the number of devices, which are numbered from 0.

        A forked child calls this again before any other method. Raise ``PlaceError`` there if the runtime does not
        survive a fork.
        """

    @abstractmethod
    def allocate(self, device: int, nbytes: int, stream: Stream) -> tuple[int, object]:
        """Allocate memory on a device.

        Args:
            device: The device's index.
            nbytes: The size in bytes.
            stream: The stream to allocate on. Its earlier work may still be using the memory.

        Returns:
            The address, and an owner that frees the memory when it is dropped. Dropping it must not block.
        """

    @abstractmethod
    def create_stream(self, device: int) -> Stream:
        """Return a new stream, which runs its work in order.

        Args:
            device: The device's index.
        """

    @abstractmethod
    def record_event(self, device: int, stream: Stream) -> EventHandle:
        """Return a new event that completes after all the work that a stream holds now.

        Args:
            device: The device's index.
            stream: A stream of that device.
        """

    @abstractmethod
    def wait_event(self, device: int, stream: Stream, event: EventHandle) -> None:
        """Hold later work on a stream until an event completes. The host does not wait.

        Args:
            device: The device's index.
            stream: A stream of that device.
            event: An event from ``record_event``, which may be of another of this backend's devices.
        """

    @abstractmethod
    def synchronize_event(self, device: int, event: EventHandle) -> None:
        """Block, without holding the GIL, until the work before an event has stopped. Raise if that work failed.

        Args:
            device: The device's index.
            event: An event from ``record_event``.
        """

    @abstractmethod
    def copy(self, device: int, stream: Stream, dst: int, src: int, nbytes: int, direction: Direction) -> None:
        """Queue a copy of contiguous bytes.

        Args:
            device: The device's index.
            stream: The stream to queue it on.
            dst: The address to write.
            src: The address to read.
            nbytes: The number of bytes.
            direction: ``"upload"`` from the host, ``"download"`` to the host, or ``"local"`` within the device.
        """

    # The rest is optional.

    def current_streams(self, device: int) -> Sequence[Stream]:
        """Return the streams that this thread's work goes to: one for each framework that keeps its own.

        Args:
            device: The device's index.
        """
        stream = _current.streams.get((id(self), device))
        if stream is None:
            defaults = vars(self).setdefault("_default_streams", {})
            key = (os.getpid(), device)
            stream = defaults[key] if key in defaults else defaults.setdefault(key, self.create_stream(device))
        return [stream]

    @contextmanager
    def use_stream(self, device: int, stream: Stream) -> Iterator[None]:
        """Make a stream current on this thread, for the length of a ``with`` block.

        Args:
            device: The device's index.
            stream: A stream of that device.
        """
        key = (id(self), device)
        previous = _current.streams.get(key)
        _current.streams[key] = stream
        try:
            yield
        finally:
            _current.streams[key] = previous

    def pin(self, device: int, address: int, nbytes: int) -> None:  # noqa: B027
        """Prepare host memory for fast copies with every device of this backend. The default does nothing.

        Args:
            device: The index of a device to do it with.
            address: The start of the memory, which is aligned to a page.
            nbytes: Its size in bytes.
        """

    def unpin(self, device: int, address: int, nbytes: int) -> None:  # noqa: B027
        """Undo ``pin``.

        Args:
            device: The index that ``pin`` was given.
            address: The address that it was given.
            nbytes: The size that it was given.
        """

    def free_memory(self, device: int) -> tuple[int, int] | None:
        """Return the bytes that ``allocate`` could still give and the device's total, or None if they are unknown.

        Args:
            device: The device's index.
        """
        return None

    def copy_many(
        self, device: int, stream: Stream, rows: Sequence[tuple[int, int, int]], direction: Direction
    ) -> object:
        """Queue many copies of contiguous bytes. The default calls ``copy`` for each.

        Args:
            device: The device's index.
            stream: The stream to queue them on.
            rows: A ``(dst, src, nbytes)`` for each copy.
            direction: The direction of all of them, as in ``copy``.

        Returns:
            Anything that must be kept alive until the copies have ended.
        """
        for dst, src, nbytes in rows:
            self.copy(device, stream, dst, src, nbytes, direction)
        return None

    def gather_rows(self, device: int, stream: Stream, dst: int, src: int, rows: RowNumbers, row_bytes: int) -> object:
        """Queue ``dst[i] = src[rows[i]]`` within a device. The default uses ``copy_many``.

        Args:
            device: The device's index.
            stream: The stream to queue it on.
            dst: The address of the packed rows.
            src: The address of the table.
            rows: Row numbers on the host. There is at least one, and they stay unchanged until the copies have ended.
            row_bytes: The size of one row in bytes.

        Returns:
            Anything that must be kept alive until the copies have ended.
        """
        return self._copy_rows(device, stream, dst, np.arange(len(rows)), src, rows, row_bytes)

    def scatter_rows(self, device: int, stream: Stream, dst: int, src: int, rows: RowNumbers, row_bytes: int) -> object:
        """Queue ``dst[rows[i]] = src[i]`` within a device. The default uses ``copy_many``.

        Args:
            device: The device's index.
            stream: The stream to queue it on.
            dst: The address of the table.
            src: The address of the packed rows.
            rows: Row numbers as in ``gather_rows``. No row is named twice.
            row_bytes: The size of one row in bytes.

        Returns:
            Anything that must be kept alive until the copies have ended.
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
            targets, sources = (each[start : start + ROWS_PER_CALL].tolist() for each in (dst_rows, src_rows))
            rows = [
                (dst + a * row_bytes, src + b * row_bytes, row_bytes) for a, b in zip(targets, sources, strict=True)
            ]
            kept.append(self.copy_many(device, stream, rows, "local"))
        return kept

    def can_copy_strided(self, dst_dtype: str, src_dtype: str) -> bool:
        """Return whether ``copy_strided`` takes these dtypes. The default is False.

        Args:
            dst_dtype: The name of the destination's dtype.
            src_dtype: The name of the source's dtype. If the two differ, the copy casts.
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

        Args:
            device: The device's index.
            stream: The stream to queue it on.
            dst: The destination's ``address``, ``strides`` in bytes, ``dtype`` and ``itemsize``.
            src: The same for the source. A side on the host is contiguous, and one on the device is aligned.
            shape: The shape of both sides.
            direction: As in ``copy``.

        Returns:
            Anything that must be kept alive until the copy has ended.
        """
        raise NotImplementedError

    def can_copy_peer(self, dst_device: int, src_device: int) -> bool:
        """Return whether ``copy_peer`` works between two devices. If not, as by default, copies go through the host.

        Args:
            dst_device: The index of the device to write.
            src_device: The index of the device to read.
        """
        return False

    def copy_peer(
        self, device: int, stream: Stream, dst_device: int, dst: int, src_device: int, src: int, nbytes: int
    ) -> None:
        """Queue a copy straight from one device to another. It is called only where ``can_copy_peer`` allows.

        Args:
            device: The index of the stream's device, which is one of the two.
            stream: The stream to queue it on.
            dst_device: The index of the device to write.
            dst: The address to write.
            src_device: The index of the device to read.
            src: The address to read.
            nbytes: The number of bytes.
        """
        raise NotImplementedError

    # Hooks that the built-in backends fill in and the rest of `_devices` calls. They have underscores because every
    # public name of this class is a promise to the authors of other backends.

    _frameworks: tuple[str, ...] = ()  # whose arrays can live here; results are of the first by default
    _survives_fork = True
    _dlpack_type: int | None = None
    _has_made_up_addresses = False  # so a tensor's is `_address_of` it, and other libraries need `_pointer_to`
    _lends_pinned_memory = False  # through `_lend_pinned_memory`, as it cannot `pin` ours

    def _describe(self) -> str:
        """What serves the devices, for `doctor`."""
        return f"{type(self).__module__}.{type(self).__qualname__}"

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

    def _torch_stream(self, device: int) -> Stream:
        """PyTorch's current stream, where its tensors can live here."""
        raise NotImplementedError

    def _use_torch_stream(self, device: int, stream: Stream) -> AbstractContextManager[object]:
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

    def _started_devices(self) -> Sequence[int]:
        """Those on which the program may have queued work, whether or not it has named them to us."""
        return ()

    def _is_idle(self, device: int, stream: Stream) -> bool:
        """Whether a stream is known to hold no work that will run. One that is capturing a graph holds none."""
        return False

    def _has_passed(self, device: int, event: EventHandle) -> bool:
        """Whether an event is known to be complete. It does not wait."""
        return False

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

    def _share_arrays(self, device: int, tree: Tree, stream: Stream, users: Sequence[Stream]) -> None:  # noqa: B027
        """The arrays in `tree` may have been allocated on `stream`, and will be used and freed on `users`."""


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
