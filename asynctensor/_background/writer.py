"""`BackgroundWriter`: the queue, the lock and the report of failures that every writer has.

Each call queues one job in the `Backlog`. When its turn comes, the job raises any unseen failure, takes the root's
lock, and runs the writer's own work. There are three ways in:

- `save` copies a tree in the call, and later runs a plain function on the copy. `submit` runs one without a tree.
  These suit a trainer's hook, which must return with the state free.
- `start` returns at once, and has a coroutine take a `Snapshot` in its turn. The caller awaits the *stall*, which ends
  when the state may change. The Checkpointer and the Publisher work so, and never block an event loop.
- `save_together` is for ranks that write together. Each must run even after a failure, or the others would wait.

A forked child starts with an empty queue, without the lock, and without its parent's memory.
"""

import os
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import anyio

from asynctensor._background.backlog import Backlog, Stall, not_reentrant
from asynctensor._background.detached import Detached, Parts, snapshot_tree
from asynctensor._background.host_memory import HostMemory
from asynctensor._background.snapshot import Snapshot
from asynctensor._engine.launch import launch, track
from asynctensor._engine.ordering import PathUse
from asynctensor._engine.pipeline import Pipeline
from asynctensor._errors import TransferCancelled
from asynctensor._interop.peers import Peers
from asynctensor._runtime.fork import keep_forever
from asynctensor._runtime.future import Future
from asynctensor._runtime.job import Job, blocks_until
from asynctensor._runtime.loops import current_scheduler
from asynctensor._runtime.progress import ProgressOption
from asynctensor._runtime.tasks import call, running
from asynctensor._runtime.threads import logger, unbounded
from asynctensor._runtime.transfer import Transfer
from asynctensor._stores.base import Location
from asynctensor._stores.root_lock import RootLock
from asynctensor._types import Tree

T = TypeVar("T")


class Turn(NamedTuple):
    """What the job of one rank among many does for itself, once the ranks agree on it."""

    raise_unseen_failure: Callable[[], None]
    end_stall: Callable[[], None]
    state: Callable[[], Tree]  # it blocks until the copy is complete

    def begin(self, peers: Peers) -> None:
        """End the stall, or raise an earlier failure. It counts as seen once any rank has seen it."""
        try:
            self.raise_unseen_failure()
        except Exception:
            if peers.all_say(True):
                raise
            self.end_stall()
        else:
            self.end_stall()  # first, so that training does not wait for the other ranks
            peers.all_say(False)


class _Queued(NamedTuple):
    ended: Future[None]
    path: str | None
    has_snapshot: bool


class _Uncancellable(Job[T]):
    """The other ranks would wait for this one for ever."""

    def cancel(self) -> bool:
        return False


