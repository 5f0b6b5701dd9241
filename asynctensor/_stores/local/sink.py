"""Write a local file all or nothing: a temporary file, fsync, rename, and fsync of the folder."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from asynctensor._runtime.future import Future
from asynctensor._runtime.settings import MIB, PAGE, settings
from asynctensor._runtime.tasks import call
from asynctensor._runtime.threads import disks
from asynctensor._stores import syscalls
from asynctensor._stores.base import Sink
from asynctensor._stores.local.access import inherit_access
from asynctensor._stores.local.mount import open_unnamed

_SMALLEST_DIRECT_FILE = 4 * MIB
_COPY_BYTES = 256 * MIB
STEM_LENGTH = 40  # how much of a file's name its temporary name repeats, since names have a limit in bytes
_TEMPORARY = re.compile(r"\.(.+)\.[0-9a-f]{12}\.tmp", re.DOTALL)


def temporary_name(basename: str) -> str:
    return f".{basename[:STEM_LENGTH]}.{os.urandom(6).hex()}.tmp"


def temporary_stem(name: str) -> str | None:
    """Give the start of the name that a temporary file was to get, or None for any other file."""
    found = _TEMPORARY.fullmatch(name)
    return None if found is None else found[1]


class LocalSink(Sink):
    """`path` has its symlinks resolved, so that a link stays and its target is replaced."""

    can_patch = True

    def __init__(self, path: str, name: str, size: int, *, durable: bool, allow_direct: bool = True) -> None:
        self.name = name
        self._path = path
        self._durable = durable
        self._folder, basename = os.path.split(path)
        self._temporary = os.path.join(self._folder, temporary_name(basename))
        self._named = False
        self._descriptor: int | None = None
        self._direct: int | None = None
        self._process = os.getpid()
        try:
            with syscalls.naming(name):
                self._open(size, allow_direct)
        except BaseException:
            self.abort()
            raise

    def _open(self, size: int, allow_direct: bool) -> None:
        self._descriptor = descriptor = self._open_temporary()
        with suppress(FileNotFoundError):
            inherit_access(descriptor, self._path)
        mode = settings().direct_io
        on_disk = size >= _SMALLEST_DIRECT_FILE and not syscalls.is_in_memory(descriptor)
        if on_disk:
            syscalls.reserve(descriptor, size)
        if allow_direct and (mode == "on" or (mode == "auto" and self._durable and on_disk)):
            self._direct = syscalls.reopen_direct(descriptor, os.O_WRONLY)
            self.direct = self._direct is not None

    def _open_temporary(self) -> int:
        unnamed = open_unnamed(self._folder)
        return self._open_named() if unnamed is None else unnamed

    def _open_named(self) -> int:
        descriptor = os.open(self._temporary, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o666)
        self._named = True
        return descriptor

    @property
    def descriptor(self) -> int:
        if self._descriptor is None:
            raise ValueError(f"{self.name} is closed")
        return self._descriptor

    async def write(self, offset: int, views: Sequence[memoryview], halt: Future[None]) -> None:
        with syscalls.naming(self.name):
            if not (self.direct and len(views) == 1 and (await call(disks, self._write_direct, offset, views[0]))):
                syscalls.write_fully(self.descriptor, views, offset)

    def _write_direct(self, offset: int, view: memoryview) -> bool:
        """Whole pages go around the cache, and the ragged ends through it."""
        head = -offset % PAGE
        body = (len(view) - head) // PAGE * PAGE
        if self._direct is None or body <= 0 or (np.frombuffer(view, np.uint8).ctypes.data - offset) % PAGE:
            return False
        try:
            syscalls.write_fully(self._direct, [view[head : head + body]], offset + head)
        except OSError as error:
            if error.errno not in syscalls.DIRECT_REFUSALS:
                raise
            self.direct = False
            return False
        syscalls.write_fully(self.descriptor, [view[:head]], offset)
        syscalls.write_fully(self.descriptor, [view[head + body :]], offset + head + body)
        return True

    def patch(self, header: bytes) -> None:
        with syscalls.naming(self.name):
            syscalls.write_fully(self.descriptor, [memoryview(header)], 0)

    def finish(self) -> None:
        with syscalls.naming(self.name):
            if not self._named:
                self._give_name()
            descriptor = self.descriptor
            if self._durable:
                syscalls.sync(descriptor)
            direct, self._direct, self._descriptor = self._direct, None, None
            syscalls.close_quietly(direct)
            os.close(descriptor)  # where a network filesystem reports a failed write

    def _give_name(self) -> None:
        unnamed = self.descriptor
        try:
            # Any dir_fd makes Python call linkat, the only call that follows this link.
            os.link(f"/proc/self/fd/{unnamed}", self._temporary, src_dir_fd=unnamed, follow_symlinks=True)
            self._named = True
            return
        except OSError as error:
            if error.errno not in syscalls.LINK_REFUSALS:
                raise
        self._descriptor = named = self._open_named()
        try:
            with suppress(FileNotFoundError):
                inherit_access(named, self._path)
            offset = 0
            while count := os.sendfile(named, unnamed, offset, _COPY_BYTES):
                offset += count
        finally:
            syscalls.close_quietly(unnamed)

    def publish(self) -> None:
        with syscalls.naming(self.name):
            os.replace(self._temporary, self._path)
            self._named = False
            if self._durable:
                syscalls.sync_folder(self._folder)

    def abort(self) -> None:
        descriptors, self._descriptor, self._direct = (self._descriptor, self._direct), None, None
        syscalls.close_quietly(*descriptors)
        if self._named and self._process == os.getpid():
            self._named = False
            with suppress(OSError):
                os.unlink(self._temporary)
