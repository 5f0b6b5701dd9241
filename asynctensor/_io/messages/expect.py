"""What a handler accepts from a client. It is checked against the header, before any tensor is read."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

from asynctensor._errors import MismatchError
from asynctensor._formats.limits import quoted
from asynctensor._formats.table import Table
from asynctensor._interop.matching import listed
from asynctensor._runtime.arguments import whole_number
from asynctensor._trees.walk import Branch, Slot
from asynctensor.layout._dtypes import DType, as_dtype

Expect: TypeAlias = Mapping[str, tuple[Sequence[int | None], Any]] | Literal["any"] | None
Specs: TypeAlias = dict[str, tuple[Sequence[int | None], DType]]


def checked_specs(expect: Expect) -> Specs | None:
    """The caller's `expect=`, if it names the tensors."""
    if expect is None or expect == "any":
        return None
    if not isinstance(expect, Mapping):
        raise TypeError(f"expect must be 'any' or a mapping of names to (shape, dtype), not {expect!r:.60}")
    specs: Specs = {}
    for name, spec in expect.items():
        is_pair = isinstance(spec, tuple | list) and len(spec) == 2
        if not (isinstance(name, str) and is_pair and isinstance(spec[0], tuple | list)):
            raise TypeError(f"expect must map names to (shape, dtype), but has {name!r:.60}: {spec!r:.60}")
        for dim in spec[0]:
            if dim is not None and (type(dim) is not int or dim < 0):
                whole_number(f"each dim of {name!r} in expect", dim, least=0)
        specs[name] = spec[0], as_dtype(spec[1])
    return specs


def as_flat_dict(table: Table, what: str) -> Table:
    """The same tensors as a plain dict of separate arrays in C order. Raises if the sender's tree was no such dict."""
    if table.tree is not None:
        root = table.skeleton
        if type(root) is not Branch or root.kind not in ("dict", "ordered"):
            raise MismatchError(f"{what} must be a dict of tensors by name, and is not a dict")
        for key, child in zip(root.keys, root.children, strict=True):
            if type(key) is not str or type(child) is not Slot:
                raise MismatchError(f"{what} must be a dict of tensors by name, and its item {key!r:.80} is not one")
    elif not (table.tied_to or table.dim_orders):
        return table
    return replace(table, tree=None, tied_to={}, dim_orders={})


def check_tensors(table: Table, specs: Specs, what: str) -> None:
    if specs.keys() != set(table.names):
        missing = [name for name in specs if name not in table.names]
        unexpected = [name for name in table.names if name not in specs]
        problems = []
        if missing:
            problems.append(f"lacks {listed(list(map(quoted, missing)))}")
        if unexpected:
            problems.append(f"has the unexpected {listed(list(map(quoted, unexpected)))}")
        raise MismatchError(f"{what} {', and '.join(problems)}", missing, unexpected)
    for row, name in enumerate(table.names):
        wanted_shape, wanted_dtype = specs[name]
        shape = table.shapes[row]
        type_name = table.dtypes[row].name
        if row in table.details and (packed := table.details[row].packed):
            type_name = packed[0]
        if type_name != wanted_dtype.name or not _fits(shape, wanted_shape):
            wanted = f"{wanted_dtype.name} of shape {tuple(wanted_shape)}"
            raise MismatchError(f"{name!r} of {what} is {type_name} of shape {shape}, and must be {wanted}")


def _fits(shape: Sequence[int], wanted: Sequence[int | None]) -> bool:
    return len(shape) == len(wanted) and all(each in (None, dim) for dim, each in zip(shape, wanted, strict=True))
