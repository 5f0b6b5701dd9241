"""Exit, fork, settings and tracing."""

import json

import numpy as np
import pytest

import asynctensor as at
from asynctensor._runtime.settings import cpu_quota
from tests.support import MIB, noise, run_python

SLOW_SOURCE = """
import os, sys, multiprocessing, numpy as np, asynctensor as at
at.register_backend(at.SimBackend(bandwidth=1e10))
x = at.tensor_copy(np.arange(5_000_000), "sim:0").result()
at.register_backend(at.SimBackend(bandwidth=1e8))
"""
HELD_SAVE = """
import os, sys, threading, time, numpy as np, asynctensor as at
at.register_backend(sim := at.SimBackend())
x, gate = at.tensor_copy(np.arange(5_000_000), "sim:0").result(), threading.Event()
sim.current_streams(0)[0].launch(gate.wait, 60)
parent = at.save(x, sys.argv[1])
while not at.statistics().staging_in_use:
    time.sleep(0.001)
"""


def test_a_program_that_ends_finishes_its_saves(tmp_path):
    done = run_python(SLOW_SOURCE + "at.save(x, sys.argv[1]); at.tensor_copy(x, 'cpu')", tmp_path / "x")
    assert (done.returncode, done.stderr) == (0, "")
    assert np.array_equal(at.load(tmp_path / "x").result(), np.arange(5_000_000))


def test_a_program_that_ends_waits_for_a_thread_that_is_freeing_something():
    code = """
    import time
    from asynctensor._runtime.threads import workers

    class SlowToFree:
        def __del__(self):
            time.sleep(0.2)
            print("freed", flush=True)

    workers.submit([SlowToFree()].clear)
    """
    assert run_python(code).stdout == "freed\n"


def test_a_worker_process_that_ends_finishes_its_saves(tmp_path):
    code = """
    import multiprocessing, sys, numpy as np, asynctensor as at
    worker = multiprocessing.get_context("fork").Process(target=lambda: at.save(np.arange(9_000_000), sys.argv[1]))
    worker.start(); worker.join()
    """
    assert run_python(code, tmp_path / "x").returncode == 0
    assert at.load(tmp_path / "x").result()[-1] == 8_999_999


def test_a_failure_that_is_held_to_the_end_is_logged(tmp_path):
    done = run_python("import asynctensor as at, numpy, sys; t = at.save(numpy.ones(3), sys.argv[1])", tmp_path / "a/b")
    assert "nobody waited" in done.stderr
    assert "FileNotFoundError" in done.stderr


def test_fork_during_a_save(tmp_path):
    code = """
if (child := os.fork()) == 0:
    try:
        parent.result()
    except RuntimeError:
        assert at.statistics().staging_in_use == 0
        at.save(at.tensor_copy(np.arange(4_000_000), "sim:1").result(), sys.argv[2]).result()
        import gc; gc.collect()
        sys.exit(0)
    sys.exit(3)
gate.set()
assert os.waitpid(child, 0)[1] == 0
parent.result()
"""
    done = run_python(HELD_SAVE + code, tmp_path / "parent", tmp_path / "child")
    assert done.returncode == 0, done.stderr
    assert np.array_equal(at.load(tmp_path / "parent").result(), np.arange(5_000_000))
    assert np.array_equal(at.load(tmp_path / "child").result(), np.arange(4_000_000))


def test_import_and_a_plain_save_load_nothing_heavy(tmp_path):
    code = """
    import sys, asynctensor as at, numpy
    at.save({"x": numpy.ones(3)}, sys.argv[1]).result(); at.load(sys.argv[1]).result()
    heavy = {"torch", "jax", "cupy", "paddle", "ml_dtypes", "google", "rich", "obstore", "starlette", "lightning"}
    print(sorted(heavy & {name.partition(".")[0] for name in sys.modules if name != "google"}))
    """
    assert run_python(code, tmp_path / "x").stdout == "[]\n"


