"""Upload an object in parts. obstore pulls them from an iterator: its end completes the upload, an error aborts it."""

import errno
import itertools
import threading
from collections.abc import Iterator
from typing import ClassVar

from asynctensor._runtime.future import Future
from asynctensor._runtime.job import blocks_until
from asynctensor._runtime.settings import MIB, round_up
from asynctensor._runtime.tasks import submit
from asynctensor._runtime.threads import dedicated, unbounded
from asynctensor._stores.base import SERVER_PATIENCE, Halted
from asynctensor._stores.remote.client import RemoteObject
from asynctensor._stores.remote.errors import is_passing, status_of
from asynctensor._stores.sequence import SequentialSink, as_bytes

_SMALLEST_PART_BYTES = 8 * MIB
_MOST_PARTS = 10_000  # S3's limit, and the lowest of the three clouds'
_BUDGET_BYTES = 128 * MIB  # for the parts in flight of all uploads
_FEWEST_AT_ONCE, _MOST_AT_ONCE = 2, 8
_MOST_KEPT_BYTES = _MOST_AT_ONCE * _SMALLEST_PART_BYTES  # an upload that may be in flight all at once
_ATTEMPTS = 4
_ABORT_SECONDS = 10.0  # after this, an abort that waits for a silent server goes on in the background
_TURN_POLL_SECONDS = 0.5


def part_bytes_for(size: int) -> int:
    return max(_SMALLEST_PART_BYTES, round_up(-(-size // _MOST_PARTS), MIB))


class RemoteSink(SequentialSink):
    route = "remote"
    pool = unbounded
    piece_bytes = 4 * MIB
    patience = SERVER_PATIENCE

    # What each running upload may have in flight. One that finds the budget spent still gets a little,
    # so that a stalled server holds up no other.
    _shares: ClassVar[dict["RemoteSink", int]] = {}

    def __init__(self, remote: RemoteObject, size: int) -> None:
        super().__init__(remote.name)
        self._remote, self._size = remote, size
        self._is_kept = size <= _MOST_KEPT_BYTES
        self.attempts = 1 if self._is_kept else _ATTEMPTS
        self._verdict: Future[bool] = Future()  # whether to complete the upload
        self._wake = threading.Event()
        self.sequencer.on_request = self._wake.set
        self._verdict.add_callback(self._wake.set)
        self._upload = submit(dedicated, self._put)
        self._upload.add_callback(self._refuse_writes)

    def _put(self) -> None:
        turns = self._remote.client.server.uploads
        while not turns.acquire(timeout=_TURN_POLL_SECONDS):
            if self._is_aborted:
                raise Halted
        try:
            self._put_in_turn()
        finally:
            turns.release()

    def _put_in_turn(self) -> None:
        part_bytes = part_bytes_for(self._size)
        if self._size <= part_bytes:
            return self._remote.put(b"".join(self._pieces()))
        free = _BUDGET_BYTES - sum(list(self._shares.values()))
        at_once = max(_FEWEST_AT_ONCE, min(_MOST_AT_ONCE, free // part_bytes))
        self._shares[self] = self._size if self._is_kept else min(self._size, at_once * part_bytes)
        try:
            if self._is_kept:
                self._put_kept(part_bytes, at_once)
            else:
                self._remote.put_in_parts(self._pieces(), part_bytes, at_once)
        finally:
            del self._shares[self]

    def _put_kept(self, part_bytes: int, at_once: int) -> None:
        """Keep the pieces to start again with, since their sources are released before a failure shows."""
        kept = self._pieces()
        for attempt in range(1, _ATTEMPTS + 1):
            kept, pieces = itertools.tee(kept)
            try:
                return self._remote.put_in_parts(pieces, part_bytes, at_once)
            except OSError as error:
                if not self.is_worth_repeating(error) or attempt == _ATTEMPTS or self._is_aborted:
                    raise

    def is_worth_repeating(self, error: Exception) -> bool:
        """Whether it is a passing fault that obstore does not repeat a request for, but aborts the upload."""
        if not isinstance(error, OSError):
            return False
        return error.errno == errno.EPROTO or (status_of(error) == 400 and is_passing(error))

    @property
    def _is_aborted(self) -> bool:
        return self._verdict.done() and not self._verdict.result()

    def _pieces(self) -> Iterator[bytes]:
        """Runs on the upload's thread."""
        while True:
            self._wake.clear()
            if self._verdict.done():
                break
            if (request := self.sequencer.take()) is None:
                self._wake.wait()
                continue
            pieces = list(map(as_bytes, request.views))
            self.sequencer.complete(request)
            yield from pieces
        if not self._verdict.result():
            raise Halted

    def _refuse_writes(self) -> None:
        """Once the upload has ended, the next write learns why."""
        self.sequencer.on_request = (lambda: None) if self._verdict.done() else self._refuse_writes
        if (request := self.sequencer.take()) is not None:
            self.sequencer.complete(request, self._upload.error)

    def publish(self) -> None:
        self._verdict.set(True)
        blocks_until(self._upload)
        self._upload.result()

    def abort(self) -> None:
        self._verdict.set(False)
        blocks_until(self._upload, _ABORT_SECONDS)
        self.sequencer.on_request = lambda: None
