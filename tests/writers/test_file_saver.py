"""A saver with one numbered file for each checkpoint, as Ignite has, passes the contract."""

from functools import partial
from pathlib import Path

import asynctensor as at
from asynctensor._background import BackgroundWriter, RootLock, StagedFile, WriterBlock, remove_old_folders, save_file
from tests.writers.adapters import Writer, newest_of, numbers_in, state_of
from tests.writers.contract import OwnsItsRoot, Writes, WritesInBackground

NAME = r"checkpoint_(\d+)\.pt"


class FileSaver(WriterBlock):
    def __init__(self, root, keep):
        self._root = Path(root).absolute()
        self._keep = keep
        self._lock = RootLock(self._root, ".files.lock", "FileSaver")
        self._writer = BackgroundWriter(str(root), lock=self._lock)

    def save(self, step, state):
        return self._writer.save(f"checkpoint {step}", state, partial(self._write, step))

    def wait(self):
        return self._writer.wait()

    def _write(self, step, copy):
        with StagedFile(self._root / f"checkpoint_{step}.pt", self._lock) as path:
            save_file(copy, path)
        if self._keep is not None:
            steps = sorted(numbers_in(self._root, NAME), key=lambda each: each == step)
            files = [self._root / f"checkpoint_{each}.pt" for each in steps]
            remove_old_folders(files, self._keep, self._lock, Path.is_file)


class Files(Writer):
    def open(self):
        return FileSaver(self.root, self.keep)

    def start(self, number, state):
        self.saver.save(number, state)

    def kept(self):
        return numbers_in(self.root, NAME)

    def read(self):
        return newest_of(self.kept, lambda step: at.load(f"{self.root}/checkpoint_{step}.pt").result())


class TestFiles(Writes, WritesInBackground, OwnsItsRoot):
    writer = Files

    def test_a_number_that_is_saved_again_is_replaced(self, store):
        with self.job(store) as job:
            job.save(1, state_of(1))
            job.save(1, state_of(2))
        assert (list(store.files()), self.latest(store)) == (["checkpoint_1.pt"], 2)
