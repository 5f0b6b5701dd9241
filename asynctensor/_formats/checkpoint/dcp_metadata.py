"""The JSON file that commits a distributed checkpoint: what its items are, and which data file holds each part."""

import json
import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import xxhash

from asynctensor._errors import FormatError, LimitError
from asynctensor._formats.checkpoint import dcp_state
from asynctensor._formats.checkpoint.sealed_json import Parser
from asynctensor._formats.limits import quoted
from asynctensor._formats.safetensors.dtypes import DTYPE_OF_CODE
from asynctensor._formats.seal import Seal
from asynctensor._formats.table import checked_nbytes
from asynctensor._trees.describe import describe_tree, skeleton_of
from asynctensor._trees.walk import flatten, unflatten

Dims = tuple[int, ...]

NAME = "dcp-metadata.json"
FORMAT = "asynctensor.dcp"
VERSION = 2  # which added `state`. A checkpoint without one is written as version 1
MAX_BYTES = 1 << 30  # some ten million chunks
ARCHIVED = "@torch.save"  # ends the stored name of a tensor subclass, whose bytes are an archive of `torch.save`

_SEAL = Seal("digest", xxhash.xxh3_64)
_ITEMSIZES = {dtype.name: dtype.itemsize for dtype in DTYPE_OF_CODE.values()}
_MEMORY_FORMATS = ("contiguous_format", "channels_last", "channels_last_3d", "preserve_format")
_PYTORCH_METADATA = re.compile(r"(__\d+)?\.metadata")  # one for each rank, if they saved without collectives
_DATA_STEM = r"rank[0-9]{5,}-[0-9]+-[0-9a-f]{12}"
_DATA_NAME = re.compile(rf"{_DATA_STEM}\.safetensors")
_TEMPORARY_NAME = re.compile(rf"\.({_DATA_STEM}|{re.escape(NAME)})\.[a-z0-9.]*tmp")


class Stored(NamedTuple):
    """A tensor in a data file."""

    file: str
    name: str


class Chunk(NamedTuple):
    offsets: Dims
    sizes: Dims
    stored: Stored


class TensorItem(NamedTuple):
    dtype: str
    shape: Dims
    requires_grad: bool
    pin_memory: bool
    memory_format: str
    chunks: list[Chunk]


@dataclass
class Contents:
    save_id: str
    items: dict[str, TensorItem | Stored]  # opaque bytes are one tensor of uint8
    planner_data: Any = None
    modules: list[str] = field(default_factory=list)
    dcp_version: str | None = None
    state: dcp_state.State | None = None  # of a Checkpointer's step

    def files(self) -> list[str]:
        found: set[str] = set()
        for item in self.items.values():
            if isinstance(item, Stored):
                found.add(item.file)
            else:
                found.update(chunk.stored.file for chunk in item.chunks)
        return sorted(found)

    def tensor_bytes(self) -> dict[str, int]:
        """Count, for each data file, the bytes of the tensors whose sizes the metadata tells."""
        counts = dict.fromkeys(self.files(), 0)
        for item in self.items.values():
            if isinstance(item, TensorItem):
                for _, sizes, stored in item.chunks:
                    if not stored.name.endswith(ARCHIVED):
                        counts[stored.file] += math.prod(sizes) * _ITEMSIZES[item.dtype]
        return counts


def new_data_names(rank: int, count: int) -> list[str]:
    """No earlier save has these names, so it stays whole until the commit."""
    token = os.urandom(6).hex()
    return [f"rank{rank:05d}-{position}-{token}.safetensors" for position in range(count)]


def is_data_name(name: str) -> bool:
    return _DATA_NAME.fullmatch(name) is not None


def are_of_several_saves(names: Iterable[str]) -> bool:
    """Whether these names show that one rank has written its files more than once."""
    tokens: dict[str, str] = {}
    for name in filter(is_data_name, names):
        rank, _, token = name.split("-")
        if tokens.setdefault(rank, token) != token:
            return True
    return False


def pytorch_metadata_among(names: Iterable[str]) -> bool:
    """Our writer refuses a folder that has PyTorch's, so beside our metadata it is of a newer save."""
    return any(map(_PYTORCH_METADATA.fullmatch, names))


def is_made_by_a_save(name: str) -> bool:
    """Whether this is a data file, or what a killed writer left of one."""
    return bool(_DATA_NAME.fullmatch(name) or _TEMPORARY_NAME.fullmatch(name))


