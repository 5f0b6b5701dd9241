"""What one read is to do: where each tensor goes, and which tree is built around the arrays afterwards."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from asynctensor._devices.place import Place
from asynctensor._engine.region import Shape
from asynctensor._engine.regions import Regions, distinct, pick
from asynctensor._interop.frameworks.base import Framework
from asynctensor._interop.matching import Match
from asynctensor._interop.results import Results, finish_all
from asynctensor._io.read.chosen import Chosen
from asynctensor._trees.parts import has_tags
from asynctensor._trees.walk import ABSENT, unflatten
from asynctensor._types import Array, Skeleton
from asynctensor.layout._dtypes import DType

FLAT = object()  # in the place of a skeleton: the result is a dict of the chosen names and values


@dataclass(slots=True)
class NewArrays:
    """Columns, with an item for each array that is to be made."""

    rows: list[int] = field(default_factory=list)  # in the catalog
    frameworks: list[Framework] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)
    dtypes: list[DType] = field(default_factory=list)

    def add(self, row: int, framework: Framework, place: Place, dtype: DType) -> None:
        self.rows.append(row)
        self.frameworks.append(framework)
        self.places.append(place)
        self.dtypes.append(dtype)

    def take(self, positions: Sequence[int]) -> "NewArrays":
        return NewArrays(
            pick(self.rows, positions),
            pick(self.frameworks, positions),
            pick(self.places, positions),
            pick(self.dtypes, positions),
        )


@dataclass(slots=True)
class Delivery:
    """A `Planner` makes it, and has then neither allocated nor written anything. Rows are those of the catalog."""

    chosen: Chosen
    skeleton: Skeleton  # whose slots are rows; or FLAT
    new: NewArrays = field(default_factory=NewArrays)
    dim_orders: dict[int, Shape] = field(default_factory=dict)  # by row, for new arrays
    parameters: dict[int, bool] = field(default_factory=dict)  # by row, `requires_grad` of new PyTorch parameters
    wrappers: dict[int, Callable[[Array], Array]] = field(default_factory=dict)  # by row, for new shards of DTensors
    tied: dict[int, int] = field(default_factory=dict)  # rows that are not read, but get another row's new array
    arrays: dict[int, Array] = field(default_factory=dict)  # by row: those of `out`, or ABSENT if it is skipped

    # With `out`:
    match: Match | None = None  # whose sources are the positions in `chosen.rows`
    filled: list[int] = field(default_factory=list)  # the rows to write into it, one for each array however many names
    targets: Regions = field(default_factory=Regions)  # of those rows

    def allocate(self, results: Results, new: NewArrays) -> Regions:
        """Memory for `new`, which are some or all of its own. It may block."""
        table = self.chosen.catalog.table
        orders = {}
        if self.dim_orders:
            orders = {at: self.dim_orders[row] for at, row in enumerate(new.rows) if row in self.dim_orders}
        shapes = pick(table.shapes, new.rows)
        return results.allocate_all(
            new.frameworks, new.places, shapes, new.dtypes, orders, pick(table.offsets, new.rows)
        )

    @property
    def may_block(self) -> bool:
        """Whether `build` may: a stored value may import PyTorch, and JAX copies its results."""
        nodes = self.chosen.values.values() if self.skeleton is FLAT else [self.skeleton]
        is_late = any(framework.finishes_late for framework in distinct(self.new.frameworks))
        return is_late or bool(self.chosen.objects) or any(map(has_tags, nodes))

    def build(self, regions: Regions) -> Any:
        """The caller's tree, once `regions`, which are those of `new`, and the targets have been filled."""
        chosen = self.chosen
        arrays = self.arrays
        lods = chosen.catalog.table.lods_of(self.new.rows)
        arrays.update(zip(self.new.rows, finish_all(self.new.frameworks, regions, lods), strict=True))
        for row, requires_grad in self.parameters.items():
            arrays[row] = sys.modules["torch"].nn.Parameter(arrays[row], requires_grad)
        for row, first in self.tied.items():
            arrays[row] = arrays[first]
        for row, wrap in self.wrappers.items():
            arrays[row] = wrap(arrays[row])
        if self.skeleton is not FLAT:
            tree = unflatten(self.skeleton, arrays)
            return None if tree is ABSENT else tree
        flat = dict(zip(chosen.names, map(arrays.__getitem__, chosen.rows), strict=True))
        if self.match is not None:
            flat = {name: array for name, array in flat.items() if array is not ABSENT}
        for name, node in chosen.values.items():
            flat[name] = unflatten(node, arrays)
        return flat
