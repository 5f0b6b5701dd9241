"""A GPU beside its peers: `python -m benchmarks.gpu [--folder DIR] [--small] [PART ...]`.

The default parts give the headline rows, and are sized to take under five minutes together. They need no network.
Peers that are not installed are skipped. An error or a wrong result is printed, and fails the run at its end.
"""

import argparse
import importlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing, nullcontext
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

import asynctensor as at
from asynctensor._cli import ceilings
from asynctensor._devices.registry import backend_named
from asynctensor._runtime.settings import round_up, usable_cpus
from asynctensor.integrations.torch import move, offload_activations
from benchmarks import checkpoint_cost, peers, training
from benchmarks.comparison import CEILING
from benchmarks.measure import GIB, KIB, MIB, Report, evict, in_turns, seconds_of_call

GPU, OURS, UNCHECKED = "cuda:0", "asynctensor", "asynctensor, no checksums"
PEER_MODULES = ("safetensors", "fastsafetensors", "runai_model_streamer", "instanttensor")


class Run(Report):
    def __init__(self, *, small):
        super().__init__(small=small)
        self.nbytes = 16 * MIB if small else 4 * GIB

    def state(self, count=128):
        count = count // 8 if self.small else count
        size = self.nbytes // count // 4
        return {f"layer{index}.weight": torch.rand(size, device=GPU) for index in range(count)}

    def compare(self, title, contenders, nbytes, *, rounds, budget, before=None, check=None):
        """Gives the medians. Each timing ends when the device is idle."""
        print(f"{title}, {nbytes / 1e6:.0f} MB", flush=True)

        def prepare(name):
            if before:
                before(name)
            torch.cuda.synchronize()

        def finished(action):
            return lambda: (action(), torch.cuda.synchronize())[0]

        contenders = {name: finished(action) for name, action in contenders.items()}
        times = in_turns(contenders, 1 if self.small else rounds, prepare, check, budget=budget, failed=self.failed)
        for name, timing in times.items():
            self.row(name, f"{timing.rate(nbytes):30}{timing}, median of {timing.count}")
        return {name: timing.median for name, timing in times.items()}

    def speedup(self, label, times, *rivals, at_least):
        """Of ours over the quickest of `rivals`."""
        theirs = [times[name] for name in rivals if name in times]
        if theirs and OURS in times:
            self.target(label, min(theirs) / times[OURS], at_least=at_least)
        elif not self.small:
            print(f"not judged, for lack of a figure: {label}", flush=True)


@cache
def installed(module):
    try:
        importlib.import_module(module)
    except Exception as error:  # one that was built for another CUDA may fail in any way
        print(f"skipped: {module} ({error})", flush=True)
        return False
    return True


def peers_in(times):
    return [name for name in times if name not in (OURS, UNCHECKED, CEILING)]


def with_fastsafetensors(path):
    from fastsafetensors import fastsafe_open

    with fastsafe_open([str(path)], nogds=True, device=GPU) as file:  # its tensors are freed when it closes
        result = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        torch.cuda.synchronize()
        return result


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


def loaders_of(state):
    """Functions of the path of a safetensors file."""
    usual = {name: load for name, (_, load) in peers.loaders(state).items()}
    loaders = {name: usual[name] for name in (OURS, UNCHECKED)}
    if installed("safetensors"):
        loaders["safetensors"] = usual["safetensors.torch"]
    if installed("fastsafetensors"):
        loaders["fastsafetensors"] = with_fastsafetensors
    if installed("runai_model_streamer"):
        loaders["Run:ai streamer"] = with_runai
    if installed("instanttensor"):
        loaders["InstantTensor"] = with_instanttensor
        loaders["InstantTensor, buffered"] = partial(with_instanttensor, buffered=True)
    return loaders


def savers_of(state, *names):
    return {name: peers.savers(state)[name] for name in names if name != "safetensors" or installed(name)}


