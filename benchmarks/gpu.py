"""A GPU beside its peers: `python -m benchmarks.gpu [--folder DIR] [PART ...]`. Each part is sized for five minutes.

It also uses fastsafetensors, runai-model-streamer and instanttensor where they are installed.
"""

import importlib.util
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import asynctensor as at
from benchmarks import peers
from benchmarks.comparison import CEILING, compare_loads, compare_saves, report
from benchmarks.measure import GIB, KIB, in_turns, run_parts, target

GPU, OURS = "cuda:0", "asynctensor"


def state_of(name):
    return peers.as_torch(peers.workload(name, 4 * GIB), GPU)


def finished(action):
    return lambda *arguments: (action(*arguments), torch.cuda.synchronize())[0]


def with_fastsafetensors(path):
    from fastsafetensors import fastsafe_open

    with fastsafe_open([str(path)], nogds=True, device=GPU) as file:
        return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118


def with_runai(path):
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_file(str(path))
        return {name: tensor.to(GPU) for name, tensor in streamer.get_tensors()}


def with_instanttensor(path, buffered=False):
    import instanttensor

    options = {"backend": instanttensor.BackendPolicy.BUFFERED} if buffered else {}
    with instanttensor.safe_open(str(path), framework="pt", device=0, **options) as file:
        return dict(file.tensors())


def installed(name):
    found = importlib.util.find_spec(name) is not None
    if not found:
        print(f"  {name} is not installed, so it is not measured")
    return found


def loaders_of(state):
    others = {
        "fastsafetensors": with_fastsafetensors,
        "runai_model_streamer": with_runai,
        "instanttensor": with_instanttensor,
        "instanttensor, buffered": lambda path: with_instanttensor(path, buffered=True),
    }
    return peers.loaders(state) | {name: (OURS, load) for name, load in others.items() if installed(name.split(",")[0])}


def best_peer(times):
    return min(seconds for name, seconds in times.items() if not name.startswith((OURS, CEILING)))


def copies(folder):
    there = torch.randint(255, (GIB,), dtype=torch.uint8, device=GPU)
    pageable, pinned = there.cpu(), there.cpu().pin_memory()
    contenders = {
        "link up": lambda: there.copy_(pinned, non_blocking=True),
        "pinned up": lambda: at.tensor_copy(pinned, out=there).result(),
        "link down": lambda: pinned.copy_(there, non_blocking=True),
        "pinned down": lambda: at.tensor_copy(there, out=pinned).result(),
        "torch up": lambda: pageable.to(GPU),
        "pageable up": lambda: at.tensor_copy(pageable, GPU).result(),
        "torch down": there.cpu,
        "pageable down": lambda: at.tensor_copy(there, "cpu").result(),
    }
    check = lambda name, result: peers.check_equal(name, {"": result}, {"": there})  # noqa: E731
    times = report("copies", in_turns({name: finished(each) for name, each in contenders.items()}, 7, check=check), GIB)
    for way in ("up", "down"):
        target(f"pinned {way} over the link", times[f"link {way}"] / times[f"pinned {way}"], at_least=0.95)
        target(f"pageable {way} over PyTorch", times[f"torch {way}"] / times[f"pageable {way}"], at_least=5)

    many = {str(index): torch.rand(KIB, device=GPU) for index in range(2000)}
    contenders = {
        OURS: lambda: at.tensor_copy(many, "cpu").result(),
        "loop": lambda: {k: v.cpu() for k, v in many.items()},
    }
    times = report(
        "2,000 of 4 KiB", in_turns(contenders, 9, check=lambda *both: peers.check_equal(*both, many)), 8000 * KIB
    )
    target("2,000 small tensors over a loop of .cpu()", times["loop"] / times[OURS], at_least=4)


def saves(folder):
    state = state_of("usual")
    times = compare_saves(folder, state, peers.savers(state), rounds=2, keep=False)
    target("durable save over the disk's ceiling", times[CEILING] / times[OURS], at_least=0.9)
    target("durable save over safetensors", times["safetensors"] / times[OURS], at_least=2)


