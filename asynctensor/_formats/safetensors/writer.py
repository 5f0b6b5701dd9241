"""Lay out a safetensors file of ours, and write its header."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from json.encoder import encode_basestring
from operator import add
from typing import Any, NamedTuple, TypeVar

from asynctensor._errors import FormatError, LimitError
from asynctensor._formats import seal
from asynctensor._formats.advice import advice_for
from asynctensor._formats.safetensors.dtypes import CODE_OF_DTYPE
from asynctensor._formats.safetensors.reader import METADATA_KEY, OWN_KEYS, PREFIX_BYTES, check_text
from asynctensor._formats.table import DIGEST_BYTES, MAX_HEADER_BYTES, Shard
from asynctensor.layout._dtypes import FLOAT4_X2, DType
from asynctensor.layout._lod import Lod

T = TypeVar("T")

BLOCK_BYTES = 4 << 20
_MOST_BLOCKS = 1 << 20  # blocks grow beyond 4 TiB, to keep the header small
_BLOCKS_FIELD = '\\"blocks\\":\\"'  # as it appears inside the header's JSON string


class Entry(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int, ...]
    nbytes: int
    origin: str = "numpy"  # the framework, with ":device" if it was not on the host
    lod: Lod | None = None
    packed: tuple[str, tuple[int, ...]] | None = None  # the code and shape to store, for sub-byte values
    dim_order: tuple[int, ...] | None = None  # in memory, unless that is C order; a file's bytes are in C order
    tied_to: str | None = None  # the first name of a tensor that has several


@dataclass(slots=True)
class Entries:
    """A column for each field of `Entry`. Indexing gives one."""

    names: list[str] = field(default_factory=list)
    dtypes: list[DType] = field(default_factory=list)
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    origins: list[str] = field(default_factory=list)
    lods: list[Lod | None] = field(default_factory=list)
    packed: list[tuple[str, tuple[int, ...]] | None] = field(default_factory=list)
    dim_orders: list[tuple[int, ...] | None] = field(default_factory=list)
    tied_to: list[str | None] = field(default_factory=list)

    @staticmethod
    def of(entries: Iterable[Entry]) -> "Entries":
        return Entries(*map(list, zip(*entries, strict=True)))

    def _columns(self) -> tuple[list[Any], ...]:
        return (
            self.names,
            self.dtypes,
            self.shapes,
            self.sizes,
            self.origins,
            self.lods,
            self.packed,
            self.dim_orders,
            self.tied_to,
        )

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, row: int) -> Entry:
        return Entry._make([column[row] for column in self._columns()])

    def __iter__(self) -> Iterator[Entry]:
        return map(Entry._make, zip(*self._columns(), strict=True))

    def __add__(self, other: "Entries") -> "Entries":
        return Entries(*map(add, self._columns(), other._columns()))

    def take(self, rows: Sequence[int]) -> "Entries":
        if rows == range(len(self)):
            return self
        return Entries(*[list(map(column.__getitem__, rows)) for column in self._columns()])

    def ties(self) -> dict[int, int]:
        """For each row that is the same tensor as an earlier one of these, that row."""
        if self.tied_to.count(None) == len(self):
            return {}
        row_of = {name: row for row, name in enumerate(self.names)}
        return {row: row_of[first] for row, first in enumerate(self.tied_to) if first in row_of}

    def by_name(self, column: Sequence[T | None]) -> dict[str, T]:
        """The values of one of the columns, for the rows that have any."""
        if column.count(None) == len(column):
            return {}
        return {name: value for name, value in zip(self.names, column, strict=True) if value is not None}

    def check(self) -> None:
        """Raise for the first that safetensors cannot hold."""
        if not (
            CODE_OF_DTYPE.keys() >= set(self.dtypes)
            and FLOAT4_X2 not in self.dtypes
            and METADATA_KEY not in self.names
            and "".join(self.names).isascii()
        ):
            for name, dtype, shape in zip(self.names, self.dtypes, self.shapes, strict=True):
                check_entry(name, dtype, shape)


def check_entry(name: str, dtype: DType, shape: tuple[int, ...]) -> None:
    tensor = repr(name) if name else "the array"
    if dtype not in CODE_OF_DTYPE:
        raise FormatError(f"safetensors has no type for the {dtype.name} of {tensor}; {advice_for(dtype)}")
    if dtype is FLOAT4_X2 and shape == ():
        raise FormatError(f"safetensors counts 4-bit values in the last dim, and {tensor} has none; reshape it to (1,)")
    if name == METADATA_KEY:
        raise FormatError(f"safetensors keeps the name {METADATA_KEY!r} for itself; rename that tensor")
    check_text(name, "the name")


def checked_metadata(metadata: Mapping[str, str] | None) -> dict[str, str]:
    """Our own keys are dropped: they come from a caller who passes on another file's metadata."""
    if metadata is not None and not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a mapping of strings to strings, not a {type(metadata).__name__}")
    for key, value in (metadata or {}).items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"metadata must map strings to strings, but has {key!r:.60}: {value!r:.60}")
        check_text(key + value, "the metadata")
    return {key: value for key, value in (metadata or {}).items() if not key.startswith(OWN_KEYS)}


