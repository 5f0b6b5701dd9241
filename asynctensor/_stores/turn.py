"""Take turns in a local folder, across processes, by a lock file that is there only during a turn."""

from contextlib import suppress
from typing import Any

from asynctensor._runtime.future import Future
from asynctensor._runtime.job import Job, blocks_until
from asynctensor._stores.base import Location
from asynctensor._stores.local.file_lock import FileLock
from asynctensor._stores.local.path import LocalPath

_POLL_SECONDS = 0.02  # a blocking wait for a lock could not be cancelled


class Turn:
    """Taking it makes the folder. In an object store it is always free. All of it blocks."""

    def __init__(self, folder: Location, lock_name: str, *, durable: bool) -> None:
        self._folder = folder
        self._file = folder.child(lock_name)
        self._durable = durable
        self._made_folder = False
        self._lock: FileLock | None = None

    @property
    def is_enforced(self) -> bool:
        """Whether no other writer can be at work in the folder."""
        return self._lock is not None and self._lock.is_enforced

    def try_to_take(self) -> bool:
        self._made_folder |= self._folder.make_folder(durable=self._durable)
        if not isinstance(self._file, LocalPath):
            return True
        try:
            self._lock = FileLock(self._file.path, self._file.name, temporary=True)
        except BlockingIOError:
            return False
        except FileNotFoundError:  # another writer may just have removed the folder
            if self._folder.make_folder(durable=self._durable):
                self._made_folder = True
                return False
            raise
        return True

    def take(self, job: Job[Any] | None = None) -> None:
        """Wait for the turn. Cancelling `job` ends the wait."""
        cancellation = Future[None]() if job is None else job.cancellation
        while not self.try_to_take():
            blocks_until(cancellation, _POLL_SECONDS)
            if job is not None:
                job.check()

    def end(self, failed: bool) -> None:
        """After a failure, a folder that was made for this turn is removed if it is empty."""
        if self._lock is not None:
            self._lock.release()
        if failed and self._made_folder:
            with suppress(OSError):
                self._folder.remove_folder()
