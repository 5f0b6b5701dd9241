"""What a view costs, and how many bytes leave a device when a slice of a tensor is saved.

python -m benchmarks.views [--place cuda:0] [--calls 20000] [--mib 256]
"""

import argparse
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np

import asynctensor as at
from benchmarks.measure import MIB, in_turns, summary, target

# Each with the number of views that it makes.
VIEWS = {
    "t[3]": 1,
    "t[1:, ::2, None]": 1,
    "t[..., ::-1]": 1,
    "t.view((128, 32))": 1,
    "t.reshape((-1, 32))": 1,
    "t.permute((2, 0, 1))": 1,
    "t.transpose(0, 1)": 1,
    "t.broadcast_to((4, 8, 16, 32))": 1,
    "t.expand_dims(1)": 1,
    "t.squeeze()": 1,
    "t.narrow(1, 2, 8)": 1,
    "t.select(1, 3)": 1,
    "t.diagonal(0, 1, 2)": 1,
    "t.as_strided((4, 4), (32, 1), 0)": 1,
    "t.view_dtype('uint8')": 1,
    "t.imag": 1,
    "t.split(2, 0)": 4,
    "t.chunk(4, 0)": 4,
    "t.unstack(0)": 8,
}


def time_views(place, calls, rounds):
    names = {"t": at.empty((8, 16, 32), "complex64", place)}
    timings = {
        code: summary(
            [each / calls / count for each in timeit.repeat(code, number=calls, repeat=rounds, globals=names)]
        )
        for code, count in VIEWS.items()
    }
    for code, timing in timings.items():
        print(f"{code:36}{timing} a view")
    return target("the slowest view", 1e6 * max(each.median for each in timings.values()), at_most=5, unit=" us")


def bytes_leaving(place):
    return sum(count for route, count in at.statistics().routes.items() if route.startswith(f"{place}->"))


def save_slices(place, mib, rounds, path):
    array = np.random.default_rng(0).random((mib * MIB // 4096, 1024), np.float32)
    tensor = at.tensor_copy(array, place, framework="tensor").result()
    keys = {"whole": np.s_[:], "1/16 of the rows": np.s_[: len(array) // 16], "every 16th column": np.s_[:, ::16]}
    excess = 0
    for name, key in keys.items():
        before = bytes_leaving(place)
        save = {name: lambda key=key: at.save(tensor[key], path, durable=False).result()}
        timing = in_turns(save, rounds)[name]
        moved = (bytes_leaving(place) - before) // rounds
        np.testing.assert_array_equal(at.load(path, framework="numpy").result(), array[key])
        print(f"save {name:20}{timing}, {moved} bytes moved for {array[key].nbytes}")
        excess = max(excess, moved / array[key].nbytes)
    return target("bytes moved for each byte of a slice", excess, at_most=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--place", default="sim:0", type=at.Place)
    parser.add_argument("--calls", type=int, default=20_000, help="of each view in a round")
    parser.add_argument("--mib", type=int, default=256, help="the size of the tensor whose slices are saved")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    met = [time_views(options.place, options.calls, options.rounds)]
    with tempfile.TemporaryDirectory() as folder:
        met.append(save_slices(options.place, options.mib, options.rounds, Path(folder, "slice.safetensors")))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
