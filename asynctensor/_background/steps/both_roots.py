"""A Checkpointer's root and its mirror's, read as one. All of it blocks.

A step that is in both is listed twice, and the two commits differ only in `is_mirrored`.
"""

import warnings

from asynctensor._background.steps.directory import StepDirectory
from asynctensor._background.steps.keeper import StepKeeper
from asynctensor._background.steps.layouts import Commit
from asynctensor._background.steps.search import Search, Wanted


def _unmarked(commit: Commit) -> Commit:
    return commit._replace(is_mirrored=False)


class BothRoots(StepDirectory):
    def __init__(self, own: StepDirectory, mirror: StepDirectory) -> None:
        super().__init__(own.location)
        self.name = f"{own.name} or its mirror {mirror.name}"
        self.pool = own.pool if mirror.is_local else mirror.pool
        self.in_mirror: list[Commit] = []  # at the latest listing
        self._own = own
        self._mirror = mirror

    def root_of(self, commit: Commit) -> StepDirectory:
        return self._mirror if commit.is_mirrored else self._own

    def commits(self) -> list[Commit]:
        own = self._own.commits()
        try:
            self.in_mirror = self._mirror.commits()
        except OSError as error:
            if not own:  # the root would seem empty, which a program takes as leave to start afresh
                raise
            message = f"only the steps in {self._own.name} count, since its mirror cannot be listed: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            self.in_mirror = []
        return sorted(own + [commit._replace(is_mirrored=True) for commit in self.in_mirror])

    def metrics(self, step: int) -> dict[str, float]:
        commits = self.commits()
        commit = self.find(step, commits)
        if _unmarked(commit) in commits:
            return self._own.metrics(step)
        return self._mirror.metrics(step)

    def metrics_if_readable(self, commit: Commit) -> dict[str, float] | None:
        return self.root_of(commit).metrics_if_readable(_unmarked(commit))

    def is_whole(self, commit: Commit) -> bool:
        return self.root_of(commit).is_whole(_unmarked(commit))

    def note_damage(self, commit: Commit) -> None:
        self.root_of(commit).note_damage(_unmarked(commit))


class MirroredSearch(Search):
    """Of a step that is in both roots it tries its own first. The latest step is the newest that is intact."""

    def __init__(self, keeper: StepKeeper, mirror: StepKeeper, wanted: Wanted, fallback: bool) -> None:
        super().__init__(keeper, wanted, fallback=True)
        self.root = self._both = BothRoots(keeper.root, mirror.root)
        self._mirror = mirror
        self._may_go_back = fallback or wanted is None

    def candidates(self) -> list[Commit]:
        commits = super().candidates()
        self._mirror.note_listing(self._both.in_mirror, is_restore=True)
        if self._may_go_back:
            return commits
        return [commit for commit in commits if _unmarked(commit) == _unmarked(commits[0])]

    def choose(self, candidates: list[Commit]) -> Commit:
        commit = super().choose(candidates)
        own = _unmarked(commit)
        return own if own in candidates and own not in self._damaged else commit