def test_every_size_may_be_text(tmp_path):
    from asynctensor.integrations.torch import offload_activations

    arrays = [noise(600), noise(600)]
    assert [each.base.shape for each in at.flatten(arrays, fusion_bytes="1kB").result()] == [(600,), (600,)]
    with pytest.raises(at.LimitError, match="max_bytes is 1001"):
        at.loads(at.dumps(arrays), max_bytes="1.001kB")
    with at.create(tmp_path / "x", {}, block_bytes="64KiB"), offload_activations(in_flight_bytes="1G", min_bytes="0"):
        pass
    with pytest.raises(ValueError, match=r"block_bytes is 64000; .* such as 64KiB"):
        at.create(tmp_path / "x", {}, block_bytes="64KB")
    for text in "64 megs", "1.5":
        with pytest.raises(ValueError, match=f"chunk_bytes is '{text}', which is not a size such as"):
            at.configure(chunk_bytes=text)


@pytest.mark.parametrize(
    "options", [{"staging_bytes": 5}, {"lanes": 0}, {"chunk_bytes": 1.5}, {"direct_io": "maybe"}, {"lanes": True}]
)
def test_bad_settings_change_nothing(options):
    from asynctensor._runtime.settings import settings

    before = settings()
    with pytest.raises(ValueError, match=next(iter(options))):
        at.configure(**{"chunk_bytes": 8192, **options})
    assert settings() == before


def test_settings_from_the_environment(monkeypatch):
    monkeypatch.setenv("ASYNCTENSOR_STAGING_BYTES", "1MiB")
    at.configure(staging_bytes=None)
    at.tensor_copy(noise(20 * MIB), "sim:0").result()
    assert 0 < at.statistics().staging_peak <= MIB
    monkeypatch.setenv("ASYNCTENSOR_LANES", "many")
    with pytest.raises(ValueError, match="ASYNCTENSOR_LANES is 'many'"):
        at.configure(lanes=None)
    monkeypatch.delenv("ASYNCTENSOR_LANES")


def test_the_tightest_cpu_quota_counts(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "self").write_text("0::/a/b\n")
    for folder, quota in ((".", "max 100000"), ("a", "250000 100000"), ("a/b", "800000 100000")):
        (tmp_path / folder / "cpu.max").write_text(quota)
    assert cpu_quota(str(tmp_path), str(tmp_path / "self")) == 2.5


def test_trace_shows_every_stage_and_the_path_chosen(tmp_path):
    x = at.tensor_copy(noise(20 * MIB), "sim:0").result()
    before = at.statistics().routes
    with at.trace(tmp_path / "trace.json"):
        at.save(x, tmp_path / "x").result()
        at.load(tmp_path / "x", "sim:1").result()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"download", "hash", "write", "sync", "commit", "read", "upload"} <= {each["name"] for each in events}
    assert all(each["args"]["way"] in ("direct", "buffered") for each in events if each["name"] == "write")
    after = at.statistics().routes
    assert [after[route] - before.get(route, 0) for route in ("sim:0->file", "file->sim:1")] == [20 * MIB] * 2


def test_released_that_is_first_read_in_a_forked_child_raises(tmp_path):
    code = """
if os.fork() == 0:
    try:
        parent.released.result(5)
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
gate.set()
os.wait()
"""
    assert "forked from" in run_python(HELD_SAVE + code, tmp_path / "x").stdout


def test_a_framework_that_another_thread_is_importing_does_not_fail_a_save(tmp_path):
    code = """
    import pathlib, sys, types, asynctensor as at
    sys.modules["jax"] = types.ModuleType("jax")  # as it is when its import has just begun
    at.save({"data": pathlib.Path("corpus")}, sys.argv[1]).result()
    print(at.load(sys.argv[1]).result()["data"])
    """
    done = run_python(code, tmp_path / "x")
    assert done.stdout == "corpus\n", done.stderr
