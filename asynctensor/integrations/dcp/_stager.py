"""`Stager`: the copy of a state dict that `dcp.async_save` writes while training goes on."""

import copy
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.checkpoint.staging import AsyncStager

from asynctensor._background import Builder, Detached, HostMemory, Parts, snapshot_tree
from asynctensor._trees.composites import composite_tag
from asynctensor._trees.walk import child_name


class Stager(AsyncStager):  # type: ignore[misc]
    """The ``async_stager`` of ``dcp.async_save``. Keep one for the whole run, as it reuses its memory.

    The state may change as soon as ``async_save`` returns. While an earlier upload still reads its snapshot, the next
    one goes to other memory.

    Example:
        >>> stager = Stager()
        >>> saving = dcp.async_save(state, storage_writer=Writer("checkpoints/step-100"), async_stager=stager)
    """

    _synchronize_after_execute = False

    def __init__(self) -> None:
        self._memory = HostMemory(kept=1)
        self._wait_for_latest: Callable[[], object] = lambda: None

    def stage(self, state_dict: Mapping[str, Any]) -> Future[Any]:
        """Take a snapshot of a state dict. The caller's streams wait for the copies by themselves.

        Args:
            state_dict: The state to copy.

        Returns:
            A future that gives the copy, once the devices have finished making it.

        Raises:
            TypeError: A value that is not a tensor cannot be deep-copied.
        """
        snapshot = snapshot_tree(state_dict, self._memory, TensorParts())
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        snapshot.when_filled(partial(_deliver, snapshot, future))
        self._wait_for_latest = snapshot.filling.result
        return future

    def synchronize_staging(self) -> None:
        """Block until the latest snapshot is complete, and raise its failure if it had one."""
        self._wait_for_latest()

    def close(self) -> None:
        """Free the memory; that of an upload in progress goes when it ends. The stager can be used again."""
        self._memory.release()


def _deliver(snapshot: Detached, future: Future[Any]) -> None:
    try:
        staged = snapshot.result()
    except Exception as error:
        future.set_exception(error)
    else:
        future.set_result(staged)


class TensorParts(Parts):
    """Takes DTensors and their like apart into the plain tensors that hold their data."""

    def add(self, name: str, leaf: object) -> Builder:
        if not isinstance(leaf, torch.Tensor):
            return self.add_value(name, leaf)
        if isinstance(leaf, AsyncCollectiveTensor):
            return self.add(name, leaf.wait())
        if isinstance(leaf, ShardedTensor):
            shards = [self.add(name, shard.tensor) for shard in leaf.local_shards()]
            return lambda copies: _sharded_like(leaf, [build(copies) for build in shards])
        if hasattr(leaf, "__tensor_flatten__"):
            return self._add_wrapper(name, leaf)
        build = self.add_array(name, leaf)
        return lambda copies: build(copies).requires_grad_(leaf.requires_grad)

    def _add_wrapper(self, name: str, leaf: torch.Tensor) -> Builder:
        """A DTensor, or another subclass that says which tensors it holds."""
        attributes, context = leaf.__tensor_flatten__()
        inner = {attribute: getattr(leaf, attribute) for attribute in attributes}
        tensors = {}
        for key, value in inner.items():
            if isinstance(value, torch.Tensor):  # named as a step names it
                tensors[key] = self.add(child_name(name, key) if composite_tag(leaf) else name, value)
        return lambda copies: type(leaf).__tensor_unflatten__(
            inner | {key: build(copies) for key, build in tensors.items()}, context, leaf.shape, leaf.stride()
        )


def _sharded_like(original: ShardedTensor, tensors: list[Any]) -> Any:
    """PyTorch's constructors insist that each shard is on the device that the metadata names."""
    staged = ShardedTensor.__new__(
        type(original),
        original.sharding_spec(),
        original.size(),
        dtype=original.dtype,
        layout=original.layout,
        pin_memory=False,
        requires_grad=original.requires_grad,
    )
    # With the original's id, the copy would unregister it when freed.
    vars(staged).update({key: value for key, value in vars(original).items() if key != "_sharded_tensor_id"})
    staged._local_shards = [copy.copy(shard) for shard in original.local_shards()]
    for shard, tensor in zip(staged._local_shards, tensors, strict=True):
        shard.tensor = tensor
    return staged
