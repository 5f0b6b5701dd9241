"""A delta: which elements of each segment have changed, and by how many representable values each has moved.

Elements are unsigned integers of their width here, and steps wrap around, so any dtype and any value is exact.
"""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import xxhash
import zstandard

from asynctensor._errors import FormatError
from asynctensor._formats.table import Table
from asynctensor.layout._dtypes import DTYPES, UINT8

Bits: TypeAlias = npt.NDArray[np.unsignedinteger[Any]]
Positions: TypeAlias = npt.NDArray[np.intp]
Hashes: TypeAlias = npt.NDArray[np.uint64]  # one for each segment

SEGMENT_BYTES = 4 << 20
INDEX, DATA = "segments", "data"  # the tensors of the file
INDEX_DTYPE = DTYPES["uint64"]
TREE_KEY = "published.tree"  # in its metadata, if the tree's plain values have changed

_GAP = np.dtype(np.uint32)
_DECODED_AT_ONCE = 1 << 16  # elements
_MOST_WORTHWHILE = 3 / 4  # of a segment's size; arbitrary, as decoding is far slower than copying


class Change(NamedTuple):
    """A row of a delta's index."""

    segment: int
    elements: int  # how many have changed, or 0 where the segment is stored whole
    offset: int  # in the data
    nbytes: int
    check: int  # the hash of the old values of those elements
    hash: int  # of the segment afterwards


class Segments:
    """The pieces into which weights are cut, in the order of their tensors. None crosses two tensors."""

    def __init__(self, sizes: Sequence[int], segment_bytes: int) -> None:
        totals = np.array(sizes, np.int64)
        counts = -(-totals // segment_bytes)
        firsts = np.concatenate([[0], np.cumsum(counts)])
        rows = np.repeat(np.arange(len(totals)), counts)
        starts = (np.arange(len(rows)) - firsts[rows]) * segment_bytes
        self.segment_bytes = segment_bytes
        self.rows: list[int] = rows.tolist()
        self.starts: list[int] = starts.tolist()  # in bytes, within the tensor
        self.sizes: list[int] = np.minimum(totals[rows] - starts, segment_bytes).tolist()
        self._firsts: list[int] = firsts.tolist()

    def __len__(self) -> int:
        return len(self.rows)

    def of_row(self, row: int) -> range:
        return range(self._firsts[row], self._firsts[row + 1])


def hash_of(values: Bits | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(values)  # type: ignore[arg-type]


def digest_of(hashes: Hashes) -> str:
    return xxhash.xxh3_128_hexdigest(hashes.tobytes())


class _Codecs(threading.local):
    def __init__(self) -> None:
        # Nearly all of the gain is from the entropy coder, and short matches only disturb that.
        parameters = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6, window_log=17)
        self.compressor = zstandard.ZstdCompressor(compression_params=parameters)
        self.decompressor = zstandard.ZstdDecompressor()


_codecs = _Codecs()


def encode(old: Bits, new: Bits) -> tuple[int, int, bytes | None] | None:
    """None if they are equal. Otherwise a change's `elements`, `check` and data, which is None if it would not pay."""
    positions = (old != new).nonzero()[0]
    elements = len(positions)
    if not elements:
        return None
    # Where most elements change, each of these arrays is as large as the segment or larger, so few live at once.
    before = old.take(positions)
    check = hash_of(before)
    moved = new.take(positions)
    moved -= before
    del before
    gaps = positions.astype(_GAP)
    del positions
    gaps[1:] -= gaps[:-1] + _GAP.type(1)
    folded = moved.view(f"i{old.itemsize}")
    signs = folded >> (8 * old.itemsize - 1)
    folded <<= 1
    folded ^= signs  # small steps in either direction become small numbers
    del signs
    frame = _codecs.compressor.compressobj(gaps.nbytes + folded.nbytes)
    parts = []
    for words in (gaps, folded):
        for plane in words.view(np.uint8).reshape(elements, -1).T:
            # A block for each plane, and so a code of its own, since their statistics differ.
            parts += [frame.compress(plane.copy().data), frame.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)]
    data = b"".join([*parts, frame.flush()])
    return (elements, check, data) if len(data) < _MOST_WORTHWHILE * new.nbytes else (0, 0, None)


