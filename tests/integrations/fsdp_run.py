"""Small FSDP2 runs: `python -m tests.integrations.fsdp_run FOLDER`. The ranks are forked, so they share one import."""

import os
import signal
import sys

import torch
import torch._dynamo  # which each rank's optimizer would import
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from asynctensor.integrations.dcp import Checkpointer
from tests.integrations import forked

WIDTH = 20_011  # each rank's state is then too large for the call to copy it


def train(folder, name, last_step, kill=False):
    torch.manual_seed(0)
    model = fully_shard(torch.nn.Sequential(torch.nn.Linear(7, WIDTH), torch.nn.Linear(WIDTH, 5)))
    optimizer = torch.optim.Adam(model.parameters(), 0.0001)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def record(suffix):
        tensors = [*model.parameters(), *(each["exp_avg"] for each in optimizer.state.values())]
        whole = [tensor.full_tensor().detach() for tensor in tensors]
        if dist.get_rank() == 0:
            torch.save(whole, f"{folder}/{name}.{suffix}")

    keep = None if name == "unbroken" else 2
    with Checkpointer(f"{folder}/{'unbroken' if name == 'unbroken' else 'run'}", keep=keep) as ckpt:
        step = 0
        if ckpt.steps():
            step, restored = ckpt.restore(out=state()).result()
            set_state_dict(model, optimizer, model_state_dict=restored["model"], optim_state_dict=restored["optimizer"])
            record("restored")
        while step < last_step:
            step += 1
            optimizer.zero_grad()
            model(torch.randn(4, 7, generator=torch.Generator().manual_seed(step))).square().sum().backward()
            optimizer.step()
            record(step)
            ckpt.save(step, state(), changed_by=optimizer).result()
        record("end")
        if kill:
            os.kill(os.getpid(), signal.SIGKILL)
    dist.destroy_process_group()


if __name__ == "__main__":
    assert forked.run(2, train, sys.argv[1], "unbroken", 6) == {0}
    assert -signal.SIGKILL in forked.run(2, train, sys.argv[1], "killed", 4, True)
    assert forked.run(2, train, sys.argv[1], "resumed", 6) == {0}
    assert forked.run(3, train, sys.argv[1], "three", 7) == {0}
