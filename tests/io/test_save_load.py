import collections
import enum
import errno
import gc
import gzip
import io
import json
import os
import stat
import tempfile
import threading
import time
import tracemalloc
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

import asynctensor as at
from tests.support import (
    KIB,
    MIB,
    assert_same,
    eventually,
    held_stream,
    noise,
    pattern,
    skip_without_direct_io,
    to_numpy,
    ways,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.safetensors"


def handmade(path, tensors, data_start=None, metadata=None):
    """A foreign file: `tensors` are (name, code, array), back to back in that order."""
    header, offset = {"__metadata__": metadata}, 0
    for name, code, array in tensors:
        header[name] = {"dtype": code, "shape": array.shape, "data_offsets": [offset, offset + array.nbytes]}
        offset += array.nbytes
    text = json.dumps(header).encode().ljust((data_start or 8) - 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + b"".join(array.tobytes() for *_, array in tensors))


def test_a_tree_comes_back_exactly(path, place):
    state = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)).state_dict()
    values = [None, True, 0, -(10**5000), 2**53, 1.0, -0.0, float("inf"), "é\ud800", b"\0\xff", (), [], {}, ((1,),)]
    values += [
        np.float32(1.5),
        np.float64("nan"),
        np.bool_(True),
        np.complex128(1j),
        ml_dtypes.bfloat16(3),
        np.str_("ü"),
    ]
    tree = {"z": values, 3: collections.Counter({5: 2}), "3x": (pattern(3), [pattern(())]), "state": state}
    at.save(tree, path).result()
    back = at.load(path, place).result()
    assert list(back) == list(tree)
    for actual, expected in zip(back["z"], values, strict=True):
        assert type(actual) is type(expected)
        assert actual == expected or repr(actual) == repr(expected)
    assert (repr(back["z"][6]), repr(back[3])) == ("-0.0", "Counter({5: 2})")
    assert (type(back["3x"]), type(back["3x"][1]), type(back["state"])) == (tuple, list, collections.OrderedDict)
    assert back["state"]._metadata == state._metadata
    assert list(back["state"]) == list(state)
    for name, tensor in state.items():
        assert_same(back["state"][name], tensor)


@pytest.mark.parametrize("tree", [{}, [], None, 5, {"a": {}}, "text"])
def test_trees_without_arrays(path, tree):
    at.save(tree, path).result()
    assert at.load(path).result() == tree
    assert safetensors.torch.load_file(path) == {}


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)])
@pytest.mark.parametrize("position", [0, 1, 2, None])
def test_scalars_and_empty_arrays(path, place, shape, position):
    tree = [] if position is None else [pattern(5), pattern(3)]
    tree.insert(position or 0, pattern(shape))
    at.save(at.tensor_copy(tree, place).result(), path).result()
    for actual, expected in zip(at.load(path, place).result(), tree, strict=True):
        assert_same(actual, expected)
    assert safetensors.torch.load_file(path)[str(position or 0)].shape == shape


def test_a_flat_dict_keeps_its_order_and_results_own_their_memory(path):
    tree = {"z": pattern(3, "int8"), "a": pattern(5, "float64"), "m": pattern((2, 2), "float16")}
    at.save(tree, path, metadata={"note": "hé"}).result()
    back = at.load(path).result()
    assert list(back) == list(tree)
    assert all(each.flags.owndata and each.flags.writeable and each.flags.aligned for each in back.values())
    with safetensors.safe_open(path, "np") as theirs, at.open(path) as ours:
        assert (theirs.metadata()["format"], theirs.metadata()["note"], ours.metadata) == ("pt", "hé", {"note": "hé"})
    first = path.read_bytes()
    at.save(tree, path, metadata={"note": "hé"}).result()
    assert path.read_bytes() == first


