"""What the command line does to an open file, in bounded memory: convert it, check it, and read flat ranges of it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

from asynctensor._engine.allocate import unallocated
from asynctensor._engine.checksums import Checks
from asynctensor._engine.launch import launch
from asynctensor._engine.pipeline import Countdown, Pipeline
from asynctensor._engine.plans.read import hash_data
from asynctensor._engine.plans.write import ELSEWHERE
from asynctensor._engine.region import Region
from asynctensor._engine.regions import Regions, pick
from asynctensor._errors import FormatError, MismatchError
from asynctensor._formats.safetensors.writer import Entries, Entry
from asynctensor._formats.table import Detail
from asynctensor._interop.matching import listed
from asynctensor._interop.results import after_cast, cast_dtype
from asynctensor._io.read.chosen import Chosen, choose
from asynctensor._io.read.packed import as_float4, float4_rows
from asynctensor._io.read.rows import read_elements
from asynctensor._io.read.selection import Rename, Selection
from asynctensor._io.read.verifying import checks_of, names_between
from asynctensor._io.save import SaveTarget
from asynctensor._io.sources.catalog import Catalog, OpenFile
from asynctensor._io.write.payload import Payload
from asynctensor._runtime.job import Job
from asynctensor._runtime.progress import ProgressOption
from asynctensor._runtime.tasks import call
from asynctensor._runtime.threads import unbounded
from asynctensor._runtime.transfer import Transfer
from asynctensor._trees.objects import is_object
from asynctensor._trees.parts import branches
from asynctensor._trees.walk import Branch, Slot, nodes, slots_in
from asynctensor._types import DTypeLike, Skeleton
from asynctensor.layout._layout import Layout


def convert(
    catalog: Catalog,
    target: SaveTarget,
    *,
    keys: Sequence[str] | None,
    dtype: DTypeLike,
    progress: ProgressOption,
    strip_prefix: str | None = None,
) -> Transfer[Entries]:
    """Each piece of the new file is fetched as it is written. Gives what was written."""
    selection = Selection(keys, None if strip_prefix is None else _stripper(catalog, strip_prefix))
    selection.check_readable(catalog.table, catalog.name, keys_option="--keys {!r}")
    catalog = as_float4(catalog, float4_rows(catalog.table))
    payload = _payload(catalog, selection, dtype, target.format)
    rows = cast(list[int], payload.regions.all_owners())
    if target.format == "torch":
        catalog = _in_dim_orders(catalog, rows, payload)
    try:
        target.check_fits(payload)
        payload.description()
    except TypeError as error:  # a pickle may hold keys that we do not store
        raise FormatError(f"{error}; select the tensors alone with --keys '*'") from None

    async def work(pipeline: Pipeline) -> Entries:
        async def fetch(parts: list[tuple[Region, int, int]]) -> list[Region]:
            return await read_elements(pipeline, catalog, [(cast(int, each.owner), a, b) for each, a, b in parts])

        if any(file.table.crcs for file in catalog.files):
            # The first read of a tensor verifies all of it. Left to the pieces, each one in flight would do that.
            await read_elements(pipeline, catalog, [(row, 0, 1) for row in rows if 0 not in catalog.table.shapes[row]])
        payload.fetch = fetch
        await target.write(pipeline, payload, Countdown(payload.nbytes, pipeline.job.release))
        return payload.entries

    job = Job[Entries](
        f"the conversion to {target.name}", kind="conversion", total_bytes=payload.nbytes, progress=progress
    )
    return launch(job, work, path=target.path)


def _stripper(catalog: Catalog, subtree: str) -> Rename:
    """Leaves out what is not under `subtree`."""
    prefix = subtree.removesuffix(".") + "."
    names = catalog.table.names
    if not any(name.startswith(prefix) for name in [*names, *catalog.table.unreadable]):
        depth = prefix.count(".")
        found = dict.fromkeys(".".join(name.split(".")[:-1][:depth]) for name in names if "." in name)
        others = f"its names start with {listed(list(map(repr, found)))}" if found else "its names have no prefixes"
        raise MismatchError(f"{catalog.name} has no tensor whose name starts with {prefix!r}; {others}")
    return lambda name: name.removeprefix(prefix) if name.startswith(prefix) else None


def _payload(catalog: Catalog, selection: Selection, dtype: DTypeLike, format: str) -> Payload:
    """Its regions are yet to be fetched, and have their rows in the catalog as their owners."""
    table = catalog.table
    wanted = cast_dtype(dtype)
    chosen = choose(catalog, selection, None, makes_objects=False)
    tree = _tree_of(chosen, is_flat=bool(selection) or table.tree is None)
    if format == "npy" and len(chosen.rows) == 1 and all(type(node) in (Slot, Branch) for _, node in nodes(tree)):
        tree = Slot(0)
    in_objects = {row for node in branches(table.skeleton) if is_object(node) for row in slots_in(node)}
    entries = []
    regions = []
    for name, row in zip(chosen.names, chosen.rows, strict=True):
        shape = table.shapes[row]
        stored = table.dtypes[row]
        regions.append(Region(ELSEWHERE, 0, shape, None, stored, owner=row))
        if row not in in_objects and row not in catalog.parts():
            stored = after_cast(stored, wanted)
        detail = table.details.get(row) or Detail()
        origin = table.origins[row] if table.origins else ""
        nbytes = math.prod(shape) * stored.itemsize
        entries.append(
            Entry(name, stored, shape, nbytes, origin or "numpy", detail.lod, detail.packed, table.dim_orders.get(row))
        )
    for position, first in chosen.ties().items():
        if entries[position].dtype is entries[first].dtype:
            entries[position] = entries[position]._replace(tied_to=chosen.names[first])
    return Payload(tree, Entries.of(entries), Regions.of(regions))


def _tree_of(chosen: Chosen, *, is_flat: bool) -> Skeleton:
    """Its slots count in the chosen rows, which without a selection are all."""
    if not is_flat:
        return chosen.catalog.table.skeleton
    slots = map(Slot, range(len(chosen.rows)))
    return Branch("dict", [*chosen.names, *chosen.values], [*slots, *chosen.values.values()])


def _in_dim_orders(catalog: Catalog, rows: Sequence[int], payload: Payload) -> Catalog:
    """Lay the payload's regions out in their dim orders, in which a torch file holds their elements.

    Gives the catalog in which those tensors' dims are permuted, so that C order is the order that they are fetched in.
    """
    views = {}
    for position, (row, order) in enumerate(zip(rows, payload.entries.dim_orders, strict=True)):
        if order is not None:
            region = unallocated(ELSEWHERE, catalog.table.shapes[row], catalog.table.dtypes[row], order)
            region.owner = row
            payload.regions[position] = region
            shape, strides, _ = catalog.layout(row)
            views[row] = Layout(tuple(pick(shape, order)), tuple(pick(strides, order)))
    return catalog.with_views(views)


def find_damage(catalog: Catalog, progress: ProgressOption) -> Transfer[list[tuple[str, list[str]]]]:
    """Each damaged file, with the tensors that have bytes in its bad blocks or cannot be decoded."""
    bad_blocks: dict[int, set[tuple[int, int]]] = {}
    checks: dict[int, Checks] = {}
    for index, file in enumerate(catalog.files):
        bad_blocks[index] = set()
        entries = [(crc.offset, crc.offset + crc.nbytes) for crc in file.table.crcs]
        if own := checks_of(file, entries, partial(_note_block, bad_blocks[index])):
            checks[index] = own

    async def work(pipeline: Pipeline) -> list[tuple[str, list[str]]]:
        found = []
        for index, file in enumerate(catalog.files):
            if index in checks:
                await hash_data(pipeline, file.source, checks[index], counted=True)
                file.source.check_unchanged()
            names: list[str] = []
            for block in sorted(bad_blocks[index]):
                names += names_between(file, *block) or file.table.unreadable
            names += await _undecodable(pipeline.job, file)
            if names:
                found.append((file.source.name, list(dict.fromkeys(names))))
        return found

    nbytes = sum(each.end - each.start for each in checks.values())
    return launch(Job(f"the check of {catalog.name}", kind="check", total_bytes=nbytes, progress=progress), work)


def _note_block(blocks: set[tuple[int, int]], start: int, end: int) -> None:
    blocks.add((start, end))


async def _undecodable(job: Job[Any], file: OpenFile) -> list[str]:
    """The names of the tensors in damaged archives within the file, and of those whose payloads cannot be decoded."""
    users: dict[Callable[[Any], object], list[str]] = {}
    for row, detail in file.table.details.items():
        for piece in detail.pieces or ():
            if piece.decode is not None:
                users.setdefault(piece.decode, []).append(file.table.names[row])
    damaged = []
    for piece, check in file.table.archives:
        job.check()
        try:
            await call(unbounded, check, file.source)
        except FormatError:
            damaged += names_between(file, piece.offset, piece.offset + piece.nbytes)
    for decode, names in users.items():
        job.check()
        try:
            await call(unbounded, decode, file.source)
        except FormatError:
            damaged += names
    return damaged


def read_flat(catalog: Catalog, ranges: Sequence[tuple[int, int, int]]) -> Transfer[list[Region]]:
    """See `read_elements`."""
    nbytes = sum((stop - start) * catalog.table.dtypes[row].itemsize for row, start, stop in ranges)
    work = partial(read_elements, catalog=catalog, ranges=ranges)
    return launch(Job(f"the read of {catalog.name}", kind="read", total_bytes=nbytes), work)
