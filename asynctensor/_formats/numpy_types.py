"""NumPy's descriptions of dtypes and memory order, as `.npy` headers and pickled arrays store them."""

import math
import re
from typing import Any

import numpy as np

from asynctensor._errors import FormatError, LimitError
from asynctensor._formats.limits import quoted
from asynctensor._formats.table import Detail, checked_nbytes
from asynctensor.layout._dtypes import DType, from_numpy
from asynctensor.layout._layout import row_major_strides

MAX_RECORD_DEPTH = 16
_MAX_ITEMSIZE = 2**31 - 1
# `np.dtype` takes a far larger language, parts of which warn or run a parser of Python.
_TYPE_STRING = re.compile(r"[<>|=]?([biufcSV][0-9]{1,9}|U[0-9]{1,8}|[Mm]8(\[([1-9][0-9]{0,8})?[A-Za-z]{1,2}\])?)")


def parse_dtype(description: object, what: str) -> tuple[DType, bool]:
    """The type, and whether it is big-endian, of a string such as "<f4" or a list of a record's fields."""
    dtype = _numpy_dtype(description, 0, what)
    if dtype.itemsize == 0:
        raise FormatError(f"{what} has a dtype of 0 bytes")
    return from_numpy(dtype), dtype.byteorder == ">"


def array_detail(shape: tuple[int, ...], fortran_order: bool, swapped: bool) -> Detail | None:
    """How an array differs from little-endian C order, if it does."""
    if 0 in shape:
        return None
    if fortran_order and sum(dim > 1 for dim in shape) > 1:
        return Detail(strides=row_major_strides(shape[::-1])[::-1], swapped=swapped)
    return Detail(swapped=True) if swapped else None


def _numpy_dtype(description: object, depth: int, what: str) -> np.dtype[Any]:
    if isinstance(description, list):
        return _record_dtype(description, depth + 1, what)
    if not isinstance(description, str):
        raise FormatError(f"{what} has a dtype that is neither a string nor a list of fields")
    if description.lstrip("<>|=").startswith("O"):
        raise FormatError(f"{what} holds Python objects, not numbers; they are never unpickled")
    try:
        dtype = np.dtype(description) if _TYPE_STRING.fullmatch(description) else None
    except (TypeError, ValueError):
        dtype = None
    if dtype is None:
        raise FormatError(f"{what} has dtype {quoted(description)}, which NumPy does not know")
    if dtype.byteorder == ">" and (depth > 0 or from_numpy(dtype).kind == "V"):
        raise FormatError(f"{what} has dtype {description!r}; only arrays of plain numbers may be big-endian")
    return dtype


def _record_dtype(fields: list[Any], depth: int, what: str) -> np.dtype[Any]:
    if depth > MAX_RECORD_DEPTH:
        raise LimitError(f"{what} has a dtype whose records are nested more than {MAX_RECORD_DEPTH} deep")
    names = []
    formats = []
    offsets = []
    itemsize = 0
    for field in fields:
        match field:
            case [str(name), description]:
                shape: list[Any] = []
            case [str(name), description, list(shape)]:
                pass
            case _:
                raise FormatError(f"{what} has a record field that is not a name, a type and perhaps a shape")
        dtype = _numpy_dtype(description, depth, what)
        checked_nbytes(shape, dtype.itemsize, what)
        if name:  # the others are padding
            names.append(name)
            formats.append((dtype, tuple(shape)) if shape else dtype)
            offsets.append(itemsize)
        itemsize += math.prod(shape) * dtype.itemsize
    if itemsize > _MAX_ITEMSIZE:
        raise FormatError(f"{what} has records of {itemsize} bytes, which is more than NumPy holds")
    try:
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize})
    except (TypeError, ValueError, OverflowError) as error:
        raise FormatError(f"{what} has an invalid record dtype: {quoted(str(error))}") from None