@pytest.mark.parametrize("chunks", ["tiny", "usual"])
def test_logical_values_in_both_readers(path, request, chunks):
    if chunks == "tiny":
        request.getfixturevalue("tiny_chunks")
    x, z = pattern((90, 70)), torch.randn(50, 40, dtype=torch.complex64)
    tree = {
        "fortran": np.asfortranarray(x),
        "stepped": x[::2, 1::3],
        "reversed": x[::-1, ::-1],
        "broadcast": np.broadcast_to(x[0], (30, 70)),
        "big_endian": x.astype(">f8"),
        "channels_last": torch.randn(4, 5, 16, 17).to(memory_format=torch.channels_last),
        "grad": torch.randn(9, requires_grad=True),
        "conj": z.conj(),
        "neg": z.conj().imag,
        "bfloat16": torch.randn(33, 9).bfloat16().T,
        "fp8": torch.randn(7).to(torch.float8_e4m3fn),
    }
    at.save(tree, path).result()
    ours, theirs = at.load(path, framework="torch").result(), safetensors.torch.load_file(path)
    for name, value in tree.items():
        expected = (
            torch.tensor(value.astype(value.dtype.newbyteorder("=")).copy()) if isinstance(value, np.ndarray) else value
        )
        for actual in (ours[name], theirs[name]):
            assert actual.dtype == expected.dtype
            assert torch.equal(actual.to(torch.complex128), expected.detach().to(torch.complex128))


def test_mapped_tensors_saved_over_their_file(path):
    x = torch.randn(3_000_000)
    safetensors.torch.save_file({"x": x}, path)
    mapped = safetensors.torch.load_file(path)
    at.save(mapped, path).result()
    assert torch.equal(mapped["x"], x)
    assert torch.equal(safetensors.torch.load_file(path)["x"], x)


@pytest.mark.parametrize("past", [1, 2, 8, 4095])
@pytest.mark.parametrize("direct_io", ["on", "off"])
def test_unaligned_data(path, place, past, direct_io, tiny_chunks):
    at.configure(direct_io=direct_io)
    tensors = [
        ("a", "U8", noise(1)),
        ("b", "F32", pattern(3)),
        ("c", "F64", pattern(3000, "f8")),
        ("d", "F16", pattern(9001, "f2")),
    ]
    handmade(path, tensors, 4096 + past)
    for dtype in (None, "float32"):
        back = at.load(path, place, dtype=dtype).result()
        for name, _, array in tensors:
            assert_same(back[name], array.astype(dtype) if dtype and name != "a" else array)
            assert to_numpy(back[name]).flags.aligned


@pytest.mark.parametrize("nbytes", [1, 511, 4095, 4097, 8 * MIB + 716_928])
def test_direct_io_of_any_length(path, place, nbytes):
    skip_without_direct_io(path.parent)
    at.configure(direct_io="on")
    x = noise(nbytes)
    with at.trace(trace := path.with_name("trace")):
        at.save({"x": at.tensor_copy(x, place).result()}, path).result()
        assert_same(at.load(path, place).result()["x"], x)
    assert path.stat().st_size == 4096 + nbytes
    assert_same(safetensors.torch.load_file(path)["x"], x)
    for stage in ("write", "read"):
        assert {way.startswith("direct") for way in ways(trace, stage)} == {True}


def unusable_leaves():
    resized = torch.ones(3)
    resized.untyped_storage().resize_(0)
    return [torch.ones(3, device="meta"), torch.eye(2).to_sparse(), resized, np.array([None]), object(), {object()},
            np.ma.masked_array([1.0]), np.ones(2, "c16"), {(1, 2): 3}]  # fmt: skip


@pytest.mark.parametrize("index", range(9))
def test_unusable_leaves_are_named(path, index):
    with pytest.raises((TypeError, ValueError), match=r"'outer\.leaf'"):
        at.save({"fine": np.ones(3), "outer": {"leaf": unusable_leaves()[index]}}, path)
    assert list(path.parent.iterdir()) == []


def test_subclasses_of_plain_values_are_stored_as_those(path):
    at.save([enum.IntEnum("Level", "low").low, enum.StrEnum("Mode", "fast").fast, torch.Size([2])], path).result()
    assert repr(at.load(path).result()) == "[1, 'fast', (2,)]"


