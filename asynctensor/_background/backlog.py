"""The queue of a writer's jobs, and the rule that every failure is raised exactly once.

Jobs run one at a time, in the order of their calls. A failure that a caller is waiting for is that caller's. Any other
is *unseen*, and the next job raises it in place of its own work. If nobody sees that job's failure either, the one
after it does the same, until a call or the end of the block delivers it. So nothing is written or removed on top of a
failure that the program does not know about.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Generic, TypeVar

from asynctensor._runtime.job import Completion, Job
from asynctensor._runtime.serial import SerialQueue
from asynctensor._runtime.transfer import Transfer

T = TypeVar("T")


class _ThisThread(threading.local):
    is_in_a_call = False


_this_thread = _ThisThread()


@contextmanager
def not_reentrant() -> Iterator[None]:
    """Refuse the call of a signal handler that has interrupted another, and would find a save half queued."""
    if _this_thread.is_in_a_call:
        raise RuntimeError(
            "a background writer was called in the middle of another such call, probably by a signal handler; "
            "let the handler set a flag, and save from the training loop"
        )
    try:
        _this_thread.is_in_a_call = True
        yield
    finally:
        _this_thread.is_in_a_call = False


class Stall(Generic[T]):
    """The part of a write that the caller waits for. The write ends it, by `end` or by failing."""

    def __init__(self, pending: Job[T]) -> None:
        self.job = Completion[Transfer[T]](f"the start of {pending.label}", total_bytes=pending.total_bytes, of=pending)
        self._pending = [pending]  # until it has ended
        self.job.cancellation.add_callback(pending.cancel)
        pending.outcome.add_callback(self._pass_on_outcome)

    def end(self) -> None:
        """Give the caller the transfer of the whole write. Later calls do nothing."""
        if self._pending and not self.job.cancelled:  # a cancellation waits until the state is read no more
            pending = self._pending.pop()
            self.job.cancellation.remove_callback(pending.cancel)
            self.job.end(Transfer(pending, wait_cancels=False))

    def _pass_on_outcome(self) -> None:
        if self._pending:
            pending = self._pending.pop()
            with suppress(BaseException):
                pending.collect()
            self.job.end(Transfer(pending, wait_cancels=False), pending.outcome.error)


class Backlog:
    """The jobs of one writer in one process."""

    def __init__(self) -> None:
        self.lock = threading.Lock()  # held from a job's admission to its launch, so that both have one order
        self._queue = SerialQueue()
        self._failed: list[Completion[Any]] = []

    def admit(self, job: Job[Any], *moments: Completion[Any], reports_failure: bool = True) -> None:
        """Queue a job before its start. Later jobs wait for it, and for the `moments` of it that a caller is given."""
        self._queue.hold_back(job)
        for each in (*moments, job):
            if reports_failure:
                each.on_end(partial(self._note_failure, each))
            self._queue.note(each)

    def _note_failure(self, job: Completion[Any]) -> None:
        if job.has_unseen_failure:
            self._failed.append(job)

    @property
    def has_unseen_failure(self) -> bool:
        return any(job.has_unseen_failure for job in self._failed.copy())

    def raise_unseen_failure(self) -> None:
        """For the job whose turn it is: raise the first failure that no caller has been given, or is about to be."""
        for job in self._failed.copy():
            if not job.waiters and job.has_unseen_failure:  # in this order, as a waiter leaves after it has collected
                job.collect()
            if not job.has_unseen_failure:
                self._failed.remove(job)
