"""Mix every operation with cancellation, Ctrl-C and forks: `python -m tests.stress.soak --seconds N --seed S`.

An asyncio loop, a trio loop, two plain threads and the main thread run at once, on shared paths.
`--devices cuda:0 cuda:1` runs them on GPUs.
"""

import argparse
import ctypes
import faulthandler
import gc
import os
import random
import resource
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from contextlib import suppress

import anyio
import numpy as np

import asynctensor as at
from tests.stress.scenarios import state, version_of
from tests.support import KIB, MIB, eventually

HOST_PLACES, SIMULATED = ["cpu", "pinned"], ["sim:0", "sim:1"]
counts = Counter()


def as_version(tree):
    return at.tensor_copy(tree, "cpu", framework="numpy")


async def check(tree, version=None):
    found = version_of(await as_version(tree))
    assert version in (None, found)


class Operations:
    def __init__(self, folder, name, seed, devices):
        self.shared, self.own = folder, os.path.join(folder, name)
        self.rng = random.Random(f"{seed}/{name}")
        self.places = HOST_PLACES + devices

    def place(self):
        return self.rng.choice(self.places)

    async def fresh(self):
        version = self.rng.randrange(1000)
        return version, await at.tensor_copy(state(version), self.place(), framework="tensor")

    async def copy(self):
        (version, source), (_, out) = await self.fresh(), await self.fresh()
        first = at.tensor_copy(source, out=out)
        second = at.tensor_copy(out, self.place())  # ordered by memory alone
        await first
        await check(await second.on_stream(), version)

    async def save_and_load(self):
        sharded = self.rng.random() < 0.5
        path = os.path.join(self.shared, "shards" if sharded else "file")
        await at.save((await self.fresh())[1], path, shard_bytes=MIB if sharded else None, durable=False)
        await check(await at.load(path, self.place()))

    async def create_and_open(self):
        version, tree = await self.fresh()
        async with at.create(self.own + ".st", {name: (each.shape, each.dtype) for name, each in tree.items()}) as file:
            for name, each in tree.items():
                file.append(name, each)
        async with at.open(self.own + ".st") as file:
            await check({name: each async for name, each in file.stream(self.place())}, version)

    async def send_and_receive(self):
        version, tree = await self.fresh()
        ours, theirs = socket.socketpair()
        with ours, theirs:
            async with anyio.create_task_group() as group:
                group.start_soon(at.send, ours, tree)
                await check(await at.receive(theirs, self.place()), version)

    async def checkpoint(self):
        version, tree = await self.fresh()
        snapshot = self.rng.choice(["auto", "host", "none"])
        async with at.Checkpointer(self.own, keep=2, incremental=True, snapshot=snapshot) as checkpointer:
            await checkpointer.save(self.rng.randrange(4), tree)
            await at.tensor_copy(state(version + 1), out=tree)
            await check((await checkpointer.restore())[1], version)

    async def prefetch(self):
        version = 0
        async for batch in at.prefetch(map(state, range(3)), self.place()):
            await check(batch, version)
            version += 1

    async def offload_and_submit(self):
        version, tree = await self.fresh()
        await tree["a"].offload()
        await tree["a"].reload()
        assert await at.get_context(self.place()).submit(version_of, tree) == version

    async def map_tensor(self):
        table, keys = at.MapTensor("int64", "float32", (4,), place=self.place()), np.arange(3000) << 20
        table.put(keys, rows := np.random.default_rng(0).random((3000, 4), np.float32))
        assert np.array_equal(await as_version(await table.get(keys)), rows)

    async def pool_blocks(self):
        """Blocks of many layers are ordered by their exact bytes."""
        pool, last = np.zeros((70, 24, 16), np.int32), {}
        copies = []
        for value in range(1, 40):
            last[block := self.rng.randrange(24)] = value
            source = await at.tensor_copy(np.full((70, 16), value, np.int32), self.place())
            copies.append(at.tensor_copy(source, out=pool[:, block]))
        whole = await at.tensor_copy(pool)
        for each in copies:
            await each
        assert all((whole[:, block] == last.get(block, 0)).all() for block in range(24))

    async def cancelled_functions(self):
        context = at.get_context(self.place())
        line = [context.submit(time.sleep, 0.005), *(context.submit(int) for _ in range(100))]
        for each in self.rng.sample(line[1:], 80):
            each.cancel()
        await context.wait()
        assert all(each.done() for each in line)

    async def moved_memory(self):
        """The first copy holds back the second until the array has moved."""
        gate, array, go = np.ones(3), np.ones(150_000), threading.Event()
        try:
            at.tensor_copy(np.ones(3), out=gate, progress=lambda *_: go.wait())
            copy = at.tensor_copy([gate, array], self.place())
            array.resize(10, refcheck=False)
        finally:
            go.set()
        try:
            with anyio.CancelScope(shield=True):  # or its failure would be logged as unseen
                await copy
        except at.AsyncTensorError as error:
            if "was moved" not in str(error):
                raise
        else:
            raise AssertionError("memory that had moved was copied")

    async def broken_send(self):
        ours, theirs = socket.socketpair()
        theirs.close()
        with ours, suppress(OSError):
            await at.send(ours, (await self.fresh())[1])
            raise AssertionError("a send to nobody succeeded")

    async def run(self, end):
        operations = [self.copy, self.save_and_load, self.create_and_open, self.send_and_receive, self.checkpoint]
        operations += [self.prefetch, self.offload_and_submit, self.map_tensor]
        operations += [self.pool_blocks, self.cancelled_functions, self.moved_memory, self.broken_send]
        while time.monotonic() < end:
            with anyio.move_on_after(self.rng.choice([120, self.rng.uniform(0, 0.15)])) as scope:
                await self.rng.choice(operations)()
            counts["cancelled" if scope.cancelled_caught else "completed"] += 1

    def run_plain(self, end):
        while time.monotonic() < end:
            self.plain_once(cancel=self.rng.random() < 0.3)

    def plain_once(self, cancel=False):
        path = os.path.join(self.shared, "file")
        tree = at.tensor_copy(state(self.rng.randrange(1000)), self.place()).result()
        transfer = at.save(tree, path, durable=False)
        if cancel:
            time.sleep(self.rng.uniform(0, 0.01))
            transfer.cancel()
        with suppress(at.TransferCancelled):
            transfer.result()
        version_of(at.load(path, self.place()).result())
        counts["cancelled" if cancel else "completed"] += 1


