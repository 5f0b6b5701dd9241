"""How much memory a snapshot may take, beside what training needs."""

import math

from asynctensor._devices.backend import device_errors
from asynctensor._devices.place import Place
from asynctensor._devices.registry import backend_of
from asynctensor._runtime.cgroups import spare_on_host

__all__ = ["spare_on_device", "spare_on_host"]

_DEVICE_HEADROOM = 1 / 8  # of a device's total; arbitrary, for steps that need more than those so far


def spare_on_device(place: Place) -> float:
    """Negative where the headroom is already in use, and infinite where only allocating will tell."""
    with device_errors(place, "report its free memory"):
        memory = backend_of(place).free_memory(place.index)
    return math.inf if memory is None else memory[0] - memory[1] * _DEVICE_HEADROOM
