"""Leaves that are stored as a mapping of host arrays and plain values, such as a `MapTensor`."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from asynctensor._trees.walk import PLAIN_TYPES, Branch, Slot
from asynctensor._types import Skeleton

KEPT = object()


@runtime_checkable
class StoredObject(Protocol):
    _stored_type: str

    def _stored_state(self, previous: Any = None) -> Any:
        """Start to take a snapshot, in order with the object's other calls.

        Gives a Transfer of a flat dict of NumPy arrays and plain values that nobody changes afterwards.

        `previous` is a Future, which the snapshot waits for while it keeps its turn. It gives an empty dict, or a
        state of this same object that the caller has stored and can still reach, with KEPT for each array.
        The new state may then have KEPT under any of those names, for "as before".
        """


# By `_stored_type`: a blocking function of (state, place, from_peer) that makes the object again.
revivers: dict[str, Callable[[dict[str, Any], Any, bool], Any]] = {}


def is_object(node: Skeleton) -> bool:
    """Whether a node of a file's tree is the state of a stored object."""
    return type(node) is Branch and node.kind == "object"


def has_arrays(node: Skeleton) -> bool:
    """Whether a node is, or holds, an array or a stored object."""
    if type(node) is Branch:
        return any(map(has_arrays, node.children))
    return type(node) is Slot or (not isinstance(node, PLAIN_TYPES) and isinstance(node, StoredObject))
