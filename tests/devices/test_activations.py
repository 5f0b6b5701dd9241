"""`offload_activations`, on CUDA and on `lab`. Streams are held or delayed, so that a missing wait changes values."""

import gc
import os
import random
import threading
import weakref
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import asynctensor as at
from asynctensor._devices.context import channels_of
from asynctensor.integrations.torch import _activations, offload_activations
from tests.devices.holding import hold_cuda, hold_lab
from tests.support import KIB, MIB, eventually

KIND = "lab" if os.environ.get("TEST_ON_LAB") else "cuda"
DEVICE = f"{KIND}:0"
SIZE = 2 * MIB  # of an activation: more than a call copies by itself

pytestmark = pytest.mark.lab if KIND == "lab" else pytest.mark.gpu(torch=True)
only_cuda = pytest.mark.skipif(KIND != "cuda", reason="lab has no autocast, and counts no memory")


def our_stream():
    return channels_of(at.Place(DEVICE)).channel("snapshot").stream


def delay(stream, seconds):
    release = (hold_lab if KIND == "lab" else hold_cuda)(stream)
    timer = threading.Timer(seconds, release)
    timer.start()
    return timer


@contextmanager
def never_waited_for(stream):
    """Holds the stream. Autograd's threads cannot be interrupted, so one that waits for it is let go after a while."""
    timer = delay(stream, 60)
    try:
        yield
        assert timer.is_alive()
    finally:
        timer.cancel()
        timer.function()


def current_stream():
    return torch.accelerator.current_stream(0)


departures = []


def at_rest():
    """A transfer stops being counted just before its activation lets go of the device's memory."""
    eventually(lambda: not at.statistics().transfers_in_flight and all(each.done() for each in departures))


def leaf(nbytes=SIZE):
    return torch.linspace(-1, 1, nbytes // 4).to(DEVICE).requires_grad_()


def chain(x, length):
    """Each link saves its result, and nothing else."""
    for _ in range(length):
        x = x.tanh()
    return x


def gradient_of(function, x, offloading=None):
    with offloading or nullcontext():
        loss = function(x).sum()
    at_rest()
    return torch.autograd.grad(loss, x)[0].cpu()


@pytest.fixture(autouse=True, scope="module")
def warm():
    """Streams, kernels and pinned memory are made first, since that may wait for a held stream."""
    leave = _activations._Activation.leave

    def noted(activation):
        nbytes = leave(activation)
        departures.append(activation.left)
        return nbytes

    with mock.patch.object(_activations._Activation, "leave", noted):
        gradient_of(lambda x: chain(x, 8), leaf(), offload_activations())
        yield


@pytest.fixture
def copies(monkeypatch):
    """The sizes of the copies that are started, each way."""
    sizes = {"out": [], "back": []}
    copy = _activations.copy_at_once

    def counted(src, out, **options):
        sizes["back" if src.is_cpu else "out"].append(src.nbytes)
        return copy(src, out, **options)

    monkeypatch.setattr(_activations, "copy_at_once", counted)
    return sizes


class Jitter(torch.autograd.Function):
    """Delays the current stream and ours by random times, in both passes."""

    @staticmethod
    def forward(ctx, x):
        return Jitter.backward(ctx, x).view_as(x)

    @staticmethod
    def backward(ctx, x):
        for stream in (current_stream(), our_stream()):
            delay(stream, random.choice([0, 0.005, 0.03]))
        return x


class Net(torch.nn.Module):
    def __init__(self, way):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(16, 48) for _ in range(4))
        self.way = way
        self.side = torch.Stream(DEVICE)

    def block(self, layer, x):
        a, b, c = layer(Jitter.apply(x)).chunk(3, dim=1)
        return (a * b + c.t().sin().t()).tanh()

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            if self.way in ("recomputed", "reentrant"):
                x = checkpoint(self.block, layer, x, use_reentrant=self.way == "reentrant", preserve_rng_state=False)
            elif self.way == "side stream" and index % 2:
                self.side.wait_stream(current_stream())
                with self.side:
                    x = self.block(layer, x)
                current_stream().wait_stream(self.side)
            else:
                x = self.block(layer, x)
        return x.float().square().sum()


