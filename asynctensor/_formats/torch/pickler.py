"""The `data.pkl` of a `torch.save` file, in the opcodes and globals that `torch.load(weights_only=True)` accepts."""

import pickle
import struct
from collections.abc import Callable, Iterable, Sequence
from math import prod

import numpy as np

from asynctensor._errors import FormatError
from asynctensor._trees.walk import Branch, Slot, child_name
from asynctensor._types import Skeleton
from asynctensor.layout._dtypes import DType

_STORAGE_OF = {
    **{"bool": "Bool", "uint8": "Byte", "int8": "Char", "int16": "Short", "int32": "Int", "int64": "Long"},
    **{"float16": "Half", "bfloat16": "BFloat16", "float32": "Float", "float64": "Double"},
    **{"complex64": "ComplexFloat", "complex128": "ComplexDouble"},
}
_UNTYPED = {
    *("uint16", "uint32", "uint64", "complex32", "float4_e2m1fn_x2"),
    *("bits8", "bits16", "bits1x8", "bits2x4", "bits4x2"),
    *(f"float8_{variant}" for variant in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
}
_LONGEST_INT_BYTES = 255  # PyTorch's unpickler knows no LONG4


def has_dtype(dtype: DType) -> bool:
    return dtype.name in _STORAGE_OF or dtype.name in _UNTYPED


def encode_tree(skeleton: Skeleton, tensor: Callable[[int], bytes]) -> bytes:
    """`tensor` gives the opcodes for a slot. Raises FormatError for anything else that has no form here."""
    return b"".join((pickle.PROTO, b"\2", _node(skeleton, None, tensor), pickle.STOP))


def encode_tensor(key: int, dtype: DType, shape: Sequence[int], strides: Sequence[int]) -> bytes:
    """One that fills the storage `key`. It loads on the host, so the file opens on any machine."""
    is_typed = dtype.name in _STORAGE_OF
    kind = _global(f"torch.{_STORAGE_OF[dtype.name]}Storage" if is_typed else "torch.storage.UntypedStorage")
    count = prod(shape) * (1 if is_typed else dtype.itemsize)
    storage = _tuple([_text("storage"), kind, _text(str(key)), _text("cpu"), _int(count)]) + pickle.BINPERSID
    view = [storage, _int(0), _tuple(map(_int, shape)), _tuple(map(_int, strides)), pickle.NEWFALSE, _ORDERED_DICT]
    if is_typed:
        return _call("torch._utils._rebuild_tensor_v2", *view)
    return _call("torch._utils._rebuild_tensor_v3", *view, _global(f"torch.{dtype.name}"))


def _node(node: Skeleton, name: str | None, tensor: Callable[[int], bytes]) -> bytes:
    if type(node) is Slot:
        return tensor(node)
    if type(node) is not Branch:
        return _value(node, name)
    if node.kind == "tagged":
        return _tagged(node, name, tensor)
    if node.kind not in ("list", "tuple", "dict", "ordered", "counter"):
        raise _no_form(name, node.metadata if node.kind == "object" else node.kind)
    children = [
        tensor(child) if type(child) is Slot else _node(child, child_name(name, key), tensor)
        for key, child in zip(node.keys, node.children, strict=True)
    ]
    if node.kind == "tuple":
        return _tuple(children)
    if node.kind == "list":
        return pickle.EMPTY_LIST + _marked(children, pickle.APPENDS)
    items = _marked(
        (_value(key, name) + child for key, child in zip(node.keys, children, strict=True)), pickle.SETITEMS
    )
    if node.kind == "dict":
        return pickle.EMPTY_DICT + items
    if node.kind == "counter":
        return _call("collections.Counter", pickle.EMPTY_DICT + items)
    if node.metadata is None:
        return _ORDERED_DICT + items
    attributes = pickle.EMPTY_DICT + _text("_metadata") + _node(node.metadata, name, tensor) + pickle.SETITEM
    return _ORDERED_DICT + items + attributes + pickle.BUILD


def _tagged(node: Branch, name: str | None, tensor: Callable[[int], bytes]) -> bytes:
    match node.metadata, node.children:
        case "complex", [Branch(children=[real, imaginary])]:
            return _value(complex(real, imaginary), name)
        case "set" | "bytearray" | "torch_device" as tag, [parts]:
            return _call("torch.device" if tag == "torch_device" else f"builtins.{tag}", _node(parts, name, tensor))
        case "torch_constant", [str(constant)] if constant in _STORAGE_OF or constant in _UNTYPED:
            return _global(f"torch.{constant}")
    raise _no_form(name, node.metadata)


def _value(value: object, name: str | None) -> bytes:
    if isinstance(value, np.generic) and value.dtype.kind not in "mMSU" and not isinstance(value, np.void):
        value = value.item()  # PyTorch refuses NumPy's own globals
    if value is None:
        return pickle.NONE
    if isinstance(value, bool):
        return pickle.NEWTRUE if value else pickle.NEWFALSE
    if isinstance(value, str):
        return _text(value)
    if isinstance(value, int):
        if value.bit_length() >= 8 * _LONGEST_INT_BYTES:
            raise _no_form(name, f"int of {value.bit_length()} bits")
        return _int(value)
    if isinstance(value, float):
        return pickle.BINFLOAT + struct.pack(">d", value)
    if isinstance(value, complex):
        return _call("builtins.complex", _value(value.real, name), _value(value.imag, name))
    if isinstance(value, bytes):
        return _call("_codecs.encode", _text(value.decode("latin-1")), _text("latin1"))
    raise _no_form(name, type(value).__name__)


def _no_form(name: str | None, kind: str) -> FormatError:
    leaf = "the tree" if name is None else repr(name)
    return FormatError(f"the torch format cannot hold {leaf} ({kind}); use safetensors")


def _int(value: int) -> bytes:
    if 0 <= value < 256:
        return pickle.BININT1 + bytes([value])
    nbytes = value.bit_length() // 8 + 1
    if nbytes <= 4:
        return pickle.BININT + value.to_bytes(4, "little", signed=True)
    return pickle.LONG1 + bytes([nbytes]) + value.to_bytes(nbytes, "little", signed=True)


def _text(text: str) -> bytes:
    data = text.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(data)) + data


def _global(name: str) -> bytes:
    return pickle.GLOBAL + "\n".join([*name.rsplit(".", 1), ""]).encode()


def _marked(items: Iterable[bytes], opcode: bytes) -> bytes:
    return b"".join((pickle.MARK, *items, opcode))


def _tuple(items: Iterable[bytes]) -> bytes:
    return _marked(items, pickle.TUPLE)


def _call(function: str, *arguments: bytes) -> bytes:
    return _global(function) + _tuple(arguments) + pickle.REDUCE


_ORDERED_DICT = _call("collections.OrderedDict")
