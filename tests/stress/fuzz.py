"""Feed mutated files to the parsers: `python -m tests.stress.fuzz --inputs N --seed S`.

The only outcomes allowed are a value and a FormatError. Each input follows from the seed and its own number, so
`--first NUMBER --inputs 1` repeats one. To fuzz another parser, add a `Target` to `targets`.
"""

import argparse
import math
import pickle
import pickletools
import random
import resource
import signal
import sys
import traceback
import warnings
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from asynctensor._errors import FormatError
from asynctensor._formats import npy, paddle_record
from asynctensor._trees.walk import PLAIN_TYPES, flatten, unflatten
from asynctensor.layout._dtypes import from_numpy
from tests.formats.pickles import Call, legacy_torch, torch_tensor, unzipped, whole, zipped
from tests.formats.reading import GOLDEN, Bytes, stored_bytes, table_of

EDGE_NUMBERS = [0, 1, 2, 8, 64, 65, 127, 128, 255, 2**15, 2**16 - 1, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63, -1]
EDGE_TEXTS = [b"-1", b"0", b"1e999", b"9" * 30, b"null", b"true", b"[]", b"{}", b'""', b"()", b"\\", b"[" * 2000]
EDGE_VALUES = [None, True, -1, 0, 1, 2**31, 2**64, 2**5000, 0.5, "", "a" * 300, b"ab", (), (1, 1), (2**40,), [], {}]


def mutate_bytes(data: bytes, rng: random.Random) -> bytes:
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 3, 8])):
        at, length = rng.randrange(len(data) + 1), rng.choice([1, 2, 4, 8])
        source = rng.randrange(len(data) + 1)
        match rng.randrange(12):
            case 0 | 1 | 2 | 3:
                data[at : at + 1] = bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1])
            case 4:
                data[at : at + 1] = rng.randbytes(1)
            case 5 | 6:
                data[at : at + length] = (rng.choice(EDGE_NUMBERS) % 256**length).to_bytes(length, "little")
            case 7:
                data[at : at + length] = data[source : source + length]
            case 8:
                data[at : at + length] = rng.choice(EDGE_TEXTS)
            case 9:
                data[at:at] = data[source : source + rng.randrange(64)]
            case 10:
                del data[at : at + length]
            case _:
                del data[at:]
    return bytes(data)


