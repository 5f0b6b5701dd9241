"""The producer's side of `prefetch`: run the source, and start to copy each batch that it gives.

`_run_async` is a coroutine of an event loop: the consumer's, or one of its own. `first_of` is ours, and runs
on our threads.
"""

import contextvars
import inspect
import sys
from collections.abc import AsyncIterable, Callable, Coroutine, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import anyio

from asynctensor._copy import copy_batch
from asynctensor._devices.channels import current_streams
from asynctensor._devices.place import PINNED
from asynctensor._devices.registry import backend_of
from asynctensor._engine.streams import CallerStreams
from asynctensor._errors import TransferCancelled
from asynctensor._interop.capture import capture_movable
from asynctensor._interop.frameworks.jax_placed import split_place
from asynctensor._interop.frameworks.registry import JAX, TORCH
from asynctensor._prefetch.accelerate_state import LoaderMarks, current_marks, divert_loaders
from asynctensor._runtime.failures import drop_frames
from asynctensor._runtime.fork import after_fork
from asynctensor._runtime.future import Future
from asynctensor._runtime.job import Job, blocks_until
from asynctensor._runtime.loops import call_soon, current_scheduler, running_asyncio, until_done
from asynctensor._runtime.modes import CallerModes
from asynctensor._runtime.tasks import first_of, spawn, submit
from asynctensor._runtime.threads import dedicated, logger, unbounded
from asynctensor._runtime.transfer import Transfer, job_of
from asynctensor._trees.stateful import has_state
from asynctensor._types import PlaceLike, Stream

_tasks: set[object] = set()  # a loop holds its tasks only weakly
_on_threads: dict[Future[None], tuple[int, Future[None]]] = {}  # by a pass's end: the id of its source, and `stopped`
after_fork(_on_threads.clear)


def stopping_passes(source: object) -> list[Future[None]]:
    """The ends of those that were stopped, but whose threads may still be inside `source` and move it on."""
    return [ended for ended, (key, stopped) in _on_threads.copy().items() if key == id(source) and stopped.done()]


class Position(NamedTuple):
    """What the consumer would have seen of the source, had it read no further itself."""

    state: Any  # its `state_dict`, or the error that that raised
    marks: LoaderMarks | None


def position_of(source: Any) -> Position:
    """A copy, since the source may go on to change what it gave."""
    state = None
    if has_state(source):
        try:
            state = deepcopy(source.state_dict())
        except Exception as error:  # it matters only to a consumer that asks
            drop_frames(error)
            state = error
    return Position(state, current_marks())


class BatchSlot:
    """The place of one batch in the order. The consumer asks for another by setting `following`."""

    def __init__(self) -> None:
        self.is_read = False
        self.position: Position | None = None  # of the source, just after this batch
        self.copy: Future[Transfer[Any] | None] = Future()  # of a list that holds the batch; None after the last
        self.arrived: Future[None] = Future()
        self.passed: Future[None] = Future()  # an async source's task waits for no thread on this batch's account
        self.following: Future[BatchSlot] = Future()

    def fill(self, copy: Transfer[Any] | None, error: BaseException | None = None) -> None:
        self.copy.set(copy, error)
        if copy is None:
            self.arrived.set()
        else:
            job_of(copy).outcome.add_callback(self.arrived.set)

    @property
    def succeeded(self) -> bool:
        copy = self.copy.result() if self.copy.error is None else None
        return copy is not None and job_of(copy).outcome.error is None

    def cut_off(self, error: BaseException) -> None:
        """The first slot that has no batch fails."""
        slot = self
        while slot.is_read and slot.following.done():
            slot = slot.following.result()
        if slot.is_read:
            slot.following.add_callback(lambda: slot.following.result().cut_off(error))
        else:
            slot.fill(None, error)

    def abandon(self) -> None:
        self.copy.add_callback(partial(_cancel, self.copy))


def _cancel(copy: Future[Transfer[Any] | None]) -> None:
    if copy.error is None and (transfer := copy.result()) is not None:
        transfer.cancel()


