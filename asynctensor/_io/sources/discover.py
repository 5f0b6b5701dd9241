"""From what a caller gave as `src` to a catalog: a file, a shard index, a model folder or a checkpoint.

A location is first opened as a file, since only that tells what it is on every store. If it is a folder, `folder.py`
chooses a file by the names in it, and that is opened in turn. An index, a manifest or a distributed checkpoint's
metadata names further files, which are all opened before any data is read and joined into one catalog. A writer may
replace any of these meanwhile, so each of those steps goes through `open_newest`.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Protocol, TypeAlias

from asynctensor._engine.launch import reading
from asynctensor._engine.ordering import PathUse
from asynctensor._errors import FormatError, TransferCancelled
from asynctensor._formats import detect
from asynctensor._formats.checkpoint import dcp_metadata
from asynctensor._formats.limits import Budget, check_total_expansion, read_whole
from asynctensor._formats.safetensors import reader as safetensors
from asynctensor._formats.safetensors import shard_index
from asynctensor._formats.table import MAX_HEADER_BYTES, Shard, Table
from asynctensor._io.sources import step_folder
from asynctensor._io.sources.catalog import Catalog, OpenFile
from asynctensor._io.sources.folder import TORCH_DCP_NAME, file_to_read
from asynctensor._io.sources.newest import open_newest
from asynctensor._runtime.future import Future
from asynctensor._runtime.job import Job
from asynctensor._runtime.tasks import all_of, call, first_of, spawn, submit
from asynctensor._runtime.threads import unbounded
from asynctensor._stores import file_object
from asynctensor._stores.base import Halted, Location, Source, read_again_if_replaced
from asynctensor._stores.descriptors import leave_slot
from asynctensor._stores.resolve import locate, suggest_hub
from asynctensor._trees.describe import skeleton_of

_HEAD_BYTES = 64
_OPENED_AT_ONCE = 16
_MOST_KEPT_OPEN = 128  # shards; one model must not take all the descriptors that are spare


class _Readable(Protocol):
    def read(self, size: int, /) -> bytes | None: ...


Loadable: TypeAlias = str | os.PathLike[str] | Location | bytes | bytearray | memoryview | _Readable


class LoadSource:
    """A caller's `src`, checked without any I/O."""

    def __init__(self, src: Loadable, storage_options: Mapping[str, Any] | None = None) -> None:
        self._location = locate(src, storage_options)
        self._make_source: Callable[[], Source]
        self.path: PathUse | None = None
        if self._location is not None:
            self.name = self._location.name
            self.path = reading(self._location)
        elif isinstance(src, bytes | bytearray | memoryview):
            source = file_object.BytesSource(src)
            self.name = source.name
            self._make_source = lambda: source
        elif hasattr(src, "read") or hasattr(src, "readinto"):
            file_object.check_binary(src, "read")
            self.name = file_object.name_of(src)
            self._make_source = partial(_source_of_file, src)
            self.path = PathUse(file_object.key_of(src), writes=True)  # reading moves its position
        else:
            raise TypeError(f"src must be a path, a URL, bytes or a binary file object, not a {type(src).__name__}")

    async def open(self, job: Job[Any]) -> Catalog:
        """Open it as a catalog, which the caller closes. A cancellation does not wait for a silent server or pipe."""
        if self._location is not None and self._location.is_local:
            try:
                return await self._open(job)
            except Halted:
                job.check()
                raise
        opening = spawn(self._open(job))
        try:
            await job.until(opening)
        except TransferCancelled:
            opening.add_callback(partial(_close_if_opened, opening))
            raise
        return opening.result()

    async def _open(self, job: Job[Any]) -> Catalog:
        if self._location is not None:
            return await open_location(self._location, job)
        source = await call(unbounded, self._make_source)
        return Catalog.of_file(await call(unbounded, _with_table, source, None))


def _close_if_opened(opening: Future[Catalog]) -> None:
    if opening.error is None:
        unbounded.submit(opening.result().close)


def _source_of_file(file: Any) -> Source:
    if not file_object.is_seekable(file):
        return file_object.SequentialFileSource(file, file_object.name_of(file))
    source = file_object.SeekableFileSource(file)
    if not source.size and (position := file.tell()):
        raise FormatError(f"{source.name} is at its end, byte {position}, and is read from its position; seek(0) first")
    return source


