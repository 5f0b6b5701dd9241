"""`CheckpointIO`: Lightning's calls, as the jobs of one `BackgroundWriter`."""

import os
import shutil
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

from lightning.fabric.plugins import CheckpointIO as LightningCheckpointIO
from lightning.fabric.plugins import TorchCheckpointIO

from asynctensor._background import (
    STORES,
    BackgroundWriter,
    LocalPath,
    Location,
    is_remote,
    locate,
    read_again_if_replaced,
)
from asynctensor.integrations.lightning import _files, _readers

_MOST_SNAPSHOTS = 2  # with `save_last`, ModelCheckpoint saves twice in a row


class CheckpointIO(LightningCheckpointIO):  # type: ignore[misc]
    """Writes the files that stock Lightning would, and those of ``ModelCheckpoint`` in the background.

    A failure in the background is raised by the next call, or by ``teardown``, which the ``Trainer`` calls at the end
    of a run.

    Args:
        storage_options: Options for the store of checkpoints at URLs, as in ``save``.

    Example:
        >>> trainer = Trainer(plugins=[CheckpointIO()])
    """

    def __init__(self, *, storage_options: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self._storage_options = storage_options
        self._writer = _new_writer()

    def __getstate__(self) -> dict[str, Any]:
        self._writer.block()  # the copy may go to another process, which could not wait for these files
        return {name: value for name, value in vars(self).items() if name != "_writer"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _writer=_new_writer())

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | os.PathLike[str], storage_options: Any | None = None
    ) -> None:
        """Write a checkpoint, and return once it is whole.

        A routine save of ``ModelCheckpoint``, which nobody is about to look at, returns as soon as a snapshot is taken.
        If two of those are still being written, it first waits for the older one.

        Args:
            checkpoint: The state to save, with any values that ``torch.save`` accepts.
            path: The file's path or URL.
            storage_options: Options for the store, in place of the plug-in's own.

        Raises:
            TypeError: ``path`` is not a path or a URL.
        """
        if _needs_fsspec(path):
            self._wait_for_files()
            TorchCheckpointIO().save_checkpoint(checkpoint, path, storage_options)
            return
        saver = _readers.unwatched_saver(sys._getframe(1))
        self._save(checkpoint, self._locate(path, storage_options), in_background=saver is not None)
        if saver is not None:
            _readers.hold(saver, self)

    def load_checkpoint(
        self, path: str | os.PathLike[str], map_location: Any | None = None, weights_only: bool | None = None
    ) -> Any:
        """Wait for the pending saves, and then read and return a checkpoint as stock Lightning does.

        Args:
            path: The file's path or URL.
            map_location: As in ``torch.load``. The default is the CPU.
            weights_only: As in ``torch.load``. With False, the file can run any code.

        Raises:
            TypeError: ``path`` is not a path or a URL.
            FileNotFoundError: There is no such file.
            FormatError: The file is damaged.
            pickle.UnpicklingError: The file holds a value that ``weights_only`` does not allow.
        """
        self._wait_for_files()
        map_location = map_location or "cpu"
        if _needs_fsspec(path):
            return TorchCheckpointIO().load_checkpoint(path, map_location, weights_only)
        if weights_only is None and str(path).startswith(("http://", "https://")):
            weights_only = False  # stock Lightning's default there
        return read_again_if_replaced(partial(_files.load, self._locate(path), map_location, weights_only))

    def remove_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Remove a checkpoint once the pending saves have ended. It stays if one of them fails.

        Args:
            path: The checkpoint's path or URL.

        Raises:
            TypeError: ``path`` is not a path or a URL.
        """
        if _needs_fsspec(path):
            self._wait_for_files()
            TorchCheckpointIO().remove_checkpoint(path)
            return
        file = self._locate(path)
        self._writer.raise_failure()
        was_idle = self._writer.is_idle
        self._writer.submit(f"the removal of {file.name}", partial(_remove, file), kind="removal", path=file)
        if was_idle:
            self._writer.wait().result()

    def teardown(self) -> None:
        """Wait until all is on disk, free the snapshots' memory and raise any failure. It can be used again."""
        try:
            self._writer.close().result()
        finally:
            _readers.let_go(self)
        _readers.meet_other_ranks(sys._getframe(1))

    def _save(self, checkpoint: dict[str, Any], file: Location, *, in_background: bool) -> None:
        values, storages = _files.pickled(checkpoint)
        write = partial(_files.write, file, values)
        if in_background:
            self._writer.save(f"the checkpoint {file.name}", storages, write, path=file)
        else:
            self._wait_for_files()
            write(storages)

    def _locate(self, path: str | os.PathLike[str], storage_options: Any | None = None) -> Location:
        # The plug-in's own options are not for local files, which Lightning uses beside the user's URLs.
        if not storage_options and is_remote(path):
            storage_options = self._storage_options
        file = locate(path, storage_options)
        if file is None:
            raise TypeError(f"a checkpoint is named by a path or a URL, not a {type(path).__name__}")
        return file

    def _wait_for_file(self, path: str) -> None:
        """Wait for the file whose name ModelCheckpoint is about to look for."""
        if not _needs_fsspec(path):
            self._writer.block(self._locate(path))

    def _wait_for_files(self) -> None:
        self._writer.wait().result()


def _new_writer() -> BackgroundWriter:
    return BackgroundWriter("Lightning's files", snapshots=_MOST_SNAPSHOTS)


def _needs_fsspec(path: object) -> bool:
    """Say whether it is the URL of a store that we do not have, such as hdfs://, which is left to stock Lightning."""
    scheme = str(path).partition("://")[0].lower()
    return is_remote(path) and not any(scheme in schemes for schemes, _ in STORES)


def _remove(checkpoint: Location) -> None:
    """Sharded strategies write folders by themselves, but leave their removal to the plug-in."""
    if isinstance(checkpoint, LocalPath) and os.path.isdir(checkpoint.path) and not os.path.islink(checkpoint.path):
        shutil.rmtree(checkpoint.path)
    else:
        checkpoint.remove()
