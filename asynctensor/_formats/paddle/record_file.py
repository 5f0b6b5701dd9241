"""A file of Paddle records back to back: one tensor, or a model's combined parameters."""

import math
import struct
from collections.abc import Callable

from asynctensor._errors import FormatError, LimitError
from asynctensor._formats.cursor import Cursor
from asynctensor._formats.detect import DetectedFile
from asynctensor._formats.limits import check_tensor_count
from asynctensor._formats.paddle.record import PREFIX_BYTES, descriptor_length, encode_lod_header, parse_descriptor
from asynctensor._formats.paddle.sidecar import record_names
from asynctensor._formats.safetensors.writer import Entries
from asynctensor._formats.table import ByteRanges, Detail, Table
from asynctensor._trees.walk import Branch, Slot, nodes
from asynctensor._types import Skeleton
from asynctensor.layout._dtypes import DType
from asynctensor.layout._lod import checked_lod

MAX_LOD_LEVELS = 64

_LOD_PREFIX = struct.Struct("<IQ")


def read_table(file: DetectedFile) -> Table:
    cursor = Cursor(file)
    # Byte 8 is a protobuf tag in a bare record, and a high byte of the level count in the other kind.
    has_lod = cursor.peek(9)[8:] == b"\0"
    table = Table("paddle")
    try:
        _add_record(table, cursor, has_lod)
    except FormatError:
        if has_lod and _is_selected_rows(file):
            raise FormatError(
                f"{file.name} holds a Paddle SelectedRows, which is sparse; only dense tensors can be read"
            ) from None
        raise
    while cursor.remaining:
        check_tensor_count(len(table.names) + 1, file)
        _add_record(table, cursor, has_lod)

    rows = range(len(table.names))
    if has_lod and (names := record_names(table, file.name, file.sibling)) is not None:
        table.names = names
    elif len(rows) == 1:
        table.names = [""]
        table.tree = (Slot(0),)
    else:
        table.tree = (Branch("list", rows, [Slot(row) for row in rows]),)
    return table


def encode_headers(entries: Entries, skeleton: Skeleton, label: Callable[[str], str]) -> dict[int, bytes]:
    """Records have no names. Paddle expects named ones sorted by name, and a list keeps its order."""
    if not entries:
        raise FormatError("a Paddle file needs at least one tensor")
    if type(skeleton) is Branch and skeleton.kind in ("list", "tuple"):
        rows: list[int] = [node for _, node in nodes(skeleton) if type(node) is Slot]  # a file's rows are in any order
    else:
        rows = sorted(range(len(entries)), key=entries.names.__getitem__)
    return {
        row: encode_lod_header(entries.dtypes[row], entries.shapes[row], entries.lods[row], label(entries.names[row]))
        for row in rows
    }


def _add_record(table: Table, cursor: Cursor, has_lod: bool) -> None:
    row = len(table.names)
    record = f"record {row} (at byte {cursor.position})"
    what = f"{cursor.file.name}: {record}"
    levels = _read_levels(cursor, record, what) if has_lod else []
    dtype, shape, offset = _read_bare(cursor, record, what)
    try:
        lod = checked_lod(levels, shape) if levels else None
    except ValueError as error:
        raise FormatError(f"{what} has an invalid LoD: {error}") from None
    table.add(str(row), dtype, shape, offset, Detail(lod=lod) if lod else None)


def _read_levels(cursor: Cursor, record: str, what: str) -> list[tuple[int, ...]]:
    part = f"the LoD of {record}"
    version, count = _LOD_PREFIX.unpack(cursor.take(_LOD_PREFIX.size, part))
    if version != 0:
        raise FormatError(f"{what} is not a Paddle tensor record: its version is {version}, not 0")
    if count > MAX_LOD_LEVELS:
        raise LimitError(f"{what} has {count} LoD levels; the limit is {MAX_LOD_LEVELS}")
    levels = []
    for depth in range(count):
        nbytes = int.from_bytes(cursor.take(8, part), "little")
        if nbytes % 8:
            raise FormatError(f"{what} has {nbytes} bytes in LoD level {depth}, which is not a multiple of 8")
        offsets = cursor.take(nbytes, part)
        levels.append(struct.unpack(f"<{nbytes // 8}Q", offsets))
    return levels


def _read_bare(cursor: Cursor, record: str, what: str) -> tuple[DType, tuple[int, ...], int]:
    part = f"the header of {record}"
    length = descriptor_length(cursor.take(PREFIX_BYTES, part), what)
    dtype, shape = parse_descriptor(cursor.take(length, part), what)
    return dtype, shape, cursor.skip(math.prod(shape) * dtype.itemsize, f"{record}, {dtype.name} of shape {shape},")


def _is_selected_rows(file: ByteRanges) -> bool:
    """Row ids and a height stand where the LoD would. They never pass for a valid LoD, so this only picks a message."""
    cursor = Cursor(file)
    try:
        _, count = _LOD_PREFIX.unpack(cursor.take(_LOD_PREFIX.size, ""))
        cursor.skip(8 * count + 8, "")
        _, shape, _ = _read_bare(cursor, "", "")
    except FormatError:
        return False
    return not cursor.remaining and shape[:1] == (count,)
