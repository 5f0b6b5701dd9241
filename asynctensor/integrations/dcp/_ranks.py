"""`Ranks`: the few collectives that a Checkpointer needs beside DCP's own. Without a group, there is one rank."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

T = TypeVar("T")


class Ranks:
    """Every rank makes one, and calls its methods in the same order. All but `check_usable` block."""

    def __init__(self, given: dist.ProcessGroup | None) -> None:
        # Collectives on our thread must not meet those of training in one group.
        self._owns_group = given is None and dist.is_available() and dist.is_initialized()
        self._group = dist.new_group(backend="gloo") if self._owns_group else given
        self._process = os.getpid()
        self.is_first = self._group is None or dist.get_rank(self._group) == 0

    def check_usable(self) -> None:
        if self._group is not None and self._process != os.getpid():
            raise RuntimeError("this Checkpointer's process group belongs to the process that this one was forked from")

    def close(self) -> None:
        """Free the threads and sockets of a group that was made here."""
        group, self._group = self._group, None
        if self._owns_group and self._process == os.getpid() and dist.is_initialized():
            with suppress(ValueError):  # the program has destroyed all groups, and made a new default one
                dist.destroy_process_group(group)

    def all_say(self, answer: bool) -> bool:
        return all(self._gather(answer))

    def on_each(self, function: Callable[[], object]) -> None:
        """Call `function`, and raise on every rank if it failed on any."""
        try:
            function()
        except Exception as error:
            self._gather(error)
            raise
        for rank, failure in enumerate(self._gather(None)):
            if failure is not None:
                raise _from_rank(failure, rank)

    def on_first(self, function: Callable[[], T]) -> T:
        """Call `function` on the first rank, and give every rank its result or its error."""
        outcome: list[Any] = [None, None]
        if self.is_first:
            try:
                outcome[0] = function()
            except Exception as error:
                outcome[1] = error
        if self._group is not None:
            dist.broadcast_object_list(outcome, dist.get_global_rank(self._group, 0), self._group)
        if outcome[1] is not None:
            raise outcome.pop()
        result: T = outcome[0]
        return result

    def run_dcp(self, function: Callable[..., object]) -> None:
        """Call `dcp.save` or `dcp.load`. They give each rank all failures, in a wrapper that is no `Exception`."""
        try:
            function(process_group=self._group, no_dist=self._group is None)
        except dcp.CheckpointException as wrapper:
            rank = min(wrapper.failures)
            raise _from_rank(wrapper.failures[rank][0], rank) from None

    def _gather(self, value: T) -> list[T]:
        if self._group is None:
            return [value]
        values = [value] * dist.get_world_size(self._group)
        dist.all_gather_object(values, value, self._group)
        return values


def _from_rank(error: BaseException, rank: int) -> BaseException:
    error.add_note(f"It was raised on rank {rank}.")
    return error
