"""`move`, on CUDA and on `lab`, and between the places of the host."""

import gc
import os
import threading
import weakref

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import asynctensor as at
from asynctensor._background.copying import Copying
from asynctensor._runtime.future import Future
from asynctensor.integrations.torch import _move, move
from tests.devices.holding import held
from tests.support import MIB, eventually

KIND = "lab" if os.environ.get("TEST_ON_LAB") else "cuda"
DEVICE = f"{KIND}:0"

on_device = pytest.mark.lab if KIND == "lab" else pytest.mark.gpu(torch=True)
only_cuda = pytest.mark.gpu(torch=True)


class Net(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        self.first = torch.nn.Linear(8, 8, device="cpu").to(device)
        self.last = torch.nn.Linear(8, 8, device="cpu").to(device)
        self.last.weight = self.first.weight
        self.turned = torch.nn.Parameter(self.first.weight.detach().t(), requires_grad=False)
        flat = torch.rand(1000).to(device)
        self.gain = torch.nn.Parameter(flat[300:308])
        self.register_buffer("gapped", flat[304:400:3])
        self.register_buffer("image", torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last).to(device))
        self.register_buffer("wide", torch.arange(4).to(device).expand(3, 4), persistent=False)
        self.register_buffer("nothing", torch.empty(0, 3, device=device))
        self.register_buffer("absent", None)
        self.first.register_buffer("image", self.image)

    def forward(self, x):
        return (self.last(self.first(x).tanh()) * self.gain).square().sum()


def step(net, optimizer):
    optimizer.zero_grad()
    net(torch.ones(2, 8).to(net.gain.device)).backward()
    optimizer.step()


def trained(device=DEVICE, **options):
    net = Net(device)
    optimizer = torch.optim.Adam(net.parameters(), **options)
    step(net, optimizer)
    return net, optimizer


def tensors_of(net, optimizer):
    gradients = [each.grad for each in net.parameters() if each.grad is not None]
    moments = [each for state in optimizer.state.values() for name, each in state.items() if name != "step"]
    return [*net.parameters(), *net.buffers(), *gradients, *moments]


def values_of(tensors):
    return [each.detach().cpu().tolist() for each in tensors]


def storage_of(tensor):
    return tensor.untyped_storage()


@on_device
@pytest.mark.parametrize("away", ["pinned", "cpu", f"{KIND}:1"])
@pytest.mark.asyncio
async def test_there_and_back(away):
    if away.endswith(":1") and torch.accelerator.device_count() < 2:
        pytest.skip("needs two devices")
    net, optimizer = trained()
    parameters = list(net.parameters())
    values = values_of(tensors_of(net, optimizer))
    strides = [each.stride() for each in tensors_of(net, optimizer)]
    for place in (away, DEVICE):
        old = [weakref.ref(storage_of(each)) for each in tensors_of(net, optimizer)]
        assert await move([net, optimizer], place) is None
        tensors = tensors_of(net, optimizer)
        assert {each.device for each in tensors} == {torch.device(place.replace("pinned", "cpu"))}
        assert (values_of(tensors), [each.stride() for each in tensors]) == (values, strides)
        assert all(now is before for now, before in zip(net.parameters(), parameters, strict=True))
        assert storage_of(net.turned) is storage_of(net.last.weight)
        assert storage_of(net.gapped) is storage_of(net.gain)
        assert net.first.image is net.image
        assert net.gain.is_pinned() == (place == "pinned")
        assert all(state["step"].is_cpu for state in optimizer.state.values())
        del tensors
        eventually(lambda old=old: not any(each() is not None for each in old))
    twin, twins_optimizer = trained()
    step(net, optimizer)
    step(twin, twins_optimizer)
    assert values_of(tensors_of(net, optimizer)) == values_of(tensors_of(twin, twins_optimizer))


def test_on_the_host_alone():
    net, optimizer = trained("cpu")
    values = values_of(tensors_of(net, optimizer))
    transfer = move((net, optimizer), "pinned")
    transfer.result()
    assert values_of(tensors_of(net, optimizer)) == values
    assert transfer.progress[0] == transfer.progress[1] > 0
    again = move([net, optimizer], "pinned")
    again.result()
    assert again.progress == (0, 0)


@on_device
def test_parameters_keep_their_hooks_and_attributes():
    net = torch.nn.Linear(2, 2, bias=False).to(DEVICE)
    calls = []
    net.weight.decays = False
    net.weight.register_hook(lambda _: calls.append("gradient"))
    net.weight.register_post_accumulate_grad_hook(lambda _: calls.append("accumulated"))
    move(net, "cpu").result()
    net(torch.ones(2)).sum().backward()
    assert (calls, net.weight.decays, type(net.weight)) == (["gradient", "accumulated"], False, torch.nn.Parameter)


