"""`Writer`: each rank writes files under new names, and the coordinator commits them with the metadata."""

import io
import os
import threading
from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult

from asynctensor import MismatchError
from asynctensor._background import Attempt, DcpFolder
from asynctensor._formats.checkpoint.dcp_metadata import ARCHIVED, Contents, Stored
from asynctensor._formats.safetensors.reader import METADATA_KEY
from asynctensor.integrations.dcp._metadata import HasFolder, key_of, to_contents, to_metadata


@dataclass
class _Save:
    folder: DcpFolder
    rank: int = 0
    attempt: Attempt | None = None  # on the coordinator


class _OnThisThread(threading.local):
    """DCP makes all the calls of one save on one thread, and background saves that share a writer may overlap."""

    requested: DcpFolder | None = None
    save: _Save


class Writer(HasFolder, StorageWriter):  # type: ignore[misc]
    """The ``storage_writer`` of ``dcp.save`` and ``dcp.async_save``.

    A checkpoint that is already there is replaced in one step, and stays if any rank fails. PyTorch's distributed
    checkpointing (DCP) calls the methods; a program only makes the writer.

    Args:
        path: A folder or a URL that all ranks share.
        durable: Whether to flush the files to disk, so that the checkpoint survives a loss of power.
        overwrite: Whether a checkpoint that is already there may be replaced.
        storage_options: Options for the store of a URL, as in ``save``.

    Raises:
        TypeError: ``path`` is not a path or a URL.

    Example:
        >>> dcp.save(state, storage_writer=Writer("checkpoints/step-100"))
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        durable: bool = True,
        overwrite: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._overwrite = overwrite
        self._storage_options = storage_options
        self._folder = self._writable(path)
        self._durable = durable
        self._thread = _OnThisThread()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_thread"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _thread=_OnThisThread())

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """Write to the folder ``checkpoint_id`` from now on, if one is given."""
        if checkpoint_id is not None:
            self._folder = self._thread.requested = self._writable(checkpoint_id)

    def _writable(self, path: str | os.PathLike[str]) -> DcpFolder:
        folder = DcpFolder(path, self._storage_options)
        folder.location.check_writable()
        return folder

    def set_up_storage_writer(self, is_coordinator: bool, *args: object, **kwargs: Any) -> None:
        """Begin a save on this rank.

        Args:
            is_coordinator: Ignored.
            *args: Ignored.
            **kwargs: DCP's ``rank`` and ``use_collectives``.

        Raises:
            ValueError: There are several ranks, and ``use_collectives`` is false.
        """
        folder = self._thread.requested or self._folder
        self._thread.requested = None
        has_peers = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
        if has_peers and not kwargs.get("use_collectives", True):
            raise ValueError("Writer needs use_collectives=True: it commits only when it knows that all ranks are done")
        self._thread.save = _Save(folder, kwargs.get("rank", 0))

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        """Return this rank's ``plan`` unchanged."""
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        """Remove the files of killed saves, note those of other earlier ones, and return the plans unchanged.

        Args:
            plans: The plan of each rank.

        Raises:
            FileExistsError: The folder holds a checkpoint in PyTorch's own format, or a step of one process. Without
                ``overwrite``, it holds any checkpoint.
        """
        # File names stay out of the plans, which a planner may cache and use again.
        save = self._thread.save
        save.attempt = save.folder.begin(durable=self._durable, overwrite=self._overwrite)
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Any:
        """Write this rank's items to new files. This blocks until they are written.

        Args:
            plan: The items to write.
            planner: It gives the data of each item.

        Returns:
            A PyTorch future that already holds a ``WriteResult`` for each item.

        Raises:
            MismatchError: A tensor's shape is not the one that the planner announced.
        """
        save = self._thread.save
        try:
            arrays = _arrays_of(plan, planner)
            written = save.folder.write(arrays, save.rank, durable=self._durable)
        except BaseException:
            if save.attempt is not None:
                save.attempt.end()
            raise
        results = []
        for item, name, (file, nbytes) in zip(plan.items, arrays, written, strict=True):
            key = key_of(item.index.fqn, _offsets(item))
            results.append(WriteResult(item.index, nbytes, (key, Stored(file, name))))
        done = torch.futures.Future()
        done.set_result(results)
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """Commit the checkpoint on the coordinator, and remove the files of earlier saves.

        Args:
            metadata: DCP's description of the checkpoint.
            results: What ``write_data`` gave on each rank.

        Raises:
            FormatError: The chunks of a tensor do not cover it, as when a rank took no part. Nothing was committed.
            FileNotFoundError: The coordinator cannot see a file that a rank wrote, so nothing was committed.
            FileExistsError: Another process committed a save to this URL meanwhile, and that one stays.
        """
        save = self._thread.save
        contents = self._contents(metadata, results)
        assert save.attempt is not None
        save.folder.commit(contents, save.attempt, partial(self._before_commit, contents), durable=self._durable)
        committed = to_metadata(contents, save.folder.name)
        metadata.storage_data, metadata.storage_meta = committed.storage_data, committed.storage_meta

    def _contents(self, metadata: Metadata, results: list[list[WriteResult]]) -> Contents:
        return to_contents(metadata, dict(result.storage_data for of_rank in results for result in of_rank))

    def _before_commit(self, contents: Contents) -> None:
        """Do what a subclass needs just before the commit. An error here prevents it."""


def _arrays_of(plan: SavePlan, planner: SavePlanner) -> dict[str, Any]:
    """Give an array for each item, by the name that it is stored under."""
    arrays: dict[str, Any] = {}
    for item in plan.items:
        array = _resolve(item, planner)
        if isinstance(array, torch.Tensor) and type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            archive = io.BytesIO()
            torch.save(array, archive)  # as PyTorch's own writer stores every tensor
            arrays[_stored_name(item, arrays, ARCHIVED)] = np.frombuffer(archive.getbuffer(), np.uint8)
        else:
            arrays[_stored_name(item, arrays)] = array
    return arrays


def _offsets(item: WriteItem) -> list[int] | None:
    return None if item.type == WriteItemType.BYTE_IO else list(item.tensor_data.chunk.offsets)


def _stored_name(item: WriteItem, taken: Container[str], suffix: str = "") -> str:
    """For people who open a data file. Readers go by the metadata."""
    name: str = item.index.fqn
    if item.type != WriteItemType.BYTE_IO and item.tensor_data.chunk.sizes != item.tensor_data.size:
        name += "@" + ",".join(map(str, item.tensor_data.chunk.offsets))
    while name + suffix in taken or name == METADATA_KEY or name.endswith(ARCHIVED):
        name += "~"
    return name + suffix


def _resolve(item: WriteItem, planner: SavePlanner) -> Any:
    data = planner.resolve_data(item)
    if item.type == WriteItemType.BYTE_IO:
        return np.frombuffer(data.getvalue(), np.uint8)
    tensor = data.wait() if isinstance(data, AsyncCollectiveTensor) else data
    if tuple(tensor.shape) != tuple(item.tensor_data.chunk.sizes):
        raise MismatchError(
            f"{item.index.fqn!r} has shape {tuple(tensor.shape)} on this rank, but the planner announced "
            f"{tuple(item.tensor_data.chunk.sizes)}, so it could not be loaded again"
        )
    return tensor
