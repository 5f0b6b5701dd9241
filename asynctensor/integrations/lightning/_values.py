"""Values that a tree cannot hold, such as hyper-parameters, to and from tagged dicts that it can.

Reading imports nothing and calls no function that a file names: classes and functions are only
looked up, among the modules that the program has imported itself.
"""

import dataclasses
import enum
import inspect
import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from lightning.fabric.utilities.data import AttributeDict

from asynctensor import FormatError, LimitError, NewerFormat
from asynctensor._interop.frameworks.registry import is_array
from asynctensor._trees.values import KINDS, Kind, exactly, find
from asynctensor._trees.walk import MAX_DEPTH, PLAIN_TYPES, child_name, flatten, unflatten

TAG = "__asynctensor__"

_FACTORIES = {each.__name__: each for each in (list, dict, set, int, float, str, bool, tuple)}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}


def encode(value: Any, name: str | None = None, depth: int = 0) -> Any:
    """New containers around the same arrays. Raises TypeError for a value that only a pickle could hold."""
    if depth > MAX_DEPTH // 3:  # a tagged value takes up to three levels
        raise LimitError(f"the checkpoint is nested too deeply at {str(name)[:60]!r}; does it contain itself?")
    skeleton, names, leaves = flatten(value, lambda node: is_array(node) or _needs_tag(node))
    paths = [child_name(name, inner) if inner else name for inner in names]
    return unflatten(
        skeleton,
        [leaf if is_array(leaf) else _tagged(leaf, path, depth) for path, leaf in zip(paths, leaves, strict=True)],
    )


def _needs_tag(node: Any) -> bool:
    if type(node) in (dict, OrderedDict, Counter):
        return not _has_plain_keys(node)
    return type(node) not in (list, tuple) and (isinstance(node, enum.Enum) or not isinstance(node, PLAIN_TYPES))


def _has_plain_keys(mapping: Mapping[Any, Any]) -> bool:
    return TAG not in mapping and all(type(key) in (str, int) for key in mapping)


def _tagged(value: Any, name: str | None, depth: int) -> Any:
    tag = next((tag for tag, kind in _KINDS.items() if kind.matches(value)), None)
    try:
        parts = _as_builtin(value) if tag is None else _KINDS[tag].take_apart(value)
    except TypeError as reason:
        raise TypeError(
            f"{name or 'the checkpoint'!r} is a {type(value).__module__}.{type(value).__qualname__}, which cannot be "
            f"saved: {reason}. Leave it out with save_hyperparameters(ignore=...), or replace it with plain values "
            "in on_save_checkpoint or state_dict"
        ) from None
    parts = encode(parts, name, depth + 1)
    return parts if tag is None else {TAG: tag, "value": parts}


def _as_builtin(value: Any) -> Any:
    """Other containers come back as the plain ones, as in every tree."""
    if isinstance(value, Mapping):
        return OrderedDict(value) if isinstance(value, OrderedDict) else dict(value)
    if isinstance(value, list | tuple):
        return list(value) if isinstance(value, list) else tuple(value)
    raise TypeError("only a pickle could hold it")


def decode(tree: Any, what: str) -> Any:
    skeleton, _, tagged = flatten(tree, lambda node: type(node) is dict and TAG in node)
    return unflatten(skeleton, [_untagged(node, what) for node in tagged])


def _untagged(node: dict[str, Any], what: str) -> Any:
    tag = node[TAG]
    if type(tag) is not str or tag not in _KINDS:
        raise NewerFormat(f"{what} holds a value of the unknown kind {tag!r:.60}; upgrade asynctensor")
    parts = decode(node.get("value"), what)
    try:
        return _KINDS[tag].put_together(parts)
    except Exception as error:  # the parts come from a file, and the classes from the user's program
        raise FormatError(
            f"{what} holds a value of the kind {tag!r} that cannot be made again: {error!s:.300}. "
            "asynctensor.load reads the file with such values left as dicts"
        ) from error


def _reference(target: Any) -> str:
    for path in (target.__qualname__, target.__name__):  # PyTorch's own functions are found only by the second
        reference = f"{target.__module__}:{path}"
        if find(reference) is target:
            return reference
    raise TypeError(f"{target.__qualname__} is not at the top level of a module, where it could be found again")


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


def _enum_parts(member: enum.Enum) -> list[Any]:
    is_named = member.name in type(member).__members__  # a union of flags is not
    return [_reference(type(member)), member.name if is_named else member.value]


def _enum(parts: list[Any]) -> Any:
    cls = _look_up(parts[0], _subclass_of(enum.Enum))
    return cls[parts[1]] if isinstance(parts[1], str) else cls(parts[1])


def _named_tuple(parts: list[Any]) -> Any:
    cls = _look_up(parts[0], _subclass_of(tuple))
    return tuple.__new__(cls, [parts[1][field] for field in cls._fields])


def _dataclass_parts(value: Any) -> list[Any]:
    fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if hasattr(value, each.name)}
    return [_reference(type(value)), fields | getattr(value, "__dict__", {})]


def _dataclass(parts: list[Any]) -> Any:
    value = object.__new__(_look_up(parts[0], dataclasses.is_dataclass))
    for name, field in parts[1].items():
        object.__setattr__(value, name, field)
    return value


def _defaultdict_parts(value: defaultdict[Any, Any]) -> list[Any]:
    factory = value.default_factory
    if factory is not None and factory not in _FACTORIES.values():
        raise TypeError(f"its default_factory is none of {', '.join(_FACTORIES)}")
    return [factory and factory.__name__, dict(value)]


def _pairs(mapping: Mapping[Any, Any]) -> list[Any]:
    kind = next(kind for kind, cls in _MAPPINGS.items() if type(mapping) is cls)
    return [kind, list(mapping), list(mapping.values())]


def _is_omegaconf(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("omegaconf"), "Container", ()))


def _omegaconf() -> Any:
    return _look_up("omegaconf:OmegaConf", inspect.isclass)


# The tags are part of the file format. The first kind that matches is taken.
_KINDS: dict[str, Kind] = {
    "pairs": Kind(
        lambda value: type(value) in _MAPPINGS.values(),
        _pairs,
        lambda parts: _MAPPINGS[parts[0]](dict(zip(parts[1], parts[2], strict=True))),
    ),
    "attribute_dict": exactly(AttributeDict, dict),
    "defaultdict": exactly(
        defaultdict, _defaultdict_parts, lambda parts: defaultdict(parts[0] and _FACTORIES[parts[0]], parts[1])
    ),
    **KINDS,
    "torch_size": exactly(torch.Size, list),
    "omegaconf": Kind(
        _is_omegaconf, lambda value: _omegaconf().to_container(value), lambda parts: _omegaconf().create(parts)
    ),
    "enum": Kind(lambda value: isinstance(value, enum.Enum), _enum_parts, _enum),  # stricter than that of KINDS
    "definition": Kind(_is_definition, _reference, lambda reference: _look_up(reference, _is_definition)),
    "named_tuple": Kind(
        lambda value: isinstance(value, tuple) and hasattr(value, "_asdict"),
        lambda value: [_reference(type(value)), value._asdict()],
        _named_tuple,
    ),
    "dataclass": Kind(dataclasses.is_dataclass, _dataclass_parts, _dataclass),
}