class BackgroundWriter:
    """Runs a writer's work in the background, one job at a time. It can be used again after `close`.

    Args:
        name: Where it writes, for messages.
        kind: What it writes, for messages and as the key in `statistics()`.
        lock: The lock that `save` and `submit` take before their work. `close` releases it.
        snapshots: How many copies of `save` may exist at once. Their memory is kept until `close`.
        on_close: A function that `close` runs in its turn. It may block.
    """

    def __init__(
        self,
        name: str,
        *,
        kind: str = "checkpoint",
        lock: RootLock | None = None,
        snapshots: int = 1,
        on_close: Callable[[], object] | None = None,
    ) -> None:
        self.name = name
        self.kind = kind
        self._lock = lock
        self._most_snapshots = snapshots
        self._memory = HostMemory(kept=snapshots)
        self._on_close = on_close
        self._process = os.getpid()
        self._own_backlog = Backlog()
        self._queued: list[_Queued] = []  # the jobs of `save` and `submit` that have not ended, oldest first

    @property
    def is_idle(self) -> bool:
        """Whether every job of `save` and `submit` has ended."""
        return not self._unfinished()

    def save(self, label: str, tree: Tree, write: Callable[[Tree], T], *, path: Location | None = None) -> Transfer[T]:
        """Copy `tree`, and start to call `write` with the copy. The tree may change once this returns.

        It first waits until a snapshot's memory is free, and raises any unseen failure. If the host has no room for a
        copy, `write` gets the tree itself, before this returns. `label` and `path` are those of `submit`.
        """
        self._wait_for_memory()
        self.raise_failure()
        try:
            copy = snapshot_tree(tree, self._memory, if_spare=True)
        except MemoryError:
            return self._submit(label, self.kind, partial(write, tree), path, on_caller=True)
        return self._submit(label, self.kind, partial(_write_copy, write, copy), path, has_snapshot=True)

    def submit(
        self, label: str, work: Callable[[], T], *, kind: str | None = None, path: Location | None = None
    ) -> Transfer[T]:
        """Start to call `work` on one of our threads, after the earlier jobs and unless one has failed unseen.

        `label` names the job, as in "the checkpoint of epoch 3". The process's later transfers on `path` wait for the
        job, so `work` itself must not start one there. It can use `save_file`.
        """
        return self._submit(label, kind or self.kind, work, path)

    def start(
        self,
        label: str,
        snapshot: Snapshot,
        work: Callable[[Pipeline], Coroutine[Any, Any, T]],
        root: Location,
        path: Location | None = None,
    ) -> Transfer[Transfer[T]]:
        """Start a coroutine that takes `snapshot` and writes it under `root`. The caller is inside `not_reentrant`."""
        backlog, source = self._backlog, snapshot.source

        async def run(pipeline: Pipeline) -> T:
            with _reported_as_lost(label):
                backlog.raise_unseen_failure()
                return await work(pipeline)

        with backlog.lock, Job[T](label, kind=self.kind, total_bytes=source.nbytes) as job:
            stall = Stall(job)
            snapshot.attach(job, stall.end)
            track(stall.job, snapshot.producers)
            job.patience = root.patience
            job.hurried_by.append(job.waiters)
            backlog.admit(job, stall.job)
            launch(job, run, reads=source.sources, path=_use_of(path), events=source.events, outlives_main=True)
        return Transfer(stall.job)

    def save_together(
        self, label: str, tree: Tree, parts: Parts, write: Callable[[Turn], T], changed_by: object = None
    ) -> Transfer[Transfer[T]]:
        """Copy `tree`, and start to call `write` on this rank, whatever has failed. Nothing can cancel it.

        It first waits until a snapshot's memory is free.
        """
        self._wait_for_memory()
        job = _Uncancellable[T](label, kind=self.kind)
        stall = Stall(job)
        try:
            copy = snapshot_tree(tree, self._memory, parts, if_spare=True, changed_by=changed_by)
        except MemoryError:
            self._submit_together(job, write, lambda: tree, stall, on_caller=True)
        else:
            self._submit_together(job, write, copy.result, stall)
        return Transfer(stall.job, wait_cancels=False)

    def submit_together(self, label: str, kind: str, work: Callable[[Turn], T]) -> Transfer[T]:
        """`save_together` without a tree or a stall."""
        job = _Uncancellable[T](label, kind=kind)
        self._submit_together(job, work, lambda: None, None)
        return Transfer(job, wait_cancels=False)

    def read_together(
        self, label: str, kind: str, start: Callable[[Job[T]], Transfer[T]], progress: ProgressOption = None
    ) -> Transfer[T]:
        """Have `start` launch a job behind the earlier ones. Nothing can cancel it, and its failure costs no later job.

        Without an event loop this waits for its end, so that the caller's collectives cannot meet those of the job.
        """
        backlog = self._backlog
        with not_reentrant(), backlog.lock, _Uncancellable[T](label, kind=kind, progress=progress) as job:
            backlog.admit(job, reports_failure=False)
            transfer = start(job)
        try:
            current_scheduler()
        except RuntimeError:
            job.check_wait_can_end()
            outer, running.job = running.job, job  # so that a wait for it raises, as that of a signal handler must
            try:
                blocks_until(job.outcome)
            finally:
                running.job = outer
        return transfer

    def wait(self) -> Transfer[None]:
        """Start to wait for the jobs so far. The transfer raises any failure that nobody has seen."""
        return self._settle([])

    def close(self, *also: Callable[[], object]) -> Transfer[None]:
        """Start to `wait`, and then to free the memory and the lock. `also` are called at that point too."""
        releases = [*also, self._memory.release]
        if self._on_close is not None:
            releases.append(self._on_close)
        if self._lock is not None:
            releases.append(self._lock.release)
        return self._settle(releases)

    def raise_failure(self) -> None:
        """Raise a failure that nobody has seen, if there is one by now. The jobs behind it end first, unmade."""
        if self._backlog.has_unseen_failure:
            self.wait().result()

    def block(self, path: Location | None = None) -> None:
        """Block until the jobs of `save` and `submit` have ended, or those on `path`. Failures stay unseen."""
        key = None if path is None else path.key
        for queued in self._unfinished():
            if key in (None, queued.path):
                blocks_until(queued.ended)

    @property
    def _backlog(self) -> Backlog:
        self._forget_parent()
        return self._own_backlog

    def _unfinished(self) -> list[_Queued]:
        self._forget_parent()
        return self._queued.copy()

    def _forget_parent(self) -> None:
        if self._process != os.getpid():
            keep_forever(self._own_backlog)
            self._process = os.getpid()
            self._own_backlog = Backlog()
            self._queued = []

    def _wait_for_memory(self) -> None:
        copies = [queued for queued in self._unfinished() if queued.has_snapshot]
        if len(copies) >= self._most_snapshots:
            blocks_until(copies[-self._most_snapshots].ended)

    def _submit(
        self,
        label: str,
        kind: str,
        work: Callable[[], T],
        path: Location | None,
        *,
        has_snapshot: bool = False,
        on_caller: bool = False,
    ) -> Transfer[T]:
        backlog, lock, caller = self._backlog, self._lock, _Caller()

        async def run(pipeline: Pipeline) -> T:
            with _reported_as_lost(label):
                backlog.raise_unseen_failure()
                if lock is not None:
                    await call(unbounded, lock.take, pipeline.job)
                if on_caller:
                    return await caller.call(work)
                return await call(unbounded, work, job=pipeline.job)

        use = _use_of(path)
        with not_reentrant(), backlog.lock, Job[T](label, kind=kind) as job:
            backlog.admit(job)
            self._note(job, use and use.key, has_snapshot)
            launch(job, run, path=use, outlives_main=True)
        if on_caller:
            caller.serve(job)
        return Transfer(job, wait_cancels=False)

    def _note(self, job: Job[Any], path: str | None, has_snapshot: bool) -> None:
        queued = _Queued(Future(), path, has_snapshot)
        job.outcome.add_callback(queued.ended.set)
        self._queued.append(queued)
        queued.ended.add_callback(partial(self._queued.remove, queued))

    def _submit_together(
        self,
        job: Job[T],
        work: Callable[[Turn], T],
        state: Callable[[], Tree],
        stall: Stall[T] | None,
        *,
        on_caller: bool = False,
    ) -> None:
        backlog, caller = self._backlog, _Caller()
        turn = Turn(backlog.raise_unseen_failure, stall.end if stall else lambda: None, state)

        async def run() -> T:
            with _reported_as_lost(job.label):
                if on_caller:
                    return await caller.call(partial(work, turn))
                return await call(unbounded, work, turn)

        moments = [stall.job] if stall else []
        with not_reentrant(), backlog.lock:
            backlog.admit(job, *moments)
            self._note(job, None, has_snapshot=stall is not None)
            job.start(run, outlives_main=True)
        if on_caller:
            caller.serve(job)

    def _settle(self, releases: list[Callable[[], object]]) -> Transfer[None]:
        backlog = self._backlog

        async def run() -> None:
            for release in releases:
                await call(unbounded, release)
            backlog.raise_unseen_failure()

        label = f"the wait for the {self.kind}s in {self.name}"
        with not_reentrant(), backlog.lock, Job[None](label, kind="wait") as job:
            backlog.admit(job)  # if this wait is given up, the failure that it took must not be lost with it
            job.start(run)
        return Transfer(job, wait_cancels=False)


