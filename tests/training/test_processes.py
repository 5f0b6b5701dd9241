"""Real processes: killed, ending, forking, and as ranks."""

import hashlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import asynctensor as at
from tests.support import ONE_THREAD, ROOT, run_python, torchrun
from tests.training.helpers import restored

START = """
import os, sys, time
import numpy as np
import asynctensor as at
from asynctensor._stores.local.sink import LocalSink
def state_of(step):
    return {"frozen": np.arange(500_000), "w": np.full(300_000, step), "step": step}
def slow_down():
    create = LocalSink._open_temporary
    LocalSink._open_temporary = lambda sink: time.sleep(0.2) or create(sink)
"""


def test_the_example_resumes_bit_for_bit_after_sigkill(tmp_path, torch_place):
    steps = 150 if torch_place == "cpu" else 30

    def start(root):
        command = [sys.executable, ROOT / "examples" / "train.py", tmp_path / root, "--device", torch_place]
        command += ["--steps", str(steps), "--every", "5"]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | ONE_THREAD)

    with start("unbroken") as unbroken:
        with start("killed") as killed:
            assert any(line.startswith("step 15:") for line in killed.stdout)
            killed.kill()
        with start("killed") as resumed:
            lines = resumed.communicate()[0].splitlines()
        expected = unbroken.communicate()[0].splitlines()
    assert (killed.returncode, resumed.returncode, unbroken.returncode) == (-9, 0, 0)
    assert 10 <= int(lines[0].removeprefix("resumed at step ")) < steps
    assert lines[-1].startswith("weights ")
    assert lines[1:] == expected[-len(lines) + 1 :]
    exported = at.load(tmp_path / "killed" / "weights.safetensors", framework="numpy").result()
    assert hashlib.sha256(b"".join(each.tobytes() for each in exported.values())).hexdigest() in lines[-1]


def test_ddp_resumes_on_two_ranks(tmp_path):
    printed = torchrun(2, Path(__file__).with_name("ddp_worker.py"), tmp_path)
    assert sorted(printed.splitlines()) == ["rank 0 is right", "rank 1 is right"]


def test_a_program_that_ends_with_saves_in_flight_commits_them(tmp_path):
    """Case 13."""
    code = """
        slow_down()
        checkpoints = at.Checkpointer(sys.argv[1])
        checkpoints.save(1, state_of(1)).result()
        checkpoints.save(2, state_of(2))
    """
    run = run_python(START + textwrap.dedent(code), tmp_path)
    assert (run.returncode, run.stderr) == (0, "")
    assert restored(at.Checkpointer(tmp_path))[1]["w"][-1] == 2


def test_a_fork_during_a_save(tmp_path):
    """Case 14."""
    code = """
        slow_down()
        with at.Checkpointer(sys.argv[1] + "/parent") as checkpoints:
            checkpoints.save(1, state_of(1)).result()
            if (child := os.fork()) == 0:
                try:
                    checkpoints.save(2, state_of(2)).result()
                except BlockingIOError:
                    with at.Checkpointer(sys.argv[1] + "/child") as own:
                        own.save(3, state_of(3)).result()
                sys.exit()  # through the parent's block, which must not wait for the parent's save
            assert os.waitpid(child, 0)[1] == 0
            checkpoints.save(4, state_of(4)).result()
    """
    run = run_python(START + textwrap.dedent(code), tmp_path)
    assert run.returncode == 0, run.stderr
    for root, steps in {"parent": [1, 4], "child": [3]}.items():
        checkpoints = at.Checkpointer(tmp_path / root)
        assert [restored(checkpoints, step)[1]["w"][-1] for step in checkpoints.steps()] == steps


def test_a_program_ends_while_prefetch_is_reading_ahead():
    code = """
        import itertools, numpy as np, asynctensor as at
        batches = iter(at.prefetch(map(np.array, itertools.count()), "sim:0"))
        next(batches)
    """
    run = run_python(code)
    assert (run.returncode, run.stderr) == (0, "")
