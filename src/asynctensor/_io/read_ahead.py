"""Give a file's tensors one by one, while the next few are being read."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, final

from asynctensor._runtime.settings import MIB
from asynctensor._runtime.transfer import Transfer

# Small tensors are read together, since each read fetches whole checksum blocks.
_BATCH_BYTES = 16 * MIB
_BATCH_TENSORS = 1024
_BATCHES_AHEAD = 2


@final
class ReadAhead:
    """An iterator and an async iterator of ``(name, array)``."""

    def __init__(
        self, sizes: Sequence[int], read: Callable[[range], Transfer[dict[str, Any]]], check_open: Callable[[], None]
    ) -> None:
        self._reading: deque[Transfer[dict[str, Any]]] = deque()
        self._ready: deque[tuple[str, Any]] = deque()
        self._batches = _batches(sizes)
        self._read, self._check_open = read, check_open

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> tuple[str, Any]:
        if not self._ready:
            if not self._fill():
                raise StopIteration
            self._accept(self._reading[0].result())
        return self._ready.popleft()

    async def __anext__(self) -> tuple[str, Any]:
        if not self._ready:
            if not self._fill():
                raise StopAsyncIteration
            # Shielded, so that a wait that times out can be tried again. No memory of the caller's is involved.
            self._accept(await self._reading[0].shielded())
        return self._ready.popleft()

    def _fill(self) -> bool:
        self._check_open()
        while len(self._reading) < _BATCHES_AHEAD and (rows := next(self._batches, None)):
            self._reading.append(self._read(rows))
        return bool(self._reading)

    def _accept(self, batch: dict[str, Any]) -> None:
        self._reading.popleft()
        self._ready.extend(batch.items())
        self._fill()

    def __del__(self) -> None:
        for transfer in self._reading:
            transfer._job.cancel_later()


def _batches(sizes: Sequence[int]) -> Iterator[range]:
    first = used = 0
    for row, size in enumerate(sizes):
        if row > first and (used + size > _BATCH_BYTES or row - first == _BATCH_TENSORS):
            yield range(first, row)
            first, used = row, 0
        used += size
    if sizes:
        yield range(first, len(sizes))
