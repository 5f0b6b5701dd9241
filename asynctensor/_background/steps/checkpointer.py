"""What the two Checkpointers share: their root, and the methods that only look at it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from asynctensor._background.steps.directory import StepDirectory, folder_name
from asynctensor._background.steps.keeper import StepKeeper
from asynctensor._background.steps.layouts import Layout
from asynctensor._background.steps.other_root import CopiesSteps
from asynctensor._background.steps.retention import Retention
from asynctensor._background.steps.search import Search, Wanted, best_commits
from asynctensor._background.writer import BackgroundWriter
from asynctensor._runtime.arguments import whole_number
from asynctensor._runtime.transfer import Transfer
from asynctensor._stores.local.path import LocalPath
from asynctensor._stores.resolve import locate_root

_LAST_STEP = 2**63 - 1


def checked_step(step: object) -> int:
    return whole_number("step", step, least=0, most=_LAST_STEP)


class BaseCheckpointer(CopiesSteps):
    """A subclass adds `save`, `restore` and `delete` for its `layout`."""

    def __init__(
        self,
        root: str | os.PathLike[str],
        storage_options: Mapping[str, Any] | None,
        layout: Layout,
        retention: Retention,
        mirror: Self | None = None,
        mirror_every: int | None = None,
    ) -> None:
        self._given_root = root
        self._root = StepDirectory(locate_root(root, storage_options))
        self._keeper = StepKeeper(self._root, layout, retention)
        self._writer = BackgroundWriter(self._root.name, on_close=self._keeper.close)
        self._set_mirror(mirror, mirror_every)

    def wait(self) -> Transfer[None]:
        """Start to wait for the saves so far. For their copies in a mirror, use the mirror's ``wait``.

        Returns:
            A transfer that is done when they have ended. If one failed and nobody has seen the error, it raises that.
        """
        return self._writer.wait()

    def steps(self) -> list[int]:
        """List the committed steps of either Checkpointer, and of the mirror, oldest commit first. This blocks."""
        commits = self._readable().commits()
        self._keeper.note_listing(commits, is_restore=False)
        newest_first = dict.fromkeys(commit.step for commit in reversed(commits))
        return list(reversed(newest_first))

    def copy(self, step: int, other: Self) -> Transfer[None]:
        """Start to copy a step to another Checkpointer's root, from its stored files, after the saves so far.

        The data are verified on the way, and the step keeps its metrics and its place in the order of commits. It is
        not removed here meanwhile. With many ranks, all call this. It cannot be cancelled.

        Args:
            step: The number of the step.
            other: A Checkpointer of the same kind, whose retention then applies.

        Returns:
            A transfer that is done when the copy is committed. It raises the errors below, except the first two.

        Raises:
            TypeError: ``other`` is no such Checkpointer.
            ValueError: ``other`` has the same root.
            NoCheckpoint: There is no such step.
            FormatError: The step is damaged.
            FileExistsError: ``other`` has a later save of that step.
            BlockingIOError: Another Checkpointer is saving to the root of ``other``.
        """
        return self._copy(checked_step(step), other)

    def metrics(self, step: int) -> dict[str, float]:
        """Read the metrics that a committed step was saved with. This reads from the store, and so blocks.

        Args:
            step: The number of the step.

        Returns:
            The numbers by name. The dict is empty for a step that was saved without metrics.

        Raises:
            NoCheckpoint: There is no such step.
            NewerFormat: A newer release wrote the step.
            FormatError: The file that holds the metrics is damaged.
        """
        return self._readable().metrics(checked_step(step))

    def best_step(self) -> int | None:
        """Find the best committed step, by ``best_by``. This reads from the store, and so blocks.

        Returns:
            The step, or ``None`` if no whole step has the metric. Of equals, it is the one committed first.

        Raises:
            ValueError: The Checkpointer has no ``best_by``.
        """
        ranked, _ = best_commits(self._readable(), self._keeper.retention)
        return ranked[0].step if ranked else None

    def path(self, step: int) -> Path | str:
        """Give the folder of a step, which ``load`` and ``open`` take.

        Args:
            step: The number of the step, which need not exist.

        Returns:
            A ``Path``, or a string if the root is a URL.

        Raises:
            TypeError: ``step`` is not a whole number.
            ValueError: ``step`` is out of range.
        """
        name = folder_name(checked_step(step))
        if isinstance(self._root.location, LocalPath):
            return Path(self._root.location.path, name)
        return f"{os.fsdecode(self._given_root).rstrip('/')}/{name}"

    def __repr__(self) -> str:
        return f"<Checkpointer {self._root.name}>"

    def _search(self, step: object, fallback: bool) -> Search:
        """Check the arguments of a restore."""
        wanted: Wanted
        if step is None:
            wanted = None
        elif not isinstance(step, str):
            wanted = checked_step(step)
        elif step == "best":
            self._keeper.retention.checked_best_by()
            wanted = "best"
        else:
            raise TypeError(f"step must be a whole number, None or 'best', not {step!r:.80}")
        return self._search_for(wanted, fallback)
