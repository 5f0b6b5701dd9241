"""`Reader`: it turns a planner's read items into boxes of stored tensors, and hands the results back."""

import dataclasses
import io
import os
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed._shard._utils import narrow_tensor_by_index
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import BytesStorageMetadata, Metadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader

from asynctensor import FormatError, MismatchError
from asynctensor._background import DcpFolder
from asynctensor._formats.checkpoint.dcp_metadata import ARCHIVED, Contents
from asynctensor._io.read.boxes import Box, read_boxes
from asynctensor._io.sources.dcp_part import Part
from asynctensor._io.sources.newest import GONE, MOST_ATTEMPTS
from asynctensor.integrations.dcp._metadata import HasFolder, key_of, to_metadata
from asynctensor.integrations.dcp._values import StepValues


class _Request(NamedTuple):
    item: ReadItem
    box: Box
    tensor: Any  # the planner's; None for bytes


class Reader(HasFolder, StorageReader):  # type: ignore[misc]
    """The ``storage_reader`` of ``dcp.load``, for what a ``Writer`` wrote with any number of ranks and any sharding.

    PyTorch's distributed checkpointing (DCP) calls the methods; a program only makes the reader.

    Args:
        path: The checkpoint's folder or URL.
        verify: Whether to compare all that is read with its checksums.
        storage_options: Options for the store of a URL, as in ``load``.

    Raises:
        TypeError: ``path`` is not a path or a URL.

    Example:
        >>> dcp.load(state, storage_reader=Reader("checkpoints/step-100"))
    """

    def __init__(
        self, path: str | os.PathLike[str], *, verify: bool = True, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        self._folder = DcpFolder(path, storage_options)
        self._verify = verify
        self._storage_options = storage_options
        self._metadata: Any = None
        self._values: StepValues | None = None
        self._failure: Exception | None = None
        self._is_alone = False  # no other rank takes part in the load

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """Read from the folder ``checkpoint_id`` from now on, if one is given."""
        if checkpoint_id is not None:
            self._folder = DcpFolder(checkpoint_id, self._storage_options)

    def read_metadata(self, **kwargs: object) -> Metadata:
        """Return the metadata of the committed checkpoint.

        Args:
            **kwargs: DCP gives these only when it asks again after a failure, whose error it drops. The answer is
                then empty, and ``set_up_storage_reader`` raises that error, so that it reaches the program.

        Raises:
            NoCheckpoint: No checkpoint was committed in the folder.
            FormatError: The metadata is damaged, a tensor's chunks do not cover it, or the folder's latest save is in
                PyTorch's own format.
        """
        if kwargs and self._failure is not None:
            return Metadata({})
        self._failure = None
        try:
            return self._to_metadata(self._contents())
        except Exception as error:
            self._failure = error
            raise

    def _contents(self) -> Contents:
        return self._folder.read()

    def _to_metadata(self, contents: Contents) -> Any:
        """Of a Checkpointer's step, a rank gets its own values if there are as many ranks, and else the first's."""
        self._values = None
        if contents.state is None:
            return to_metadata(contents, self._folder.name)
        rank = 0
        if torch.distributed.is_initialized() and torch.distributed.get_world_size() == len(contents.state.ranks):
            rank = torch.distributed.get_rank()
        part = Part.of_all_ranks(contents, self._folder.name, rank)
        self._values = values = StepValues(part)
        items = {name: item for name, item in part.contents.items.items() if name in values.paths}
        metadata = to_metadata(
            dataclasses.replace(part.contents, items=items, planner_data=values.paths), self._folder.name
        )
        metadata.state_dict_metadata.update(dict.fromkeys(values.values, BytesStorageMetadata()))
        return metadata

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: object, **kwargs: object) -> None:
        """Keep the ``metadata`` that ``read_metadata`` gave. The other arguments are ignored."""
        failure, self._failure = self._failure, None
        if failure is not None and not metadata.state_dict_metadata:
            raise failure
        self._metadata = metadata
        self._is_alone = False

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        """Return this rank's ``plan``, marked with the id of the save that the rank found."""
        return dataclasses.replace(plan, storage_data=self._metadata.storage_meta.save_id)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        """Check that all ranks found the same checkpoint, and return their plans unchanged.

        Args:
            plans: The plan of each rank.

        Raises:
            FormatError: The ranks found different checkpoints.
        """
        if len({plan.storage_data for plan in plans} - {None}) > 1:  # a planner that makes new plans drops the ids
            raise FormatError(
                f"the ranks found different checkpoints at {self._folder.name}: it was replaced while they read it, "
                "or they were given different folders"
            )
        self._is_alone = len(plans) == 1
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Any:
        """Read this rank's items. This blocks until they are in place.

        Args:
            plan: The items to read.
            planner: It gives the tensors to fill.

        Returns:
            A PyTorch future that is already done.

        Raises:
            MismatchError: An item is not in the checkpoint, or its tensor cannot hold the stored dtype.
            FormatError: A data file is damaged, or disagrees with the metadata.
            FileNotFoundError: A data file is gone.
        """
        for attempts_left in reversed(range(MOST_ATTEMPTS)):
            try:
                self._read(plan, planner)
                break
            except GONE:
                if not attempts_left or not self._follow_newer_save():
                    raise
        done = torch.futures.Future()
        done.set_result(None)
        return done

    def _follow_newer_save(self) -> bool:
        """Turn to a newer save if the plan fits it, and there are no other ranks, which may have read the older one."""
        if not self._is_alone:
            return False
        old, new = self._metadata, self.read_metadata()
        if new.storage_meta.save_id == old.storage_meta.save_id or new.state_dict_metadata != old.state_dict_metadata:
            return False
        self._metadata = new
        return True

    def _read(self, plan: LoadPlan, planner: LoadPlanner) -> None:
        has_scratch = type(planner).resolve_tensor is not DefaultLoadPlanner.resolve_tensor
        stored_items = []
        for item in plan.items:
            name = item.storage_index.fqn
            if item.type == LoadItemType.BYTE_IO and self._values is not None and name in self._values.values:
                planner.load_bytes(item, self._values.pickled(name, self._folder.location, verify=self._verify))
            else:
                stored_items.append(item)
        for requests in _in_rounds([self._request(item, planner) for item in stored_items], has_scratch):
            results = read_boxes(self._folder.location, [request.box for request in requests], verify=self._verify)
            for (item, box, tensor), result in zip(requests, results, strict=True):
                if tensor is None:
                    planner.load_bytes(item, io.BytesIO(result))
                    continue
                if box.out is None:
                    stored = torch.load(io.BytesIO(result), map_location="cpu", weights_only=True)
                    tensor.copy_(narrow_tensor_by_index(stored, item.storage_offsets, item.lengths))
                elif box.out is not tensor:
                    tensor.copy_(box.out)
                planner.commit_tensor(item, tensor)

    def _request(self, item: ReadItem, planner: LoadPlanner) -> _Request:
        name = item.storage_index.fqn
        offsets = None
        wanted = "a value that is not a tensor"
        if item.type != LoadItemType.BYTE_IO:
            offsets = item.storage_index.offset or [0] * len(item.lengths)
            wanted = f"a tensor with a chunk at {list(offsets)}"
        stored = self._metadata.storage_data.get(key_of(name, offsets))
        if stored is None:
            raise MismatchError(f"{name!r} is to be loaded as {wanted}, which it is not in {self._folder.name}", [name])
        if offsets is None:
            return _Request(item, Box(stored), None)
        tensor = out = planner.resolve_tensor(item).detach()
        if stored.name.endswith(ARCHIVED):
            return _Request(item, Box(stored), tensor)
        dtype = self._metadata.state_dict_metadata[name].properties.dtype
        if not torch.can_cast(dtype, tensor.dtype):
            raise MismatchError(f"{name!r} is {dtype} in {self._folder.name}, which its {tensor.dtype} cannot hold")
        engine_casts = dtype == tensor.dtype or (dtype.is_floating_point and tensor.is_floating_point())
        if not engine_casts or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            out = torch.empty(tensor.shape, dtype=dtype, device="cpu")
        return _Request(item, Box(stored, tuple(item.storage_offsets), tuple(item.lengths), out), tensor)


def _in_rounds(requests: list[_Request], has_scratch: bool) -> list[list[_Request]]:
    """Part the requests for the same memory, as for a planner's scratch, so that they go one after another.

    Those for one tied tensor stay together, so that the read can refuse to put different values in it.
    """
    rounds: defaultdict[int, list[_Request]] = defaultdict(list)
    users: defaultdict[int, list[object]] = defaultdict(list)  # of each address, one for each round
    for request in requests:
        out = request.box.out
        if out is None or not out.numel():
            rounds[0].append(request)
            continue
        user = object() if has_scratch else (out.shape, out.stride(), out.dtype, out.device)
        earlier = users[out.data_ptr()]
        if user not in earlier:
            earlier.append(user)
        rounds[earlier.index(user)].append(request)
    return list(rounds.values())
