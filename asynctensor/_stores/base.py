"""What the engine needs of a store. docs/internals/extending.md shows how to add one.

The `async` methods are our own coroutines (see `_runtime/tasks.py`), not an event loop's, and run on the worker
threads. The other methods may block, and are called on `pool`.
"""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, Self, TypeVar

from asynctensor._errors import FormatError, LimitError
from asynctensor._runtime.future import Future
from asynctensor._runtime.settings import PAGE
from asynctensor._runtime.threads import ThreadPool, filesystem

T = TypeVar("T")

_READ_ATTEMPTS = 20  # arbitrary
# `Job.patience` with an object store or another process's lock, neither of which waits for a step. Arbitrary.
SERVER_PATIENCE = 10.0


class Halted(Exception):
    """A chunk gave up waiting, because its transfer was cancelled or had failed."""


class Replaced(FormatError):
    """A file is no longer the version that was opened. Not public: callers catch `FormatError`."""


class Vanished(Replaced):
    """An open file was replaced or removed by another machine, and a network filesystem does not keep it for us."""


def read_again_if_replaced(read: Callable[..., T], *arguments: object) -> T:
    """Call `read`, and again if a writer replaces its file meanwhile, which ends its reads in a bucket or on NFS."""
    for _ in range(_READ_ATTEMPTS - 1):
        with suppress(Replaced):
            return read(*arguments)
    return read(*arguments)


class Endpoint:
    name: str  # for messages and traces, so without secrets
    route = "file"  # its name in `statistics().routes`
    pool: ThreadPool = filesystem
    waits_on_peer = False  # then it gets private buffers, never the staging pool's
    patience = math.inf  # see `Job.patience`
    keeps_buffers = False  # it may touch a buffer after its call has ended, so it never gets the caller's memory
    direct = False  # it goes around the page cache, if address and offset agree modulo a page
    is_cold = False  # whether its reads wait for a disk, and so need a deep queue
    piece_bytes: int | None = None  # how much to move per call, where the usual chunk does not suit
    window: int | None = None  # how many calls to keep in flight, likewise


class Source(Endpoint, ABC):
    size: int
    version: object = None  # it differs once the file has been changed or replaced
    smallest_gap: float = PAGE  # an unwanted range shorter than this is cheaper to read than to skip

    @abstractmethod
    def read(self, offset: int, nbytes: int) -> bytes:
        """Exactly these bytes, for headers."""

    @abstractmethod
    async def read_into(self, offset: int, views: Sequence[memoryview], halt: Future[None]) -> None:
        """Fill `views`, one after another. Raise Halted rather than wait for a peer once `halt` is done."""

    def expect(self, nbytes: int, on_host: int) -> None:
        """Learn that a job will read `nbytes` in all, of this source and others, and keep `on_host` of them."""

    async def fetch(self, offset: int, nbytes: int) -> None:
        """Wait, without holding a lane, until `read_into` will find this range at hand."""

    def prefers_direct(self, offset: int, nbytes: int) -> bool:
        return False

    async def read_direct(self, offset: int, views: Sequence[memoryview], needed: int) -> None:
        """Read at least `needed` bytes around the page cache. `offset` and `views` are whole pages."""
        raise NotImplementedError

    def drop_cached_copy(self) -> bool:
        """For a file that has proved damaged. True if it was only a copy, which the next open will fetch again."""
        return False

    def check_unchanged(self) -> None:
        """Raise if the reads so far may be of different versions. It must not wait for a peer."""

    def park(self, *, unless_spare: bool = False) -> None:
        """Hold no descriptor between reads, since there are too many sources for that, unless some are spare."""

    def close(self) -> None:
        pass

    def cut_short(self, position: int, wanted: int) -> FormatError:
        return FormatError(f"{self.name} ends at byte {position}, but {wanted} bytes are needed; it was cut short")


# For a store that keeps downloads, from the layer that knows the formats: whether a whole file matches its checksums.
download_checks: list[Callable[[Source], bool]] = []


