"""What `Reader` and `Writer` share: checkpoint ids, and PyTorch's `Metadata` to and from that of our file."""

import os
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as dcp

from asynctensor import FormatError
from asynctensor._background import DcpFolder
from asynctensor._formats.checkpoint.dcp_metadata import Chunk, Contents, Dims, Stored, TensorItem

# An item's name, with the offsets of one of its chunks, or None for bytes.
Key = tuple[str, Dims | None]


class HasFolder:
    """How DCP asks a reader or a writer about checkpoint ids."""

    _folder: DcpFolder

    @property
    def checkpoint_id(self) -> str:
        """The path or URL of the checkpoint's folder."""
        return self._folder.name

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        """Return whether ``checkpoint_id`` is a path or a URL that can be used. The folder need not exist."""
        try:
            DcpFolder(checkpoint_id, None)
        except (ValueError, TypeError, ImportError):
            return False
        return True


def key_of(name: str, offsets: Sequence[int] | None) -> Key:
    return name, None if offsets is None else tuple(map(int, offsets))


def to_contents(metadata: Any, written: Mapping[Key, Stored]) -> Contents:
    def stored(name: str, offsets: Sequence[int] | None) -> Stored:
        if (key := key_of(name, offsets)) not in written:
            part = "" if offsets is None else f" at {list(offsets)}"
            raise ValueError(f"the planner's metadata lists {name!r}{part}, which no rank wrote; nothing was committed")
        return written[key]

    def item(name: str, entry: Any) -> TensorItem | Stored:
        if isinstance(entry, dcp.BytesStorageMetadata):
            return stored(name, None)
        properties = entry.properties
        return TensorItem(
            str(properties.dtype).removeprefix("torch."),
            tuple(entry.size),
            bool(properties.requires_grad),
            bool(properties.pin_memory),
            str(properties.memory_format).removeprefix("torch."),
            [Chunk(tuple(each.offsets), tuple(each.sizes), stored(name, each.offsets)) for each in entry.chunks],
        )

    return Contents(
        str(uuid.uuid4()),
        {name: item(name, entry) for name, entry in metadata.state_dict_metadata.items()},
        metadata.planner_data,
        list(metadata.storage_meta.modules) if metadata.storage_meta else [],
        metadata.version,
    )


def to_metadata(contents: Contents, folder: str) -> Any:
    """Its `storage_data` says where each key is stored."""
    entries: dict[str, Any] = {}
    stored: dict[Key, Stored] = {}
    for name, item in contents.items.items():
        if isinstance(item, Stored):
            entries[name], stored[name, None] = dcp.BytesStorageMetadata(), item
            continue
        if not hasattr(torch, item.dtype):
            raise FormatError(f"{name!r} in {folder} has the dtype {item.dtype}, which this PyTorch lacks; upgrade it")
        properties = dcp.TensorProperties(
            dtype=getattr(torch, item.dtype),
            requires_grad=item.requires_grad,
            memory_format=getattr(torch, item.memory_format),
            pin_memory=item.pin_memory,
        )
        chunks = [dcp.ChunkStorageMetadata(torch.Size(each.offsets), torch.Size(each.sizes)) for each in item.chunks]
        entries[name] = dcp.TensorStorageMetadata(properties, torch.Size(item.shape), chunks)
        stored.update({(name, each.offsets): each.stored for each in item.chunks})
    about = dcp.StorageMeta(folder, contents.save_id, str(uuid.uuid4()), contents.modules)
    return dcp.Metadata(entries, contents.planner_data, stored, about, contents.dcp_version)
