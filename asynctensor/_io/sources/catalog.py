"""The tensors of one or several open files, as one table.

A catalog has a row for each name. It says in which file and where the tensor lies, and which rows are tied. Choosing
rows or parts of them makes a new catalog over the same open files, so the code that reads never knows of a selection.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import numpy.typing as npt

from asynctensor._engine.plans.read import Sharing
from asynctensor._engine.region import CONJ, IN_FILE, NEG, SWAPPED, Region
from asynctensor._engine.regions import pick, repeats
from asynctensor._formats.table import Detail, Table
from asynctensor._io.sources.encoded import DecodeCache
from asynctensor._runtime.tasks import call
from asynctensor._runtime.threads import unbounded
from asynctensor._stores.base import Source
from asynctensor._trees.parts import composite_of_slots
from asynctensor._trees.walk import Slot
from asynctensor.layout._dtypes import DType
from asynctensor.layout._layout import Layout, default_strides


class OpenFile(NamedTuple):
    source: Source
    table: Table


class PickedRows(NamedTuple):
    """A tensor that is made of rows which lie anywhere in a file."""

    first: Region  # how row 0 lies in the file
    distances: npt.NDArray[np.intp]  # in bytes from row 0, in the shape of the tensor's leading dims


@dataclass(slots=True, eq=False)
class Catalog:
    name: str
    table: Table  # its offsets are within each row's own file; checksums are in the files' tables
    files: Sequence[OpenFile]
    file_of: list[int] | None = None  # by row; None where there is one file
    ties: dict[int, int] = field(default_factory=dict)  # rows that are one tensor with an earlier row
    decoded: DecodeCache = field(default_factory=DecodeCache)
    sharing: Sharing = None
    picked: PickedRows | None = None  # of its only tensor, in the place of `stored(0)`
    _parts: Container[int] | None = None

    @classmethod
    def of_file(cls, file: OpenFile) -> "Catalog":
        for row, detail in file.table.details.items():
            if detail.pieces is not None:
                file.table.offsets[row] = 0  # within its pieces, joined
        catalog = cls(file.source.name, file.table, [file])
        catalog.tie(file.table.tied_to)
        return catalog

    @classmethod
    def of_rows(cls, name: str, files: Sequence[OpenFile], rows: Iterable[tuple[str, int, int]]) -> "Catalog":
        """Each of `rows` is a name, the index of a file, and a row of that file. The caller adds any tree and ties."""
        table = Table(files[0].table.format if files else "safetensors")
        file_of: list[int] = []
        origins: list[str] = []
        for tensor, index, row in rows:
            own = files[index].table
            detail = own.details.get(row)
            offset = 0 if detail and detail.pieces else own.offsets[row]
            table.add(tensor, own.dtypes[row], own.shapes[row], offset, detail)
            origins.append(own.origins[row] if own.origins else "")
            file_of.append(index)
        table.origins = origins
        table.unreadable = {name: kind for file in files for name, kind in file.table.unreadable.items()}
        table.metadata = dict(files[0].table.metadata) if files else {}
        return cls(name, table, files, file_of)

    def set_dim_orders(self, by_name: object) -> None:
        """Take them from a checkpoint's JSON."""
        self.table.set_dim_orders(by_name, self.name)

    def tie(self, first_names: Mapping[str, str]) -> None:
        """Take the ties that headers give. One that does not fit is passed over, as each name has its own bytes."""
        if not first_names:
            return
        table = self.table
        row_of = {name: row for row, name in enumerate(table.names)}
        for name, first_name in first_names.items():
            if name in row_of and first_name in row_of and first_name not in first_names:
                row = row_of[name]
                first = row_of[first_name]
                if table.shapes[row] == table.shapes[first] and table.dtypes[row] is table.dtypes[first]:
                    self.ties[row] = first

    def file_index(self, row: int) -> int:
        return self.file_of[row] if self.file_of else 0

    def subset(self, rows: Sequence[int]) -> "Catalog":
        """These rows alone, as a plain dict of their names, without ties. It shares the open files."""
        old = self.table
        table = Table(old.format, metadata=old.metadata, origins=old.origins and pick(old.origins, rows))
        for row in rows:
            table.add(old.names[row], old.dtypes[row], old.shapes[row], old.offsets[row], old.details.get(row))
        table.dim_orders = {at: old.dim_orders[row] for at, row in enumerate(rows) if row in old.dim_orders}
        file_of = self.file_of and pick(self.file_of, rows)
        all_parts = self.parts()
        parts = {at for at, row in enumerate(rows) if row in all_parts}
        return Catalog(self.name, table, self.files, file_of, decoded=self.decoded, _parts=parts)

    def parts(self) -> Container[int]:
        """The rows that are parts of a composite array, which no cast touches. A subset keeps them without the tree."""
        if self._parts is None:
            self._parts = composite_of_slots(self.table.skeleton).keys()
        return self._parts

    def layout(self, row: int) -> Layout:
        shape = self.table.shapes[row]
        detail = self.table.details.get(row)
        return Layout(shape, default_strides(shape) if detail is None or detail.strides is None else detail.strides)

    def part(self, row: int, view: Layout) -> "Catalog":
        """One nameless tensor: a view of `layout(row)`."""
        catalog = self.subset([row]).with_views({0: view})
        catalog.table.names = [""]
        catalog.table.tree = (Slot(0),)
        return catalog

    def with_views(self, views: dict[int, Layout]) -> "Catalog":
        """The same rows, with each of `views` in the place of its row's `layout`. It shares the open files.

        A view keeps its tensor's dim order if it has as many dims, and stays tied to the same view of the same tensor.
        """
        views = {row: view for row, view in views.items() if view != self.layout(row)}
        if not views:
            return self
        old = self.table
        table = replace(
            old,
            shapes=old.shapes.copy(),
            offsets=old.offsets.copy(),
            details=old.details.copy(),
            dim_orders=old.dim_orders.copy(),
        )
        for row, view in views.items():
            if len(view.shape) != len(old.shapes[row]):
                table.dim_orders.pop(row, None)
            table.shapes[row] = view.shape
            table.offsets[row] += view.offset * table.dtypes[row].itemsize
            if row in old.details or view.strides != default_strides(view.shape):
                table.details[row] = replace(old.details.get(row) or _PLAIN, strides=view.strides, lod=None)
        tied = sorted({*self.ties, *self.ties.values()})
        ties = repeats((row, (self.ties.get(row, row), views.get(row))) for row in tied)
        return replace(self, table=table, ties=ties)

    def stored(self, row: int) -> Region:
        """How a row lies in its file: a region whose address is its offset."""
        table = self.table
        dtype = table.dtypes[row]
        detail = table.details.get(row) or _PLAIN
        strides = None if detail.strides is None else tuple(each * dtype.itemsize for each in detail.strides)
        return Region(IN_FILE, table.offsets[row], table.shapes[row], strides, dtype, flags=flags_of(detail, dtype))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        if len(self.files) == 1 and not self.files[0].source.waits_on_peer:  # the usual case is spared a thread
            self.close()
        else:
            await call(unbounded, self.close)

    def close(self) -> None:
        self.decoded.clear()
        for file in self.files:
            file.source.close()


def flags_of(detail: Detail, dtype: DType) -> int:
    """Those of a region that lies in a file as `detail` says."""
    return SWAPPED * detail.swapped | CONJ * (detail.conj and dtype.kind == "c") | NEG * detail.neg


_PLAIN = Detail()
