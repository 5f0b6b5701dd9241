"""Take a tree apart into a skeleton and its arrays, and put it together again.

A skeleton has a `Branch` for each container, a `Slot` with its number for each array, and plain values as they are. It
is what a file describes, and what every verb builds its result from. A branch that must become one of the caller's own
types, or a value such as a path, has a `rebuild` function for that.
"""

import copy
import dataclasses
import enum
from argparse import Namespace
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence, Set
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from asynctensor._errors import LimitError
from asynctensor._trees import openers
from asynctensor._trees.composites import KEY, SUBCLASS, may_be_composite
from asynctensor._types import Skeleton, Tree

MAX_DEPTH = 100
PLAIN_TYPES = (type(None), bool, int, float, str, bytes, np.generic)
ABSENT = object()
MAPPING_KINDS = ("dict", "ordered", "counter")
SEQUENCE_KINDS = ("list", "tuple")
_VALUES_THAT_HOLD_ARRAYS = (deque, SimpleNamespace, Namespace)


class Opens(enum.IntEnum):
    """What a walk takes apart. Each includes the one before it."""

    CONTAINERS = 0
    STATES = 1  # dataclasses, namespaces, deques, registered JAX pytrees, and arrays that are made of other arrays
    VALUES = 2  # paths, sets and the like, which a file holds in parts


class Slot(int):
    """Stands in a skeleton for the array with this index."""

    __slots__ = ()


@dataclasses.dataclass(slots=True)
class Branch:
    """A container as it was when captured. Its children are branches, slots and plain values."""

    kind: str  # "dict", "ordered", "counter", "list", "tuple", "tagged" or "object"
    keys: Sequence[Any]
    children: list[Any]
    metadata: Any = None  # the skeleton of an OrderedDict's `_metadata`, which PyTorch reads; a tag; an object's type
    rebuild: Callable[[Sequence[Any], list[Any]], Any] | None = None  # makes the caller's own container type
    original: Any = None  # the composite array that it was
    type_name: str = ""  # of a named tuple that `rebuild` makes


class Flat(NamedTuple):
    skeleton: Skeleton
    names: list[str]
    leaves: list[Any]


def flatten(
    tree: Tree,
    is_array: Callable[[Any], bool],
    *,
    keep_types: bool = False,
    array_types: Set[type] = frozenset(),
    opens: Opens = Opens.CONTAINERS,
) -> Flat:
    """Capture the containers of `tree`. Leaves that are not arrays stay in the skeleton.

    With `keep_types`, named tuples, dataclasses and mapping types come back as what they were. `is_array` is not
    asked about a container whose children all have `array_types`.
    """
    names: list[str] = []
    leaves: list[Any] = []
    return Flat(_capture(tree, None, 0, (is_array, array_types, keep_types, opens, names, leaves)), names, leaves)


def unflatten(skeleton: Skeleton, leaves: Sequence[Any] | Mapping[int, Any]) -> Tree:
    """Build new containers around `leaves`. One that is ABSENT leaves a mapping, and is None in a sequence."""
    if type(skeleton) is Slot:
        return leaves[skeleton]
    if type(skeleton) is not Branch:
        return skeleton
    values = [leaves[child] if type(child) is Slot else unflatten(child, leaves) for child in skeleton.children]
    if skeleton.rebuild is not None:
        return skeleton.rebuild(skeleton.keys, values)
    if skeleton.kind in ("list", "tuple"):
        values = [None if value is ABSENT else value for value in values]
        return values if skeleton.kind == "list" else tuple(values)
    items = {key: value for key, value in zip(skeleton.keys, values, strict=True) if value is not ABSENT}
    if skeleton.kind in ("dict", "object"):
        return items
    if skeleton.kind == "counter":
        return Counter(items)
    ordered = OrderedDict(items)
    if skeleton.metadata is not None:
        vars(ordered)["_metadata"] = unflatten(skeleton.metadata, leaves)
    return ordered


def child_name(parent: str | None, key: object) -> str:
    """A leaf's name is its path joined with dots. The root has no name."""
    text = key if type(key) is str else spelled(key)
    return text if parent is None else f"{parent}.{text}"


