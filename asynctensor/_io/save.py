"""`save`."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, Protocol, TypeAlias

from asynctensor._engine.launch import writing
from asynctensor._engine.ordering import PathUse
from asynctensor._engine.pipeline import Countdown, Pipeline
from asynctensor._engine.sources.choice import UNTIL_RELEASED
from asynctensor._engine.write_file import write_published
from asynctensor._formats.safetensors.writer import checked_metadata
from asynctensor._io.write.contents import check_fits, choose_format, contents_of
from asynctensor._io.write.payload import CapturedPayload, Payload
from asynctensor._io.write.shards import save_shards
from asynctensor._runtime.arguments import byte_count
from asynctensor._runtime.job import Job
from asynctensor._runtime.progress import ProgressOption
from asynctensor._runtime.threads import unbounded
from asynctensor._runtime.transfer import Transfer
from asynctensor._stores import file_object
from asynctensor._stores.base import Location, Sink
from asynctensor._stores.resolve import locate
from asynctensor._types import DTypeLike, Tree

_ADVICE = f"{UNTIL_RELEASED}, or use a Checkpointer, which takes a snapshot"


class _Writable(Protocol):
    def write(self, data: bytes, /) -> object: ...


Destination: TypeAlias = str | os.PathLike[str] | Location | _Writable


def save(
    tree: Tree,
    dest: Destination,
    *,
    metadata: Mapping[str, str] | None = None,
    format: str | None = None,
    dtype: DTypeLike = None,
    shard_bytes: int | str | None = None,
    durable: bool = True,
    checksum: bool = True,
    progress: ProgressOption = None,
    storage_options: Mapping[str, Any] | None = None,
    ties: Literal["each", "once"] = "each",
) -> Transfer[None]:
    """Start to write an array or a tree to a path, a URL or a binary file object.

    A path or URL is replaced in one step, so a failed or cancelled save leaves what was there. Arrays of up to 1 MiB
    in all may be changed as soon as the call returns, and larger ones when the transfer's ``released`` is done. The
    step of a ``torch.optim`` optimizer waits for that by itself.

    Args:
        tree: An array, or a tree of mappings, lists and tuples that holds arrays, plain values and ``MapTensor``
            objects. A leaf is stored under its path, joined with dots.
        dest: A path in a folder that exists, a URL, or a binary file object, which is written from its position on.
        metadata: Strings to store in the header of a safetensors file.
        format: ``"safetensors"``, ``"torch"`` (for ``torch.load``), ``"npy"`` or ``"paddle"``. By default the suffixes
            ``.pt``, ``.pth``, ``.ckpt``, ``.npy``, ``.pdiparams`` and ``.pdtensor`` choose theirs, ``.npz`` is refused,
            and any other name chooses safetensors.
        dtype: A floating-point dtype to cast the floating-point arrays to. Other arrays keep theirs.
        shard_bytes: If given, ``dest`` is a folder, which gets an index and shards with at most this many bytes of
            tensors. It may be a size such as ``"5GB"``. A larger tensor gets a shard of its own.
        durable: Whether to flush to the disk before the end. Without that, a loss of power may lose the file.
        checksum: Whether to store checksums of the data in a safetensors or torch file.
        progress: ``True`` for a progress bar, or a function to call with ``(done_bytes, total_bytes)``.
        storage_options: Options for the store behind a URL, such as credentials.
        ties: ``"once"`` stores a tensor that has several names under the first only, as ``save_pretrained`` does. The
            others are left out of a mapping, and are ``None`` in a list or tuple.

    Returns:
        A transfer that is done when the file is complete and has its name.

    Raises:
        TypeError: ``dest`` is of the wrong kind, or the tree has a leaf or a key that cannot be stored.
        ValueError: An option is invalid, ``dest`` ends in ``.npz``, or two leaves have the same name.
        FormatError: The format cannot hold the data.
        OSError: The write failed. The transfer raises this.
        SourceChanged: An array was changed too early, so nothing was saved. The transfer raises this too.

    Example:
        >>> await at.save({"model": model.state_dict(), "step": 100}, "run.safetensors")
    """
    target = SaveTarget(dest, metadata, format, shard_bytes, durable, checksum, storage_options)
    if not isinstance(ties, str) or ties not in ("each", "once"):
        raise ValueError(f"ties is {ties!r}; it must be 'each' or 'once'")
    payload = CapturedPayload(tree, dtype, advice=_ADVICE, ties_once=ties == "once")
    target.check_fits(payload)
    job = Job[None](f"the save to {target.name}", kind="save", progress=progress)
    job.hurried_by.append(job.waiters)
    return payload.launch(
        job,
        lambda pipeline: target.write(pipeline, payload, payload.gathered),
        target.path,
        background=True,
        outlives_main=True,
    )


class SaveTarget:
    """A caller's `dest` and the options of its files, checked without any I/O."""

    def __init__(
        self,
        dest: Destination,
        metadata: Mapping[str, str] | None = None,
        format: str | None = None,
        shard_bytes: int | str | None = None,
        durable: bool = True,
        checksum: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._location = locate(dest, storage_options)
        if self._location is not None:
            self._location.check_writable()
            self.name = self._location.name
            self.path = writing(self._location)
        elif hasattr(dest, "write"):
            file_object.check_binary(dest, "write")
            self.name = file_object.name_of(dest)
            self.path = PathUse(file_object.key_of(dest), writes=True, patience=file_object.patience_with(dest))
        else:
            raise TypeError(f"dest must be a path, a URL or a binary file object, not a {type(dest).__name__}")
        self._file: Any = dest
        self._durable = durable
        self._checksum = checksum
        self.metadata = checked_metadata(metadata)
        self.format = choose_format(format, self.name if shard_bytes is None else "")
        self._shard_bytes = None if shard_bytes is None else byte_count("shard_bytes", shard_bytes)
        if self._shard_bytes is not None and (self._location is None or self.format != "safetensors"):
            raise ValueError("shard_bytes needs the safetensors format, and the path or URL of a folder as dest")

    def check_fits(self, payload: Payload) -> None:
        check_fits(self.format, payload, self.metadata)

    async def write(self, pipeline: Pipeline, payload: Payload, gathered: Countdown) -> None:
        location = self._location
        durable = self._durable
        checksum = self._checksum
        if location is not None and (size := self._shard_bytes) is not None:
            return await save_shards(
                pipeline, payload, location, gathered, self.metadata, size, durable=durable, checksum=checksum
            )
        contents = contents_of(self.format, payload, self.metadata, checksum=checksum)
        pool = unbounded if location is None else location.pool
        create = self._file_sink if location is None else partial(location.create, durable=durable)
        await write_published(pipeline, contents, pool, create, gathered)

    def _file_sink(self, size: int) -> Sink:
        return file_object.FileSink(self._file, self.name, durable=self._durable)
