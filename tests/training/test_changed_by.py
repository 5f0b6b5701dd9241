"""With `changed_by`, an optimizer's tensors are copied beside training, and every step still restores bit for bit."""

import copy
import gc
import threading
import time

import pytest
import torch
from torch.utils._pytree import tree_map_only

import asynctensor as at
from asynctensor._background import SnapshotMemory, host_memory
from asynctensor._background.copying import Copying
from asynctensor._runtime.tasks import call
from asynctensor._runtime.threads import unbounded
from asynctensor._stores.local.path import LocalPath
from asynctensor.integrations import dcp
from tests.devices.holding import held
from tests.support import MIB

pytestmark = pytest.mark.filterwarnings("ignore:::torch.distributed")


@pytest.fixture(params=[at.Checkpointer, dcp.Checkpointer], ids=["single", "distributed"])
def ckpt(request, tmp_path):
    with request.param(tmp_path / "run") as checkpoints:
        yield checkpoints


def before_the_deferred_copy(monkeypatch, wait):
    deferred = Copying._copy_deferred

    async def late(*args):
        await call(unbounded, wait)
        await deferred(*args)

    monkeypatch.setattr(Copying, "_copy_deferred", late)


@pytest.fixture
def gate(monkeypatch):
    """Nothing that is deferred is copied until this is set."""
    opened = threading.Event()
    before_the_deferred_copy(monkeypatch, lambda: opened.wait(60))
    yield opened
    opened.set()


def on_host(tree):
    return tree_map_only(torch.Tensor, lambda each: each.detach().to("cpu", copy=True), tree)


def stored(ckpt, step, like):
    return at.load(ckpt.path(step), like=like).result(60)


class Training:
    def __init__(self, place, case):
        torch.manual_seed(0)
        self.place, self.case, self.steps = place, case, 0
        embedding = torch.nn.Embedding(600, 512, max_norm=1.0 if case == "max_norm" else None)
        layers = [embedding, torch.nn.Linear(512, 640), torch.nn.BatchNorm1d(640), torch.nn.Linear(640, 1024)]
        self.model = torch.nn.Sequential(*layers).to(place)
        self.ema = copy.deepcopy(self.model) if case == "ema" else None
        parameters = list(self.model.parameters())
        kind = {"foreach": True} if case in ("foreach", "scaler", "compiled") else {"fused": True}
        if case == "two optimizers":
            second = torch.optim.SGD(parameters[2:], lr=0.01, momentum=0.9)
            self.optimizers = [torch.optim.AdamW(parameters[:2], **kind), second]
        else:
            self.optimizers = [torch.optim.AdamW(parameters, **kind)]
        self.scaler = torch.amp.GradScaler(torch.device(place).type, enabled=case == "scaler")
        self.compiled = torch.compile(self.optimizers[0].step, backend="eager") if case == "compiled" else None

    def step(self):
        self.steps += 1
        self.model.zero_grad()
        loss = self.model(torch.randint(600, (4,)).to(self.place)).square().mean()
        overflows = self.case == "scaler" and self.steps == 2
        self.scaler.scale(loss * (torch.inf if overflows else 1)).backward()
        if self.compiled is not None:
            self.compiled()
        else:
            for optimizer in self.optimizers:
                self.scaler.step(optimizer)
        self.scaler.update()

    def after_save(self):
        if self.ema is not None:
            with torch.no_grad():
                for average, parameter in zip(self.ema.parameters(), self.model.parameters(), strict=True):
                    average.lerp_(parameter, 0.5)

    def state(self):
        state = {"model": self.model.state_dict(), "step": self.steps}
        state["moments"] = [each.state_dict()["state"] for each in self.optimizers]
        if self.ema is not None:
            state["ema"] = self.ema.state_dict()
        return state