class Sink(Endpoint, ABC):
    """Takes every byte from 0 to its size once, then `finish` and `publish`; or `abort` at any point."""

    can_patch = False  # whether `patch` works; otherwise a header must be final when it is written
    attempts = 1  # how often a file may be written from its start, after failures that are `is_worth_repeating`

    @abstractmethod
    async def write(self, offset: int, views: Sequence[memoryview], halt: Future[None]) -> None:
        """Calls start in order of offset, a window of them at a time, but may arrive in any order."""

    def is_worth_repeating(self, error: Exception) -> bool:
        return False

    def patch(self, header: bytes) -> None:
        """Write the first bytes again."""
        raise NotImplementedError

    def finish(self) -> None:
        """Make the bytes durable, if that was asked for. Readers still see the old ones."""

    def publish(self) -> None:
        """Replace the old bytes in one step."""

    def abort(self) -> None:
        """Leave nothing behind, unless already published. It does not raise."""


class FileState(NamedTuple):
    """What a listing tells of a file."""

    size: int
    version: object  # it differs once the file has been changed or replaced


class Location(ABC):
    """The name of a file or folder in a store. Making one does no I/O."""

    name: str  # for messages, so without secrets
    key: str  # equal for two names of one file, and a prefix of `key + "/"` for what a folder holds
    basename: str
    is_local = False  # on this machine's filesystem, where an open file takes a descriptor
    pool: ThreadPool = filesystem

    @property
    def patience(self) -> float:
        """`Job.patience` for whatever uses it."""
        return math.inf if self.is_local else SERVER_PATIENCE

    @abstractmethod
    def child(self, relative: str) -> Self: ...

    @abstractmethod
    def parent(self) -> Self: ...

    @abstractmethod
    def open(self) -> Source:
        """Raises FileNotFoundError or IsADirectoryError where this names no file."""

    @abstractmethod
    def create(self, size: int, *, durable: bool) -> Sink: ...

    @abstractmethod
    def write_bytes(self, data: bytes, *, durable: bool) -> None:
        """Replace a small file in one step."""

    @abstractmethod
    def list(self) -> list[str]:
        """The names of the files and folders directly inside; none if this is missing."""

    @abstractmethod
    def remove(self) -> None:
        """Remove the file, if it is there."""

    def check_writable(self) -> None:  # noqa: B027
        """Raise if the name alone shows that nothing can be written there."""

    def check_can_save_inside(self) -> None:  # noqa: B027
        """Raise if a trial shows that no file in this folder could ever be finished."""

    def list_states(self) -> dict[str, FileState | None]:
        """`list`, with the state of each file where the store tells it."""
        return dict.fromkeys(self.list())

    def read_bytes(self, limit: int) -> bytes:
        source = self.open()
        try:
            if not 0 <= source.size <= limit:
                raise LimitError(f"{self.name} has {source.size} bytes, where at most {limit} are expected")
            return source.read(0, source.size)
        finally:
            source.close()

    def read_versioned(self, limit: int) -> tuple[bytes, object]:
        """A small file's bytes, or none if it is larger, and its version for `write_if`: None if it is missing."""
        try:
            data = self.read_bytes(limit)
        except FileNotFoundError:
            return b"", None
        except Vanished:
            raise
        except FormatError:
            data = b""
        return data, data

    def write_if(self, version: object, data: bytes, *, durable: bool) -> bool:
        """`write_bytes`, unless the file is no longer at `version`. No other writer may ever write the same `data`.

        A store with conditional writes makes this one step. Otherwise only a lock keeps other writers out.
        """
        if self.read_versioned(sys.maxsize)[1] != version:
            return False
        self.write_bytes(data, durable=durable)
        return True

    # Object stores have no folders or links.

    def make_folder(self, *, durable: bool) -> bool:
        """Make the folder and its parents. True if it was not there."""
        return False

    def remove_folder(self) -> None:  # noqa: B027
        """Remove the folder if it is there and empty."""

    def sync_folder(self) -> None:  # noqa: B027
        """Make the folder's list of names durable."""

    def link_to(self, existing: Self) -> bool:
        """Make this another name for the file `existing`. False if the store cannot."""
        return False