@pytest.mark.parametrize(("call", "after"), [("pwritev", 2), ("fsync", 0), ("replace", 0)])
def test_a_full_disk(path, place, monkeypatch, call, after):
    at.save(pattern(3), path).result()
    at.configure(chunk_bytes=MIB)
    real, calls = getattr(os, call), iter(range(10**6))

    def failing(*arguments):
        if next(calls) == after:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*arguments)

    monkeypatch.setattr(os, call, failing)
    with pytest.raises(OSError, match=path.name) as caught:
        at.save(at.tensor_copy(noise(20 * MIB), place).result(), path).result()
    assert caught.value.errno == errno.ENOSPC
    assert list(path.parent.iterdir()) == [path]
    assert_same(at.load(path).result(), pattern(3))


def test_a_device_node_is_written_to_and_not_replaced():
    with pytest.raises(OSError) as caught:
        at.save(pattern(3), "/dev/full").result()
    assert caught.value.errno == errno.ENOSPC
    assert stat.S_ISCHR(os.stat("/dev/full").st_mode)


def test_tied_and_overlapping_names(path):
    w = torch.randn(4, 6)
    tree = {"a": w, "b": w, "half": w[:2], "t": w.T}
    at.save(tree, path).result()
    for back in (at.load(path, framework="saved").result(), safetensors.torch.load_file(path)):
        assert all(torch.equal(back[name], tree[name]) for name in tree)


def test_calls_that_move_12_bytes(path, monkeypatch):
    for call in ("preadv", "pwritev"):
        real = getattr(os, call)
        monkeypatch.setattr(os, call, lambda fd, views, at, real=real: real(fd, [views[0][:12]], at))
    tree = [pattern(1000), pattern(7, "int8")]
    for direct_io in ("off", "on"):
        at.configure(direct_io=direct_io)
        at.save(tree, path).result()
        for actual, expected in zip(at.load(path).result(), tree, strict=True):
            assert_same(actual, expected)


def test_a_tensor_beyond_4_gib(path):
    x = np.zeros(2**32 + 1, np.uint8)
    marks = [0, 2**31 - 1, 2**31, 2**32 - 1, 2**32]
    x[marks] = [1, 2, 3, 4, 5]
    try:
        at.save(x, path, durable=False).result()
        del x
        back = at.load(path).result()
    finally:
        path.unlink(missing_ok=True)
    assert (back.shape, back[marks].tolist(), np.count_nonzero(back)) == ((2**32 + 1,), [1, 2, 3, 4, 5], 5)


@pytest.mark.parametrize(
    ("tree", "error"),
    [
        ({"__metadata__": np.ones(1)}, at.FormatError),
        ({"a.b": np.ones(1), "a": {"b": np.ones(1)}}, ValueError),
        ({1: np.ones(1), "1": np.ones(1)}, ValueError),
        ({"\ud800": np.ones(1)}, at.FormatError),
        ("header", at.LimitError),
        ("cycle", at.LimitError),
    ],
)
def test_refused_before_anything_is_written(path, tree, error):
    if tree == "cycle":
        tree = []
        tree.append(tree)
    with pytest.raises(error):
        at.save({"text": "x" * 100_000_001} if tree == "header" else tree, path).result()
    assert list(path.parent.iterdir()) == []


def claim(shape, nbytes):
    text = json.dumps({"x": {"dtype": "F32", "shape": shape, "data_offsets": [0, nbytes]}}).encode()
    return len(text).to_bytes(8, "little") + text + bytes(4)


@pytest.mark.parametrize(("nbytes", "message"), [(4, "needs 4000000 bytes"), (4_000_000, "may be truncated")])
def test_a_shape_larger_than_its_bytes_allocates_nothing(sim, path, nbytes, message):
    at.register_backend(at.SimBackend(memory=1))
    path.write_bytes(claim([1000, 1000], nbytes))
    with pytest.raises(at.FormatError, match=f"'x'.*{message}"):
        at.load(path, "sim:0").result()


