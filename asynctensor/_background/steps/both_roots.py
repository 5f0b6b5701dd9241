"""A Checkpointer's root and its mirror's, read as one. All of it blocks.

A step that is in both is listed twice, and the two commits differ only in `is_mirrored`.
"""

import warnings

from asynctensor._background.steps.directory import StepDirectory
from asynctensor._background.steps.keeper import StepKeeper
from asynctensor._background.steps.layouts import Commit
from asynctensor._background.steps.search import Search, Wanted
from asynctensor._errors import NoCheckpoint
from asynctensor._stores.remote.path import BucketPath


def _unmarked(commit: Commit) -> Commit:
    return commit._replace(is_mirrored=False)


class BothRoots(StepDirectory):
    """If the mirror cannot be listed, the own root's steps count alone, unless it `needs_mirror` or has none."""

    def __init__(self, own: StepDirectory, mirror: StepDirectory, *, needs_mirror: bool = False) -> None:
        super().__init__(own.location)
        self.name = f"{own.name} or its mirror {mirror.name}"
        self.pool = own.pool if mirror.is_local else mirror.pool
        self.in_mirror: list[Commit] = []  # at the latest listing
        self._own = own
        self._mirror = mirror
        self._needs_mirror = needs_mirror
        self._failure: OSError | None = None  # of the latest listing

    def root_of(self, commit: Commit) -> StepDirectory:
        return self._mirror if commit.is_mirrored else self._own

    def commits(self) -> list[Commit]:
        own = self._own.commits()
        self._failure = None
        try:
            self.in_mirror = self._mirror.commits()
            if not self.in_mirror and isinstance(self._mirror.location, BucketPath):
                self._mirror.location.check_bucket_exists()  # no failed save would reveal a wrong name
        except OSError as error:
            if self._needs_mirror or not own:  # a root that seems empty is leave to start afresh
                error.add_note(f"The mirror {self._mirror.name} may have steps that {self._own.name} lacks.")
                raise
            self._failure = error
            message = f"only the steps in {self._own.name} count, since its mirror cannot be listed: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            self.in_mirror = []
        return sorted(own + [commit._replace(is_mirrored=True) for commit in self.in_mirror])

    def find(self, step: int | None, commits: list[Commit]) -> Commit:
        try:
            return super().find(step, commits)
        except NoCheckpoint:
            if self._failure is not None:  # the mirror may have it
                raise self._failure from None
            raise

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
        # A run that went on from a stale local step would supersede the mirror's newer ones.
        needs_mirror = wanted == "best" or (wanted is None and not fallback)
        self.root = self._both = BothRoots(keeper.root, mirror.root, needs_mirror=needs_mirror)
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
