"""Which part of each tensor is wanted: `slices=`, and the index of one read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from asynctensor._errors import MismatchError
from asynctensor._interop.matching import listed
from asynctensor._io.sources.catalog import Catalog, PickedRows
from asynctensor._trees.composites import SUBCLASS
from asynctensor._trees.parts import composite_of_slots
from asynctensor.layout import _indexing
from asynctensor.layout._layout import Layout
from asynctensor.layout._row_numbers import as_row_numbers, wrap_rows

Slices: TypeAlias = Mapping[str, object] | Callable[[str, tuple[int, ...]], object]


def checked_slices(slices: Slices | None) -> Slices | None:
    """A mapping is copied, since the caller may change it before the file has been opened."""
    if isinstance(slices, Mapping):
        return dict(slices)
    if slices is not None and not callable(slices):
        raise TypeError(
            f"slices must be a mapping from names to indices, or a function of a name and a shape, not {slices!r:.80}"
        )
    return slices


def sliced(catalog: Catalog, slices: Slices, names: Sequence[str], rows: Sequence[int], whole: set[int]) -> Catalog:
    """The same rows, of which `rows` are cut down. It runs the caller's code.

    `names` are the new names of `rows`. A mapping may use those, or the file's but for the rows that stay `whole`.
    """
    table = catalog.table
    if isinstance(slices, Mapping):
        new_names = set(names)
        known = new_names.union(table.names).difference(table.names[row] for row in whole)
        if missing := [name for name in slices if name not in known]:
            raise MismatchError(
                f"slices names {listed(list(map(repr, missing)))}, but {catalog.name} has no such tensor; "
                f"it holds {listed(list(map(repr, names))) or 'no tensors'}",
                missing,
            )
    views: dict[int, Layout] = {}
    for name, row in zip(names, rows, strict=True):
        if not isinstance(slices, Mapping):
            index = slices(name, table.shapes[row])
        elif name in slices or table.names[row] in new_names:
            index = slices.get(name)
        else:
            index = slices.get(table.names[row])
        if index is not None:
            views[row] = _view_of(catalog, row, index, name)
    return catalog.with_views(views)


def check_subclasses_whole(before: Catalog, after: Catalog) -> None:
    """A tensor subclass would be rebuilt with its stored shape, around parts that no longer fit it."""
    table = before.table
    for row, composites in composite_of_slots(table.skeleton).items():
        if composites[-1].metadata == SUBCLASS and after.layout(row) != before.layout(row):
            raise MismatchError(
                f"slices cuts {table.names[row]!r} of {before.name}, which is a part of a tensor subclass; "
                "leave it whole, or select the parts with keys= to get them as plain arrays"
            )


def indexed(catalog: Catalog, row: int, index: object, name: str) -> Catalog:
    """One nameless tensor. `index` is basic, except that its first item may be row numbers."""
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    if not (isinstance(first, list | range) or getattr(first, "ndim", 0) > 0):
        return catalog.part(row, _view_of(catalog, row, index, name))
    numbers = as_row_numbers(first, "index")
    view = _view_of(catalog, row, (slice(None), *rest), name)
    numbers = wrap_rows(numbers, view.shape[0], "index", f"{name!r} of {catalog.name}")
    part = catalog.part(row, view)
    stored = part.stored(0)
    table = part.table
    step, *strides = stored.byte_strides
    part.picked = PickedRows(stored.viewed(stored.address, stored.shape[1:], tuple(strides)), numbers * step)
    table.shapes[0] = (*numbers.shape, *stored.shape[1:])
    table.dim_orders = {}
    if table.details:
        table.details = {0: replace(table.details[0], strides=None, lod=None)}
    return part


def _view_of(catalog: Catalog, row: int, index: object, name: str) -> Layout:
    layout = catalog.layout(row)
    try:
        return _indexing.index(layout, index)
    except (IndexError, TypeError, ValueError) as error:
        what = f"{name!r} of {catalog.name}, which has shape {layout.shape}"
        raise type(error)(f"{index!r:.200} does not index {what}: {error}") from None
