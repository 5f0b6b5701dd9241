"""What a Trainer keeps for its checkpoints: the writer and the lock of its output folder, and the snapshot memory."""

import json
import os
import re
import shutil
import threading
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import safetensors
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

_NEEDED_TO_RESUME = ("model*", "adapter_model*", "pytorch_model*", OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME)
_JIT_MARKER = "checkpoint-is-incomplete.txt"
_CHECKPOINT = re.compile(rf"{trainer_utils.PREFIX_CHECKPOINT_DIR}-([0-9]+)")


class _Output(WriterBlock):
    """One output folder. A search for hyper-parameters has one for each trial."""

    def __init__(self, run_dir: Path, lock: RootLock) -> None:
        self.run_dir = run_dir
        self.lock = lock
        self.can_rename: bool | None = None  # until it is tried
        self.writer = self._writer = BackgroundWriter(str(run_dir), lock=self.lock)


class Saves:
    """The training thread uses it."""

    def __init__(self, *, is_pushed: bool = False) -> None:
        # `push_to_hub` uploads all of the output folder, except the names that start with an underscore.
        self._lock_name = "_trainer.lock" if is_pushed else ".trainer.lock"
        self.on_save: Callable[[], object] | None = None  # the callbacks' event, held back until the commit
        self._is_committed = threading.Event()  # of the latest checkpoint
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
            self._closing = self._output = self._files = self.on_save = None
            self._steps_at_start = {}

    def note_start(self, run_dir: str) -> None:
        """Note which checkpoints the run could have resumed from, after putting back any that a kill left aside."""
        root = Path(os.path.realpath(run_dir))
        if needs_recovery(root):
            lock = self._lock_of(root)
            with suppress(BlockingIOError):  # a live run does so by itself
                lock.take()
                recover(root)
            lock.release()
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
        self.tell_callbacks()

    def poll(self) -> None:
        """Raise the failure of the latest checkpoint, or tell the callbacks of its commit, if either has come."""
        if self._output is not None:
            self._output.writer.raise_failure()
        self.tell_callbacks()

    def tell_callbacks(self, *, block: bool = False) -> None:
        if block and self._output is not None:
            self._output.writer.block()
        if self.on_save is not None and self._is_committed.is_set():
            on_save = self.on_save
            self.on_save = None
            on_save()

    def folder(self, run_dir: str, name: str) -> StagedFolder:
        root = Path(os.path.realpath(run_dir))
        if self._output is None or self._output.run_dir != root:
            assert self._closing is not None
            self._output = self._closing.enter_context(_Output(root, self._lock_of(root)))
        return StagedFolder(root / name, self._output.lock, transient=[_JIT_MARKER])

    def _lock_of(self, root: Path) -> RootLock:
        return RootLock(root, self._lock_name, "Trainer", temporary=True)  # a stock Trainer leaves no such file

    def claim(self, folder: StagedFolder, step: int) -> None:
        """Take the lock, also for a save that is made the stock way."""
        assert self._output is not None
        self._output.lock.take()
        self._check_not_outdated(folder.final.parent, step)

    def begin(self, folder: StagedFolder, step: int) -> bool:
        """Get ready to fill the folder. False if the filesystem could not rename it."""
        assert self._output is not None
        self.claim(folder, step)
        folder.begin()
        if self._output.can_rename is None:
            self._output.can_rename = folder.can_rename()
        if not self._output.can_rename:
            return False
        # The save on SIGTERM makes the folder ahead of us, and after a kill a Trainer would try to resume from it.
        if folder.final.is_dir() and os.listdir(folder.final) == [_JIT_MARKER]:
            shutil.rmtree(folder.final)
        return True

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
        self._is_committed = threading.Event()
        work = partial(_commit, folder, files, self._output, limit, spared, self._is_committed)
        self._output.writer.submit(f"the checkpoint {folder.final}", work)


def _steps_in(run_dir: Path) -> set[int]:
    matches = [_CHECKPOINT.fullmatch(path.name) for path in run_dir.glob("*")]
    return {int(found[1]) for found in matches if found}


def _commit(
    folder: StagedFolder,
    files: list[LargeFile],
    output: _Output,
    limit: int | None,
    spared: list[Path],
    is_committed: threading.Event,
) -> None:
    try:
        while files:
            files.pop().write()
        folder.commit()
    finally:
        files.clear()
        folder.clean_up()
    if folder.was_moved_by_file:
        output.can_rename = False  # the next save is a stock one, which also rotates
    elif limit is not None and limit > 0:
        found = map(Path, trainer_utils.sort_checkpoints(str(folder.final.parent), use_mtime=True))
        folders = sorted(found, key=lambda path: path == folder.final)  # the new one goes last
        remove_old_folders(folders, limit, output.lock, partial(_is_whole, folder.final), spared)
    is_committed.set()


def _is_whole(newest: Path, folder: Path) -> bool:
    """Say whether an older checkpoint is whole. Which files that takes depends on the model, so the newest shows it."""
    needed = [file.name for pattern in _NEEDED_TO_RESUME for file in newest.glob(pattern)]
    return all(_has_its_end(folder / name) for name in needed)


def _has_its_end(file: Path) -> bool:
    """Say whether a file is as long as its format says. The sizes of two checkpoints may rightly differ."""
    if not file.exists():
        return False
    if file.suffix in (".pt", ".bin"):
        return zipfile.is_zipfile(file)
    try:
        if file.suffix == ".safetensors":
            safetensors.safe_open(file, "numpy")
        elif file.suffix == ".json":
            json.loads(file.read_bytes())
    except (ValueError, safetensors.SafetensorError):
        return False
    return True
