"""A snapshot that is taken in the call, and is a tree of ordinary host arrays for another library to write.

It goes the way of any `Snapshot`: the call takes the arrays' `Sources`, one job copies them, and the call returns when
the host's copies are made and the caller's streams are fenced. The copies lie in one block of `HostMemory`, which goes
back when the last of them is dropped.
"""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

from asynctensor._background.backlog import not_reentrant
from asynctensor._background.copying import Copying
from asynctensor._background.deferral import optimizers_in
from asynctensor._background.host_memory import HostMemory
from asynctensor._devices.memory import array_at
from asynctensor._devices.place import CPU
from asynctensor._engine.launch import launch
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.region import Region
from asynctensor._engine.streams import CallerStreams
from asynctensor._interop.capture import Captured
from asynctensor._interop.frameworks.registry import TORCH, is_array
from asynctensor._runtime.job import Job
from asynctensor._runtime.transfer import Transfer, job_of, result_on_stream
from asynctensor._trees.walk import PLAIN_TYPES, Flat, flatten, unflatten
from asynctensor._types import Array, Tree
from asynctensor.layout._dtypes import UINT8

# Makes the copy of a leaf, from the copies of all the arrays in the tree.
Builder: TypeAlias = Callable[[list[Any]], Any]

_ADVICE = "leave the state unchanged until the call that saves it has returned"


class Detached:
    """A copy of a tree. Until `result` has returned, the arrays of `tree` have their shapes but not their values."""

    def __init__(self, tree: Tree, filling: Transfer[None]) -> None:
        self.tree = tree
        self.filling = filling

    def result(self) -> Tree:
        """Block until the devices have finished the copy, and give it."""
        self.filling.result()
        return self.tree

    def when_filled(self, callback: Callable[[], object]) -> None:
        """Have `callback` run on the thread that ends the copy, since the caller's event loop may be busy."""
        job_of(self.filling).outcome.add_callback(callback)


class Parts:
    """Takes the leaves of one tree apart into plain arrays. A subclass overrides `add` for leaves of other kinds."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.arrays: list[Array] = []

    def add(self, name: str, leaf: object) -> Builder:
        if is_array(leaf):
            return self.add_array(name, leaf)
        return self.add_value(name, leaf)

    def add_array(self, name: str, array: Array) -> Builder:
        row = len(self.arrays)
        self.names.append(name)
        self.arrays.append(array)
        return lambda copies: copies[row]

    def add_value(self, name: str, value: object) -> Builder:
        try:
            twin = copy.deepcopy(value)
        except Exception as error:
            kind = type(value).__name__
            raise TypeError(f"{name!r} is a {kind}, which cannot be copied for saving: {error}") from error
        return lambda _: twin


def snapshot_tree(
    tree: Tree, memory: HostMemory, parts: Parts | None = None, *, if_spare: bool = False, changed_by: object = None
) -> Detached:
    """Copy a tree, which may change once this returns. `if_spare` is that of `HostMemory.lay_out`.

    PyTorch's tensors become PyTorch's, and other arrays NumPy's. Dim orders are kept, and tied arrays share memory.
    """
    optimizers = optimizers_in(changed_by)
    parts = parts or Parts()
    skeleton, names, leaves = flatten(tree, _may_change, keep_types=True)
    builders = list(map(parts.add, names, leaves))
    memory.wait_until_reserved()
    with not_reentrant():
        copies, filling = _start_copying(parts.names, parts.arrays, memory, if_spare, optimizers)
    result_on_stream(filling)
    return Detached(unflatten(skeleton, [build(copies) for build in builders]), filling)


def _may_change(value: object) -> bool:
    return not isinstance(value, (Mapping, list, tuple, *PLAIN_TYPES))


def _start_copying(
    names: list[str], arrays: list[Array], memory: HostMemory, if_spare: bool, optimizers: list[Any]
) -> tuple[list[Any], Transfer[None]]:
    """Give a copy of each array, and the transfer that fills them. Its handover is the fence."""
    streams = CallerStreams()
    captured = Captured(Flat(None, names, arrays), streams)
    events = streams.events()  # before pinning, which would invalidate a graph that this refuses to be part of
    ties = captured.ties()
    firsts = [ties.get(row, row) for row in range(len(arrays))]
    rows = sorted(set(firsts))
    originals = captured.regions.take(rows)
    copies = memory.lay_out(originals, captured.places, if_spare=if_spare)
    # A fused optimizer pairs a parameter's elements with those of its state by their positions in memory.
    for position in originals.dim_orders():
        dense = copies[position]
        copies[position] = dense.viewed(dense.address, dense.shape, originals[position].strides)

    copying = Copying(captured, _ADVICE, optimizers)
    job = Job[None]("the snapshot", kind="wait", total_bytes=copies.nbytes)
    hand_over = partial(job.handover.set, lambda _: None)

    async def work(pipeline: Pipeline) -> None:
        await copying.run(pipeline, rows, copies, pipeline.events, hand_over)
        await copying.release(pipeline)

    copy_of = dict(zip(rows, copies, strict=True))
    results = [
        _as_torch(copy_of[first], array) if framework is TORCH else copy_of[first].array()
        for array, framework, first in zip(arrays, captured.frameworks, firsts, strict=True)
    ]
    places = [*copying.producers] or [CPU]
    return results, launch(job, work, reads=copying.sources, events=events, places=places, snapshot=True)


def _as_torch(region: Region, like: Array) -> Any:
    """Make a tensor with a storage of its own, since `torch.save` and shared memory take a whole storage."""
    import torch

    if not region.nbytes:
        return torch.empty(region.shape, dtype=like.dtype, device="cpu")
    flat = torch.from_numpy(array_at(region.address, (region.nbytes,), None, UINT8.numpy, region.owner))
    if region.strides is None:
        return flat.view(like.dtype).view(region.shape)
    return flat.view(like.dtype).as_strided(region.shape, like.stride())
