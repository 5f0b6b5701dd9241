"""Tensors that are read only when they are used, and then only in the part that was cut out of them.

vLLM hands each layer a whole tensor. The layer cuts its rank's part with `narrow` or a slice and copies that, or
drops the tensor if it belongs to another stage of the pipeline.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from asynctensor._io.open import TensorFile, catalog_of, open
from asynctensor._io.read.packed import as_float4, float4_rows
from asynctensor._runtime.threads import unbounded
from asynctensor._types import Array

_ABOUT_SHAPE = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda", "is_meta")),
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "element_size", "is_floating_point", "__len__")),
}


def unread_tensors(path: str, is_wanted: Callable[[str], bool], verify: bool) -> Iterator[tuple[str, Array]]:
    """The file stays open while any of them lives, since a model may gather them all before it uses one."""
    held = _HeldOpen(open(path, verify=verify))
    catalog = catalog_of(held.file)
    table = as_float4(catalog, float4_rows(catalog.table)).table  # as the reads will give them
    for name, shape, dtype in zip(table.names, table.shapes, table.dtypes, strict=True):
        if is_wanted(name):
            yield name, _Unread(_Stored(held, name), tuple(map(range, shape)), getattr(torch, dtype.name))


class _HeldOpen:
    def __init__(self, file: TensorFile) -> None:
        self.file = file.__enter__()
        weakref.finalize(self, unbounded.submit, lambda: file.__exit__(None)).atexit = False


class _Stored:
    """What the cuts of one tensor share. Once it has been read `whole`, they are views of that, as of any tensor."""

    def __init__(self, held: _HeldOpen, name: str) -> None:
        self._held = held
        self._name = name
        self._whole: Array = None

    def read(self, ranges: tuple[range, ...], *, only_copied: bool) -> Array:
        index = tuple(slice(each.start, each.stop, each.step) for each in ranges)
        if self._whole is None:
            if only_copied:
                return self._held.file.read(self._name, index, framework="torch").result()
            self._whole = self._held.file.read(self._name, framework="torch").result()
        return self._whole[index]


class _Unread(torch.Tensor):  # type: ignore[misc]
    """Any use but a cut or a copy reads the whole tensor, since it may change the values or make a view of them."""

    stored: _Stored
    ranges: tuple[range, ...]

    @staticmethod
    def __new__(cls: Any, stored: _Stored, ranges: tuple[range, ...], dtype: object) -> Any:
        tensor = torch.Tensor._make_wrapper_subclass(cls, list(map(len, ranges)), dtype=dtype, device="cpu")
        tensor.stored = stored
        tensor.ranges = ranges
        return tensor

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if function in _ABOUT_SHAPE:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        if not kwargs and type(args[0]) is cls and (ranges := _cut(args[0].ranges, function, args[1:])) is not None:
            return cls(args[0].stored, ranges, args[0].dtype)
        only_copied = function is torch.Tensor.copy_ and type(args[0]) is not cls
        args, kwargs = tree_map_only(
            cls, lambda each: each.stored.read(each.ranges, only_copied=only_copied), (args, kwargs or {})
        )
        return function(*args, **kwargs or {})

    __torch_dispatch__ = __torch_function__  # for a caller that has switched the former off


def _cut(ranges: tuple[range, ...], function: object, args: Sequence[Any]) -> tuple[range, ...] | None:
    """None for anything but a valid cut."""
    if function in (torch.Tensor.narrow, torch.narrow) and [type(each) for each in args] == [int] * 3:
        dim, start, length = args
        if not (-len(ranges) <= dim < len(ranges) and 0 <= start <= start + length <= len(ranges[dim])):
            return None
        index = (*[slice(None)] * (dim % len(ranges)), slice(start, start + length))
    elif function is torch.Tensor.__getitem__:
        index = args[0] if type(args[0]) is tuple else (args[0],)
    else:
        return None
    if len(index) > len(ranges) or not all(type(each) is slice and each.step in (None, 1) for each in index):
        return None
    return (*(each[cut] for each, cut in zip(ranges, index, strict=False)), *ranges[len(index) :])