class WriterBlock:
    """Gives a class that has a `BackgroundWriter` its `with` and `async with` blocks, whose end closes the writer.

    `__aenter__` and `__aexit__` run on the caller's event loop.
    """

    _writer: BackgroundWriter

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with _reported_beside(error, self._writer.kind):
            self._close().result()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # Shielded, since a run that is cancelled wants its last checkpoint most.
        with _reported_beside(error, self._writer.kind), anyio.CancelScope(shield=True):
            await self._close()

    def _close(self) -> Transfer[None]:
        return self._writer.close()


class _Caller:
    """Lets a job have one function run by the thread that started it, which has the caller's streams and objects."""

    def __init__(self) -> None:
        self._is_wanted: Future[None] = Future()
        self._functions: list[Callable[[], object]] = []
        self._reply: Future[Any] = Future()

    async def call(self, function: Callable[[], T]) -> T:
        self._functions.append(function)
        self._is_wanted.set()
        result: T = await self._reply
        return result

    def serve(self, job: Job[Any]) -> None:
        """Block until `job` has ended, and run its function meanwhile."""
        job.outcome.add_callback(self._is_wanted.set)
        outer = running.job
        try:
            blocks_until(self._is_wanted)
            if self._functions:
                running.job = job  # so that a wait for it raises, as that of a signal handler must
                self._reply.set(self._functions.pop()())
        except Exception as error:
            self._reply.set(error=error)
        except BaseException:
            job.cancellation.set()
            self._reply.set(error=TransferCancelled(f"{job.label} was interrupted"))
            raise
        finally:
            running.job = outer
        blocks_until(job.outcome)


def _write_copy(write: Callable[[Tree], T], copy: Detached) -> T:
    return write(copy.result())


def _use_of(path: Location | None) -> PathUse | None:
    """Claim a path for writing, without a file slot. The work takes one while it has files open."""
    if path is None:
        return None
    return PathUse(path.key, writes=True, patience=path.patience)


@contextmanager
def _reported_as_lost(label: str) -> Iterator[None]:
    """Name the job in its failure, which may be raised much later and by another call."""
    try:
        yield
    except Exception as error:
        error.add_note(f"{label[0].upper()}{label[1:]} was not completed. What was saved before is as it was.")
        raise


@contextmanager
def _reported_beside(error: BaseException | None, kind: str) -> Iterator[None]:
    """Let an exception that is already leaving a block go on, since it may be a cancellation or a Ctrl-C."""
    try:
        yield
    except Exception as failure:
        if error is None:
            raise
        error.add_note(f"A {kind} failed too: {failure!r}")
        logger.error("a %s failed, while another exception left its block", kind, exc_info=failure)
