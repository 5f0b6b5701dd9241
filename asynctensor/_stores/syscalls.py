"""System calls on descriptors, made whole: short counts are continued, and errors name the file."""

import ctypes
import errno
import fcntl
import mmap
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from asynctensor._runtime.settings import HUGE_PAGE, IOV_MAX

O_DIRECT: int = getattr(os, "O_DIRECT", 0)
_ENOTSUPP = 524  # the kernel's own, which NFS and Cray's DVS let out
# How a filesystem says that it lacks a call.
UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, _ENOTSUPP)
# EFAULT is for memory that a disk cannot reach, and ENOMEM for pages that cannot be pinned.
DIRECT_REFUSALS = (*UNSUPPORTED, errno.EFAULT, errno.ENOMEM, errno.EPERM)
LINK_REFUSALS = (*UNSUPPORTED, errno.EPERM, errno.EACCES, errno.EXDEV, errno.EMLINK)
_MADV_POPULATE_READ = 22  # Linux 5.14 and later
_MEMORY_FILESYSTEMS = (0x01021994, 0x858458F6)  # tmpfs and ramfs, by their statfs magic numbers
_LINUX = sys.platform == "linux"

_libc = ctypes.CDLL(None, use_errno=True)
_quick_libc = ctypes.PyDLL(None)  # keeps the GIL, for calls that never wait
for _each in (_libc, _quick_libc):
    _each.mmap.restype = ctypes.c_ssize_t
    _each.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    _each.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_quick_libc.mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p)


@contextmanager
def naming(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is not None and error.filename2 is not None:
            raise OSError(error.errno, error.strerror, name) from None
        if error.errno is not None:
            error.filename = name  # the caller's name for it, not a temporary one
        raise


def read_fully(descriptor: int, views: Sequence[memoryview], offset: int) -> int:
    """Gives the count, which is short only at the end of the file."""
    return _continue(os.preadv, descriptor, views, offset)


def write_fully(descriptor: int, views: Sequence[memoryview], offset: int) -> None:
    if _continue(os.pwritev, descriptor, views, offset) < sum(map(len, views)):
        raise OSError(errno.EIO, "a write made no progress")


def _continue(move: Callable[..., int], descriptor: int, views: Sequence[memoryview], offset: int) -> int:
    left = [view for view in views if len(view)]
    first = total = 0
    while first < len(left):
        count = move(descriptor, left[first : first + IOV_MAX], offset + total)
        if count == 0:
            break
        total += count
        while first < len(left) and count >= len(left[first]):
            count -= len(left[first])
            first += 1
        if count:
            left[first] = left[first][count:]
    return total


def sync(descriptor: int) -> None:
    """Never retried: after a failure the pages may be gone, and a second call would succeed."""
    if hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:  # SMB and other mounts have only the plain call
            if error.errno not in (errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY):
                raise
    os.fsync(descriptor)


def sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:  # some network filesystems have no such call
            raise
    finally:
        os.close(descriptor)


def reopen_direct(descriptor: int, flags: int) -> int | None:
    """A second descriptor of the same file that bypasses the page cache, unless that is refused."""
    try:
        return os.open(f"/proc/self/fd/{descriptor}", flags | O_DIRECT) if O_DIRECT else None
    except OSError:
        return None


def reserve(descriptor: int, nbytes: int) -> None:
    """Allocate blocks, so that a full disk shows early and direct writes need not queue to extend the file.

    `os.posix_fallocate` would write zeros where the filesystem cannot do this.
    """
    if _LINUX and _libc.fallocate(descriptor, 0, ctypes.c_long(0), ctypes.c_long(nbytes)):
        code = ctypes.get_errno()
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(code, os.strerror(code))


def is_in_memory(descriptor: int) -> bool:
    statfs = (ctypes.c_ulong * 32)()
    return _LINUX and _libc.fstatfs(descriptor, statfs) == 0 and statfs[0] & 0xFFFFFFFF in _MEMORY_FILESYSTEMS


def fill_cache(descriptor: int, offset: int, nbytes: int) -> None:
    """Bring a range into the page cache, and wait for that. It is a hint, so a read must still follow.

    A mapping that is advised as huge gets the cache's largest pages, which cost the least to fill and to copy from.
    """
    start = offset - offset % HUGE_PAGE
    length = offset + nbytes - start
    address = _libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, start) if _LINUX else -1
    is_filled = False
    if address != -1:
        _libc.madvise(address, length, mmap.MADV_HUGEPAGE)
        is_filled = not _libc.madvise(address, length, _MADV_POPULATE_READ)
        _libc.munmap(address, length)
    if not is_filled and hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(descriptor, offset, nbytes, os.POSIX_FADV_WILLNEED)


def cached_samples(descriptor: int, size: int, count: int) -> list[bool]:
    """Whether the middle page of each of `count` equal parts is in the page cache. No disk is waited for."""
    pages = [(2 * part + 1) * size // (2 * count) // mmap.PAGESIZE * mmap.PAGESIZE for part in range(count)]
    beyond = size + (1 << 30)  # past the largest page that could hold the file's end
    beyond -= beyond % mmap.PAGESIZE
    address = _quick_libc.mmap(None, beyond + 1, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == -1:
        return [True] * count
    state = ctypes.create_string_buffer(1)
    *cached, is_misleading = [
        _quick_libc.mincore(address + page, 1, state) != 0 or bool(state.raw[0] & 1) for page in (*pages, beyond)
    ]
    _quick_libc.munmap(address, beyond + 1)
    # For a file that the caller neither owns nor may write, Linux calls every page cached, even one that cannot be.
    return _readable_at_once(descriptor, pages) if is_misleading and _LINUX else cached


def _readable_at_once(descriptor: int, pages: list[int]) -> list[bool]:
    """A miss starts a read of that page, so each call samples others, or the next would find them all cached."""
    cached, byte = [], [bytearray(1)]
    shift = int.from_bytes(os.urandom(4)) % (pages[0] // mmap.PAGESIZE + 1) * mmap.PAGESIZE
    with suppress(OSError):  # the filesystem cannot tell
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # no reading ahead
        try:
            for page in pages:
                try:
                    cached.append(bool(os.preadv(descriptor, byte, page - shift, os.RWF_NOWAIT)))
                except BlockingIOError:
                    cached.append(False)
        finally:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_NORMAL)
    return cached + [True] * (len(pages) - len(cached))


def close_quietly(*descriptors: int | None) -> None:
    """For files that were only read or are being thrown away. A descriptor is freed even if closing fails."""
    for descriptor in descriptors:
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)


def appends(descriptor: int) -> bool:
    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND)
