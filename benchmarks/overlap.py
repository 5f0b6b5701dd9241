"""How much of its copying `offload_activations` hides: `python -m benchmarks.overlap [--small]`.

Each layer sleeps on the device, and the link is slowed until an activation takes as long to cross it. So this shows
overlap, and not a GPU's speed. It runs on the CUDA stand-in too, with the Python of `.venv-cuda`.
"""

import argparse
import ctypes
from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch

from asynctensor._devices.cuda.streams import stream_handle
from asynctensor._engine.transport.batch import Batch
from asynctensor.integrations.torch import offload_activations
from benchmarks.measure import MIB, Report, in_turns

ACTIVATION_BYTES = 2 * MIB
LAYER_SECONDS = 0.02  # in each pass


def sleep_on(stream, seconds):
    libc, driver = ctypes.CDLL(None), ctypes.CDLL("libcuda.so.1")
    launch = getattr(driver, "cuLaunchHostFunc", None) or libc.cudaLaunchHostFunc  # the stand-in has only the second
    if launch(ctypes.c_void_p(stream_handle(stream)), libc.usleep, ctypes.c_void_p(int(seconds * 1e6))):
        raise RuntimeError("the stream took no host function")


def cross_the_link(stream, nbytes):
    sleep_on(stream, LAYER_SECONDS * nbytes / ACTIVATION_BYTES)


def queue_slowly(batch, queue=Batch.queue):
    cross_the_link(batch._stream, batch._nbytes)
    queue(batch)


class SlowSaveOnCpu(torch.autograd.graph.save_on_cpu):
    def __init__(self):
        super().__init__(pin_memory=True)
        self.pack_hook = partial(self.slowly, self.pack_hook)
        self.unpack_hook = partial(self.slowly, self.unpack_hook)

    @staticmethod
    def slowly(hook, value):
        cross_the_link(torch.cuda.current_stream(), ACTIVATION_BYTES)
        return hook(value)


class Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, number):
        ctx.save_for_backward(torch.full((ACTIVATION_BYTES // 4,), number, device=x.device))
        sleep_on(torch.cuda.current_stream(), LAYER_SECONDS)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        (saved,) = ctx.saved_tensors
        sleep_on(torch.cuda.current_stream(), LAYER_SECONDS)
        return gradient + saved[-1], None


def step(offloading, layers):
    x = result = torch.zeros((), device="cuda", requires_grad=True)
    with offloading():
        for number in range(layers):
            result = Layer.apply(result, float(number))
    result.backward()
    if x.grad.item() != 1 + sum(range(layers)):
        raise AssertionError("the gradient is wrong")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="check quickly that all runs, and show no figures")
    report = Report(small=parser.parse_args().small)
    ways = {
        "computing alone": nullcontext,
        "offload_activations": partial(offload_activations, in_flight_bytes=4 * ACTIVATION_BYTES),
        "save_on_cpu": SlowSaveOnCpu,
    }
    contenders = {name: partial(step, way, 6 if report.small else 32) for name, way in ways.items()}
    with mock.patch.object(Batch, "queue", queue_slowly):
        contenders["offload_activations"]()  # pins the memory
        times = in_turns(contenders, 1 if report.small else 3)
    ratios = {name: timing.median / times["computing alone"].median for name, timing in times.items()}
    for name, timing in times.items():
        report.row(name, f"{ratios[name]:.2f} x, {timing}")
    report.target("a step over the computing alone", ratios["offload_activations"], at_most=1.2, unit=" x")


if __name__ == "__main__":
    main()
