"""Find out by trial what a mount lacks. Those of buckets and of cluster filesystems each leave out something."""

import errno
import os
from collections.abc import Callable
from contextlib import suppress

from asynctensor._stores import syscalls

SEEKING_WRITES, RENAMES, LINKS = "seeking writes", "renames", "hard links"
NEEDED = (SEEKING_WRITES, RENAMES)  # without links, files are copied
_REFUSALS = (*syscalls.UNSUPPORTED, errno.EPERM, errno.ESPIPE, errno.EXDEV)

_fit_devices: set[int] = set()


def open_unnamed(folder: str) -> int | None:
    """Open a file that vanishes if the process is killed, and can be named through /proc. Local disks have those.

    On any other mount, give None once `check_can_save` has passed.
    """
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
    check_can_save(folder)
    return None


def check_can_save(folder: str) -> None:
    """Raise before any data is written, if no save there could be finished. A mount that passes is tried only once."""
    device = os.stat(folder).st_dev
    if device in _fit_devices:
        return
    if missing := [each for each in lacks(folder) if each in NEEDED]:
        raise OSError(errno.ENOTSUP, refusal(missing), folder)
    _fit_devices.add(device)


def refusal(missing: list[str]) -> str:
    return (
        f"This mount has no {' and no '.join(missing)}, which a safe save needs; "
        "if it shows a bucket, save to the bucket's URL, such as s3://bucket/key"
    )


def lacks(folder: str) -> list[str]:
    first, second, third = (os.path.join(folder, f".trial.{os.urandom(6).hex()}.tmp") for _ in range(3))
    try:
        refused = {SEEKING_WRITES: _is_refused(_REFUSALS, _write_backwards, first)}
        with open(second, "xb") as file:
            file.write(b"new")
        refused[LINKS] = _is_refused(syscalls.LINK_REFUSALS, os.link, second, third)
        refused[RENAMES] = _is_refused(_REFUSALS, os.replace, second, first)
    finally:
        for path in (first, second, third):
            with suppress(OSError):
                os.unlink(path)
    return [name for name, is_refused in refused.items() if is_refused]


def _write_backwards(path: str) -> None:
    descriptor = os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o666)
    try:
        for offset in (1, 0):
            syscalls.write_fully(descriptor, [memoryview(b"x")], offset)
    finally:
        os.close(descriptor)


def _is_refused(refusals: tuple[int, ...], action: Callable[..., object], *paths: str) -> bool:
    try:
        action(*paths)
    except OSError as error:
        if error.errno not in refusals:
            raise
        return True
    return False
