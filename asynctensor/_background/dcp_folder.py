"""The folder of one distributed checkpoint: write a rank's files, commit them, and read what is committed.

Each rank writes files under new names, so the checkpoint that is there stays whole. The coordinator then replaces the
metadata in one step, and removes the old files. Ranks on many machines cannot share a lock, so two saves may overlap.
In a local folder their commits take turns, and each checks that its files are still there. In a bucket a commit is a
conditional write, which fails if another save was committed since this one began.

A coordinator marks a local folder while its save runs. So the next one can tell a killed save's files from those of a
live one, and removes them before it writes.
"""

import errno
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from asynctensor._background.file_plan import into_files
from asynctensor._engine.launch import launch, reading, writing
from asynctensor._engine.pipeline import Countdown, Pipeline
from asynctensor._errors import FormatError, NoCheckpoint
from asynctensor._formats.checkpoint import dcp_metadata
from asynctensor._formats.checkpoint.dcp_metadata import Contents
from asynctensor._io.sources.dcp_part import check_whole
from asynctensor._io.sources.step_folder import committed_serial
from asynctensor._io.write.contents import check_fits, safetensors_contents
from asynctensor._io.write.files import write_side_by_side
from asynctensor._io.write.folder_lock import FolderLock, lost_race
from asynctensor._io.write.payload import CapturedPayload
from asynctensor._runtime.job import Job
from asynctensor._runtime.tasks import call
from asynctensor._runtime.threads import logger
from asynctensor._stores.base import Location
from asynctensor._stores.local.marks import mark_writing
from asynctensor._stores.local.path import LocalPath
from asynctensor._stores.resolve import locate
from asynctensor._trees.walk import Opens
from asynctensor._types import Array

T = TypeVar("T")

_SUBJECT = "dcp"
_NOT_TO_OVERWRITE = "a checkpoint already, and overwrite is False"
_ADVICE = "leave the state unchanged until `dcp.save` has returned, or use `dcp.async_save`"

# This process's latest commits, as a folder and the hashes of its metadata before and after. They run one after
# another, so each has removed all that it will by the time that the next looks for its own files.
_own_commits: deque[tuple[str, int, int]] = deque(maxlen=256)


class Written(NamedTuple):
    file: str
    nbytes: int


class Attempt:
    """The coordinator's part of one save: what the folder held at its start, and the mark. Dropping it ends it."""

    def __init__(self, metadata: int, files: Iterable[str], unmark: Callable[[], None]) -> None:
        self.metadata = metadata  # its hash
        self.may_overwrite = True
        self.files = frozenset(files)  # of earlier saves, whether those were committed or not
        self.end = weakref.finalize(self, unmark)  # DCP tells a writer nothing of another rank's failure
        self.end.atexit = False


def read_committed(folder: Location) -> Contents:
    """Read and check a folder's metadata. It blocks."""
    if dcp_metadata.pytorch_metadata_among(folder.list()):
        raise FormatError(
            f"the latest save in {folder.name} is in PyTorch's own format; read it with dcp.FileSystemReader"
        )
    file = folder.child(dcp_metadata.NAME)
    try:
        contents = dcp_metadata.parse(file.read_bytes(dcp_metadata.MAX_BYTES), file.name)
    except FileNotFoundError:
        raise NoCheckpoint(errno.ENOENT, f"No checkpoint was committed in {folder.name}", file.name) from None
    check_whole(contents, folder.name)
    return contents


