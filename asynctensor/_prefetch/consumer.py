"""`prefetch`: the consumer's side, which takes batches in order and asks for the next. It runs on the caller's loop."""

import sys
import weakref
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Sized
from copy import deepcopy
from typing import TYPE_CHECKING, Any, Self

import anyio.lowlevel

from asynctensor._devices.registry import usable_place
from asynctensor._interop.frameworks.jax_placed import is_jax_place, split_place
from asynctensor._interop.frameworks.registry import requested_framework
from asynctensor._prefetch.accelerate_state import LoaderInHand
from asynctensor._prefetch.producer import BatchSlot, Position, Producer, stopping_passes
from asynctensor._runtime.arguments import whole_number
from asynctensor._runtime.future import Future
from asynctensor._runtime.job import blocks_until
from asynctensor._runtime.loops import until_done
from asynctensor._trees.stateful import has_state
from asynctensor._types import PlaceLike, Tree

# How often the loop may run, before a step hogs it, for an async source that has its next batch at hand. Arbitrary.
_TICKS_FOR_THE_SOURCE = 24
_END = object()


def prefetch(
    iterable: Iterable[Tree] | AsyncIterable[Tree], place: PlaceLike, *, depth: int = 2, framework: str | None = None
) -> "Batches":
    """Read batches and copy them to a place ahead of their use.

    A sync source runs on another thread, and an async one as a task of the loop. An exception of the source is raised
    after the batches that came before it. Leaves that cannot be copied, such as arrays of objects, pass through.

    Args:
        iterable: A sync or async iterable of batches, each an array or a tree of arrays.
        place: Where the batches go, such as ``"cuda:0"``, or a JAX device or sharding.
        depth: How many batches may be read and copied ahead.
        framework: The kind of the copies, as for ``tensor_copy``.

    Returns:
        An iterable of the copies, for ``for`` or ``async for``. Each loop over it is a new pass over the source.
        It has ``len``, ``state_dict`` and ``load_state_dict`` if the source has. The state is as of the batch in hand.

    Raises:
        TypeError: ``iterable`` is not iterable, or ``depth`` is not a whole number.
        ValueError: ``depth`` is less than 1, or ``framework`` is unknown.
        PlaceError: The place is unknown or unavailable.

    Example:
        >>> for images, labels in at.prefetch(loader, "cuda:0"):
        ...     train_one_step(images, labels)
    """
    if not (isinstance(iterable, Iterable | AsyncIterable) or hasattr(iterable, "__getitem__")):
        raise TypeError(f"prefetch takes a sync or async iterable of batches, not a {type(iterable).__name__}")
    place = place if is_jax_place(place) else usable_place(place)
    target, framework_there, _ = split_place(place, framework)
    requested_framework(framework_there, target)  # so that a wrong one is refused at the call
    kind = _KINDS[isinstance(iterable, Sized), has_state(iterable)]
    return kind(iterable, place, framework, whole_number("depth", depth, least=1, most=sys.maxsize))


class Batches:
    """Each loop over it is a new pass over the source, which ends when that loop lets go of its iterator.

    It has `len` and a state only if its source has, since callers look for those methods to know.
    """

    def __init__(self, source: Any, place: PlaceLike, framework: str | None, depth: int) -> None:
        self._source = source
        self._place = place
        self._framework = framework
        self._depth = depth
        self._bookmark = _Bookmark()

    def __iter__(self) -> Iterator[Any]:
        return self._new_pass()

    def __aiter__(self) -> AsyncIterator[Any]:
        return self._new_pass()

    def _new_pass(self) -> "_Pass":
        is_ahead = self._bookmark.position is not None
        if is_ahead and isinstance(self._source, Iterator) and has_state(self._source):
            self.load_state_dict(self.state_dict())  # an iterator goes on where the last loop left it
        return _Pass(Producer(self._source, self._place, self._framework), self._depth, self._bookmark)

    if TYPE_CHECKING:

        def __len__(self) -> int: ...
        def state_dict(self) -> Any: ...
        def load_state_dict(self, state: Any) -> None: ...


class _SizedBatches(Batches):
    def __len__(self) -> int:
        return len(self._source)


