"""Capture and check the arrays of a call on the caller's thread, and fetch its keys on ours."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from asynctensor._devices.place import CPU
from asynctensor._engine import ordering
from asynctensor._engine.footprint import Footprint
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.region import Region
from asynctensor._engine.row_moves import brought_to
from asynctensor._engine.streams import CallerStreams
from asynctensor._errors import MismatchError
from asynctensor._interop.capture import Captured, capture
from asynctensor._interop.frameworks.registry import is_array
from asynctensor._sparse.export import ExportData
from asynctensor._sparse.index import Keys
from asynctensor._sparse.options import Options
from asynctensor._sparse.table import COMPLETE, UNCHANGED
from asynctensor._types import Array, Tree

KEYS, VALUES, STATUSES = range(3)  # rows of a call's `Captured`
_MOST_CHECKED_AT_THE_CALL = 1 << 20  # statuses; more would hold up the caller's loop


def capture_arrays(streams: CallerStreams, **arrays: Array) -> Captured:
    for name, array in arrays.items():
        if not is_array(array):
            raise TypeError(f"{name} must be an array, not a {type(array).__name__}")
    return capture(arrays, streams)


def capture_batch(options: Options, streams: CallerStreams, keys: Array, **others: Array) -> Captured:
    """`others` are the values, or the values and the statuses."""
    inputs = capture_arrays(streams, keys=_as_array(keys, options), **others)
    given = inputs.regions[KEYS]
    if given.dtype.kind not in "iu" or not np.can_cast(given.dtype.numpy, options.key_dtype.numpy):
        raise MismatchError(
            f"keys have dtype {given.dtype.name}, but this table's are {options.key_dtype.name}; "
            "it takes those, or narrower integers"
        )
    if "values" in others:
        _check_values(options, given, inputs.regions[VALUES])
    if "statuses" in others:
        _check_statuses(given, inputs.regions[STATUSES])
    return inputs


def _as_array(keys: Array, options: Options) -> Any:
    if not isinstance(keys, list | tuple | range | int | np.integer):
        return keys
    numbers = np.array(keys)
    limits = np.iinfo(options.key_dtype.numpy)
    if numbers.dtype.kind == "i" and limits.min <= numbers.min(initial=0) and numbers.max(initial=0) <= limits.max:
        return numbers.astype(limits.dtype)
    numbers = np.array(keys, object)  # NumPy makes floats of some mixtures, so look at each
    for number in numbers.flat:
        if isinstance(number, bool) or not isinstance(number, int | np.integer):
            raise TypeError(f"keys must be whole numbers, and {number!r:.80} is a {type(number).__name__}")
        if not limits.min <= number <= limits.max:
            raise ValueError(f"the key {number} is not an {limits.dtype}, which is from {limits.min} to {limits.max}")
    return numbers.astype(limits.dtype)


def _check_values(options: Options, keys: Region, values: Region) -> None:
    if values.shape != keys.shape + options.value_shape:
        raise MismatchError(
            f"values have shape {values.shape}, but keys of shape {keys.shape} and rows of shape "
            f"{options.value_shape} need {keys.shape + options.value_shape}"
        )
    if values.dtype is not options.value_dtype:
        raise MismatchError(
            f"values have dtype {values.dtype.name}, but this table's are {options.value_dtype.name}; cast them first"
        )


def _check_statuses(keys: Region, statuses: Region) -> None:
    if statuses.shape != keys.shape:
        raise MismatchError(f"statuses have shape {statuses.shape}, but keys have shape {keys.shape}")
    if statuses.dtype.kind not in "iu":
        raise MismatchError(f"statuses have dtype {statuses.dtype.name}, but must be integers, such as int32")
    at_hand = statuses.place.is_host and statuses.resolve is None and not statuses.flags
    few = statuses.size <= _MOST_CHECKED_AT_THE_CALL
    if at_hand and few and ordering.is_free(Footprint.of(statuses)):
        _check_status_values(statuses.array().reshape(-1))


def _check_status_values(statuses: npt.NDArray[Any]) -> None:
    (wrong,) = ((statuses < UNCHANGED) | (statuses > COMPLETE)).nonzero()
    if len(wrong):
        raise ValueError(
            f"statuses[{wrong[0]}] is {statuses[wrong[0]]}, but a status is 0 (unchanged), 1 (modified), "
            f"2 (erased) or 3 (the end of a first delta); {len(wrong)} of {len(statuses)} are not"
        )


def exported_arrays(data: Tree) -> dict[str, Any]:
    """From an `ExportData`, or from the tuple or dict that one becomes in a file or a stream."""
    if isinstance(data, Mapping) and set(data) == set(ExportData._fields):
        return {name: data[name] for name in ExportData._fields}
    if isinstance(data, tuple | list) and len(data) == len(ExportData._fields):
        return dict(zip(ExportData._fields, data, strict=True))
    length = f" of length {len(data)}" if isinstance(data, tuple | list | Mapping) else ""
    raise TypeError(
        "data must be an ExportData, or a tuple or dict of keys, values and statuses, "
        f"not a {type(data).__name__}{length}"
    )


async def fetch_keys(pipeline: Pipeline, inputs: Captured) -> Keys:
    """A flat copy, so that a caller who changes them too early cannot damage the index."""
    return (await brought_to(pipeline, CPU, inputs.regions[KEYS])).array().reshape(-1).astype(np.int64)


async def fetch_statuses(pipeline: Pipeline, inputs: Captured) -> npt.NDArray[Any]:
    statuses = (await brought_to(pipeline, CPU, inputs.regions[STATUSES])).array().reshape(-1)
    _check_status_values(statuses)
    return statuses
