"""Walk through a file's headers with few reads, stepping over its payloads."""

from dataclasses import dataclass

from asynctensor._errors import FormatError, LimitError
from asynctensor._formats.table import MAX_HEADER_BYTES, ByteRanges

# The sizes are arbitrary. Read-ahead doubles while headers lie close together, and starts again after a jump.
_MIN_READ_AHEAD = 1 << 10
_MAX_READ_AHEAD = 1 << 20
_JUMP_BYTES = 16 << 10


@dataclass(frozen=True, slots=True)
class MemoryRanges:
    """Bytes in memory, as a file."""

    name: str
    data: bytes

    @property
    def size(self) -> int:
        return len(self.data)

    def read(self, offset: int, nbytes: int) -> bytes:
        return self.data[offset : offset + nbytes]


class Cursor:
    """A position in the part of `file` from `start` to `end`. Each `part` argument names bytes for messages."""

    def __init__(self, file: ByteRanges, start: int = 0, end: int | None = None, limit: int = MAX_HEADER_BYTES) -> None:
        self.file = file
        self.position = start
        self.end = file.size if end is None else end
        self._buffer = b""
        self._buffer_start = self._buffer_end = start
        self._read_ahead = _MIN_READ_AHEAD
        self._limit = limit
        self._allowance = limit

    @property
    def remaining(self) -> int:
        return self.end - self.position

    def take(self, nbytes: int, part: str) -> bytes:
        start = self.position
        self._allowance -= nbytes
        if start + nbytes > self._buffer_end or self._allowance < 0:
            self._require(nbytes, part)
            self._check_allowance()
            self._fill(nbytes)
        self.position = start + nbytes
        start -= self._buffer_start
        return self._buffer[start : start + nbytes]

    def peek(self, nbytes: int) -> bytes:
        """The next `nbytes`, or fewer at the end."""
        nbytes = min(nbytes, self.remaining)
        if self.position + nbytes > self._buffer_end:
            self._fill(nbytes)
        start = self.position - self._buffer_start
        return self._buffer[start : start + nbytes]

    def skip(self, nbytes: int, part: str) -> int:
        """Step over a payload, and give its offset."""
        self._require(nbytes, part)
        self.position += nbytes
        return self.position - nbytes

    def take_skipped(self, offset: int, nbytes: int) -> bytes:
        """Bytes that were stepped over, but have turned out to belong to the header."""
        self._allowance -= nbytes
        self._check_allowance()
        if self._buffer_start <= offset and offset + nbytes <= self._buffer_end:
            start = offset - self._buffer_start
            return self._buffer[start : start + nbytes]
        return self.file.read(offset, nbytes)

    def _require(self, nbytes: int, part: str) -> None:
        if nbytes > self.remaining:
            raise FormatError(
                f"{self.file.name}: {part} ends at byte {self.position + nbytes}, but the data ends at byte "
                f"{self.end}; the file may be truncated"
            )

    def _check_allowance(self) -> None:
        if self._allowance < 0:
            raise LimitError(
                f"{self.file.name} has at least {self._limit - self._allowance} bytes of headers; "
                f"the limit is {self._limit}"
            )

    def _fill(self, nbytes: int) -> None:
        if self.position - self._buffer_end > _JUMP_BYTES:
            self._read_ahead = _MIN_READ_AHEAD
        kept = self._buffer[self.position - self._buffer_start :]
        start = self.position + len(kept)
        stop = min(self.end, max(self.position + nbytes, start + self._read_ahead))
        self._buffer = kept + self.file.read(start, stop - start) if stop > start else kept
        self._buffer_start = self.position
        self._buffer_end = stop
        self._read_ahead = min(2 * self._read_ahead, _MAX_READ_AHEAD)
