"""Paths on local disk."""

import errno
import os
import re
import stat
from contextlib import suppress
from typing import Self

from asynctensor._stores import syscalls
from asynctensor._stores.base import FileState, Location, Sink, Source, read_again_if_replaced
from asynctensor._stores.file_object import FileSink, SequentialFileSource
from asynctensor._stores.local.mount import open_unnamed
from asynctensor._stores.local.pipe import Pipe
from asynctensor._stores.local.sink import LocalSink
from asynctensor._stores.local.source import LocalSource, reading

_DESCRIPTOR_FOLDER = re.compile(r"/dev/fd|/proc/\d+(/task/\d+)?/fd")


class LocalPath(Location):
    is_local = True

    def __init__(self, path: str, name: str | None = None) -> None:
        if not path or "\0" in path:
            raise ValueError(f"{path!r} is not a path")
        # Fixed now, as the working folder may change. `abspath` would misread ".." after a symlink.
        self.path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
        self.name = name or path
        self.basename = os.path.basename(self.path.rstrip("/"))

    @property
    def key(self) -> str:  # type: ignore[override]
        return os.path.realpath(self.path)

    def child(self, relative: str) -> Self:
        return type(self)(os.path.join(self.path, relative), os.path.join(self.name, relative))

    def parent(self) -> Self:
        return type(self)(os.path.dirname(self.path.rstrip("/")) or "/", os.path.dirname(self.name.rstrip("/")) or ".")

    def open(self) -> Source:
        with syscalls.naming(self.name):
            mode = os.stat(self.path).st_mode
            if stat.S_ISDIR(mode):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
            if stat.S_ISREG(mode):
                descriptor = os.open(self.path, os.O_RDONLY)
                try:
                    with reading(self.name):
                        return LocalSource(descriptor, self.path, self.name)
                except BaseException:
                    syscalls.close_quietly(descriptor)
                    raise
        return SequentialFileSource(Pipe(self.path, self.name, os.O_RDONLY), self.name, owned=True)

    def read_bytes(self, limit: int) -> bytes:
        return read_again_if_replaced(super().read_bytes, limit)

    def create(self, size: int, *, durable: bool) -> Sink:
        if self.is_replaceable():
            return LocalSink(os.path.realpath(self.path), self.name, size, durable=durable)
        if os.path.isfile(self.path):
            return FileSink(open(self.path, "wb", buffering=0), self.name, durable=durable, owned=True)
        return FileSink(Pipe(self.path, self.name, os.O_WRONLY), self.name, durable=False, owned=True)

    def create_for_pieces(self, size: int) -> LocalSink:
        """A file to write in any order and read back, through the page cache."""
        if os.path.isdir(self.path) or self.path.endswith("/"):
            raise IsADirectoryError(errno.EISDIR, "Is a folder; name a file", self.name)
        if not self.is_replaceable():
            raise OSError(errno.ESPIPE, "only a regular file, by its name, can be written in pieces", self.name)
        return LocalSink(os.path.realpath(self.path), self.name, size, durable=True, allow_direct=False)

    def is_replaceable(self) -> bool:
        """Renaming would put a file in the place of /dev/null, and would never reach the holder of /dev/fd/3."""
        with syscalls.naming(self.name):
            try:
                mode = os.stat(self.path).st_mode
            except FileNotFoundError:
                mode = stat.S_IFDIR if self.path.endswith("/") else stat.S_IFREG
            if stat.S_ISDIR(mode):
                raise IsADirectoryError(errno.EISDIR, "Is a folder; name a file, or give shard_bytes")
            return stat.S_ISREG(mode) and not _names_a_descriptor(self.path)

    def write_bytes(self, data: bytes, *, durable: bool) -> None:
        sink = LocalSink(self.path, self.name, len(data), durable=durable, allow_direct=False)
        try:
            sink.patch(data)
            sink.finish()
            sink.publish()
        finally:
            sink.abort()

    def check_can_save_inside(self) -> None:
        try:
            syscalls.close_quietly(open_unnamed(self.path))
        except OSError as error:
            if error.errno == errno.ENOTSUP:  # others may pass: a full disk, once its leftovers are removed
                raise

    def list(self) -> list[str]:
        with syscalls.naming(self.name), suppress(FileNotFoundError):
            try:
                return sorted(os.listdir(self.path))
            except OSError as error:
                if error.errno != errno.ESTALE:
                    raise
            return sorted(os.listdir(self.path))  # the folder was removed meanwhile, unless the whole mount is stale
        return []

    def list_states(self) -> dict[str, FileState | None]:
        states: dict[str, FileState | None] = {}
        for name in self.list():
            try:
                found = os.stat(os.path.join(self.path, name))
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ELOOP):
                    raise
                states[name] = FileState(0, None)  # a broken link, or removed since the listing
            else:
                states[name] = FileState(found.st_size, found.st_mtime_ns)
        return states

    def remove(self) -> None:
        with syscalls.naming(self.name), suppress(FileNotFoundError):
            os.unlink(self.path)

    def make_folder(self, *, durable: bool) -> bool:
        if os.path.isdir(self.path):
            return False
        self.parent().make_folder(durable=durable)
        with syscalls.naming(self.name):
            try:
                os.mkdir(self.path)
            except FileExistsError:
                if not os.path.isdir(self.path):
                    raise NotADirectoryError(errno.ENOTDIR, "Is a file, where a folder is needed") from None
        if durable:
            self.parent().sync_folder()
        return True

    def remove_folder(self) -> None:
        try:
            os.rmdir(self.path)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
                raise

    def sync_folder(self) -> None:
        with syscalls.naming(self.name):
            syscalls.sync_folder(self.path)

    def link_to(self, existing: Self) -> bool:
        try:
            os.link(existing.path, self.path)
        except OSError as error:
            if error.errno in (*syscalls.LINK_REFUSALS, errno.ENOENT):
                return False
            raise
        return True


def _names_a_descriptor(path: str) -> bool:
    while os.path.islink(path):
        folder = os.path.realpath(os.path.dirname(path))
        if _DESCRIPTOR_FOLDER.fullmatch(folder):
            return True
        path = os.path.join(folder, os.readlink(path))
    return False
