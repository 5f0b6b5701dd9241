"""Transfers that share memory or a path, where one of them writes, take effect in call order.

A job *claims* what it will read and write as it is launched. Claims on the same footprint, or on the same path, stand
in one queue of readers and one of writers. A newcomer looks up the queues that it conflicts with and waits for their
present ends, so its cost does not depend on how many jobs stand in them. Readers of memory leave when their source is
released, and all others when they end.

Finding the footprints that overlap a new one is a scan while there are few. Beyond that they are filed in a grid by
the size and the address of each of their ranges, which makes thousands of block copies in one pool cheap. The grid
only proposes candidates: `Footprint.overlaps` decides, and it is exact.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from asynctensor._engine.footprint import NOTHING, Footprint, Span
from asynctensor._runtime.fork import after_fork, keep_forever
from asynctensor._runtime.future import Future
from asynctensor._runtime.job import Job
from asynctensor._runtime.serial import SerialQueue, Turn

T = TypeVar("T")

_MOST_SCANNED = 8  # footprints; filing one costs more than comparing it with a few
_MOST_RANGES_FILED = 1024  # a larger footprint is a whole model, of which few are in flight


class PathUse(NamedTuple):
    """`key` is equal for all names of a file, and a folder's is a prefix of those of its files."""

    key: str
    writes: bool
    is_local: bool = False
    patience: float = math.inf  # see `Job.patience`


class _Grid(Generic[T]):
    """Items by range. One shorter than 2**level is filed under `start >> level`, and reaches the next cell at most."""

    def __init__(self) -> None:
        self.levels: dict[int, dict[int, set[T]]] = {}

    def add(self, start: int, end: int, item: T) -> None:
        level = (end - start).bit_length()
        self.levels.setdefault(level, {}).setdefault(start >> level, set()).add(item)

    def discard(self, start: int, end: int, item: T) -> None:
        level = (end - start).bit_length()
        cells = self.levels.get(level, {})
        cells.get(start >> level, set()).discard(item)
        if not cells.get(start >> level):
            cells.pop(start >> level, None)
        if not cells:
            self.levels.pop(level, None)

    def near(self, start: int, end: int) -> set[T]:
        found: set[T] = set()
        for level, cells in self.levels.items():
            near = range((start >> level) - 1, (end >> level) + 1)
            for cell in near if len(near) < len(cells) else filter(near.__contains__, cells):
                found.update(cells.get(cell, ()))
        return found


class _Index:
    """Footprints by where they lie.

    The columns of a matrix, and the blocks of a pool of many layers, each span nearly all of it. So those with one
    period and about one span form a family, in which they are filed by their offset within the period.
    """

    def __init__(self) -> None:
        self._ranges: _Grid[Footprint] = _Grid()
        self._spans: _Grid[_Family] = _Grid()
        self._families: dict[_Family, _Grid[Footprint]] = {}

    def add(self, footprint: Footprint) -> None:
        for span in footprint.spans():
            if span.period:
                family = _family_of(span)
                self._families.setdefault(family, _Grid()).add(*span.within(span.period), footprint)
                self._spans.add(family.start, family.end, family)
            else:
                self._ranges.add(span.start, span.end, footprint)

    def discard(self, footprint: Footprint) -> None:
        for span in footprint.spans():
            if not span.period:
                self._ranges.discard(span.start, span.end, footprint)
            elif (members := self._families.get(family := _family_of(span))) is not None:
                members.discard(*span.within(span.period), footprint)
                if not members.levels:
                    del self._families[family]
                    self._spans.discard(family.start, family.end, family)

    def near(self, footprint: Footprint) -> set[Footprint]:
        found: set[Footprint] = set()
        if not (self._ranges.levels or self._families):
            return found
        for span in footprint.spans():
            found |= self._ranges.near(span.start, span.end)
            for family in self._spans.near(span.start, span.end):
                low, high = span.within(family.period)
                for shift in (-family.period, 0, family.period):  # either may wrap around
                    found |= self._families[family].near(low + shift, high + shift)
        return found


class _Family(NamedTuple):
    start: int
    end: int
    period: int


def _family_of(span: Span) -> _Family:
    level = (span.end - span.start).bit_length()
    start = span.start >> level << level
    return _Family(start, start + (2 << level) - 1, span.period)


