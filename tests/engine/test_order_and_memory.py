import asyncio
import gc
import io
import threading
from contextlib import suppress

import numpy as np
import pytest

import asynctensor as at
from asynctensor._devices.memory import copy_bytes
from tests.support import KIB, MIB, assert_same, eventually, held_stream, noise


def produce(sim, stream, tensor, values):
    """Queue a kernel that writes `values` into a tensor of sim:0."""
    address = tensor._region().address
    stream.launch(lambda: copy_bytes(sim._reach(0, address, values.nbytes), values.ctypes.data, values.nbytes))


@pytest.mark.parametrize(("nbytes", "waits"), [(KIB, True), (20 * MIB, True), (20 * MIB, False)])
def test_a_source_is_read_after_its_producer_and_only_by_the_stream_wait(sim, nbytes, waits):
    x, values = at.tensor_copy(np.zeros(nbytes, np.uint8), "sim:0").result(), noise(nbytes)
    if not waits:
        sim.wait_event = lambda *_: None
    with held_stream() as stream:
        produce(sim, stream, x, values)
        transfer = at.tensor_copy(x, "cpu", framework="numpy")
        if waits:
            del x
            gc.collect()
        else:
            eventually(lambda: transfer.progress[0] == nbytes)
    if waits:
        assert np.array_equal(transfer.result(60), values)
    else:
        with suppress(at.SourceChanged):  # unless the last sample too was read after the producer
            assert not np.array_equal(transfer.result(60), values)
    at.synchronize("sim:0").result(60)


@pytest.mark.parametrize("verb", ["copy", "load"])
@pytest.mark.parametrize("waits", [True, False])
def test_fresh_memory_is_written_after_the_work_that_may_still_use_it(sim, tmp_path, verb, waits):
    values = noise(KIB)
    at.save(values, tmp_path / "x").result()
    if not waits:
        sim.wait_event = lambda *_: None
    with held_stream():
        transfer = at.tensor_copy(values, "sim:0") if verb == "copy" else at.load(tmp_path / "x", "sim:0")
        eventually(lambda: sim.memory_in_use() and (waits or transfer.done()))
    at.synchronize("sim:0").result(60)
    assert np.array_equal(at.tensor_copy(transfer.result(), "cpu").result().numpy(), values) == waits


def test_cancelled_twice_nothing_is_freed_early(sim):
    async def main():
        x = await at.tensor_copy(noise(2 * MIB), "sim:0")
        with held_stream():
            task = asyncio.create_task(at.tensor_copy(x, "cpu"))
            del x
            eventually(lambda: at.statistics().staging_in_use)
            for _ in range(2):
                await asyncio.sleep(0.01)
                task.cancel()
            gc.collect()
            assert sim.memory_in_use() == 2 * MIB
        await asyncio.wait([task])
        await at.synchronize("sim:0")  # raises if freed memory was touched
        return task.cancelled()

    assert asyncio.run(main())


@pytest.mark.parametrize("nbytes", [100, 3 * MIB])
def test_overlapping_transfers_take_effect_in_call_order(sim, tmp_path, nbytes):
    first, second, host = noise(nbytes, 1), noise(nbytes, 2), np.zeros(nbytes, np.uint8)
    there = at.tensor_copy(first, "sim:0").result()
    with held_stream():
        at.tensor_copy(there, out=host)
        saved = at.save(host, tmp_path / "x")
        early = at.tensor_copy(host[10:])
        at.tensor_copy(second, out=host)
        late = at.tensor_copy(host)
        loaded = at.load(tmp_path / "x")
        at.save(second, tmp_path / "." / "x")
        assert_same(at.tensor_copy(second).result(60), second)  # one that shares nothing overtakes
        assert not (saved.done() or early.done() or late.done())
    assert_same(early.result(60), first[10:])
    assert_same(loaded.result(60), first)
    assert_same(late.result(60), second)
    assert_same(at.load(tmp_path / "x").result(60), second)


