"""Write samples of what the plug-ins store: `python -m tests.promises.stored_plug_ins FOLDER`.

tests/data/stored/plug-ins-v1 is from release 0.1.0, and never changes.
"""

import math
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

LOSSES = {20: 0.25, 30: math.nan, 10: 0.5}  # by step, in the order of their commits


def weights(step):
    return torch.arange(12.0).reshape(4, 3) + step


def channels_last():
    return torch.arange(24.0).reshape(1, 2, 3, 4).to(memory_format=torch.channels_last)


def save_steps(rank, root, rendezvous):
    from asynctensor.integrations.dcp import Checkpointer

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    with Checkpointer(root) as checkpointer:
        for step, loss in LOSSES.items():
            state = {"model": {"w": distribute_tensor(weights(step), mesh, [Shard(0)])}, "step": step}
            checkpointer.save(step, state, metrics={"loss": loss}).result()
    dist.destroy_process_group()


def write(folder):
    from asynctensor.integrations.lightning import CheckpointIO

    with tempfile.TemporaryDirectory() as scratch:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=save_steps, args=(rank, folder / "steps", f"{scratch}/ranks")) for rank in (0, 1)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    plugin = CheckpointIO()
    plugin.save_checkpoint({"state_dict": {"w": channels_last()}}, folder / "channels-last.ckpt")
    plugin.teardown()


if __name__ == "__main__":
    write(Path(sys.argv[1]))
