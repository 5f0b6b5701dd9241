"""Payloads that cannot be read in place, since they are deflated, stored as text or split, as one plain source."""

import bisect
import threading
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from asynctensor._formats.table import Piece
from asynctensor._runtime.future import Future
from asynctensor._runtime.tasks import call
from asynctensor._runtime.threads import unbounded
from asynctensor._stores.base import Source
from asynctensor._stores.file_object import BytesSource


class DecodeCache:
    """The last buffer decoded, which the next chunk or the next view of the same storage will want."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last: tuple[object, bytes] | None = None

    def decode(self, decoder: Callable[[Any], bytes], file: Source) -> bytes:
        with self._lock:
            last = self._last
            if last is None or last[0] is not decoder:
                self._last = last = None  # so that two are never held
                self._last = last = (decoder, decoder(file))
            return last[1]

    def clear(self) -> None:
        self._last = None


class JoinedPieces(Source):
    waits_on_peer = True  # for the thread that decodes
    window = 1  # in order, so that each piece is decoded once

    def __init__(self, file: Source, pieces: Sequence[Piece], cache: DecodeCache) -> None:
        self.name = file.name
        self.route = file.route
        self._file = file
        self._pieces = pieces
        self._cache = cache
        self._starts = list(accumulate((piece.nbytes for piece in pieces), initial=0))
        self.size = self._starts[-1]

    def read(self, offset: int, nbytes: int) -> bytes:
        raise NotImplementedError("a payload has no header")

    async def read_into(self, offset: int, views: Sequence[memoryview], halt: Future[None]) -> None:
        for view in views:
            while len(view):
                index = bisect.bisect_right(self._starts, offset) - 1
                piece = self._pieces[index]
                source = self._file
                if piece.decode is not None:
                    source = BytesSource(await call(unbounded, self._cache.decode, piece.decode, source), self.name)
                count = min(len(view), self._starts[index + 1] - offset)
                await source.read_into(piece.offset + offset - self._starts[index], [view[:count]], halt)
                offset = offset + count
                view = view[count:]
