"""`CheckpointIO`: Lightning's calls, as the jobs of one `BackgroundWriter`."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from lightning.fabric.plugins import CheckpointIO as LightningCheckpointIO

from asynctensor import tensor_copy
from asynctensor._background import BackgroundWriter, Location, check_savable, is_remote, locate
from asynctensor._trees.walk import flatten, unflatten
from asynctensor.integrations.lightning import _files, _name_checks
from asynctensor.integrations.lightning._values import encode

_MOST_SNAPSHOTS = 2  # with `save_last`, ModelCheckpoint saves twice in a row


class CheckpointIO(LightningCheckpointIO):  # type: ignore[misc]
    """Writes Lightning's checkpoints in the background, each as one safetensors file, without pickle.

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
        """Take a snapshot, start to write it, and return as soon as ``checkpoint`` may change.

        If two saves are still being written, this first waits for the older one.

        Args:
            checkpoint: The state to save.
            path: The file's path or URL.
            storage_options: Options for the store, in place of the plug-in's own.

        Raises:
            TypeError: ``path`` is not a path or a URL, or a value cannot be stored without pickle.
        """
        file = self._locate(path, storage_options)
        tree = encode(checkpoint)
        check_savable(tree, "safetensors")
        self._writer.save(f"the checkpoint {file.name}", tree, partial(_files.write, file), path=file)
        _name_checks.hold(self)

    def load_checkpoint(
        self, path: str | os.PathLike[str], map_location: Any | None = None, weights_only: bool | None = None
    ) -> Any:
        """Wait for the pending saves, and then read and return a checkpoint.

        Args:
            path: The file's path or URL.
            map_location: The device for the tensors, its name, or a function as in ``torch.load``, which is asked once
                for all of them. The default is the CPU.
            weights_only: Ignored, since no code in the file is ever run.

        Raises:
            TypeError: ``path`` or ``map_location`` is of another type.
            FileNotFoundError: There is no such file.
            NewerFormat: A newer release wrote the file.
            FormatError: The file is damaged.
        """
        file = self._locate(path)
        device = _device_of(map_location)
        self._writer.wait().result()
        checkpoint = _files.load(file)
        if device.type == "cpu":
            return checkpoint
        skeleton, _, tensors = flatten(checkpoint, torch.is_tensor, keep_types=True)
        return unflatten(skeleton, tensor_copy(tensors, device).result())

    def remove_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Remove a file once the pending saves have ended. It stays if one of them fails.

        Args:
            path: The file's path or URL.

        Raises:
            TypeError: ``path`` is not a path or a URL.
        """
        file = self._locate(path)
        self._writer.raise_failure()
        was_idle = self._writer.is_idle
        self._writer.submit(f"the removal of {file.name}", file.remove, kind="removal", path=file)
        if was_idle:
            self._writer.wait().result()

    def teardown(self) -> None:
        """Wait until all is on disk, free the snapshots' memory and raise any failure. It can be used again."""
        try:
            self._writer.close().result()
        finally:
            _name_checks.let_go(self)

    def _locate(self, path: str | os.PathLike[str], storage_options: Any | None = None) -> Location:
        # The plug-in's own options are not for local files, which Lightning uses beside the user's URLs.
        if not storage_options and is_remote(path):
            storage_options = self._storage_options
        file = locate(path, storage_options)
        if file is None:
            raise TypeError(f"a checkpoint is named by a path or a URL, not a {type(path).__name__}")
        return file

    def _before_name_check(self, path: str, *, links: bool) -> None:
        """Wait for the file whose name ModelCheckpoint is about to look for."""
        if links:  # the check also comes just before "last" becomes a link, which must not point at a file to come
            self._writer.block()
        else:
            self._writer.block(self._locate(path))


def _new_writer() -> BackgroundWriter:
    return BackgroundWriter("Lightning's files", snapshots=_MOST_SNAPSHOTS)


def _device_of(map_location: object) -> torch.device:
    if callable(map_location):
        storage = map_location(torch.UntypedStorage(0), "cpu")
        map_location = None if storage is None else storage.device
    if not isinstance(map_location, str | torch.device | None):
        raise TypeError(f"map_location must be a device, its name or a function, not a {type(map_location).__name__}")
    return torch.device(map_location or "cpu")
