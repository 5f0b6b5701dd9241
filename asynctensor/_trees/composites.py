"""Arrays that are made of other arrays: JAX's typed random keys, and tensor subclasses that can flatten themselves.

Each comes apart into a dict of those arrays and of plain values, which say what they mean.
"""

import dataclasses
import sys
from collections.abc import Mapping
from functools import cache
from typing import Any

from asynctensor._errors import AsyncTensorError
from asynctensor._trees.values import name_of
from asynctensor._types import Array

# These are part of the file format.
KEY, SUBCLASS = "jax_key", "tensor_subclass"
ABOUT = "__subclass__"
_CLASS = "__class__"


@cache
def may_be_composite(cls: type) -> bool:
    """Of a class of arrays. It spares the usual ones a closer look."""
    return hasattr(cls, "__tensor_unflatten__") or (cls.__module__.startswith("jax") and cls.__name__ != "ArrayImpl")


def composite_tag(value: object) -> str | None:
    jax = sys.modules.get("jax")
    torch = sys.modules.get("torch")
    cls = type(value)
    # Another thread may still be importing either.
    if jax is not None and hasattr(jax, "numpy") and isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        return KEY if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key) else None
    is_wrapper = (
        torch is not None
        and hasattr(torch, "Tensor")
        and isinstance(value, torch.Tensor)
        and hasattr(cls, "__tensor_unflatten__")
        and value.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    )
    # The parts of a DTensor are one rank's only, and a nested tensor has no shape to store.
    return SUBCLASS if is_wrapper and not cls.__module__.startswith(("torch.distributed", "torch.nested")) else None


def key_parts(key: Array) -> dict[str, Any]:
    import jax

    if not isinstance(key, jax.ShapeDtypeStruct):
        if not isinstance(key, jax.core.Tracer) and key.is_deleted():  # which a template may be
            return key_parts(
                jax.ShapeDtypeStruct(key.shape, key.dtype, sharding=key.sharding if key.committed else None)
            )
        return {"key_data": jax.random.key_data(key), "impl": str(jax.random.key_impl(key))}
    found = []

    def trace(traced: Array) -> Array:
        found.append(str(jax.random.key_impl(traced)))
        return jax.random.key_data(traced)

    data = jax.eval_shape(trace, jax.ShapeDtypeStruct(key.shape, key.dtype))
    return {"key_data": jax.ShapeDtypeStruct(data.shape, data.dtype, sharding=key.sharding), "impl": found[0]}


def key_from(parts: Mapping[str, Any]) -> Array:
    """In another framework, a key is its data."""
    data = parts["key_data"]
    jax = sys.modules.get("jax")
    if jax is None or not isinstance(data, getattr(jax, "Array", ())):
        return data
    return jax.random.wrap_key_data(data, impl=parts["impl"])


def subclass_parts(tensor: Array) -> dict[str, Any]:
    names, context = tensor.__tensor_flatten__()
    about = {
        "class": name_of(type(tensor)),
        "shape": tuple(tensor.shape),
        "stride": tuple(tensor.stride()),
        "context": _with_class_names(context),
    }
    return {name: getattr(tensor, name) for name in names} | {ABOUT: about}


def subclass_like(original: Array, parts: Mapping[str, Any]) -> Any:
    torch = sys.modules["torch"]
    inner = {name: part for name, part in parts.items() if name != ABOUT}
    if not _are_tensors(inner):
        return dict(parts)
    context = original.__tensor_flatten__()[1]
    tensor = type(original).__tensor_unflatten__(inner, context, original.shape, original.stride())
    return torch.nn.Parameter(tensor, original.requires_grad) if isinstance(original, torch.nn.Parameter) else tensor


def subclass_from(parts: Mapping[str, Any]) -> Any:
    """With no template, only the classes that `torch.load(weights_only=True)` trusts are made. Others stay dicts."""
    about = parts[ABOUT]
    inner = {name: part for name, part in parts.items() if name != ABOUT}
    if not _are_tensors(inner):
        return dict(parts)
    torch = sys.modules["torch"]
    allowed = [each[0] if isinstance(each, tuple) else each for each in torch.serialization.get_safe_globals()]
    trusted: dict[str, Any] = {name_of(each): each for each in allowed if isinstance(each, type)}
    try:
        cls = trusted[about["class"]]
        context = _with_classes(about["context"], trusted)
    except KeyError:
        return dict(parts)
    try:
        return cls.__tensor_unflatten__(inner, context, torch.Size(about["shape"]), about["stride"])
    except Exception as error:  # not a FormatError, which would count as damage
        raise AsyncTensorError(
            f"a stored {cls.__name__} cannot be made again ({error!r:.300}); its library may have changed. "
            'With framework="numpy" it is read as a dict of its parts'
        ) from error


def _are_tensors(parts: Mapping[str, Any]) -> bool:
    """Some subclasses list the parts that they do without, as None."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor is not None and all(part is None or isinstance(part, tensor) for part in parts.values())


def _with_class_names(value: Any) -> Any:
    if dataclasses.is_dataclass(type(value)):
        fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        return {_CLASS: name_of(type(value)), **_with_class_names(fields)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return {_CLASS: name_of(type(value)), **_with_class_names(value._asdict())}
    if type(value) is dict:
        return {key: _with_class_names(each) for key, each in value.items()}
    return type(value)(map(_with_class_names, value)) if type(value) in (list, tuple) else value


def _with_classes(value: Any, trusted: Mapping[str, Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_with_classes(each, trusted) for each in value)
    if type(value) is not dict:
        return value
    fields = {key: _with_classes(each, trusted) for key, each in value.items() if key != _CLASS}
    if _CLASS not in value:
        return fields
    cls = trusted[value[_CLASS]]
    if issubclass(cls, tuple):
        return cls(**fields)
    if not dataclasses.is_dataclass(cls):
        raise KeyError(value[_CLASS])
    made: Any = object.__new__(trusted[value[_CLASS]])
    for name, field in fields.items():
        object.__setattr__(made, name, field)
    return made