def gradients(way, offloading):
    net = Net(way).to(DEVICE)
    x = torch.randn(8192, 16).to(DEVICE).requires_grad_()
    autocast = torch.autocast(KIND, torch.bfloat16) if way == "autocast" else nullcontext()
    with offloading, autocast:
        if way == "abandoned":
            net(x + 1)
        loss = net(x)
    if way == "retained":
        loss.backward(retain_graph=True)
    if way == "second order":
        loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    loss.backward()
    return [each.grad.cpu() for each in (x, *net.parameters())]


WAYS = ["plain", "recomputed", "reentrant", "side stream", "retained", "abandoned", "second order"]


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
@pytest.mark.parametrize("way", [*WAYS, pytest.param("autocast", marks=only_cuda)])
def test_gradients_are_equal_bit_for_bit(way, copies):
    offloaded = gradients(way, offload_activations(in_flight_bytes=MIB, min_bytes=64 * KIB))
    assert all(map(torch.equal, offloaded, gradients(way, nullcontext())))
    assert copies["out"] and copies["back"]


def test_what_stays(copies):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.rand(512, 512))
            self.register_buffer("mask", torch.rand(512, 512))

        def forward(self, x):
            terms = [self.weight, self.weight.t(), self.weight.detach(), self.mask, self.mask.t()]
            return sum(x * each for each in terms) + x[:8].exp().sum()

    model = Model().to(DEVICE)
    x = torch.nn.Parameter(torch.rand(512, 512).to(DEVICE))
    assert torch.equal(gradient_of(model, x, offload_activations()), gradient_of(model, x))
    gradient_of(torch.exp, torch.rand(SIZE, requires_grad=True), offload_activations())  # on the host
    assert copies == {"out": [], "back": []}


@only_cuda
def test_the_casts_of_weights_stay(copies):
    layer = torch.nn.Linear(256, 256, device=DEVICE)
    with offload_activations(min_bytes=64 * KIB), torch.autocast(KIND, torch.bfloat16):
        layer(torch.ones(1, 256, device=DEVICE, requires_grad=True))
    assert copies["out"] == []


def test_a_tensor_and_its_views_move_once(copies):
    def function(x):
        y = x.tanh().view(-1, 4)
        return (y * y).sum() + (y.t() * y.t()).sum() + (y[:, :2] * y[:, 2:]).sum()

    assert torch.equal(gradient_of(function, leaf(), offload_activations()), gradient_of(function, leaf()))
    assert copies == {"out": [SIZE], "back": [SIZE]}


def test_a_slice_moves_without_the_rest(copies):
    data = leaf(4 * SIZE).detach()

    def function(x):
        return x * data[1001 : 1001 + len(x)]

    assert torch.equal(gradient_of(function, leaf(), offload_activations()), gradient_of(function, leaf()))
    assert SIZE <= copies["out"][0] < SIZE + KIB


def test_an_input_that_is_refilled_for_the_next_step_moves_again():
    batch, following = numbered(2)
    weight = torch.nn.Parameter(following.clone())
    losses = []
    with offload_activations():
        for _ in range(2):
            losses.append(((weight * batch) * weight.detach()).sum())
            at_rest()
            (gradient,) = torch.autograd.grad(losses[-1], weight, retain_graph=True)
            batch.data.copy_(following)
    assert numbers_in([gradient]) == [1]


def test_parts_with_counters_of_their_own_are_not_taken_for_each_other():
    def function(x):
        first, second = (x * 1).view(-1, 2).unsafe_chunk(2, dim=1)  # as the cell of an LSTM does
        return first.sigmoid_() * second.tanh_()

    offloading = offload_activations(min_bytes=0)
    assert torch.equal(gradient_of(function, leaf(), offloading), gradient_of(function, leaf()))


@only_cuda
@pytest.mark.parametrize("operator", [torch.rrelu, torch.rrelu_])
@pytest.mark.parametrize("followers", [0, 2])
def test_noise_that_is_saved_before_it_is_drawn(operator, followers, copies):
    def function(x):
        return chain(operator(x * 1, training=True), followers)

    torch.manual_seed(0)
    offloaded = gradient_of(function, leaf(), offload_activations(in_flight_bytes=0))
    torch.manual_seed(0)
    assert torch.equal(offloaded, gradient_of(function, leaf()))
    assert len(copies["back"]) == 2 + followers


