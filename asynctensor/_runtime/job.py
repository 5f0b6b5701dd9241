"""The working side of a transfer.

A `Job` is made on the caller's thread, and is inert until it is started, usually by `launch`. Before that, others
register what it must run after and what is to happen at its end. Its coroutine then runs on the workers: it waits for
its predecessors, does its work, and ends exactly once, with a value or an error.

Three futures tell the world where it stands. `cancellation` is a request, which the work notices between chunks and
in `until`; nothing is ever interrupted, so a job that has ended touches no memory. `released` is set when the source
is read no more, and `outcome` last of all. A failure that nobody collects is logged.

`Completion` is the part that a `Transfer` needs. It also stands alone, for a moment of another job.
"""

import atexit
import math
import os
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import Any, Generic, Protocol, Self, TypeVar

from asynctensor._errors import TransferCancelled
from asynctensor._runtime import tracing
from asynctensor._runtime.failures import drop_frames, drop_own_frames, for_one_waiter, free_memory_of
from asynctensor._runtime.fork import after_fork, keep_forever
from asynctensor._runtime.future import Future
from asynctensor._runtime.progress import ProgressOption, Reporter, check_progress
from asynctensor._runtime.settings import settings
from asynctensor._runtime.tally import tally
from asynctensor._runtime.tasks import Task, first_of, running
from asynctensor._runtime.threads import logger, run_owed_tasks, wait_until_idle, workers
from asynctensor._runtime.watch import Watch

T = TypeVar("T")
U = TypeVar("U")

_EXIT_SECONDS = 5.0  # how long an ending program waits for a cancelled job that is stuck in a user's code
# Only the main thread runs signal handlers, and a signal that the kernel gives to another thread does not wake it.
_SIGNAL_SECONDS = 0.05

active_jobs: set["Job[Any]"] = set()
after_last_job: list[Callable[[], object]] = []  # what an ending program calls once its jobs have ended
before_python_ends: list[Callable[[], object]] = []  # and what it calls last, when no job can start any more
_failed: "weakref.WeakSet[Completion[Any]]" = weakref.WeakSet()


class Blocker(Protocol):
    """Something that a job waits for, and that may itself be waiting. It serves to find waits that cannot end."""

    def blockers(self) -> list["Blocker"]: ...


def waited_for(first: Blocker) -> list[Blocker]:
    """`first`, and all that it waits for, directly or not."""
    seen: dict[Blocker, None] = {}
    unseen = [first]
    while unseen:
        blocker = unseen.pop()
        if blocker not in seen:
            seen[blocker] = None
            unseen += blocker.blockers()
    return list(seen)


class Completion(Generic[T]):
    _uncollected: BaseException | None = None
    runs_user_code = False  # its failure then keeps its traceback
    check_stream: Callable[[object], object] | None = None  # of the one that a caller gives for the handover

    def __init__(self, label: str, *, total_bytes: int = 0, of: "Completion[Any] | None" = None) -> None:
        """`of` is the job that this is a moment of, no later than its release."""
        self.label = label
        self.outcome: Future[T] = Future()
        self.released: Future[None] = Future()
        self.cancellation: Future[None] = Future()
        # Set when the device work is all queued: a function that orders a stream after it and gives the result.
        self.handover: Future[Callable[[Any], T]] = Future()
        self.waiters: list[object] = []  # an entry for each caller that will be given the outcome
        self.hurried_by: list[list[object]] = []  # lists of waiters; while one has any, background work does not yield
        if of is not None:
            of.hurried_by.append(self.waiters)
        self.done_bytes, self.total_bytes = 0, total_bytes
        self._after: list[tuple[Blocker, Future[Any]]] = [] if of is None else [(of, of.released)]
        self._on_release: list[Callable[[], object]] = []
        self._on_end: list[Callable[[], object]] = []
        self._process: int = _process if of is None else of._process

    def on_release(self, callback: Callable[[], object]) -> None:
        """Register these before the start. They run before any waiter wakes, the last first, and must not block."""
        self._on_release.append(callback)

    def on_end(self, callback: Callable[[], object]) -> None:
        self._on_end.append(callback)

    def end(self, value: object = None, error: BaseException | None = None) -> None:
        if error is None:
            self.done_bytes = self.total_bytes
        else:
            (drop_own_frames if self.runs_user_code else drop_frames)(error)
            if not (isinstance(error, TransferCancelled) and self.cancelled):
                self._uncollected = error
                _failed.add(self)
        self._after, self.handover = [], Future()
        Completion.release(self)
        while self._on_end:
            self._on_end.pop()()
        self._retire(error)
        self.outcome.set(value, error)

    def _retire(self, error: BaseException | None) -> None:
        pass

    def release(self) -> None:
        """The source is read no more."""
        with suppress(IndexError):
            while True:
                self._on_release.pop()()
        self.released.set()

    def cancel(self) -> bool:
        if self.outcome.done() or self._process != _process:
            return False
        self.cancellation.set()
        return True

    def cancel_later(self) -> None:
        """For finalizers, which may run while their thread holds one of the locks that a cancellation takes."""
        if not self.outcome.done():
            workers.submit(self.cancel)

    @property
    def cancelled(self) -> bool:
        return self.cancellation.done()

    @property
    def is_hurried(self) -> bool:
        return any(self.hurried_by)

    @property
    def has_unseen_failure(self) -> bool:
        return self._uncollected is not None

    def mark_collected(self) -> None:
        """Its failure reaches the user another way, so it need not be logged."""
        self._uncollected = None

    def collect(self) -> T:
        """The result, once it has ended."""
        self.mark_collected()
        if self.outcome.error is not None:
            try:
                raise for_one_waiter(self.outcome.error)
            finally:
                del self  # see `Future.result`
        return self.outcome.result()

    def blockers(self) -> list[Blocker]:
        return [earlier for earlier, future in list(self._after) if not future.done()]

    def check_wait_can_end(self) -> None:
        if self._process != _process:
            raise RuntimeError(f"{self.label} belongs to the process that this one was forked from")
        if running.job is not None and running.job in waited_for(self):
            raise RuntimeError(f"this wait could never end: {self.label} waits for the function that is calling")

    def log_unseen_failure(self) -> None:
        error, self._uncollected = self._uncollected, None
        if error is not None and self._process == _process:
            logger.error("%s failed, and nobody waited for it", self.label, exc_info=error)

    __del__ = log_unseen_failure


