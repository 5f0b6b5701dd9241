"""Limits that several readers share. docs/reference/formats.md lists them with those of single formats."""

import json
import threading
from collections.abc import Callable, Hashable
from typing import Any

from asynctensor._errors import FormatError, LimitError
from asynctensor._formats.table import MAX_HEADER_BYTES, ByteRanges

MAX_TENSORS = 250_000
EXPANSION_FREE_BYTES = 1 << 30
EXPANSION_RATIO = 256
MAX_PICKLE_STEPS = 8_000_000  # a PyTorch tensor takes about 42
_STORED_BYTES_PER_STEP = 8  # a chunk of PyTorch's DCP takes about 80 steps, and at least 1,500 bytes of its data file


class Budget:
    """What reading the headers of one source may cost, in all its files and archives together. Any thread may spend.

    It grows with the bytes that are stored, so a checkpoint of many ranks has room and a small bomb has none.
    """

    def __init__(self, name: str, stored_bytes: int = 0) -> None:
        self._name = name
        self._stored_bytes = stored_bytes
        self._files: set[Hashable] = set()
        self._header_bytes = 0
        self._steps = 0
        self._lock = threading.Lock()

    def add_file(self, identity: Hashable, size: int) -> None:
        """A file counts once, however many names it has."""
        with self._lock:
            if identity not in self._files:
                self._files.add(identity)
                self._stored_bytes += size

    def spend(self, *, header_bytes: int = 0, steps: int = 0) -> None:
        with self._lock:
            self._header_bytes += header_bytes
            self._steps += steps
        most_bytes = MAX_HEADER_BYTES + self._stored_bytes
        if self._header_bytes > most_bytes:
            raise LimitError(f"{self._name} has more than {most_bytes} bytes of headers in all, the limit for its size")
        most_steps = _steps_for(self._stored_bytes) + self._stored_bytes // _STORED_BYTES_PER_STEP
        if self._steps > most_steps:
            raise LimitError(f"the headers of {self._name} take more than {most_steps} steps, the limit for its size")


def budget_of(file: ByteRanges) -> Budget:
    """That of the source which the file is a part of, or a new one if it stands alone."""
    return getattr(file, "budget", None) or Budget(file.name, file.size)


def check_total_expansion(nbytes: int, stored: int, name: str) -> None:
    """`check_expansion` for all the parts of a source."""
    limit = EXPANSION_FREE_BYTES + EXPANSION_RATIO * stored
    if nbytes > limit:
        raise LimitError(f"{name} expands {stored} bytes to {nbytes}; the limit for that size is {limit}")


def check_tensor_count(count: int, file: ByteRanges) -> None:
    if count > MAX_TENSORS:
        raise LimitError(f"{file.name} has at least {count} tensors; the limit is {MAX_TENSORS}")


def check_expansion(nbytes: int, file: ByteRanges, what: str) -> None:
    """Compression, broadcast views and shared storage let a small file claim any amount of memory."""
    limit = EXPANSION_FREE_BYTES + EXPANSION_RATIO * file.size
    if nbytes > limit:
        raise LimitError(f"{what} expands a file of {file.size} bytes to {nbytes}; the limit for that size is {limit}")


def pickle_limit(file: ByteRanges) -> int:
    """The most steps, and values, in a file's pickles. It grows with the file, so that a small bomb fails soon."""
    return _steps_for(file.size)


def _steps_for(size: int) -> int:
    return min(MAX_PICKLE_STEPS, 1_000_000 + 16 * size)


def read_whole(file: ByteRanges, kind: str) -> bytes:
    """A file that is all header. `kind` is as in "a shard index"."""
    if file.size > MAX_HEADER_BYTES:
        raise LimitError(f"{file.name} has {file.size} bytes; the limit for {kind} is {MAX_HEADER_BYTES}")
    return file.read(0, file.size)


def parse_json(
    data: bytes | str,
    what: str,
    *,
    too_deep: str,
    invalid: str,
    only_utf8: bool = True,
    hook: Callable[[dict[str, Any]], object] | None = None,
) -> Any:
    """JSON from a file. A message is `what`, then `too_deep` or `invalid`, whose "{}" takes the parser's error."""
    try:
        return json.loads(data.decode() if only_utf8 and isinstance(data, bytes) else data, object_hook=hook)
    except RecursionError:
        raise LimitError(f"{what} {too_deep}") from None
    except ValueError as error:
        raise FormatError(f"{what} {invalid.format(error)}") from None


def quoted(text: str) -> str:
    """Text from a file, made short and printable for a message."""
    return repr(text) if len(text) <= 200 else f"{text[:200]!r}..."
