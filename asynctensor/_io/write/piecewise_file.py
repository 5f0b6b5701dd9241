"""A safetensors file that is written in any order, and whose last tensor may still grow."""

import os
import threading
from collections.abc import Mapping
from contextlib import ExitStack

from asynctensor._engine.checksums import DIGEST_BYTES, Digests
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.plans.read import hash_data
from asynctensor._engine.write_file import finish, publish
from asynctensor._formats.safetensors.writer import Entries, Header, widest_first
from asynctensor._runtime.settings import KIB
from asynctensor._runtime.tasks import call
from asynctensor._runtime.threads import filesystem
from asynctensor._stores.local.path import LocalPath
from asynctensor._stores.local.sink import LocalSink
from asynctensor._stores.local.source import LocalSource
from asynctensor._stores.syscalls import close_quietly

# Room in the header for the checksums of a tensor of unknown length: 32,768 blocks, before those must grow.
_GROWTH_ALLOWANCE = 512 * KIB


class PiecewiseFile:
    """Pieces need not be whole checksum blocks, so each block is read back once it is full, while still cached."""

    sink: LocalSink

    def __init__(
        self, path: LocalPath, entries: Entries, growing: int | None, metadata: Mapping[str, str], block_bytes: int
    ) -> None:
        self._path = path
        self._metadata = metadata
        self._order = sorted(widest_first(entries), key=lambda row: row == growing)
        header = Header(entries, self._order, metadata=metadata, block_bytes=block_bytes)
        self._block_bytes = header.block_bytes
        self._start = header.nbytes + (0 if growing is None else _GROWTH_ALLOWANCE)
        self._known_bytes = self._start + header.data_bytes
        self.offsets = [0] * len(entries)
        position = self._start
        for row in self._order:
            self.offsets[row] = position
            position += entries[row].nbytes
        self._lock = threading.Lock()
        self._filled: dict[int, int] = {}  # bytes written, by the index of each block that is not yet full
        self._digests: dict[int, bytes] = {}
        self._source: LocalSource | None = None

    def open(self) -> None:
        self.sink = self._path.create_for_pieces(self._known_bytes)
        with ExitStack() as undo:
            undo.callback(self.sink.abort)
            descriptor = os.dup(self.sink.descriptor)
            undo.callback(close_quietly, descriptor)
            self._source = LocalSource(descriptor, self._path.path, self._path.name, cached=True)
            undo.pop_all()

    async def note_written(self, pipeline: Pipeline, start: int, end: int) -> None:
        full = []
        size = self._block_bytes
        with self._lock:
            for block in range((start - self._start) // size, -(-(end - self._start) // size)):
                low = self._start + block * size
                self._filled[block] = self._filled.get(block, 0) + min(end, low + size) - max(start, low)
                if self._filled[block] == size:
                    del self._filled[block]
                    full.append(block)
        if full:  # they are neighbours, since only the first and the last block of a piece can be partial
            low = self._start + full[0] * size
            values = await self._hash(pipeline, low, low + len(full) * size, size)
            for at, block in enumerate(full):
                self._digests[block] = values[at * DIGEST_BYTES : (at + 1) * DIGEST_BYTES]

    async def _hash(self, pipeline: Pipeline, start: int, end: int, block_bytes: int) -> bytes:
        assert self._source is not None
        digests = Digests(start, end, block_bytes)
        await hash_data(pipeline, self._source, digests, counted=False)
        return bytes(digests.values)

    async def commit(self, pipeline: Pipeline, entries: Entries) -> None:
        """`entries` have their final shapes, and all their bytes are written."""
        block_bytes = size = self._block_bytes
        while (header := self._header(entries, block_bytes)).nbytes > self._start:
            block_bytes *= 2
        blocks = range(header.data_bytes // size if header.block_bytes == size else 0)
        known = b"".join(self._digests[block] for block in blocks)
        first = self._start + len(blocks) * size
        end = self._start + header.data_bytes
        pipeline.job.total_bytes = end - first
        rest = await self._hash(pipeline, first, end, header.block_bytes)
        await call(filesystem, finish, self.sink, header.encode(known + rest))
        pipeline.raise_if_halted()
        await call(filesystem, publish, self.sink)

    def _header(self, entries: Entries, block_bytes: int) -> Header:
        return Header(entries, self._order, metadata=self._metadata, block_bytes=block_bytes, least_bytes=self._start)

    def close(self) -> None:
        """Unless committed, the file is thrown away."""
        if self._source is not None:
            self._source.close()
            self.sink.abort()
