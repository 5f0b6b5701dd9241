"""A seeded state machine: random calls on a table, against the rules written out with plain dicts."""

import random
from collections import Counter

import numpy as np
import pytest

import asynctensor as at
from tests.sparse.tools import as_dict, bare_place, contents, statuses_in
from tests.support import to_numpy

ZEROS = bytes(12)


class Model:
    def __init__(self, first_rows, permit, evict, refresh):
        self.first_rows, self.permit, self.limit, self.refresh = first_rows, permit, evict, refresh
        self.rows, self.stamps, self.counts = {}, {}, Counter()
        self.changes = {}  # key -> (status, when)
        self.clock = self.now = 0
        self.counted_at, self.is_shared = {}, False

    def _store(self, key, row):
        self.rows[key], self.stamps[key], self.changes[key] = row, self.clock, (1, self.now)
        del self.counts[key]

    def get(self, keys, insert):
        if insert:
            self.counts.update(key for key in keys if key not in self.rows)
            for key in keys:
                self.counted_at[key] = self.clock
                if self.counts[key] >= self.permit:
                    self._store(key, self.first_rows[key])
                if self.refresh and key in self.rows:
                    self.stamps[key] = self.clock
        return b"".join(self.rows.get(key, ZEROS if key in self.counts else self.first_rows[key]) for key in keys)

    def put(self, keys, values):
        self.clock += 1
        for key, row in zip(keys, values, strict=True):
            if key in self.rows or self.permit == 1:
                self._store(key, row.tobytes())

    def erase(self, keys):
        for key in keys:
            del self.counts[key]
            if self.rows.pop(key, None) is not None:
                self.changes[key] = (2, self.now)
                if not self.is_shared:
                    del self.changes[key]

    def evict(self):
        expired = [key for key in self.rows if self.limit is not None and self.clock - self.stamps[key] > self.limit]
        self.erase(expired)
        if self.limit is not None:
            self.erase([key for key in self.counts if self.clock - self.counted_at[key] > self.limit])
        return len(expired)

    def update(self, keys, values, statuses):
        self.is_shared = True
        for key, (row, status) in dict(zip(keys, zip(values, statuses, strict=True), strict=True)).items():
            if status != 2:
                self._store(key, row.tobytes())
                del self.changes[key]
            elif self.rows.pop(key, None) is not None:
                self.changes.pop(key, None)
            del self.counts[key]

    def begin_export(self, incremental):
        self.is_shared = True
        self.evict()
        listed = {key: status for key, (status, _) in self.changes.items()} if incremental else self.rows
        self.now += 1
        return {key: (1, self.rows[key]) if key in self.rows else (2, ZEROS) for key in listed}, self.now

    def end_export(self, began):
        self.changes = {key: change for key, change in self.changes.items() if change[1] >= began}


def listing(parts):
    data = at.ExportData(*map(np.concatenate, zip(*parts, strict=True)))
    statuses = statuses_in(data)
    return {key: (statuses[key], row.tobytes()) for key, row in zip(data.keys.tolist(), data.values, strict=True)}


