"""Overlap, fairness, the loop's latency and memory: `python -m benchmarks.engine [--folder DIR] [PART ...]`."""

import asyncio
import compileall
import io
import itertools
import os
import subprocess
import sys
import threading
import time
import timeit
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import asynctensor as at
from asynctensor._interop import optimizer_steps
from benchmarks.measure import (
    GIB,
    KIB,
    MIB,
    in_turns,
    memory_of,
    random_tensors,
    run_parts,
    seconds_of_call,
    settle_memory,
    target,
    ticker,
)

RATE = 200e6


class SlowFile(io.RawIOBase):
    """Discards what it is given, at RATE."""

    position = 0

    def seekable(self):
        return True

    def seek(self, offset, whence=0):
        self.position = offset + (self.position if whence else 0)
        return self.position

    def write(self, data):
        time.sleep(len(data) / RATE)
        self.position += len(data)
        return len(data)


def on_slow_device(nbytes):
    backend = at.SimBackend("slow")
    at.register_backend(backend)
    tensor = at.tensor_copy(np.ones(nbytes, np.uint8), "slow:0").result()
    backend.bandwidth = RATE
    return tensor


def overlap(folder):
    host, tensor = np.ones(400 * MIB, np.uint8), on_slow_device(400 * MIB)
    times = in_turns(
        {
            "device alone": lambda: at.tensor_copy(tensor, out=host).result(),
            "sink alone": lambda: at.save(host, SlowFile()).result(),
            "device to sink": lambda: at.save(tensor, SlowFile()).result(),
            "device to stream": lambda: asyncio.run(at.tensor_to_stream(SlowFile(), tensor)),
        },
        rounds=3,
    )
    print(*(f"  {name}: {timing}" for name, timing in times.items()), sep="\n")
    alone = min(times["device alone"].median, times["sink alone"].median)
    target("400 MiB through both, over one alone (serial is 2)", times["device to sink"].median / alone, at_most=1.2)
    target("the same with tensor_to_stream", times["device to stream"].median / alone, at_most=1.1)


def blocked_loop(folder):
    tensors = at.tensor_copy(random_tensors(64, 4 * MIB), "sim:0").result()

    async def main():
        transfer, start = at.save(tensors, folder / "blocked"), time.perf_counter()
        while not transfer.done() and time.perf_counter() - start < 30:  # pure Python, and never an await
            pass
        return time.perf_counter() - start

    target("a 256 MiB save while the loop spins ends after", asyncio.run(main()), at_most=29, unit=" s")


def loop_latency(folder):
    for place, count in (("cpu", 1000), ("sim:0", 1000), ("cpu", 1), ("sim:0", 1)):
        tensors = at.tensor_copy(random_tensors(count, GIB // count), place).result()

        async def main(tensors=tensors, place=place):
            delays = []
            for _ in range(3):
                for start in (
                    partial(at.save, tensors, folder / "latency"),
                    partial(at.load, folder / "latency", place),
                ):
                    settle_memory(2 * GIB)
                    async with ticker() as ticks:
                        result = await start()
                    delays += ticks
                    del result  # freeing a GiB is the caller's own stall
            return np.array(delays) * 1e3

        delays = asyncio.run(main())
        label = f"ticker, 1 GiB in {count} on {place}"
        target(f"{label}, p99", np.percentile(delays, 99), at_most=5, unit=" ms")
        target(f"{label}, worst", delays.max(), at_most=50, unit=" ms")


FIRST_CALLS = """
import asyncio, sys
import numpy as np, torch, asynctensor as at
from benchmarks.measure import GIB, random_tensors, ticker
tensors = {name: torch.from_numpy(array) for name, array in random_tensors(128, GIB // 128).items()}

async def main():
    async with ticker() as delays:
        await at.save(tensors, sys.argv[1])
        kept = await at.load(sys.argv[1], framework="torch")
    print(*delays)

asyncio.run(main())
"""


def first_calls(folder):
    """In new processes, and without touching free memory first."""
    compileall.compile_dir(at.__path__[0], quiet=1)  # as installing does
    command = [sys.executable, "-c", FIRST_CALLS, folder / "first"]
    runs = [
        subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1]) for _ in range(5)
    ]
    delays = np.array([word for run in runs for word in run.stdout.split()], float) * 1e3
    target("ticker during a first save and load of 1 GiB, p99", np.percentile(delays, 99), at_most=3, unit=" ms")
    target("the same, worst", delays.max(), at_most=20, unit=" ms")


