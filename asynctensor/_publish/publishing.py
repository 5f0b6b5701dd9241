"""One `publish`, from its turn to the commit, and what a Publisher keeps from one to the next.

As in a checkpoint, one job takes the root's lock, copies the tree into host memory, and lets the caller go on. It then
writes a delta, a full copy or both, under names of their own. The manifest, written last, is the commit. It is a
conditional write, so a number is never given twice.

The snapshot of the last version is the *base* of the next delta. Encoding overwrites it, so a full copy follows any
failure. A version also gets one when a new Subscriber could not reach it otherwise, or only by more bytes of deltas
than the weights have.
"""

import json
import os
from contextlib import suppress
from typing import Any, NamedTuple

from asynctensor._background import Copies, HostMemory, RootLock, Snapshot, file_plan
from asynctensor._engine.pipeline import Countdown, Pipeline
from asynctensor._engine.regions import Regions, pick
from asynctensor._engine.write_file import FileContents
from asynctensor._formats.published import delta, manifest
from asynctensor._formats.published.delta import Hashes, Segments
from asynctensor._formats.published.manifest import Manifest
from asynctensor._io.save import SaveTarget
from asynctensor._io.write.files import write_side_by_side
from asynctensor._io.write.payload import CapturedPayload, Payload
from asynctensor._publish.encoding import Encoder
from asynctensor._publish.root import Files, Root
from asynctensor._runtime.job import Job
from asynctensor._runtime.tasks import call
from asynctensor._runtime.threads import logger, unbounded
from asynctensor._stores.descriptors import FileSlot
from asynctensor._types import DTypeLike, Tree

LOCK_NAME = ".publisher.lock"
_FEW_BYTES = 64 << 10  # deltas that are this small in all are mostly headers, and not worth a full copy
_ADVICE = "wait for the transfer that `publish` returns before changing the weights"


class _Chain(NamedTuple):
    """What a new Subscriber reads to reach a version: the last full copy, and the deltas after it."""

    files: Files  # as they were just after their commits
    delta_bytes: int


class _Base(NamedTuple):
    """The version that was published last."""

    manifest: Manifest
    layout: object  # all that a delta cannot change
    tree: str
    copies: Regions
    hashes: Hashes
    chain: _Chain | None  # None if its files could not be looked up


class VersionWriter:
    """One job at a time uses it. Its methods block."""

    def __init__(self, root: Root, full_every: int, keep: int) -> None:
        self.root = root
        self.full_every = full_every
        self.keep = keep
        self.lock = RootLock(root.location, LOCK_NAME, "Publisher")
        self.memory = HostMemory(kept=2)  # with the base, never more than two blocks
        self.base: _Base | None = None
        self.has_leftovers = False
        self._newest: int | None = None  # the root's newest version, if that is certain
        self._committed = 0  # its own last version, whose number stays taken if the root is emptied

    def begin(self, job: Job[Any]) -> None:
        if self.lock.take(job):
            self.base = None
            self.has_leftovers = True
            self._newest = None

    def next_number(self) -> int:
        """Clear the way for the next version, and give its number."""
        if self.has_leftovers:
            self.has_leftovers = False
            with suppress(OSError):  # they harm nothing
                self.root.remove_leftovers()
        if self._newest is None:
            self._newest = max([self._committed, *self.root.versions()])
        return self._newest + 1

    def is_delta_enough(self, base: _Base, delta_bytes: int) -> bool:
        """Say whether the version after `base` can do without a full copy."""
        last = base.manifest
        if base.chain is None or last.number + 1 - last.last_full >= self.full_every:
            return False
        if base.chain.delta_bytes + delta_bytes > max(last.nbytes, _FEW_BYTES):
            return False
        changed = self.root.first_changed(base.chain.files)
        if changed is not None:
            logger.warning("%s in %s was removed or changed, so a full copy is published", changed, self.root.name)
        return changed is None

    def chain_of(self, version: Manifest, base: _Base | None) -> _Chain | None:
        """Note the files of a version that has just been committed."""
        try:
            files = self.root.files_of(version)
        except OSError as error:
            logger.warning("version %d is published, but the next will be a full copy: %s", version.number, error)
            return None
        if version.has_full:
            return _Chain(files, 0)
        assert base is not None
        assert base.chain is not None
        return _Chain(base.chain.files | files, base.chain.delta_bytes + version.delta_bytes)

    def commit(self, version: Manifest) -> bool:
        """Commit a version, or remove its files if its number is taken."""
        self._newest = None  # a request that fails here may yet reach the store, so the files then stay
        if not self.root.commit(version):
            self.discard(version)
            return False
        self._newest = self._committed = version.number
        self._confirm(version)
        return True

    def _confirm(self, version: Manifest) -> None:
        """Raise BlockingIOError if another writer took over during the commit, and may have removed the files.

        The manifest stays, since a subscriber may have seen its number.
        """
        try:
            self.lock.check()
        except BlockingIOError:
            raise
        except OSError as error:
            logger.warning("version %d is published, but its lock could not be checked: %s", version.number, error)

    def discard(self, version: Manifest) -> None:
        try:
            self.root.discard(version)
        except OSError:
            self.has_leftovers = True

    def retire(self, version: Manifest) -> None:
        try:
            self.root.retire(version, self.keep, self.lock.check)
        except OSError as error:  # the next full copy tries again
            logger.warning("version %d is published, but old files were not removed: %s", version.number, error)

    def free(self) -> None:
        self.base = None
        self.memory.release()

    def close(self) -> None:
        self.free()
        self.lock.release()


