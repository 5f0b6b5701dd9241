"""`like=`: the template's containers, around new arrays and the file's plain values.

The arrays are paired by name, as those of `out` are. `Merge` then walks the template, and finds for each node what the
file has in the same place, or failing that under the same name. By the template's node:

- An **array** becomes the tensor that it was paired with. One without a tensor stays as it is, if it may.
- An array that is **made of arrays** is made again from its parts, whose plain values were found equal.
- A **stored object**, such as a `MapTensor`, becomes the file's.
- A **plain value** becomes the file's, and an enum member one of the template's class.
- A **container of plain values** with other keys than the file's is one more such value, as a history of losses is. It
  gets the file's items, under keys of the template's types.
- Any **other container** keeps its type and its keys. In a strict read it also gets the file's further plain values,
  and it is a difference if it has no place for them.

Since `jit` turns a step counter into an array, a number accepts a stored array without dims, and such an array of JAX
accepts a stored number.
"""

import enum
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from asynctensor._devices.place import Place
from asynctensor._engine.regions import distinct, repeats
from asynctensor._interop.capture import label
from asynctensor._interop.dtensors import is_dtensor
from asynctensor._interop.forms import Forms, is_template_array
from asynctensor._interop.frameworks.base import Framework
from asynctensor._interop.frameworks.jax_placed import PlacedJaxArrays
from asynctensor._interop.frameworks.registry import ARRAY_TYPES
from asynctensor._interop.matching import Match, Rules, Side
from asynctensor._interop.results import Results
from asynctensor._io.read.chosen import Chosen
from asynctensor._io.read.selection import Selection
from asynctensor._trees.objects import StoredObject, has_arrays, is_object
from asynctensor._trees.parts import composite_of_slots
from asynctensor._trees.walk import (
    ABSENT,
    MAPPING_KINDS,
    PLAIN_TYPES,
    SEQUENCE_KINDS,
    Branch,
    Opens,
    Slot,
    child_name,
    flatten,
    nodes,
    slots_in,
    spelled,
)
from asynctensor._types import Array, Skeleton, Tree

_NUMBERS = (bool, int, float)
_FORMATS_WITH_TEXT_KEYS = ("dcp", "torch dcp")
_INTEGER = re.compile("0|-?[1-9][0-9]{0,18}")


class Template:
    """The caller's `like`, as it is at the call. Its columns have a row for each array."""

    def __init__(self, like: Tree, place: Place, placed: Framework | None, results: Results) -> None:
        flat = flatten(like, is_template_array, keep_types=True, array_types=ARRAY_TYPES, opens=Opens.VALUES)
        self.skeleton, self.names, self.leaves = flat
        if not isinstance(self.skeleton, Branch | Slot | StoredObject):
            raise TypeError(f"like must be an array or a tree of arrays, not a {type(like).__name__}")
        for row in repeats(enumerate(self.names)):
            raise ValueError(
                f"two leaves of like are both named {self.names[row]!r}, as a name is a path joined with dots"
            )
        for name, leaf in zip(self.names, self.leaves, strict=True):
            if is_dtensor(leaf):  # also a meta one, which would pass for a whole tensor
                raise TypeError(f"{label(name)} of like is a DTensor; give it memory, and pass it as out")
        self.maker = Forms(place, placed, results)
        self.forms = list(map(self.maker.of, self.leaves, self.names))
        self.places = distinct([form.place for form in self.forms])

    def side(self) -> Side:
        shapes = [form.shape for form in self.forms]
        dtypes = [form.dtype for form in self.forms]
        ties = repeats(enumerate(form.identity for form in self.forms))
        return Side(self.names, shapes, dtypes, ties, composite_of_slots(self.skeleton))