class InstantDevice(at.Backend):
    """Its calls do nothing, so the time that is left is ours, around a runtime's calls. Its memory is never read."""

    name = "instant"
    addresses = itertools.count(1 << 50, 1 << 34)

    def device_count(self):
        return 1

    def allocate(self, device, nbytes, stream):
        return next(self.addresses), object()

    def create_stream(self, device):
        return object()

    def _nothing(self, *arguments):
        pass

    record_event = wait_event = synchronize_event = copy = copy_many = _nothing


def snapshot_overhead(folder):
    """PyTorch's tensors on the host pose as the device's, so that they are described as CUDA tensors would be."""
    import torch

    from asynctensor._interop.frameworks import torch as torch_arrays

    at.register_backend(InstantDevice())
    place, state = at.Place("instant:0"), {f"layer{index}.weight": torch.zeros(32, 32) for index in range(512)}
    seconds = []
    with (
        mock.patch.object(torch_arrays, "host_places", lambda addresses: [place] * len(addresses)),
        mock.patch.object(torch_arrays, "host_place", lambda address: place),
        mock.patch("asynctensor._background.reserved.TORCH"),
        at.Checkpointer(folder, keep=1, snapshot="device") as checkpoints,
    ):
        for step in range(32):
            start = time.perf_counter()
            pending = checkpoints.save(step, state).result()
            seconds.append(time.perf_counter() - start)
            pending.result()
    target(
        "the stall of a snapshot of 512 tensors on a device that takes no time",
        np.median(seconds) * 1e3,
        at_most=4,
        unit=" ms",
    )


def small_calls(folder):
    """What the commonest calls of a training loop cost its thread. The device's own calls take no time."""
    import torch

    at.register_backend(InstantDevice())
    on_host = torch.zeros(256)
    on_device = at.tensor_copy(on_host, "instant:0").result()
    batch = torch.zeros(MIB // 4)
    calls = {
        "a copy of 1 KiB on the host": lambda: at.tensor_copy(on_host, "cpu"),
        "a copy of 1 KiB from a device": lambda: at.tensor_copy(on_device, "cpu"),
        "a copy of 1 KiB to a device": lambda: at.tensor_copy(on_host, "instant:0"),
        "a copy of 1 MiB to a device": lambda: at.tensor_copy(batch, "instant:0"),
        "a save of 1 KiB from a device": lambda: at.save(on_device, folder / "small", durable=False),
    }
    for name, call in calls.items():
        print(f"the call of {name}: {seconds_of_call(call, 2000) * 1e6:.0f} µs", flush=True)


def step_overhead(folder):
    """What our hook adds to an optimizer's step, for 512 parameters."""
    import torch

    parameters = [torch.nn.Parameter(torch.zeros(8)) for _ in range(512)]
    for each in parameters:
        each.grad = torch.ones(8)
    optimizer, go = torch.optim.AdamW(parameters, fused=True), threading.Event()
    optimizer.step()
    at.save(torch.zeros(MIB), folder / "other").result()
    hook = partial(optimizer_steps._hooks[0], optimizer, (optimizer,), {})
    target("the hook of a step with nothing in flight", timeit.timeit(hook, number=1000) * 1e3, at_most=1, unit=" µs")
    at.save(np.ones(1), folder / "other", progress=lambda *_: go.wait())
    queued = at.save(torch.zeros(MIB), folder / "other")
    hook()
    target("the same beside a save of other tensors", timeit.timeit(hook, number=100) * 1e4, at_most=1000, unit=" µs")
    go.set()
    queued.result()


def fairness(folder):
    bulk = on_slow_device(800 * MIB)
    saving, waits = at.save(bulk, folder / "bulk"), []
    while not saving.done():
        start = time.perf_counter()
        at.tensor_copy(bulk[: 4 * KIB], "cpu").result()
        waits.append(time.perf_counter() - start)
        time.sleep(0.02)
    saving.result()
    target(
        f"a 4 KiB copy beside a bulk save waits, at worst of {len(waits)}",
        max(waits) / (8 * MIB / RATE),
        at_most=5,
        unit=" chunks",
    )


def memory(folder):
    for gib in (1, 4):
        for name, source in (
            ("contiguous", "x"),
            ("transposed, from sim", "at.tensor_copy(x, 'sim:0').result().transpose(0, 1)"),
        ):
            setup = (
                f"x = np.ones(({gib} * 16384, 16384), 'f4'); source = {source}; path = {os.fspath(folder / 'memory')!r}"
            )
            extra = memory_of(setup, "at.save(source, path).result(); at.load(path, out=source, cast=True).result()")
            target(f"memory beyond {gib} GiB of tensors, {name}", extra / MIB, at_most=256 + 64, unit=" MiB")


if __name__ == "__main__":
    run_parts(
        overlap,
        blocked_loop,
        loop_latency,
        first_calls,
        snapshot_overhead,
        small_calls,
        step_overhead,
        fairness,
        memory,
    )