def test_one_context_serves_every_step(copies):
    offloading = offload_activations()
    for _ in range(2):
        assert torch.equal(gradient_of(torch.tanh, leaf(), offloading), gradient_of(torch.tanh, leaf()))
    assert copies["back"] == [SIZE, SIZE]


@pytest.mark.parametrize("when", ["while it leaves", "after it has left", "it stays"])
def test_a_change_in_place_raises(when):
    x = leaf(KIB if when == "it stays" else SIZE)
    with offload_activations():
        saved = x.tanh()
        loss = saved.sum()
        if when == "after it has left":
            at_rest()
        saved.detach()[1:].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_change_is_harmless_if_the_old_values_are_not_needed(caplog):
    def function(x):
        y = x * 2
        unused = y.sin()
        return y.add_(1).cos() + unused.detach()

    gc.collect()  # what earlier tests have dropped may log too
    caplog.clear()
    assert torch.equal(gradient_of(function, leaf(), offload_activations()), gradient_of(function, leaf()))
    gc.collect()
    assert not caplog.records


class Saving(torch.autograd.Function):
    """Saves a tensor, and launches nothing. Its backward pass queues a copy of that into `seen`."""

    @staticmethod
    def forward(ctx, x, tensor, seen):
        ctx.save_for_backward(tensor)
        ctx.seen = seen
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        (tensor,) = ctx.saved_tensors
        ctx.seen.append(torch.empty_like(tensor).copy_(tensor, non_blocking=True))
        return gradient, None, None


@contextmanager
def saving(tensors, **options):
    """Gives a function that runs the backward pass, and what that has seen."""
    x = result = leaf(4)
    gradient = torch.ones_like(x)
    seen = []
    with offload_activations(**options):
        for tensor in tensors:
            result = Saving.apply(result, tensor, seen)
    yield lambda **options: torch.autograd.grad(result, x, gradient, **options), seen