class Publication:
    """Made on the caller's thread. Only its job keeps it alive."""

    def __init__(self, writer: VersionWriter, tree: Tree, dtype: DTypeLike) -> None:
        self.snapshot = Snapshot(tree, _ADVICE, dtype)
        for name, value in self.snapshot.objects.items():
            leaf = "the tree" if name is None else repr(name)
            raise TypeError(f"{leaf} is a {type(value).__name__}, which cannot be published; use a Checkpointer")
        self._writer = writer
        self._layout: object = None

    async def run(self, pipeline: Pipeline) -> int:
        job, writer, root = pipeline.job, self._writer, self._writer.root
        await call(unbounded, writer.begin, job)
        await self.snapshot.complete(job, {})
        # Only these frames hold the copies, so their memory is free when the next job starts.
        payload = await self.snapshot.copy(pipeline, await call(unbounded, self._room_for, self.snapshot.source))
        async with FileSlot(job, needed=root.location.is_local):
            version = await self._store(job, payload)
            if version is None:  # a late request took the number: our own, or an earlier Publisher's
                version = await self._store(job, payload)
        if version is None:
            raise writer.lock.refusal("Another writer is publishing versions")
        if version.has_full:
            await call(root.pool, writer.retire, version)
        return version.number

    def _room_for(self, source: CapturedPayload) -> Copies:
        """Give memory for the snapshot, in the published dtypes. It blocks."""
        writer, entries, rows = self._writer, source.entries, self.snapshot.rows
        self._layout = (entries.names, entries.dtypes, entries.shapes, entries.lods, self.snapshot.ties)
        if writer.base is None or writer.base.layout != self._layout:
            writer.free()
        published = source.regions.take(rows)
        published.dtypes = pick(entries.dtypes, rows)
        published.sizes = pick(entries.sizes, rows)
        return Copies(rows, writer.memory.lay_out(published, source.captured.places), is_streamed=False)

    async def _store(self, job: Job[Any], payload: Payload) -> Manifest | None:
        """Write and commit the next version. None if its number turns out to be taken."""
        writer, root = self._writer, self._writer.root
        job.check()
        number = await call(root.pool, writer.next_number)
        base, writer.base = writer.base, None
        pipeline = Pipeline(job, background=True)
        segments = Segments(payload.entries.sizes, delta.SEGMENT_BYTES)
        encoder = Encoder(segments, self.snapshot.ties, payload.regions, base and (base.copies, base.hashes))
        await encoder.run(pipeline)

        own_id = os.urandom(8).hex()
        tree = json.dumps(payload.tree(), separators=(",", ":"))
        changes: FileContents | None = None
        last_full = number
        if base is not None:
            metadata = {manifest.ID_KEY: own_id}
            if tree != base.tree:
                metadata[delta.TREE_KEY] = tree
            changes = encoder.contents(metadata)
            if await call(root.pool, writer.is_delta_enough, base, changes.nbytes):
                last_full = base.manifest.last_full
        version = Manifest(
            number=number,
            id=own_id,
            base=None if base is None else base.manifest.id,
            last_full=last_full,
            nbytes=payload.nbytes,
            delta_bytes=0 if changes is None else changes.nbytes,
            segment_bytes=segments.segment_bytes,
            weights=delta.digest_of(encoder.hashes),
        )
        try:
            await self._write(pipeline, payload, version, changes)
            await call(root.pool, writer.lock.check)
            job.check()
        except Exception:
            await call(root.pool, writer.discard, version)
            raise
        if not await call(root.pool, writer.commit, version):
            return None
        chain = await call(root.pool, writer.chain_of, version, base)
        writer.base = _Base(version, self._layout, tree, payload.regions, encoder.hashes, chain)
        return version

    async def _write(
        self, pipeline: Pipeline, payload: Payload, version: Manifest, changes: FileContents | None
    ) -> None:
        location = self._writer.root.location
        unheeded = Countdown(0, lambda: None)
        pipeline.job.total_bytes = version.delta_bytes
        if version.has_full:
            pipeline.job.total_bytes += version.nbytes
        if changes is not None:
            await write_side_by_side(pipeline, [(location.child(version.delta_name), changes)], unheeded, durable=True)
        if version.has_full:
            shard_bytes = file_plan.file_bytes_for(version.nbytes)
            target = SaveTarget(location.child(version.full_name), {manifest.ID_KEY: version.id}, None, shard_bytes)
            await target.write(pipeline, payload, unheeded)
