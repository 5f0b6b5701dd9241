"""Small tools that tests of several rooms share."""

import json
import os
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import asynctensor as at
from asynctensor._devices.channels import current_streams
from benchmarks.ports import free_port

ROOT = Path(__file__).parent.parent
GOLDEN = ROOT / "tests" / "data" / "golden"
KIB, MIB = 1 << 10, 1 << 20
# For results that are compared bit for bit between processes: on two threads, PyTorch differs from run to run.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


def pattern(shape, dtype="float32", seed=0):
    """Random finite values."""
    values = np.random.default_rng(seed).standard_normal(shape) * 50
    if np.dtype(dtype).kind == "c":
        return np.asarray(values + 1j * (values + 1), dtype)
    return np.asarray(values.astype(np.int64) if np.dtype(dtype).kind in "iub" else values).astype(dtype)


def noise(nbytes, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(nbytes), np.uint8).copy()


def to_numpy(array):
    """From any framework and place."""
    return array if isinstance(array, np.ndarray) else at.tensor_copy(array, "cpu", framework="numpy").result(60)


def assert_same(actual, expected):
    """Equal dtype, shape and bytes."""
    actual, expected = to_numpy(actual), to_numpy(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


@contextmanager
def held_stream(place="sim:0"):
    """Keep the caller's current stream of a simulated device busy, as a long kernel would."""
    gate = threading.Event()
    stream = current_streams(at.Place(place))[0]
    stream.launch(gate.wait, 60)
    stream.open = gate.set  # to end it before the block does
    try:
        yield stream
    finally:
        gate.set()


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.002)


def run_python(code, *args, timeout=120, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def torchrun(ranks, script, *args):
    """Runs the ranks on loopback, and gives what they printed."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free_port()}", script, *args]
    env = os.environ | ONE_THREAD | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    env["PYTHONPATH"] = str(ROOT)
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr[-10_000:]
    return done.stdout


def end_rank():
    """Ends a rank of `torchrun` without Python's teardown, in which PyTorch aborts now and then.

    A thread of gloo may still be freeing the last collective's tensors, since a device mesh keeps its group alive.
    """
    sys.stdout.flush()
    os._exit(0)


def ways(trace, stage):
    """How each chunk of a stage was moved, in order."""
    return [each["args"]["way"] for each in json.loads(trace.read_text())["traceEvents"] if each["name"] == stage]


def skip_without_torch_on_cuda():
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("this build of PyTorch has no CUDA")


def skip_without_direct_io(folder):
    try:
        os.close(os.open(folder / "probe", os.O_CREAT | os.O_WRONLY | os.O_DIRECT))
    except OSError as error:
        pytest.skip(f"direct I/O is refused here: {error}")
