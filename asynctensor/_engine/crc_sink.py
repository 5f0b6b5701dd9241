"""CRC-32s that a file holds after the data that they cover, computed while its pieces are written side by side.

Each span of data is followed by a blank for its CRC. The piece that holds a blank fills it in if the CRC is known by
then, which it is for a span within that piece. Otherwise the blank is left out, and written after the last piece.
"""

from collections.abc import Sequence
from typing import Any

from asynctensor._devices.memory import MEMORY, address_of_buffer
from asynctensor._engine.crcs import FilePiece, SpanCrcs
from asynctensor._engine.write_file import Trailer
from asynctensor._runtime import tracing
from asynctensor._runtime.future import Future
from asynctensor._runtime.tasks import first_of
from asynctensor._stores.base import Halted, Sink

_CRC_BYTES = 4


class CrcSink:
    """Stands for `sink`, and fills in the CRCs on their way to it."""

    def __init__(self, sink: Sink, trailer: Trailer) -> None:
        self._sink = sink
        self._trailer = trailer
        self._spans = SpanCrcs(trailer.starts, trailer.sizes)
        self.crcs = [0] * len(trailer.starts)
        self._known: dict[int, Future[None]] = {}  # for the spans that reach, with their CRC, over several pieces
        self._held_back: list[tuple[int, int, slice]] = []  # an offset, a span, and the bytes of its CRC

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sink, name)

    async def write(self, offset: int, views: Sequence[memoryview], halt: Future[None]) -> None:
        piece = FilePiece(offset, views)
        for at, span, part in self._hash(piece):
            known = self._when_known(span)
            if self._sink.waits_on_peer:  # the earlier pieces go first in any case, and this one holds no lease
                await first_of(known, halt)
                if not known.done():
                    raise Halted
            if known.done():
                _fill(piece, at, self._field(span)[part])
                continue
            # To wait with a lease could starve the very piece that is awaited.
            self._held_back.append((at, span, part))
            if offset < at:
                await self._sink.write(offset, piece.between(offset, at), halt)
            offset = at + part.stop - part.start
        if offset < piece.end:
            await self._sink.write(offset, piece.between(offset, piece.end), halt)

    async def write_held_back(self, halt: Future[None]) -> None:
        """After the last piece."""
        for at, span, part in self._held_back:
            await self._sink.write(at, [memoryview(self._field(span)[part])], halt)

    def _hash(self, piece: FilePiece) -> list[tuple[int, int, slice]]:
        """Fill in the CRCs that depend on this piece alone. Gives its other blanks, as in `_held_back`."""
        trailer = self._trailer
        began = tracing.now()
        blanks = []
        for span in self._spans.near(piece):
            if not trailer.sizes[span]:
                continue
            crc = self._spans.add(span, piece)
            if crc is not None:
                self.crcs[span] = crc
            field = trailer.starts[span] + trailer.sizes[span] + trailer.gap
            if piece.start <= trailer.starts[span] and field + _CRC_BYTES <= piece.end:
                _fill(piece, field, self._field(span))
                continue
            if crc is not None:
                self._when_known(span).set(None)
            low = max(field, piece.start)
            high = min(field + _CRC_BYTES, piece.end)
            if low < high:
                blanks.append((low, span, slice(low - field, high - field)))
        tracing.record("hash", began, bytes=piece.end - piece.start)
        return blanks

    def _field(self, span: int) -> bytes:
        return self.crcs[span].to_bytes(_CRC_BYTES, "little")

    def _when_known(self, span: int) -> Future[None]:
        return self._known.setdefault(span, Future())


def _fill(piece: FilePiece, offset: int, data: bytes) -> None:
    """Write into a blank, which lies in one view of memory that is this save's own."""
    (view,) = piece.between(offset, offset + len(data))
    if view.readonly:
        # A peer's piece is gathered into new `bytes`, which nobody has seen yet. A bytearray would cost it a copy.
        address = address_of_buffer(view)
        view = MEMORY[address : address + len(data)]
    view[:] = data
