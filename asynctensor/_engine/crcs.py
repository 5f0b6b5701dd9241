"""CRC-32s of spans of a file, computed from pieces that are read or written side by side.

Only code for zip archives imports this module, and with it zlib-ng, which is many times faster at this than zlib.
"""

import bisect
import threading
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

from zlib_ng.zlib_ng import crc32, crc32_combine

from asynctensor._runtime import tracing
from asynctensor._runtime.settings import KIB

_KEEPS_THE_GIL = 5 * KIB  # zlib-ng lets it go for more, and taking it back from a busy thread can cost 5 ms
_SHORT = 128 * KIB


class FilePiece:
    """Views that follow each other in a file."""

    def __init__(self, offset: int, views: Sequence[memoryview]) -> None:
        self._views = views
        self.start = offset
        *self._offsets, self.end = accumulate(map(len, views), initial=offset)

    def between(self, low: int, high: int) -> list[memoryview]:
        rows = range(bisect.bisect_right(self._offsets, low) - 1, bisect.bisect_left(self._offsets, high))
        return [self._views[row][max(0, low - self._offsets[row]) : high - self._offsets[row]] for row in rows]

    def crc_between(self, low: int, high: int) -> int:
        crc = 0
        for view in self.between(low, high):
            step = _KEEPS_THE_GIL if len(view) <= _SHORT else len(view)
            for start in range(0, len(view), step):
                crc = crc32(view[start : start + step], crc)
        return crc


class SpanCrcs:
    """Span `i` is the `sizes[i]` bytes from `starts[i]`. They are in order, and each byte is to be given once."""

    def __init__(self, starts: Sequence[int], sizes: Sequence[int]) -> None:
        self._starts = starts
        self._sizes = sizes
        self._lock = threading.Lock()
        self._parts: dict[int, list[tuple[int, int, int]]] = {}  # of unfinished spans: an offset, a length and a CRC
        self._given: dict[int, int] = {}  # their bytes so far

    def near(self, piece: FilePiece) -> range:
        """The spans that start in the piece, and the one before them."""
        first = max(0, bisect.bisect_right(self._starts, piece.start) - 1)
        return range(first, bisect.bisect_left(self._starts, piece.end))

    def add(self, span: int, piece: FilePiece) -> int | None:
        """Take the bytes of the span that the piece has. Gives its CRC if those were the last."""
        size = self._sizes[span]
        low = max(self._starts[span], piece.start)
        high = min(self._starts[span] + size, piece.end)
        if high <= low:
            return None
        crc = piece.crc_between(low, high)
        if high - low == size:
            return crc
        with self._lock:
            self._parts.setdefault(span, []).append((low, high - low, crc))
            self._given[span] = self._given.get(span, 0) + high - low
            if self._given[span] < size:
                return None
        whole = 0
        for _, length, part in sorted(self._parts.pop(span)):
            whole = crc32_combine(whole, part, length)
        return whole


class CrcChecks:
    """The `Checks` of some entries of a zip archive. `finished(span, crc)` is told of each that has been read."""

    block_bytes = 1  # a chunk may end anywhere

    def __init__(self, starts: Sequence[int], sizes: Sequence[int], finished: Callable[[int, int], object]) -> None:
        self._starts = starts
        self._sizes = sizes
        self._crcs = SpanCrcs(starts, sizes)
        self._finished = finished
        self.start = starts[0]
        self.end = starts[-1] + sizes[-1]

    def cover(self, start: int, end: int) -> tuple[int, int]:
        first = bisect.bisect_right(self._starts, start) - 1
        if first >= 0 and start < self._starts[first] + self._sizes[first]:
            start = self._starts[first]
        last = bisect.bisect_left(self._starts, end) - 1
        if last >= 0:
            end = max(end, self._starts[last] + self._sizes[last])
        return start, end

    def hasher(self, offset: int) -> "_Hasher":
        return _Hasher(self._crcs, offset, self._finished)


class _Hasher:
    def __init__(self, crcs: SpanCrcs, offset: int, finished: Callable[[int, int], object]) -> None:
        self._crcs = crcs
        self._offset = offset
        self._finished = finished

    def update(self, views: Iterable[memoryview]) -> None:
        began = tracing.now()
        piece = FilePiece(self._offset, list(views))
        self._offset = piece.end
        for span in self._crcs.near(piece):
            crc = self._crcs.add(span, piece)
            if crc is not None:
                self._finished(span, crc)
        tracing.record("hash", began, bytes=piece.end - piece.start)
