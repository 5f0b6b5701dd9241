"""The manifest of a checkpoint's step: JSON that holds the tree, and maps each tensor's name to its file."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import xxhash

from asynctensor._errors import FormatError, LimitError
from asynctensor._formats.checkpoint.sealed_json import Parser, encode_metrics
from asynctensor._formats.seal import Seal
from asynctensor._formats.table import MAX_HEADER_BYTES

FORMAT = "asynctensor.checkpoint"
VERSION = 1
MAX_BYTES = MAX_HEADER_BYTES
FILE_ID_KEY = "checkpoint.file"  # in the metadata of each of a step's files
SEAL = Seal("digest", xxhash.xxh3_128)

_FILE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,200}\.safetensors")  # so never outside the folder


class DataFile(NamedTuple):
    name: str
    id: str  # random, so that another whole file cannot pass for this one
    nbytes: int  # of its tensors, whether this step uses them or not


class StoredTensor(NamedTuple):
    file: int
    hash: str | None = None


@dataclass(slots=True)
class Manifest:
    step: int
    files: list[DataFile]
    tensors: dict[str, StoredTensor | str]  # a string is the earlier name of the same tensor
    tree: Any  # a description, which the reader checks as it makes the skeleton
    metrics: dict[str, float] = field(default_factory=dict)
    dim_orders: Any = field(default_factory=dict)  # in memory, by name; the reader checks them against the shapes


def encode(manifest: Manifest) -> bytes:
    fields = {
        "format": FORMAT,
        "version": VERSION,
        SEAL.key: SEAL.blank,
        "step": manifest.step,
        "files": [{"name": file.name, "id": file.id, "bytes": file.nbytes} for file in manifest.files],
        "tensors": {name: _encode_tensor(tensor) for name, tensor in manifest.tensors.items()},
        "tree": manifest.tree,
    }
    if manifest.metrics:
        fields["metrics"] = encode_metrics(manifest.metrics)
    if manifest.dim_orders:
        fields["dim_orders"] = manifest.dim_orders
    data = json.dumps(fields, separators=(",", ":")).encode() + b"\n"
    if len(data) > MAX_BYTES:
        raise LimitError(
            f"the manifest would have {len(data)} bytes, and the limit is {MAX_BYTES}; "
            "store long lists and bytes as arrays"
        )
    return SEAL.fill(data)


def _encode_tensor(tensor: StoredTensor | str) -> dict[str, Any]:
    if isinstance(tensor, str):
        return {"same_as": tensor}
    return {"file": tensor.file} if tensor.hash is None else {"file": tensor.file, "hash": tensor.hash}


def decode(data: bytes, what: str) -> Manifest:
    parser = _Parser(what)
    return parser.manifest(parser.document(data, FORMAT, VERSION, SEAL))


class _Parser(Parser):
    def manifest(self, fields: dict[str, Any]) -> Manifest:
        files = [self._file(self.typed(file, dict, "files")) for file in self.typed(fields.get("files"), list, "files")]
        if len({file.name for file in files}) < len(files):
            raise FormatError(f"{self.what} lists a file twice")
        tensors: dict[str, StoredTensor | str] = {}
        for name, tensor in self.typed(fields.get("tensors"), dict, "tensors").items():
            tensors[name] = self._tensor(self.typed(tensor, dict, "tensors"), len(files), tensors)
        if "tree" not in fields:
            raise self.malformed("tree")
        step, metrics = self.typed(fields.get("step"), int, "step"), self.metrics(fields.get("metrics", {}))
        return Manifest(step, files, tensors, fields["tree"], metrics, fields.get("dim_orders", {}))

    def _file(self, fields: dict[str, Any]) -> DataFile:
        name, file_id = (self.typed(fields.get(key), str, "files") for key in ("name", "id"))
        if not _FILE_NAME.fullmatch(name):
            raise FormatError(f"{self.what} lists {name!r:.80}, which is not a safetensors file inside its folder")
        return DataFile(name, file_id, self.typed(fields.get("bytes"), int, "files"))

    def _tensor(self, fields: dict[str, Any], files: int, earlier: dict[str, StoredTensor | str]) -> StoredTensor | str:
        if "same_as" in fields:
            first = self.typed(fields["same_as"], str, "tensors")
            if not isinstance(earlier.get(first), StoredTensor):
                raise FormatError(f"{self.what} ties a tensor to {first!r:.80}, which is not stored before it")
            return first
        if not 0 <= self.typed(fields.get("file"), int, "tensors") < files:
            raise FormatError(f"{self.what} has a tensor in a file that is not listed")
        return StoredTensor(fields["file"], self.typed(fields["hash"], str, "tensors") if "hash" in fields else None)
