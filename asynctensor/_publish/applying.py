"""One `apply`: plan it as any read is planned, check `out`, and then write without stopping.

The tensors come from a full copy in host memory, or as deltas from the version that `out` holds. Deltas are checked
against `out` in full before the first is written. The writes then run as a job that nobody can cancel, since half of a
version is worse than either.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from asynctensor._engine.launch import launch
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.plans.copy import copy_regions
from asynctensor._engine.regions import Regions, pick
from asynctensor._errors import MismatchError
from asynctensor._formats.published.manifest import Manifest
from asynctensor._interop.capture import label
from asynctensor._io.read.delivery import Delivery
from asynctensor._io.read.options import ReadOptions
from asynctensor._io.read.selection import Rename
from asynctensor._io.read.tree import TreeReader
from asynctensor._io.sources.catalog import Catalog
from asynctensor._publish.downloading import State
from asynctensor._publish.fetching import Fetched
from asynctensor._publish.patching import Differs, Patcher, hash_segments
from asynctensor._runtime.job import Job
from asynctensor._runtime.serial import SerialQueue
from asynctensor._runtime.tasks import Coro
from asynctensor._runtime.transfer import Transfer
from asynctensor._types import Tree


class Progress:
    """Where a subscriber is. Its applies stand in `queue`, and only the one at the front changes the rest."""

    def __init__(self) -> None:
        self.queue = SerialQueue()
        self.state: State | None = None
        self.iterated: Manifest | None = None  # the version that `async for` gave last

    def forget(self) -> None:
        self.state = None
        self.iterated = None

    def offer_again(self, version: Manifest) -> None:
        """Have `async for` give this version once more, unless it has been applied by then."""
        if self.iterated == version:
            self.iterated = None


class Application:
    """Made on the caller's thread, where it checks the arguments."""

    def __init__(self, progress: Progress, fetched: Fetched, options: ReadOptions) -> None:
        self._progress = progress
        self._fetched = fetched
        self._verify = options.verify
        self._version = fetched.target.manifest.number
        if options.out is None and fetched.weights is None:
            raise ValueError(
                f"the update to version {self._version} has only changes, so pass the weights of the version before as "
                "out; for new arrays, fetch with a new Subscriber"
            )
        if options.rename is not None and not fetched.target.follows_all:
            options = replace(options, rename=_only_followed(options.rename, fetched.target))
        self._reader = TreeReader(options)

    def launch(self, job: Job[Any]) -> Transfer[Any]:
        target = self._fetched.target
        job.total_bytes = target.table.nbytes_of(list(target.followed))
        job.cancellation.add_callback(partial(self._progress.offer_again, target.manifest))
        work = self._make_arrays if self._reader.out is None else self._fill_out
        return self._reader.launch(job, work, queue=self._progress.queue)

    async def _plan(self, job: Job[Any]) -> Delivery:
        target = self._fetched.target
        catalog = Catalog(f"version {self._version}", replace(target.table, tree=target.skeleton), files=())
        catalog.ties = target.ties
        return await self._reader.plan(job, catalog)

    def _weights(self, rows: list[int], targets: Regions) -> Regions:
        """These rows of the full copy. Packed 4-bit values, which it holds as bytes, get their targets' type."""
        assert self._fetched.weights is not None
        return replace(self._fetched.weights.take(rows), dtypes=targets.dtypes)

    async def _make_arrays(self, pipeline: Pipeline) -> Tree:
        delivery = await self._plan(pipeline.job)
        results = self._reader.results
        regions = delivery.allocate(results, delivery.new)
        pipeline.events += results.events()
        pipeline.job.total_bytes = regions.nbytes
        await copy_regions(pipeline, regions, self._weights(delivery.new.rows, regions))
        tree = await self._reader.build(delivery, regions)
        self._progress.state = self._fetched.target
        return tree

    async def _fill_out(self, pipeline: Pipeline) -> Tree:
        write: Callable[[Pipeline], Coro[None]]
        try:
            delivery = await self._plan(pipeline.job)
            self._check_doubles(delivery)
            if self._fetched.weights is None:
                write = (await self._prepare_deltas(pipeline, delivery)).write
            else:
                sources = self._weights(delivery.filled, delivery.targets)
                write = partial(copy_regions, dsts=delivery.targets, srcs=sources)
        except MismatchError:
            if self._fetched.weights is None:
                self._progress.forget()
            raise
        pipeline.job.check()
        self._reader.begin_writing(delivery)
        writing = Job[None](f"the writes of {pipeline.job.label}", kind="writes", total_bytes=pipeline.job.total_bytes)
        launch(writing, write, events=pipeline.events)
        await writing.outcome.ended()
        if writing.outcome.error is not None:
            self._progress.forget()
        writing.collect()
        self._progress.state = self._fetched.target
        return await self._reader.build(delivery, Regions())

    def _check_doubles(self, delivery: Delivery) -> None:
        """Raise if tensors that are one array in `out` differ. Their hashes tell."""
        match = delivery.match
        assert match is not None
        rows = delivery.chosen.rows
        target = self._fetched.target
        for source, first in match.doubles().items():
            if hashes_of(target, rows[source]) != hashes_of(target, rows[first]):
                match.add_differing(source, first)
        match.raise_unless_fits(delivery.chosen.catalog.name)

    async def _prepare_deltas(self, pipeline: Pipeline, delivery: Delivery) -> Patcher:
        """Check that `out` holds the version that the deltas start from, and work out what is to be written."""
        base = self._fetched.base
        assert base is not None
        assert delivery.match is not None
        segments = base.segments
        all_rows = range(len(base.table.names))
        position_of = {row: position for position, row in enumerate(delivery.filled)}
        skipped = {row for row in all_rows if row not in position_of}
        regions = Regions()  # by row; a skipped one has another's region, which is not looked at
        if position_of:
            regions = delivery.targets.take([position_of.get(row, 0) for row in all_rows])
        patcher = Patcher(regions, segments, base.hashes, self._fetched.patches, skipped)
        now = self._progress.state
        try:
            # After another update, the elements that this one changes could be as it expects, and others not.
            if self._verify or now is None or now.manifest != base.manifest:
                chosen = [segment for segment, row in enumerate(segments.rows) if row not in skipped]
                differing = np.flatnonzero(
                    await hash_segments(pipeline, regions, segments, chosen) != base.hashes[chosen]
                )
                if len(differing):
                    raise Differs(chosen[differing[0]])
            for sources in delivery.match.doubles().items():
                row, first = pick(delivery.chosen.rows, sources)
                if hashes_of(base, row) != hashes_of(base, first):
                    raise Differs(segments.of_row(row)[0])
            await patcher.check_and_prepare(pipeline)
        except Differs as error:
            raise MismatchError(
                f"the update to version {self._version} starts from version {base.manifest.number}, but "
                f"{label(base.table.names[segments.rows[error.args[0]]])} of out has other values; nothing was "
                "written, and the next fetch starts from a full copy"
            ) from None
        return patcher


def _only_followed(rename: Rename, state: State) -> Rename:
    """Skip the tensors that were not fetched, which a key could otherwise select by their new names."""
    if not callable(rename):  # the reader refuses it
        return rename
    others = {name for row, name in enumerate(state.table.names) if row not in state.followed}
    return lambda name: None if name in others else rename(name)


def hashes_of(state: State, row: int) -> bytes:
    own = state.segments.of_row(row)
    return state.hashes[own.start : own.stop].tobytes()
