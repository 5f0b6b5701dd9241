"""Read what several ranks need only once, and pass it on.

Ranks that want the same part of the same tensor are its *replicas*. The first rank gives each such part an owner
among them. It keeps the parts of one file with one owner, which thus reads and verifies each checksum block once.
When all have read, the owners' bytes go down a binary tree of the replicas, batch by batch. Every rank takes its
batches in one common order, so none waits for a rank that is waiting for it.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from asynctensor._devices.place import CPU
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.plans.copy import copy_regions
from asynctensor._engine.region import Region
from asynctensor._engine.regions import Regions, pick
from asynctensor._engine.transport.mover import ALIGNMENT
from asynctensor._interop.peers import Together
from asynctensor._io.read.options import ReadOptions
from asynctensor._io.read.tree import TreeReader
from asynctensor._io.sources.catalog import Catalog
from asynctensor._runtime.settings import MIB, round_up
from asynctensor._runtime.tasks import call
from asynctensor._runtime.threads import unbounded

_BATCH_BYTES = 16 * MIB  # arbitrary; a larger tensor is a batch by itself


class _Need(NamedTuple):
    """It is equal on the ranks that are replicas."""

    file: str  # the first that holds any of it
    part: Hashable
    nbytes: int


class _Batch(NamedTuple):
    """One rank's share in passing some tensors on."""

    positions: list[int]  # among its needs
    source: int | None  # None for the owner
    destinations: list[int]


class SharingReader(TreeReader):
    """Every rank has one, and reads with it inside `together.run`."""

    def __init__(self, options: ReadOptions, together: Together) -> None:
        super().__init__(options)
        self._together = together

    async def _read_rows(self, pipeline: Pipeline, catalog: Catalog, rows: list[int], targets: Regions) -> None:
        needs = await call(
            unbounded, lambda: [_need(catalog, row, each) for row, each in zip(rows, targets, strict=True)]
        )
        batches = await self._together.decide(needs, _plan)
        received = {position for batch in batches if batch.source is not None for position in batch.positions}
        own = [position for position in range(len(rows)) if position not in received]
        sent = [position for batch in batches if batch.source is None for position in batch.positions]
        pipeline.job.total_bytes += sum(pick(targets.sizes, sent))
        await super()._read_rows(pipeline, catalog, pick(rows, own), targets.take(own))

        largest = max((_packed_bytes(targets.take(batch.positions)) for batch in batches), default=0)
        buffer = np.zeros(largest, np.uint8)
        await self._together.decide(None, list)  # no rank has failed so far, so all take part
        failures: list[Exception] = []
        for batch in batches:
            await self._pass_on(pipeline, batch, targets.take(batch.positions), buffer, failures)
        if failures:
            raise failures.pop()

    async def _pass_on(
        self, pipeline: Pipeline, batch: _Batch, targets: Regions, buffer: np.ndarray, failures: list[Exception]
    ) -> None:
        """A rank whose copy has failed goes on sending and receiving, or the others would wait for it."""
        packed = Regions.of(_packed(targets, buffer))

        async def copy(destinations: Regions, sources: Regions) -> None:
            if not failures:
                try:
                    await copy_regions(pipeline, destinations, sources)
                except Exception as error:
                    failures.append(error)

        if batch.source is None:
            await copy(packed, targets)
        data = buffer[: _packed_bytes(targets)]
        await call(unbounded, self._together.peers.pass_on, data, batch.source, batch.destinations)
        if batch.source is not None:
            await copy(targets, packed)


def _need(catalog: Catalog, row: int, target: Region) -> _Need:
    stored = catalog.stored(row)
    detail = catalog.table.details.get(row)
    index = catalog.file_index(row)
    boxes = []
    if detail is not None and detail.chunked is not None:
        boxes = [(box.corner, box.offset) for box in detail.chunked.boxes[:1]]
        index = detail.chunked.boxes[0].file if boxes else index
    part = (catalog.table.names[row], *boxes, stored.address, stored.shape, stored.byte_strides, target.dtype.name)
    file = catalog.files[index].source.name.rpartition("/")[2]  # ranks may mount the folder in different places
    return _Need(file, part, target.nbytes)


def _packed_bytes(targets: Regions) -> int:
    return sum(round_up(size, ALIGNMENT) for size in targets.sizes)


def _packed(targets: Regions, buffer: np.ndarray) -> Iterator[Region]:
    address = buffer.ctypes.data
    for target in targets:
        yield Region(CPU, address, target.shape, None, target.dtype, buffer)
        address += round_up(target.nbytes, ALIGNMENT)


def _plan(needs_by_rank: list[list[_Need]]) -> list[list[_Batch]]:
    """On the first rank: give each rank its batches."""
    positions: defaultdict[_Need, dict[int, int]] = defaultdict(dict)  # by the ranks that have it
    for rank, needs in enumerate(needs_by_rank):
        for position, need in enumerate(needs):
            if need.nbytes:
                positions[need][rank] = position
    groups: defaultdict[tuple[tuple[int, ...], str], list[_Need]] = defaultdict(list)  # by replicas and file
    for need, ranks in positions.items():
        groups[tuple(ranks), need.file].append(need)

    batches: list[list[_Batch]] = [[] for _ in needs_by_rank]
    for (replicas, owner), needs in _by_owner(groups, len(needs_by_rank)).items():
        if len(replicas) == 1:
            continue
        tree = [owner, *(rank for rank in replicas if rank != owner)]
        for batch in _in_batches(needs):
            for at, rank in enumerate(tree):
                source = tree[(at - 1) // 2] if at else None
                own = [positions[need][rank] for need in batch]
                batches[rank].append(_Batch(own, source, tree[2 * at + 1 : 2 * at + 3]))
    return batches


def _by_owner(
    groups: dict[tuple[tuple[int, ...], str], list[_Need]], ranks: int
) -> dict[tuple[tuple[int, ...], int], list[_Need]]:
    """Give each group to a replica that reads its file anyway, or else to the one with the least to read."""
    loads = [0] * ranks
    readers: defaultdict[str, set[int]] = defaultdict(set)  # by file
    owned: defaultdict[tuple[tuple[int, ...], int], list[_Need]] = defaultdict(list)
    sizes = {group: sum(need.nbytes for need in needs) for group, needs in groups.items()}
    for replicas, file in sorted(groups, key=lambda group: (len(group[0]), -sizes[group])):
        owner = min(sorted(readers[file].intersection(replicas)) or replicas, key=loads.__getitem__)
        loads[owner] += sizes[replicas, file]
        readers[file].add(owner)
        owned[replicas, owner] += groups[replicas, file]
    return owned


def _in_batches(needs: list[_Need]) -> Iterator[list[_Need]]:
    batch: list[_Need] = []
    nbytes = 0
    for need in needs:
        if batch and nbytes + need.nbytes > _BATCH_BYTES:
            yield batch
            batch = []
            nbytes = 0
        batch.append(need)
        nbytes += need.nbytes
    yield batch