def test_results_are_not_staging(device, tmp_path):
    at.configure(staging_bytes=4 * MIB)
    tree = {str(index): np.full(MIB, index, np.uint8) for index in range(64)}
    at.save(at.tensor_copy(tree, device).result(), tmp_path / "x").result()
    with at.open(tmp_path / "x") as file:
        kept = list(file.stream(device))
    assert [name for name, _ in kept] == list(tree)
    for name, array in kept:
        assert_same(array, tree[name])
    assert 0 < at.statistics().staging_peak <= 4 * MIB


def test_a_thousand_uploads_stay_under_the_cap(device):
    at.configure(staging_bytes=2 * MIB)
    sources = [noise(40 * KIB + index, index) for index in range(1000)]
    moved = [transfer.result(60) for transfer in [at.tensor_copy(each, device) for each in sources]]
    assert 0 < at.statistics().staging_peak <= 2 * MIB
    for back, source in zip(at.tensor_copy(moved, "cpu", framework="numpy").result(), sources, strict=True):
        assert np.array_equal(back, source)


def test_pinned_memory_and_buffered_files_need_no_staging(device, tmp_path):
    x = at.tensor_copy(noise(20 * MIB), "pinned").result()
    at.configure(staging_bytes=None, direct_io="off")
    at.tensor_copy(at.tensor_copy(x, device).result(), out=x).result()
    at.save(x, tmp_path / "x").result()
    assert_same(at.load(tmp_path / "x").result(), noise(20 * MIB))
    assert at.statistics().staging_peak == 0


def test_small_tensors_travel_packed(sim):
    calls, queue = [], sim._queue
    sim._queue = lambda *arguments: (calls.append(1), queue(*arguments))
    at.tensor_copy(at.tensor_copy([noise(KIB, seed) for seed in range(1000)], "sim:0").result(), "cpu").result()
    assert len(calls) == 2


@pytest.mark.parametrize("host", ["cpu", "pinned"])
def test_only_a_few_bulk_chunks_are_queued_and_a_small_copy_passes_them(sim, host):
    at.configure(chunk_bytes=MIB)
    bulk, small = at.tensor_copy([noise(40 * MIB), noise(4 * KIB)], "sim:0").result()
    calls, queue = [], sim._queue
    sim._queue = lambda *arguments: (calls.append(1), queue(*arguments))
    with held_stream():
        slow = at.tensor_copy(bulk, host)
        eventually(lambda: len(calls) == 1 + 4)  # the first reads the sample
        with sim.use_stream(0, sim.create_stream(0)):
            quick = at.tensor_copy(small, host)
        quick.result(60)
        at.tensor_copy(noise(20 * MIB)).result(60)  # nor does a stalled device hold the lanes
        assert (len(calls), slow.done()) == (6, False)
    slow.result(60)


def test_downloads_overlap_writes_and_a_stalled_sink_holds_no_staging(sim):
    class Stalled(io.BytesIO):
        def write(self, data):
            if len(data) > MIB:
                gate.wait(60)
            return super().write(data)

    gate, sink, x = threading.Event(), Stalled(), noise(10 * MIB)
    transfer = at.save(at.tensor_copy(x, "sim:0").result(), sink)
    transfer.released.result(60)  # all of it has left the device while the first write is still going
    eventually(lambda: at.statistics().staging_in_use == 0)
    assert not transfer.done()
    gate.set()
    transfer.result(60)
    assert_same(at.load(sink.getvalue()).result(), x)


def test_a_save_finishes_while_the_loop_is_blocked(device, tmp_path):
    async def main():
        transfer = at.save(await at.tensor_copy(noise(20 * MIB), device), tmp_path / "x")
        eventually(transfer.done)

    asyncio.run(main())
    assert_same(at.load(tmp_path / "x").result(), noise(20 * MIB))
