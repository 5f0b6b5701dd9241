"""One rank of a DDP run, for torchrun: an unbroken run, then one that stops halfway and resumes."""

import sys

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import asynctensor as at
from tests.support import end_rank


def train(root, last_step, seed):
    torch.manual_seed(seed)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 4))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    with at.Checkpointer(root, keep=1) as checkpoints:
        try:
            first, state = checkpoints.restore(out={"model": model.state_dict()}).result()
            optimizer.load_state_dict(state["optimizer"])
        except FileNotFoundError:
            first = 0
        for step in range(first, last_step):
            generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
            optimizer.zero_grad()
            model(torch.randn(5, 8, generator=generator)).square().mean().backward()
            optimizer.step()
            if dist.get_rank() == 0:
                checkpoints.save(step + 1, {"model": model.state_dict(), "optimizer": optimizer.state_dict()}).result()
            elif step > first + 1:  # while rank 0 commits steps and removes them
                assert checkpoints.restore().result()[0] >= step - 1
    dist.barrier()
    return first, model.module.weight.detach()


dist.init_process_group("gloo")
_, unbroken = train(f"{sys.argv[1]}/unbroken", 20, seed=0)
train(f"{sys.argv[1]}/resumed", 10, seed=0)
first, resumed = train(f"{sys.argv[1]}/resumed", 20, seed=1)
assert first == 10
assert torch.equal(unbroken, resumed)
try:
    sharded = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)])
    at.Checkpointer(f"{sys.argv[1]}/sharded").save(0, {"w": sharded})
except TypeError as error:
    assert "integrations.dcp" in str(error)
    sys.stdout.write(f"rank {dist.get_rank()} is right\n")
dist.barrier()
end_rank()
