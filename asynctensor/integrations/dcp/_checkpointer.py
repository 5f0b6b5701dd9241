"""`Checkpointer` for many ranks. DCP coordinates their data, and the first rank looks after the root.

A save is one job on every rank, which goes through these collective steps on the writer's own thread:

1. The ranks agree whether an earlier failure is still unseen, and if so, all raise it.
2. Each waits for its snapshot. The first takes the root's lock, and clears what killed writers left.
3. `dcp.save` writes the files. The first rank writes the step's note, checks the lock, and commits.
4. The first rank confirms the commit, and removes the steps that have expired.

Every rank gets the failure of any rank, so they all leave the same step.
"""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import torch.distributed.checkpoint as dcp
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.stateful import Stateful

from asynctensor import FormatError, Transfer
from asynctensor._background import (
    DISTRIBUTED,
    BaseCheckpointer,
    DistributedSave,
    Retention,
    Search,
    Turn,
    checked_step,
)
from asynctensor._formats.checkpoint.dcp_metadata import Contents
from asynctensor.integrations.dcp._ranks import Ranks
from asynctensor.integrations.dcp._reader import Reader
from asynctensor.integrations.dcp._stager import TensorParts
from asynctensor.integrations.dcp._writer import Writer


class _StepWriter(Writer):
    def __init__(self, save: DistributedSave, path: str | os.PathLike[str], options: Mapping[str, Any] | None) -> None:
        super().__init__(path, storage_options=options)
        self._save = save

    def _before_commit(self, contents: Contents) -> None:
        self._save.prepare_commit(contents)