class _StatefulBatches(Batches):
    def state_dict(self) -> Any:
        """The source's state as it was just after the batch in hand, however far it has been read since."""
        position = self._bookmark.position
        if position is None:
            return self._source.state_dict()
        if isinstance(position.state, Exception):
            raise position.state
        return deepcopy(position.state)

    def load_state_dict(self, state: Any) -> None:
        """Give the source a state, from which the next loop starts."""
        for each in list(self._bookmark.passes):
            each.invalidate()
        for ended in stopping_passes(self._source):
            blocks_until(ended)
        self._source.load_state_dict(state)
        self._bookmark.position = None


class _SizedStatefulBatches(_SizedBatches, _StatefulBatches):
    pass


_KINDS = {  # by whether the source has a length, and a state
    (False, False): Batches,
    (True, False): _SizedBatches,
    (False, True): _StatefulBatches,
    (True, True): _SizedStatefulBatches,
}


class _Bookmark:
    """What the passes over one source share."""

    def __init__(self) -> None:
        self.position: Position | None = None  # None while the source has not been read ahead
        self.passes: weakref.WeakSet[_Pass] = weakref.WeakSet()  # that have begun


class _Pass:
    """Not a generator, since an async one that is left early is finalised late, or under trio not cleanly.

    A batch is given out only once it has arrived. A copy into new memory waits for the steps already queued on the
    consumer's stream, so a consumer that ran further ahead of its device would leave nothing to overlap.
    """

    def __init__(self, producer: Producer, depth: int, bookmark: _Bookmark) -> None:
        self._producer = producer
        self._bookmark = bookmark
        self._loader_in_hand = LoaderInHand()
        self._slots = deque([BatchSlot()])
        self._depth = depth
        self._started = self._is_invalid = False
        self._ask_ahead(depth)

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._begin(has_loop=False):
            arrived = self._slots[0].arrived
            blocks_until(arrived)
            if (batch := self._take(arrived)) is not _END:
                return batch
        raise StopIteration

    async def __anext__(self) -> Any:
        """A cancellation loses no batch."""
        if self._begin(has_loop=True):
            arrived = self._slots[0].arrived
            await until_done(arrived)
            if self._producer.is_on_loop and self._is_next(arrived) and self._slots[0].succeeded:
                self._ask_ahead(self._depth + 1)
                first, last = self._slots[0], self._slots[-1]
                await until_done(first.passed)
                for _ in range(_TICKS_FOR_THE_SOURCE):
                    if last.is_read or self._producer.is_exhausted:
                        break
                    await anyio.lowlevel.checkpoint()
            if (batch := self._take(arrived)) is not _END:
                return batch
        raise StopAsyncIteration

    def __del__(self) -> None:
        self._stop()

    def invalidate(self) -> None:
        self._is_invalid = bool(self._slots)
        self._stop()

    def _begin(self, *, has_loop: bool) -> bool:
        """False if the pass is over."""
        if self._is_invalid:
            raise RuntimeError("load_state_dict was called during this loop over prefetch; start a new loop after it")
        if self._slots:
            self._producer.follow_caller()
            if not self._started:
                self._started = True
                self._bookmark.passes.add(self)
                try:
                    self._producer.start(self._slots[0], has_loop=has_loop)
                except BaseException:
                    self._stop()  # or a second `next` would wait for a source that never ran
                    raise
        return bool(self._slots)

    def _ask_ahead(self, count: int) -> None:
        while len(self._slots) < count:
            self._slots.append(BatchSlot())
            self._slots[-2].following.set(self._slots[-1])

    def _is_next(self, arrived: Future[None]) -> bool:
        return bool(self._slots) and self._slots[0].arrived is arrived

    def _take(self, arrived: Future[None]) -> Any:
        if not self._is_next(arrived):
            raise RuntimeError("two consumers are waiting on one iterator of prefetch")
        slot, copy = self._slots[0], None
        if slot.succeeded:
            self._ask_ahead(self._depth + 1)
            self._slots.popleft()
            self._bookmark.position = slot.position
            self._loader_in_hand.show(slot.position and slot.position.marks)
        else:
            if slot.copy.error is None and slot.copy.result() is None:  # the source has ended, and is not ahead
                self._bookmark.position = None
            self._stop()
        try:
            copy = slot.copy.result()
            return _END if copy is None else copy.result()[0]
        finally:
            del slot, copy  # see `Future.result`

    def _stop(self) -> None:
        """From any thread, finalizers included, so it waits for nothing."""
        self._producer.stopped.set()
        self._loader_in_hand.show(None)
        while self._slots:
            self._slots.pop().abandon()
