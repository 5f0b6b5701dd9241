"""Overlap, fairness, the loop's latency and memory: `python -m benchmarks.engine [--folder DIR] [PART ...]`."""

import asyncio
import io
import os
import time
from functools import partial

import numpy as np

import asynctensor as at
from benchmarks.measure import (
    GIB,
    KIB,
    MIB,
    in_turns,
    memory_of,
    random_tensors,
    run_parts,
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
        },
        rounds=3,
    )
    print(*(f"  {name}: {timing}" for name, timing in times.items()), sep="\n")
    alone = min(times["device alone"].median, times["sink alone"].median)
    target("400 MiB through both, over one alone (serial is 2)", times["device to sink"].median / alone, at_most=1.2)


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
    run_parts(overlap, blocked_loop, loop_latency, fairness, memory)
