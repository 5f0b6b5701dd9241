"""What all requests to one server share: a limit on connections, and the patience to outlast an outage."""

import random
import threading
import time
from collections.abc import Callable, Hashable
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar

from asynctensor._stores import descriptors
from asynctensor._stores.base import Halted
from asynctensor._stores.remote.errors import is_passing, status_of

T = TypeVar("T")

OUTAGE_SECONDS = 180.0
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.2, 8.0
_LONGEST_ASKED_SECONDS = 600.0  # twice the window of Hugging Face's rate limit
_STRANGER_ATTEMPTS = 5
_SHORT_REPLY_ATTEMPTS = 5


def write_retries(timeout: timedelta) -> dict[str, Any]:
    """For obstore, since only it can repeat a part. The count ends an outage, as the time must outlast two stalls."""
    backoff = {
        "init_backoff": timedelta(seconds=FIRST_PAUSE_SECONDS),
        "max_backoff": timedelta(seconds=LONGEST_PAUSE_SECONDS),
        "base": 10,  # a pause is anywhere below this many times the last, so with 2 they hardly grow
    }
    count = round(OUTAGE_SECONDS / LONGEST_PAUSE_SECONDS) + 6
    return {"backoff": backoff, "max_retries": count, "retry_timeout": 2.5 * timeout}


def _backoff(failures: int) -> float:
    pause = min(FIRST_PAUSE_SECONDS * 2.0 ** min(failures - 1, 10), LONGEST_PAUSE_SECONDS)
    return pause * random.uniform(0.75, 1.25)


class Server:
    """Each connection takes a descriptor. The limits are for each server, so that a silent one holds up no other."""

    def __init__(self) -> None:
        self.reads = threading.Semaphore(max(4, descriptors.limit() // 8))
        self.uploads = threading.Semaphore(max(2, descriptors.limit() // 32))  # most have two connections
        # What conditional writes have shown of it.
        self.lacks_conditions: set[str] = set()  # "create" and "update"
        self.wants_bare_tags = False
        self._has_answered = False
        self._asking = threading.Lock()
        self._not_before = 0.0

    def patiently(
        self,
        action: Callable[[], T],
        asked_pause: Callable[[], float],
        closed: threading.Event,
        *,
        first: bool,
        through_outage: bool,
        short_reply: tuple[int, ...],
    ) -> T:
        """Repeat a request through an outage, and a few times if it fails with one of the errnos in `short_reply`.

        A `first` read gives up early on what may be a mistyped address.
        """
        short_replies = 0
        failures = 0  # of the present outage
        deadline = 0.0
        while True:
            try:
                result = action()
            except OSError as error:
                if error.errno in short_reply:
                    short_replies += 1
                    if short_replies == _SHORT_REPLY_ATTEMPTS:
                        raise
                    failures = 0
                    pause = _backoff(short_replies) / 4  # the server is there, so the next try can come sooner
                else:
                    if status_of(error) is not None:
                        self._has_answered = True
                    failures += 1
                    if failures == 1:
                        deadline = time.monotonic() + OUTAGE_SECONDS
                    is_stranger = first and not self._has_answered and failures >= _STRANGER_ATTEMPTS
                    if not through_outage or not is_passing(error) or is_stranger or time.monotonic() > deadline:
                        raise
                    pause = self._pause_in_outage(error, failures, asked_pause)
            else:
                self._has_answered = True
                return result
            if closed.wait(pause):
                raise Halted

    def _pause_in_outage(self, error: OSError, failures: int, asked_pause: Callable[[], float]) -> float:
        """Our own pause, or a longer one that the server asks for. Raises if that is too long."""
        pause = _backoff(failures)
        if status_of(error) in (429, 503):
            pause = max(pause, self._ask(asked_pause))
        if pause > _LONGEST_ASKED_SECONDS:
            reason = f"{error.strerror}, and asks for a wait of {pause:.0f} seconds"
            raise OSError(error.errno, reason, error.filename) from None
        return pause

    def _ask(self, asked_pause: Callable[[], float]) -> float:
        """One request finds out for all."""
        with self._asking:
            if self._not_before <= time.monotonic():
                if (pause := asked_pause()) > _LONGEST_ASKED_SECONDS:
                    return pause
                self._not_before = time.monotonic() + pause
            return self._not_before - time.monotonic()


@lru_cache(maxsize=256)
def server_at(address: Hashable) -> Server:
    return Server()