def compare_saves(run, folder, state, savers, *, rounds=3, budget=50, ceiling=True):
    nbytes = peers.nbytes_of(state)
    contenders = {name: partial(save, folder / name) for name, save in savers.items()}
    if ceiling:
        contenders[CEILING] = partial(ceilings.write, folder / CEILING, round_up(nbytes, ceilings.BLOCK_BYTES))
    unchecked = set(savers) & {OURS, UNCHECKED, "safetensors", "torch"}

    def check(name, _):
        try:
            if name in unchecked:
                unchecked.remove(name)
                peers.check_equal(name, at.load(folder / name, GPU, framework="torch").result(), state)
        finally:
            peers.remove(folder / name)

    return run.compare("durable save", contenders, nbytes, rounds=rounds, budget=budget, check=check)


def compare_loads(run, path, expected, loaders, *, cold, rounds=3, budget=45):
    contenders = {name: partial(load, path) for name, load in loaders.items()}
    contenders[CEILING] = partial(ceilings.read, path, direct=cold)

    def check(name, result):
        if name != CEILING:
            peers.check_equal(name, result, expected)
            for tensor in result.values():
                if not tensor.is_cuda:
                    raise AssertionError(f"{name} left a tensor on the host")
                tensor.zero_()  # or the next contender would be given memory that already holds the right values

    def before(_):
        (evict if cold else ceilings.warm)(path)

    title, nbytes = "cold load" if cold else "warm load", peers.nbytes_of(expected)
    return run.compare(title, contenders, nbytes, rounds=rounds, budget=budget, before=before, check=check)


def compare_copies(run, title, source, contenders, *, at_least):
    def before(_):  # so that no result is right by what an earlier turn has left in its memory
        source.add_(1)

    def check(name, result):
        peers.check_equal(name, {"": result.to(GPU)}, {"": source.to(GPU)})

    times = run.compare(title, contenders, source.nbytes, rounds=7, budget=12, before=before, check=check)
    (rival,) = peers_in(contenders)
    run.speedup(f"{title}, over {rival}", times, rival, at_least=at_least)


