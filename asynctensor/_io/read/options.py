"""The options of all the verbs that read. Each means the same wherever a verb has it, and `load` documents them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from asynctensor._io.read.patterns import Patterns
from asynctensor._io.read.selection import Rename
from asynctensor._io.read.slices import Slices
from asynctensor._types import DTypeLike, PlaceLike, Tree

Missing: TypeAlias = Literal["error", "keep"]

ADVISABLE = frozenset({"keys", "rename", "strict", "missing", "cast", "verify"})  # the options that errors may advise


@dataclass(frozen=True, slots=True, eq=False)
class ReadOptions:
    """As the caller gave them. `TreeReader` checks them."""

    place: PlaceLike = "cpu"
    framework: str | None = None
    out: Tree = None
    like: Tree = None
    keys: str | Iterable[str] | None = None
    rename: Rename | None = None
    slices: Slices | None = None
    strict: bool = True
    missing: Missing = "error"
    dtype: DTypeLike = None
    cast: bool = False
    mmap: bool = False
    verify: bool = True

    # These are set by the verb, and not by its caller.
    offered: Collection[str] = ADVISABLE  # those of `ADVISABLE` that the verb has
    from_peer: bool = False  # a peer does not choose the kind of the results, as a file does
    keeps_host_arrays: bool = False  # `place` is only for what was saved from a device
    allocates_rest: bool = False  # what `out` lacks gets new arrays, whatever `strict` says
    fills_shards: bool = False  # `out` may hold DTensors
    spare: Collection[str] = ()  # the names in `out` that are filled only if the file has a tensor that fits
    patterns: Patterns | None = None  # for the new arrays beside `out`
