"""`cache_dir`: download each version of an object once for each machine, and read the local copy.

Every open asks the server for the object's first bytes, which checks the caller's access and tells the version. An
object has a folder in the cache, with a lock and a file that is named for that version. The holder of the lock
downloads and checks the file, and only then gives it its name, so a file that has a name needs no lock to be read.
A folder's time of change tells when its copy was last used, and the oldest make way when the disk runs short.
"""

import hashlib
import os
import re
import shutil
from collections import deque
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from itertools import islice
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

from asynctensor._runtime.future import Future
from asynctensor._runtime.job import blocks_until
from asynctensor._runtime.tasks import submit
from asynctensor._runtime.threads import dedicated
from asynctensor._stores import syscalls
from asynctensor._stores.base import Source, download_checks
from asynctensor._stores.local.path import LocalPath
from asynctensor._stores.local.sink import LocalSink, temporary_stem
from asynctensor._stores.local.source import LocalSource, reading
from asynctensor._stores.remote.client import RemoteObject
from asynctensor._stores.remote.source import HEAD_BYTES, RemoteSource, open_object
from asynctensor._stores.turn import Turn

_FOLDER_PREFIX = "asynctensor-"  # other programs name theirs by digests too, and those must not be evicted
_LOCK_NAME = "lock"
_LEFT_FREE = 0.2  # of the space that the cache could have, which is its own and the free; arbitrary
_DIGEST = re.compile("[0-9a-f]{32}")
_FOLDER = re.compile(_FOLDER_PREFIX + _DIGEST.pattern)
_SAME_DATE = timedelta(seconds=2)  # HTTP's dates have whole seconds, so a file this new may change and keep its date
# The parameters with which the clouds sign a URL. Any other may choose the file.
_SIGNING = re.compile(
    r"(x-amz-[\w-]+|x-goog-[\w-]+|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id"
    r"|sig|se|st|sp|spr|sr|sv|skoid|sktid|skt|ske|sks|skv)=",
    re.IGNORECASE,
)

# A load of many shards opens each again for every read, so its later downloads must not evict its earlier ones.
_folders_in_use: WeakKeyDictionary[LocalSource, str] = WeakKeyDictionary()


def checked_cache_dir(folder: object) -> str:
    """The caller's `cache_dir`, fixed now, as the working folder may change."""
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"cache_dir must be the path of a folder, not a {type(folder).__name__}")
    path = os.fsdecode(folder)
    if "://" in path:
        raise ValueError("cache_dir must be a folder on this machine, not a URL")
    return LocalPath(os.path.expanduser(path)).path


def open_through_cache(remote: RemoteObject) -> Source:
    """Open the object itself if its client has no cache. It blocks for as long as the download takes."""
    source = open_object(remote)
    if remote.client.cache_dir is None or not source.size:  # an empty one may be the marker of a folder
        return source
    with closing(source):
        folder = os.path.join(remote.client.cache_dir, _FOLDER_PREFIX + _digest(_identity(remote)))
        path = os.path.join(folder, _name_of_version(source))
        copy = _open_copy(path, source) or _download_in_turn(source, path)
    _folders_in_use[copy] = folder
    with suppress(OSError):  # the cache may be another user's
        os.utime(folder)
    return copy


def _download_in_turn(source: RemoteSource, path: str) -> LocalSource:
    folder = os.path.dirname(path)
    turn = Turn(LocalPath(folder), _LOCK_NAME, durable=False)
    turn.take()
    copy = None
    try:
        if (copy := _open_copy(path, source)) is None:
            _remove_old_files(folder, temporaries=turn.is_enforced)
            _make_room(os.path.dirname(folder), source.size)
            copy = _download(source, path)
        return copy
    finally:
        turn.end(failed=copy is None)


class _CachedCopy(LocalSource):
    def drop_cached_copy(self) -> bool:
        with suppress(OSError):
            os.unlink(self._path)
        return not os.path.exists(self._path)