class Merge:
    """A template laid over a file. It adds what differs to `match`, and takes out what it can excuse.

    Its `skeleton` has the template's branches, the file's plain values, and rows of the catalog as its slots.
    """

    def __init__(
        self,
        template: Template,
        chosen: Chosen,
        selection: Selection,
        match: Match,
        rules: Rules,
        row_of: dict[int, int],
    ) -> None:
        """`row_of` has the catalog's row for each of the template's arrays that gets a tensor."""
        self._template = template
        self._table = chosen.catalog.table
        self._match = match
        self._strict = rules.strict
        self._needs_source: Callable[[str], bool] = rules.needs_source or (lambda name: True)
        self._adds_further_values = rules.strict and not selection.has_keys
        self._row_of = row_of
        self._rows_by_name = dict(zip(chosen.names, chosen.rows, strict=True))
        self._objects = {id(node): node for node in chosen.objects}
        self._stored = _StoredTree(self._table.tree, selection)
        self._excused: set[str] = set()
        self.scalar_rows: list[int] = []  # tensors that take the place of a number
        self.objects: list[Branch] = []  # those of the file that the template has a place for
        self.skeleton = self._merged(template.skeleton, self._stored.root, None)
        match.missing = [name for name in match.missing if name not in self._excused]
        match.unexpected = [name for name in match.unexpected if name not in self._excused]
        if rules.strict:
            unused = self._objects.keys() - set(map(id, self.objects))
            match.unexpected += [self._table.names[row] for key in unused for row in slots_in(self._objects[key])]

    def _merged(self, node: Skeleton, stored: Skeleton, name: str | None) -> Skeleton:
        """What takes the place of the template's `node`, given what the file has there. The root has no name."""
        stored = self._stored.find(name or "", stored)
        if type(node) is Slot:
            return self._array(node, stored, name or "")
        if type(node) is not Branch:
            return self._value(node, stored, name or "")
        if node.original is not None:
            return self._composite(node, name)
        if has_arrays(node):
            return self._container(node, stored, name)
        if node.kind == "tagged":
            return self._tagged_value(node, stored, name or "")
        if stored is ABSENT or has_arrays(stored):
            return self._container(node, stored, name)
        if type(stored) is not Branch:
            return stored
        if node.rebuild is None and set(map(spelled, node.keys)) != set(map(spelled, stored.keys)):
            return self._container_as_value(node, stored, name)
        return self._container(node, stored, name)

    def _array(self, slot: int, stored: Skeleton, name: str) -> Skeleton:
        if slot in self._row_of:
            return Slot(self._row_of[slot])
        form = self._template.forms[slot]
        if type(stored) in _NUMBERS and form.shape == () and isinstance(form.framework, PlacedJaxArrays):
            with np.errstate(all="ignore"):  # a state that was saved before its first jitted step
                array = np.asarray(stored).astype(form.dtype.numpy)
            if array == stored or form.dtype.kind == "f":
                self._excused.add(name)
                return Branch("list", (), [], rebuild=partial(_placed, form.framework, array))
        return self._template.leaves[slot]

    def _composite(self, node: Branch, name: str | None) -> Skeleton:
        if not any(slot in self._row_of for slot in slots_in(node)):
            return node.original
        children = []
        for key, child in zip(node.keys, node.children, strict=True):
            if has_arrays(child):
                children.append(self._merged(child, ABSENT, child_name(name, key)))
            else:
                children.append(child)
        return replace(node, children=children)

    def _value(self, value: Skeleton, stored: Skeleton, name: str) -> Skeleton:
        row = self._rows_by_name.get(name)
        if type(value) in _NUMBERS and row is not None and self._table.shapes[row] == ():
            self._excused.add(name)
            self.scalar_rows.append(row)
            return Slot(row)
        if is_object(stored) and id(stored) in self._objects:
            self.objects.append(stored)
            return stored
        if isinstance(value, StoredObject):
            self._note_missing(name)
        elif stored is ABSENT:
            if self._strict and value is not None and isinstance(value, (Branch, *PLAIN_TYPES)):
                self._note_missing(name)
        elif not has_arrays(stored):
            return _in_type_of(value, stored)
        elif self._strict:
            self._match.problems.append(f"{label(name)} holds arrays, but is a plain value in like")
        return value

    def _note_missing(self, name: str) -> None:
        if self._needs_source(name):
            self._match.missing.append(name)

    def _tagged_value(self, node: Branch, stored: Skeleton, name: str) -> Skeleton:
        if type(stored) is Branch and stored.metadata == node.metadata and not has_arrays(stored):
            return replace(stored, rebuild=node.rebuild)  # so an enum has the template's class
        return self._value(node, stored, name)

    def _container(self, node: Branch, stored: Skeleton, name: str | None) -> Skeleton:
        items = _items_by_keys_of(node, stored)
        keys = list(node.keys)
        children = []
        for key, child in zip(node.keys, node.children, strict=True):
            children.append(self._merged(child, items.pop(key, ABSENT), child_name(name, key)))
        if self._adds_further_values:
            for key, child in self._stored.further_values(name, items):
                if node.rebuild is None and (node.kind not in SEQUENCE_KINDS or key == len(keys)):
                    keys.append(self._typed_key(node, key))
                    children.append(child)
                else:
                    self._match.problems.append(
                        f"{child_name(name, key)!r} is a plain value that like has no place for"
                    )
        return replace(node, keys=keys, children=children)

    def _container_as_value(self, node: Branch, stored: Branch, name: str | None) -> Skeleton:
        if node.kind not in MAPPING_KINDS or stored.kind not in MAPPING_KINDS:
            return stored
        own = dict(zip(node.keys, node.children, strict=True))
        keys = []
        children = []
        for key, child in _items_by_keys_of(node, stored).items():
            if key in own:
                keys.append(key)
                children.append(self._merged(own[key], child, child_name(name, key)))
            else:
                keys.append(self._typed_key(node, key))
                children.append(child)
        kind = node.kind if stored.kind == "dict" else stored.kind  # not every format tells a Counter from a dict
        return replace(stored, kind=kind, keys=keys, children=children)

    def _typed_key(self, node: Branch, key: Any) -> Any:
        """A key that the template lacks. Where the format has made text of it, the template's other keys tell."""
        is_text = self._table.format in _FORMATS_WITH_TEXT_KEYS and type(key) is str
        if is_text and _INTEGER.fullmatch(key) and set(map(type, node.keys)) == {int}:
            return int(key)
        return key


