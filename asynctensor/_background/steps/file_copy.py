"""Copy one of a step's safetensors files as it is, and check it against its checksums on the way."""

from contextlib import closing
from functools import partial

import numpy as np

from asynctensor._devices.memory import address_of
from asynctensor._devices.place import CPU
from asynctensor._engine.launch import launch
from asynctensor._engine.pipeline import Countdown, Pipeline
from asynctensor._engine.plans.write import ELSEWHERE
from asynctensor._engine.region import Region
from asynctensor._engine.regions import Regions
from asynctensor._engine.write_file import FileContents, write_published
from asynctensor._errors import ChecksumError, FormatError
from asynctensor._formats.checkpoint.manifest import DataFile
from asynctensor._io.sources import step_folder
from asynctensor._io.sources.catalog import OpenFile
from asynctensor._io.sources.discover import open_files
from asynctensor._runtime.job import Job
from asynctensor._runtime.tasks import call
from asynctensor._stores.base import Location
from asynctensor._stores.descriptors import FileSlot
from asynctensor.layout._dtypes import UINT8


class _StoredHeader:
    """A file's own header, for its copy. The writer hashes the data that it writes, and that must give the same."""

    def __init__(self, file: OpenFile) -> None:
        """It blocks."""
        if file.table.checksums is None:
            raise FormatError(f"{file.source.name} has no checksums, so it is not the file that was saved")
        self.nbytes, self.block_bytes, self._digests = file.table.checksums
        self._source = file.source
        self._data = file.source.read(0, self.nbytes)

    def encode(self, digests: bytes | bytearray | None = None) -> bytes:
        self._source.check_unchanged()
        if digests is not None and digests != self._digests:
            raise ChecksumError(f"{self._source.name} is damaged: its data do not match their checksums")
        return self._data


def copy_file(source: Location, destination: Location, listed: DataFile | None) -> None:
    """Copy in the background, in bounded memory, and block until that has ended. `listed` is the manifest's entry.

    It claims neither path, so that no save waits for it.
    """

    async def work(pipeline: Pipeline) -> None:
        async with FileSlot(pipeline.job, needed=source.is_local or destination.is_local):
            [file] = await open_files([source])
            with closing(file.source):
                if listed is not None:
                    step_folder.check_identity(file, listed)
                await _copy(pipeline, file, destination)

    job = Job[None](f"the copy to {destination.name}", kind="copy of a file")
    launch(job, work, background=True, outlives_main=True).result()


async def _copy(pipeline: Pipeline, file: OpenFile, destination: Location) -> None:
    source = file.source
    header = await call(source.pool, _StoredHeader, file)
    nbytes = pipeline.job.total_bytes = source.size - header.nbytes

    async def fetch(parts: list[tuple[Region, int, int]]) -> list[Region]:
        [(_, start, stop)] = parts
        buffer = np.empty(stop - start, np.uint8)
        await source.fetch(header.nbytes + start, len(buffer))
        await source.read_into(header.nbytes + start, [buffer.data], pipeline.halt)
        return [Region(CPU, address_of(buffer), buffer.shape, None, UINT8, buffer)]

    data = Regions.of([Region(ELSEWHERE, 0, (nbytes,), None, UINT8, None)])
    contents = FileContents(data, [UINT8], header, checksum=True, fetch=fetch)
    create = partial(destination.create, durable=True)
    await write_published(pipeline, contents, destination.pool, create, Countdown(0, lambda: None))
