"""xxh3-64 over fixed blocks of a file's data. A chunk is whole blocks, so chunks hash side by side."""

from collections.abc import Callable, Iterable
from typing import Protocol

import xxhash

from asynctensor._runtime import tracing

DIGEST_BYTES = 8


class Hasher(Protocol):
    def update(self, views: Iterable[memoryview]) -> None:
        """Take the next bytes of the file."""


class Checks(Protocol):
    """What a read needs of the checksums of the bytes from `start` to `end`, whichever kind they are."""

    start: int
    end: int
    block_bytes: int  # a chunk is a whole number of these from `start`

    def cover(self, start: int, end: int) -> tuple[int, int]:
        """The range that must be read, so that this one can be verified."""

    def hasher(self, offset: int) -> Hasher:
        """For the chunk that begins there."""


class BlockHasher:
    """Takes bytes in order from the start of block `index`, and calls `finished(index, digest)` for each block."""

    def __init__(self, block_bytes: int, index: int, left: int, finished: Callable[[int, bytes], object]) -> None:
        self._block_bytes = block_bytes
        self._index = index
        self._left = left  # to the end of the data, where the last block may be short
        self._room = min(block_bytes, left)
        self._finished = finished
        self._state = xxhash.xxh3_64()

    def update(self, views: Iterable[memoryview]) -> None:
        began = tracing.now()
        left = self._left
        for view in views:
            while len(view):
                count = min(len(view), self._room)
                self._state.update(view[:count])  # the one-shot functions of xxhash 3 keep the GIL
                view = view[count:]
                self._room = self._room - count
                self._left = self._left - count
                if not self._room:
                    self._finished(self._index, self._state.digest())
                    self._state.reset()
                    self._index += 1
                    self._room = min(self._block_bytes, self._left)
        tracing.record("hash", began, bytes=left - self._left)


class Digests:
    """The digests of the bytes from `start` to `end`. `damaged(start, end)` is told of each block that differs."""

    def __init__(
        self,
        start: int,
        end: int,
        block_bytes: int,
        known: bytes | None = None,
        damaged: Callable[[int, int], object] | None = None,
    ) -> None:
        self.start = start
        self.end = end
        self.block_bytes = block_bytes
        self.values = bytearray(-(-(end - start) // block_bytes) * DIGEST_BYTES if known is None else known)
        self._damaged = damaged

    def hasher(self, offset: int) -> BlockHasher:
        finished = self._store if self._damaged is None else self._compare
        return BlockHasher(self.block_bytes, (offset - self.start) // self.block_bytes, self.end - offset, finished)

    def cover(self, start: int, end: int) -> tuple[int, int]:
        """The whole blocks that hold this range."""
        first, last = start - (start - self.start) % self.block_bytes, end + (self.start - end) % self.block_bytes
        return first, min(last, self.end)

    def _store(self, index: int, digest: bytes) -> None:
        self.values[index * DIGEST_BYTES : (index + 1) * DIGEST_BYTES] = digest

    def _compare(self, index: int, digest: bytes) -> None:
        if self._damaged is not None and self.values[index * DIGEST_BYTES : (index + 1) * DIGEST_BYTES] != digest:
            start = self.start + index * self.block_bytes
            self._damaged(start, min(start + self.block_bytes, self.end))
