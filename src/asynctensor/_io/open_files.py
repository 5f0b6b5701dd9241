"""A limit on the saves and loads that have local files open, so that a thousand at once do not run out of them."""

from typing import Any, TypeVar

from asynctensor._runtime.fork import after_fork
from asynctensor._runtime.gate import Gate
from asynctensor._runtime.job import Job
from asynctensor._runtime.steps import Steps

T = TypeVar("T")

_MOST_JOBS = 48
_gate = Gate(_MOST_JOBS)


def with_file_slot(job: Job[Any], steps: Steps[T]) -> Steps[T]:
    gate = _gate
    if not (yield from gate.enter(unless=job.cancellation)):
        job.check()
    try:
        return (yield from steps)
    finally:
        gate.leave()


@after_fork
def _discard_gate() -> None:
    global _gate
    _gate = Gate(_MOST_JOBS)