@pytest.mark.parametrize("direct_io", ["on", "off"])
@pytest.mark.parametrize("when", ["before", "after the header", "between two reads"])
def test_a_truncated_file(path, place, when, direct_io, monkeypatch):
    at.save({"x": noise(20 * MIB)}, path).result()
    at.configure(direct_io=direct_io, chunk_bytes=MIB, lanes=1)
    real = os.preadv

    def cut(now):
        if when == now:
            os.truncate(path, 9 * MIB + 5)

    def preadv(*arguments):
        if (count := real(*arguments)) >= MIB // 2:
            cut("between two reads")
        return count

    monkeypatch.setattr(os, "preadv", preadv)
    cut("before")
    with pytest.raises(at.FormatError) as caught:
        at.load(path, place, rename=lambda name: cut("after the header") or name).result()
    assert ("truncated" if when == "before" else "cut short") in str(caught.value).replace(str(path), "")


def test_a_foreign_file_that_is_overwritten_during_the_load(path):
    handmade(path, [("x", "U8", noise(100))])
    os.utime(path, (0, 0))
    with pytest.raises(at.FormatError, match="was changed"):
        at.load(path, rename=lambda name: handmade(path, [("x", "U8", noise(100, 1))]) or name).result()


@pytest.mark.parametrize("refused_at", ["open", 0, 2])
def test_direct_io_refused(path, monkeypatch, refused_at):
    import fcntl

    skip_without_direct_io(path.parent)
    at.configure(direct_io="on", chunk_bytes=MIB)
    refusals = []

    def refusing(real, is_direct):
        calls = iter(range(10**6))

        def call(*arguments):
            if is_direct(*arguments) and (refused_at == "open" or next(calls) >= refused_at):
                refusals.append(real)
                raise OSError(errno.EINVAL, "Invalid argument")
            return real(*arguments)

        return call

    if refused_at == "open":
        monkeypatch.setattr(os, "open", refusing(os.open, lambda _, flags, *mode: flags & os.O_DIRECT))
    for name in ("preadv", "pwritev"):
        monkeypatch.setattr(
            os, name, refusing(getattr(os, name), lambda fd, *_: fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT)
        )
    x = noise(20 * MIB + 5)
    at.save(x, path).result()
    assert refusals, "the save never tried direct I/O"
    assert_same(safetensors.torch.load_file(path)[""], x)
    refusals.clear()
    assert_same(at.load(path).result(), x)
    assert refusals, "the load never tried direct I/O"


@pytest.mark.parametrize("nameless_files", [True, False])
def test_modes_and_symlinks(path, monkeypatch, nameless_files):
    if not nameless_files:
        monkeypatch.delattr(os, "O_TMPFILE")
    previous = os.umask(0o022)
    try:
        at.save(pattern(1), path).result()
    finally:
        os.umask(previous)
    assert stat.S_IMODE(path.stat().st_mode) == 0o644
    path.chmod(0o640)
    link = path.with_name("link")
    link.symlink_to(path.name)
    at.save(pattern(2), link).result()
    assert (stat.S_IMODE(path.stat().st_mode), link.is_symlink(), len(os.listdir(path.parent))) == (0o640, True, 2)
    assert_same(at.load(path).result(), pattern(2))


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_kept_handles_hold_nothing(tmp_path, monkeypatch):
    real = os.fsync
    failing, outcomes = set(), collections.Counter()

    def fsync(descriptor):
        if failing:
            raise OSError(errno.EIO, "Input/output error")
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)

    def one(index):
        x = noise(2 * MIB)
        failing.clear()
        failing.update([1] if index % 4 == 1 else [])
        transfer = at.save({"x": x}, tmp_path / ("missing/x" if index % 4 == 2 else "x"))
        if index % 4 == 3:
            transfer.cancel()
        try:
            transfer.result()
            outcomes["saved"] += 1
        except (OSError, at.TransferCancelled) as error:
            assert index % 4
            outcomes[getattr(error, "errno", "cancelled")] += 1
        return transfer, weakref.ref(x)

    gc.collect()
    gc.disable()
    try:
        kept = [one(index) for index in range(20)]
        descriptors, threads = len(os.listdir("/proc/self/fd")), threading.active_count()
        resident = resident_bytes()
        outcomes.clear()
        tracemalloc.start()
        kept += [one(index) for index in range(100)]
        eventually(lambda: all(source() is None for _, source in kept))
        assert outcomes.keys() == {"saved", "cancelled", errno.EIO, errno.ENOENT}
        assert tracemalloc.get_traced_memory()[0] < 2 * MIB
        assert resident_bytes() < resident + 32 * MIB  # one kind of outcome that kept its 2 MiB would add 50
        eventually(lambda: len(os.listdir("/proc/self/fd")) <= descriptors)
        assert threading.active_count() < threads + 25  # a pool may grow, but not by one for each outcome of a kind
    finally:
        tracemalloc.stop()
        gc.enable()


