"""`copy_rows`."""

from typing import Any

import numpy as np

from asynctensor._engine.launch import launch
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.plans.rows import Rows, footprint_of, have_same_rows, move_rows
from asynctensor._engine.regions import distinct, pick
from asynctensor._engine.sources.choice import take_sources
from asynctensor._engine.sources.rows import ChosenRows
from asynctensor._engine.streams import CallerStreams
from asynctensor._interop.capture import Captured, capture
from asynctensor._interop.destinations import Destinations
from asynctensor._interop.matching import Match, Rules, Side
from asynctensor._runtime.arguments import whole_number
from asynctensor._runtime.job import Job
from asynctensor._runtime.transfer import Transfer
from asynctensor._trees.walk import Branch
from asynctensor._types import Tree
from asynctensor.layout._row_numbers import RowNumbers, as_row_numbers, wrap_rows

_SOURCE = "src, in its chosen rows,"  # in messages


def copy_rows(src: Tree, out: Tree, *, src_rows: object = None, out_rows: object = None, dim: int = 0) -> Transfer[Any]:
    """Start to do ``out[out_rows] = src[src_rows]`` along ``dim``, between any two places.

    Thousands of rows, such as the blocks of a paged KV cache, move in a few launches. A transfer waits only for earlier
    ones that use the same rows, and the other rows of both arrays may be used meanwhile. As in NumPy, a negative number
    counts from the end, the last of a repeated row of ``out`` wins, and ``src`` may overlap ``out``.

    Args:
        src: An array, or a tree of arrays.
        out: An array, or a tree with the same names, to fill in place. Each array has its source's dtype, and its shape
            except along ``dim``.
        src_rows: The row numbers to read, as a list or a one-dimensional array on the host. The default is all rows.
        out_rows: The row numbers to write, likewise.
        dim: The dim that the numbers count along, in every array.

    Returns:
        A transfer whose result is ``out``.

    Raises:
        IndexError: A row number or ``dim`` is out of range.
        MismatchError: The names, shapes, dtypes or numbers of rows of the two sides differ, or one array of ``out``
            would get different rows under two names. The transfer raises the latter.
        TypeError: ``src`` or ``out`` is not an array or a tree of usable arrays.
        ValueError: An array of ``out`` is read-only.
        DeviceError: A device failed or ran out of memory. The transfer raises this; the call raises the others.

    Example:
        >>> await at.copy_rows(gpu_cache, host_cache, src_rows=[7, 3, 250], out_rows=[0, 1, 2])
    """
    dim = whole_number("dim", dim)
    streams = CallerStreams()
    source = capture(src, streams, keep_types=True)
    targets = Destinations(out, streams, keep_types=True)
    if not source.leaves and not isinstance(source.skeleton, Branch):
        raise TypeError(f"src must be an array or a tree of arrays, not a {type(src).__name__}")
    read_rows = _chosen_rows("src", source, src_rows, dim)
    written_rows = _chosen_rows("out", targets, out_rows, dim)
    match = _match(source, read_rows, targets, written_rows)
    destinations = pick(written_rows, match.targets_of(range(len(read_rows))))  # by source
    written = match.written_sources()
    writes = footprint_of(pick(destinations, written))
    events = streams.events()
    chosen = ChosenRows(source, read_rows)
    sources = take_sources(chosen)

    def taken(row: int) -> Rows:
        """The rows to read. If the call has copied them, that copy has no others."""
        numbers = None if row in chosen.copied else read_rows[row].numbers
        return Rows(sources.regions[row], read_rows[row].dim, numbers)

    async def work(pipeline: Pipeline) -> Tree:
        for row, first in match.doubles().items():
            if not await have_same_rows(pipeline, taken(row), taken(first)):
                match.add_differing(row, first)
        match.raise_unless_fits(_SOURCE)
        targets.will_write(match.targets_of(range(len(read_rows))))
        moves = _without_repeats([(destinations[row], taken(row)) for row in written])
        await move_rows(pipeline, moves, sources, may_overlap=not chosen.copied and sources.footprint.overlaps(writes))
        return out

    job = Job[Any]("copy_rows", kind="copy_rows", total_bytes=sum(pick(chosen.sizes, written)))
    targets.watch(job)
    places = distinct([*source.places, *targets.places])
    return launch(job, work, reads=sources, writes=writes, events=events, places=places)


def _chosen_rows(role: str, arrays: Captured, numbers: object, dim: int) -> list[Rows]:
    """The rows of each array of `src` or of `out`. The numbers are checked once for each length of array."""
    given = None if numbers is None else as_row_numbers(numbers, f"{role}_rows")
    if given is not None and given.ndim != 1:
        raise IndexError(f"{role}_rows has shape {given.shape}; it must be a flat list of row numbers")
    by_length: dict[int, RowNumbers] = {}
    chosen = []
    for name, region in zip(arrays.names, arrays.regions, strict=True):
        rank = len(region.shape)
        if not -rank <= dim < rank:
            raise IndexError(f"dim is {dim}, but {_label(name, role)} has shape {region.shape}")
        length = region.shape[dim]
        if given is not None and length not in by_length:
            by_length[length] = wrap_rows(given, length, f"{role}_rows", _label(name, role))
        chosen.append(Rows(region, dim % rank, by_length.get(length)))
    return chosen


def _label(name: str, role: str) -> str:
    return f"{name!r} of {role}" if name else role


def _match(source: Captured, read_rows: list[Rows], targets: Destinations, written_rows: list[Rows]) -> Match:
    """Pair the arrays, as if each had only its chosen rows."""
    source.check_unique_names()
    target_side = targets.side(source.names)._replace(shapes=[rows.shape for rows in written_rows])
    ties = source.ties() if target_side.ties else {}
    source_side = Side(source.names, [rows.shape for rows in read_rows], source.regions.dtypes, ties)
    match = Match(source_side, target_side, Rules())
    match.raise_unless_fits(_SOURCE)
    return match


def _without_repeats(moves: list[tuple[Rows, Rows]]) -> list[tuple[Rows, Rows]]:
    """Each is a destination and its source. Of the rows that go to the same row, only the last is kept."""
    kept_by_length: dict[int, RowNumbers] = {}
    result = []
    for dst, src in moves:
        if dst.numbers is not None:
            length = dst.region.shape[dst.dim]
            if length not in kept_by_length:
                kept_by_length[length] = _last_of_each(dst.numbers)
            kept = kept_by_length[length]
            if len(kept) < len(dst.numbers):
                dst = dst._replace(numbers=dst.numbers[kept])
                src = src._replace(numbers=kept if src.numbers is None else src.numbers[kept])
        result.append((dst, src))
    return result


def _last_of_each(numbers: RowNumbers) -> RowNumbers:
    """The positions of the numbers that do not come again."""
    order = np.argsort(numbers, kind="stable")
    return np.sort(order[np.diff(numbers[order], append=-1) != 0])
