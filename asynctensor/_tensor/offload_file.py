"""The file that holds an offloaded storage: checksummed safetensors with one tensor, named "data"."""

import errno
import os
import weakref
from collections.abc import Awaitable, Callable
from contextlib import suppress

from asynctensor._engine.checksums import Digests
from asynctensor._engine.pipeline import Countdown, Pipeline
from asynctensor._engine.plans.read import Targets, read_regions
from asynctensor._engine.region import IN_FILE, Region, Shape
from asynctensor._engine.regions import Regions
from asynctensor._engine.write_file import FileContents, publish, write_unpublished
from asynctensor._errors import ChecksumError, FormatError
from asynctensor._formats.safetensors.dtypes import DTYPE_OF_CODE
from asynctensor._formats.safetensors.writer import Entries, Entry, Header
from asynctensor._runtime.tasks import call
from asynctensor._runtime.threads import filesystem
from asynctensor._stores.base import Sink, Source
from asynctensor._stores.local.path import LocalPath
from asynctensor._stores.resolve import is_remote, locate
from asynctensor.layout._dtypes import UINT8, DType
from asynctensor.layout._lod import Lod


class OffloadFile:
    """Its header stays in memory, so that another valid file at the same path is not taken for it.

    Without a `path` it is temporary, and is removed with this object. A caller's file is never removed.
    """

    def __init__(
        self, path: str | os.PathLike[str] | None, nbytes: int, shape: Shape, dtype: DType, lod: Lod | None
    ) -> None:
        self.is_temporary = path is None
        if path is None:
            import tempfile  # slow to import, and seldom needed

            path = os.path.join(tempfile.gettempdir(), f"asynctensor-{os.urandom(12).hex()}.safetensors")
        name = os.fsdecode(path)
        location = None if is_remote(name) else locate(name)
        if not isinstance(location, LocalPath):
            raise ValueError("offload takes a path on local disk, not a URL; save can write there")
        self.location = location
        self.path, self.key = self.location.path, self.location.key
        if dtype not in DTYPE_OF_CODE.values():
            shape, dtype, lod = (nbytes,), UINT8, None
        self._header = Header(Entries.of([Entry("data", dtype, shape, nbytes, "tensor", lod)]), [0], metadata={})
        self._size = self._header.nbytes + nbytes
        self._digests = b""
        self._remove: Callable[[], object] | None = None

    async def write(self, pipeline: Pipeline, memory: Region, check: Callable[[], Awaitable[None]]) -> None:
        """All or nothing. `check` runs when the memory has been read."""
        contents = FileContents(Regions.of([memory]), [UINT8], self._header, checksum=True)
        sink = await write_unpublished(pipeline, contents, filesystem, self._create, Countdown(memory.nbytes, check))
        self._digests = contents.digests
        await call(filesystem, publish, sink)

    def _create(self, size: int) -> Sink:
        if self.is_temporary:
            # The folder is shared with other users. The file that replaces this one keeps its mode.
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
            self._remove = weakref.finalize(self, _remove, self.path, os.getpid())
        elif os.path.isdir(self.path):
            raise IsADirectoryError(errno.EISDIR, "Is a folder; offload needs the name of a file", self.path)
        elif not self.location.is_replaceable():
            raise OSError(errno.ESPIPE, "Only a regular file, by its name, can give offloaded data back", self.path)
        return self.location.create(size, durable=not self.is_temporary)

    def open(self) -> Source:
        """Blocks. Raises unless the header is the one that was written."""
        source = self.location.open()
        try:
            if source.size != self._size:
                raise FormatError(
                    f"{self.path} has {source.size} bytes, but {self._size} were offloaded; "
                    "it was truncated or replaced"
                )
            if source.read(0, self._header.nbytes) != self._header.encode(self._digests):
                raise ChecksumError(f"the header of {self.path} is not the one offloaded; it is damaged or replaced")
        except BaseException:
            source.close()
            raise
        return source

    async def read(self, pipeline: Pipeline, get_target: Callable[[], Region]) -> None:
        """The target is asked for only once the file is known to be there."""
        source = await call(filesystem, self.open)
        try:
            target = await call(filesystem, get_target)
            start = self._header.nbytes
            digests = Digests(start, self._size, self._header.block_bytes, self._digests, self._damaged)
            stored = Region(IN_FILE, start, target.shape, None, UINT8)
            await read_regions(pipeline, source, Targets().add(stored, target), digests)
        finally:
            source.close()

    def _damaged(self, start: int, end: int) -> None:
        raise ChecksumError(f"{self.path} is damaged: bytes {start} to {end} do not match their checksum")

    async def discard(self) -> None:
        if self._remove is not None:
            await call(filesystem, self._remove)


def _remove(path: str, process: int) -> None:
    if process == os.getpid():  # a forked child must leave its parent's data
        with suppress(OSError):
            os.unlink(path)