def numbered(count):
    return [torch.full((SIZE // 4,), float(index)).to(DEVICE) for index in range(count)]


def numbers_in(seen):
    return [each.cpu().unique().item() for each in seen]


def test_the_way_out_waits_for_the_stream_that_computes(copies):
    tensor, values = numbered(2)
    x = leaf(4)
    side = torch.Stream(DEVICE)
    delay(side, 0.2)
    with offload_activations(), side:
        tensor.copy_(values, non_blocking=True)
        result = Saving.apply(x, tensor, [])
    at_rest()
    assert numbers_in(result.grad_fn.saved_tensors) == [1]
    assert copies["back"] == [SIZE]


@pytest.mark.parametrize("busy", [our_stream, current_stream])
def test_only_the_stream_waits_for_the_way_back(busy):
    at.configure(chunk_bytes=128 * KIB)  # far more chunks than other transfers queue at once
    with saving(numbered(3)) as (backward, seen):
        at_rest()
        with never_waited_for(busy()):
            backward()
            assert len(seen) == 3
            assert not current_stream().record_event().query()
    assert numbers_in(seen) == [2, 1, 0]


def test_what_has_not_left_is_used_where_it_is(copies):
    tensors = numbered(3)
    with never_waited_for(our_stream()), saving(tensors) as (backward, seen):
        backward()
        assert numbers_in(seen) == [2, 1, 0]  # so neither pass has waited for a copy
    assert copies["back"] == []


def test_the_backward_pass_fetches_ahead_while_the_device_computes(copies):
    arrived = []

    class Computing(Saving):
        @staticmethod
        def backward(ctx, gradient):
            result = Saving.backward(ctx, gradient)
            with never_waited_for(current_stream()):
                at_rest()
                arrived.append(len(copies["back"]))
            return result

    x = result = leaf(4)
    with offload_activations(in_flight_bytes=2 * SIZE):
        for tensor in numbered(5):
            result = Computing.apply(result, tensor, [])
    at_rest()
    result.sum().backward()
    assert (arrived, x.grad.item()) == ([3, 4, 5, 5, 5], 1)


@pytest.mark.parametrize("way", ["out", "back"])
def test_memory_is_not_used_again_while_another_stream_reads_it(way):
    side = torch.Stream(DEVICE)
    x = leaf(4)
    (tensor,) = numbered(1)
    with side:
        seen = torch.empty_like(tensor)
    with side if way == "out" else nullcontext(), offload_activations():
        result = Saving.apply(x, tensor, [])
    at_rest()
    if way == "back":
        assert result.grad_fn.saved_tensors  # which fetches it on this stream
        with side:
            (tensor,) = result.grad_fn.saved_tensors
        at_rest()
    delay(side, 0.3)
    with side:
        seen.copy_(tensor, non_blocking=True)
    del tensor, result
    others = [torch.full((SIZE // 4,), 7.0, device=DEVICE) for _ in range(16)]
    side.synchronize()
    assert numbers_in([seen, others[0]]) == [0, 7]


def test_a_graph_that_is_dropped_takes_its_memory_along(monkeypatch):
    memories = []
    copy = _activations.copy_at_once

    def noted(src, out, **options):
        memories.extend(weakref.ref(each.untyped_storage()) for each in (src, out))
        return copy(src, out, **options)

    monkeypatch.setattr(_activations, "copy_at_once", noted)
    gc.disable()
    try:
        with offload_activations():
            loss = chain(leaf(), 3).sum()
            eventually(lambda: [each() is None for each in memories] == [True, False] * 3)
            loss.backward(retain_graph=True)
            del loss
            eventually(lambda: all(each() is None for each in memories))
    finally:
        gc.enable()


def peaks(offloading):
    """Of each pass, with the device far behind the host."""
    x = leaf()
    at_rest()
    gc.collect()  # earlier tests' garbage must not count as the baseline
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    delay(current_stream(), 0.3)
    with offloading:
        loss = chain(x, 16).sum()
    forward = torch.cuda.max_memory_allocated() - before
    at_rest()
    torch.cuda.reset_peak_memory_stats()
    delay(current_stream(), 0.3)
    loss.backward()
    return forward, torch.cuda.max_memory_allocated() - before


@only_cuda
def test_the_peak_is_bounded_however_far_the_host_runs_ahead():
    limit = 2 * SIZE
    forward, backward = peaks(offload_activations(in_flight_bytes=limit))
    blocking_forward, blocking_backward = peaks(torch.autograd.graph.save_on_cpu(pin_memory=True))
    assert forward <= blocking_forward + limit
    assert backward <= blocking_backward + 2 * limit
    assert peaks(nullcontext())[0] >= 16 * SIZE


@only_cuda
def test_a_retained_graph_does_not_keep_what_was_fetched():
    with saving(numbered(8), in_flight_bytes=SIZE) as (backward, seen):
        at_rest()
        before = torch.cuda.memory_allocated()
        backward(retain_graph=True)
        seen.clear()
        eventually(lambda: torch.cuda.memory_allocated() - before <= 2 * SIZE)


def memory_in_use():
    if KIND == "lab":
        return torch.ops.lab.pinned_bytes()
    return torch.cuda.memory_allocated() + torch.cuda.host_memory_stats()["allocated_bytes.current"]


def test_memory_is_flat_over_200_steps():
    x = leaf(16 * KIB)
    readings = []
    with offload_activations(in_flight_bytes=0, min_bytes=0):
        for step in range(200):
            chain(x, 1).sum().backward()
            if step in (20, 199):
                at_rest()
                torch.accelerator.current_stream(0).synchronize()
                gc.collect()
                readings.append(memory_in_use())
    assert readings[1] - readings[0] <= 8 * x.nbytes  # a step may begin while a copy of the last still has its block


@pytest.mark.parametrize("option", ["in_flight_bytes", "min_bytes"])
def test_bad_sizes_are_refused(option):
    with pytest.raises(ValueError, match=option):
        offload_activations(**{option: -1})
    with pytest.raises(TypeError, match=option):
        offload_activations(**{option: 0.5})
