"""Binary file objects and bytes. A file object is a user's code, so it is called on a thread of its own."""

import errno
import io
import math
import os
import select
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from asynctensor._runtime.future import Future
from asynctensor._runtime.settings import MIB
from asynctensor._runtime.tasks import call
from asynctensor._runtime.threads import unbounded
from asynctensor._stores import syscalls
from asynctensor._stores.base import Halted, Source
from asynctensor._stores.sequence import Request, Sequencer, SequentialSink, SequentialSource, as_bytes


def name_of(file: object) -> str:
    name = getattr(file, "name", None)
    return os.fsdecode(name) if isinstance(name, str | bytes) and name else f"the {type(file).__name__}"


def key_of(file: object) -> str:
    """Stands for a path, so that operations on one file object or stream keep their order."""
    return f"object:{id(file)}"


def check_binary(file: object, method: str) -> None:
    if isinstance(getattr(file, "file", None), io.TextIOBase) or isinstance(file, io.TextIOBase):  # tempfile wraps one
        raise TypeError(f"{name_of(file)} is open in text mode; open it with '{method[0]}b'")
    if getattr(file, "closed", False) is True:
        raise ValueError(f"{name_of(file)} is closed")
    raw = getattr(file, "raw", file)  # only a real file's word is taken: a user's class often lacks these methods
    if isinstance(raw, io.FileIO) and not (raw.readable() if method == "read" else raw.writable()):
        raise ValueError(f"{name_of(file)} is not open to {method}; open it with '{method[0]}b'")


def is_seekable(file: Any) -> bool:
    with suppress(AttributeError, OSError):
        return bool(file.seekable())
    return False


def patience_with(file: object) -> float:
    """`Job.patience`. A pipe waits for a peer, and a user's class may wait for anything."""
    is_standard = type(file).__module__.partition(".")[0] in sys.stdlib_module_names
    return math.inf if is_standard and is_seekable(file) else 0.0


def read_fully(file: Any, view: memoryview) -> int:
    """Gives the count, which is short only at the end of the file."""
    done = 0
    while done < len(view):
        try:
            count = file.readinto(view[done:])
        except (AttributeError, NotImplementedError, io.UnsupportedOperation):
            data = file.read(len(view) - done)
            count = None if data is None else len(data)
            view[done : done + (count or 0)] = data or b""
        if count is None:
            select.select([file], [], [])  # it does not block by itself
        elif count == 0:
            break
        else:
            done += int(count)
    return done


def write_fully(file: Any, data: bytes) -> None:
    rest: bytes | memoryview = data
    while len(rest):
        count = file.write(rest)
        if count is None and isinstance(file, io.RawIOBase):
            select.select([], [file], [])
        elif count is None:  # an informal file, which takes everything and says nothing
            return
        elif count == 0:
            raise OSError(errno.EIO, "a write made no progress", name_of(file))
        else:
            rest = memoryview(rest)[count:]


def _serve_on_threads(sequencer: Sequencer, serve: Callable[[Request], None]) -> None:
    def pump() -> None:
        while (request := sequencer.take()) is not None:
            try:
                serve(request)
            except BaseException as error:
                sequencer.complete(request, error)
            else:
                sequencer.complete(request)

    sequencer.on_request = lambda: unbounded.submit(pump)


class BytesSource(Source):
    route = "bytes"

    def __init__(self, data: bytes | bytearray | memoryview, name: str = "the bytes") -> None:
        self.name = name
        self._data = memoryview(data).cast("B") if len(data) else memoryview(b"")
        self.size = len(self._data)

    def read(self, offset: int, nbytes: int) -> bytes:
        return bytes(self._data[offset : offset + nbytes])

    async def read_into(self, offset: int, views: Sequence[memoryview], halt: Future[None]) -> None:
        for view in views:
            if offset + len(view) > self.size:
                raise self.cut_short(self.size, offset + len(view))
            # NumPy lets go of the GIL for the copy.
            np.copyto(np.frombuffer(view, np.uint8), np.frombuffer(self._data[offset : offset + len(view)], np.uint8))
            offset += len(view)

    def close(self) -> None:
        self._data = memoryview(b"")


