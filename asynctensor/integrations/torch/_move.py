"""`move`: modules and optimizers change their place, batch by batch.

A batch is one `tensor_copy`. Its tensors are rebound only when that has succeeded, which frees their old memory, and
is why each is whole wherever the job stops. The coroutines run on our threads.
"""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from typing import Any, NamedTuple

import torch

from asynctensor._copy import tensor_copy
from asynctensor._devices.place import CPU, Place
from asynctensor._devices.registry import backend_of, usable_place
from asynctensor._engine.footprint import Footprint
from asynctensor._engine.launch import launch
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.regions import Regions, distinct, pick, split_rows
from asynctensor._errors import SourceChanged
from asynctensor._interop.capture import describe
from asynctensor._interop.frameworks.registry import TORCH, requested_framework
from asynctensor._runtime.fork import after_fork
from asynctensor._runtime.job import Job, waited_for
from asynctensor._runtime.serial import SerialQueue
from asynctensor._runtime.settings import MIB
from asynctensor._runtime.tasks import call
from asynctensor._runtime.threads import unbounded
from asynctensor._runtime.transfer import Transfer, job_of
from asynctensor._types import PlaceLike, Stream
from asynctensor.integrations.torch._holdings import Holding, holdings_of, owners_in, reshard
from asynctensor.integrations.torch._views import View, bytes_at, span_of

_BATCH_BYTES = 256 * MIB
_BATCHES_IN_FLIGHT = 2  # the link stays busy while one is rebound and the next allocated

_moves = SerialQueue()
_rebinding = threading.RLock()  # so that the call of one move finds no tensor that another has half rebound


def move(objects: object, place: PlaceLike) -> Transfer[None]:
    """Start to move modules and optimizers to a place, in place, and free their old memory along the way.

    Parameters keep their identity, ties and strides. The move follows earlier moves, and the transfers that are still
    using the tensors. Leave the objects alone until it is done. After a failure or a cancellation each tensor is whole,
    on the old place or the new, and another move finishes or undoes the work.

    Args:
        objects: A module, an optimizer, or a list of them. A module stands for its parameters, their gradients and its
            buffers, and an optimizer for its state.
        place: Where they go, such as ``"pinned"``, ``"cpu"`` or ``"cuda:0"``.

    Returns:
        A transfer that is done when all have moved.

    Raises:
        TypeError: An object is neither a module nor an optimizer, or has a tensor that is not dense.
        ValueError: A tensor has no data, as on the meta device.
        PlaceError: The place is unknown or unavailable, or PyTorch's tensors cannot live there.
        SourceChanged: A tensor was changed while it moved. The transfer raises this.
        DeviceError: A device failed or ran out of memory. The transfer raises this.

    Example:
        >>> await move([model, optimizer], "pinned")
    """
    target = usable_place(place)
    requested_framework("torch", target)
    owners = owners_in(objects)
    with _rebinding:
        reshard(owners)
        regions = Regions.of(describe(TORCH, holding.tensor, holding.name) for holding in holdings_of(owners))
    places = distinct([target, *regions.places])
    streams = {each: backend_of(each).torch_stream(each.index) for each in places if not each.is_host}
    with Job[None](f"the move to {target}", kind="move") as job:
        _follow_users(job, Footprint(regions))
        return launch(job, _Move(owners, target, streams).run, queue=_moves, places=places)


def _follow_users(job: Job[None], memory: Footprint) -> None:
    """Have `job` wait as a writer of this memory would. It cannot claim that itself, or its own copies would wait."""

    async def nothing(pipeline: Pipeline) -> None:
        pass

    wait = Job[None](f"the wait before {job.label}", kind="wait")
    launch(wait, nothing, writes=memory)
    job.run_after(wait, wait.outcome)
    for earlier in waited_for(wait):
        if isinstance(earlier, Job):
            earlier.hurried_by.append(job.waiters)


class _Storage(NamedTuple):
    sharing: list[Holding]
    span: range  # the bytes that they view


