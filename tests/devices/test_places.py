import os
import pickle

import numpy as np
import pytest
import torch

import asynctensor as at
from tests.conftest import has_gpu
from tests.devices.holding import hold_sim
from tests.devices.plugins import Minimal
from tests.support import ROOT, assert_same, eventually, pattern, run_python


@pytest.mark.parametrize(
    ("given", "name"),
    [("CPU", "cpu"), ("cpu:0", "cpu"), ("Pinned", "pinned"), ("cuda", "cuda:0"), ("GPU:1", "cuda:1"), ("sim", "sim:0"),
     (torch.device("cuda", 3), "cuda:3"), (torch.device("cpu"), "cpu"), (at.Place("npu", 2), "npu:2")],
)  # fmt: skip
def test_spellings(given, name):
    place = at.Place(given)
    assert (str(place), place, hash(place)) == (name, at.Place(name), hash(name))
    assert pickle.loads(pickle.dumps(place)) == place


@pytest.mark.parametrize("given", ["", "cuda:", "cuda:-1", "cuda:x", "cpu:1", "a b", 0, 1.5, "sim:2", "tpu:0"])
def test_wrong_places_raise_at_the_call(given):
    with pytest.raises(at.PlaceError):
        at.tensor_copy(np.ones(3), given)


def test_cuda_without_a_gpu_says_what_to_install():
    if has_gpu():
        pytest.skip("there is a GPU")
    with pytest.raises(at.PlaceError, match=r"asynctensor\[cuda13\]"):
        at.load(b"", "cuda")


def test_pytorchs_devices_that_cannot_be_served_say_what_to_do():
    with pytest.raises(at.PlaceError, match=r"Apple's 'mps'.*tensor\.cpu\(\)"):
        at.tensor_copy(np.ones(3), torch.device("mps"))
    if not torch.xpu._is_compiled():
        with pytest.raises(at.PlaceError, match="a build of PyTorch for XPU"):
            at.get_context("xpu")


def test_synchronize_takes_a_plug_ins_stream():
    class Plain(Minimal):
        def create_stream(self, device):
            return [self.device.create_stream(device)]

        def record_event(self, device, stream):
            return self.device.record_event(device, stream[0])

    at.register_backend(Plain("plain"))
    stream = at.get_context("plain:1").stream
    release = hold_sim(stream[0])
    waiting = at.synchronize(stream)
    assert not waiting.done()
    release()
    waiting.result(20)


def test_pinned_memory_is_page_aligned_and_known_again():
    x = at.tensor_copy(pattern(5), "pinned").result()
    assert x.ctypes.data % 4096 == 0
    assert at.tensor_copy(x[1:], framework="tensor").result().place == "pinned"


def test_a_registered_backend():
    at.register_backend(Minimal())
    x = pattern((4, 5))
    moved = at.tensor_copy(x, "NPU:1").result()
    assert moved.place == at.Place("npu:1")
    assert_same(moved, x)


@pytest.mark.parametrize("name", ["cpu", "gpu", "a:b", ""])
def test_names_that_a_backend_cannot_have(name):
    with pytest.raises(ValueError, match="cannot be named"):
        at.register_backend(Minimal(name))


def test_a_backend_from_an_entry_point(tmp_path):
    info = tmp_path / "plugin-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[asynctensor.backends]\nnpu = tests.devices.plugins:Minimal\nbad = nowhere:x\n"
    )
    code = """
    import asynctensor as at, numpy
    print(at.tensor_copy(numpy.ones(3), "npu:1").result().place)
    at.get_context("bad")
    """
    done = run_python(code, env={**os.environ, "PYTHONPATH": f"{tmp_path}:{ROOT}"})
    assert done.stdout == "npu:1\n"
    assert "PlaceError: the backend 'bad' (nowhere:x) failed to load" in done.stderr


def test_sim_fills_up_and_frees():
    backend = at.SimBackend("tight", memory=1000)
    at.register_backend(backend)
    held = at.tensor_copy(np.ones(100), "tight:0").result()
    with pytest.raises(at.DeviceError, match="800 bytes were asked for, and 800 of 1000"):
        at.tensor_copy(np.ones(100), "tight:0").result()
    del held
    eventually(lambda: backend.memory_in_use(0) == 0)


def test_sim_refuses_freed_memory():
    backend = at.SimBackend()
    stream = backend.create_stream(0)
    address = backend.allocate(0, 64, stream)[0]
    target = np.zeros(64, np.uint8)
    backend.copy(0, stream, target.ctypes.data, address, 64, "download")
    with pytest.raises(RuntimeError, match="freed"):
        backend.synchronize_event(0, backend.record_event(0, stream))
