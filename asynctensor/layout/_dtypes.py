"""Element types by name. ``ml_dtypes`` is slow to import, so it waits until NumPy needs one of its types."""

import re
from typing import Any, final

import numpy as np


@final
class DType:
    """An element type in native byte order. There is one object per type, so compare with ``is``.

    ``kind`` is NumPy's letter (b, i, u, f, c), or "V" for a type that can be moved but not converted.
    """

    def __init__(self, name: str, itemsize: int, kind: str, numpy: np.dtype[Any] | None = None) -> None:
        self.name = name
        self.itemsize = itemsize
        self.kind = kind
        # A NumPy type of the same width, to move elements without reading them.
        self.bits: np.dtype[Any] = np.dtype(f"u{itemsize}" if itemsize in (1, 2, 4, 8) else f"V{itemsize}")
        self._numpy: np.dtype[Any] | None = np.dtype(name) if name in _NUMPY_NAMES else numpy

    @property
    def numpy(self) -> np.dtype[Any]:
        # Not a `cached_property`, whose lock in Python 3.11 a forked child can inherit held.
        if self._numpy is None:
            import ml_dtypes

            if not hasattr(ml_dtypes, self.name):
                raise TypeError(f"NumPy has no dtype for {self.name}; keep such tensors in PyTorch")
            self._numpy = np.dtype(getattr(ml_dtypes, self.name))
        return self._numpy

    @property
    def in_numpy(self) -> bool:
        """Whether NumPy knows the type without ``ml_dtypes``."""
        return self.name in _NUMPY_NAMES

    def __repr__(self) -> str:
        return self.name


_NUMPY_TYPES = [np.dtype(code) for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split(" ")]  # noqa: SIM905
_NUMPY_NAMES = frozenset(each.name for each in _NUMPY_TYPES)
_FLOAT8 = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu", "e3m4", "e4m3", "e4m3b11fnuz")

DTYPES: dict[str, DType] = {
    each.name: each
    for each in (
        *(DType(each.name, each.itemsize, each.kind) for each in _NUMPY_TYPES),
        DType("bfloat16", 2, "f"),
        *(DType(f"float8_{variant}", 1, "f") for variant in _FLOAT8),
        DType("complex32", 4, "V"),
        DType("float4_e2m1fn_x2", 1, "V"),
        *(DType(f"bits{variant}", 1, "V") for variant in ("8", "1x8", "2x4", "4x2")),
        DType("bits16", 2, "V"),
    )
}
UINT8 = DTYPES["uint8"]
FLOAT4_X2 = DTYPES["float4_e2m1fn_x2"]

_LIBRARY = re.compile(r"^(torch|numpy|np|jax\.numpy|jnp|cupy|paddle|ml_dtypes)\.")
_SPELLINGS = {
    "bf16": "bfloat16",
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("fp32", "f32", "torch.float"), "float32"),
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
    "short": "int16",
    "torch.int": "int32",
    "long": "int64",
    "torch.cfloat": "complex64",
    "cdouble": "complex128",
}
_AMBIGUOUS = ("float", "int")  # of 32 bits in PyTorch, and of 64 in NumPy

_by_numpy: dict[np.dtype[Any], DType] = {each: DTYPES[each.name] for each in _NUMPY_TYPES}


def cast_problem(source: DType, target: DType) -> str | None:
    """Why floats must not be cast so. Scales are of use only if exact, and a whole block of weights hangs on each."""
    if source.name != "float8_e8m0fnu" or target.name in (source.name, "bfloat16", "float32", "float64"):
        return None
    return (
        f"holds {source.name} scales, from 2**-127 to 2**127, and {target.name} cannot hold all of those; "
        "leave them uncast, or cast to bfloat16 or float32"
    )


def from_numpy(dtype: np.dtype[Any]) -> DType:
    """The type of a NumPy dtype of either byte order. Dates, strings and records move as opaque bytes."""
    found = _by_numpy.get(dtype)
    if found is not None:
        return found
    if dtype.hasobject or dtype.itemsize == 0:
        raise TypeError(f"dtype {dtype} does not hold plain numbers or bytes")
    if not dtype.isnative:
        return from_numpy(dtype.newbyteorder("="))
    return _by_numpy.setdefault(dtype, DTYPES.get(dtype.name) or DType(dtype.name, dtype.itemsize, "V", dtype))


def _spelled(text: str) -> DType | None:
    """A name as people type it. None leaves it to NumPy, in whose codes the case counts."""
    whole = text.strip().lower()
    name = _SPELLINGS.get(whole) or _LIBRARY.sub("", whole)
    if name in _AMBIGUOUS:
        raise ValueError(f"{text!r} is {name}32 to PyTorch and {name}64 to NumPy; write one of those")
    return DTYPES.get(_SPELLINGS.get(name, name))


def as_dtype(value: object) -> DType:
    """The type that a name, a NumPy or JAX type, or a PyTorch dtype stands for."""
    if isinstance(value, str) and (named := DTYPES.get(value) or _spelled(value)):
        return named
    if isinstance(value, DType):
        return value
    if type(value).__module__ == "torch":
        return as_dtype(str(value).removeprefix("torch."))
    try:
        if value is None:
            raise TypeError  # NumPy would read it as float64
        dtype = np.dtype(value)  # type: ignore[call-overload]
    except (TypeError, ValueError, SyntaxError):
        raise TypeError(f"{value!r} is not a dtype; the names are {', '.join(DTYPES)}") from None
    if not dtype.isnative:
        raise ValueError(f"dtype {dtype} is not in this machine's byte order; tensor_copy converts an array of it")
    return from_numpy(dtype)
