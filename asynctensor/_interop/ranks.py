"""`Ranks`: the peers in a group of `torch.distributed`. Without a group, there is one rank.

It imports PyTorch, so import it only when that is in use.
"""

import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from asynctensor._interop.peers import Peers
from asynctensor._runtime.fork import after_fork
from asynctensor._runtime.job import before_python_ends

T = TypeVar("T")

ENDED_EARLY = (
    "the process group has ended; leave the writer's block, or wait for its saves, before you destroy the group"
)


class Ranks(Peers):
    """Every rank makes one, and calls its methods in the same order. All but `check_usable` block."""

    def __init__(self, given: dist.ProcessGroup | None) -> None:
        # Collectives on our thread must not meet those of training in one group.
        self._owns_group = given is None and _has_started()
        self._group = dist.new_group(backend="gloo") if self._owns_group else given
        self._process = os.getpid()
        self._members = [0]  # as the default group numbers them
        if self._group is not None:
            self._members = dist.get_process_group_ranks(self._group)
            self.rank = dist.get_rank(self._group)
            self.size = len(self._members)
        _all_ranks.add(self)

    @property
    def predates_group(self) -> bool:
        """Whether the program has started its process group since this was made."""
        return self._group is None and _has_started()

    def check_usable(self) -> None:
        if self._group is not None and self._process != os.getpid():
            raise RuntimeError("this writer's process group belongs to the process that this one was forked from")

    @property
    def group(self) -> dist.ProcessGroup | None:
        return self._group

    def close(self) -> None:
        """Free the threads and sockets of a group that was made here."""
        if self._owns_group and self._process == os.getpid() and dist.is_initialized():
            with suppress(ValueError):  # the program has destroyed all groups, and made a new default one
                dist.destroy_process_group(self._group)
        self._group = None

    def pass_on(self, buffer: Any, source: int | None, destinations: Sequence[int]) -> None:
        data = torch.from_numpy(buffer)
        if source is not None:
            dist.recv(data, self._members[source], self._group)
        for sending in [dist.isend(data, self._members[rank], self._group) for rank in destinations]:
            sending.wait()

    def _broadcast(self, value: T) -> T:
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, self._members[0], self._live_group())
        return values[0]

    def _gather(self, value: T) -> list[T] | None:
        values = [value] * self.size if self.rank == 0 else None
        if self.size > 1:
            dist.gather_object(value, values, self._members[0], self._live_group())
        return values

    def _scatter(self, values: list[Any] | None) -> Any:
        if self.size == 1:
            return super()._scatter(values)
        received = [None]
        dist.scatter_object_list(received, values, self._members[0], self._live_group())
        return received[0]

    def _live_group(self) -> dist.ProcessGroup:
        if self._group is None or not dist.is_initialized():
            raise RuntimeError(ENDED_EARLY)
        return self._group


def _has_started() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


_all_ranks: weakref.WeakSet[Ranks] = weakref.WeakSet()


def _close_all() -> None:
    """Freeing a group joins its threads. One that still held a collective's tensors would abort an ending Python."""
    for ranks in list(_all_ranks):
        ranks.close()


before_python_ends.append(_close_all)
after_fork(_all_ranks.clear)
