"""What the fuzzer does with the folder of a distributed checkpoint, in which one file has been mutated."""

import math
from pathlib import Path

from asynctensor._engine.region import Region
from asynctensor._formats.checkpoint import dcp_metadata
from asynctensor._formats.table import Table
from asynctensor._io.sources import dcp_folder
from asynctensor._io.sources.catalog import OpenFile
from asynctensor._io.sources.chunked import overlaps
from asynctensor._stores.file_object import BytesSource
from asynctensor._trees.walk import unflatten
from tests.formats.reading import Bytes, stored_bytes, table_of


def sample(kind: str) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in (Path(__file__).parents[1] / "data" / "dcp" / kind).iterdir()}


def read_folder(folder: dict[str, bytes], changed: str, data: bytes) -> None:
    """Each element of each tensor must be read once, from within a file."""
    folder, ours = folder | {changed: data}, dcp_metadata.NAME in folder
    names, join = dcp_folder.parse(folder[dcp_metadata.NAME if ours else ".metadata"], "metadata", ours)
    if not folder.keys() >= set(names):  # it is the store that has no such file
        return
    files = [OpenFile(BytesSource(folder[name]), table_of(folder[name]) if ours else Table("")) for name in names]
    catalog = join(dcp_folder.Joiner("folder", names, files, lambda: None))
    table = catalog.table
    if table.tree is not None:
        unflatten(table.tree[0], table.names)
    for row, shape in enumerate(table.shapes):
        if row not in table.details or table.details[row].chunked is None:
            stored_bytes(table, row, Bytes(folder[names[catalog.file_of[row]]]))
            continue
        whole, count = catalog.stored(row), 0
        for each in overlaps(table.details[row].chunked, whole, Region(whole.place, 0, shape, None, whole.dtype)):
            source = files[each.box.file].source
            offset, detail, crcs = each.box.locate(source) if each.box.locate else (each.box.offset, None, ())
            stored = each.stored(whole.dtype, offset, detail)
            assert all(0 <= crc.offset < crc.offset + crc.nbytes <= source.size for crc in crcs)
            assert 0 <= stored.bounds()[0] < stored.bounds()[1] <= source.size
            assert 0 <= each.target.bounds()[0] < each.target.bounds()[1] <= whole.nbytes
            count += stored.size
        assert count == math.prod(shape)
