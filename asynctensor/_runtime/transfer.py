"""`Transfer`, the handle that callers hold on a job. Its coroutines run on the caller's event loop."""

import sys
from collections.abc import Callable, Coroutine, Generator
from types import TracebackType
from typing import Any, TypeVar, final

from asynctensor._runtime.future import Future
from asynctensor._runtime.job import Completion, blocks_until
from asynctensor._runtime.loops import Scheduler, current_scheduler, drain, running_asyncio, until_done
from asynctensor._runtime.threads import logger, unbounded
from asynctensor._types import Stream

T = TypeVar("T")


@final
class Transfer(Coroutine[Any, Any, T]):
    """Work that has already started, and goes on while the event loop is busy or absent.

    Calls such as ``tensor_copy``, ``save`` and ``load`` make these. Await one from any loop, any number of times, or
    call ``result`` from plain code. Either way gives the work's result or raises its error. Cancelling a task that
    awaits it cancels the work, and the cancellation goes on once nothing touches the caller's memory any more.

    Example:
        >>> saving = at.save(state, "run.safetensors")
        >>> await saving.released  # the state may change again
        >>> await saving  # the file is complete
    """

    __slots__ = ("__weakref__", "_job", "_released", "_runs", "_wait_cancels")

    def __init__(self, job: Completion[T], *, wait_cancels: bool = True) -> None:
        self._job = job
        self._wait_cancels = wait_cancels
        self._released: Transfer[None] | None = None
        self._runs: dict[object, Coroutine[Any, Any, T]] = {}  # by the task whose coroutine this is

    def __await__(self) -> Generator[Any, None, T]:
        return self._wait(self._wait_cancels).__await__()

    async def shielded(self) -> T:
        """Wait for the result, and give it. Cancelling this wait leaves the work running.

        Raises:
            TransferCancelled: The work was cancelled. If it failed, its own error is raised.
        """
        waiting = self._wait(cancels=False)
        del self  # see `Future.result`
        return await waiting

    async def on_stream(self, stream: Stream = None) -> T:
        """Give the result as soon as the work is queued, with a stream ordered after it.

        Where the result is not in device memory, or cannot be ordered by a stream, this waits until the work is done.

        Args:
            stream: The stream on which the result will be used. The default is the current one.

        Raises:
            TransferCancelled: The work was cancelled. If it failed, its own error is raised.

        Example:
            >>> batch = await at.tensor_copy(batch, "cuda:0").on_stream()
        """
        if stream is not None and self._job.check_stream is not None:
            self._job.check_stream(stream)
        handover = self._job.handover
        await self._until(self._wait_cancels, handover)
        return self._hand_over(handover, stream)

    def result(self, timeout: float | None = None) -> T:
        """Block until the work is done, and give its result. Ctrl-C cancels the work.

        Args:
            timeout: The most seconds to wait. By default there is no limit.

        Raises:
            TimeoutError: The time has passed. The work goes on.
            TransferCancelled: The work was cancelled. If it failed, its own error is raised.
        """
        self._job.waiters.append(None)
        try:
            self._block(self._job.outcome, timeout)
            return self._job.collect()
        finally:
            self._job.waiters.pop()
            del self  # see `Future.result`

    @property
    def released(self) -> "Transfer[None]":
        """A transfer that is done when the source may be changed again, whether the work succeeds or not."""
        if self._released is None:
            self._released = Transfer(_Release(self._job), wait_cancels=False)
        return self._released

    @property
    def progress(self) -> tuple[int, int]:
        """``(done_bytes, total_bytes)``. A load's total is 0 until its header has been read."""
        return self._job.done_bytes, self._job.total_bytes

    def done(self) -> bool:
        """Say whether the work has ended, by success, failure or cancellation."""
        return self._job.outcome.done()

    def cancel(self) -> bool:
        """Ask the work to stop. Wait for the transfer to know that it has stopped.

        Returns:
            Whether the work was still running.
        """
        return self._job.cancel()

    def add_done_callback(self, fn: Callable[["Transfer[T]"], object]) -> None:
        """Have a function called when the work has ended.

        It runs on the caller's event loop. Without one it runs on another thread, or at once if the work has already
        ended. An exception that it raises is logged.

        Args:
            fn: The function, which is given this transfer.

        Raises:
            TypeError: ``fn`` is not callable.
        """
        if not callable(fn):
            raise TypeError(f"the callback must be callable, not {fn!r}")

        def run() -> None:
            try:
                fn(self)
            except Exception:
                logger.exception("a done callback of %s failed", self._job.label)

        try:
            schedule: Scheduler = current_scheduler()
        except RuntimeError:
            if self.done():
                return run()
            schedule = unbounded.submit

        def deliver() -> None:
            try:
                schedule(run)
            except RuntimeError:  # the loop has ended
                unbounded.submit(run)

        self._job.outcome.add_callback(deliver)

    def __repr__(self) -> str:
        error = self._job.outcome.error
        if not self.done():
            state = "running"
        elif error is None:
            state = "done"
        else:
            state = type(error).__name__
        return f"<Transfer {self._job.label}: {state}, {self._job.done_bytes} of {self._job.total_bytes} bytes>"

    async def _wait(self, cancels: bool) -> T:
        self._job.waiters.append(None)
        try:
            await self._until(cancels)
            return self._job.collect()
        finally:
            self._job.waiters.pop()
            del self  # see `Future.result`

    async def _until(self, cancels: bool, *earlier: Future[Any]) -> None:
        job = self._job
        if not job.outcome.done():
            job.check_wait_can_end()
        try:
            await until_done(job.outcome, *earlier)
        except GeneratorExit:  # the waiter was dropped, and cannot await
            raise
        except BaseException as interruption:
            await self._interrupt(interruption, cancels)

    async def _interrupt(self, interruption: BaseException, cancels: bool) -> Any:
        if cancels and self.cancel():
            await drain(self._job.outcome)
        try:
            raise interruption
        finally:
            del interruption  # or the traceback would hold itself, and the waiter's arrays, until a collection

    def _block(self, future: Future[Any], timeout: float | None = None) -> None:
        if future.done():
            return
        self._job.check_wait_can_end()
        try:
            if blocks_until(future, timeout):
                return
        except BaseException:
            if self._wait_cancels and self.cancel():
                blocks_until(self._job.outcome)
            raise
        raise TimeoutError(f"{self._job.label} is still running after {timeout} s")

    def _hand_over(self, handover: Future[Callable[[Any], T]], stream: Stream) -> T:
        return self._job.collect() if self.done() else handover.result()(stream)

    # `create_task` takes only coroutines. Each task that runs this one gets a wait of its own.

    def send(self, value: object, /) -> Any:
        """Advance the current task's wait. Only event loops call this."""
        task = _current_task()
        run = self._runs.pop(task, None) or self._wait(self._wait_cancels)
        request = run.send(value)
        self._runs[task] = run
        return request

    def throw(self, kind: Any, value: object = None, traceback: TracebackType | None = None, /) -> Any:
        """Interrupt the current task's wait, as a cancellation does. Only event loops call this."""
        if isinstance(kind, BaseException):
            error = kind
        elif isinstance(value, BaseException):
            error = value
        else:
            error = kind()
        task = _current_task()
        run = self._runs.pop(task, None)
        if run is None:  # cancelled before it first ran
            run = self._interrupt(error, self._wait_cancels)
            request = run.send(None)
        else:
            request = run.throw(error)
        self._runs[task] = run
        return request

    def close(self) -> None:
        """Do nothing, and leave the work running. Every coroutine must have this method."""

    # anyio asks a task's coroutine whether it has started, before it cancels the task.
    cr_running = False
    cr_suspended = True  # type: ignore[assignment,unused-ignore]


class _Release(Completion[None]):
    def __init__(self, job: Completion[Any]) -> None:
        super().__init__(f"the release of {job.label}", of=job)
        self.outcome = self.released = job.released
        job.released.add_callback(self._after.clear)

    def cancel(self) -> bool:
        return False


def job_of(transfer: Transfer[T]) -> Completion[T]:
    return transfer._job


def result_on_stream(transfer: Transfer[T]) -> T:
    """`on_stream` for plain code."""
    handover, either = transfer._job.handover, Future[None]()
    handover.add_callback(either.set)
    transfer._job.outcome.add_callback(either.set)
    transfer._block(either)
    return transfer._hand_over(handover, None)


def _current_task() -> object:
    if (asyncio := running_asyncio()) is not None:
        return asyncio.current_task()
    trio = sys.modules.get("trio")
    if trio is None:
        raise RuntimeError("a Transfer runs as a coroutine only under asyncio or trio; call .result() from plain code")
    return trio.lowlevel.current_task()
