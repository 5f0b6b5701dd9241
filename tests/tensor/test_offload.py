"""Offloading frees memory, takes its turn among transfers, and loses nothing."""

import errno
import os
import random
import stat
import threading
import weakref
from contextlib import nullcontext

import numpy as np
import pytest

import asynctensor as at
from asynctensor._stores.local.sink import LocalSink
from asynctensor._tensor.offload_file import OffloadFile
from tests.support import MIB, assert_same, eventually, held_stream, noise, pattern
from tests.tensor.making import counting, tensor_on


@pytest.fixture(autouse=True)
def temporary_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    return folder


@pytest.mark.parametrize(
    "array",
    [pattern((700, 2000)), pattern((3, 5)).T, pattern(4, "complex128"), pattern(()), pattern((2, 0))],
    ids=["chunks", "transposed", "complex128", "scalar", "empty"],
)
def test_a_round_trip(place, array, temporary_folder):
    tensor = tensor_on(place, array)
    view = tensor[...]
    tensor.offload().result()
    assert tensor.storage.is_persistent
    assert stat.S_IMODE(os.stat(tensor.storage.file_path).st_mode) == 0o600
    tensor.reload().result()
    assert (tensor.place, tensor.storage.file_path, os.listdir(temporary_folder)) == (at.Place(place), None, [])
    assert_same(view, array)


def test_device_memory_is_free_when_the_offload_is_done(sim):
    tensor = tensor_on("sim:0", noise(2 * MIB))
    view = tensor[5:]
    for _ in range(3):
        tensor.offload().result()
        assert sim.memory_in_use() == 0
        tensor.reload().result()
        assert sim.memory_in_use() == 2 * MIB
    assert_same(view, noise(2 * MIB)[5:])


def test_a_borrowed_array_is_let_go():
    array = counting(5)
    tensor, alive = at.as_tensor(array), weakref.ref(array)
    del array
    tensor.offload().result()
    assert alive() is None
    assert not tensor.storage.is_from_numpy


def test_a_named_file_is_ordinary_and_stays(tmp_path):
    path, tensor = tmp_path / "w.safetensors", at.as_tensor(counting((3, 2)), lod=[[0, 3]])
    tensor.offload(path).result()
    assert tensor.storage.file_path == str(path)
    tensor.reload().result()
    del tensor
    assert at.load(path, framework="tensor").result()["data"].lod == ((0, 3),)
    assert_same(pytest.importorskip("safetensors.numpy").load_file(path)["data"], counting((3, 2)))


def test_a_temporary_file_goes_with_its_tensor(temporary_folder):
    tensor = at.as_tensor(counting(5))
    tensor.offload().result()
    assert len(os.listdir(temporary_folder)) == 1
    del tensor
    eventually(lambda: not os.listdir(temporary_folder))


def test_touching_offloaded_data_is_an_error(tmp_path):
    tensor = at.as_tensor(counting(4))
    view, pending = tensor[1:], tensor.offload(tmp_path / "x")
    uses = [at.Tensor.numpy, np.asarray, np.from_dlpack, at.tensor_copy, lambda t: at.tensor_copy(counting(3), out=t)]
    for use in [*uses, lambda t: at.save(t, tmp_path / "y"), at.empty(3, "float32").share_data]:
        with pytest.raises(ValueError, match=r"offloaded to .*x; reload\(\)"):
            use(view)
    pending.result()
    tensor.offload().result()
    with pytest.raises(ValueError, match="offloaded already"):
        tensor.offload(tmp_path / "z")


def test_equals_reads_offloaded_data_and_leaves_it_there(sim):
    tensor = tensor_on("sim:0", counting(6))
    tensor.offload()
    assert tensor[::2].equals(counting(6)[::2])
    assert not tensor.equals(-counting(6))
    assert (sim.memory_in_use(), tensor.storage.is_persistent) == (0, True)


def flip(position):
    return lambda data: data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


@pytest.mark.parametrize(
    ("damage", "kind"),
    [(flip(5000), at.ChecksumError), (flip(100), at.ChecksumError), (lambda data: data[:-1], at.FormatError)],
    ids=["data", "header", "truncated"],
)
def test_a_damaged_file_fails_the_reload_until_it_is_mended(place, tmp_path, damage, kind):
    path, tensor = tmp_path / "x", tensor_on(place, noise(2000))
    tensor.offload(path).result()
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    with pytest.raises(kind, match=str(path)):
        tensor.reload().result()
    path.write_bytes(whole)
    tensor.reload().result()
    assert_same(tensor, noise(2000))