class SeekableFileSource(Source):
    """The file's bytes from its position to its end, where it is left."""

    pool = unbounded
    waits_on_peer = True
    piece_bytes = 4 * MIB
    window = 3

    def __init__(self, file: Any) -> None:
        self.name = name_of(file)
        self._file = file
        self._lock = threading.Lock()
        self._start = file.tell()
        file.seek(0, os.SEEK_END)
        self.size = max(0, file.tell() - self._start)

    def read(self, offset: int, nbytes: int) -> bytes:
        data = bytearray(nbytes)
        self._read(offset, [memoryview(data)])
        return bytes(data)

    async def read_into(self, offset: int, views: Sequence[memoryview], halt: Future[None]) -> None:
        if halt.done():
            raise Halted
        await call(unbounded, self._read, offset, views)

    def _read(self, offset: int, views: Sequence[memoryview]) -> None:
        with self._lock:
            self._file.seek(self._start + offset)
            for view in views:
                if (count := read_fully(self._file, view)) < len(view):
                    raise self.cut_short(offset + count, offset + len(view))
                offset += count

    def close(self) -> None:
        with self._lock, suppress(OSError, ValueError):
            self._file.seek(self._start + self.size)


class SequentialFileSource(SequentialSource):
    """A pipe, or the like."""

    pool = unbounded
    keeps_buffers = True  # a blocked read cannot be stopped, so a cancellation leaves it its buffer

    def __init__(self, file: Any, name: str, *, owned: bool = False) -> None:
        super().__init__(name)
        self._file, self._owned = file, owned
        _serve_on_threads(self.sequencer, self._serve)

    def read(self, offset: int, nbytes: int) -> bytes:
        """Reads on from where it is. The buffer grows as bytes arrive, since `nbytes` is only the file's word."""
        data = bytearray()
        while len(data) < nbytes:
            part = bytearray(min(nbytes - len(data), MIB))
            self._serve(Request(self.sequencer.position, [memoryview(part)]))
            self.sequencer.position += len(part)
            data += part
        return bytes(data)

    def _serve(self, request: Request) -> None:
        views, position = self.unfilled(request), self.sequencer.position
        for view in views:
            if (count := read_fully(self._file, view)) < len(view):
                raise self.cut_short(position + count, max(self.size, position + len(view)))
            position += count
        self.filled(views)

    def close(self) -> None:
        self.sequencer.on_request = lambda: None
        if self._owned:
            self._file.close()


class FileSink(SequentialSink):
    """Writes from the file's position on. There is no old version to keep, so nothing here is atomic."""

    route = "file"
    pool = unbounded
    piece_bytes = 4 * MIB

    def __init__(self, file: Any, name: str, *, durable: bool, owned: bool = False) -> None:
        super().__init__(name)
        self._file, self._durable, self._owned = file, durable, owned
        self.patience = patience_with(file)
        self.can_patch = not owned and _can_rewrite(file)
        self._start = file.tell() if self.can_patch else 0
        _serve_on_threads(self.sequencer, self._serve)

    def _serve(self, request: Request) -> None:
        for view in request.views:
            write_fully(self._file, as_bytes(view))

    def patch(self, header: bytes) -> None:
        end = self._file.tell()
        self._file.seek(self._start)
        write_fully(self._file, header)
        self._file.seek(end)

    def finish(self) -> None:
        if hasattr(self._file, "flush"):
            self._file.flush()
        is_file = isinstance(getattr(self._file, "raw", self._file), io.FileIO)
        if self._durable and is_file and (self.can_patch or self._owned):
            try:
                syscalls.sync(self._file.fileno())
            except OSError as error:
                if error.errno != errno.EINVAL:  # a device, which has nothing to sync
                    raise
        self.abort()

    def abort(self) -> None:
        self.sequencer.on_request = lambda: None
        if self._owned:
            with suppress(OSError):
                self._file.close()


def _can_rewrite(file: Any) -> bool:
    """Files open for appending, and gzip's, say that they seek, but write only at the end."""
    gzip, raw = sys.modules.get("gzip"), getattr(file, "raw", file)
    if not is_seekable(file) or (gzip is not None and isinstance(raw, gzip.GzipFile)):
        return False
    if isinstance(raw, io.FileIO):
        return not syscalls.appends(file.fileno())
    return "a" not in str(getattr(file, "mode", ""))