@pytest.mark.parametrize("case", ["fused", "foreach", "scaler", "compiled", "max_norm", "ema", "two optimizers"])
def test_a_run_that_saves_at_every_step_restores_each(ckpt, torch_place, case, monkeypatch):
    if torch.device(torch_place).type not in ("cpu", "cuda") and case != "foreach":
        pytest.skip("this device has no fused optimizer, scaler or compiler")
    late = []
    before_the_deferred_copy(monkeypatch, lambda: late.append(time.sleep(0.1)))
    training, expected = Training(torch_place, case), {}
    for step in range(3):
        training.step()
        expected[step] = on_host(training.state())
        ckpt.save(step, training.state(), changed_by=training.optimizers).result(60)
        training.after_save()
    training.step()
    ckpt.wait().result(60)
    assert len(late) == 3
    for step, state in expected.items():
        torch.testing.assert_close(on_host(stored(ckpt, step, state)), state, rtol=0, atol=0)


def weights(place="cpu"):
    parameter = torch.nn.Parameter(torch.zeros(MIB, device=place))
    parameter.grad = torch.ones_like(parameter)
    return parameter, torch.optim.SGD([parameter], lr=1.0)


@pytest.mark.parametrize("others", [4, 2 * MIB])
def test_the_caller_goes_on_before_the_copy_and_may_change_all_else(ckpt, gate, torch_place, others):
    parameter, optimizer = weights(torch_place)
    state = {"weight": parameter.detach(), "other": torch.zeros(others, device=torch_place)}
    expected = on_host(state)
    pending = ckpt.save(1, state, changed_by=optimizer).result(60)
    state["other"] += 1
    gate.set()
    pending.result(60)
    torch.testing.assert_close(stored(ckpt, 1, expected), expected, rtol=0, atol=0)


@pytest.mark.parametrize("change", ["one element", "uncounted", "moved"])
def test_any_other_change_fails_the_save_and_commits_nothing(ckpt, gate, change):
    parameter, optimizer = weights()
    pending = ckpt.save(1, {"weight": parameter.detach()}, changed_by=optimizer).result(60)
    if change == "one element":
        parameter.detach()[12345] = 1
    elif change == "uncounted":
        parameter.data.add_(1)
    else:
        parameter.share_memory_()
    gate.set()
    with pytest.raises(at.SourceChanged, match="weight"):
        pending.result(60)
    assert ckpt.steps() == []


def test_a_frozen_parameter_may_follow_the_others_outside_the_step(ckpt, gate):
    student, teacher = torch.nn.Parameter(torch.ones(MIB)), torch.nn.Parameter(torch.zeros(MIB), requires_grad=False)
    optimizer = torch.optim.SGD([student, teacher])
    pending = ckpt.save(1, {"student": student.detach(), "teacher": teacher.detach()}, changed_by=optimizer).result(60)
    teacher.lerp_(student.detach(), 0.5)
    gate.set()
    pending.result(60)
    assert not at.load(ckpt.path(1)).result(60)["teacher"].any()


@pytest.mark.parametrize("others", [4, 2 * MIB])
def test_a_small_change_to_a_view_of_a_flat_buffer_fails_the_save(ckpt, gate, others):
    first, second = map(torch.nn.Parameter, torch.zeros(2 * MIB).chunk(2))
    state = {"first": first.detach(), "second": second.detach(), "other": torch.zeros(others)}
    pending = ckpt.save(1, state, changed_by=torch.optim.SGD([first, second])).result(60)
    first.detach()[12345] = 1
    gate.set()
    with pytest.raises(at.SourceChanged, match="first"):
        pending.result(60)


def test_a_parameter_that_shares_the_storage_of_a_buffer_is_not_deferred(ckpt, gate):
    """They have one version counter, so a small write to the parameter could not be told from the buffer's update."""
    weight, buffer = torch.zeros(MIB + 4).split(MIB)
    optimizer = torch.optim.SGD([torch.nn.Parameter(weight)])
    pending = ckpt.save(1, {"weight": weight, "buffer": buffer}, changed_by=optimizer).result(60)
    buffer += 1
    weight[12345] = 1
    gate.set()
    pending.result(60)
    assert not any(each.any() for each in at.load(ckpt.path(1)).result(60).values())


