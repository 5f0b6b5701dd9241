"""Objects that keep a state of their own, such as a model, an optimizer, a loader or a `torch.Generator`."""

import dataclasses
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping, Set
from typing import Any, NamedTuple

from asynctensor._trees.walk import MAX_DEPTH, child_name, too_deep
from asynctensor._types import Tree

_PLAIN = frozenset({type(None), bool, int, float, str, bytes})


def has_state(value: object) -> bool:
    """accelerate's loaders all have the methods, but only some have a state."""
    has_methods = all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))
    return has_methods and bool(getattr(value, "use_stateful_dataloader", True))


def is_stateful(value: object) -> bool:
    if isinstance(value, Mapping) and not hasattr(type(value), "state_dict"):  # its attributes may be its items
        return False
    return _is_generator(value) or (has_state(value) and not isinstance(value, type))


def state_of(holder: Any) -> Tree:
    return holder.get_state() if _is_generator(holder) else holder.state_dict()


def load_into(holder: Any, state: Tree) -> None:
    if _is_generator(holder):
        holder.set_state(state)
    else:
        holder.load_state_dict(state)


def _is_generator(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("torch"), "Generator", None)


def items_of(node: Any) -> dict[Any, Any] | None:
    """The children of a container or a dataclass. None for anything else."""
    if isinstance(node, Mapping):
        return dict(node)
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if dataclasses.is_dataclass(type(node)):
        return {each.name: getattr(node, each.name) for each in dataclasses.fields(node) if hasattr(node, each.name)}
    return None


def replace_leaves(
    tree: Tree,
    for_leaf: Callable[[str | None, Any], Any],
    for_holder: Callable[[str | None, Any], Tree] | None = None,
    skipped_types: Set[type] = frozenset(),
) -> Tree:
    """Replace the leaves that are not plain values. What `for_holder` gives for an object is walked in turn.

    A container in which nothing changes is given as it is, and any other as the kind that a file would hold.
    """
    return _Replacing(for_leaf, for_holder, _PLAIN.union(skipped_types)).walk(tree, None, 0)


class _Replacing(NamedTuple):
    for_leaf: Callable[[str | None, Any], Any]
    for_holder: Callable[[str | None, Any], Tree] | None
    skipped: frozenset[type]

    def walk(self, node: Tree, name: str | None, depth: int) -> Tree:
        if type(node) in self.skipped:
            return node
        if type(node) is dict and self.skipped.issuperset(map(type, node.values())):  # an optimizer has thousands
            return node
        if depth > MAX_DEPTH:
            raise too_deep(name)
        if self.for_holder is not None and is_stateful(node):
            return self.walk(self.for_holder(name, node), name, depth + 1)
        items = items_of(node)
        if items is None:
            return self.for_leaf(name, node)
        if self.skipped.issuperset(map(type, items.values())):
            return node
        new = {key: self.walk(child, child_name(name, key), depth + 1) for key, child in items.items()}
        if all(new[key] is child for key, child in items.items()):
            return node
        return _container_like(node, new)


def _container_like(node: object, items: dict[Any, Any]) -> Tree:
    if isinstance(node, list):
        return list(items.values())
    if isinstance(node, tuple):
        return tuple(items.values())
    if not isinstance(node, OrderedDict):
        return items
    ordered = OrderedDict(items)
    if "_metadata" in vars(node):
        vars(ordered)["_metadata"] = vars(node)["_metadata"]
    return ordered
