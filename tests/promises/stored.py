"""Write a sample of each of our formats: `python -m tests.promises.stored FOLDER`.

Run it once for each new format version, into a new folder under tests/data/stored. The old folders never change.
"""

import asyncio
import sys
from collections import Counter, OrderedDict
from pathlib import Path

import ml_dtypes
import numpy as np

import asynctensor as at


def sample(step=1):
    ordered = OrderedDict(w=np.arange(6, dtype="f4").reshape(2, 3) * step, b=np.arange(3).astype(ml_dtypes.bfloat16))
    ordered._metadata = {"": {"version": 1}}
    values = [None, True, 2**70, -0.0, float("inf"), "é", b"\0\xff", (), np.float32(1.5), Counter(a=2)]
    return {"model": ordered, 7: (np.zeros((0, 2), "i1"), np.array(3)), "frozen": np.arange(99), "values": values}


def sequences():
    return at.as_tensor(np.arange(5, dtype="i2"), lod=[[0, 2, 5]])


async def write(folder):
    import torch
    import torch.distributed.checkpoint as dcp

    from asynctensor.integrations.dcp import Writer
    from asynctensor.integrations.lightning import CheckpointIO

    folder.mkdir(parents=True)
    await at.save(sample(), folder / "tree.safetensors", metadata={"note": "kept"})
    await at.save(sample(), folder / "unchecked.safetensors", checksum=False)
    await at.save(sample(), folder / "shards", shard_bytes=100)
    await at.save(sequences(), folder / "lod.safetensors")
    with open(folder / "message", "wb") as file:
        await at.send(file, sample(), checksum=True)

    table = at.MapTensor("int64", "float32", (2,), default_value="normal", seed=5)
    await table.put(np.arange(40), np.ones((40, 2), "f4"))
    async with at.Checkpointer(folder / "steps", incremental=True) as checkpointer:
        for step in (1, 2):
            await table.erase(np.array([step]))
            await table.get(np.array([-step]))
            tree = sample(step)
            await checkpointer.save(step, {"state": tree, "tied": tree["frozen"], "table": table})
    await at.save(table, folder / "table.safetensors")

    dcp.save({"w": torch.arange(6.0).reshape(2, 3), "step": 4}, storage_writer=Writer(folder / "dcp"), no_dist=True)
    plugin = CheckpointIO()
    plugin.save_checkpoint(
        {"state_dict": {"w": torch.ones(2)}, "hparams": {"path": Path("a"), "dtype": torch.half, "tags": {1}}},
        folder / "lightning.ckpt",
    )
    plugin.teardown()


if __name__ == "__main__":
    asyncio.run(write(Path(sys.argv[1])))
