"""Select a GPU for this thread, without ever starting one that the process does not use.

The current device is per thread, and every thread begins on GPU 0. Nearly every CUDA call starts the current device,
as does selecting one, and a started device costs its context's memory. A rank that works on GPU 3 must therefore
select it before any call, and must not go back to GPU 0 by selecting that.
"""

import ctypes
import sys
import threading
from contextlib import suppress
from functools import cache

from asynctensor._runtime.tasks import running

_RELAXED_CAPTURE = 2

_started: set[int] = set()  # the devices that are known to have a context


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.is_ours = threading.current_thread().name.startswith("asynctensor-")
        self.must_relax = self.is_ours


_this_thread = _ThisThread()


class on_device:
    """Makes `device` current for a block. A thread of ours stays on it afterwards, unless it runs a user's code."""

    __slots__ = ("_context", "_device", "_is_borrowed", "_previous", "_runtime")

    def __init__(self, device: int) -> None:
        self._device = device
        self._runtime = sys.modules["cupy"].cuda.runtime

    def __enter__(self) -> None:
        device, thread = self._device, _this_thread
        previous = self._runtime.getDevice()
        stays = previous == device or (thread.is_ours and running.job is None and previous not in _started)
        self._previous = None if stays else previous
        self._is_borrowed = not stays and not _is_started(previous)
        if self._is_borrowed:  # the runtime follows the driver's context, and remembers its own choice meanwhile
            self._context = ctypes.c_void_p()
            _call("cuCtxGetCurrent", ctypes.byref(self._context))
            _call("cuCtxSetCurrent", _primary_context(device))
        elif previous != device or not device:  # only on GPU 0 can a thread be without a context
            self._runtime.setDevice(device)
        _started.add(device)
        if thread.must_relax:
            relax_capture_mode()

    def __exit__(self, *exception: object) -> None:
        if self._is_borrowed:
            _call("cuCtxSetCurrent", self._context)
        if self._previous is not None and self._runtime.getDevice() != self._previous:
            self._runtime.setDevice(self._previous)


def started_device() -> int:
    """For calls that need some device, but not a certain one: one that has a context already, or else GPU 0."""
    known = next(iter(_started.copy()), None)
    return next(iter(started_devices()), 0) if known is None else known


def started_devices() -> list[int]:
    return list(filter(_is_started, range(sys.modules["cupy"].cuda.runtime.getDeviceCount())))


def _is_started(device: int) -> bool:
    if device not in _started:
        flags, active = ctypes.c_uint(), ctypes.c_int()
        _call("cuDevicePrimaryCtxGetState", device, ctypes.byref(flags), ctypes.byref(active))
        if active.value:
            _started.add(device)
    return device in _started


@cache
def _primary_context(device: int) -> ctypes.c_void_p:
    context = ctypes.c_void_p()
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


def relax_capture_mode() -> None:
    """By default, the waits and allocations of our threads would invalidate a graph that another is capturing."""
    if _this_thread.must_relax:
        _this_thread.must_relax = False
        relaxed_capture_mode().__enter__()


class relaxed_capture_mode:
    """`relax_capture_mode` for a block on any thread, whose own mode is then put back."""

    __slots__ = ("_mode",)

    def __enter__(self) -> None:
        self._mode = ctypes.c_int(_RELAXED_CAPTURE)
        self._exchange()

    def __exit__(self, *exception: object) -> None:
        self._exchange()

    def _exchange(self) -> None:
        with suppress(OSError, AttributeError):  # not NVIDIA's driver
            _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(self._mode))


def _call(name: str, *arguments: object) -> None:
    """A call of the driver that CuPy does not offer."""
    if status := getattr(_driver(), name)(*arguments):
        raise RuntimeError(f"{name} gave CUDA error {status}")


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
