"""The calls on one table, as jobs that run one at a time in call order."""

import os
from functools import partial
from typing import TypeVar

from asynctensor._devices.place import Place
from asynctensor._engine.footprint import NOTHING
from asynctensor._engine.launch import Work, launch
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.streams import CallerStreams
from asynctensor._interop.capture import Captured
from asynctensor._runtime.job import Job
from asynctensor._runtime.serial import SerialQueue
from asynctensor._runtime.tasks import spawn
from asynctensor._runtime.threads import unbounded
from asynctensor._runtime.transfer import Transfer

T = TypeVar("T")


class Calls:
    def __init__(self, place: Place) -> None:
        self._place = place
        self._queue = SerialQueue()
        self._process = os.getpid()

    def start(
        self,
        job: Job[T],
        work: Work[T],
        inputs: Captured | None = None,
        streams: CallerStreams | None = None,
        *,
        brief: bool = False,
    ) -> Transfer[T]:
        """On the caller's thread. Work that is not `brief` gets a thread that no other job needs."""
        if self._process != os.getpid():
            if self._queue.last is not None or not self._place.is_host:
                raise RuntimeError(
                    "this MapTensor belongs to the process that this one was forked from; "
                    "a child can use only a table on the host whose calls had all ended"
                )
            self._process = os.getpid()
        places = [self._place]
        if inputs:
            places += inputs.places
        devices = [place for place in places if not place.is_host]
        events = streams.events() if streams else []
        return launch(
            job,
            work if brief else partial(_on_own_thread, work),
            reads=inputs.take() if inputs else NOTHING,
            queue=self._queue,
            events=events,
            places=devices or [self._place],
        )


async def _on_own_thread(work: Work[T], pipeline: Pipeline) -> T:
    return await spawn(work(pipeline), unbounded)
