"""`keys=` and `rename=`: which tensors and plain values of a file are wanted, and under which names.

With either option the result is a flat dict. `keys` selects tensors by any pattern, and plain values by their full
names. `rename` alone selects everything, so it is asked about the plain values too. A container without arrays is one
such value, and so keeps its type and its keys, unless `rename` treats its items differently from it.
"""

import fnmatch
import re
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from asynctensor._errors import MismatchError
from asynctensor._formats.table import Table
from asynctensor._formats.unreadable import lineage, refusal_of
from asynctensor._interop.matching import listed
from asynctensor._trees.objects import has_arrays, is_object
from asynctensor._trees.parts import is_composite
from asynctensor._trees.walk import MAPPING_KINDS, Branch, Slot, child_name, nodes
from asynctensor._types import Skeleton

Rename = Callable[[str], str | None]


class Value(NamedTuple):
    """A plain value, a container of such, or a stored object."""

    node: Skeleton
    name: str  # in the file
    key: Any  # in its container
    new_name: str | None  # None if `rename` skips it


class Selection:
    """A key is a name, a glob pattern or the name of a subtree, and may use the file's names or the new ones."""

    def __init__(self, keys: str | Iterable[str] | None, rename: Rename | None) -> None:
        self._keys = _checked_keys(keys)
        self._is_ordered = not isinstance(keys, set | frozenset)
        if rename is not None and not callable(rename):
            raise TypeError(f"rename must be a function from a name to another or None, not {rename!r}")
        self._rename = rename
        self._exact: set[str] = set()
        self._patterns = _Patterns([])
        self._left_out: set[str | None] = set()  # by their new names
        self._chose_by_old_name = False

    def __bool__(self) -> bool:
        return self.has_keys or self.renames

    @property
    def has_keys(self) -> bool:
        return self._keys is not None

    @property
    def renames(self) -> bool:
        return self._rename is not None

    def choose(self, names: Sequence[str], skeleton: Skeleton, what: str) -> tuple[dict[str, int], dict[str, Skeleton]]:
        """The rows and the plain values that are wanted, by their new names. It runs the caller's code."""
        new_names = list(map(self._renamed, names))
        values: dict[str, Skeleton] = {}
        if self._keys is not None:
            values = self._resolve_keys(self._keys, names, new_names, skeleton, what)
        chosen: dict[str, int] = {}
        for row, (old, new) in enumerate(zip(names, new_names, strict=True)):
            by_new_name = new is not None and self._wants(new)
            if new is None or not (by_new_name or self._wants(old)):
                self._left_out.add(new)
            elif chosen.setdefault(new, row) != row:
                raise MismatchError(f"rename gives {new!r} for both {names[chosen[new]]!r} and {old!r} of {what}")
            elif not by_new_name:
                self._chose_by_old_name = True
        if self._keys is None and self.renames:
            values = self._all_values(skeleton, chosen, what)
        return chosen, values

    def order_of(self, old_names: Sequence[str], new_names: Sequence[str]) -> list[int]:
        """The positions of chosen tensors, sorted by the first key that matches each, and otherwise as they are."""
        if self._keys is None or not self._is_ordered:
            return list(range(len(new_names)))
        rank_of = {key: rank for rank, key in enumerate(self._keys)}
        ranks = []
        for names in zip(old_names, new_names, strict=True):
            keys = [name for name in names if name in self._exact]
            keys += [key for name in names for key in self._patterns.matching(name)]
            ranks.append(min(map(rank_of.__getitem__, keys)))
        return sorted(range(len(ranks)), key=ranks.__getitem__)

    def _resolve_keys(
        self, keys: list[str], names: Sequence[str], new_names: Sequence[str | None], skeleton: Skeleton, what: str
    ) -> dict[str, Skeleton]:
        """Sort the keys into names of tensors, names of plain values and patterns. Gives those values."""
        known = {*names, *new_names} - {None}
        self._exact = known.intersection(keys)  # type: ignore[assignment]
        others = [key for key in keys if key not in known]  # a tensor goes before a value of the same name
        plain: dict[str, tuple[str, Skeleton]] = {}  # by either name: the new name and the value
        if others:
            for name, node in nodes(skeleton):
                if name and _is_plain(node):
                    plain[name] = (self._new_name_of_value(name) or name, node)
            plain = {new: (new, node) for new, node in plain.values()} | plain
        patterns = [key for key in others if key not in plain]
        self._patterns = _Patterns(patterns)
        if patterns:
            matched = {key for name in known if name is not None for key in self._patterns.matching(name)}
            if missing := [key for key in patterns if key not in matched]:
                raise self._no_match(missing, names, list(plain), what)
        return dict(plain[key] for key in others if key in plain)

    def _no_match(self, keys: list[str], names: Sequence[str], value_names: list[str], what: str) -> MismatchError:
        held = [name for name in value_names if keys[0] in self._patterns.matching(name)]
        if held:
            return MismatchError(
                f"{what} has no tensor that matches {keys[0]!r}, only plain values; "
                f"name each of those in full: {listed(list(map(repr, held)))}",
                keys,
            )
        return MismatchError(
            f"{what} has nothing that matches {listed(list(map(repr, keys)))}; "
            f"it holds {listed(list(map(repr, names))) or 'no tensors'}",
            keys,
        )

    def _all_values(self, skeleton: Skeleton, taken: Container[str], what: str) -> dict[str, Skeleton]:
        """Those that `rename` does not skip. One whose new name is taken keeps its own, so that none is lost."""
        values: dict[str, Skeleton] = {}
        for value in sorted(self.values_in(skeleton), key=lambda value: value.new_name != value.name):
            if value.new_name is None:
                continue
            free = [name for name in (value.new_name, value.name) if name not in taken and name not in values]
            if not free:
                raise MismatchError(f"rename gives {value.new_name!r} for both {value.name!r} of {what} and another")
            values[free[0]] = value.node
        return values

    def values_in(self, node: Skeleton, name: str | None = None) -> Iterator[Value]:
        """All that a tree holds beside its arrays, in as few pieces as `rename` allows. It runs the caller's code."""
        if type(node) is not Branch or is_composite(node) or node.kind == "object":
            return
        for key, child in zip(node.keys, node.children, strict=True):
            if type(child) is Slot:
                continue
            own = child_name(name, key)
            if is_object(child) or not has_arrays(child):
                new_name = self._new_name_of_value(own)
                if self._moves_whole(child, own, new_name):
                    yield Value(child, own, key, new_name)
                    continue
            yield from self.values_in(child, own)

    def _moves_whole(self, node: Skeleton, name: str, new_name: str | None) -> bool:
        """Whether `rename` takes the items of a mapping along with it. Keys that are not strings always stay in it."""
        if type(node) is not Branch or node.kind not in MAPPING_KINDS or not {str}.issuperset(map(type, node.keys)):
            return True
        for key, child in zip(node.keys, node.children, strict=True):
            own = child_name(name, key)
            expected = None if new_name is None else child_name(new_name, key)
            if self._new_name_of_value(own) != expected or not self._moves_whole(child, own, expected):
                return False
        return True

    def _new_name_of_value(self, name: str) -> str | None:
        try:
            return self._renamed(name)
        except Exception:  # the function need only know the names of tensors
            return name

    def check_readable(
        self, table: Table, what: str, out_names: Sequence[str] | None = None, keys_option: str | None = "keys={!r}"
    ) -> None:
        """Raise if something that the file holds, but that cannot be read, is asked for. It runs the caller's code."""
        if not table.unreadable:
            return
        wanted = None
        if out_names is not None:
            wanted = {parent for name in out_names for parent in lineage(name)}
            keys_option = None
        inside = {parent for key in self._keys or () for parent in lineage(key)}
        patterns = _Patterns(self._keys or ())
        for old in table.unreadable:
            new = self._renamed(old)
            if new is None:
                continue
            if self.has_keys and not any(name in inside or patterns.matching(name) for name in (old, new)):
                continue
            if wanted is None or new in wanted or old in wanted:
                raise refusal_of(table, old, what, keys_option)

    def to_be_filled(self, chosen: Iterable[str], out_names: Iterable[str]) -> Callable[[str], bool]:
        """Which names of `out` or `like` must have a source.

        Keys limit `out` only where they are spelled as its names are. Otherwise they would excuse all of it, so
        then only the names of tensors that were left out are excused.
        """
        if self._keys is None or not (self._chose_by_old_name or set(chosen).isdisjoint(out_names)):
            return self._wants
        return lambda name: name not in self._left_out

    def _wants(self, name: str) -> bool:
        return self._keys is None or name in self._exact or bool(self._patterns.matching(name))

    def _renamed(self, name: str) -> str | None:
        new = name if self._rename is None else self._rename(name)
        if new is not None and not isinstance(new, str):
            raise TypeError(f"rename({name!r}) gave {new!r}; it must give a name or None")
        return new


