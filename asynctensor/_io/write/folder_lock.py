"""Keep the writers of one local folder apart, across processes. In an object store, conditional writes do that."""

import errno
from contextlib import suppress
from typing import Any, Self

from asynctensor._runtime.job import Job, blocks_until
from asynctensor._runtime.tasks import call
from asynctensor._runtime.threads import unbounded
from asynctensor._stores import descriptors
from asynctensor._stores.base import SERVER_PATIENCE, Location
from asynctensor._stores.local.file_lock import FileLock
from asynctensor._stores.local.path import LocalPath

LOCK_NAME = ".asynctensor.lock"
_POLL_SECONDS = 0.02  # a blocking wait for a lock could not be cancelled


def lost_race(folder: Location) -> FileExistsError:
    reason = "Another save to this folder was committed while this one was written; that one stays, so save again"
    return FileExistsError(errno.EEXIST, reason, folder.name)


class FolderLock:
    """For `async with`, in a job with a file slot. It makes the folder, and removes it again if that is left empty."""

    def __init__(self, job: Job[Any], folder: Location, *, durable: bool) -> None:
        self._job = job
        self._folder = folder
        self._durable = durable
        self._made_folder = False
        self._lock: FileLock | None = None

    @property
    def is_enforced(self) -> bool:
        """Whether no other writer can be at work in the folder."""
        return self._lock is not None and self._lock.is_enforced

    async def __aenter__(self) -> Self:
        try:
            if not await call(self._folder.pool, self._try_to_take):
                descriptors.leave_slot(self._job)
                self._job.patience = min(self._job.patience, SERVER_PATIENCE)
                await call(unbounded, self._wait)
                await descriptors.take_slot(self._job)
        except Exception:
            await self.__aexit__(Exception)
            raise
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await call(self._folder.pool, self._let_go, kind is not None)

    def _try_to_take(self) -> bool:
        self._made_folder |= self._folder.make_folder(durable=self._durable)
        file = self._folder.child(LOCK_NAME)
        if not isinstance(file, LocalPath):
            return True
        try:
            self._lock = FileLock(file.path, file.name, temporary=True)
        except BlockingIOError:
            return False
        except FileNotFoundError:  # another writer's failure may just have removed the folder
            if self._folder.make_folder(durable=self._durable):
                self._made_folder = True
                return False
            raise
        return True

    def _wait(self) -> None:
        while not self._try_to_take():
            blocks_until(self._job.cancellation, _POLL_SECONDS)
            self._job.check()

    def _let_go(self, failed: bool) -> None:
        if self._lock is not None:
            self._lock.release()
        if failed and self._made_folder:
            with suppress(OSError):
                self._folder.remove_folder()
