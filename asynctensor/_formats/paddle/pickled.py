"""One pickle of NumPy arrays, such as Paddle's `.pdparams` and `.pdopt`."""

import math
import re
from dataclasses import dataclass
from functools import partial
from typing import Any

from asynctensor._errors import FormatError
from asynctensor._formats.cursor import Cursor
from asynctensor._formats.limits import pickle_limit, quoted
from asynctensor._formats.pickle.numpy_objects import NUMPY_GLOBALS, NumpyArray
from asynctensor._formats.pickle.python_objects import PYTHON_GLOBALS, Args
from asynctensor._formats.pickle.tree import Leaf, PickleSource, Placement, build_table
from asynctensor._formats.pickle.unpickler import Global, Unpickler, Unreadable
from asynctensor._formats.table import ByteRanges, Detail, Piece, Table, checked_nbytes
from asynctensor.layout._dtypes import DTYPES
from asynctensor.layout._layout import MAX_RANK

_NAME_TABLE = "StructuredToParameterName@@"
_SPLIT_TABLE = "UnpackBigParamInfor@@"
_PADDLES_NAME = re.compile(r"\.pd(params|opt|ema|states|tensor)(\?|$)", re.IGNORECASE)


def read_table(file: ByteRanges) -> Table:
    cursor = Cursor(file)
    tensors: list[NumpyArray] = []  # those in the forms that only Paddle writes
    paddles = {name: Global(name, partial(call, tensors)) for name, call in _PADDLES_CALLS.items()}
    reader = Unpickler(cursor, _GLOBALS | paddles, pickle_limit(file))
    root = reader.load()
    if cursor.remaining:
        raise FormatError(
            f"{file.name} has {cursor.remaining} bytes after its pickle; it is damaged, or holds several pickles"
        )
    by_paddle = bool(tensors or _PADDLES_NAME.search(file.name))
    if isinstance(root, dict):
        by_paddle |= _NAME_TABLE in root or _SPLIT_TABLE in root
        root.pop(_NAME_TABLE, None)
        _join_split_arrays(root, file.name)
    table = build_table("pdparams" if by_paddle else "pickle", root, reader, PickleSource(file))
    if by_paddle:  # NumPy has no bfloat16, so Paddle stores it as uint16, and reads every uint16 that way
        table.dtypes = [DTYPES["bfloat16"] if dtype is DTYPES["uint16"] else dtype for dtype in table.dtypes]
    return table


@dataclass(slots=True, eq=False)
class _SplitArray(Leaf):
    """An array too large for protocols 2 and 3, stored as flat slices."""

    shape: tuple[Any, ...]
    slices: list[NumpyArray]

    def locate(self, source: PickleSource, what: str) -> Placement:
        parts = [each.locate(source, f"{what}, slice {index}") for index, each in enumerate(self.slices)]
        dtype = parts[0].dtype
        swapped = parts[0].detail is not None and parts[0].detail.swapped
        pieces: list[Piece] = []
        for part in parts:
            detail = part.detail or Detail()
            if part.dtype is not dtype or detail.swapped != swapped or len(part.shape) != 1 or not part.shape[0]:
                raise FormatError(f"{what} is split into slices that are not all flat arrays of {dtype.name}")
            pieces += detail.pieces or [Piece(part.offset, math.prod(part.shape) * dtype.itemsize)]
        needed = checked_nbytes(self.shape, dtype.itemsize, what)
        stored = sum(piece.nbytes for piece in pieces)
        if stored != needed:
            raise FormatError(f"{what} of shape {self.shape} needs {needed} bytes, but its slices hold {stored}")
        return Placement(dtype, self.shape, 0, Detail(swapped=swapped, pieces=pieces))


def _join_split_arrays(root: dict[Any, Any], file_name: str) -> None:
    splits = root.pop(_SPLIT_TABLE, {})
    if not isinstance(splits, dict):
        raise FormatError(f"{file_name} has a damaged list of split tensors")
    for key, split in splits.items():
        match split:
            case {"OriginShape": tuple(shape) | list(shape), "slices": [_, *_] as names} if key not in root:
                slices = [root.pop(name, None) if type(name) is str else None for name in names]
                if all(type(each) is NumpyArray for each in slices):
                    root[key] = _SplitArray(tuple(shape[: MAX_RANK + 1]), slices)  # type: ignore[arg-type]
                    continue
        raise FormatError(f"{file_name}: tensor {quoted(str(key))} is split into slices that are not all there")


def _named_tensor(found: list[NumpyArray], args: Args, reader: Unpickler) -> object:
    """Outside a state dict, a Tensor is `tuple((variable name, array))`."""
    match args:
        case [[_, NumpyArray() as array]]:
            found.append(array)
            return array
    return NotImplemented


def _dense_tensor(found: list[NumpyArray], args: Args, reader: Unpickler) -> object:
    """A DenseTensor is `eval("data", {"data": array})`. No other call of `eval` has a meaning here."""
    match args:
        case ["data", {"data": NumpyArray() as array}]:
            found.append(array)
            return array
    return NotImplemented


def _torch_tensor(args: Args, reader: Unpickler) -> object:
    return Unreadable("a PyTorch tensor that was written by pickle instead of torch.save")


def _joblib_array(args: Args, reader: Unpickler) -> object:
    """Its bytes follow in the middle of the pickle, so nothing after it can be found."""
    raise FormatError(f"{reader.name} was written by joblib.dump; if you trust it, read it with joblib.load")


_JOBLIB_ARRAY = "joblib.numpy_pickle.NumpyArrayWrapper"
_PADDLES_CALLS = {"builtins.tuple": _named_tensor, "builtins.eval": _dense_tensor}
_TORCH_CALLS = ("tensor", "tensor_v2", "tensor_v3", "parameter", "parameter_with_state")
_GLOBALS: dict[str, object] = {
    **PYTHON_GLOBALS,
    **NUMPY_GLOBALS,
    _JOBLIB_ARRAY: Global(_JOBLIB_ARRAY, _joblib_array),
    **{name: Global(name, _torch_tensor) for name in map("torch._utils._rebuild_{}".format, _TORCH_CALLS)},
}