class _Patterns:
    """Each key is filed under the subtree that it spells out in full, so that a name meets few of them."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._by_subtree: dict[str, list[tuple[str, re.Pattern[str] | None]]] = {}
        for key in keys:
            literal, *rest = re.split(r"[*?[]", key, maxsplit=1)
            pattern = None
            subtree = f"{key}."
            if rest:
                pattern = re.compile(f"{fnmatch.translate(key)}|{re.escape(subtree)}")
                subtree = literal[: literal.rfind(".") + 1]
            self._by_subtree.setdefault(subtree, []).append((key, pattern))

    def matching(self, name: str) -> list[str]:
        if not self._by_subtree:
            return []
        subtrees = accumulate((f"{part}." for part in name.split(".")), initial="")
        candidates = (each for subtree in subtrees for each in self._by_subtree.get(subtree, ()))
        return [key for key, pattern in candidates if pattern is None or pattern.match(name)]


def _checked_keys(keys: str | Iterable[str] | None) -> list[str] | None:
    if keys is None:
        return None
    if isinstance(keys, str):
        return [keys]
    if not isinstance(keys, Iterable):
        raise TypeError(f"keys must be names or glob patterns, not {keys!r}")
    checked = list(dict.fromkeys(keys))
    for key in checked:
        if not isinstance(key, str):
            raise TypeError(f"keys must be names or glob patterns, but has {key!r}")
    return checked


def _is_plain(node: Skeleton) -> bool:
    """Whether it is one value, and neither an array nor a container."""
    if type(node) is Branch:
        return node.kind == "tagged" and not has_arrays(node)
    return type(node) is not Slot
