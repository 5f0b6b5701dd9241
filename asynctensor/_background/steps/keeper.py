"""`StepKeeper`: what the one writer of a root does around each save, whatever the layout. All of it blocks.

    begin             takes the lock, and gives the save its serial number
    clear_leftovers   removes what earlier writers left, before the first write needs the space
    (the save writes its files, checks the lock, and commits)
    confirm           checks the lock again, and withdraws the commit of a writer that was fenced meanwhile
    retire            removes what the commit replaced, and the steps that have expired

A serial number is the time in microseconds, or more if the root has a later one. So a step that is copied in from
another root sorts by when it was saved, and two writers never choose the same names.

The keeper scans every folder once, when it takes the lock, and then remembers. After a commit it lists the root to
find steps that came or went. It looks again into the folders that it is about to remove, and into those that count
towards a limit, since a step that is no longer whole must not push out one that is. Under a large limit, each of those
is looked at only every few saves, so that a save costs the same however many steps are kept.
"""

import errno
import secrets
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from asynctensor._background.steps.directory import Listing, States, StepDirectory, has_files
from asynctensor._background.steps.layouts import LAYOUTS, Commit, Layout
from asynctensor._background.steps.retention import Retention
from asynctensor._errors import FormatError, NewerFormat
from asynctensor._runtime.job import Job, running_job
from asynctensor._runtime.threads import logger
from asynctensor._stores.root_lock import RootLock

LOCK_NAME = ".checkpointer.lock"
_LOOKS_PER_LIMIT = 8  # in one save; arbitrary, and more than most runs keep
_WIDEST_JUMP = 1_000_000  # of a serial number that the clock has not reached


class _KnownStep:
    """What the keeper has learnt of a committed step. It is what `Retention` takes."""

    def __init__(self, root: StepDirectory, commit: Commit) -> None:
        self.commit = commit
        self.number = commit.step
        self.sizes: dict[str, int] | None = None  # the least that each data file must have
        self.known_metrics: dict[str, float] | None = None
        self.saves_since_look: int | None = None
        self._root = root
        self._folder = root.folder(commit.step)
        self._records: list[object] | None = None  # the states of the files that `sizes` and the metrics are from
        self._is_whole = False
        self._is_in_doubt = False  # after a fault that may pass, or because a newer release wrote it

    def is_whole(self, limit: int) -> bool:
        self._look_if_due(limit)
        return self._is_whole and self.commit not in self._root.damaged

    def _look_if_due(self, limit: int) -> None:
        if self.saves_since_look is None or self.saves_since_look * _LOOKS_PER_LIMIT >= limit:
            self.saves_since_look = 0
            try:
                self.judge(self._folder.list_states())
            except OSError:
                self._is_whole = False
                self._is_in_doubt = True

    def judge(self, states: States) -> None:
        """Decide whether the step is whole, from a new listing of its folder."""
        records: list[object] = [states.get(name, "missing") for name in self.commit.layout.records(self.commit)]
        if self._records not in (None, records):
            self.sizes = self.known_metrics = None
        self._records = records
        self._is_whole = self._is_in_doubt = False
        try:
            if self.sizes is None:
                self.sizes = self.commit.layout.data_files(self._folder, self.commit)
        except NewerFormat:
            self._is_in_doubt = True
        except (FormatError, FileNotFoundError):
            pass
        else:
            self._is_whole = has_files(states, self.sizes)
        self.saves_since_look = 0
        if self._is_whole and self.sizes is not None:
            for name in self.sizes:  # a file never shrinks, unless it is damaged
                if (state := states[name]) is not None:
                    self.sizes[name] = state.size

    def metrics(self) -> dict[str, float] | None:
        """None where they cannot be told for now, which must not cost the run its best step."""
        if self._is_in_doubt:
            self._look_if_due(limit=1)
        if self._is_in_doubt:
            return None
        if self.known_metrics is None:
            try:
                self.known_metrics = self.commit.layout.metrics(self._folder, self.commit)
            except (NewerFormat, OSError):
                return None
            except FormatError:
                if self.is_whole(limit=1):  # only its note is damaged
                    return None
                return {}
        return self.known_metrics


