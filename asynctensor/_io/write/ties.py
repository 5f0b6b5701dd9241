"""`ties="once"`: leave out all names but the first of a tensor that has several."""

from collections.abc import Mapping
from dataclasses import replace

from asynctensor._engine.regions import pick
from asynctensor._interop.capture import Captured
from asynctensor._trees.parts import composite_of_slots
from asynctensor._trees.walk import Branch, Flat, Slot
from asynctensor._types import Skeleton


def without_ties(captured: Captured) -> Flat | None:
    """The tree with each tensor under its first name only, or None if that is how it is."""
    parts = composite_of_slots(captured.skeleton)  # which could not be made again without one of them
    dropped = captured.ties().keys() - parts.keys()
    if not dropped:
        return None
    kept = [row for row in range(len(captured.names)) if row not in dropped]
    skeleton = _pruned(captured.skeleton, {row: Slot(position) for position, row in enumerate(kept)})
    return Flat(skeleton, pick(captured.names, kept), pick(captured.leaves, kept))


def _pruned(node: Skeleton, slots: Mapping[int, Slot]) -> Skeleton:
    """An array that has no new slot leaves a mapping, and is None in a sequence, whose other items keep their names."""
    if type(node) is Slot:
        return slots.get(node)
    if type(node) is not Branch:
        return node
    stays = [
        position
        for position, child in enumerate(node.children)
        if node.kind in ("list", "tuple") or type(child) is not Slot or child in slots
    ]
    children = [_pruned(child, slots) for child in pick(node.children, stays)]
    return replace(node, keys=pick(node.keys, stays), children=children)
