"""The versions under a root: how they are committed, listed and removed. All of it blocks."""

import errno
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

from asynctensor._background import Retention
from asynctensor._errors import FormatError
from asynctensor._formats.published import manifest
from asynctensor._formats.published.manifest import Manifest
from asynctensor._formats.safetensors import shard_index
from asynctensor._formats.table import MAX_HEADER_BYTES
from asynctensor._stores.base import FileState
from asynctensor._stores.file_object import BytesSource
from asynctensor._stores.local.sink import temporary_stem
from asynctensor._stores.remote.path import BucketPath
from asynctensor._stores.resolve import locate_root

Files: TypeAlias = dict[str, FileState | None]  # by their paths within the root

_START_OF_FILE = re.compile(r"(?:version|delta)-[0-9]{8,}[-.].*")


class Root:
    def __init__(self, root: str | os.PathLike[str], storage_options: Mapping[str, Any] | None) -> None:
        """This does no I/O."""
        self.location = locate_root(root, storage_options)
        self.name = self.location.name
        self.pool = self.location.pool

    def check_bucket_exists(self) -> None:
        if isinstance(self.location, BucketPath):
            self.location.check_bucket_exists()

    def names(self) -> list[str]:
        return self.location.list()

    def versions(self) -> list[int]:
        return manifest.versions_among(self.names())

    def files_of(self, version: Manifest) -> Files:
        """Look up its manifest, and its full copy if it has one, or else its delta. Raises FileNotFoundError."""
        paths = [manifest.manifest_name(version.number)]
        if version.has_full:
            states = self._states([version.full_name])
            paths += [path for path in states if "/" in path] or [version.full_name]
        else:
            states = self._states([])
            paths.append(version.delta_name)
        for path in paths:
            if path not in states:
                raise FileNotFoundError(errno.ENOENT, "Removed since it was written", self.location.child(path).name)
        return {path: states[path] for path in paths}

    def first_changed(self, files: Files) -> str | None:
        """Name one of `files` that has since been removed, replaced or written to."""
        states = self._states({path.partition("/")[0] for path in files if "/" in path})
        return next((path for path in files if path not in states or states[path] != files[path]), None)

    def _states(self, folders: Iterable[str]) -> Files:
        """List the root, and these folders in it."""
        states = self.location.list_states()
        for folder in folders:
            for name, state in self.location.child(folder).list_states().items():
                states[f"{folder}/{name}"] = state
        return states

    def read(self, number: int) -> Manifest:
        file = self.location.child(manifest.manifest_name(number))
        return manifest.decode(file.read_bytes(manifest.MAX_BYTES), number, file.name)

    def commit(self, version: Manifest) -> bool:
        """Write the manifest of a version whose files are durable. False if its number is taken."""
        file = self.location.child(manifest.manifest_name(version.number))
        return file.write_if(None, manifest.encode(version), durable=True)

    def discard(self, version: Manifest) -> None:
        """Remove the files of a version that has no manifest."""
        self._remove(version.delta_name)
        self._remove(version.full_name)

    def remove_leftovers(self) -> None:
        """Remove every file that belongs to no committed version. The caller has the lock, and writes nothing yet."""
        names = self.location.list()
        committed = set(manifest.versions_among(names))
        leftovers = []
        by_version: defaultdict[int, list[str]] = defaultdict(list)
        for name in names:
            number = manifest.version_of(name)
            if _START_OF_FILE.fullmatch(temporary_stem(name) or ""):
                leftovers.append(name)
            elif number in committed:
                by_version[number].append(name)
            elif number is not None:
                leftovers.append(name)
        for number, own in by_version.items():
            leftovers += self._of_other_attempts(number, own)
        for name in leftovers:
            self._remove(name)

    def _of_other_attempts(self, number: int, names: list[str]) -> list[str]:
        """Of the files that have a version's number, name those that have another id than its manifest."""
        data = [name for name in names if name != manifest.manifest_name(number)]
        ids = {name.removesuffix(".safetensors").rpartition("-")[2] for name in data}
        if len(ids) > 1:  # usually there is one, and no manifest need be read
            with suppress(FormatError):
                version = self.read(number)
                return [name for name in data if name not in (version.full_name, version.delta_name)]
        return []

    def retire(self, newest: Manifest, keep: int, check_lock: Callable[[], None]) -> None:
        """After the commit of a full copy: remove the versions before the `keep` newest whole ones."""
        names = self.location.list()
        numbers = {name: number for name in names if (number := manifest.version_of(name)) is not None}
        with_full = sorted({number for name, number in numbers.items() if manifest.is_full(name)})
        fulls = [_FullCopy(self, number, newest) for number in with_full if number <= newest.number]
        expired = Retention(keep).expired(fulls)
        oldest = fulls[len(expired)].number if expired else 0
        # Manifests go first, so that a subscriber which misses a file can tell retention from damage.
        manifests = [manifest.manifest_name(number) for number in manifest.versions_among(names) if number < oldest]
        check_lock()
        for name in manifests:
            self._remove(name)
        if manifests:
            self.location.sync_folder()
        spared = {manifest.manifest_name(newest.number), newest.full_name, newest.delta_name, *manifests}
        for name, number in numbers.items():
            if (number < oldest or number == newest.number) and name not in spared:
                self._remove(name)

    def _remove(self, name: str) -> None:
        location = self.location.child(name)
        if not manifest.is_full(name):
            return location.remove()
        for inside in sorted(location.list(), key=lambda each: not each.endswith(".json")):  # the index goes first
            location.child(inside).remove()
        location.remove_folder()


class _FullCopy:
    """A full copy as `Retention` takes it."""

    def __init__(self, root: Root, number: int, newest: Manifest) -> None:
        self.number = number
        self._root = root
        self._is_new = number == newest.number

    def is_whole(self, limit: int) -> bool:
        """Say whether it has its manifest, its index and all its shards, by their sizes. Its tensors are not read."""
        if self._is_new:
            return True
        try:
            version = self._root.read(self.number)
            folder = self._root.location.child(version.full_name)
            states = folder.list_states()
            shards = {shard_index.SINGLE_NAME}  # of a tree without arrays
            if shard_index.SINGLE_NAME not in states:
                index = folder.child(shard_index.INDEX_NAME).read_bytes(MAX_HEADER_BYTES)
                shards = set(shard_index.read_index(BytesSource(index)).values())
        except (FormatError, FileNotFoundError):
            return False
        if not shards <= states.keys():
            return False
        sizes = [math.inf if (state := states[name]) is None else state.size for name in shards]
        return sum(sizes) > version.nbytes

    def metrics(self) -> None:
        return None
