"""Feed mutated files to the parsers: `python -m tests.stress.fuzz --inputs N --seed S`.

The only outcomes allowed are a value and a FormatError. Each input follows from the seed and its own number, so
`--first NUMBER --inputs 1` repeats one. To fuzz another parser, add a `Target` to `targets`.
"""

import argparse
import datetime
import io
import json
import math
import pickle
import pickletools
import random
import resource
import shlex
import signal
import sys
import tempfile
import traceback
import warnings
import zipfile
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import asynctensor as at
from asynctensor._errors import FormatError
from asynctensor._formats import npy, seal
from asynctensor._formats.checkpoint import dcp_metadata, manifest
from asynctensor._formats.paddle import record as paddle_record
from asynctensor._formats.safetensors import shard_index
from asynctensor._formats.unreadable import refusal_of
from asynctensor._io.sources import discover, step_folder
from asynctensor._io.sources.catalog import Catalog, OpenFile
from asynctensor._stores.file_object import BytesSource
from asynctensor._trees.walk import PLAIN_TYPES, flatten, unflatten
from asynctensor.layout._dtypes import from_numpy
from tests.formats.pickles import Call, fragment, legacy_torch, named, torch_tensor, unzipped, whole, zipped
from tests.formats.reading import GOLDEN, Bytes, stored_bytes, table_of
from tests.stress import fuzz_dcp
from tests.stress.fuzz_published import PublishedRoot

EDGE_NUMBERS = [0, 1, 2, 8, 64, 65, 127, 128, 255, 2**15, 2**16 - 1, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63, -1]
EDGE_TEXTS = [b"-1", b"0", b"1e999", b"9" * 30, b"null", b"true", b"[]", b"{}", b'""', b"()", b"\\", b"[" * 2000]
EDGE_VALUES = [None, True, -1, 0, 1, 2**31, 2**64, 2**5000, 0.5, "", "a" * 300, b"ab", (), (1, 1), (2**40,), [], {}]
EDGE_JSON = [
    *EDGE_NUMBERS,
    *[None, True, False, 0.5, 1.0, math.inf, math.nan, 10**400, "", "0", "a" * 300, "\0", "\udc80", "../a", "1,-1"],
    *["F4", "F64", "BOOL", "float32", "bfloat16", "object", "<U1", "<M8", "|S0", "MapTensor", "9999999999"],
    *[[], {}, [[]], [{}], [0], [0, 0], [[0, 1]], [2**40, 0], {"": {}}, {"tuple": []}, {"int": "0x" + "f" * 5000}],
    *[{"float": "7ff8000000000000"}, {"bytes": "YQ=="}, {"numpy": ["int8", "01"]}, {"numpy": ["<M8[s]", "00" * 8]}],
    *[{"ordered": [[], [], 1]}, {"counter": [[1], ["a"]]}, {"object": [[], [], "MapTensor"]}],
]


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


def members(node: object) -> list[tuple[list | dict, int | str]]:
    """Each container in a JSON value, with each of its keys."""
    keys = list(node) if type(node) is dict else range(len(node)) if type(node) is list else ()
    return [pair for key in keys for pair in [(node, key), *members(node[key])]]


def mutate_structure(document: object, rng: random.Random) -> object:
    """Edit whole values in place, so that the result is still JSON."""
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        if not (places := members(document)):
            break
        (parent, key), (other, other_key) = rng.choice(places), rng.choice(places)
        old, new = parent[key], json.loads(json.dumps(rng.choice([other[other_key], *rng.sample(EDGE_JSON, 2)])))
        match rng.randrange(10):
            case 0:
                del parent[key]
            case 1 if type(parent) is list:
                parent.insert(key, new)
            case 1:
                parent[str(rng.choice([other_key, new]))] = parent.pop(key)
            case 2:
                parent[key] = [old]
            case 3 | 4 | 5 if type(old) is int:
                parent[key] = rng.choice([old - 1, old + 1, rng.choice(EDGE_NUMBERS)])
            case 3 | 4 if type(old) is str:
                parent[key] = mutate_bytes(old.encode("ascii", "replace"), rng).decode("latin-1")
            case _:
                parent[key] = new
    return document


