"""NumPy's `.npy`: a magic, a Python dict literal and one array."""

import json
import re
from collections.abc import Callable
from typing import Any

from asynctensor._errors import FormatError, LimitError
from asynctensor._formats.advice import advice_for
from asynctensor._formats.cursor import Cursor
from asynctensor._formats.limits import quoted
from asynctensor._formats.numpy_types import array_detail, parse_dtype
from asynctensor._formats.safetensors.writer import Entries
from asynctensor._formats.table import ByteRanges, Table, checked_nbytes
from asynctensor._trees.walk import Slot
from asynctensor._types import Skeleton
from asynctensor.layout._dtypes import DTYPES, DType

MAGIC = b"\x93NUMPY"
MAX_NPY_HEADER_BYTES = 1 << 20

_ALIGNMENT = 64
# By version: the width of the header's length, and the header's encoding.
_VERSIONS = {(1, 0): (2, "latin-1"), (2, 0): (4, "latin-1"), (3, 0): (4, "utf-8")}
# What a header spells otherwise than JSON: strings, tuples, booleans, final commas and Python 2's longs.
_PYTHON_SYNTAX = re.compile(r"""u?'([^'\\]*)'|u?"([^"\\]*)"|[()\\]|True|False|,(?=\s*[)\]}])|(?<=[0-9])L""")
_AS_JSON = {"(": "[", ")": "]", "True": "true", "False": "false", ",": "", "L": " ", "\\": "\0"}


def read_table(file: ByteRanges) -> Table:
    description, fortran_order, shape, offset = read_header(file)
    dtype, swapped = checked_dtype(description, shape, file.size - offset, file.name)
    table = Table("npy", tree=(Slot(0),))
    table.add("", dtype, shape, offset, array_detail(shape, fortran_order, swapped))
    return table


def header_bytes(start: bytes) -> int:
    """How much `read_header` needs of a file that starts so."""
    width = 2 if start[6:7] == b"\1" else 4
    return 8 + width + min(int.from_bytes(start[8 : 8 + width], "little"), MAX_NPY_HEADER_BYTES)


def read_header(file: ByteRanges) -> tuple[object, bool, tuple[Any, ...], int]:
    """The description of the dtype, whether the order is Fortran's, the shape, and where the payload starts."""
    cursor = Cursor(file)
    start = cursor.take(len(MAGIC) + 2, "the .npy magic")
    if not start.startswith(MAGIC):
        raise FormatError(f"{file.name} is not a .npy file: it starts with {start.hex(' ')}")
    version = start[-2], start[-1]
    if version not in _VERSIONS:
        raise FormatError(f"{file.name} has .npy version {version[0]}.{version[1]}; 1.0, 2.0 and 3.0 can be read")
    width, encoding = _VERSIONS[version]
    length = int.from_bytes(cursor.take(width, "the length of the .npy header"), "little")
    if length > MAX_NPY_HEADER_BYTES:
        raise LimitError(f"{file.name} has a .npy header of {length} bytes; the limit is {MAX_NPY_HEADER_BYTES}")
    return *_parse_header(cursor.take(length, "the .npy header"), encoding, file.name), cursor.position


def checked_dtype(description: object, shape: tuple[Any, ...], stored: int, what: str) -> tuple[DType, bool]:
    """As `parse_dtype`, for an array that must fill the `stored` bytes after its header."""
    dtype, swapped = parse_dtype(description, what)
    nbytes = checked_nbytes(shape, dtype.itemsize, what)
    array = f"the {dtype.name} array of shape {shape}"
    if stored < nbytes:
        raise FormatError(f"{what}: {array} needs {nbytes} bytes, but {stored} are stored; the file may be truncated")
    if stored > nbytes:
        raise FormatError(f"{what} has {stored - nbytes} bytes after {array}; it is damaged, or holds several arrays")
    return dtype, swapped


def encode_headers(entries: Entries, skeleton: Skeleton, label: Callable[[str], str]) -> dict[int, bytes]:
    if type(skeleton) is not Slot:
        raise FormatError(f"a .npy file holds one array without a name, not a tree of {len(entries)}")
    entry = entries[0]
    if entry.lod:
        raise FormatError("a .npy file has no place for the tensor's LoD; use safetensors or paddle")
    return {0: encode_header(entry.dtype, entry.shape, label(entry.name))}


def encode_header(dtype: DType, shape: tuple[int, ...], what: str) -> bytes:
    """All that comes before a little-endian payload in C order. `what` names the file and the tensor."""
    checked_nbytes(shape, dtype.itemsize, what)
    text = _header_text(dtype, shape, what)
    if text is None:
        advice = advice_for(dtype, npy_refused=True)
        raise FormatError(f"{what} has dtype {dtype.name}, which .npy cannot name; {advice}")
    if not text.isascii():
        version = (3, 0)
    elif len(text) < 2**16 - _ALIGNMENT:
        version = (1, 0)
    else:
        version = (2, 0)
    width, encoding = _VERSIONS[version]
    header = text.encode(encoding)
    header += b" " * (-(len(MAGIC) + 2 + width + len(header) + 1) % _ALIGNMENT) + b"\n"
    return MAGIC + bytes(version) + len(header).to_bytes(width, "little") + header


def _header_text(dtype: DType, shape: tuple[int, ...], what: str) -> str | None:
    """None if the dtype would be read back as another."""
    if dtype.name in DTYPES and not dtype.in_numpy:
        return None
    try:
        description = dtype.numpy.descr if dtype.numpy.names else dtype.numpy.str
        text = f"{{'descr': {description!r}, 'fortran_order': False, 'shape': {tuple(shape)!r}, }}"
        read_back, _ = parse_dtype(_parse_header(text.encode(), "utf-8", what)[0], what)
    except ValueError:
        return None
    return text if read_back is dtype else None


def _parse_header(header: bytes, encoding: str, name: str) -> tuple[object, bool, tuple[Any, ...]]:
    # Through JSON, since Python's own parser warns about some inputs and runs out of stack on others.
    try:
        fields = json.loads(_PYTHON_SYNTAX.sub(_json_spelling, header.decode(encoding)))
    except (ValueError, RecursionError):
        fields = None
    match fields:
        case {"descr": description, "fortran_order": bool(fortran_order), "shape": list(shape), **rest} if not rest:
            return description, fortran_order, tuple(shape)
    raise FormatError(f"{name} has a damaged .npy header: {quoted(header.decode('latin-1').rstrip())}")


def _json_spelling(found: re.Match[str]) -> str:
    return json.dumps(found[found.lastindex]) if found.lastindex else _AS_JSON[found[0]]
