"""The trees of a step of many ranks: their containers and plain values, and which item each tensor is.

The first rank's tree is stored whole. Each rank's is stored as an *overlay*, in which a mark stands for each part that
is as in the first's. A tensor is the item of its own name, unless the rank lists another.

Ranks differ in two ways. A value *differs* if it is not the same on all that have it. A name is *partial* if only some
ranks have it in a mapping that holds tensors, as the layers of a pipeline's stage are.
"""

import json
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from asynctensor._errors import FormatError
from asynctensor._formats.checkpoint.sealed_json import Parser
from asynctensor._trees.describe import describe_tree, skeleton_of
from asynctensor._trees.objects import has_arrays, is_object
from asynctensor._trees.walk import MAPPING_KINDS, Branch, Slot, child_name
from asynctensor._types import Skeleton

_SAME = Branch("object", [], [], metadata="same")


class Rank(NamedTuple):
    overlay: Any  # described
    items: dict[str, str]  # by the names of tensors


class State(NamedTuple):
    tree: Any  # described
    ranks: list[Rank]
    origins: dict[str, str]  # by item, of those that were not PyTorch's on the host
    shardings: dict[str, str]  # by item, of those that were DTensors


class View(NamedTuple):
    """A tree to restore. The lists are by slot."""

    skeleton: Skeleton
    names: list[str]
    items: list[str]


def parse(parser: Parser, value: object) -> State:
    """The descriptions are checked when they are used."""

    def texts(mapping: object) -> dict[str, str]:
        return {key: parser.typed(text, str, "state") for key, text in parser.typed(mapping, dict, "state").items()}

    fields = parser.typed(value, dict, "state")
    ranks = [parser.typed(each, list, "state") for each in parser.typed(fields.get("ranks"), list, "state")]
    if {len(each) for each in ranks} != {2}:
        raise parser.malformed("state")
    checked = [Rank(overlay, texts(items)) for overlay, items in ranks]
    return State(fields.get("tree"), checked, texts(fields.get("origins")), texts(fields.get("shardings")))


def overlay_of(own: Skeleton, first_described: object) -> Any:
    """Describe a rank's tree by how it differs from the first's."""
    return describe_tree(_overlay(own, skeleton_of(first_described, None, "the first rank's state")))


def _overlay(own: Skeleton, first: Skeleton) -> Skeleton:
    if type(own) is not Branch or type(first) is not Branch or own.kind != first.kind or not has_arrays(own):
        if _text(own) == _text(first):
            return _SAME
        if type(own) is not Branch or type(first) is not Branch or own.kind not in MAPPING_KINDS:
            return own
    theirs = dict(zip(first.keys, first.children, strict=True))
    children = []
    for key, child in zip(own.keys, own.children, strict=True):
        children.append(_overlay(child, theirs[key]) if key in theirs else child)
    result = replace(own, children=children)
    if _text(result) == _text(replace(first, children=[_SAME] * len(theirs))):
        return _SAME
    return result


def _text(node: Skeleton) -> str:
    """Equal for equal values of equal types. Each process has an order of its own for a set."""
    if type(node) is Branch and node.kind == "tagged" and node.metadata in ("set", "frozenset"):
        return f"{node.metadata} {sorted(map(_text, getattr(node.children[0], 'children', ())))}"
    return json.dumps(describe_tree(node))


@dataclass
class Union:
    """All the ranks' trees in one. Where they differ, it has the value of the rank that was added first."""

    skeleton: Skeleton
    differing: dict[str, None] = field(default_factory=dict)  # names, in order
    partial: dict[str, None] = field(default_factory=dict)

    def add(self, tree: Skeleton) -> None:
        self.skeleton = self._merged(self.skeleton, tree, None)

    def _merged(self, ours: Skeleton, theirs: Skeleton, name: str | None) -> Skeleton:
        if ours is theirs:
            return ours
        if not _are_comparable(ours, theirs):
            if _text(ours) != _text(theirs):
                self.differing[name or ""] = None
            return ours
        items = dict(zip(ours.keys, ours.children, strict=True))
        others = dict(zip(theirs.keys, theirs.children, strict=True))
        for key in items | others:
            if key in items and key in others:
                items[key] = self._merged(items[key], others[key], child_name(name, key))
            else:
                self.partial[child_name(name, key)] = None
                items.setdefault(key, others.get(key))
        return replace(ours, keys=list(items), children=list(items.values()))