class Checkpointer(BaseCheckpointer):
    """Saves the steps of a run on many ranks in the background, and restores them on any number of ranks.

    Every rank makes one and calls ``save``, ``restore`` and ``delete`` alike. Leaving a ``with`` or ``async with``
    block waits for the saves, and frees the lock, the snapshot memory and a group that the Checkpointer made.

    Args:
        root: A folder or a URL that all ranks share. One Checkpointer at a time may save there.
        process_group: A gloo group that nothing else uses while saves run. By default, one is made of all ranks.
        keep: How many of the steps committed last stay. Without it, all do.
        keep_every: Steps that are multiples of this stay too.
        keep_best: How many of the best steps stay too.
        best_by: A metric and a direction, such as ``("loss", "min")``.
        storage_options: Options for the store of a URL, as in ``load``.

    Raises:
        TypeError: ``root`` is not a path or a URL, or a count is not a whole number.
        ValueError: ``root`` is on a web server, a count is below 1, or ``keep_best`` comes without ``best_by``.

    Example:
        >>> with Checkpointer("run", keep=3) as ckpt:
        ...     ckpt.save(step, {"model": model_state, "optimizer": optimizer_state}).result()
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        process_group: ProcessGroup | None = None,
        keep: int | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        best_by: tuple[str, str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(root, storage_options, DISTRIBUTED, Retention.checked(keep, keep_every, keep_best, best_by))
        self._storage_options = storage_options
        self._given_group = process_group
        self._open_ranks: Ranks | None = Ranks(process_group)

    def save(
        self,
        step: int,
        state: Mapping[str, Any],
        *,
        metrics: Mapping[str, float] | None = None,
        changed_by: object = None,
    ) -> Transfer[Transfer[None]]:
        """Take a snapshot of ``state`` in this call, and write it in the background.

        The call first waits for the save before it, whose memory it reuses. If that one failed and no rank has seen the
        error, this one raises it and saves nothing.

        Args:
            step: The step's number. Saving one again replaces it.
            state: What ``dcp.save`` takes: a dict of tensors, ``DTensor``s, plain values and ``Stateful`` objects.
            metrics: Numbers to keep with the step. Those of the group's first rank count.
            changed_by: A ``torch.optim`` optimizer, or several, whose tensors change only in their steps. Those are
                copied while training goes on, and the next step waits for that if it must.

        Returns:
            A transfer that is done when the save before this one is. Its result is another transfer, which is done
            when this step is committed.

        Raises:
            TypeError: ``state`` is not a mapping, or a metric is not a number.
            ValueError: ``step`` is out of range, or ``metrics`` lacks the one that ``best_by`` names.
            BlockingIOError: Another Checkpointer is saving to the root. The second transfer raises this.
        """
        step = checked_step(step)
        save = DistributedSave(self._keeper, step, self._keeper.retention.checked_metrics(metrics))
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict, as for dcp.save, not a {type(state).__name__}")
        plain = {key: value.state_dict() if isinstance(value, Stateful) else value for key, value in state.items()}
        write = partial(_save, self._ranks(), save, _StepWriter(save, self.path(step), self._storage_options))
        label = f"the checkpoint of step {step} in {self._root.name}"
        return self._writer.save_together(label, plain, TensorParts(), write, changed_by)

    def restore(
        self, step: int | Literal["best"] | None = None, *, out: dict[str, Any] | None = None, fallback: bool = False
    ) -> Transfer[tuple[int, Any]]:
        """Wait for the saves, and fill ``out`` from a step. This blocks, as it runs ``dcp.load`` on this thread.

        Args:
            step: The step to read, or ``"best"`` for the best by ``best_by``. The default is the one committed last.
            out: What ``dcp.load`` takes. Its sharding need not be the one that was saved.
            fallback: Whether to pass over damaged steps, with a ``RuntimeWarning`` for each.

        Returns:
            A finished transfer of ``(step, out)``. It raises the errors below, except the first.

        Raises:
            TypeError: ``out`` is missing.
            NoCheckpoint: There is no checkpoint, or no such step.
            NewerFormat: A newer release wrote the step.
            FormatError: The step is damaged, or the Checkpointer for one process wrote it.
        """
        if not isinstance(out, dict):
            raise TypeError("restore needs out=, the dict to fill, since only that says how tensors are sharded now")
        read = partial(self._restore, self._ranks(), self._search(step, fallback), out)
        return self._writer.read_in_turn(f"the restore from {self._root.name}", "restore", read)

    def delete(self, step: int) -> Transfer[None]:
        """Start to remove a step, after the saves so far.

        If an earlier save failed and no rank has seen the error, this raises it and removes nothing.

        Args:
            step: The number of the step.

        Returns:
            A transfer that is done when the step is gone. It raises the errors below.

        Raises:
            NoCheckpoint: There is no such step.
            BlockingIOError: Another Checkpointer is saving to the root.
        """
        step = checked_step(step)
        label = f"the removal of step {step} from {self._root.name}"
        return self._writer.submit_together(label, "removal", partial(self._delete, self._ranks(), step))

    def _ranks(self) -> Ranks:
        """Make the group again after a close. This is the caller's thread, where all ranks do so in the same order."""
        if self._open_ranks is None:
            self._open_ranks = Ranks(self._given_group)
        self._open_ranks.check_usable()
        return self._open_ranks

    def _close(self) -> Transfer[None]:
        ranks, self._open_ranks = self._open_ranks, None
        if ranks is None:
            return self._writer.close()
        return self._writer.close(ranks.close)

    def _restore(self, ranks: Ranks, search: Search, out: dict[str, Any]) -> tuple[int, Any]:
        candidates = ranks.on_first(search.candidates)
        while True:
            commit = search.choose(candidates)
            reader = Reader(self.path(commit.step), storage_options=self._storage_options)
            try:
                ranks.run_dcp(partial(dcp.load, out, storage_reader=reader))
            except (FormatError, OSError) as error:
                candidates = ranks.on_first(search.candidates)
                search.note_failure(commit, error, candidates)
            else:
                search.note_success(commit)
                return commit.step, out

    def _delete(self, ranks: Ranks, step: int, turn: Turn) -> None:
        _raise_unseen_failure(ranks, turn)
        ranks.on_first(partial(self._keeper.delete, step))


def _save(ranks: Ranks, save: DistributedSave, writer: Writer, turn: Turn) -> None:
    _raise_unseen_failure(ranks, turn)

    def prepare() -> None:
        turn.state()
        if ranks.is_first:
            save.begin()

    ranks.on_each(prepare)
    try:
        ranks.run_dcp(partial(dcp.save, turn.state(), storage_writer=writer))
    except Exception:
        if ranks.is_first:
            save.abandon()
        raise
    ranks.on_first(save.finish)


def _raise_unseen_failure(ranks: Ranks, turn: Turn) -> None:
    """All ranks get every failure. It counts as seen once any rank has seen it, and the stall then ends."""
    try:
        turn.raise_unseen_failure()
    except Exception:
        if ranks.all_say(True):
            raise
        turn.end_stall()
    else:
        turn.end_stall()  # first, so that training does not wait for the other ranks
        ranks.all_say(False)
