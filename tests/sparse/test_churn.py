"""Keys that come and go leave nothing behind, unless a replica must learn of it."""

import io

import numpy as np
import pytest

import asynctensor as at


def stored(table):
    at.save(table, file := io.BytesIO()).result()
    return file.getvalue()


@pytest.mark.parametrize("filters", [{}, {"permit_filter_value": 2, "evict_filter_value": 1}])
def test_a_table_that_is_never_exported_does_not_grow(filters):
    table, sizes = at.MapTensor("int64", "float32", 1, **filters), []
    for turn in range(12):
        keys = np.arange(1000) + 1000 * turn
        table.get(keys)
        if filters:
            table.put([-1], np.ones((1, 1), "float32"))
            table.evict()
        else:
            table.erase(keys)
        sizes.append(len(stored(table)))
        table = at.load(stored(table)).result()
    assert sizes[-1] - sizes[3] < 8 * 32  # each load adds a number to `origins`


def test_a_compacted_table_still_tells_the_replica_of_erasures():
    table = at.MapTensor("int64", "float32", 1)
    table.get([1, 2])
    data = table.export().result()
    replica, compacted = (at.MapTensor.from_export(data).result() for _ in range(2))
    compacted = at.load(stored(compacted)).result()
    compacted.erase([1])
    replica.update(compacted.export(incremental=True).result())
    assert replica.keys().result().tolist() == [2]


def keys_of(table):
    return sorted(table.keys().result().tolist())


@pytest.mark.parametrize("rows", [1, 100])
@pytest.mark.parametrize("resumed", [False, True])
def test_the_first_delta_updates_a_replica_that_was_loaded_from_a_file(rows, resumed):
    table, stranger = (at.MapTensor("int32", "float32", 1) for _ in range(2))
    table.get([1, 2, 3])
    stranger.get([8])
    replica, fork, stranger = (at.load(stored(each)).result() for each in (table, table, stranger))
    fork.get([9])
    table.erase([1])
    table.get([4])
    if resumed:
        table = at.load(stored(table)).result()
    next(table.export_slices(incremental=True, rows=1))  # abandoned
    for data, _ in table.export_slices(incremental=True, rows=rows):
        for each in (replica, fork, stranger):
            each.update(data).result()
        assert {2, 3} <= set(keys_of(replica))
    assert (keys_of(replica), keys_of(fork), keys_of(stranger)) == ([2, 3, 4], [2, 3, 4, 9], [2, 3, 4, 8])
    assert replica.get([2, 3, 4]).result().tolist() == table.get([2, 3, 4]).result().tolist()
    assert len(table.export(incremental=True).result().keys) == 0


@pytest.mark.parametrize("has_imported", [False, True])
def test_a_reloaded_copy_keeps_its_own_keys_and_loses_those_of_its_resumed_source(has_imported):
    table = at.MapTensor("int64", "float32", 1)
    table.get([1, 2])
    table = at.load(stored(table)).result()
    table.get([3, 4])
    fork = at.load(stored(table)).result()
    fork.get([9])
    if has_imported:
        fork.update((np.array([8]), np.ones((1, 1), "float32"), np.array([1])))
    fork = at.load(stored(fork)).result()
    table.erase([1, 3])
    table = at.load(stored(table)).result()
    stored(table)
    for data, _ in table.export_slices(incremental=True, rows=2):
        fork.update(data)
    assert keys_of(fork) == [2, 4, *[8] * has_imported, 9]


def test_a_cancelled_first_delta_loses_no_erasure():
    table = at.MapTensor("int64", "float32", 1)
    table.get([1, 2])
    replica = at.load(stored(table)).result()
    table.erase([1, 2])
    export = table.export(incremental=True)
    table.keys().result()
    export.cancel()
    replica.update(table.export(incremental=True).result()).result()
    assert keys_of(replica) == []
