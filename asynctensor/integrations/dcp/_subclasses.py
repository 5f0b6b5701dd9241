"""Which tensor subclasses a step can hold.

One that can flatten itself is stored in parts. A DTensor whose shards are of a subclass cannot be, as only the subclass
knows how to cut its parts anew. So each shard is an archive, which DCP copies into a tensor that `out` has.
"""

from functools import partial
from typing import Any

import torch
from torch.distributed._shard.sharded_tensor import ShardedTensor

from asynctensor._interop.dtensors import is_dtensor, local_of
from asynctensor._trees.composites import composite_tag, subclass_from, subclass_parts
from asynctensor._trees.stateful import replace_leaves, state_of
from asynctensor._trees.walk import child_name
from asynctensor._types import Tree

_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
_ALLOW = "give it, and the classes in its attributes, to torch.serialization.add_safe_globals"


def is_archived(tensor: torch.Tensor) -> bool:
    dispatches = type(local_of(tensor)).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return dispatches and composite_tag(tensor) is None


def check_archive(name: str, tensor: torch.Tensor) -> None:
    """Raise TypeError if it would be an archive that no restore opens."""
    if isinstance(tensor, ShardedTensor) or not is_archived(tensor):
        return
    cls = type(local_of(tensor))
    if not is_dtensor(tensor):
        raise TypeError(f"{name!r} is a {cls.__name__}, which cannot be saved, as it does not flatten into tensors")
    if cls not in [each[0] if isinstance(each, tuple) else each for each in torch.serialization.get_safe_globals()]:
        raise TypeError(f"the shards of {name!r} are of {cls.__name__}, which a restore may not make; {_ALLOW}")


def restorable_state_of(name: str | None, holder: Any) -> Tree:
    """An object's state. Raises TypeError for a subclass in it that a fresh object would not get back."""
    state = state_of(holder)
    replace_leaves(state, partial(_check_inside, name, holder), skipped_types=_PLAIN)
    return state


def _check_inside(holder_name: str | None, holder: Any, inner: str | None, leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    name = holder_name if inner is None else child_name(holder_name, inner)
    if isinstance(holder, torch.optim.Optimizer) and is_dtensor(leaf) and composite_tag(local_of(leaf)):
        raise TypeError(
            f"the shards of {name!r} are of {type(local_of(leaf)).__name__}, which a fresh optimizer would not get "
            "back; save what PyTorch's get_state_dict gives, and restore into the same"
        )
    if composite_tag(leaf) and not _is_parameter(holder, inner) and not _can_be_made(leaf):
        raise TypeError(f"{name!r} is a {type(leaf).__name__}, which a restore may not make; {_ALLOW}")
    return leaf


def _is_parameter(holder: Any, name: str | None) -> bool:
    """Those are filled in place, so nothing has to make them."""
    if not isinstance(holder, torch.nn.Module) or name is None:
        return False
    try:
        holder.get_parameter(name)
    except AttributeError:
        return False
    return True


def _can_be_made(tensor: torch.Tensor) -> bool:
    parts = subclass_parts(tensor)
    inner_ones = filter(composite_tag, parts.values())
    return all(map(_can_be_made, inner_ones)) and isinstance(subclass_from(parts), torch.Tensor)
