"""The folder of a distributed checkpoint, ours or PyTorch's, as one catalog of whole tensors.

The metadata lists each tensor's chunks and the files that hold them. Ours are tensors of safetensors files, and
PyTorch's are small `torch.save` archives, one after another. A tensor becomes one row, with its chunks as boxes
(`chunked.py`). DCP flattens the state, and the tree is nested again from the paths that its planner recorded. A
Checkpointer's step describes its trees itself.
"""

import bisect
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from asynctensor._errors import FormatError
from asynctensor._formats.checkpoint import dcp_metadata, torch_dcp
from asynctensor._formats.checkpoint.dcp_metadata import Dims, Stored
from asynctensor._formats.checkpoint.dcp_state import View, with_leaves
from asynctensor._formats.limits import Budget, check_total_expansion, quoted
from asynctensor._formats.table import Detail, Piece, StoredBox, Table
from asynctensor._formats.torch.embedded import Embedded
from asynctensor._io.sources.catalog import Catalog, OpenFile
from asynctensor._io.sources.chunked import chunked, is_tiled
from asynctensor._io.sources.dcp_part import Part
from asynctensor._io.sources.newest import open_newest
from asynctensor._runtime.job import Job
from asynctensor._runtime.tasks import call
from asynctensor._runtime.threads import unbounded
from asynctensor._stores.base import Location
from asynctensor._trees.walk import MAX_DEPTH, Branch, Slot, is_flat
from asynctensor._types import Skeleton
from asynctensor.layout._dtypes import DTYPES, UINT8, DType

_MOST_GAPS = 64  # in a list, where DCP stores nothing for an empty dict
_SMALL_METADATA_BYTES = 1 << 20  # too little to be worth a listing of the folder
_LEAST_DATA_PER_BYTE = 8


class OpenFiles(Protocol):
    async def __call__(self, locations: Sequence[Location], *, tables: bool) -> list[OpenFile]: ...


async def open_checkpoint(index: Location, open_files: OpenFiles, job: Job[Any]) -> Catalog:
    """`index` is the file that commits it. Another process may replace it, and remove its files, meanwhile."""
    folder = index.parent()
    ours = index.basename == dcp_metadata.NAME
    read_index = partial(call, index.pool, index.read_bytes, dcp_metadata.MAX_BYTES)

    async def open_by(data: bytes) -> Catalog:
        stored = await call(folder.pool, _bytes_beside, index, len(data))
        names, join = await call(unbounded, parse, data, index.name, ours, stored)
        return await _open(folder, names, join, partial(open_files, tables=ours), job)

    return await open_newest(job, await read_index(), open_by, read_index, errors=(FormatError,))


async def open_part(folder: Location, part: Part, open_files: OpenFiles, job: Job[Any]) -> Catalog:
    """Open only the files that `part` needs."""
    return await _open(folder, part.contents.files(), partial(_join_ours, part), partial(open_files, tables=True), job)


async def _open(
    folder: Location,
    names: list[str],
    join: Callable[["Joiner"], Catalog],
    open_files: Callable[[Sequence[Location]], Awaitable[list[OpenFile]]],
    job: Job[Any],
) -> Catalog:
    try:
        files = await open_files([folder.child(name) for name in names])
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        raise FormatError(
            f"the distributed checkpoint in {folder.name} is incomplete: one of its files is missing ({error})"
        ) from None
    with ExitStack() as cleanup:
        for file in files:
            cleanup.callback(file.source.close)
        catalog = await call(unbounded, lambda: join(Joiner(folder.name, names, files, job.check)))
        cleanup.pop_all()
    return catalog


def _bytes_beside(index: Location, index_bytes: int) -> int:
    """The size of the data files, or where that is not known, the least that such metadata usually describes."""
    states = {}
    if index_bytes > _SMALL_METADATA_BYTES:
        with suppress(PermissionError):
            states = index.parent().list_states()
    if not states:  # as on a web server
        return _LEAST_DATA_PER_BYTE * index_bytes
    return sum(state.size for name, state in states.items() if state is not None and name != index.basename)


def parse(data: bytes, what: str, ours: bool, stored: int = 0) -> tuple[list[str], Callable[["Joiner"], Catalog]]:
    """The names of the data files, and what makes the catalog once those are open. They have `stored` bytes."""
    budget = Budget(what, stored)
    budget.spend(header_bytes=len(data))
    if ours:
        budget.spend(steps=data.count(b"[") + data.count(b"{"))  # containers are what takes memory
        contents = dcp_metadata.parse(data, what)
        return contents.files(), partial(_join_ours, Part.of_all_ranks(contents, what))
    theirs = torch_dcp.parse(data, what, budget)
    return theirs.files, partial(_join_theirs, theirs)


