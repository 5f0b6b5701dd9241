"""Stand-ins for pickled NumPy arrays, scalars and dtypes."""

import codecs
import io
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from asynctensor._errors import FormatError
from asynctensor._formats.limits import quoted
from asynctensor._formats.numpy_types import array_detail, parse_dtype
from asynctensor._formats.pickle.python_objects import Args
from asynctensor._formats.pickle.tree import Leaf, PickleSource, Placement
from asynctensor._formats.pickle.unpickler import Constant, Global, Run, StandIn, Unpickler, Unreadable
from asynctensor._formats.table import ByteRanges, Detail, Piece, checked_nbytes
from asynctensor.layout._dtypes import DType

_DECODE_BYTES = 4 << 20


@dataclass(slots=True, eq=False)
class NumpyDtype(StandIn):
    code: str
    byte_order: str = "="
    has_parts: bool = False  # fields, a subarray or a unit of time

    def set_state(self, state: object, reader: Unpickler) -> bool:
        match state:
            case [int(), "<" | ">" | "|" | "=" as order, subarray, names, *_]:
                self.byte_order = order
                self.has_parts = subarray is not None or names is not None or self.code.startswith(("M", "m"))
                return True
        return False

    def obstacle(self, kind: str) -> Unreadable | None:
        """Why a NumPy `kind` of this dtype cannot be read, if so."""
        if self.has_parts:
            return Unreadable(f"a NumPy {kind} of records or dates")
        return Unreadable(f"a NumPy {kind} of Python objects") if self.code.startswith("O") else None

    def resolve(self, what: str) -> tuple[DType, bool]:
        return parse_dtype(self.byte_order + self.code, what)

    def plain(self, reader: Unpickler) -> object:
        return self.obstacle("dtype") or self.resolve(f"{reader.name}: a dtype")[0].name


@dataclass(slots=True, eq=False)
class NumpyArray(Leaf):
    is_numpy = True

    shape: tuple[Any, ...] = ()
    dtype: NumpyDtype | Unreadable | None = None
    fortran_order: bool = False
    data: object = None

    def set_state(self, state: object, reader: Unpickler) -> bool:
        match state:
            case [1, tuple(shape), NumpyDtype() | Unreadable() as dtype, bool(fortran_order), data]:
                self.shape = shape
                self.dtype = dtype
                self.fortran_order = fortran_order
                self.data = data
                return True
        return False

    def plain(self, reader: Unpickler) -> object:
        return self._obstacle() or self

    def _obstacle(self) -> Unreadable | None:
        if isinstance(self.dtype, Unreadable):
            return Unreadable(f"a NumPy array of {self.dtype.description}")
        return self.dtype.obstacle("array") if self.dtype else None

    def locate(self, source: PickleSource, what: str) -> Placement:
        if not isinstance(self.dtype, NumpyDtype) or self._obstacle():
            raise FormatError(f"{what} is a NumPy array without numbers or strings")
        dtype, swapped = self.dtype.resolve(what)
        nbytes = checked_nbytes(self.shape, dtype.itemsize, what)
        piece = self._piece(nbytes, source, f"{what}, {dtype.name} of shape {self.shape},")
        detail = array_detail(self.shape, self.fortran_order, swapped)
        if nbytes == 0:
            return Placement(dtype, self.shape, 0, None)
        if piece.decode is None:
            return Placement(dtype, self.shape, piece.offset, detail)
        detail = detail or Detail()
        detail.pieces = [piece]
        return Placement(dtype, self.shape, 0, detail)

    def _piece(self, nbytes: int, source: PickleSource, what: str) -> Piece:
        data = self.data.encode() if type(self.data) is str and self.data.isascii() else self.data  # from Python 2
        if isinstance(data, Run) and data.escaped:
            data = data.stored
        match data:
            case bytes() if len(data) == nbytes:
                return Piece(0, nbytes, partial(_given, data))
            case Run(kind="bytes" | "python 2") if data.nbytes == nbytes:
                inflated = source.inflated
                return Piece(data.offset, nbytes, None if inflated is None else partial(_given, inflated.data))
            case Run(kind="latin-1") if nbytes <= data.nbytes <= 2 * nbytes:
                return Piece(0, nbytes, partial(_decode_text, data, nbytes, source.inflated, what))
            case bytes() | Run():
                stored = len(data) if isinstance(data, bytes) else data.nbytes
                raise FormatError(f"{what} needs {nbytes} bytes, but {stored} are stored")
        raise FormatError(f"{what} has contents that are not bytes")


def _given(data: bytes, _: ByteRanges) -> bytes:
    return data


def _decode_text(run: Run, nbytes: int, inflated: ByteRanges | None, what: str, file: ByteRanges) -> bytes:
    """In blocks, so that the text is never in memory whole beside its bytes."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    output = io.BytesIO()
    end = run.offset + run.nbytes
    for start in range(run.offset, end, _DECODE_BYTES):
        block = (inflated or file).read(start, min(_DECODE_BYTES, end - start))
        try:
            output.write(decoder.decode(block, final=start + len(block) == end).encode("latin-1"))
        except UnicodeError:
            raise FormatError(f"{what} is stored as text that is damaged after byte {start}") from None
    if output.tell() != nbytes:
        raise FormatError(f"{what} needs {nbytes} bytes, but its text gives {output.tell()}")
    return output.getvalue()


def _dtype(args: Args, reader: Unpickler) -> object:
    match args:
        case [str(code), _, _]:
            return NumpyDtype(code)
        case [Global(name=name), _, _]:
            return Unreadable(f"the dtype {quoted(name)}")
    return NotImplemented


def _reconstruct(args: Args, reader: Unpickler) -> object:
    match args:
        case [Global(name="numpy.ndarray"), _, _]:
            return NumpyArray()
    return NotImplemented


def _from_buffer(args: Args, reader: Unpickler) -> object:
    match args:
        case [data, NumpyDtype() | Unreadable() as dtype, tuple(shape), "C" | "F" as order]:
            return NumpyArray(shape, dtype, order == "F", data)
    return NotImplemented


def _scalar(args: Args, reader: Unpickler) -> object:
    match args:
        case [NumpyDtype() as dtype, bytes(data)]:
            pass
        case [NumpyDtype() as dtype, str(text)] if text.isascii():
            data = text.encode()
        case [NumpyDtype() as dtype, Run(kind="bytes" | "python 2") as run]:
            data = run.raw(reader)
        case [NumpyDtype() as dtype, Run(kind="latin-1") as run] if isinstance(decoded := run.plain(reader), bytes):
            data = decoded
        case _:
            return NotImplemented
    reader.spend(len(data) // 16)
    if obstacle := dtype.obstacle("scalar"):
        return obstacle
    if dtype.code.startswith("S"):
        return Constant(data)
    if dtype.code.startswith("U"):
        return Constant(data.decode("utf-32-be" if dtype.byte_order == ">" else "utf-32-le", "replace"))
    element, swapped = dtype.resolve(f"{reader.name}: a NumPy scalar")
    if not element.in_numpy or len(data) != element.itemsize:
        return NotImplemented
    return Constant(np.frombuffer(data, element.numpy.newbyteorder(">" if swapped else "<"))[0])


NUMPY_GLOBALS: dict[str, object] = {
    each.name: each
    for core in ("numpy.core", "numpy._core")
    for each in (
        Global("numpy.ndarray"),
        Global("numpy.dtype", _dtype),
        Global(f"{core}.multiarray._reconstruct", _reconstruct),
        Global(f"{core}.multiarray.scalar", _scalar),
        Global(f"{core}.numeric._frombuffer", _from_buffer),
    )
}
