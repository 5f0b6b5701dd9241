"""The steps under a root: which are committed, in what order, and whether they are whole. All of it blocks.

Any thread and any process may read here, beside a writer that is replacing and removing steps.
"""

import errno
import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress

from asynctensor._background.steps.layouts import LAYOUTS, Commit, Layout
from asynctensor._errors import FormatError, NewerFormat, NoCheckpoint
from asynctensor._interop.matching import listed
from asynctensor._io.sources import step_folder
from asynctensor._stores.base import FileState, Location
from asynctensor._stores.local.path import LocalPath

_FOLDER = re.compile(f"step-{step_folder.NUMBER}")
_MOST_SCANS = 4

Listing = dict[int, list[str]]  # the names in each step's folder
States = dict[str, FileState | None]


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def step_of_folder(name: str) -> int | None:
    found = _FOLDER.fullmatch(name)
    return None if found is None else int(found[1])


def has_files(states: States, sizes: dict[str, int]) -> bool:
    """Say whether each file of `sizes` is there, with at least that size as far as the store tells."""
    for name, least in sizes.items():
        if name not in states:
            return False
        state = states[name]
        if state is not None and state.size < least:
            return False
    return True


class StepDirectory:
    def __init__(self, location: Location) -> None:
        self.location = location
        self.name = location.name
        self.pool = location.pool
        self.is_local = location.is_local
        self.damaged: set[Commit] = set()  # those that a restore has failed on

    def folder(self, step: int) -> Location:
        return self.location.child(folder_name(step))

    def root_of(self, commit: Commit) -> "StepDirectory":
        """Give the root that holds a commit, which matters where a mirror's are listed too."""
        return self

    def note_damage(self, commit: Commit) -> None:
        self.damaged.add(commit)

    def is_link(self, step: int) -> bool:
        """Say whether a step's folder is a symlink. What it leads to belongs to another run, or to another step."""
        folder = self.folder(step)
        return isinstance(folder, LocalPath) and os.path.islink(folder.path)

    def numbers(self) -> list[int]:
        """List the steps that have a folder, committed or not."""
        names = self.location.list()
        steps = [step for step in map(step_of_folder, names) if step is not None]
        if not steps:
            self._refuse_step_as_root(names)
        return steps

    def _refuse_step_as_root(self, names: list[str]) -> None:
        """A step's folder would seem an empty root, which a program takes as leave to start afresh."""
        step = step_of_folder(self.location.basename)
        if step is not None and any(layout.is_commit(name) for layout in LAYOUTS for name in names):
            raise FormatError(f"{self.name} is one step, not a root; give the folder above it, and ask for step {step}")

    def scan(self) -> Listing:
        listing: Listing = {}
        for step in self.numbers():
            with suppress(NotADirectoryError):
                listing[step] = self.folder(step).list()
        return listing

    def commit_in(self, step: int, names: Collection[str]) -> Commit | None:
        for layout in LAYOUTS:
            commit = layout.commit_in(self.folder(step), step, names)
            if commit is not None:
                return commit
        return None

    def commits(self) -> list[Commit]:
        """List the commits, oldest first.

        Beside a writer, one scan can see a step before its commit and the last one after its removal. So where a
        folder has no commit, this scans again until two scans agree.
        """
        found = self._scan_commits()
        scans = 1
        while None in found.values():
            if scans >= _MOST_SCANS and any(found.values()):
                break
            before, found = found, self._scan_commits()
            scans += 1
            if found == before:
                break
        return sorted(filter(None, found.values()))

    def _scan_commits(self) -> dict[int, Commit | None]:
        return {step: self.commit_in(step, names) for step, names in self.scan().items()}

    def find(self, step: int | None, commits: list[Commit]) -> Commit:
        """Pick the commit of `step`, or the last, or raise `NoCheckpoint`."""
        if not commits:
            raise NoCheckpoint(errno.ENOENT, "No checkpoint has been committed", self.name)
        for commit in reversed(commits):
            if step in (None, commit.step):
                return commit
        newest = listed([str(commit.step) for commit in reversed(commits)])
        raise NoCheckpoint(errno.ENOENT, f"No step {step}; newest first, there are {newest}", self.name)

    def metrics(self, step: int) -> dict[str, float]:
        while True:
            commit = self.find(step, self.commits())
            try:
                return commit.layout.metrics(self.folder(step), commit)
            except FileNotFoundError as error:
                if commit in self.commits():  # so it was not replaced or removed meanwhile
                    raise FormatError(f"step {step} of {self.name} is damaged: {error}") from None

    def metrics_if_readable(self, commit: Commit) -> dict[str, float] | None:
        """None for a step that is damaged, or was removed since the listing."""
        try:
            return commit.layout.metrics(self.folder(commit.step), commit)
        except NewerFormat:
            raise
        except (FormatError, FileNotFoundError):
            return None

    def is_whole(self, commit: Commit) -> bool:
        """Say whether a step has all its files, and no restore has failed on it. Its tensors are not read."""
        if commit in self.damaged:
            return False
        folder = self.folder(commit.step)
        try:
            sizes = commit.layout.data_files(folder, commit)
        except NewerFormat:
            raise
        except (FormatError, FileNotFoundError):
            return False
        return has_files(folder.list_states(), sizes)

    def remove_files(self, step: int, layout: Layout, names: Iterable[str]) -> None:
        """Remove files from a step's folder, in an order in which a kill or a loss of power does no harm."""
        if self.is_link(step):
            return
        folder = self.folder(step)
        doomed = sorted(names, key=lambda name: (len(name), name))
        commits = list(filter(layout.is_commit, doomed))
        for name in commits:  # oldest first, or an older save could come to light
            folder.child(name).remove()
        if commits:  # so that no commit is left without its files
            folder.sync_folder()
        for name in doomed:
            if name not in commits:
                folder.child(name).remove()
