"""A rank's state on its way into a step: tensors by name for DCP, and a description of all the rest.

DCP stores one rank's copy of each name. So the ranks first compare hashes of the tensors that are not sharded over all
of them, and each further value of a name becomes an item of its own.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import xxhash
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed._shard.sharded_tensor import ShardedTensor

from asynctensor import tensor_copy
from asynctensor._background import Builder
from asynctensor._formats.checkpoint.dcp_state import Rank, State, overlay_of
from asynctensor._formats.table import DEVICE_SUFFIX
from asynctensor._interop.dtensors import Sharding, is_dtensor, local_of
from asynctensor._interop.frameworks.registry import framework_of, is_array
from asynctensor._interop.ranks import Ranks
from asynctensor._trees.describe import describe_tree
from asynctensor._trees.walk import Opens, flatten
from asynctensor._types import Tree
from asynctensor.integrations.dcp._stager import TensorParts
from asynctensor.integrations.dcp._subclasses import check_archive


class StateParts(TensorParts):
    """It also notes which tensors are on a device, which their copies do not show."""

    def __init__(self) -> None:
        super().__init__()
        self.on_device: set[str] = set()

    def add(self, name: str, leaf: object) -> Builder:
        if is_dtensor(leaf) and not local_of(leaf).is_cpu:  # the parts of a shard have other names
            self.on_device.add(name)
        return super().add(name, leaf)

    def add_array(self, name: str, array: Any) -> Builder:
        if not array.is_cpu:
            self.on_device.add(name)
        return super().add_array(name, array)


class _Print(NamedTuple):
    """What tells one rank's tensor from another's."""

    mesh: Hashable  # the ranks that hold it together; None for a rank alone
    contents: Hashable


class _Report(NamedTuple):
    step: int
    overlay: Any
    prints: dict[str, _Print]
    origins: dict[str, str]
    shardings: dict[str, str]


class RankState:
    """Raises TypeError or ValueError for what a step cannot hold."""

    def __init__(self, tree: Tree, on_device: set[str]) -> None:
        self._skeleton, names, leaves = flatten(tree, _is_leaf, opens=Opens.VALUES)
        self._described = describe_tree(self._skeleton)
        self._tensors: dict[str, Any] = {}
        self._origins: dict[str, str] = {}
        self._shardings: dict[str, str] = {}
        seen = set()
        for name, leaf in zip(names, leaves, strict=True):
            if name in seen:
                raise ValueError(f"two leaves would both be named {name!r}, as a name is a path joined with dots")
            seen.add(name)
            self._add(name, leaf, name in on_device)

    def _add(self, name: str, array: Any, was_on_device: bool) -> None:
        framework = framework_of(array)
        assert framework is not None
        if not isinstance(array, torch.Tensor):
            array = tensor_copy(array, framework="torch").result()
        elif isinstance(array, AsyncCollectiveTensor):
            array = array.wait()
        check_archive(name, array)
        if is_dtensor(array):
            self._shardings[name] = str(Sharding.checked(array, name))
            if array.device_mesh.get_coordinate() is None:  # other ranks hold all of it
                return
        if was_on_device or not (isinstance(array, ShardedTensor) or local_of(array).is_cpu):
            self._origins[name] = framework.name + DEVICE_SUFFIX
        elif framework.name != "torch":
            self._origins[name] = framework.name
        self._tensors[name] = array

    def settle(self, ranks: Ranks, step: int) -> tuple[dict[str, Any], State | None]:
        """Compare the ranks' states. Gives this rank's tensors by item, and on the first rank the step's `State`."""
        first = ranks.on_first(lambda: self._described)
        states: list[State] = []

        def decide(reports: list[Any]) -> list[dict[str, str]]:
            states.append(_state_of(first, reports))
            return [rank.items for rank in states[0].ranks]

        try:
            prints = self._prints(ranks.size)
            report = _Report(step, overlay_of(self._skeleton, first), prints, self._origins, self._shardings)
        except Exception as error:
            ranks.agree(error)
            raise
        items = ranks.decide(report, decide)
        return {items.get(name, name): tensor for name, tensor in self._tensors.items()}, next(iter(states), None)

    def _prints(self, rank_count: int) -> dict[str, _Print]:
        prints: dict[str, _Print] = {}
        if rank_count == 1:
            return prints
        for name, tensor in self._tensors.items():
            if isinstance(tensor, ShardedTensor):
                continue
            if not is_dtensor(tensor):
                prints[name] = _Print(None, _digest(tensor))
            elif tensor.device_mesh.size() < rank_count:  # its like on other ranks may be a replica, or another stage's
                corner = Sharding.of(tensor).window(tuple(tensor.shape)).corner
                prints[name] = _Print(_digest(tensor.device_mesh.mesh), (corner, _digest(local_of(tensor))))
        return prints


def _is_leaf(value: object) -> bool:
    return isinstance(value, torch.Tensor) or is_array(value)


def _digest(tensor: torch.Tensor) -> bytes:
    parts = TensorParts()
    parts.add("", tensor)
    hasher = xxhash.xxh3_128(str(tensor.shape).encode())
    for part in parts.arrays:
        dense = part.detach().cpu().resolve_conj().resolve_neg().contiguous()
        hasher.update(str(dense.dtype).encode())
        if dense.numel():
            hasher.update(dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy())
    return hasher.digest()


def _state_of(first_tree: object, reports: list[_Report]) -> State:
    """On the first rank. The first rank that has a name stores its value under that."""
    steps = sorted({report.step for report in reports})
    if len(steps) > 1:
        raise ValueError(f"the ranks are saving different steps: {steps}")
    joined: defaultdict[tuple[str, Hashable], set[Hashable]] = defaultdict(set)  # by name and mesh
    for report in reports:
        for name, (mesh, contents) in report.prints.items():
            if mesh is not None:
                joined[name, mesh].add(contents)
    wholes = {key: frozenset(shards) for key, shards in joined.items()}

    state = State(first_tree, [], {}, {})
    variants: defaultdict[str, dict[Hashable, str]] = defaultdict(dict)  # by name, the item of each value
    taken = {name for report in reports for name in (*report.prints, *report.shardings)}
    for rank, report in enumerate(reports):
        items = {}
        for name, (mesh, contents) in report.prints.items():
            known = variants[name]
            value = contents if mesh is None else wholes[name, mesh]
            if value not in known:
                known[value] = _free_name(f"{name}@rank{rank}", taken) if known else name
            if known[value] != name:
                items[name] = known[value]
        state.ranks.append(Rank(report.overlay, items))
        state.origins.update({items.get(name, name): origin for name, origin in report.origins.items()})
        state.shardings.update({items.get(name, name): sharding for name, sharding in report.shardings.items()})
    return state


def _free_name(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "~"
    taken.add(name)
    return name
