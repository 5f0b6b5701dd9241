"""Our scheduler: coroutines that run on our threads, and give the thread back whenever they wait.

They await our `Future`s and each other, never an event loop's objects. A coroutine may be resumed on another thread
of its pool, so it must hold no lock across an `await`. Nothing is ever thrown into one: a cancellation is a future
that it looks at. An `async def` in this package is of this kind unless it is public or its module says otherwise.
"""

import threading
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar

from asynctensor._runtime.failures import free_memory_of
from asynctensor._runtime.future import Future
from asynctensor._runtime.threads import ThreadPool, workers

T = TypeVar("T")
Coro: TypeAlias = Coroutine[Any, Any, T]


class _Running(threading.local):
    job: object = None  # the job that cannot finish until this thread's call into a user's code returns


running = _Running()


class Task(Generic[T]):
    """Drives one coroutine on a pool."""

    __slots__ = ("_coroutine", "_pool", "outcome")

    def __init__(self, coroutine: Coro[T], pool: ThreadPool) -> None:
        self._coroutine = coroutine
        self._pool = pool
        self.outcome: Future[T] = Future()

    def schedule(self) -> None:
        self._pool.submit(self.advance)

    def advance(self) -> None:
        value = error = None
        try:
            while (awaited := self._coroutine.send(None)).done():
                del awaited
        except StopIteration as stop:
            value = stop.value
        except BaseException as raised:
            free_memory_of(raised)
            error = raised
        else:
            awaited.add_callback(self.schedule)
            return
        self.outcome.set(value, error)
        self = awaited = error = None  # type: ignore[assignment]  # see `Future.result`


def spawn(coroutine: Coro[T], pool: ThreadPool = workers) -> Future[T]:
    task = Task(coroutine, pool)
    task.schedule()
    return task.outcome


async def first_of(*futures: Future[Any]) -> None:
    if any(future.done() for future in futures):
        return
    either: Future[None] = Future()
    for future in futures:
        future.add_callback(either.set)
    await either
    for future in futures:
        future.remove_callback(either.set)


async def all_ended(futures: Iterable[Future[Any]]) -> None:
    """Wait for every one, and raise no failure."""
    for future in futures:
        await future.ended()


async def all_of(futures: Iterable[Future[T]]) -> list[T]:
    """Wait for every one, also when some fail, and then raise the first failure."""
    futures = list(futures)
    await all_ended(futures)
    return [future.result() for future in futures]


def submit(pool: ThreadPool, function: Callable[..., T], *args: object, job: object = None) -> Future[T]:
    """Start a blocking call. Give `job` if a user's code runs in it, so that a wait for that job raises."""
    future: Future[T] = Future()
    pool.submit(partial(_run_call, [(function, args)], [(future, job)]))
    return future


def _run_call(
    pending: list[tuple[Callable[..., T], tuple[object, ...]]], owner: list[tuple[Future[T], object]]
) -> None:
    value = error = None
    running.job = owner[0][1]
    try:
        value = _apply(*pending.pop())  # the arguments are let go before anyone is woken
    except BaseException as raised:
        free_memory_of(raised)
        error = raised
    running.job = None
    owner.pop()[0].set(value, error)
    del error  # see `Future.result`


def _apply(function: Callable[..., T], args: tuple[object, ...]) -> T:
    return function(*args)


async def call(pool: ThreadPool, function: Callable[..., T], *args: object, job: object = None) -> T:
    """Make a blocking call on `pool`. A cancellation waits for it."""
    return await submit(pool, function, *args, job=job)
