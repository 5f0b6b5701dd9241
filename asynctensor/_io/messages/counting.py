"""Count a call in `statistics()`, whether it ends before its job, after it, or never has one."""

from types import TracebackType
from typing import Any, Self

from asynctensor._devices.place import CPU
from asynctensor._errors import TransferCancelled
from asynctensor._runtime import tracing
from asynctensor._runtime.job import Job
from asynctensor._runtime.statistics import counters
from asynctensor._runtime.tally import tally


class Call:
    """For `with`, around one call's work. A job counts itself, but sees its stream's failure as a cancellation."""

    __slots__ = ("_began", "_is_idle", "_job", "_kind", "_label", "_nbytes")

    def __init__(self, kind: str, label: str, *, is_idle: bool = False) -> None:
        """A call `is_idle` while it waits for a message to begin. Neither an end nor a cancellation counts then."""
        self._is_idle = is_idle
        self._kind = kind
        self._label = label
        self._job: Job[Any] | None = None
        self._nbytes = 0
        self._began = tracing.now()

    def new_job(self) -> Job[Any]:
        self._job = Job[Any](self._label, kind=self._kind)
        self._job.patience = 0
        return self._job

    def begin(self) -> None:
        """The message has begun to arrive."""
        self._is_idle = False
        self._began = tracing.now()

    def sent(self, nbytes: int, route: str) -> None:
        """Note the bytes of tensors that left the host without a job."""
        self._nbytes = nbytes
        counters.moved(CPU, route, nbytes)

    def received(self, nbytes: int, route: str) -> None:
        self._nbytes = nbytes
        counters.moved(route, CPU, nbytes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        job, self._job = self._job, None  # it holds the result
        is_failure = isinstance(error, Exception) and not isinstance(error, TransferCancelled)
        if job is not None:
            if is_failure and (job.outcome.error is None or isinstance(job.outcome.error, TransferCancelled)):
                tally.add_failure(self._kind)
            return
        if self._is_idle and (not is_failure or isinstance(error, EOFError)):
            return
        if error is not None and not is_failure:
            error = TransferCancelled()
        tally.add(self._kind, self._label, self._nbytes, (tracing.now() - self._began) / 1e9, error)
        tracing.record(self._label, self._began, track="transfer", bytes=self._nbytes)
