"""What `open` and `create` share: a file that is open for a `with` or `async with` block, and its transfers.

`__aenter__` and `__aexit__` run on the caller's event loop. The other coroutines are ours, and run on our threads.
"""

import threading
from abc import ABC, abstractmethod
from typing import Any, Self

from asynctensor._runtime.job import Job, blocks_until
from asynctensor._runtime.loops import drain, until_done
from asynctensor._runtime.tasks import all_ended, spawn
from asynctensor._runtime.transfer import Transfer


class Session(ABC):
    """However the block is left, no transfer touches the caller's memory afterwards and the file is closed."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._state = "new"
        self._lock = threading.RLock()
        self._jobs: set[Job[Any]] = set()

    @abstractmethod
    def _start_opening(self, job: Job[None]) -> None: ...

    def _start_finishing(self) -> Job[None] | None:
        """What a block that ends without an exception must still do."""
        return None

    @abstractmethod
    async def _release(self) -> None:
        """Close the file. No job is running."""

    def _admit(self, job: Job[Any]) -> None:
        job.on_end(lambda: self._jobs.discard(job))
        self._jobs.add(job)

    def _check_open(self) -> None:
        if self._state != "open":
            raise ValueError(f"{self._name} is not open; use it inside its `with` or `async with` block")

    def _begin(self) -> Transfer[None]:
        with Job[None](f"the opening of {self._name}", kind="opening") as job:
            self._admit(job)
            self._start_opening(job)
        return Transfer(job)

    def _enter(self) -> None:
        if self._state != "new":
            raise ValueError(f"{self._name} has been entered already; open it again")
        self._state = "opening"

    def _leave(self, failed: bool) -> Job[None] | None:
        with self._lock:
            self._state = "closed"
        if failed:
            self._cancel_jobs()
        return None if failed else self._start_finishing()

    def _cancel_jobs(self) -> None:
        for job in self._jobs.copy():
            job.cancel()

    async def _close(self) -> None:
        await all_ended([job.outcome for job in self._jobs.copy()])
        await self._release()

    def __enter__(self) -> Self:
        self._enter()
        try:
            self._begin().result()
        except BaseException as error:
            self.__exit__(type(error))
            raise
        self._state = "open"
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        last = self._leave(failed=kind is not None)
        closed = spawn(self._close())
        try:
            blocks_until(closed)
        except BaseException:
            self._cancel_jobs()
            blocks_until(closed)
            raise
        if last is not None:
            last.collect()

    async def __aenter__(self) -> Self:
        self._enter()
        try:
            await self._begin()
        except BaseException as error:
            await self.__aexit__(type(error))
            raise
        self._state = "open"
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        last = self._leave(failed=kind is not None)
        closed = spawn(self._close())
        if kind is GeneratorExit:  # the task was dropped, and cannot await
            return
        try:
            await until_done(closed)
        except BaseException:
            self._cancel_jobs()
            await drain(closed)
            raise
        if last is not None:
            last.collect()
