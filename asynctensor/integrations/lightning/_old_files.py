"""Read the checkpoints of release 0.1: safetensors files, with tagged dicts for the values that a tree cannot hold.

Reading imports nothing and calls no function that a file names: classes and functions are only
looked up, among the modules that the program has imported itself.
"""

import dataclasses
import enum
import inspect
import json
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from lightning.fabric.utilities.data import AttributeDict

import asynctensor
from asynctensor import FormatError, NewerFormat
from asynctensor._background import Location
from asynctensor._trees.values import KINDS, find
from asynctensor._trees.walk import flatten, unflatten

_TAG = "__asynctensor__"
_VERSION_KEY = "asynctensor_lightning"
_VERSION = "1"
_ORDERS_KEY = "asynctensor_lightning_dim_orders"

_FACTORIES = {each.__name__: each for each in (list, dict, set, int, float, str, bool, tuple)}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}


def load(file: Location, map_location: Any) -> Any:
    """Read any safetensors file. A function or dict in `map_location` is asked once, for all tensors."""
    checkpoint = _load_on_host(file)
    restore = torch.serialization._get_restore_location(map_location)
    device = restore(torch.UntypedStorage(0), "cpu").device
    if device.type == "cpu":
        return checkpoint
    skeleton, _, tensors = flatten(checkpoint, torch.is_tensor, keep_types=True)
    return unflatten(skeleton, asynctensor.tensor_copy(tensors, device).result())


def _load_on_host(file: Location) -> Any:
    with asynctensor.open(file) as opened:
        metadata = opened.metadata
    version = metadata.get(_VERSION_KEY)
    if version is None:  # another program's file
        return asynctensor.load(file, framework="torch").result()
    if version != _VERSION:
        raise NewerFormat(
            f"{file.name} is a Lightning checkpoint of format version {version:.20}, and this release of "
            f"asynctensor reads version {_VERSION}; upgrade asynctensor"
        )
    tree = asynctensor.load(file, framework="saved").result()
    if _ORDERS_KEY in metadata:
        tree = _in_dim_orders(tree, metadata[_ORDERS_KEY], file.name)
    return _decode(tree, file.name)


def _in_dim_orders(tree: Any, orders_as_json: str, what: str) -> Any:
    skeleton, names, tensors = flatten(tree, torch.is_tensor)
    try:
        orders = json.loads(orders_as_json)
        for row, (name, tensor) in enumerate(zip(names, tensors, strict=True)):
            if name in orders:
                tensors[row] = torch.empty_permuted(tensor.shape, orders[name], dtype=tensor.dtype).copy_(tensor)
    except (ValueError, TypeError, RuntimeError) as error:
        raise FormatError(f"{_ORDERS_KEY} in {what} is damaged: {error!s:.200}") from None
    return unflatten(skeleton, tensors)


def _decode(tree: Any, what: str) -> Any:
    skeleton, _, tagged = flatten(tree, lambda node: type(node) is dict and _TAG in node)
    return unflatten(skeleton, [_untagged(node, what) for node in tagged])


def _untagged(node: dict[str, Any], what: str) -> Any:
    tag = node[_TAG]
    if type(tag) is not str or tag not in _MAKERS:
        raise NewerFormat(f"{what} holds a value of the unknown kind {tag!r:.60}; upgrade asynctensor")
    parts = _decode(node.get("value"), what)
    try:
        return _MAKERS[tag](parts)
    except Exception as error:  # the parts come from a file, and the classes from the user's program
        raise FormatError(
            f"{what} holds a value of the kind {tag!r} that cannot be made again: {error!s:.300}. "
            "asynctensor.load reads the file with such values left as dicts"
        ) from error


def _look_up(reference: str, suits: Callable[[Any], bool]) -> Any:
    found = find(reference)
    if found is None:
        raise LookupError(f"{reference} is not there; import its module before loading")
    if not suits(found):
        raise TypeError(f"{reference} is no longer what it was")
    return found


def _is_definition(value: object) -> bool:
    return isinstance(value, type | FunctionType | BuiltinFunctionType)


def _subclass_of(base: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, type) and issubclass(value, base)


def _enum(parts: list[Any]) -> Any:
    cls = _look_up(parts[0], _subclass_of(enum.Enum))
    return cls[parts[1]] if isinstance(parts[1], str) else cls(parts[1])


def _named_tuple(parts: list[Any]) -> Any:
    cls = _look_up(parts[0], _subclass_of(tuple))
    return tuple.__new__(cls, [parts[1][field] for field in cls._fields])


def _dataclass(parts: list[Any]) -> Any:
    value = object.__new__(_look_up(parts[0], dataclasses.is_dataclass))
    for name, field in parts[1].items():
        object.__setattr__(value, name, field)
    return value


# What makes a value from its parts, by its tag.
_MAKERS: dict[str, Callable[[Any], Any]] = {
    **{tag: kind.put_together for tag, kind in KINDS.items()},
    "pairs": lambda parts: _MAPPINGS[parts[0]](dict(zip(parts[1], parts[2], strict=True))),
    "attribute_dict": AttributeDict,
    "defaultdict": lambda parts: defaultdict(parts[0] and _FACTORIES[parts[0]], parts[1]),
    "torch_size": torch.Size,
    "omegaconf": lambda parts: _look_up("omegaconf:OmegaConf", inspect.isclass).create(parts),
    "enum": _enum,  # stricter than that of KINDS
    "definition": lambda reference: _look_up(reference, _is_definition),
    "named_tuple": _named_tuple,
    "dataclass": _dataclass,
}