class Machine:
    """`twin` gets the same calls and is never stored, so it shows that a resumed run is identical, order included."""

    def __init__(self, seed, place, folder):
        self.random, self.place, self.folder = random.Random(seed), place, folder
        self.dtype = ("int64", "int32")[seed % 2]
        limits = np.iinfo(self.dtype)
        self.universe = [limits.min, limits.max, *range(-3, 40), *(each << (limits.bits // 2) for each in range(1, 20))]
        permit, evict, refresh = (1, 3, 1, 2)[seed % 4], (None, 4, 6)[seed % 3], seed % 6 >= 4
        options = {"permit_filter_value": permit, "evict_filter_value": evict, "refresh_on_read": refresh, "seed": seed}
        self.table = at.MapTensor(self.dtype, "float32", (3,), place=place, **options)
        self.twin = at.MapTensor(self.dtype, "float32", (3,), **options)
        first = at.MapTensor(self.dtype, "float32", (3,), seed=seed).get(self.universe).result()
        first_rows = {key: row.tobytes() for key, row in zip(self.universe, first, strict=True)}
        self.model = Model(first_rows, permit, evict, refresh)
        self.checkpointers = [at.Checkpointer(folder / name, keep=2, incremental=True) for name in "ab"]
        self.replica = None  # kept by a full export and the deltas after it
        self.step = 0

    def both(self, method, *args):
        getattr(self.twin, method)(*args)
        return getattr(self.table, method)(*args)

    def keys(self, most=12):
        return np.array(self.random.choices(self.universe, k=self.random.randrange(most)), self.dtype)

    def values(self, count):
        return np.random.default_rng(self.random.getrandbits(32)).random((count, 3), np.float32)

    def get(self):
        keys, insert = self.keys(30), self.random.random() < 0.8
        assert to_numpy(self.both("get", keys, insert).result()).tobytes() == self.model.get(keys.tolist(), insert)

    def put(self):
        keys = self.keys(25)
        values = self.values(len(keys))
        self.both("put", keys, values)
        self.model.put(keys.tolist(), values)

    def erase(self):
        keys = self.keys()
        self.both("erase", keys)
        self.model.erase(keys.tolist())

    def evict(self):
        assert self.both("evict").result() == self.model.evict()

    def reserve(self):
        self.table.reserve(self.random.randrange(200))

    def update(self):
        keys = self.keys()
        data = at.ExportData(keys, self.values(len(keys)), np.int32(self.random.choices(range(3), k=len(keys))))
        self.both("update", data)
        self.model.update(keys.tolist(), data.values, data.statuses)
        self.replica = None  # imported rows are in no delta

    def export(self):
        incremental = self.random.random() < 0.7
        expected, began = self.model.begin_export(incremental)
        data = self.table.export(incremental).result()
        assert data.keys.tolist() == self.twin.export(incremental).result().keys.tolist()
        self.exported([data], incremental, expected, began)
        assert self.replica is None or as_dict(self.replica) == self.model.rows

    def export_slices(self):
        incremental, rows = self.random.random() < 0.7, self.random.randint(3, 20)
        expected, began = self.model.begin_export(incremental)
        parts, slices = [], [each.export_slices(incremental, rows=rows) for each in (self.table, self.twin)]
        self.put()
        for (data, last), (same, _) in zip(*slices, strict=True):
            parts.append(data)
            assert data.keys.tolist() == same.keys.tolist()
            assert last == (sum(len(part.keys) for part in parts) == len(expected))
            self.random.choice([self.get, self.put, self.erase, self.evict])()
            if self.random.random() < 0.1 and not last:
                return
        self.exported(parts, incremental, expected, began)

    def exported(self, parts, incremental, expected, began):
        assert listing(parts) == expected
        self.model.end_export(began)
        if not incremental:
            self.replica = at.MapTensor(self.dtype, "float32", (3,))
        for data in parts if self.replica is not None else ():
            self.replica.update(data)

    def checkpoint(self):
        self.step += 1
        checkpointer = self.random.choice(self.checkpointers)
        checkpointer.save(self.step, {"table": self.table}).result().result()
        restored = checkpointer.restore(place=self.place).result()[1]["table"]
        assert contents(restored) == contents(self.twin)
        if self.random.random() < 0.3:
            self.table = restored

    def save_and_load(self):
        at.save(self.table, self.folder / "table.safetensors", durable=False).result()
        self.table = at.load(self.folder / "table.safetensors", self.place).result()

    def check(self):
        keys, _, statuses = seen = contents(self.table)
        assert seen == contents(self.twin)
        assert as_dict(self.table) == self.model.rows
        assert statuses == [int(key in self.model.changes) for key in keys]
        assert (len(self.table), self.table.place) == (len(self.model.rows), self.place)

    def run(self, steps):
        weights = {self.get: 10, self.put: 8, self.erase: 5, self.evict: 1, self.reserve: 1, self.update: 1}
        weights |= {self.export: 4, self.export_slices: 2, self.checkpoint: 3, self.save_and_load: 0.5, self.check: 3}
        with self.checkpointers[0], self.checkpointers[1]:
            for action in self.random.choices(list(weights), list(weights.values()), k=steps):
                action()
            self.check()


@pytest.mark.parametrize("variant", range(4))
def test_a_table_follows_the_rules(variant, place, tmp_path):
    first_seed = {"cpu": 0, "pinned": 4}.get(place, 8)  # twelve seeds give every combination of the filters
    Machine(first_seed + variant, place, tmp_path).run(150)


@pytest.mark.parametrize("seed", [6, 7])
def test_so_does_one_on_a_backend_without_the_optional_methods(seed, tmp_path):
    Machine(seed, bare_place(), tmp_path).run(150)