async def open_location(location: Location, job: Job[Any]) -> Catalog:
    if step_folder.is_manifest(location.basename):
        return await step_folder.open_step(location.parent(), location.basename, open_files)
    if location.basename in (dcp_metadata.NAME, TORCH_DCP_NAME):
        from asynctensor._io.sources import dcp_folder  # with the readers of pickles, which most programs never need

        return await dcp_folder.open_checkpoint(location, open_files, job)
    found = await call(location.pool, read_again_if_replaced, _look_at, location)
    if isinstance(found, list):
        return await _open_folder(location, found, job)
    if isinstance(found, bytes):
        read_again = partial(call, location.pool, location.read_bytes, MAX_HEADER_BYTES)
        errors = (FileNotFoundError, FormatError)
        return await open_newest(job, found, partial(_open_shards, location), read_again, errors=errors)
    if isinstance(found, Source):
        found = await _open_pipe(found, job)
    return Catalog.of_file(found)


async def _open_pipe(source: Source, job: Job[Any]) -> OpenFile:
    leave_slot(job)
    job.patience = 0
    header = submit(unbounded, _with_table, source, None)
    await first_of(header, job.cancellation)
    if not header.done():
        await call(unbounded, source.close)  # or it would take the bytes that are meant for the next reader
        await header.ended()
    return header.result()


async def _open_folder(folder: Location, names: list[str], job: Job[Any]) -> Catalog:
    """Another process may save a step again meanwhile, or put shards in the place of one file."""

    async def open_by(name: str) -> Catalog:
        if shard_index.is_shard_name(name):  # one of one, which may hold a tree
            return _join_shards(folder.name, await open_files([folder.child(name)]), {})
        return await open_location(folder.child(name), job)

    async def choose_again() -> str | None:
        try:
            return file_to_read(await call(folder.pool, folder.list), folder.name)
        except FormatError:
            return None

    return await open_newest(job, file_to_read(names, folder.name), open_by, choose_again)


def _look_at(location: Location) -> OpenFile | Source | bytes | list[str]:
    """An open file, a pipe that is still unread, the bytes of a shard index, or the names in a folder."""
    try:
        source = location.open()
    except IsADirectoryError:
        return location.list()
    except FileNotFoundError as error:
        if names := location.list():  # in an object store, a folder is only a prefix
            return names
        suggest_hub(error, location)
        raise
    if source.size < 0:
        return source
    with ExitStack() as cleanup:
        cleanup.callback(source.close)
        if not (source.size or location.is_local) and (names := location.list()):  # on Azure, also an empty blob
            return names
        if source.size > 0 and shard_index.looks_like_json(source.read(0, min(source.size, _HEAD_BYTES))):
            return read_whole(source, "a shard index")
        cleanup.pop_all()
    return _with_table(source, location)


def _with_table(source: Source, location: Location | None, budget: Budget | None = None) -> OpenFile:
    """Read the headers of an open file. It is closed if that fails."""
    try:
        with ExitStack() as siblings:
            if source.size < 0:
                return OpenFile(source, _table_of_pipe(source))
            return OpenFile(source, detect.read_table(source, partial(_open_sibling, location, siblings), budget))
    except BaseException:
        source.close()
        raise


def _table_of_pipe(source: Source) -> Table:
    prefix = source.read(0, safetensors.PREFIX_BYTES)
    if any(prefix[4:]) or not any(prefix[:4]):
        other = detect.describe_prefix(prefix)
        advice = "; copy it to a file" if other is None else f". It seems to be {other}"
        raise FormatError(f"{source.name} cannot seek, and only safetensors can be read that way{advice}")
    header = source.read(len(prefix), safetensors.header_length(prefix, source.name))
    table, source.size = safetensors.parse_header(header, source.name)
    return table


def _open_sibling(location: Location | None, cleanup: ExitStack, suffix: str) -> Source | None:
    if location is not None:
        name = os.path.splitext(location.basename)[0] + suffix
        with suppress(FileNotFoundError, IsADirectoryError):
            if name != location.basename:
                source = location.parent().child(name).open()
                cleanup.callback(source.close)
                return source if source.size >= 0 else None  # a FIFO would hold this thread
    return None


