"""Copy between two host regions, applying strides, casts, byte order and lazy conjugation or negation."""

from typing import Any

import numpy as np
import numpy.typing as npt

from asynctensor._devices.memory import copy_bytes
from asynctensor._engine.region import CONJ, NEG, SWAPPED, Region, align, is_bytewise

_TILE = 64  # elements of a transposed copy's inner loop: that many cache lines stay warm from row to row


def convert(dst: Region, src: Region) -> None:
    if is_bytewise(dst, src):
        copy_bytes(dst.address, src.address, src.nbytes)
        return
    dst, src = align(dst, src)
    if dst.dtype is src.dtype and dst.flags == src.flags:
        _move(dst.array(dst.dtype.bits), src.array(src.dtype.bits))
        return
    target, changed = _values(dst), dst.flags ^ src.flags
    with np.errstate(all="ignore"):  # a cast that overflows gives infinity, as in every framework
        np.copyto(target, _values(src), casting="unsafe")
        if changed & CONJ:
            np.conjugate(target, out=target)
        if changed & NEG:
            np.negative(target, out=target)


def _values(region: Region) -> npt.NDArray[Any]:
    dtype = region.dtype.numpy
    return region.array(dtype.newbyteorder() if region.flags & SWAPPED else dtype)


def _move(target: npt.NDArray[Any], source: npt.NDArray[Any]) -> None:
    strides = [abs(stride) for stride in source.strides]
    tiles = target.shape[-1] // _TILE if target.ndim else 0
    if tiles < 2 or target.dtype.kind != "u" or target.ndim > 8 or not any(0 < each < strides[-1] for each in strides):
        np.copyto(target, source)
        return
    # Transposed. `copyto` would walk the target in order and miss the cache on every read, but a ufunc
    # keeps the order that it is given: tile by tile.
    whole = tiles * _TILE
    tiled_target, tiled_source = (
        np.moveaxis(array[..., :whole].reshape(*array.shape[:-1], tiles, _TILE), -2, 0) for array in (target, source)
    )
    np.positive(tiled_source, out=tiled_target, order="C")
    np.copyto(target[..., whole:], source[..., whole:])
