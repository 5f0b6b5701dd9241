"""A lock in an object store, which has only conditional writes. All of it blocks, unless it says otherwise.

The lock object holds a state and the holder's random id. A newcomer asks in it whether the holder is alive, and takes
over if no answer comes. So no clocks are compared, and a holder that nobody asks only reads.

    A newcomer finds         and then
    no lease, or `free`      writes `held` with its own id, and has the lease
    `held`                   writes `asked`, and watches the object
    `asked`                  watches the object
    a change while watching  is refused, since the holder has answered or another newcomer has won
    no change in time        writes `held` with its own id

The holder looks at the object from a thread of its own, and answers by writing `held` again. One that finds another's
id there has lost the lease.
"""

import errno
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from asynctensor._runtime.fork import after_fork
from asynctensor._runtime.future import Future
from asynctensor._runtime.job import Job, after_last_job, blocks_until
from asynctensor._runtime.tasks import submit
from asynctensor._runtime.threads import dedicated
from asynctensor._stores.base import Location

LOOK_SECONDS = 2.0  # between two looks of the holder
ANSWER_SECONDS = 15.0  # longer than a look and the longest pause between retries
_RELEASE_SECONDS = 10.0  # after this, a release that waits for a silent server goes on in the background
_MAX_BYTES = 256
_HELD, _ASKED, _FREE = b"held", b"asked", b"free"

_kept: set["Lease"] = set()
after_fork(_kept.clear)


class _Found(NamedTuple):
    """The state and the holder are empty if the object is missing or is no lease."""

    state: bytes
    holder: bytes
    version: object


class Lease:
    """Making one takes the lease, or raises BlockingIOError. Cancelling `job` ends the wait for an answer.

    If `may_displace` says so, a newcomer takes over without asking. All writers of a root give one, or none does.
    """

    def __init__(self, file: Location, job: Job[Any] | None, may_displace: Callable[[], bool] | None) -> None:
        self._file = file
        self._id = os.urandom(8).hex().encode()
        self._is_displaceable = may_displace is not None
        self._displaced_at = -math.inf
        self._is_lost = False
        self._last_look = time.monotonic()
        while not self._try_to_take(job, may_displace):
            self._last_look = time.monotonic()
        self._released: Future[None] = Future()
        self._keeping = submit(dedicated, self._keep)
        _kept.add(self)
        self._keeping.add_callback(lambda: _kept.discard(self))

    @property
    def may_have_rival(self) -> bool:
        """Whether the holder before this one was not asked, and has not yet had the time to notice."""
        return time.monotonic() - self._displaced_at < ANSWER_SECONDS

    def is_ours(self) -> bool:
        """Say whether nobody has taken over. That needs no request if nobody can have since the last look."""
        is_recent = time.monotonic() - self._last_look < ANSWER_SECONDS / 2
        if self._is_displaceable or not is_recent:
            self._look()
        return not self._is_lost

    def is_in_place(self) -> bool:
        """Say that it is, since a look puts back an object that was removed."""
        return True

    def release(self) -> None:
        """Have the lease marked as free. This does not block, since a finalizer may call it."""
        self._released.set(None)

    def wait_until_released(self) -> None:
        blocks_until(self._keeping, _RELEASE_SECONDS)

    def _try_to_take(self, job: Job[Any] | None, may_displace: Callable[[], bool] | None) -> bool:
        """Go through the table once. False means that the object changed before a write, so it must be read again."""
        if job is not None:
            job.check()
        found = self._read()
        if found.state not in (_HELD, _ASKED) or found.holder == self._id:
            return self._write(found.version, _HELD, self._id)
        if may_displace is not None and may_displace():
            self._displaced_at = time.monotonic()
            return self._write(found.version, _HELD, self._id)
        if found.state == _HELD:
            if not self._write(found.version, _ASKED, found.holder):
                return False
            found = self._read()
        if found.state == _ASKED and self._stays_unanswered(found.version, job):
            return self._write(found.version, _HELD, self._id)
        if self._read().state == _FREE:
            return False
        raise BlockingIOError(errno.EAGAIN, "Locked by another writer")

    def _stays_unanswered(self, question: object, job: Job[Any] | None) -> bool:
        deadline = time.monotonic() + ANSWER_SECONDS
        cancellation = Future[None]() if job is None else job.cancellation
        while time.monotonic() < deadline:
            blocks_until(cancellation, LOOK_SECONDS / 4)
            if job is not None:
                job.check()
            if self._read().version != question:
                return False
        return True

    def _look(self) -> None:
        """Find out whether another has taken over, and answer whoever asks."""
        while not self._is_lost:
            began = time.monotonic()
            found = self._read()
            if found.holder not in (self._id, b""):
                self._is_lost = True
            elif found.state in (_HELD, _FREE) or self._write(found.version, _HELD, self._id):
                self._last_look = began
                return

    def _keep(self) -> None:
        """Look at the object until the release, and then free it. This is the lease's own thread."""
        while not self._is_lost and not blocks_until(self._released, LOOK_SECONDS):
            with suppress(OSError):
                self._look()
        with suppress(OSError):  # the next writer then waits for an answer
            while not self._is_lost:
                found = self._read()
                if found.holder != self._id or self._write(found.version, _FREE, self._id):
                    return

    def _read(self) -> _Found:
        data, version = self._file.read_versioned(_MAX_BYTES)
        words = data.split()
        if len(words) != 3:
            return _Found(b"", b"", version)
        return _Found(words[0], words[1], version)

    def _write(self, version: object, state: bytes, holder: bytes) -> bool:
        unique = os.urandom(8).hex().encode()  # so that every write makes a new version
        return self._file.write_if(version, b"%s %s %s\n" % (state, holder, unique), durable=True)


def _release_all() -> None:
    """Free the leases of an ending program, so that the next run need not wait for an answer."""
    leases = list(_kept)
    for lease in leases:
        lease.release()
    for lease in leases:
        lease.wait_until_released()


after_last_job.append(_release_all)