@on_device
def test_a_subclass_moves_its_parts():
    net = torch.nn.Module()
    net.pair = torch.nn.Parameter(TwoTensor(torch.ones(4).to(DEVICE), torch.zeros(4).to(DEVICE)))
    net.pair.grad = net.pair.detach() + 2
    parameter = net.pair
    for place in ("cpu", DEVICE):
        move(net, place).result()
        parts = [parameter.a, parameter.b, parameter.grad.a, parameter.grad.b]
        assert {each.device for each in (parameter, parameter.grad, *parts)} == {torch.device(place)}
        assert values_of(parts) == [[value] * 4 for value in (1, 0, 3, 2)]
        assert net.pair is parameter and isinstance(parameter, torch.nn.Parameter) and parameter.requires_grad


@on_device
def test_gradients_in_one_buffer_move_with_their_parameters(monkeypatch):
    monkeypatch.setattr(_move, "_BATCH_BYTES", 1)
    net = torch.nn.ParameterList(torch.zeros(4).to(DEVICE) for _ in range(3))
    for parameter, gradient in zip(net, torch.arange(12.0).to(DEVICE).chunk(3), strict=True):
        parameter.grad = gradient
    move(net, "cpu").result()
    assert torch.equal(torch.cat([each.grad for each in net]), torch.arange(12.0))
    assert storage_of(net[0].grad) is storage_of(net[2].grad)


@on_device
def test_an_optimizer_moves_without_its_parameters():
    net, optimizer = trained()
    move(optimizer, "pinned").result()
    assert all(state["exp_avg"].is_cpu for state in optimizer.state.values())
    assert not any(each.is_cpu for each in (*net.parameters(), net.gain.grad))


@only_cuda
def test_a_fused_optimizer_gets_its_counters_back():
    net, optimizer = trained(fused=True)
    for place in ("cpu", DEVICE):
        move([net, optimizer], place).result()
        assert {state["step"].device for state in optimizer.state.values()} == {torch.device(place)}
    step(net, optimizer)


@on_device
def test_moves_follow_the_callers_stream_and_each_other():
    net = torch.nn.Linear(1024, 1024, bias=False).to(DEVICE)
    ones = torch.ones(1024, 1024).to(DEVICE)
    with held(DEVICE):
        away = move(net, "pinned")
        back = move(net, DEVICE)
        with pytest.raises(TimeoutError):
            back.result(0.1)
    back.result()
    assert away.done() and not net.weight.is_cpu
    side = torch.Stream(DEVICE)
    with side, held(DEVICE, side):
        net.weight.data.copy_(ones, non_blocking=True)
        transfer = move(net, "pinned")
        with pytest.raises(TimeoutError):
            transfer.result(0.2)
    transfer.result()
    assert net.weight.is_cpu and bool((net.weight == 1).all())


@on_device
def test_it_follows_a_checkpoint_whose_copy_is_deferred(tmp_path, monkeypatch):
    gate = Future()
    copy_deferred = Copying._copy_deferred

    async def late(*arguments):
        await gate
        await copy_deferred(*arguments)

    monkeypatch.setattr(Copying, "_copy_deferred", late)
    net = torch.nn.Linear(1024, 512).to(DEVICE)
    optimizer = torch.optim.SGD(net.parameters(), lr=1)
    before = net.weight.detach().cpu()
    with at.Checkpointer(tmp_path) as checkpointer:
        try:
            saving = checkpointer.save(1, {"net": net.state_dict()}, changed_by=optimizer).result()
            transfer = move([net, optimizer], "pinned")
            with pytest.raises(TimeoutError):
                transfer.result(0.2)
        finally:
            gate.set()
        transfer.result()
        assert saving.released.done()
        net.weight.detach().zero_()
        saving.result()
        assert torch.equal(checkpointer.restore().result()[1]["net"]["weight"], before)


@on_device
def test_it_follows_a_load_into_the_model(tmp_path):
    net = torch.nn.Linear(1024, 512, bias=False).to(DEVICE)
    at.save({"weight": torch.ones(512, 1024)}, tmp_path / "x").result()
    loading = at.load(tmp_path / "x", out=net.state_dict())
    move(net, "cpu").result()
    loading.result()
    assert bool((net.weight == 1).all())