def spelled(key: object) -> str:
    """A subclass of str or int, such as an enum, is spelled as the plain value that a file keeps of it."""
    if type(key) is int or isinstance(key, bool | np.generic):
        return str(key)
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, int):
        return int.__repr__(key)
    return str(key)


def too_deep(name: str | None) -> LimitError:
    return LimitError(f"the tree is nested more than {MAX_DEPTH} deep at {str(name)[:60]!r}; does it contain itself?")


def nodes(skeleton: Skeleton, name: str | None = None) -> Iterator[tuple[str, Any]]:
    """Every branch, slot and plain value with its name, parents first."""
    yield name or "", skeleton
    if type(skeleton) is Branch:
        for key, child in zip(skeleton.keys, skeleton.children, strict=True):
            yield from nodes(child, child_name(name, key))


def substituted(skeleton: Skeleton, replacements: Mapping[int, Skeleton]) -> Skeleton:
    """A copy in which the branches with these ids are replaced. Several reads may share the original."""
    if type(skeleton) is not Branch or not replacements:
        return skeleton
    if id(skeleton) in replacements:
        return replacements[id(skeleton)]
    return dataclasses.replace(skeleton, children=[substituted(child, replacements) for child in skeleton.children])


def slots_in(skeleton: Skeleton) -> Iterator[int]:
    if type(skeleton) is Slot:
        yield skeleton
    elif type(skeleton) is Branch:
        for child in skeleton.children:
            yield from slots_in(child)


def is_flat(skeleton: Skeleton) -> bool:
    """Whether the names of its arrays say all there is: it is a plain dict of them."""
    return (
        type(skeleton) is Branch
        and skeleton.kind == "dict"
        and {Slot}.issuperset(map(type, skeleton.children))
        and {str}.issuperset(map(type, skeleton.keys))
    )


_Walk = tuple[Callable[[Any], bool], Set[type], bool, Opens, list[str], list[Any]]


def _capture(node: Tree, name: str | None, depth: int, walk: _Walk) -> Skeleton:
    is_array, array_types, keep_types, opens, names, leaves = walk
    if not is_array(node):
        if (branch := _open(node, keep_types, opens)) is None:
            return node
    elif opens and may_be_composite(type(node)) and (opened := openers.open_composite(node)):  # type: ignore[arg-type]
        branch = _branch_of(opened, keep_types)
        branch.original = node
    else:
        names.append(name or "")
        leaves.append(node)
        return Slot(len(leaves) - 1)
    if depth >= MAX_DEPTH:
        raise too_deep(name)
    types = set(map(type, branch.children))
    if array_types >= types and not any(map(may_be_composite, types)):  # as in a state dict, which may hold 100,000
        keys = branch.keys
        key_types = set(map(type, keys))
        if key_types != {str}:
            keys = list(map(str if key_types <= {str, int} else spelled, keys))
        names += keys if name is None else map(f"{name}.".__add__, keys)
        leaves += branch.children
        branch.children = list(map(Slot, range(len(leaves) - len(keys), len(leaves))))
    else:
        branch.children = [
            _capture(child, child_name(name, key), depth + 1, walk)
            for key, child in zip(branch.keys, branch.children, strict=True)
        ]
    if branch.kind == "ordered" and branch.metadata is not None:
        branch.metadata = _capture(
            branch.metadata, name, depth + 1, (lambda _: False, set(), keep_types, opens, names, leaves)
        )
    return branch


def _open(node: Tree, keep_types: bool, opens: Opens) -> Branch | None:
    """One level of a container, or None for a leaf."""
    if isinstance(node, PLAIN_TYPES):
        return None
    cls = type(node)
    if isinstance(node, list | tuple):
        branch = Branch("list" if isinstance(node, list) else "tuple", range(len(node)), list(node))
        if keep_types and hasattr(cls, "_make"):
            branch.rebuild = lambda _, values: cls._make(values)
            branch.type_name = cls.__name__
        elif keep_types and cls not in (list, tuple):
            branch.rebuild = lambda _, values: cls(values)
        return branch
    if isinstance(node, Mapping):
        branch = Branch("dict", list(node.keys()), list(node.values()))
        if isinstance(node, OrderedDict):
            branch.kind = "ordered"
            branch.metadata = getattr(node, "_metadata", None)
        elif isinstance(node, Counter):
            branch.kind = "counter"
        if keep_types and cls not in (dict, OrderedDict, Counter):
            branch.rebuild = _mapping_builder(node, branch.children)
        return branch
    if opens and (opened := openers.open_pytree(node)):
        return _branch_of(opened, keep_types)
    if (keep_types or opens) and dataclasses.is_dataclass(cls):
        fields = [field.name for field in dataclasses.fields(node) if hasattr(node, field.name)]
        values = [getattr(node, field) for field in fields]
        return Branch("dict", fields, values, rebuild=_dataclass_filler(node) if keep_types else None)
    opens_value = opens is Opens.VALUES or (opens and cls in _VALUES_THAT_HOLD_ARRAYS)
    if opens_value and (opened := openers.open_value(node)):
        return _branch_of(opened, keep_types)
    return None


