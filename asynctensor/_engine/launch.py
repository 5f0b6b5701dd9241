"""`launch`: the one way to start a job that touches a caller's memory, a device or a path."""

from collections.abc import Awaitable, Callable, Collection, Iterable
from functools import partial
from typing import Any, TypeAlias, TypeVar

from asynctensor._devices.channels import Event
from asynctensor._devices.context import DeviceContext, channels_of, completion_of
from asynctensor._devices.place import Place
from asynctensor._engine import ordering
from asynctensor._engine.footprint import NOTHING, Footprint
from asynctensor._engine.ordering import PathUse
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.sources import readers
from asynctensor._engine.sources.base import Sources, wait_for_all
from asynctensor._runtime.job import Completion, Job
from asynctensor._runtime.serial import SerialQueue
from asynctensor._runtime.tasks import Coro
from asynctensor._runtime.transfer import Transfer
from asynctensor._stores.base import Location
from asynctensor._stores.descriptors import FileSlot

T = TypeVar("T")
Work: TypeAlias = Callable[[Pipeline], Coro[T]]


def launch(
    job: Job[T],
    work: Work[T],
    *,
    reads: Sources | Footprint = NOTHING,
    writes: Footprint = NOTHING,
    path: PathUse | None = None,
    queue: SerialQueue | None = None,
    events: Iterable[Event] = (),
    places: Collection[Place] = (),
    context: DeviceContext | None = None,
    prepare: Callable[[Job[T]], Awaitable[object]] | None = None,
    background: bool = False,
    snapshot: bool = False,
    touches_pinned: bool = True,
    outlives_main: bool = False,
) -> Transfer[T]:
    """On the caller's thread: fix the job's place among the others, and start it. If this raises, the job has ended.

    The job runs after the earlier ones that conflict with `reads`, `writes` or `path`, and after all in `queue`. Its
    device work follows `events`, and `wait()` covers it on `context` and on the shared contexts of `places`.
    `prepare` runs first, to wait for inputs; `work` then holds a file slot if the path is local. `background` and
    `snapshot` are those of `Pipeline`. With `outlives_main`, an ending program waits for the job.

    A caller's arrays are given to `reads` as `Sources`, which are checked and released when `work` ends, if not sooner.
    Unless only devices touch the caller's pinned arrays, `work` waits for the streams that may be using those.
    """
    with job:
        pipeline = Pipeline(job, events, context=context, background=background, snapshot=snapshot)
        pipeline.touches_pinned = touches_pinned
        track(job, places, context)
        if path is not None:
            job.patience = min(job.patience, path.patience)
        sources = [reads] if isinstance(reads, Sources) else []
        with SerialQueue.lock:  # or two threads could each put their job behind the other's
            ordering.claim(job, reads.claimed if isinstance(reads, Sources) else reads, writes, path)
            if queue is not None:
                queue.admit(job)
        if sources:
            sources[0].attach(pipeline, writes)
        needs_slot = path is not None and path.is_local
        job.start(partial(_run, pipeline, sources, prepare, work, needs_slot), outlives_main=outlives_main)
        if isinstance(reads, Sources):
            readers.announce()
    return Transfer(job)


async def _run(
    pipeline: Pipeline,
    sources: list[Sources],
    prepare: Callable[[Job[T]], Awaitable[object]] | None,
    work: Work[T],
    slot: bool,
) -> T:
    """`sources` is emptied at their release, since a job may go on for long and must not hold the caller's arrays."""
    job = pipeline.job
    try:
        if pipeline.touches_pinned:
            await wait_for_all(job, [completion_of(event) for event in pipeline.events if event.guards_pinned])
        if sources:
            await sources[0].ready(pipeline)
            job.released.add_callback(sources.clear)
        if prepare is not None:
            await prepare(job)
        async with FileSlot(job, needed=slot):
            job.watch.check_if_due()
            result = await work(pipeline)
            for unreleased in sources.copy():
                await unreleased.all_read(pipeline)
            job.watch.check()
            return result
    finally:
        for unreleased in sources.copy():
            await unreleased.stop()
        job.written.set([])


def track(job: Completion[Any], places: Collection[Place], context: DeviceContext | None = None) -> None:
    """The contexts of the devices among `places` answer for a job, and those of the host only if there are none."""
    runners = [place for place in places if not place.is_host]
    if context is not None:
        runners.append(context.place)
    for place in dict.fromkeys(runners or places):
        channels_of(place, context).track(job)


def reading(location: Location) -> PathUse:
    return PathUse(location.key, writes=False, is_local=location.is_local, patience=location.patience)


def writing(location: Location) -> PathUse:
    return PathUse(location.key, writes=True, is_local=location.is_local, patience=location.patience)
