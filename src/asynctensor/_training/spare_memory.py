"""How much memory a snapshot may take, beside what training needs."""

import math
from contextlib import suppress
from pathlib import Path

from asynctensor._devices.backend import device_errors
from asynctensor._devices.place import Place
from asynctensor._devices.registry import backend_of
from asynctensor._runtime.settings import KIB

_DEVICE_HEADROOM = 1 / 8  # of a device's total; arbitrary, for steps that need more than those so far
_HOST_SHARE = 3 / 4  # of what is available; arbitrary, since running out on the host kills the process


def spare_on_device(place: Place) -> float:
    """Negative where the headroom is already in use, and infinite where only allocating will tell."""
    with device_errors(place, "report its free memory"):
        memory = backend_of(place).free_memory(place.index)
    return math.inf if memory is None else memory[0] - memory[1] * _DEVICE_HEADROOM


def spare_on_host(proc: Path = Path("/proc"), cgroups: Path = Path("/sys/fs/cgroup")) -> float:
    """Within the limits of this process's control group and those above it."""
    available = math.inf
    groups = [cgroups]
    with suppress(OSError, KeyError, ValueError):
        available = _numbers(proc / "meminfo")["MemAvailable:"] * KIB
    with suppress(OSError):
        for line in (proc / "self/cgroup").read_text().splitlines():
            if line.startswith("0::/"):
                own = Path(line.removeprefix("0::/"))
                groups += [cgroups / each for each in (own, *own.parents)]
    for group in groups:
        with suppress(OSError, KeyError, ValueError):  # no such group, or "max"
            limit, used = (int((group / name).read_text()) for name in ("memory.max", "memory.current"))
            counts = _numbers(group / "memory.stat")
            available = min(available, limit - used + counts["active_file"] + counts["inactive_file"])
    return available * _HOST_SHARE


def _numbers(file: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, file.read_text().splitlines()) if len(words) > 1}