class StepKeeper:
    """One job at a time uses it, except for `note_listing`. Retention counts and removes only steps in `layout`."""

    def __init__(self, root: StepDirectory, layout: Layout, retention: Retention) -> None:
        self.root = root
        self.retention = retention
        self.lock = RootLock(root.location, LOCK_NAME, "Checkpointer", temporary=layout.removes_lock_file)
        self.layout = layout
        self.spared: list[int] = []  # the steps that are being copied, which any thread may add and remove
        self.on_commit: Callable[[int], object] = lambda _: None  # it is told the latest step, before old ones go
        self._is_scanned = False
        self._steps: dict[int, _KnownStep] = {}
        self._foreign: set[int] = set()  # folders that hold only files of the user's
        self._leftovers: Listing = {}  # the folders as they were when the lock was taken
        self._untidy: set[int] = set()  # folders to clear after the next commit
        self._contested: set[int] = set()  # the same, once a displaced writer can commit there no more
        self._stuck: set[int] = set()  # folders that could not be cleared, as has been reported
        self._serial = 0
        self._seen_serial: int | None = None  # the highest that the program knows of

    def note_listing(self, commits: list[Commit], *, is_restore: bool) -> None:
        """Note which steps the program knows of. Any thread may call this."""
        if is_restore or self._seen_serial is None:
            self._seen_serial = max((commit.serial for commit in commits), default=0)

    def newest(self) -> Commit | None:
        return max((known.commit for known in self._steps.values()), default=None)

    def open(self, job: Job[Any] | None, step: int | None = None) -> bool:
        """Hold the lock, to save `step` or to delete. Say whether the root has been scanned afresh."""

        def goes_on_from_the_newest() -> bool:  # as a restarted run does, which should not wait for a dead one
            commits = self.root.commits()
            return step is not None and (not commits or step > commits[-1].step)

        if self.lock.take(job, may_displace=goes_on_from_the_newest):
            self._is_scanned = False
        if self._is_scanned:
            return False
        try:
            self._scan()
            if step is not None:
                self._check_not_outdated(step)
                self.root.location.check_can_save_inside()  # a write in the background would fail unseen
        except BaseException:
            self.lock.release()
            raise
        self._is_scanned = True
        return True

    def close(self) -> None:
        self._steps = {}
        self._seen_serial = None
        self.lock.release()

    def begin(self, step: int) -> int:
        """After `open`: check that `step` may be saved, and give the save's serial number."""
        folder = self.root.folder(step)
        if self.root.is_link(step):
            reason = f"Is a symlink, and a save would replace the step in {folder.key}; remove the link first"
            raise FileExistsError(errno.EEXIST, reason, folder.name)
        if step in self._steps and self._steps[step].commit.layout is not self.layout:
            reason = f"Holds a step of {self._steps[step].commit.layout.writer}; delete that step first"
            raise FileExistsError(errno.EEXIST, reason, folder.name)
        self._serial = max(self._serial, self._seen_serial or 0)  # which may be that of a mirror's step
        now = time.time_ns() // 1000
        if now > self._serial:
            self._serial = now
        else:
            self._serial += 1 + secrets.randbelow(_WIDEST_JUMP)  # not `random`, whose state is the program's
        return self._serial

    def clear_leftovers(self) -> None:
        listing, self._leftovers = self._leftovers, {}
        for step, names in listing.items():
            if self.lock.may_have_rival and step in self._steps:  # it may be about to commit that step again
                if self._unused(step, names):
                    self._contested.add(step)
                continue
            try:
                self._clear(step, names)
            except OSError:  # they harm nothing
                self._untidy.add(step)

    def clear_later(self, step: int) -> None:
        """Have the files of a failed save removed after the next commit. Until then, a request may yet commit them."""
        self._untidy.add(step)

    def abandon(self, step: int, *, is_committing: bool) -> None:
        """Remove the files of a failed save now, unless the request to commit them may yet reach a bucket."""
        self.clear_later(step)
        if self.root.is_local or not is_committing:
            with suppress(OSError):
                self._clear(step, self._look_again(step))

    def confirm(self, commit: Commit, files: Collection[str]) -> None:
        """Raise BlockingIOError if another writer took over during the commit, and may be removing its `files`."""
        try:
            self.lock.check()
        except BlockingIOError:
            with suppress(OSError, FormatError):
                self._withdraw(commit, files)
            raise
        except OSError as error:
            logger.warning("step %d is saved, but its lock could not be checked: %s", commit.step, error)

    def retire(self, newest: Commit, sizes: dict[str, int], metrics: dict[str, float]) -> None:
        """After a commit. A fault is only logged: the step is saved, and an error would cost the next save."""
        if all(known.commit <= newest for known in self._steps.values()):  # a step that was copied in may be older
            self.on_commit(newest.step)
        for known in self._steps.values():
            if known.saves_since_look is not None:
                known.saves_since_look += 1
        known = self._steps[newest.step] = _KnownStep(self.root, newest)
        self._seen_serial = newest.serial
        known.sizes = sizes
        known.known_metrics = metrics
        try:
            states = self.root.folder(newest.step).list_states()
            known.judge(states)
            expired = self._expired(newest)
        except OSError as error:
            self._untidy.add(newest.step)
            logger.warning("step %d is saved, but the root could not be listed to remove files: %s", newest.step, error)
            return
        if not self.lock.may_have_rival:
            self._untidy |= self._contested
            self._contested = set()
        self._clear_or_report(newest, newest.step, names=list(states))
        for step in self._untidy - {newest.step}:
            self._clear_or_report(newest, step)
        for commit in expired:
            self._clear_or_report(newest, commit.step, expired=commit)

    def expire(self) -> None:
        """Remove the steps that outlived the last commit only because they were spared."""
        newest = self.newest()
        if newest is not None and self.lock.is_held:
            with suppress(OSError):  # the next commit tries again
                for commit in self._expired(newest):
                    self._clear_or_report(newest, commit.step, expired=commit)

    def delete(self, step: int) -> None:
        """Remove a step of either layout. Of a link, only the link goes."""
        self.open(running_job())
        self.clear_leftovers()
        self._look_again(step)
        if step not in self._steps:
            self.root.find(step, self.root.commits())
        self._steps.pop(step, None)
        folder = self.root.folder(step)
        if self.root.is_link(step):
            folder.remove()
        else:
            names = folder.list()
            for layout in LAYOUTS:
                self.root.remove_files(step, layout, filter(layout.is_own, names))
            folder.remove_folder()
        self.root.location.sync_folder()

    def _scan(self) -> None:
        self._leftovers = self.root.scan()
        self._steps = {}
        self._foreign = set()
        self._untidy = set()
        self._contested = set()
        for step, names in self._leftovers.items():
            self._learn(step, names)

    def _learn(self, step: int, names: Collection[str]) -> None:
        """Bring what is known of one folder up to date."""
        commit = self.root.commit_in(step, names)
        if commit is None:
            self._steps.pop(step, None)
            if names and not any(layout.is_own(name) for layout in LAYOUTS for name in names):
                self._foreign.add(step)
        elif step not in self._steps or self._steps[step].commit != commit:
            self._steps[step] = _KnownStep(self.root, commit)
            self._serial = max(self._serial, commit.serial)

    def _look_again(self, step: int) -> list[str]:
        try:
            names = self.root.folder(step).list()
        except NotADirectoryError:
            self._foreign.add(step)
            names = []
        self._learn(step, names)
        return names

    def _check_not_outdated(self, step: int) -> None:
        """Refuse a job that was held up between its restore and its first save, while its twin went on."""
        newest = self.newest()
        if newest is None or self._seen_serial is None:
            return
        if newest.serial > self._seen_serial and newest.step > step:
            raise self.lock.refusal(
                f"Another writer has committed step {newest.step} since this one read the root, and step {step} "
                "would take its place as the latest; restore first"
            )

    def _expired(self, newest: Commit) -> list[Commit]:
        if self.retention.keep is None:
            return []
        present = set(self.root.numbers())
        for step in self._steps.keys() - present:
            del self._steps[step]
        self._foreign &= present
        for step in present - self._steps.keys() - self._foreign:
            self._look_again(step)
        own = [known for known in self._steps.values() if known.commit.layout is self.layout]
        older = sorted((known for known in own if known.commit < newest), key=lambda known: known.commit)
        steps = [*older, self._steps[newest.step]] if newest.step in self._steps else []
        return [known.commit for known in self.retention.expired(steps) if known.number not in self.spared]

    def _clear_or_report(
        self, newest: Commit, step: int, names: list[str] | None = None, expired: Commit | None = None
    ) -> None:
        try:
            if not self.root.is_link(step):
                self._clear(step, self._look_again(step) if names is None else names, expired)
            self._untidy.discard(step)
        except OSError as error:
            self._untidy.add(step)
            if step not in self._stuck:
                self._stuck.add(step)
                logger.warning(
                    "step %d is saved, but old files of step %d could not be removed: %s", newest.step, step, error
                )

    def _unused(self, step: int, names: list[str], expired: Commit | None = None) -> dict[Layout, list[str]]:
        """Name those of a folder's files that are ours and belong to no commit, or to the `expired` one."""
        folder = self.root.folder(step)
        found: dict[Layout, list[str]] = {}
        for layout in LAYOUTS:
            commit = layout.commit_in(folder, step, names)
            if commit is None or commit == expired:
                unused = list(filter(layout.is_own, names))
            else:
                unused = layout.unused(folder, commit, names)
            if unused:
                found[layout] = unused
        return found

    def _clear(self, step: int, names: list[str], expired: Commit | None = None) -> None:
        """Remove the `_unused` files, and the folder if no step is left in it."""
        folder = self.root.folder(step)
        unused = self._unused(step, names, expired)
        stays = step in self._steps and self._steps[step].commit != expired
        if unused:
            self.lock.check()
            if stays:  # a writer that failed or was killed may have left the commit unsynced
                folder.sync_folder()
        for layout, files in unused.items():
            self.root.remove_files(step, layout, files)
        if not stays:
            self._steps.pop(step, None)
            if not self.root.is_link(step):
                folder.remove_folder()

    def _withdraw(self, commit: Commit, files: Collection[str]) -> None:
        """Take back a commit, unless it is whole and has replaced a step, whose files may be gone by now."""
        folder = self.root.folder(commit.step)
        names = folder.list()
        found = self.root.commit_in(commit.step, names)
        if found is None:
            return
        # Its note may be gone, and then only its files tell.
        if found != commit and found.layout.data_files(folder, found).keys() != set(files):
            return
        if commit.step not in self._steps or not set(files) <= set(names):
            self.root.remove_files(commit.step, commit.layout, [*commit.layout.records(commit), *files])
