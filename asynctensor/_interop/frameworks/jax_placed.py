"""JAX arrays that end on a given device or sharding. They are read on the host, and JAX takes them from there."""

import sys
from typing import Any

from asynctensor._devices.place import CPU, Place
from asynctensor._devices.registry import usable_place
from asynctensor._engine.regions import Regions
from asynctensor._errors import PlaceError
from asynctensor._interop.frameworks.jax import JaxArrays
from asynctensor._runtime.modes import jax_x64
from asynctensor._types import Array, PlaceLike
from asynctensor.layout._dtypes import DType
from asynctensor.layout._lod import Lod

_IS_WIDE = {"int32": False, "float32": False, "complex64": False, "int64": True, "float64": True, "complex128": True}


class PlacedJaxArrays(JaxArrays):
    """`target` is a device or a sharding. For arrays that are not `committed`, it is a device or None.

    A `weak` scalar takes on the dtype of what it is computed with, as a Python number does.
    """

    def __init__(self, target: object, *, committed: bool = True, weak: bool = False) -> None:
        self._target = target
        self._committed = committed
        self._weak = weak

    def check_dtype(self, dtype: DType) -> None:
        try:
            super().check_dtype(dtype)
        except TypeError:
            if dtype.kind == "V":
                raise
            raise TypeError(f"JAX would narrow {dtype.name}; set jax_enable_x64, or use a dtype of 32 bits") from None

    def finish_all(self, regions: Regions, lods: list[Lod | None]) -> list[Array]:
        return self.place([region.array() for region in regions])

    def place(self, arrays: list[Array]) -> list[Array]:
        """Their dtypes were checked in the caller's mode, which this thread lacks."""
        if self._weak:
            return [self._put_weak(array) for array in arrays]
        with jax_x64(True):
            return list(self._put(arrays))

    def _put(self, values: object) -> Any:
        import jax

        if self._committed:
            return jax.block_until_ready(jax.device_put(values, self._target, may_alias=True))
        with jax.default_device(self._target):
            return jax.block_until_ready(jax.device_put(values, may_alias=True))

    def _put_weak(self, array: Array) -> Array:
        """JAX offers no way to make a weak array but from a Python number."""
        wide = _IS_WIDE.get(array.dtype.name) if array.ndim == 0 else None
        with jax_x64(wide is not False):
            return self._put(array if wide is None else array.item())


def is_jax_place(place: PlaceLike) -> bool:
    jax = sys.modules.get("jax")
    if jax is None or isinstance(place, str) or not hasattr(jax, "sharding"):  # another thread may be importing it
        return False
    return isinstance(place, jax.Device | jax.sharding.Sharding)


def split_place(place: PlaceLike, framework: str | None) -> tuple[Place, str | None, PlacedJaxArrays | None]:
    """A caller's `place` and `framework`, with what is to make the JAX arrays if `place` is one of JAX's."""
    if not is_jax_place(place):
        return usable_place(place), framework, None
    if framework not in (None, "jax", "saved"):
        raise PlaceError(f"only JAX arrays can live on {place!r:.80}, and framework is {framework!r}")
    return CPU, framework or "jax", PlacedJaxArrays(place)
