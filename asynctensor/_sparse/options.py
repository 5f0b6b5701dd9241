"""What a table is made with, checked."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from asynctensor._engine.region import Shape
from asynctensor._runtime.arguments import whole_number
from asynctensor._types import DTypeLike
from asynctensor.layout._dims import checked_shape
from asynctensor.layout._dtypes import DType, as_dtype

INITIALIZERS = ("zeros", "ones", "normal", "uniform")


@dataclass(frozen=True)
class Options:
    key_dtype: DType
    value_dtype: DType
    value_shape: Shape
    default_value: Any  # a number that suits `value_dtype`, or one of `INITIALIZERS`
    permit_filter_value: int
    evict_filter_value: int | None
    refresh_on_read: bool
    seed: int

    @property
    def row_bytes(self) -> int:
        return math.prod(self.value_shape) * self.value_dtype.itemsize


def checked_options(
    key_dtype: DTypeLike,
    value_dtype: DTypeLike,
    value_shape: int | Iterable[int],
    default_value: complex | str,
    permit_filter_value: int,
    evict_filter_value: int | None,
    refresh_on_read: bool,
    seed: int,
) -> Options:
    keys = as_dtype(key_dtype)
    values = as_dtype(value_dtype)
    if keys.name not in ("int32", "int64"):
        raise ValueError(f"key_dtype is {keys.name}; it must be int32 or int64")
    if values.kind == "V":
        raise ValueError(f"value_dtype is {values.name}; it must be a type of numbers that NumPy can hold, or bool")
    return Options(
        keys,
        values,
        checked_shape(value_shape),
        _checked_default(default_value, values),
        max(1, whole_number("permit_filter_value", permit_filter_value)),  # any lower value means off, too
        None if evict_filter_value is None else whole_number("evict_filter_value", evict_filter_value, least=0),
        bool(refresh_on_read),
        whole_number("seed", seed),
    )


def _checked_default(value: object, dtype: DType) -> complex | str:
    value = value.item() if isinstance(value, np.generic) else value
    problem = f"default_value is {value!r:.80}; it must be a number, or one of {', '.join(map(repr, INITIALIZERS))}"
    if isinstance(value, str):
        if value not in INITIALIZERS:
            raise ValueError(problem)
        return value
    if not isinstance(value, int | float | complex):
        raise TypeError(problem)
    if isinstance(value, complex):
        fits = dtype.kind == "c" and not _overflows(value, dtype)
    elif dtype.kind in "fc":
        fits = (isinstance(value, float) or value.bit_length() < 1024) and not _overflows(float(value), dtype)
    else:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)
        fits = low <= value <= high and value == int(value)
    if not fits:
        raise ValueError(f"default_value is {value!r:.80}, which {dtype.name} cannot hold")
    return value


def _overflows(value: complex, dtype: DType) -> bool:
    with np.errstate(all="ignore"):
        return bool(np.isfinite(value) and not np.isfinite(np.array(value).astype(dtype.numpy)))