async def open_files(locations: Sequence[Location], *, tables: bool = True) -> list[OpenFile]:
    """Open all, or none. Once open, a file stays the version that it was. Without `tables`, no header is read."""
    budget = Budget(locations[0].parent().name if locations else "")

    def open_one(location: Location) -> OpenFile:
        source = location.open()
        if source.size < 0:
            source.close()
            raise FormatError(f"{source.name} cannot seek, which one of several files must; copy it to a file")
        budget.add_file(source.version if location.is_local else location.key, source.size)
        file = _with_table(source, location, budget) if tables else OpenFile(source, Table(""))
        if len(locations) > 1:
            file.source.park(unless_spare=len(locations) <= _MOST_KEPT_OPEN)
        return file

    opening = []
    try:
        for first in range(0, len(locations), _OPENED_AT_ONCE):
            opening += [submit(each.pool, open_one, each) for each in locations[first : first + _OPENED_AT_ONCE]]
            await all_of(opening[first:])
    except Exception:
        for future in opening:
            if future.error is None:
                future.result().source.close()
        raise
    return [future.result() for future in opening]


async def _open_shards(index: Location, text: bytes) -> Catalog:
    file_names = shard_index.read_index(file_object.BytesSource(text, index.name))
    positions = {name: position for position, name in enumerate(dict.fromkeys(file_names.values()))}
    files = await open_files([index.parent().child(name) for name in positions])
    return _join_shards(index.name, files, {name: positions[file] for name, file in file_names.items()})


def _join_shards(index_name: str, files: list[OpenFile], wanted: dict[str, int]) -> Catalog:
    """One catalog of the shards, given the position of each name's file. They are closed if that fails."""
    with ExitStack() as cleanup:
        for file in files:
            cleanup.callback(file.source.close)
        held = [{name: row for row, name in enumerate(file.table.names)} for file in files]
        for name, position in wanted.items():
            if name not in held[position] and name not in files[position].table.unreadable:
                raise FormatError(f"{index_name} puts {name!r:.200} in {files[position].source.name}, which lacks it")
        wanted = {name: position for name, position in wanted.items() if name in held[position]}
        ours = {at: file.table.shard for at, file in enumerate(files) if file.table.shard is not None}
        tree = _tree_of_one_save(index_name, list(ours.values()), len(files)) if ours else None
        if len(ours) == len(files):
            wanted = {name: at for at in sorted(ours, key=lambda at: ours[at].position) for name in held[at]}
        for position, names in enumerate(held):  # as in transformers, a tensor counts even if the index omits it
            wanted |= {name: position for name in names if name not in wanted}
        catalog = Catalog.of_rows(index_name, files, ((name, at, held[at][name]) for name, at in wanted.items()))
        stored = sum(file.source.size for file in files)
        check_total_expansion(catalog.table.nbytes_of(range(len(wanted))), stored, index_name)
        for row, (name, at) in enumerate(wanted.items()):
            if files[at].table.dim_orders and (order := files[at].table.dim_orders.get(held[at][name])):
                catalog.table.dim_orders[row] = order
        if len(ours) == len(files):  # a shard that was rewritten may have other values under one name of a tie
            catalog.tie({name: first for file in files for name, first in file.table.tied_to.items()})
        if tree is not None:
            catalog.table.tree = (skeleton_of(tree[0], {name: row for row, name in enumerate(wanted)}, index_name),)
        cleanup.pop_all()
    return catalog


def _tree_of_one_save(index_name: str, shards: list[Shard], total: int) -> tuple[Any] | None:
    """The description of the tree. `shards` are those of the `total` files that nothing else has rewritten."""
    by_position = {shard.position: shard for shard in shards if 0 <= shard.position < total}
    if len(by_position) < len(shards) or any((each.save, each.total) != (shards[0].save, total) for each in shards):
        raise FormatError(f"the {total} shards in {index_name} are not the {shards[0].total} of one save")
    if 0 not in by_position:
        raise FormatError(
            f"the first shard in {index_name} was rewritten, and it alone held the tree and its plain values; "
            "load each shard by its name to get the tensors"
        )
    return by_position[0].tree
