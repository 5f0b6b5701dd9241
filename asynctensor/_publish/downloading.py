"""Read the files of versions and verify them: manifests, a full copy, and deltas.

A subscriber with `keys` reads only the tensors that it follows, and their parts of each delta. The digest in a manifest
covers all tensors, so it relies on the files' checksums and ids instead.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from asynctensor._devices.host import HOST_ALIGNMENT
from asynctensor._devices.memory import map_pages
from asynctensor._devices.place import CPU
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.region import region_of_array
from asynctensor._engine.regions import Regions, sizes_of
from asynctensor._errors import ChecksumError, FormatError, MismatchError, NewerFormat
from asynctensor._formats.limits import parse_json
from asynctensor._formats.published import delta, manifest
from asynctensor._formats.published.delta import Bits, Change, Hashes, Segments
from asynctensor._formats.published.manifest import Manifest
from asynctensor._formats.table import Table
from asynctensor._io.read.rows import read_rows
from asynctensor._io.read.selection import Selection
from asynctensor._io.sources.catalog import Catalog
from asynctensor._io.sources.discover import LoadSource
from asynctensor._publish.patching import Edit, hash_segments
from asynctensor._publish.root import Root
from asynctensor._runtime.job import Job
from asynctensor._runtime.settings import round_up
from asynctensor._runtime.tasks import submit
from asynctensor._trees.describe import skeleton_of
from asynctensor._types import Skeleton
from asynctensor.layout._layout import Layout

DAMAGE = (FormatError, FileNotFoundError)

_FILES_AT_ONCE = 8


@dataclass(frozen=True)
class State:
    """All that a subscriber knows of a version, which is everything but its values."""

    manifest: Manifest
    table: Table  # of the full copy that it descends from
    followed: Collection[int]  # the rows that `keys` selects
    segments: Segments
    hashes: Hashes  # 0 for the segments of other rows
    skeleton: tuple[Skeleton] | None  # None for a plain dict of the names
    ties: dict[int, int]  # as in the full copy's catalog; a change of them brings a new full copy

    @property
    def follows_all(self) -> bool:
        return len(self.followed) == len(self.table.names)


class _Delta(NamedTuple):
    name: str
    changes: list[Change]  # of the tensors that are followed
    data: Bits  # only their bytes are filled
    tree: str | None  # its description, if it has changed


class Download:
    """What one attempt at a version reads."""

    def __init__(self, job: Job[Any], root: Root, keys: list[str] | None = None) -> None:
        self._job = job
        self._root = root
        self._keys = keys
        self._manifests: dict[int, Manifest] = {}
        self.nbytes = 0
        self.damaged: set[str] = set()  # the names of the full copies and deltas that could not be read

    async def manifests(self, numbers: Sequence[int], *, skip_damaged: bool = False) -> list[Manifest]:
        for start in range(0, len(numbers), _FILES_AT_ONCE):
            wanted = [number for number in numbers[start : start + _FILES_AT_ONCE] if number not in self._manifests]
            for number, answer in [(each, submit(self._root.pool, self._root.read, each)) for each in wanted]:
                await self._job.until(answer)
                try:
                    self._manifests[number] = answer.result()
                except DAMAGE as error:
                    if not skip_damaged or isinstance(error, NewerFormat):
                        raise
        return [self._manifests[number] for number in numbers if number in self._manifests]

    async def _open(self, name: str, version: Manifest) -> Catalog:
        catalog = await LoadSource(self._root.location.child(name)).open(self._job)
        tables = [file.table for file in catalog.files]
        is_own = bool(tables) and all(
            each.checksums and each.metadata.get(manifest.ID_KEY) == version.id for each in tables
        )
        if is_own and name == version.full_name:  # without its index, a folder may lack shards and still open
            is_own = sum(sizes_of(catalog.table.shapes, catalog.table.dtypes)) == version.nbytes
        if not is_own:
            async with catalog:
                raise FormatError(f"{catalog.name} is not what version {version.number} was published with")
        self.nbytes += sum(file.source.size for file in catalog.files)
        return catalog

    def _leave_unread(self, nbytes: int) -> None:
        self.nbytes -= nbytes
        self._job.total_bytes -= nbytes

    async def can_open_full_copy(self, version: Manifest) -> bool:
        """Check its headers and the sizes of its files, but not its tensors."""
        try:
            async with await self._open(version.full_name, version):
                return True
        except NewerFormat:
            raise
        except DAMAGE:
            return False

    async def full_copy(self, version: Manifest) -> tuple[State, Regions]:
        """Read it into new host memory. The rows that are not followed have no memory, and must not be used."""
        try:
            return await self._read_full_copy(version)
        except DAMAGE:
            self.damaged.add(version.full_name)
            raise

    async def _read_full_copy(self, version: Manifest) -> tuple[State, Regions]:
        async with await self._open(version.full_name, version) as catalog:
            table = catalog.table
            sizes = sizes_of(table.shapes, table.dtypes)
            rows = self._followed_rows(table, f"version {version.number} in {self._root.name}")
            self._leave_unread(version.nbytes - table.nbytes_of(rows))
            weights = _host_memory(table, sizes, rows)
            pipeline = Pipeline(self._job)
            has_digest = len(rows) == len(sizes)
            await read_rows(pipeline, catalog, rows, weights.take(rows), verify=not has_digest)
        segments = Segments(sizes, version.segment_bytes)
        chosen = [segment for row in rows for segment in segments.of_row(row)]
        hashes = np.zeros(len(segments), np.uint64)
        hashes[chosen] = await hash_segments(pipeline, weights, segments, chosen)
        if has_digest and delta.digest_of(hashes) != version.weights:
            raise ChecksumError(f"{catalog.name} is damaged: it does not match the digest in its manifest")
        return State(version, table, frozenset(rows), segments, hashes, table.tree, catalog.ties), weights

    def _followed_rows(self, table: Table, what: str) -> list[int]:
        if self._keys is None:
            return list(range(len(table.names)))
        try:
            rows, _ = Selection(self._keys, None).choose(table.names, table.skeleton, what)
        except MismatchError as error:  # a later delta may add a plain value, so `check_keys` decides
            keys = [key for key in self._keys if key not in error.missing]
            rows, _ = Selection(keys, None).choose(table.names, table.skeleton, what)
        return list(rows.values())

    def check_keys(self, target: State) -> None:
        """Raise MismatchError if a key matches nothing in this version."""
        if self._keys is not None:
            table = replace(target.table, tree=target.skeleton)
            what = f"version {target.manifest.number} in {self._root.name}"
            Selection(self._keys, None).choose(table.names, table.skeleton, what)

    async def deltas(self, state: State, chain: Sequence[Manifest]) -> tuple[State, dict[int, list[Edit]]]:
        """Read the deltas that lead on from `state`. Gives where they lead, and each segment's edits, oldest first."""
        files: dict[int, _Delta] = {}
        errors: dict[int, Exception] = {}

        async def read(version: Manifest) -> None:
            try:
                files[version.number] = await self._read_delta(state, version)
            except DAMAGE as error:  # the others are read too, so that the first damage is the one reported
                self.damaged.add(version.delta_name)
                errors[version.number] = error

        await Pipeline(self._job).run(map(read, chain), _FILES_AT_ONCE)
        if errors:
            raise errors.pop(min(errors))
        hashes = state.hashes.copy()
        skeleton = state.skeleton
        edits: defaultdict[int, list[Edit]] = defaultdict(list)
        for version in chain:
            name, changes, data, tree = files[version.number]
            for change in changes:
                edits[change.segment].append(Edit(change, data[change.offset : change.offset + change.nbytes], name))
                hashes[change.segment] = change.hash
            if state.follows_all and delta.digest_of(hashes) != version.weights:
                self.damaged.add(version.delta_name)
                raise ChecksumError(f"{name} does not lead to the weights that its manifest describes")
            if tree is not None:
                skeleton = (_skeleton(tree, state.table, name),)
        return replace(state, manifest=chain[-1], hashes=hashes, skeleton=skeleton), edits

    async def _read_delta(self, state: State, version: Manifest) -> _Delta:
        pipeline = Pipeline(self._job)
        async with await self._open(version.delta_name, version) as catalog:
            table = catalog.table
            delta.check_table(table, catalog.name)
            index = np.empty(table.shapes[0], np.uint64)
            # Only the pages that are filled take memory, and no lane's heap keeps them afterwards.
            (size,) = table.shapes[1]
            data = np.frombuffer(map_pages(size, internal=False)[1], np.uint8, size)
            targets = Regions.of([region_of_array(index), region_of_array(data)])
            rows = range(2 if state.follows_all else 1)
            await read_rows(pipeline, catalog, rows, targets.take(rows), verify=True)
            widths = [dtype.itemsize for dtype in state.table.dtypes]
            changes = delta.checked_changes(index, len(data), state.segments, widths, catalog.name)
            if not state.follows_all:
                changes = [change for change in changes if state.segments.rows[change.segment] in state.followed]
                await self._read_changes(pipeline, catalog, changes, data)
        return _Delta(catalog.name, changes, data, table.metadata.get(delta.TREE_KEY))

    async def _read_changes(self, pipeline: Pipeline, catalog: Catalog, changes: list[Change], data: Bits) -> None:
        """Fill the parts of a delta's `data` that these changes point to."""
        parts = sorted({(change.offset, change.nbytes) for change in changes})  # tied tensors share theirs
        views = {row: Layout((nbytes,), (1,), offset) for row, (offset, nbytes) in enumerate(parts)}
        targets = Regions.of(region_of_array(data[offset : offset + nbytes]) for offset, nbytes in parts)
        self._leave_unread(len(data) - targets.nbytes)
        stored = catalog.subset([1] * len(parts)).with_views(views)
        await read_rows(pipeline, stored, range(len(parts)), targets, verify=True)


def _host_memory(table: Table, sizes: list[int], rows: list[int]) -> Regions:
    """A region for each row of `table`, with memory behind those in `rows`."""
    room = [0] * len(sizes)
    for row in rows:
        room[row] = round_up(sizes[row], HOST_ALIGNMENT)
    *offsets, end = accumulate(room, initial=0)
    address, mapping = map_pages(end, internal=False)
    addresses = [address + offset for offset in offsets]
    return Regions([CPU] * len(sizes), addresses, table.shapes, table.dtypes, sizes, [mapping] * len(sizes))


def _skeleton(text: str, table: Table, what: str) -> Skeleton:
    description = parse_json(text, f"the tree in {what}", too_deep="is nested too deeply", invalid="is not JSON: {}")
    return skeleton_of(description, {name: row for row, name in enumerate(table.names)}, what)
