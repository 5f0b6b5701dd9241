"""Process-wide settings, from `configure` or the environment."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from types import EllipsisType
from typing import Any, Literal

from asynctensor._runtime.arguments import byte_count, whole_number
from asynctensor._runtime.cgroups import cpu_quota

KIB = 1 << 10
MIB = 1 << 20
PAGE = 4096  # the alignment of direct I/O, of staging buffers and of our files' data
HUGE_PAGE = 2 * MIB
IOV_MAX = 1024  # the kernel's limit on the vectors of one call

_DIRECT_IO = {"auto": "auto", "on": "on", "true": "on", "1": "on", "off": "off", "false": "off", "0": "off"}
_SMALLEST = {"staging_bytes": 64 * KIB, "chunk_bytes": 1, "lanes": 1}


@dataclass(frozen=True, slots=True)
class Settings:
    staging_bytes: int
    direct_io: str
    chunk_bytes: int
    lanes: int


_current: Settings | None = None
on_staging_change: list[Callable[[], None]] = []


def settings() -> Settings:
    global _current
    if _current is None:
        _current = Settings(**{name: _default(name) for name in Settings.__dataclass_fields__})
    return _current


def configure(
    *,
    staging_bytes: int | str | EllipsisType | None = ...,
    direct_io: Literal["auto", "on", "off"] | bool | EllipsisType | None = ...,
    chunk_bytes: int | str | EllipsisType | None = ...,
    lanes: int | EllipsisType | None = ...,
) -> None:
    """Change the process's settings, for transfers that start from now on.

    A setting that is left out stays as it is, and ``None`` restores its default. Defaults come from the environment
    variables ``ASYNCTENSOR_STAGING_BYTES``, ``ASYNCTENSOR_DIRECT_IO`` and so on, where those are set.

    Args:
        staging_bytes: The cap on the pool of staging buffers: 256 MiB by default, and at least 64 KiB. Setting it
            restarts ``statistics().staging_peak``.
        direct_io: When files bypass the page cache: ``"auto"`` (the default), ``"on"`` or ``"off"``.
        chunk_bytes: A hint for the size of the chunks that transfers are cut into, 8 MiB by default.
        lanes: A hint for how many threads move bytes. The default is one more than the usable CPUs, up to 16.

    Raises:
        ValueError: A value is of the wrong kind or too small. No setting is changed then.

    Example:
        >>> at.configure(staging_bytes="64MiB", direct_io="off")
    """
    global _current
    given = {"staging_bytes": staging_bytes, "direct_io": direct_io, "chunk_bytes": chunk_bytes, "lanes": lanes}
    changes = {
        name: _default(name) if value is None else _checked(name, value, name)
        for name, value in given.items()
        if value is not ...
    }
    _current = replace(settings(), **changes)
    if "staging_bytes" in changes:
        for listener in on_staging_change:
            listener()


def _default(name: str) -> Any:
    variable = f"ASYNCTENSOR_{name.upper()}"
    text = os.environ.get(variable, "").strip()
    if text:
        return _checked(name, int(text) if text.isdecimal() else text, variable)
    lanes = min(16, usable_cpus() + 1)  # more would only keep the event loop from a CPU
    return {"staging_bytes": 256 * MIB, "direct_io": "auto", "chunk_bytes": 8 * MIB, "lanes": lanes}[name]


def _checked(name: str, value: object, label: str) -> Any:
    if name == "direct_io":
        if str(value).lower() not in _DIRECT_IO:
            raise ValueError(f"{label} is {value!r}; it must be 'auto', 'on' or 'off'")
        return _DIRECT_IO[str(value).lower()]
    check = byte_count if name.endswith("_bytes") else whole_number
    try:
        return check(label, value, least=_SMALLEST[name])
    except TypeError:
        raise ValueError(f"{label} is {value!r}; it must be a whole number, at least {_SMALLEST[name]}") from None


@cache
def usable_cpus() -> int:
    """The CPUs that this process may run on, or its container's quota if that is smaller."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.ceil(min(count, cpu_quota())))


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