class Producer:
    """It holds nothing that holds the consumer's iterator, whose finalizer sets `stopped`."""

    def __init__(self, source: Any, place: PlaceLike, framework: str | None) -> None:
        self.stopped: Future[None] = Future()
        self.is_on_loop = False
        self.is_exhausted = False
        self._source = source
        self._target = place
        self._place = split_place(place, None)[0]
        self._framework = framework
        self._stream: Stream = None
        self._torch_stream: Stream = None

    def follow_caller(self) -> None:
        """On the consumer's thread. Memory that it frees is safe to reuse only in the order of its streams."""
        if not self._place.is_host:
            self._stream = current_streams(self._place)[0]
            if "torch" in sys.modules and TORCH.lives_on(self._place):
                (self._torch_stream,) = TORCH.current_streams(self._place) or (None,)

    @contextmanager
    def _as_consumer(self) -> Iterator[None]:
        with ExitStack() as stack:
            if not self._place.is_host:
                stack.enter_context(backend_of(self._place).use_stream(self._place.index, self._stream))
            if self._torch_stream is not None:
                stack.enter_context(backend_of(self._place).use_torch_stream(self._place.index, self._torch_stream))
            yield

    def start(self, first: BatchSlot, *, has_loop: bool) -> None:
        slots = [first]  # to be emptied, since a slot holds all the later ones and their batches
        is_async = isinstance(self._source, AsyncIterable) and (has_loop or not isinstance(self._source, Iterable))
        self.is_on_loop = is_async and has_loop
        if self.is_on_loop:
            _start_task(partial(self._run_async, slots))
            return
        run = partial(anyio.run, self._run_async, slots) if is_async else partial(self._run, slots)
        run = partial(_run_after, stopping_passes(self._source), self.stopped, run)
        ended = submit(dedicated, contextvars.copy_context().run, _in_modes, CallerModes(), run)
        _on_threads[ended] = id(self._source), self.stopped
        ended.add_callback(partial(_on_threads.pop, ended))
        with Job[None](f"the source of the prefetch to {self._place}", kind="source") as job:
            job.cancellation.add_callback(self.stopped.set)  # when the program ends
            job.start(lambda: ended)

    def _run(self, slots: list[BatchSlot]) -> None:
        """The whole pass is on one thread, as a source may have state that is local to it."""
        slot, iterator = slots.pop(), None
        try:
            divert_loaders()
            iterator = iter(self._source)
            while not self.stopped.done():
                with self._as_consumer():
                    batch = [next(iterator)]
                slot.position = position_of(self._source)
                slot.is_read = True
                self._start_copy(slot, batch)
                blocks_until(spawn(first_of(slot.following, self.stopped)))
                if not self.stopped.done():
                    slot = slot.following.result()
        except StopIteration:
            slot.fill(None)
        except BaseException as error:
            slot.fill(None, error)
        if inspect.isgenerator(iterator):
            with _logged():
                iterator.close()
        del slot, iterator  # or a traceback would hold the batches, and a DataLoader's workers

    async def _run_async(self, slots: list[BatchSlot]) -> None:
        slot, iterator = slots.pop(), None
        try:
            with anyio.CancelScope() as scope:
                self.stopped.add_callback(partial(call_soon, current_scheduler(), scope.cancel))
                try:
                    divert_loaders()
                    iterator = aiter(self._source)
                    while not self.stopped.done():
                        batch = [await anext(iterator)]
                        slot.position = position_of(self._source)
                        slot.is_read = True
                        started = submit(unbounded, _in_modes, CallerModes(), partial(self._start_copy, slot, batch))
                        try:
                            await until_done(started)
                        finally:
                            slot.passed.set()
                        started.result()
                        await until_done(slot.following)
                        slot = slot.following.result()
                finally:
                    if inspect.isasyncgen(iterator):  # in this task and scope, where its own scopes were entered
                        scope.shield = True
                        with _logged():
                            await iterator.aclose()
        except StopAsyncIteration:
            slot.fill(None)
        except anyio.get_cancelled_exc_class():
            slot.cut_off(TransferCancelled("the task that ran the source of prefetch was cancelled"))
            raise
        except BaseException as error:
            slot.fill(None, error)
        finally:
            self.is_exhausted = True
            del slot

    def _start_copy(self, slot: BatchSlot, batch: list[Any]) -> None:
        """Comes back when the source may fill the same arrays again. It empties `batch`, so as not to hold them."""
        if self.stopped.done():
            return
        with self._as_consumer():
            found = capture_movable(batch[0], CallerStreams())
            # A copy to a device may wait for the consumer's stream, and the source should not wait for that.
            uploads = not self._place.is_host and all(each.is_host for each in found.places)
            is_staged = uploads and JAX not in found.frameworks  # those cannot change, nor live in pinned memory
            del found
            if is_staged:
                batch[:] = copy_batch(batch, PINNED, is_filled=_is_data_loader(self._source)).result()
            copy = copy_batch(batch, self._target, framework=self._framework, is_private=is_staged)
        batch.clear()
        slot.fill(copy)
        if not is_staged:
            copy.released.result()


def _is_data_loader(source: object) -> bool:
    """Its pinned batches were filled by the host, so reading them need not wait for the consumer's stream."""
    return isinstance(source, getattr(sys.modules.get("torch.utils.data"), "DataLoader", ()))


def _in_modes(modes: CallerModes, run: Callable[[], None]) -> None:
    with modes.entered():
        run()


def _run_after(earlier: list[Future[None]], stopped: Future[None], run: Callable[[], None]) -> None:
    for ended in earlier:
        blocks_until(spawn(first_of(ended, stopped)))
        if stopped.done():  # the earlier one may be stuck for good
            return
    run()


@contextmanager
def _logged() -> Iterator[None]:
    """For the clean-up of a source that nobody is waiting for any more."""
    try:
        yield
    except Exception:
        logger.exception("the source of a prefetch failed as it was closed")


def _start_task(function: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """An iterator has no block to hold a task group open, so this is the loop's own kind of free task."""
    if (asyncio := running_asyncio()) is None:
        sys.modules["trio"].lowlevel.spawn_system_task(function, context=contextvars.copy_context())
    else:
        _tasks.add(task := asyncio.create_task(function()))
        task.add_done_callback(_tasks.discard)
