"""A step of a `torch.optim` optimizer waits for the transfers that read what it changes, or fails them."""

import asyncio
import io
import os
import socket
import threading
import time
from functools import partial

import numpy as np
import pytest
import torch

import asynctensor as at
from asynctensor._devices.context import channels_of
from asynctensor._engine.sources import readers
from asynctensor._engine.sources.base import Sources
from asynctensor._runtime.tasks import call
from asynctensor._runtime.threads import unbounded
from asynctensor._stores import base as stores
from tests.devices.holding import held
from tests.support import MIB, eventually, run_python

OPTIMIZERS = {
    "fused": partial(torch.optim.AdamW, lr=1.0, fused=True),
    "foreach": partial(torch.optim.AdamW, lr=1.0, foreach=True),
    "loop": partial(torch.optim.AdamW, lr=1.0, foreach=False),
    "nesterov": partial(torch.optim.SGD, lr=1.0, momentum=0.9, nesterov=True, foreach=True),  # it changes gradients
}


def training(place="cpu", kind="fused"):
    parameters = [torch.nn.Parameter(torch.zeros(MIB // 4, device=place)) for _ in range(3)]
    for each in parameters:
        each.grad = -torch.ones_like(each)
    optimizer = OPTIMIZERS[kind](parameters)
    optimizer.step()
    return parameters, optimizer


def on_host(tensors):
    return [each.detach().to("cpu", copy=True) for each in tensors]


def assert_equal(tensors, expected):
    torch.testing.assert_close(on_host(tensors), expected, rtol=0, atol=0)


@pytest.fixture
def slow_jobs(monkeypatch):
    """A step that did not wait would be done before anything is read."""
    ready = Sources.ready

    async def wait(sources, pipeline):
        await call(unbounded, time.sleep, 0.1)
        await ready(sources, pipeline)

    monkeypatch.setattr(Sources, "ready", wait)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("part", ["parameters", "state", "gradients"])
def test_a_save_beside_steps_stores_the_values_of_its_call(torch_place, kind, part, tmp_path, slow_jobs):
    parameters, optimizer = training(torch_place, kind)
    tensors = {
        "parameters": [each.detach() for each in parameters],
        "state": [each for state in optimizer.state.values() for each in state.values()],
        "gradients": [each.grad for each in parameters],
    }[part]
    expected = on_host(tensors)
    saving = at.save(tensors, tmp_path / "x")
    for _ in range(2):
        optimizer.step()
    saving.result(60)
    assert_equal(at.load(tmp_path / "x", framework="torch").result(60), expected)


@pytest.mark.parametrize("to", ["cpu", "pinned", "sim:0", None])
def test_a_copy_beside_a_step(torch_place, to, slow_jobs):
    parameters, optimizer = training(torch_place)
    expected = on_host(parameters)
    copying = at.tensor_copy(parameters, to)
    optimizer.step()
    assert_equal(at.tensor_copy(copying.result(60), "cpu", framework="torch").result(60), expected)


def test_a_checkpoint_that_nobody_waited_for_and_a_file_object(torch_place, tmp_path, slow_jobs):
    parameters, optimizer = training(torch_place)
    expected, file = on_host(parameters), io.BytesIO()
    with at.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(0, parameters)
        saving = at.save(parameters, file)
        optimizer.step()
    saving.result(60)
    assert_equal(checkpoints.restore().result(60)[1], expected)
    assert_equal(at.load(file.getvalue(), framework="torch").result(60), expected)


def test_a_save_beside_forward_passes_that_change_buffers(torch_place, tmp_path, slow_jobs):
    model = torch.nn.Sequential(torch.nn.Linear(1024, 512), torch.nn.BatchNorm1d(512)).to(torch_place)
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.rand(8, 1024).to(torch_place)
    expected = on_host(model.state_dict().values())
    saving = at.save(model.state_dict(), tmp_path / "x")
    for _ in range(2):
        model(batch).square().sum().backward()
        optimizer.step()
    saving.result(60)
    assert_equal(at.load(tmp_path / "x", framework="torch").result(60).values(), expected)


def test_a_view_in_numpy_and_a_step_whose_closure_makes_the_gradients(slow_jobs):
    parameter = torch.nn.Parameter(torch.zeros(MIB))
    copying = at.tensor_copy(parameter.detach().numpy())
    torch.optim.SGD([parameter], lr=1.0).step(lambda: parameter.sum().backward())
    assert (copying.result(60).max(), parameter.max().item()) == (0, -1)
    assert not copying.result().any()


@pytest.mark.gpu(torch=True)
def test_only_the_stream_waits_where_the_copies_are_queued():
    parameters, optimizer = training("cuda:0")
    expected = on_host(parameters)
    at.tensor_copy(parameters).result(60)
    with held("cuda:0", channels_of(at.Place("cuda:0")).channel("local").stream):
        copying = at.tensor_copy(parameters)
        optimizer.step()
        assert not copying.released.done()
    assert_equal(copying.result(60), expected)


@pytest.mark.parametrize("call", ["optimizer.step(closure)", "optimizer.step(closure=closure)"])
def test_a_save_inside_a_steps_closure_even_if_it_is_the_first(call, tmp_path):
    code = f"""
        import sys, time, torch, numpy as np, asynctensor as at
        parameter, saves = torch.nn.Parameter(torch.zeros(1 << 20)), []
        optimizer = torch.optim.SGD([parameter], lr=1.0)

        def closure():
            parameter.grad = -torch.ones(1 << 20)
            at.save(np.ones(1), sys.argv[1], progress=lambda *_: time.sleep(0.1))
            saves.append(at.save(parameter, sys.argv[1]))

        for step in range(3):
            {call}
            saves[-1].result()
            assert (at.load(sys.argv[1]).result() == step).all()
    """
    done = run_python(code, tmp_path / "x")
    assert done.returncode == 0, done.stderr


@pytest.mark.asyncio
async def test_a_step_spares_a_send_of_what_it_does_not_change():
    parameters, optimizer = training()
    optimizer.add_param_group({"params": [bias := torch.nn.Parameter(torch.zeros(4))]})
    bias.grad = torch.ones(4)
    items = at.iter_bytes({"bias": bias, "gradients": [each.grad for each in parameters], "last": torch.ones(4 * MIB)})
    first = await anext(items)
    optimizer.step()
    assert not (await at.load(b"".join([first, *[item async for item in items]])))["bias"].any()


@pytest.mark.gpu(torch=True)
def test_a_counted_write_to_a_few_elements_fails_a_copy_that_is_queued_already():
    x = torch.zeros(MIB, device="cuda:0")
    with held("cuda:0"):
        copying = at.tensor_copy(x)
        eventually(copying._job.handover.done)
        x[-5000:-1000].add_(1)
    with pytest.raises(at.SourceChanged):
        copying.result(60)


def test_a_step_ignores_transfers_of_other_tensors(tmp_path):
    parameters, optimizer = training()
    frozen, go = torch.nn.Parameter(torch.zeros(MIB), requires_grad=False), threading.Event()
    optimizer.add_param_group({"params": [frozen]})
    at.save(np.ones(1), tmp_path / "x", progress=lambda *_: go.wait(60))
    saving = at.save([frozen, torch.ones(MIB)], tmp_path / "x")
    optimizer.step()
    go.set()
    saving.result(60)
    assert parameters[0].min() > 1
    assert not readers.state.is_reading


@pytest.mark.asyncio
async def test_a_step_fails_a_send_and_what_is_queued_behind_a_peer(torch_place):
    parameters, optimizer = training(torch_place)
    (ours, theirs), inbox = socket.socketpair(), torch.zeros(MIB)
    with ours, theirs:
        sending = asyncio.create_task(at.send(ours, {"w": parameters, "inbox": inbox}))
        await asyncio.sleep(0.05)
        behind = at.tensor_copy([parameters[0], parameters[1], torch.ones(MIB)], out=[*on_host(parameters[:2]), inbox])
        optimizer.step()
        receiving = asyncio.create_task(at.receive(theirs))
        for transfer in (sending, behind):
            with pytest.raises(at.SourceChanged, match="an optimizer's step changed"):
                await transfer
        ours.close()
        with pytest.raises((at.FormatError, EOFError), match=r"cut short|has ended"):
            await receiving


def test_a_step_fails_a_save_to_a_pipe_without_a_reader(tmp_path):
    parameters, optimizer = training()
    os.mkfifo(tmp_path / "pipe")
    saving = at.save([torch.ones(8 * MIB), parameters], tmp_path / "pipe")  # more than its buffers hold
    optimizer.step()
    with pytest.raises(at.SourceChanged, match="could not wait"):
        saving.result(60)


def test_a_step_gives_up_on_a_job_that_makes_no_progress_within_its_patience(tmp_path):
    parameters, optimizer = training()
    go = threading.Event()
    first = at.save(np.ones(1), tmp_path / "x", progress=lambda *_: go.wait(60))
    first._job.patience = 0.1
    eventually(lambda: first.progress[0])
    saving = at.save(parameters, tmp_path / "x")
    optimizer.step()
    go.set()
    with pytest.raises(at.SourceChanged, match="could not wait"):
        saving.result(60)


@pytest.mark.parametrize("verb", ["save", "checkpoint"])
def test_a_step_gives_up_on_a_store_that_does_not_answer(verb, monkeypatch):
    pytest.importorskip("obstore")
    monkeypatch.setattr(stores, "SERVER_PATIENCE", 0.2)
    parameters, optimizer = training()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        options = {"endpoint": f"http://127.0.0.1:{silent.getsockname()[1]}", "region": "us-east-1"}
        options |= {"access_key_id": "dummy", "secret_access_key": "dummy"}
        options |= {"retry_config": {"max_retries": 0}, "client_options": {"timeout": "60s"}}
        if verb == "save":
            saving = at.save(parameters, "s3://bucket/x", shard_bytes=MIB, storage_options=options)
        else:
            saving = at.Checkpointer("s3://bucket/x", snapshot="none", storage_options=options).save(0, parameters)
        began = time.monotonic()
        optimizer.step()
        assert time.monotonic() - began < 50  # so it did not wait for the request to time out
    with pytest.raises((at.SourceChanged, OSError)):
        saving.result(60)


def test_a_compiled_step_waits_and_has_no_graph_break_of_ours(tmp_path):
    code = """
        import sys, time, torch, numpy as np
        import asynctensor as at
        from torch._dynamo.utils import counters

        parameter = torch.nn.Parameter(torch.zeros(1 << 20))
        parameter.grad = -torch.ones(1 << 20)
        optimizer = torch.optim.AdamW([parameter], lr=1.0)
        optimizer.step()

        def breaks_of_a_step():
            torch._dynamo.reset()
            counters.clear()
            step = torch.compile(optimizer.step, backend="eager")
            step()
            return step, dict(counters["graph_break"])

        plain = breaks_of_a_step()[1]
        at.save(parameter, sys.argv[1]).result()
        step, hooked = breaks_of_a_step()
        assert hooked == plain, hooked
        for _ in range(2):  # the first compiles for long
            at.save(np.ones(1), sys.argv[1], progress=lambda *_: time.sleep(0.2))
            expected, saving = parameter[0].item(), at.save(parameter, sys.argv[1])
            step()
            saving.result()
            assert (at.load(sys.argv[1]).result() == expected).all() and parameter[0] != expected
    """
    done = run_python(code, tmp_path / "x")
    assert done.returncode == 0, done.stderr
