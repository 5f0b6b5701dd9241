"""An exclusive lock on a local file, which ends with the process that took it.

A classic POSIX lock belongs to the process, which loses it when it closes any descriptor of the file, as a backup of
the folder does. So this lock belongs to one open file. A fork shares that open file, and a data loader's worker would
keep its dead parent's lock, so a forked child closes its copy at once.
"""

import errno
import fcntl
import os
import struct
import threading
from contextlib import suppress
from typing import ClassVar

from asynctensor._stores import syscalls
from asynctensor._stores.local.mount import check_can_save

_BUSY = (errno.EAGAIN, errno.EACCES)
_NO_LOCKS = (*syscalls.UNSUPPORTED, errno.ENOLCK)
_GONE = (errno.ENOENT, errno.ESTALE)  # NFS gives the latter for an open file that another machine has removed


class FileLock:
    """Making one takes the lock, or raises BlockingIOError. A `temporary` file is removed when it is released."""

    # By path. On a filesystem without locks, this still keeps the writers of one process apart.
    _held: ClassVar[dict[str, "FileLock"]] = {}
    _guard = threading.Lock()  # a fork waits for it, and so finds every descriptor in `_held`

    def __init__(self, path: str, name: str, *, temporary: bool) -> None:
        self.path = os.path.realpath(path)
        self._is_temporary = temporary
        with FileLock._guard, syscalls.naming(name):
            if self.path in FileLock._held:
                raise BlockingIOError(errno.EAGAIN, "Locked by another writer in this process")
            try:
                self._descriptor = os.open(self.path, os.O_CREAT | os.O_RDWR, 0o666)
            except OSError as error:
                if error.errno in (*syscalls.UNSUPPORTED, errno.EPERM):
                    check_can_save(os.path.dirname(self.path))  # which may name the cause
                raise
            try:
                self.is_enforced = self._take()
            except OSError:
                syscalls.close_quietly(self._descriptor)
                raise
            FileLock._held[self.path] = self

    def _take(self) -> bool:
        """Lock the open file, and say whether the filesystem has locks."""
        if self._is_temporary:
            with suppress(OSError):  # whoever may write in the folder may take it over
                os.fchmod(self._descriptor, 0o666)
        try:
            _set_lock(self._descriptor, locked=True)
        except OSError as error:
            if error.errno in _BUSY:
                raise BlockingIOError(errno.EAGAIN, "Locked by another process") from None
            if error.errno in _NO_LOCKS:
                return False
            if error.errno == errno.ESTALE:
                raise BlockingIOError(errno.EAGAIN, "Removed by the process that held it") from None
            raise
        if not self.is_in_place():
            raise BlockingIOError(errno.EAGAIN, "Removed by the process that held it")
        return True

    def is_in_place(self) -> bool:
        """Say whether the path still names the locked file. If not, the lock keeps nobody out."""
        try:
            return os.path.samestat(os.fstat(self._descriptor), os.stat(self.path))
        except OSError as error:
            if error.errno not in _GONE:
                raise
            return False

    def read(self, nbytes: int) -> bytes:
        """Read the start of the locked file, even if it has lost its name. On NFS, its bytes are then lost too."""
        try:
            return os.pread(self._descriptor, nbytes, 0)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            return b""

    def release(self) -> None:
        """Let go of the lock. This takes no lock of Python's and does not raise, so a finalizer may call it."""
        if FileLock._held.get(self.path) is not self:
            return
        if self._is_temporary:
            self._remove_file()
        with suppress(OSError):  # closing alone would leave it with a child that has only just been forked
            _set_lock(self._descriptor, locked=False)
        del FileLock._held[self.path]
        syscalls.close_quietly(self._descriptor)

    def _remove_file(self) -> None:
        with suppress(OSError):
            if not self.is_in_place():  # what is there now is another writer's
                return
        with suppress(OSError):
            os.unlink(self.path)

    @classmethod
    def _forget_in_child(cls) -> None:
        syscalls.close_quietly(*(lock._descriptor for lock in cls._held.values()))
        cls._held.clear()
        cls._guard.release()


os.register_at_fork(
    before=FileLock._guard.acquire, after_in_parent=FileLock._guard.release, after_in_child=FileLock._forget_in_child
)


def _set_lock(descriptor: int, *, locked: bool) -> None:
    # Linux's locks of open files are preferred: some cluster filesystems keep `flock` within one machine.
    if hasattr(fcntl, "F_OFD_SETLK"):
        kind = fcntl.F_WRLCK if locked else fcntl.F_UNLCK
        whole_file = struct.pack("hhqqi4x", kind, os.SEEK_SET, 0, 0, 0)
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, whole_file)
    else:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if locked else fcntl.LOCK_UN)