def test_a_thousand_saves_at_once_do_not_run_out_of_descriptors(tmp_path):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 200, limits[1]))
    try:
        saves = [at.save(np.full(3, index), tmp_path / str(index), durable=False) for index in range(1000)]
        loads = [at.load(tmp_path / str(index)) for index in range(1000)]
        assert [(save.result(), load.result()[0]) for save, load in zip(saves, loads, strict=True)] == [
            (None, n) for n in range(1000)
        ]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.usefixtures("as_if_large")
def test_a_source_changed_before_its_release_fails_the_save(sim, path):
    at.save(pattern(3), path).result()
    x, there = torch.ones(1000), at.tensor_copy(pattern(9), "sim:0").result()
    with held_stream():
        transfer = at.save({"x": x, "slow": there}, path)
        x += 1
    with pytest.raises(at.AsyncTensorError, match="'x' was changed"):
        transfer.result()
    assert_same(at.load(path).result(), pattern(3))
    transfer = at.save({"x": x}, path)
    transfer.released.result()
    x += 1
    transfer.result()
    assert at.load(path).result()["x"][0] == 2


def test_our_own_ordered_writes_are_not_taken_for_changes(sim, path):
    x, there = torch.zeros(9), at.tensor_copy(pattern(9), "sim:0").result()
    with held_stream():
        at.tensor_copy(there, out=x)
        transfer = at.save(x, path)
        at.tensor_copy(np.ones(9, "f4"), out=x)
    transfer.result()
    assert_same(at.load(path).result(), pattern(9))


def test_a_flipped_bit_names_its_tensor_and_spares_other_blocks(path, place):
    tree = {"first": noise(4 * MIB), "second": noise(4 * MIB, 1)}
    at.save(tree, path).result()
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)
    with pytest.raises(at.ChecksumError, match="of 'second',"):
        at.load(path, place).result()
    assert_same(at.load(path, place, keys="first").result()["first"], tree["first"])
    assert to_numpy(at.load(path, place, verify=False).result()["second"])[-5] == tree["second"][-5] ^ 1


def test_a_file_rewritten_by_another_tool_loads_unverified(path):
    at.save({"model": {"w": pattern(4)}, "step": 3}, path).result()
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    safetensors.torch.save_file({"model.w": torch.ones(9)}, path, metadata)
    back = at.load(path).result()
    assert (back["step"], back["model"]["w"].tolist()) == (3, [1] * 9)
    safetensors.torch.save_file({"other": torch.ones(2)}, path, metadata)
    assert list(at.load(path).result()) == ["other"]
    at.save({"again": pattern(2)}, path, metadata=metadata).result()
    assert list(at.load(path).result()) == ["again"]


def test_dtype_casts_only_floats(path, place):
    tree = {"f": pattern((300, 70)), "i": pattern(5, "int64"), "c": pattern(5, "complex64")}
    expected = tree | {"f": tree["f"].astype(ml_dtypes.bfloat16)}
    at.save(at.tensor_copy(tree, place).result(), path, dtype=torch.bfloat16).result()
    at.save(tree, path.with_name("wide")).result()
    for back in (at.load(path).result(), at.load(path.with_name("wide"), place, dtype="bfloat16").result()):
        for name in tree:
            assert_same(back[name], expected[name])


