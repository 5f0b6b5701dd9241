"""Values that JSON has no form for, such as paths and sets, to and from parts that it has.

Reading calls no function that a file names. A class is only looked up, among the modules that are imported already.
"""

import datetime
import enum
import importlib.util
import inspect
import pathlib
import re
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable
from decimal import Decimal
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from asynctensor.layout._dtypes import DTYPES

# `np.dtype` takes a far larger language, parts of which warn or run a parser of Python.
_DTYPE_NAME = re.compile(r"[<>|]?[A-Za-z][A-Za-z0-9_]{0,30}(\[[0-9]{0,10}[A-Za-z]{1,2}\])?")


class Kind(NamedTuple):
    matches: Callable[[Any], bool]
    take_apart: Callable[[Any], Any]  # raises TypeError, with the reason, for a value that could not be made again
    put_together: Callable[[Any], Any]


def name_of(target: type | Callable[..., Any]) -> str:
    return f"{target.__module__}:{target.__qualname__}"


def find(reference: str) -> Any:
    module, _, path = reference.partition(":")
    found = sys.modules.get(module)
    for attribute in path.split("."):
        found = None if found is None else inspect.getattr_static(found, attribute, None)
    return found


def exactly(cls: type, take_apart: Callable[[Any], Any], put_together: Callable[[Any], Any] | None = None) -> Kind:
    return Kind(lambda value: type(value) is cls, take_apart, put_together or cls)


def _by_attributes(cls: type, *names: str) -> Kind:
    return exactly(cls, lambda value: [getattr(value, name) for name in names], lambda parts: cls(*parts))


def _datetime_parts(moment: datetime.datetime) -> str | list[Any]:
    """Without an offset, only `fold` tells apart the two passes through the hour in which clocks go back."""
    if moment.fold and moment.utcoffset() is None:
        return [moment.isoformat(), moment.fold]
    return moment.isoformat()


def _datetime(parts: str | list[Any]) -> datetime.datetime:
    text, fold = (parts, 0) if isinstance(parts, str) else parts
    return datetime.datetime.fromisoformat(text).replace(fold=fold)


def _enum_parts(member: enum.Enum) -> list[Any]:
    is_named = member.name in type(member).__members__  # a union of flags is not
    return [name_of(type(member)), member.name if is_named else member.value]


def member_of(cls: object, parts: list[Any]) -> Any:
    """Where `cls` is not there or has lost the member, its name or number stands for it."""
    if not isinstance(cls, enum.EnumType):
        return parts[1]
    return cls.__members__.get(parts[1], parts[1]) if isinstance(parts[1], str) else cls(parts[1])


def _is_of_torch(value: object, *classes: str) -> bool:
    return any(type(value) is getattr(sys.modules.get("torch"), name, None) for name in classes)


def _is_torch_constant(value: object) -> bool:
    return _is_of_torch(value, "dtype", "layout", "memory_format")


def _with_torch(make: Callable[[Any, str], Any]) -> Callable[[str], Any]:
    """Without PyTorch the text stands for the value, so that the rest of the file can be read."""

    def put_together(text: str) -> Any:
        if "torch" not in sys.modules and importlib.util.find_spec("torch") is None:
            return text
        import torch

        return make(torch, str.__str__(text))

    return put_together


def _torch_constant(torch: object, name: str) -> Any:
    if not _is_torch_constant(found := vars(torch).get(name)):
        raise LookupError(f"PyTorch has no constant {name!r}")
    return found


def _numpy_dtype_name(dtype: np.dtype[Any]) -> str:
    if dtype.names is not None or dtype.subdtype is not None or not _DTYPE_NAME.fullmatch(str(dtype)):
        raise TypeError("it is structured")
    return str(dtype)


def _numpy_dtype(name: str) -> Any:
    if not _DTYPE_NAME.fullmatch(name):
        raise TypeError(f"{name!r} is not a dtype")
    return DTYPES[name].numpy if name in DTYPES else np.dtype(name)


# The tags are part of the file format. The first kind that matches is taken.
KINDS: dict[str, Kind] = {
    "namespace": Kind(lambda value: isinstance(value, Namespace), vars, lambda parts: Namespace(**parts)),
    "simple_namespace": exactly(SimpleNamespace, vars, lambda parts: SimpleNamespace(**parts)),
    "set": exactly(set, list),
    "frozenset": exactly(frozenset, list),
    "deque": exactly(deque, lambda value: [list(value), value.maxlen], lambda parts: deque(*parts)),
    "range": _by_attributes(range, "start", "stop", "step"),
    "slice": _by_attributes(slice, "start", "stop", "step"),
    "complex": _by_attributes(complex, "real", "imag"),
    "bytearray": exactly(bytearray, bytes, lambda parts: bytearray(memoryview(parts))),
    "decimal": exactly(Decimal, str),
    "path": Kind(lambda value: isinstance(value, pathlib.Path), str, pathlib.Path),
    "pure_path": exactly(pathlib.PurePosixPath, str),
    "datetime": exactly(datetime.datetime, _datetime_parts, _datetime),
    "date": exactly(datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "timedelta": _by_attributes(datetime.timedelta, "days", "seconds", "microseconds"),
    "torch_constant": Kind(
        _is_torch_constant, lambda value: str(value).removeprefix("torch."), _with_torch(_torch_constant)
    ),
    "torch_device": Kind(
        lambda value: _is_of_torch(value, "device"), str, _with_torch(lambda torch, text: torch.device(text))
    ),
    "numpy_dtype": Kind(lambda value: isinstance(value, np.dtype), _numpy_dtype_name, _numpy_dtype),
    "enum": Kind(
        lambda value: isinstance(value, enum.Enum), _enum_parts, lambda parts: member_of(find(parts[0]), parts)
    ),
}