def compact(document: object) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


def mutate_json(data: bytes, rng: random.Random) -> bytes:
    return compact(mutate_structure(json.loads(data), rng))


def mutate_sealed_json(seal_again: Callable[[bytes], bytes], data: bytes, rng: random.Random) -> bytes:
    document = json.loads(data)
    document["digest"] = "0" * len(document["digest"])
    return seal_again(compact(mutate_structure(document, rng)))


def mutate_sealed_file(data: bytes, rng: random.Random) -> bytes:
    """Edit a safetensors file of ours, most often the JSON within its metadata, and give it a valid digest."""
    end = 8 + int.from_bytes(data[:8], "little")
    entries, payload = json.loads(data[8:end]), data[end:]
    metadata = entries.pop("__metadata__") | {seal.DIGEST_KEY: seal.HEADER.blank}
    match rng.randrange(5):
        case 0:
            mutate_structure(entries, rng)
        case 1:
            payload = mutate_bytes(payload, rng)[: len(payload)].ljust(len(payload), b"\0")
        case _:
            metadata[seal.CONTENT_KEY] = mutate_json(metadata[seal.CONTENT_KEY].encode(), rng).decode()
    padding = b" " * rng.choice([0, *[seal.LEAST_PADDING] * 9])  # without it, another tool has rewritten the file
    header = seal.HEADER.fill(compact({"__metadata__": metadata} | entries) + padding)
    return len(header).to_bytes(8, "little") + header + payload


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
    for crc in table.crcs:
        assert 0 <= crc.offset < crc.offset + crc.nbytes <= file.size
    for name in list(table.unreadable)[:2]:
        str(refusal_of(table, name, "", "{!r}")).encode()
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
        {"w": array, "date": datetime.date.min, "queue": deque([array]), Counter: 1, "objects": np.array([None])},
        [ordered, values, argparse.Namespace(a=np.ones(2, ">i4"))],
        {"w0": array.ravel()[:70], "w1": array.ravel()[70:], "UnpackBigParamInfor@@": split},
    ]
    return [pickle.dumps(tree, protocol) for tree in trees for protocol in range(6)]


def numpy_archives() -> list[bytes]:
    arrays = {"a": np.arange(6.0).reshape(2, 3).T, "b": np.zeros(2, "i2,U1"), "c": np.array([None]), "d": np.ones(0)}
    files = io.BytesIO(), io.BytesIO()
    np.savez(files[0], **arrays)
    np.savez_compressed(files[1], **arrays)
    return [file.getvalue() for file in files]


def npz_entry_target(compression: int) -> Target:
    """Zip again after each mutation, or the CRC would stop them all."""
    seeds = list(unzipped(numpy_archives()[0]).values())
    return Target("npz entry", seeds, lambda data: read_everything(zipped({"a.npy": data}, compression)))


def early_torch_targets() -> list[Target]:
    """Protocols 0 and 1, the tensors of PyTorch 0.3 and of TPUs, and a module beside them."""
    text = b"(ctorch._utils\n_rebuild_tensor\n(P('storage', <class 'torch.FloatStorage'>, '0', 'cpu', 6, None)\n"
    text += b"I0\n(I6\nt(I1\nttRP('module', <class 'a.B'>, 'a.py', '')\n(ia\nC\nS'\\x7f'\nl."
    state = b"(" + fragment("storage") + named("torch.FloatStorage") + fragment(("0", "cpu", 6))[:-3] + b"tQ"
    early = named("torch.FloatTensor") + b")R(" + state + b"K\0K\6\x85K\1\x85tb"
    parameter = named("torch.nn.parameter.Parameter") + b")R(" + early + b"NN\x88\x89tb"
    on_tpu = named("torch._utils._rebuild_xla_tensor") + b"(" + fragment(np.ones((2, 2), "f4"))
    on_tpu += named("torch.bfloat16") + b"NNtR"
    seeds = [text, whole(b"](", parameter, on_tpu, b"e")]

    def parse(root: bytes) -> None:
        read_everything(legacy_torch(root, {"0": (6, bytes(24))}))

    return [Target("torch pre-zip", seeds, parse), Target("torch pre-zip", seeds, parse, mutate_opcodes)]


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