def _are_comparable(ours: Skeleton, theirs: Skeleton) -> bool:
    """Whether they are compared item by item, and not as two values."""
    if type(ours) is not Branch or type(theirs) is not Branch:
        return False
    are_mappings = ours.kind in MAPPING_KINDS and theirs.kind in MAPPING_KINDS
    if list(ours.keys) == list(theirs.keys):
        return are_mappings or (ours.kind == theirs.kind and has_arrays(ours))
    return are_mappings and (has_arrays(ours) or has_arrays(theirs))


class Trees:
    """The trees of a `State`. `what` names its checkpoint in errors."""

    def __init__(self, state: State, what: str) -> None:
        self._state = state
        self._what = what
        self._first = skeleton_of(state.tree, None, what)

    def of_rank(self, rank: int) -> Skeleton:
        """It shares with the other ranks' all that is the same."""
        return self._laid_over(skeleton_of(self._state.ranks[rank].overlay, None, self._what), self._first)

    def _laid_over(self, overlay: Skeleton, first: Skeleton) -> Skeleton:
        if is_object(overlay):
            return first
        if type(overlay) is not Branch or type(first) is not Branch:
            return overlay
        theirs = dict(zip(first.keys, first.children, strict=True))
        pairs = zip(overlay.keys, overlay.children, strict=True)
        return replace(overlay, children=[self._laid_over(child, theirs.get(key)) for key, child in pairs])

    def union(self, rank: int = 0) -> Union:
        union = Union(self.of_rank(rank))
        for other, entry in enumerate(self._state.ranks):
            try:
                union.add(self.of_rank(other))
            except (TypeError, IndexError) as error:  # a key or a set that no save describes
                raise FormatError(f"{self._what} has a malformed description of its tree ({error!r:.80})") from None
            union.differing.update(dict.fromkeys(entry.items))
        return union

    def view(self, skeleton: Skeleton, rank: int, items: Container[str], left_out: Container[str] = ()) -> View:
        """Number the tensors of `skeleton`, and find the items that `rank` has for them among `items`."""
        names: list[str] = []
        numbered = _numbered(skeleton, None, names, left_out.__contains__)
        own = self._state.ranks[rank].items
        view = View(numbered, names, [own.get(name, name) for name in names])
        for item in view.items:
            if item not in items:
                raise FormatError(f"the state in {self._what} needs the tensor {item!r:.80}, which is not there")
        if len(set(names)) < len(names):
            raise FormatError(f"{self._what} has two tensors whose paths both give the same name")
        return view


def _numbered(node: Skeleton, name: str | None, names: list[str], is_left_out: Callable[[str], bool]) -> Skeleton:
    if type(node) is Slot:
        names.append(name or "")
        return Slot(len(names) - 1)
    if type(node) is not Branch:
        return node
    keys: list[Any] = []
    children = []
    for key, child in zip(node.keys, node.children, strict=True):
        if node.kind not in MAPPING_KINDS or not is_left_out(child_name(name, key)):
            keys.append(key)
            children.append(_numbered(child, child_name(name, key), names, is_left_out))
    return replace(node, keys=keys, children=children)


def with_leaves(node: Skeleton, leaves: Sequence[Skeleton]) -> Skeleton:
    """The skeleton of a `View`, with these in the places of its slots."""
    if type(node) is Branch:
        return replace(node, children=[with_leaves(child, leaves) for child in node.children])
    return leaves[node] if type(node) is Slot else node
