"""A tensor's own copies and comparisons of regions, in call order with every other transfer."""

from collections.abc import Callable, Iterable

import numpy as np

from asynctensor._devices.channels import current_streams, order_after, record_event
from asynctensor._devices.place import CPU, Place
from asynctensor._engine.allocate import allocate
from asynctensor._engine.footprint import Footprint
from asynctensor._engine.launch import launch
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.plans.copy import copy_inline, copy_overlapping, may_copy_inline
from asynctensor._engine.region import Region, boxes
from asynctensor._engine.regions import Regions
from asynctensor._engine.sources.arrays import Arrays
from asynctensor._engine.sources.choice import take_sources
from asynctensor._engine.streams import CallerStreams
from asynctensor._runtime.job import Job
from asynctensor._runtime.settings import MIB
from asynctensor._runtime.tasks import call
from asynctensor._runtime.threads import unbounded
from asynctensor._runtime.transfer import Transfer
from asynctensor._types import Stream

_PIECE_BYTES = 32 * MIB  # of host memory for each side of a comparison; the first difference ends the fetching


def start_copy(label: str, dst: Region, src: Region, *, kind: str) -> Transfer[None]:
    """The regions have one shape, and may overlap."""
    return run_copy(Job(label, kind=kind), dst, src, claimed=dst, succeeded=lambda: None)


def run_copy(
    job: Job[None], dst: Region, src: Region, *, claimed: Region, succeeded: Callable[[], object]
) -> Transfer[None]:
    """Later transfers of any of `claimed`, which holds `dst`, wait for this one."""
    job.total_bytes = src.nbytes
    places = (dst.place, src.place)
    streams = CallerStreams(*places)
    srcs, dsts = Regions.of([src]), Regions.of([dst])
    if not streams.holds_the_host and may_copy_inline(srcs, dsts):
        copy_inline(dsts, srcs)
        succeeded()
        job.end()
        return Transfer(job)
    events = streams.events()
    sources = take_sources(Arrays(srcs, streams), stay_on_device=not dst.place.is_host)

    async def work(pipeline: Pipeline) -> None:
        await copy_overlapping(pipeline, Regions.of([await resolved(dst)]), sources.regions, sources)
        await sources.all_read(pipeline)
        succeeded()

    return launch(job, work, reads=sources, writes=Footprint.of(claimed), events=events, places=places)


async def resolved(region: Region) -> Region:
    """The region once its contents are there. Raises if they never came."""
    return region if region.resolve is None else (await call(unbounded, region.resolve))


def settled(region: Region) -> Region:
    """`resolved` for the caller's thread, which it may block."""
    return region if region.resolve is None else region.resolve()


def fetch(region: Region) -> Region:
    """The values in new host memory, in C order. It blocks."""
    fetched = allocate(CPU, region.shape, region.dtype)
    start_copy("the fetch of a tensor's values", fetched, region, kind="fetch").result()
    return fetched


def same_bits(first: Region, second: Region) -> bool:
    """For regions of one shape and dtype. It blocks."""
    first, second = settled(first), settled(second)
    if first.identity() == second.identity():
        return True
    step, bits = max(1, _PIECE_BYTES // first.dtype.itemsize), first.dtype.bits
    return all(
        np.array_equal(fetch(ours).array(bits), fetch(theirs).array(bits))
        for start in range(0, first.size, step)
        for ours, theirs in boxes(first, second, start, min(first.size, start + step))
    )


def order_current_after(place: Place, producers: Iterable[Stream]) -> None:
    """Hold the caller's streams on `place` until what the streams in `producers` hold now."""
    events = [record_event(place, stream) for stream in producers]
    for stream in current_streams(place):
        order_after(place, stream, events)


def order_after_current(place: Place, consumer: Stream) -> None:
    """Hold the stream `consumer` until what the caller's streams on `place` hold now."""
    order_after(place, consumer, [record_event(place, stream) for stream in current_streams(place)])
