"""The copy that makes a snapshot, and the fence that lets training go on before a device has finished it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from asynctensor._devices.channels import current_streams, order_after
from asynctensor._devices.place import Place
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.plans.copy import copy_regions
from asynctensor._engine.regions import Regions
from asynctensor._engine.sources.base import Sources
from asynctensor._types import Stream

Producers: TypeAlias = Mapping[Place, Sequence[Stream]]  # the streams on which the caller will change the state


def producers_on(places: Iterable[Place]) -> Producers:
    """On the caller's thread."""
    return {place: current_streams(place) for place in places if not place.is_host}


def fence(pipeline: Pipeline, producers: Producers) -> None:
    """Hold what is queued from now on behind the copies that read each device."""
    events = list(pipeline.last_events.values())
    for place, streams in producers.items():
        for stream in streams:
            order_after(place, stream, [event for event in events if event.place is place])


async def copy_and_fence(
    copies: Regions,
    originals: Regions,
    producers: Producers,
    sources: Sources | None,
    fenced: Callable[[], object],
    pipeline: Pipeline,
) -> None:
    """Ends when the copies are made. `fenced` is called sooner: once work on the `producers` cannot overtake them.

    `sources` are those that the originals belong to. Without them, more is still to be read, and there is no fence.
    """
    if sources is None:
        return await copy_regions(pipeline, copies, originals)

    def all_queued() -> None:
        sources.all_queued(pipeline)
        sources.follow_fence()
        fence(pipeline, producers)
        fenced()

    await copy_regions(pipeline, copies, originals, all_queued)
