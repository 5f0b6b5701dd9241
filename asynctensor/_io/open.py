"""`open`: look into a file, and read parts of it.

Entering the block opens a catalog, which stays open until the block is left. Each `read`, and each batch of a `stream`,
is a job with a `TreeReader` of its own, on a catalog of only its rows that shares the open files.
"""

import math
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, final

import numpy as np

from asynctensor._engine.launch import launch
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.plans.read import Sharing
from asynctensor._engine.plans.shared_blocks import shared_blocks
from asynctensor._engine.regions import pick, sizes_of
from asynctensor._engine.streams import CallerStreams
from asynctensor._errors import FormatError
from asynctensor._formats.unreadable import lineage, refusal_of
from asynctensor._io.read.options import ReadOptions
from asynctensor._io.read.planner import Planner
from asynctensor._io.read.read_ahead import ReadAhead
from asynctensor._io.read.selection import Rename
from asynctensor._io.read.slices import Slices, indexed
from asynctensor._io.read.tree import TreeReader
from asynctensor._io.session import Session
from asynctensor._io.sources.catalog import Catalog
from asynctensor._io.sources.discover import Loadable, LoadSource
from asynctensor._runtime.job import Completion, Job
from asynctensor._runtime.tasks import call
from asynctensor._runtime.threads import unbounded
from asynctensor._runtime.transfer import Transfer, job_of
from asynctensor._stores.sequence import SequentialSource
from asynctensor._types import Array, DTypeLike, PlaceLike
from asynctensor.layout._dtypes import DType
from asynctensor.layout._lod import Lod


@final
@dataclass(frozen=True, repr=False)
class TensorInfo:
    """What a file's header says about one tensor. ``TensorFile.info`` makes these.

    Attributes:
        shape: The length of each dim.
        lod: The offsets that divide the rows into nested sequences, or ``None`` if there are none.

    Example:
        >>> file.info("embedding").shape
        (1000, 384)
    """

    _dtype: DType
    shape: tuple[int, ...]
    lod: Lod | None

    @property
    def dtype(self) -> np.dtype[Any]:
        """The stored dtype, as a NumPy dtype."""
        return self._dtype.numpy

    @property
    def nbytes(self) -> int:
        """The size of the tensor's elements together, in bytes."""
        return math.prod(self.shape) * self._dtype.itemsize

    def __repr__(self) -> str:
        return f"TensorInfo(dtype={self._dtype}, shape={self.shape}, nbytes={self.nbytes}, lod={self.lod})"


