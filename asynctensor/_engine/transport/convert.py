"""Copy between two host regions, applying strides, casts, byte order and lazy conjugation or negation."""

import math
from typing import Any

import numpy as np
import numpy.typing as npt

from asynctensor._devices.memory import copy_bytes
from asynctensor._engine.region import CONJ, NEG, SWAPPED, Region, align, is_bytewise

_TILE_BYTES = 1 << 20  # smaller tiles are a little quicker, but each costs two turns of the GIL
_SHORTEST_RUN = 32
_CACHE_LINE = 64


def convert(dst: Region, src: Region) -> None:
    if is_bytewise(dst, src):
        copy_bytes(dst.address, src.address, src.nbytes)
        return
    dst, src = align(dst, src)
    if dst.dtype is src.dtype and dst.flags == src.flags:
        _move(dst.array(dst.dtype.bits), src.array(src.dtype.bits))
        return
    target = _values(dst)
    changed = dst.flags ^ src.flags
    with np.errstate(all="ignore"):  # a cast that overflows gives infinity, as in every framework
        _move(target, _values(src))
        if changed & CONJ:
            np.conjugate(target, out=target)
        if changed & NEG:
            np.negative(target, out=target)


def _values(region: Region) -> npt.NDArray[Any]:
    dtype = region.dtype.numpy
    return region.array(dtype.newbyteorder() if region.flags & SWAPPED else dtype)


def _move(target: npt.NDArray[Any], source: npt.NDArray[Any]) -> None:
    """`target`'s dims are in the order of its strides."""
    order = sorted(range(source.ndim), key=lambda dim: -abs(source.strides[dim]) or -math.inf)
    is_transposed = source.nbytes >= _TILE_BYTES // 4 and order[-1] != source.ndim - 1 and source.strides[-1] != 0
    if not is_transposed or min(source.shape[-1], source.shape[order[-1]]) < _SHORTEST_RUN:
        np.copyto(target, source, casting="unsafe")
        return
    # Walking the target in order would miss the cache on every read. So each tile is first copied in the
    # source's order into a buffer that stays cached, its rows padded so that they do not share cache sets.
    columns = min(source.shape[-1], max(_SHORTEST_RUN, _TILE_BYTES * source.shape[-1] // source.nbytes))
    *outer, run = ((*source.shape[:-1], columns)[dim] for dim in order)
    padded = np.empty((*outer, run + -(-_CACHE_LINE // source.itemsize)), source.dtype)
    buffer = padded[..., :run].transpose(np.argsort(order))
    for first in range(0, source.shape[-1], columns):
        tile = buffer[..., : source.shape[-1] - first]
        np.copyto(tile, source[..., first : first + columns])
        np.copyto(target[..., first : first + columns], tile, casting="unsafe")
