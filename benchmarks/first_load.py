"""The first load of 1 GiB in a new process, as PyTorch tensors: `python -m benchmarks.first_load [PART ...]`.

The part `touched` also draws its figures in `build/first-load.png`.
"""

import compileall
import random
import subprocess
import sys
from pathlib import Path

import asynctensor as at
from benchmarks import peers
from benchmarks.comparison import report
from benchmarks.loaders import LOADERS
from benchmarks.measure import GIB, evict, run_parts, summary, target, warm

OURS, SAFETENSORS = "asynctensor", "safetensors.torch"
ROUNDS = 5
CHART = Path("build/first-load.png")

CHILD = """
import sys, time
import numpy as np, torch
from benchmarks.loaders import LOADERS
name, path, touches = sys.argv[1:]
load = LOADERS[name][1]()
if touches == "True":
    np.ones(3 << 30, "u1")  # enough for the results and the page cache
start = time.perf_counter()
tensors = load(path)
seconds = time.perf_counter() - start
print(seconds, sum(int(np.asarray(each).view("u4").sum(dtype="u8")) for each in tensors.values()))
"""


WORKERS = """
import multiprocessing, sys, time
import numpy as np, torch
from benchmarks.loaders import LOADERS, ours
name, path, is_sliced = sys.argv[1:]
load = LOADERS[name][1]()

def disk_bytes():
    return int(open("/proc/self/io").read().split("read_bytes:")[1].split()[0])

def work(rank):
    def quarter(name, shape):
        return slice(rank * shape[0] // 4, (rank + 1) * shape[0] // 4)

    own = ours(slices=quarter) if is_sliced == "True" else load
    barrier.wait()
    before, start = disk_bytes(), time.perf_counter()
    tensors = own(path)
    results.put((time.perf_counter() - start, disk_bytes() - before))
    barrier.wait()

np.ones(5 << 30, "u1")
fork = multiprocessing.get_context("fork")
barrier, results = fork.Barrier(4), fork.Queue()
for rank in range(4):
    fork.Process(target=work, args=(rank,), daemon=True).start()
seconds, nbytes = zip(*(results.get(timeout=120) for _ in range(4)))
print(max(seconds), sum(nbytes))
"""


def child(code, *arguments):
    """Gives the last two numbers that it prints."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    ran = subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1])
    seconds, count = ran.stdout.split()[-2:]
    return float(seconds), int(count)


def save_for(names, folder):
    """Gives the size of the tensors, and the sum of their words."""
    compileall.compile_dir(at.__path__[0], quiet=1)  # as installing does
    state = peers.as_torch(peers.workload("usual", GIB))
    nbytes, savers = peers.nbytes_of(state), peers.savers(state)
    expected = sum(int(each.numpy().view("u4").sum(dtype="u8")) for each in state.values())
    for saver in {LOADERS[name][0] for name in names}:
        savers[saver](folder / saver)
    return nbytes, expected


def compare(folder, names, *, touches_free_memory):
    """Gives the times by contender, cold and warm."""
    nbytes, expected = save_for(names, folder)
    for title, prepare in (("cold", evict), ("warm", warm)):
        seconds = {name: [] for name in names}
        for turn in range(ROUNDS):
            for name in random.Random(turn).sample(names, len(names)):
                prepare(path := folder / LOADERS[name][0])
                taken, total = child(CHILD, name, path, touches_free_memory)
                assert total == expected, f"{name} gave wrong values"
                seconds[name].append(taken)
        yield report(f"first load, {title}", {name: summary(each) for name, each in seconds.items()}, nbytes)


def best_peer(times):
    return min(seconds for name, seconds in times.items() if not name.startswith(OURS))


def draw(times_by_title):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3), layout="constrained")
    for axes, (title, times) in zip(figure.subplots(1, 2, sharey=True), times_by_title.items(), strict=True):
        names = list(reversed(times))
        colors = ["tab:blue" if name.startswith(OURS) else "darkgray" for name in names]
        bars = axes.barh(names, [GIB / times[name] / 1e9 for name in names], color=colors)
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.set(title=title, xlabel="GB/s")
        axes.margins(x=0.12)
    CHART.parent.mkdir(exist_ok=True)
    figure.savefig(CHART, dpi=100)


def touched(folder):
    cold, cached = compare(folder, list(LOADERS), touches_free_memory=True)
    draw({"First load, from the disk": cold, "First load, from the page cache": cached})
    target("cold, over safetensors", cold[SAFETENSORS] / cold[OURS], at_least=1.7)
    target("cold, over the best peer", best_peer(cold) / cold[OURS], at_least=1.3)
    target("warm, over safetensors", cached[SAFETENSORS] / cached[OURS], at_least=1.8)
    target("warm, over the best peer", best_peer(cached) / cached[OURS], at_least=1)


def untouched(folder):
    """On a virtual machine that hands free memory back to its host, the first touch of it is slow for everyone."""
    list(compare(folder, [OURS, SAFETENSORS], touches_free_memory=False))


def workers(folder, rounds=3):
    """Four processes of a server load one model at once. The time is that of the slowest."""
    names = [OURS, SAFETENSORS, "Run:ai's streamer", "fastsafetensors", "tensorizer"]
    nbytes, _ = save_for(names, folder)
    runs = {name: [] for name in names}
    for turn in range(rounds):
        for name in random.Random(turn).sample(names, len(names)):
            evict(path := folder / LOADERS[name][0])
            runs[name].append(child(WORKERS, name, path, False))
    times = {name: summary([seconds for seconds, _ in each]) for name, each in runs.items()}
    shares = {name: max(read for _, read in each) / nbytes for name, each in runs.items()}
    for name in names:
        print(f"  {name:22}{times[name]}, reading {shares[name]:.2f} of the file from the disk")
    medians = {name: timing.median for name, timing in times.items()}
    target("cold start, over the best peer", best_peer(medians) / medians[OURS], at_least=1)
    target("disk bytes, over the file", shares[OURS], at_most=1.1)
    evict(path := folder / OURS)
    target("the same for a quarter each", child(WORKERS, OURS, path, True)[1] / nbytes, at_most=1.1)
    target("the same at a restart", child(WORKERS, OURS, path, False)[1] / nbytes, at_most=0.01)


if __name__ == "__main__":
    run_parts(touched, untouched, workers)