def mutate_opcodes(data: bytes, rng: random.Random) -> bytes:
    """Edit whole opcodes, which reaches the stand-ins far more often than editing bytes."""
    starts = [position for _, _, position in pickletools.genops(data)]
    opcodes = [data[start:end] for start, end in zip(starts, [*starts[1:], len(data)], strict=True)]
    for _ in range(rng.choice([1, 1, 2, 3])):
        at = rng.randrange(1, len(opcodes))
        value = pickletools.optimize(pickle.dumps(rng.choice(EDGE_VALUES), 3))[2:-1]
        earlier = b"h" + bytes([rng.randrange(1 + at // 3) % 256])
        new = rng.choice([value, value, earlier, earlier, rng.choice(opcodes)])
        opcodes[at] = rng.choice([new, opcodes[at] + b"0" + new, opcodes[at] + b"0" + new, opcodes[at] + new])
    return b"".join(opcodes)


class Target(NamedTuple):
    name: str
    seeds: list[bytes]
    parse: Callable[[bytes], object]
    mutate: Callable[[bytes, random.Random], bytes] = mutate_bytes


def read_everything(data: bytes, siblings: dict[str, bytes] | None = None) -> None:
    """Check all that a Table promises."""
    file = Bytes(data)
    table = table_of(file, siblings)
    rows = range(len(table.names))
    assert len(set(table.names)) == len(table.dtypes) == len(table.shapes) == len(table.offsets) == len(rows)
    for row in rows:
        assert all(type(dim) is int and dim >= 0 for dim in table.shapes[row])
        assert math.prod(table.shapes[row]) < 2**32
        stored_bytes(table, row, file)
    if table.tree is not None:
        tree = unflatten(table.tree[0], [range(row) for row in rows])
        flat = flatten(
            tree, lambda node: type(node) is range or not isinstance(node, (*PLAIN_TYPES, list, tuple, dict))
        )
        assert all(type(leaf) is range for leaf in flat.leaves)
        assert sorted(flat.names) == sorted(table.names)


def golden(pattern: str) -> list[bytes]:
    return [path.read_bytes() for path in sorted(GOLDEN.glob(pattern))]


def varied_pickles() -> list[bytes]:
    array = np.arange(80, dtype="f4").reshape(8, 10)
    ordered = OrderedDict(a=Call(tuple, ("name", array)), b=Call(eval, "data", {"data": array.T}))
    ordered._metadata = {"": {"version": 1}}
    values = [np.float32(1), np.str_("é"), np.dtype("i2"), {1}, Counter("ab"), 1j, bytearray(b"a"), {(1, 2): "é" * 200}]
    split = {"w": {"OriginShape": (2, 40), "slices": ["w0", "w1"]}}
    trees = [
        [ordered, values, argparse.Namespace(a=np.ones(2, ">i4"))],
        {"w0": array.ravel()[:70], "w1": array.ravel()[70:], "UnpackBigParamInfor@@": split},
    ]
    return [pickle.dumps(tree, protocol) for tree in trees for protocol in (2, 3, 4, 5)]


def torch_pickle_target(name: str) -> Target:
    """Zip again after each mutation, or the CRC would stop them all."""
    entries = unzipped((GOLDEN / "torch" / name).read_bytes())
    key = next(each for each in entries if each.endswith("data.pkl"))
    return Target(
        "torch pickle", [entries[key]], lambda data: read_everything(zipped(entries | {key: data})), mutate_opcodes
    )


def program_target(folder: str, suffix: str) -> Target:
    [records], programs = golden(f"paddle/{folder}/*.pdiparams"), golden(f"paddle/{folder}/*{suffix}")
    return Target("paddle program", programs, lambda data: read_everything(records, {suffix: data}))


def targets() -> list[Target]:
    archives = golden("torch/*.pt")
    deflated = [zipped(unzipped(each), zipfile.ZIP_DEFLATED, zip64=True) for each in archives]
    legacy = legacy_torch(whole(torch_tensor((2, 2), (1, 2), view=[("1", 1, 5)])), {"0": (6, bytes(24))})
    record_type = from_numpy(np.dtype([("a", "f4", (2,)), ("b", [("c", "M8[2s]"), ("d", "U2")])]))
    pickles = golden("paddle/*.pdparams") + varied_pickles()
    return [
        Target("safetensors", golden("safetensors/*.safetensors"), read_everything),
        Target("npy", golden("npy/*.npy"), read_everything),
        Target("npy", [npy.encode_header(record_type, (0,), "")], read_everything),
        Target("paddle records", golden("paddle/*tensor") + golden("paddle/**/*.pdiparams"), read_everything),
        Target(
            "paddle descriptor", [bytes.fromhex("0805100212020304")], lambda x: paddle_record.parse_descriptor(x, "")
        ),
        program_target("pir", ".json"),
        program_target("legacy", ".pdmodel"),
        Target("paddle pickle", pickles, read_everything),
        Target("paddle pickle", pickles, read_everything, mutate_opcodes),
        Target("torch zip", archives, read_everything),
        Target("torch zip", deflated, read_everything),
        Target("torch pre-zip", [legacy], read_everything),
        *map(torch_pickle_target, ["views.pt", "nested.pt", "state_dict.pt", "dtypes.pt"]),
    ]


class TooSlow(BaseException):
    """Not an Exception, so that no parser can catch it."""


def stop_input(*_: object) -> None:
    raise TooSlow


def outcome_of(target: Target, data: bytes, seconds: float) -> str:
    signal.setitimer(signal.ITIMER_PROF, seconds)  # processor time, so that a busy machine fails nothing
    try:
        target.parse(data)
    except FormatError as error:
        str(error).encode()  # the message must be printable
        return type(error).__name__
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return "value"


def cap_memory(more_bytes: int) -> None:
    """Beyond what is mapped already, which depends on NumPy's threads."""
    with open("/proc/self/statm") as statm:
        cap = int(statm.read().split()[0]) * resource.getpagesize() + more_bytes
    resource.setrlimit(resource.RLIMIT_AS, (cap, resource.getrlimit(resource.RLIMIT_AS)[1]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first input")
    parser.add_argument("--memory-mib", type=int, default=256, help="the cap on memory, beyond that at the start")
    parser.add_argument("--seconds", type=float, default=2, help="the cap on processor time for one input")
    options = parser.parse_args()

    all_targets = targets()
    for target in all_targets:
        for seed in target.seeds:
            target.parse(seed)  # a seed that is refused would test little
    warnings.simplefilter("error")
    signal.signal(signal.SIGPROF, stop_input)
    cap_memory(options.memory_mib << 20)

    counts = {target.name: Counter() for target in all_targets}
    reported = set()
    for number in range(options.first, options.first + options.inputs):
        rng = random.Random(f"{options.seed}/{number}")
        target = all_targets[number % len(all_targets)]
        data = target.mutate(rng.choice(target.seeds), rng)
        try:
            outcome = outcome_of(target, data, options.seconds)
        except (Exception, TooSlow) as error:
            outcome, frame = "FAULT", traceback.extract_tb(error.__traceback__)[-1]
            if (kind := (type(error), frame.filename, frame.lineno)) not in reported:
                reported.add(kind)
                print(f"{target.name}: --seed {options.seed} --first {number} --inputs 1", file=sys.stderr)
                traceback.print_exception(error)
        counts[target.name][outcome] += 1

    for name, count in [*counts.items(), ("total", sum(counts.values(), Counter()))]:
        print(f"{name:20}", ", ".join(f"{n} {outcome}" for outcome, n in count.most_common()))
    return 1 if reported else 0


if __name__ == "__main__":
    sys.exit(main())