def varied_tree() -> dict:
    array = np.arange(6, dtype="f4")
    ordered = OrderedDict(w=array.reshape(2, 3), lod=at.as_tensor(np.arange(3), lod=[[0, 1, 3]]))
    ordered._metadata = {"": {"version": 1}}
    values = [None, 0.5, math.nan, 2**70, b"a", np.float16(1), np.str_("é"), np.datetime64(1, "s"), Counter("a")]
    return {"model": ordered, 1: (array, array, np.zeros((0, 2), "i2")), "values": values}


def stored_table() -> at.MapTensor:
    table = at.MapTensor("int64", "float32", (2,), permit_filter_value=2, evict_filter_value=5)
    table.put(np.arange(4), np.ones((4, 2), "f4")).result()
    table.export().result()
    table.erase(np.arange(1)).result()
    table.get(np.arange(3, 6)).result()
    return table


def saved(tree: object, **options: object) -> bytes:
    at.save(tree, file := io.BytesIO(), **options).result()
    return file.getvalue()


def load_bytes(data: bytes) -> None:
    at.load(data).result()


def opened(data: bytes) -> OpenFile:
    return OpenFile(BytesSource(data), table_of(data))


def check_catalog(catalog: Catalog) -> None:
    table = catalog.table
    assert len(set(table.names)) == len(table.offsets)
    if table.tree is not None:
        unflatten(table.tree[0], table.names)


def shard_targets(folder: Path) -> list[Target]:
    """The index is mutated beside whole shards, and then the first shard beside a whole index."""
    at.save(varied_tree(), folder, shard_bytes=48, durable=False).result()
    index = (folder / shard_index.INDEX_NAME).read_bytes()
    first, *_ = paths = sorted(folder.glob("*.safetensors"))
    shards = {path.name: opened(path.read_bytes()) for path in paths}

    def join(index: bytes, files: dict[str, OpenFile]) -> None:
        names = shard_index.read_index(BytesSource(index))
        assert all((folder / name).is_relative_to(folder) and ".." not in Path(name).parts for name in names.values())
        if files.keys() >= set(names.values()):  # else it is the store that has no such file
            used = list(dict.fromkeys(names.values()))
            wanted = {name: used.index(file) for name, file in names.items()}
            check_catalog(discover._join_shards("index", [files[name] for name in used], wanted))

    def join_with_first(data: bytes) -> None:
        join(index, shards | {first.name: opened(data)})

    return [
        Target("shard index", [index], partial(join, files=shards)),
        Target("shard index", [index], partial(join, files=shards), mutate_json),
        Target("shard", [first.read_bytes()], join_with_first, mutate_sealed_file),
    ]


def manifest_target(root: Path) -> Target:
    with at.Checkpointer(root, incremental=True) as checkpointer:
        checkpointer.save(1, varied_tree()).result().result()
        folder = Path(checkpointer.path(1))
    files = {path.name: opened(path.read_bytes()) for path in folder.glob("*.safetensors")}
    [path] = folder.glob("manifest-*.json")

    def join(data: bytes) -> None:
        contents = manifest.decode(data, "manifest")
        if all(file.name in files for file in contents.files):
            check_catalog(step_folder._join("step", contents, [files[file.name] for file in contents.files]))

    return Target("manifest", [path.read_bytes()], join, partial(mutate_sealed_json, manifest.SEAL.fill))


