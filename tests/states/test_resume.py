"""With the real libraries: train, SIGKILL, resume, and end bit for bit where an unbroken run does."""

import os
import signal
import subprocess
import sys

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration

import asynctensor as at
from asynctensor.integrations.accelerate import load_state, state_of
from tests.support import ONE_THREAD, ROOT

ENVIRONMENT = ONE_THREAD | {
    "JAX_PLATFORMS": "cpu",
    "XLA_FLAGS": "--xla_force_host_platform_device_count=4",
    "TORCHDYNAMO_DISABLE": "1",  # torchao would compile its step, which takes a minute and a C++ compiler
}


def python(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=os.environ | ENVIRONMENT, capture_output=True, text=True)


@pytest.mark.parametrize("name", ["flax", "torchao", "accelerate"])
def test_a_killed_run_resumes_bit_for_bit(name, tmp_path):
    for code in -signal.SIGKILL, 0:
        run = python("tests.states.trainers", name, tmp_path)
        assert run.returncode == code, run.stderr
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "unbroken").read_bytes()


def test_jax_on_four_devices():
    run = python("pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/states/jax_checks.py")
    assert run.returncode == 0, run.stdout + run.stderr


def prepared(*sizes):
    accelerator = Accelerator(cpu=True)
    return accelerator, [accelerator.prepare(torch.nn.Linear(2, size)) for size in sizes]


def test_a_state_that_does_not_fit_the_accelerator_changes_nothing():
    state, (accelerator, models) = state_of(prepared(2, 3, 4)[0]), prepared(2, 5)
    before = models[0].weight.clone()
    with pytest.raises(
        at.MismatchError, match=r"(?s)'models.1.weight' has shape \(3, 2\).*models: 3 saved, but 2 here"
    ):
        load_state(accelerator, state)
    assert torch.equal(models[0].weight, before)
    with pytest.raises(TypeError, match="pass the second"):
        load_state(accelerator, (1, state))


def test_another_number_of_processes_gets_the_weights_and_a_warning():
    (first, [saved]), (second, [model]) = prepared(2), prepared(2)
    state = state_of(first)
    with pytest.warns(RuntimeWarning, match="of 2 process"):
        load_state(second, state | {"processes": state["processes"] * 2})
    assert torch.equal(model.weight, saved.weight)


def shuffled(*, seedable):
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(use_seedable_sampler=seedable))
    return accelerator, accelerator.prepare(torch.utils.data.DataLoader(torch.arange(12), 2, shuffle=True))


@pytest.mark.parametrize("wrap", [iter, lambda loader: at.prefetch(loader, "cpu")], ids=["plain", "prefetched"])
def test_each_batch_of_an_epoch_can_be_resumed_from(wrap):
    accelerator, loader = shuffled(seedable=True)
    batches, states = [], []
    for _ in range(2):
        for batch in wrap(loader):
            batches.append(batch.tolist())
            states.append(state_of(accelerator))
    for done, state in enumerate(states[:-1], 1):
        torch.manual_seed(done)
        accelerator, loader = shuffled(seedable=True)
        load_state(accelerator, state)
        rest = [batch.tolist() for batch in accelerator.skip_first_batches(loader, done % 6)]
        assert rest == batches[done : done + 6 - done % 6], done


@pytest.mark.parametrize("skipped", [0, 2])
def test_a_state_within_an_epoch_that_cannot_be_drawn_again_is_refused(skipped):
    accelerator, loader = shuffled(seedable=False)
    for index, _ in enumerate(accelerator.skip_first_batches(loader, skipped) if skipped else loader, skipped + 1):
        if index < 6:
            with pytest.raises(ValueError, match="use_seedable_sampler=True"):
                state_of(accelerator)
        else:
            assert state_of(accelerator)["processes"][0]["dataloaders"] == [{"epoch": 1}]
