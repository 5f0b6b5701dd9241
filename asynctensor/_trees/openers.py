"""One level of whatever is not a list, a tuple or a mapping: registered pytrees, composite arrays and other values.

A file holds a pytree as a dict of its children. It holds the others as a dict with a tag, which says how to make them.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from asynctensor._errors import AsyncTensorError, FormatError
from asynctensor._trees import composites
from asynctensor._trees.composites import KEY, SUBCLASS
from asynctensor._trees.values import KINDS, member_of

TAGS = frozenset({KEY, SUBCLASS, *KINDS})
_NAMESPACES = ("namespace", "simple_namespace")  # their parts have names of their own


class Opened(NamedTuple):
    parts: dict[Any, Any]
    build: Callable[[dict[Any, Any]], Any]  # the same type, around other parts
    tag: str | None = None


def open_composite(node: object) -> Opened | None:
    tag = composites.composite_tag(node)
    if tag == KEY:
        return Opened(composites.key_parts(node), composites.key_from, tag)
    return Opened(composites.subclass_parts(node), partial(composites.subclass_like, node), tag) if tag else None


def open_pytree(node: object) -> Opened | None:
    """What JAX keeps beside the children, such as a TrainState's functions, stays in `build`."""
    if (tree_util := getattr(sys.modules.get("jax"), "tree_util", None)) is None:  # another thread may be importing it
        return None
    children, structure = tree_util.tree_flatten_with_path(node, is_leaf=lambda each: each is not node)
    if structure.num_nodes == structure.num_leaves:
        return None
    parts = {_plain_key(key): child for (key,), child in children}
    if len(parts) < len(children):
        parts = {position: child for position, (_, child) in enumerate(children)}
    return Opened(parts, lambda new: structure.unflatten(new.values()))


def _plain_key(entry: object) -> str | int:
    key = next((getattr(entry, name) for name in ("key", "name", "idx") if hasattr(entry, name)), entry)
    return key if type(key) is int else str(key)


def open_value(node: object) -> Opened | None:
    """None also for a value that could not be made again, which the caller then refuses by name."""
    tag = next((tag for tag, kind in KINDS.items() if kind.matches(node)), None)
    if tag is None:
        return None
    try:
        parts = KINDS[tag].take_apart(node)
    except TypeError:
        return None
    if tag in ("set", "frozenset") and not all(map(_stays_hashable, parts)):
        return None
    build = (lambda new: member_of(type(node), new["value"])) if tag == "enum" else partial(build_tagged, tag)
    return Opened(dict(parts) if tag in _NAMESPACES else {"value": parts}, build, tag)


def _stays_hashable(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_stays_hashable, value))
    is_plain = value is None or isinstance(value, int | float | str | bytes | sys.modules["numpy"].generic)
    return is_plain or open_value(value) is not None


def build_tagged(tag: str, parts: dict[Any, Any], what: str = "the tree") -> Any:
    try:
        if tag in KINDS:
            return KINDS[tag].put_together(parts if tag in _NAMESPACES else parts["value"])
        return composites.key_from(parts) if tag == KEY else composites.subclass_from(parts)
    except AsyncTensorError:
        raise
    except Exception as error:  # the parts come from a file
        raise FormatError(f"{what} is a {tag} that cannot be made: {error!r:.200}") from None
