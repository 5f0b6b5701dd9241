"""Tell whether anybody is about to look at a checkpoint, and make those who ask for it later wait.

Lightning tells a plug-in neither who wants a save nor of its trainer, so the call stack does. It has no hook for
readers either. So from a save in the background until the plug-in's teardown, `ModelCheckpoint` has wrappers around the
attributes that name files, and around `file_exists`, or it would give a pending file's name to a second checkpoint.
"""

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, ClassVar

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer.states import TrainerStatus

_SCHEDULED_HOOKS = ("on_train_batch_end", "on_train_epoch_end", "on_validation_end")
_PATH_ATTRIBUTES = ("best_model_path", "last_model_path", "kth_best_model_path", "best_k_models")


def unwatched_saver(caller: FrameType) -> ModelCheckpoint | None:
    """Give the callback whose routine save this is, unless other code may use the file as soon as the call returns."""
    for frame in _frames_of_lightning(caller):
        if frame.f_globals["__name__"].endswith(".signal_connector"):  # the frames above are those that it interrupted
            return None
        if frame.f_code.co_name in _SCHEDULED_HOOKS and type(frame.f_locals.get("self")) is ModelCheckpoint:
            callback, trainer = frame.f_locals["self"], frame.f_locals["trainer"]
            if callback.save_last == "link" or _is_ending(trainer) or any(map(_has_own_hook, trainer.loggers)):
                return None
            return callback
    return None


def meet_other_ranks(caller: FrameType) -> None:
    """Keep every rank in a run's teardown until the first has its files, since only that one knows of the writes."""
    for frame in _frames_of_lightning(caller):
        trainer = frame.f_locals.get("self")
        if isinstance(trainer, Trainer):
            if trainer.state.status == TrainerStatus.RUNNING:  # after an error, the others may never come
                trainer.strategy.barrier("CheckpointIO.teardown")
            return


def _frames_of_lightning(frame: FrameType | None) -> Iterator[FrameType]:
    """Go up the stack as far as the first function that is not Lightning's."""
    while frame is not None and frame.f_globals.get("__name__", "").startswith("lightning."):
        yield frame
        frame = frame.f_back


def _is_ending(trainer: Any) -> bool:
    """Then there is nothing to overlap with, and `on_train_end` is where programs pick up their checkpoints."""
    is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    is_last_step = trainer.global_step == trainer.max_steps
    return bool(trainer.should_stop or is_last_step or (is_last_epoch and trainer.is_last_batch))


def _has_own_hook(logger: Any) -> bool:
    """Lightning's own loggers find their files through the attributes, and so wait there."""
    return not logger.after_save_checkpoint.__module__.startswith("lightning.")


class _State:
    lock = threading.Lock()
    plugins: ClassVar[weakref.WeakValueDictionary[int, Any]] = weakref.WeakValueDictionary()  # by the callback's id
    wrapper: Any = None


def _renew_lock() -> None:
    _State.lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


def hold(callback: ModelCheckpoint, plugin: Any) -> None:
    with _State.lock:
        _State.plugins[id(callback)] = plugin
        if _State.wrapper is None:
            ModelCheckpoint.file_exists = _State.wrapper = _after_pending_file(ModelCheckpoint.file_exists)
            for name in _PATH_ATTRIBUTES:
                setattr(ModelCheckpoint, name, _PathAttribute(name))


def let_go(plugin: Any) -> None:
    """The wrappers stay if someone else's has been put around ours."""
    with _State.lock:
        for key, holder in list(_State.plugins.items()):
            if holder is plugin:
                del _State.plugins[key]
        if not _State.plugins and ModelCheckpoint.file_exists is _State.wrapper:
            ModelCheckpoint.file_exists = _State.wrapper.__wrapped__
            _State.wrapper = None
            for name in _PATH_ATTRIBUTES:
                delattr(ModelCheckpoint, name)


def _after_pending_file(file_exists: Callable[..., bool]) -> Callable[..., bool]:
    @functools.wraps(file_exists)
    def checked(callback: Any, filepath: str, trainer: Any) -> bool:
        # Not the public property, which raises for the strategies that have no such plug-in.
        plugin: Any = getattr(trainer.strategy, "_checkpoint_io", None)
        if plugin in list(_State.plugins.values()):
            plugin._wait_for_file(filepath)
        return file_exists(callback, filepath, trainer)

    return checked


class _PathAttribute:
    """The value stays in the instance. Whoever reads it, except ModelCheckpoint itself, first waits for the files."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, callback: Any, owner: type | None = None) -> Any:
        if callback is None or self._name not in vars(callback):
            raise AttributeError(self._name)
        plugin = _State.plugins.get(id(callback))
        if plugin is not None and sys._getframe(1).f_globals.get("__name__") != ModelCheckpoint.__module__:
            plugin._wait_for_files()
        return vars(callback)[self._name]

    def __set__(self, callback: Any, value: Any) -> None:
        vars(callback)[self._name] = value