def _join_ours(part: Part, joiner: "Joiner") -> Catalog:
    contents = part.contents
    rows = [{name: row for row, name in enumerate(file.table.names)} for file in joiner.files]

    def find(stored: Stored, dtype: DType, shape: Dims | None) -> tuple[int, int, Dims]:
        """Its file, offset and shape. Without `shape`, it is any vector."""
        index = joiner.positions[stored.file]
        table = joiner.files[index].table
        row = rows[index].get(stored.name)
        if row is not None and table.format == "safetensors" and table.dtypes[row] is dtype:
            found = table.shapes[row]
            if found == shape or (shape is None and len(found) == 1):
                return index, table.offsets[row], found
        raise FormatError(f"{stored.file} does not hold {quoted(stored.name)} as the metadata of {joiner.name} says")

    def dim_order_of(stored: Stored) -> Dims | None:
        index = joiner.positions[stored.file]
        return joiner.files[index].table.dim_orders.get(rows[index][stored.name])

    def first_name_of(stored: Stored) -> str:
        return joiner.files[joiner.positions[stored.file]].table.tied_to.get(stored.name, stored.name)

    has_ties = any(file.table.tied_to for file in joiner.files)
    first_names: dict[Hashable, str] = {}  # two tensors are tied if all their chunks are
    joiner.add_given(part.given)
    for name, item in contents.items.items():
        if isinstance(item, Stored):
            index, offset, (nbytes,) = find(item, UINT8, None)
            joiner.add_value(index, Embedded(name, offset, nbytes))
            continue
        if any(chunk.stored.name.endswith(dcp_metadata.ARCHIVED) for chunk in item.chunks):
            joiner.table.unreadable[name] = "a tensor of a subclass, such as a quantized one"
            continue
        dtype = DTYPES[item.dtype]
        chunks = [(corner, sizes, stored) for corner, sizes, stored in item.chunks if 0 not in sizes]
        boxes = [StoredBox(corner, sizes, *find(stored, dtype, sizes)[:2]) for corner, sizes, stored in chunks]
        dim_order = next(filter(None, (dim_order_of(stored) for _, _, stored in chunks)), None)
        origin = part.origins.get(name, "torch")
        joiner.add_tensor(name, dtype, item.shape, boxes, dim_order, origin, is_part=name in part.narrowed)
        if has_ties and chunks:
            contents_id = frozenset((corner, stored.file, first_name_of(stored)) for corner, _, stored in chunks)
            if first_names.setdefault(contents_id, name) != name:
                joiner.table.tied_to[name] = first_names[contents_id]
    return joiner.catalog("dcp", contents.planner_data, part.view)


def _join_theirs(contents: torch_dcp.Contents, joiner: "Joiner") -> Catalog:
    """The archives of tensors are many, so each is looked into only when its elements are wanted."""

    def find(name: str, extent: torch_dcp.Extent) -> tuple[int, Embedded]:
        index = joiner.positions[extent.file]
        archive = Embedded(name, extent.offset, extent.nbytes)
        source, table = joiner.files[index]
        if extent.offset + extent.nbytes > source.size:
            raise source.cut_short(source.size, extent.offset + extent.nbytes)
        table.zipped = True
        table.add(name, UINT8, (extent.nbytes,), extent.offset)  # so that `verify` can name what is damaged
        table.archives.append((Piece(extent.offset, extent.nbytes), archive.check))
        return index, archive

    for name, item in contents.items.items():
        if isinstance(item, str):
            joiner.table.unreadable[name] = item
        elif isinstance(item, torch_dcp.Extent):
            joiner.add_value(*find(name, item))
        else:
            boxes = []
            for corner, sizes, extent in item.chunks:
                index, archive = find(name, extent)
                boxes.append(StoredBox(corner, sizes, index, 0, partial(archive.locate_tensor, item.dtype, sizes)))
            joiner.add_tensor(name, item.dtype, item.shape, boxes)
    return joiner.catalog("torch dcp", contents.planner_data)


