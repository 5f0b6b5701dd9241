"""Checkpoints in another library's layout: local folders that count as whole because they have their name.

A folder is filled under a hidden name, where neither resuming nor rotation looks. It is then synced and renamed, which
is the commit. One that it replaces is first moved aside, and `recover` puts that back after a kill between the two
renames. A folder that is removed first loses its name. All of this blocks, and needs the `RootLock` of the parent.
"""

import errno
import os
import shutil
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path

from asynctensor._runtime.threads import logger
from asynctensor._stores import syscalls
from asynctensor._stores.root_lock import RootLock

_UNFINISHED = ".unfinished-checkpoint"
_REPLACED = ".replaced-checkpoint"
_CANNOT_RENAME = (errno.EMFILE, errno.ENOTSUP, errno.ENOSYS, errno.EXDEV, errno.EPERM)  # gcsfuse answers the first


class StagedFolder:
    """A `with` block gives the folder to fill, and commits it unless the block fails.

    A folder of the same name gives way, but keeps the files that the new one lacks, except those named in `transient`.
    `token` keeps twins apart where the filesystem has no locks. Ranks that fill one folder set it to the same value.
    """

    def __init__(self, path: str | os.PathLike[str], lock: RootLock, *, transient: Collection[str] = ()) -> None:
        self.final = Path(path).absolute()  # the program may change its directory meanwhile
        self.token = os.urandom(6).hex()
        self.was_moved_by_file = False  # by the commit, as the folder could not be renamed
        self._lock = lock
        self._transient = transient

    @property
    def hidden_root(self) -> Path:
        return self.final.parent / _UNFINISHED / self.token

    @property
    def staged(self) -> Path:
        return self.hidden_root / self.final.name

    def __enter__(self) -> Path:
        self.begin()
        self.staged.mkdir(parents=True)
        return self.staged

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self.commit()
        finally:
            self.clean_up()

    def begin(self) -> None:
        """Remove what a killed writer left."""
        self._lock.take()
        shutil.rmtree(self.hidden_root.parent, ignore_errors=True)  # a twin that was displaced may still write there
        recover(self.final.parent)

    def can_rename(self) -> bool:
        """Try whether the filesystem renames a folder that holds a file, which a mounted bucket may not."""
        probe = self.hidden_root / "probe"
        probe.mkdir(parents=True)
        try:
            (probe / "file").touch()
            probe.rename(probe.with_name("renamed"))
        except OSError as error:
            if error.errno not in _CANNOT_RENAME:
                raise
            return False
        finally:
            self.clean_up()
        return True

    def commit(self) -> None:
        """Give the folder its name, if it was made. Anything beside it is copied to the root too."""
        self._lock.check()
        if self.staged.exists():
            self._rename()
        if any(self.hidden_root.glob("*")):
            shutil.copytree(self.hidden_root, self.final.parent, symlinks=True, dirs_exist_ok=True)

    def clean_up(self) -> None:
        """Remove what is left after a commit or a failure. What stays is left to the next `begin`."""
        shutil.rmtree(self.hidden_root, ignore_errors=True)
        with suppress(OSError):
            self.hidden_root.parent.rmdir()
        with suppress(OSError):
            self._lock.check()  # or what lies aside is another writer's
            recover(self.final.parent)

    def _rename(self) -> None:
        replaces = self.final.exists()
        if replaces:
            shutil.copytree(self.final, self.staged, symlinks=True, ignore=self._superseded, dirs_exist_ok=True)
            os.utime(self.staged)  # rotation may go by this time, which was just copied
        for path in [*self.staged.rglob("*"), self.staged]:
            if not path.is_symlink():
                syscalls.sync_folder(str(path))  # which serves for a file too
        self._lock.check()  # again, since a twin that came during the sync removes these files
        try:
            if replaces:
                aside = self.final.parent / _REPLACED
                aside.mkdir(exist_ok=True)
                self.final.rename(aside / self.final.name)
            self.staged.rename(self.final)
        except OSError as error:
            if error.errno not in _CANNOT_RENAME:
                raise
            self._move_by_file()
        syscalls.sync_folder(str(self.final.parent))

    def _move_by_file(self) -> None:
        """Keep the checkpoint where only small folders can be renamed, although that is not all or nothing."""
        self.was_moved_by_file = True
        shutil.copytree(self.staged, self.final, copy_function=os.replace, dirs_exist_ok=True)
        shutil.rmtree(self.staged)

    def _superseded(self, folder: str, names: list[str]) -> list[str]:
        new = self.staged / os.path.relpath(folder, self.final)
        return [
            name for name in names if name in self._transient or (new / name).is_file() or (new / name).is_symlink()
        ]


class StagedFile(StagedFolder):
    """The same for a checkpoint that is one file. The block gives the path to write, and one rename commits it."""

    def __enter__(self) -> Path:
        self.begin()
        self.hidden_root.mkdir(parents=True)
        return self.staged

    def _rename(self) -> None:
        syscalls.sync_folder(str(self.staged))  # which serves for a file too
        self.staged.replace(self.final)
        syscalls.sync_folder(str(self.final.parent))


def needs_recovery(root: Path) -> bool:
    return (root / _REPLACED).exists()


def recover(root: Path) -> None:
    """Put back a checkpoint that was moved aside for another which never took its place."""
    aside = root / _REPLACED
    for old in aside.glob("*"):
        if not (root / old.name).exists():
            old.rename(root / old.name)
    shutil.rmtree(aside, ignore_errors=True)


def remove_old_folders(
    folders: Sequence[Path], keep: int, lock: RootLock, is_whole: Callable[[Path], bool], spared: Collection[Path] = ()
) -> None:
    """Of `folders`, oldest first, remove those that are older than the `keep` newest whole ones.

    The last, which must be the one just saved, and the `spared` always stay, and count. A link stays too. Files may
    stand in for folders. A fault is only logged, as the save is made.
    """
    if len(folders) <= keep:
        return
    kept = {*folders[-1:], *(folder for folder in folders if folder in spared)}
    for folder in reversed(folders):
        try:
            if folder in kept or folder.is_symlink():
                continue
            if len(kept) >= keep:
                lock.check()
                _remove(folder)
            elif is_whole(folder):
                kept.add(folder)
        except OSError as error:
            logger.warning("a checkpoint is saved, but the older %s could not be removed: %s", folder, error)


def _remove(folder: Path) -> None:
    """Hide a folder before its files go, so that no kill leaves a part of it under its name."""
    hidden_root = folder.parent / _UNFINISHED
    hidden_root.mkdir(exist_ok=True)
    folder.rename(hidden_root / folder.name)
    syscalls.sync_folder(str(folder.parent))
    shutil.rmtree(hidden_root)
