"""The part of a catalog that a read wants, once `keys`, `rename` and `slices` have been applied."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from asynctensor._engine.regions import pick, repeats
from asynctensor._errors import NewerFormat
from asynctensor._interop.frameworks.registry import JAX
from asynctensor._io.read.selection import Selection
from asynctensor._io.read.slices import Slices, check_subclasses_whole, sliced
from asynctensor._io.sources.catalog import Catalog
from asynctensor._trees.objects import is_object, revivers
from asynctensor._trees.parts import branches
from asynctensor._trees.walk import Branch, slots_in
from asynctensor._types import Skeleton


@dataclass(slots=True)
class Chosen:
    catalog: Catalog  # with each tensor cut to its slice
    names: Sequence[str]  # after `rename`
    rows: Sequence[int]  # of those names, in the catalog
    values: dict[str, Skeleton] = field(default_factory=dict)  # what a flat result has beside the tensors
    objects: list[Branch] = field(default_factory=list)  # to be made again; their arrays are not among `rows`

    def ties(self) -> dict[int, int]:
        """For each position in `rows` that holds the same tensor as an earlier one, the first such position.

        JAX's arrays cannot change, so one often stands for many that have nothing to do with each other.
        """
        ties = self.catalog.ties
        if not ties:
            return {}
        origins = self.catalog.table.origins
        tied = {*ties, *ties.values()}
        if origins:
            tied = {row for row in tied if not origins[row].startswith(JAX.name)}
        return repeats((position, ties.get(row, row)) for position, row in enumerate(self.rows) if row in tied)


def choose(catalog: Catalog, selection: Selection, slices: Slices | None, *, makes_objects: bool) -> Chosen:
    """It runs the caller's code. Without `makes_objects`, a stored object's arrays are tensors like any others."""
    table = catalog.table
    chosen = Chosen(catalog, table.names, range(len(table.names)))
    if selection:
        rows, chosen.values = selection.choose(table.names, table.skeleton, catalog.name)
        chosen.names = list(rows)
        chosen.rows = list(rows.values())
    in_objects: set[int] = set()
    if makes_objects:
        in_objects = _set_objects_aside(chosen)
    chosen.values = {
        name: node
        for name, node in chosen.values.items()
        if not is_object(node) or any(node is each for each in chosen.objects)
    }
    if slices is not None:
        chosen.catalog = sliced(catalog, slices, chosen.names, chosen.rows, in_objects)
        if not selection:
            check_subclasses_whole(catalog, chosen.catalog)
    return chosen


def _set_objects_aside(chosen: Chosen) -> set[int]:
    """Move each stored object whose arrays were all chosen from `rows` to `objects`. Gives the rows of those."""
    objects = list(filter(is_object, branches(chosen.catalog.table.skeleton)))
    if not objects:
        return set()
    wanted = set(chosen.rows)
    chosen.objects = [node for node in objects if wanted.issuperset(slots_in(node))]
    for node in chosen.objects:
        if type(node.metadata) is not str or node.metadata not in revivers:
            raise NewerFormat(
                f"{chosen.catalog.name} holds an object of type {node.metadata!r:.80}; upgrade asynctensor"
            )
    in_objects = {row for node in chosen.objects for row in slots_in(node)}
    others = [position for position, row in enumerate(chosen.rows) if row not in in_objects]
    chosen.names = pick(chosen.names, others)
    chosen.rows = pick(chosen.rows, others)
    return in_objects
