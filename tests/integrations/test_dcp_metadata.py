"""The metadata file of a distributed checkpoint: a value or a FormatError, whatever its bytes."""

import json
import random

import pytest

import asynctensor as at
from asynctensor._formats.checkpoint.dcp_metadata import Chunk, Contents, Stored, TensorItem, encode, parse, seal

FILE = "rank00000-0-0123456789ab.safetensors"
CHUNKS = [Chunk((0, 0), (2, 3), Stored(FILE, "w@0,0")), Chunk((2, 0), (2, 3), Stored(FILE, "w@2,0"))]
CONTENTS = Contents(
    "id",
    {"w": TensorItem("bfloat16", (4, 3), True, False, "contiguous_format", CHUNKS), "run.0": Stored(FILE, "run.0")},
    {"w": ("w",), "run.0": ("run", 0)},
)
# Every later release must read this.
VERSION_1 = (
    b'{"format":"asynctensor.dcp","version":1,"digest":"b836412859488e40","save_id":"id","dcp_version":null,'
    b'"modules":[],"files":["rank00000-0-0123456789ab.safetensors"],"items":{"w":{"dtype":"bfloat16","shape":[4,3],'
    b'"requires_grad":true,"pin_memory":false,"memory_format":"contiguous_format","chunks":[[[0,0],[2,3],0,"w@0,0"],'
    b'[[2,0],[2,3],0,"w@2,0"]]},"run.0":{"bytes":[0,"run.0"]}},'
    b'"planner_data":{"dict":[["w","run.0"],[{"tuple":["w"]},{"tuple":["run",0]}]]}}'
)


def sealed(document):
    return seal(json.dumps(document | {"digest": "0" * 16}, separators=(",", ":")).encode())


def test_version_1():
    assert parse(VERSION_1, "file") == CONTENTS
    assert encode(CONTENTS) == VERSION_1


def test_no_flipped_bit_or_cut_passes():
    for position in range(len(VERSION_1)):
        flips = [bytes([VERSION_1[position] ^ 1 << bit]) + VERSION_1[position + 1 :] for bit in range(8)]
        for rest in (b"", *flips):
            with pytest.raises(at.FormatError):
                parse(VERSION_1[:position] + rest, "file")


def test_a_newer_version_is_refused_by_name():
    with pytest.raises(at.FormatError, match=r"format version 3, .* upgrade"):
        parse(b'{"format": "asynctensor.dcp", "version": 3}', "file")


@pytest.mark.parametrize("name", [f"../{FILE}", f"/{FILE}", f"a/{FILE}", f"{FILE}\n", "", "dcp-metadata.json"])
def test_file_names_stay_inside_the_folder(name):
    with pytest.raises(at.FormatError, match="inside its folder"):
        parse(sealed(json.loads(VERSION_1) | {"files": [name]}), "file")


def test_a_chunk_must_lie_in_its_tensor():
    with pytest.raises(at.FormatError, match="outside it"):
        parse(sealed(json.loads(VERSION_1.replace(b"[[2,0]", b"[[3,0]"))), "file")


@pytest.mark.parametrize("data", [b"[" * 100_000, b"9" * 10_000, b"\xff", b"[]"], ids=range(4))
def test_other_bytes(data):
    with pytest.raises(at.FormatError):
        parse(data, "file")


def test_mutations_with_a_valid_digest():
    odd = [
        None,
        True,
        -1,
        0,
        7,
        2**64,
        1.5,
        float("nan"),
        "",
        "\ud800",
        [],
        [[]],
        [0] * 99,
        {},
        {"bytes": 0},
        {"int": 1},
    ]
    rng, refused = random.Random(0), 0
    for _ in range(5000):
        node = document = json.loads(VERSION_1)
        while True:
            key = rng.choice(list(node) if type(node) is dict else range(len(node)))
            if type(node[key]) not in (dict, list) or not node[key] or rng.random() < 0.15:
                break
            node = node[key]
        if rng.random() < 0.2:
            del node[key]
        else:
            node[key] = rng.choice(odd)
        try:
            assert type(parse(sealed(document), "file")) is Contents
        except at.FormatError:
            refused += 1
    assert 2500 < refused < 5000
