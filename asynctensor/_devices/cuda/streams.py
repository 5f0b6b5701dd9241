"""CUDA streams in all their spellings: CuPy's, PyTorch's, a raw handle, or anything with `__cuda_stream__`."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from asynctensor._devices.backend import NotAStream
from asynctensor._devices.cuda.selection import on_device
from asynctensor._runtime.fork import keep_forever
from asynctensor._types import Stream

LEGACY, PER_THREAD = 1, 2


class _Handle:
    def __init__(self, handle: int, owner: object) -> None:
        self._handle, self._owner = handle, owner

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


class _ThreadsDefault:
    """One thread's per-thread default stream, whose handle means another stream on every other thread.

    Other threads use the legacy stream in its place. That waits for all per-thread streams, and they wait for it.
    """

    def __init__(self) -> None:
        self._thread = threading.current_thread()

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, PER_THREAD if threading.current_thread() is self._thread else LEGACY


def portable(stream: Stream) -> Any:
    """A stream of the calling thread, in a form that is right on every thread."""
    return _ThreadsDefault() if stream_handle(stream) == PER_THREAD else stream


def is_stream(value: object) -> bool:
    """For objects. A number may be a handle, but is not known to be one."""
    return hasattr(value, "__cuda_stream__") or hasattr(value, "cuda_stream") or _is_generic_torch_stream(value)


def _is_generic_torch_stream(value: object) -> bool:
    generic: Any = getattr(sys.modules.get("torch"), "Stream", ())
    return isinstance(value, generic) and value.device.type == "cuda"


def stream_handle(stream: Stream) -> int:
    if type(stream) is int and stream >= 0:
        return stream
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if hasattr(stream, "cuda_stream"):
        return int(stream.cuda_stream)
    if type(stream).__module__.startswith("cupy."):  # before CuPy 14
        return int(stream.ptr)
    if _is_generic_torch_stream(stream):
        fields = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
        return int(sys.modules["torch"].cuda.Stream(**fields).cuda_stream)
    raise NotAStream(f"{stream!r:.80} is not a CUDA stream; give one of PyTorch or CuPy, or a handle")


def device_of(stream: Stream, otherwise: int) -> int:
    """Each device has default streams of its own, under the same handles."""
    index = getattr(stream, "device_index", None)
    index = getattr(stream, "device_id", None) if index is None else index
    return index if isinstance(index, int) and index >= 0 else otherwise


def borrowed(handle: int, owner: object) -> Any:
    """A CuPy stream that does not destroy its handle."""
    return sys.modules["cupy"].cuda.Stream.from_external(_Handle(handle, owner))


@contextmanager
def on_stream(device: int, stream: Stream) -> Iterator[None]:
    """Make a device and a stream current for CuPy."""
    cuda = sys.modules["cupy"].cuda
    with on_device(device):
        previous = cuda.get_current_stream()
        try:
            with stream if isinstance(stream, cuda.Stream) else borrowed(stream_handle(stream), stream):
                yield
        finally:
            previous.use()  # leaving the block goes back to the enclosing block's stream, and forgets a `use()`


def spare_or_new(spares: list[Any], new: Callable[[], Any]) -> Any:
    """A stream or an event from `spares`, or a new one that is never destroyed."""
    with suppress(IndexError):
        return spares.pop()
    keep_forever(made := new())
    return made


def torch_stream(device: int, stream: Stream) -> Any:
    torch = sys.modules["torch"]
    if isinstance(stream, torch.cuda.Stream) and stream.cuda_stream != PER_THREAD:
        return stream
    handle = stream_handle(stream)
    # PyTorch's default stream is the legacy one, which is in order with every per-thread stream.
    return torch.cuda.default_stream(device) if handle <= PER_THREAD else torch.cuda.ExternalStream(handle, device)


@contextmanager
def on_torch_stream(device: int, stream: Stream) -> Iterator[None]:
    """Make a device and a stream current for PyTorch."""
    cuda = sys.modules["torch"].cuda
    # Leaving a stream's block selects the device that PyTorch held for current before it.
    with on_device(device), cuda.device(device), cuda.stream(torch_stream(device, stream)):
        yield