def decode(data: Bits, elements: int, bits: np.dtype[Any], size: int, what: str) -> tuple[Positions, Bits]:
    """Where to add, and what, in a segment of `size` elements. It never expands more than `elements` imply."""
    return _decode_planes(_decompress(data, elements, bits, what), bits, 0, size, what)


def add_to(values: Bits, data: Bits, elements: int, what: str) -> None:
    """Apply a change to a whole segment. It is decoded in parts, since its positions may take far more memory."""
    planes = _decompress(data, elements, values.dtype, what)
    first = 0
    for start in range(0, elements, _DECODED_AT_ONCE):
        part = planes[:, start : start + _DECODED_AT_ONCE]
        positions, steps = _decode_planes(part, values.dtype, first, len(values), what)
        values[positions] += steps
        first = int(positions[-1]) + 1


def _decompress(data: Bits, elements: int, bits: np.dtype[Any], what: str) -> npt.NDArray[np.uint8]:
    """Give a row for each plane."""
    expected = elements * (_GAP.itemsize + bits.itemsize)
    try:
        if zstandard.frame_content_size(data.data) != expected:
            raise zstandard.ZstdError(f"it does not state the {expected} bytes that its elements take")
        planes = np.frombuffer(_codecs.decompressor.decompress(data.data, allow_extra_data=False), np.uint8)
    except zstandard.ZstdError as error:
        raise FormatError(f"{what} has a change that cannot be decompressed: {error}") from None
    return planes.reshape(-1, elements)


def _decode_planes(
    planes: npt.NDArray[np.uint8], bits: np.dtype[Any], first: int, size: int, what: str
) -> tuple[Positions, Bits]:
    """The first gap counts from element `first`."""
    gaps = _joined(planes[: _GAP.itemsize], _GAP)
    folded = _joined(planes[_GAP.itemsize :], bits)
    positions = np.add(gaps, 1, dtype=np.intp)
    positions[0] += first - 1
    if np.cumsum(positions, out=positions)[-1] >= size:
        raise FormatError(f"{what} changes element {positions[-1]} of a segment that has {size}")
    return positions, ((folded >> 1) ^ -(folded & 1)).view(bits)


def _joined(planes: npt.NDArray[np.uint8], dtype: np.dtype[Any]) -> Bits:
    columns = np.empty(planes.shape[::-1], np.uint8)
    for position, plane in enumerate(planes):
        columns[:, position] = plane
    return columns.view(dtype)[:, 0]


def check_table(table: Table, what: str) -> None:
    is_laid_out = table.names == [INDEX, DATA] and table.dtypes == [INDEX_DTYPE, UINT8] and not table.details
    if not (is_laid_out and table.shapes[0][1:] == (len(Change._fields),) and len(table.shapes[1]) == 1):
        raise FormatError(f"{what} is not laid out as a delta: it must hold only {INDEX!r} and {DATA!r}")


def checked_changes(index: Hashes, data_bytes: int, segments: Segments, widths: list[int], what: str) -> list[Change]:
    """`widths` has the size of an element of each tensor."""
    if len(index) > len(segments):
        raise FormatError(f"{what} changes {len(index)} segments, but the weights have {len(segments)}")
    changes = list(map(Change._make, index.tolist()))
    last = -1
    for change in changes:
        if not last < change.segment < len(segments):
            raise FormatError(f"{what} names segment {change.segment}, which is out of order or does not exist")
        last = change.segment
        size = segments.sizes[change.segment]
        fits = change.elements * widths[segments.rows[last]] <= size if change.elements else change.nbytes == size
        if not fits or change.offset + change.nbytes > data_bytes:
            raise FormatError(f"{what} has a change that does not fit segment {last}, or lies outside the file")
    return changes
