"""The jobs that are reading callers' arrays where they lie, for whoever is about to change those."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from asynctensor._devices.channels import Event
from asynctensor._engine.footprint import Footprint
from asynctensor._engine.pipeline import Pipeline
from asynctensor._errors import SourceChanged
from asynctensor._runtime.fork import after_fork, keep_forever
from asynctensor._runtime.future import Future
from asynctensor._runtime.job import Job, blocks_until, waited_for
from asynctensor._runtime.tasks import running

_LOOK_SECONDS = 0.02  # a job may find that it depends on a peer while it is being waited for


class _Reader(Protocol):
    fence: Future[list[Event]]

    @property
    def read_in_place(self) -> Footprint: ...

    def follow_fence(self) -> None: ...

    def spoil(self, message: str) -> SourceChanged: ...


class _State:
    is_reading = False  # a plain flag, since a compiled step is guarded on whatever its hooks look at


state = _State()
on_new_reader: list[Callable[[], None]] = []
_reading: dict[Pipeline, _Reader] = {}
_brief: dict[Future[None], Footprint] = {}
_lock = threading.RLock()


def add(reader: _Reader, pipeline: Pipeline) -> None:
    pipeline.job.on_release(partial(_remove, pipeline))
    with _lock:
        _reading[pipeline] = reader
        state.is_reading = True


def _remove(key: Any) -> None:
    with _lock:
        _reading.pop(key, None)
        _brief.pop(key, None)
        state.is_reading = bool(_reading or _brief)


def announce() -> None:
    """On the caller's thread, once a job with sources has started."""
    if state.is_reading:
        for listener in on_new_reader:
            listener()


def add_brief(footprint: Footprint, done: Future[None]) -> None:
    """For a reading that waits for nothing but a device."""
    with _lock:
        _brief[done] = footprint
        state.is_reading = True
    done.add_callback(partial(_remove, done))


def wait_for_readers(on_host: Footprint, on_devices: Footprint, change: str | None) -> list[Event]:
    """Block until this memory may be changed: the host's at once, and a device's by work behind the events returned.

    A job that may never get that far is failed instead, and `change` says what is about to happen to its source.
    Without that the change is not certain, and the job is left to find out.
    """
    for done, footprint in list(_brief.items()):
        if footprint.overlaps(on_host):
            blocks_until(done)
    events: list[Event] = []
    for pipeline, reader in _readers():
        job = pipeline.job
        if reader.read_in_place.overlaps(on_host):
            moments: list[Future[Any]] = [job.released]
        elif reader.read_in_place.overlaps(on_devices):
            moments = [job.released, reader.fence]
        else:
            continue
        this_step: list[object] = [None]
        job.hurried_by.append(this_step)
        has_come = _wait(job, moments)
        this_step.clear()
        if not has_come:
            if change is not None:
                pipeline.fail(reader.spoil(f"{change} while {job.label} was reading it, and could not wait for that"))
        elif not job.released.done():
            with suppress(SourceChanged):  # the job raises it too
                reader.follow_fence()
            events += reader.fence.result()
    return events


def _readers() -> Iterator[tuple[Pipeline, _Reader]]:
    with _lock:
        return iter(list(_reading.items()))


def _wait(job: Job[Any], moments: list[Future[Any]]) -> bool:
    """Say whether one of `moments` came. It gives up when the job, or one ahead of it, has used up its patience."""
    either: Future[None] = Future()
    for moment in moments:
        moment.add_callback(either.set)
    last_progress = None
    last_moved = time.monotonic()
    while not either.done():
        ahead = [each for each in waited_for(job) if isinstance(each, Job)]
        progress = [(id(each), each.done_bytes) for each in ahead]
        if progress != last_progress:
            last_progress = progress
            last_moved = time.monotonic()
        if running.job in ahead or time.monotonic() - last_moved >= min(each.patience for each in ahead):
            return either.done()
        blocks_until(either, _LOOK_SECONDS)
    return True


@after_fork
def _discard_readers() -> None:
    global _lock
    keep_forever(_reading.copy())
    _reading.clear()
    _brief.clear()
    _lock = threading.RLock()
    state.is_reading = False
