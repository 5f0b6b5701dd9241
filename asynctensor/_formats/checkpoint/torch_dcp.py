"""The `.metadata` of a distributed checkpoint in PyTorch's own format: a pickle that says where each item lies."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from asynctensor._errors import FormatError
from asynctensor._formats.checkpoint.dcp_metadata import Dims
from asynctensor._formats.cursor import Cursor, MemoryRanges
from asynctensor._formats.limits import Budget, quoted
from asynctensor._formats.pickle.unpickler import Global, Run, StandIn, Unpickler
from asynctensor._formats.table import checked_nbytes
from asynctensor._formats.torch.objects import TORCH_GLOBALS
from asynctensor._trees.walk import MAX_DEPTH
from asynctensor.layout._dtypes import DTYPES, DType

_T = TypeVar("_T")


class Extent(NamedTuple):
    """The bytes of one archive of `torch.save`, in a data file."""

    file: str
    offset: int
    nbytes: int


class TensorItem(NamedTuple):
    dtype: DType
    shape: Dims
    chunks: list[tuple[Dims, Dims, Extent]]  # the offsets and sizes of each that has elements


class Contents(NamedTuple):
    items: dict[str, TensorItem | Extent | str]  # a string describes what cannot be read
    planner_data: object
    files: list[str]


@dataclass(slots=True, eq=False)
class _Record(StandIn):
    """An instance of one of DCP's dataclasses."""

    kind: str
    state: Any = None

    def set_state(self, state: object, reader: Unpickler) -> bool:
        self.state = state
        return True


def _new_record(kind: str, args: tuple[Any, ...], reader: Unpickler) -> _Record:
    return _Record(kind)


_CLASSES = [
    *(f"checkpoint.metadata.{kind}StorageMetadata" for kind in ("Tensor", "Bytes", "Chunk")),
    *(f"checkpoint.metadata.{kind}" for kind in ("Metadata", "MetadataIndex", "TensorProperties")),
    "checkpoint.filesystem._StorageInfo",
    "_shard.sharded_tensor.metadata.TensorProperties",  # in early versions
]
_GLOBALS = TORCH_GLOBALS | {
    f"torch.distributed.{path}": Global(f"torch.distributed.{path}", partial(_new_record, path.rpartition(".")[2]))
    for path in _CLASSES
}


def parse(data: bytes, what: str, budget: Budget) -> Contents:
    """It grows with tensors times ranks, so the limits of one file do not suit it, and the folder's `budget` holds."""
    cursor = Cursor(MemoryRanges(what, data), limit=2 * len(data))
    return _Parser(cursor, _GLOBALS, 1_000_000 + 4 * len(data), budget=budget).contents()


class _Parser(Unpickler):
    _chunks = 0

    def fill(self, mapping: object, items: list[Any]) -> None:
        """Records can be keys, since they hash by identity."""
        if type(mapping) is dict and len(items) % 2 == 0 and all(type(key) is _Record for key in items[::2]):
            mapping.update(zip(items[::2], items[1::2], strict=True))
        else:
            super().fill(mapping, items)

    def contents(self) -> Contents:
        root = self._fields(self.load(), "Metadata")
        stored = self._typed(root.get("storage_data"), dict, "storage_data")
        extents = {self._index(index): self._extent(info) for index, info in stored.items()}
        described = self._typed(root.get("state_dict_metadata"), dict, "state_dict_metadata")
        items = {self._typed(name, str, "name"): self._item(name, item, extents) for name, item in described.items()}
        return Contents(items, self._paths(root.get("planner_data")), sorted({each.file for each in extents.values()}))

    def _paths(self, planner_data: object) -> dict[object, list[object]]:
        """Where the default planner found each item. Other planners may store anything."""
        if not isinstance(planner_data, dict):
            return {}
        return {
            name: [key.plain(self) if type(key) is Run else key for key in path]
            for name, path in planner_data.items()
            if type(path) is tuple and len(path) < MAX_DEPTH
        }

    def _index(self, index: object) -> tuple[str, Dims | None]:
        fields = self._fields(index, "MetadataIndex")
        offsets = fields.get("offset")
        return self._typed(fields.get("fqn"), str, "name"), None if offsets is None else self._dims(offsets)

    def _extent(self, info: object) -> Extent:
        fields = self._fields(info, "_StorageInfo")
        if fields.get("transform_descriptors"):
            raise FormatError(
                f"{self.name} describes a checkpoint that was saved with extensions, such as compression; "
                "read it with torch.distributed.checkpoint.load"
            )
        file = self._typed(fields.get("relative_path"), str, "file name")
        if not file.isprintable() or {"", ".", ".."}.intersection(file.split("/")):
            raise FormatError(f"{self.name} lists {quoted(file)}, which is not a data file inside its folder")
        return Extent(file, *self._dims((fields.get("offset"),)), *self._dims((fields.get("length"),)))

    def _item(
        self, name: str, item: object, extents: dict[tuple[str, Dims | None], Extent]
    ) -> TensorItem | Extent | str:
        def extent_at(offsets: Dims | None) -> Extent:
            if (name, offsets) not in extents:
                raise FormatError(f"{self.name} is damaged: it does not say where all of {quoted(name)} is stored")
            return extents[name, offsets]

        if type(item) is _Record and item.kind == "BytesStorageMetadata":
            return extent_at(None)
        fields = self._fields(item, "TensorStorageMetadata")
        match fields.get("properties"):
            case _Record(kind="TensorProperties", state=[stored_type, *_]):
                dtype = DTYPES.get(stored_type.removeprefix("torch.")) if type(stored_type) is str else None
            case _:
                raise self.damaged(f"has no dtype for {quoted(name)}")
        if dtype is None:
            return "a tensor of an unsupported dtype"
        shape, chunks = self._dims(fields.get("size"), dtype.itemsize), []
        listed = self._typed(fields.get("chunks"), list, "list of chunks")
        self._chunks += len(listed)
        if self._chunks > self.cursor.end:  # one long list, shared by many items
            raise self.damaged("has more chunks than bytes")
        self.budget.spend(steps=len(listed))
        for chunk in listed:
            offsets, sizes = (
                self._dims(self._fields(chunk, "ChunkStorageMetadata").get(key)) for key in ("offsets", "sizes")
            )
            if 0 in sizes:
                continue
            extent = extent_at(offsets)
            if extent.nbytes == math.prod(sizes) * dtype.itemsize:  # an archive would be longer
                raise FormatError(
                    f"{self.name} describes a checkpoint that was saved with SerializationFormat.SAFETENSORS, and does "
                    "not say where its tensors lie; save it in the default format, or with asynctensor's dcp.Writer"
                )
            chunks.append((offsets, sizes, extent))
        return TensorItem(dtype, shape, chunks)

    def _fields(self, value: object, kind: str) -> dict[Any, Any]:
        if type(value) is not _Record or value.kind != kind or type(value.state) is not dict:
            raise FormatError(f"{self.name} is not the metadata of a distributed checkpoint: a {kind} is missing")
        return value.state

    def _dims(self, value: object, itemsize: int = 0) -> Dims:
        dims = tuple(value) if type(value) is list else self._typed(value, tuple, "shape")
        checked_nbytes(dims, itemsize, f"{self.name}: an item")
        return dims

    def _typed(self, value: object, kind: type[_T], role: str) -> _T:
        value = value.plain(self) if type(value) is Run else value
        if not isinstance(value, kind):
            raise self.damaged(f"has an invalid {role}")
        return value
