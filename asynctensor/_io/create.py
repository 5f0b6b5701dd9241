"""`create`: write tensors that are larger than memory, piece by piece."""

import os
from collections.abc import Mapping
from functools import partial
from typing import final

import numpy as np

from asynctensor._engine.launch import launch, writing
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.plans.write import WritePlan
from asynctensor._errors import MismatchError, TransferCancelled
from asynctensor._formats.safetensors.writer import BLOCK_BYTES, Entries, checked_metadata
from asynctensor._interop.frameworks.registry import is_array
from asynctensor._interop.matching import listed
from asynctensor._io.session import Session
from asynctensor._io.write.contents import is_named_as_another_format
from asynctensor._io.write.payload import CapturedPayload
from asynctensor._io.write.piecewise_file import PiecewiseFile
from asynctensor._io.write.row_ranges import RowRanges, Spec
from asynctensor._runtime.arguments import byte_count, whole_number
from asynctensor._runtime.failures import for_one_waiter
from asynctensor._runtime.job import Job
from asynctensor._runtime.settings import KIB, MIB
from asynctensor._runtime.tasks import call
from asynctensor._runtime.threads import filesystem
from asynctensor._runtime.transfer import Transfer
from asynctensor._stores.local.path import LocalPath
from asynctensor._stores.resolve import locate
from asynctensor._trees.walk import Opens
from asynctensor._types import Array

_BACKLOG_BYTES = 32 * MIB
_BACKLOG_WRITES = 256
_BLOCK_UNIT = 4 * KIB  # the smallest block that readers accept, and what direct reads are aligned to


@final
class TensorWriter(Session):
    """A safetensors file that is being written in pieces, from any task or thread. ``create`` makes these.

    Leaving its ``with`` or ``async with`` block commits the file, if every row was written and nothing failed.

    Example:
        >>> with at.create("table.safetensors", {"table": ((200, 8), "float32")}) as writer:
        ...     writer.write("table", second_half, start=100)
        ...     writer.write("table", first_half)
    """

    def __init__(
        self, path: LocalPath, tensors: Mapping[str, Spec], metadata: Mapping[str, str], block_bytes: int
    ) -> None:
        super().__init__(path.name)
        self._path = path
        self._tensors = {name: (row, RowRanges(name, spec)) for row, (name, spec) in enumerate(tensors.items())}
        growing = [row for row, rows in self._tensors.values() if rows.grows]
        if len(growing) > 1:
            raise ValueError(f"{len(growing)} tensors have None as their first dim, but only one in a file can grow")
        self._file = PiecewiseFile(path, self._entries(), growing[0] if growing else None, metadata, block_bytes)
        self._backlog: dict[Job[None], None] = {}  # oldest first
        self._failure: BaseException | None = None

    def write(self, name: str, rows: Array, start: int = 0) -> Transfer[None]:
        """Start to write rows of a tensor. They may come in any order, but each is written once.

        Leave the array unchanged until the transfer's ``released`` is done.

        Args:
            name: One of the tensors that were given to ``create``.
            rows: An array with the tensor's dtype, and with its shape after the first dim.
            start: The index of the first of these rows in the tensor.

        Raises:
            KeyError: The file has no tensor of that name.
            TypeError: ``rows`` is not an array.
            MismatchError: ``rows`` has the wrong dtype or shape.
            ValueError: The rows lie outside the tensor or were written already, or the file is not open.
        """
        return self._write(name, rows, whole_number("start", start))

    def append(self, name: str, rows: Array) -> Transfer[None]:
        """Start to write rows of a tensor after the furthest row given so far.

        Leave the array unchanged until the transfer's ``released`` is done.

        Args:
            name: One of the tensors that were given to ``create``.
            rows: An array with the tensor's dtype, and with its shape after the first dim.

        Raises:
            KeyError: The file has no tensor of that name.
            TypeError: ``rows`` is not an array.
            MismatchError: ``rows`` has the wrong dtype or shape.
            ValueError: The rows lie outside the tensor or were written already, or the file is not open.
        """
        return self._write(name, rows, None)

    def drain(self) -> Transfer[None]:
        """Start to wait until the backlog of writes is small. Do this now and then, to bound the memory that they
        hold.

        Returns:
            A transfer that is done when at most 32 MiB and 256 of the writes so far remain. If a write has failed, it
            raises that error.

        Raises:
            ValueError: The file is not open.
        """
        self._check_open()
        with Job[None](f"the drain of {self._name}", kind="drain") as job:
            nbytes = 0
            for count, write in enumerate(reversed(list(self._backlog))):
                nbytes += write.total_bytes
                if nbytes > _BACKLOG_BYTES or count >= _BACKLOG_WRITES:
                    job.run_after(write, write.outcome)
            job.start(self._raise_any_failure)
        return Transfer(job, wait_cancels=False)

    async def _raise_any_failure(self) -> None:
        if self._failure is not None:
            raise for_one_waiter(self._failure)

    def _entries(self) -> Entries:
        return Entries.of(rows.entry() for _, rows in self._tensors.values())

    def _write(self, name: str, array: Array, start: int | None) -> Transfer[None]:
        self._check_open()
        if name not in self._tensors:
            raise KeyError(
                f"{self._name} has no tensor named {name!r}; it has {listed(list(map(repr, self._tensors)))}"
            )
        if isinstance(array, np.generic):
            array = np.asarray(array)
        if not is_array(array):
            raise TypeError(f"the rows for {name!r} must be an array, not a {type(array).__name__}")
        row, rows = self._tensors[name]
        payload = CapturedPayload({name: array}, opens=Opens.CONTAINERS)
        given = payload.entries[0]
        if given.dtype is not rows.dtype or given.shape[1:] != rows.shape[1:] or len(given.shape) != len(rows.shape):
            wanted = ["n", *rows.shape[1:]] if rows.shape else []
            raise MismatchError(
                f"the rows for {name!r} are {given.dtype.name}{list(given.shape)}, "
                f"but must be {rows.dtype.name}[{', '.join(map(str, wanted))}]"
            )
        with Job[None](f"the write of {name!r} to {self._name}", kind="write") as job, self._lock:
            self._check_open()
            start = rows.end if start is None else start
            stop = start + (given.shape[0] if given.shape else 1)
            rows.give(start, stop)
            written: list[bool] = []
            job.outcome.add_callback(partial(self._note_failure, job))
            self._admit(job)
            # The last added runs first: a commit must wait for this job until its unwritten rows are taken back.
            job.on_end(partial(self._end_write, job, rows, start, stop, written))
            self._backlog[job] = None
            offset = self._file.offsets[row] + start * rows.row_bytes
            return payload.launch(job, partial(self._write_rows, payload, offset, written))

    async def _write_rows(self, payload: CapturedPayload, offset: int, written: list[bool], pipeline: Pipeline) -> None:
        plan = WritePlan(pipeline, payload.regions, payload.entries.dtypes, offset)
        await plan.write(self._file.sink, None, payload.gathered)
        written.append(True)
        if plan.end > plan.start:
            # A job of its own, which nobody can cancel: these blocks are counted as full only once.
            hashing = Job[None](pipeline.job.label, kind=pipeline.job.kind, total_bytes=pipeline.job.total_bytes)
            await self._file.note_written(Pipeline(hashing), plan.start, plan.end)

    def _end_write(self, job: Job[None], rows: RowRanges, start: int, stop: int, written: list[bool]) -> None:
        self._backlog.pop(job, None)
        if not written:  # the rows may be given again
            with self._lock:
                rows.take_back(start, stop)

    def _note_failure(self, job: Job[None]) -> None:
        error = job.outcome.error
        if error is not None and not isinstance(error, TransferCancelled):
            job.mark_collected()  # `drain` and the end of the block raise it
            self._failure = self._failure or error

    def _start_opening(self, job: Job[None]) -> None:
        job.start(partial(call, filesystem, self._file.open))

    def _start_finishing(self) -> Job[None]:
        with Job[None](f"the commit of {self._name}", kind="commit") as job:
            for write in self._jobs.copy():
                job.run_after(write, write.outcome)
            self._admit(job)
            launch(job, self._commit, path=writing(self._path), outlives_main=True)
        return job

    async def _commit(self, pipeline: Pipeline) -> None:
        await self._raise_any_failure()
        gaps = {name: gaps for name, (_, rows) in self._tensors.items() if (gaps := rows.gaps())}
        if gaps:
            unwritten = listed([gap for each in gaps.values() for gap in each])
            raise MismatchError(f"nothing was committed to {self._name}, since {unwritten} were not written", gaps)
        await self._file.commit(pipeline, self._entries())

    async def _release(self) -> None:
        await call(filesystem, self._file.close)


