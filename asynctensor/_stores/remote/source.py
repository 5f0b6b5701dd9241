"""Read one version of an object: by ranges side by side, or from its start where the server has no ranges."""

import errno
import tempfile
import threading
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from asynctensor._runtime.future import Future
from asynctensor._runtime.settings import KIB, MIB
from asynctensor._runtime.tasks import first_of, submit
from asynctensor._runtime.threads import unbounded
from asynctensor._stores.base import Halted, Replaced, Source
from asynctensor._stores.remote.client import RemoteObject

if TYPE_CHECKING:
    from obstore import GetResult

HEAD_BYTES = 64 * KIB  # the first request also brings most headers
_SMALLEST_REDIRECTED = MIB  # a smaller file takes no more requests than finding its target would
_GONE = (errno.ESTALE, errno.ENOENT, errno.ERANGE)  # replaced, removed or shrunk


def open_object(remote: RemoteObject) -> "RemoteSource":
    def read_head() -> RemoteSource:
        return _RangedSource(remote, remote.get(range=(0, HEAD_BYTES)))

    try:
        return remote.patiently(read_head, first=True)
    except OSError as error:
        if error.errno not in (errno.ESPIPE, errno.ERANGE):  # an empty object has no range to give
            raise
    return _SpooledSource(remote, remote.patiently(remote.get))


def _version_of(reply: "GetResult") -> tuple[int, object]:
    meta = reply.meta
    return meta["size"], meta["e_tag"] or meta["last_modified"]


class RemoteSource(Source):
    """A request fills a buffer of its own, so a cancellation can leave it behind."""

    route = "remote"
    pool = unbounded
    waits_on_peer = True
    smallest_gap = MIB
    piece_bytes: int = 4 * MIB
    window: int
    _request_bytes = 16 * MIB

    def __init__(self, remote: RemoteObject, first_reply: "GetResult") -> None:
        self.name, self._remote = remote.name, remote
        self.version: tuple[int, object] = _version_of(first_reply)
        self.size = self.version[0]
        self._closed = threading.Event()

    @abstractmethod
    def _fetch(self, start: int, end: int) -> memoryview:
        """One attempt."""

    def _range(self, offset: int, nbytes: int) -> memoryview:
        if offset + nbytes > self.size:
            raise self.cut_short(self.size, offset + nbytes)
        if not nbytes:
            return memoryview(b"")
        # obstore resumes a cut reply by asking for a range, which the server may not serve.
        fetch = partial(self._fetch, offset, offset + nbytes)
        return self._remote.patiently(fetch, self._closed, short_reply=(errno.EPROTO, errno.ESPIPE))

    def close(self) -> None:
        self._closed.set()

    def read(self, offset: int, nbytes: int) -> bytes:
        return bytes(self._range(offset, nbytes))

    async def read_into(self, offset: int, views: Sequence[memoryview], halt: Future[None]) -> None:
        end, most = offset + sum(map(len, views)), self._request_bytes
        replies = [submit(unbounded, self._range, low, min(most, end - low)) for low in range(offset, end, most)]
        targets = deque(np.frombuffer(view, np.uint8) for view in views)
        for reply in replies:
            await first_of(reply, halt)
            if not reply.done():
                raise Halted
            data = np.frombuffer(reply.result(), np.uint8)
            while len(data):
                target = targets.popleft()
                count = min(len(target), len(data))
                target[:count], data = data[:count], data[count:]  # NumPy lets go of the GIL for the copy
                if count < len(target):
                    targets.appendleft(target[count:])

    def _get_same_version(self, remote: RemoteObject, **options: object) -> Any:
        """None if that version is no longer what the server gives."""
        try:
            reply = remote.get(**options)
        except OSError as error:
            if error.errno in _GONE or (error.errno == errno.EACCES and "version" in options):
                return None
            raise
        return reply if _version_of(reply) == self.version else None

    def _changed(self) -> Replaced:
        return Replaced(f"{self.name} changed while it was being read: it was replaced or removed; read it again")

    def _short_reply(self, position: int, end: int) -> OSError:
        return OSError(errno.EPROTO, f"The server's reply ends at byte {position}, not at byte {end}", self.name)