class Joiner:
    """Collects a checkpoint's items. It blocks, and calls `check` now and then, which may raise."""

    def __init__(self, name: str, file_names: list[str], files: list[OpenFile], check: Callable[[], None]) -> None:
        self.name = name
        self.files = files
        self._check = check
        self._stored_bytes = sum(file.source.size for file in files)
        self._budget = Budget(name, self._stored_bytes)
        self.positions = {file: position for position, file in enumerate(file_names)}
        self.table = Table("")
        self._origins: list[str] = []
        self._partly_stored: set[int] = set()  # rows of which the open files hold only a part
        self._file_of: list[int] = []
        self._items: dict[str, Skeleton] = {}

    def add_given(self, values: Mapping[str, object]) -> None:
        """Put the caller's own objects in the places of these items."""
        self._items.update(values)

    def add_tensor(
        self,
        name: str,
        dtype: DType,
        shape: Dims,
        boxes: list[StoredBox],
        dim_order: Dims | None = None,
        origin: str = "torch",
        *,
        is_part: bool = False,
    ) -> None:
        """If it `is_part`, the boxes are only those that will be read."""
        self._check()
        if not is_part and not is_tiled(shape, boxes):
            self.table.unreadable[name] = f"a tensor of shape {shape} whose stored chunks leave gaps or overlap"
            return
        if len(boxes) < 2 and not is_part and not any(box.locate for box in boxes):
            row = self.table.add(name, dtype, shape, boxes[0].offset if boxes else 0)
        else:
            row = self.table.add(name, dtype, shape, 0, Detail(chunked=chunked(shape, boxes)))
        if dim_order is not None:
            self.table.dim_orders[row] = dim_order
        self._items[name] = Slot(row)
        if is_part:
            self._partly_stored.add(row)
        self._origins.append(origin)
        self._file_of.append(boxes[0].file if boxes else 0)

    def add_value(self, index: int, archive: Embedded) -> None:
        """Anything but a tensor, though it may hold some."""
        self._check()
        self._budget.spend(header_bytes=archive.nbytes)  # many items may claim the same bytes
        own = replace(archive, budget=self._budget).read_value(self.files[index].source)
        first = len(self.table.names)
        for row, name in enumerate(own.names):
            self.table.add(name, own.dtypes[row], own.shapes[row], own.offsets[row], own.details.get(row))
        self._origins += own.origins or []
        self._file_of += [index] * len(own.names)
        self.table.unreadable |= own.unreadable
        self.table.tied_to |= own.tied_to
        for crc in own.crcs:
            bisect.insort(self.files[index].table.crcs, crc)
        if archive.name not in own.unreadable:
            value = Slot(0) if own.tree is None else own.tree[0].children[0]
            self._items[archive.name] = _renumbered(value, first) if own.names else value

    def catalog(self, format: str, planner_data: object, view: View | None = None) -> Catalog:
        table = self.table
        if len(set(table.names)) < len(table.names):
            raise FormatError(f"{self.name} has two tensors whose paths both give the same name")
        if table.names and not self.files:
            raise FormatError(f"the metadata of {self.name} lists tensors, but no data file")
        nbytes = table.nbytes_of([row for row in range(len(table.names)) if row not in self._partly_stored])
        check_total_expansion(nbytes, self._stored_bytes, self.name)
        if view is None:
            tree = _nested(self._items, planner_data) or Branch("dict", list(self._items), list(self._items.values()))
        else:
            tree = with_leaves(view.skeleton, [self._items.get(name) for name in view.names])
        table.format = format
        table.origins = self._origins
        table.tree = None if is_flat(tree) else (tree,)
        catalog = Catalog(self.name, table, self.files, self._file_of)
        catalog.tie(table.tied_to)
        return catalog


def _renumbered(node: Skeleton, first: int) -> Skeleton:
    if type(node) is Branch:
        return replace(node, children=[_renumbered(child, first) for child in node.children])
    return Slot(first + node) if type(node) is Slot else node


def _nested(items: dict[str, Skeleton], paths: object) -> Branch | None:
    """The tree that DCP's default planner flattened, unless `paths` are not those of that planner."""
    root: dict[Any, Any] = {}
    for name, item in items.items():
        path = paths.get(name) if isinstance(paths, dict) else None
        if not (isinstance(path, tuple | list) and 0 < len(path) < MAX_DEPTH and _spells(path, name)):
            return None
        parent = root
        for key in path[:-1]:
            if type(parent := parent.setdefault(key, {})) is not dict:
                return None
        if path[-1] in parent:
            return None
        parent[path[-1]] = item
    return _branch(root)


def _spells(path: Iterable[object], name: str) -> bool:
    are_keys = all(type(key) is str or (type(key) is int and 0 <= key < 2**63) for key in path)
    return are_keys and ".".join(map(str, path)) == name


def _branch(node: dict[Any, Any]) -> Branch:
    children = {key: _branch(child) if type(child) is dict else child for key, child in node.items()}
    if set(map(type, children)) == {int} and (length := max(children) + 1) <= len(children) + _MOST_GAPS:
        return Branch("list", range(length), list(map(children.get, range(length))))
    return Branch("dict", list(children), list(children.values()))
