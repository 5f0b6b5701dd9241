"""The copy that makes a snapshot, and the fence that lets training go on before a device has finished it.

The caller's *stall* ends when the host's arrays are copied and the devices' copies are queued, since its streams then
wait at the fence. With `changed_by`, that holds only for the *early* arrays. The *deferred* ones are copied afterwards,
as quiet background work, and an optimizer's step waits for them as it does for any job that reads its tensors.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress, count
from operator import not_
from typing import Any

from asynctensor._background import deferral
from asynctensor._devices.channels import Event, current_streams, order_after
from asynctensor._engine.launch import Work, launch
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.plans.copy import copy_regions
from asynctensor._engine.regions import Regions
from asynctensor._engine.sources.base import Sources
from asynctensor._interop.capture import Captured
from asynctensor._runtime import tracing
from asynctensor._runtime.job import Job


class Copying:
    """Made on the caller's thread, where it takes the arrays. The job that runs it is launched to read `sources`."""

    def __init__(self, captured: Captured, advice: str, optimizers: list[Any]) -> None:
        # The streams on which the caller will change the state.
        self.producers = {place: current_streams(place) for place in captured.places if not place.is_host}
        self._has_exports = bool(captured.exported)
        self._deferred = deferral.deferred_rows(captured, optimizers)
        self._early: Sources | None = None  # None if nothing is deferred, or the call has copied all the rest
        if self._deferred:
            self._early = captured.take_in_two(advice, self._deferred, deferral.ADVICE)
        else:
            captured.take(advice, is_awaited=True)
        self.sources = captured.sources

    @property
    def needs_no_stall(self) -> bool:
        return bool(self._deferred) and self._early is None

    async def run(
        self,
        pipeline: Pipeline,
        rows: Sequence[int],
        copies: Regions,
        events: list[Event],
        end_stall: Callable[[], object],
        *,
        is_streamed: bool = False,
    ) -> None:
        """Fill `copies` from these rows, behind `events`. If other rows are streamed, there is no fence."""
        job = pipeline.job
        originals = self.sources.regions.take(rows)
        if is_streamed or self._has_exports:
            if self._early is not None:  # the job itself reads them, where they lie
                job.watch.add(self._early.check_unmoved, len(rows), since=tracing.now(), is_source=True)
            return await _run_part(job, events, copies, lambda part: copy_regions(part, copies, originals))
        if not self._deferred:
            work = partial(self._copy_and_fence, copies, originals, self.sources, end_stall)
            return await _run_part(job, events, copies, work)

        if self._early is not None:
            is_deferred = list(map(self._deferred.__contains__, rows))
            now = list(compress(count(), map(not_, is_deferred)))
            later = list(compress(count(), is_deferred))
            early_copies = copies.take(now)
            work = partial(self._copy_early, early_copies, originals.take(now), end_stall)
            await _run_part(job, events, early_copies, work)
            copies = copies.take(later)
            originals = originals.take(later)
        end_stall()
        await _run_part(job, events, copies, partial(self._copy_deferred, copies, originals), background=True)

    async def release(self, pipeline: Pipeline) -> None:
        """Raise if the caller's arrays have changed, and otherwise let them go."""
        await self.sources.all_read(pipeline)
        if self._early is not None:
            await self._early.ready(pipeline)
            await self._early.all_read(pipeline)

    async def _copy_early(
        self, copies: Regions, originals: Regions, fenced: Callable[[], object], pipeline: Pipeline
    ) -> None:
        early, self._early = self._early, None
        assert early is not None
        try:
            await early.ready(pipeline)
            await self._copy_and_fence(copies, originals, early, fenced, pipeline)
            await early.all_read(pipeline)
        finally:
            await early.stop()

    async def _copy_deferred(self, copies: Regions, originals: Regions, pipeline: Pipeline) -> None:
        await copy_regions(pipeline, copies, originals, partial(self.sources.all_queued, pipeline))

    async def _copy_and_fence(
        self, copies: Regions, originals: Regions, sources: Sources, fenced: Callable[[], object], pipeline: Pipeline
    ) -> None:
        """Ends when the copies are made. `fenced` is called sooner: once the producers cannot overtake them."""

        def all_queued() -> None:
            sources.all_queued(pipeline)
            sources.follow_fence()
            events = list(pipeline.last_events.values())
            for place, streams in self.producers.items():
                for stream in streams:
                    order_after(place, stream, [event for event in events if event.place is place])
            fenced()

        await copy_regions(pipeline, copies, originals, all_queued)


async def _run_part(
    job: Job[Any], events: list[Event], copies: Regions, work: Work[None], *, background: bool = False
) -> None:
    """Fill `copies` in a job of its own, so that their bytes do not count as the progress of `job`."""
    if not copies.nbytes:
        return
    part = Job[None](f"the snapshot for {job.label}", kind="snapshot", total_bytes=copies.nbytes)
    part.hurried_by = job.hurried_by
    if background:  # the caller is at work, and may move the arrays
        part.watch.add(job.watch.check, len(copies), since=tracing.now(), is_source=False)
    launch(part, work, events=events, background=background, snapshot=True)
    await job.follow(part)
