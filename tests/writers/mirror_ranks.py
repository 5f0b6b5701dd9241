"""A mirror on two ranks: `python -m tests.writers.mirror_ranks FOLDER`."""

import multiprocessing
import os
import shutil
import sys
import threading
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from asynctensor._background.steps import step_copy
from asynctensor.integrations.dcp import Checkpointer
from tests.training.helpers import no_space


def run(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    gate, copied, real = threading.Event(), [], step_copy.copy_file

    def state(step):
        return {"w": DTensor.from_local(torch.full((4,), 10.0 * step + rank), mesh, [Shard(0)])}

    def held(source, *arguments):
        assert gate.wait(60)
        copied.append(source.basename)
        real(source, *arguments)

    # The second rank's link is slow.
    step_copy.copy_file = held
    mirror = Checkpointer(f"{folder}/mirror")
    with Checkpointer(f"{folder}/run", keep=1, mirror=mirror) as ckpt:
        if rank == 0:
            gate.set()
        for step in range(1, 6):
            ckpt.save(step, state(step)).result().result()
        gate.set()
    assert {name.partition("-")[0] for name in copied} == {f"rank{rank:05d}"}
    assert mirror.steps()[-1] == 5 and len(mirror.steps()) <= 2

    dist.barrier()
    if rank == 0:
        shutil.rmtree(f"{folder}/run")
    dist.barrier()
    with Checkpointer(f"{folder}/run", mirror=mirror, mirror_every=2) as ckpt:
        step, found = ckpt.restore(out=state(0)).result()
        assert (step, found["w"].to_local().tolist()) == (5, [50 + rank] * 4)
        step_copy.copy_file = no_space if rank == 1 else real
        ckpt.save(6, state(6)).result().result()
        with pytest.raises(OSError, match="No space"):
            mirror.wait().result()
        step_copy.copy_file = real
        with Checkpointer(f"{folder}/by-hand") as other:
            ckpt.copy(6, other).result()
            assert other.restore(out=state(0)).result()[1]["w"].to_local().tolist() == [60 + rank] * 4
    assert mirror.steps()[-1] == 6

    # The first rank crashes, and must not wait for the second, which is busy with the training's collectives.
    with suppress(ZeroDivisionError), Checkpointer(f"{folder}/run", mirror=mirror, mirror_every=2) as ckpt:
        ckpt.save(7, state(7)).result().result()
        if rank == 1:
            dist.barrier()
        raise ZeroDivisionError
    if rank == 0:
        dist.barrier()
    assert mirror.steps()[-1] == 7


if __name__ == "__main__":
    ranks = [multiprocessing.get_context("fork").Process(target=run, args=(rank, sys.argv[1])) for rank in (0, 1)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join(90)
    codes = [each.exitcode for each in ranks]
    for each in ranks:
        each.kill()
    assert codes == [0, 0], codes
