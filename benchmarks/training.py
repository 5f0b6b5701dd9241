"""What checkpoints and prefetch cost a training loop, beside torch.save and dcp.async_save.

    python -m benchmarks.training [--place cuda:0] [--folder DIR]

Every contender syncs its files. On a GPU a stall lasts until the current stream is free again, not only the host.
"""

import argparse
import asyncio
import shutil
import tempfile
import time
import warnings
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import asynctensor as at
from benchmarks.measure import MIB, files_of, fsync, in_turns, summary, target


class Nothing:
    """A contender's `save` comes back when the state may change, and its `wait` when the files are durable."""

    def __init__(self, folder):
        self.folder = folder

    def save(self, step, state):
        pass

    def wait(self):
        pass

    def close(self):
        shutil.rmtree(self.folder, ignore_errors=True)


class Ours(Nothing):
    def __init__(self, folder, snapshot="auto"):
        super().__init__(folder)
        self.checkpoints = at.Checkpointer(folder, keep=1, snapshot=snapshot)

    def save(self, step, state):
        self.checkpoints.save(step, state).result()

    def wait(self):
        self.checkpoints.wait().result()

    def close(self):
        with self.checkpoints:
            pass
        super().close()


class TorchSave(Nothing):
    def save(self, step, state):
        self.folder.mkdir(exist_ok=True)
        torch.save(state, self.folder / "state.pt")
        fsync(self.folder / "state.pt")


class Dcp(Nothing):
    """Both of the ways to reuse staging memory, with a writer of several threads."""

    def __init__(self, folder, on_gpu, with_stager):
        super().__init__(folder)
        self.writer = dcp.FileSystemWriter(folder, thread_count=4, cache_staged_state_dict=not with_stager)
        self.stager = DefaultStager(StagingOptions(on_gpu, on_gpu, on_gpu, on_gpu)) if with_stager else None
        self.upload = None

    def save(self, step, state):
        self.wait()
        self.upload = dcp.async_save(state, storage_writer=self.writer, async_stager=self.stager, no_dist=True)
        if hasattr(self.upload, "staging_completion"):
            self.upload.staging_completion.result()
            self.upload = self.upload.upload_completion

    def wait(self):
        if self.upload is not None:
            self.upload.result()

    def close(self):
        if self.stager is not None:
            self.stager.close()
        super().close()


def settle(device):
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def timed(action, device):
    settle(device)
    start = time.perf_counter()
    action()
    settle(device)
    return time.perf_counter() - start


def checkpoints(folder, state, device, options):
    on_gpu = device.type == "cuda"
    matrix = torch.rand((4096 if on_gpu else 512,) * 2, device=device)

    def compute(products):
        for _ in range(products):
            matrix @ matrix

    compute(3)
    products = max(1, round(options.interval / timed(partial(compute, 20), device) * 20))

    def run(saver):
        for step in range(options.saves):
            saver.save(step, state)
            torch._foreach_add_(list(state.values()), 1)
            compute(products)
        saver.wait()

    contenders = {"Checkpointer": Ours}
    if on_gpu:
        contenders["Checkpointer, host snapshot"] = partial(Ours, snapshot="host")
        contenders["dcp.async_save, cached"] = partial(Dcp, on_gpu=True, with_stager=False)
    contenders |= {"dcp.async_save, stager": partial(Dcp, on_gpu=on_gpu, with_stager=True), "torch.save": TorchSave}
    print(f"{options.mib} MiB in {len(state)} tensors on {device}; a run is {options.saves} saves, each with its steps")
    print(f"  {'no checkpoints':28} run {timed(partial(run, Nothing(folder)), device):.2f} s")
    stalls = {}
    for name, make in contenders.items():
        with closing(make(folder)) as saver:
            seconds = []
            for step in range(1 + options.rounds):
                seconds.append(timed(partial(saver.save, step, state), device))
                saver.wait()
            stalls[name] = summary(seconds[1:])
            total = timed(partial(run, saver), device)
        print(f"  {name:28} run {total:.2f} s; stall {stalls[name]}, the first {seconds[0]:.3f} s", flush=True)

    ours = stalls["Checkpointer"].median
    if on_gpu:
        best = min(stall.median for name, stall in stalls.items() if name.startswith("dcp"))
        target("stall with a device snapshot", ours * 1e3, at_most=10, unit=" ms")
        target("stall over DCP's best", ours / best, at_most=0.1)
    else:
        warm = [tensor.clone() for tensor in state.values()]
        arrays = [[tensor.numpy() for tensor in side] for side in (warm, state.values())]
        ways = {
            "PyTorch": lambda: list(map(torch.Tensor.copy_, warm, state.values())),
            "NumPy": lambda: list(map(np.copyto, *arrays)),
        }
        copies = in_turns(ways)
        for name, timing in copies.items():
            print(f"  a plain copy into warm memory by {name}: {timing}")
        target("stall over the quicker plain copy", ours / min(copies.values()).median, at_most=1.3)


