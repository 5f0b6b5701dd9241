"""`MapTensor` beside a dict with a NumPy array: speed, memory, awkward keys and incremental checkpoints.

Run `python -m benchmarks.map_tensor`. Both sides hold the same keys and get the same batches, in turns.
"""

import argparse
import asyncio
import ctypes
import gc
import os
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

import asynctensor as at
from benchmarks.measure import files_of, in_turns, summary, target, ticker


class DictTable:
    """The usual first attempt, written as well as it can be. Its array is made at its final size."""

    def __init__(self, capacity, width):
        self.positions, self.rows = {}, np.empty((capacity, width), np.float32)

    def _find(self, keys):
        return np.fromiter(map(self.positions.__getitem__, keys.tolist()), np.intp, len(keys))

    def get(self, keys):
        return self.rows.take(self._find(keys), 0)

    def put(self, keys, values):
        try:
            found = self._find(keys)
        except KeyError:
            positions = self.positions
            found = np.array([positions.setdefault(key, len(positions)) for key in keys.tolist()])
        self.rows[found] = values


class Blocking:
    """A `MapTensor` that grows from nothing, with each call waited for before the next."""

    def __init__(self, width):
        self.table = at.MapTensor("int64", "float32", (width,))

    def get(self, keys):
        return self.table.get(keys).result()

    def put(self, keys, values):
        self.table.put(keys, values).result()


def resident_bytes():
    gc.collect()
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def values_for(keys, width):
    return np.repeat((keys % 1009).astype(np.float32)[:, None], width, 1)


def fill(tables, keys, args):
    """The seconds that each spends in `put`."""
    seconds = dict.fromkeys(tables, 0.0)
    for start in range(0, len(keys), args.batch):
        batch = keys[start : start + args.batch]
        values = values_for(batch, args.width)
        for name, table in tables.items():
            began = time.perf_counter()
            table.put(batch, values)
            seconds[name] += time.perf_counter() - began
    return seconds


def bytes_beyond_rows(table, keys, args):
    before = resident_bytes()
    fill({"": table}, keys, args)
    return (resident_bytes() - before) / len(keys) - 4 * args.width


def time_batches(tables, keys, args):
    """Timings of `get` and of `put`, for batches of present keys drawn at random. No batch is used twice."""
    random, seconds = np.random.default_rng(1), {(name, call): [] for name in tables for call in ("get", "put")}

    def check(_, rows):
        assert rows is None or np.array_equal(rows, values)

    for call in ("get", "put") * args.rounds:
        batch = keys[random.integers(0, len(keys), args.batch)]
        values = values_for(batch, args.width)
        given = (batch,) if call == "get" else (batch, values)
        calls = {name: partial(getattr(table, call), *given) for name, table in tables.items()}
        for name, timing in in_turns(calls, rounds=1, check=check).items():
            seconds[name, call].append(timing.median)
    return {key: summary(each) for key, each in seconds.items()}


def checkpoint_share(table, keys, args):
    changed = np.random.default_rng(2).choice(keys, len(keys) // 100, replace=False)
    with tempfile.TemporaryDirectory(dir=args.dir) as root, at.Checkpointer(root, incremental=True) as checkpointer:
        sizes = []
        for step in range(2):
            table.put(changed, values_for(changed + step, args.width))
            checkpointer.save(step, {"table": table}).result().result()
            sizes.append(sum({file.stat().st_ino: file.stat().st_size for file in files_of(root)}.values()))
    print(f"checkpoint: {sizes[0]:,} bytes in full, then {sizes[1] - sizes[0]:,} with 1% of the rows changed")
    return 100 * (sizes[1] - sizes[0]) / sizes[0]


async def longest_stall(table):
    async with ticker() as delays:
        await table.reserve(2 * len(table))
        await table.export()
    return max(delays)


def main(args):
    print(f"{args.keys:,} keys, rows of {args.width} float32, batches of {args.batch:,}")
    keys = np.random.default_rng(0).integers(-(2**63), 2**63, args.keys)
    Blocking(args.width).get(keys[:10])  # imports and threads are no part of a table's memory
    makers = {"MapTensor": partial(Blocking, args.width), "dict": partial(DictTable, args.keys, args.width)}
    overhead = {name: bytes_beyond_rows(make(), keys, args) for name, make in makers.items()}
    tables = {name: make() for name, make in makers.items()}
    filled = fill(tables, keys, args)
    timings = time_batches(tables, keys, args)
    for name, seconds in filled.items():
        print(f"{name}: fill {seconds:.3g} s, get {timings[name, 'get']}, put {timings[name, 'put']}, ", end="")
        print(f"{overhead[name]:.1f} bytes a key beyond the rows")
    ours = tables["MapTensor"].table
    del tables

    def speedup(call):
        return timings["dict", call].median / timings["MapTensor", call].median

    met = [
        target("get, against the dict", speedup("get"), at_least=5, unit="x"),
        target("put of present keys, against the dict", speedup("put"), at_least=3, unit="x"),
        target("put of new keys, against the dict", filled["dict"] / filled["MapTensor"], at_least=3, unit="x"),
        target("bytes a key beyond the rows", overhead["MapTensor"], at_most=48),
        target("an incremental checkpoint", checkpoint_share(ours, keys, args), at_most=3, unit="%"),
    ]
    stall = asyncio.run(longest_stall(ours))
    print(f"longest stall of the loop while the table doubles and exports: {stall * 1e3:.3g} ms")
    del ours

    for name, awkward in {"sequential": np.arange(args.keys), "multiples of 2^32": np.arange(args.keys) << 32}.items():
        table = Blocking(args.width)
        seconds = fill({name: table}, awkward, args)[name]
        theirs = time_batches({name: table}, awkward, args)
        print(f"{name}: fill {seconds:.3g} s, get {theirs[name, 'get']}, put {theirs[name, 'put']}")
        ratios = [theirs[name, call].median / timings["MapTensor", call].median for call in ("get", "put")]
        worst = max(seconds / filled["MapTensor"], *ratios)
        met.append(target(f"{name}, the worst time against random keys", worst, at_most=2, unit="x"))
    return all(met)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=5_000_000)
    parser.add_argument("--batch", type=int, default=65_536)
    parser.add_argument("--width", type=int, default=16, help="float32 values in a row")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--dir", help="where to write the checkpoints")
    sys.exit(not main(parser.parse_args()))
