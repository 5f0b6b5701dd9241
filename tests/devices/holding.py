"""Ways to keep a stream busy until the test lets it go. Each returns the function that does."""

import ctypes
import threading
from contextlib import contextmanager

import asynctensor as at
from asynctensor._devices.channels import current_streams
from asynctensor._devices.cuda.streams import stream_handle

_gates = []  # a stream may still read one after its test has ended


def hold_sim(stream):
    gate = threading.Event()
    stream.launch(gate.wait)
    return gate.set


def hold_lab(stream):
    import torch

    _gates.append(gate := torch.zeros(1, dtype=torch.uint8))
    with stream:
        torch.ops.lab.hold(stream.device, gate)
    return lambda: gate.fill_(1)


def hold_cuda(stream):
    """The stream calls `sem_wait`, which needs neither a kernel nor the GIL."""
    libc, driver = ctypes.CDLL(None), ctypes.CDLL("libcuda.so.1")
    _gates.append(gate := (ctypes.c_int64 * 8)())
    libc.sem_init(gate, 0, 0)
    launch = getattr(driver, "cuLaunchHostFunc", None) or libc.cudaLaunchHostFunc  # the stand-in has only the second
    assert launch(ctypes.c_void_p(stream_handle(stream)), libc.sem_wait, gate) == 0
    return lambda: libc.sem_post(gate)


@contextmanager
def held(place, stream=None):
    """Keep a stream of any test device busy for a block. The default is the current one."""
    place = at.Place(place)
    hold = {"sim": hold_sim, "lab": hold_lab, "cuda": hold_cuda}[place.kind]
    release = hold(current_streams(place)[0] if stream is None else stream)
    try:
        yield
    finally:
        release()
