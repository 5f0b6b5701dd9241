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
    assert sizes[-1] == sizes[3]


def test_a_compacted_table_still_tells_the_replica_of_erasures():
    table = at.MapTensor("int64", "float32", 1)
    table.get([1, 2])
    data = table.export().result()
    replica, compacted = (at.MapTensor.from_export(data).result() for _ in range(2))
    compacted = at.load(stored(compacted)).result()
    compacted.erase([1])
    replica.update(compacted.export(incremental=True).result())
    assert replica.keys().result().tolist() == [2]
