"""PyTorch's tensors on the backend that PyTorch serves: `lab`, or CUDA without CuPy. See `make test-accelerator`."""

import asyncio
import itertools
import json
import os
import random
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import asynctensor as at
from asynctensor._cli import main
from tests.devices.holding import hold_cuda, hold_lab
from tests.support import MIB, ROOT, assert_same, pattern, run_python

KIND = "lab" if os.environ.get("TEST_ON_LAB") else "cuda"
DEVICE, OTHER = f"{KIND}:0", f"{KIND}:1"
DTYPES = [torch.bool, torch.float8_e4m3fn, torch.bfloat16, torch.int64, torch.complex64]

pytestmark = pytest.mark.lab if KIND == "lab" else pytest.mark.gpu(torch=True)
only_lab = pytest.mark.skipif(KIND != "lab", reason="is about lab")
only_cuda = pytest.mark.skipif(KIND != "cuda", reason="is about CUDA")


@contextmanager
def busy_stream():
    """A new current stream, which is held until the block ends."""
    stream = torch.Stream(DEVICE)
    release = (hold_lab if KIND == "lab" else hold_cuda)(stream)
    try:
        with stream:
            yield stream
    finally:
        release()


@pytest.fixture(autouse=True, scope="module")
def warm():
    """Streams and pinned memory are made first, since on a GPU that may wait for a held stream."""
    at.tensor_copy(at.tensor_copy(torch.ones(4 * MIB), DEVICE).result(), "cpu").result()


def test_results_are_pytorch_tensors_by_default(tmp_path):
    at.save({"x": (values := pattern((3, 4)))}, tmp_path / "x").result()
    for made in (at.tensor_copy(values, DEVICE).result(), at.load(tmp_path / "x", DEVICE).result()["x"]):
        assert made.device == torch.device(DEVICE)
        assert_same(made.cpu().numpy(), values)
    with pytest.raises(at.PlaceError, match="cupy arrays cannot live"):
        at.tensor_copy(values, DEVICE, framework="cupy")


@pytest.mark.parametrize("dtype", DTYPES)
def test_views_through_a_file(dtype, tmp_path):
    host = (torch.arange(6 * 50 * 7).reshape(6, 50, 7) % 13).to(dtype)
    views = [lambda x: x, lambda x: x.permute(2, 0, 1), lambda x: x[1:, ::3, 2], lambda x: x[2, 3].expand(4, 7)]
    there = host.to(DEVICE)
    at.save([view(there) for view in views], tmp_path / "a.safetensors").result()
    for view, each in zip(views, at.load(tmp_path / "a.safetensors", OTHER).result(), strict=True):
        assert (each.device, each.dtype) == (torch.device(OTHER), dtype)
        assert torch.equal(each.cpu().to(torch.complex128), view(host).to(torch.complex128))


@pytest.mark.parametrize("is_full", [False, pytest.param(True, marks=only_lab)])
def test_any_strides_on_both_sides(is_full):
    choose, cuts = random.Random(0).choice, [slice(0, 4), slice(1, None, 3), slice(None, None, -3), slice(7, 3, -1)]
    for src_place, dst_place in list(itertools.product(["pinned", DEVICE, OTHER], repeat=2)) * 4:
        data, expected = np.arange(1728, dtype=np.int32).reshape(12, 12, 12), np.zeros((12, 12, 12), np.int32)
        src = at.tensor_copy(data, src_place, framework="tensor").result()
        dst = at.tensor_copy(expected, dst_place, framework="tensor").result()
        a, b = (tuple(choose(cuts) for _ in range(3)) for _ in range(2))
        with full_device(is_full):
            at.tensor_copy(src[a], out=dst[b]).result()
        expected[b] = data[a]
        assert_same(dst, expected)


@contextmanager
def full_device(is_full=True):
    if is_full:
        torch.ops.lab.set_full(True)
    try:
        yield
    finally:
        if is_full:
            torch.ops.lab.set_full(False)


@only_lab
def test_a_full_device_fails_no_checkpoint(tmp_path):
    table, rows = at.MapTensor("int64", "float32", (16,), place=DEVICE), pattern((30, 16))
    table.put(np.arange(30), rows).result()
    weight = (expected := torch.randn(8, 8, 3, 3)).to(DEVICE, memory_format=torch.channels_last)
    with full_device(), at.Checkpointer(tmp_path) as ckpt:
        ckpt.save(0, {"w": weight, "table": table}).result().result()
        restored = ckpt.restore().result()[1]
    assert torch.equal(restored["w"], expected)
    assert_same(restored["table"].get(np.arange(30)).result(), rows)


def test_a_copy_follows_the_callers_stream_and_holds_up_no_other_transfer():
    x, ones = torch.zeros(MIB).to(DEVICE), torch.ones(MIB).to(DEVICE)
    with busy_stream() as stream:
        x.copy_(ones, non_blocking=True)
        waiting = [at.synchronize(stream), *(at.tensor_copy(x, "cpu") for _ in range(6))]
        at.tensor_copy(np.ones(4 * MIB)).result(30)
        assert not any(each.done() for each in waiting)
    assert all(each.result().all() for each in waiting[1:])
    waiting[0].result()


def test_on_stream_orders_a_stream_and_refuses_what_is_none():
    source, x, side = at.tensor_copy(torch.ones(9), "pinned").result(), torch.zeros(9).to(DEVICE), torch.Stream(DEVICE)
    assert source.is_pinned()

    async def hand_over():
        await transfer.on_stream(side)  # not returned, since asyncio.run would print it, and so wait for the device

    with busy_stream():
        transfer = at.tensor_copy(source, out=x)
        asyncio.run(hand_over())
        assert not side.record_event().query()
    with side:
        assert x.cpu().all()
    with pytest.raises(TypeError, match="stream"):
        asyncio.run(transfer.on_stream(DEVICE))


