"""The parts of the CUDA path that need no GPU."""

import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import asynctensor as at
from asynctensor._devices import pinned
from asynctensor._devices.cuda import on_device
from asynctensor._devices.memory import array_at
from tests.support import MIB, noise


class Pinning(at.SimBackend):
    def pin(self, device, address, nbytes):
        pass


@pytest.mark.parametrize("can_populate", [True, False])
def test_pinning_staging_memory_keeps_what_other_transfers_have_in_it(monkeypatch, can_populate):
    if not can_populate:
        monkeypatch.setattr(pinned, "populate", lambda *_: False)
    block, values = pinned.HostBlock(MIB, internal=True), noise(MIB)
    contents = array_at(block.address, (MIB,), None, values.dtype)
    contents[:] = values
    block.pin(Pinning(), 0)
    assert block.is_pinned
    assert np.array_equal(contents, values)


@pytest.fixture
def selected(monkeypatch):
    """Every device that was selected, after the 0 that a thread begins with."""
    devices = [0]
    runtime = SimpleNamespace(getDevice=lambda: devices[-1], setDevice=devices.append)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=SimpleNamespace(runtime=runtime)))
    monkeypatch.setattr(on_device, "_started", set())
    return devices


def visit_gpu_1():
    with on_device(1):
        pass


def test_a_thread_of_ours_does_not_start_a_gpu_by_going_back_to_it(selected):
    thread = threading.Thread(target=visit_gpu_1, name="asynctensor-lane")
    thread.start()
    thread.join()
    assert selected == [0, 1]


def test_a_users_code_keeps_its_device_on_any_thread(selected):
    visit_gpu_1()
    at.get_context("cpu").submit(visit_gpu_1).result(60)
    assert selected == [0, 1, 0, 1, 0]