class Job(Completion[T]):
    """Whoever lets others know of one before `launch` does so inside `with`, which ends it after a Ctrl-C."""

    # The seconds without progress after which an optimizer's step stops waiting for this job. It is 0 for a job that
    # depends on a peer, on an event loop or on a user's code, since those may be waiting for the step.
    patience = math.inf

    def __init__(self, label: str, *, kind: str, total_bytes: int = 0, progress: ProgressOption = None) -> None:
        """`label` names it in messages. `kind` is its key in `statistics()`, which users' dashboards rely on."""
        check_progress(progress)
        super().__init__(label, total_bytes=total_bytes)
        self.kind = kind
        self.settings = settings()
        self.watch = Watch()
        # Set before any caller learns that the destinations are filled. On a device they are so behind these events.
        self.written: Future[list[Any]] = Future()
        self._reporter = Reporter(progress, label) if progress else None
        self._lock = threading.Lock()
        self._unstarted = [True]
        self._task: Task[None] | None = None
        self._began = tracing.now()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is not None:
            self.cancel()
            if self._claim_start():
                self.end(error=self._cancelled_error())

    def run_after(self, earlier: Blocker, moment: Future[Any]) -> None:
        """Start only once `moment` is done, which is up to `earlier`."""
        self._after.append((earlier, moment))

    def start(self, work: Callable[[], Awaitable[T]], *, outlives_main: bool = False) -> None:
        """With `outlives_main`, an ending program waits for the work."""
        self._task = Task(self._run([work]), workers)
        active_jobs.add(self)
        if outlives_main:
            _keeper.hold(self)
        self._task.schedule()

    def _claim_start(self) -> bool:
        with suppress(IndexError):
            return self._unstarted.pop()
        return False

    async def _run(self, pending: list[Callable[[], Awaitable[T]]]) -> None:
        """`pending` is emptied before the end, since the work holds the caller's arrays."""
        if not self._claim_start():
            return
        value = error = None
        try:
            if is_queued := bool(self._after):
                self.watch.check_if_due()  # or it may wait for whoever has been given its old addresses
            while self._after:
                await self.until(self._after[-1][1])
                self._after.pop()
            self.check()
            if is_queued:
                self.watch.check()
            value = await pending.pop()()
        except BaseException as raised:
            free_memory_of(raised)
            error = raised
        pending.clear()
        if self._reporter is not None:
            if error is None:
                self.advance(self.total_bytes - self.done_bytes)
            await self._reporter.close()
        self.end(value, error)

    def release(self) -> None:
        """Raises if a source has moved, since what was read is then not its values."""
        self.watch.check()
        self.watch.forget_sources()
        super().release()

    def end(self, value: object = None, error: BaseException | None = None) -> None:
        self.watch.forget_sources()
        self.watch = Watch()  # the old one holds the caller's arrays
        super().end(value, error)

    def _retire(self, error: BaseException | None) -> None:
        self._task = self._reporter = None
        tally.add(self.kind, self.label, self.done_bytes, (tracing.now() - self._began) / 1e9, error)
        active_jobs.discard(self)
        tracing.record(self.label, self._began, track="transfer", bytes=self.done_bytes)

    def advance(self, nbytes: int) -> None:
        with self._lock:
            self.done_bytes += nbytes
            reporter = self._reporter
            is_idle = reporter is not None and reporter.update(self.done_bytes, self.total_bytes)
        if reporter is not None and is_idle:
            reporter.deliver(self)

    def check(self) -> None:
        if self.cancellation.done():
            raise self._cancelled_error()

    def _cancelled_error(self) -> TransferCancelled:
        return TransferCancelled(f"{self.label} was cancelled")

    async def until(self, future: Future[Any]) -> None:
        """Wait for something that touches none of this job's memory, so that a cancellation need not."""
        await first_of(future, self.cancellation)
        if not future.done():
            self.check()

    async def follow(self, other: Completion[U]) -> U:
        """Wait for a job that is part of this one: it is cancelled with it, and its failure is this one's."""
        self.cancellation.add_callback(other.cancel)
        await other.outcome.ended()
        self.cancellation.remove_callback(other.cancel)
        return other.collect()


