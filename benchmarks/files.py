"""Other formats, slices and the command line: `python -m benchmarks.files [--folder DIR] [PART ...]`."""

import subprocess
import sys

import numpy as np

import asynctensor as at
from benchmarks.measure import GIB, MIB, evict, in_turns, memory_of, random_tensors, run_parts, target


def torch_file(folder):
    import torch

    tensors, path = (
        {name: torch.from_numpy(each) for name, each in random_tensors(128, 8 * MIB).items()},
        folder / "model.pt",
    )
    torch.save(tensors, path)

    def check(name, result):
        assert all(torch.equal(result[key], tensors[key]) for key in tensors), name

    contenders = {"ours": lambda: at.load(path, framework="torch").result(), "torch.load": lambda: torch.load(path)}
    times = in_turns(contenders, before=lambda _: evict(path), check=check, prime_bytes=2 * GIB)
    print(*(f"  {name}: {timing.rate(GIB)}" for name, timing in times.items()), sep="\n")
    target("cold load of a 1 GiB .pt, over torch.load", times["torch.load"].median / times["ours"].median, at_least=2)


def bytes_read():
    with open("/proc/self/io") as counters:
        return int(counters.readline().split()[1])


def slices(folder):
    x = random_tensors(1, GIB)["layer0.weight"].reshape(16384, -1)
    at.save({"x": x}, folder / "one").result()
    for label, index, verify in (("rows", np.s_[1000:3048], True), ("columns, unverified", np.s_[:, 1000:3048], False)):
        before = bytes_read()
        with at.open(folder / "one", verify=verify) as file:
            assert np.array_equal(file.read("x", index).result(), x[index])
        target(f"share of the bytes read for an eighth of the {label}", (bytes_read() - before) / GIB, at_most=0.25)


def conversion(folder):
    peaks, block = {}, random_tensors(1, 256 * MIB)["layer0.weight"]
    for gib in (1, 10):
        with at.create(folder / "large", {"x": ((None,), "float32")}) as writer:
            for _ in range(4 * gib):
                writer.append("x", block).result()
        arguments = ["convert", str(folder / "large"), str(folder / "converted"), "--dtype", "bfloat16"]
        peaks[gib] = memory_of("from asynctensor._cli import main", f"assert main({arguments}) == 0", whole=True) / MIB
        target(f"peak memory of converting {gib} GiB", peaks[gib], at_most=512, unit=" MiB")
    target("10 GiB over 1 GiB, to two digits", round(peaks[10] / peaks[1], 1), at_most=1)


def inspection(folder):
    import torch

    state = {f"layer{index}.weight": torch.zeros(MIB, dtype=torch.bfloat16) for index in range(300)}
    at.save(state, folder / "model.safetensors").result()
    torch.save(state, folder / "model.pt")
    for name in ("model.safetensors", "model.pt"):
        command = [sys.executable, "-m", "asynctensor", "inspect", folder / name]
        times = in_turns({name: lambda command=command: subprocess.run(command, check=True, capture_output=True)})
        target(f"inspect {name}, 300 tensors", times[name].median, at_most=0.5, unit=" s")


if __name__ == "__main__":
    run_parts(torch_file, slices, conversion, inspection)
