"""Save a tree as shards with an index, as Hugging Face models are.

The shards are written under names that the folder's present save does not use, so that one stays whole. Writing the
index is the commit, and the stale shards go after it. In a local folder, writers take turns through a `FolderLock`,
and each first removes what killed ones left. An object store has no lock. There the index is written only if it is
still the one that the save found at its start. So a save whose shards are removed as stale, by one that committed
meanwhile, can never commit.
"""

import errno
import os
import re
from collections.abc import Mapping
from contextlib import suppress

from asynctensor._engine.pipeline import Countdown, Pipeline
from asynctensor._engine.regions import split_rows
from asynctensor._errors import FormatError
from asynctensor._formats.safetensors import shard_index
from asynctensor._formats.table import MAX_HEADER_BYTES, Shard
from asynctensor._io.sources.step_folder import committed_serial
from asynctensor._io.write.contents import safetensors_contents
from asynctensor._io.write.files import write_side_by_side
from asynctensor._io.write.folder_lock import FolderLock, lost_race
from asynctensor._io.write.payload import Payload
from asynctensor._runtime.tasks import call
from asynctensor._runtime.threads import logger
from asynctensor._stores.base import Location
from asynctensor._stores.file_object import BytesSource
from asynctensor._stores.local.sink import temporary_stem

_CLAIM_NAME = ".asynctensor.claim"
_START_OF_SHARD = re.compile(r"model-\d{5,}-of-\d{5,}")
_USUAL_SHARD = re.compile(rf"{_START_OF_SHARD.pattern}\.safetensors")


async def save_shards(
    pipeline: Pipeline,
    payload: Payload,
    folder: Location,
    gathered: Countdown,
    metadata: Mapping[str, str],
    shard_bytes: int,
    *,
    durable: bool,
    checksum: bool,
) -> None:
    """An index names files only through their tensors, so a tree that has none becomes the folder's single file."""
    save = os.urandom(4).hex()
    tree = payload.description()
    groups = split_rows(payload.entries.sizes, shard_bytes) if payload.entries else []
    contents = []
    for position, rows in enumerate(groups):
        shard = Shard(save, position, len(groups), tree if position == 0 else None)
        contents.append(safetensors_contents(payload, rows, metadata, checksum=checksum, shard=shard))
    if not groups:
        contents.append(safetensors_contents(payload, [], metadata, checksum=checksum, tree=tree))

    async with FolderLock(pipeline.job, folder, durable=durable) as lock:
        replacement = _Replacement(folder, save, durable, is_alone=lock.is_enforced)
        try:
            names = await call(folder.pool, replacement.begin, len(groups))
            locations = map(folder.child, names or [shard_index.SINGLE_NAME])
            await write_side_by_side(pipeline, list(zip(locations, contents, strict=True)), gathered, durable=durable)
            if names:
                pipeline.raise_if_halted()
                shards = zip(names, groups, strict=True)
                files = {payload.entries.names[row]: name for name, rows in shards for row in rows}
                await call(folder.pool, replacement.commit, shard_index.encode_index(files, payload.nbytes, save))
        except Exception:
            await call(folder.pool, replacement.undo)
            raise
        await call(folder.pool, replacement.remove_stale)


class _Replacement:
    """One save's changes to a folder. All its methods block."""

    def __init__(self, folder: Location, save: str, durable: bool, *, is_alone: bool) -> None:
        self._folder = folder
        self._save = save
        self._durable = durable
        self._is_alone = is_alone
        self._index = folder.child(shard_index.INDEX_NAME)
        self._claim = folder.child(_CLAIM_NAME)
        self._version: object = None  # of the index at the start
        self._before: list[str] = []  # the names in the folder at the start
        self._stale: set[str] = set()
        self._names: list[str] = []
        self._has_claim = False
        self._may_commit_late = False

    def begin(self, count: int) -> list[str]:
        """Look at the folder, and give the names of the shards."""
        index, self._version = self._index.read_versioned(MAX_HEADER_BYTES)
        self._before = self._folder.list()
        if committed_serial(self._before) is not None:  # readers prefer a manifest to an index
            raise FileExistsError(
                errno.EEXIST, "Holds a step of a checkpoint; choose another folder", self._folder.name
            )
        indexed = _files_in(index)
        if self._is_alone and (indexed or self._version is None):  # a damaged index does not show what is in use
            self._remove_leftovers(indexed)
        replaced = {_CLAIM_NAME, *(name for name in indexed if name.endswith(".safetensors"))}
        self._stale = {name for name in self._before if shard_index.is_shard_name(name) or name in replaced}
        usual = [shard_index.shard_name(position, count) for position in range(count)]
        is_free = set(usual).isdisjoint(self._before)  # the earlier save must stay whole until the commit
        if is_free and (self._folder.is_local or not usual or self._claim_usual_names()):
            self._names = usual
        else:
            self._names = [shard_index.shard_name(position, count, self._save) for position in range(count)]
        return self._names

    def _remove_leftovers(self, indexed: set[str]) -> None:
        leftovers = [name for name in self._before if _is_leftover(name, indexed)]
        if leftovers and self._durable:  # a killed save may have left its index unsynced
            self._folder.sync_folder()
        for name in leftovers:
            with suppress(OSError):  # they harm nothing
                self._folder.child(name).remove()
                self._before.remove(name)

    def _claim_usual_names(self) -> bool:
        """Only one first save gets them, since a slow writer could overwrite or remove a later use of a name."""
        if self._version is not None or _CLAIM_NAME in self._before:
            return False
        self._has_claim = self._claim.write_if(None, self._save.encode(), durable=False)
        return self._has_claim and self._index.read_versioned(0)[1] is None

    def commit(self, index: bytes) -> None:
        try:
            is_committed = self._index.write_if(self._version, index, durable=self._durable)
        except OSError as error:  # a request that was not refused may yet reach the store
            self._may_commit_late = not (self._folder.is_local or isinstance(error, PermissionError))
            raise
        if not is_committed:
            raise lost_race(self._folder)

    def undo(self) -> None:
        with suppress(OSError):
            # The failure may have come after the index took its place, and then the shards are the model.
            if self._names and not self._may_commit_late:
                indexed = _files_in(self._index.read_versioned(MAX_HEADER_BYTES)[0])
                if indexed.isdisjoint(self._names):
                    for name in self._names:
                        self._folder.child(name).remove()
            if self._has_claim:
                self._claim.remove()

    def remove_stale(self) -> None:
        folder = self._folder
        rival = shard_index.SINGLE_NAME if self._names else shard_index.INDEX_NAME
        if rival in self._before:  # a reader may prefer it to what was just written, so this is part of the commit
            folder.child(rival).remove()
            if self._durable:
                folder.sync_folder()
        claims = {_CLAIM_NAME} if self._has_claim else set()
        for name in (self._stale | claims) - {*self._names, shard_index.SINGLE_NAME}:
            try:
                folder.child(name).remove()
            except OSError as error:
                logger.warning("the save to %s is complete, but a stale shard is left: %s", folder.name, error)


def _is_leftover(name: str, indexed: set[str]) -> bool:
    """Without an index, shards with the usual names may be a whole model, so they stay until the commit."""
    stem = temporary_stem(name)
    if stem is not None:
        return stem == shard_index.INDEX_NAME or _START_OF_SHARD.match(stem) is not None
    if not shard_index.is_shard_name(name) or name in indexed:
        return False
    return bool(indexed) or _USUAL_SHARD.fullmatch(name) is None


def _files_in(index: bytes) -> set[str]:
    with suppress(FormatError):
        return set(shard_index.read_index(BytesSource(index)).values())
    return set()
