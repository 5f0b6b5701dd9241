"""Call order, streams, cancellation and faults."""

import os
import threading
import warnings

import numpy as np
import pytest

import asynctensor as at
from asynctensor._sparse.key_table import KeyTable
from tests.sparse.tools import as_dict, contents, delta, ids, rows_of, table
from tests.support import assert_same, eventually, held_stream, to_numpy


@pytest.fixture
def anyio_backend(every_loop):
    return every_loop


@pytest.mark.anyio
async def test_calls_take_effect_in_call_order_without_awaiting(place):
    m, reads = table(place), []
    for turn in range(20):
        m.put(ids(1), rows_of([turn]))
        reads.append(m.get([1]))
        m.erase([1])
        reads.append(m.get([1], insert_default_value=False))
    assert [to_numpy(await each)[0, 0] for each in reads] == [value for turn in range(20) for value in (turn, 7)]
    assert [last async for _, last in m.export_slices(rows=1)] == [True]


def test_threads_may_share_a_table():
    m = table()

    def fill(first):
        for start in range(first, 4000, 400):
            m.put(np.arange(start, start + 100), rows_of(range(start, start + 100)))

    threads = [threading.Thread(target=fill, args=(first,)) for first in range(0, 400, 100)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert as_dict(m) == as_dict(table(keys=range(4000)))


@pytest.mark.parametrize("where", ["cpu", "sim:0", "sim:1"])
def test_inputs_are_read_after_their_producer(sim, where):
    m = table(where, [0])
    keys, values, real_keys, real_values = at.tensor_copy(
        (ids(0), rows_of([0]), ids(4), rows_of([4])), "sim:0"
    ).result()
    with held_stream() as stream:
        for dst, src in ((keys, real_keys), (values, real_values)):
            sim.copy(0, stream, dst._region().address, src._region().address, 8, "local")
        put, read = m.put(keys, values), m.values()
        with pytest.raises(TimeoutError):
            put.released.result(0.05)
    assert_same(read.result(), rows_of([0, 4]))


def test_inputs_are_ordered_with_other_transfers(sim):
    m, values = table(), rows_of([0])
    source = at.tensor_copy(rows_of([4]), "sim:0").result()
    with held_stream():
        at.tensor_copy(source, out=values)
        m.put(ids(1), values)
        later = at.tensor_copy(rows_of([9]), out=values)
    later.result()
    assert_same(m.get([1]).result(), rows_of([4]))


def test_a_call_cancelled_in_line_lets_none_overtake(sim):
    m = table()
    values = at.tensor_copy(rows_of([4]), "sim:0").result()
    with held_stream():
        m.put(ids(1), values)
        cancelled = [m.erase([1]) for _ in range(1500)] + [m.export()]
        read = m.get([1])
        assert all(each.cancel() for each in cancelled)
        for each in cancelled:
            with pytest.raises(at.TransferCancelled):
                each.result(20)
        assert not read.done()
    assert_same(read.result(), rows_of([4]))
    assert delta(m) == {1: 1}


@pytest.mark.parametrize("call", ["put", "get", "update", "export"])
def test_a_call_cancelled_while_it_runs_changes_nothing(sim, call):
    m = table("sim:0", [1, 2], evict_filter_value=0)
    before, keys, values = contents(m), ids(2, 3), rows_of([8, 9])
    arguments = {"put": (keys, values), "get": (keys,), "update": ((keys, values, np.int32([1, 1])),), "export": ()}
    gate, reached, real = threading.Event(), threading.Event(), sim.record_event

    def record_event(device, stream):
        if threading.current_thread() is not threading.main_thread():
            reached.set()
            gate.wait(20)
        return real(device, stream)

    sim.record_event = record_event
    transfer = getattr(m, call)(*arguments[call])
    assert reached.wait(20)
    transfer.cancel()
    gate.set()
    with pytest.raises(at.TransferCancelled):
        transfer.result()
    assert contents(m) == before
    assert delta(m) == {1: 1, 2: 1}


def test_a_full_device_refuses_growth_and_keeps_the_table(sim):
    m = table("sim:0", range(1000))
    before, more = contents(m), np.arange(990, 1010)
    sim.memory = 12_000
    with pytest.raises(at.DeviceError, match="out of memory"):
        m.put(more, rows_of(more, 1)).result()
    sim.memory = 17_000  # too little to grow by half, but enough for these
    assert contents(m) == before
    m.put(more, rows_of(more)).result()
    sim.memory = None
    assert as_dict(m) == as_dict(table(keys=range(1010)))


@pytest.mark.parametrize("after", range(2))
def test_after_a_fault_the_deltas_still_rebuild_the_table(sim, after):
    m = table("sim:0", [1, 2])
    m.reserve(10)
    replica = at.MapTensor.from_export(m.export().result()).result()
    sim.fail(after)
    with pytest.raises(at.DeviceError):
        m.put(ids(2, 3), rows_of([8, 9])).result()
    sim.recover()
    data = m.export(incremental=True).result()
    replica.update(data)
    assert data.keys.tolist() == [2][:after]
    assert (len(m), as_dict(m)) == (2, as_dict(replica))


def test_a_dropped_table_frees_its_device_memory(sim):
    m = table("sim:0", range(100))
    m.export().result()
    assert sim.memory_in_use()
    del m
    eventually(lambda: sim.memory_in_use() == 0)


def test_growth_is_never_on_the_callers_thread(monkeypatch):
    threads, reindex = set(), KeyTable._reindex
    monkeypatch.setattr(KeyTable, "_reindex", lambda *args: threads.add(threading.current_thread()) or reindex(*args))
    table(keys=range(100)).reserve(10_000).result()
    assert threads
    assert threading.current_thread() not in threads


def test_a_forked_child_has_its_own_copy_of_a_host_table():
    m, on_device = table(keys=[1]), table("sim:0", [1])
    with warnings.catch_warnings(action="ignore"):  # about forking with threads
        child = os.fork()
    if not child:
        status = 1
        try:
            assert m.get([1, 2]).result(20).tolist() == [[1, 1.5], [7, 7]]
            with pytest.raises(RuntimeError, match="forked"):
                on_device.get([1])
            status = 0
        finally:
            os._exit(status)
    assert (os.waitpid(child, 0)[1], len(m)) == (0, 1)