def layers(device):
    return torch.nn.Sequential(*(torch.nn.Linear(1024, 512, bias=False) for _ in range(6))).to(device)


@on_device
@pytest.mark.parametrize("cause", ["failure", "cancellation", "change"])
def test_memory_is_freed_as_it_goes_and_each_tensor_stays_whole(cause, monkeypatch):
    net = layers(DEVICE)
    values = [each.detach().cpu() for each in net.parameters()]
    old = [weakref.ref(storage_of(each)) for each in net.parameters()]
    started = []
    called = threading.Event()

    def copy(sources, place):
        started.append(place)
        if len(started) != 5:
            return at.tensor_copy(sources, place)
        called.wait()
        eventually(lambda: [each() is None for each in old] == [True] * 3 + [False] * 3)
        if cause == "failure":
            raise at.DeviceError("out of memory")
        if cause == "cancellation":
            transfer.cancel()
            return at.tensor_copy(sources, place)
        zeros = torch.zeros(512, 1024).to(DEVICE)
        values[4].zero_()
        with held(DEVICE):
            copying = at.tensor_copy(sources, place)
            net[4].weight.detach().copy_(zeros, non_blocking=True)
        return copying

    monkeypatch.setattr(_move, "_BATCH_BYTES", 2 * MIB)
    monkeypatch.setattr(_move, "tensor_copy", copy)
    transfer = move(net, "pinned")
    called.set()
    errors = {"failure": at.DeviceError, "cancellation": at.TransferCancelled, "change": at.SourceChanged}
    with pytest.raises(errors[cause]):
        transfer.result()
    assert (net[2].weight.is_cpu, net[4].weight.is_cpu) == (True, False)
    assert all(torch.equal(each.cpu(), value) for each, value in zip(net.parameters(), values, strict=True))
    move(net, "pinned").result()
    assert all(map(torch.equal, net.parameters(), values))


@on_device
def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        net = torch.nn.Linear(8, 8, device=DEVICE)
        expected = net(x := torch.ones(2, 8).to(DEVICE)).cpu()
    move(net, "pinned").result()
    move(net, DEVICE).result()
    with torch.inference_mode():
        assert torch.equal(net(x).cpu(), expected)


@only_cuda
@pytest.mark.filterwarnings("ignore:::torch.distributed")
def test_fsdp_moves_its_shards(monkeypatch):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def run(places):
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(8, 7), torch.nn.Linear(7, 3)).to(DEVICE)  # shards with padding
        fully_shard(net, mesh=init_device_mesh("cuda", (2,)))
        optimizer = torch.optim.Adam(net.parameters())
        parameters = list(net.parameters())
        for _ in range(2):
            net.reshard()
            for parameter in parameters:  # the group's collectives move no data
                parameter.grad = parameter.detach() + 1
            optimizer.step()
            with torch.no_grad():
                net(torch.ones(2, 8, device=DEVICE))  # which leaves the parameters gathered
            for place in places:
                old = [weakref.ref(storage_of(each._local_tensor)) for each in parameters]
                move([net, optimizer], place).result()
                tensors = tensors_of(net, optimizer)
                devices = {each.device for each in tensors} | {each.to_local().device for each in tensors}
                assert devices == {torch.device(place)}
                assert all(now is before for now, before in zip(net.parameters(), parameters, strict=True))
                gc.collect()
                assert not any(each() is not None for each in old)
        for sharded in net._get_fsdp_state()._fsdp_param_group.fsdp_params:
            assert storage_of(sharded._sharded_param_data) is storage_of(sharded.sharded_param._local_tensor)
        return values_of(each.to_local() for each in parameters)

    monkeypatch.setattr(torch, "split_with_sizes_copy", lambda *_, **__: None)  # the stand-in lacks that kernel
    torch.distributed.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    try:
        assert run(["cpu", DEVICE]) == run([])
    finally:
        torch.distributed.destroy_process_group()


def test_bad_arguments_move_nothing():
    net = Net("cpu")
    address = net.gain.data_ptr()
    with pytest.raises(TypeError, match="not a dict"):
        move([net, {}], "pinned")
    with pytest.raises(at.PlaceError, match="cannot live on sim:0"):
        move(net, "sim:0")
    with pytest.raises(ValueError, match=r"'weight' cannot be used: a meta tensor"):
        move([net, torch.nn.Linear(2, 2, device="meta")], "pinned")
    net.register_buffer("links", torch.eye(3).to_sparse())
    with pytest.raises(TypeError, match=r"'links' cannot be used: .* not dense"):
        move(net, "pinned")
    assert net.gain.data_ptr() == address
