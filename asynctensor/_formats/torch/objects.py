"""Stand-ins for PyTorch's pickled tensors, storages and small values."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

from asynctensor._errors import FormatError
from asynctensor._formats.limits import quoted
from asynctensor._formats.pickle.numpy_objects import NUMPY_GLOBALS, NumpyArray
from asynctensor._formats.pickle.python_objects import PYTHON_GLOBALS, Args, converter
from asynctensor._formats.pickle.tree import Leaf, PickleSource, Placement
from asynctensor._formats.pickle.unpickler import Global, Unpickler, Unreadable
from asynctensor._formats.table import Detail, Piece, checked_nbytes
from asynctensor.layout._dims import INT64_MAX
from asynctensor.layout._dtypes import DTYPES, DType
from asynctensor.layout._layout import default_strides, extent, is_row_major

_STORAGE_TYPES = {
    "Bool": "bool",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Float": "float32",
    "Double": "float64",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
_STORAGE_DTYPES = {
    **{
        f"{module}.{kind}Storage": DTYPES[name]
        for kind, name in _STORAGE_TYPES.items()
        for module in ("torch", "torch.cuda")
    },
    "torch.storage.UntypedStorage": DTYPES["uint8"],
    # Quantized tensors are not read, but the sizes of their storages tell where the others lie.
    **{f"torch.QUInt{bits}Storage": DTYPES["uint8"] for bits in ("8", "4x2", "2x4")},
    "torch.QInt8Storage": DTYPES["int8"],
    "torch.QInt32Storage": DTYPES["int32"],
}
_NOT_DENSE = {
    "_rebuild_sparse_tensor": "a sparse tensor",
    "_rebuild_qtensor": "a quantized tensor",
    "_rebuild_nested_tensor": "a nested tensor",
    "_rebuild_meta_tensor_no_storage": "a meta tensor",
}
# Protocol 0 has only the `str` of a persistent id.
_STORAGE_AS_TEXT = re.compile(r"\('storage', <class '([\w.]+)'>, '(\w+)', '[^']*', ([0-9]{1,19})(, None)?\)")
_MODULE_AS_TEXT = re.compile(r"\('module', <class '([^']+)'>")
_TORCH_DTYPES = {f"torch.{name}": dtype for name, dtype in DTYPES.items()}


@dataclass(slots=True, eq=False)
class PickledStorage(Leaf):
    """Elements `start` to `start + count` of the bytes stored under `key`. Saved alone, it loads as a vector."""

    key: str
    dtype: DType
    start: int
    count: int

    def locate(self, source: PickleSource, what: str) -> Placement:
        return _Tensor(self, self.dtype, 0, (self.count,), (1,)).locate(source, what)


class StorageIndex:
    """Resolves persistent ids, and remembers the size that each storage is said to have."""

    def __init__(self) -> None:
        self.nbytes: dict[str, int] = {}

    def __call__(self, identity: Any, reader: Unpickler) -> PickledStorage | Global:
        match identity:
            case ["module", Global() as cls, _, _]:  # before zip archives, with its source
                return cls
            case str() if found := _MODULE_AS_TEXT.match(identity):
                return Global(found[1])
            case str() if found := _STORAGE_AS_TEXT.fullmatch(identity):
                return self(("storage", Global(found[1]), found[2], None, int(found[3])), reader)
            case ["storage", Global(name=kind), str(key), _, count, *view] if view in ([], [None]):
                start = 0
                length = count
            case ["storage", Global(name=kind), str(key), _, count, [_, start, length]]:  # a view, before PyTorch 0.4
                pass
            case _:
                raise reader.damaged(f"has an unknown persistent id before byte {reader.cursor.position}")
        if kind not in _STORAGE_DTYPES or not all(map(_is_index, (count, start, length))) or start + length > count:
            raise reader.damaged(f"gives storage {quoted(key)} an invalid type or size")
        dtype = _STORAGE_DTYPES[kind]
        nbytes = count * dtype.itemsize
        if self.nbytes.setdefault(key, nbytes) != nbytes:
            raise reader.damaged(f"gives storage {quoted(key)} both {self.nbytes[key]} and {nbytes} bytes")
        return PickledStorage(key, dtype, start, length)


@dataclass(slots=True, eq=False)
class _Tensor(Leaf):
    storage: PickledStorage
    dtype: DType
    offset: Any
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    conj: bool = False
    neg: bool = False

    def locate(self, source: PickleSource, what: str) -> Placement:
        dtype = self.dtype
        shape = self.shape
        storage = self.storage
        nbytes = checked_nbytes(shape, dtype.itemsize, what)
        if len(self.strides) != len(shape) or not all(map(_is_index, (self.offset, *self.strides))):
            raise FormatError(f"{what} of shape {shape} has an invalid offset or strides")
        if nbytes == 0:
            return Placement(dtype, shape, 0, None)
        start = self.offset * dtype.itemsize
        span = extent(shape, self.strides)[1] * dtype.itemsize
        if start + span > storage.count * storage.dtype.itemsize:
            raise FormatError(
                f"{what}, {dtype.name} of shape {shape} and strides {self.strides}, ends at byte {start + span} of a "
                f"storage that has {storage.count * storage.dtype.itemsize}"
            )
        swapped = source.big_endian and dtype.itemsize > 1
        if (swapped and dtype.kind == "V") or (self.conj and dtype.kind != "c") or (self.neg and dtype.kind in "bV"):
            raise FormatError(f"{what} is {dtype.name} that is big-endian, conjugated or negated, which cannot be read")
        stored = source.storages[storage.key]
        start += stored.offset + storage.start * storage.dtype.itemsize
        strides = None
        if not is_row_major(shape, self.strides):  # the stride of a dim of 1 may be any number, so it becomes 0
            strides = tuple(step if dim > 1 else 0 for dim, step in zip(shape, self.strides, strict=True))
        pieces = None if stored.decode is None else [Piece(start, span, stored.decode)]
        if strides is None and pieces is None and not (swapped or self.conj or self.neg):
            return Placement(dtype, shape, start, None)
        detail = Detail(strides, swapped, self.conj, self.neg, pieces=pieces)
        return Placement(dtype, shape, 0 if pieces else start, detail)


@dataclass(slots=True, eq=False)
class _EarlyTensor(Leaf):
    """Before PyTorch 0.4, a tensor or a parameter was made empty, and then given its state."""

    contents: Leaf | None = None

    def set_state(self, state: object, reader: Unpickler) -> bool:
        match state:
            case [PickledStorage(), _, _, _] if isinstance(tensor := _tensor(tuple(state), None, ()), _Tensor):
                self.contents = tensor
            case [_Tensor() | _EarlyTensor() as data, _, _, _, _]:
                self.contents = data.contents if isinstance(data, _EarlyTensor) else data
            case _:
                return False
        return True

    def locate(self, source: PickleSource, what: str) -> Placement:
        if self.contents is None:
            raise FormatError(f"{what} is a tensor without contents")
        return self.contents.locate(source, what)


@dataclass(slots=True, eq=False)
class _DeviceTensor(Leaf):
    """From a device without storages, such as a TPU, which saves a copy on the host."""

    copy: Leaf
    dtype: DType

    def locate(self, source: PickleSource, what: str) -> Placement:
        stored = self.copy.locate(source, what)
        if stored.dtype is self.dtype or 0 in stored.shape:
            return stored._replace(dtype=self.dtype)
        detail = stored.detail or Detail()
        if (stored.dtype.name, self.dtype.name) != ("float32", "bfloat16") or detail.swapped:
            raise FormatError(f"{what} is {self.dtype.name} that is stored as {stored.dtype.name}")
        # NumPy has no bfloat16, so it was widened. The values are the upper halves.
        detail.strides = tuple(2 * step for step in detail.strides or default_strides(stored.shape))
        if detail.pieces is None:
            return Placement(self.dtype, stored.shape, stored.offset + 2, detail)
        detail.pieces = [Piece(offset + 2, nbytes - 2, decode) for offset, nbytes, decode in detail.pieces]
        return Placement(self.dtype, stored.shape, 0, detail)


def _is_index(value: object) -> bool:
    return type(value) is int and 0 <= value <= INT64_MAX


def _tensor(view: Args, dtype: DType | None, flags: Args) -> object:
    match flags:
        case [] | [None]:
            bits: dict[str, bool] = {}
        case [dict(bits)] if all(key in ("conj", "neg") and type(on) is bool for key, on in bits.items()):
            pass
        case _:
            return NotImplemented
    match view:
        case [PickledStorage() as storage, offset, tuple(shape), tuple(strides)]:
            return _Tensor(storage, dtype or storage.dtype, offset, shape, strides, **bits)
    return NotImplemented


def _tensor_v3(args: Args, reader: Unpickler) -> object:
    if len(args) < 7 or type(args[6]) is not str or args[6] not in _TORCH_DTYPES:
        return NotImplemented
    return _tensor(args[:4], _TORCH_DTYPES[args[6]], args[7:])


def _wrapped_tensor(args: Args, reader: Unpickler) -> object:
    """A parameter is its data; `requires_grad`, hooks and attributes are dropped."""
    return args[0] if args and isinstance(args[0], Leaf | Unreadable) else NotImplemented


def _early_tensor(args: Args, reader: Unpickler) -> object:
    match args:
        case []:
            return _EarlyTensor()
        case [_Tensor() | _EarlyTensor() as data] | [_Tensor() | _EarlyTensor() as data, bool()]:
            return _EarlyTensor(data.contents if isinstance(data, _EarlyTensor) else data)
    return NotImplemented


def _not_dense(description: str, args: Args, reader: Unpickler) -> object:
    return Unreadable(description)


def _tensor_with_attributes(args: Args, reader: Unpickler) -> object:
    match args:
        case [Global() as function, Global(name="torch.Tensor" | "torch.nn.parameter.Parameter"), inner, _] if (
            function.call is not _tensor_with_attributes
        ):
            return reader.call(function, inner)
        case [_, Global(name=subclass), _, _]:
            return Unreadable(f"a tensor of the subclass {quoted(subclass)}")
    return NotImplemented


def _tensor_from_other_device(args: Args, reader: Unpickler) -> object:
    match args:
        case [_Tensor() | NumpyArray() as copy, str(dtype), _, _] if dtype in _TORCH_DTYPES:
            return _DeviceTensor(copy, _TORCH_DTYPES[dtype])
    return NotImplemented


def _device(args: Args, reader: Unpickler) -> object:
    match args:
        case [str(kind)]:
            return kind
        case [str(kind), index] if _is_index(index) and kind.isidentifier():
            return f"{kind}:{index}"
    return NotImplemented


TORCH_GLOBALS: dict[str, object] = {
    **PYTHON_GLOBALS,
    **NUMPY_GLOBALS,
    **{name: name for name in _TORCH_DTYPES},  # a dtype loads as its name, as these do
    **{f"torch.{kind}int{bits}": f"torch.{kind}int{bits}" for kind in ("", "u") for bits in range(1, 8)},
    **{f"torch.{name}": f"torch.{name}" for name in ("qint8", "quint8", "qint32", "quint4x2", "quint2x4")},
    **{
        each.name: each
        for each in (
            *(Global(name.replace("Storage", "Tensor"), _early_tensor) for name in _STORAGE_DTYPES),
            Global("torch.Tensor", _early_tensor),
            Global("torch.nn.parameter.Parameter", _early_tensor),
            *(
                Global(f"torch._utils.{name}", partial(_not_dense, f"{kind} ({name})"))
                for name, kind in _NOT_DENSE.items()
            ),
            converter("torch.serialization._get_layout", str, str),
            converter("torch.torch_version.TorchVersion", str, str),
            converter("torch.Size", tuple, tuple),
            Global("torch.device", _device),
            Global("torch._utils._rebuild_tensor", lambda args, _: _tensor(args, None, ())),
            Global("torch._utils._rebuild_tensor_v2", lambda args, _: _tensor(args[:4], None, args[6:])),
            Global("torch._utils._rebuild_tensor_v3", _tensor_v3),
            Global("torch._utils._rebuild_parameter", _wrapped_tensor),
            Global("torch._utils._rebuild_parameter_with_state", _wrapped_tensor),
            Global("torch._utils._rebuild_device_tensor_from_cpu_tensor", _tensor_from_other_device),
            Global("torch._utils._rebuild_device_tensor_from_numpy", _tensor_from_other_device),
            Global("torch._utils._rebuild_xla_tensor", _tensor_from_other_device),
            Global("torch._tensor._rebuild_from_type", _tensor_with_attributes),
            Global("torch._tensor._rebuild_from_type_v2", _tensor_with_attributes),
        )
    },
}
