"""A skeleton to and from JSON values. An array is `{}`, since its place in the tree gives its name."""

import base64
import math
import re
import struct
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from asynctensor._errors import FormatError, LimitError
from asynctensor._trees.openers import TAGS, build_tagged
from asynctensor._trees.walk import MAX_DEPTH, Branch, Slot, build_from_parts, child_name
from asynctensor._types import Skeleton
from asynctensor.layout._dtypes import DTYPES

_MAPPINGS = ("dict", "ordered", "counter", "object")
_KEY_TYPES = (str, int, np.integer)
# Strings and times. `np.dtype` takes a far larger language, parts of which warn or run a parser of Python.
_OTHER_SCALARS = re.compile(r"[<|]([SU][0-9]{1,9}|[Mm]8(\[[0-9]{0,10}[A-Za-z]{1,2}\])?)")


def describe_tree(node: Skeleton, name: str | None = None) -> Any:
    """Raises TypeError for a leaf or a key that a file cannot hold."""
    if type(node) is Slot:
        return {}
    if type(node) is not Branch:
        return _describe_value(node, name)
    children = [
        describe_tree(child, child_name(name, key)) for key, child in zip(node.keys, node.children, strict=True)
    ]
    if node.kind in ("list", "tuple"):
        return children if node.kind == "list" else {"tuple": children}
    for key in node.keys:
        if not isinstance(key, _KEY_TYPES):
            raise TypeError(f"{_label(name)} has the key {key!r:.60}; the keys of a saved mapping are str or int")
    parts = [[_describe_value(key, name) for key in node.keys], children]
    kind = "object" if node.kind == "tagged" else node.kind  # so a release that lacks the tag refuses it by name
    return {kind: parts if node.metadata is None else [*parts, describe_tree(node.metadata, name)]}


def _describe_value(value: object, name: str | None) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, np.generic):
        if value.dtype.name in DTYPES or value.dtype.kind in "mMSU":
            dtype = value.dtype.name if value.dtype.name in DTYPES else value.dtype.str
            return {"numpy": [dtype, value.tobytes()[: value.dtype.itemsize].hex()]}
    elif isinstance(value, str):
        return str.__str__(value)
    elif isinstance(value, int):
        return int(value) if abs(value) < 2**53 else {"int": hex(value)}
    elif isinstance(value, float):
        return float(value) if math.isfinite(value) else {"float": struct.pack(">d", value).hex()}
    elif isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    kind = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
    raise TypeError(
        f"{_label(name)} is a {kind}, which cannot be saved; the leaves of a tree are arrays, None, bool, int, "
        "float, str, bytes, NumPy scalars, and plain values such as paths, sets of numbers, dates, enums and dtypes"
    )


def _label(name: str | None) -> str:
    return "the tree" if name is None else repr(name)


def skeleton_of(description: object, rows: Mapping[str, int] | None, what: str) -> Skeleton:
    """The inverse of `describe_tree`, for a file whose tensors are exactly `rows`. Without those, each slot is 0."""
    unused = None if rows is None else dict(rows)
    try:
        skeleton = _skeleton(description, None, 0, unused)
    except FormatError as error:
        raise type(error)(f"{what}: {error}") from None
    except (TypeError, ValueError, KeyError, IndexError, struct.error, OverflowError, SyntaxError) as error:
        raise FormatError(f"{what} has a malformed description of its tree ({error!r:.80})") from None
    if unused:
        raise FormatError(f"{what} holds the tensor {next(iter(unused))!r:.80}, which its tree has no place for")
    return skeleton


def _skeleton(node: object, name: str | None, depth: int, unused: dict[str, int] | None) -> Skeleton:
    if node == {}:
        if unused is None:
            return Slot(0)
        if (name or "") not in unused:
            raise FormatError(f"its tree needs the tensor {name or ''!r:.80}, which is not there")
        return Slot(unused.pop(name or ""))
    kind, body = ("list", node) if type(node) is list else _tagged(node)
    if kind not in ("list", "tuple", *_MAPPINGS):
        return _value(node)
    if depth >= MAX_DEPTH:
        raise LimitError(f"its tree is nested more than {MAX_DEPTH} deep")
    if type(body) is not list:
        raise TypeError(kind)
    keys = [key if type(key) is str else _key(key) for key in body[0]] if kind in _MAPPINGS else range(len(body))
    if len(set(keys)) < len(keys):
        raise ValueError("a key is repeated")
    children = zip(keys, body[1] if kind in _MAPPINGS else body, strict=True)
    branch = Branch(kind, keys, [_skeleton(child, child_name(name, key), depth + 1, unused) for key, child in children])
    if kind == "object":
        if type(body[2]) is not str:
            raise TypeError("an object's type is not a string")
        branch.metadata = tag = body[2]
        if tag in TAGS:
            build = partial(build_tagged, tag, what=f"the stored {name!r:.80}" if name else "the stored tree")
            branch.kind = "tagged"
            branch.rebuild = partial(build_from_parts, tag, build)
    elif kind == "ordered" and len(body) > 2:
        branch.metadata = _skeleton(body[2], name, depth + 1, {})
    return branch


def _tagged(node: object) -> tuple[str, Any]:
    if type(node) is not dict:
        return "", node
    ((kind, body),) = node.items()
    return kind, body


def _key(node: object) -> Any:
    key = _value(node)
    if not isinstance(key, _KEY_TYPES):
        raise TypeError("a key is neither a string nor an integer")
    return key


def _value(node: object) -> Any:
    kind, body = _tagged(node)
    if not kind and not isinstance(body, list | dict):
        return body
    if kind == "int":
        return int(body, 16)
    if kind == "float":
        return struct.unpack(">d", bytes.fromhex(body))[0]
    if kind == "bytes":
        return base64.b64decode(body, validate=True)
    if kind == "numpy":
        return _numpy_scalar(*body)
    raise ValueError(f"unknown kind {kind!r}")


def _numpy_scalar(name: str, digits: str) -> Any:
    data = bytes.fromhex(digits)
    if name not in DTYPES and not _OTHER_SCALARS.fullmatch(name):
        raise TypeError(name)
    dtype = DTYPES[name].numpy if name in DTYPES else np.dtype(name)
    if dtype.hasobject or dtype.itemsize != len(data):
        raise TypeError(name)
    if dtype.kind == "U":  # NumPy does not check code points
        return np.str_(data.decode("utf-32-le", "surrogatepass"))
    if dtype.kind == "S":  # an array would drop trailing zeros
        return np.bytes_(data)
    return np.frombuffer(data, dtype)[0]
