"""Verified checksum blocks that a read wanted only a part of, kept for the other reads of the same open file."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from asynctensor._engine.pipeline import Pipeline
from asynctensor._runtime.fork import after_fork
from asynctensor._runtime.future import Future
from asynctensor._runtime.settings import MIB
from asynctensor._runtime.tasks import Coro, first_of
from asynctensor._stores.base import Source

Block: TypeAlias = npt.NDArray[np.uint8]

_MOST_BYTES = 64 * MIB  # for all open files together


def room_for_blocks(pipeline: Pipeline) -> int:
    return min(_MOST_BYTES, pipeline.job.settings.staging_bytes // 4)


class SharedBlock:
    """The first read that wants it fetches it, and the others wait."""

    def __init__(self) -> None:
        self._attempt: dict[None, Future[Block | None]] = {}  # a dict, for its atomic `setdefault`

    async def get(self, pipeline: Pipeline, fetch: Callable[[], Coro[Block]]) -> Block:
        ours = Future[Block | None]()
        while (attempt := self._attempt.setdefault(None, ours)) is not ours:
            await first_of(attempt, pipeline.halt)
            pipeline.check()
            if (found := attempt.result()) is not None:
                return found
        try:
            ours.set(block := await fetch())
        except BaseException:
            self._attempt.clear()
            ours.set(None)  # it may only have been cancelled, so whoever waits tries for themselves
            raise
        return block


class _SharedBlocks:
    """The least recently used go first. A read that holds one keeps it all the same."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[tuple[Source, int, int], SharedBlock] = OrderedDict()
        self._nbytes = 0

    def find(self, source: Source, start: int, end: int, room: int) -> SharedBlock:
        key = (source, start, end)
        new = SharedBlock()
        with self._lock:
            entry = self._entries.setdefault(key, new)
            self._entries.move_to_end(key)
            if entry is new:
                self._nbytes += end - start
            while self._nbytes > room:
                self._drop(next(iter(self._entries)))
            return entry

    def _drop(self, key: tuple[Source, int, int]) -> None:
        del self._entries[key]
        self._nbytes -= key[2] - key[1]

    def forget(self, sources: set[Source]) -> None:
        with self._lock:
            for key in [key for key in self._entries if key[0] in sources]:
                self._drop(key)


shared_blocks = _SharedBlocks()
after_fork(shared_blocks.reset)
