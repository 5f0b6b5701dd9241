"""What checkpoints and prefetch cost a training loop, beside torch.save and dcp.async_save.

    python -m benchmarks.training [--place cuda:0] [--folder DIR] [--small]

Every contender syncs its files. On a GPU a stall lasts until the current stream is free again, not only the host.
"""

import argparse
import asyncio
import math
import shutil
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import staging

import asynctensor as at
from benchmarks.measure import MIB, Report, files_of, fsync, in_turns, settle_memory, summary
from benchmarks.peers import check_equal


class Nothing:
    """A contender's `save` comes back when the state may change, and its `wait` when the files are durable.

    Its `read` gives the last step, whose tensors are like those of `like`.
    """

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

    def read(self, like):
        return self.checkpoints.restore(out=blank(like)).result()[1]

    def close(self):
        with self.checkpoints:
            pass
        super().close()


class TorchSave(Nothing):
    def save(self, step, state):
        self.folder.mkdir(exist_ok=True)
        torch.save(state, self.folder / "state.pt")
        fsync(self.folder / "state.pt")

    def read(self, like):
        return torch.load(self.folder / "state.pt")


class Dcp(Nothing):
    """Both of the ways to reuse staging memory, with a writer of several threads."""

    def __init__(self, folder, on_gpu, with_stager):
        super().__init__(folder)
        self.writer = dcp.FileSystemWriter(folder, thread_count=4, cache_staged_state_dict=not with_stager)
        self.stager = staging.DefaultStager(staging.StagingOptions(*[on_gpu] * 4)) if with_stager else None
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

    def read(self, like):
        dcp.load(state := blank(like), checkpoint_id=self.folder, no_dist=True)
        return state

    def close(self):
        if self.stager is not None:
            self.stager.close()
        super().close()


def blank(state):
    return {name: torch.zeros_like(tensor) for name, tensor in state.items()}


def settle(device):
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def timed(action, device):
    settle(device)
    start = time.perf_counter()
    action()
    settle(device)
    return time.perf_counter() - start


def stalls_of(name, saver, state, device, rounds, budget=math.inf):
    """The first stall, and a summary of up to `rounds` more. The state changes at once, and the files must not."""
    seconds, began = [], time.perf_counter()
    for step in range(1 + rounds):
        if step > 1 and (time.perf_counter() - began) / step * (step + 1) > budget:
            break
        expected = {key: tensor.clone() for key, tensor in state.items()}
        if not step and device.type == "cpu":  # the first save allocates, and no contender may inherit a warm heap
            settle_memory(2 * sum(tensor.nbytes for tensor in state.values()))
        seconds.append(timed(partial(saver.save, step, state), device))
        torch._foreach_add_(list(state.values()), 1)
        saver.wait()
    check_equal(name, saver.read(state), expected)
    return seconds[0], summary(seconds[1:])


def checkpoints(folder, state, device, options, report):
    on_gpu = device.type == "cuda"
    matrix = torch.rand((64 if options.small else 4096 if on_gpu else 512,) * 2, device=device)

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
        contenders["Checkpointer, device snapshot"] = partial(Ours, snapshot="device")
        contenders["dcp.async_save, cached"] = partial(Dcp, on_gpu=True, with_stager=False)
    if torch.__version__ >= "2.13":
        contenders["dcp.async_save, stager"] = partial(Dcp, on_gpu=on_gpu, with_stager=True)
    else:
        print("skipped: DCP's stager, which fails on its second use before PyTorch 2.13")
    contenders["torch.save"] = TorchSave
    print(f"{options.mib} MiB in {len(state)} tensors on {device}; a run is {options.saves} saves, each with its steps")
    report.row("no checkpoints", f"run {timed(partial(run, Nothing(folder)), device):.2f} s")
    stalls, firsts = {}, {}
    for name, make in contenders.items():
        with closing(make(folder)) as saver:
            firsts[name], stalls[name] = stalls_of(name, saver, state, device, options.rounds)
            total = timed(partial(run, saver), device)
        report.row(name, f"run {total:.2f} s; stall {stalls[name]}, the first {firsts[name]:.3f} s")

    ours = stalls["Checkpointer"].median
    if on_gpu:
        ours = stalls["Checkpointer, device snapshot"].median
        best = min(stall.median for name, stall in stalls.items() if name.startswith("dcp"))
        report.target("stall with a device snapshot", ours * 1e3, at_most=10, unit=" ms")
        report.target("stall over DCP's best", ours / best, at_most=0.1)
    else:
        warm = [tensor.clone() for tensor in state.values()]
        arrays = [[tensor.numpy() for tensor in side] for side in (warm, state.values())]
        ways = {
            "PyTorch": lambda: list(map(torch.Tensor.copy_, warm, state.values())),
            "NumPy": lambda: list(map(np.copyto, *arrays)),
        }
        copies = in_turns(ways)
        for name, timing in copies.items():
            report.row(f"warm copy by {name}", timing)
        report.target("stall over the quicker plain copy", ours / min(copies.values()).median, at_most=1.3)
        if "dcp.async_save, stager" in firsts:
            report.target(
                "first stall over DCP's", firsts["Checkpointer"] / firsts["dcp.async_save, stager"], at_most=1
            )


def increments(folder, state, report):
    trained = list(state.values())[-max(1, len(state) // 20) :]
    written = []
    print("incremental steps")
    with at.Checkpointer(folder, incremental=True) as saver:
        for step in range(4):
            torch._foreach_add_(trained, 1)
            start = time.perf_counter()
            saver.save(step, state).result().result()
            seconds = time.perf_counter() - start
            sizes = [status.st_size for status in map(Path.stat, files_of(saver.path(step))) if status.st_nlink == 1]
            written.append(sum(sizes))
            report.row(f"step {step}", f"{written[-1] / MIB:.1f} MiB written in {seconds:.2f} s")
        check_equal("an incremental step", saver.restore(out=blank(state)).result()[1], state)
    report.target("later bytes over the first's, 95% frozen", max(written[1:]) / written[0], at_most=0.1)


def epochs(device, options, report):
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

    for number, arrived in enumerate(at.prefetch((batch + number for number in range(3)), place)):
        check_equal("prefetch", at.tensor_copy({"": arrived}, "cpu").result(), {"": torch.as_tensor(batch + number)})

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
            report.row(name, timing)
        report.target(
            "epoch over compute alone", timings["prefetch"].median / timings["compute alone"].median, at_most=1.15
        )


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
    parser.add_argument("--small", action="store_true", help="check quickly that all runs, and show no figures")
    if parser.parse_args().small:
        parser.set_defaults(mib=4, tensors=20, rounds=1, saves=2, interval=0.01, batches=4, batch_mib=1)
    options = parser.parse_args()
    report = Report(small=options.small)
    device, on_gpu = options.place, options.place.type == "cuda"
    options.mib = options.mib or (4096 if on_gpu else 1024)
    options.batch_mib = options.batch_mib or (128 if on_gpu else 8)
    if on_gpu:
        torch.cuda.set_device(device.index or 0)
    size = options.mib * MIB // options.tensors // 4
    state = {f"layer{index}.weight": torch.rand(size, device=device) for index in range(options.tensors)}
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        checkpoints(Path(folder, "run"), state, device, options, report)
        increments(Path(folder, "incremental"), state, report)
    del state
    epochs(device, options, report)


if __name__ == "__main__":
    main()
