"""Compare a snapshot with the version before it, segment by segment on the lanes, and lay out the delta's file."""

from collections.abc import Mapping

import numpy as np

from asynctensor._devices.memory import MEMORY
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.region import Region, region_of_array
from asynctensor._engine.regions import Regions, pick, split_rows
from asynctensor._engine.write_file import FileContents
from asynctensor._formats.published import delta
from asynctensor._formats.published.delta import Bits, Change, Hashes, Segments
from asynctensor._formats.safetensors.writer import Entries, Entry, Header
from asynctensor.layout._dtypes import UINT8


def bits_of(regions: Regions, segments: Segments, segment: int) -> Bits:
    """For a row that is plain bytes on the host. Whoever uses the result keeps `regions` alive."""
    row = segments.rows[segment]
    start = regions.addresses[row] + segments.starts[segment]
    return np.frombuffer(MEMORY[start : start + segments.sizes[segment]], regions.dtypes[row].bits)


class Encoder:
    """Hashes `new`, and with a base also encodes its changes. A segment's changes then take its place in the base,
    so that no third copy is needed however much has changed.
    """

    def __init__(
        self, segments: Segments, ties: Mapping[int, int], new: Regions, base: tuple[Regions, Hashes] | None
    ) -> None:
        self._segments = segments
        self._new = new
        self._old: Regions | None = None
        self.hashes: Hashes = np.zeros(len(segments), np.uint64)
        if base is not None:
            self._old, old_hashes = base
            self.hashes[:] = old_hashes
        self._twins = {
            twin: segment
            for row, first in ties.items()
            for twin, segment in zip(segments.of_row(row), segments.of_row(first), strict=True)
        }
        self._found: dict[int, tuple[int, int, Region]] = {}  # a change's `elements`, `check` and data

    async def run(self, pipeline: Pipeline) -> None:
        own = [segment for segment in range(len(self._segments)) if segment not in self._twins]
        groups = split_rows(pick(self._segments.sizes, own), pipeline.piece_bytes)
        await pipeline.run(self._encode(pick(own, group)) for group in groups)
        self.hashes[list(self._twins)] = self.hashes[list(self._twins.values())]

    async def _encode(self, chunk: list[int]) -> None:
        for segment in chunk:
            new = bits_of(self._new, self._segments, segment)
            if self._old is not None:
                old = bits_of(self._old, self._segments, segment)
                if (found := delta.encode(old, new)) is None:
                    continue
                elements, check, data = found
                if data is None:  # the segment is stored whole
                    stored = new.view(np.uint8)
                else:
                    stored = old.view(np.uint8)[: len(data)]
                    stored.data[:] = data
                self._found[segment] = (elements, check, region_of_array(stored))
            self.hashes[segment] = delta.hash_of(new)

    def contents(self, metadata: Mapping[str, str]) -> FileContents:
        """Lay out the delta. It points into both copies, which this object keeps alive. Ties share their data."""
        changes: dict[int, Change] = {}
        found = sorted(self._found.items())
        offset = 0
        for segment, (elements, check, data) in found:
            changes[segment] = Change(segment, elements, offset, data.nbytes, check, int(self.hashes[segment]))
            offset += data.nbytes
        for twin, segment in self._twins.items():
            if segment in changes:
                changes[twin] = changes[segment]._replace(segment=twin)
        index = np.array(sorted(changes.values()), np.uint64).reshape(-1, len(Change._fields))
        entries = Entries.of(
            [
                Entry(delta.INDEX, delta.INDEX_DTYPE, index.shape, index.nbytes),
                Entry(delta.DATA, UINT8, (offset,), offset),
            ]
        )
        regions = Regions.of([region_of_array(index), *(data for _, (_, _, data) in found)])
        return FileContents(regions, regions.dtypes, Header(entries, range(2), metadata=metadata, alignment=8), True)
