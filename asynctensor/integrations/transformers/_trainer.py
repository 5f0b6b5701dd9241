"""The Trainer's own save runs as ever, but into a hidden folder, and its large files are written in the background.

The process that saves takes the lock of the output folder at its first checkpoint, and keeps it until `train` returns.
"""

import copy
import os
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch.distributed
import transformers
from accelerate.utils import gather_object
from transformers import trainer_utils
from transformers.trainer import TRAINER_STATE_NAME

from asynctensor._background import StagedFolder
from asynctensor.integrations.transformers._saves import Saves
from asynctensor.integrations.transformers._support import not_handled, reader_of_folder

_Base: Any = object  # so that type checkers allow the members of the Trainer that this is mixed with


class CheckpointMixin(_Base):  # type: ignore[misc]
    """Makes a subclass of ``transformers.Trainer`` write its checkpoints in the background, all or nothing.

    Training waits only while the weights and the optimizer's state are copied. A ``checkpoint-N`` folder has the stock
    files, and appears when all of them are on the disk. ``train`` returns after the last one has, and raises the
    error of a save that failed. Set-ups that are not handled, such as FSDP, warn once and save the stock way.

    Example:
        >>> class Trainer(CheckpointMixin, transformers.Seq2SeqTrainer):
        ...     pass
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(CheckpointMixin)]:
            raise TypeError(f"CheckpointMixin must come before the Trainer among the bases of {cls.__name__}")

    @cached_property
    def _background_saves(self) -> Saves:
        """All that the mixin keeps is under one attribute, since it shares its names with any subclass of Trainer."""
        return Saves(is_pushed=self.args.push_to_hub)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Train as ``transformers.Trainer.train`` does, and return once the last checkpoint is on the disk."""
        saves = self._background_saves
        if self.args.should_save:
            saves.note_start(self.args.output_dir)
        with saves.training():
            try:
                return super().train(*args, **kwargs)
            except Exception:
                saves.tell_callbacks(block=True)  # a run that has crashed needs its last upload most
                raise

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        saves = self._background_saves
        saves.poll()  # a failure should not go unnoticed until the next save
        if not saves.has_memory:  # after the first step, when the optimizer has its state
            files = saves.files()
            if self.args.should_save and self.args.save_strategy != "no" and not_handled(self) is None:
                files.reserve(self.model, None if self.args.save_only_model else self.optimizer)
        saves.is_scheduled = True
        try:
            return super()._maybe_log_save_evaluate(*args, **kwargs)
        finally:
            saves.is_scheduled = False
            self.callback_handler.__dict__.pop("on_save", None)  # see `_hold_back_on_save`

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        """The stock method loads the best checkpoint, on every rank, and removes others."""
        self._background_saves.free_memory()
        self._background_saves.wait()
        if not_handled(self) is None:
            _barrier(self)
        return super()._finalize_training(*args, **kwargs)

    def _get_output_dir(self, *args: Any, **kwargs: Any) -> Any:
        return self._background_saves.hidden_run_dir or super()._get_output_dir(*args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        saves = self._background_saves
        stock_save = partial(super()._save_checkpoint, model, trial, *args, **kwargs)
        saves.wait()
        if (set_up := not_handled(self)) is not None:
            saves.warn(f"checkpoints are saved the stock way, since {set_up} is not supported")
        step = self.state.global_step
        run_dir = self.args.output_dir if set_up and trial is None else self._get_output_dir(trial=trial)
        with saves.training():  # a save outside `train` lets go of the lock by itself
            folder = saves.folder(run_dir, _name(step))
            # Each rank notices SIGTERM in its own time, so a barrier could meet another rank's gradients.
            if set_up is not None or (self.args.world_size > 1 and not saves.is_scheduled):
                if self.args.process_index == 0:
                    saves.claim(folder, step)
                stock_save()
            elif _begin(self, saves, folder):
                _save_in_background(self, saves, run_dir, folder, stock_save)
            else:
                saves.warn(f"checkpoints are saved the stock way, since folders in {run_dir} cannot be renamed")
                stock_save()


class Trainer(CheckpointMixin, transformers.Trainer):  # type: ignore[misc]
    """``transformers.Trainer`` with ``CheckpointMixin``, so its checkpoints are written in the background.

    It takes the same arguments, and a stock Trainer resumes from its checkpoints.

    Example:
        >>> Trainer(model, TrainingArguments("out", save_steps=500), train_dataset=data).train()
    """


def _begin(trainer: Any, saves: Saves, folder: StagedFolder) -> bool:
    """Have all ranks agree on the hidden folder, and on whether it can be renamed."""
    can_rename = not trainer.args.should_save or saves.begin(folder, trainer.state.global_step)
    answers = gather_object([(folder.token, can_rename)])
    folder.token = answers[0][0]
    return all(can_rename for _, can_rename in answers)


def _save_in_background(
    trainer: Any, saves: Saves, run_dir: str, folder: StagedFolder, stock_save: Callable[[], object]
) -> None:
    best = trainer.state.best_model_checkpoint
    saves.hidden_run_dir = str(folder.hidden_root)
    try:
        with saves.files().taken_over(folder.staged) as files:
            stock_save()
    except BaseException:
        trainer.state.best_model_checkpoint = best
        if trainer.args.should_save:
            folder.clean_up()
        raise
    finally:
        saves.hidden_run_dir = None
    _point_to_best(trainer, run_dir, folder)
    _barrier(trainer)  # every rank has written its random state
    was_there = folder.final.exists()
    if trainer.args.should_save:
        saves.commit(folder, files, trainer.args.save_total_limit, trainer.state.best_model_checkpoint)
    reader = reader_of_folder(trainer, CheckpointMixin)
    if reader is not None:
        saves.warn(f"training waits for each checkpoint, since {reader} may open it")
    if reader is not None or was_there or not saves.is_scheduled:
        saves.wait()
    elif trainer.args.should_save:
        _hold_back_on_save(trainer.callback_handler, saves)
    _barrier(trainer)  # so that the other ranks' callbacks find the folder too


def _hold_back_on_save(handler: Any, saves: Saves) -> None:
    """Put off the event that follows this save until its commit. Only stock loggers listen, or training would wait."""

    def on_save(args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        control.should_save = False
        state_now = copy.copy(state)
        state_now.log_history = list(state.log_history)
        saves.on_save = partial(type(handler).on_save, handler, args, state_now, copy.copy(control), **kwargs)
        return control

    handler.on_save = on_save


def _name(step: int) -> str:
    return f"{trainer_utils.PREFIX_CHECKPOINT_DIR}-{step}"


def _barrier(trainer: Any) -> None:
    if trainer.args.world_size > 1 and torch.distributed.is_initialized():
        torch.distributed.barrier()


def _point_to_best(trainer: Any, run_dir: str, folder: StagedFolder) -> None:
    """Correct the state's best checkpoint, which the stock save looked for in the hidden folder."""
    state = trainer.state
    if not state.best_global_step or trainer.args.save_strategy == "no":
        return
    best = os.path.join(run_dir, _name(state.best_global_step))
    is_there = state.best_global_step == state.global_step or os.path.exists(best)
    if is_there and best != state.best_model_checkpoint:
        state.best_model_checkpoint = best
        if trainer.args.should_save and folder.staged.exists():
            state.save_to_json(str(folder.staged / TRAINER_STATE_NAME))