def dcp_target() -> Target:
    stored = dcp_metadata.Stored("rank00000-0-0123456789ab.safetensors", "w")
    chunks = [dcp_metadata.Chunk((start, 0), (2, 3), stored) for start in (0, 2)]
    items = {"w": dcp_metadata.TensorItem("float32", (4, 3), False, False, "contiguous_format", chunks), "b": stored}
    seed = dcp_metadata.encode(dcp_metadata.Contents("id", items, {"w": ("model", 0)}, ["module"], "1.0.0"))
    parse = partial(dcp_metadata.parse, what="metadata")
    return Target("dcp metadata", [seed], parse, partial(mutate_sealed_json, dcp_metadata.seal))


def published_targets() -> list[Target]:
    root, sealed = PublishedRoot(), partial(mutate_sealed_json, manifest.SEAL.fill)
    mutations = {"segments": mutate_bytes, "data": mutate_bytes, "tree": mutate_json, "manifest": sealed}
    return [
        Target("published", [root.seeds[part]], partial(root.parse, part), mutate) for part, mutate in mutations.items()
    ]


def dcp_folder_targets() -> list[Target]:
    def target(kind: str, name: str, mutate: Callable[[bytes, random.Random], bytes] = mutate_bytes) -> Target:
        folder = fuzz_dcp.sample(kind)
        return Target("dcp folder", [folder[name]], partial(fuzz_dcp.read_folder, folder, name), mutate)

    return [
        target("torch", ".metadata"),
        target("torch", ".metadata", mutate_opcodes),
        target("torch", "__0_0.distcp"),
        target("torch", "__1_0.distcp"),
        target("ours", dcp_metadata.NAME, partial(mutate_sealed_json, dcp_metadata.seal)),
    ]


def own_targets() -> list[Target]:
    """Their digests are made right again after each mutation, or they would stop them all."""
    trees = [saved(varied_tree(), metadata={"note": "a"}), saved(np.ones(2), checksum=False)]
    others = golden("safetensors/*.safetensors") + golden("npy/*.npy") + golden("paddle/*tensor")
    with tempfile.TemporaryDirectory() as folder:
        return [
            Target("sealed safetensors", trees, read_everything, mutate_sealed_file),
            *shard_targets(Path(folder, "shards")),
            manifest_target(Path(folder, "run")),
            dcp_target(),
            Target("load", trees, load_bytes, mutate_sealed_file),
            Target("load", others, load_bytes),
            Target("load of a MapTensor", [saved([stored_table()], checksum=False)], load_bytes, mutate_sealed_file),
        ]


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
        Target("npz", numpy_archives(), read_everything),
        *map(npz_entry_target, [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]),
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
        *early_torch_targets(),
        *map(torch_pickle_target, ["views.pt", "nested.pt", "state_dict.pt", "dtypes.pt"]),
        *own_targets(),
        *dcp_folder_targets(),
        *published_targets(),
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
    parser.add_argument("--only", nargs="+", metavar="TARGET", help="the names of the targets to feed")
    parser.add_argument("--memory-mib", type=int, default=256, help="the cap on memory, beyond that at the start")
    parser.add_argument("--seconds", type=float, default=2, help="the cap on processor time for one input")
    options = parser.parse_args()

    all_targets = [target for target in targets() if options.only is None or target.name in options.only]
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
                only = f" --only {shlex.join(options.only)}" if options.only else ""
                print(f"{target.name}: --seed {options.seed} --first {number} --inputs 1{only}", file=sys.stderr)
                traceback.print_exception(error)
        counts[target.name][outcome] += 1

    for name, count in [*counts.items(), ("total", sum(counts.values(), Counter()))]:
        print(f"{name:20}", ", ".join(f"{n} {outcome}" for outcome, n in count.most_common()))
    return 1 if reported else 0


if __name__ == "__main__":
    sys.exit(main())
