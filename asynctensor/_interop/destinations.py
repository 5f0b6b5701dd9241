"""The caller's `out=`: arrays to fill in place, matched by name and checked before a byte moves."""

from collections.abc import Iterable, Sequence

from asynctensor._engine.region import Region, Shape
from asynctensor._engine.streams import CallerStreams
from asynctensor._interop.capture import label
from asynctensor._interop.dtensors import CapturedShards
from asynctensor._interop.frameworks.registry import ARRAY_TYPES, TENSOR, is_array
from asynctensor._interop.matching import Side
from asynctensor._tensor.tensor import Tensor
from asynctensor._trees.parts import composite_of_slots
from asynctensor._trees.walk import PLAIN_TYPES, Branch, Opens, flatten, is_flat, nodes
from asynctensor._types import Tree
from asynctensor.layout._lod import Lod


class Destinations(CapturedShards):
    def __init__(self, out: Tree, streams: CallerStreams, *, keep_types: bool = False, shards: bool = False) -> None:
        """With `shards`, a DTensor's row is its local shard, and the caller must give it the right part."""
        opens = Opens.STATES if keep_types else Opens.VALUES
        flat = flatten(out, is_array, keep_types=keep_types, array_types=ARRAY_TYPES, opens=opens)
        super().__init__(flat, streams, takes_shards=shards)
        self.composites = composite_of_slots(self.skeleton)
        if not self.leaves and (type(self.skeleton) is not Branch or self.skeleton.kind == "tagged"):
            raise TypeError(f"out must be an array or a tree of arrays, not a {type(out).__name__}")
        if not keep_types:
            self._check_leaves()
        for row, region in sorted(self.regions.irregular.items()):
            _check_writable(self.names[row], region)

    def _check_leaves(self) -> None:
        self.check_unique_names()
        if is_flat(self.skeleton):
            return
        for name, node in nodes(self.skeleton):
            if not isinstance(node, (Branch, *PLAIN_TYPES)):
                raise TypeError(f"{name!r} of out is a {type(node).__name__}, which cannot be filled in place")

    def side(self, source_names: Sequence[str]) -> Side:
        """For a `Match`. Arrays of any frameworks count as tied if they are the same memory."""
        if list(source_names) != self.names:  # otherwise they are paired by position
            self.check_unique_names()
        regions = self.regions
        shapes = regions.shapes
        if self.dtensors:
            shapes = shapes.copy()
            for row, dtensor in self.dtensors.items():
                shapes[row] = tuple(dtensor.shape)
        return Side(self.names, shapes, regions.dtypes, regions.ties(self._memory_of), self.composites)

    def resize_obstacle(self, row: int, shape: Shape) -> str | None:
        """See `Rules`. Only a `Tensor` can be resized."""
        leaf = self.leaves[row]
        return leaf._resize_problem(shape) if isinstance(leaf, Tensor) else ""

    def set_lods(self, rows: Iterable[int], lods: Iterable[Lod | None]) -> None:
        if TENSOR not in self.frameworks:
            return
        for row, lod in zip(rows, lods, strict=True):
            if self.frameworks[row] is TENSOR:
                self.leaves[row]._set_lod(lod)


def _check_writable(name: str, region: Region) -> None:
    if region.readonly:
        raise ValueError(f"{label(name)} of out is read-only")
    if region.strides is not None:
        low, high = region.bounds()
        if high - low < region.nbytes or any(
            n > 1 and not step for n, step in zip(region.shape, region.strides, strict=True)
        ):
            raise ValueError(f"{label(name)} of out has elements that share memory, as a broadcast does")
