"""A table as a flat dict for files: its plain values, a base (part 0) and deltas (parts 1 and up).

A part holds, for each of the three key tables, the positions that changed since the part before.
Positions are kept exactly, so a table that is rebuilt goes on as the original would have.
"""

import os
import secrets
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from asynctensor._devices.place import Place
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.row_moves import block_of, copy, gather, part_of, rows_at_once, scatter
from asynctensor._errors import AsyncTensorError, FormatError, NewerFormat
from asynctensor._sparse.index import ABSENT, Positions
from asynctensor._sparse.key_table import KeyTable
from asynctensor._sparse.options import Options, checked_options
from asynctensor._sparse.table import SparseTable
from asynctensor._trees.objects import KEPT
from asynctensor.layout._dtypes import DTYPES

VERSION = 1
_MOST_DELTAS = 16  # arbitrary: each is another file to keep, and to open in a restore
_MOST_MEMORY_PER_BYTE = 4  # of the rows that a peer has sent
# The stored names of version 1, which stay as they are whatever becomes of `Options`.
_OPTIONS = (
    "key_dtype",
    "value_dtype",
    "value_shape",
    "default_value",
    "permit_filter_value",
    "evict_filter_value",
    "refresh_on_read",
    "seed",
)
_ORIGINS = 2**31  # an origin travels as a key, which may be an int32
_COUNTERS = {"clock": 2**63, "period": 2**32, "exported": 2**32}  # with their bounds


def _key_tables(table: SparseTable) -> dict[str, KeyTable]:
    return {"live": table.live, "erased": table.erased, "pending": table.pending}


class History:
    """Tells which changes a stored state of one table lacks. It keeps nothing for any one reader.

    A state's token names this object and the epoch that the state ended.
    """

    def __init__(self, table: SparseTable) -> None:
        self._table = table
        self._name = os.urandom(12).hex()

    def _epoch_of(self, token: object) -> int | None:
        name, _, epoch = str(token).rpartition(":")
        return int(epoch) if name == self._own_name else None

    @property
    def _own_name(self) -> str:
        return f"{self._name}:{os.getpid()}"  # a forked copy goes its own way

    async def state(self, pipeline: Pipeline, previous: Mapping[str, Any]) -> dict[str, Any]:
        table = self._table
        tables = _key_tables(self._table)
        if len(table.origins) < table.period and not table.may_have_replicas:
            table.origins.append(secrets.randbelow(_ORIGINS))
        changes = self._changes_after(previous)
        if changes is None:
            state = {"parts": 1, "delta_rows": 0}
            await self._add_part(pipeline, state, 0, None)
        else:
            state = {name: value for name, value in previous.items() if "/" in name or name in ("parts", "delta_rows")}
            last = state["parts"] - 1
            resized = any(state[f"{last}/{name}/extent"] != keys.extent for name, keys in tables.items())
            if resized or any(map(len, changes.values())):
                await self._add_part(pipeline, state, last + 1, changes)
                state["parts"] += 1
                state["delta_rows"] += sum(map(len, changes.values()))
        token = f"{self._own_name}:{table.live.epoch}"
        for keys in tables.values():
            keys.epoch += 1
        return {**_plain_values(table), "token": token, **state}

    def _changes_after(self, previous: Mapping[str, Any]) -> dict[str, Positions] | None:
        """None where a new base is needed, or has become better than another delta."""
        epoch = self._epoch_of(previous.get("token"))
        if epoch is None or previous["parts"] > _MOST_DELTAS:
            return None
        if any(value is not KEPT for name, value in previous.items() if "/" in name and not name.endswith("/extent")):
            return None
        tables = _key_tables(self._table)
        changes = {name: keys.changed_after(epoch) for name, keys in tables.items()}
        delta_rows = previous["delta_rows"] + sum(map(len, changes.values()))
        return changes if delta_rows < sum(keys.extent for keys in tables.values()) else None

    async def _add_part(
        self, pipeline: Pipeline, state: dict[str, Any], part: int, changes: dict[str, Positions] | None
    ) -> None:
        table = self._table
        for name, keys in _key_tables(table).items():
            prefix = f"{part}/{name}/"
            positions = np.arange(keys.extent) if changes is None else changes[name]
            state[prefix + "extent"] = keys.extent
            if not len(positions):
                continue
            if changes is not None:
                state[prefix + "positions"] = positions
            state[prefix + "used"] = used = keys.is_used()[positions]
            state.update({prefix + column: keys[column][positions] for column in keys.dtypes})
            if keys is table.live:  # as bytes, since a file cannot name every dtype
                state[prefix + "rows"] = rows = np.empty((np.count_nonzero(used), table.options.row_bytes), np.uint8)
                await gather(pipeline, block_of(rows), table.rows.block, positions[used])


