"""What is saved comes back, as `load_state_dict` takes it."""

import gc
import random
import weakref
from collections import OrderedDict
from contextlib import nullcontext

import numpy as np
import pytest
import safetensors.numpy
import torch

import asynctensor as at
from asynctensor._io.write import payload
from tests.support import MIB, assert_same, eventually, noise, pattern
from tests.training.helpers import commit, data_files, held_writes, on, restored, state_of

MODES = ["auto", "device", "host", "none"]


@pytest.fixture
def anyio_backend(every_loop):
    return every_loop


@pytest.mark.anyio
async def test_a_step_comes_back(tmp_path):
    state = {"w": pattern((5, 3)), 7: (None, True, 2**70, float("inf"), "é\ud800", b"\0", np.float16(1.5))}
    async with at.Checkpointer(tmp_path / "a" / "b") as checkpoints:
        pending = await checkpoints.save(3, state)
        await pending
        assert pending.progress == (60, 60)
        assert checkpoints.steps() == [3]
        step, back = await checkpoints.restore()
    assert (step, list(back), back[7]) == (3, ["w", 7], state[7])
    assert_same(back["w"], state["w"])
    assert_same((await at.load(checkpoints.path(3)))["w"], state["w"])


@pytest.mark.parametrize("snapshot", MODES)
def test_every_layout_on_every_place(tmp_path, place, snapshot, tiny_chunks):
    base = pattern((60, 70))
    arrays = {"bytes": noise(5001), "fortran": np.asfortranarray(base), "wide": pattern(999, "float64")}
    state = on(place, arrays) | {"stepped": base[::-2, 1::3], "swapped": base.astype(">f4")}
    with at.Checkpointer(tmp_path, snapshot=snapshot) as checkpoints:
        commit(checkpoints, 0, state)
        back = restored(checkpoints, place=place)[1]
    for name, expected in (arrays | {"stepped": base[::-2, 1::3], "swapped": base}).items():
        assert_same(back[name], expected)


@pytest.mark.parametrize("snapshot", MODES)
def test_values_are_those_from_before_the_next_step(tmp_path, snapshot, monkeypatch):
    """Case 7."""
    model = torch.nn.Linear(300, 300)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(300)).sum().backward()
    optimizer.step()
    before, losses = model.weight.detach().clone(), [1.0]
    with at.Checkpointer(tmp_path, snapshot=snapshot) as checkpoints:
        with nullcontext() if snapshot == "none" else held_writes(monkeypatch):
            saving = checkpoints.save(
                1, {"model": model.state_dict(), "adam": optimizer.state_dict(), "losses": losses}
            )
            losses.append(2.0)
            saving.result(60)
            optimizer.step()
        state = restored(checkpoints)[1]
    assert torch.equal(state["model"]["weight"], before)
    assert (state["adam"]["state"][0]["step"].shape, state["adam"]["state"][0]["step"].item()) == ((), 1)
    assert state["losses"] == [1.0]


@pytest.mark.usefixtures("as_if_large")
def test_a_change_before_save_has_come_back_is_noticed(tmp_path, monkeypatch):
    weight = torch.zeros(10)
    with at.Checkpointer(tmp_path) as checkpoints:
        with held_writes(monkeypatch):
            checkpoints.save(1, weight).result()
            second = checkpoints.save(2, weight)
            weight += 1
        with pytest.raises(at.AsyncTensorError, match="changed in place"):
            second.result()
        assert checkpoints.steps() == [1]


def test_schedulers_and_random_states_resume(tmp_path):
    def make():
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 1, 5])

    def draw():
        return torch.rand(1).item(), random.random(), np.random.random(), generator.random()

    parts, generator = make(), np.random.default_rng()
    randoms = torch.get_rng_state(), random.getstate(), np.random.get_state(), generator.bit_generator.state
    with at.Checkpointer(tmp_path) as checkpoints:
        commit(checkpoints, 0, {"parts": [part.state_dict() for part in parts], "random": randoms})
        expected = draw()
        state = restored(checkpoints, place="sim:0")[1]
    for part, saved in zip(fresh := make(), state["parts"], strict=True):
        part.load_state_dict(saved)
    torch.set_rng_state(state["random"][0])
    random.setstate(state["random"][1])
    np.random.set_state(state["random"][2])
    generator.bit_generator.state = state["random"][3]
    assert draw() == expected
    assert fresh[2].state_dict() == parts[2].state_dict()
    assert type(state["parts"][0]) is OrderedDict
    assert state["parts"][0]._metadata == parts[0].state_dict()._metadata


