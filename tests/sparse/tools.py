"""Short ways to fill and read small tables."""

import numpy as np

import asynctensor as at


def ids(*keys):
    return np.array(keys, np.int64)


def rows_of(keys, offset=0):
    """Rows of two floats that tell which key they were made for."""
    return (np.asarray(keys, np.float32)[:, None] + np.float32([0, 0.5]) + offset).astype(np.float32)


def table(place="cpu", keys=(), **options):
    made = at.MapTensor("int64", "float32", (2,), place=place, **{"default_value": 7, **options})
    if len(keys):
        made.put(ids(*keys), rows_of(keys)).result()
    return made


def contents(m):
    """Everything that can be read without changing a status, in order."""
    return m.keys().result().tolist(), m.values().result().tobytes(), m.statuses().result().tolist()


def as_dict(m):
    keys, values = m.keys().result(), m.values().result()
    return {key: row.tobytes() for key, row in zip(keys.tolist(), values, strict=True)}


def statuses_in(data):
    assert len(data.keys) == len(data.values) == len(data.statuses) == len(set(data.keys.tolist()))
    return dict(zip(data.keys.tolist(), data.statuses.tolist(), strict=True))


def delta(m):
    return statuses_in(m.export(incremental=True).result())


class BareBackend(at.SimBackend):
    """Has flat copies and none of the optional ones."""

    gather_rows = at.Backend.gather_rows
    scatter_rows = at.Backend.scatter_rows
    copy_many = at.Backend.copy_many
    can_copy_strided = at.Backend.can_copy_strided
    can_copy_peer = at.Backend.can_copy_peer


def bare_place():
    at.register_backend(BareBackend("bare"))
    return "bare:0"
