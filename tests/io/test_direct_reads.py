"""Direct reads land in large host results, and everything around those goes through staging."""

import errno
import fcntl
import gc
import os
import weakref

import numpy as np
import pytest
import safetensors.numpy
import torch

import asynctensor as at
from asynctensor._runtime import cgroups
from asynctensor._stores import syscalls
from benchmarks.measure import evict
from tests.support import KIB, MIB, assert_same, noise, run_python, skip_without_direct_io, ways

TREE = {
    "ragged": noise(4 * MIB + 64, 1),
    "small": noise(3 * 64, 2),
    "across pieces": noise(17 * MIB + 128, 3),
    "medium": noise(300 * KIB, 4),
    "odd": noise(7, 5),
    "misaligned": noise(5 * MIB + 1, 6),
}


@pytest.fixture
def path(tmp_path):
    at.save(TREE, tmp_path / "x", durable=False).result()
    at.configure(direct_io="on")
    return tmp_path / "x"


def traced_load(path, **options):
    skip_without_direct_io(path.parent)
    with at.trace(trace := path.with_name("trace")):
        back = at.load(path, **options).result()
    reads = ways(trace, "read")
    assert any(way.startswith("direct") for way in reads)
    return back, reads


def assert_is_the_tree(back, names=TREE):
    assert sorted(back) == sorted(names)
    for name in names:
        assert_same(back[name], TREE[name])


@pytest.mark.parametrize("framework", ["numpy", "tensor", "jax"])
@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("chunk_bytes", [MIB, None])
def test_large_results_are_filled_in_place(path, framework, verify, chunk_bytes):
    at.configure(chunk_bytes=chunk_bytes)
    back, reads = traced_load(path, framework=framework, verify=verify)
    assert "direct, in place" in reads
    assert_is_the_tree(back)


@pytest.mark.parametrize("verify", [True, False])
def test_some_keys(path, verify):
    assert_is_the_tree(traced_load(path, keys="across*", verify=verify)[0], ["across pieces"])


def test_results_keep_their_alignment_and_only_their_own_memory(path):
    back = at.load(path).result()
    assert all(each.flags.writeable and each.ctypes.data % 16 == 0 for each in back.values())
    kept, dropped = back["ragged"], weakref.ref(back["across pieces"].base)
    del back
    gc.collect()
    assert dropped() is None
    assert_same(kept, TREE["ragged"])


def test_no_byte_beside_out_is_written(path):
    block = np.full(24 * MIB, 0xAB, np.uint8)
    start = -block.ctypes.data % 4096 + 4096 + 64 + 3 * 64  # as far into a page as it is in the file
    target = block[start : start + TREE["across pieces"].nbytes]
    assert "direct, in place" in traced_load(path, out={"across pieces": target}, strict=False)[1]
    assert_same(target, TREE["across pieces"])
    assert (block[:start] == 0xAB).all()
    assert (block[start + target.nbytes :] == 0xAB).all()


@pytest.mark.parametrize("offset", [0, 4 * MIB + 63, 4 * MIB + 300, 12 * MIB])
def test_damage_is_found_in_pages_and_in_edges(path, offset):
    data = bytearray(path.read_bytes())
    data[len(data) - sum(each.nbytes for each in TREE.values()) + offset] ^= 1
    path.write_bytes(data)
    with pytest.raises(at.ChecksumError):
        at.load(path).result()


@pytest.mark.parametrize("code", [errno.EINVAL, errno.EFAULT, None])
def test_a_refused_or_short_read_is_repeated_through_the_cache(path, monkeypatch, code):
    real, refusals = os.preadv, []

    def preadv(descriptor, views, offset):
        if not fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            return real(descriptor, views, offset)
        refusals.append(offset)
        if code:
            raise OSError(code, os.strerror(code))
        return real(descriptor, [views[0][:4096]], offset)

    monkeypatch.setattr(os, "preadv", preadv)
    assert_is_the_tree(traced_load(path)[0])
    assert refusals


def test_another_program_s_file(tmp_path):
    safetensors.numpy.save_file(TREE, tmp_path / "x")
    at.configure(direct_io="on")
    assert_is_the_tree(traced_load(tmp_path / "x")[0])


def test_tensors_that_share_stored_bytes_each_get_them(tmp_path):
    whole = torch.from_numpy(noise(12 * MIB))
    views = {"whole": whole, "back": whole[4 * MIB :], "every other": whole[::2], "front": whole[: 5 * MIB]}
    at.configure(direct_io="on")
    for names in (["whole", "back", "front"], list(views)):
        torch.save({name: views[name] for name in names}, tmp_path / "x.pt")
        back = traced_load(tmp_path / "x.pt")[0]
        for name in names:
            assert_same(back[name], views[name])


def test_forks_during_a_load_lose_no_byte(path):
    code = """
        import os, sys, asynctensor as at
        expected = at.load(sys.argv[1]).result()
        at.configure(direct_io="on", chunk_bytes=1 << 20)
        for _ in range(10):
            loading = at.load(sys.argv[1], verify=False)
            while not loading.done():
                os.waitpid(os.fork() or os._exit(0), 0)
            assert all((loading.result()[name] == each).all() for name, each in expected.items())
    """
    done = run_python(code, path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("spare", "fits"), [(1 << 40, True), (40 * MIB, False)])
def test_a_cold_file_goes_through_the_cache_if_that_has_room_beside_the_results(path, monkeypatch, spare, fits):
    skip_without_direct_io(path.parent)
    at.configure(direct_io="auto")
    monkeypatch.setattr(cgroups, "spare_on_host", lambda: spare)
    fetched, fill = [], syscalls.fill_cache
    monkeypatch.setattr(syscalls, "fill_cache", lambda *args: (fetched.append(args[2]), fill(*args)))
    evict(path)
    with open(path, "rb") as file:
        if all(syscalls.cached_samples(file.fileno(), path.stat().st_size, 4)):
            pytest.skip("this filesystem keeps its files in memory")
    with at.trace(trace := path.with_name("trace")):
        assert_is_the_tree(at.load(path).result())
    assert any(way.startswith("direct") for way in ways(trace, "read")) != fits
    assert (sum(fetched) > 16 * MIB) == fits


def test_fetching_past_the_end_of_a_file_is_harmless(path):
    with open(path, "rb") as file:
        syscalls.fill_cache(file.fileno(), path.stat().st_size - 10, 8 * MIB)
        assert len(file.read()) == path.stat().st_size