def create(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Spec],
    metadata: Mapping[str, str] | None = None,
    *,
    block_bytes: int | str | None = None,
) -> TensorWriter:
    """Make a safetensors file on local disk from pieces, so that it may be larger than memory.

    Use the result in a ``with`` or ``async with`` block. Whatever was at ``path`` stays until the block is left with
    all rows written.

    Args:
        path: Where the file goes.
        tensors: A mapping from each name to ``(shape, dtype)``. One tensor's first dim may be ``None``, for a length
            that is not known yet.
        metadata: Strings to store in the file's header.
        block_bytes: The bytes that each checksum covers, a multiple of 4,096. The default is 4 MiB. A verified read
            fetches whole blocks, so small ones suit random rows. Blocks grow if there would be more than about a
            million, or more than 32,768 for a tensor of unknown length.

    Raises:
        TypeError: ``path`` is not a path, or ``tensors`` is not such a mapping.
        ValueError: ``path`` is not local or has another format's suffix, a shape or ``block_bytes`` is invalid, or
            several tensors have an unknown length.
        MismatchError: Some rows were never written. Leaving the block raises this.

    Example:
        >>> async with at.create("vectors.safetensors", {"vectors": ((None, 384), "float32")}) as writer:
        ...     for batch in batches:
        ...         writer.append("vectors", batch)
        ...         await writer.drain()
    """
    location = locate(path)
    if location is None:
        raise TypeError(f"create takes a path, not a {type(path).__name__}")
    if not isinstance(location, LocalPath):
        raise ValueError(f"create writes only to local disk, not to {location.name}; convert the file there afterwards")
    if is_named_as_another_format(location.name):
        raise ValueError(
            f"create writes safetensors, but {location.name} is named as another format; name it .safetensors"
        )
    if not isinstance(tensors, Mapping):
        raise TypeError(f"create takes a mapping of names to (shape, dtype), not a {type(tensors).__name__}")
    block_bytes = BLOCK_BYTES if block_bytes is None else byte_count("block_bytes", block_bytes, least=_BLOCK_UNIT)
    if block_bytes % _BLOCK_UNIT:
        raise ValueError(f"block_bytes is {block_bytes}; it must be a multiple of {_BLOCK_UNIT}, such as 64KiB")
    return TensorWriter(location, tensors, checked_metadata(metadata), block_bytes)