class _RangedSource(RemoteSource):
    window = 16

    def __init__(self, remote: RemoteObject, first_reply: "GetResult") -> None:
        super().__init__(remote, first_reply)
        if self.size < 64 * MIB:  # too few pieces to fill the window
            self._request_bytes = 2 * MIB if self.size >= 32 * MIB else MIB
        tag, version_id = first_reply.meta["e_tag"], first_reply.meta["version"]
        # A web server may redirect to another, with other tags, and a weak tag never matches. Then only the replies
        # are compared.
        self._pins: list[dict[str, str]] = [{}]
        if tag and not tag.startswith("W/") and not remote.client.is_web:
            self._pins = [{"if_match": tag}]
        if version_id not in (None, "null"):  # asking by id takes a further permission, so it comes second
            self._pins.append({"version": version_id})
        self._head = self._body(first_reply, 0, min(self.size, HEAD_BYTES))
        # Where a web server redirects to: None until that has been asked.
        self._target = None if remote.client.is_web and self.size > _SMALLEST_REDIRECTED else remote
        self._target_has_served = False
        self._asking = threading.Lock()

    def _fetch(self, start: int, end: int) -> memoryview:
        if end <= len(self._head):
            return self._head[start:end]
        with self._asking:
            target = self._target = self._target or self._remote.redirected()
        if target is not self._remote and (data := self._fetch_from(target, start, end)) is not None:
            return data
        pins = self._pins
        for index, pin in enumerate(pins):
            if (reply := self._get_same_version(self._remote, range=(start, end), **pin)) is not None:
                self._pins = pins[index:]
                return self._body(reply, start, end)
        raise self._changed()

    def _fetch_from(self, target: RemoteObject, start: int, end: int) -> memoryview | None:
        """None if the first server must be asked. A target's signature expires, and some serve only one request."""
        with suppress(OSError):
            if (reply := self._get_same_version(target, range=(start, end))) is not None:
                self._target_has_served = True
                return self._body(reply, start, end)
        with self._asking:
            if self._target is target:
                self._target = None if self._target_has_served else self._remote
                self._target_has_served = False
        return None

    def _body(self, reply: "GetResult", start: int, end: int) -> memoryview:
        data = memoryview(self._remote.guarded(reply.bytes))
        if len(data) != end - start:
            raise self._short_reply(start + len(data), end)
        return data


class _SpooledSource(RemoteSource):
    """Downloads as far as has been asked for, into a file without a name, since formats read out of order."""

    window = 3

    def __init__(self, remote: RemoteObject, first_reply: "GetResult") -> None:
        super().__init__(remote, first_reply)
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self._download: Iterator[None] | None = self._spool_reply(first_reply)
        self._spooled = 0
        self._lock = threading.Lock()

    def _fetch(self, start: int, end: int) -> memoryview:
        with self._lock:
            while self._spooled < end and not self._closed.is_set():
                download, self._download = self._download, None  # after a failure, it starts again
                download = download or self._spool_reply(self._get_same_version(self._remote))
                next(download)
                self._download = download
            if self._closed.is_set():
                raise Halted
            self._spool.seek(start)
            return memoryview(self._spool.read(end - start))

    def _spool_reply(self, reply: "GetResult | None") -> Iterator[None]:
        if reply is None:
            raise self._changed()
        parts, position = reply.stream(256 * KIB), 0
        while part := self._remote.guarded(lambda: next(parts, b"")):
            self._spool.seek(position)
            position += self._spool.write(part)
            self._spooled = max(self._spooled, position)
            yield
        raise self._short_reply(position, self.size)

    def close(self) -> None:
        super().close()
        unbounded.submit(self._discard)  # an abandoned request may hold the lock until the server answers

    def _discard(self) -> None:
        with self._lock:
            self._download = None
            self._spool.close()
