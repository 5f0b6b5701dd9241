"""What an array of a template says about the new one that is to be like it. Its data is never looked at."""

import sys
from collections.abc import Hashable
from typing import Any, NamedTuple

from asynctensor._devices.place import CPU, Place
from asynctensor._engine.region import Shape, dense_order
from asynctensor._interop.capture import describe, label
from asynctensor._interop.frameworks.base import Framework
from asynctensor._interop.frameworks.jax_placed import PlacedJaxArrays
from asynctensor._interop.frameworks.registry import JAX, TORCH, framework_of, is_array
from asynctensor._interop.results import Results
from asynctensor._types import Array
from asynctensor.layout._dtypes import DType, as_dtype, from_numpy
from asynctensor.layout._layout import dense_dim_order


class Form(NamedTuple):
    shape: Shape
    dtype: DType
    place: Place
    framework: Framework
    identity: Hashable  # equal for tied arrays, while the template is alive
    dim_order: Shape | None = None
    requires_grad: bool | None = None  # None for what is not a PyTorch parameter


def _is_jax_struct(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "ShapeDtypeStruct", ()))


def is_template_array(value: object) -> bool:
    return is_array(value) or _is_jax_struct(value)


class Forms:
    """On the caller's thread. `place` and `placed` are for the abstract arrays that do not say where they go."""

    def __init__(self, place: Place, placed: Framework | None, results: Results) -> None:
        self._place = place
        self._placed = placed
        self._results = results
        self._jax: dict[Hashable, Framework] = {}
        self._held: list[object] = []  # whatever an identity is the id of

    def of(self, array: Array, name: str) -> Form:
        source = framework_of(array) or JAX
        if source is JAX:
            return self._of_jax(array, name)
        identity: Hashable
        if source is TORCH and array.is_meta:
            self._held.append(storage := array.untyped_storage())
            shape = tuple(array.shape)
            dtype = as_dtype(array.dtype)
            place = self._place
            identity = (id(storage), array.storage_offset(), shape, array.stride(), dtype)
            dim_order = dense_dim_order(shape, array.stride())
        else:
            region = describe(source, array, name)
            shape = region.shape
            dtype = region.dtype
            place = region.place
            identity = region.identity() if region.nbytes and region.address else id(array)
            dim_order = dense_order(region)
        is_parameter = source is TORCH and isinstance(array, sys.modules["torch"].nn.Parameter)
        framework = self._results.choose(place, dtype, source, name)
        return Form(shape, dtype, place, framework, identity, dim_order, array.requires_grad if is_parameter else None)

    def _of_jax(self, array: Array, name: str) -> Form:
        if isinstance(array, sys.modules["jax"].core.Tracer):
            raise TypeError(f"{label(name)} of like is a traced value; load outside of jit, or use jax.eval_shape")
        dtype = from_numpy(array.dtype)
        weak = array.weak_type
        sharding = array.sharding
        if not _is_jax_struct(array):
            committed = array.committed
            framework = self.jax_arrays(
                sharding if committed else next(iter(sharding.device_set)), committed=committed, weak=weak
            )
        elif sharding is not None:
            framework = self.jax_arrays(_concrete(sharding, name), committed=True, weak=weak)
        elif self._placed is not None:
            framework = self._placed
        elif self._place.is_host:
            framework = self.jax_arrays(None, committed=False, weak=weak)
        else:
            framework = self._results.choose(self._place, dtype, JAX, name)
        try:
            framework.check_dtype(dtype)
        except TypeError as error:
            raise TypeError(f"{label(name)} cannot be made: {error}") from None
        place = CPU if isinstance(framework, PlacedJaxArrays) else self._place
        # Never tied: one array often stands for many, and JAX refuses to have one buffer donated twice.
        return Form(tuple(array.shape), dtype, place, framework, object())

    def jax_arrays(self, target: Hashable, *, committed: bool, weak: bool) -> Framework:
        return self._jax.setdefault((target, committed, weak), PlacedJaxArrays(target, committed=committed, weak=weak))


def _concrete(sharding: object, name: str) -> Any:
    """Under `jax.set_mesh`, `eval_shape` gives shardings that name the axes of that mesh but not its devices."""
    import jax

    named: Any = sharding
    if not isinstance(getattr(named, "mesh", None), jax.sharding.AbstractMesh):
        return sharding
    mesh = jax.sharding.get_mesh()
    if mesh.empty or mesh.shape != named.mesh.shape:
        raise ValueError(f"the sharding of {label(name)} of like has no devices; load under jax.set_mesh with its mesh")
    return named.update(mesh=mesh)
