"""`save(format="torch")` and `ties="once"`, against PyTorch, `zipfile` and safetensors."""

import io
import struct
import zipfile
import zlib
from collections import Counter, OrderedDict

import numpy as np
import pytest
import safetensors.torch
import torch

import asynctensor as at
from asynctensor._cli import main
from asynctensor._engine.crc_sink import CrcSink, Trailer
from asynctensor._formats import zip_writer
from asynctensor._runtime.future import Future
from asynctensor.layout._dtypes import DTYPES
from tests.support import MIB, held_stream, noise, pattern


def loaded(data):
    """Once every CRC, in the directory and after its entry, has been checked."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        assert archive.testzip() is None
        for entry in archive.infolist():
            start = entry.header_offset + 30 + sum(struct.unpack_from("<HH", data, entry.header_offset + 26))
            assert start % 64 == 0
            assert struct.unpack_from("<4sII", data, start + entry.file_size) == (
                b"PK\7\10",
                entry.CRC,
                entry.file_size,
            )
    return torch.load(io.BytesIO(data), weights_only=True)


def saved(tree, path, **options):
    at.save(tree, path, format="torch", **options).result()
    return loaded(path.read_bytes())


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_training_state_loads_as_torch_save_would_have_it(tmp_path):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 2), torch.nn.BatchNorm2d(4)).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(2, 3, 4, 4)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    for back in saved(state, tmp_path / "a.pt"), torch.load(tmp_path / "a.pt", mmap=True):
        torch.testing.assert_close(back["model"], state["model"], rtol=0, atol=0, check_stride=True)
        torch.testing.assert_close(
            back["optimizer"]["state"], state["optimizer"]["state"], rtol=0, atol=0, check_stride=True
        )
        assert back["optimizer"]["param_groups"] == state["optimizer"]["param_groups"]
        assert back["model"]._metadata == state["model"]._metadata
    assert_equal(at.load(tmp_path / "a.pt", framework="torch").result()["model"], state["model"])


def test_plain_values(tmp_path):
    values = [
        None,
        True,
        255,
        256,
        -1,
        2**31,
        -(2**31),
        2**200,
        -0.0,
        float("inf"),
        "é\ud800",
        b"",
        b"\xff\0",
        (),
        [[]],
    ]
    values += [{}, {1: "a"}, Counter(a=2), OrderedDict(b=1, a=(2,))]
    back = saved([values, np.float32(1.5), np.bool_(True), np.complex64(1j), np.str_("a")], tmp_path / "a.pt")
    assert repr(back) == repr([values, 1.5, True, 1j, "a"])
    assert repr(at.load(tmp_path / "a.pt").result()[0]) == repr(values)


@pytest.mark.parametrize("name", [name for name in DTYPES if hasattr(torch, name)])
def test_every_dtype(name, tmp_path):
    raw = torch.from_numpy(noise(48) % 2)
    back = saved(raw.view(getattr(torch, name)), tmp_path / "a.pt")
    assert back.dtype == getattr(torch, name)
    assert_equal(back.view(torch.uint8), raw)


def test_views_casts_and_other_frameworks(tmp_path):
    base = torch.randn(6, 5, 4)
    tree = {"permuted": base.permute(2, 0, 1), "gaps": base[::2, 1], "expanded": base[0, 0].expand(3, 4)}
    tree |= {"scalar": base[0, 0, 0], "empty": base[:0], "conj": torch.randn(2, 3, dtype=torch.complex64).T.conj()}
    assert_equal(saved(tree, tmp_path / "a.pt"), tree)
    cast = {name: each.bfloat16() if each.is_floating_point() else each for name, each in tree.items()}
    assert_equal(saved(tree, tmp_path / "a.pt", dtype="bfloat16"), cast)
    arrays = [
        base.numpy()[::-1],
        base.numpy().astype(">f4").T,
        at.tensor_copy(base, "sim:0", framework="tensor").result(),
    ]
    assert_equal(saved(arrays, tmp_path / "a.pt"), [base.flip(0), base.permute(2, 1, 0), base])


class Unseekable:
    def __init__(self):
        self.data = bytearray()

    def write(self, data):
        self.data += data
        return len(data)


def test_every_sink_gets_the_same_bytes_across_many_pieces(tmp_path):
    sizes = [9 * MIB + 1, 3, 0, 17 * MIB - 5, *range(1000, 200_000, 7001)]
    tree = [noise(size, size) for size in sizes]
    assert_equal(saved(tree, tmp_path / "a.pt"), list(map(torch.from_numpy, tree)))
    at.save(tree, tmp_path / "cached.pt", format="torch", durable=False).result()
    at.save(tree, seekable := io.BytesIO(), format="torch").result()
    at.save(tree, stream := Unseekable(), format="torch").result()
    copies = [(tmp_path / "cached.pt").read_bytes(), seekable.getvalue(), bytes(stream.data)]
    assert [each == (tmp_path / "a.pt").read_bytes() for each in copies] == [True] * 3


@pytest.mark.parametrize("piece", [1, 3, 7, 16, 100])
@pytest.mark.parametrize("direction", [1, -1])
def test_crcs_wherever_pieces_are_cut_and_in_any_order(piece, direction):
    class Memory:
        waits_on_peer, written = False, 0

        async def write(self, offset, views, halt):
            data = b"".join(views)
            file[offset : offset + len(data)] = data
            self.written += len(data)

    def run(coroutine):
        with pytest.raises(StopIteration):
            coroutine.send(None)

    parts = [noise(size, size).tobytes() for size in (20, 0, 1, 33)]
    blank = b"".join(part + b"--\0\0\0\0-" for part in parts)
    file, sink = bytearray(len(blank)), Memory()
    filling = CrcSink(sink, Trailer([0, 27, 34, 42], [20, 0, 1, 33], 2, None, 0))
    for offset in range(0, len(blank), piece)[::direction]:
        run(filling.write(offset, [memoryview(bytearray(blank[offset : offset + piece]))], Future()))
    run(filling.write_held_back(Future()))
    assert file == b"".join(part + b"--" + struct.pack("<I", zlib.crc32(part)) + b"-" for part in parts)
    assert (filling.crcs, sink.written) == (list(map(zlib.crc32, parts)), len(blank))


def test_zip64_sizes_and_offsets(tmp_path, monkeypatch):
    monkeypatch.setattr(zip_writer, "ZIP64_FROM", 2000)
    tree = [torch.randn(size) for size in (5, 1000, 7, 500)]
    assert_equal(saved(tree, tmp_path / "a.pt"), tree)
    assert [len(each.extra) for each in zipfile.ZipFile(tmp_path / "a.pt").infolist()[3:]] == [0, 20, 12, 28]
    assert_equal(at.load(tmp_path / "a.pt", framework="torch").result(), tree)


def test_without_checksums(tmp_path):
    at.save(tree := [torch.randn(9)], tmp_path / "a.pt", format="torch", checksum=False).result()
    assert {each.CRC for each in zipfile.ZipFile(tmp_path / "a.pt").infolist()} == {0}
    assert_equal(torch.load(tmp_path / "a.pt"), tree)
    assert_equal(at.load(tmp_path / "a.pt", framework="torch").result(), tree)


def test_a_cancelled_save_leaves_the_old_file(tmp_path):
    saved("old", tmp_path / "a.pt")
    array = at.tensor_copy(pattern(MIB), "sim:0").result()
    with held_stream():
        (saving := at.save(array, tmp_path / "a.pt", format="torch")).cancel()
    with pytest.raises(at.TransferCancelled):
        saving.result()
    assert ([each.name for each in tmp_path.iterdir()], torch.load(tmp_path / "a.pt")) == (["a.pt"], "old")


@pytest.mark.parametrize(
    ("tree", "options", "message"),
    [
        ({"a": np.zeros(2, DTYPES["float8_e3m4"].numpy)}, {}, "dtype float8_e3m4 of 'a'"),
        ({"a": [2**3000]}, {}, r"'a.0' \(int of 3001 bits"),
        ({"a": np.datetime64("2020")}, {}, r"'a' \(datetime64"),
        ({}, {"metadata": {"a": "b"}}, "no place for metadata"),
    ],
)
def test_what_it_cannot_hold_is_refused_at_the_call(tree, options, message, tmp_path):
    with pytest.raises(at.FormatError, match=message):
        at.save(tree, tmp_path / "a.pt", format="torch", **options)


@pytest.mark.parametrize("name", ["a.pt", "a.pth", "a.ckpt", "A.PT"])
def test_the_names_of_pytorch_choose_its_format(name, tmp_path):
    at.save(tree := {"a": torch.randn(3)}, tmp_path / name).result()
    assert_equal(torch.load(tmp_path / name, weights_only=True), tree)
    at.save(tree, tmp_path / name, format="safetensors").result()
    assert_equal(safetensors.torch.load_file(tmp_path / name), tree)


def test_a_name_whose_format_cannot_be_written_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"\.npz"):
        at.save({"a": np.ones(1)}, tmp_path / "a.NPZ")
    for name in "a.npz", "a.pt", "a.npy":
        with pytest.raises(ValueError, match="another format"):
            at.create(tmp_path / name, {"a": ((1,), "f4")})
    assert not list(tmp_path.iterdir())
    at.save({"a": np.ones(1)}, tmp_path / "a.npz", format="safetensors").result()


def test_convert_keeps_ties_and_dim_orders(tmp_path):
    tied = torch.randn(MIB * 3)
    tree = {"a": tied, "b": tied, "c": torch.randn(8, 64, 64, 96).to(memory_format=torch.channels_last)}
    at.save(tree, tmp_path / "a.safetensors").result()
    for source, dest in ("a.safetensors", "b.pt"), ("b.pt", "c.pt"), ("c.pt", "d.safetensors"):
        assert not main(["convert", str(tmp_path / source), str(tmp_path / dest)])
        back = torch.load(tmp_path / dest) if dest.endswith(".pt") else at.load(tmp_path / dest).result()
        assert_equal(back, tree)
        assert (back["a"].data_ptr(), back["c"].stride()) == (back["b"].data_ptr(), tree["c"].stride())


def test_tied_tensors_share_a_storage(tmp_path):
    weight, seen = torch.randn(100, 100), []
    tree = {"a": weight, "b": weight.detach(), "part": weight[0]}
    back = saved(tree, tmp_path / "a.pt", progress=lambda *now: seen.append(now))
    assert_equal(back, tree)
    assert back["a"].data_ptr() == back["b"].data_ptr()
    assert (tmp_path / "a.pt").stat().st_size < 45_000
    assert seen[-1] == (80_400, 80_400)


@pytest.mark.parametrize("options", [{}, {"format": "torch"}, {"shard_bytes": 20}], ids=str)
def test_ties_once(options, tmp_path):
    weight, other, empty = torch.randn(3, 3), torch.randn(2), torch.zeros(0)
    tree = {"a": weight, "head": {"b": weight.detach(), "t": weight.T}, "list": [weight, other], "e": [empty, empty]}
    at.save(tree, tmp_path / "out", ties="once", **options).result()
    back = at.load(tmp_path / "out", framework="torch").result()
    assert back["list"].pop(0) is None
    assert_equal(back, {"a": weight, "head": {"t": weight.T}, "list": [other], "e": [empty, empty]})


def test_ties_once_for_jax_arrays(tmp_path):
    jnp = pytest.importorskip("jax.numpy")
    a, b = jnp.ones(3) * 2, jnp.ones(3) * 3
    at.save({"a": a, "b": b, "c": a}, tmp_path / "out", ties="once").result()
    assert {name: each[0] for name, each in at.load(tmp_path / "out").result().items()} == {"a": 2, "b": 3}


def test_unknown_ties(tmp_path):
    with pytest.raises(ValueError, match="ties is 'twice'; it must be 'each' or 'once'"):
        at.save({}, tmp_path / "out", ties="twice")
