"""One save of a Checkpointer, from its turn to the commit.

The job takes the root's lock, and copies the state into the snapshot's memory, which ends the caller's stall. It then
writes the step's files from there. The manifest, written last, is the commit, after which older steps are retired. A
failure before it removes what was written.

In a bucket the lock is taken after the snapshot, since the caller should not wait for the store. Arrays without a
copy, for lack of memory or with `snapshot="none"`, keep the caller waiting until the writes have read them.
"""

from contextlib import suppress
from functools import partial
from typing import Any

from asynctensor._background import SINGLE, Commit, Mode, Snapshot, SnapshotMemory, StepKeeper, file_plan, least_sizes
from asynctensor._checkpoint.content_hash import content_hashes
from asynctensor._checkpoint.incremental import PreviousStep
from asynctensor._checkpoint.pending_step import PendingStep
from asynctensor._engine.pipeline import Countdown, Pipeline
from asynctensor._errors import FormatError
from asynctensor._formats.checkpoint.manifest import DataFile, Manifest
from asynctensor._io.sources import step_folder
from asynctensor._io.write.payload import ObjectState, Payload
from asynctensor._runtime.job import Job
from asynctensor._runtime.tasks import call
from asynctensor._runtime.threads import unbounded
from asynctensor._stores.base import Location
from asynctensor._stores.descriptors import FileSlot
from asynctensor._types import Tree

_ADVICE = "wait for the transfer that `save` returns before changing the state"


class SaveHistory:
    """What a Checkpointer keeps from one save to the next. One job at a time uses it, and its methods block."""

    def __init__(self, keeper: StepKeeper, mode: Mode, incremental: bool) -> None:
        self.keeper = keeper
        self.memory = SnapshotMemory(mode)
        self.is_incremental = incremental and type(keeper.root.location).link_to is not Location.link_to
        self.previous: PreviousStep | None = None  # only if it is incremental
        self._known_damage = 0

    def begin(self, job: Job[Any], step: int) -> PendingStep:
        if self.keeper.open(job, step):
            self.previous = None
        serial = self.keeper.begin(step)
        if self.is_incremental:
            self._find_previous()
        return PendingStep(self.keeper, Commit(serial, step))

    def delete(self, step: int) -> None:
        if self._is_previous(step):
            self.previous = None
        self.keeper.delete(step)

    def forget(self) -> None:
        self.memory.free()
        self.previous = None

    def _is_previous(self, step: int) -> bool:
        return self.previous is not None and self.previous.folder.key == self.keeper.root.folder(step).key

    def _find_previous(self) -> None:
        root = self.keeper.root
        if self.previous is not None:
            if len(root.damaged) > self._known_damage:  # it may share the damaged file
                self.previous.trusted = False
        elif (newest := self.keeper.newest()) is not None and newest.layout is SINGLE:
            folder = root.folder(newest.step)
            with suppress(FormatError, OSError):  # the next step is then written whole
                contents = step_folder.read_manifest(folder.child(step_folder.manifest_name(newest.serial)))
                self.previous = PreviousStep(folder, contents, trusted=False)
        self._known_damage = len(root.damaged)


class Save:
    """Made on the caller's thread. Only its job keeps it alive."""

    def __init__(
        self, history: SaveHistory, step: int, state: Tree, metrics: dict[str, float], changed_by: object
    ) -> None:
        self.snapshot = Snapshot(state, _ADVICE, changed_by=changed_by)
        self._history = history
        self._keeper = history.keeper
        self._step = step
        self._metrics = metrics
        self._states: list[ObjectState] = []
        self._is_streamed = False

    async def run(self, pipeline: Pipeline) -> None:
        job, root = pipeline.job, self._keeper.root
        pending_step: PendingStep | None = None
        try:
            if root.is_local:
                pending_step = await call(unbounded, self._history.begin, job, self._step)
            payload = await self._capture(pipeline, pending_step)
            if pending_step is None:
                pending_step = await call(unbounded, self._history.begin, job, self._step)
            # Not for the whole job: a stored object's snapshot waits for `_capture`, and other saves for that object.
            async with FileSlot(job, needed=root.is_local):
                contents = await self._store(pipeline, payload, pending_step)
        except Exception:
            if pending_step is not None:
                await call(root.pool, pending_step.discard)
            raise
        await call(root.pool, self._finish, pending_step, contents)

    async def _capture(self, pipeline: Pipeline, pending_step: PendingStep | None) -> Payload:
        """Take the snapshot, and give what is to be stored."""
        job, snapshot, previous_step = pipeline.job, self.snapshot, self._history.previous
        previous: dict[str | None, dict[str, Any]] = {}
        reachable: dict[str, DataFile] = {}
        if snapshot.objects and previous_step is not None and pending_step is not None:
            previous, reachable = await previous_step.link_objects(job, pending_step, snapshot.objects)
        await snapshot.complete(job, previous)
        source = snapshot.source
        self._states = source.object_states
        if pending_step is not None:
            for state in self._states:
                for name in state.kept:
                    pending_step.add(name, reachable[name], None)
        files = file_plan.into_files(source.entries, snapshot.rows)
        copies = await call(unbounded, self._history.memory.assign, source, files)
        self._is_streamed = copies.is_streamed
        del source  # the caller's arrays are let go at their release
        return await snapshot.copy(pipeline, copies)

    async def _store(self, launched: Pipeline, payload: Payload, pending_step: PendingStep) -> Manifest:
        """Write the files that are needed, and commit."""
        job, snapshot, history = launched.job, self.snapshot, self._history
        entries, pool = payload.entries, self._keeper.root.pool
        await call(pool, self._keeper.clear_leftovers)
        pipeline = Pipeline(job, snapshot.events, background=True)

        hashes: dict[int, str] = {}
        if history.is_incremental:
            hashes = await content_hashes(pipeline, payload, snapshot.rows)
        changed = snapshot.rows
        displaced: list[int] = []
        if history.previous is not None:
            changed, displaced = await history.previous.link_unchanged(job, pending_step, entries, hashes)
        # What has not changed goes apart from what has, so that its new file is likely to stay live.
        files = file_plan.into_files(entries, changed) + file_plan.into_files(entries, displaced)
        for state in self._states:
            files += file_plan.object_into_files(entries, state.rows)

        job.total_bytes = sum(entries.sizes[row] for file in files for row in file)
        release = partial(snapshot.release, launched)
        if not job.total_bytes:
            await release()
        # A whole snapshot has nothing left to release, and so an upload can always start again from it.
        gathered = Countdown(job.total_bytes if self._is_streamed else 0, release)
        await pending_step.write(pipeline, payload, files, hashes, gathered)
        job.check()

        kept = [name for state in self._states for name in state.kept]
        return await call(pool, pending_step.publish, payload, kept, self._metrics)

    def _finish(self, pending_step: PendingStep, contents: Manifest) -> None:
        """After the commit. It blocks."""
        sizes = least_sizes(contents)
        self._keeper.confirm(pending_step.commit, sizes)
        if self._history.is_incremental:
            self._history.previous = PreviousStep(pending_step.folder, contents, trusted=True)
            self._history.previous.remember(self.snapshot.objects, self._states)
        self._keeper.retire(pending_step.commit, sizes, self._metrics)
