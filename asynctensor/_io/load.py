"""`load`."""

import errno
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from asynctensor._engine.pipeline import Pipeline
from asynctensor._errors import LimitError
from asynctensor._io.read.options import Missing, ReadOptions
from asynctensor._io.read.selection import Rename
from asynctensor._io.read.slices import Slices
from asynctensor._io.read.tree import TreeReader
from asynctensor._io.sources.catalog import Catalog
from asynctensor._io.sources.discover import Loadable, LoadSource
from asynctensor._io.sources.newest import open_newest
from asynctensor._runtime.job import Job
from asynctensor._runtime.progress import ProgressOption
from asynctensor._runtime.transfer import Transfer
from asynctensor._stores.base import Replaced, Vanished
from asynctensor._stores.sequence import SequentialSource
from asynctensor._types import DTypeLike, PlaceLike, Tree


def load(
    src: Loadable,
    place: PlaceLike = "cpu",
    *,
    framework: str | None = None,
    out: Tree = None,
    like: Tree = None,
    keys: str | Iterable[str] | None = None,
    rename: Rename | None = None,
    slices: Slices | None = None,
    strict: bool = True,
    missing: Missing = "error",
    dtype: DTypeLike = None,
    cast: bool = False,
    mmap: bool = False,
    verify: bool = True,
    progress: ProgressOption = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Transfer[Any]:
    """Start to read the tree in a file onto ``place``, or into the arrays of ``out``.

    The format is recognised by the file's content. After a failure or a cancellation, the contents of ``out`` are
    undefined. The call raises for wrong arguments, and the transfer for all that depends on the file.

    Args:
        src: A path, a URL, a binary file object or bytes. A path or URL may also name a shard index, a model folder or
            the folder of a checkpoint's step or of a distributed checkpoint (DCP).
        place: Where new arrays go, such as ``"cpu"``, ``"pinned"``, ``"cuda:0"``, or a JAX device or sharding.
        framework: The kind of the new arrays: ``"numpy"``, ``"cupy"``, ``"torch"``, ``"jax"`` or ``"tensor"``. By
            default each has the kind that it was saved from, if the program has imported that; ``"saved"`` imports
            it. Any other is NumPy's on the host, and on a device PyTorch's if that is imported, or else CuPy's.
        out: An array or a tree of arrays to fill in place. They are matched with the file's tensors by name. A
            ``DTensor`` gets this rank's shard, and only that is read.
        like: A template. The new arrays come in its containers, each with the framework, place, sharding and kind of
            the template's array, which may be abstract. Plain values come from the file.
        keys: The names, glob patterns or names of subtrees to read.
        rename: A function from a name in the file to a new name, or to ``None`` to skip that tensor or value.
        slices: The part of each tensor to read, in NumPy's basic indexing. It is a mapping from names to indices, or a
            function ``(name, shape)`` that gives an index. ``None`` or a missing name means the whole tensor. Names are
            those after ``rename``, and a mapping may also use the file's.
        strict: Whether it is an error if the file has a tensor that ``out`` or ``like`` lacks.
        missing: ``"keep"`` leaves what ``out`` or ``like`` has and the file lacks as it is. By default that is an
            error.
        dtype: A floating-point dtype to cast the floating-point arrays to. Other arrays keep theirs.
        cast: Whether an array of ``out`` or ``like`` may have another floating-point dtype than its source.
        mmap: Whether to give copy-on-write views of a local file, whose memory all processes share. They are NumPy
            arrays, PyTorch tensors or ``Tensor`` objects on the CPU. The file may be replaced or removed while they
            live, but must not be changed in place.
        verify: Whether to check the data against the file's checksums, if it has any.
        progress: ``True`` for a progress bar, or a function to call with ``(done_bytes, total_bytes)``.
        storage_options: Options for the store behind a URL, such as credentials.

    Returns:
        A transfer whose result is the stored tree. With ``keys`` or ``rename``, that is a flat dict by name. Tensors
        that were tied are one array, and each has the dim order that it was saved in.

    Raises:
        MismatchError: The file does not fit ``out`` or ``like``, or a key matches nothing.
        IndexError: An index in ``slices`` does not fit its tensor.
        FormatError: The file cannot be read exactly. If its data is damaged, this is a ``ChecksumError``.
        PlaceError: The place is unknown or unavailable, or ``framework`` cannot live there.
        TypeError: ``src`` or ``out`` is of the wrong kind.
        ValueError: ``mmap`` is set, but something needs a copy.
        OSError: The file is missing, or the read failed.

    Example:
        >>> state = await at.load("run.safetensors")
        >>> await at.load("model.safetensors", out=model.state_dict())
    """
    source = LoadSource(src, storage_options)
    options = ReadOptions(
        place=place,
        framework=framework,
        out=out,
        like=like,
        keys=keys,
        rename=rename,
        slices=slices,
        strict=strict,
        missing=missing,
        dtype=dtype,
        cast=cast,
        mmap=mmap,
        verify=verify,
        fills_shards=True,
    )
    reader = TreeReader(options)
    job = Job[Any](f"the load of {source.name}", kind="load", progress=progress)
    return reader.launch(job, partial(_load, source, reader), source.path)


async def _load(source: LoadSource, reader: TreeReader, first: Pipeline) -> Any:
    """A newer save to a folder may remove its files while they are read. That save is then read in their place."""
    job = first.job
    may_start_again = False

    async def read(catalog: Catalog) -> Any:
        nonlocal may_start_again
        may_start_again = catalog.file_of is not None  # one file that changes was written in place
        job.done_bytes = 0
        async with catalog:
            try:
                return await reader.read(Pipeline(job, first.events), catalog)  # a failure halts a pipeline for good
            except Vanished:
                may_start_again = True
                raise
            except Exception as error:
                is_pipe = any(isinstance(file.source, SequentialSource) for file in catalog.files)
                if not (is_pipe and _is_out_of_memory(error)):
                    raise
                raise LimitError(  # a pipe has no size to check its header against
                    f"the header of {source.name} claims {job.total_bytes} bytes of tensors, more than can be allocated"
                ) from None

    async def open_again() -> Catalog | None:
        return await source.open(job) if may_start_again else None

    return await open_newest(job, await source.open(job), read, open_again, errors=(Replaced,))


def _is_out_of_memory(error: Exception) -> bool:
    """As NumPy, the system and PyTorch each say it."""
    return (
        isinstance(error, MemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (isinstance(error, RuntimeError) and "can't allocate memory" in str(error))
    )
