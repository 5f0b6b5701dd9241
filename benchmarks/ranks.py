"""What four ranks read to restore a checkpoint, beside stock DCP: `python -m benchmarks.ranks [MIB]`. It needs Linux.

The bytes are those that the ranks' calls read from files, whether the page cache has them or not.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from asynctensor.integrations.dcp import Checkpointer

RANKS = 4
MOST_READ = 1.1  # times the checkpoint's bytes


def state_of(mesh, mib, factor):
    """Tensors of 4 MiB, each with a counter, as an optimizer has."""
    state = {}
    for number in range(mib // 4):
        if mesh is None:
            weight = torch.full((1024, 1024), float(number * factor))
        else:
            shard = torch.full((512, 1024), float((number + mesh.get_local_rank(1)) * factor))
            weight = DTensor.from_local(shard, mesh, [Replicate(), Shard(0)])
        state[f"layer{number}"] = {"weight": weight, "step": torch.tensor(float(number * factor))}
    return state


def bytes_read():
    """gloo's `recv` calls do not count in this."""
    return int(Path("/proc/self/io").read_text().split()[1])


def measure(label, folder, restore, mesh, mib):
    out = state_of(mesh, mib, 0)
    dist.barrier()
    before, start = bytes_read(), time.perf_counter()
    restore(out)
    dist.barrier()
    seconds, read = time.perf_counter() - start, torch.tensor(bytes_read() - before)
    dist.all_reduce(read)
    for name, layer in state_of(mesh, mib, 1).items():
        for key, tensor in layer.items():
            found = out[name][key]
            assert torch.equal(*(each.to_local() if isinstance(each, DTensor) else each for each in (found, tensor)))
    ratio = read.item() / sum(file.stat().st_size for file in Path(folder).iterdir())
    if dist.get_rank() == 0:
        print(f"{label:28} reads {ratio:.2f} x the checkpoint, in {seconds:.2f} s", flush=True)
    return ratio


def compare(folder, name, mesh, mib):
    theirs = f"{folder}/{name}-dcp"
    dcp.save(state_of(mesh, mib, 1), checkpoint_id=theirs)
    measure(f"{name}, stock DCP", theirs, lambda out: dcp.load(out, checkpoint_id=theirs), mesh, mib)
    with Checkpointer(f"{folder}/{name}") as ckpt:
        ckpt.save(1, state_of(mesh, mib, 1)).result().result()
        ratio = measure(f"{name}, asynctensor", ckpt.path(1), lambda out: ckpt.restore(out=out).result(), mesh, mib)
    if dist.get_rank() == 0:
        print(f"  target of {MOST_READ} x: {'met' if ratio <= MOST_READ else 'missed'}", flush=True)


def run(rank, folder, mib):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=RANKS)
    compare(folder, "replicated", None, mib)
    compare(folder, "HSDP", init_device_mesh("cpu", (2, 2)), mib)
    dist.destroy_process_group()


def main():
    mib = int(sys.argv[1]) if len(sys.argv) > 1 else 256
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [fork.Process(target=run, args=(rank, folder, mib)) for rank in range(RANKS)]
        for each in ranks:
            each.start()
        for each in ranks:
            each.join()
    sys.exit(any(each.exitcode for each in ranks))


if __name__ == "__main__":
    main()