class TestSelection:
    @pytest.fixture(autouse=True)
    def file(self, path):
        self.tree = {"model": {"a[0]": pattern(2), "b": pattern(3)}, "other": [pattern(4)], "step": 7}
        at.save(self.tree, path).result()

    @pytest.mark.parametrize(
        ("options", "names"),
        [
            ({"keys": "model.*"}, ["model.a[0]", "model.b"]),
            ({"keys": ["model"]}, ["model.a[0]", "model.b"]),
            ({"keys": ["model.a[0]", "step"]}, ["model.a[0]", "step"]),
            ({"keys": []}, []),
            ({"rename": lambda name: name[6:] if name.startswith("model") else None}, ["a[0]", "b"]),
            ({"rename": str.upper, "keys": ["MODEL.B", "other.0"]}, ["MODEL.B", "OTHER.0"]),
        ],
    )
    def test_gives_a_flat_dict(self, path, options, names):
        assert list(at.load(path, **options).result()) == names

    def test_a_key_that_matches_nothing(self, path):
        with pytest.raises(at.MismatchError) as caught:
            at.load(path, keys=["model.b", "nope", "x*"]).result()
        assert caught.value.missing == ["nope", "x*"]

    def test_two_names_renamed_to_one(self, path):
        with pytest.raises(at.MismatchError, match="for both"):
            at.load(path, rename=lambda name: "same").result()

    def test_out_gives_the_sources_tree_wherever_each_array_lives(self, path, device):
        out = {
            "model.b": at.empty(3, "float32", device),
            "model": {"a[0]": torch.zeros(2)},
            "other": [np.zeros(8)[::2]],
        }
        back = at.load(path, out=out, cast=True).result()
        assert (back["step"], back["model"]["b"] is out["model.b"]) == (7, True)
        assert_same(out["model.b"], pattern(3))
        assert_same(out["model"]["a[0]"], pattern(2))
        assert_same(out["other"][0], pattern(4).astype("f8"))

    def test_keys_limit_out_and_strict_skips_only_the_source(self, path):
        out = {"model": {"b": np.zeros(3, "f4"), "new": np.zeros(1)}}
        at.load(path, out=out, keys="model.b").result()
        assert_same(out["model"]["b"], pattern(3))
        with pytest.raises(at.MismatchError) as caught:
            at.load(path, out=out, strict=False).result()
        assert (caught.value.missing, caught.value.unexpected) == (["model.new"], [])
        del out["model"]["new"]
        assert at.load(path, out=out, strict=False).result() == {"model": out["model"], "other": [None], "step": 7}


def test_saved_gives_each_array_its_own_framework(path):
    import jax

    at.save([np.ones(1), torch.ones(1), jax.numpy.ones(1), at.tensor_copy(np.ones(1), "sim:0").result()], path).result()
    kinds = (np.ndarray, torch.Tensor, jax.Array, at.Tensor)
    assert all(map(isinstance, at.load(path, framework="saved").result(), kinds))


