"""`Checkpointer` for many ranks. DCP coordinates their data, and the first rank looks after the root.

A save is one job on every rank, which goes through these collective steps on the writer's own thread:

1. The ranks agree whether an earlier failure is still unseen, and if so, all raise it.
2. Each waits for its snapshot. The first takes the root's lock, and clears what killed writers left.
3. They find which values differ between them (`_state.py`).
4. `dcp.save` writes the tensors. The first rank writes the step's note, checks the lock, and commits.
5. The first rank confirms the commit, and removes the steps that have expired.

Every rank gets the failure of any rank, so they all leave the same step. A rank whose call fails before it has a job
raises at once, and leaves a job that only tells the others.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Literal

from torch.distributed import ProcessGroup

from asynctensor import Transfer
from asynctensor._background import (
    DISTRIBUTED,
    BaseCheckpointer,
    DistributedSave,
    Retention,
    Turn,
    checked_step,
    with_states,
)
from asynctensor._checkpoint.rank_trees import PerRank
from asynctensor._checkpoint.restore import Restore
from asynctensor._interop.ranks import Ranks
from asynctensor._io.read.options import Missing, ReadOptions
from asynctensor._io.read.selection import Rename
from asynctensor._io.read.slices import Slices
from asynctensor._types import DTypeLike, PlaceLike, Tree
from asynctensor.integrations.dcp._state import RankState, StateParts
from asynctensor.integrations.dcp._steps import DcpPlugin, StepWriter
from asynctensor.integrations.dcp._subclasses import restorable_state_of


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
        mirror: Another Checkpointer, usually on a bucket, to which committed steps are copied in the background.
            ``restore`` takes the newest intact step of the two.
        mirror_every: Only steps that are multiples of this are copied, and the last one when the block is left.
        storage_options: Options for the store of a URL, as in ``load``.

    Raises:
        TypeError: ``root`` is not a path or a URL, or a count is not a whole number.
        ValueError: ``root`` is on a web server, a count is below 1, or ``keep_best`` comes without ``best_by``.

    Example:
        >>> with Checkpointer("run", keep=3) as ckpt:
        ...     ckpt.save(step, {"model": model, "optimizer": optimizer}).result()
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
        mirror: "Checkpointer | None" = None,
        mirror_every: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        retention = Retention.checked(keep, keep_every, keep_best, best_by)
        super().__init__(root, storage_options, DISTRIBUTED, retention, mirror, mirror_every)
        self._storage_options = storage_options
        self._given_group = process_group
        if mirror is not None and process_group is not None and process_group is mirror._given_group:
            raise ValueError("a mirror needs a process_group of its own, since its copies run beside the saves")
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
            state: A dict, as for ``asynctensor.Checkpointer``, which may also hold ``DTensor``s. What is not sharded
                and differs between ranks is stored for each.
            metrics: Numbers to keep with the step. Those of the group's first rank count.
            changed_by: A ``torch.optim`` optimizer, or several, whose tensors change only in their steps. Those are
                copied while training goes on, and the next step waits for that if it must.

        Returns:
            A transfer that is done when the save before this one is. Its result is another transfer, which is done
            when this step is committed.

        Raises:
            TypeError: ``state`` is not a mapping, a metric is not a number, or an object has a tensor subclass that it
                would not get back. The second transfer raises it for a value that cannot be stored.
            ValueError: ``step`` is out of range, or ``metrics`` lacks the one that ``best_by`` names.
            BlockingIOError: Another Checkpointer is saving to the root. The second transfer raises this.
        """
        ranks = self._ranks()
        try:
            return self._start_save(ranks, step, state, metrics, changed_by)
        except Exception as error:
            if ranks.size > 1:
                label = f"a checkpoint in {self._root.name}"
                decline = partial(_decline_save, ranks, error)
                self._mirrored(partial(self._writer.save_together, label, {}, StateParts(), decline))
            raise

    def _start_save(
        self, ranks: Ranks, step: int, state: Tree, metrics: Mapping[str, float] | None, changed_by: object
    ) -> Transfer[Transfer[None]]:
        step = checked_step(step)
        save = DistributedSave(self._keeper, step, self._keeper.retention.checked_metrics(metrics))
        state = with_states(state, restorable_state_of)
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict, as for dcp.save, not a {type(state).__name__}")
        parts = StateParts()
        writer = StepWriter(ranks, save, self.path(step), self._storage_options)
        write = partial(_save, ranks, step, save, writer, parts.on_device)
        label = f"the checkpoint of step {step} in {self._root.name}"
        return self._mirrored(partial(self._writer.save_together, label, dict(state), parts, write, changed_by))

    def restore(
        self,
        step: int | Literal["best"] | None = None,
        *,
        place: PlaceLike = "cpu",
        framework: str | None = "saved",
        out: Tree = None,
        like: Tree = None,
        keys: str | Iterable[str] | None = None,
        rename: Rename | None = None,
        slices: Slices | None = None,
        strict: bool = True,
        missing: Missing = "error",
        per_rank: PerRank = "own",
        dtype: DTypeLike = None,
        cast: bool = True,
        verify: bool = True,
        progress: bool | Callable[[int, int], object] | None = None,
        fallback: bool = False,
    ) -> Transfer[tuple[int, Any]]:
        """Start to read and verify a step, after the saves. Outside an event loop, the call waits for the end.

        It cannot be cancelled. What several ranks need is read by one, which passes it on.

        Args:
            step: The step to read, or ``"best"`` for the best by ``best_by``. The default is the one committed last.
            place: Where the arrays go that were saved from a device, unless ``out`` shows that.
            framework: The kind of the new arrays, as for ``load``. By default each has the kind that it was saved from.
            out: Arrays, ``DTensor``s of any sharding, and objects with ``load_state_dict``. Its dicts and lists get the
                step's items too. A tensor that it lacks is allocated, and sharded like those that it has.
            like: A template without ``DTensor``s, as for ``load``.
            keys: The names, glob patterns or names of subtrees to read. The state is then a flat dict.
            rename: A function from a stored name to a new one, or to ``None`` to skip that tensor. The state is then a
                flat dict.
            slices: The part to read of each tensor, as for ``load``.
            strict: Whether it is an error if the step has a tensor that ``like``, or a module in ``out``, lacks.
            missing: ``"keep"`` leaves what ``out`` or ``like`` has and the step lacks as it is, for a warm start.
            per_rank: For the values that differed between ranks. ``"own"`` gives each rank its own, which needs as
                many ranks as were saved. ``"first"`` gives every rank the first rank's.
            dtype: A floating-point dtype to cast the floating-point arrays to. Other arrays keep theirs.
            cast: Whether an array of ``out`` or ``like`` may have another floating-point dtype than its source.
            verify: Whether to check the data against its checksums.
            progress: ``True`` for a progress bar, or a function to call with ``(done_bytes, total_bytes)``.
            fallback: Whether to pass over damaged steps, with a ``RuntimeWarning`` for each.

        Returns:
            A transfer whose result is ``(step, state)``. It raises the errors below, on every rank.

        Raises:
            NoCheckpoint: There is no checkpoint, or no such step.
            NewerFormat: A newer release wrote the step.
            FormatError: The step is damaged.
            MismatchError: The step does not fit ``out`` or ``like``, a key matches nothing, or ``per_rank`` is
                ``"own"`` and values differed between another number of ranks.
        """
        ranks = self._ranks()
        label = f"the restore from {self._root.name}"
        try:
            search = self._search(step, fallback)
            options = ReadOptions(
                place=place,
                framework=framework,
                out=out,
                like=like,
                keys=keys,
                rename=rename,
                slices=slices,
                strict=strict,
                missing=missing,
                dtype=dtype,
                cast=cast,
                verify=verify,
            )
            restore = Restore(search, options, per_rank, DcpPlugin(ranks, verify))
        except Exception as error:
            if ranks.size > 1:
                self._writer.submit_together(label, "restore", partial(_decline, ranks, error))
            raise
        return self._writer.read_together(label, "restore", restore.launch, progress)

    def delete(self, step: int) -> Transfer[None]:
        """Start to remove a step, after the saves so far. Its copy in a mirror stays.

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
        """Make the group if it is not there yet. This is the caller's thread, where all ranks keep one order."""
        if self._open_ranks is None or self._open_ranks.predates_group:
            self._open_ranks = Ranks(self._given_group)
        self._open_ranks.check_usable()
        return self._open_ranks

    def _group(self) -> Ranks:
        return self._ranks()

    def _close_writer(self, *also: Callable[[], object]) -> Transfer[None]:
        ranks, self._open_ranks = self._open_ranks, None
        if ranks is None:
            return self._writer.close(*also)
        return self._writer.close(ranks.close, *also)

    def _delete(self, ranks: Ranks, step: int, turn: Turn) -> None:
        turn.begin(ranks)
        ranks.on_first(partial(self._keeper.delete, step))


def _save(ranks: Ranks, step: int, save: DistributedSave, writer: StepWriter, on_device: set[str], turn: Turn) -> None:
    turn.begin(ranks)
    try:
        state = RankState(turn.state(), on_device)
        if ranks.rank == 0:
            save.begin()
    except Exception as error:
        ranks.agree(error)
        raise
    ranks.agree()
    try:
        writer.write(*state.settle(ranks, step))
    except Exception:
        if ranks.rank == 0:
            save.abandon()
        raise
    ranks.on_first(save.finish)


def _decline_save(ranks: Ranks, error: Exception, turn: Turn) -> None:
    turn.begin(ranks)
    _decline(ranks, error, turn)


def _decline(ranks: Ranks, error: Exception, _: Turn) -> None:
    with suppress(Exception):  # this rank's call has raised it
        ranks.agree(error)
