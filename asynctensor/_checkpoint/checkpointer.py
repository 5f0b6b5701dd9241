"""`Checkpointer`, the public face of checkpoints. `save.py` and `restore.py` do the work."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Literal, SupportsFloat, final

from asynctensor._background import (
    MODES,
    SINGLE,
    BaseCheckpointer,
    Mode,
    Retention,
    checked_step,
    not_reentrant,
    with_states,
)
from asynctensor._checkpoint.rank_trees import PerRank
from asynctensor._checkpoint.restore import Restore
from asynctensor._checkpoint.save import Save, SaveHistory
from asynctensor._engine.launch import reading
from asynctensor._io.read.options import Missing, ReadOptions
from asynctensor._io.read.selection import Rename
from asynctensor._io.read.slices import Slices
from asynctensor._runtime.job import Job
from asynctensor._runtime.progress import ProgressOption
from asynctensor._runtime.transfer import Transfer
from asynctensor._trees.stateful import state_of
from asynctensor._types import DTypeLike, PlaceLike, Tree


@final
class Checkpointer(BaseCheckpointer):
    """Saves the steps of a training run while training goes on, and restores them.

    Leaving a ``with`` or ``async with`` block waits for the saves, and frees the lock and the snapshot memory.

    Args:
        root: The folder or URL that holds a folder for each step. One Checkpointer at a time may save there.
        keep: How many of the steps committed last stay after each commit. By default all stay.
        keep_every: Steps that are multiples of this stay as well.
        keep_best: How many of the best steps stay as well, by ``best_by``.
        best_by: The metric that ranks the steps, and which way is better: ``("loss", "min")`` or
            ``("accuracy", "max")``. A step without metrics, or with NaN for that one, is never best.
        snapshot: Where arrays are copied before they are written. ``"host"`` uses the host, ``"device"`` uses spare
            memory of their own device and then the host, and ``"none"`` writes them from where they are. ``"auto"`` is
            like ``"host"``, but does not copy what the host has no room for.
        incremental: Whether tensors that have not changed since the last step are linked and not written again. This
            needs a filesystem with hard links.
        mirror: Another Checkpointer, usually on a bucket, to which committed steps are copied in the background.
            ``restore`` takes the newest intact step of the two.
        mirror_every: Only steps that are multiples of this are copied, and the last one when the block is left.
        storage_options: Options for the store behind a URL, such as credentials.

    Raises:
        TypeError: ``root`` is not a path or a URL, or a count is not a whole number.
        ValueError: ``root`` is on a web server, a count is less than 1, ``snapshot`` is unknown, or ``keep_best``
            comes without ``best_by``.

    Example:
        >>> async with at.Checkpointer("run", keep=3) as checkpoints:
        ...     for step in range(1000):
        ...         train_one_step()
        ...         if step % 100 == 0:
        ...             await checkpoints.save(step, {"model": model.state_dict()})
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        keep: int | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        best_by: tuple[str, Literal["min", "max"]] | None = None,
        snapshot: Mode = "auto",
        incremental: bool = False,
        mirror: "Checkpointer | None" = None,
        mirror_every: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        retention = Retention.checked(keep, keep_every, keep_best, best_by)
        super().__init__(root, storage_options, SINGLE, retention, mirror, mirror_every)
        if snapshot not in MODES:
            raise ValueError(f"snapshot is {snapshot!r}; it must be one of {', '.join(map(repr, MODES))}")
        self._history = SaveHistory(self._keeper, snapshot, bool(incremental))

    def save(
        self, step: int, state: Tree, *, metrics: Mapping[str, SupportsFloat] | None = None, changed_by: object = None
    ) -> Transfer[Transfer[None]]:
        """Start to save a state as a step. Saving a step again replaces it.

        A save first waits for the one before it. If that failed and nobody has seen the error, this one raises it and
        saves nothing.

        Args:
            step: The number of the step, from 0.
            state: A tree, as for ``asynctensor.save``. It may also hold objects with ``state_dict`` and
                ``load_state_dict``, and PyTorch's random generators, whose states are saved.
            metrics: Numbers by name, such as the loss, which are committed with the step.
            changed_by: A ``torch.optim`` optimizer, or several, whose tensors change only in their steps. Those are
                copied while training goes on, and the next step waits for that if it must.

        Returns:
            A transfer that is done when ``state`` may change again. Its result is another transfer, which is done when
            the step is committed.

        Raises:
            TypeError: ``step`` is not a whole number, a metric is not a number, or the state has a leaf or a key that
                cannot be stored.
            ValueError: ``step`` is out of range, two leaves have the same name, or ``metrics`` lacks the one
                that ``best_by`` names.
            BlockingIOError: Another Checkpointer is saving to the root. The transfer raises this.
            SourceChanged: A tensor changed before it was copied. Either transfer may raise this.

        Example:
            >>> pending = await checkpoints.save(100, state)  # training may go on
            >>> await pending  # the step is committed
        """
        return self._mirrored(partial(self._start_save, checked_step(step), state, metrics, changed_by))

    @not_reentrant()
    def _start_save(self, step: int, state: Tree, metrics: object, changed_by: object) -> Transfer[Transfer[None]]:
        state = with_states(state, lambda _, holder: state_of(holder))
        save = Save(self._history, step, state, self._keeper.retention.checked_metrics(metrics), changed_by)
        label = f"the checkpoint of step {step} in {self._root.name}"
        return self._writer.start(label, save.snapshot, save.run, self._root.location, self._root.folder(step))

    @not_reentrant()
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
        cast: bool = False,
        verify: bool = True,
        progress: ProgressOption = None,
        fallback: bool = False,
    ) -> Transfer[tuple[int, Any]]:
        """Start to read and verify a step, after the saves that were called earlier.

        Args:
            step: The step to read, or ``"best"`` for the best by ``best_by``. The default is the one committed last,
                which need not be the highest.
            place: Where the arrays that were saved from a device go. The others stay on the host.
            framework: The kind of the new arrays, as for ``load``. By default each has the kind that it was saved from.
            out: Arrays to fill in place. They may be a part of the tree, and the rest is allocated. A ``DTensor``
                gets this rank's shard. An object with ``load_state_dict`` is given the state that was saved.
            like: A template, as for ``load``. The state comes back in its form, in new arrays.
            keys: The names, glob patterns or names of subtrees to read. The state is then a flat dict.
            rename: A function from a stored name to a new one, or to ``None`` to skip that tensor. The state is then a
                flat dict.
            slices: The part to read of each tensor, as for ``load``.
            strict: Whether it is an error if the step has a tensor that ``like``, or a module in ``out``, lacks.
            missing: ``"keep"`` leaves what ``out`` or ``like`` has and the step lacks as it is, for a warm start.
            per_rank: ``"first"`` takes the first rank's values from a step of many ranks, where theirs differed.
            dtype: A floating-point dtype to cast the floating-point arrays to. Other arrays keep theirs.
            cast: Whether an array of ``out`` or ``like`` may have another floating-point dtype than its source.
            verify: Whether to check the data against its checksums.
            progress: ``True`` for a progress bar, or a function to call with ``(done_bytes, total_bytes)``.
            fallback: Whether to pass over damaged steps, with a ``RuntimeWarning`` for each.

        Returns:
            A transfer whose result is ``(step, state)``. It raises the errors below.

        Raises:
            NoCheckpoint: There is no checkpoint, or no such step.
            NewerFormat: A newer release wrote the step.
            FormatError: The step is damaged.
            MismatchError: The step does not fit ``out`` or ``like``, a key matches nothing, or its ranks' values
                differed and ``per_rank`` is ``"own"``.

        Example:
            >>> step, state = await checkpoints.restore(out={"model": model, "optimizer": optimizer})
        """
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
        restore = Restore(search, options, per_rank)
        job = Job[tuple[int, Any]](f"the restore from {self._root.name}", kind="restore", progress=progress)
        return restore.launch(job, reading(self._root.location))  # and so after the saves that were called earlier

    def delete(self, step: int) -> Transfer[None]:
        """Start to remove a step, after the saves and restores that were called earlier. Its copy in a mirror stays.

        If an earlier save failed and nobody has seen the error, this raises it and removes nothing.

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
        return self._writer.submit(
            label, partial(self._history.delete, step), kind="removal", path=self._root.folder(step)
        )

    def _close_writer(self, *also: Callable[[], object]) -> Transfer[None]:
        return self._writer.close(self._history.forget, *also)
