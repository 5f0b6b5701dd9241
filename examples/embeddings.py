"""A trainer sends the changes of its embedding table to a serving replica, which stays equal.

Run `python examples/embeddings.py`, or add `--place cuda` to train on a GPU. Both sides live in one
process here, joined by a pair of sockets; any byte stream between two machines works the same way.
"""

import argparse
import asyncio
import socket

import numpy as np

import asynctensor as at

WIDTH = 16
STEPS_PER_DELTA = 5


async def train_step(table, random, step):
    """Pull each row that was seen towards a target. The popular ids drift, so old ones expire."""
    seen = (random.zipf(1.2, 2048) % 100_000 + 200 * step) * 1_000_003
    rows = await table.get(seen, place="cpu")
    target = np.sin(seen[:, None] % 97 + np.arange(WIDTH)).astype(np.float32)
    await table.put(seen, rows + 0.1 * (target - rows))


async def publish(table, stream, *, incremental):
    """After a failed send nobody knows what arrived, so start a new replica from a full export."""
    statuses = []
    async for data, last in table.export_slices(incremental, rows=500):
        await at.send(stream, {"data": data, "last": last})
        statuses += data.statuses.tolist()
    return f"{statuses.count(1)} rows and {statuses.count(2)} erasures"


async def serve(replica, stream, versions):
    while True:
        try:
            message = await at.receive(stream)
        except EOFError:
            return
        await replica.update(message["data"])
        if message["last"]:
            versions.put_nowait(len(replica))


async def sorted_contents(table):
    keys, values = await table.keys(), await table.values()
    order = np.argsort(keys)
    return keys[order].tobytes(), values[order].tobytes()


async def main(steps, place):
    table = at.MapTensor("int64", "float32", (WIDTH,), permit_filter_value=2, evict_filter_value=8, place=place)
    replica = at.MapTensor("int64", "float32", (WIDTH,), default_value="zeros")
    random, versions = np.random.default_rng(0), asyncio.Queue()
    trainer_end, server_end = socket.socketpair()

    with server_end:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(serve(replica, server_end, versions))
            with trainer_end:
                for step in range(steps + 1):
                    await train_step(table, random, step)
                    if step % STEPS_PER_DELTA == 0:
                        sent = await publish(table, trainer_end, incremental=step > 0)
                        served = await versions.get()
                        if await sorted_contents(replica) != await sorted_contents(table):
                            raise RuntimeError(f"the replica differs after step {step}")
                        print(f"step {step}: sent {sent}; the replica is equal, with {served} keys")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--place", default="cpu")
    asyncio.run(main(**vars(parser.parse_args())))