def _plain_values(table: SparseTable) -> dict[str, Any]:
    options = table.options
    default = options.default_value
    return {
        "version": VERSION,
        **{name: getattr(options, name) for name in _OPTIONS},
        "key_dtype": options.key_dtype.name,
        "value_dtype": options.value_dtype.name,
        "value_shape": ",".join(map(str, options.value_shape)),
        "default_value": np.complex128(default) if isinstance(default, complex) else default,
        "may_have_replicas": table.may_have_replicas,
        "origins": ",".join(map(str, table.origins)),
        "has_unnoted_erasures": table.has_unnoted_erasures,
        "on_device": not table.rows.place.is_host,
        **{name: getattr(table, name) for name in _COUNTERS},
    }


class StoredRows(NamedTuple):
    positions: Positions
    rows: npt.NDArray[np.uint8]


def rebuilt(state: Mapping[str, Any], place: Place) -> tuple[SparseTable, list[StoredRows]]:
    """A table that has all but its rows, and the rows for `write_rows`. Raises FormatError for a bad state."""
    version = state.get("version")
    if type(version) is int and VERSION < version < 2**63:
        raise NewerFormat(f"a stored MapTensor has version {version}, and this reads {VERSION}; upgrade asynctensor")
    try:
        _number(state, "version", VERSION, VERSION + 1)
        table = SparseTable(_options(state), place)
        for name, bound in _COUNTERS.items():
            setattr(table, name, _number(state, name, 0, bound))
        table.may_have_replicas = state.get("may_have_replicas") is not False  # release 0.1 did not note it
        table.origins = _origins(state, table)
        table.loaded_periods = len(table.origins)
        table.has_unnoted_erasures = state.get("has_unnoted_erasures") is True
        _number(state, "delta_rows", 0, 2**63)
        parts = range(_number(state, "parts", 1, len(state)))
        rows = [each for part in parts for each in _apply_part(table, state, part)]
        _check_whole(table)
        if table.loaded_periods == table.period:
            table.end_period()
    except (TypeError, ValueError, OverflowError) as error:
        if isinstance(error, AsyncTensorError):
            raise
        raise FormatError(f"a stored MapTensor is malformed: {error}") from None
    return table, rows


def _options(state: Mapping[str, Any]) -> Options:
    given = {name: _entry(state, name) for name in _OPTIONS}
    for name in ("key_dtype", "value_dtype", "value_shape"):
        if type(given[name]) is not str:
            raise ValueError(f"{name!r} is {given[name]!r:.80}, which is not a string")
    for name in ("key_dtype", "value_dtype"):
        if given[name] not in DTYPES:  # `np.dtype` would take a far larger language
            raise ValueError(f"{name!r} is {given[name]!r:.80}, which names no type of numbers")
    given["value_shape"] = [int(size) for size in given["value_shape"].split(",") if size]
    return checked_options(**given)


def _origins(state: Mapping[str, Any], table: SparseTable) -> list[int]:
    text = state.get("origins", "")
    origins = [int(each) for each in str(text).split(",") if each]
    fits_periods = table.may_have_replicas or len(origins) == table.period
    if not (fits_periods and len(origins) <= table.period and all(0 <= each < _ORIGINS for each in origins)):
        raise ValueError(f"'origins' is {text!r:.80}, and not a number below {_ORIGINS} for each of its first periods")
    return origins


def _entry(state: Mapping[str, Any], name: str) -> Any:
    if name not in state:
        raise ValueError(f"it lacks {name!r}")
    return state[name]


def _number(state: Mapping[str, Any], name: str, low: int, bound: int) -> int:
    value = _entry(state, name)
    if type(value) is not int or not low <= value < bound:
        raise ValueError(f"{name!r} is {value!r:.80}, and not a whole number from {low} to {bound - 1}")
    return value


def _array(state: Mapping[str, Any], name: str, dtype: npt.DTypeLike, shape: tuple[int, ...]) -> npt.NDArray[Any]:
    array = _entry(state, name)
    if not isinstance(array, np.ndarray) or (array.dtype, array.shape) != (np.dtype(dtype), shape):
        found = f"{array.dtype}{list(array.shape)}" if isinstance(array, np.ndarray) else f"{array!r:.80}"
        raise ValueError(f"{name!r} is {found}, and not {np.dtype(dtype)}{list(shape)}")
    return np.ascontiguousarray(array)


