"""`Mirror`: have the steps of one Checkpointer copied to another, without ever holding up the first.

Every save queues a job with the mirror's own writer, from the caller's thread, so all ranks have them in one order. In
its turn the job waits for that save, and copies whichever step is due by then. So a backlog skips to the newest step,
and the jobs behind it find nothing to do. A step is spared from retention from its commit until it is due no more.

A copy that fails costs no save. It is logged, and tried again after the next save if the cause may pass. Its error
stays with the mirror's writer, whose `wait` or `close` raises it, until another copy begins.
"""

import threading
from collections import deque
from functools import partial

from asynctensor._background.steps.keeper import StepKeeper
from asynctensor._background.steps.step_copy import copy_step
from asynctensor._background.writer import BackgroundWriter, Turn
from asynctensor._errors import NoCheckpoint
from asynctensor._interop.peers import Peers
from asynctensor._runtime.job import Completion, blocks_until
from asynctensor._runtime.threads import logger
from asynctensor._runtime.transfer import Transfer, job_of


class Mirror:
    """`keeper` and `writer` are the mirror's, and `source` is that of the Checkpointer that saves."""

    def __init__(self, source: StepKeeper, keeper: StepKeeper, writer: BackgroundWriter, every: int) -> None:
        self._source = source
        self._keeper = keeper
        self._writer = writer
        self._every = every
        self._latest_save: Completion[Transfer[None]] | None = None  # its stall; None once the last copy is queued
        self._jobs: deque[Completion[None]] = deque()  # from the latest that made a copy
        self._queued = 0
        # Only the first rank, which commits, has these. `_due` is among the source's spared steps.
        self._lock = threading.Lock()
        self._due: int | None = None
        self._has_failed = False  # the copy of `_due`
        self._last: int | None = None  # the step committed last, if it was not due
        source.on_commit = self._note_commit

    @property
    def has_saves(self) -> bool:
        """Say whether there was a save since the last `finish`. All ranks give the same answer."""
        return self._latest_save is not None

    def follow(self, stall: Transfer[Transfer[None]], group: Peers) -> None:
        """Queue the job for a save that has just been called."""
        self._latest_save = job_of(stall)
        self._queue(group, is_last=False)

    def finish(self, group: Peers) -> None:
        """Queue the copy of the last step."""
        self._queue(group, is_last=True)
        self._latest_save = None

    def _queue(self, group: Peers, *, is_last: bool) -> None:
        assert self._latest_save is not None
        self._queued += 1
        work = partial(self._run, self._latest_save, group, self._queued, is_last)
        transfer = self._writer.submit_together(f"the copy to {self._keeper.root.name}", "mirror", work)
        self._jobs.append(job_of(transfer))

    def _run(self, stall: Completion[Transfer[None]], group: Peers, number: int, is_last: bool, _: Turn) -> None:
        blocks_until(stall.outcome)  # not `result`, which would count as having seen the save's failure
        if stall.outcome.error is None:
            blocks_until(job_of(stall.outcome.result()).outcome)
        step = group.on_first(partial(self._take_due, number, is_last))
        while step is not None:
            try:
                self._copy(step, group, is_last)
            except NoCheckpoint:  # the program has deleted it, and the steps that were skipped for it have no copy
                step = group.on_first(self._take_newest)
            else:
                return

    def _copy(self, step: int, group: Peers, is_last: bool) -> None:
        while self._jobs and self._jobs[0].outcome.done():
            self._jobs.popleft().mark_collected()
        may_pass = False
        try:
            copy_step(self._source.root, step, self._keeper, group, goes_on=True)
        except NoCheckpoint:
            raise
        except Exception as error:
            may_pass = isinstance(error, OSError)
            if group.rank == 0:
                logger.warning("step %d is saved, but could not be copied to its mirror: %s", step, error)
            raise
        finally:
            if group.rank == 0:
                self._give_back(step, tries_again=may_pass and not is_last)

    def _note_commit(self, step: int) -> None:
        """The save's own job calls this, before it removes old steps."""
        with self._lock:
            self._last = step
            if step % self._every == 0:
                self._make_last_due()

    def _make_last_due(self) -> None:
        if self._last is None:
            return
        self._source.spared.append(self._last)
        if self._due is not None:
            self._source.spared.remove(self._due)
        self._due = self._last
        self._has_failed = False
        self._last = None

    def _take_due(self, number: int, is_last: bool) -> int | None:
        """The step stays spared until it is given back."""
        with self._lock:
            if is_last:
                self._make_last_due()
            elif self._has_failed and number < self._queued:  # or each job of a backlog would wait for the store
                return None
            step = self._due
            self._due = None
            return step

    def _take_newest(self) -> int | None:
        """Take the latest step in place of a deleted one, unless another is due by now."""
        commits = [commit for commit in self._source.root.commits() if commit.layout is self._source.layout]
        with self._lock:
            if not commits or self._due is not None:
                return None
            self._source.spared.append(commits[-1].step)
            return commits[-1].step

    def _give_back(self, step: int, *, tries_again: bool) -> None:
        with self._lock:
            if tries_again and self._due is None:
                self._due = step
                self._has_failed = True
            else:
                self._source.spared.remove(step)
