"""A 128-bit hash of each tensor, which depends neither on its neighbours nor on the size of chunks."""

import bisect
from collections.abc import Iterable, Sequence
from itertools import accumulate

import xxhash

from asynctensor._engine.checksums import BlockHasher, Digests
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.plans.write import WritePlan
from asynctensor._engine.regions import split_rows
from asynctensor._io.write.payload import Payload
from asynctensor._runtime.settings import MIB

_BLOCK_BYTES = 16 * MIB


class _Runs(Digests):
    """The digests of the runs of bytes that stop at `ends`. No run crosses a block, so one chunk sees all of it."""

    def __init__(self, ends: list[int]) -> None:
        super().__init__(0, 0, _BLOCK_BYTES)
        self.ends = ends
        self.by_end: dict[int, bytes] = {}

    def hasher(self, offset: int) -> BlockHasher:
        return _RunHasher(self, offset)


class _RunHasher(BlockHasher):
    def __init__(self, runs: _Runs, offset: int) -> None:
        self._runs, self._offset = runs, offset
        self._run = bisect.bisect_right(runs.ends, offset)
        self._wide = xxhash.xxh3_128()

    def update(self, views: Iterable[memoryview]) -> None:
        for view in views:
            while len(view):
                end = self._runs.ends[self._run]
                count = min(len(view), end - self._offset)
                self._wide.update(view[:count])
                view, self._offset = view[count:], self._offset + count
                if self._offset == end:
                    self._runs.by_end[end] = self._wide.digest()
                    self._wide.reset()
                    self._run += 1


async def content_hashes(pipeline: Pipeline, payload: Payload, rows: Sequence[int]) -> dict[int, str]:
    """By row. A hash also covers all that a file's header says of the tensor."""
    hashes: dict[int, str] = {}

    async def hash_together(group: list[int]) -> None:
        entries = [payload.entries[row] for row in group]
        starts = accumulate((entry.nbytes for entry in entries), initial=0)
        ends = [
            [start + min(entry.nbytes, done + _BLOCK_BYTES) for done in range(0, entry.nbytes, _BLOCK_BYTES)]
            for entry, start in zip(entries, starts, strict=False)
        ]
        runs = _Runs([end for each in ends for end in each])
        regions = payload.regions.take(group)
        await WritePlan(pipeline, regions, [entry.dtype for entry in entries], 0).hash(runs)
        for row, entry, own_ends in zip(group, entries, ends, strict=True):
            header = repr((entry.dtype.name, entry.shape, entry.origin, entry.lod)).encode()
            hashes[row] = xxhash.xxh3_128_hexdigest(header + b"".join(runs.by_end[end] for end in own_ends))

    # Small tensors share a block, and a large one is alone, so that its blocks start where it does.
    groups = split_rows([payload.entries.sizes[row] for row in rows], _BLOCK_BYTES)
    await pipeline.run((hash_together([rows[each] for each in group]) for group in groups), 2)
    return hashes
