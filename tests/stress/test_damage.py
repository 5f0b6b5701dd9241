"""In what we wrote, no single flipped bit and no cut gives wrong values without an error."""

import asyncio
import io
import random

import numpy as np
import pytest

import asynctensor as at

TREE = {"a": np.arange(3, dtype="i4"), "b": [np.ones(2, "f2"), 7, "text"], "c": np.arange(3, dtype="u4")}


def damaged(data, is_padding=lambda offset: False):
    """Long runs of padding are sampled."""
    rng = random.Random(0)
    for offset in range(len(data)):
        if not is_padding(offset) or rng.random() < 0.02:
            yield data[:offset]
            yield from (data[:offset] + bytes([data[offset] ^ 1 << bit]) + data[offset + 1 :] for bit in range(8))


def padding_of(data):
    return lambda offset: data[max(0, offset - 20) : offset + 20] == b" " * 40


def test_a_file():
    file = io.BytesIO()
    at.save(TREE, file).result()
    for data in damaged(file.getvalue(), padding_of(file.getvalue())):
        with pytest.raises(at.FormatError):
            at.load(data).result()


def test_a_message_with_more_bytes_behind_it():
    async def once(data):
        yield data

    async def main():
        file = io.BytesIO()
        await at.send(file, TREE, checksum=True)
        for data in damaged(file.getvalue()):
            with pytest.raises((at.FormatError, EOFError)):
                await at.receive(once(data + file.getvalue() * (len(data) == file.tell())))

    asyncio.run(main())


@pytest.mark.parametrize("kind", ["shards", "checkpoint"])
def test_the_index_or_manifest_of_a_folder(tmp_path, kind):
    if kind == "shards":
        at.save(TREE, folder := tmp_path, shard_bytes=16).result()
    else:
        with at.Checkpointer(tmp_path) as checkpointer:
            checkpointer.save(1, TREE).result().result()
            folder = tmp_path / checkpointer.path(1)
    (index,) = folder.glob("*.json")
    for data in damaged(index.read_bytes()):
        index.write_bytes(data)
        try:
            back = at.load(folder).result()
        except (at.FormatError, FileNotFoundError):
            continue
        assert repr(back) == repr(TREE)