def _branch_of(opened: openers.Opened, keep_types: bool) -> Branch:
    parts, build, tag = opened
    rebuild = partial(build_from_parts, tag, build) if keep_types or tag else None
    return Branch("tagged" if tag else "dict", list(parts), list(parts.values()), tag, rebuild)


def build_from_parts(
    tag: str | None, build: Callable[[dict[Any, Any]], Any], keys: Sequence[Any], values: list[Any]
) -> Any:
    """A composite array that lacks a part is ABSENT itself."""
    parts = {key: value for key, value in zip(keys, values, strict=True) if value is not ABSENT}
    return ABSENT if tag in (KEY, SUBCLASS) and len(parts) < len(keys) else build(parts)


def _dataclass_filler(original: object) -> Callable[[Sequence[Any], list[Any]], Any]:
    """Fill a shallow copy, since constructors take any arguments and may check them."""
    template = copy.copy(original)

    def rebuild(fields: Sequence[Any], values: list[Any]) -> Any:
        result = copy.copy(template)
        for field, value in zip(fields, values, strict=True):
            object.__setattr__(result, field, value)
        return result

    return rebuild


def _mapping_builder(mapping: Mapping[Any, Any], old: list[Any]) -> Callable[[Sequence[Any], list[Any]], Any]:
    """A mutable mapping is copied and filled, as a dataclass is."""
    cls: Any = type(mapping)
    if not isinstance(mapping, MutableMapping):
        return lambda keys, values: cls(dict(zip(keys, values, strict=True)))
    kept = {id(value): value for value in old}
    template = _detached(mapping, dict(kept))

    def rebuild(keys: Sequence[Any], values: list[Any]) -> Any:
        result = _detached(template, dict(kept))
        for key, before, value in zip(keys, old, values, strict=True):
            was_there = cls.get(mapping, key) is value
            result[key] = value
            if not was_there and cls.get(mapping, key) is value:
                mapping[key] = before
                raise TypeError(f"a copy of a {cls.__name__} shares its items; give it a __copy__, or pass a dict")
        return result

    return rebuild


def _detached(node: object, copies: dict[int, Any]) -> Any:
    """A copy that shares no container with `node`, since a mapping may keep its items in any of them.

    `copies` has, by id, what stands for each object met so far. So `self.__dict__ = self` holds for the copy too.
    """
    if id(node) in copies or not isinstance(node, MutableMapping | list | set):
        return copies.get(id(node), node)
    cls: Any = type(node)
    copies_itself = hasattr(cls, "__copy__")
    # `copy.copy` asks the empty instance for attributes, which a `__getattr__` that looks up items cannot bear.
    is_bare = cls.__new__ is object.__new__ and not copies_itself
    result: Any = object.__new__(cls) if is_bare else copy.copy(node)
    copies[id(node)] = result
    if isinstance(node, dict):
        for key, value in dict.items(node):
            if (own := _detached(value, copies)) is not value:
                dict.__setitem__(result, key, own)
    elif isinstance(node, list):
        list.__setitem__(result, slice(None), [_detached(value, copies) for value in node])
    if not copies_itself:
        if cls.__dictoffset__:
            object.__setattr__(result, "__dict__", _detached(vars(node), copies))
        if isinstance(state := object.__getstate__(node), tuple):
            for slot, value in state[1].items():
                object.__setattr__(result, slot, _detached(value, copies))
    return result
