"""Statuses, deltas and slices."""

import asyncio

import numpy as np
import pytest

import asynctensor as at
from tests.sparse.tools import as_dict, delta, ids, rows_of, statuses_in, table
from tests.support import eventually


@pytest.mark.asyncio
async def test_a_delta_lists_each_changed_key_once(place):
    m = table(place, range(5))
    assert statuses_in(await m.export()) == dict.fromkeys(range(5), 1)
    m.erase([0, 1, 99])
    m.put(ids(1, 2), rows_of([8, 9]))
    m.get([3, 5])
    assert dict(zip((await m.keys()).tolist(), await m.statuses(), strict=True)) == {1: 1, 2: 1, 3: 0, 4: 0, 5: 1}
    data = await m.export(incremental=True)
    assert statuses_in(data) == {0: 2, 1: 1, 2: 1, 5: 1}
    assert data.values[np.argsort(data.keys), 0].tolist() == [0, 8, 9, 7]
    empty = await m.export(incremental=True)
    assert [(each.shape, each.dtype) for each in empty] == [((0,), "int64"), ((0, 2), "float32"), ((0,), "int32")]


@pytest.mark.asyncio
async def test_a_full_export_forgets_erasures_and_gives_copies():
    m = table(keys=[1, 2])
    m.erase([1])
    data = await m.export()
    data.keys[:], data.values[:] = 5, 5
    assert (delta(m), (await m.get([2])).tolist()) == ({}, [[2, 2.5]])


@pytest.mark.parametrize("form", [at.ExportData._make, tuple, at.ExportData._asdict])
@pytest.mark.asyncio
async def test_from_export_holds_the_live_keys_unchanged(place, form):
    data = at.ExportData(ids(1, 2, 3), rows_of([1, 2, 3]), np.int32([0, 2, 1]))
    m = await at.MapTensor.from_export(form(data), place=place, permit_filter_value=5)
    assert (as_dict(m), m.place, delta(m)) == (as_dict(table(keys=[1, 3])), place, {})


@pytest.mark.asyncio
async def test_slices_show_the_table_as_it_was_at_the_call(place):
    m = table(place, range(10))
    whole = await m.export()
    slices, parts = m.export_slices(rows=4), []
    m.erase([9, 5])
    m.get([20, 21])  # they take the rows of the erased keys
    async for data, last in slices:
        parts.append((data, last))
        m.put(ids(0, 4, 8), rows_of([0, 0, 0], len(parts)))
    assert [(len(data.keys), last) for data, last in parts] == [(4, False), (4, False), (2, True)]
    for column, pieces in zip(whole, zip(*(data for data, _ in parts), strict=True), strict=True):
        assert np.array_equal(np.concatenate(pieces), column)
    assert delta(m) == {0: 1, 4: 1, 8: 1, 20: 1, 21: 1, 5: 2, 9: 2}


def test_an_empty_table_gives_one_empty_last_slice():
    assert [(data.values.shape, last) for data, last in table().export_slices(rows=3)] == [((0, 2), True)]


@pytest.mark.parametrize("taken", [0, 1])
@pytest.mark.asyncio
async def test_abandoned_slices_lose_no_change(taken):
    m = table()
    m.export()
    m.put(ids(*range(4)), rows_of(range(4)))
    m.erase([3])
    slices = m.export_slices(incremental=True, rows=2)
    for _ in range(taken):
        await anext(slices)
    del slices
    assert delta(m) == {0: 1, 1: 1, 2: 1, 3: 2}
    eventually(lambda: not m._table.readers)


@pytest.mark.asyncio
async def test_a_break_at_the_last_slice_completes_the_export():
    m = table(keys=range(4))
    m.erase([3])
    async for _, last in m.export_slices(incremental=True, rows=2):
        m.put(ids(0), rows_of([5]))
        if last:
            break
    assert delta(m) == {0: 1}


@pytest.mark.asyncio
async def test_two_readers_of_one_export_cannot_skip_a_slice():
    m = table(keys=range(4))
    slices = m.export_slices(rows=2)
    with slices._one_reader(), pytest.raises(RuntimeError, match="one at a time"):
        await anext(slices)
    assert [data.keys.tolist() async for data, _ in slices] == [[0, 1], [2, 3]]


@pytest.mark.asyncio
async def test_two_sliced_exports_have_a_cursor_and_a_snapshot_each():
    m = table(keys=range(4))
    first = m.export_slices(rows=1)
    m.put(ids(3), rows_of([30]))
    second = m.export_slices(rows=1)
    m.put(ids(3), rows_of([300]))
    pairs = [(a.values[0, 0], b.values[0, 0]) for (a, _), (b, _) in zip(first, second, strict=True)]
    assert (pairs, delta(m)) == ([(0, 0), (1, 1), (2, 2), (3, 30)], {3: 1})


@pytest.mark.asyncio
async def test_a_failed_export_changes_nothing(sim):
    m = table("sim:0", [1, 2], evict_filter_value=0)
    await m.export()
    await m.put(ids(2), rows_of([2]))
    sim.fail()
    with pytest.raises(at.DeviceError):
        await m.export(incremental=True)
    sim.recover()
    assert (len(m), delta(m)) == (2, {1: 2, 2: 1})


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.asyncio
async def test_an_export_that_ended_but_never_reached_its_task_loses_no_change(incremental):
    m = table(keys=[1, 2, 3])
    await m.export()
    m.put(ids(1), rows_of([5]))
    m.erase([2])
    export = m.export(incremental)
    task = asyncio.create_task(export)
    eventually(export.done)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert delta(m) == {1: 1, 2: 2}


@pytest.mark.asyncio
async def test_cancelling_an_export_that_was_collected_does_nothing():
    m = table(keys=[1])
    export = m.export()
    await export
    assert (export.cancel(), delta(m)) == (False, {})
