"""A tree on its way out: what is to be stored for each array, fixed and checked at the call.

A payload is a skeleton and two tables with a row for each array: `entries`, which a header is made of, and `regions`,
where the values are. Dim orders and ties are among the entries, so they survive when a snapshot replaces the regions.
A stored object's arrays are not known at the call. It gets an empty branch, which `complete` fills in the job.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

from asynctensor._devices.channels import Event
from asynctensor._engine.launch import Work, launch
from asynctensor._engine.ordering import PathUse
from asynctensor._engine.pipeline import Countdown, Pipeline
from asynctensor._engine.plans.write import Fetch
from asynctensor._engine.region import Shape
from asynctensor._engine.regions import Regions, sizes_of
from asynctensor._engine.sources.base import Sources
from asynctensor._engine.sources.choice import UNTIL_RELEASED
from asynctensor._engine.streams import CallerStreams
from asynctensor._formats.safetensors.writer import Entries
from asynctensor._formats.table import DEVICE_SUFFIX
from asynctensor._interop.capture import Captured, alike, capture
from asynctensor._interop.results import captured_after_cast, cast_dtype
from asynctensor._io.write.ties import without_ties
from asynctensor._runtime.future import Future
from asynctensor._runtime.job import Completion, Job
from asynctensor._runtime.transfer import Transfer, job_of
from asynctensor._trees.describe import describe_tree
from asynctensor._trees.objects import KEPT, StoredObject
from asynctensor._trees.walk import PLAIN_TYPES, Branch, Opens, Slot, child_name, is_flat, nodes
from asynctensor._types import DTypeLike, Skeleton, Tree
from asynctensor.layout._dtypes import DType

T = TypeVar("T")

_ORDINARY_KEYS = frozenset({str, int})
_ORDINARY_LEAVES = frozenset({Slot, type(None), bool, int, float, str, bytes})


@dataclass
class Payload:
    """An entry has the stored dtype, and its region the one in memory."""

    skeleton: Skeleton
    entries: Entries
    regions: Regions
    fetch: Fetch | None = field(default=None, kw_only=True)
    _tree: tuple[Any] | None = field(default=None, kw_only=True)

    @property
    def nbytes(self) -> int:
        return sum(self.entries.sizes)

    def tree(self) -> Any:
        """The description of the skeleton, made once. Raises TypeError for what a file cannot hold."""
        if self._tree is None:
            self._tree = (describe_tree(self.skeleton),)
        return self._tree[0]

    def description(self) -> tuple[Any] | None:
        """As `tree`, but a plain dict of arrays needs none."""
        return None if is_flat(self.skeleton) else (self.tree(),)

    def with_regions(self, regions: Regions) -> "Payload":
        return Payload(self.skeleton, self.entries, regions, _tree=self._tree)


class ObjectState(NamedTuple):
    """What a stored object gave. `name` is None for one that is the whole tree."""

    name: str | None
    rows: range  # of its arrays in the payload
    kept: list[str]  # the names of those that are as before, and so have no rows
    outline: dict[str, Any]  # with KEPT for every array: what to pass as `previous` once this is stored


class CapturedPayload(Payload):
    """Made and launched on the caller's thread.

    A checkpoint takes the parts of `launch` in its own time: `ask_objects` and `complete`. `advice` is that
    of `take_sources`. Without it nothing is taken: the tree is a copy of ours, or a snapshot takes it in its own way.
    """

    gathered: Countdown  # of the stored bytes; at its end the sources are checked and released

    def __init__(
        self,
        tree: Tree,
        dtype: DTypeLike = None,
        *,
        advice: str | None = UNTIL_RELEASED,
        ties_once: bool = False,
        opens: Opens = Opens.VALUES,
    ) -> None:
        wanted = cast_dtype(dtype)
        streams = CallerStreams()
        self.captured = captured = capture(tree, streams, opens=opens)
        if ties_once and (untied := without_ties(captured)) is not None:
            self.captured = captured = Captured(untied, streams)
        captured.check_unique_names()
        super().__init__(captured.skeleton, _entries(captured, wanted), captured.regions)
        self.streams = streams
        self.object_states: list[ObjectState] = []
        self._objects: list[tuple[str | None, Branch, StoredObject]] = []
        if not _is_ordinary(self.skeleton):
            self._objects = self._set_objects_aside()
            self.description()
        self.events: list[Event] = streams.events()
        self.sources = Sources(captured)
        if advice is not None:
            self.take(advice)
        self._states: list[Completion[dict[str, Any]]] = []

    def take(self, advice: str) -> None:
        """Take the sources, still within the call, of a payload that was made without `advice`."""
        self.sources = self.captured.take(advice, stay_on_device=False)
        self.regions = self.captured.regions

    def _set_objects_aside(self) -> list[tuple[str | None, Branch, StoredObject]]:
        """Each stored object gets an empty branch, to be filled when its state is known."""
        objects: list[tuple[str | None, Branch, StoredObject]] = []

        def replaced(name: str | None, node: Skeleton) -> Any:
            if isinstance(node, (Branch, *PLAIN_TYPES)) or not isinstance(node, StoredObject):
                return node
            objects.append((name, branch := Branch("object", [], [], metadata=node._stored_type), node))
            return branch

        self.skeleton = replaced(None, self.skeleton)
        for name, node in nodes(self.skeleton):
            if type(node) is Branch:
                parent = None if node is self.skeleton else name
                node.children = [
                    replaced(child_name(parent, key), child)
                    for key, child in zip(node.keys, node.children, strict=True)
                ]
        return objects

    @property
    def objects(self) -> dict[str | None, StoredObject]:
        return {name: value for name, _, value in self._objects}

    def launch(
        self,
        job: Job[T],
        work: Work[T],
        path: PathUse | None = None,
        *,
        tracked: bool = True,
        background: bool = False,
        outlives_main: bool = False,
    ) -> Transfer[T]:
        """`work` finds the payload complete. Unless the job is `tracked`, no context waits for it."""
        with job:
            job.total_bytes = self.nbytes
            self.ask_objects(job, {})
            self.sources = self.sources.for_launch()
            return launch(
                job,
                partial(self._run, work),
                reads=self.sources,
                path=path,
                events=self.events,
                places=self.captured.places if tracked else (),
                prepare=self.complete,
                background=background,
                outlives_main=outlives_main,
            )

    def ask_objects(self, job: Job[Any], previous: Mapping[str | None, Future[Mapping[str, Any]]]) -> None:
        """Have each stored object queue its snapshot, at the call. `previous` is by name.

        Before the launch, or a call from another thread could come before the snapshot and yet wait for `job`.
        """
        states = self._states

        def abandon() -> None:  # or an object would wait for ever for its `previous`
            while states:
                states.pop().cancel()
            for future in previous.values():
                future.set({})

        job.on_end(abandon)
        for name, _, value in self._objects:
            states.append(job_of(value._stored_state(previous.get(name))))

    async def _run(self, work: Work[T], pipeline: Pipeline) -> T:
        self.gathered = Countdown(pipeline.job.total_bytes, partial(self.sources.all_read, pipeline))
        return await work(pipeline)

    async def complete(self, job: Job[Any]) -> None:
        """Add the arrays of the stored objects."""
        if self._objects:  # their rows must not be added to the table that is shared with `captured`
            self.regions = self.regions.take(range(len(self.regions)))
        for (name, branch, _), state in zip(self._objects, self._states, strict=True):
            self._add_state(name, branch, await job.follow(state))
        self._states.clear()
        job.total_bytes = self.nbytes

    def _add_state(self, name: str | None, branch: Branch, state: dict[str, Any]) -> None:
        inner = capture(state, CallerStreams())
        self._tree = None
        branch.keys = inner.skeleton.keys
        # A description ignores the numbers of slots.
        branch.children = [Slot(0) if child is KEPT else child for child in inner.skeleton.children]
        entries = _entries(inner, None)
        entries.names = [child_name(name, each) for each in entries.names]
        kept = [child_name(name, key) for key, value in state.items() if value is KEPT]
        others = set(self.entries.names).union(*(each.kept for each in self.object_states))
        if taken := others.intersection([*kept, *entries.names]):
            raise ValueError(f"{name!r} is stored under names such as {taken.pop()!r}, which another leaf has")
        outline = {
            key: KEPT if type(child) is Slot else state[key]
            for key, child in zip(branch.keys, branch.children, strict=True)
        }
        rows = range(len(self.entries), len(self.entries) + len(entries))
        self.object_states.append(ObjectState(name, rows, kept, outline))
        self.entries += entries
        self.regions += inner.regions


def _is_ordinary(node: Skeleton) -> bool:
    """Whether it plainly holds no stored object and nothing that a file cannot. A checkpoint's caller is waiting."""
    if type(node) is not Branch:
        return type(node) in _ORDINARY_LEAVES
    return (
        _ORDINARY_KEYS.issuperset(map(type, node.keys))
        and (_ORDINARY_LEAVES.issuperset(map(type, node.children)) or all(map(_is_ordinary, node.children)))
        and _is_ordinary(node.metadata)
    )


def _entries(captured: Captured, wanted: DType | None) -> Entries:
    regions = captured.regions
    count = len(regions)
    origins = []
    for rows in alike(captured.frameworks, regions.places):
        suffix = "" if regions.places[rows.start].is_host else DEVICE_SUFFIX
        origins += [captured.frameworks[rows.start].name + suffix] * (rows.stop - rows.start)
    dtypes = captured_after_cast(captured, wanted)
    sizes = regions.sizes if wanted is None else sizes_of(regions.shapes, dtypes)
    dim_orders: list[Shape | None] = [None] * count
    for row, order in regions.dim_orders().items():
        dim_orders[row] = order
    tied_to: list[str | None] = [None] * count
    for row, first in captured.ties().items():
        if dtypes[row] is dtypes[first]:  # a cast spares the parts of a tensor subclass
            tied_to[row] = captured.names[first]
    return Entries(
        captured.names, dtypes, regions.shapes, sizes, origins, captured.lods, [None] * count, dim_orders, tied_to
    )