class _MemoryClaims:
    """The readers of memory, or its writers."""

    def __init__(self) -> None:
        self.queues: dict[Footprint, SerialQueue] = {}
        self._scanned: set[Footprint] = set()
        self._index = _Index()

    def overlapping(self, footprint: Footprint) -> list[SerialQueue]:
        return [self.queues[each] for each in self.claims_on(footprint)]

    def claims_on(self, footprint: Footprint) -> list[Footprint]:
        if not (footprint and self.queues):
            return []
        candidates = self._scanned | self._index.near(footprint)
        return [each for each in candidates if each in self.queues and each.overlaps(footprint)]

    def join(self, job: Job[Any], footprint: Footprint, at_exit: Callable[[Callable[[], None]], object]) -> None:
        turn = Turn(self.queues.get(footprint) or SerialQueue(), job)
        at_exit(partial(self._leave, footprint, turn))
        if turn.job is None:
            return
        if footprint not in self.queues:
            if len(self._scanned) < _MOST_SCANNED or len(footprint) > _MOST_RANGES_FILED:
                self._scanned.add(footprint)
            else:
                self._index.add(footprint)
            self.queues[footprint] = turn.queue
        turn.join()

    def _leave(self, footprint: Footprint, turn: Turn) -> None:
        turn.leave()
        with SerialQueue.lock:
            turn.job = None
            if self.queues.get(footprint, turn.queue).last is not None:
                return
            self.queues.pop(footprint, None)
            if footprint in self._scanned:
                self._scanned.remove(footprint)
            else:
                self._index.discard(footprint)


class _PathClaims:
    """A claim also stands in a queue of each folder above it, for whoever claims that folder."""

    def __init__(self) -> None:
        self._queues: dict[tuple[str, bool, bool], SerialQueue] = {}  # by path, "is below it" and "writes"

    def claim(self, job: Job[Any], use: PathUse) -> None:
        path = use.key.rstrip("/")
        above = [path[:position] for position, char in enumerate(path) if char == "/"]
        for key in [(path, True), (path, False), *((folder, False) for folder in above)]:
            for writes in (True, False) if use.writes else (True,):
                if (queue := self._queues.get((*key, writes))) is not None:
                    queue.hold_back(job)
        keys = [(path, False, use.writes), *((folder, True, use.writes) for folder in above)]
        turns = {key: Turn(self._queues.setdefault(key, SerialQueue()), job) for key in keys}
        job.on_end(partial(self._leave, turns))
        for turn in turns.values():
            turn.join()

    def _leave(self, turns: dict[tuple[str, bool, bool], Turn]) -> None:
        for turn in turns.values():
            turn.leave()
        with SerialQueue.lock:
            for key, turn in turns.items():
                if self._queues.get(key, turn.queue).last is None:
                    self._queues.pop(key, None)


_readers, _writers, _paths = _MemoryClaims(), _MemoryClaims(), _PathClaims()


def is_memory_claimed() -> bool:
    return bool(_readers.queues or _writers.queues)


def is_free(reads: Footprint, writes: Footprint = NOTHING) -> bool:
    """Whether no running job conflicts with using this memory now."""
    with SerialQueue.lock:
        return not (_writers.overlapping(reads) or _writers.overlapping(writes) or _readers.overlapping(writes))


class Writer(NamedTuple):
    """Memory that jobs are still to write. `written` is set as the last one's `Job.written` is."""

    footprint: Footprint
    written: Future[list[Any]]


def has_writers() -> bool:
    return bool(_writers.queues)


def writers_of(footprint: Footprint) -> list[Writer]:
    writers = []
    with SerialQueue.lock:
        for claimed in _writers.claims_on(footprint):
            turn = _writers.queues[claimed].last
            if turn is not None and isinstance(job := turn.job, Job):
                writers.append(writer := Writer(claimed, Future()))
                turn.signals.append(left := Future[None]())  # for a job that is cancelled before it runs
                left.add_callback(partial(writer.written.set, []))
                job.written.add_callback(partial(_pass_on, job.written, writer.written))
    return writers


def _pass_on(done: Future[T], other: Future[T]) -> None:
    other.set(done.result())


def claim(job: Job[Any], reads: Footprint, writes: Footprint, path: PathUse | None) -> None:
    """Put `job` behind the jobs that it conflicts with, and later ones behind it. Only `launch` calls this."""
    with SerialQueue.lock:
        for queue in (*_writers.overlapping(reads), *_writers.overlapping(writes), *_readers.overlapping(writes)):
            queue.hold_back(job)
        if reads:
            _readers.join(job, reads, job.on_release)
        if writes:
            _writers.join(job, writes, job.on_end)
        if path is not None:
            _paths.claim(job, path)


def claim_results(job: Job[Any], results: Footprint) -> None:
    """For new memory that the caller is given before `job` has finished filling it."""
    if results:
        with SerialQueue.lock:
            _writers.join(job, results, job.outcome.add_callback)


@after_fork
def _discard_claims() -> None:
    global _readers, _writers, _paths
    keep_forever((_readers, _writers, _paths))
    _readers = _MemoryClaims()
    _writers = _MemoryClaims()
    _paths = _PathClaims()
