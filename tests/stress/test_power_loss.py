"""Record a run, and replay it as a disk would be found after losing power at each step.

A file's bytes last only as far as its last fsync. A folder's names last as of its last fsync, but each later change
to one name may or may not have reached the disk.
"""

import os
import shutil
import stat
import threading

import pytest

import asynctensor as at
from tests.stress import scenarios


class Disk:
    def __init__(self, root):
        self.root_path = root
        self.lock = threading.RLock()
        self.handles = {}  # by inode; held open, so that no number is used twice
        self.root = self.hold(root)
        self.synced = {}  # by inode: a file's bytes, or a folder's {name: inode}
        for inode in self.walk(self.root):
            self.note_sync(inode)
        self.images = set()

    def hold(self, path):
        inode = os.stat(path).st_ino
        if inode not in self.handles:
            self.handles[inode] = os.open(path, os.O_RDONLY)
        return inode

    def is_folder(self, inode):
        return stat.S_ISDIR(os.fstat(self.handles[inode]).st_mode)

    def names(self, inode):
        path = f"/proc/self/fd/{self.handles[inode]}"
        return {name: self.hold(f"{path}/{name}") for name in os.listdir(path)}

    def walk(self, inode):
        yield inode
        for child in self.names(inode).values() if self.is_folder(inode) else ():
            yield from self.walk(child)

    def note_sync(self, inode):
        self.synced[inode] = self.names(inode) if self.is_folder(inode) else os.pread(self.handles[inode], 1 << 30, 0)

    def image(self, inode, survives):
        if not self.is_folder(inode):
            return self.synced.get(inode, b"")
        old, new = self.synced.get(inode, {}), self.names(inode)
        chosen = {name: (new if survives((inode, name)) else old).get(name) for name in sorted({*old, *new})}
        return tuple((name, self.image(child, survives)) for name, child in chosen.items() if child is not None)

    def lose_power(self):
        """None of the unsynced changes, all of them, each alone, and all but each."""
        changes = [
            (inode, name)
            for inode in list(self.handles)
            if self.is_folder(inode)
            for name, _ in self.synced.get(inode, {}).items() ^ self.names(inode).items()
        ]
        rules = [
            lambda _: False,
            lambda _: True,
            *(each.__eq__ for each in changes),
            *(each.__ne__ for each in changes),
        ]
        self.images |= {self.image(self.root, rule) for rule in rules}

    def watch(self, monkeypatch):
        def watched(name, real):
            def call(*arguments, **options):
                with self.lock:
                    result = real(*arguments, **options)
                    if name == "fsync":
                        self.note_sync(self.hold(f"/proc/self/fd/{arguments[0]}"))
                    self.lose_power()
                return result

            return call

        for name in ("fsync", "link", "replace", "rename", "unlink", "mkdir", "rmdir"):
            monkeypatch.setattr(os, name, watched(name, getattr(os, name)))


def version_after_reboot(kind, image, path):
    def restore(image, path):
        if isinstance(image, bytes):
            return path.write_bytes(image)
        path.mkdir()
        for name, child in image:
            restore(child, path / name)

    restore(image, path)
    try:
        return kind(str(path)).read()
    finally:
        shutil.rmtree(path)


def replay(kind, tmp_path, monkeypatch):
    (tmp_path / "live").mkdir()
    scenario = kind(str(tmp_path / "live"))
    scenario.prepare()
    disk = Disk(scenario.folder)
    try:
        with monkeypatch.context() as patch:
            disk.watch(patch)
            scenario.write(scenarios.state(1))
        during, disk.images = disk.images, set()
        disk.lose_power()
        return [
            {version_after_reboot(kind, each, tmp_path / "replay") for each in images}
            for images in (during, disk.images)
        ]
    finally:
        for handle in disk.handles.values():
            os.close(handle)


@pytest.mark.parametrize("kind", scenarios.WRITERS)
def test_old_or_new_at_every_step_and_new_once_done(kind, tmp_path, monkeypatch):
    assert replay(kind, tmp_path, monkeypatch) == [{0, 1}, {1}]


def test_the_replay_notices_a_missing_fsync(tmp_path, monkeypatch):
    class NotDurable(scenarios.Save):
        def write(self, tree):
            at.save(tree, self.path, durable=False).result()

    with pytest.raises(at.FormatError, match="empty"):
        replay(NotDurable, tmp_path, monkeypatch)
