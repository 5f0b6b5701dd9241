"""Apply a run of deltas to weights in two passes: one that only reads and checks, and one that only writes.

The second stores values and adds nothing, so tensors that share memory come out right however often they are written.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.regions import Regions, pick, split_rows
from asynctensor._formats.published import delta
from asynctensor._formats.published.delta import Bits, Change, Hashes, Positions, Segments
from asynctensor._publish import elements
from asynctensor._publish.elements import Elements
from asynctensor._publish.encoding import bits_of

_POSITION_BYTES = np.dtype(np.intp).itemsize
_LEAST_COST = 2048  # what the calls for a segment cost, as bytes of elements; it bounds how long a chunk holds the GIL


class Differs(Exception):
    """The weights are not those that a delta starts from. Its argument is a segment in which they differ."""


class Edit(NamedTuple):
    """What one delta does to a segment."""

    change: Change
    data: Bits
    file: str


class Patch:
    """All the edits of one segment, oldest first. Making one decodes them, and so checks them.

    Where few elements change, they stay decoded for the pause. That takes no more memory than the segment itself.
    """

    def __init__(self, edits: list[Edit], bits: np.dtype[Any], start: int, size: int) -> None:
        """`start` and `size` are in elements."""
        self._edits = edits
        self._bits = bits
        self._size = size
        self.positions: Positions | None = None  # within the tensor, of all that change
        self._rounds: list[tuple[Positions | slice, Bits, int]] = []  # which of those move, how far, and their check
        counts = [edit.change.elements or size for edit in edits]
        self.cost = min(size * bits.itemsize, sum(counts) * (_POSITION_BYTES + bits.itemsize))
        decoded = (self._decode(edit) for edit in edits if edit.change.elements)
        if self.cost == size * bits.itemsize:
            for _ in decoded:
                pass
            return
        places, steps = zip(*decoded, strict=True)
        among: list[Positions | slice] = [slice(None)]
        union = places[0]
        if len(edits) > 1:
            union, inverse = np.unique(np.concatenate(places), return_inverse=True)
            among = list(np.split(inverse, np.cumsum(counts[:-1])))
        self.positions = union + start
        self._rounds = list(zip(among, steps, (edit.change.check for edit in edits), strict=True))

    def _decode(self, edit: Edit) -> tuple[Positions, Bits]:
        return delta.decode(edit.data, edit.change.elements, self._bits, self._size, edit.file)

    def advance(self, values: Bits) -> bool:
        """Change the old `values` at `positions` into the new ones. False if they were not the old ones."""
        for among, steps, check in self._rounds:
            if delta.hash_of(before := values[among]) != check:
                return False
            values[among] = before + steps
        return True

    def result(self, old: Bits) -> Bits:
        """The whole new segment. `old` stays as it is."""
        values = old
        later = self._edits
        for position, edit in enumerate(self._edits):
            if not edit.change.elements:  # it holds the whole segment, so the edits before it do not matter
                values = edit.data.view(self._bits)
                later = self._edits[position + 1 :]
        if later:
            values = values.copy()
            _edit_in_place(values, later)
        return values


class _Writes(NamedTuple):
    parts: list[Elements]
    wholes: list[tuple[int, Bits]]


async def hash_segments(pipeline: Pipeline, regions: Regions, segments: Segments, chosen: Sequence[int]) -> Hashes:
    """Of the `chosen` segments, in their order."""
    hashes = np.zeros(len(chosen), np.uint64)

    async def hash_chunk(group: list[int]) -> None:
        for position in group:
            hashes[position] = delta.hash_of(await elements.read_segment(pipeline, regions, segments, chosen[position]))

    await pipeline.run(map(hash_chunk, split_rows(pick(segments.sizes, chosen), pipeline.piece_bytes)))
    return hashes


async def fold(pipeline: Pipeline, weights: Regions, segments: Segments, edits: Mapping[int, list[Edit]]) -> None:
    """Apply edits in one pass to a private copy on the host, which a failure may spoil. Raises Differs."""

    async def fold_chunk(chunk: list[int]) -> None:
        for segment in chunk:
            values = bits_of(weights, segments, segment)
            _edit_in_place(values, edits[segment])
            if delta.hash_of(values) != edits[segment][-1].change.hash:
                raise Differs(segment)

    chosen = sorted(edits)
    groups = split_rows(pick(segments.sizes, chosen), pipeline.piece_bytes)
    await pipeline.run(fold_chunk(pick(chosen, group)) for group in groups)


def _edit_in_place(values: Bits, edits: list[Edit]) -> None:
    """`values` is a whole segment."""
    for edit in edits:
        if edit.change.elements:
            delta.add_to(values, edit.data, edit.change.elements, edit.file)
        else:
            values[:] = edit.data.view(values.dtype)


class Patcher:
    """`regions` has a row for each tensor, and should have the `hashes`. The rows in `skipped` are left alone."""

    def __init__(
        self, regions: Regions, segments: Segments, hashes: Hashes, patches: dict[int, Patch], skipped: Collection[int]
    ) -> None:
        self._regions = regions
        self._segments = segments
        self._hashes = hashes
        self._patches = patches
        self._chosen = [segment for segment in sorted(patches) if segments.rows[segment] not in skipped]
        self._writes: list[_Writes] = []

    async def check_and_prepare(self, pipeline: Pipeline) -> None:
        """Raises Differs, and writes nothing."""

        async def prepare(chunk: list[int]) -> None:
            self._writes.append(await self._prepare(pipeline, chunk))

        await pipeline.run(map(prepare, self._chunks(pipeline)))

    async def write(self, pipeline: Pipeline) -> None:
        await pipeline.run(self._write(pipeline, writes) for writes in self._writes)

    def _chunks(self, pipeline: Pipeline) -> Iterator[list[int]]:
        costs = [self._patches[segment].cost + _LEAST_COST for segment in self._chosen]
        # Each element is a cache miss, so even a small delta is worth sharing out.
        most = min(pipeline.piece_bytes, sum(costs) // (2 * pipeline.window) + _LEAST_COST)
        return (pick(self._chosen, group) for group in split_rows(costs, most))

    async def _prepare(self, pipeline: Pipeline, chunk: list[int]) -> _Writes:
        writes = _Writes([], [])
        checks = []
        for row, own in groupby(chunk, self._segments.rows.__getitem__):
            region = self._regions[row]
            sparse = {}
            for segment in own:
                patch = self._patches[segment]
                if patch.positions is not None and elements.is_indexable(region):
                    sparse[segment] = patch.positions
                    continue
                old = await elements.read_segment(pipeline, self._regions, self._segments, segment)
                if delta.hash_of(old) != int(self._hashes[segment]):
                    raise Differs(segment)
                writes.wholes.append((segment, patch.result(old)))
            if sparse:  # one call to a device for each tensor
                indices = elements.indices_in(region, np.concatenate(list(sparse.values())))
                writes.parts.append(Elements(region, indices, values := np.empty(len(indices), region.dtype.bits)))
                for segment, positions in sparse.items():
                    checks.append((segment, values[: len(positions)]))
                    values = values[len(positions) :]
        await elements.move_elements(pipeline, writes.parts, write=False)
        for segment, values in checks:
            if not self._patches[segment].advance(values):
                raise Differs(segment)
        return writes

    async def _write(self, pipeline: Pipeline, writes: _Writes) -> None:
        await elements.move_elements(pipeline, writes.parts, write=True)
        for segment, values in writes.wholes:
            await elements.write_segment(pipeline, self._regions, self._segments, segment, values)