@pytest.mark.parametrize("incremental", [False, True])
def test_tied_tensors_are_stored_once_and_tied_again(tmp_path, incremental):
    """Case 15."""
    w = torch.rand(4, 6)
    state = {"a": w, "b": w.detach(), "half": w[:2], "t": w.T, "numpy": w.numpy()}
    with at.Checkpointer(tmp_path, incremental=incremental) as checkpoints:
        commit(checkpoints, 0, state)
        commit(checkpoints, 1, state)
        back = restored(checkpoints)[1]
        apart = restored(checkpoints, out={"a": torch.empty(4, 6), "b": torch.empty(4, 6)})[1]
    assert back["a"] is back["b"]
    assert type(back["numpy"]) is np.ndarray
    for name in state:
        assert_same(back[name], state[name])
        assert_same(apart[name], state[name])
    assert set(safetensors.numpy.load_file(*data_files(checkpoints.path(1)))) == {"a", "half", "t", "numpy"}


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)])
def test_scalars_and_empty_arrays(tmp_path, place, shape, incremental):
    """Case 16."""
    odd, usual = pattern(shape, "int16"), pattern(3)
    with at.Checkpointer(tmp_path, incremental=incremental) as checkpoints:
        for arrays in ([odd, usual], [usual, odd, usual], [usual, odd], [odd], [odd]):
            commit(checkpoints, 0, on(place, arrays))
            for actual, expected in zip(restored(checkpoints, place=place)[1], arrays, strict=True):
                assert_same(actual, expected)


@pytest.mark.parametrize("tree", [{}, [], None, {"only": ["plain", 1]}])
def test_trees_without_arrays(tmp_path, tree):
    with at.Checkpointer(tmp_path, incremental=True) as checkpoints:
        checkpoints.save(0, tree).result()
        assert restored(checkpoints) == (0, tree)
        assert at.load(checkpoints.path(0)).result() == tree