def interrupt_once(operations):
    """A real SIGINT, at whichever line of a call or a wait the main thread has reached."""
    timer = threading.Timer(operations.rng.uniform(0, 0.03), os.kill, (os.getpid(), signal.SIGINT))
    armed = []

    def handle(*_):
        if armed:
            armed.clear()
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, handle)
    timer.start()
    try:
        armed.append(True)
        operations.plain_once()
        armed.clear()
    except KeyboardInterrupt:
        counts["Ctrl-C"] += 1
    timer.join()


def fork_once(folder, seed):
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, lambda *_: (faulthandler.dump_traceback(), os._exit(1)))
            signal.alarm(60)
            with tempfile.TemporaryDirectory(dir=folder) as own:
                Operations(own, "child", seed, SIMULATED).plain_once()  # CUDA does not survive a fork
            gc.collect()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, "a forked child failed"
    counts["forks"] += 1


def resident_mib():
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * resource.getpagesize() / MIB


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--devices", nargs="+", default=SIMULATED, metavar="PLACE")
    options = parser.parse_args()
    faulthandler.dump_traceback_later(options.seconds + 120, exit=True)  # a deadlock shows every thread's stack
    at.configure(chunk_bytes=256 * KIB, staging_bytes=8 * MIB)
    failures, samples = [], []
    threading.excepthook = lambda failure: failures.append(traceback.print_exception(failure.exc_value))

    with tempfile.TemporaryDirectory() as folder:
        at.save(state(0), os.path.join(folder, "file")).result()
        for device in options.devices:  # a driver keeps descriptors for each device that it has started
            version_of(at.tensor_copy(state(0), device).result())
        descriptors, end = len(os.listdir("/proc/self/fd")), time.monotonic() + options.seconds

        async def several(loop):
            async with anyio.create_task_group() as group:
                for task in range(2):
                    group.start_soon(Operations(folder, f"{loop}{task}", options.seed, options.devices).run, end)

        threads = [
            threading.Thread(target=anyio.run, args=(several, each), kwargs={"backend": each})
            for each in ("asyncio", "trio")
        ]
        threads += [
            threading.Thread(
                target=Operations(folder, f"plain{n}", options.seed, options.devices).run_plain, args=(end,)
            )
            for n in range(2)
        ]
        for thread in threads:
            thread.start()
        operations = Operations(folder, "main", options.seed, options.devices)
        while time.monotonic() < end and not failures:
            interrupt_once(operations)
            if operations.rng.random() < 0.1:
                fork_once(folder, options.seed)
                samples.append(resident_mib())
        for thread in threads:
            thread.join()
        eventually(lambda: not at.statistics().transfers_in_flight)

    gc.collect()
    left, quarter = at.statistics(), max(1, len(samples) // 4)
    early, late = (np.median(part or samples or [0]) for part in (samples[quarter : 2 * quarter], samples[-quarter:]))
    print(", ".join(f"{number} {what}" for what, number in counts.most_common()))
    print(f"resident memory: {early:.0f} MiB in the second quarter, {late:.0f} MiB in the last")
    assert (left.staging_in_use, left.staging_peak <= 8 * MIB) == (0, True), left
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    assert late < early + 64, "memory grew"
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
