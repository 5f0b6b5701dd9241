"""`asynctensor verify`."""

import argparse

from asynctensor._cli.report import Report, count, plain, tensor_name, wants_bar
from asynctensor._cli.runs import as_text, metrics_of, open_file_or_root
from asynctensor._io.file_tools import find_damage
from asynctensor._io.open import catalog_of


def run(arguments: argparse.Namespace) -> Report:
    with open_file_or_root(arguments.file) as file:
        catalog = catalog_of(file)
        damage = find_damage(catalog, wants_bar(arguments.progress)).result()
    unchecked = [each.source.name for each in catalog.files if each.table.checksums is None]
    damaged = [{"file": path, "tensor": name} for path, names in damage for name in names]
    tensors = len(catalog.table.names)
    lines = [f"damaged: {tensor_name(each['tensor'])} in {plain(each['file'])}" for each in damaged]
    zipped = {each.source.name for each in catalog.files if each.table.zipped}
    lines += [
        f"{plain(path)} has no checksums but the CRC-32s of its zip entries, and those that it has match"
        if path in zipped
        else f"{plain(path)} has no checksums: its structure is sound, but its values cannot be checked"
        for path in unchecked
        if path not in dict(damage)
    ]
    data = {
        "file": catalog.name,
        "ok": not damaged,
        "checksums": not unchecked,
        "tensors": tensors,
        "damaged": damaged,
        "unchecked": unchecked,
    }
    finding = f"{catalog.name} is damaged: the bad blocks hold data of {count(len(damaged), 'tensor')}"
    fine = f"{plain(catalog.name)} is whole: {count(tensors, 'tensor')}, and every checksum matches"
    lines = lines or [fine]
    if metrics := metrics_of(catalog):
        data["metrics"] = metrics
        lines.append(f"  metrics: {as_text(metrics)}")
    return Report(data, lines, finding if damaged else None)
