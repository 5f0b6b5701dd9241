"""Keep the writers of one local folder apart, across processes. In an object store, conditional writes do that."""

import errno
from typing import Any, Self

from asynctensor._runtime.job import Job
from asynctensor._runtime.tasks import call
from asynctensor._runtime.threads import unbounded
from asynctensor._stores import descriptors
from asynctensor._stores.base import SERVER_PATIENCE, Location
from asynctensor._stores.turn import Turn

LOCK_NAME = ".asynctensor.lock"


def lost_race(folder: Location) -> FileExistsError:
    reason = "Another save to this folder was committed while this one was written; that one stays, so save again"
    return FileExistsError(errno.EEXIST, reason, folder.name)


class FolderLock:
    """For `async with`, in a job with a file slot. It makes the folder, and removes it again if that is left empty."""

    def __init__(self, job: Job[Any], folder: Location, *, durable: bool) -> None:
        self._job = job
        self._folder = folder
        self._turn = Turn(folder, LOCK_NAME, durable=durable)

    @property
    def is_enforced(self) -> bool:
        return self._turn.is_enforced

    async def __aenter__(self) -> Self:
        try:
            if not await call(self._folder.pool, self._turn.try_to_take):
                descriptors.leave_slot(self._job)
                self._job.patience = min(self._job.patience, SERVER_PATIENCE)
                await call(unbounded, self._turn.take, self._job)
                await descriptors.take_slot(self._job)
        except Exception:
            await self.__aexit__(Exception)
            raise
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await call(self._folder.pool, self._turn.end, kind is not None)