class DcpFolder:
    """Checked when made, without I/O. Its methods block, in order with the process's other work on the path."""

    def __init__(self, path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None) -> None:
        location = locate(path, storage_options)
        if location is None:
            raise TypeError(f"a checkpoint is named by a path or a URL, not a {type(path).__name__}")
        self.location: Location = location
        self.name = location.name
        self._arguments = (location.path if isinstance(location, LocalPath) else path, storage_options)

    def __reduce__(self) -> tuple[Any, ...]:
        return DcpFolder, self._arguments  # a store's client cannot go to another process

    def read(self) -> Contents:
        return self._run("read", partial(read_committed, self.location))

    def begin(self, *, durable: bool, overwrite: bool = True) -> Attempt:
        """On the coordinator, before any rank writes. Raises if no save may go here."""
        attempt = self._run("listing", partial(self._begin, durable, overwrite))
        attempt.may_overwrite = overwrite
        return attempt

    def write(self, arrays: dict[str, Array], rank: int, *, durable: bool) -> list[Written]:
        """Write one rank's arrays to new files, and say where each has gone."""
        payload = CapturedPayload(arrays, advice=_ADVICE, opens=Opens.CONTAINERS)  # a row for each
        check_fits("safetensors", payload, {})
        if not arrays:
            return []
        groups = into_files(payload.entries, range(len(payload.entries)))
        files = dict(zip(dcp_metadata.new_data_names(rank, len(groups)), groups, strict=True))
        job = Job[None](f"the save of rank {rank} to {self.name}", kind="save")
        work = partial(self._write_files, payload, files, durable)
        # Off the main thread this is a background save, and training goes on beside it.
        background = threading.current_thread() is not threading.main_thread()
        payload.launch(job, work, writing(self.location), background=background, outlives_main=True).result()
        file_of = {row: name for name, rows in files.items() for row in rows}
        return [Written(file_of[row], nbytes) for row, nbytes in enumerate(payload.entries.sizes)]

    def commit(self, contents: Contents, attempt: Attempt, before: Callable[[], object], *, durable: bool) -> None:
        """Call `before`, and make `contents` the checkpoint in one step. Then remove the files of earlier saves."""

        async def work(pipeline: Pipeline) -> None:
            async with FolderLock(pipeline.job, self.location, durable=durable):
                await call(self.location.pool, self._commit, contents, attempt, before, durable)

        job = Job[None](f"the commit of {self.name}", kind="commit")
        try:
            launch(job, work, path=writing(self.location), outlives_main=True).result()
        finally:
            attempt.end()

    def _run(self, action: str, function: Callable[[], T]) -> T:
        job = Job[T](f"the {action} of {self.name}", kind=action)
        return launch(job, lambda _: call(self.location.pool, function), path=reading(self.location)).result()

    def _metadata(self) -> tuple[bytes, object]:
        return self.location.child(dcp_metadata.NAME).read_versioned(dcp_metadata.MAX_BYTES)

    def _begin(self, durable: bool, overwrite: bool) -> Attempt:
        metadata, version = self._metadata()
        if version is not None and not overwrite:
            raise self._taken(_NOT_TO_OVERWRITE)
        names = self.location.list()
        if dcp_metadata.pytorch_metadata_among(names):
            raise self._taken("a checkpoint in PyTorch's own format, which a plain dcp.load would go on reading")
        if committed_serial(names) is not None:
            raise self._taken("a step of asynctensor.Checkpointer, which asynctensor.load would go on reading")
        earlier = filter(dcp_metadata.is_made_by_a_save, names)
        if not isinstance(self.location, LocalPath):
            return Attempt(hash(metadata), earlier, lambda: None)
        self.location.make_folder(durable=durable)
        mark = mark_writing(self.location, _SUBJECT, self._uncommitted)
        return Attempt(hash(metadata), earlier, mark.release)

    def _taken(self, holds: str) -> FileExistsError:
        return FileExistsError(errno.EEXIST, f"Holds {holds}; remove it, or choose another folder", self.name)

    def _uncommitted(self, names: list[str]) -> dict[str, str]:
        files = set(filter(dcp_metadata.is_made_by_a_save, names))
        metadata, version = self._metadata()
        if version is not None:
            try:
                files.difference_update(dcp_metadata.parse(metadata, self.name).files())
            except FormatError:  # so nothing shows which files are in use
                return {}
            self.location.sync_folder()  # a killed save may have left its commit unsynced
        return dict.fromkeys(files, _SUBJECT)

    async def _write_files(
        self, payload: CapturedPayload, files: dict[str, list[int]], durable: bool, pipeline: Pipeline
    ) -> None:
        folder = self.location
        contents = [
            (folder.child(name), safetensors_contents(payload, rows, {}, checksum=True)) for name, rows in files.items()
        ]
        await call(folder.pool, lambda: folder.make_folder(durable=durable))
        try:
            if folder.is_local:
                await write_side_by_side(pipeline, contents, payload.gathered, durable=durable)
            else:  # the caller waits for the end anyway, so the arrays stay for an upload that must start again
                await write_side_by_side(pipeline, contents, Countdown(0, lambda: None), durable=durable)
                await payload.sources.all_read(pipeline)
        except Exception:
            await call(folder.pool, self._remove, set(files))
            raise

    def _check_not_overtaken(self, at_start: int, now: int) -> None:
        """Without a lock, a save that another process has committed meanwhile may yet remove this one's files."""
        for key, replaced, new in list(_own_commits):
            if (key, replaced) == (self.location.key, at_start):
                at_start = new
        if at_start != now and not self.location.is_local:
            raise lost_race(self.location)

    def _commit(self, contents: Contents, attempt: Attempt, before: Callable[[], object], durable: bool) -> None:
        files = set(contents.files())
        try:
            data = dcp_metadata.encode(contents)
            dcp_metadata.parse(data, f"the new metadata of {self.name}")  # a custom planner may give anything
            check_whole(contents, f"the save to {self.name}")
            old, version = self._metadata()
            if version is not None and not attempt.may_overwrite:
                raise self._taken(_NOT_TO_OVERWRITE)
            self._check_not_overtaken(attempt.metadata, hash(old))
            self._check_present(files)
            before()
        except Exception:
            self._remove(files)
            raise
        # After a failure here both saves keep their files: a write that reports one may still take effect.
        if not self.location.child(dcp_metadata.NAME).write_if(version, data, durable=durable):
            self._remove(files)
            raise lost_race(self.location)
        _own_commits.append((self.location.key, hash(old), hash(data)))
        stale = set(attempt.files)
        with suppress(FormatError):
            stale.update(dcp_metadata.parse(old, self.name).files())
        self._remove(stale - files)

    def _check_present(self, files: set[str]) -> None:
        for name in sorted(files.difference(self.location.list())):
            file = self.location.child(name)
            try:
                file.open().close()  # a network filesystem's listing may lag
            except FileNotFoundError:
                raise FileNotFoundError(
                    errno.ENOENT,
                    "Nothing was committed, as the coordinator cannot find a file that a rank wrote. All ranks must "
                    "share the folder, and only one save at a time may go to it",
                    file.name,
                ) from None

    def _remove(self, names: set[str]) -> None:
        """Remove unused files. One that stays does no harm, and the next save to the folder tries again."""
        for name in sorted(names):
            try:
                self.location.child(name).remove()
            except OSError as error:
                logger.warning("an unused file is left in %s: %s", self.name, error)
