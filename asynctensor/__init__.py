"""Move tensors between GPUs, memory, disks and networks without blocking an event loop."""

import importlib
from typing import TYPE_CHECKING, Any

from asynctensor import layout
from asynctensor._copy import synchronize, tensor_copy, tensor_copy_sync
from asynctensor._devices.backend import Backend
from asynctensor._devices.context import DeviceContext, get_context
from asynctensor._devices.place import Place
from asynctensor._devices.registry import register_backend
from asynctensor._devices.sim import SimBackend
from asynctensor._errors import (
    AsyncTensorError,
    ChecksumError,
    DeviceError,
    FormatError,
    LimitError,
    MismatchError,
    NewerFormat,
    NoCheckpoint,
    PlaceError,
    SourceChanged,
    TransferCancelled,
)
from asynctensor._io.load import load
from asynctensor._io.save import save
from asynctensor._runtime.settings import configure
from asynctensor._runtime.statistics import Statistics, statistics
from asynctensor._runtime.tracing import trace
from asynctensor._runtime.transfer import Transfer
from asynctensor._tensor.storage import Storage
from asynctensor._tensor.tensor import Tensor, empty
from asynctensor._trees.objects import revivers as _revivers
from asynctensor.layout._registry import register_view

if TYPE_CHECKING:
    from asynctensor._checkpoint.checkpointer import Checkpointer
    from asynctensor._copy_rows import copy_rows
    from asynctensor._interop.adopt import as_tensor, from_dlpack
    from asynctensor._interop.fusion import flatten
    from asynctensor._io.create import TensorWriter, create
    from asynctensor._io.dumps import dumps, loads
    from asynctensor._io.open import TensorFile, TensorInfo, open
    from asynctensor._io.read.read_ahead import ReadAhead
    from asynctensor._io.streams import iter_bytes, receive, send, tensor_from_stream, tensor_to_stream
    from asynctensor._prefetch.consumer import prefetch
    from asynctensor._publish.publisher import Publisher
    from asynctensor._publish.subscriber import Subscriber, Update
    from asynctensor._sparse.export import ExportData
    from asynctensor._sparse.map_tensor import MapTensor

__version__ = "0.2.0"

__all__ = [
    "AsyncTensorError",
    "Backend",
    "Checkpointer",
    "ChecksumError",
    "DeviceContext",
    "DeviceError",
    "ExportData",
    "FormatError",
    "LimitError",
    "MapTensor",
    "MismatchError",
    "NewerFormat",
    "NoCheckpoint",
    "Place",
    "PlaceError",
    "Publisher",
    "ReadAhead",
    "SimBackend",
    "SourceChanged",
    "Statistics",
    "Storage",
    "Subscriber",
    "Tensor",
    "TensorFile",
    "TensorInfo",
    "TensorWriter",
    "Transfer",
    "TransferCancelled",
    "Update",
    "as_tensor",
    "configure",
    "copy_rows",
    "create",
    "dumps",
    "empty",
    "flatten",
    "from_dlpack",
    "get_context",
    "iter_bytes",
    "layout",
    "load",
    "loads",
    "open",
    "prefetch",
    "receive",
    "register_backend",
    "register_view",
    "save",
    "send",
    "statistics",
    "synchronize",
    "tensor_copy",
    "tensor_copy_sync",
    "tensor_from_stream",
    "tensor_to_stream",
    "trace",
]

# Imported on first use, to keep `import asynctensor` quick. `save` and `load` are not, since their first call would
# stall its event loop: beside PyTorch, an import can set off a garbage collection of a tenth of a second.
_LAZY = {
    "Checkpointer": "_checkpoint.checkpointer",
    "ExportData": "_sparse.export",
    "MapTensor": "_sparse.map_tensor",
    "Publisher": "_publish.publisher",
    "ReadAhead": "_io.read.read_ahead",
    "Subscriber": "_publish.subscriber",
    "TensorFile": "_io.open",
    "TensorInfo": "_io.open",
    "TensorWriter": "_io.create",
    "Update": "_publish.subscriber",
    "as_tensor": "_interop.adopt",
    "copy_rows": "_copy_rows",
    "create": "_io.create",
    "dumps": "_io.dumps",
    "flatten": "_interop.fusion",
    "from_dlpack": "_interop.adopt",
    "iter_bytes": "_io.streams",
    "loads": "_io.dumps",
    "open": "_io.open",
    "prefetch": "_prefetch.consumer",
    "receive": "_io.streams",
    "send": "_io.streams",
    "tensor_from_stream": "_io.streams",
    "tensor_to_stream": "_io.streams",
}


def _import_lazily(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name))


if not TYPE_CHECKING:  # or type checkers would accept any name
    __getattr__ = _import_lazily


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


_revivers["MapTensor"] = lambda *arguments: _import_lazily("MapTensor")._from_stored_state(*arguments)
