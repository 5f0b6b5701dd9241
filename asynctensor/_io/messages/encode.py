"""Make a whole message on the caller's thread, of host arrays that have their values already."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from asynctensor._devices.memory import MEMORY
from asynctensor._devices.place import CPU
from asynctensor._engine import ordering
from asynctensor._engine.allocate import allocate
from asynctensor._engine.checksums import Digests
from asynctensor._engine.footprint import Footprint
from asynctensor._engine.region import Region, Shape
from asynctensor._engine.regions import Regions
from asynctensor._engine.transport.convert import convert
from asynctensor._formats.safetensors.writer import Entries, Entry, Header, widest_first
from asynctensor._interop.capture import describe
from asynctensor._interop.frameworks.registry import ARRAY_TYPES, NUMPY, TORCH, framework_of, is_array
from asynctensor._io.write.contents import check_fits
from asynctensor._io.write.payload import CapturedPayload
from asynctensor._runtime.settings import KIB
from asynctensor._trees.composites import may_be_composite
from asynctensor._trees.describe import describe_tree
from asynctensor._trees.walk import Opens, flatten, is_flat
from asynctensor._types import Array, DTypeLike, Tree
from asynctensor.layout._dtypes import DType

ALIGNMENT = 64  # of a message's data

# A server sends the same few headers again and again, so short ones are remembered. These bounds are arbitrary.
_MOST_REMEMBERED = 256
_MOST_PLAIN_ARRAYS = 64
_LONGEST_REMEMBERED_TEXT = 4 * KIB

_UNTIL_SENT = "leave it unchanged until the whole message has been sent, or send a copy"

_Row = tuple[str, DType, Shape, int, str]  # the first fields of an `Entry`


class _Layout(NamedTuple):
    header: Header
    order: Sequence[int]  # of the rows in the data
    encoded: bytes  # the header, unless it has checksums


class Encoded(NamedTuple):
    data: bytes
    tensor_bytes: int


def prepare(tree: Tree, dtype: DTypeLike, checksum: bool, most_bytes: float) -> Encoded | CapturedPayload:
    """Give the whole message if its tensors are at hand and have up to `most_bytes`, or else the payload for a job."""
    if dtype is None and (encoded := _encode_plain(tree, checksum, most_bytes)) is not None:
        return encoded
    payload = CapturedPayload(tree, dtype, advice=None)
    check_fits("safetensors", payload, {})
    if payload.regions.nbytes <= most_bytes and _is_at_hand(payload):
        return _encode_payload(payload, checksum)
    payload.take(_UNTIL_SENT)
    return payload


def record_payload(array: Tree) -> CapturedPayload:
    return CapturedPayload(array, advice=_UNTIL_SENT, opens=Opens.CONTAINERS)


def _encode_plain(tree: Tree, checksum: bool, most_bytes: float) -> Encoded | None:
    """The commonest message, without the cost of a payload: a few separate arrays in C order. None for any other."""
    if (found := _short_tree(tree)) is None:
        return None
    names, leaves, description = found
    regions = []
    rows = []
    addresses = set()
    nbytes = 0
    for name, array in zip(names, leaves, strict=True):
        framework = framework_of(array)
        if framework is not NUMPY and framework is not TORCH:
            return None
        region = describe(framework, array, name)
        nbytes += region.nbytes
        if region.place is not CPU or region.strides is not None or region.flags or nbytes > most_bytes:
            return None
        regions.append(region)
        addresses.add(region.address)
        rows.append((name, region.dtype, region.shape, region.nbytes, framework.name))
    if len(addresses) < len(regions):  # they may be tied
        return None
    if ordering.has_writers() and not ordering.is_free(Footprint.of(*regions)):
        return None
    return _join(_plain_layout(tuple(rows), description, checksum), regions, checksum)


def _short_tree(tree: Tree) -> tuple[list[str], list[Array], str] | None:
    """The names, the arrays and the JSON of the tree, which a flat dict lacks. None if too long to remember."""
    description = ""
    if _is_dict_of_arrays(tree):
        names = list(tree)
        leaves = list(tree.values())
    else:
        skeleton, names, leaves = flatten(tree, is_array, array_types=ARRAY_TYPES, opens=Opens.VALUES)
        if len(leaves) > _MOST_PLAIN_ARRAYS or len(set(names)) < len(names):
            return None
        if not is_flat(skeleton):
            try:
                description = json.dumps(describe_tree(skeleton))
            except TypeError:  # a stored object, or a mistake that the payload explains
                return None
    if len(description) + sum(map(len, names)) > _LONGEST_REMEMBERED_TEXT:
        return None
    return names, leaves, description


def _is_dict_of_arrays(tree: Tree) -> bool:
    """Whether it is a short, flat dict, which needs no walk."""
    if type(tree) is not dict or len(tree) > _MOST_PLAIN_ARRAYS:
        return False
    for key, value in tree.items():
        kind: type = type(value)
        if type(key) is not str or kind not in ARRAY_TYPES or may_be_composite(kind):
            return False
    return True


@lru_cache(maxsize=_MOST_REMEMBERED)
def _plain_layout(rows: tuple[_Row, ...], description: str, checksum: bool) -> _Layout:
    entries = Entries.of(Entry(*row) for row in rows)
    entries.check()
    return _layout(entries, (json.loads(description),) if description else None, checksum)


def _layout(entries: Entries, tree: tuple[object] | None, checksum: bool) -> _Layout:
    order = widest_first(entries)
    header = Header(entries, order, metadata={}, tree=tree, checksum=checksum, alignment=ALIGNMENT)
    return _Layout(header, order, b"" if checksum else header.encode())


def _is_at_hand(payload: CapturedPayload) -> bool:
    """Whether the host may read all of its arrays now."""
    regions = payload.regions
    if payload.objects or payload.streams.holds_the_host or not all(each.is_host for each in payload.captured.places):
        return False
    if any(region.resolve is not None for region in regions.irregular.values()):
        return False
    return not ordering.has_writers() or ordering.is_free(Footprint(regions))


def _encode_payload(payload: CapturedPayload, checksum: bool) -> Encoded:
    dtypes = payload.entries.dtypes
    stored = payload.regions.take(range(len(dtypes)))
    for row in payload.regions.converted_rows(dtypes):
        source = stored[row]
        stored[row] = allocate(CPU, source.shape, dtypes[row])
        if source.nbytes:
            convert(stored[row], source)
    return _join(_layout(payload.entries, payload.description(), checksum), stored, checksum)


def _join(layout: _Layout, regions: list[Region] | Regions, checksum: bool) -> Encoded:
    header, order, encoded = layout
    views = []
    for row in order:
        region = regions[row]
        views.append(MEMORY[region.address : region.address + region.nbytes])
    if checksum:
        digests = Digests(0, header.data_bytes, header.block_bytes)
        digests.hasher(0).update(views)
        encoded = header.encode(digests.values)
    return Encoded(b"".join([encoded, *views]), header.data_bytes)