@pytest.mark.parametrize("is_missing", [False, True])
def test_transfers_queued_behind_a_reload_share_its_fate(place, tmp_path, monkeypatch, is_missing):
    tensor, gate, really_open = tensor_on(place, noise(2000)), threading.Event(), OffloadFile.open
    tensor.offload(tmp_path / "x").result()
    if is_missing:
        (tmp_path / "x").unlink()
    monkeypatch.setattr(OffloadFile, "open", lambda file: gate.wait(60) and really_open(file))
    reload, read = tensor.reload(), at.tensor_copy(tensor[1:], "cpu")
    queued = [reload, read, at.save(tensor, tmp_path / "y"), at.tensor_copy(noise(2000, 1), out=tensor)]
    queued += [at.flatten([tensor]), tensor.offload(), tensor.reload()]
    gate.set()
    for each in queued:
        with pytest.raises(FileNotFoundError) if is_missing else nullcontext():
            each.result()
    if is_missing:
        assert (tensor.storage.file_path, (tmp_path / "y").exists()) == (str(tmp_path / "x"), False)
    else:
        assert_same(read.result(), noise(2000)[1:])
        assert_same(tensor, noise(2000, 1))


def test_a_missing_or_replaced_file_is_an_error(tmp_path):
    path, tensor = tmp_path / "x", at.as_tensor(counting(4))
    tensor.offload(path).result()
    path.unlink()
    with pytest.raises(FileNotFoundError):
        tensor.reload().result()
    at.save({"data": at.as_tensor(-counting(4))}, path).result()
    with pytest.raises(at.ChecksumError, match="replaced"):
        tensor.reload().result()


def test_a_path_in_use_is_refused(tmp_path):
    first, second = at.as_tensor(counting(4)), at.as_tensor(-counting(4))
    first.offload(tmp_path / "x")
    with pytest.raises(ValueError, match="another offloaded tensor"):
        second.offload(tmp_path / "x")
    first.reload().result()
    second.offload(tmp_path / "x").result()
    assert second.equals(-counting(4))


def test_a_failed_offload_loses_nothing(place, tmp_path, temporary_folder, monkeypatch):
    def full(sink):
        raise OSError(errno.ENOSPC, "No space left on device")

    tensor = tensor_on(place, counting(9))
    os.mkfifo(tmp_path / "pipe")
    monkeypatch.setattr(LocalSink, "finish", full)
    for path, message in [
        (None, "No space"),
        (tmp_path / "absent" / "x", "No such"),
        (tmp_path, "folder"),
        (tmp_path / "pipe", "regular file"),
    ]:
        with pytest.raises(OSError, match=message):
            tensor.offload(path).result()
        assert_same(tensor, counting(9))
    assert os.listdir(temporary_folder) == []


def test_cancelling_loses_nothing(sim, temporary_folder):
    tensor = tensor_on("sim:0", counting(9))
    for step, offloaded in ((tensor.offload, False), (tensor.reload, True)):
        with held_stream():
            pending = step()
            pending.cancel()
        with pytest.raises(at.TransferCancelled):
            pending.result()
        assert (tensor.storage.is_persistent, len(os.listdir(temporary_folder))) == (offloaded, offloaded)
        step().result()
    assert_same(tensor, counting(9))


def test_a_reload_onto_a_full_device_can_be_repeated(sim):
    tensor = tensor_on("sim:0", counting(9))
    tensor.offload().result()
    sim.memory = 8
    with pytest.raises(at.DeviceError, match="out of memory"):
        tensor.reload().result()
    sim.memory = None
    tensor.reload().result()
    assert_same(tensor, counting(9))


def test_everything_takes_its_turn_without_a_wait(sim, tmp_path):
    tensor, sim.memory = tensor_on("sim:0", noise(999)), 999
    with held_stream():
        first = at.tensor_copy(tensor, "cpu")
        at.tensor_copy(noise(999, 1), out=tensor)
        tensor.offload(tmp_path / "x")
        tensor.reload()
        last = at.tensor_copy(noise(999, 2), out=tensor)
    last.result()
    assert_same(first.result(), noise(999))
    assert_same(at.load(tmp_path / "x").result()["data"], noise(999, 1))
    assert_same(tensor, noise(999, 2))


@pytest.mark.parametrize("seed", range(3))
def test_random_calls_act_as_if_each_were_awaited(place, seed):
    draw, size = random.Random(seed), 70_000
    tensor, current, offloaded = tensor_on(place, noise(size)), noise(size), False
    reads, others = [], []
    for step in range(1, 60):
        action = draw.choice(["reload", "wait"] if offloaded else ["offload", "offload", "read", "write"])
        if action == "read":
            reads.append((at.tensor_copy(tensor, "cpu"), current))
        elif action == "write":
            others.append(at.tensor_copy(current := noise(size, step), out=tensor))
        elif action == "wait":
            others[-1].result()
        else:
            others.append(getattr(tensor, action)())
            offloaded = not offloaded
    for each in others:
        each.result()
    for read, expected in reads:
        assert_same(read.result(), expected)
    assert tensor.equals(current)


def test_windows_follow_their_buffer(sim):
    first, second = at.flatten(tensor_on("sim:0", [counting(3), -counting(2)])).result()
    with pytest.raises(ValueError, match="offload its base"):
        first.offload()
    first.base.offload().result()
    assert sim.memory_in_use() == 0
    with pytest.raises(ValueError, match="offloaded"):
        at.tensor_copy(second)
    second.reload()
    assert_same(second, -counting(2))
