"""Choose the step to restore, beside a writer that may be replacing or removing steps.

A restore asks for the `candidates`, and reads the one that `choose` gives. After a failure it lists them again. If the
step is no longer among them, a writer won, and the restore starts over. Otherwise the step is damaged.
"""

import errno
import warnings
from typing import Literal, TypeAlias

from asynctensor._background.steps.directory import StepDirectory
from asynctensor._background.steps.keeper import StepKeeper
from asynctensor._background.steps.layouts import Commit
from asynctensor._background.steps.retention import Retention
from asynctensor._errors import FormatError, NewerFormat, NoCheckpoint
from asynctensor._interop.matching import listed
from asynctensor._io.sources.newest import MOST_ATTEMPTS

Wanted: TypeAlias = int | Literal["best"] | None

# What filesystems report for a bad sector or a failed checksum. Any other fault says nothing about the step,
# and nor does an object store's EIO, which is a server that is failing or overloaded.
_DAMAGE_ERRNOS = (errno.EIO, errno.EBADMSG)


def best_commits(root: StepDirectory, retention: Retention) -> tuple[list[Commit], list[Commit]]:
    """Give the commits that have the metric, from the best whole one down, and all commits. It blocks."""
    commits = root.commits()
    while True:
        serials = {commit.step: commit.serial for commit in commits}  # a mirror may hold a save that was replaced since
        current = [commit for commit in commits if commit.serial == serials[commit.step]]
        ranked = retention.ranked(current, root.metrics_if_readable)
        while ranked and not root.is_whole(ranked[0]):
            del ranked[0]
        before, commits = commits, root.commits()
        if set(before) <= set(commits):  # otherwise a better step may have displaced the best of those listed
            return ranked, commits


class Search:
    """One restore's way through the steps. `candidates` blocks, and with many ranks only the first calls it."""

    def __init__(self, keeper: StepKeeper, wanted: Wanted, fallback: bool) -> None:
        self._keeper = keeper
        self.root = keeper.root
        self._wanted = wanted
        self._fallback = fallback
        self._damaged: dict[Commit, Exception] = {}
        self._overtaken = 0

    def candidates(self) -> list[Commit]:
        """List the commits that may be restored, the preferred one first."""
        if self._wanted == "best":
            return self._best_candidates()
        commits = self.root.commits()
        self._keeper.note_listing(commits, is_restore=True)
        position = commits.index(self.root.find(self._wanted, commits))
        return commits[position::-1]

    def choose(self, candidates: list[Commit]) -> Commit:
        for commit in candidates:
            if commit not in self._damaged:
                return commit
        first = next(iter(self._damaged.values()))
        tried = listed([str(commit.step) for commit in self._damaged])
        first.add_note(f"No whole step is left to fall back on; {tried} were tried.")
        raise first

    def note_failure(self, commit: Commit, error: FormatError | OSError, candidates: list[Commit]) -> None:
        """Raise, unless another attempt should follow. `candidates` were listed after the failure."""
        if isinstance(error, NewerFormat):  # no damage: a run that went on from an older step would remove this one
            raise error
        if commit not in candidates:
            self._overtaken += 1
            if self._overtaken < MOST_ATTEMPTS:
                return
            raise FormatError(f"a writer kept replacing the steps of {self.root.name} faster than they could be read")
        root = self.root.root_of(commit)
        if isinstance(error, FileNotFoundError):  # which a program would take as leave to start afresh
            error = FormatError(f"step {commit.step} of {root.name} is damaged: {error}")
        if isinstance(error, OSError) and not (root.is_local and error.errno in _DAMAGE_ERRNOS):
            raise error
        self.root.note_damage(commit)
        if not self._fallback:
            error.add_note(f"Step {commit.step} cannot be restored; fallback=True takes the newest whole step.")
            raise error from None
        self._damaged[commit] = error

    def note_success(self, commit: Commit) -> None:
        for skipped, reason in self._damaged.items():
            damage = f"step {skipped.step} of {self.root.root_of(skipped).name} is damaged"
            restored = f"step {commit.step} of the mirror" if commit.is_mirrored else f"step {commit.step}"
            warnings.warn(f"{damage}, so {restored} was restored: {reason}", RuntimeWarning, stacklevel=1)

    def _best_candidates(self) -> list[Commit]:
        ranked, commits = best_commits(self.root, self._keeper.retention)
        self._keeper.note_listing(commits, is_restore=True)
        if ranked or self._damaged:
            return ranked
        self.root.find(None, commits)
        metric, _ = self._keeper.retention.checked_best_by()
        if not all(map(self.root.is_whole, commits)):
            raise FormatError(f"no whole step of {self.root.name} has the metric {metric!r}, and some are damaged")
        raise NoCheckpoint(errno.ENOENT, f"No step has the metric {metric!r}", self.root.name)
