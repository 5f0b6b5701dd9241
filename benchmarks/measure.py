"""Timing, cache control and reporting that the benchmarks share."""

import argparse
import asyncio
import contextlib
import ctypes
import gc
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple

import numpy as np

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


class Timing(NamedTuple):
    median: float
    low: float
    high: float
    count: int

    def rate(self, nbytes):
        return (
            f"{nbytes / self.median / 1e9:.2f} GB/s ({nbytes / self.high / 1e9:.2f} to {nbytes / self.low / 1e9:.2f})"
        )

    def __str__(self):
        unit, scale = ("s", 1) if self.median >= 1 else ("ms", 1e3) if self.median >= 1e-3 else ("us", 1e6)
        return f"{self.median * scale:.3g} {unit} ({self.low * scale:.3g} to {self.high * scale:.3g})"


def summary(seconds):
    return Timing(statistics.median(seconds), min(seconds), max(seconds), len(seconds))


def settle_memory(prime_bytes):
    """Give each contender the same start: no freed pages left in the heap for it to reuse, and free memory that a
    virtual machine's host has backed, since the first touch of any other is many times slower.
    """
    gc.collect()
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    np.ones(min(prime_bytes, 2 * GIB), np.uint8)


def in_turns(contenders, rounds=5, before=None, check=None, prime_bytes=0, budget=math.inf, failed=None):
    """Time each of `contenders`, a dict of functions, once a round. `before` and `check` are not timed.

    A round after the first is left out if it would end more than `budget` seconds after the start. With `failed`, a
    contender that raises, or whose check does, is passed to it with the error, and gets no timing.
    """
    seconds = {name: [] for name in contenders}
    began = time.perf_counter()

    def measure(name):
        if before:
            before(name)
        settle_memory(prime_bytes)
        start = time.perf_counter()
        result = contenders[name]()
        seconds[name].append(time.perf_counter() - start)
        if check:
            check(name, result)

    for turn in range(rounds):
        if turn and (time.perf_counter() - began) / turn * (turn + 1) > budget:
            break
        # What ran just before matters to a disk, so no contender always follows the same one.
        for name in random.Random(turn).sample(list(seconds), len(seconds)):
            try:
                measure(name)
            except Exception as error:
                if failed is None:
                    raise
                failed(name, error)
                del seconds[name]
    return {name: summary(each) for name, each in seconds.items()}


def seconds_of_call(start, count=300):
    """The median time that `start` holds its caller. The transfer that it gives is waited for outside the timing."""
    seconds = []
    for _ in range(count):
        began = time.perf_counter()
        transfer = start()
        seconds.append(time.perf_counter() - began)
        transfer.result()
    return statistics.median(seconds)


def target(label, value, *, at_least=None, at_most=None, unit=""):
    met = value >= at_least if at_least is not None else value <= at_most
    goal = f">= {at_least}" if at_least is not None else f"<= {at_most}"
    print(f"{'met   ' if met else 'MISSED'} {label}: {value:.3g}{unit} (target {goal}{unit})", flush=True)
    return met


class Report:
    """Prints rows as they come, and keeps the failures. A small run only checks results, so it shows no figures."""

    def __init__(self, *, small):
        self.small = small
        self.failures = []

    def row(self, name, figures):
        print(f"  {name:30}{'ran' if self.small else figures}", flush=True)

    def target(self, label, value, **goal):
        if not self.small:
            target(label, value, **goal)

    def failed(self, name, error):
        self.failures.append(name)
        print(f"  {name:30}FAILED: {error!r:.200}", flush=True)
        traceback.print_exception(error)

    def exit(self):
        sys.exit(f"Failed: {'; '.join(dict.fromkeys(self.failures))}" if self.failures else 0)


def files_of(path):
    path = Path(path)
    return [each for each in path.rglob("*") if each.is_file()] if path.is_dir() else [path]


def evict(path):
    """Drop a file, or a folder's files, from the page cache."""
    for file in files_of(path):
        descriptor = os.open(file, os.O_RDONLY)
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def warm(path):
    for file in files_of(path):
        with open(file, "rb", buffering=0) as stream:
            buffer = bytearray(8 * MIB)
            while stream.readinto(buffer):
                pass


def fsync(path, contents=True):
    """Make a peer's file as durable as ours: the file, then its folder."""
    for each in (*files_of(path), Path(path).parent) if contents else [path]:
        descriptor = os.open(each, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def random_tensors(count, nbytes_each, seed=0):
    generator = np.random.default_rng(seed)
    return {f"layer{index}.weight": generator.random(nbytes_each // 4, np.float32) for index in range(count)}


@contextlib.asynccontextmanager
async def ticker(period=0.001):
    """Gives a list that fills with how late, in seconds, each tick on this loop came."""
    delays = []

    async def tick():
        while True:
            start = time.perf_counter()
            await asyncio.sleep(period)
            delays.append(max(0.0, time.perf_counter() - start - period))

    task = asyncio.create_task(tick())
    await asyncio.sleep(0)
    try:
        yield delays
        await asyncio.sleep(2 * period)
    finally:
        task.cancel()


def memory_of(setup, action, *, whole=False):
    """How far `action` raises a new process's peak resident size above where `setup` left it, or the `whole` peak."""
    code = f"""if True:
        import numpy as np, asynctensor as at
        def size(field): return int(open("/proc/self/status").read().split(field + ":")[1].split()[0]) * 1024
        {setup}
        open("/proc/self/clear_refs", "w").write("5")
        before = size("VmRSS")
        {action}
        print(size("VmHWM") - before * {not whole})
    """
    return int(subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE).stdout.split()[-1])


def run_parts(*parts):
    """A benchmark's command line. Each part is given an empty folder on the disk to measure."""
    names = [part.__name__ for part in parts]
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(names)} (default: all)")
    parser.add_argument("--folder", default=".", help="where files are made, and removed again")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(names):
        parser.error(f"no such part: {', '.join(unknown)}")
    for part in parts:
        if part.__name__ in (options.parts or names):
            print(f"\n== {part.__name__}", flush=True)
            with tempfile.TemporaryDirectory(dir=options.folder, prefix=".benchmark-") as folder:
                part(Path(folder).absolute())


def judge_parts(parser, *parts):
    """The command line of a benchmark whose parts take `parser`'s options, and say which targets they met."""
    by_name = {part.__name__: part for part in parts}
    parser.add_argument("parts", nargs="*", help="default: all")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(by_name):
        parser.error(f"there is no part {unknown.pop()!r}; choose from {', '.join(by_name)}")
    met = [each for name in arguments.parts or by_name for each in by_name[name](arguments)]
    sys.exit(0 if all(met) else 1)
