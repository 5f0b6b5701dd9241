"""PyTorch's `DTensor`: the shard that this rank holds, and where that lies in the whole. Nothing here is collective."""

import math
import sys
from typing import Any, NamedTuple

from asynctensor._engine.region import Shape
from asynctensor._engine.streams import CallerStreams
from asynctensor._interop.capture import Captured, label
from asynctensor._trees.walk import Flat
from asynctensor._types import Array
from asynctensor.layout._layout import default_strides


def is_dtensor(value: object) -> bool:
    return isinstance(value, _dtensor_class())


def _dtensor_class() -> Any:
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())


def local_of(tensor: Array) -> Array:
    """The shard of a DTensor, which shares its memory. Any other tensor is its own."""
    if not is_dtensor(tensor):
        return tensor
    with sys.modules["torch"].no_grad():
        local = tensor.to_local()
    return local.wait() if type(local).__name__ == "AsyncCollectiveTensor" else local


class CapturedShards(Captured):
    """A DTensor's row is its local shard, unless `takes_shards` is false. It is then refused, as by `Captured`."""

    def __init__(self, flat: Flat, streams: CallerStreams, *, takes_shards: bool = True) -> None:
        self.given_leaves = flat.leaves
        self.dtensors: dict[int, Array] = {}  # by row
        cls = _dtensor_class()
        if takes_shards and cls and any(issubclass(kind, cls) for kind in set(map(type, flat.leaves))):
            self.dtensors = {row: leaf for row, leaf in enumerate(flat.leaves) if isinstance(leaf, cls)}
            flat = flat._replace(leaves=list(map(local_of, flat.leaves)))
        super().__init__(flat, streams)


def shard_problem(name: str, source: Array | None, target: Array | None) -> str | None:
    """Why a copy from one shard to the other would be wrong. None stands for an array that is no DTensor."""
    if source is None and target is None:
        return None
    if source is None or target is None:
        return f"{label(name)} is a DTensor on one side only; pass its .to_local()"
    ours, theirs = Sharding.of(source), Sharding.of(target)
    has_same_ranks = ours.mesh.mesh.tolist() == theirs.mesh.mesh.tolist()
    if has_same_ranks and ours.placements == theirs.placements and source.shape == target.shape:
        return None
    return f"{label(name)} is {tuple(source.shape)} over {ours}, but {tuple(target.shape)} over {theirs} in out"


class Window(NamedTuple):
    """A box of a tensor."""

    corner: Shape
    sizes: Shape

    def meets(self, corner: Shape, sizes: Shape) -> bool:
        if 0 in self.sizes:
            return False
        spans = zip(self.corner, self.sizes, corner, sizes, strict=True)
        return all(start < other + other_size and other < start + size for start, size, other, other_size in spans)


class Sharding(NamedTuple):
    mesh: Any
    placements: tuple[Any, ...]

    @classmethod
    def of(cls, tensor: Array) -> "Sharding":
        return cls(tensor.device_mesh, tuple(tensor.placements))

    @classmethod
    def checked(cls, tensor: Array, name: str) -> "Sharding":
        """Raises ValueError unless each rank's shard is a box of the whole, and is where the placements say."""
        sharding = cls.of(tensor)
        if not all(map(sharding.gives_boxes, range(len(sharding.placements)))):
            raise ValueError(
                f"{name!r} has the placements {sharding.placements}, so its shards are not boxes of the whole; "
                "redistribute it to Shard or Replicate"
            )
        sizes = sharding.window(tuple(tensor.shape)).sizes
        local = local_of(tensor)
        if tuple(local.shape) != sizes and (local.numel() or 0 not in sizes):
            raise ValueError(f"{name!r} has a shard of {tuple(local.shape)} here, but its placements give {sizes}")
        return sharding

    def gives_boxes(self, position: int) -> bool:
        """Whether the placement along one dim of the mesh does."""
        placement = self.placements[position]
        if not hasattr(placement, "split_factor"):
            return not placement.is_partial()
        # FSDP2 over tensor parallelism: a strided shard is a box if the later dims of the mesh make just those splits.
        later = range(position + 1, len(self.placements))
        splits = [self.mesh.size(at) for at in later if getattr(self.placements[at], "dim", None) == placement.dim]
        return bool(placement.split_factor == math.prod(splits))

    def window(self, shape: Shape) -> Window:
        """This rank's part of a tensor of `shape`. A rank outside the mesh has an empty vector."""
        from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

        sizes, corner = compute_local_shape_and_global_offset(shape, self.mesh, self.placements)
        return Window(tuple(map(int, corner)), tuple(map(int, sizes)))

    def replicated(self) -> "Sharding":
        replicate = sys.modules["torch.distributed.tensor"].Replicate()
        return Sharding(self.mesh, (replicate,) * len(self.placements))

    def around(self, local: Array, shape: Shape, strides: Shape | None = None) -> Array:
        """Make a DTensor. `from_local` would move the shard to the mesh's device."""
        from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

        torch = sys.modules["torch"]
        if not isinstance(local, torch.Tensor):
            raise TypeError("the shard of a DTensor must be PyTorch's; leave framework out, or pass .to_local()")
        meta = TensorMeta(torch.Size(shape), strides or default_strides(shape), local.dtype)
        return _dtensor_class()(local, DTensorSpec(self.mesh, self.placements, meta), requires_grad=False)

    def __str__(self) -> str:
        return f"{list(self.mesh.shape)} {' '.join(map(str, self.placements))}"