def encode(contents: Contents) -> bytes:
    """Raises TypeError for planner data that is not a tree of plain values."""
    files = {name: position for position, name in enumerate(contents.files())}

    def described(item: TensorItem | Stored) -> dict[str, Any]:
        if isinstance(item, Stored):
            return {"bytes": [files[item.file], item.name]}
        chunks = [[offsets, sizes, files[stored.file], stored.name] for offsets, sizes, stored in item.chunks]
        return item._asdict() | {"chunks": chunks}

    planner_data = flatten(contents.planner_data, lambda _: False).skeleton
    document = {
        "format": FORMAT,
        "version": 1 if contents.state is None else VERSION,
        _SEAL.key: _SEAL.blank,
        "save_id": contents.save_id,
        "dcp_version": contents.dcp_version,
        "modules": contents.modules,
        "files": list(files),
        "items": {name: described(item) for name, item in contents.items.items()},
        "planner_data": describe_tree(planner_data, "planner_data"),
    }
    if contents.state is not None:
        document["state"] = contents.state._asdict()
    data = seal(json.dumps(document, separators=(",", ":")).encode())
    if len(data) > MAX_BYTES:
        raise LimitError(f"the checkpoint's metadata would have {len(data)} bytes; the limit is {MAX_BYTES}")
    return data


def seal(blank: bytes) -> bytes:
    """`blank` is the whole file, with zeros for its digest."""
    return _SEAL.fill(blank)


def parse(data: bytes, what: str) -> Contents:
    parser = _Parser(what)
    return parser.contents(parser.document(data, FORMAT, VERSION, _SEAL, older=[1]))


class _Parser(Parser):
    _files: list[str]

    def contents(self, document: dict[str, Any]) -> Contents:
        self._files = self._strings(document.get("files"), "files")
        for name in self._files:
            if not _DATA_NAME.fullmatch(name):
                raise FormatError(f"{self.what} lists {quoted(name)}, which is not a data file inside its folder")
        items = self.typed(document.get("items"), dict, "items")
        dcp_version = document.get("dcp_version")
        return Contents(
            self.typed(document.get("save_id"), str, "save_id"),
            {name: self._item(item, f"item {quoted(name)}") for name, item in items.items()},
            unflatten(skeleton_of(document.get("planner_data"), {}, self.what), ()),
            self._strings(document.get("modules"), "modules"),
            None if dcp_version is None else self.typed(dcp_version, str, "dcp_version"),
            None if document["version"] == 1 else dcp_state.parse(self, document.get("state")),
        )

    def _item(self, value: object, role: str) -> TensorItem | Stored:
        item = self.typed(value, dict, role)
        if "bytes" in item:
            return self._stored(item["bytes"], role)
        dtype, memory_format = (self.typed(item.get(key), str, role) for key in ("dtype", "memory_format"))
        if dtype not in _ITEMSIZES:
            raise FormatError(f"{self.what}: {role} has the unsupported dtype {quoted(dtype)}")
        if memory_format not in _MEMORY_FORMATS:
            raise self.malformed(role)
        shape = self._dims(item.get("shape"), role, _ITEMSIZES[dtype])
        chunks = [
            self._chunk(self.typed(each, list, role), shape, role)
            for each in self.typed(item.get("chunks"), list, role)
        ]
        requires_grad, pin_memory = (self.typed(item.get(key), bool, role) for key in ("requires_grad", "pin_memory"))
        return TensorItem(dtype, shape, requires_grad, pin_memory, memory_format, chunks)

    def _chunk(self, chunk: list[object], shape: Dims, role: str) -> Chunk:
        stored = self._stored(chunk[2:], role)
        offsets, sizes = self._dims(chunk[0], role), self._dims(chunk[1], role)
        if not len(offsets) == len(sizes) == len(shape) or (
            0 not in sizes and any(start + size > dim for start, size, dim in zip(offsets, sizes, shape, strict=True))
        ):
            raise FormatError(f"{self.what}: {role} of shape {shape} has a chunk of {sizes} at {offsets}, outside it")
        return Chunk(offsets, sizes, stored)

    def _stored(self, pair: object, role: str) -> Stored:
        match pair:
            case [position, str(name)] if type(position) is int and 0 <= position < len(self._files):
                return Stored(self._files[position], name)
        raise self.malformed(role)

    def _dims(self, value: object, role: str, itemsize: int = 0) -> Dims:
        dims = tuple(self.typed(value, list, role))
        checked_nbytes(dims, itemsize, f"{self.what}: {role}")
        return dims

    def _strings(self, values: object, role: str) -> list[str]:
        return [self.typed(value, str, role) for value in self.typed(values, list, role)]
