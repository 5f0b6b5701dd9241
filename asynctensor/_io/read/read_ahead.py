"""Give a file's tensors one by one, while the next few are being read. `__anext__` runs on the caller's loop."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, final

from asynctensor._engine.regions import split_rows
from asynctensor._runtime.settings import MIB
from asynctensor._runtime.transfer import Transfer, job_of

# Small tensors are read together, since each read fetches whole checksum blocks.
_BATCH_BYTES = 16 * MIB
_BATCH_TENSORS = 1024
_BATCHES_AHEAD = 2


@final
class ReadAhead:
    """An iterator and an async iterator of ``(name, array)``. ``TensorFile.stream`` makes these.

    Tasks or threads that share it get each item once.
    """

    def __init__(
        self,
        names: Sequence[str],
        sizes: Sequence[int],
        tied: Mapping[int, str],
        read: Callable[[range], Transfer[dict[str, Any]]],
        check_open: Callable[[], None],
    ) -> None:
        # `read` takes positions in `names`. It leaves out those that are `tied`, which get an earlier name's array.
        self._reading: deque[tuple[range, Transfer[dict[str, Any]]]] = deque()
        self._ready: deque[tuple[str, Any]] = deque()
        self._lock = threading.Lock()  # never held across a wait
        self._batches = deque(_batches(sizes))
        self._names = names
        self._tied = tied
        self._last_use = {first: position for position, first in sorted(tied.items())}
        self._held: dict[str, Any] = {}  # the arrays that later names will get too
        self._read = read
        self._check_open = check_open

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> tuple[str, Any]:
        while isinstance(found := self._take(), Transfer):
            self._accept(found, found.result())
        if found is None:
            raise StopIteration
        return found

    async def __anext__(self) -> tuple[str, Any]:
        while isinstance(found := self._take(), Transfer):
            # Shielded, so that a wait that times out can be tried again. No memory of the caller's is involved.
            self._accept(found, await found.shielded())
        if found is None:
            raise StopAsyncIteration
        return found

    def _take(self) -> tuple[str, Any] | Transfer[dict[str, Any]] | None:
        """The next item, or else the batch to wait for, or None at the end."""
        with self._lock:
            if self._ready:
                return self._ready.popleft()
            self._fill()
            return self._reading[0][1] if self._reading else None

    def _accept(self, transfer: Transfer[dict[str, Any]], batch: dict[str, Any]) -> None:
        with self._lock:
            if self._reading and self._reading[0][1] is transfer:  # another waiter may have been first
                positions, _ = self._reading.popleft()
                self._ready.extend(self._with_tied(positions, batch) if self._tied else batch.items())
                self._fill()

    def _with_tied(self, positions: range, batch: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        for position in positions:
            name = self._names[position]
            first = self._tied.get(position)
            if first is None:
                array = batch[name]
                if name in self._last_use:
                    self._held[name] = array
            elif position == self._last_use[first]:
                array = self._held.pop(first)
            else:
                array = self._held[first]
            yield name, array

    def _fill(self) -> None:
        self._check_open()
        while len(self._reading) < _BATCHES_AHEAD and self._batches:
            positions = self._batches[0]
            self._reading.append((positions, self._read(positions)))
            self._batches.popleft()

    def __del__(self) -> None:
        for _, transfer in self._reading:
            job_of(transfer).cancel_later()


def _batches(sizes: Sequence[int]) -> Iterator[range]:
    for rows in split_rows(sizes, _BATCH_BYTES):
        for first in rows[::_BATCH_TENSORS]:
            yield range(first, min(first + _BATCH_TENSORS, rows[-1] + 1))
