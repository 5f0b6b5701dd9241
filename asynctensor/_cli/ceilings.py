"""The barest ways to move bytes: no format, no checksum, no fresh memory. They show what the hardware allows."""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import numpy.typing as npt

from asynctensor._devices.channels import record_event
from asynctensor._devices.context import channels_of, get_context
from asynctensor._devices.memory import address_of, map_pages
from asynctensor._interop.frameworks.tensor import OwnTensors
from asynctensor._runtime.settings import MIB, usable_cpus
from asynctensor._runtime.threads import DISK_QUEUE
from asynctensor._stores import syscalls
from asynctensor._tensor.tensor import Tensor

BLOCK_BYTES = 8 * MIB


@cache
def _buffer(thread: int) -> memoryview:
    """Of random bytes, since some disks skip zeros."""
    view = memoryview(map_pages(BLOCK_BYTES, internal=False)[1])
    view[:] = np.random.default_rng(thread).bytes(BLOCK_BYTES)
    return view


def _in_blocks(nbytes: int, threads: int, move: Callable[[memoryview, int], object]) -> None:
    offsets = iter(range(0, nbytes, BLOCK_BYTES))

    def work(thread: int) -> None:
        for offset in offsets:
            move(_buffer(thread), offset)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads)))


def copy_memory(target: npt.NDArray[Any], source: npt.NDArray[Any]) -> None:
    dst = address_of(target)
    src = address_of(source)
    _in_blocks(source.nbytes, usable_cpus(), lambda _, at: ctypes.memmove(dst + at, src + at, BLOCK_BYTES))


def link(target: Tensor, source: Tensor) -> Callable[[], None]:
    """One call of the backend, between a device and pinned memory."""
    place = source.place if target.place.is_host else target.place
    context = get_context(place)
    dst, src = map(OwnTensors().describe, (target, source))

    def copy() -> None:
        direction: Any = "download" if target.place.is_host else "upload"
        channels_of(place).backend.copy(place.index, context.stream, dst.address, src.address, src.nbytes, direction)
        record_event(place, context.stream).synchronize()

    return copy


def write(path: str, nbytes: int) -> None:
    """`nbytes` is whole blocks. Where direct I/O is refused, the page cache is the only way."""
    with open(path, "wb", buffering=0) as file:
        syscalls.reserve(file.fileno(), nbytes)
        direct = syscalls.reopen_direct(file.fileno(), os.O_WRONLY)
        try:
            _in_blocks(nbytes, DISK_QUEUE, lambda view, at: syscalls.write_fully(direct or file.fileno(), [view], at))
        finally:
            syscalls.close_quietly(direct)
        syscalls.sync(file.fileno())


def read(path: str, *, direct: bool) -> None:
    with open(path, "rb", buffering=0) as file:
        other = syscalls.reopen_direct(file.fileno(), os.O_RDONLY) if direct else None
        try:
            threads = DISK_QUEUE if direct else usable_cpus()
            _in_blocks(os.path.getsize(path), threads, lambda view, at: os.preadv(other or file.fileno(), [view], at))
        finally:
            syscalls.close_quietly(other)


def warm(path: str) -> None:
    read(path, direct=False)


def evict(path: str) -> None:
    with open(path, "rb", buffering=0) as file:
        os.fsync(file.fileno())
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)
    syscalls.sync_folder(os.path.dirname(path))  # or the next fsync would pay for freeing its blocks