def shards(folder):
    state = state_of("usual")
    savers = {
        OURS: lambda path: at.save(state, path, shard_bytes=GIB // 4).result(),
        "safetensors": peers.savers(state)["safetensors"],
    }
    if installed("fastsafetensors"):
        from fastsafetensors import ParallelSaver

        saver = ParallelSaver(num_shards=16, num_threads=16, fsync=True)
        savers["fastsafetensors"] = lambda path: (path.mkdir(), saver.save(state, str(path / "model")))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as tmpfs:
        times = compare_saves(Path(tmpfs), state, savers, rounds=3, keep=False, ceiling=False)
    target("shards to tmpfs over safetensors", times["safetensors"] / times[OURS], at_least=10)
    target("shards to tmpfs over the best peer", best_peer(times) / times[OURS], at_least=1)


def loads(folder, *, cold, rounds=3):
    state = state_of("usual")
    loaders, savers = loaders_of(state), peers.savers(state)
    for saver in {saver for saver, _ in loaders.values()}:
        savers[saver](folder / saver)
    return compare_loads(folder, state, loaders, rounds, cold=cold, finish=torch.cuda.synchronize)


def warm_loads(folder):
    times = loads(folder, cold=False)
    target("warm load over safetensors", times["safetensors.torch"] / times[OURS], at_least=8)
    target("warm load over the best peer", best_peer(times) / times[OURS], at_least=1)


def cold_loads(folder):
    times = loads(folder, cold=True, rounds=2)
    target("cold load over the best peer", best_peer(times) / times[OURS], at_least=0.95)


def other_workload(name):
    def part(folder):
        state = state_of(name)
        compare_saves(folder, state, {key: peers.savers(state)[key] for key in (OURS, "safetensors")}, rounds=2)
        loaders = {key: each for key, each in loaders_of(state).items() if each[0] == OURS}
        compare_loads(folder, state, loaders, rounds=2, cold=False, finish=torch.cuda.synchronize)

    part.__name__ = name
    return part


def tenfold(folder):
    state = {f"{name}.{copy}": tensor.clone() for name, tensor in state_of("usual").items() for copy in range(10)}
    compare_saves(folder, state, {OURS: peers.savers(state)[OURS]}, rounds=1, ceiling=False)
    expected = {name: tensor.cpu() for name, tensor in state.items()}  # two copies may not fit on the GPU
    loaders = {name: peers.loaders(state)[name] for name in (OURS, "safetensors.torch")}
    state.clear()
    compare_loads(folder, expected, loaders, rounds=1, cold=True, finish=torch.cuda.synchronize)


def neighbours(folder):
    state, small = state_of("usual"), torch.ones(KIB, device=GPU)

    def waits_during(transfer, action):
        waits = []
        while not transfer.done():
            start = time.perf_counter()
            action()
            waits.append(time.perf_counter() - start)
        transfer.result()
        return np.array(waits)

    for name, action in (("4 KiB result", lambda: at.tensor_copy(small, "cpu").result()), ("item()", small[0].item)):
        action()
        waits = waits_during(at.save(state, folder / "bulk"), action)
        target(f"{name} during a bulk save, p99", np.percentile(waits, 99) * 1e3, at_most=2, unit=" ms")

    work = {
        "launches kernels": lambda: [small.add_(1) for _ in range(200)],
        "runs pure Python": lambda: sum(n for n in range(30_000)),
    }
    with at.Checkpointer(folder / "steps", keep=1) as checkpointer:
        checkpointer.save(0, state).result().result()
        alone = in_turns({"": lambda: checkpointer.save(1, state).result().result()}, rounds=2)[""].median
        for name, action in work.items():
            idle = waits_during(at.get_context("cpu").submit(time.sleep, 2), action).mean()
            waits = waits_during(checkpointer.save(2, state).result(), action)
            print(
                f"  a thread that {name} keeps {idle / waits.mean():.2f}, and the checkpoint {alone / waits.sum():.2f}"
            )
            if name == "launches kernels":
                target(f"share of its speed kept by a thread that {name}", idle / waits.mean(), at_least=0.95)


if __name__ == "__main__":
    if not torch.cuda.is_available() and "--help" not in sys.argv:
        sys.exit("These benchmarks need a GPU that PyTorch and CuPy can use.")
    others = map(other_workload, ("model", "huge", "small", "transposed"))
    run_parts(copies, saves, shards, warm_loads, cold_loads, *others, tenfold, neighbours)
