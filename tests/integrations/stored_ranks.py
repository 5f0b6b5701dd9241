"""A step of two ranks, with version 2 of the metadata. `python -m tests.integrations.stored_ranks FOLDER` wrote it."""

import sys

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from asynctensor.integrations.dcp import Checkpointer
from tests.integrations import forked
from tests.support import ROOT

SAMPLE = ROOT / "tests/data/stored/ranks-v2"
WHOLE = torch.arange(6.0).view(3, 2)


def sample(rank):
    return {
        "same": {0: torch.ones(2, dtype=torch.bfloat16), "betas": (0.9, None), "counts": np.arange(3)},
        "data": {"position": 10 + rank, "seen": ["a", b"b"][: rank + 1]},
        "random": torch.full((4,), rank, dtype=torch.uint8),
    }


def sharded(whole):
    return distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(0)])


def check_own():
    with Checkpointer(SAMPLE) as checkpointer:
        step, state = checkpointer.restore(out={"sharded": sharded(torch.zeros(3, 2))}).result()
    assert torch.equal(state.pop("sharded").to_local(), WHOLE.chunk(2)[dist.get_rank()])
    assert (step, repr(state)) == (7, repr(sample(dist.get_rank())))


def write(root):
    with Checkpointer(root) as checkpointer:
        checkpointer.save(7, sample(dist.get_rank()) | {"sharded": sharded(WHOLE)}, metrics={"loss": 0.5}).result()


if __name__ == "__main__":
    assert forked.run(2, write, sys.argv[1]) == {0}
