"""The parts under a table, at sizes that cross their blocks and thresholds."""

import numpy as np
import pytest

from asynctensor._sparse.growing import GrowingArray
from asynctensor._sparse.index import KeyIndex, distinct
from asynctensor._sparse.key_table import KeyTable

COUNT = 100_000
PATTERNS = {
    "random": np.random.default_rng(0).integers(-(2**63), 2**63, COUNT),
    "sequential": np.arange(COUNT) - 5,
    "multiples of 2^32": np.arange(COUNT) << 32,
    "multiples of 2^46": np.arange(COUNT) << 46,
    "equal halves": np.arange(COUNT) * (2**32 + 1),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_no_pattern_of_keys_makes_long_probes(name, monkeypatch):
    keys, index, probes = PATTERNS[name], KeyIndex(COUNT), []
    index.add(keys, np.arange(COUNT))
    stepped = index._stepped
    monkeypatch.setattr(index, "_stepped", lambda at, step: probes.append(len(at)) or stepped(at, step))
    assert np.array_equal(index.find(keys, keys), np.arange(COUNT))
    assert sum(probes) < COUNT / 2


def test_endless_churn_uses_freed_positions_and_slots_again():
    table, batch = KeyTable({}), np.arange(1000)
    for turn in range(100):
        table.make_room(1000)
        table.add(batch + 1000 * turn)
        table.discard(batch + 1000 * (turn - 2))
    assert (table.count, table.extent) == (2000, 3000)
    assert len(table._index._slots) <= 16384
    assert np.flatnonzero(table.find(np.arange(100_000)) >= 0).tolist() == list(range(98_000, 100_000))


@pytest.mark.parametrize("spread", [1, 50, 5000, 2**62])
def test_distinct_gives_last_occurrences_in_order(spread):
    keys = np.random.default_rng(spread).integers(-spread, spread, 20_000)
    chosen, which = distinct(keys)
    assert chosen.tolist() == sorted({key: at for at, key in enumerate(keys.tolist())}.values())
    assert np.array_equal(keys[chosen][which], keys)


@pytest.mark.parametrize("viewed", [False, True])
def test_growth_keeps_the_contents_and_every_view(viewed):
    column, views = GrowingArray(np.int64, (3,)), []
    for count in (10, 100_000, 400_000, 1_000_000):
        column.reserve(count)
        column.array[count - 1] = count
        views += [column.array[count - 1]] if viewed else []
    assert column.array[[9, 99_999, 399_999, 999_999], 2].tolist() == [10, 100_000, 400_000, 1_000_000]
    assert [view[0] for view in views] == ([10, 100_000, 400_000, 1_000_000] if viewed else [])


def test_a_table_that_grows_across_blocks_finds_every_key():
    table, keys = KeyTable({}), np.random.default_rng(1).permutation(600_000) * 3
    for batch in np.split(keys, 12):
        _, ends = table.search(batch)
        table.make_room(len(batch))
        table.add(batch, ends)
    assert np.array_equal(table.find(keys), np.arange(len(keys)))
    assert table.find(keys + 1).max() == -1
    assert np.count_nonzero(table._index._slots >= 0) == len(keys)
