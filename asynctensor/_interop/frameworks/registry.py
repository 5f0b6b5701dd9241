"""Which framework an array belongs to, and which one a result should."""

import importlib.util
import sys
from collections.abc import Collection, Iterable
from copy import copy

import numpy as np

from asynctensor._devices.place import Place
from asynctensor._devices.registry import frameworks_on
from asynctensor._engine.region import Loan, Region
from asynctensor._engine.regions import Regions
from asynctensor._errors import PlaceError
from asynctensor._interop.frameworks.base import Framework
from asynctensor._interop.frameworks.cupy import CupyArrays
from asynctensor._interop.frameworks.jax import JaxArrays
from asynctensor._interop.frameworks.numpy import NumpyArrays
from asynctensor._interop.frameworks.paddle import PaddleArrays, is_paddle_array
from asynctensor._interop.frameworks.tensor import OwnTensors
from asynctensor._interop.frameworks.torch import TorchArrays
from asynctensor._tensor.array_interfaces import region_of_cuda_interface, region_of_host_interface
from asynctensor._tensor.copying import order_current_after
from asynctensor._tensor.dlpack_import import region_of_producer
from asynctensor._tensor.foreign import describers
from asynctensor._tensor.tensor import Tensor
from asynctensor._trees.walk import PLAIN_TYPES
from asynctensor._types import Array
from asynctensor.layout._dtypes import DType


class ForeignArrays(Framework):
    """Those of any other library, through DLPack or an array interface. They are sources and `out`, never results."""

    name = "foreign"

    def describe(self, array: Array) -> Region:
        if hasattr(array, "__dlpack__"):
            try:
                return region_of_producer(array)
            except BufferError:  # an interface may still express its type or its strides
                if not (hasattr(array, "__cuda_array_interface__") or hasattr(array, "__array_interface__")):
                    raise
        if hasattr(array, "__cuda_array_interface__"):
            return region_of_cuda_interface(array)
        if hasattr(array, "__array_interface__"):
            return region_of_host_interface(array)
        raise TypeError("it offers neither DLPack nor an array interface for its data")


NUMPY, CUPY, TORCH, JAX, TENSOR = NumpyArrays(), CupyArrays(), TorchArrays(), JaxArrays(), OwnTensors()
PADDLE, FOREIGN = PaddleArrays(), ForeignArrays()
BY_NAME: dict[str, Framework] = {each.name: each for each in (NUMPY, CUPY, TORCH, JAX, TENSOR)}
_SAVED_FROM = {**BY_NAME, PADDLE.name: PADDLE}
_AS_TYPED = {**BY_NAME, "pt": TORCH, "pytorch": TORCH, "np": NUMPY, "flax": JAX}  # with the names in safetensors

_PROTOCOLS = ("__dlpack__", "__array_interface__", "__cuda_array_interface__")
ARRAY_TYPES: set[type] = {np.ndarray, Tensor}  # as far as they have been met
_by_type: dict[type, Framework | None] = {
    np.ndarray: NUMPY,
    Tensor: TENSOR,
    **dict.fromkeys((dict, list, tuple, *PLAIN_TYPES)),
}


def framework_of(value: object) -> Framework | None:
    """None for what is not an array."""
    try:
        return _by_type[type(value)]
    except KeyError:
        pass
    if isinstance(value, (*PLAIN_TYPES, type)):
        return None
    if isinstance(value, np.ndarray):
        return NUMPY
    for framework, class_name in ((TORCH, "Tensor"), (CUPY, "ndarray"), (JAX, "Array")):
        if isinstance(value, getattr(sys.modules.get(framework.name), class_name, ())):
            return _learn(type(value), framework)
    if is_paddle_array(value):
        return _learn(type(value), PADDLE)
    # Looked up without being called: such a property may be slow, or raise for an array that is unusable.
    own = getattr(value, "__dict__", {})
    return FOREIGN if any(hasattr(type(value), name) or name in own for name in _PROTOCOLS) else None


def _learn(kind: type, framework: Framework) -> Framework:
    _by_type[kind] = framework
    ARRAY_TYPES.add(kind)
    return framework


def frameworks_of(arrays: list[Array]) -> list[Framework]:
    known = list(map(_by_type.get, map(type, arrays)))
    return [framework_of(array) or FOREIGN for array in arrays] if None in known else known  # type: ignore[return-value]


def is_array(value: object) -> bool:
    return (_by_type.get(type(value)) or framework_of(value)) is not None


def describe_for_tensor(array: Array) -> tuple[Region, str] | None:
    """A `Tensor` follows the backend's current streams, so those are ordered after the array's framework's."""
    framework = framework_of(array)
    if framework is None:
        return None
    region = framework.describe(array)
    if not region.place.is_host:
        order_current_after(region.place, framework.current_streams(region.place) or ())
    if framework is TORCH:
        find = TORCH.find_moved([array], Regions.of([copy(region)]))
        region.owner = Loan(region.owner, lambda: find() is not None)
    return region, framework.name


describers.append(describe_for_tensor)


def requested_framework(name: str | None, place: Place | None) -> Framework | None:
    """The caller's `framework=`, checked. None and "saved" leave the choice to each array."""
    if name is None or name == "saved":
        return None
    framework = _AS_TYPED.get(name.lower()) if isinstance(name, str) else None
    if framework is None:
        raise ValueError(f"framework is {name!r}; it must be one of {', '.join(map(repr, [*BY_NAME, 'saved']))}")
    if place is not None and not (is_installed(framework) and framework.lives_on(place)):
        if is_installed(framework):
            raise PlaceError(f"{name} arrays cannot live on {place} here; framework='tensor' works on every place")
        raise ModuleNotFoundError(f"framework={name!r} needs {framework.module}, which is not installed")
    return framework


def is_installed(framework: Framework) -> bool:
    module = framework.module
    return module is None or module in sys.modules or importlib.util.find_spec(module) is not None


def imported_frameworks() -> frozenset[Framework]:
    """Those whose arrays the program is ready to be given."""
    return frozenset([NUMPY, TENSOR, *(each for each in (TORCH, CUPY, JAX, PADDLE) if each.name in sys.modules)])


def framework_of_origin(origin: str) -> Framework | None:
    """The one that a file says an array was saved from. A colon in `origin` is followed by the kind of place."""
    return _SAVED_FROM.get(origin.partition(":")[0])


def native_frameworks(place: Place, imported: Collection[Framework]) -> list[Framework]:
    """The kinds of array for a result that has none of its own, best first. The last is ours, which always serves."""
    if place.is_host:
        return [NUMPY, TENSOR]
    names = frameworks_on(place)
    preferred: list[Framework] = []
    if TORCH.name in names and TORCH in imported:
        preferred.append(TORCH)
    if names:
        preferred.append(BY_NAME[names[0]])
    return [*preferred, TENSOR]


def first_that_serves(candidates: Iterable[Framework | None], place: Place, dtype: DType) -> Framework:
    for framework in candidates:
        if (
            framework is not None
            and is_installed(framework)
            and framework.lives_on(place)
            and has_dtype(framework, dtype)
        ):
            return framework
    return TENSOR


def has_dtype(framework: Framework, dtype: DType) -> bool:
    try:
        framework.check_dtype(dtype)
    except TypeError:
        return False
    return True
