"""Faults that one of two ranks meets: `python -m tests.integrations.dcp_checkpointer_ranks FOLDER`."""

import multiprocessing
import os
import sys
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import asynctensor as at
from asynctensor._background import Detached
from asynctensor._stores.local.sink import LocalSink
from asynctensor.integrations.dcp import Checkpointer
from tests.support import eventually
from tests.training.helpers import no_space


def state(step):
    return {f"of rank {dist.get_rank()}": torch.full((4,), step)}


def on_second_rank(owner, name):
    return mock.patch.object(owner, name, no_space) if dist.get_rank() == 1 else ExitStack()


def failures_reach_every_rank(root):
    with Checkpointer(root, keep=1) as checkpointer:
        checkpointer.save(1, state(1)).result().result()
        for fault in on_second_rank(LocalSink, "finish"), on_second_rank(Detached, "result"):
            with fault, pytest.raises(OSError, match="No space"):
                checkpointer.save(2, state(2)).result().result()
        dist.barrier()
        assert sorted(os.listdir(root)) == [".checkpointer.lock", "step-00000001"]

        with on_second_rank(LocalSink, "finish"):  # no rank sees this one, so it costs the next save
            pending = checkpointer.save(2, state(2)).result()
            eventually(pending.done)
        with pytest.raises(OSError, match="No space"):
            checkpointer.save(3, state(3)).result()
        assert checkpointer.steps() == [1]

        with on_second_rank(LocalSink, "finish"):  # one rank sees this one, so the next goes ahead
            pending = checkpointer.save(2, state(2)).result()
            eventually(pending.done)
        if dist.get_rank() == 0:
            with pytest.raises(OSError, match="No space"):
                pending.result()
        checkpointer.save(4, state(4)).result().result()

        with Checkpointer(root) as second, pytest.raises(BlockingIOError, match="only one Checkpointer"):
            second.save(5, state(5)).result().result()
    with checkpointer:  # with a new group
        assert checkpointer.restore(out=state(0)).result()[0] == 4
        with pytest.raises(at.NoCheckpoint):
            checkpointer.restore(5, out=state(0)).result()


def closing_frees_the_group(root):
    def descriptors_after(count):
        for _ in range(count):
            with Checkpointer(root) as checkpointer:
                checkpointer.restore(out=state(0)).result()
        return len(os.listdir("/proc/self/fd"))

    assert descriptors_after(1) + 4 >= descriptors_after(6)


def run(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    failures_reach_every_rank(f"{folder}/run")
    closing_frees_the_group(f"{folder}/run")
    with Checkpointer(f"{folder}/run"):
        dist.barrier()
        dist.destroy_process_group()  # which takes the Checkpointer's with it


if __name__ == "__main__":
    ranks = [multiprocessing.get_context("fork").Process(target=run, args=(rank, sys.argv[1])) for rank in (0, 1)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join(100)
    codes = [each.exitcode for each in ranks]
    for each in ranks:
        each.kill()
    assert codes == [0, 0], codes
