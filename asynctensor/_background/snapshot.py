"""`Snapshot`: the copy of a state that a queued job takes in its turn, while the caller waits for the stall.

    call         the tree is captured, and its `Sources` are taken
    attach       it has a job, and its stored objects are asked for their states
    complete     the objects' arrays have joined the others
    copy         host arrays are copied, and copies from devices are queued
      fence      the caller's streams wait for those copies, and the stall ends here if every array has a copy
    release      the sources are checked for changes and let go, and the stall ends at the latest

An array that found no memory is *streamed*: the writer reads it where it lies, and calls `release` after that.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from asynctensor._background.fence import copy_and_fence, producers_on
from asynctensor._devices.channels import Event
from asynctensor._engine.launch import launch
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

    def __init__(self, tree: Tree, advice: str, dtype: DTypeLike = None) -> None:
        source = CapturedPayload(tree, dtype, advice=advice, is_snapshot=True)
        check_fits("safetensors", source, {})
        self._source: CapturedPayload | None = source
        self.producers = producers_on(source.captured.places)
        self.objects = source.objects
        self.ties: dict[int, int] = {}  # for each row that is the same tensor as an earlier one, that row
        self.rows: list[int] = []  # the others, without the rows of stored objects
        self.events: list[Event] = []  # what a reader of streamed arrays must follow
        self._previous = {name: Future[Mapping[str, Any]]() for name in self.objects}
        self._end_stall: Callable[[], None] = lambda: None

    @property
    def source(self) -> CapturedPayload:
        """The caller's arrays, until their release."""
        assert self._source is not None
        return self._source

    @property
    def is_released(self) -> bool:
        return self._source is None

    def attach(self, job: Job[Any], end_stall: Callable[[], None]) -> None:
        self._end_stall = end_stall
        self.source.ask_objects(job, self._previous)

    async def complete(self, job: Job[Any], previous: Mapping[str | None, Mapping[str, Any]]) -> None:
        """Wait for the stored objects. `previous` has, by name, the state of which one need give only the changes."""
        source = self.source
        for name, future in self._previous.items():
            future.set(previous.get(name, {}))
        await source.complete(job)
        self.ties = source.entries.ties()
        self.rows = [row for row in range(len(source.captured.regions)) if row not in self.ties]

    async def copy(self, pipeline: Pipeline, copies: Copies) -> Payload:
        """Fill `copies`, and give what is to be stored: copies, or where there are none, the caller's own arrays."""
        job, source = pipeline.job, self.source
        job.check()
        job.watch.check_if_due()
        self.events = [*pipeline.events, *source.events]  # allocating on a device has added to the latter
        if copies.rows:
            await job.follow(self._start_copying(job, copies))
        payload = source.with_regions(self._stored_regions(copies))
        if not copies.is_streamed:
            await self.release(pipeline)
        return payload

    async def release(self, pipeline: Pipeline) -> None:
        """Raise if the caller's arrays have changed, and otherwise let the caller go on. Later calls do nothing."""
        if self._source is not None:
            await self._source.sources.all_read(pipeline)
            self._source = None
            self._end_stall()

    def _start_copying(self, job: Job[Any], copies: Copies) -> Job[None]:
        """In a job of its own, so that its bytes do not count as progress."""
        source = self.source
        must_wait = copies.is_streamed or bool(source.captured.exported)
        fenced = None if must_wait else source.sources
        originals = source.regions.take(copies.rows)
        work = partial(copy_and_fence, copies.regions, originals, self.producers, fenced, self._end_stall)
        copying = Job[None](f"the snapshot for {job.label}", kind="snapshot", total_bytes=originals.nbytes)
        launch(copying, work, events=self.events, snapshot=True)
        return copying

    def _stored_regions(self, copies: Copies) -> Regions:
        count = len(self.source.regions)
        originals_then_copies = self.source.regions.take(range(count))
        originals_then_copies += copies.regions
        copy_of = {row: count + position for position, row in enumerate(copies.rows)}
        firsts = [self.ties.get(row, row) for row in range(count)]
        return originals_then_copies.take([copy_of.get(row, row) for row in firsts])
