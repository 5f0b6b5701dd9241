"""Read a local file through the page cache, so that workers, ranks and restarts share one read of the disk.

What is not cached yet is first fetched there, many pieces at a time. What would not fit is read around the cache.
"""

import errno
import mmap
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from asynctensor._runtime import cgroups
from asynctensor._runtime.future import Future
from asynctensor._runtime.settings import MIB, settings
from asynctensor._runtime.tasks import call
from asynctensor._runtime.threads import disks
from asynctensor._stores import descriptors, syscalls
from asynctensor._stores.base import Replaced, Source, Vanished

_SMALLEST_DIRECT_READ = MIB
_CACHE_SAMPLES = 64
# Without it, Linux refuses a writable mapping that is larger than memory. Python names it from 3.13 on.
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


@contextmanager
def reading(name: str) -> Iterator[None]:
    """`syscalls.naming` for calls on an open file, whose handle NFS calls stale once another machine has removed it."""
    try:
        with syscalls.naming(name):
            yield
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise
        raise Vanished(f"{name} was replaced or removed while it was being read ({error.strerror})") from None


class LocalSource(Source):
    """Takes over `descriptor`. A file known to be `cached` is never read directly."""

    def __init__(self, descriptor: int, path: str, name: str, *, cached: bool = False) -> None:
        self.name = name
        self._path = path
        self._descriptor: int | None = descriptor
        self._parked = False
        self.version: tuple[int, int, int] = _version(descriptor)
        self.size = self.version[1]
        mode = "off" if cached else settings().direct_io
        self._smallest_direct = 0 if mode == "on" else _SMALLEST_DIRECT_READ
        self._cached = [mode != "on"]
        if mode == "auto" and self.size >= 4 * _SMALLEST_DIRECT_READ:
            self._cached = syscalls.cached_samples(descriptor, self.size, _CACHE_SAMPLES)
        self._may_use_cache = mode != "on"
        self._direct = None if all(self._cached) else syscalls.reopen_direct(descriptor, os.O_RDONLY)
        self.direct = self._direct is not None
        self.is_cold = not all(self._cached)

    @property
    def is_open(self) -> bool:
        return self._parked or self._descriptor is not None

    def expect(self, nbytes: int, on_host: int) -> None:
        needed = max(self.size, nbytes) + on_host
        if self.direct and self._may_use_cache and needed <= cgroups.spare_on_host():
            self.direct = False

    def read(self, offset: int, nbytes: int) -> bytes:
        data = bytearray(nbytes)
        self._read(offset, [memoryview(data)], nbytes)
        return bytes(data)

    async def read_into(self, offset: int, views: Sequence[memoryview], halt: Future[None]) -> None:
        self._read(offset, views, sum(map(len, views)))

    def _read(self, offset: int, views: Sequence[memoryview], needed: int) -> None:
        with self._opened() as descriptor:
            if (count := syscalls.read_fully(descriptor, views, offset)) < needed:
                raise self.cut_short(min(offset + count, os.fstat(descriptor).st_size), offset + needed)

    def prefers_direct(self, offset: int, nbytes: int) -> bool:
        return self.direct and self._is_on_disk(offset, nbytes)

    def _is_on_disk(self, offset: int, nbytes: int) -> bool:
        """Whether this is a long read, of a part that was not cached when the file was opened."""
        if nbytes < self._smallest_direct:
            return False
        middle = min(offset + nbytes // 2, self.size)
        return not self._cached[middle * len(self._cached) // (self.size + 1)]

    async def fetch(self, offset: int, nbytes: int) -> None:
        if self.is_cold and self._is_on_disk(offset, nbytes):
            await call(disks, self._fetch, offset, nbytes)

    def _fetch(self, offset: int, nbytes: int) -> None:
        with self._opened() as descriptor:
            syscalls.fill_cache(descriptor, offset, nbytes)

    async def read_direct(self, offset: int, views: Sequence[memoryview], needed: int) -> None:
        return await call(disks, self._read_direct, offset, views, needed)

    def _read_direct(self, offset: int, views: Sequence[memoryview], needed: int) -> None:
        count = 0
        try:
            if self._direct is not None:
                with reading(self.name):
                    count = os.preadv(self._direct, views, offset)
        except OSError as error:
            if error.errno not in syscalls.DIRECT_REFUSALS:
                raise
            self.direct = False
        if count < needed:  # refused or short, and the rest is no longer aligned
            self._read(offset, views, needed)

    def map(self) -> mmap.mmap:
        """The whole file, copy-on-write. The mapping outlives `close`."""
        with self._opened() as descriptor:
            self._check_version(descriptor)
            return mmap.mmap(descriptor, self.size, mmap.MAP_PRIVATE | _MAP_NORESERVE)

    def check_unchanged(self) -> None:
        with self._opened() as descriptor:
            self._check_version(descriptor)

    def _check_version(self, descriptor: int) -> None:
        if _version(descriptor) != self.version:
            raise Replaced(f"{self.name} was changed or cut short while it was being read")

    @contextmanager
    def _opened(self) -> Iterator[int]:
        with reading(self.name):
            if self._descriptor is not None:
                yield self._descriptor
                return
            if not self._parked:
                raise ValueError(f"{self.name} is closed")
            try:
                descriptor = os.open(self._path, os.O_RDONLY)
            except FileNotFoundError:
                raise Replaced(f"{self.name} was removed while it was being read") from None
            try:
                self._check_version(descriptor)
                yield descriptor
            finally:
                os.close(descriptor)

    def park(self, *, unless_spare: bool = False) -> None:
        if not (unless_spare and descriptors.take_spare(self)):
            self.close()
            self._parked = True

    def close(self) -> None:
        held = (self._descriptor, self._direct)
        self._descriptor = self._direct = None
        self.direct = self._parked = False
        syscalls.close_quietly(*held)
        descriptors.give_back(self)


def _version(descriptor: int) -> tuple[int, int, int]:
    status = os.fstat(descriptor)
    return status.st_ino, status.st_size, status.st_mtime_ns
