"""How a Checkpointer's step goes through `dcp.save`, and what of it needs `dcp.load`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan
from torch.distributed.checkpoint.storage import WriteResult

from asynctensor._background import DistributedSave, Location
from asynctensor._formats.checkpoint.dcp_metadata import Contents
from asynctensor._formats.checkpoint.dcp_state import State
from asynctensor._interop.ranks import ENDED_EARLY, Ranks
from asynctensor.integrations.dcp._reader import Reader
from asynctensor.integrations.dcp._subclasses import is_archived
from asynctensor.integrations.dcp._writer import Writer

Path = str | os.PathLike[str]
Options = Mapping[str, Any] | None


class StepWriter(Writer):
    def __init__(self, ranks: Ranks, save: DistributedSave, path: Path, options: Options) -> None:
        super().__init__(path, storage_options=options)
        self._ranks = ranks
        self._save = save
        self._state: State | None = None

    def write(self, tensors: dict[str, Any], state: State | None) -> None:
        """On every rank. Only the first has the `state`."""
        self._state = state
        planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
        group = self._ranks.group
        try:
            dcp.save(tensors, storage_writer=self, planner=planner, process_group=group, no_dist=group is None)
        except dcp.CheckpointException as wrapper:  # it has the failures of all ranks, and is no `Exception`
            rank = min(wrapper.failures)
            error = wrapper.failures[rank][0]
            error.add_note(f"It was raised on rank {rank}.")
            raise error from None

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        if len(plans) != self._ranks.size:  # without a group, DCP lets each rank save alone
            raise RuntimeError(ENDED_EARLY)
        return super().prepare_global_plan(plans)

    def _contents(self, metadata: Metadata, results: list[list[WriteResult]]) -> Contents:
        contents = super()._contents(metadata, results)
        contents.state = self._state
        return contents

    def _before_commit(self, contents: Contents) -> None:
        self._save.prepare_commit(contents)


class _ItemReader(Reader):
    """It reads the items that it is given, whatever has been committed since."""

    def __init__(self, folder: Location, contents: Contents, verify: bool) -> None:
        super().__init__(folder, verify=verify)  # type: ignore[arg-type]
        self._given = contents

    def _contents(self) -> Contents:
        return self._given


@dataclass
class DcpPlugin:
    """Fills the tensors that are no plain arrays or boxes of them: a `ShardedTensor`, or a DTensor of a subclass."""

    peers: Ranks
    verify: bool

    def fills(self, tensor: Any) -> bool:
        if isinstance(tensor, ShardedTensor):
            return True
        return is_archived(tensor)

    def fill(self, folder: Location, contents: Contents, tensors: dict[str, Any]) -> None:
        reader = _ItemReader(folder, contents, self.verify)
        metadata = reader.read_metadata()
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
        planner.set_up_planner(dict(tensors), metadata)
        reader.set_up_storage_reader(metadata, is_coordinator=False)
        reader.read_data(planner.create_local_plan(), planner)
