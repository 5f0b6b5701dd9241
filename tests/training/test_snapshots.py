"""When `save` comes back, what it has copied by then, and the memory that it takes."""

import asyncio
import json
import threading
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import asynctensor as at
from asynctensor._background import copying, host_memory
from asynctensor._background import reserved as snapshot
from asynctensor._devices.context import channels_of
from asynctensor._engine.plans import write as write_plan
from asynctensor._interop.frameworks.registry import TENSOR
from asynctensor._runtime import cgroups
from asynctensor._runtime.settings import cpu_quota
from tests.support import KIB, MIB, assert_same, held_stream, noise, pattern
from tests.training.helpers import commit, held_writes, on, restored, state_of

pytestmark = pytest.mark.usefixtures("as_if_large")


def queue_fill(sim, stream, tensor, values):
    """Work of the caller's own, as a kernel is: the engine knows nothing of it."""
    sim.copy(0, stream, tensor._region().address, values.ctypes.data, values.nbytes, "upload")


def saved_despite_the_next_step(root, sim, mode, seconds=0.3):
    before, after = pattern(50_000), pattern(50_000, seed=1)
    weights = on("sim:0", np.zeros_like(before))
    with at.Checkpointer(root, snapshot=mode) as checkpoints:
        commit(checkpoints, 0, weights)
        gate, overtaken = threading.Event(), threading.Event()
        channels_of(at.Place("sim:0")).channel("snapshot").stream.launch(gate.wait, 60)
        with held_stream() as stream:
            queue_fill(sim, stream, weights, before)
            checkpoints.save(1, weights).result(60)  # with both streams held, so the host has waited for neither
            queue_fill(sim, stream, weights, after)
            stream.launch(overtaken.set)
        overtaken.wait(seconds)
        gate.set()
        return np.array_equal(restored(checkpoints, framework="numpy")[1], before)


@pytest.mark.parametrize("mode", ["auto", "device", "host"])
def test_the_fence_holds_back_the_next_step(tmp_path, sim, mode):
    assert saved_despite_the_next_step(tmp_path, sim, mode)


@pytest.mark.parametrize("mode", ["device", "host"])
def test_without_the_fence_the_next_step_overtakes(tmp_path, sim, mode, monkeypatch):
    monkeypatch.setattr(copying, "order_after", lambda place, stream, events: None)
    with pytest.raises(at.SourceChanged):
        saved_despite_the_next_step(tmp_path, sim, mode, seconds=60)


def test_a_later_transfer_from_another_stream_waits_for_the_snapshot(tmp_path, sim):
    before = pattern(1000)
    weights = on("sim:0", before)
    with at.Checkpointer(tmp_path) as checkpoints:
        with held_stream():
            checkpoints.save(1, weights).result(60)
            with sim.use_stream(0, sim.create_stream(0)):
                overwrite = at.tensor_copy(np.zeros_like(before), out=weights)
            with pytest.raises(TimeoutError):
                overwrite.result(0.1)
        overwrite.result(60)
        assert_same(restored(checkpoints)[1], before)


@pytest.mark.parametrize("mode", ["device", "host", "none"])
def test_the_state_may_change_once_save_is_back(tmp_path, device, mode, monkeypatch):
    before = noise(3 * MIB)
    state = {"device": on(device, before), "host": before.copy()}
    with at.Checkpointer(tmp_path, snapshot=mode) as checkpoints:
        with nullcontext() if mode == "none" else held_writes(monkeypatch):
            checkpoints.save(1, state).result(60)
            state["host"][:] = 0
            at.tensor_copy(state["host"], out=state["device"]).result(60)
        for array in restored(checkpoints)[1].values():
            assert_same(array, before)


@pytest.mark.gpu(torch=True)
@pytest.mark.parametrize("mode", ["device", "host", "none"])
def test_kernels_on_a_side_stream_are_fenced(tmp_path, mode):
    with at.Checkpointer(tmp_path, snapshot=mode) as checkpoints, torch.cuda.stream(torch.cuda.Stream()):
        weights = torch.zeros(64 * MIB, device="cuda")
        torch.cuda._sleep(10**8)
        weights += 1
        checkpoints.save(1, weights).result()
        weights += 1
        assert restored(checkpoints, place="cuda")[1].eq(1).all()


@pytest.mark.parametrize("mode", ["device", "host"])
def test_a_slow_producer_whose_result_is_dropped(tmp_path, sim, mode):
    """Case 9."""
    values = pattern(50_000)
    with at.Checkpointer(tmp_path, snapshot=mode) as checkpoints:
        x = at.empty(values.shape, values.dtype, "sim:0")
        with held_stream() as stream:
            queue_fill(sim, stream, x, values)
            checkpoints.save(1, x).result(60)
            del x
        assert_same(restored(checkpoints)[1], values)
    assert sim.memory_in_use() == 0


