"""Where a restored tensor goes, and how it is sharded, if `out` has no array that fits it.

The first of these decides:

1. The tensor of the same name in `out`, although it has another size.
2. For an optimizer's state, the parameter that it belongs to, if that has the same shape.
3. For a tensor that was saved as a DTensor, a tensor of `out` that was sharded alike then. Failing that, it is
   replicated over a mesh of `out`. It follows that tensor to its device only if `out` has its top-level key.
4. An object's tensor that was saved from a device goes to the device of `out`, if there is just one.

Without any, it is whole, and goes where the options say.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from asynctensor._devices.place import CPU, Place
from asynctensor._devices.registry import usable_place
from asynctensor._engine.region import Shape
from asynctensor._formats.unreadable import lineage
from asynctensor._interop.dtensors import Sharding, Window, is_dtensor, local_of
from asynctensor._types import Array


class Pattern(NamedTuple):
    shape: Shape
    place: Place | None  # None leaves it to the options
    sharding: Sharding | None

    @classmethod
    def of(cls, tensor: Array) -> "Pattern":
        device = local_of(tensor).device
        place = CPU if device.type in ("cpu", "meta") else usable_place(device)
        return cls(tuple(tensor.shape), place, Sharding.of(tensor) if is_dtensor(tensor) else None)


class Patterns:
    """It is filled on the caller's thread, from PyTorch's tensors."""

    def __init__(self) -> None:
        self.by_name: dict[str, Pattern] = {}
        self.parameters: dict[str, Pattern] = {}  # by the name of their entries in an optimizer's state
        self.holders: set[str | None] = set()  # the names of the objects
        self.roots: set[str] = set()  # the top-level keys
        self._stored: Mapping[str, str] = {}
        self._by_stored: dict[tuple[str, Any], Pattern] = {}  # by a stored sharding, with a shape or its length
        self._replicated: Pattern | None = None

    def places(self) -> set[Place]:
        return {each.place for each in (*self.by_name.values(), *self.parameters.values()) if each.place}

    def note_stored_shardings(self, shardings: Mapping[str, str]) -> None:
        """They are by name, and only compared with each other."""
        self._stored = shardings
        self._by_stored = {}
        for name, pattern in self.by_name.items():
            if name in shardings:
                self._by_stored.setdefault((shardings[name], pattern.shape), pattern)
                self._by_stored.setdefault((shardings[name], len(pattern.shape)), pattern)
            if self._replicated is None and pattern.sharding is not None:
                self._replicated = pattern._replace(sharding=pattern.sharding.replicated())

    def find(self, name: str, shape: Shape) -> Pattern | None:
        pattern = self.by_name.get(name)
        if pattern is not None and (pattern.sharding is None or len(pattern.shape) == len(shape)):
            return pattern
        entry = name
        while shape and self.parameters and "." in entry:
            entry = entry.rpartition(".")[0]
            pattern = self.parameters.get(entry)
            if pattern is not None and pattern.shape == shape:
                return pattern
        stored = self._stored.get(name)
        if stored is None:
            return None
        pattern = self._by_stored.get((stored, shape)) or self._by_stored.get((stored, len(shape))) or self._replicated
        if pattern is not None and not (None in self.holders or self.roots.intersection(lineage(name))):
            return pattern._replace(place=None)
        return pattern

    def for_device_tensor(self, name: str, shape: Shape) -> Pattern | None:
        """The fourth rule, for a tensor of PyTorch that `find` has nothing for."""
        if len(self._devices) == 1 and not self.holders.isdisjoint([None, *lineage(name)]):
            return Pattern(shape, self._devices[0], None)
        return None

    @cached_property
    def _devices(self) -> list[Place]:
        return [place for place in self.places() if not place.is_host]

    def window(self, name: str, shape: Shape) -> Window | None:
        """The part of a stored tensor that this rank reads. None stands for all of it."""
        pattern = self.find(name, shape)
        if pattern is None or pattern.sharding is None:
            return None
        return pattern.sharding.window(shape)
