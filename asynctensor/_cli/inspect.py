"""`asynctensor inspect`."""

import argparse
import math
from typing import Any

from asynctensor._cli.report import Report, count, plain, size, table, tensor_name
from asynctensor._cli.runs import as_text, metrics_of, open_file_or_root
from asynctensor._formats.table import Table
from asynctensor._io.open import catalog_of


def run(arguments: argparse.Namespace) -> Report:
    with open_file_or_root(arguments.file) as file:
        catalog = catalog_of(file)
    tensors = [_tensor(catalog.table, row) for row in range(len(catalog.table.names))]
    totals: dict[str, dict[str, int]] = {}
    for tensor in tensors:
        total = totals.setdefault(tensor["dtype"], {"tensors": 0, "elements": 0, "nbytes": 0})
        total["tensors"] += 1
        total["elements"] += math.prod(tensor["shape"])
        total["nbytes"] += tensor["nbytes"]
    data: dict[str, Any] = {
        "file": catalog.name,
        "format": catalog.table.format,
        "files": [each.source.name for each in catalog.files],
        "checksums": bool(catalog.files) and all(each.table.checksums for each in catalog.files),
        "metadata": catalog.table.metadata,
        "tensors": tensors,
        "totals": totals,
        "nbytes": sum(total["nbytes"] for total in totals.values()),
    }
    if metrics := metrics_of(catalog):
        data["metrics"] = metrics
    if catalog.table.unreadable:
        data["unreadable"] = catalog.table.unreadable
    return Report(data, [] if arguments.json else _lines(data))


def _tensor(rows: Table, row: int) -> dict[str, Any]:
    detail = rows.details.get(row)
    shape = rows.shapes[row]
    dtype = rows.dtypes[row]
    code, stored_shape = detail.packed if detail and detail.packed else (dtype.name, shape)
    lod = {"lod": detail.lod} if detail and detail.lod else {}
    return {
        "name": rows.names[row],
        "dtype": code,
        "shape": stored_shape,
        "nbytes": math.prod(shape) * dtype.itemsize,
        **lod,
    }


def _lines(data: dict[str, Any]) -> list[str]:
    shards = f" in {len(data['files'])} files" if len(data["files"]) > 1 else ""
    lines = [
        f"{plain(data['file'])}: {data['format']}{shards}, {count(len(data['tensors']), 'tensor')}, "
        f"{size(data['nbytes'])}, {'with' if data['checksums'] else 'no'} checksums",
        *(
            f"  {plain(key)} = {plain(value[:200])}{'...' * (len(value) > 200)}"
            for key, value in data["metadata"].items()
        ),
        *(f"  passed over: {tensor_name(name)}, {plain(kind)}" for name, kind in data.get("unreadable", {}).items()),
    ]
    if "metrics" in data:
        lines.append(f"  metrics: {as_text(data['metrics'])}")
    if not data["tensors"]:
        return lines
    rows = [
        (tensor_name(each["name"]), each["dtype"], str(list(each["shape"])), size(each["nbytes"]))
        for each in data["tensors"]
    ]
    totals = [
        (dtype, f"{each['tensors']:,}", f"{each['elements']:,}", size(each["nbytes"]))
        for dtype, each in data["totals"].items()
    ]
    return [
        *lines,
        "",
        *table([("name", "dtype", "shape", "size"), *rows], right={3}),
        "",
        *table([("dtype", "tensors", "elements", "size"), *totals], right={1, 2, 3}),
    ]
