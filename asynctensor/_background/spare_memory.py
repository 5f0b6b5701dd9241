"""How much memory a snapshot may take, beside what training needs."""

import math

from asynctensor._devices.backend import device_errors
from asynctensor._devices.place import Place
from asynctensor._devices.registry import backend_of
from asynctensor._runtime import cgroups
from asynctensor._runtime.settings import KIB

_DEVICE_HEADROOM = 1 / 8  # of a device's total; arbitrary, for steps that need more than those so far
_HOST_SHARE = 3 / 4  # of what is available; arbitrary, since running out on the host kills the process


def spare_on_device(place: Place) -> float:
    """Negative where the headroom is already in use, and infinite where only allocating will tell."""
    with device_errors(place, "report its free memory"):
        memory = backend_of(place).free_memory(place.index)
    return math.inf if memory is None else memory[0] - memory[1] * _DEVICE_HEADROOM


def spare_on_host(proc: str = "/proc", groups: str = cgroups.ROOT) -> float:
    """Within the limits of this process's control group and those above it."""
    available = cgroups.read_counts(f"{proc}/meminfo").get("MemAvailable:", math.inf) * KIB
    return min(available, cgroups.available_memory(groups, f"{proc}/self/cgroup")) * _HOST_SHARE
