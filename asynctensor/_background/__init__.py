"""All that a writer needs in order to save in the background: snapshot, queue, lock, commit, retention and failures.

docs/internals/architecture.md explains the design, and docs/internals/extending.md builds a saver on it.
"""

from asynctensor._background.backlog import not_reentrant
from asynctensor._background.dcp_folder import Attempt, DcpFolder
from asynctensor._background.deferral import with_states
from asynctensor._background.detached import Builder, Detached, Parts, snapshot_tree
from asynctensor._background.files import (
    check_savable,
    save_file,
    save_pickled,
    writing_in_shared_folder,
)
from asynctensor._background.host_memory import HostMemory
from asynctensor._background.reserved import MODES, Mode, SnapshotMemory
from asynctensor._background.snapshot import Copies, Snapshot
from asynctensor._background.staged import StagedFile, StagedFolder, needs_recovery, recover, remove_old_folders
from asynctensor._background.steps.checkpointer import BaseCheckpointer, checked_step
from asynctensor._background.steps.directory import StepDirectory
from asynctensor._background.steps.distributed import DistributedSave
from asynctensor._background.steps.keeper import StepKeeper
from asynctensor._background.steps.layouts import DISTRIBUTED, SINGLE, Commit, least_sizes
from asynctensor._background.steps.retention import Retention
from asynctensor._background.steps.search import Search
from asynctensor._background.writer import BackgroundWriter, Turn, WriterBlock
from asynctensor._runtime.cgroups import spare_on_host
from asynctensor._stores.base import Location, Source, read_again_if_replaced
from asynctensor._stores.local.path import LocalPath
from asynctensor._stores.resolve import STORES, is_remote, locate
from asynctensor._stores.root_lock import RootLock

__all__ = [  # noqa: RUF022
    # The queue and the lock.
    "BackgroundWriter",
    "RootLock",
    "Turn",
    "WriterBlock",
    "not_reentrant",
    # Snapshots that are taken in the call.
    "Builder",
    "Detached",
    "HostMemory",
    "Parts",
    "snapshot_tree",
    "spare_on_host",
    # Snapshots that a job takes in its turn.
    "MODES",
    "Copies",
    "Mode",
    "Snapshot",
    "SnapshotMemory",
    # Files and folders in another library's layout.
    "StagedFile",
    "StagedFolder",
    "check_savable",
    "needs_recovery",
    "read_again_if_replaced",
    "recover",
    "remove_old_folders",
    "save_file",
    "save_pickled",
    "writing_in_shared_folder",
    # Paths and URLs.
    "STORES",
    "LocalPath",
    "Location",
    "Source",
    "is_remote",
    "locate",
    # The steps of a Checkpointer.
    "SINGLE",
    "BaseCheckpointer",
    "Commit",
    "Retention",
    "Search",
    "StepDirectory",
    "StepKeeper",
    "checked_step",
    "least_sizes",
    "with_states",
    # Checkpoints of many ranks.
    "DISTRIBUTED",
    "Attempt",
    "DcpFolder",
    "DistributedSave",
]
