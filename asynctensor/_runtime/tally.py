"""Count the jobs that have ended, by kind, and tell the debug log of each."""

import logging
import threading
from collections import Counter, defaultdict

from asynctensor._errors import TransferCancelled
from asynctensor._runtime.fork import after_fork
from asynctensor._runtime.threads import logger

_WAITS = ("wait", "drain")  # they move nothing, and would repeat the seconds and failures of what they wait for


class _Tally:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.transfers: Counter[str] = Counter()
        self.failures: Counter[str] = Counter()
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.lock = threading.Lock()

    def add_failure(self, kind: str) -> None:
        """For a call that failed although its job, which is counted already, did not."""
        with self.lock:
            self.failures[kind] += 1

    def add(self, kind: str, label: str, nbytes: int, seconds: float, error: BaseException | None) -> None:
        if kind in _WAITS:
            return
        failed = error is not None and not isinstance(error, TransferCancelled)
        with self.lock:
            self.transfers[kind] += 1
            self.seconds[kind] += seconds
            if failed:
                self.failures[kind] += 1
        if logger.isEnabledFor(logging.DEBUG):
            if failed:
                ending = f"failed with {type(error).__name__}"
            elif error is not None:
                ending = "was cancelled"
            else:
                ending = "ended"
            logger.debug("%s %s after %d bytes and %.6f s", label, ending, nbytes, seconds)


tally = _Tally()
after_fork(tally.reset)