class TestFileObjects:
    tree = {"x": pattern((1500, 1000)).T, "y": pattern(3, "int8")}  # noqa: RUF012

    def check(self, source, **options):
        back = at.load(source, **options).result(60)
        for name in back:
            assert_same(back[name], self.tree[name])
        assert back

    def test_the_same_bytes_as_on_disk_from_where_the_file_stands(self, path):
        at.save(self.tree, path).result()
        file = io.BytesIO(b"before")
        file.seek(6)
        at.save(self.tree, file).result()
        assert file.getvalue() == b"before" + path.read_bytes()
        file.seek(6)
        self.check(file)
        self.check(path.read_bytes())

    @pytest.mark.parametrize(("opener", "mode"), [(open, "ab"), (gzip.open, "wb")])
    def test_files_that_only_seem_to_seek(self, path, opener, mode):
        with opener(path, mode, **({"compresslevel": 0} if mode == "wb" else {})) as file:
            at.save(self.tree, file).result()
        with opener(path, "rb") as file:
            self.check(file)

    @pytest.mark.parametrize("keys", [None, "y"])
    def test_pipes(self, keys):
        reading, writing = os.pipe()
        with open(reading, "rb", buffering=0) as source, open(writing, "wb", buffering=0) as sink:
            transfer = at.save(self.tree, sink)
            self.check(source, keys=keys)
            transfer.result(60)

    def test_cancelling_does_not_wait_for_a_stalled_pipe(self):
        reading, writing = os.pipe()
        with open(reading, "rb", buffering=0) as source, open(writing, "wb", buffering=0) as sink:
            transfer = at.save(noise(4 * MIB), sink)
            source.read(KIB)
            transfer.cancel()
            with pytest.raises(at.TransferCancelled):
                transfer.result(60)

    def test_wrong_kinds(self):
        for action in (
            lambda: at.save(1, io.StringIO()),
            lambda: at.load(io.StringIO()),
            lambda: at.load(3),
            lambda: at.save(1, 3),
        ):
            with pytest.raises(TypeError):
                action()


@pytest.mark.parametrize(("base", "value"), [(str, "train"), (int, 7)])
def test_enum_keys_are_saved_as_their_values(path, base, value):
    key = enum.Enum("Key", {"A": value}, type=base).A
    at.save({key: pattern(3), "inner": {key: pattern(2)}}, path).result()
    back = at.load(path).result()
    assert_same(back[value], pattern(3))
    assert_same(back["inner"][value], pattern(2))
    out = at.load(path, out={key: np.zeros_like(pattern(3))}, strict=False).result()
    assert_same(out[value], pattern(3))


def test_a_key_means_the_tensor_where_a_plain_value_has_its_name_too(path):
    at.save({"a.b": 1, "a": {"b": pattern(3)}}, path).result()
    assert_same(at.load(path, keys=["a.b"]).result()["a.b"], pattern(3))


def test_a_file_open_the_wrong_way_raises_at_the_call(path):
    with open(path, "wb") as file, pytest.raises(ValueError, match="not open to read; open it with 'rb'"):
        at.load(file)
    with open(path, "rb") as file, pytest.raises(ValueError, match="not open to write; open it with 'wb'"):
        at.save(pattern(3), file)
    with tempfile.NamedTemporaryFile("w") as file, pytest.raises(TypeError, match="text mode"):
        at.save(pattern(3), file)


@pytest.mark.parametrize("code", [errno.EPERM, errno.EINVAL, errno.ENOTSUP, errno.ENOSYS])
def test_an_owner_that_cannot_be_kept_leaves_the_group_and_the_mode(path, monkeypatch, code):
    groups = []

    def fchown(descriptor, user, group):
        if user != -1:
            raise OSError(code, os.strerror(code))
        groups.append(group)

    path.touch()
    path.chmod(0o660)
    monkeypatch.setattr(os, "fchown", fchown)
    at.save(pattern(3), path).result()
    assert_same(at.load(path).result(), pattern(3))
    assert (groups, stat.S_IMODE(path.stat().st_mode)) == ([path.stat().st_gid], 0o660)


def test_a_buffered_gzip_file_is_written_in_order(path):
    with gzip.open(path, "wb") as packed, io.BufferedWriter(packed) as file:
        at.save(pattern(3), file).result()
    assert_same(at.load(gzip.decompress(path.read_bytes())).result(), pattern(3))


def test_a_file_object_that_was_not_rewound_says_so():
    at.save(pattern(3), file := io.BytesIO()).result()
    with pytest.raises(at.FormatError, match=r"at its end.*seek\(0\)"):
        at.load(file).result()


def test_file_urls(tmp_path):
    at.save(pattern(3), (tmp_path / "a b#c").as_uri()).result()
    assert_same(at.load(tmp_path / "a b#c").result(), pattern(3))
    for url in ("file://runs/x", f"file://{tmp_path}/a b#c"):
        with pytest.raises(ValueError, match="file:///absolute"):
            at.load(url)


