"""Read beside a writer, which may commit a newer save and remove the files of the one that is being opened."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from asynctensor._runtime.job import Job
from asynctensor._stores.base import Replaced

T = TypeVar("T")
Version = TypeVar("Version")

MOST_ATTEMPTS = 20  # a writer that is faster than the reader would keep it going for ever
GONE = (FileNotFoundError, Replaced)


async def open_newest(
    job: Job[Any],
    version: Version,
    attempt: Callable[[Version], Awaitable[T]],
    look_again: Callable[[], Awaitable[Version | None]],
    *,
    errors: tuple[type[Exception], ...] = GONE,
) -> T:
    """Give `attempt(version)`, or if that fails because a writer has won, try the version that is committed now.

    A version is whatever tells one save from another, such as the bytes of its index. After one of `errors`,
    `look_again` gives the present one, or None if there is none. Unless that is a new one, no writer is to blame,
    and the error is raised.
    """
    for _ in range(MOST_ATTEMPTS - 1):
        try:
            return await attempt(version)
        except errors:
            job.check()
            newest = await look_again()
            if newest is None or newest == version:
                raise
            version = newest
    return await attempt(version)
