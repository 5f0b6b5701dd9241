"""What a Trainer keeps for its checkpoints: the writer and the lock of its output folder, and the snapshot memory."""

import os
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from transformers import trainer_utils
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from asynctensor._background import (
    BackgroundWriter,
    RootLock,
    StagedFolder,
    WriterBlock,
    needs_recovery,
    recover,
    remove_old_folders,
)
from asynctensor.integrations.transformers._large_files import LargeFile, LargeFiles

_LOCK_NAME = ".trainer.lock"
_NEEDED_TO_RESUME = ("model*", "adapter_model*", "pytorch_model*", OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME)
_JIT_MARKER = "checkpoint-is-incomplete.txt"
_CHECKPOINT = re.compile(rf"{trainer_utils.PREFIX_CHECKPOINT_DIR}-([0-9]+)")


class _Output(WriterBlock):
    """One output folder. A search for hyper-parameters has one for each trial."""

    def __init__(self, run_dir: Path) -> None:
        self.run_dir = run_dir
        self.lock = _lock_of(run_dir)
        self.writer = self._writer = BackgroundWriter(str(run_dir), lock=self.lock)


class Saves:
    """The training thread uses it."""

    def __init__(self) -> None:
        self.hidden_run_dir: str | None = None  # while the stock save runs
        self.is_scheduled = False  # the training loop asked for this save, so every rank is making it
        self._files: LargeFiles | None = None
        self._output: _Output | None = None
        self._closing: ExitStack | None = None
        self._warned: set[str] = set()
        self._steps_at_start: dict[Path, set[int]] = {}  # by output folder, until its lock is taken

    @contextmanager
    def training(self) -> Iterator[None]:
        """At the end of the outermost such block, wait for the saves, and free the lock and the memory."""
        if self._closing is not None:
            yield
            return
        try:
            with ExitStack() as self._closing:
                yield
        finally:
            self._closing = self._output = self._files = None
            self._steps_at_start = {}

    def note_start(self, run_dir: str) -> None:
        """Note which checkpoints the run could have resumed from."""
        root = Path(os.path.realpath(run_dir))
        self._steps_at_start[root] = _steps_in(root)

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"asynctensor: {message}", stacklevel=3)

    @property
    def has_memory(self) -> bool:
        return self._files is not None

    def files(self) -> LargeFiles:
        if self._files is None:
            self._files = LargeFiles(self.warn)
        return self._files

    def free_memory(self) -> None:
        self._files = None

    def wait(self) -> None:
        if self._output is not None:
            self._output.writer.wait().result()

    def raise_failure(self) -> None:
        if self._output is not None:
            self._output.writer.raise_failure()

    def folder(self, run_dir: str, name: str) -> StagedFolder:
        root = Path(os.path.realpath(run_dir))
        if self._output is None or self._output.run_dir != root:
            assert self._closing is not None
            self._output = self._closing.enter_context(_Output(root))
        return StagedFolder(root / name, self._output.lock, transient=[_JIT_MARKER])

    def begin(self, folder: StagedFolder, step: int) -> None:
        folder.begin()
        self._check_not_outdated(folder.final.parent, step)
        # The save on SIGTERM makes the folder ahead of us, and after a kill a Trainer would try to resume from it.
        if folder.final.is_dir() and os.listdir(folder.final) == [_JIT_MARKER]:
            shutil.rmtree(folder.final)

    def _check_not_outdated(self, root: Path, step: int) -> None:
        """Refuse a job that was held up before its first save, whose rotation would remove its twin's checkpoints."""
        if root not in self._steps_at_start:
            return
        newest = max(_steps_in(root) - self._steps_at_start[root], default=step)
        if newest > step:
            assert self._output is not None
            raise self._output.lock.refusal(
                f"Another writer has saved step {newest} since this run began, and this one is at step {step}; "
                "resume from that checkpoint"
            )
        del self._steps_at_start[root]

    def commit(self, folder: StagedFolder, files: list[LargeFile], limit: int | None, best: str | None) -> None:
        """Start to write the files and commit. Not sooner, or that would slow the snapshots that training waits for."""
        assert self._output is not None
        spared = []
        if best is not None:
            spared.append(Path(os.path.realpath(Path(best).parent), Path(best).name))
        work = partial(_commit, folder, files, self._output.lock, limit, spared)
        self._output.writer.submit(f"the checkpoint {folder.final}", work)


def recover_if_idle(run_dir: Path) -> None:
    """Before a resume, put back a checkpoint that a killed run had moved aside. A live run does so by itself."""
    if needs_recovery(run_dir):
        lock = _lock_of(run_dir)
        with suppress(BlockingIOError):
            lock.take()
            recover(run_dir)
        lock.release()


def _steps_in(run_dir: Path) -> set[int]:
    matches = [_CHECKPOINT.fullmatch(path.name) for path in run_dir.glob("*")]
    return {int(found[1]) for found in matches if found}


def _lock_of(run_dir: Path) -> RootLock:
    return RootLock(run_dir, _LOCK_NAME, "Trainer", temporary=True)  # the folder is left as a stock Trainer leaves it


def _commit(
    folder: StagedFolder, files: list[LargeFile], lock: RootLock, limit: int | None, spared: list[Path]
) -> None:
    try:
        while files:
            files.pop().write()
        folder.commit()
    finally:
        files.clear()
        folder.clean_up()
    if limit is not None and limit > 0:
        found = map(Path, trainer_utils.sort_checkpoints(str(folder.final.parent), use_mtime=True))
        folders = sorted(found, key=lambda path: path == folder.final)  # the new one goes last
        remove_old_folders(folders, limit, lock, partial(_has_files_of, folder.final), spared)


def _has_files_of(newest: Path, folder: Path) -> bool:
    """Say whether an older checkpoint is whole. Which files that takes depends on the model, so the newest shows it."""
    needed = [file.name for pattern in _NEEDED_TO_RESUME for file in newest.glob(pattern)]
    return all((folder / name).exists() for name in needed)
