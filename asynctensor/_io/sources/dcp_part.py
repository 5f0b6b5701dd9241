"""What one reader takes of a distributed checkpoint of ours: a rank's tree, and the chunks that meet its shards."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from asynctensor._errors import FormatError
from asynctensor._formats.checkpoint.dcp_metadata import Contents, Dims, TensorItem
from asynctensor._formats.checkpoint.dcp_state import Trees, View
from asynctensor._formats.limits import quoted
from asynctensor._formats.table import StoredBox
from asynctensor._interop.dtensors import Window
from asynctensor._io.sources.chunked import is_tiled


@dataclass
class Part:
    """All its mappings are by the names in the tree, and so are the items of `contents`."""

    contents: Contents
    view: View | None = None  # None if DCP's planner has flattened the tree
    origins: dict[str, str] = field(default_factory=dict)
    shardings: dict[str, str] = field(default_factory=dict)
    given: dict[str, object] = field(default_factory=dict)  # the caller's objects, which take the places of items
    narrowed: set[str] = field(default_factory=set)  # the tensors that have lost chunks

    @classmethod
    def of_view(cls, contents: Contents, view: View) -> "Part":
        assert contents.state is not None
        part = cls(replace(contents, items={}, state=None), view)
        for name, item in zip(view.names, view.items, strict=True):
            part.contents.items[name] = contents.items[item]
            if item in contents.state.origins:
                part.origins[name] = contents.state.origins[item]
            if item in contents.state.shardings:
                part.shardings[name] = contents.state.shardings[item]
        return part

    @classmethod
    def of_all_ranks(cls, contents: Contents, what: str, rank: int = 0) -> "Part":
        """All that any rank saved, with the values of `rank` where they differ."""
        if contents.state is None:
            items = contents.items.items()
            split = [name for name, item in items if isinstance(item, TensorItem) and len(item.chunks) > 1]
            return cls(contents, shardings=dict.fromkeys(split, "unknown"))
        trees = Trees(contents.state, what)
        return cls.of_view(contents, trees.view(trees.union(rank).skeleton, rank, contents.items))

    def set_aside(self, leaves: Mapping[str, object]) -> Contents:
        """Have `leaves` stand for the items of their names. Gives those items, for the caller to read."""
        items = self.contents.items
        self.given = {name: leaf for name, leaf in leaves.items() if name in items}
        aside = replace(self.contents, items={name: items[name] for name in self.given})
        self.contents = replace(self.contents, items={name: items[name] for name in items if name not in self.given})
        return aside

    def narrow(self, window_of: Callable[[str, Dims], Window | None]) -> None:
        """Drop the chunks that will not be read, so that their files stay closed. Call `check_whole` first."""
        items = self.contents.items.copy()
        for name, item in items.items():
            if isinstance(item, TensorItem) and len(item.chunks) > 1 and (window := window_of(name, item.shape)):
                chunks = [chunk for chunk in item.chunks if window.meets(chunk.offsets, chunk.sizes)]
                items[name] = item._replace(chunks=chunks or item.chunks[:1])
                self.narrowed.add(name)
        self.contents = replace(self.contents, items=items)


def check_whole(contents: Contents, what: str) -> None:
    """Raise FormatError unless each element of each tensor lies in exactly one chunk."""
    for name, item in contents.items.items():
        if isinstance(item, TensorItem):
            boxes = [StoredBox(corner, sizes, 0, 0) for corner, sizes, _ in item.chunks if 0 not in sizes]
            if not is_tiled(item.shape, boxes):
                raise FormatError(
                    f"in {what}, the chunks of {quoted(name)}, of shape {item.shape}, leave gaps or overlap. Every "
                    "rank must take part in a save, and the process group must last until that has ended"
                )
