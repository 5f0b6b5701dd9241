"""Fix, on the caller's thread, what a tree is at the call: its containers, its arrays' memory and their streams.

The tree is flattened, and each stretch of arrays of one framework is described as regions, in columns where the
framework can do that. The current stream of each framework on each device is noted, for the job to follow. A job that
reads the arrays then calls `take`, and one that writes them `watch`.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from copy import copy
from itertools import compress, pairwise, repeat, starmap
from operator import and_, ge, is_not
from typing import Any

from asynctensor._devices.place import PINNED, Place
from asynctensor._engine.region import Region
from asynctensor._engine.regions import Regions, distinct, is_uniform, pick
from asynctensor._engine.sources.arrays import Arrays, Group
from asynctensor._engine.sources.base import MOVED, Sources
from asynctensor._engine.sources.choice import MOST_COPIED_BYTES, UNTIL_RELEASED, take_in_two, take_sources
from asynctensor._engine.streams import CallerStreams
from asynctensor._errors import AsyncTensorError
from asynctensor._interop import optimizer_steps  # noqa: F401
from asynctensor._interop.frameworks.base import FindMoved, Framework
from asynctensor._interop.frameworks.registry import ARRAY_TYPES, JAX, TORCH, framework_of, frameworks_of, is_array
from asynctensor._runtime import tracing
from asynctensor._runtime.job import Job
from asynctensor._runtime.settings import KIB
from asynctensor._trees.openers import open_composite
from asynctensor._trees.walk import Branch, Flat, Opens, Slot, flatten
from asynctensor._types import Array, Skeleton, Tree
from asynctensor.layout._lod import Lod

_FEWEST_IN_COLUMNS = 4  # fewer arrays are described quicker one by one
# What a large transfer copies at its call. Arbitrary, and several times what a deep ResNet needs.
_LONGEST_VECTOR_BYTES, _MOST_VECTORS = 64 * KIB, 4096


def label(name: str) -> str:
    return repr(name) if name else "the array"


def alike(*columns: Sequence[object]) -> list[slice]:
    """The stretches of rows in which each column has one value, so that they can be handled in one call."""
    count = len(columns[0])
    if count < 2:
        return [slice(0, 1)] if count else []
    changes: set[int] = set()
    for column in columns:
        if not is_uniform(column):
            changes.update(compress(range(1, count), map(is_not, column, column[1:])))
    if not changes:
        return [slice(0, count)]
    return list(starmap(slice, pairwise([0, *sorted(changes), count])))


class Captured(Arrays):
    """Columns with a row per array, in the order of the skeleton's slots."""

    sources: Sources  # once they have been taken

    def __init__(self, flat: Flat, streams: CallerStreams) -> None:
        self.skeleton, self.names, self.leaves = flat
        self.frameworks = frameworks_of(self.leaves)
        super().__init__(Regions(), streams)
        self.lods: list[Lod | None] = []
        self.places: list[Place] = []  # each of them once
        self._stretches = [(self.frameworks[rows.start], rows) for rows in alike(self.frameworks)]
        self._finders: list[tuple[int, FindMoved]] = []  # each with its first row
        for framework, rows in self._stretches:
            arrays = self.leaves[rows]
            regions = _describe_all(framework, arrays, self.names[rows])
            if (find := framework.find_moved(arrays, regions)) is not None:
                self._finders.append((rows.start, find))
            if len(self._stretches) == 1:
                self.regions = regions
            else:
                self.regions += regions
            self.lods += framework.lod_all(self.leaves[rows])
            for place in distinct(regions.places):
                follow(streams, place, framework)
                if place not in self.places:
                    self.places.append(place)
        if PINNED in self.places:
            streams.add(PINNED)
        self._described = tracing.now()

    def ties(self) -> dict[int, int]:
        """For each row that is the same tensor as an earlier one, the first such row. Ask before `take`."""
        return self.regions.ties(lambda row: (self._memory_of(row), self.frameworks[row], self.lods[row]))

    def _memory_of(self, row: int) -> int:
        """Its address, or for an array that is still being computed and has none yet, its id."""
        return self.regions.addresses[row] or id(self.leaves[row])

    def rows_bound_to_host(self) -> list[int]:
        """PyTorch requires the `batch_sizes` of a `PackedSequence` on the CPU."""
        return [int(child) for branch in _packed(self.skeleton) if type(child := branch.children[1]) is Slot]

    def check_unique_names(self) -> None:
        if len(set(self.names)) < len(self.names):
            name = next(name for name, count in Counter(self.names).items() if count > 1)
            raise ValueError(
                f"two leaves would both be named {name!r}, as a name is a path joined with dots; rename one"
            )

    def take(self, advice: str = UNTIL_RELEASED, *, stay_on_device: bool = True, is_awaited: bool = False) -> Sources:
        """For a job that reads them: see `take_sources`. From now on, `regions` are what that job is to read.

        A call `is_awaited` if the caller waits for the reading before it trains on.
        """
        vectors = set() if is_awaited else self._short_vectors()
        self.sources = take_sources(copy(self), advice, stay_on_device=stay_on_device, also_copied=vectors)
        self.regions = self.sources.regions
        return self.sources

    def take_in_two(self, advice: str, deferred: Collection[int], deferred_advice: str) -> Sources | None:
        """`take` by `take_in_two`, whose second result this gives."""
        self.sources, early = take_in_two(copy(self), advice, deferred, deferred_advice)
        self.regions = self.sources.regions
        return early

    def _short_vectors(self) -> set[int]:
        """The rows that may be a model's buffers, such as BatchNorm's statistics, unless they are too many to copy.

        A forward pass changes those, and cannot be made to wait as an optimizer's step can.
        """
        regions = self.regions
        vectors: set[int] = set()
        nbytes = 0
        for framework, stretch in self._stretches:
            if framework is TORCH:
                sizes = regions.sizes[stretch]
                is_chosen = [len(shape) <= 1 for shape in regions.shapes[stretch]]
                if max(sizes) > _LONGEST_VECTOR_BYTES:
                    is_chosen = list(map(and_, is_chosen, map(ge, repeat(_LONGEST_VECTOR_BYTES), sizes)))
                nbytes += sum(compress(sizes, is_chosen))
                if nbytes > MOST_COPIED_BYTES:
                    return set()
                vectors.update(compress(range(stretch.start, stretch.stop), is_chosen))
        return vectors if len(vectors) <= _MOST_VECTORS else set()

    def groups(self) -> list[Group]:
        """Without JAX's arrays, which cannot change."""
        groups: dict[tuple[Place, Framework], list[Group]] = {}
        for framework, stretch in self._stretches:
            if framework is JAX:
                continue
            for group in self.groups_of(range(stretch.start, stretch.stop), framework.name):
                groups.setdefault((group.place, framework), []).append(group)
        return list(map(_joined, groups.values()))

    @property
    def exported(self) -> list[Region]:
        """JAX's arrays on a GPU. No stream of ours can hold back their next use, and none can be donated while held."""
        return self._exported_in(self.regions)

    def _exported_in(self, regions: Regions) -> list[Region]:
        rows = regions.irregular.items()
        return [region for row, region in rows if self.frameworks[row] is JAX and not region.place.is_host]

    def after_reading(self, regions: Regions) -> None:
        for region in self._exported_in(regions):
            region.owner = None

    def label(self, row: int) -> str:
        return label(self.names[row])

    def versions(self) -> list[int | None]:
        versions: list[int | None] = []
        for framework, rows in self._stretches:
            versions += framework.version_all(self.leaves[rows])
        return versions

    def owns_version(self, row: int) -> bool:
        return self.frameworks[row].owns_version(self.leaves[row], self.regions.sizes[row])

    def is_untouched(self, row: int) -> bool:
        return self.frameworks[row] is TORCH and TORCH.is_untouched(self.leaves[row])

    def moved_row(self) -> int | None:
        for first, find in self._finders:
            if (row := find()) is not None:
                return first + row
        return None

    def moved_among(self, rows: Sequence[int]) -> int | None:
        for stretch in alike(pick(self.frameworks, rows)):
            own = rows[stretch]
            find = self.frameworks[own[0]].find_moved(pick(self.leaves, own), self.regions.take(own))
            if find is not None and (position := find()) is not None:
                return own[position]
        return None

    def watch(self, job: Job[Any]) -> None:
        """For destinations, before the launch: have `job` fail if their memory moves while it is using them."""
        if self._finders:
            job.watch.add(self._check_unmoved, len(self.leaves), since=self._described, is_source=False)

    def _check_unmoved(self) -> None:
        if (row := self.moved_row()) is not None:
            raise AsyncTensorError(f"{self.label(row)} {MOVED}")

    def will_write(self, rows: Sequence[int]) -> None:
        pending = {row: region.resolve for row, region in self.regions.irregular.items() if region.resolve}
        if pending:
            for row in filter(pending.__contains__, rows):
                pending[row]()  # an earlier reload, which has ended: if it failed, this write would be lost
        frameworks = pick(self.frameworks, rows)
        leaves = pick(self.leaves, rows)
        for stretch in alike(frameworks):
            frameworks[stretch.start].will_write_all(leaves[stretch])


