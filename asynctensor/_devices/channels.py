"""What stands behind a `DeviceContext`: its streams, the threads that wait on them, and the jobs that use them."""

import threading
import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

from asynctensor._devices.backend import Backend, device_errors
from asynctensor._devices.place import Place
from asynctensor._devices.registry import backend_of
from asynctensor._runtime.fork import after_fork, keep_forever
from asynctensor._runtime.future import Future
from asynctensor._runtime.job import Completion, Job
from asynctensor._runtime.semaphore import Semaphore
from asynctensor._runtime.serial import SerialQueue
from asynctensor._runtime.tasks import submit
from asynctensor._runtime.threads import ThreadPool
from asynctensor._types import Stream

ChannelName: TypeAlias = Literal["small", "snapshot", "upload", "download", "local"]

# A copy engine serves all streams in order, so whatever is queued delays the user's own small copies.
_BULK_CHUNKS_QUEUED = 4


class Event(NamedTuple):
    """A backend's event, with what is needed to wait for it."""

    backend: Backend
    place: Place
    handle: object
    stream: Stream = None
    guards_pinned: bool = False  # the work before it may be using pinned memory, so the host must wait for it too

    def synchronize(self) -> None:
        with device_errors(self.place, "finish its queued work"):
            self.backend.synchronize_event(self.place.index, self.handle)


def record_event(place: Place, stream: Stream, backend: Backend | None = None) -> Event:
    backend = backend or backend_of(place)
    with device_errors(place, "record an event"):
        return Event(backend, place, backend.record_event(place.index, stream), stream)


def order_after(place: Place, stream: Stream, events: Iterable[Event], backend: Backend | None = None) -> None:
    """Hold later work on `stream` until the events of its own backend. The host does not wait."""
    backend = backend or backend_of(place)
    with device_errors(place, "order two streams"):
        for each in events:
            if each.place.kind == place.kind:
                backend.wait_event(place.index, stream, each.handle)


def current_streams(place: Place) -> Sequence[Stream]:
    with device_errors(place, "find the current stream"):
        return backend_of(place).current_streams(place.index)


def is_idle(place: Place, stream: Stream) -> bool:
    with device_errors(place, "query a stream"):
        return backend_of(place).is_idle(place.index, stream)


class Channel:
    """A stream of ours, and the thread that waits for its events, which complete in order."""

    def __init__(self, owner: "Channels", name: ChannelName) -> None:
        self.place, self.backend, self.name = owner.place, owner.backend, name
        self.stream = owner.new_stream()
        self.semaphore = Semaphore(_BULK_CHUNKS_QUEUED) if name in ("upload", "download") else None
        self.lock = threading.Lock()  # held while queueing
        self.waiter = ThreadPool(f"waiter-{self.place}-{name}", lambda: 1)


class Channels:
    """The state of one context. `stream`, `functions` and `runner` serve `DeviceContext.submit`."""

    def __init__(self, place: Place) -> None:
        self.place, self.backend = place, backend_of(place)
        self.stream = self.new_stream()
        self.is_closed = False
        self.start_afresh()
        _all.add(self)

    def start_afresh(self) -> None:
        self.functions = SerialQueue()
        self.runner = ThreadPool(f"context-{self.place}", lambda: 1)
        self._lock = threading.RLock()
        self._channels: dict[ChannelName, Channel] = {}
        self._jobs = SerialQueue()  # they do not wait for each other, but a wait goes behind them all
        self._waiters: weakref.WeakValueDictionary[object, ThreadPool] = weakref.WeakValueDictionary()

    def new_stream(self) -> Stream:
        with device_errors(self.place, "create a stream"):
            return self.backend.create_stream(self.place.index)

    def channel(self, name: ChannelName) -> Channel:
        return self._channels.get(name) or self._channels.setdefault(name, Channel(self, name))

    def drop_channels(self) -> None:
        """And with their streams, the scratch that those hold."""
        self._channels.clear()

    def check_open(self) -> None:
        if self.is_closed:
            raise RuntimeError(f"this context of {self.place} is closed")

    def track(self, job: Completion[Any]) -> None:
        self.check_open()
        self._jobs.note(job)
        if not self.place.is_host:
            job.check_stream = self.backend._check_stream

    def completion(self, stream: Stream) -> Future[None]:
        """Done when what `stream` holds now is."""
        return self.completion_of(record_event(self.place, stream, self.backend))

    def completion_of(self, event: Event) -> Future[None]:
        """Each stream has a waiter, so that none holds up another."""
        stream = event.stream
        if self.place.is_host:
            done: Future[None] = Future()
            done.set()
            return done
        with self._lock:
            key = getattr(stream, "ptr", getattr(stream, "stream_id", id(stream)))
            waiter = self._waiters.setdefault(key, ThreadPool(f"waiter-{self.place}", lambda: 1))
        return submit(waiter, event.synchronize)

    def start_wait(self, streams: Iterable[Stream], *, with_jobs: bool) -> Job[None]:
        """A job that ends when the work queued so far on `streams` has, and `with_jobs` the tracked jobs too."""
        with Job[None](f"the wait for {self.place}", kind="wait") as job:
            if with_jobs:
                self._jobs.hold_back(job)
            job.start(partial(_wait_until, job, [self.completion(stream) for stream in streams]))
        return job


async def _wait_until(job: Job[None], completions: list[Future[None]]) -> None:
    for completion in completions:
        await job.until(completion)
        completion.result()


_all: weakref.WeakSet[Channels] = weakref.WeakSet()


def place_with_stream(stream: Stream) -> Place | None:
    """For a plug-in's streams, which need not tell their device: those of contexts, and the current ones."""
    for channels in list(_all):
        if not channels.place.is_host and not channels.is_closed:
            known = [channels.stream, *channels.backend.current_streams(channels.place.index)]
            if any(each is stream for each in known):
                return channels.place
    return None


@after_fork
def _discard_channels() -> None:
    for channels in list(_all):
        keep_forever(dict(vars(channels)))
        channels.start_afresh()
        channels.is_closed |= not channels.place.is_host  # its streams are the parent's