def running_job() -> Job[Any] | None:
    """Give the job that this thread is making a blocking call for, if the call was started with `job=`."""
    return running.job if isinstance(running.job, Job) else None


def blocks_until(future: Future[Any], timeout: float | None = None) -> bool:
    """Block this thread until `future` is done, and say whether it is."""
    if not future.done():
        run_owed_tasks()
        longest = _SIGNAL_SECONDS if threading.get_ident() == threading.main_thread().ident else threading.TIMEOUT_MAX
        deadline = math.inf if timeout is None else time.monotonic() + float(min(timeout, threading.TIMEOUT_MAX))
        gate = threading.Lock()
        gate.acquire()
        try:
            future.add_callback(gate.release)
            while not future.done() and (left := deadline - time.monotonic()) > 0:
                gate.acquire(timeout=min(left, longest))
        finally:
            future.remove_callback(gate.release)
    return future.done()


class _Keeper:
    """A non-daemon thread that lives only while saves are pending. `atexit` would not run in a worker process."""

    def __init__(self) -> None:
        self._pending: OrderedDict[Future[None], None] = OrderedDict()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def hold(self, job: Job[Any]) -> None:
        ended: Future[None] = Future()  # not the outcome, which would keep the result alive
        job.on_end(ended.set)
        job.on_end(partial(self._forget, ended))
        with self._lock:
            self._pending[ended] = None
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self.wait, name="asynctensor-keeper", daemon=False)
                with suppress(RuntimeError):  # the interpreter is ending, and `_end_jobs` is still to come
                    self._thread.start()

    def _forget(self, ended: Future[None]) -> None:
        with self._lock:
            self._pending.pop(ended, None)

    def wait(self) -> None:
        """The keeper and the main thread may both be here, so a save stays on the list until it has ended."""
        while True:
            with self._lock:
                if not self._pending:
                    self._thread = None
                    return
                ended = next(iter(self._pending))
            blocks_until(ended)


_keeper = _Keeper()
_process = os.getpid()


def _end_jobs() -> None:
    """No daemon thread may be in a device's driver when that is unloaded."""
    _keeper.wait()
    jobs = list(active_jobs)
    for job in jobs:
        job.cancel()
    deadline = tracing.now() + _EXIT_SECONDS * 1e9
    for job in jobs:
        blocks_until(job.outcome, (deadline - tracing.now()) / 1e9)
    for callback in after_last_job:
        callback()
    for failed in list(_failed):
        failed.log_unseen_failure()


class _AtExit:
    """Handlers that were registered earlier run later, and one that is registered during the exit never runs.

    Either way `atexit` drops them all after the last, while threads still run, so the finalizer covers what they start.
    """

    def __call__(self) -> None:
        _end_jobs()

    def __del__(self) -> None:
        _end_jobs()
        wait_until_idle(_EXIT_SECONDS)
        for callback in before_python_ends:
            callback()


atexit.register(_AtExit())


@after_fork
def _discard_jobs() -> None:
    global _keeper, _process
    keep_forever(list(active_jobs))
    active_jobs.clear()
    running.job = None
    _keeper, _process = _Keeper(), os.getpid()
