"""Hugging Face's index of shards: JSON that maps each tensor's name to its file."""

import codecs
import json
import re
from collections.abc import Mapping

from asynctensor._errors import FormatError
from asynctensor._formats.limits import parse_json, read_whole
from asynctensor._formats.table import ByteRanges

SINGLE_NAME = "model.safetensors"
INDEX_NAME = "model.safetensors.index.json"
_SHARD_NAME = re.compile(r"model-\d{5,}-of-\d{5,}(-[0-9a-f]{8})?\.safetensors")
_ANY_SHARD = re.compile(r"-\d{5,}-of-(\d{5,})(?!\d)")
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def shard_name(position: int, total: int, suffix: str = "") -> str:
    return f"model-{position + 1:05d}-of-{total:05d}{suffix and '-' + suffix}.safetensors"


def is_shard_name(name: str) -> bool:
    """Whether a save of ours could have made it, and so may remove it."""
    return _SHARD_NAME.fullmatch(name) is not None


def is_one_of_several(name: str) -> bool:
    """Whether any tool has named it as only a part of a model."""
    numbers = _ANY_SHARD.search(name)
    return numbers is not None and int(numbers[1]) != 1


def looks_like_json(head: bytes) -> bool:
    """A safetensors length can start with "{" too, but then bytes 4 to 7 are zero."""
    if head[4:8] == bytes(4):
        return False
    if head.startswith(_UTF16_MARKS):
        return True
    text = head.removeprefix(codecs.BOM_UTF8).lstrip()
    return text.startswith(b"{") and not re.search(rb"[\0-\x08\x0e-\x1f]", text)  # as protobuf has


def read_index(file: ByteRanges) -> dict[str, str]:
    """The file of each tensor, as a path below the index's folder."""
    too_deep = "is nested too deeply to be a shard index"
    invalid = "starts like a shard index, but is not valid JSON: {}"
    index = parse_json(
        read_whole(file, "a shard index"), file.name, too_deep=too_deep, invalid=invalid, only_utf8=False
    )
    files = index.get("weight_map") if type(index) is dict else None
    if type(files) is not dict:
        raise FormatError(f"{file.name} is JSON without a 'weight_map', so it is neither a shard index nor tensors")
    if not files:
        raise FormatError(f"{file.name} is a shard index whose 'weight_map' is empty, so it names no files")
    return {name: _inside(path, name, file.name) for name, path in files.items()}


def _inside(path: object, name: str, what: str) -> str:
    parts = [part for part in path.replace("\\", "/").split("/") if part != "."] if isinstance(path, str) else []
    if not parts or any(part in ("", "..") or ":" in part or not part.isprintable() for part in parts):
        raise FormatError(f"{what} puts {name!r:.200} in {path!r:.200}, which is not a file inside its folder")
    return "/".join(parts)


def encode_index(files: Mapping[str, str], total_bytes: int, save: str) -> bytes:
    """With the id of the save, no two indices are equal, so readers and writers can tell when one is replaced."""
    metadata = {"total_size": total_bytes, "asynctensor_save": save}
    return json.dumps({"metadata": metadata, "weight_map": dict(files)}, indent=2).encode() + b"\n"
