"""The two ways in which a step's folder is laid out. Both Checkpointers know both. Whatever reads a file blocks.

Every save has a *serial number*, which is in the name of one of its files, so a listing alone gives the order of
commits. In the layout of one process it is in every name, and the manifest with the highest is the commit. In that of
many ranks, DCP's metadata is the commit. A note beside it has the serial number and the metrics. The note is written
just before the commit, under the id of the save, so it counts exactly when the commit does.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from asynctensor._errors import FormatError
from asynctensor._formats.checkpoint import dcp_metadata, dcp_note
from asynctensor._formats.checkpoint.manifest import Manifest
from asynctensor._io.sources import step_folder
from asynctensor._io.write.folder_lock import LOCK_NAME
from asynctensor._stores.base import Location
from asynctensor._stores.local.marks import is_mark
from asynctensor._stores.local.sink import temporary_stem

_LENGTH_BYTES = 8  # a safetensors file starts with the length of its header


class Commit(NamedTuple):
    """Commits sort oldest first."""

    serial: int
    step: int
    is_distributed: bool = False
    note: str = ""  # a DCP folder that a plain `Writer` wrote has none, and so counts as older than any other
    is_mirrored: bool = False  # it is not in the Checkpointer's own root; see `both_roots.py`

    @property
    def layout(self) -> "Layout":
        return DISTRIBUTED if self.is_distributed else SINGLE


class Layout(ABC):
    writer: str  # the class that saves it
    removes_lock_file: bool  # whether its root holds nothing but steps once the writer has closed

    @abstractmethod
    def commit_in(self, folder: Location, step: int, names: Collection[str]) -> Commit | None:
        """Find the save that a folder with these files holds."""

    @abstractmethod
    def records(self, commit: Commit) -> list[str]:
        """Name the files that describe a save. The first is its commit."""

    @abstractmethod
    def data_files(self, folder: Location, commit: Commit) -> dict[str, int]:
        """Read which data files a save needs, each with a size that it has at the least."""

    @abstractmethod
    def metrics(self, folder: Location, commit: Commit) -> dict[str, float]: ...

    @abstractmethod
    def is_own(self, name: str) -> bool:
        """Say whether a save may have made this file, finished or not. No other file is ever removed."""

    @abstractmethod
    def is_commit(self, name: str) -> bool: ...

    @abstractmethod
    def unused(self, folder: Location, commit: Commit, names: Collection[str]) -> list[str]:
        """Name the files that saves other than `commit` have made."""


class _Single(Layout):
    writer = "asynctensor.Checkpointer"
    removes_lock_file = False

    def commit_in(self, folder: Location, step: int, names: Collection[str]) -> Commit | None:
        serial = step_folder.committed_serial(names)
        return None if serial is None else Commit(serial, step)

    def records(self, commit: Commit) -> list[str]:
        return [step_folder.manifest_name(commit.serial)]

    def data_files(self, folder: Location, commit: Commit) -> dict[str, int]:
        return least_sizes(self._manifest(folder, commit))

    def metrics(self, folder: Location, commit: Commit) -> dict[str, float]:
        return self._manifest(folder, commit).metrics

    def is_own(self, name: str) -> bool:
        return step_folder.serial_of(name) is not None

    def is_commit(self, name: str) -> bool:
        return step_folder.is_manifest(name)

    def unused(self, folder: Location, commit: Commit, names: Collection[str]) -> list[str]:
        return [name for name in names if step_folder.serial_of(name) not in (None, commit.serial)]

    def _manifest(self, folder: Location, commit: Commit) -> Manifest:
        return step_folder.read_manifest(folder.child(step_folder.manifest_name(commit.serial)))


class _Distributed(Layout):
    """The metadata can be huge, so it is read only where the names show that a folder holds parts of several saves."""

    writer = "asynctensor.integrations.dcp.Checkpointer"
    removes_lock_file = True

    def commit_in(self, folder: Location, step: int, names: Collection[str]) -> Commit | None:
        if dcp_metadata.NAME not in names:
            return None
        notes = dcp_note.notes_among(names)
        if notes and self._has_several_saves(names):
            with suppress(FormatError, FileNotFoundError):
                save_id = self._contents(folder).save_id
                notes = [note for note in notes if note.save_id == save_id]
        if not notes:
            return Commit(0, step, is_distributed=True)
        newest = max(notes)
        return Commit(newest.serial, step, is_distributed=True, note=newest.name)

    def records(self, commit: Commit) -> list[str]:
        if commit.note:
            return [dcp_metadata.NAME, commit.note]
        return [dcp_metadata.NAME]

    def data_files(self, folder: Location, commit: Commit) -> dict[str, int]:
        return least_sizes_of_ranks(self._contents(folder))

    def metrics(self, folder: Location, commit: Commit) -> dict[str, float]:
        if not commit.note:
            return {}
        file = folder.child(commit.note)
        return dcp_note.decode(file.read_bytes(dcp_note.MAX_BYTES), file.name)

    def is_own(self, name: str) -> bool:
        if name in (dcp_metadata.NAME, LOCK_NAME) or is_mark(name) or dcp_metadata.is_made_by_a_save(name):
            return True
        stem = temporary_stem(name)
        if stem is not None:
            return dcp_note.may_start_a_name(stem)
        return bool(dcp_note.notes_among([name]))

    def is_commit(self, name: str) -> bool:
        return name == dcp_metadata.NAME

    def unused(self, folder: Location, commit: Commit, names: Collection[str]) -> list[str]:
        used = set(self.records(commit))
        if self._has_several_saves(names):
            try:
                used.update(self._contents(folder).files())
            except FormatError:  # so nothing shows which files are the step's
                return []
        else:
            used.update(filter(dcp_metadata.is_data_name, names))
        return [name for name in names if self.is_own(name) and name not in used]

    def _has_several_saves(self, names: Collection[str]) -> bool:
        return len(dcp_note.notes_among(names)) > 1 or dcp_metadata.are_of_several_saves(names)

    def _contents(self, folder: Location) -> dcp_metadata.Contents:
        file = folder.child(dcp_metadata.NAME)
        return dcp_metadata.parse(file.read_bytes(dcp_metadata.MAX_BYTES), file.name)


def least_sizes(contents: Manifest) -> dict[str, int]:
    return {file.name: _LENGTH_BYTES + file.nbytes for file in contents.files}


def least_sizes_of_ranks(contents: dcp_metadata.Contents) -> dict[str, int]:
    return {name: _LENGTH_BYTES + nbytes for name, nbytes in contents.tensor_bytes().items()}


SINGLE = _Single()
DISTRIBUTED = _Distributed()
LAYOUTS = (SINGLE, DISTRIBUTED)  # in the order in which `load` prefers them
