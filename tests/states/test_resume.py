"""With the real libraries: train, SIGKILL, resume, and end bit for bit where an unbroken run does."""

import os
import signal
import subprocess
import sys

import pytest
import torch
from accelerate import Accelerator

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