class _Batch:
    def __init__(self, holdings: list[Holding], storages: list[_Storage]) -> None:
        self._holdings = holdings
        self._storages = storages
        self.nbytes = _nbytes(storages)
        self._versions: list[int | None] = []

    def sources(self) -> dict[str, torch.Tensor]:
        """The bytes to copy from each storage, under a name for messages."""
        self._versions = self._versions_now()
        sources = {}
        for index, (sharing, span) in enumerate(self._storages):
            sources[f"{sharing[0].name} (storage {index})"] = bytes_at(sharing[0].tensor, span)
        return sources

    def _versions_now(self) -> list[int | None]:
        return TORCH.version_all([(holding.whole or holding).tensor for holding in self._holdings])

    def rebind(self, copies: Iterable[torch.Tensor]) -> None:
        """Raises if a tensor has changed since `sources`, as that change would be lost."""
        for holding, before, now in zip(self._holdings, self._versions, self._versions_now(), strict=True):
            if now != before:
                raise SourceChanged(f"{holding.name!r} was changed in place while it moved; wait for the move first")
        moved: dict[int, torch.Tensor] = {}  # a tensor that is held twice stays one
        for (sharing, span), data in zip(self._storages, copies, strict=True):
            for holding in sharing:
                with torch.inference_mode(holding.tensor.is_inference()):
                    moved[id(holding.tensor)] = View.of(holding.tensor).over(data, span)
        for holding in self._holdings:
            with torch.inference_mode(holding.tensor.is_inference()):
                holding.rebind(moved[id(holding.tensor)])


def _storage_of(holding: Holding) -> int:
    return id(holding.tensor.untyped_storage())


def _storages_of(holdings: list[Holding]) -> list[_Storage]:
    by_storage: dict[int, list[Holding]] = {}
    for holding in holdings:
        by_storage.setdefault(_storage_of(holding), []).append(holding)
    return [_Storage(sharing, span_of(View.of(each.tensor) for each in sharing)) for sharing in by_storage.values()]


def _nbytes(storages: list[_Storage]) -> int:
    return sum(len(storage.span) for storage in storages)


def _batches(holdings: list[Holding]) -> Iterator[_Batch]:
    """The views of one storage are never parted, nor is a parameter from its gradient."""
    joined_to: dict[int, int] = {}  # by the ids of storages and parameters

    def leader(member: int) -> int:
        while joined_to.setdefault(member, member) != member:
            member = joined_to[member]
        return member

    for holding in holdings:
        if holding.parameter is not None:
            joined_to[leader(id(holding.parameter))] = leader(_storage_of(holding))
    by_leader: dict[int, list[Holding]] = {}
    for holding in holdings:
        by_leader.setdefault(leader(_storage_of(holding)), []).append(holding)
    groups = list(by_leader.values())
    storages = list(map(_storages_of, groups))
    for rows in split_rows(list(map(_nbytes, storages)), _BATCH_BYTES):
        if rows:
            yield _Batch(list(chain(*pick(groups, rows))), list(chain(*pick(storages, rows))))


class _Move:
    def __init__(self, owners: list[Any], target: Place, streams: dict[Place, Stream]) -> None:
        self._owners = owners
        self._target = target
        self._streams = streams  # the caller's
        self._waiting: deque[_Batch] = deque()
        self._copying: deque[tuple[_Batch, Transfer[dict[str, torch.Tensor]]]] = deque()

    async def run(self, pipeline: Pipeline) -> None:
        job = pipeline.job
        job.total_bytes = await call(unbounded, self._plan)
        try:
            while self._waiting or self._copying:
                job.check()
                if self._waiting and len(self._copying) < _BATCHES_IN_FLIGHT:
                    await call(unbounded, self._start_batch)
                else:
                    await job.follow(job_of(self._copying[0][1]))
                    job.advance(await call(unbounded, self._finish_batch))
        finally:
            await self._stop()

    def _plan(self) -> int:
        """Find the tensors now, as an earlier move may have replaced those of the call. Gives the bytes to move."""
        elsewhere = []
        for holding in holdings_of(self._owners):
            place = describe(TORCH, holding.tensor, holding.name).place
            is_there = place is self._target or (place.is_host and self._target is CPU)
            if not is_there:
                elsewhere.append(holding)
        self._waiting.extend(_batches(elsewhere))
        return sum(batch.nbytes for batch in self._waiting)

    def _start_batch(self) -> None:
        batch = self._waiting.popleft()
        with ExitStack() as stack:
            for place, stream in self._streams.items():
                stack.enter_context(backend_of(place).use_torch_stream(place.index, stream))
            self._copying.append((batch, tensor_copy(batch.sources(), self._target)))

    def _finish_batch(self) -> int:
        """Rebind the tensors of the oldest batch, whose copy is done. Gives its bytes."""
        batch, copy = self._copying.popleft()
        with _rebinding:
            batch.rebind(copy.result().values())
        return batch.nbytes

    async def _stop(self) -> None:
        self._waiting.clear()
        copies = [job_of(copy) for _, copy in self._copying]
        self._copying.clear()
        for copy in copies:
            copy.cancel()
        for copy in copies:
            await copy.outcome.ended()
            copy.mark_collected()


@after_fork
def _discard_moves() -> None:
    global _moves, _rebinding
    _moves = SerialQueue()
    _rebinding = threading.RLock()
