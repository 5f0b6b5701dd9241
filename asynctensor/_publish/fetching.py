"""Choose the cheaper way to a version, and follow it.

There are two ways: the deltas since the subscriber's own version, or the last full copy and the deltas after it. The
first is taken if it is whole and smaller. It gives patches, which `apply` checks against the caller's weights. The
second gives a private copy on the host, into which the deltas are folded as they arrive. If retention removes a file
that the chosen way needs, the fetch starts again from a new listing.
"""

import errno
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.regions import Regions, pick, split_rows
from asynctensor._errors import ChecksumError, FormatError, NewerFormat
from asynctensor._formats.published.manifest import Manifest
from asynctensor._publish.downloading import DAMAGE, Download, State
from asynctensor._publish.patching import Differs, Edit, Patch, fold
from asynctensor._publish.root import Root
from asynctensor._publish.watching import ask, fetchable_versions, wait_for_version
from asynctensor._runtime.job import Job
from asynctensor._runtime.threads import logger
from asynctensor._stores.descriptors import FileSlot

_FOLDS = 4  # the deltas that are held at once are about this many times smaller than the weights, or are only one


@dataclass(frozen=True)
class Fetched:
    """The way to `target`: its `weights` on the host, or else the `patches` that lead there from `base`."""

    base: State | None
    target: State
    nbytes: int
    weights: Regions | None
    patches: dict[int, Patch]


async def fetch(
    job: Job[Any], root: Root, keys: list[str] | None, state: State | None, known: Manifest | None, wanted: int | None
) -> Fetched:
    """Fetch the `wanted` version, or else the newest, once that is newer than the `known` one."""
    least = wanted
    if least is None:
        least = 1 if known is None else known.number + 1
    while True:
        versions = await wait_for_version(job, root, least, known)
        number = wanted or versions[-1]
        download = Download(job, root, keys)
        attempt = _Attempt(job, root, download, versions, number)
        try:
            async with FileSlot(job, needed=root.location.is_local):
                return await attempt.run(state)
        except NewerFormat:
            raise
        except DAMAGE as error:
            kind: type[FormatError] = FormatError
            problem = f"version {number} in {root.name} needs a file that is missing ({error})"
            if isinstance(error, FormatError):
                kind = type(error)
                problem = str(error)
        now = await ask(job, root, root.versions)
        if wanted is not None and wanted not in now:
            if state is not None and state.manifest.number == wanted:  # a pin outlasts retention
                return Fetched(state, state, 0, None, {})
            problem = f"Version {wanted} is no longer kept; {await _advice(job, root, download)}"
            raise FileNotFoundError(errno.ENOENT, problem, root.name)
        is_overtaken = attempt.oldest not in now and (attempt.oldest in versions or now[-1:] > versions[-1:])
        if not is_overtaken:  # by retention, which may also have overtaken the listing
            raise kind(f"{problem}; {await _advice(job, root, download)}")


async def _advice(job: Job[Any], root: Root, download: Download) -> str:
    versions = await fetchable_versions(job, root, download.damaged)
    if not versions:
        return "no version can be fetched"
    return f"the newest version that can be fetched is {versions[-1]}"


class _Attempt:
    """To reach version `number` in a root that was listed with `versions`."""

    def __init__(self, job: Job[Any], root: Root, download: Download, versions: list[int], number: int) -> None:
        self._job = job
        self._root = root
        self._download = download
        self._versions = versions
        self._number = number
        self.oldest = number  # of the versions that its present way needs
        job.done_bytes = 0

    async def run(self, state: State | None) -> Fetched:
        (target,) = await self._chain(self._number)
        full = target.last_full
        if state is None:
            return await self._from_full_copy(None, full)
        if state.manifest == target:
            return Fetched(state, state, 0, None, {})
        first = state.manifest.number + 1
        if first <= target.number and (first > full or first in self._versions):
            try:
                chain = await self._chain(first)
                if _leads_on(state, chain) and _is_cheaper(chain, full):
                    return await self._by_deltas(state, chain)
            except DAMAGE as error:
                if first > full or isinstance(error, NewerFormat):
                    raise
                logger.warning("the deltas in %s cannot be read, so a full copy is: %s", self._root.name, str(error))
        return await self._from_full_copy(state, full)

    async def _chain(self, first: int) -> list[Manifest]:
        """The manifests from `first` to the target. A listing beside a publisher may have missed some."""
        self.oldest = first
        return await self._download.manifests(range(first, self._number + 1))

    async def _by_deltas(self, state: State, chain: list[Manifest]) -> Fetched:
        self._job.total_bytes = sum(each.delta_bytes for each in chain)
        target, edits = await self._download.deltas(state, chain)
        return Fetched(state, target, self._download.nbytes, None, await self._decode(state, edits))

    async def _from_full_copy(self, state: State | None, full: int) -> Fetched:
        chain, target, weights = await self._read_full_copy(full)
        deltas = chain[1:]
        for group in split_rows([each.delta_bytes for each in deltas], chain[0].nbytes // _FOLDS):
            if group:
                target = await self._fold(target, weights, pick(deltas, group))
        self._download.check_keys(target)
        return Fetched(state, target, self._download.nbytes, weights, {})

    async def _read_full_copy(self, full: int) -> tuple[list[Manifest], State, Regions]:
        """Read that of version `full`, or if it is damaged an earlier one. Gives the chain that starts there too."""
        while True:
            chain = await self._chain(full)
            for before, after in pairwise(chain):
                if after.base != before.id:
                    raise FormatError(
                        f"version {after.number} in {self._root.name} does not follow from version {before.number}; "
                        "one of them belongs to another root"
                    )
            self._job.done_bytes = 0
            self._job.total_bytes = chain[0].nbytes + sum(each.delta_bytes for each in chain[1:])
            try:
                return chain, *await self._download.full_copy(chain[0])
            except DAMAGE as error:
                if chain[0].base is None or full - 1 not in self._versions or isinstance(error, NewerFormat):
                    raise
                logger.warning("a full copy in %s cannot be read, so an earlier is: %s", self._root.name, str(error))
            full = (await self._chain(full - 1))[0].last_full

    async def _fold(self, state: State, weights: Regions, chain: list[Manifest]) -> State:
        """Read these deltas into `weights`. Their memory is free again when this returns."""
        target, edits = await self._download.deltas(state, chain)
        try:
            await fold(Pipeline(self._job), weights, state.segments, edits)
        except Differs:
            self._download.damaged.update(each.delta_name for each in chain)
            raise ChecksumError(
                f"the deltas in {self._root.name} do not give the weights of version {target.manifest.number}"
            ) from None
        return target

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