def widest_first(entries: Entries) -> Sequence[int]:
    """The order of the data. Tensors cannot be padded, and this leaves each aligned to its element size."""
    widths = [-dtype.itemsize for dtype in entries.dtypes]
    return range(len(widths)) if widths == sorted(widths) else sorted(range(len(widths)), key=widths.__getitem__)


class Header:
    """Its length is fixed before the data has been hashed, so that it can be written twice.

    Entries keep their own order in the JSON, which is how a plain dict keeps its key order.
    """

    def __init__(
        self,
        entries: Entries,
        order: Sequence[int],
        *,
        metadata: Mapping[str, str],
        tree: tuple[Any] | None = None,
        shard: Shard | None = None,
        checksum: bool = True,
        block_bytes: int = BLOCK_BYTES,
        alignment: int = 4096,
        least_bytes: int = 0,
    ) -> None:
        *begins, self.data_bytes = accumulate(map(entries.sizes.__getitem__, order), initial=0)
        if order != range(len(entries)):
            begins = [begin for _, begin in sorted(zip(order, begins, strict=True))]
        self.block_bytes = block_bytes * max(1, -(-self.data_bytes // (block_bytes * _MOST_BLOCKS)))
        content = _content(entries, tree, shard, own_format="format" in metadata)
        if checksum:
            content = {"blocks": "", "block_bytes": self.block_bytes, **content}
        fields = {
            seal.VERSION_KEY: str(seal.VERSION),
            seal.DIGEST_KEY: seal.HEADER.blank,
            seal.CONTENT_KEY: json.dumps(content, separators=(",", ":")),
            "format": "pt",  # transformers refuses metadata without it
            **dict(sorted(metadata.items())),
        }
        text = json.dumps(fields, separators=(",", ":"), ensure_ascii=False) + _rows(entries, begins) + "}"
        cut = text.index(_BLOCKS_FIELD) + len(_BLOCKS_FIELD) if checksum else 0
        self._before = seal.OPENING + text[:cut].encode()
        self._after = text[cut:].encode()
        self._digest_bytes = -(-self.data_bytes // self.block_bytes) * DIGEST_BYTES if checksum else 0
        needed = PREFIX_BYTES + len(self._before) + 2 * self._digest_bytes + len(self._after) + seal.LEAST_PADDING
        self.nbytes = -(-max(needed, least_bytes) // alignment) * alignment
        if self.nbytes - PREFIX_BYTES > MAX_HEADER_BYTES:
            raise LimitError(
                f"the header would have {self.nbytes} bytes, and safetensors allows {MAX_HEADER_BYTES}; "
                "store long lists and bytes as arrays, or put fewer tensors in one file"
            )

    def encode(self, digests: bytes | bytearray | None = None) -> bytes:
        """With its length in front. Without `digests`, those of the data are blank."""
        blocks = (bytes(self._digest_bytes) if digests is None else digests).hex().encode()
        text = (self._before + blocks + self._after).ljust(self.nbytes - PREFIX_BYTES)
        return len(text).to_bytes(PREFIX_BYTES, "little") + seal.HEADER.fill(text)


def _rows(entries: Entries, begins: list[int]) -> str:
    codes = list(map(CODE_OF_DTYPE.__getitem__, entries.dtypes))
    shapes = entries.shapes.copy()
    if any(entries.packed) or FLOAT4_X2 in entries.dtypes:
        for row, (dtype, packed) in enumerate(zip(entries.dtypes, entries.packed, strict=True)):
            if packed:
                codes[row], shapes[row] = packed
            elif dtype is FLOAT4_X2:
                shapes[row] = (*shapes[row][:-1], 2 * shapes[row][-1])
    dims = {shape: ",".join(map(str, shape)) for shape in set(shapes)}
    rows = zip(map(encode_basestring, entries.names), codes, shapes, begins, entries.sizes, strict=True)
    return "".join(
        [
            f',{name}:{{"dtype":"{code}","shape":[{dims[shape]}],"data_offsets":[{begin},{begin + size}]}}'
            for name, code, shape, begin, size in rows
        ]
    )


def _content(entries: Entries, tree: tuple[Any] | None, shard: Shard | None, own_format: bool) -> dict[str, Any]:
    runs = groupby(entries.origins)
    content: dict[str, Any] = {"origins": [[origin, len(list(run))] for origin, run in runs]}
    if own_format:
        content["own_format"] = True
    if tree is not None:
        content["tree"] = tree[0]
    if any(entries.lods):
        content["lod"] = {name: lod for name, lod in zip(entries.names, entries.lods, strict=True) if lod}
    if dim_orders := entries.by_name(entries.dim_orders):
        content["dim_orders"] = dim_orders
    if ties := entries.by_name(entries.tied_to):
        content["ties"] = ties
    if shard is not None:
        content["shard"] = {"save": shard.save, "index": shard.position, "count": shard.total}
        if shard.tree is not None:
            content["shard"]["tree"] = shard.tree[0]
    return content
