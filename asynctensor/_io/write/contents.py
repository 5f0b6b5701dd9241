"""The bytes of one file to be written, in each format. What a format cannot hold is refused here."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from asynctensor._engine.plans.write import header_region
from asynctensor._engine.regions import Regions, pick
from asynctensor._engine.write_file import FileContents
from asynctensor._errors import FormatError
from asynctensor._formats.registry import writable_formats
from asynctensor._formats.safetensors.writer import Header, widest_first
from asynctensor._formats.table import Shard
from asynctensor._interop.capture import label
from asynctensor._io.write import torch_file
from asynctensor._io.write.payload import Payload
from asynctensor._trees.walk import Branch, Slot, nodes

_NPZ = ".npz"


def choose_format(format: str | None, name: str) -> str:
    """The caller's `format=`, checked, or else the one that the file's name says."""
    formats = writable_formats()
    if format is None:
        suffix = _suffix_of(name)
        if suffix == _NPZ:
            raise ValueError(
                f"{name} is named as NumPy's .npz, which can be read but not written; name it .safetensors, or pass "
                'format="safetensors" to write that under this name'
            )
        return next((each for each in formats if suffix in formats[each].suffixes), "safetensors")
    if not isinstance(format, str) or format not in formats:
        raise ValueError(f"format is {format!r}; it must be one of {', '.join(map(repr, formats))}")
    return format


def is_named_as_another_format(name: str) -> bool:
    """Whether the name says a format other than safetensors."""
    return _suffix_of(name) == _NPZ or choose_format(None, name) != "safetensors"


def _suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def check_fits(format: str, payload: Payload, metadata: Mapping[str, str]) -> None:
    if format == "safetensors":
        payload.entries.check()
    elif metadata:
        raise FormatError(f"the {format} format has no place for metadata; use safetensors")
    elif format == "torch":
        torch_file.check_fits(payload)
    else:
        contents_of(format, payload, metadata, checksum=False)


def contents_of(format: str, payload: Payload, metadata: Mapping[str, str], *, checksum: bool) -> FileContents:
    if format == "safetensors":
        rows = range(len(payload.entries))
        return safetensors_contents(payload, rows, metadata, checksum=checksum, tree=payload.description())
    if format == "torch":
        return torch_file.contents(payload, checksum=checksum)
    for name, node in nodes(payload.skeleton):
        if type(node) is not Slot and (type(node) is not Branch or node.kind in ("tagged", "object")):
            leaf = repr(name) if name else "the tree"
            raise FormatError(f"the {format} format holds only arrays, and {leaf} is not one; use safetensors")
    if packed := [entry for entry in payload.entries if entry.packed]:
        raise FormatError(f"the {format} format has no type for the sub-byte values of {label(packed[0].name)}")
    headers = writable_formats()[format].load().encode_headers(payload.entries, payload.skeleton, label)
    return records_contents(payload, headers)


def safetensors_contents(
    payload: Payload,
    rows: Sequence[int],
    metadata: Mapping[str, str],
    *,
    checksum: bool,
    tree: tuple[Any] | None = None,
    shard: Shard | None = None,
    alignment: int = 4096,
) -> FileContents:
    """A file of these `rows` of the payload."""
    entries = payload.entries.take(rows)
    order = widest_first(entries)
    header = Header(entries, order, metadata=metadata, tree=tree, shard=shard, checksum=checksum, alignment=alignment)
    regions = payload.regions.take(rows).take(order)
    dtypes = pick(entries.dtypes, order)
    return FileContents(regions, dtypes, header, checksum, payload.fetch)


def records_contents(payload: Payload, headers: Mapping[int, bytes]) -> FileContents:
    """Each row of `headers` after its header, in their order."""
    regions = []
    dtypes = []
    for row, header in headers.items():
        regions += [first := header_region(header), payload.regions[row]]
        dtypes += [first.dtype, payload.entries.dtypes[row]]
    return FileContents(Regions.of(regions), dtypes, fetch=payload.fetch)
