"""What every reader of headers gives: a table that says where each tensor's bytes are."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import mul
from typing import Any, NamedTuple, Protocol

from asynctensor._errors import FormatError, LimitError
from asynctensor._types import Skeleton
from asynctensor.layout._dims import INT64_MAX
from asynctensor.layout._dtypes import DType
from asynctensor.layout._layout import MAX_RANK, dense_dim_order
from asynctensor.layout._lod import Lod

MAX_HEADER_BYTES = 100_000_000
DIGEST_BYTES = 8  # of each block's checksum
DEVICE_SUFFIX = ":device"  # on an origin, for an array that was saved from a device


class ByteRanges(Protocol):
    """The file being read. Each `read` may be a request to a server, so readers ask for few ranges."""

    @property
    def name(self) -> str:
        """For messages."""

    @property
    def size(self) -> int: ...

    def read(self, offset: int, nbytes: int) -> bytes:
        """Exactly these bytes, which the caller has checked to lie within `size`."""


class Piece(NamedTuple):
    """A run of `nbytes` of payload, at `offset` in the file unless it is encoded.

    `decode` is for payloads that cannot be read in place (deflated, or stored as text). It runs only
    when the tensor is wanted, and gives a buffer in which `offset` counts instead.
    """

    offset: int
    nbytes: int
    decode: Callable[[ByteRanges], bytes] | None = None


class Crc(NamedTuple):
    """The CRC-32 that a zip archive has for the `nbytes` at `offset`."""

    offset: int
    nbytes: int
    value: int


class Located(NamedTuple):
    """Where a tensor lies in a file, and how."""

    offset: int
    detail: "Detail | None"
    crcs: Sequence[Crc]


class StoredBox(NamedTuple):
    """A part of a tensor: `shape` elements from the index `corner` on, in C order at `offset` of a catalog's `file`.

    If there is a `locate`, that reads the file's headers and gives the offset and the order instead.
    """

    corner: tuple[int, ...]
    shape: tuple[int, ...]
    file: int
    offset: int
    locate: Callable[[ByteRanges], Located] | None = None


class Chunked(NamedTuple):
    """A tensor of a distributed checkpoint, which these boxes tile."""

    shape: tuple[int, ...]
    boxes: Sequence[StoredBox]  # in the order of their corners along `dim`
    dim: int = 0
    longest: int = 0  # of the boxes, along `dim`


@dataclass(slots=True)
class Detail:
    """How a tensor differs from one run of little-endian values in C order."""

    strides: tuple[int, ...] | None = None  # in elements; negative only for a part that an index chose
    swapped: bool = False  # big-endian
    conj: bool = False
    neg: bool = False
    lod: Lod | None = None
    # Set where the payload is encoded or split; the table's offset is then unused. One piece spans
    # the tensor from its first element to its last. Several are whole elements, in C order.
    pieces: Sequence[Piece] | None = None
    packed: tuple[str, tuple[int, ...]] | None = None  # the stored type and shape of sub-byte values read as uint8
    chunked: Chunked | None = None  # the offset and strides then count in the whole tensor, as if it were in C order


class Checksums(NamedTuple):
    """One xxh3-64 digest for each block of the bytes from `start` to the end of the file."""

    start: int
    block_bytes: int
    digests: bytes


class Shard(NamedTuple):
    """A file's place among those of one sharded save. The first holds the description of the whole tree."""

    save: str
    position: int
    total: int
    tree: tuple[Any] | None


@dataclass(slots=True)
class Table:
    """One row per tensor, kept in columns since a file may hold 100,000 of them.

    A reader has checked that names are unique and that every tensor lies within the file.
    """

    format: str  # for people: "safetensors", "npy", "paddle", "torch", ...
    names: list[str] = field(default_factory=list)
    dtypes: list[DType] = field(default_factory=list)
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # in the file, of the first element
    details: dict[int, Detail] = field(default_factory=dict)  # by row
    metadata: dict[str, str] = field(default_factory=dict)
    # A skeleton of `_trees.walk` whose slots are rows, in a 1-tuple since None is a tree too.
    # Without one, the file is a dict of its names.
    tree: tuple[Any] | None = None
    origins: list[str] | None = None  # by row, where a file tells: the framework and the kind of place saved from
    dim_orders: dict[int, tuple[int, ...]] = field(default_factory=dict)  # in memory, of the rows not saved in C order
    # The first name of each tensor that was saved under several, by its other names. It may be in another shard.
    tied_to: dict[str, str] = field(default_factory=dict)
    checksums: Checksums | None = None
    shard: Shard | None = None
    # What a pickle holds that cannot be read, by name, as in "a sparse tensor". `tree` lacks these.
    unreadable: dict[str, str] = field(default_factory=dict)
    zipped: bool = False  # so that it has CRC-32s
    crcs: list[Crc] = field(default_factory=list)  # of the entries that are read in place, by offset
    sound: set[Crc] = field(default_factory=set)  # those that a read has found to match
    # The archives within a larger file, each with a function that raises if it is damaged.
    archives: list[tuple[Piece, Callable[[ByteRanges], object]]] = field(default_factory=list)

    def add(self, name: str, dtype: DType, shape: tuple[int, ...], offset: int, detail: Detail | None = None) -> int:
        row = len(self.names)
        self.names.append(name)
        self.dtypes.append(dtype)
        self.shapes.append(shape)
        self.offsets.append(offset)
        if detail is not None:
            self.details[row] = detail
            if detail.strides is not None and (order := dense_dim_order(shape, detail.strides)):
                self.dim_orders[row] = order
        return row

    @property
    def skeleton(self) -> Skeleton:
        """The tree, for code that looks for something in it. It is None for a plain dict of the names."""
        return None if self.tree is None else self.tree[0]

    def set_dim_orders(self, by_name: object, what: str) -> None:
        """Take them from JSON."""
        if not isinstance(by_name, dict):
            raise FormatError(f"the dim orders of {what} are malformed")
        if not by_name:
            return
        row_of = {name: row for row, name in enumerate(self.names)}
        for name, order in by_name.items():
            is_valid = name in row_of and type(order) is list and all(type(dim) is int for dim in order)
            if not is_valid or sorted(order) != list(range(len(self.shapes[row_of[name]]))):
                raise FormatError(f"{what} has a dim order that does not fit {name!r:.200}")
            self.dim_orders[row_of[name]] = tuple(order)

    def lods_of(self, rows: Sequence[int]) -> list[Lod | None]:
        if not self.details:
            return [None] * len(rows)
        return [self.details[row].lod if row in self.details else None for row in rows]

    def nbytes_of(self, rows: Sequence[int]) -> int:
        sizes = map(math.prod, map(self.shapes.__getitem__, rows))
        return sum(map(mul, sizes, [self.dtypes[row].itemsize for row in rows]))


def checked_nbytes(shape: Sequence[object], itemsize: int, what: str) -> int:
    """The size of a shape that came from a file. `what` names the file and the tensor."""
    if len(shape) > MAX_RANK:
        raise LimitError(f"{what} has rank {len(shape)}; the limit is {MAX_RANK}")
    dims = [dim for dim in shape if type(dim) is int and 0 <= dim <= INT64_MAX]
    if len(dims) != len(shape):
        raise FormatError(f"{what} has a shape whose dims are not all whole numbers from 0 to 2**63 - 1")
    # An empty array's other dims must still have strides that fit.
    if math.prod(dim or 1 for dim in dims) * itemsize > INT64_MAX:
        raise FormatError(f"{what} has shape {dims}, which is too large to address")
    return math.prod(dims) * itemsize
