"""Read a safetensors header, with the tree and checksums that our own files add to it."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain, filterfalse
from operator import itemgetter, lt, mul, sub
from typing import Any

from asynctensor._errors import FormatError, LimitError
from asynctensor._formats import seal
from asynctensor._formats.detect import describe_prefix
from asynctensor._formats.limits import budget_of, parse_json
from asynctensor._formats.safetensors.dtypes import DTYPE_OF_CODE, PACKED_BITS
from asynctensor._formats.table import (
    DIGEST_BYTES,
    MAX_HEADER_BYTES,
    ByteRanges,
    Checksums,
    Detail,
    Shard,
    Table,
    checked_nbytes,
)
from asynctensor._trees.describe import skeleton_of
from asynctensor.layout._dtypes import UINT8
from asynctensor.layout._lod import checked_lod

PREFIX_BYTES = 8
METADATA_KEY = "__metadata__"
OWN_KEYS = "asynctensor."  # how our keys in the metadata begin
_SMALLEST_BLOCK = 4096


def header_length(prefix: bytes, what: str) -> int:
    length = int.from_bytes(prefix, "little")
    if length > MAX_HEADER_BYTES:
        if other := describe_prefix(prefix):
            raise FormatError(f"{what} seems to be not safetensors, but {other}")
        raise LimitError(f"{what} claims a safetensors header of {length} bytes; the limit is {MAX_HEADER_BYTES}")
    return length


def check_text(text: str, role: str) -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        raise FormatError(f"{role} {text!r:.80} is not valid Unicode, which safetensors needs") from None


def read_table(file: ByteRanges) -> Table:
    if file.size < PREFIX_BYTES:
        raise FormatError(f"{file.name} has {file.size} bytes, too few for safetensors; it may be truncated")
    length = header_length(file.read(0, PREFIX_BYTES), file.name)
    if PREFIX_BYTES + length > file.size:
        raise FormatError(
            f"the header of {file.name} ends at byte {PREFIX_BYTES + length}, but the file has {file.size} bytes; "
            "it may be truncated"
        )
    budget_of(file).spend(header_bytes=length)
    return parse_header(file.read(PREFIX_BYTES, length), file.name, file.size)[0]


def parse_header(header: bytes, what: str, size: int | None = None) -> tuple[Table, int]:
    """Gives the table and the size of the whole file, which must be `size` if that is known."""
    entries = _json_object(header, what, _as_row)
    metadata = entries.pop(METADATA_KEY, None)
    metadata = {} if metadata is None else metadata
    if type(metadata) is not dict or not all(type(value) is str for value in metadata.values()):
        raise FormatError(f"the {METADATA_KEY} of {what} is not a mapping of strings to strings")
    sealed = seal.is_sealed(header, metadata, what)
    table = Table("safetensors", names=list(entries))
    for name in filterfalse(str.isascii, table.names):  # JSON can spell a lone surrogate, which no writer takes
        check_text(name, f"in {what}, the name")
    start = PREFIX_BYTES + len(header)
    begins, ends = _fill_columns(table, list(entries.values()), what)
    end = start + _check_coverage(table.names, begins, ends, what, start, size)
    table.offsets = [start + begin for begin in begins]
    table.metadata = {key: value for key, value in metadata.items() if not key.startswith(OWN_KEYS)}
    if sealed:
        _add_own_content(table, metadata.get(seal.CONTENT_KEY, ""), what, (start, end))
        return table, end
    if metadata.get("format") == "pt":
        table.origins = ["torch"] * len(table.names)
    if seal.CONTENT_KEY in metadata:
        with suppress(FormatError):  # rewritten by another tool: the tree is kept only while it still fits
            _add_own_content(table, metadata[seal.CONTENT_KEY], what, None)
    return table, end


def _as_row(fields: dict[str, Any]) -> Any:
    """Turns each entry into a tuple as it is parsed. Tens of thousands of live dicts and lists would set off
    full collections, and a call into Python lets an event loop have the GIL meanwhile.
    """
    shape = fields.get("shape")
    offsets = fields.get("data_offsets")
    if type(shape) is list and type(offsets) is list and len(offsets) == 2 and type(fields.get("dtype")) is str:
        return fields["dtype"], tuple(shape), offsets[0], offsets[1]
    return fields


def _json_object(header: bytes | str, what: str, hook: Callable[[Any], Any] | None = None) -> dict[str, Any]:
    parsed = parse_json(
        header, f"the header of {what}", too_deep="is nested too deeply", invalid="is not valid JSON: {}", hook=hook
    )
    if type(parsed) is not dict:
        raise FormatError(f"the header of {what} is not a JSON object")
    return parsed


def _fill_columns(table: Table, entries: list[Any], what: str) -> tuple[list[int], list[int]]:
    """Column by column and once per distinct shape, for speed. Anything unusual goes row by row instead."""
    if set(map(type, entries)) == {tuple}:
        codes, shapes, begins, ends = (list(map(itemgetter(column), entries)) for column in range(4))
        # 1.0 and True equal 1, so types are checked before shapes are told apart.
        if set(map(type, chain(chain.from_iterable(shapes), begins, ends))) == {int}:
            with suppress(KeyError, FormatError):
                dtypes = list(map(DTYPE_OF_CODE.__getitem__, codes))
                sizes = {shape: checked_nbytes(shape, 8, what) // 8 for shape in set(shapes)}
                needed = map(mul, map(sizes.__getitem__, shapes), [dtype.itemsize for dtype in dtypes])
                if list(needed) == list(map(sub, ends, begins)):
                    table.dtypes = dtypes
                    table.shapes = shapes
                    return begins, ends
    ranges = [_add_row(table, row, entry, what) for row, entry in enumerate(entries)]
    return [begin for begin, _ in ranges], [end for _, end in ranges]


def _add_row(table: Table, row: int, entry: object, what: str) -> tuple[int, int]:
    what = f"tensor {table.names[row]!r:.200} of {what}"
    if type(entry) is not tuple:
        raise FormatError(f"{what} lacks a dtype, a shape or a pair of data_offsets")
    code = entry[0]
    shape = list(entry[1])
    offsets = list(entry[2:])
    if any(type(offset) is not int for offset in offsets):
        raise FormatError(f"the data_offsets of {what} are not two whole numbers")
    if code not in DTYPE_OF_CODE and code not in PACKED_BITS:
        raise FormatError(f"{what} has the unknown dtype {code!r:.40}")
    dtype = DTYPE_OF_CODE.get(code, UINT8)
    nbytes = checked_nbytes(shape, dtype.itemsize, what)
    if bits := PACKED_BITS.get(code):
        nbytes, spare = divmod(nbytes * bits, 8)
        if spare:
            raise FormatError(f"{what} has {math.prod(shape)} values of {bits} bits, which do not fill whole bytes")
        table.details[row] = Detail(packed=(code, tuple(shape)))
        shape = [nbytes] if shape[-1] * bits % 8 else [*shape[:-1], shape[-1] * bits // 8]
    if offsets[1] - offsets[0] != nbytes:
        raise FormatError(f"{what} needs {nbytes} bytes for {code} {shape}, but its data_offsets are {offsets}")
    table.dtypes.append(dtype)
    table.shapes.append(tuple(shape))
    return offsets[0], offsets[1]


def _check_coverage(
    names: list[str], begins: list[int], ends: list[int], what: str, start: int, size: int | None
) -> int:
    """The tensors must tile the data, without gaps or overlaps. Gives the length of the data."""
    rows: Sequence[int] = range(len(names))
    if not all(map(lt, begins, begins[1:])):
        rows = sorted(rows, key=lambda row: (begins[row], ends[row]))
    position = 0
    for row in rows:
        if begins[row] != position:
            fault = "leaves a gap after" if begins[row] > position else "overlaps"
            raise FormatError(
                f"tensor {names[row]!r:.200} of {what} starts at {begins[row]}, and so {fault} the data before it, "
                f"which ends at {position}"
            )
        position = ends[row]
        if size is not None and start + position > size:
            raise FormatError(
                f"tensor {names[row]!r:.200} ends at byte {start + position}, but {what} has {size} bytes; "
                "it may be truncated"
            )
    if size is not None and start + position != size:
        raise FormatError(f"{what} has {size} bytes, but its last tensor ends at byte {start + position}")
    return position


def _add_own_content(table: Table, text: str, what: str, data: tuple[int, int] | None) -> None:
    """`data` is the range that the checksums cover, or None where they are not to be trusted."""
    content = _json_object(text, what)
    rows = {name: row for row, name in enumerate(table.names)} if {"tree", "lod"} & content.keys() else {}
    tree = (skeleton_of(content["tree"], rows, what),) if "tree" in content else None
    try:
        lods = {rows[name]: checked_lod(lod, table.shapes[rows[name]]) for name, lod in content.get("lod", {}).items()}
        if data is not None:
            _add_sealed_content(table, content, *data)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise FormatError(f"{what} has malformed asynctensor metadata ({error!r:.120})") from None
    table.tree = tree
    for row, lod in lods.items():
        table.details.setdefault(row, Detail()).lod = lod


def _add_sealed_content(table: Table, content: dict[str, Any], start: int, end: int) -> None:
    if not content.get("own_format"):
        table.metadata.pop("format", None)  # we added it, for the readers that demand it
    runs = [(str(origin), int(count)) for origin, count in content["origins"]]
    if any(count < 1 for _, count in runs) or sum(count for _, count in runs) != len(table.names):
        raise ValueError("origins")
    table.origins = [origin for origin, count in runs for _ in range(count)]
    table.set_dim_orders(content.get("dim_orders", {}), "its header")
    table.tied_to = {name: str(first) for name, first in content.get("ties", {}).items()}
    if "blocks" in content:
        block_bytes = content["block_bytes"]
        digests = bytes.fromhex(content["blocks"])
        if type(block_bytes) is not int or block_bytes < _SMALLEST_BLOCK:
            raise ValueError("block_bytes")
        if len(digests) != DIGEST_BYTES * -(-(end - start) // block_bytes):
            raise ValueError("blocks")
        table.checksums = Checksums(start, block_bytes, digests)
    if "shard" in content:
        shard = content["shard"]
        tree = (shard["tree"],) if "tree" in shard else None
        table.shard = Shard(str(shard["save"]), int(shard["index"]), int(shard["count"]), tree)
