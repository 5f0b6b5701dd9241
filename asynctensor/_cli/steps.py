"""`asynctensor steps`."""

import argparse
import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from asynctensor._background import Commit, Location, StepDirectory
from asynctensor._cli.report import Report, plain, size, table
from asynctensor._cli.runs import as_json, as_text
from asynctensor._errors import FormatError, NewerFormat, NoCheckpoint
from asynctensor._io.file_tools import find_damage
from asynctensor._io.open import catalog_of, open
from asynctensor._publish.root import Root

Row = dict[str, Any]


def run(arguments: argparse.Namespace) -> Report:
    root = Root(arguments.root, None)
    steps = StepDirectory(root.location)
    kind = "step"
    rows = [_step(steps, commit, arguments.verify) for commit in steps.commits()]
    if not rows:
        kind = "version"
        rows = [_version(root, number, arguments.verify) for number in root.versions()]
    rows = [row for row in rows if row["health"] != "removed"]
    if not rows:
        raise NoCheckpoint(errno.ENOENT, "Holds no committed step and no published version", root.name)
    cells = [(str(row[kind]), size(row["nbytes"]), row["health"], row["kind"], as_text(row["metrics"])) for row in rows]
    lines = table([(kind, "size", "health", "kind", "metrics"), *cells], right={0, 1})
    lines += [f"{kind} {row[kind]}: {plain(row['problem'])}" for row in rows if "problem" in row]
    damaged = [str(row[kind]) for row in rows if row["health"] == "damaged"]
    finding = f"damaged in {root.name}: {kind} {', '.join(damaged)}" if damaged else None
    return Report({"root": root.name, f"{kind}s": rows}, lines, finding)


def _step(root: StepDirectory, commit: Commit, verify: bool) -> Row:
    folder = root.folder(commit.step)
    kind = "distributed" if commit.is_distributed else "single"
    row: Row = {"step": commit.step, "kind": kind, "nbytes": 0, "metrics": {}}
    with _health(row, verify, is_there=lambda: commit in root.commits()):
        row["nbytes"] = _bytes_in(folder)
        row["metrics"] = as_json(commit.layout.metrics(folder, commit))
        _check(folder, verify)
    return row


def _version(root: Root, number: int, verify: bool) -> Row:
    row: Row = {"version": number, "kind": "", "nbytes": 0, "metrics": {}}
    with _health(row, verify, is_there=lambda: number in root.versions()):
        version = root.read(number)
        parts = {}
        if version.has_full:
            parts["full"] = root.location.child(version.full_name)
            row["nbytes"] += version.nbytes
        if version.base is not None:
            parts["delta"] = root.location.child(version.delta_name)
            row["nbytes"] += version.delta_bytes
        row["kind"] = " and ".join(parts)
        for part in parts.values():
            _check(part, verify)
    return row


@contextmanager
def _health(row: Row, verify: bool, is_there: Callable[[], bool]) -> Iterator[None]:
    """Judge by how the block ends. A writer may have removed the step meanwhile."""
    try:
        yield
    except NewerFormat as error:
        row.update(health="newer", problem=str(error))
    except (FormatError, FileNotFoundError) as error:
        row.update(health="damaged" if is_there() else "removed", problem=str(error))
    else:
        row["health"] = "verified" if verify else "whole"


def _check(location: Location, verify: bool) -> None:
    """Read the headers, which shows a file that is missing or cut short, and with `verify` all the data."""
    with open(location) as file:
        damage = find_damage(catalog_of(file), None).result() if verify else []
    if damage:
        raise FormatError(f"the data of {damage[0][0]} do not match their checksums")


def _bytes_in(folder: Location) -> int:
    return sum(state.size for state in folder.list_states().values() if state is not None)
