"""Publish a tree of DTensors: every rank helps to gather it, and the first publishes the whole tensors.

The gathering uses training's own process groups, so it runs in the call, on the caller's thread and stream. A device
holds one whole tensor at a time. A job on every rank then follows the first rank's publication, so that each gets the
version or the error.
"""

import sys
from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, Any

from asynctensor._background import BackgroundWriter, Builder, Parts, Turn
from asynctensor._interop.dtensors import Sharding, is_dtensor, local_of
from asynctensor._interop.frameworks.registry import is_array
from asynctensor._interop.matching import listed
from asynctensor._interop.peers import Peers
from asynctensor._runtime.transfer import Transfer
from asynctensor._trees.walk import flatten
from asynctensor._types import Array, Tree
from asynctensor.layout._dtypes import DType

if TYPE_CHECKING:
    from asynctensor._interop.ranks import Ranks

Publish = Callable[[Tree], Transfer[Transfer[int]]]


def has_dtensors(tree: Tree) -> bool:
    return "torch.distributed.tensor" in sys.modules and bool(flatten(tree, is_dtensor).leaves)


class Gatherer:
    """It makes a gloo group of all ranks at its first publication, and frees that when it is closed."""

    def __init__(self, name: str, dtype: DType | None) -> None:
        self._writer = BackgroundWriter(name, kind="publication")
        self._dtype = dtype
        self._ranks: Ranks | None = None

    def publish(self, tree: Tree, publish_here: Publish) -> Transfer[Transfer[int]]:
        from asynctensor._interop.ranks import Ranks

        if self._ranks is None:
            self._ranks = Ranks(None)
        self._ranks.check_usable()
        parts = _Gathered(self._dtype, is_kept=self._ranks.rank == 0)
        work = partial(_publish, self._ranks, parts.sharded_names, publish_here)
        return self._writer.save_together(f"the gathering for {self._writer.name}", tree, parts, work)

    def close(self, publisher: BackgroundWriter) -> Transfer[None]:
        """Start to close this, and then the writer that its jobs publish with."""
        ranks, self._ranks = self._ranks, None
        if ranks is None:
            return publisher.close()
        return self._writer.close(ranks.close, lambda: publisher.close().result())


class _Gathered(Parts):
    """Gives a whole host tensor for each DTensor on the rank that `is_kept` for, and nothing at all on the others."""

    def __init__(self, dtype: DType | None, *, is_kept: bool) -> None:
        super().__init__()
        self.sharded_names: list[str] = []
        self._dtype = dtype
        self._is_kept = is_kept
        self._wholes: dict[Hashable, Array] = {}  # by the memory of their shards

    def add(self, name: str, leaf: Any) -> Builder:
        whole = None
        if is_dtensor(leaf):
            if leaf.device_mesh.get_coordinate() is not None:  # or this rank holds none of it
                self.sharded_names.append(name)
                whole = self._gather(leaf)
        elif self._is_kept and is_array(leaf) and not hasattr(leaf, "__tensor_flatten__"):
            return self.add_array(name, leaf)
        elif self._is_kept:
            return self.add_value(name, leaf)
        return lambda _: whole

    def _gather(self, dtensor: Array) -> Array:
        """A tied tensor is gathered under each name, since a rank with an empty shard could not tell that it is."""
        whole = self._cast(dtensor.detach()).full_tensor()
        if not self._is_kept:
            return None
        local = local_of(dtensor)
        memory = (local.data_ptr() or len(self.sharded_names), local.shape, local.stride(), local.dtype)
        key = (memory, dtensor.shape, Sharding.of(dtensor))
        if key not in self._wholes:
            self._wholes[key] = whole.to("cpu", copy=True)
        return self._wholes[key]

    def _cast(self, dtensor: Array) -> Array:
        """Collectives cannot move the types of one byte, so the publication casts to those."""
        if self._dtype is None or self._dtype.itemsize == 1 or not dtensor.is_floating_point():
            return dtensor
        return dtensor.to(getattr(sys.modules["torch"], self._dtype.name))


def _publish(peers: Peers, sharded_names: list[str], publish_here: Publish, turn: Turn) -> int:
    turn.begin(peers)
    peers.decide(sharded_names, _check_same_names)
    return peers.on_first(lambda: publish_here(turn.state()).result().result())


def _check_same_names(names_by_rank: list[list[str]]) -> list[None]:
    if others := set().union(*names_by_rank).difference(names_by_rank[0]):
        raise ValueError(
            f"the first rank, which publishes, lacks {listed(list(map(repr, sorted(others))))}; "
            "every rank must give the same DTensors"
        )
    return [None] * len(names_by_rank)
