"""The limits that this process's control group and those above it set, in versions 1 and 2."""

import math
import os
from contextlib import suppress

ROOT = "/sys/fs/cgroup"
MEMBERSHIP = "/proc/self/cgroup"
_HOST_SHARE = 3 / 4  # of what is available; arbitrary, since running out on the host kills the process

# Version 2 comes first in each.
_CPU_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
_MEMORY_FILES = (("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes"))
_CACHE_COUNTS = (("active_file", "inactive_file"), ("total_active_file", "total_inactive_file"))


def cpu_quota(root: str = ROOT, membership: str = MEMBERSHIP) -> float:
    """The tightest quota, in CPUs."""
    quota = math.inf
    for group in _groups("cpu", root, membership):
        for names in _CPU_FILES:
            with suppress(OSError, ValueError, ZeroDivisionError):  # no such group, or "max"
                allowed, period = _numbers(group, names)
                if allowed > 0:
                    quota = min(quota, allowed / period)
    return quota


def available_memory(root: str = ROOT, membership: str = MEMBERSHIP) -> float:
    """The bytes left under the tightest limit. Cached files count as free, since the kernel drops them first."""
    available = math.inf
    for group in _groups("memory", root, membership):
        for names, caches in zip(_MEMORY_FILES, _CACHE_COUNTS, strict=True):
            with suppress(OSError, ValueError):  # no such group, or "max"
                limit, used = _numbers(group, names)
                counts = read_counts(os.path.join(group, "memory.stat"))
                available = min(available, limit - used + sum(counts.get(name, 0) for name in caches))
    return available


def read_counts(path: str) -> dict[str, int]:
    """Of a file with a name and a number on each line; none if it cannot be read."""
    with suppress(OSError, ValueError):
        return {words[0]: int(words[1]) for words in map(str.split, _text(path).splitlines()) if len(words) > 1}
    return {}


def _groups(controller: str, root: str, membership: str) -> set[str]:
    """The folders that may hold limits. A container often sees its own group at the top, whatever its path."""
    groups = {root, os.path.join(root, controller)}
    with suppress(OSError, ValueError):
        for line in _text(membership).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                top, parts = os.path.join(root, controller) if controllers else root, path.split("/")
                groups.update(os.path.join(top, *parts[: depth + 1]) for depth in range(1, len(parts)))
    return groups


def _numbers(group: str, names: tuple[str, ...]) -> list[int]:
    return [int(word) for name in names for word in _text(os.path.join(group, name)).split()]


def _text(path: str) -> str:
    with open(path) as file:
        return file.read()


def spare_on_host(proc: str = "/proc", groups: str = ROOT) -> float:
    """Within the limits of this process's control group and those above it."""
    available = read_counts(f"{proc}/meminfo").get("MemAvailable:", math.inf) * 1024
    return min(available, available_memory(groups, f"{proc}/self/cgroup")) * _HOST_SHARE
