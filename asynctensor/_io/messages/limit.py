"""`max_bytes`: how large a message may be."""

from asynctensor._errors import LimitError, MismatchError
from asynctensor._formats.safetensors import reader as safetensors
from asynctensor._formats.table import MAX_HEADER_BYTES
from asynctensor._runtime.arguments import byte_count
from asynctensor._runtime.settings import KIB, MIB
from asynctensor._stores.base import Source

DEFAULT_MAX_BYTES = 1 << 30
_HEADER_ALLOWANCE = MIB  # beyond `max_bytes`, which counts the tensors


class OverMaxBytes(LimitError):
    """The message may be well formed, but it is larger than the caller allows."""


class TooLargeForOut(OverMaxBytes, MismatchError):
    """The limit was the size of `out`, so the message is over the limit and does not fit."""


class Limit:
    def __init__(self, max_bytes: int | str | None) -> None:
        self._given = max_bytes is not None
        self._bytes = DEFAULT_MAX_BYTES if max_bytes is None else byte_count("max_bytes", max_bytes, least=0)
        self._file_bytes: int | None = None
        self._is_size_of_out = False

    def note_file_size(self, nbytes: int) -> None:
        """For a source that has `nbytes` left in all."""
        self._file_bytes = nbytes
        if not self._given and not self._is_size_of_out:
            self._bytes = nbytes

    def fit_to(self, out_bytes: int) -> None:
        self._bytes = out_bytes
        self._is_size_of_out = True

    def _longest_header(self, known_tensors: int) -> int:
        return self._bytes + _HEADER_ALLOWANCE + known_tensors * KIB

    def check_header(self, length: int, known_tensors: int, what: str) -> None:
        if length > (most := self._longest_header(known_tensors)):
            raise OverMaxBytes(f"{what} announces a header of {length} bytes, and max_bytes allows {most}")

    def check_message(self, nbytes: int, known_tensors: int, what: str) -> None:
        header_bytes = min(self._longest_header(known_tensors), MAX_HEADER_BYTES)
        if nbytes > safetensors.PREFIX_BYTES + header_bytes + self._bytes:
            bound = "out has room for" if self._is_size_of_out else "max_bytes is"
            raise OverMaxBytes(f"{what} has {nbytes} bytes, and {bound} {self._bytes}")

    def check_whole(self, source: Source) -> None:
        if self._file_bytes is not None and source.size > self._file_bytes:
            raise source.cut_short(self._file_bytes, source.size)

    def check_data(self, nbytes: int, what: str) -> None:
        if nbytes > self._bytes and self._is_size_of_out:
            raise TooLargeForOut(f"{what} announces {nbytes} bytes of tensors, and out has room for {self._bytes}")
        if nbytes > self._bytes:
            raise OverMaxBytes(f"{what} announces {nbytes} bytes of tensors, and max_bytes is {self._bytes}")
