"""A step on its way to the store: files linked, files written, and the manifest that commits them."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress

from asynctensor._background import SINGLE, Commit, StepKeeper
from asynctensor._engine.pipeline import Countdown, Pipeline
from asynctensor._engine.write_file import FileContents
from asynctensor._formats.checkpoint import manifest
from asynctensor._formats.checkpoint.manifest import DataFile, Manifest, StoredTensor
from asynctensor._io.sources import step_folder
from asynctensor._io.write.contents import safetensors_contents
from asynctensor._io.write.files import write_side_by_side
from asynctensor._io.write.payload import Payload
from asynctensor._runtime.tasks import call
from asynctensor._stores.base import Location


class PendingStep:
    """Its names are its own, so an earlier save of the same step stays whole until the commit."""

    def __init__(self, keeper: StepKeeper, commit: Commit) -> None:
        self.commit = commit
        self.folder = keeper.root.folder(commit.step)
        self._keeper = keeper
        self._root = keeper.root
        self._names: list[str] = []  # of all the files that it may have made
        self._tensors: dict[str, tuple[DataFile, str | None]] = {}
        self._may_commit_late = False

    def _new_name(self) -> str:
        self._names.append(step_folder.data_name(self.commit.serial, len(self._names)))
        return self._names[-1]

    def link(self, folder: Location, file: DataFile) -> DataFile | None:
        """Give this step a name for another step's file, if the store can. It blocks."""
        self.folder.make_folder(durable=False)
        name = self._new_name()
        return file._replace(name=name) if self.folder.child(name).link_to(folder.child(file.name)) else None

    def add(self, name: str, file: DataFile, content_hash: str | None) -> None:
        self._tensors[name] = (file, content_hash)

    async def write(
        self,
        pipeline: Pipeline,
        payload: Payload,
        files: Sequence[Sequence[int]],
        hashes: Mapping[int, str],
        gathered: Countdown,
    ) -> None:
        files_to_write: list[tuple[Location, FileContents]] = []
        for rows in files:
            file = DataFile(self._new_name(), os.urandom(8).hex(), sum(payload.entries.sizes[row] for row in rows))
            contents = safetensors_contents(payload, rows, {manifest.FILE_ID_KEY: file.id}, checksum=True)
            files_to_write.append((self.folder.child(file.name), contents))
            for row in rows:
                self.add(payload.entries.names[row], file, hashes.get(row))
        await call(self.folder.pool, lambda: self.folder.make_folder(durable=False))
        await write_side_by_side(pipeline, files_to_write, gathered, durable=True)

    def publish(self, payload: Payload, kept: Sequence[str], metrics: dict[str, float]) -> Manifest:
        """Commit the step. `kept` names the arrays of stored objects that have no rows, being linked. It blocks."""
        entries = payload.entries
        ties = entries.by_name(entries.tied_to)
        used = sorted({file for file, _ in self._tensors.values()})
        positions = {file: position for position, file in enumerate(used)}
        tensors: dict[str, StoredTensor | str] = {}
        for name in [*entries.names, *kept]:
            if name in ties:
                tensors[name] = ties[name]
            else:
                file, content_hash = self._tensors[name]
                tensors[name] = StoredTensor(positions[file], content_hash)
        # The headers have the dim orders too, but that of a linked file may be out of date.
        dim_orders = entries.by_name(entries.dim_orders)
        contents = Manifest(self.commit.step, used, tensors, payload.tree(), metrics, dim_orders)
        data = manifest.encode(contents)
        for name in set(self._names).difference(file.name for file in used):  # links that were not needed after all
            self.folder.child(name).remove()
        self.folder.sync_folder()
        self._root.location.sync_folder()
        self._keeper.lock.check()
        manifest_name = step_folder.manifest_name(self.commit.serial)
        self._names.append(manifest_name)
        self._may_commit_late = not self._root.is_local  # a request that has failed here may yet reach the store
        self.folder.child(manifest_name).write_bytes(data, durable=True)
        return contents

    def discard(self) -> None:
        """Remove what a failed save has made. What cannot be removed now is a leftover for later. It blocks."""
        with suppress(OSError):
            if self._may_commit_late:  # its files stay, or it would be a damaged step, and the latest
                self.folder.child(step_folder.manifest_name(self.commit.serial)).remove()
            else:
                self._root.remove_files(self.commit.step, SINGLE, self._names)
                self.folder.remove_folder()
        self._keeper.clear_later(self.commit.step)
