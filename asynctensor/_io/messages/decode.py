"""Turn a whole message into new host arrays, on the caller's thread."""

import sys
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from asynctensor._devices.memory import address_of_buffer, array_at
from asynctensor._devices.place import CPU
from asynctensor._engine.checksums import Digests
from asynctensor._engine.transport.convert import convert
from asynctensor._formats.safetensors import reader as safetensors
from asynctensor._formats.table import Table
from asynctensor._interop.frameworks.base import Framework
from asynctensor._interop.frameworks.registry import NUMPY, TORCH, has_dtype
from asynctensor._io.messages.expect import as_flat_dict
from asynctensor._io.read.tree import TreeReader
from asynctensor._io.read.verifying import raiser
from asynctensor._io.sources.catalog import Catalog, OpenFile
from asynctensor._runtime.settings import KIB
from asynctensor._stores.file_object import BytesSource
from asynctensor._trees.parts import branches
from asynctensor._trees.walk import MAPPING_KINDS, SEQUENCE_KINDS, unflatten
from asynctensor._types import Array
from asynctensor.layout._dtypes import UINT8

# A server is sent the same few headers again and again, so short ones are remembered. These bounds are arbitrary.
_MOST_REMEMBERED = 256
_LONGEST_REMEMBERED = 4 * KIB


class Parsed(NamedTuple):
    """A header. Messages share it, so nothing may change it."""

    table: Table
    start: int  # of the data
    size: int  # of the whole message
    is_plain: bool  # each tensor is an array of its own in C order, within ordinary containers


def plain_framework(name: object) -> Framework | None:
    """The kind of host array that `framework=` names, if `copy_arrays` makes those."""
    if name is None or name == NUMPY.name:
        return NUMPY
    return TORCH if name == TORCH.name and name in sys.modules else None


def parse(header: bytes, what: str, framework: Framework, *, flat: bool) -> Parsed:
    """With `flat`, the table is that of `as_flat_dict`."""
    if len(header) <= _LONGEST_REMEMBERED:
        return _parse(header, what, framework, flat)
    return _parse.__wrapped__(header, what, framework, flat)


@lru_cache(maxsize=_MOST_REMEMBERED)
def _parse(header: bytes, what: str, framework: Framework, flat: bool) -> Parsed:
    table, size = safetensors.parse_header(header, what)
    if flat:
        table = as_flat_dict(table, what)
    is_plain = (
        not (table.details or table.dim_orders or table.tied_to)
        and all(node.kind in MAPPING_KINDS or node.kind in SEQUENCE_KINDS for node in branches(table.skeleton))
        and all(has_dtype(framework, dtype) for dtype in set(table.dtypes))
    )
    return Parsed(table, safetensors.PREFIX_BYTES + len(header), size, is_plain)


def verify(parsed: Parsed, data: list[memoryview], what: str, *, offers_verify: bool) -> None:
    """`data` is what follows the header, in order."""
    if parsed.table.checksums is not None:
        start, block_bytes, known = parsed.table.checksums
        damaged = raiser(OpenFile(BytesSource(b"", what), parsed.table), offers_verify=offers_verify)
        Digests(start, parsed.size, block_bytes, known, damaged).hasher(start).update(data)


def new_arrays(parsed: Parsed, framework: Framework) -> tuple[list[Array], list[memoryview]]:
    """Unfilled arrays for a plain message, and their memory in the order of its data."""
    table = parsed.table
    regions = [
        framework.allocate(CPU, shape, dtype, None, None)
        for shape, dtype in zip(table.shapes, table.dtypes, strict=True)
    ]
    in_order = sorted(zip(table.offsets, regions, strict=True), key=itemgetter(0))
    # Each view keeps its array, since a cancelled read of a pipe goes on.
    views = [array_at(each.address, (each.nbytes,), None, UINT8.numpy, each.owner).data for _, each in in_order]
    return [region.owner for region in regions], views


def copy_arrays(parsed: Parsed, data: memoryview, framework: Framework) -> list[Array]:
    """The arrays of a plain message. `data` is what follows the header."""
    table = parsed.table
    if framework is NUMPY:  # in half the time
        rows = zip(table.shapes, table.dtypes, table.offsets, strict=True)
        return [np.ndarray(shape, dtype.numpy, data, offset - parsed.start).copy() for shape, dtype, offset in rows]
    arrays, views = new_arrays(parsed, framework)
    for view in views:
        view[:] = data[: len(view)]
        data = data[len(view) :]
    return arrays


def tree_of(parsed: Parsed, arrays: list[Array]) -> Any:
    if parsed.table.tree is None:
        return dict(zip(parsed.table.names, arrays, strict=True))
    return unflatten(parsed.table.skeleton, arrays)


def decode(parsed: Parsed, message: memoryview, what: str, reader: TreeReader) -> Any:
    """Any message, by the plan of a reader that has no option but `framework`. It may import a framework."""
    delivery = reader.planner.plan(Catalog.of_file(OpenFile(BytesSource(message, what), parsed.table)))
    regions = delivery.allocate(reader.results, delivery.new)
    base = address_of_buffer(message)
    for row, target in zip(delivery.new.rows, regions, strict=True):
        stored = delivery.chosen.catalog.stored(row)
        if stored.nbytes:
            convert(target, stored.viewed(base + stored.address, stored.shape, stored.strides, CPU))
    return delivery.build(regions)
