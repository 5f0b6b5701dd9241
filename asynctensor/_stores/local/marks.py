"""Tell what killed writers left in a folder from what live ones are writing, where writers take no turns.

A writer holds the lock of a *mark*, a file of its own, for as long as it writes. The mark's name holds a hash of its
*subject*, which is what is being written. A mark that anyone can lock is a dead writer's. If a subject has dead marks
and no live one, its unfinished files are leftovers.
"""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import TypeAlias

import xxhash

from asynctensor._stores.local.file_lock import FileLock
from asynctensor._stores.local.path import LocalPath

# Of the names in a folder, those that are unfinished, each with its subject.
Unfinished: TypeAlias = Callable[[list[str]], Mapping[str, str]]

_MARK = re.compile(r"\.asynctensor-([0-9a-f]{8})-[0-9a-f]{12}\.lock")


def is_mark(name: str) -> bool:
    return _MARK.fullmatch(name) is not None


def mark_writing(folder: LocalPath, subject: str, unfinished: Unfinished) -> FileLock:
    """Remove what dead writers left, and give a mark to release after the write. It blocks."""
    with suppress(OSError):  # leftovers harm nothing
        _remove_leftovers(folder, unfinished)
    while True:
        file = folder.child(f".asynctensor-{_hash(subject)}-{os.urandom(6).hex()}.lock")
        with suppress(BlockingIOError):  # another writer took it for a dead one's, before it was locked
            return FileLock(file.path, folder.name, temporary=True)


def _remove_leftovers(folder: LocalPath, unfinished: Unfinished) -> None:
    names = folder.list()
    if not any(map(is_mark, names)):
        return
    dead: set[str] = set()
    live: set[str] = set()
    with ExitStack() as dead_marks:
        for name in folder.list():  # again, so that whoever wrote any of `names` has its mark in this listing
            found = _MARK.fullmatch(name)
            if found is None:
                continue
            try:
                mark = FileLock(folder.child(name).path, name, temporary=True)
            except BlockingIOError:
                live.add(found[1])
                continue
            dead_marks.callback(mark.release)
            if mark.is_enforced:
                dead.add(found[1])
            else:
                live.add(found[1])
        abandoned = dead - live
        if abandoned:
            for name, subject in unfinished(names).items():
                if _hash(subject) in abandoned:
                    folder.child(name).remove()


def _hash(subject: str) -> str:
    """Not the subject itself, since Lightning takes any file with "hpc_ckpt_" in its name for a checkpoint."""
    return xxhash.xxh32_hexdigest(os.fsencode(subject))