@pytest.mark.asyncio
async def test_a_save_cancelled_twice_ends_only_when_the_device_has(tmp_path, sim):
    """Case 9."""
    async with at.Checkpointer(tmp_path, snapshot="none") as checkpoints:
        x = on("sim:0", pattern(1000))
        with held_stream():
            task = asyncio.create_task(checkpoints.save(1, x))
            del x
            while not at.statistics().staging_in_use:
                await asyncio.sleep(0.002)
            for _ in range(2):
                await asyncio.sleep(0.05)
                task.cancel()
            await asyncio.sleep(0.05)
            assert (task.done(), sim.memory_in_use()) == (False, 4000)
        with pytest.raises(asyncio.CancelledError):
            await task
        await (await checkpoints.save(2, state_of(2)))
    assert [each.name for each in tmp_path.glob("step-*")] == [checkpoints.path(2).name]


def test_without_a_snapshot_save_waits_for_the_writes(tmp_path, sim, monkeypatch):
    weights = on("sim:0", noise(64 * KIB))
    with at.Checkpointer(tmp_path, snapshot="none") as checkpoints:
        with held_writes(monkeypatch) as reached:
            saving = checkpoints.save(1, weights)
            assert reached.wait(60)
            assert (saving.done(), sim.memory_in_use()) == (False, 64 * KIB)
        saving.result()


@pytest.mark.parametrize(("mode", "extra"), [("auto", 0), ("device", 1), ("host", 0)])
def test_memory_is_reused_and_a_save_that_finds_it_taken_waits(tmp_path, sim, mode, extra, monkeypatch):
    blocks = []
    monkeypatch.setattr(
        host_memory, "HostBlock", lambda *a, make=host_memory.HostBlock, **k: blocks.append(0) or make(*a, **k)
    )
    states = [{"device": on("sim:0", noise(64 * KIB, step)), "host": noise(KIB, step)} for step in range(3)]
    with at.Checkpointer(tmp_path, snapshot=mode) as checkpoints:
        with held_writes(monkeypatch) as reached:
            first, *later = [checkpoints.save(step, state) for step, state in enumerate(states)]
            assert reached.wait(60)
            assert (first.done(), later[0].done()) == (True, False)
        checkpoints.wait().result()
        assert (sim.memory_in_use(), len(blocks)) == ((3 + extra) * 64 * KIB, 1)
        for step, state in enumerate(states):
            for name, array in restored(checkpoints, step, framework="numpy")[1].items():
                assert_same(array, state[name])
    assert sim.memory_in_use() == 3 * 64 * KIB


@pytest.mark.parametrize(("knows_free_memory", "copied"), [(True, 3), (False, 0)])
def test_a_full_device_falls_back_to_the_host(tmp_path, sim, monkeypatch, knows_free_memory, copied):
    arrays = [noise(64 * KIB, seed) for seed in range(8)]
    state = on("sim:0", arrays)
    sim.memory = 13 * 64 * KIB  # room for five, less the headroom
    if not knows_free_memory:
        monkeypatch.setattr(sim, "free_memory", lambda device: None)
    with at.Checkpointer(tmp_path, snapshot="device") as checkpoints:
        with held_writes(monkeypatch), held_stream():
            checkpoints.save(1, state).result(60)
            assert sim.memory_in_use() == (8 + copied) * 64 * KIB
        for actual, expected in zip(restored(checkpoints)[1], arrays, strict=True):
            assert_same(actual, expected)


def test_a_full_host_falls_back_to_streaming(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "spare_on_host", lambda: 100 * KIB)
    state = [noise(64 * KIB, seed) for seed in range(3)]
    with at.Checkpointer(tmp_path) as checkpoints:
        with held_writes(monkeypatch) as reached:
            saving = checkpoints.save(1, state)
            assert reached.wait(60)
            assert not saving.done()
        saving.result()
        for array in state:
            array[:] = 0
        for seed, array in enumerate(restored(checkpoints)[1]):
            assert_same(array, noise(64 * KIB, seed))


CONTROL_GROUPS = {
    "version 2": {
        "proc/self/cgroup": "0::/job/task\n",
        "groups/job/task/memory.max": "max\n",
        "groups/job/memory.max": "5000\n",
        "groups/job/memory.current": "4000\n",
        "groups/job/memory.stat": "anon 1000\nactive_file 1000\ninactive_file 2000\n",
    },
    "version 1": {
        "proc/self/cgroup": "5:cpu,cpuacct:/other\n4:memory:/job/task\n0::/\n",
        "groups/memory/job/task/memory.limit_in_bytes": "9223372036854771712\n",
        "groups/memory/job/task/memory.usage_in_bytes": "4000\n",
        "groups/memory/job/memory.limit_in_bytes": "5000\n",
        "groups/memory/job/memory.usage_in_bytes": "4000\n",
        "groups/memory/job/memory.stat": "active_file 0\ntotal_active_file 1000\ntotal_inactive_file 2000\n",
    },
    "version 1 in a container": {
        "proc/self/cgroup": "4:memory:/docker/0123\n",
        "groups/memory/memory.limit_in_bytes": "5000\n",
        "groups/memory/memory.usage_in_bytes": "1000\n",
    },
}