class _StoredTree:
    """The file's nodes by name. After `rename` its containers are not the template's, so only names are left."""

    def __init__(self, tree: tuple[Skeleton] | None, selection: Selection) -> None:
        self.root = ABSENT
        self._by_name: dict[str, Skeleton] = {}
        self._renamed_into: defaultdict[str, dict[Any, Skeleton]] = defaultdict(dict)  # by the new name of a container
        self._asked: set[str] = set()
        if tree is None:
            return
        if not selection.renames:
            self.root = tree[0]
            self._by_name = dict(nodes(self.root))
            return
        values = list(selection.values_in(tree[0]))
        # A value that gets no new name is still found by its own, unless another takes that.
        for value in sorted(values, key=lambda value: value.new_name not in (None, value.name)):
            self._by_name.update(nodes(value.node, value.new_name or value.name))
            if value.new_name is not None:
                parent, key = _parent_and_key(value.new_name, value.key)
                self._renamed_into[parent][key] = value.node

    def find(self, name: str, in_same_place: Skeleton) -> Skeleton:
        """The file may spell the same name with other containers. Gives ABSENT if it has nothing."""
        self._asked.add(name)
        if in_same_place is not ABSENT:
            return in_same_place
        return self._by_name.get(name, ABSENT)

    def further_values(self, name: str | None, unpaired: dict[Any, Skeleton]) -> list[tuple[Any, Skeleton]]:
        """The keys and plain values of a container that nothing has asked for. Arrays are reported by the matcher."""
        items = self._renamed_into.get(name or "", {}) | unpaired
        return [
            (key, child)
            for key, child in items.items()
            if not has_arrays(child) and child_name(name, key) not in self._asked
        ]


def _parent_and_key(name: str, old_key: Any) -> tuple[str, Any]:
    """Split a value's new name. If it still ends in the old key, that keeps its type."""
    text = spelled(old_key)
    if name == text or name.endswith(f".{text}"):
        return name.removesuffix(text).removesuffix("."), old_key
    parent, _, key = name.rpartition(".")
    return parent, key


def _items_by_keys_of(node: Branch, stored: Skeleton) -> dict[Any, Skeleton]:
    """The children of `stored`, each under the template's key if that has one which is spelled the same."""
    if type(stored) is not Branch:
        return {}
    if list(stored.keys) == list(node.keys):
        return dict(zip(node.keys, stored.children, strict=True))
    stored_keys = set(stored.keys)
    equal = {key: key for key in node.keys}  # an enum member is equal to the plain value that a file keeps of it
    by_spelling = {spelled(key): key for key in node.keys if key not in stored_keys}
    keys = [equal[key] if key in equal else by_spelling.get(spelled(key), key) for key in stored.keys]
    return dict(zip(keys, stored.children, strict=True))


def _in_type_of(value: Any, stored: Skeleton) -> Skeleton:
    """A file keeps a member of an `IntEnum`, an `IntFlag` or a `StrEnum` as its plain value."""
    if isinstance(value, enum.Enum) and type(stored) is not Branch:
        with suppress(ValueError):  # the class has lost the member
            return type(value)(stored)
    return stored


def _placed(framework: PlacedJaxArrays, array: Array, *_: object) -> Array:
    return framework.place([array])[0]
