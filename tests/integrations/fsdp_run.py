"""Small FSDP2 runs: `python -m tests.integrations.fsdp_run FOLDER`. The ranks are forked, so they share one import."""

import multiprocessing
import os
import signal
import sys

import torch
import torch._dynamo  # which each rank's optimizer would import
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from asynctensor.integrations.dcp import Checkpointer

WIDTH = 20_011  # each rank's state is then too large for the call to copy it


def train(rank, ranks, folder, name, last_step, kill=False):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/{name}.rendezvous", rank=rank, world_size=ranks)
    torch.manual_seed(0)
    model = fully_shard(torch.nn.Sequential(torch.nn.Linear(7, WIDTH), torch.nn.Linear(WIDTH, 5)))
    optimizer = torch.optim.Adam(model.parameters(), 0.0001)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def record(suffix):
        tensors = [*model.parameters(), *(each["exp_avg"] for each in optimizer.state.values())]
        whole = [tensor.full_tensor().detach() for tensor in tensors]
        if rank == 0:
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


def run(ranks, *arguments):
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=train, args=(rank, ranks, *arguments)) for rank in range(ranks)]
    for each in processes:
        each.start()
    for each in processes:
        each.join(60)
    codes = {each.exitcode for each in processes}
    for each in processes:
        each.kill()
    assert None not in codes, "a rank hung"
    return codes


if __name__ == "__main__":
    assert run(2, sys.argv[1], "unbroken", 6) == {0}
    assert -signal.SIGKILL in run(2, sys.argv[1], "killed", 4, True)
    assert run(2, sys.argv[1], "resumed", 6) == {0}
    assert run(3, sys.argv[1], "three", 7) == {0}
