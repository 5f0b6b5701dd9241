"""`asynctensor diff`."""

import argparse
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from asynctensor._cli.report import Report, count, plain, tensor_name
from asynctensor._engine.region import Region
from asynctensor._io.file_tools import read_flat
from asynctensor._io.open import catalog_of, open
from asynctensor._io.read.packed import as_float4, float4_rows
from asynctensor._io.sources.catalog import Catalog
from asynctensor._trees.walk import Branch, Slot, nodes

_BATCH_ELEMENTS = 4 << 20  # of each file in memory at once
_LONGEST_DECIMAL_BITS = 2000  # Python refuses to print much longer ones in decimal


def run(arguments: argparse.Namespace) -> Report:
    with open(arguments.a) as first, open(arguments.b) as second:
        a, b = (as_float4(each, float4_rows(each.table)) for each in map(catalog_of, (first, second)))
        rows_a, rows_b = ({name: row for row, name in enumerate(each.table.names)} for each in (a, b))
        if len(rows_a) == len(rows_b) == 1 and "" in (*rows_a, *rows_b):  # a nameless tensor matches any lone one
            rows_a = rows_b = {max(*rows_a, *rows_b): 0}
        shared = {name: (row, rows_b[name]) for name, row in rows_a.items() if name in rows_b}
        changes = {name: _header_changes(a, b, *rows) for name, rows in shared.items()}
        _compare_values(a, b, {name: rows for name, rows in shared.items() if "shape" not in changes[name]}, changes)
    values_a = _plain_values(a)
    values_b = _plain_values(b)
    only_a = _lacking(rows_a, rows_b) + _lacking(values_a, values_b)
    only_b = _lacking(rows_b, rows_a) + _lacking(values_b, values_a)
    changed = [{"name": name, **change} for name, change in changes.items() if change]
    changed += [
        {"name": name, "value": [value, values_b[name]]}
        for name, value in values_a.items()
        if values_b.get(name, value) != value
    ]
    lines = [
        f"only in {plain(file.name)}: {tensor_name(name)}"
        for file, names in ((a, only_a), (b, only_b))
        for name in names
    ]
    lines += map(_line, changed)
    differences = len(lines)
    for change in changed:  # JSON has no infinity
        if not math.isfinite(change.get("largest_difference") or 0):
            change["largest_difference"] = str(change["largest_difference"])
    data = {"a": a.name, "b": b.name, "equal": not lines, "only_in_a": only_a, "only_in_b": only_b, "changed": changed}
    lines = lines or [f"equal: {count(len(shared), 'tensor')}, bit for bit"]
    if unreadable := a.table.unreadable | b.table.unreadable:
        data["unreadable"] = unreadable
        lines += [f"not compared: {tensor_name(name)}, {plain(kind)}" for name, kind in unreadable.items()]
    finding = f"{a.name} and {b.name} have {count(differences, 'difference')}" if differences else None
    return Report(data, lines, finding)


def _header_changes(a: Catalog, b: Catalog, row_a: int, row_b: int) -> dict[str, Any]:
    def facts(catalog: Catalog, row: int) -> dict[str, Any]:
        table = catalog.table
        detail = catalog.table.details.get(row)
        dtype = detail.packed[0] if detail and detail.packed else table.dtypes[row].name
        return {"shape": list(table.shapes[row]), "dtype": dtype, "lod": detail and detail.lod}

    ours = facts(a, row_a)
    theirs = facts(b, row_b)
    return {key: [ours[key], theirs[key]] for key in ours if ours[key] != theirs[key]}


def _lacking(ours: Iterable[str], theirs: Container[str]) -> list[str]:
    return [name for name in ours if name not in theirs]


def _plain_values(catalog: Catalog) -> dict[str, str]:
    """As text. Unlike tensors, two may have one name, as in `{"a.b": 1, "a": {"b": 2}}`."""
    texts: dict[str, list[str]] = {}
    if catalog.table.tree is None:
        return {}
    for name, node in nodes(catalog.table.skeleton):
        if type(node) not in (Branch, Slot):
            is_long = type(node) is int and node.bit_length() > _LONGEST_DECIMAL_BITS
            texts.setdefault(name, []).append(hex(node) if is_long else repr(node))
    return {name: " and ".join(each) for name, each in texts.items()}


def _compare_values(
    a: Catalog, b: Catalog, rows: dict[str, tuple[int, int]], changes: dict[str, dict[str, Any]]
) -> None:
    for batch in _batches([(name, math.prod(a.table.shapes[row])) for name, (row, _) in rows.items()]):
        parts = [
            read_flat(catalog, [(rows[name][side], start, stop) for name, start, stop in batch]).result()
            for side, catalog in enumerate((a, b))
        ]
        for (name, _, _), ours, theirs in zip(batch, *parts, strict=True):
            differing, largest = _difference(ours, theirs)
            if differing:
                change = changes[name]
                change["differing_elements"] = change.get("differing_elements", 0) + differing
                change["largest_difference"] = (
                    None if largest is None else max(largest, change.get("largest_difference", 0))
                )


def _batches(sizes: Sequence[tuple[str, int]]) -> Iterator[list[tuple[str, int, int]]]:
    batch: list[tuple[str, int, int]] = []
    left = _BATCH_ELEMENTS
    for name, size in sizes:
        start = 0
        while start < size:
            stop = min(size, start + left)
            batch.append((name, start, stop))
            left = left - (stop - start)
            start = stop
            if not left:
                yield batch
                batch = []
                left = _BATCH_ELEMENTS
    if batch:
        yield batch


def _difference(ours: Region, theirs: Region) -> tuple[int, float | None]:
    """How many elements differ, and by how much at most. A NaN is infinitely far from a number."""
    if ours.dtype is theirs.dtype:
        differs = ours.array(ours.dtype.bits) != theirs.array(theirs.dtype.bits)
        if not differs.any() or ours.dtype.kind == "V":
            return int(np.count_nonzero(differs)), None
        return int(np.count_nonzero(differs)), float(_distances(ours.array()[differs], theirs.array()[differs]).max())
    if "V" in (ours.dtype.kind, theirs.dtype.kind):
        return 0, None
    distances = _distances(ours.array(), theirs.array())
    return int(np.count_nonzero(distances)), float(distances.max())


def _distances(x: npt.NDArray[Any], y: npt.NDArray[Any]) -> npt.NDArray[Any]:
    if np.result_type(*(each.dtype if each.dtype.kind in "iu" else float for each in (x, y))).kind in "iu":
        # Exact where float64 is not. The subtraction may wrap, and is right all the same.
        exact: npt.NDArray[Any] = np.maximum(x, y).astype(np.uint64) - np.minimum(x, y).astype(np.uint64)
        return exact
    wide = np.complex128 if "c" in (x.dtype.kind, y.dtype.kind) else np.float64
    with np.errstate(all="ignore"):
        x = x.astype(wide)
        y = y.astype(wide)
        same = (x == y) | (np.isnan(x) & np.isnan(y))
        return np.where(same, 0.0, np.nan_to_num(np.abs(x - y), nan=np.inf, posinf=np.inf))


def _line(change: dict[str, Any]) -> str:
    parts = [
        f"{key} {change[key][0]!s:.80} -> {change[key][1]!s:.80}"
        for key in ("shape", "dtype", "lod", "value")
        if key in change
    ]
    if "differing_elements" in change:
        largest = change["largest_difference"]
        parts.append(f"{count(change['differing_elements'], 'element')} changed")
        if largest is not None:
            parts.append(f"largest difference {largest:.6g}")
    return f"{tensor_name(change['name'])}: {plain(', '.join(parts))}"
