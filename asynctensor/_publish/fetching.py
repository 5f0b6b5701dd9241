"""Wait for a version, choose the cheaper way to it, and download and verify that way's files.

There are two ways to the newest version: the deltas since the subscriber's own, or the last full copy and the deltas
after it. The first is taken if it is whole and smaller. It gives patches, which `apply` checks against the caller's
weights. The second gives a private copy on the host, already patched. If retention removes a file that the chosen way
needs, the fetch starts again from a new listing.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np

from asynctensor._devices.host import HOST_ALIGNMENT
from asynctensor._devices.memory import map_pages
from asynctensor._devices.place import CPU
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.region import region_of_array
from asynctensor._engine.regions import Regions, pick, sizes_of, split_rows
from asynctensor._errors import ChecksumError, FormatError, NewerFormat
from asynctensor._formats.limits import parse_json
from asynctensor._formats.published import delta, manifest
from asynctensor._formats.published.delta import Bits, Hashes, Segments
from asynctensor._formats.published.manifest import Manifest
from asynctensor._formats.table import Table
from asynctensor._io.read.rows import read_rows
from asynctensor._io.sources.catalog import Catalog
from asynctensor._io.sources.discover import LoadSource
from asynctensor._publish.patching import Differs, Edit, Patch, Patcher, hash_segments
from asynctensor._publish.root import Root
from asynctensor._runtime.job import Job, blocks_until
from asynctensor._runtime.settings import round_up
from asynctensor._runtime.tasks import call, submit
from asynctensor._runtime.threads import logger, unbounded
from asynctensor._stores.descriptors import FileSlot
from asynctensor._trees.describe import skeleton_of
from asynctensor._types import Skeleton

T = TypeVar("T")

_FILES_AT_ONCE = 8
# The pause between two listings is a share of the wait so far, so it adds little to the time from step to step.
_PAUSE_SHARE = 1 / 20
_SHORTEST_PAUSE = 0.01
_LONGEST_LOCAL_PAUSE, _LONGEST_REMOTE_PAUSE = 0.1, 1.0  # an object store charges for each listing
_DAMAGE = (FormatError, FileNotFoundError)


@dataclass(frozen=True)
class State:
    """All that a subscriber knows of a version, which is everything but its values."""

    manifest: Manifest
    table: Table  # of the full copy that it descends from
    segments: Segments
    hashes: Hashes
    skeleton: tuple[Skeleton] | None  # None for a plain dict of the names
    ties: dict[int, int]  # as in the full copy's catalog; a change of them brings a new full copy


@dataclass(frozen=True)
class Fetched:
    """The way to `target`: its `weights` on the host, or else the `patches` that lead there from `base`."""

    base: State | None
    target: State
    nbytes: int
    weights: Regions | None
    patches: dict[int, Patch]


class RootReplaced(FormatError):
    """The root has fewer versions than a subscriber has had from it."""


async def fetch(job: Job[Any], root: Root, state: State | None, newer_than: int) -> Fetched:
    while True:
        versions = await _wait_for_version(job, root, newer_than)
        attempt = _Attempt(job, root, versions)
        try:
            async with FileSlot(job, needed=root.location.is_local):
                return await attempt.run(state)
        except _DAMAGE as error:
            now = await _ask(job, root, root.versions)
            if attempt.oldest not in now and (attempt.oldest in versions or now[-1:] > versions[-1:]):
                continue  # retention has overtaken it, or the listing
            if isinstance(error, FormatError):
                raise
            raise FormatError(f"version {versions[-1]} in {root.name} needs a file that is missing ({error})") from None


async def _ask(job: Job[Any], root: Root, function: Callable[[], T]) -> T:
    """A cancellation does not wait for a silent server."""
    await job.until(answer := submit(root.pool, function))
    return answer.result()


async def _wait_for_version(job: Job[Any], root: Root, newer_than: int) -> list[int]:
    began = time.monotonic()
    was_behind = False
    longest = _LONGEST_LOCAL_PAUSE if root.location.is_local else _LONGEST_REMOTE_PAUSE
    while True:
        versions = await _ask(job, root, root.versions)
        if versions and versions[-1] > newer_than:
            return versions
        is_behind = bool(versions) and versions[-1] < newer_than
        if is_behind and was_behind:  # one listing beside a publisher may miss the newest file
            raise RootReplaced(
                f"the newest version in {root.name} is {versions[-1]}, but a later one came from there before, so the "
                "root has been replaced; the next fetch starts from its full copy"
            )
        was_behind = is_behind
        pause = min(max((time.monotonic() - began) * _PAUSE_SHARE, _SHORTEST_PAUSE), longest)
        await call(unbounded, blocks_until, job.cancellation, pause)
        job.check()


class _Attempt:
    """To reach the newest of `versions`."""

    def __init__(self, job: Job[Any], root: Root, versions: list[int]) -> None:
        self._job = job
        self._root = root
        self._versions = versions
        self._manifests: dict[int, Manifest] = {}
        self._nbytes = 0
        self.oldest = versions[-1]  # of the versions that its present way needs
        job.done_bytes = 0

    async def run(self, state: State | None) -> Fetched:
        (newest,) = await self._chain(self._versions[-1])
        full = newest.last_full
        if state is not None and ((first := state.manifest.number + 1) > full or first in self._versions):
            try:
                chain = await self._chain(first)
                if _leads_on(state, chain) and _is_cheaper(chain, full):
                    self._job.total_bytes = sum(each.delta_bytes for each in chain)
                    target, patches = await self._read_deltas(state, chain)
                    return Fetched(state, target, self._nbytes, None, patches)
            except _DAMAGE as error:
                if first > full or isinstance(error, NewerFormat):
                    raise
                logger.warning("the deltas in %s cannot be read, so a full copy is: %s", self._root.name, error)
        return await self._from_full_copy(state, await self._chain(full))

    async def _chain(self, first: int) -> list[Manifest]:
        """The manifests from `first` to the newest. A listing beside a publisher may have missed some."""
        self.oldest = first
        numbers = range(first, self._versions[-1] + 1)
        for start in range(0, len(numbers), _FILES_AT_ONCE):
            wanted = [number for number in numbers[start : start + _FILES_AT_ONCE] if number not in self._manifests]
            for number, answer in [(each, submit(self._root.pool, self._root.read, each)) for each in wanted]:
                await self._job.until(answer)
                self._manifests[number] = answer.result()
        return [self._manifests[number] for number in numbers]

    async def _from_full_copy(self, state: State | None, chain: list[Manifest]) -> Fetched:
        for before, after in pairwise(chain):
            if after.base != before.id:
                raise FormatError(
                    f"version {after.number} in {self._root.name} does not follow from version {before.number}; "
                    "one of them belongs to another root"
                )
        self._job.done_bytes = 0
        self._job.total_bytes = chain[0].nbytes + sum(each.delta_bytes for each in chain[1:])
        full, weights = await self._read_full_copy(chain[0])
        target, patches = await self._read_deltas(full, chain[1:])
        pipeline = Pipeline(self._job)
        chosen = sorted(patches)
        try:
            await Patcher(weights, full.segments, full.hashes, patches, ()).patch_in_one_pass(pipeline)
            if (await hash_segments(pipeline, weights, full.segments, chosen) != target.hashes[chosen]).any():
                raise Differs
        except Differs:
            raise ChecksumError(
                f"the deltas in {self._root.name} do not give the weights of version {target.manifest.number}"
            ) from None
        return Fetched(state, target, self._nbytes, weights, {})

    async def _open(self, name: str, version: Manifest) -> Catalog:
        catalog = await LoadSource(self._root.location.child(name)).open(self._job)
        tables = [file.table for file in catalog.files]
        if not tables or any(not each.checksums or each.metadata.get(manifest.ID_KEY) != version.id for each in tables):
            async with catalog:
                raise FormatError(f"{catalog.name} is not what version {version.number} was published with")
        self._nbytes += sum(file.source.size for file in catalog.files)
        return catalog

    async def _read_full_copy(self, version: Manifest) -> tuple[State, Regions]:
        async with await self._open(version.full_name, version) as catalog:
            table = catalog.table
            count = len(catalog.table.names)
            sizes = sizes_of(table.shapes, table.dtypes)
            *offsets, end = accumulate((round_up(size, HOST_ALIGNMENT) for size in sizes), initial=0)
            address, mapping = map_pages(end, internal=False)
            addresses = [address + offset for offset in offsets]
            weights = Regions([CPU] * count, addresses, table.shapes, table.dtypes, sizes, [mapping] * count)
            pipeline = Pipeline(self._job)
            await read_rows(pipeline, catalog, range(count), weights, verify=False)  # the digest covers every byte
        segments = Segments(sizes, version.segment_bytes)
        hashes = await hash_segments(pipeline, weights, segments, range(len(segments)))
        if delta.digest_of(hashes) != version.weights:
            raise ChecksumError(f"{catalog.name} is damaged: it does not match the digest in its manifest")
        return State(version, table, segments, hashes, table.tree, catalog.ties), weights

    async def _read_delta(self, pipeline: Pipeline, version: Manifest) -> tuple[str, Hashes, Bits, str | None]:
        """Its name, index, data and description of the tree."""
        async with await self._open(version.delta_name, version) as catalog:
            table = catalog.table
            delta.check_table(table, catalog.name)
            index = np.empty(table.shapes[0], np.uint64)
            data = np.empty(table.shapes[1], np.uint8)
            targets = Regions.of([region_of_array(index), region_of_array(data)])
            await read_rows(pipeline, catalog, range(2), targets, verify=True)
        return catalog.name, index, data, table.metadata.get(delta.TREE_KEY)

    async def _read_deltas(self, state: State, chain: Sequence[Manifest]) -> tuple[State, dict[int, Patch]]:
        files: dict[int, tuple[str, Hashes, Bits, str | None]] = {}

        async def read(version: Manifest) -> None:
            files[version.number] = await self._read_delta(Pipeline(self._job), version)

        await Pipeline(self._job).run(map(read, chain), _FILES_AT_ONCE)
        table = state.table
        segments = state.segments
        hashes = state.hashes.copy()
        skeleton = state.skeleton
        widths = [dtype.itemsize for dtype in table.dtypes]
        edits: defaultdict[int, list[Edit]] = defaultdict(list)
        for version in chain:
            name, index, data, tree = files[version.number]
            for change in delta.checked_changes(index, len(data), segments, widths, name):
                edits[change.segment].append(Edit(change, data[change.offset : change.offset + change.nbytes], name))
                hashes[change.segment] = change.hash
            if delta.digest_of(hashes) != version.weights:
                raise ChecksumError(f"{name} does not lead to the weights that its manifest describes")
            if tree is not None:
                skeleton = (_skeleton(tree, table, name),)
        target = replace(state, manifest=chain[-1] if chain else state.manifest, hashes=hashes, skeleton=skeleton)
        return target, await self._decode(state, edits)

    async def _decode(self, state: State, edits: dict[int, list[Edit]]) -> dict[int, Patch]:
        segments = state.segments
        patches = {}
        firsts: dict[object, int] = {}  # tied tensors have the same edits, which are decoded once
        twins: dict[int, int] = {}
        for segment, own in edits.items():
            shape = (state.table.dtypes[segments.rows[segment]], segments.starts[segment], segments.sizes[segment])
            twins[segment] = firsts.setdefault((shape, *((edit.file, edit.change[1:]) for edit in own)), segment)
        chosen = list(firsts.values())

        async def decode(group: list[int]) -> None:
            for segment in pick(chosen, group):
                bits = state.table.dtypes[segments.rows[segment]].bits
                start = segments.starts[segment] // bits.itemsize
                size = segments.sizes[segment] // bits.itemsize
                patches[segment] = Patch(edits[segment], bits, start, size)

        pipeline = Pipeline(
            Job(self._job.label, kind=self._job.kind, total_bytes=state.manifest.nbytes)
        )  # a small delta is much work too
        self._job.cancellation.add_callback(pipeline.job.cancel)
        await pipeline.run(map(decode, split_rows(pick(segments.sizes, chosen), 4 * pipeline.piece_bytes)))
        return {segment: patches[first] for segment, first in twins.items()}


def _leads_on(state: State, chain: list[Manifest]) -> bool:
    return all(after.base == before.id for before, after in pairwise([state.manifest, *chain]))


def _is_cheaper(chain: list[Manifest], full: int) -> bool:
    """Than the full copy of version `full`. The deltas after that are needed either way."""
    replaced = [each for each in chain if each.number <= full]
    return not replaced or sum(each.delta_bytes for each in replaced) < replaced[-1].nbytes


def _skeleton(text: str, table: Table, what: str) -> Skeleton:
    description = parse_json(text, f"the tree in {what}", too_deep="is nested too deeply", invalid="is not JSON: {}")
    return skeleton_of(description, {name: row for row, name in enumerate(table.names)}, what)