def pinned(run, folder):
    there = torch.rand(run.nbytes // 16, device=GPU)
    here = there.cpu().pin_memory()
    for way, source, out in (("to the GPU", here, there), ("to the host", there, here)):
        contenders = {
            OURS: lambda source=source, out=out: at.tensor_copy(source, out=out).result(),
            "the link": partial(out.copy_, source, non_blocking=True),
        }
        compare_copies(run, f"pinned {way}", source, contenders, at_least=0.95)


def pageable(run, folder):
    there = torch.rand(run.nbytes // 16, device=GPU)
    for way, source, place in (("to the GPU", there.cpu(), GPU), ("to the host", there, "cpu")):
        contenders = {
            OURS: lambda source=source, place=place: at.tensor_copy(source, place).result(),
            "PyTorch": partial(source.to, place),
        }
        compare_copies(run, f"pageable {way}", source, contenders, at_least=5)


def many(run, folder):
    values = torch.rand(100 if run.small else 2000, KIB, device=GPU)
    tensors = {str(index): row.clone() for index, row in enumerate(values)}
    expected = dict(zip(tensors, values.cpu(), strict=True))
    loop = "a loop of .cpu()"
    contenders = {
        OURS: lambda: at.tensor_copy(tensors, "cpu").result(),
        loop: lambda: {name: tensor.cpu() for name, tensor in tensors.items()},
    }

    def check(name, result):
        peers.check_equal(name, result, expected)
        torch._foreach_zero_(list(result.values()))

    title = f"{len(tensors):,} tensors of 4 KiB to the host"
    times = run.compare(title, contenders, values.nbytes, rounds=9, budget=10, check=check)
    run.speedup(f"small tensors over {loop}", times, loop, at_least=4)


def metrics(run, folder):
    """What a step's metrics cost the training thread, which does not wait for them."""
    loss, count = torch.rand(1, device=GPU), 5 if run.small else 300

    def with_pytorch():
        copy = loss.to("cpu", non_blocking=True)
        (event := torch.cuda.Event()).record()
        return SimpleNamespace(result=lambda: (event.synchronize(), copy))

    print("The call that copies one number to the host", flush=True)
    for name, start in {OURS: lambda: at.tensor_copy(loss, "cpu"), "non_blocking, with an event": with_pytorch}.items():
        run.row(name, f"{seconds_of_call(start, count) * 1e6:.0f} µs, median of {count}")


def loads(run, folder):
    state, path = run.state(), folder / "model.safetensors"
    loaders = loaders_of(state)
    at.save(state, path).result()
    warm = compare_loads(run, path, state, loaders, cold=False)
    run.speedup("warm load over safetensors", warm, "safetensors", at_least=8)
    run.speedup("warm load over the best peer", warm, *peers_in(warm), at_least=1)
    cold = compare_loads(run, path, state, {name: loaders[name] for name in loaders if name in warm}, cold=True)
    run.speedup("cold load over the best peer", cold, *peers_in(cold), at_least=0.95)


def saves(run, folder):
    state = run.state()
    times = compare_saves(run, folder, state, savers_of(state, OURS, "safetensors", "torch"), budget=65)
    run.speedup("durable save over safetensors", times, "safetensors", at_least=2)
    run.speedup("durable save over the disk's ceiling", times, CEILING, at_least=0.9)


def stall(run, folder):
    state, device = run.state(512), torch.device(GPU)
    print(f"stall of a checkpoint, {peers.nbytes_of(state) / 1e6:.0f} MB in {len(state)} tensors", flush=True)
    contenders = {
        "Checkpointer, device snapshot": (partial(training.Ours, snapshot="device"), 20),
        "Checkpointer": (training.Ours, 10),
        "dcp.async_save, cached": (partial(training.Dcp, on_gpu=True, with_stager=False), 10),
    }
    for name, (make, budget) in contenders.items():
        try:
            with closing(make(folder / "run")) as saver:
                first, later = training.stalls_of(name, saver, state, device, 1 if run.small else 5, budget)
        except Exception as error:
            run.failed(name, error)
            continue
        run.row(name, f"{later}, median of {later.count}; the first {first:.3f} s")
        if name == "Checkpointer, device snapshot":
            run.target("stall with a device snapshot", later.median * 1e3, at_most=10, unit=" ms")


def lost(run, folder):
    state = run.state(512)
    print(f"training lost to a checkpoint, {peers.nbytes_of(state) / 1e6:.0f} MB in {len(state)} tensors", flush=True)
    contenders = checkpoint_cost.contenders()
    if run.small:  # the peers start processes, which is slow
        contenders = {checkpoint_cost.DEFERRING: checkpoint_cost.Ours}
    with checkpoint_cost.group_of_one():
        for position, (name, make) in enumerate(contenders.items()):
            try:
                run.row(name, checkpoint_cost.cost_of(make, folder / str(position), state, 1 if run.small else 2))
            except Exception as error:
                run.failed(name, error)
            shutil.rmtree(folder / str(position), ignore_errors=True)


def backends(run, folder):
    for library in ("CuPy", "PyTorch") if installed("cupy") else ("PyTorch",):
        command = [sys.executable, "-m", "benchmarks.cuda_backends", library, folder, *["--small"] * run.small]
        figures = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()
        run.row(f"cuda on {library}", figures)


def shards(run, folder):
    state = run.state()
    savers = {OURS: lambda path: at.save(state, path, shard_bytes=run.nbytes // 16).result()}
    savers |= savers_of(state, "safetensors")
    if installed("fastsafetensors"):

        def with_parallel_saver(path):
            from fastsafetensors import ParallelSaver

            path.mkdir()
            ParallelSaver(num_shards=16, num_threads=16, fsync=True).save(state, str(path / "model"))

        savers["fastsafetensors"] = with_parallel_saver
    with tempfile.TemporaryDirectory(dir="/dev/shm") as tmpfs:
        times = compare_saves(run, Path(tmpfs), state, savers, ceiling=False)
    run.speedup("shards to tmpfs over safetensors", times, "safetensors", at_least=10)
    run.speedup("shards to tmpfs over the best peer", times, *peers_in(times), at_least=1)


def other_workload(name):
    def part(run, folder):
        arrays, path = peers.workload(name, run.nbytes), folder / "model.safetensors"
        state = peers.as_torch(dict(list(arrays.items())[: 16 if run.small else None]), GPU)
        compare_saves(run, folder, state, savers_of(state, OURS, "safetensors"))
        at.save(state, path).result()
        compare_loads(run, path, state, loaders_of(state), cold=False)

    part.__name__ = name
    return part


def tenfold(run, folder):
    """One tensor stands under ten names, as two copies of so large a state may not fit on the GPU."""
    state = {f"{name}.{copy}": tensor for name, tensor in run.state().items() for copy in range(10)}
    path = folder / "model.safetensors"
    compare_saves(run, folder, state, savers_of(state, OURS), rounds=1, ceiling=False)
    at.save(state, path).result()
    loaders = {name: load for name, load in loaders_of(state).items() if name in (OURS, "safetensors")}
    compare_loads(run, path, state, loaders, cold=True, rounds=1)


def neighbours(run, folder):
    state, small = run.state(), torch.ones(KIB, device=GPU)

    def waits_during(transfer, action):
        waits = []
        while not (waits and transfer.done()):
            start = time.perf_counter()
            action()
            waits.append(time.perf_counter() - start)
        transfer.result()
        return np.array(waits)

    for name, action in (("4 KiB result", lambda: at.tensor_copy(small, "cpu").result()), ("item()", small[0].item)):
        action()
        waits = waits_during(at.save(state, folder / "bulk"), action)
        run.target(f"{name} during a bulk save, p99", np.percentile(waits, 99) * 1e3, at_most=2, unit=" ms")

    work = {
        "launches kernels": lambda: [small.add_(1) for _ in range(200)],
        "runs pure Python": lambda: sum(n for n in range(30_000)),
    }
    with at.Checkpointer(folder / "steps", keep=1) as checkpointer:
        checkpointer.save(0, state).result().result()
        alone = in_turns({"": lambda: checkpointer.save(1, state).result().result()}, rounds=2)[""].median
        for name, action in work.items():
            idle = waits_during(at.get_context("cpu").submit(time.sleep, 0.1 if run.small else 2), action).mean()
            waits = waits_during(checkpointer.save(2, state).result(), action)
            kept = idle / waits.mean()
            run.row(f"thread that {name}", f"keeps {kept:.2f} of its speed, the checkpoint {alone / waits.sum():.2f}")
            if name == "launches kernels":
                run.target(f"share of its speed kept by a thread that {name}", kept, at_least=0.95)


def activations(run, folder):
    """The first half of the layers offload. They are wide, so that the link can keep up with their arithmetic."""
    width, rows, dtype = (64, 8192, torch.float32) if run.small else (16384, 8192, torch.bfloat16)
    layers = [torch.nn.Linear(width, width, device=GPU, dtype=dtype) for _ in range(2 if run.small else 16)]
    model = torch.nn.Sequential(*(torch.nn.Sequential(layer, torch.nn.Tanh()) for layer in layers))
    batch = torch.randn(rows, width, device=GPU, dtype=dtype)
    half = len(model) // 2
    held = {}
    ways = {
        "no offloading": nullcontext,
        OURS: offload_activations,
        "save_on_cpu": partial(torch.autograd.graph.save_on_cpu, pin_memory=True),
    }

    def step(name):
        before = torch.cuda.memory_allocated()
        with ways[name]():
            hidden = model[:half](batch)
        loss = model[half:](hidden).sum()
        del hidden
        held[name] = torch.cuda.memory_allocated() - before
        loss.backward()
        return layers[0].bias.grad

    def check(name, gradient):
        peers.check_equal(name, {"": gradient}, {"": expected})

    for name in reversed(ways):  # this pins their memory, and ends with the plain step
        model.zero_grad()
        expected = step(name)
    contenders = {name: partial(step, name) for name in ways}
    nbytes = batch.nbytes * len(layers)
    title = "a step that offloads half of its activations"
    times = run.compare(title, contenders, nbytes, rounds=5, budget=20, before=lambda _: model.zero_grad(), check=check)
    for name, nbytes in held.items():
        run.row(name, f"{nbytes / 1e6:.0f} MB on the device after the forward pass")
    if {OURS, "no offloading"} <= times.keys():
        run.target("time added to a step", 100 * (times[OURS] / times["no offloading"] - 1), at_most=5, unit="%")


def swap(run, folder):
    state = run.state()
    model = torch.nn.ParameterList(tensor.clone() for tensor in state.values())
    there = torch.empty(run.nbytes, dtype=torch.uint8, device=GPU)
    here = torch.empty_like(there, device="cpu", pin_memory=True)

    def check(name, _):
        peers.check_equal(name, dict(zip(state, (each.detach() for each in model), strict=True)), state)

    contenders = {
        OURS: lambda: (move(model, "pinned").result(), move(model, GPU).result()),
        "module.to": lambda: model.to("cpu").to(GPU),
        "the link": lambda: there.copy_(here.copy_(there, non_blocking=True), non_blocking=True),
    }
    contenders[OURS]()  # pins the memory
    times = run.compare("a model to the host and back", contenders, 2 * run.nbytes, rounds=5, budget=20, check=check)
    run.speedup("move over the link", times, "the link", at_least=0.9)


HEADLINE = [lost, pinned, pageable, many, metrics, loads, saves, stall, activations, swap, backends]
OTHERS = [shards, *map(other_workload, ("model", "huge", "small", "transposed")), tenfold, neighbours]


def filesystem_of(folder):
    with open("/proc/self/mounts") as mounts:
        kinds = {point: kind for _, point, kind, *_ in map(str.split, mounts)}
    return next(kinds[str(each)] for each in (folder, *folder.parents) if str(each) in kinds)


def describe_machine(folder):
    kind, served_by = filesystem_of(folder), backend_named("cuda").describe()
    print(f"{torch.cuda.get_device_name(GPU)}, {usable_cpus()} cores; files in {folder}, on {kind}")
    print(f"Python {sys.version.split()[0]}, PyTorch {torch.__version__}; cuda runs on {served_by}")
    for module in filter(installed, PEER_MODULES):
        print(f"peer: {module} {getattr(sys.modules[module], '__version__', '')}")
    if kind in ("tmpfs", "ramfs"):
        print("This folder is in memory, so no load is cold and no save durable. Give --folder on a disk.")


def warm_up(run, folder):
    """Our staging is pinned, and our kernels compiled, once in a process, as PyTorch starts CUDA once."""
    state = {str(index): torch.zeros(run.nbytes // 32 if index == 0 else KIB, device=GPU) for index in range(16)}
    with tempfile.TemporaryDirectory(dir=folder, prefix=".benchmark-") as own:
        at.save(state, path := os.path.join(own, "warm-up")).result()
        at.tensor_copy(at.load(path, GPU).result(), "cpu").result()


def main():
    parts = {part.__name__: part for part in HEADLINE + OTHERS}
    headline, others = (", ".join(part.__name__ for part in group) for group in (HEADLINE, OTHERS))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default {headline}; also {others}")
    parser.add_argument("--folder", type=Path, default=".", help="where files are made, and removed again")
    parser.add_argument("--small", action="store_true", help="check quickly that all runs, and show no figures")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    if not options.folder.is_dir():
        parser.error(f"no such folder: {options.folder}")
    if not torch.cuda.is_available():
        sys.exit("These benchmarks need a GPU that PyTorch can use, and it finds none.")
    try:
        at.get_context(GPU)
    except at.PlaceError as error:
        sys.exit(str(error))

    run, root = Run(small=options.small), options.folder.resolve()
    describe_machine(root)
    warm_up(run, root)
    for part in [parts[name] for name in options.parts] or HEADLINE:
        print(f"\n== {part.__name__}", flush=True)
        try:
            with tempfile.TemporaryDirectory(dir=root, prefix=".benchmark-") as folder:
                part(run, Path(folder))
        except Exception as error:
            run.failed(part.__name__, error)
    run.exit()


if __name__ == "__main__":
    main()
