"""Turn what a pickle describes into a table and its tree.

A pickle is a graph, in which a few bytes can stand for a huge or endless tree. So each object is first measured,
once however often it is referred to, and only a tree within the limits is spelled out.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, ClassVar, NamedTuple

from asynctensor._errors import FormatError, LimitError
from asynctensor._formats.cursor import MemoryRanges
from asynctensor._formats.limits import check_expansion, check_tensor_count, pickle_limit, quoted
from asynctensor._formats.pickle.unpickler import StandIn, Unpickler, Unreadable
from asynctensor._formats.table import MAX_HEADER_BYTES, ByteRanges, Detail, Piece, Table
from asynctensor._formats.unreadable import refusal
from asynctensor._trees.walk import MAX_DEPTH, Branch, Slot, child_name, is_flat
from asynctensor.layout._dtypes import DType

_KINDS: dict[type, str] = {list: "list", tuple: "tuple", OrderedDict: "ordered", Counter: "counter"}


class Placement(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    offset: int
    detail: Detail | None

    def identity(self) -> Hashable:
        """Equal for two tensors that view the same stored elements in the same way."""
        dtype, shape, offset, detail = self
        if detail is None:
            return self
        pieces = tuple(detail.pieces or ())
        return dtype, shape, offset, detail.strides, detail.swapped, detail.conj, detail.neg, pieces


class PickleSource(NamedTuple):
    """What the tensors of a pickle refer to."""

    file: ByteRanges
    inflated: MemoryRanges | None = None  # the pickle itself, where it was compressed in the file
    storages: Mapping[str, Piece] = {}  # PyTorch's, by key
    big_endian: bool = False  # of the storages


class Leaf(StandIn, ABC):
    """Stands in for a tensor. It is checked only in `locate`, when its name is known."""

    __slots__ = ()
    is_numpy: ClassVar[bool] = False  # the others are arrays of the framework that the format is named after

    def plain(self, reader: Unpickler) -> object:
        return self

    @abstractmethod
    def locate(self, source: PickleSource, what: str) -> Placement: ...


@dataclass(slots=True)
class _Measured:
    """A container, with its totals once everything shared is spelled out."""

    branch: Branch  # its children are plain values, leaves, and other `_Measured` where these hold leaves
    values: int = 1
    tensors: int = 0
    text: int = 0  # the length of its strings, and of its tensors' names
    height: int = 1


def build_table(format_name: str, root: object, reader: Unpickler, source: PickleSource) -> Table:
    builder = _Builder(Table(format_name), reader, source)
    measured = builder.measure(root, 0)
    if type(measured) is Unreadable:
        raise refusal(f"{source.file.name} holds {measured.description}")
    if type(measured) is _Measured:
        reader.pay_for_values(measured.values)
    skeleton = builder.number(measured, None)
    reader.budget.spend(header_bytes=sum(map(len, builder.table.names)))
    if format_name == "torch":
        builder.table.origins = ["numpy" if is_numpy else "torch" for is_numpy in builder.are_numpy]
    builder.table.tree = None if is_flat(skeleton) else (skeleton,)
    return builder.table


class _Builder:
    def __init__(self, table: Table, reader: Unpickler, source: PickleSource) -> None:
        self.table = table
        self.are_numpy: list[bool] = []  # by row
        self._reader = reader
        self._source = source
        self._name = source.file.name
        self._measured: dict[int, _Measured] = {}
        self._open: set[int] = set()
        self._locations: dict[int, Placement] = {}
        self._names: set[str] = set()
        self._first_names: dict[Hashable, str] = {}  # by what tells tensors apart
        self._nbytes = 0

    def measure(self, value: object, depth: int) -> Any:
        if isinstance(value, StandIn):
            return value.plain(self._reader)
        if not isinstance(value, list | tuple | dict):
            return value
        if id(value) in self._open:
            return Unreadable("a container that contains itself")
        measured = self._measured.get(id(value))
        if depth + (measured.height if measured else 1) > MAX_DEPTH:
            raise LimitError(f"{self._name} is nested more than {MAX_DEPTH} deep, which is the limit")
        if measured is None:
            self._open.add(id(value))
            measured = self._measured[id(value)] = self._measure_container(value, depth)
            self._open.remove(id(value))
        return measured

    def _measure_container(self, container: Collection[object], depth: int) -> _Measured:
        keys: Sequence[object] = range(len(container))
        children = container
        if isinstance(container, dict):  # a key that cannot be read takes the place of its value
            keys = ["?" if type(key) is Unreadable else key for key in container]
            children = [key if type(key) is Unreadable else value for key, value in container.items()]
        total = _Measured(Branch(_KINDS.get(type(container), "dict"), keys, []))
        for key, child in zip(keys, children, strict=True):
            total.branch.children.append(self._count(total, key, self.measure(child, depth + 1)))
        if (metadata := getattr(container, "_metadata", None)) is not None:
            tensors = total.tensors
            total.branch.metadata = self._count(total, "", self.measure(metadata, depth + 1))
            if total.tensors != tensors:
                raise FormatError(f"{self._name} has tensors or objects in the _metadata of an OrderedDict")
        check_tensor_count(total.tensors, self._source.file)
        if total.values > (limit := pickle_limit(self._source.file)):
            raise LimitError(f"{self._name} expands to at least {total.values} values; its limit is {limit}")
        return total

    def _count(self, total: _Measured, key: object, child: Any) -> Any:
        """Add `child` to the totals, and give what to keep of it."""
        tensors = 0
        if type(child) is _Measured:
            tensors = child.tensors
            total.values += child.values
            total.text += child.text
            total.height = max(total.height, child.height + 1)
            child = child if tensors else child.branch
        else:
            total.values += 1
            if type(child) in (str, bytes):
                total.text += len(child)
            elif isinstance(child, StandIn):
                tensors = 1
        if tensors or type(key) is not int:
            total.tensors += tensors
            total.text += (len(str(key) if type(key) is not bytes else key) + 1) * max(tensors, 1)
        if total.text > MAX_HEADER_BYTES:
            raise LimitError(
                f"{self._name} expands to at least {total.text} bytes of names and strings; "
                f"the limit is {MAX_HEADER_BYTES}"
            )
        return child

    def number(self, node: object, name: str | None) -> Any:
        """The skeleton of `node`, with a new row for each of its tensors."""
        if isinstance(node, Leaf):
            return self._add_row(node, name or "")
        if type(node) is Unreadable:
            self.table.unreadable.setdefault(name or "", node.description)
            return None
        if type(node) is not _Measured:
            return node
        children = [
            self.number(child, child_name(name, key)) if isinstance(child, _Measured | StandIn) else child
            for key, child in zip(node.branch.keys, node.branch.children, strict=True)
        ]
        branch = replace(node.branch, children=children)
        if self.table.unreadable and branch.kind not in ("list", "tuple"):
            kept = [type(child) is not Unreadable for child in node.branch.children]
            branch.keys = list(compress(branch.keys, kept))
            branch.children = list(compress(children, kept))
        return branch

    def _add_row(self, leaf: Leaf, name: str) -> Slot:
        if name in self._names:
            raise FormatError(f"{self._name} has two tensors whose paths both give the name {quoted(name)}")
        self._names.add(name)
        what = f"{self._name}: tensor {quoted(name)}"
        if id(leaf) not in self._locations:
            self._locations[id(leaf)] = leaf.locate(self._source, what)
        location = self._locations[id(leaf)]
        self._nbytes += math.prod(location.shape) * location.dtype.itemsize
        check_expansion(self._nbytes, self._source.file, f"{what}, of shape {location.shape},")
        self.are_numpy.append(leaf.is_numpy)
        first = self._first_names.setdefault(location.identity(), name)
        if first != name and 0 not in location.shape:
            self.table.tied_to[name] = first
        return Slot(self.table.add(name, *location))
