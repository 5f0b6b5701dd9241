"""`RootLock`: one writer at a time for a root, in a folder or in a bucket. All of it blocks.

The lock is a file directly under the root, and works in two ways.

- It *refuses* a second writer. In a folder that is the filesystem's lock, and in a bucket a `Lease`.
- It *fences* a writer that could not refuse the second: it was silent for too long, or the filesystem has no locks.
  Each holder puts a random id in the file. A writer calls `check` before it commits or removes anything, and once it
  has found another's id there, it never writes again.
"""

import errno
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from asynctensor._runtime.job import Job
from asynctensor._stores.base import Location
from asynctensor._stores.lease import Lease
from asynctensor._stores.local.file_lock import FileLock
from asynctensor._stores.local.path import LocalPath
from asynctensor._stores.resolve import locate_root

_ID_BYTES = 17  # 16 digits and a newline


class RootLock:
    """One job at a time uses it. Making one does no I/O, and dropping one lets go of the lock.

    Args:
        root: The folder or URL.
        name: The name of the lock's file.
        owner: What messages call the writer, such as "Checkpointer".
        temporary: Whether a folder's lock file is removed at the release.
    """

    def __init__(
        self, root: str | os.PathLike[str] | Location, name: str, owner: str, *, temporary: bool = False
    ) -> None:
        self._root = locate_root(root)
        self._file = self._root.child(name)
        self._owner = owner
        self._is_temporary = temporary
        self._hold: _LockedFile | Lease | None = None
        self._let_go: Callable[[], object] = lambda: None
        self._process = os.getpid()
        self._is_fenced = False

    @property
    def is_held(self) -> bool:
        """False in a forked child, which does not have its parent's lock."""
        return self._hold is not None and self._process == os.getpid()

    @property
    def may_have_rival(self) -> bool:
        """Whether the holder before this one may be alive, and so may make one more commit before it notices."""
        return isinstance(self._hold, Lease) and self._hold.may_have_rival

    def take(self, job: Job[Any] | None = None, *, may_displace: Callable[[], bool] | None = None) -> bool:
        """Hold the lock, or raise BlockingIOError. `job` and `may_displace` are those of `Lease`.

        Returns:
            Whether it was not held before, so that whatever the writer knows of the root may be out of date.
        """
        self._check_not_taken_over()
        if self._hold is not None and self.is_held:
            if self._hold.is_in_place():
                return False
            self.release()
        self._root.make_folder(durable=True)
        hold: _LockedFile | Lease
        try:
            if isinstance(self._file, LocalPath):
                hold = _LockedFile(self._file, self._is_temporary)
            else:
                hold = Lease(self._file, job, may_displace)
        except BlockingIOError as error:
            raise self.refusal(str(error.strerror)) from None
        self._hold = hold
        self._process = os.getpid()
        self._let_go = finalizer = weakref.finalize(self, hold.release)
        finalizer.atexit = False  # saves go on after the handlers of `atexit`
        return True

    def check(self) -> None:
        """Raise BlockingIOError if another writer has had the root since `take`, or may have."""
        self._check_not_taken_over()
        if self._hold is None or not self._hold.is_in_place():
            raise self.refusal("The lock's file was removed during the write")

    def _check_not_taken_over(self) -> None:
        if self._hold is not None and self.is_held and not self._hold.is_ours():
            self._is_fenced = True
            self.release()
        if self._is_fenced:
            raise self.refusal("Taken over by another writer, so this one writes no more")

    def release(self) -> None:
        hold = self._hold if self.is_held else None
        self._hold = None
        if hold is not None:
            self._let_go()
        if isinstance(hold, Lease):
            hold.wait_until_released()

    def refusal(self, cause: str) -> BlockingIOError:
        reason = f"{cause}; only one {self._owner} at a time may write to a root, though any may read it"
        return BlockingIOError(errno.EAGAIN, reason, self._root.name)


class _LockedFile:
    """A folder's lock file, with the holder's id in it."""

    def __init__(self, file: LocalPath, temporary: bool) -> None:
        self._lock = FileLock(file.path, file.name, temporary=temporary)
        self.is_in_place = self._lock.is_in_place
        self.release = self._lock.release
        try:
            # A full disk must not keep a writer from deleting a step. The id that is there then serves.
            with suppress(OSError), open(self._lock.path, "r+b") as stream:
                stream.write(b"%s\n" % os.urandom(8).hex().encode())
            self._id = self._read_id()
        except BaseException:
            self.release()
            raise

    def is_ours(self) -> bool:
        return self._read_id() in (self._id, b"")

    def _read_id(self) -> bytes:
        """Open the file anew, since only then does a network filesystem show what another machine wrote."""
        try:
            with open(self._lock.path, "rb", buffering=0) as stream:
                return stream.read(_ID_BYTES)
        except FileNotFoundError:  # another writer may have put its id there, and removed the file when it closed
            return self._lock.read(_ID_BYTES)
