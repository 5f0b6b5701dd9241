"""The part of both Checkpointers that has to do with another one: `copy`, and the mirror."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Self

from asynctensor._background.steps.both_roots import BothRoots, MirroredSearch
from asynctensor._background.steps.directory import StepDirectory
from asynctensor._background.steps.keeper import StepKeeper
from asynctensor._background.steps.mirror import Mirror
from asynctensor._background.steps.search import Search, Wanted
from asynctensor._background.steps.step_copy import copy_step, on_each
from asynctensor._background.writer import Turn, WriterBlock
from asynctensor._interop.peers import Peers
from asynctensor._runtime.arguments import whole_number
from asynctensor._runtime.job import Job, blocks_until
from asynctensor._runtime.transfer import Transfer, job_of


class CopiesSteps(WriterBlock):
    """A subclass passes each save through `_mirrored`, and overrides `_close_writer` rather than `_close`."""

    _root: StepDirectory
    _keeper: StepKeeper
    _other: Self | None = None  # the mirror
    _mirror_every = 1
    _mirror_of_process: tuple[int, Mirror] | None = None

    def _set_mirror(self, other: Self | None, every: int | None) -> None:
        if other is None:
            if every is not None:
                raise ValueError("mirror_every needs a mirror, which is another Checkpointer")
            return
        self._check_other("mirror", other)
        if other._other is not None:
            raise ValueError("a mirror cannot have a mirror of its own")
        if every is not None:
            self._mirror_every = whole_number("mirror_every", every, least=1)
        self._other = other

    def _check_other(self, role: str, other: object) -> None:
        if not isinstance(other, CopiesSteps) or other._keeper.layout is not self._keeper.layout:
            raise TypeError(f"{role} must be another {self._keeper.layout.writer}, not {other!r:.80}")
        if other._root.location.key == self._root.location.key:
            raise ValueError(f"{role} must have another root than {self._root.name}")

    def _group(self) -> Peers:
        """Give the ranks that run this Checkpointer's jobs together. This is the caller's thread."""
        return Peers()

    def _mirror(self, other: Self) -> Mirror:
        """A forked child gets a new one, since what was due is its parent's to copy."""
        if self._mirror_of_process is None or self._mirror_of_process[0] != os.getpid():
            mirror = Mirror(self._keeper, other._keeper, other._writer, self._mirror_every)
            self._mirror_of_process = os.getpid(), mirror
        return self._mirror_of_process[1]

    def _mirrored(self, start: Callable[[], Transfer[Transfer[None]]]) -> Transfer[Transfer[None]]:
        """Start a save, and queue its copy."""
        if self._other is None:
            return start()
        mirror = self._mirror(self._other)
        group = self._other._group()
        stall = start()
        mirror.follow(stall, group)
        return stall

    def _copy(self, step: int, other: Self) -> Transfer[None]:
        self._check_other("other", other)
        group = other._group()
        earlier = self._writer.wait()

        def work(turn: Turn) -> None:
            try:
                with on_each(group):
                    earlier.result()
                    turn.raise_unseen_failure()
                copy_step(self._root, step, other._keeper, group)
            finally:
                self._keeper.spared.remove(step)

        self._keeper.spared.append(step)
        return other._writer.submit_together(f"the copy of step {step} to {other._root.name}", "step copy", work)

    def _readable(self) -> StepDirectory:
        """Give the steps that a restore could take."""
        if self._other is None:
            return self._root
        return BothRoots(self._root, self._other._root)

    def _search_for(self, wanted: Wanted, fallback: bool) -> Search:
        if self._other is None:
            return Search(self._keeper, wanted, fallback)
        return MirroredSearch(self._keeper, self._other._keeper, wanted, fallback)

    def _close_writer(self, *also: Callable[[], object]) -> Transfer[None]:
        return self._writer.close(*also)

    def _close(self) -> Transfer[None]:
        other = self._other
        if other is None:
            return self._close_writer()
        mirror = self._mirror(other)
        if mirror.has_saves:
            # After an error the other ranks may never come, so the first copies all files.
            mirror.finish(other._group() if sys.exception() is None else Peers())
        theirs = job_of(other._close())
        # The lock is held until the copies have ended, and the steps that were spared for them can go.
        own = job_of(self._close_writer(partial(blocks_until, theirs.outcome), self._keeper.expire))
        job = Job[None](f"the wait for the checkpoints in {self._root.name} and its mirror", kind="wait")

        async def both() -> None:
            await job.follow(own)
            await job.follow(theirs)

        job.start(both)
        return Transfer(job, wait_cancels=False)
