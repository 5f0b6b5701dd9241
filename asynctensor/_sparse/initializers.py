"""A key's first row. Random values are hashes of the seed, the key and the column, so batching does not matter."""

import math
from typing import Any

import numpy as np
import numpy.typing as npt

from asynctensor._sparse.index import Keys
from asynctensor._sparse.options import Options

_NORMAL_DEVIATION = 0.01
_UNIFORM_LIMIT = 0.05
_WORDS_AT_ONCE = 1 << 16  # so that temporaries stay in the cache
_STEP = np.uint64(0x9E3779B97F4A7C15)


def first_rows(options: Options, keys: Keys) -> npt.NDArray[Any]:
    """One flat row for each key."""
    default = options.default_value
    width = math.prod(options.value_shape)
    rows = np.empty((len(keys), width), options.value_dtype.numpy)
    if default not in ("normal", "uniform"):
        number = {"zeros": 0, "ones": 1}.get(default, default)
        with np.errstate(all="ignore"):
            rows[...] = float(number) if options.value_dtype.kind == "f" else number
    elif options.value_dtype.kind not in "fc":
        rows[...] = 0  # the nearest whole number to every draw
    elif width:
        seeded = _scrambled(np.array([options.seed % 2**64], np.uint64) + _STEP)
        streams = _scrambled(keys.view(np.uint64) ^ seeded)[:, None]
        columns = np.arange(1, (width + 1) // 2 + 1, dtype=np.uint64) * _STEP  # a word gives two values
        at_once = max(1, _WORDS_AT_ONCE // len(columns))
        for start in range(0, len(keys), at_once):
            draws = _fractions(_scrambled(streams[start : start + at_once] + columns))
            rows[start : start + at_once] = (_normal if default == "normal" else _uniform)(draws)[:, :width]
    return rows


def _scrambled(words: npt.NDArray[np.uint64]) -> npt.NDArray[np.uint64]:
    """The output function of the SplitMix64 generator, in place."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words ^= words >> np.uint64(shift)
        words *= np.uint64(multiplier)
    words ^= words >> np.uint64(31)
    return words


def _fractions(words: npt.NDArray[np.uint64]) -> npt.NDArray[np.float32]:
    """Two for each word, strictly between 0 and 1."""
    fractions = (words.view(np.uint32) >> np.uint32(9)).view(np.int32).astype(np.float32)
    fractions += 0.5
    fractions *= 2.0**-23
    return fractions


def _uniform(fractions: npt.NDArray[np.float32]) -> npt.NDArray[np.float32]:
    fractions -= 0.5
    fractions *= 2 * _UNIFORM_LIMIT
    return fractions


def _normal(fractions: npt.NDArray[np.float32]) -> npt.NDArray[np.float32]:
    """The Box-Muller transform, on each pair of neighbours."""
    pairs = fractions.reshape(-1, 2)
    radius = np.sqrt(np.log(pairs[:, 0].copy()) * np.float32(-2 * _NORMAL_DEVIATION**2))
    angle = pairs[:, 1] * np.float32(2 * math.pi)
    pairs[:, 0] = radius * np.cos(angle)
    pairs[:, 1] = radius * np.sin(angle)
    return fractions
