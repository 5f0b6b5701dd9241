"""The steps under a Checkpointer's root: which are committed, in what order, and how they are removed. All blocks."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from asynctensor._io import step_folder
from asynctensor._stores.base import Location
from asynctensor._stores.local import LocalPath

_FOLDER = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,18})")
_LOCK_NAME = ".checkpointer.lock"
_MOST_SCANS = 4

Listing = dict[int, list[str]]  # the names in each step's folder


class Commit(NamedTuple):
    """Commits sort oldest first."""

    serial: int
    step: int


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def commits_in(listing: Listing) -> list[Commit]:
    return sorted(Commit(serial, step) for step, serial in _serials(listing).items() if serial is not None)


def _serials(listing: Listing) -> dict[int, int | None]:
    return {step: step_folder.committed_serial(names) for step, names in listing.items()}


class Root:
    def __init__(self, location: Location) -> None:
        self.location = location
        self.name, self.pool = location.name, location.pool
        self.is_local = isinstance(location, LocalPath)

    def folder(self, step: int) -> Location:
        return self.location.child(folder_name(step))

    def manifest(self, commit: Commit) -> Location:
        return self.folder(commit.step).child(step_folder.manifest_name(commit.serial))

    def scan(self) -> Listing:
        listing: Listing = {}
        for name in self.location.list():
            if found := _FOLDER.fullmatch(name):
                with suppress(NotADirectoryError):
                    listing[int(found[1])] = self.location.child(name).list()
        return listing

    def commits(self) -> list[Commit]:
        """For readers. Beside a writer, one scan can see a step before its commit and the last after its removal."""
        listing, scans = self.scan(), 1
        while None in (serials := _serials(listing)).values() and not (scans >= _MOST_SCANS and commits_in(listing)):
            listing, scans = self.scan(), scans + 1
            if _serials(listing) == serials:
                break
        return commits_in(listing)

    def lock(self) -> Callable[[], None]:
        self.location.make_folder(durable=True)
        try:
            return self.location.child(_LOCK_NAME).lock()
        except BlockingIOError as error:
            reason = f"{error.strerror}; only one Checkpointer at a time may save to a root, though any may restore"
            raise BlockingIOError(error.errno, reason, self.name) from None

    def clear(self, step: int, names: Iterable[str], *, spare: int | None) -> None:
        """Remove those of a folder's `names` that are ours, except the files of the save `spare`."""
        folder = self.folder(step)
        if not folder.key.startswith(self.location.key.rstrip("/") + "/"):
            return  # a symlink to a step of some other run
        doomed = sorted((serial, name) for name in names if (serial := step_folder.serial_of(name)) is not None)
        manifests = [name for serial, name in doomed if serial != spare and step_folder.is_manifest(name)]
        for name in manifests:  # oldest first, or an older save could come to light
            folder.child(name).remove()
        if manifests:  # so that no crash leaves a manifest without its files
            folder.sync_folder()
        for serial, name in doomed:
            if serial != spare and name not in manifests:
                folder.child(name).remove()
        if spare is None:
            folder.remove_folder()
