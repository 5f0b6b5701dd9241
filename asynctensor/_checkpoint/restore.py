"""Read the step that a `Search` chooses, and try again as long as that says so.

Both Checkpointers restore so, from the steps of either. The first rank lists the steps and reads their metadata. All
ranks get the failure of any, and so go on to the same step.
"""

from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from asynctensor._background import SINGLE, Commit, Search
from asynctensor._background.dcp_folder import read_committed
from asynctensor._checkpoint.rank_trees import PerRank, checked_per_rank, choose_trees, chosen_part
from asynctensor._checkpoint.replicas import SharingReader
from asynctensor._checkpoint.targets import Targets
from asynctensor._engine.ordering import PathUse
from asynctensor._engine.pipeline import Pipeline
from asynctensor._errors import FormatError, MismatchError
from asynctensor._formats.checkpoint.dcp_metadata import Contents
from asynctensor._formats.unreadable import lineage
from asynctensor._interop.matching import listed
from asynctensor._interop.peers import Peers, Together
from asynctensor._io.read.options import ReadOptions
from asynctensor._io.read.tree import TreeReader
from asynctensor._io.sources import step_folder
from asynctensor._io.sources.catalog import Catalog
from asynctensor._io.sources.dcp_folder import open_part
from asynctensor._io.sources.dcp_part import Part
from asynctensor._io.sources.discover import open_files
from asynctensor._runtime.job import Job
from asynctensor._runtime.tasks import call
from asynctensor._runtime.threads import unbounded
from asynctensor._runtime.transfer import Transfer
from asynctensor._stores.base import Location
from asynctensor._types import Array


class Plugin(Protocol):
    """What the Checkpointer for many ranks adds: its ranks, and the tensors that only DCP can fill."""

    @property
    def peers(self) -> Peers: ...

    def fills(self, tensor: Array) -> bool: ...

    def fill(self, folder: Location, contents: Contents, tensors: dict[str, Array]) -> None:
        """It blocks, and is no collective."""


class Restore:
    """Made and launched on the caller's thread. Only its job keeps it alive."""

    def __init__(self, search: Search, options: ReadOptions, per_rank: PerRank, plugin: Plugin | None = None) -> None:
        self._root = search.root
        self._search = search
        self._per_rank = checked_per_rank(per_rank)
        self._plugin = plugin
        self._together = Together(Peers() if plugin is None else plugin.peers)
        is_set_aside: Callable[[Array], bool] = (lambda _: False) if plugin is None else plugin.fills
        options = replace(options, keeps_host_arrays=True, allocates_rest=True, fills_shards=True)
        self._targets = Targets(options, is_set_aside, updates_out=plugin is not None)
        self._options = self._targets.options
        if self._together.peers.size == 1:
            self._reader = TreeReader(self._options)
        else:
            self._reader = SharingReader(self._options, self._together)

    def launch(self, job: Job[tuple[int, Any]], path: PathUse | None = None) -> Transfer[tuple[int, Any]]:
        return self._reader.launch(job, self._run, path)

    async def _run(self, pipeline: Pipeline) -> tuple[int, Any]:
        job = pipeline.job
        search = self._search
        if self._together.peers.size > 1:  # another rank's call may have failed
            await call(unbounded, self._together.peers.agree)
        candidates = await self._on_first(search.candidates)
        while True:
            commit = search.choose(candidates)
            folder = self._root.root_of(commit).folder(commit.step)
            attempt = Pipeline(job, pipeline.events)  # a new one, since a failure halts a pipeline
            try:
                contents = None
                if commit.layout is not SINGLE:
                    contents = await self._on_first(partial(read_committed, folder))
                state = await self._together.run(self._read(attempt, folder, commit, contents))
            except (FormatError, OSError) as error:
                candidates = await self._on_first(search.candidates)
                search.note_failure(commit, error, candidates)
            else:
                break
        if self._targets.needs_loading:
            has_text_keys = contents is not None and contents.state is None
            job.runs_user_code = True
            state = await self._together.run(call(unbounded, self._targets.load, state, has_text_keys, job=job))
        elif self._together.peers.size > 1:  # another rank's `out` may need loading
            await call(unbounded, self._together.peers.agree)
        search.note_success(commit)
        return commit.step, state

    async def _on_first(self, function: Callable[[], Any]) -> Any:
        peers = self._together.peers
        return await call(self._root.pool if peers.size == 1 else unbounded, peers.on_first, function)

    async def _read(self, pipeline: Pipeline, folder: Location, commit: Commit, contents: Contents | None) -> Any:
        pipeline.job.check()
        pipeline.job.done_bytes = 0
        if contents is None:
            self._check_found(None, folder)
            self._targets.set_aside_for(())
            self._targets.patterns.note_stored_shardings({})
            catalog = await step_folder.open_step(folder, step_folder.manifest_name(commit.serial), open_files)
        else:
            catalog = await self._open_distributed(pipeline.job, folder, contents)
        async with catalog:
            return await self._reader.read(pipeline, catalog)

    async def _open_distributed(self, job: Job[Any], folder: Location, contents: Contents) -> Catalog:
        asked = await call(unbounded, self._targets.asked)
        if contents.state is None:
            part = Part.of_all_ranks(contents, folder.name)
        else:
            choose = partial(choose_trees, contents.state, folder.name, self._per_rank)
            choice = await self._together.decide(asked, choose)
            part = await call(unbounded, chosen_part, contents, folder.name, choice)
        await call(unbounded, self._prepare, folder, part)
        catalog = await open_part(folder, part, open_files, job)
        if contents.state is None and self._options.out is not None:
            # DCP has pickled whatever it was given. What cannot be read matters only in the parts that `out` has.
            names = asked.names
            unreadable = catalog.table.unreadable.items()
            catalog.table.unreadable = {name: kind for name, kind in unreadable if names.intersection(lineage(name))}
        return catalog

    def _prepare(self, folder: Location, part: Part) -> None:
        """Have DCP fill the tensors that were set aside, and narrow the rest to this rank's shards. It blocks."""
        targets = self._targets
        aside = part.set_aside(targets.set_aside_for(part.contents.items))
        self._check_found(aside.items, folder)
        if self._plugin is not None and aside.items:
            self._plugin.fill(folder, aside, part.given)
        targets.patterns.note_stored_shardings(part.shardings)
        if self._options.rename is None and self._options.slices is None and self._options.out is not None:
            part.narrow(targets.patterns.window)

    def _check_found(self, found: Container[str] | None, folder: Location) -> None:
        """`found` is None for a step of one process, from which DCP can fill nothing."""
        missing = [name for name in self._targets.set_aside if found is None or name not in found]
        if missing and (self._options.missing == "error" or found is None):
            names = listed(list(map(repr, missing)))
            raise MismatchError(f"{folder.name} has no distributed tensor or subclass for {names} of out", missing)
