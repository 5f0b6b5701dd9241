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
from benchmarks.measure import GIB, files_of, settle_memory, summary, target, ticker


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
    """The seconds that each of `tables` spends in `put`. `keys` has an array for each."""
    seconds = dict.fromkeys(tables, 0.0)
    for start in range(0, args.keys, args.batch):
        for name, table in tables.items():
            batch = keys[name][start : start + args.batch]
            values = values_for(batch, args.width)
            began = time.perf_counter()
            table.put(batch, values)
            seconds[name] += time.perf_counter() - began
    return seconds


def bytes_beyond_rows(table, keys, args):
    before = resident_bytes()
    fill({"": table}, {"": keys}, args)
    return (resident_bytes() - before) / len(keys) - 4 * args.width


def compare(tables, keys, args):
    """Fill the tables, then time batches of present keys drawn at random. No batch is used twice."""
    settle_memory(2 * GIB)
    filled = fill(tables, keys, args)
    random, seconds = np.random.default_rng(1), {name: {"get": [], "put": []} for name in tables}
    for call in ("get", "put") * args.rounds:
        drawn = random.integers(0, args.keys, args.batch)
        for name, table in tables.items():
            batch = keys[name][drawn]
            values = values_for(batch, args.width)
            began = time.perf_counter()
            rows = table.get(batch) if call == "get" else table.put(batch, values)
            seconds[name][call].append(time.perf_counter() - began)
            assert call == "put" or np.array_equal(rows, values)
    medians = {}
    for name in tables:
        get, put = map(summary, seconds[name].values())
        print(f"{name}: fill {filled[name]:.3g} s, get {get}, put {put}")
        medians[name] = np.array([get.median, put.median, filled[name]])
    return medians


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
    await table.keys()  # the first wait in a process imports what wakes its loop
    async with ticker() as delays:
        await table.reserve(2 * len(table))
        data = await table.export()  # kept, since freeing it is the caller's own time
    assert len(data.keys) == len(table)
    return max(delays)


def main(args):
    print(f"{args.keys:,} keys, rows of {args.width} float32, batches of {args.batch:,}")
    keys = np.random.default_rng(0).integers(-(2**63), 2**63, args.keys)
    Blocking(args.width).get(keys[:10])  # imports and threads are no part of a table's memory
    makers = {"MapTensor": partial(Blocking, args.width), "dict": partial(DictTable, args.keys, args.width)}
    overhead = {name: bytes_beyond_rows(make(), keys, args) for name, make in makers.items()}
    print("bytes a key beyond the rows: " + ", ".join(f"{name} {each:.1f}" for name, each in overhead.items()))
    tables = {name: make() for name, make in makers.items()}
    seconds = compare(tables, dict.fromkeys(tables, keys), args)
    get, put, put_new = seconds["dict"] / seconds["MapTensor"]
    ours = tables["MapTensor"].table
    del tables
    met = [
        target("get, against the dict", get, at_least=5, unit="x"),
        target("put of present keys, against the dict", put, at_least=3, unit="x"),
        target("put of new keys, growth included, against the dict", put_new, at_least=3, unit="x"),
        target("bytes a key beyond the rows", overhead["MapTensor"], at_most=48),
        target("an incremental checkpoint", checkpoint_share(ours, keys, args), at_most=3, unit="%"),
    ]
    stall = asyncio.run(longest_stall(ours))
    print(f"longest stall of the loop while the table doubles and exports: {stall * 1e3:.3g} ms")
    del ours

    awkward = {"sequential keys": np.arange(args.keys), "multiples of 2^32": np.arange(args.keys) << 32}
    patterns = {"random keys": keys, **awkward}
    seconds = compare({name: Blocking(args.width) for name in patterns}, patterns, args)
    for name in awkward:
        worst = max(seconds[name] / seconds["random keys"])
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