@pytest.mark.parametrize("kind", CONTROL_GROUPS)
def test_spare_host_memory_heeds_the_control_group(tmp_path, kind):
    files = {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n", **CONTROL_GROUPS[kind]}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroups.spare_on_host(tmp_path / "proc", tmp_path / "groups") == 3000
    assert cgroups.spare_on_host(tmp_path / "proc", tmp_path / "none") == 6000 * KIB


def test_a_cpu_quota_of_version_1(tmp_path):
    (group := tmp_path / "cpu" / "job").mkdir(parents=True)
    (tmp_path / "self").write_text("5:cpu,cpuacct:/job/task\n")
    for folder, quota in ((group.parent, "-1"), (group, "150000")):
        (folder / "cpu.cfs_quota_us").write_text(quota)
        (folder / "cpu.cfs_period_us").write_text("100000")
    assert cpu_quota(str(tmp_path), str(tmp_path / "self")) == 1.5


def test_a_state_may_grow_and_shrink(tmp_path, place):
    with at.Checkpointer(tmp_path) as checkpoints:
        for step, size in enumerate([KIB, 3 * MIB, 5]):
            commit(checkpoints, step, on(place, noise(size, step)))
            assert_same(restored(checkpoints)[1], noise(size, step))


def test_a_host_snapshot_is_written_directly_from_where_it_lies(tmp_path, monkeypatch):
    at.configure(direct_io="on")
    monkeypatch.setattr(write_plan.WritePlan, "_gather", None)
    state = {"a": noise(9 * MIB + 1), "b": pattern(1001, "float64"), "c": noise(9 * MIB + 3), "d": pattern(7)}
    with at.trace(tmp_path / "trace.json"), at.Checkpointer(tmp_path / "run") as checkpoints:
        commit(checkpoints, 0, state)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(each["args"]["bytes"] for each in events if each["name"] == "write") == 18 * MIB + 8040


def test_waiting_for_a_device_does_not_wait_for_the_disk(tmp_path, device, monkeypatch):
    with at.Checkpointer(tmp_path) as checkpoints, held_writes(monkeypatch):
        pending = checkpoints.save(1, on(device, pattern(10))).result()
        at.synchronize(device).result(60)
        assert not pending.done()


def test_a_device_fault_after_save_is_back_is_raised_later(tmp_path, sim):
    weights = on("sim:0", pattern(1000))
    with at.Checkpointer(tmp_path) as checkpoints:
        commit(checkpoints, 1)
        with held_stream():
            sim.fail()
            checkpoints.save(2, weights).result(60)
        with pytest.raises(at.DeviceError):
            checkpoints.wait().result()
        assert checkpoints.steps() == [1]


def test_each_device_has_its_own_snapshot(tmp_path, sim):
    state = [on(f"sim:{index}", noise(KIB, index)) for index in range(2)]
    with at.Checkpointer(tmp_path, snapshot="device") as checkpoints:
        with held_stream("sim:1"):
            checkpoints.save(0, state).result(60)
            assert (sim.memory_in_use(0), sim.memory_in_use(1)) == (2 * KIB, 2 * KIB)
        for index, array in enumerate(restored(checkpoints)[1]):
            assert_same(array, noise(KIB, index))


def test_jax_arrays_on_a_device_are_copied(tmp_path, sim, monkeypatch):
    monkeypatch.setattr(snapshot, "JAX", TENSOR)  # JAX has no arrays on the simulated device
    weights = on("sim:0", noise(KIB))
    with at.Checkpointer(tmp_path) as checkpoints:
        with held_writes(monkeypatch):
            checkpoints.save(0, weights).result(60)
            at.tensor_copy(np.zeros(KIB, "u1"), out=weights).result(60)
        assert_same(restored(checkpoints, framework="numpy")[1], noise(KIB))


def test_jax_arrays_on_the_host_need_no_copy(tmp_path, monkeypatch):
    jax = pytest.importorskip("jax")
    monkeypatch.setattr(host_memory, "HostBlock", None)
    with at.Checkpointer(tmp_path) as checkpoints:
        weights = jax.numpy.arange(1000.0, device=jax.devices("cpu")[0]) * 2
        with held_writes(monkeypatch):
            checkpoints.save(0, weights).result(60)
            jax.jit(lambda x: x + 1, donate_argnums=0)(weights).block_until_ready()
        back = restored(checkpoints)[1]
    assert isinstance(back, jax.Array)
    assert_same(back, np.arange(1000, dtype=np.float32) * 2)
