"""Make ModelCheckpoint wait for a file that is still being written, before it looks whether that name is free.

It would give the name to a second checkpoint, and lose the first. Lightning has no hook for this, and tells a plug-in
nothing of its trainer, so `ModelCheckpoint.file_exists` is wrapped from a plug-in's first save until its teardown.
"""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from lightning.pytorch.callbacks import ModelCheckpoint


class _State:
    lock = threading.Lock()
    plugins: ClassVar[weakref.WeakValueDictionary[int, Any]] = weakref.WeakValueDictionary()  # by id
    wrapper: Any = None


def _renew_lock() -> None:
    _State.lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


def hold(plugin: Any) -> None:
    with _State.lock:
        _State.plugins[id(plugin)] = plugin
        if _State.wrapper is None:
            ModelCheckpoint.file_exists = _State.wrapper = _after_pending_work(ModelCheckpoint.file_exists)


def let_go(plugin: Any) -> None:
    """The wrapper stays if someone else's has been put around it."""
    with _State.lock:
        _State.plugins.pop(id(plugin), None)
        if not _State.plugins and ModelCheckpoint.file_exists is _State.wrapper:
            ModelCheckpoint.file_exists, _State.wrapper = _State.wrapper.__wrapped__, None


def _after_pending_work(file_exists: Callable[..., bool]) -> Callable[..., bool]:
    @functools.wraps(file_exists)
    def checked(callback: Any, filepath: str, trainer: Any) -> bool:
        # Not the public property, which raises for the strategies that have no such plug-in.
        plugin = _State.plugins.get(id(getattr(trainer.strategy, "_checkpoint_io", None)))
        if plugin is not None:
            plugin._before_name_check(filepath, links=callback.save_last == "link")
        return file_exists(callback, filepath, trainer)

    return checked