def increments(folder, state):
    trained = list(state.values())[-max(1, len(state) // 20) :]
    written = []
    with at.Checkpointer(folder, incremental=True) as saver:
        for step in range(4):
            torch._foreach_add_(trained, 1)
            start = time.perf_counter()
            saver.save(step, state).result().result()
            seconds = time.perf_counter() - start
            sizes = [status.st_size for status in map(Path.stat, files_of(saver.path(step))) if status.st_nlink == 1]
            written.append(sum(sizes))
            print(f"incremental step {step}: {written[-1] / MIB:.1f} MiB written in {seconds:.2f} s")
    target("later bytes over the first's, 95% frozen", max(written[1:]) / written[0], at_most=0.1)


def epochs(device, options):
    """Each step is as long as one batch's copy. Without a GPU, the device is a simulated one with a slow link."""
    nbytes = options.batch_mib * MIB
    if device.type == "cuda":
        place, batch = str(device), torch.ones(nbytes, dtype=torch.uint8)
        finish = partial(settle, device)
    else:
        at.register_backend(backend := at.SimBackend(bandwidth=nbytes / 0.02))
        place, batch = "sim:0", np.ones(nbytes, np.uint8)

        def finish():
            at.synchronize(place).result()

    seconds = in_turns({"copy": lambda: at.tensor_copy(batch, place).result()}, rounds=9)["copy"].median
    if device.type == "cuda":
        cycles_per_second = 10**8 / min(timed(partial(torch.cuda._sleep, 10**8), device) for _ in range(2))
        queue_step = partial(torch.cuda._sleep, round(seconds * cycles_per_second))
    else:
        queue_step = partial(backend.current_streams(0)[0].launch, time.sleep, seconds)

    def alone(step):
        for _ in range(options.batches):
            step()
        finish()

    def in_turn(step):
        for _ in range(options.batches):
            at.tensor_copy(batch, place).result()
            step()
        finish()

    async def prefetched(step):
        async for _ in at.prefetch((batch for _ in range(options.batches)), place):
            step()
        finish()

    for kind, step in {"hog the loop": partial(time.sleep, seconds), "are queued on the device": queue_step}.items():
        ways = {
            "compute alone": partial(alone, step),
            "copy, then compute": partial(in_turn, step),
            "prefetch": lambda step=step: asyncio.run(prefetched(step)),
        }
        timings = in_turns(ways, rounds=options.rounds)
        print(f"{options.batches} batches of {options.batch_mib} MiB to {place}, with steps that {kind}")
        for name, timing in timings.items():
            print(f"  {name:28} {timing}")
        target("epoch over compute alone", timings["prefetch"].median / timings["compute alone"].median, at_most=1.15)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--place", type=torch.device, default="cpu")
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    parser.add_argument("--mib", type=int, help="the size of the state: 1024 on the host, 4096 on a GPU")
    parser.add_argument("--tensors", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--saves", type=int, default=3, help="in a training run")
    parser.add_argument("--interval", type=float, default=2.0, help="seconds of compute after each save")
    parser.add_argument("--batches", type=int, default=40)
    parser.add_argument("--batch-mib", type=int, help="8 on the host, 128 on a GPU")
    options = parser.parse_args()
    device, on_gpu = options.place, options.place.type == "cuda"
    options.mib = options.mib or (4096 if on_gpu else 1024)
    options.batch_mib = options.batch_mib or (128 if on_gpu else 8)
    if on_gpu:
        torch.cuda.set_device(device.index or 0)
    warnings.filterwarnings("ignore", module="torch.distributed")
    size = options.mib * MIB // options.tensors // 4
    state = {f"layer{index}.weight": torch.rand(size, device=device) for index in range(options.tensors)}
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        checkpoints(Path(folder, "run"), state, device, options)
        increments(Path(folder, "incremental"), state)
    del state
    epochs(device, options)


if __name__ == "__main__":
    main()
