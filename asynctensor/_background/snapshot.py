"""`Snapshot`: the copy of a state that a queued job takes in its turn, while the caller waits for the stall.

    call         the tree is captured, and its `Sources` are taken
    attach       it has a job, and its stored objects are asked for their states
    complete     the objects' arrays have joined the others
    copy         as `copying.py` tells; the stall ends within this if every array has a copy
    release      the sources are checked for changes and let go, and the stall ends at the latest

An array that found no memory is *streamed*: the writer reads it where it lies, and calls `release` after that.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from asynctensor._background.copying import Copying
from asynctensor._background.deferral import optimizers_in
from asynctensor._devices.channels import Event
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.regions import Regions
from asynctensor._io.write.contents import check_fits
from asynctensor._io.write.payload import CapturedPayload, Payload
from asynctensor._runtime.future import Future
from asynctensor._runtime.job import Job
from asynctensor._types import DTypeLike, Tree


class Copies(NamedTuple):
    """Where a writer wants the copies."""

    rows: list[int]
    regions: Regions  # one for each of `rows`
    is_streamed: bool  # whether an array that may change has none


class Snapshot:
    """Made on the caller's thread. `advice` ends the message of a `SourceChanged`."""

    def __init__(self, tree: Tree, advice: str, dtype: DTypeLike = None, changed_by: object = None) -> None:
        optimizers = optimizers_in(changed_by)
        source = CapturedPayload(tree, dtype, advice=None)
        check_fits("safetensors", source, {})
        copying = Copying(source.captured, advice, optimizers)
        source.sources = copying.sources
        source.regions = source.captured.regions
        self._source: CapturedPayload | None = source
        self._copying: Copying | None = copying
        self.producers = copying.producers
        self.objects = source.objects
        self.ties: dict[int, int] = {}  # for each row that is the same tensor as an earlier one, that row
        self.rows: list[int] = []  # the others, without the rows of stored objects
        self.events: list[Event] = []  # what a reader of streamed arrays must follow
        self._previous = {name: Future[Mapping[str, Any]]() for name in self.objects}
        self._patience = math.inf  # the job's own, which holds again if the store reads the caller's arrays
        self._end_stall: Callable[[], None] = lambda: None

    @property
    def source(self) -> CapturedPayload:
        """The caller's arrays, until their release."""
        assert self._source is not None
        return self._source

    def attach(self, job: Job[Any], end_stall: Callable[[], None]) -> None:
        self._end_stall = end_stall
        self.source.ask_objects(job, self._previous)

    async def complete(self, job: Job[Any], previous: Mapping[str | None, Mapping[str, Any]]) -> None:
        """Wait for the stored objects. `previous` has, by name, the state of which one need give only the changes."""
        source = self.source
        for name, future in self._previous.items():
            future.set(previous.get(name, {}))
        await source.complete(job)
        # Allocating and copying involve no store, so an optimizer's step can wait however long they take.
        self._patience, job.patience = job.patience, math.inf
        if self._copying is not None and self._copying.needs_no_stall:
            self._end_stall()
        self.ties = source.entries.ties()
        self.rows = [row for row in range(len(source.captured.regions)) if row not in self.ties]

    async def copy(self, pipeline: Pipeline, copies: Copies) -> Payload:
        """Fill `copies`, and give what is to be stored: copies, or where there are none, the caller's own arrays."""
        job, source = pipeline.job, self.source
        if copies.is_streamed:
            job.patience = self._patience
        job.check()
        job.watch.check_if_due()
        self.events = [*pipeline.events, *source.events]  # allocating on a device has added to the latter
        assert self._copying is not None
        await self._copying.run(
            pipeline, copies.rows, copies.regions, self.events, self._end_stall, is_streamed=copies.is_streamed
        )
        payload = source.with_regions(self._stored_regions(copies))
        if not copies.is_streamed:
            await self.release(pipeline)
        return payload

    async def release(self, pipeline: Pipeline) -> None:
        """Raise if the caller's arrays have changed, and otherwise let the caller go on. Later calls do nothing."""
        if self._copying is not None:
            await self._copying.release(pipeline)
            self._source = self._copying = None
            self._end_stall()

    def _stored_regions(self, copies: Copies) -> Regions:
        count = len(self.source.regions)
        originals_then_copies = self.source.regions.take(range(count))
        originals_then_copies += copies.regions
        copy_of = {row: count + position for position, row in enumerate(copies.rows)}
        firsts = [self.ties.get(row, row) for row in range(count)]
        return originals_then_copies.take([copy_of.get(row, row) for row in firsts])
