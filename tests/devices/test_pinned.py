"""Pinned memory is read, written and used again in the order of the caller's streams."""

import sys
import threading
import time

import numpy as np
import pytest

import asynctensor as at
from asynctensor._devices.channels import current_streams
from asynctensor._devices.registry import backend_of
from asynctensor._interop.frameworks import torch as torch_arrays
from tests.devices.holding import held
from tests.support import KIB, MIB, assert_same, eventually, noise, run_python

on_cuda = pytest.mark.gpu(torch=True)


def address(array):
    return at.as_tensor(array)._region().address


def queue_copy(device, dst, src, direction):
    """As `copy_(..., non_blocking=True)` does."""
    place = at.Place(device)
    backend_of(place).copy(place.index, current_streams(place)[0], address(dst), address(src), src.nbytes, direction)
    if type(dst).__module__ == "torch":
        sys.modules["torch"].autograd.graph.increment_version(dst)


def put(values, place, framework=None):
    return at.tensor_copy(values, place, framework=framework).result(60)


@pytest.mark.parametrize(("nbytes", "framework"), [(4 * MIB, "numpy"), (4 * MIB, "torch"), (4 * KIB, "torch")])
@pytest.mark.parametrize("verb", ["save", "copy", "upload", "checkpoint"])
def test_a_source_is_read_after_the_queued_copy_that_fills_it(device, nbytes, framework, verb, tmp_path):
    if framework == "torch":
        pytest.importorskip("torch")
    values = noise(nbytes)
    there, here = put(values, device), put(np.zeros_like(values), "pinned", framework)
    with at.Checkpointer(tmp_path / "steps") as checkpoints, held(device):
        queue_copy(device, here, there, "download")
        transfer = {
            "save": lambda: at.save(here, tmp_path / "x"),
            "copy": lambda: at.tensor_copy(here, "cpu"),
            "upload": lambda: at.tensor_copy(here, device),
            "checkpoint": lambda: checkpoints.save(0, here),
        }[verb]()
        time.sleep(0.05)
    result = transfer.result(60)
    if verb in ("save", "checkpoint"):
        result = at.load(tmp_path / "x" if verb == "save" else checkpoints.path(0)).result(60)
    assert_same(result, values)


@pytest.mark.parametrize("nbytes", [4 * KIB, 4 * MIB])
@pytest.mark.parametrize("verb", ["load", "copy"])
def test_out_is_written_after_the_queued_copy_that_reads_it(device, nbytes, verb, tmp_path):
    old, new = noise(nbytes), noise(nbytes, seed=1)
    there, here = put(np.zeros_like(old), device), put(old, "pinned")
    at.save(new, tmp_path / "x").result(60)
    with held(device):
        queue_copy(device, there, here, "upload")
        filling = at.load(tmp_path / "x", out=here) if verb == "load" else at.tensor_copy(new, out=here)
        time.sleep(0.05)
    assert_same(filling.result(60), new)
    assert_same(there, old)


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_the_host_may_refill_a_small_source_while_the_stream_is_busy(device, framework):
    if framework == "torch":
        pytest.importorskip("torch")
    here = put(np.zeros(KIB, "float32"), "pinned", framework)
    put(here, device)
    copies = []
    with held(device):
        for value in range(1, 4):
            here[:] = value
            copies.append(at.tensor_copy(here, device))
        here[:] = 0
    for value, copy in enumerate(copies, 1):
        assert_same(copy.result(60), np.full(KIB, value, "float32"))


def test_a_counted_write_to_a_large_source_fails_its_upload_while_the_stream_is_busy(device):
    pytest.importorskip("torch")
    here = put(np.zeros(MIB, "float32"), "pinned", "torch")
    with held(device):
        uploading = at.tensor_copy(here, device)
        eventually(uploading._job.handover.done)
        here.fill_(2)
    with pytest.raises(at.SourceChanged):
        uploading.result(60)


def test_a_fused_step_waits_for_a_small_source_and_an_unclear_change_to_a_view_fails(device):
    torch = pytest.importorskip("torch")
    parameter = torch.nn.Parameter(put(np.zeros(KIB, "float32"), "pinned", "torch"))
    parameter.grad, there = torch.ones(KIB), put(np.ones(KIB, "float32"), device)
    ring = put(np.zeros((2, KIB), "float32"), "pinned", "torch")
    step = threading.Thread(target=torch.optim.SGD([parameter], lr=1.0, fused=True).step)
    with held(device):
        queue_copy(device, ring[0], there, "download")
        copies = [at.tensor_copy(each, "cpu") for each in (parameter, ring[0])]
        ring[1].fill_(1)
        step.start()
        step.join(0.1)
    step.join()
    assert not copies[0].result(60).any()
    with pytest.raises(at.SourceChanged, match="a view of pinned memory"):
        copies[1].result(60)


@pytest.mark.asyncio
async def test_a_large_upload_is_queued_without_waiting_for_the_stream(device):
    values = noise(4 * MIB)
    here = put(values, "pinned")
    with held(device):
        uploading = at.tensor_copy(here, device)
        there = await uploading.on_stream()
        assert not uploading.done()
    assert_same(there, values)


@on_cuda
@pytest.mark.parametrize(
    ("framework", "side_stream", "is_bulk"),
    [("torch", False, False), ("torch", True, False), ("torch", True, True), ("numpy", False, False)],
)
def test_a_dropped_result_is_not_used_again_under_a_queued_copy(framework, side_stream, is_bulk, monkeypatch):
    import torch

    if is_bulk:
        monkeypatch.setattr(torch_arrays, "_MOST_PINNED_BY_TORCH", 0)
    stream, arrived = torch.cuda.Stream() if side_stream else torch.cuda.current_stream(), []
    torch.zeros(1, device="cuda:0")
    for value in range(20):
        batch = torch.as_tensor(put(np.full(4096, value), "pinned", framework))
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10_000_000)
            arrived.append(batch.to("cuda:0", non_blocking=True))
        del batch
    torch.cuda.synchronize()
    assert [each.unique().tolist() for each in arrived] == [[value] for value in range(20)]


def test_the_cache_gives_up_the_sizes_that_are_no_longer_used():
    """In a process of its own, whose pool no other test's memory goes back to."""
    ran = run_python("""
        import asynctensor as at
        from asynctensor._devices import pinned

        class Pinning(at.SimBackend):
            def pin(self, device, address, nbytes):
                print(nbytes >> 10)

        backend, pinned._CACHE_BYTES = Pinning(), 4 << 20
        [pinned.PinnedMemory(1 << 20, backend) for _ in range(4)]
        for _ in range(10):
            pinned.PinnedMemory(1 << 19, backend)
        [pinned.PinnedMemory(1 << 20, backend) for _ in range(3)]
    """)
    assert ran.stdout.split() == ["1024"] * 4 + ["512"], ran.stderr
