"""Copy a committed step to another root, from its stored files. All of it blocks.

The copy keeps the step's names and serial number, so it takes its true place among the other root's steps. It is
committed as a save is, under that root's lock, and that root's retention follows. Of many ranks, the first does that,
and each copies the files that it wrote.
"""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from asynctensor._background.steps.directory import StepDirectory
from asynctensor._background.steps.file_copy import copy_file
from asynctensor._background.steps.keeper import StepKeeper
from asynctensor._background.steps.layouts import Commit, least_sizes, least_sizes_of_ranks
from asynctensor._formats.checkpoint import dcp_metadata, dcp_note, manifest
from asynctensor._formats.checkpoint.manifest import DataFile
from asynctensor._interop.peers import Peers
from asynctensor._stores.base import Replaced


@contextmanager
def on_each(group: Peers) -> Iterator[None]:
    """If the block fails on any rank, it fails on all."""
    try:
        yield
    except Exception as error:
        group.agree(error)
        raise
    group.agree()


class _File(NamedTuple):
    name: str
    rank: int = 0
    listed: DataFile | None = None


def copy_step(source: StepDirectory, step: int, keeper: StepKeeper, group: Peers, *, goes_on: bool = False) -> None:
    """Copy a step to the root of `keeper`. If a writer replaces the step meanwhile, this copies the new one.

    A mirror `goes_on` with that root's run, and so takes the lock as a save does. No other copy displaces a writer.
    """
    while True:
        commit = group.on_first(lambda: source.find(step, source.commits()))
        try:
            _StepCopy(source, commit, keeper, goes_on).run(group)
        except (FileNotFoundError, Replaced):
            if commit in group.on_first(source.commits):
                raise
        else:
            return


class _StepCopy:
    def __init__(self, source: StepDirectory, commit: Commit, keeper: StepKeeper, goes_on: bool) -> None:
        self._commit = commit
        self._goes_on = goes_on
        self._keeper = keeper
        self._source = source.folder(commit.step)
        self._folder = keeper.root.folder(commit.step)
        # Only the first rank knows these.
        self._records: dict[str, bytes] = {}
        self._sizes: dict[str, int] = {}
        self._metrics: dict[str, float] = {}
        self._is_committing = False

    def run(self, group: Peers) -> None:
        files = group.on_first(self._begin)
        try:
            with on_each(group):
                for file in files:
                    if file.rank % group.size == group.rank:
                        copy_file(self._source.child(file.name), self._folder.child(file.name), file.listed)
            group.on_first(self._publish)
        except BaseException:
            if group.rank == 0:
                self._keeper.abandon(self._commit.step, is_committing=self._is_committing)
            raise
        group.on_first(self._finish)

    def _begin(self) -> list[_File]:
        """Take the lock, and give the files to copy."""
        commit, keeper = self._commit, self._keeper
        files = self._read_records()
        keeper.open(None, commit.step if self._goes_on else None)
        keeper.begin(commit.step)
        keeper.clear_leftovers()
        present = keeper.root.commit_in(commit.step, self._folder.list())
        if present is not None and (present.serial > commit.serial or present.layout is not commit.layout):
            reason = "Holds a later save of that step, or one of the other Checkpointer; delete that step first"
            raise FileExistsError(errno.EEXIST, reason, self._folder.name)
        self._folder.make_folder(durable=True)
        return files

    def _read_records(self) -> list[_File]:
        commit = self._commit
        names = commit.layout.records(commit)
        for name in names:
            self._records[name] = self._source.child(name).read_bytes(dcp_metadata.MAX_BYTES)
        self._metrics = commit.layout.metrics(self._source, commit)
        data, what = self._records[names[0]], self._source.child(names[0]).name
        if not commit.is_distributed:
            single = manifest.decode(data, what)
            self._sizes = least_sizes(single)
            return [_File(file.name, listed=file) for file in single.files]
        contents = dcp_metadata.parse(data, what)
        if commit.note and commit.note != dcp_note.name_for(commit.serial, contents.save_id):
            raise Replaced(f"{what} is of another save than the note beside it")
        self._sizes = least_sizes_of_ranks(contents)
        return [_File(name, int(name.partition("-")[0].removeprefix("rank"))) for name in self._sizes]

    def _publish(self) -> None:
        if missing := sorted(self._sizes.keys() - set(self._folder.list())):
            reason = "Nothing was committed, as the first rank cannot find this file. All ranks must share the root"
            raise FileNotFoundError(errno.ENOENT, reason, self._folder.child(missing[0]).name)
        self._folder.sync_folder()
        self._keeper.lock.check()
        self._is_committing = True
        for name, data in reversed(self._records.items()):  # the commit goes last
            self._folder.child(name).write_bytes(data, durable=True)

    def _finish(self) -> None:
        self._keeper.root.damaged.discard(self._commit)
        self._keeper.confirm(self._commit, self._sizes)
        self._keeper.retire(self._commit, self._sizes, self._metrics)
