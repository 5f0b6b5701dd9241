"""`Stager`, and the snapshots that it shares with the Lightning plug-in."""

import gc
import threading
import weakref
from collections import deque

import numpy as np
import pytest

import asynctensor as at
from asynctensor._background import HostMemory, host_memory, snapshot_tree
from asynctensor._devices.channels import current_streams, record_event
from tests.support import MIB, assert_same, eventually, held_stream, pattern

torch = pytest.importorskip("torch")

import torch.distributed.checkpoint as dcp  # noqa: E402

from asynctensor.integrations.dcp import Reader, Stager, Writer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class HeldWriter(Writer):
    def __init__(self, path):
        super().__init__(path)
        self.go = threading.Event()

    def write_data(self, plan, planner):
        assert self.go.wait(60)
        return super().write_data(plan, planner)


@pytest.fixture
def blocks(monkeypatch):
    """Every block of snapshot memory that is made."""
    made, real = [], host_memory.HostBlock
    monkeypatch.setattr(host_memory, "HostBlock", lambda *args, **kw: made.append(real(*args, **kw)) or made[-1])
    return made


def test_overlapping_uploads_each_keep_the_state_of_their_call(tmp_path):
    def new_state():
        return {"w": torch.zeros(MIB), "pair": (torch.zeros(2), 0), "log": [], "seen": deque(), "array": np.zeros(2)}

    state, stager = new_state(), Stager()
    writers, uploads = [HeldWriter(tmp_path / str(step)) for step in range(3)], []
    for step, writer in enumerate(writers):
        uploads.append(dcp.async_save(state, storage_writer=writer, async_stager=stager).upload_completion)
        for array in (state["w"], state["pair"][0], state["array"]):
            array += 1
        state["log"].append(step)
        state["seen"].append(step)
    stager.close()
    for step, (writer, upload) in enumerate(zip(writers, uploads, strict=True)):
        writer.go.set()
        upload.result()
        saved = new_state() | {"array": None}
        dcp.load(saved, storage_reader=Reader(tmp_path / str(step)))
        assert all((array == step).all() for array in (saved["w"], saved["pair"][0], saved["array"]))
        assert saved["log"] == list(saved["seen"]) == list(range(step))
        assert sum(file.stat().st_size for file in (tmp_path / str(step)).iterdir()) < 5 * MIB


def test_memory_is_reused_after_an_upload_without_a_collection(tmp_path, blocks):
    stager, state = Stager(), {"w": torch.ones(MIB)}
    gc.disable()
    try:
        for _ in range(3):
            response = dcp.async_save(state, storage_writer=Writer(tmp_path), async_stager=stager)
            response.upload_completion.result()
            eventually(lambda: stager._memory._cache._blocks)
    finally:
        gc.enable()
    assert len(blocks) == 1
    stager.close()
    assert blocks[0]._memory is None


def test_memory_grows_with_the_state_and_outlives_the_stager(blocks):
    stager = Stager()
    stager.stage({"w": torch.ones(10)}).result()
    eventually(lambda: stager._memory._cache._blocks)
    view = stager.stage({"w": torch.ones(MIB)}).result()["w"][-3:]
    stager = None
    assert view.tolist() == [1, 1, 1] and [block._memory is None for block in blocks] == [True, False]
    del view
    eventually(lambda: blocks[1]._memory is None)


def test_the_staged_state_has_the_shape_of_the_original():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    tied = torch.randn(4, 5).bfloat16()
    extras = {"a": tied, "b": tied, "t": tied.T, "none": torch.empty(0, 2), "conj": torch.randn(2).cfloat().conj()}
    state = {"model": model.state_dict(), "parameter": model[0].weight, **extras}
    staged = Stager().stage(state).result()
    torch.testing.assert_close(staged, state, rtol=0, atol=0)
    assert staged["model"]._metadata == state["model"]._metadata and staged["parameter"].requires_grad
    assert staged["a"].data_ptr() == staged["b"].data_ptr() != tied.data_ptr()


def test_the_originals_are_not_kept_alive():
    stager, tensor = Stager(), torch.ones(MIB)
    staged, original = stager.stage({"w": tensor}).result(), weakref.ref(tensor)
    del tensor
    eventually(lambda: original() is None)
    assert staged["w"].sum() == MIB


@pytest.mark.parametrize("bad", [threading.Lock(), torch.ones(2).to_sparse()], ids=["lock", "sparse"])
def test_a_leaf_that_cannot_be_copied_is_named_at_the_call(bad):
    with pytest.raises(TypeError, match=r"'odd\.one'"):
        Stager().stage({"odd": {"one": bad}})


def test_a_device_snapshot_sits_between_earlier_and_later_work_of_the_stream(sim):
    before, after = pattern(MIB), pattern(MIB, seed=1)
    on_device, produced, later = (at.tensor_copy(each, "sim:0").result() for each in (after * 0, before, after))
    on_host, place = pattern(100), at.Place("sim:0")
    stream = current_streams(place)[0]

    def overwrite(source):
        sim.copy(0, stream, on_device._region().address, source._region().address, before.nbytes, "local")

    with held_stream():
        overwrite(produced)
        snapshot = snapshot_tree([on_device, on_host], HostMemory(kept=1))
        overwrite(later)
        on_host[:] = 0
        assert not snapshot.filling.done()
    copies = snapshot.result()
    record_event(place, stream).synchronize()
    assert_same(copies[0], before)
    assert_same(copies[1], pattern(100))
    assert_same(on_device, after)


def test_memory_that_cannot_be_pinned_still_takes_a_snapshot(sim, monkeypatch):
    class Unpinnable(host_memory.HostBlock):
        def pin(self, backend, device):
            raise at.DeviceError("too much is pinned")

    monkeypatch.setattr(host_memory, "HostBlock", Unpinnable)
    copies = snapshot_tree([at.tensor_copy(pattern(MIB), "sim:0").result()], HostMemory(kept=1)).result()
    assert_same(copies[0], pattern(MIB))


def test_a_failed_device_fails_the_snapshot(sim):
    on_device = at.tensor_copy(pattern(MIB), "sim:0").result()
    sim.fail()
    with pytest.raises(at.DeviceError):
        snapshot_tree([on_device], HostMemory(kept=1)).result()


@pytest.mark.gpu(torch=True)
def test_a_cuda_state_may_change_at_once(tmp_path):
    weight, stager = torch.zeros(64 * MIB, device="cuda"), Stager()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        torch.cuda._sleep(10**9)
        weight += 1
        response = dcp.async_save({"w": weight}, storage_writer=Writer(tmp_path), async_stager=stager)
        weight += 1
    response.upload_completion.result()
    saved = {"w": torch.empty(64 * MIB)}
    dcp.load(saved, storage_reader=Reader(tmp_path))
    assert (saved["w"] == 1).all()


def test_staging_leaves_a_hand_written_mapping_alone():
    from tests.engine.test_copy import Wrapper

    source, stager = Wrapper(x=(x := torch.ones(3))), Stager()
    staged = stager.stage({"inner": source}).result()["inner"]
    assert (source["x"] is x, staged["x"] is x, staged["x"].tolist()) == (True, False, [1, 1, 1])
    stager.close()