def test_the_tree_is_described_once(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(
        payload, "describe_tree", lambda tree, real=payload.describe_tree: calls.append(0) or real(tree)
    )
    state = {"w": pattern(3), "best": np.float32(1.5)}
    at.save(state, tmp_path / "file").result()
    with at.Checkpointer(tmp_path / "run") as checkpoints:
        commit(checkpoints, 0, state)
    assert len(calls) == 2


def test_a_large_step_is_several_ordinary_files(tmp_path):
    state = {f"w{index}": noise(9 * MIB, index) for index in range(3)}
    with at.Checkpointer(tmp_path) as checkpoints:
        commit(checkpoints, 0, state)
    files = data_files(checkpoints.path(0))
    found = {name: array for file in files for name, array in safetensors.numpy.load_file(file).items()}
    assert len(files) > 1
    for name in state:
        assert_same(found[name], state[name])
    with at.open(checkpoints.path(0)) as step:
        assert (list(step.keys()), step.metadata) == (list(state), {"step": "0"})


def test_place_is_only_for_what_was_on_a_device(tmp_path, device):
    with at.Checkpointer(tmp_path) as checkpoints:
        commit(checkpoints, 0, {"weights": on(device, pattern(4)), "count": torch.tensor(3)})
        back = restored(checkpoints, place=device)[1]
    assert at.as_tensor(back["weights"]).place == device
    assert (back["count"].device.type, back["count"].item()) == ("cpu", 3)


def test_out_may_be_a_part_and_keys_select(tmp_path, place):
    state = {"model": {"w": pattern(9)}, "moments": pattern(9, seed=1), "epoch": 2}
    out = {"model": {"w": on(place, np.zeros(9, np.float32))}}
    with at.Checkpointer(tmp_path) as checkpoints:
        commit(checkpoints, 0, state)
        back = restored(checkpoints, out=out)[1]
        assert set(restored(checkpoints, keys=["model.*", "epoch"])[1]) == {"model.w", "epoch"}
        with pytest.raises(at.MismatchError, match=r"'moments' has shape \(9,\)"):
            restored(checkpoints, out={"moments": np.zeros(8, np.float32)}, fallback=True)
    assert back["model"]["w"] is out["model"]["w"]
    assert_same(out["model"]["w"], state["model"]["w"])
    assert_same(back["moments"], state["moments"])


def test_the_state_is_let_go_while_its_snapshot_is_written(tmp_path, monkeypatch):
    with at.Checkpointer(tmp_path) as checkpoints, held_writes(monkeypatch):
        state = state_of(1)
        reference = weakref.ref(state["w"])
        gc.disable()
        try:
            pending = checkpoints.save(1, state).result()
            del state
            eventually(lambda: reference() is None)
        finally:
            gc.enable()
        assert not pending.done()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"keep": 0}, ValueError, "keep is 0"),
        ({"keep": 1.5}, TypeError, "keep must be a whole number"),
        ({"keep_every": -1}, ValueError, "keep_every is -1"),
        ({"snapshot": "gpu"}, ValueError, "snapshot is 'gpu'"),
        ({"storage_options": {"region": "x"}}, ValueError, "for URLs"),
    ],
)
def test_wrong_options(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        at.Checkpointer(tmp_path, **options)


@pytest.mark.parametrize(
    ("step", "state", "error", "message"),
    [
        (-1, {}, ValueError, "step is -1"),
        ("1", {}, TypeError, "step must be a whole number"),
        (torch.tensor(1.0), {}, TypeError, "step must be a whole number"),
        (True, {}, TypeError, "step must be a whole number"),
        (1, {"a": [{1.5: 0}]}, TypeError, "has the key 1.5"),
        (1, {"hook": print}, TypeError, "'hook' is a"),
        (1, {"x": torch.empty(2, device="meta")}, ValueError, "'x' cannot be used"),
        (1, {"x": np.array([None])}, TypeError, "'x' cannot be used"),
        (1, {"a.b": np.ones(1), "a": {"b": np.ones(1)}}, ValueError, "both be named"),
        (1, {"__metadata__": np.ones(1)}, at.FormatError, "rename that tensor"),
    ],
)
def test_wrong_arguments_raise_at_the_call(tmp_path, step, state, error, message):
    with at.Checkpointer(tmp_path) as checkpoints, pytest.raises(error, match=message):
        checkpoints.save(step, state)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("snapshot", ["auto", "none"])
def test_a_fused_optimizer_resumes_in_channels_last(tmp_path, snapshot):
    def start():
        model = torch.nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last)
        return model, torch.optim.AdamW(model.parameters(), fused=True)

    def step(model, optimizer):
        optimizer.zero_grad()
        model(images).square().sum().backward()
        optimizer.step()

    images, (model, optimizer) = torch.randn(2, 3, 6, 6), start()
    step(model, optimizer)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    with at.Checkpointer(tmp_path, snapshot=snapshot) as checkpoints:
        commit(checkpoints, 1, state)
    step(model, optimizer)
    for like in None, state:
        (_, saved), (resumed, its_optimizer) = checkpoints.restore(like=like).result(), start()
        resumed.load_state_dict(saved["model"])
        its_optimizer.load_state_dict(saved["optimizer"])
        step(resumed, its_optimizer)
        assert torch.equal(resumed.weight, model.weight)
    assert at.load(checkpoints.path(1)).result()["model"]["weight"].stride() == model.weight.stride()
    for framework in "numpy", "tensor":
        assert_same(checkpoints.restore(framework=framework).result()[1]["model"]["weight"], saved["model"]["weight"])