def _apply_part(table: SparseTable, state: Mapping[str, Any], part: int) -> Iterator[StoredRows]:
    for name, keys in _key_tables(table).items():
        prefix = f"{part}/{name}/"
        count = int(np.size(state.get(prefix + "keys", ())))
        # Every new position comes with its data, so no length is allocated on a number's word alone.
        extent = _number(state, prefix + "extent", 0, keys.extent + count + 1)
        if not count:
            keys.extent = extent
            continue
        positions = _array(state, prefix + "positions", np.int64, (count,)) if part else np.arange(count)
        if positions[0] < 0 or positions[-1] >= extent or (positions[1:] <= positions[:-1]).any():
            raise ValueError(f"the positions of {prefix!r} do not rise from 0 to below {extent}")
        if np.count_nonzero(positions >= keys.extent) < extent - keys.extent:
            raise ValueError(f"{prefix!r} grows from {keys.extent} to {extent} positions, but lacks some of them")
        used = _array(state, prefix + "used", np.bool_, (count,)).view(np.uint8) != 0
        given = state
        if keys is table.pending and "may_have_replicas" not in state:  # in release 0.1, counts had no age
            given = {**state, prefix + "stamps": np.full(count, table.clock, np.int64)}
        columns = {column: _array(given, prefix + column, dtype, (count,)) for column, dtype in keys.dtypes.items()}
        keys.overwrite(extent, positions, used, columns)
        if keys is table.live:
            shape = (int(np.count_nonzero(used)), table.options.row_bytes)
            yield StoredRows(positions[used], _array(state, prefix + "rows", np.uint8, shape))


def _check_whole(table: SparseTable) -> None:
    limits = np.iinfo(table.options.key_dtype.numpy)
    if table.exported >= table.period:
        raise ValueError(f"its period {table.exported} is exported, but {table.period} is the current one")
    bounds = {
        "keys": (limits.min, limits.max),
        "periods": (0, table.period),
        "stamps": (0, table.clock),
        "counts": (1, table.options.permit_filter_value - 1),
    }
    for name, keys in _key_tables(table).items():
        keys.index_again()
        used = keys.used()
        for column in keys.dtypes:
            values = keys[column][used]
            low, high = bounds[column]
            if len(values) and (values.min() < low or values.max() > high):
                raise ValueError(f"its {name} {column} run from {values.min()} to {values.max()}, not {low} to {high}")
        if keys is not table.live and (both := np.count_nonzero(table.live.find(keys["keys"][used]) != ABSENT)):
            raise ValueError(f"{both} of its keys are both live and {name}")


def is_mostly_gaps(table: SparseTable, stored: list[StoredRows]) -> bool:
    """A free position takes a few bytes of a state but a whole row of memory, so a peer could fill a device."""
    return table.live.extent > _MOST_MEMORY_PER_BYTE * sum(len(each.rows) for each in stored)


def close_gaps(table: SparseTable, stored: list[StoredRows]) -> list[StoredRows]:
    """Drop the free positions of a table from `rebuilt`, whose keys keep their order. Gives the rows to write."""
    live = table.live
    used = live.used()
    columns = {column: live[column][used] for column in live.dtypes}
    live.clear()
    live.overwrite(len(used), slice(len(used)), np.ones(len(used), np.bool_), columns)
    live.index_again()
    moved = []
    for positions, rows in stored:
        new = np.searchsorted(used, positions)
        is_kept = new < np.searchsorted(used, positions, side="right")  # a later part may have freed it
        moved.append(StoredRows(new[is_kept], rows[is_kept]))
    return moved


async def write_rows(table: SparseTable, stored: list[StoredRows], pipeline: Pipeline) -> None:
    ends = [int(positions[-1]) + 1 for positions, _ in stored if len(positions)]
    await table.rows.reserve(pipeline, max(ends, default=0), 0)
    at_once = rows_at_once(table.options.row_bytes)
    for positions, rows in stored:
        if len(positions) and positions[-1] == len(positions) - 1:
            await copy(pipeline, part_of(table.rows.block, 0, len(positions)), block_of(rows))
        else:
            for start in range(0, len(positions), at_once):
                some = slice(start, start + at_once)
                await scatter(pipeline, table.rows.block, positions[some], block_of(rows[some]))