def _joined(groups: list[Group]) -> Group:
    if len(groups) == 1:
        return groups[0]
    return groups[0]._replace(rows=[row for group in groups for row in group.rows])


def _packed(node: Skeleton) -> Iterator[Branch]:
    if type(node) is Branch:
        if node.type_name == "PackedSequence":
            yield node
        if Branch in map(type, node.children):
            for child in node.children:
                yield from _packed(child)


def _describe_all(framework: Framework, arrays: list[Array], names: list[str]) -> Regions:
    found = framework.describe_all(arrays) if len(arrays) >= _FEWEST_IN_COLUMNS else None
    if found is None:
        return Regions.of(map(describe, repeat(framework), arrays, names))
    regions, unusual = found
    for row in sorted(unusual):
        regions[row] = describe(framework, arrays[row], names[row])
    return regions


def capture(
    tree: Tree, streams: CallerStreams, *, keep_types: bool = False, opens: Opens = Opens.CONTAINERS
) -> Captured:
    return Captured(flatten(tree, is_array, keep_types=keep_types, array_types=ARRAY_TYPES, opens=opens), streams)


def capture_movable(tree: Tree, streams: CallerStreams) -> Captured:
    """Arrays of a kind that no transfer can move, such as one of objects, stay in the skeleton like plain values."""
    with suppress(TypeError):
        return capture(tree, streams, keep_types=True, opens=Opens.STATES)
    return Captured(flatten(tree, _is_movable, keep_types=True, opens=Opens.STATES), streams)


def _is_movable(node: object) -> bool:
    framework = framework_of(node)
    if framework is None:
        return False
    try:
        if (composite := open_composite(node)) is not None:
            arrays = flatten(composite.parts, is_array).leaves
            return all(map(_is_movable, arrays))
        return bool(describe(framework, node, ""))
    except TypeError:
        return False


def describe(framework: Framework, array: Array, name: str) -> Region:
    try:
        return framework.describe(array)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        message = f"{label(name)} cannot be used: {error}"
        raise (type(error) if isinstance(error, AsyncTensorError) else kind)(message) from None


def follow(streams: CallerStreams, place: Place, framework: Framework) -> None:
    """Note the stream that `framework` is using on `place`. Each has a current stream of its own."""
    if not place.is_host and (place, framework.name) not in streams:
        streams.add(place, framework.name, framework.current_streams(place))
