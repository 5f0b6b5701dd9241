"""Our thread pools. The standard executor refuses work once the main thread has ended, when saves must go on."""

import ctypes
import logging
import mmap
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from asynctensor._runtime.fork import after_fork, keep_forever
from asynctensor._runtime.settings import settings, usable_cpus

logger = logging.getLogger("asynctensor")

DISK_QUEUE = 16  # direct calls in flight; with 8, even a virtual disk had idle moments
_MOST_QUIET_LANES = 3
_THREAD_BYTES = 12 << 20  # the usual stack, and a margin
_GRACE_SECONDS = 0.1  # what an ending program gives a call that may never return
_IDLE_SECONDS = 20.0  # arbitrary: threads outlast the pause between two transfers, but not a burst's aftermath


def _start_daemon(work: Callable[[], object], name: str) -> None:
    """Raises RuntimeError at the system's limit on threads, or on memory."""
    try:
        # `start` waits for ever for a thread that got its stack, but no memory for its first frame.
        mmap.mmap(-1, _THREAD_BYTES, mmap.MAP_PRIVATE).close()
        threading.Thread(target=work, name=name, daemon=True).start()
    except (MemoryError, OSError):
        raise RuntimeError("there is no memory for another thread") from None
    except RuntimeError as error:
        if "shutdown" not in str(error) or sys.is_finalizing():
            raise
        _start_at_exit(work)


def _start_at_exit(work: Callable[[], object]) -> None:
    """Python 3.12 starts no thread once the main one has ended, though threads run on until `atexit` is through."""
    began, libc, handle = threading.Event(), ctypes.CDLL(None), ctypes.c_void_p()

    def run(_: object) -> None:
        began.set()
        work()

    main = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(run)
    keep_forever(main)
    if libc.pthread_create(ctypes.byref(handle), None, main, None):
        raise RuntimeError("can't start new thread")
    libc.pthread_detach(handle)
    began.wait()  # it must not enter an interpreter that has gone


class _Borrowed(threading.local):
    """Where no thread can start, the one that submits a task runs it."""

    def __init__(self) -> None:
        self.pools: deque[ThreadPool] = deque()  # an entry for each task that this thread still owes
        self.is_working = False


_borrowed = _Borrowed()


def run_owed_tasks() -> None:
    """One after another, since a task submits the next and nesting them would overflow the stack.

    Whoever is about to block calls this, as it may be waiting for one of them.
    """
    was_working, _borrowed.is_working = _borrowed.is_working, True
    try:
        while _borrowed.pools:
            _borrowed.pools.popleft()._run_borrowed()
    finally:
        _borrowed.is_working = was_working


@contextmanager
def owed_tasks_put_off() -> Iterator[None]:
    """For a lock under which tasks are submitted, since a task that borrows the thread may need that lock."""
    was_working, _borrowed.is_working = _borrowed.is_working, True
    try:
        yield
    finally:
        _borrowed.is_working = was_working
        if _borrowed.pools and not was_working:
            run_owed_tasks()


class ThreadPool:
    """Daemon threads, started as needed up to a limit, that take tasks in order."""

    def __init__(self, name: str, limit: Callable[[], int]) -> None:
        self._name = f"asynctensor-{name}"
        self._limit = limit
        self._reset()

    def _reset(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._lock = threading.RLock()  # a finalizer may submit while its thread is in here
        self._one_at_a_time = threading.Lock()
        self._owed: list[None] = []
        self._has_begun = 0  # threads that are really running
        self._threads = 0
        self._spare = 0  # idle threads less queued tasks

    def is_busy(self) -> bool:
        return self._spare < self._threads

    def submit(self, task: Callable[[], object]) -> None:
        with self._lock:
            grow = self._spare <= 0 and self._threads < self._limit()
            if grow:
                self._threads += 1
            else:
                self._spare -= 1
        self._tasks.put(task)
        if grow:
            self._start_thread()

    def _start_thread(self) -> None:
        try:
            _start_daemon(self._work, self._name)
        except RuntimeError:
            with self._lock:
                self._threads -= 1
                self._spare -= 1
            _borrowed.pools.append(self)  # even if it has threads, since they may be waiting for this task
            if not _borrowed.is_working:
                run_owed_tasks()

    def _run_borrowed(self) -> None:
        if self._limit() > 1:
            self._run_next(0)
            return
        self._owed.append(None)  # a pool of one thread promises order, so whoever is running its tasks runs this too
        while self._owed and self._one_at_a_time.acquire(blocking=False):
            try:
                if self._owed:
                    self._owed.pop()
                    if not self._has_begun:
                        self._run_next(0)
            finally:
                self._one_at_a_time.release()

    def _work(self) -> None:
        with self._one_at_a_time, self._lock:
            self._has_begun += 1
        while True:
            ran = self._run_next(_IDLE_SECONDS)
            with self._lock:
                if self._threads > self._limit() or (not ran and self._spare > 0):
                    self._threads -= 1
                    self._has_begun -= 1
                    self._spare -= 1
                    return

    def _run_next(self, timeout: float) -> bool:
        try:
            task = self._tasks.get(timeout=timeout)
        except queue.Empty:
            return False
        try:
            task()
        except BaseException:
            with suppress(MemoryError):  # or the pool would count a thread that has ended
                logger.exception("a background task failed")
        del task
        with self._lock:
            self._spare += 1
        return True


class _OwnThreads(ThreadPool):
    """For a task that waits for whoever submits it, and so cannot borrow that thread."""

    def submit(self, task: Callable[[], object]) -> None:
        with self._lock:
            is_idle = self._spare > 0
            self._spare -= is_idle
        if not is_idle:
            try:
                _start_daemon(self._work, self._name)
            except RuntimeError as error:
                raise RuntimeError(
                    "this call needs a thread of its own, and none can be started; "
                    "raise the limit on threads, which is `ulimit -u` or a container's limit on pids, or on memory"
                ) from error
            with self._lock:
                self._threads += 1
        self._tasks.put(task)


lanes = ThreadPool("lane", lambda: settings().lanes)  # move bytes; never wait for a device, a peer or a user's code
# The same for background work, which leaves a CPU to the user's thread.
quiet_lanes = ThreadPool("quiet-lane", lambda: max(1, min(settings().lanes, usable_cpus() - 1, _MOST_QUIET_LANES)))
workers = ThreadPool("worker", lambda: 4)  # run the steps of jobs between their waits
disks = ThreadPool("disk", lambda: DISK_QUEUE)  # wait for direct reads and writes, which need no CPU
filesystem = ThreadPool("filesystem", lambda: 16)  # open, fsync, rename
unbounded = ThreadPool("call", lambda: sys.maxsize)  # whatever may block for ever: peers and users' functions
dedicated = _OwnThreads("own", lambda: sys.maxsize)  # the same, but raises where no thread can start


def wait_until_idle(seconds: float) -> None:
    """A thread may still be freeing a job's arrays after the job has ended.

    If Python ends meanwhile, it stops that thread inside PyTorch's destructor, and the process aborts.
    """
    began = time.monotonic()
    for pools, patience in (
        ((lanes, quiet_lanes, workers, disks, filesystem), seconds),
        ((unbounded, dedicated), _GRACE_SECONDS),
    ):
        while any(pool.is_busy() for pool in pools) and time.monotonic() < began + patience:
            time.sleep(0.001)


@after_fork
def _discard_threads() -> None:
    _borrowed.pools.clear()
    for pool in (lanes, quiet_lanes, workers, disks, filesystem, unbounded, dedicated):
        keep_forever(pool._tasks)
        pool._reset()