@pytest.mark.parametrize("url", [Path("s3://bucket/m"), str(Path("gs://bucket/m")), Path("file:///m")])
def test_a_url_that_went_through_pathlib_is_refused(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for action in (lambda: at.save(pattern(3), url, shard_bytes=9), lambda: at.load(url), lambda: at.Checkpointer(url)):
        with pytest.raises(ValueError, match="went through pathlib"):
            action()
    with pytest.raises(ValueError, match="went through pathlib"):
        at.as_tensor(pattern(3)).offload(url)
    assert os.listdir() == []


@pytest.mark.parametrize("make", [tempfile.TemporaryFile, tempfile.NamedTemporaryFile])
def test_a_descriptors_path_reaches_the_open_file(tmp_path, make):
    with make(dir=tmp_path) as file:
        (link := tmp_path / "link").symlink_to(name := f"/dev/fd/{file.fileno()}")
        before = set(os.listdir(tmp_path))
        for size, dest in ((5000, name), (3, link)):
            at.save(pattern(size), dest).result()
            assert_same(at.load(os.pread(file.fileno(), MIB, 0)).result(), pattern(size))
            assert_same(at.load(dest).result(), pattern(size))
        with pytest.raises(OSError, match="by its name"):
            at.as_tensor(pattern(3)).offload(name).result()
        with pytest.raises(OSError, match="by its name"), at.create(name, {"x": ((0,), "f4")}):
            pass
        assert set(os.listdir(tmp_path)) == before


class TestFifos:
    @pytest.fixture
    def fifo(self, tmp_path):
        os.mkfifo(tmp_path / "fifo")
        (tmp_path / "other name").hardlink_to(tmp_path / "fifo")  # operations on one path would queue
        return tmp_path / "fifo"

    @pytest.mark.parametrize("first", ["load", "save"])
    def test_either_side_may_come_first(self, fifo, first):
        x = noise(5 * MIB)
        starts = {"load": lambda: at.load(fifo), "save": lambda: at.save(x, fifo.with_name("other name"))}
        transfers = {first: starts.pop(first)()}
        time.sleep(0.1)
        transfers |= {name: start() for name, start in starts.items()}
        assert_same(transfers["load"].result(20), x)
        transfers["save"].result(20)

    @pytest.mark.parametrize("peer", ["absent", "silent", "stalls midway"])
    @pytest.mark.parametrize("verb", ["load", "save"])
    def test_cancelling_ends_the_wait_and_closes_the_fifo(self, fifo, verb, peer):
        before = len(os.listdir("/proc/self/fd"))
        with open(os.devnull if peer == "absent" else fifo, "r+b", buffering=0) as other:
            if (verb, peer) == ("load", "stalls midway"):
                other.write(claim([1000], 4000))
            transfer = at.load(fifo) if verb == "load" else at.save(noise(4 * MIB), fifo)
            if (verb, peer) == ("save", "stalls midway"):
                other.read(KIB)
            time.sleep(0.1)
            assert transfer.cancel()
            with pytest.raises(at.TransferCancelled):
                transfer.result(60)
        eventually(lambda: len(os.listdir("/proc/self/fd")) <= before)

    def test_waiting_leaves_the_threads_for_files_free(self, fifo, path):
        waiting = [at.load(fifo) for _ in range(20)]
        try:
            time.sleep(0.1)
            at.save(pattern(3), path).result(60)
        finally:
            for transfer in waiting:
                transfer.cancel()


@pytest.mark.parametrize(
    ("framework", "where"), [("numpy", "cpu"), ("torch", "cpu"), ("jax", "cpu"), ("tensor", "cpu"), ("numpy", "pinned")]
)
def test_a_pipe_that_claims_more_than_memory_is_named(framework, where):
    reading, writing = os.pipe()
    with open(reading, "rb"), open(writing, "wb", buffering=0) as sink:
        sink.write(claim([2**50], 2**52))
        with pytest.raises(at.LimitError, match=f"/dev/fd/{reading} claims {2**52} bytes"):
            at.load(f"/dev/fd/{reading}", where, framework=framework).result(20)
