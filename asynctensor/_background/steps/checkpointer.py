"""What the two Checkpointers share: their root, and the methods that only look at it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asynctensor._background.steps.directory import StepDirectory, folder_name
from asynctensor._background.steps.keeper import StepKeeper
from asynctensor._background.steps.layouts import Layout
from asynctensor._background.steps.retention import Retention
from asynctensor._background.steps.search import Search, Wanted, best_commits
from asynctensor._background.writer import BackgroundWriter, WriterBlock
from asynctensor._runtime.arguments import whole_number
from asynctensor._runtime.transfer import Transfer
from asynctensor._stores.local.path import LocalPath
from asynctensor._stores.resolve import locate_root

_LAST_STEP = 2**63 - 1


def checked_step(step: object) -> int:
    return whole_number("step", step, least=0, most=_LAST_STEP)


class BaseCheckpointer(WriterBlock):
    """A subclass adds `save`, `restore` and `delete` for its `layout`."""

    def __init__(
        self,
        root: str | os.PathLike[str],
        storage_options: Mapping[str, Any] | None,
        layout: Layout,
        retention: Retention,
    ) -> None:
        self._given_root = root
        self._root = StepDirectory(locate_root(root, storage_options))
        self._keeper = StepKeeper(self._root, layout, retention)
        self._writer = BackgroundWriter(self._root.name, on_close=self._keeper.close)

    def wait(self) -> Transfer[None]:
        """Start to wait for the saves so far.

        Returns:
            A transfer that is done when they have ended. If one failed and nobody has seen the error, it raises that.
        """
        return self._writer.wait()

    def steps(self) -> list[int]:
        """List the committed steps of either Checkpointer, oldest commit first. This lists the store, and so blocks."""
        commits = self._root.commits()
        self._keeper.note_listing(commits, is_restore=False)
        return [commit.step for commit in commits]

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
        return self._root.metrics(checked_step(step))

    def best_step(self) -> int | None:
        """Find the best committed step, by ``best_by``. This reads from the store, and so blocks.

        Returns:
            The step, or ``None`` if no whole step has the metric. Of equals, it is the one committed first.

        Raises:
            ValueError: The Checkpointer has no ``best_by``.
        """
        ranked, _ = best_commits(self._root, self._keeper.retention)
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
        return Search(self._keeper, wanted, fallback)