@pytest.mark.parametrize("others", [4, 2 * MIB])
def test_a_buffer_may_be_resized_once_it_is_copied(ckpt, gate, others):
    parameter, optimizer = weights()
    state = {"buffer": torch.zeros(others), "weight": parameter.detach()}
    pending = ckpt.save(1, state, changed_by=optimizer).result(60)
    state["buffer"].resize_(3 * MIB).fill_(1)
    gate.set()
    pending.result(60)
    assert torch.equal(at.load(ckpt.path(1)).result(60)["buffer"], torch.zeros(others))


def test_a_resized_buffer_does_not_hide_a_moved_parameter(ckpt, gate):
    parameter, optimizer = weights()
    state = {"buffer": torch.zeros(4), "weight": parameter.detach()}
    pending = ckpt.save(1, state, changed_by=optimizer).result(60)
    state["buffer"].resize_(MIB)
    parameter.share_memory_()
    gate.set()
    with pytest.raises(at.SourceChanged, match="'weight' was moved"):
        pending.result(60)


def test_a_renormalized_embedding_is_found_after_the_collector_is_frozen(ckpt, gate):
    model = torch.nn.Sequential(torch.nn.Embedding(600, 512, max_norm=1.0))
    expected = on_host(model.state_dict())
    gc.freeze()
    try:
        pending = ckpt.save(1, {"model": model}, changed_by=torch.optim.SGD(model.parameters())).result(60)
    finally:
        gc.unfreeze()
    model(torch.tensor([3]))
    gate.set()
    pending.result(60)
    assert torch.equal(at.load(ckpt.path(1)).result(60)["model"]["0.weight"], expected["0.weight"])


@pytest.mark.gpu(torch=True)
def test_on_a_device_the_stream_waits_and_not_the_thread(ckpt):
    parameter, optimizer = weights("cuda:0")
    ckpt.save(0, {"weight": parameter.detach()}).result(60).result(60)  # pinning may wait for the device
    optimizer.step()
    torch.cuda.synchronize()
    with held("cuda:0"):
        pending = ckpt.save(1, {"weight": parameter.detach()}, changed_by=optimizer).result(60)
        optimizer.step()
        assert not pending.done()
    pending.result(60)
    assert torch.equal(at.load(ckpt.path(1)).result(60)["weight"], torch.full((MIB,), -1.0))


@pytest.mark.parametrize("others", [4, 2 * MIB])
def test_without_a_snapshot_the_step_waits_for_the_write(tmp_path, others):
    parameter, optimizer = weights()
    state = {"weight": parameter.detach(), "other": torch.zeros(others)}
    with at.Checkpointer(tmp_path, snapshot="none") as ckpt:
        ckpt.save(1, state, changed_by=optimizer).result(60)
        state["other"] += 1
        optimizer.step()
    assert not any(each.any() for each in ckpt.restore().result(60)[1].values())


def test_a_step_outwaits_a_slow_allocation_although_the_store_has_little_patience(tmp_path, monkeypatch):
    assign = SnapshotMemory.assign
    monkeypatch.setattr(SnapshotMemory, "assign", lambda *args: time.sleep(0.3) or assign(*args))
    monkeypatch.setattr(LocalPath, "patience", 0.05)
    parameter, optimizer = weights()
    with at.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"weight": parameter.detach()}, changed_by=optimizer).result(60)
        optimizer.step()
    assert not ckpt.restore().result(60)[1]["weight"].any()


def test_one_snapshot_serves_a_whole_run(ckpt, monkeypatch):
    sizes, block = [], host_memory.HostBlock
    monkeypatch.setattr(host_memory, "HostBlock", lambda nbytes, **more: sizes.append(nbytes) or block(nbytes, **more))
    parameter, optimizer = weights()
    for step in range(4):
        ckpt.save(step, {"weight": parameter.detach()}, changed_by=optimizer).result(60)
        optimizer.step()
    assert len(sizes) == 1


def test_only_optimizers_are_taken(ckpt):
    with pytest.raises(TypeError, match=r"changed_by takes a torch\.optim optimizer .* not a Linear"):
        ckpt.save(1, {"weight": torch.ones(1)}, changed_by=torch.nn.Linear(1, 1))
