"""What a step takes over from the last one, by linking its files."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from typing import Any

from asynctensor._checkpoint.pending_step import PendingStep
from asynctensor._engine.pipeline import Pipeline
from asynctensor._errors import FormatError
from asynctensor._formats.checkpoint.manifest import DataFile, Manifest, StoredTensor
from asynctensor._formats.safetensors.writer import Entries
from asynctensor._formats.table import Table
from asynctensor._io.read.rows import read_elements
from asynctensor._io.sources.catalog import Catalog, OpenFile
from asynctensor._io.sources.discover import open_files
from asynctensor._io.sources.step_folder import check_identity
from asynctensor._io.write.payload import ObjectState
from asynctensor._runtime.job import Job
from asynctensor._runtime.settings import MIB
from asynctensor._runtime.tasks import call
from asynctensor._stores.base import Location
from asynctensor._trees.objects import KEPT, StoredObject
from asynctensor._trees.walk import child_name
from asynctensor.layout._dtypes import UINT8

_VERIFIED_AT_ONCE = 16 * MIB


class PreviousStep:
    """The last committed step. Unless it is `trusted`, a file is read and verified before it is shared."""

    def __init__(self, folder: Location, contents: Manifest, *, trusted: bool) -> None:
        self.trusted = trusted
        self.folder = folder
        self._files = contents.files
        self._tensors = {name: each for name, each in contents.tensors.items() if isinstance(each, StoredTensor)}
        self._objects: dict[str | None, tuple[weakref.ref[StoredObject], dict[str, Any]]] = {}

    def remember(self, objects: Mapping[str | None, StoredObject], states: Iterable[ObjectState]) -> None:
        for state in states:
            with suppress(TypeError):  # an object without weak references is stored whole each time
                self._objects[state.name] = (weakref.ref(objects[state.name]), state.outline)

    async def link_objects(
        self, job: Job[Any], pending_step: PendingStep, objects: Mapping[str | None, StoredObject]
    ) -> tuple[dict[str | None, dict[str, Any]], dict[str, DataFile]]:
        """Gives the `previous` of each object that has one, and the file of each of their arrays.

        The files are linked before the object is asked, since what it then leaves out cannot be had any other way.
        """
        previous: dict[str | None, dict[str, Any]] = {}
        reachable: dict[str, DataFile] = {}
        for name, (reference, outline) in self._objects.items():
            if name not in objects or reference() is not objects[name]:
                continue
            arrays = [child_name(name, key) for key, value in outline.items() if value is KEPT]
            links: dict[int, DataFile] = {}
            for index in {self._tensors[array].file for array in arrays}:
                if (link := await self._link(job, pending_step, self._files[index])) is None:
                    break
                links[index] = link
            else:
                previous[name] = dict(outline)
                reachable |= {array: links[self._tensors[array].file] for array in arrays}
        return previous, reachable

    async def link_unchanged(
        self, job: Job[Any], pending_step: PendingStep, entries: Entries, hashes: Mapping[int, str]
    ) -> tuple[list[int], list[int]]:
        """Gives the rows still to be written: those that changed, and those whose file is not shared."""
        changed: list[int] = []
        displaced: list[int] = []
        unchanged: defaultdict[int, list[int]] = defaultdict(list)  # by file
        for row in sorted(hashes):
            stored = self._tensors.get(entries.names[row])
            if stored is not None and stored.hash == hashes[row]:
                unchanged[stored.file].append(row)
            else:
                changed.append(row)
        for index, rows in unchanged.items():
            file = self._files[index]
            is_half_live = 2 * sum(entries.sizes[row] for row in rows) >= file.nbytes
            if is_half_live and (link := await self._link(job, pending_step, file)) is not None:
                for row in rows:
                    pending_step.add(entries.names[row], link, hashes[row])
            else:
                displaced += rows
        return changed, sorted(displaced)

    async def _link(self, job: Job[Any], pending_step: PendingStep, file: DataFile) -> DataFile | None:
        job.check()
        link = await call(pending_step.folder.pool, pending_step.link, self.folder, file)
        if link is None:
            return None
        try:
            (opened,) = await open_files([pending_step.folder.child(link.name)])
            with closing(opened.source):
                check_identity(opened, link)
                if not self.trusted:
                    await _verify(Pipeline(job, background=True), opened)
        except (FormatError, OSError):  # the new step gets a copy of its own
            return None
        return link


async def _verify(pipeline: Pipeline, file: OpenFile) -> None:
    """Read all of a file's data, as if it were one tensor of bytes, and keep none of it."""
    start = file.table.checksums.start if file.table.checksums else 0
    nbytes = file.source.size - start
    table = Table(file.table.format)
    table.add("", UINT8, (nbytes,), start)
    catalog = Catalog(file.source.name, table, [file])

    async def read(first: int) -> None:
        await read_elements(pipeline, catalog, [(0, first, min(nbytes, first + _VERIFIED_AT_ONCE))])

    await pipeline.run(map(read, range(0, nbytes, _VERIFIED_AT_ONCE)), 2)
