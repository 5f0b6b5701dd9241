"""The host beside its peers: `python -m benchmarks.host [--folder DIR] [PART ...]`."""

import asyncio
import compileall
import subprocess
import sys
import time

import numpy as np
import safetensors.numpy
import torch

import asynctensor as at
from benchmarks import peers
from benchmarks.comparison import CEILING, compare_loads, compare_saves
from benchmarks.measure import GIB, KIB, in_turns, run_parts, summary, target

OURS, UNCHECKED, AS_NUMPY = "asynctensor", "asynctensor, no checksums", "asynctensor, NumPy"


def everything(folder, name, rounds=3, without=()):
    state = peers.as_torch(peers.workload(name, GIB))
    savers, loaders = (
        {key: each for key, each in both(state).items() if key not in without} for both in (peers.savers, peers.loaders)
    )
    saves = compare_saves(folder, state, savers, rounds)
    return saves, *(compare_loads(folder, state, loaders, rounds, cold=cold) for cold in (True, False))


def usual(folder):
    saves, cold, warm = everything(folder, "usual", rounds=5)
    target("durable save over safetensors plus fsync", saves["safetensors"] / saves[OURS], at_least=1.15)
    target("cold load over safetensors.numpy", cold["safetensors.numpy"] / cold[AS_NUMPY], at_least=2.5)
    target("warm load over safetensors.numpy", warm["safetensors.numpy"] / warm[AS_NUMPY], at_least=1.2)
    target(
        "unverified warm load over safetensors.torch and a clone",
        warm["safetensors.torch"] / warm[UNCHECKED],
        at_least=1,
    )


def saves(folder):
    """The saves of `usual`, without its loads."""
    state = peers.as_torch(peers.workload("usual", GIB))
    compare_saves(folder, state, peers.savers(state), rounds=5)


def ceilings(folder):
    """The usual workload beside the ceilings alone, in more rounds: a disk's noise is as large as these gaps."""
    state = peers.as_torch(peers.workload("usual", GIB))
    saves = compare_saves(folder, state, {OURS: peers.savers(state)[OURS]}, rounds=15)
    target("durable save over raw direct writes", saves[CEILING] / saves[OURS], at_least=0.95)
    loaders = {name: peers.loaders(state)[name] for name in (OURS, AS_NUMPY)}
    cold = compare_loads(folder, state, loaders, rounds=15, cold=True)
    for name in loaders:
        target(f"cold load over raw direct reads, {name}", cold[CEILING] / cold[name], at_least=0.9)


def model(folder):
    everything(folder, "model")


def huge(folder):
    everything(folder, "huge")


def transposed(folder):
    everything(folder, "transposed")


def small(folder):
    """20,000 tensors of 1 KiB. The peers that take many seconds are left out, to keep the run short."""
    slow = ["dcp", "orbax", "tensorizer", "torch", "fastsafetensors", "Run:ai's streamer"]
    saves, _, warm = everything(folder, "small", rounds=7, without=slow)
    target("their save over safetensors'", saves["safetensors"] / saves[OURS], at_least=1)
    target("their load over safetensors.torch's", warm["safetensors.torch"] / warm[OURS], at_least=1.1)
    target("their load as NumPy over safetensors.numpy's", warm["safetensors.numpy"] / warm[AS_NUMPY], at_least=1.1)


def small_copies(folder):
    tensors = [torch.rand(KIB) for _ in range(2000)]
    out = [torch.zeros_like(each) for each in tensors]

    def check(name, copies):
        assert all(map(torch.equal, copies, tensors)), name

    contenders = {
        "a loop of clone()": lambda: [each.clone() for each in tensors],
        "copy": lambda: at.tensor_copy(tensors).result(),
        "copy into out": lambda: at.tensor_copy(tensors, out=out).result(),
    }
    times = in_turns(contenders, 31, check=check)
    print(*(f"  {name}: {timing}" for name, timing in times.items()), sep="\n")
    for name, most in (("copy", 2), ("copy into out", 1.5)):
        ratio = times[name].median / times["a loop of clone()"].median
        target(f"time of a {name} of 2,000 PyTorch tensors of 4 KiB, over the loop's", ratio, at_most=most)


def tenfold(folder):
    """Source, cache and result do not all fit in memory: one tensor stands under every name, and loads are cold."""
    (tensor,) = peers.as_torch(peers.workload("huge", GIB // 128)).values()
    state = {f"layer{index}.weight": tensor for index in range(1280)}
    arrays = {name: tensor.numpy() for name in state}  # unlike its PyTorch side, this takes shared memory

    def with_safetensors(path):
        safetensors.numpy.save_file(arrays, path)
        peers.fsync(path)

    savers = {name: peers.savers(state)[name] for name in (OURS, "serial loop")} | {"safetensors": with_safetensors}
    compare_saves(folder, state, savers, rounds=2, keep=False)
    savers[OURS](folder / OURS)
    loaders = {name: peers.loaders(state)[name] for name in (OURS, AS_NUMPY, "safetensors.numpy")}
    compare_loads(folder, state, loaders, rounds=2, cold=True)


def latency(folder):
    x, out = np.ones(4 * KIB, np.uint8), np.ones(4 * KIB, np.uint8)
    contenders = {
        "to_thread": lambda: asyncio.to_thread(int),
        "copy": lambda: at.tensor_copy(x),
        "copy into out": lambda: at.tensor_copy(x, out=out),
        "copy to sim": lambda: at.tensor_copy(x, "sim:0"),
    }

    async def main():
        seconds = {name: [] for name in contenders}
        for _ in range(10):
            for name, start in contenders.items():
                for _ in range(300):
                    began = time.perf_counter()
                    await start()
                    seconds[name].append(time.perf_counter() - began)
        return {name: summary(each) for name, each in seconds.items()}

    times = asyncio.run(main())
    print(*(f"  {name}: {timing.median * 1e6:.0f} us" for name, timing in times.items()), sep="\n")
    target("await of a 4 KiB copy over a bare to_thread", times["copy"].median / times["to_thread"].median, at_most=1.5)


def start_up(folder):
    compileall.compile_dir(at.__path__[0], quiet=1)  # as installing does

    def importing(names):
        return lambda: subprocess.run([sys.executable, "-c", f"import {names}"], check=True)

    times = in_turns({"base": importing("numpy, anyio"), "ours": importing("asynctensor")}, rounds=15)
    target(
        "import beyond NumPy and anyio", (times["ours"].median - times["base"].median) * 1e3, at_most=100, unit=" ms"
    )


if __name__ == "__main__":
    run_parts(usual, saves, ceilings, model, huge, transposed, small, small_copies, tenfold, latency, start_up)