def test_overlapping_views_of_one_storage():
    x = torch.arange(1000).to(DEVICE)
    at.tensor_copy(x[:-1], out=x[1:]).result()
    assert x.cpu().tolist() == [0, *range(999)]


def test_a_place_without_an_index_is_the_current_device():
    with torch.accelerator.device_index(1):
        assert at.tensor_copy(torch.ones(3), KIND).result().device == torch.device(OTHER)


def test_a_tensor_goes_back_to_pytorch_without_a_copy():
    x = torch.arange(12.0).to(DEVICE)
    shared = torch.from_dlpack(at.as_tensor(x)[3::2])
    assert (shared.device, shared.data_ptr(), shared.stride()) == (x.device, x[3:].data_ptr(), (2,))


@only_cuda
def test_other_libraries_memory_is_taken_by_either_protocol():
    x = torch.arange(12.0).to(OTHER)
    described = SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__)
    for taken in (at.as_tensor(described), at.from_dlpack(torch.utils.dlpack.to_dlpack(x))):
        assert taken.place == OTHER
        assert_same(taken, x)
    described.__cuda_array_interface__["data"] = (torch.ones(12).data_ptr(), False)
    with pytest.raises(ValueError, match="not a GPU's memory"):
        at.as_tensor(described)


def train(steps, ckpt, resume=False):
    torch.manual_seed(int(resume))  # a resumed run starts from other weights
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)).to(DEVICE)
    optimizer, first = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, foreach=False), 0
    if resume:
        step, state = ckpt.restore(3, place=DEVICE).result()
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first = step + 1
    batches = (pattern((4, 8), seed=step) / 50 for step in range(first, steps))
    for step, batch in enumerate(at.prefetch(batches, DEVICE), first):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        if not resume:
            ckpt.save(step, {"model": model.state_dict(), "optimizer": optimizer.state_dict()}).result()
    return [each.detach().cpu().numpy().tobytes() for each in model.parameters()]


@pytest.mark.parametrize("snapshot", ["device", "host", "none"])
def test_training_resumes_bit_for_bit(snapshot, tmp_path):
    with at.Checkpointer(tmp_path, snapshot=snapshot) as ckpt:
        assert train(7, ckpt) == train(7, ckpt, resume=True)


@only_lab
def test_pinned_memory_stays_within_the_cap_and_a_host_snapshot_is_held_once(tmp_path):
    at.configure(staging_bytes=4 * MIB, chunk_bytes=MIB)
    before, weight = torch.ops.lab.pinned_bytes(), torch.ones(8 * MIB).to(DEVICE)
    with at.Checkpointer(tmp_path, snapshot="host") as ckpt:
        with busy_stream():
            saving = ckpt.save(0, {"w": weight})
        written = saving.result()
        assert 0 < torch.ops.lab.pinned_bytes() - before <= 4 * MIB + 4096  # a page for the source's sample
        weight.zero_()
        written.result()
        assert ckpt.restore().result()[1]["w"].all()


@only_lab
def test_a_weight_in_a_tiled_format_is_refused(monkeypatch):
    """With a model of the one function of torch_npu that tells."""
    plain, tiled = torch.ones(4).to(DEVICE), torch.ones(16, 16).to(DEVICE)
    ascend = SimpleNamespace(get_npu_format=lambda tensor: 29 if tensor is tiled else 2)
    monkeypatch.setitem(sys.modules, "torch_npu", ascend)
    assert at.tensor_copy(plain, "cpu").result().all()
    with pytest.raises(ValueError, match=r"'w'.*FRACTAL_NZ.*npu_format_cast"):
        at.tensor_copy({"w": tiled}, "cpu")


def test_a_forked_child_is_refused_the_device_and_keeps_the_host():
    code = f"""
        import os, torch, asynctensor as at
        {"from tests.accelerator import lab; lab.load()" if KIND == "lab" else ""}
        x = at.tensor_copy(torch.ones(1 << 20), "{DEVICE}").result()
        if not os.fork():
            print(at.tensor_copy(torch.ones(3), "pinned").result(20).tolist())
            for source, place in ((x, "cpu"), (torch.ones(3), "{DEVICE}")):
                try:
                    at.tensor_copy(source, place).result(20)
                except at.PlaceError as error:
                    print(error, flush=True)
            os._exit(0)
        os.wait()
        assert at.tensor_copy(x, "cpu").result().all()
    """
    ran = run_python(code, cwd=ROOT)
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.startswith("[1.0, 1.0, 1.0]")
    assert ran.stdout.count("use the 'spawn' start method") == 2


@only_cuda
def test_a_rocm_build_is_served_by_pytorch_under_dlpacks_number_for_it():
    """Only the choice and the numbers: the runtime under them is still CUDA's."""
    code = """
        import torch, asynctensor as at
        torch.cuda.init()
        torch.version.hip = "7.0"
        assert isinstance(at.get_context("cuda:0").stream, torch.cuda.Stream)
        assert at.empty(4, "int8", "cuda:0").__dlpack_device__() == (10, 0)
    """
    ran = run_python(code, env=os.environ | {"PYTHONPATH": str(ROOT)})  # where CuPy is not hidden
    assert ran.returncode == 0, ran.stderr


def test_doctor_names_the_backend(capsys, tmp_path):
    assert main(["doctor", "--json", str(tmp_path)]) == 0
    found = json.loads(capsys.readouterr().out)["backends"][KIND]
    assert found["works"]
    assert "served by PyTorch" in found["status"]
    assert ("CuPy would add" in found["status"]) == (KIND == "cuda")