def _open_copy(path: str, source: RemoteSource) -> LocalSource | None:
    """None if there is none, or if its size or its first bytes are not those that the server has just given."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return None
    try:
        head = _head_of(source)
        with reading(source.name):
            if os.fstat(descriptor).st_size == source.size and os.pread(descriptor, len(head), 0) == head:
                return _CachedCopy(descriptor, path, source.name)
    except BaseException:
        syscalls.close_quietly(descriptor)
        raise
    syscalls.close_quietly(descriptor)
    return None


def _head_of(source: RemoteSource) -> bytes:
    return source.read(0, min(source.size, HEAD_BYTES))


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _identity(remote: RemoteObject) -> tuple[object, ...]:
    query = urlsplit(remote.client.url).query.split("&") if remote.client.is_web else []
    return remote.name, sorted(remote.client.endpoints), [each for each in query if not _SIGNING.match(each)]


def _name_of_version(source: RemoteSource) -> str:
    """A new name each time, if the server gives nothing that tells this version from the next."""
    size, mark = source.version
    # obstore gives the start of 1970 for a missing date.
    if isinstance(mark, datetime) and (not mark.timestamp() or datetime.now(UTC) - mark < _SAME_DATE):
        return os.urandom(16).hex()
    return _digest(size, str(mark), _head_of(source))


def _make_room(cache_dir: str, nbytes: int) -> None:
    """Remove the copies that have gone unused for longest, until `nbytes` more leave enough of the disk free."""
    disk = shutil.disk_usage(cache_dir)
    if not disk.total or disk.free - nbytes >= _LEFT_FREE * disk.total:  # some mounts give no size
        return
    copies = []
    for name in filter(_FOLDER.fullmatch, os.listdir(cache_dir)):
        folder = os.path.join(cache_dir, name)
        with suppress(OSError):  # another process is evicting too
            size = sum(os.path.getsize(f"{folder}/{each}") for each in filter(_DIGEST.fullmatch, os.listdir(folder)))
            copies.append((os.path.getmtime(folder), folder, size))
    lacking = nbytes + _LEFT_FREE * (disk.free + sum(size for _, _, size in copies)) - disk.free
    alive = filter(None, [reference() for reference in _folders_in_use.keyrefs()])  # other threads add to it
    in_use = {_folders_in_use[copy] for copy in alive if copy.is_open}
    for _, folder, size in sorted(copies):
        if lacking > 0 and size and folder not in in_use:
            lacking -= size
            with suppress(OSError):
                _remove_old_files(folder, temporaries=False)
                os.rmdir(folder)


def _remove_old_files(folder: str, *, temporaries: bool) -> None:
    """Other versions stay readable for whoever has them open or mapped. `temporaries` are those of killed processes."""
    for name in os.listdir(folder):
        if _DIGEST.fullmatch(name) or (temporaries and temporary_stem(name) is not None):
            with suppress(OSError):
                os.unlink(os.path.join(folder, name))


def _download(source: RemoteSource, path: str) -> LocalSource:
    """A copy that does not match its checksums is not kept. It is given all the same, for the read to report."""
    sink = LocalSink(path, path, source.size, durable=True, allow_direct=False)
    try:
        _copy(source, sink)
        copy = LocalSource(os.dup(sink.descriptor), path, source.name, cached=True)
        try:
            if all(check(copy) for check in download_checks):
                sink.finish()
                sink.publish()
        except BaseException:
            copy.close()
            raise
        return copy
    finally:
        sink.abort()


def _copy(source: RemoteSource, sink: LocalSink) -> None:
    """Requests run side by side, but only this thread writes, so a failure need not wait for them."""
    replies: deque[Future[bytes]] = deque()
    offsets = range(0, source.size, source.piece_bytes)
    unasked = iter(offsets)
    for offset in offsets:
        for start in islice(unasked, source.window - len(replies)):
            replies.append(submit(dedicated, source.read, start, min(source.piece_bytes, source.size - start)))
        blocks_until(replies[0])
        data = replies.popleft().result()
        with syscalls.naming(sink.name):
            syscalls.write_fully(sink.descriptor, [memoryview(data)], offset)