@final
class TensorFile(Session):
    """A file of tensors that is open for reading. ``open`` makes these.

    Use it in a ``with`` or ``async with`` block. Leaving the block waits for the reads, or after an exception cancels
    them. ``len``, ``in`` and iteration work on the tensors' names. It stays the version of the file that was opened,
    even if that is replaced.

    An open file can be pickled, as for the workers of a ``DataLoader``. The copy opens the same path or URL again,
    needs no block, and raises ``FormatError`` when it is used if the file was replaced meanwhile.

    Example:
        >>> with at.open("run.safetensors") as file:
        ...     shapes = {name: file.info(name).shape for name in file}
    """

    _catalog: Catalog

    def __init__(self, src: Loadable, verify: bool, storage_options: Mapping[str, Any] | None) -> None:
        self._source = LoadSource(src, storage_options)
        self._verify = verify
        super().__init__(self._source.name)
        if isinstance(src, str | os.PathLike) and "://" not in str(os.fspath(src)):
            src = os.path.abspath(os.path.expanduser(src))  # a copy may be made in another directory
        self._arguments = (src, verify, storage_options and dict(storage_options))
        self._failure_to_reopen: Exception | None = None
        self._rows: dict[str, int] | None = None
        self._read_ahead: set[Completion[Any]] = set()

    @property
    def metadata(self) -> dict[str, str]:
        """A copy of the strings that were stored in the file's header."""
        self._check_opened()
        return dict(self._catalog.table.metadata)

    def keys(self) -> list[str]:
        """List the tensors' names. A file's only tensor may have the empty name."""
        return list(self._check_opened())

    def __iter__(self) -> Iterator[str]:
        return iter(self._check_opened())

    def __len__(self) -> int:
        return len(self._check_opened())

    def __contains__(self, name: object) -> bool:
        return name in self._check_opened()

    def info(self, name: str) -> TensorInfo:
        """Describe a tensor without reading its data.

        Args:
            name: One of ``keys()``.

        Raises:
            KeyError: The file has no tensor of that name.
        """
        row = self._row(name)
        table = self._catalog.table
        detail = table.details.get(row)
        return TensorInfo(table.dtypes[row], table.shapes[row], None if detail is None else detail.lod)

    def read(
        self,
        name: str,
        index: object = ...,
        place: PlaceLike = "cpu",
        framework: str | None = None,
        out: Array = None,
        *,
        like: Array = None,
        dtype: DTypeLike = None,
        cast: bool = False,
    ) -> Transfer[Any]:
        """Start to read a tensor, or a part of it.

        Args:
            name: One of ``keys()``.
            index: The part to read, in NumPy's basic indexing: integers, slices, ``None`` and ``...``. It may also
                be, or start with, a list or a host array of row numbers, which may repeat and come in any order.
            place: Where new arrays go, such as ``"cpu"``, ``"pinned"`` or ``"cuda:0"``.
            framework: The kind of the new arrays, as for ``load``.
            out: An array to fill in place.
            like: An array, which may be abstract, whose framework, place and sharding the new one is to have.
            dtype: A floating-point dtype to cast a floating-point tensor to. Any other tensor keeps its own.
            cast: Whether ``out`` or ``like`` may have another floating-point dtype than the tensor.

        Returns:
            A transfer whose result is the array.

        Raises:
            KeyError: The file has no tensor of that name.
            IndexError: ``index`` is out of range.
            ValueError: The file is not open.
            MismatchError: ``out`` or ``like`` has another shape or dtype. The transfer raises this.
            ChecksumError: The data is damaged. The transfer raises this.

        Example:
            >>> first_rows = await file.read("embedding", np.s_[:100], "cuda:0")
        """
        self._check_open()
        part = indexed(self._catalog, self._row(name), index, name)
        part.name = f"{name!r} of {self._name}"
        options = ReadOptions(
            place,
            framework,
            out=out,
            like=like,
            dtype=dtype,
            cast=cast,
            verify=self._verify,
            offered=("cast", "verify"),
        )
        return self._read(part, TreeReader(options), "all")

    def stream(
        self,
        place: PlaceLike = "cpu",
        framework: str | None = None,
        *,
        keys: str | Iterable[str] | None = None,
        rename: Rename | None = None,
        slices: Slices | None = None,
        dtype: DTypeLike = None,
    ) -> ReadAhead:
        """Read the tensors one by one, with a few being read ahead.

        Args:
            place: Where new arrays go, such as ``"cpu"``, ``"pinned"`` or ``"cuda:0"``.
            framework: The kind of the new arrays, as for ``load``.
            keys: The names, glob patterns or names of subtrees to read, in the order to read them. Within one key, in
                a set of keys, or without any, the order is that of ``keys()``.
            rename: A function from a name in the file to a new name, or to ``None`` to skip that tensor.
            slices: The part of each tensor to read, as for ``load``. A function is asked about every tensor before this
                call returns.
            dtype: A floating-point dtype to cast the floating-point arrays to. Other arrays keep theirs.

        Returns:
            An iterator of ``(name, array)``, for ``for`` or ``async for``. Tasks or threads that share it get each
            tensor once. Tied names get one array, which it holds until the last of them.

        Raises:
            ValueError: The file is not open.
            PlaceError: The place is unknown or unavailable, or ``framework`` cannot live there.
            MismatchError: A key, or a name in ``slices``, matches nothing.
            IndexError: An index in ``slices`` does not fit its tensor.

        Example:
            >>> async for name, array in file.stream():
            ...     print(name, array.mean())
        """
        self._check_open()
        of_batches = ReadOptions(place, framework, dtype=dtype, verify=self._verify)
        planner = Planner(replace(of_batches, keys=keys, rename=rename, slices=slices), CallerStreams())
        chosen = planner.choose_tensors(self._catalog)
        tied = {position: chosen.names[first] for position, first in planner.ties_of_results(chosen).items()}
        table = chosen.catalog.table

        def read(positions: range) -> Transfer[dict[str, Any]]:
            own = [position for position in positions if position not in tied]
            batch = chosen.catalog.subset(pick(chosen.rows, own))
            batch.table.names = pick(chosen.names, own)
            transfer = self._read(batch, TreeReader(of_batches), "ends")
            job = job_of(transfer)
            self._read_ahead.add(job)
            job.outcome.add_callback(lambda: self._read_ahead.discard(job))
            return transfer

        sizes = sizes_of(pick(table.shapes, chosen.rows), planner.dtypes_after_cast(chosen.catalog, chosen.rows))
        return ReadAhead(chosen.names, sizes, tied, read, self._check_open)

    def __reduce__(self) -> tuple[Any, ...]:
        if not isinstance(self._arguments[0], str | os.PathLike | bytes | bytearray):
            raise TypeError(f"{self._name} cannot be pickled, since it cannot be opened again; open a path or a URL")
        if self._state == "new":
            return TensorFile, self._arguments
        self._check_open()
        return TensorFile, self._arguments, {"versions": self._versions()}

    def __setstate__(self, state: dict[str, object]) -> None:
        try:
            self.__enter__()
            weakref.finalize(self, unbounded.submit, partial(_close, self._catalog)).atexit = False
            if self._versions() != state["versions"]:
                raise FormatError(f"{self._name} was changed or replaced after it was opened; open it again")
        except (OSError, FormatError) as error:  # a worker can report what its dataset raises, but not its start
            self._failure_to_reopen = error
            self._rows = None

    def _versions(self) -> list[object]:
        return [file.source.version for file in self._catalog.files]

    def _check_open(self) -> None:
        if self._failure_to_reopen is not None:
            raise self._failure_to_reopen.with_traceback(None)
        super()._check_open()

    def _read(self, catalog: Catalog, reader: TreeReader, sharing: Sharing) -> Transfer[Any]:
        catalog.sharing = sharing
        with Job[Any](f"the read of {catalog.name}", kind="read") as job, self._lock:
            self._check_open()
            self._admit(job)
            return reader.launch(job, partial(reader.read, catalog=catalog))

    def _row(self, name: str) -> int:
        rows = self._check_opened()
        if name not in rows:
            table = self._catalog.table
            if held := [each for each in lineage(str(name)) if each in table.unreadable]:
                raise refusal_of(table, held[0], self._name, None)
            import difflib

            close = difflib.get_close_matches(str(name), list(rows)[:5000], 3) or list(rows)[:3]
            raise KeyError(f"{self._name} has no tensor named {name!r}; among its {len(rows)} are {close}")
        return rows[name]

    def _check_opened(self) -> dict[str, int]:
        """The row of each name. Raises unless the file has been opened; its header stays readable after the block."""
        if self._rows is None:
            self._check_open()
        return self._rows or {}

    def _start_opening(self, job: Job[None]) -> None:
        async def work(pipeline: Pipeline) -> None:
            self._catalog = await self._source.open(job)
            self._rows = {name: row for row, name in enumerate(self._catalog.table.names)}
            if any(isinstance(file.source, SequentialSource) for file in self._catalog.files):
                raise ValueError(f"{self._name} cannot seek, which open needs; copy it to a file")

        launch(job, work, path=self._source.path)

    def _start_finishing(self) -> None:
        for job in self._read_ahead.copy():  # nobody will ask for what was read ahead
            job.cancel()

    async def _release(self) -> None:
        if self._rows is not None:
            await call(unbounded, _close, self._catalog)


def _close(catalog: Catalog) -> None:
    shared_blocks.forget({file.source for file in catalog.files})
    catalog.close()


def catalog_of(file: TensorFile) -> Catalog:
    return file._catalog


def open(src: Loadable, *, verify: bool = True, storage_options: Mapping[str, Any] | None = None) -> TensorFile:
    """Open anything that ``load`` reads, to look into it and to read parts of it.

    Nothing is read until the ``with`` or ``async with`` block is entered, and then only the headers.

    Args:
        src: A path, a URL, a seekable binary file object or bytes, as for ``load``.
        verify: Whether reads check the file's checksums. A read then fetches each checksum block that it touches,
            whole, unless another read of this file has just fetched it. In a zip archive, the first read of a part of
            a tensor fetches all of that.
        storage_options: Options for the store behind a URL, such as credentials.

    Raises:
        TypeError: ``src`` is of the wrong kind. The call raises this, and entering the block raises the others.
        FormatError: The file cannot be read exactly.
        ValueError: The file cannot seek.
        OSError: The file is missing, or the read failed.

    Example:
        >>> async with at.open("run.safetensors") as file:
        ...     rows = await file.read("embedding", np.s_[64:128])
    """
    return TensorFile(src, verify, storage_options)
