"""The exceptions that asynctensor raises itself. Faults of the system stay ``OSError``."""

from collections.abc import Iterable


class AsyncTensorError(Exception):
    """The base of the library's errors."""


class SourceChanged(AsyncTensorError):
    """A source was changed or moved while it was being read, so the transfer did not deliver it."""


class DeviceError(AsyncTensorError):
    """A device failed, or ran out of memory."""


class TransferCancelled(AsyncTensorError):
    """The transfer was cancelled before it finished."""


class FormatError(AsyncTensorError, ValueError):
    """The bytes are not a file that can be read exactly, or the format cannot hold the data."""


class ChecksumError(FormatError):
    """The bytes differ from those that were written."""


class LimitError(FormatError):
    """A header, rank, nesting depth or message is larger than its limit."""


class NewerFormat(FormatError):
    """The bytes are sound, but a newer release wrote them. Upgrade to read them."""


class NoCheckpoint(AsyncTensorError, FileNotFoundError):
    """The root has no committed step, or not the one that was asked for."""


class MismatchError(AsyncTensorError, ValueError):
    """The source does not fit ``out``, or lacks a name that was asked for.

    Attributes:
        missing: The names that were wanted but have no source.
        unexpected: The names that the source has but ``out`` lacks.
    """

    def __init__(self, message: str, missing: Iterable[str] = (), unexpected: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.missing = list(missing)
        self.unexpected = list(unexpected)


class PlaceError(AsyncTensorError, ValueError):
    """The place is unknown, is unavailable on this machine, or does not suit the call."""
