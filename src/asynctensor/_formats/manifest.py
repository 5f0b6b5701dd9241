"""The manifest of a checkpoint's step: JSON that holds the tree, and maps each tensor's name to its file."""

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import xxhash

from asynctensor._errors import ChecksumError, FormatError, LimitError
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
    try:
        fields = json.loads(data.decode())
    except RecursionError:
        raise LimitError(f"{what} is nested too deeply to be the manifest of a checkpoint") from None
    except ValueError as error:
        raise FormatError(f"{what} is damaged: it is not valid JSON ({error})") from None
    if type(fields) is not dict or fields.get("format") != FORMAT:
        raise FormatError(f"{what} is damaged, or is not the manifest of a checkpoint: its format is not {FORMAT!r}")
    version = fields.get("version")
    if type(version) is not int or version != VERSION:
        raise FormatError(
            f"{what} says that it has checkpoint format version {version!r:.20}, and this release of asynctensor "
            f"reads version {VERSION}; upgrade asynctensor, unless the manifest is damaged"
        )
    if not SEAL.matches(data, fields.get(SEAL.key)):
        raise ChecksumError(f"{what} is damaged: it does not match its checksum")
    try:
        files = list(map(_decode_file, _typed(fields["files"], list)))
        tensors: dict[str, StoredTensor | str] = {}
        for name, tensor in _typed(fields["tensors"], dict).items():
            tensors[name] = _decode_tensor(_typed(tensor, dict), len(files), tensors)
        if len({file.name for file in files}) < len(files):
            raise ValueError("a file is listed twice")
        return Manifest(_typed(fields["step"], int), files, tensors, fields["tree"])
    except (KeyError, TypeError, ValueError) as error:
        raise FormatError(f"{what} is a malformed manifest ({error!r:.200})") from None


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"a {type(value).__name__} stands where a {kind.__name__} belongs")
    return value


def _decode_file(fields: Any) -> DataFile:
    file = DataFile(_typed(_typed(fields, dict)["name"], str), _typed(fields["id"], str), _typed(fields["bytes"], int))
    if not _FILE_NAME.fullmatch(file.name):
        raise ValueError(f"{file.name!r:.80} is not a safetensors file inside its folder")
    return file


def _decode_tensor(fields: dict[str, Any], files: int, earlier: dict[str, StoredTensor | str]) -> StoredTensor | str:
    if "same_as" in fields:
        first: str = _typed(fields["same_as"], str)
        if not isinstance(earlier.get(first), StoredTensor):
            raise ValueError(f"a tensor is tied to {first!r:.80}, which is not stored before it")
        return first
    if not 0 <= _typed(fields["file"], int) < files:
        raise ValueError("a tensor is in a file that is not listed")
    return StoredTensor(fields["file"], _typed(fields["hash"], str) if "hash" in fields else None)
