"""Which library serves the `cuda` place."""

import os
import sys
from contextlib import suppress
from functools import cache

from asynctensor._devices.backend import Backend
from asynctensor._devices.cuda.backend import CudaBackend
from asynctensor._errors import PlaceError

_OLDEST_CUPY = 14  # it has `Stream.from_external` and `__cuda_stream__`


def load() -> Backend:
    """CuPy where it works, unless PyTorch is a ROCm build. Otherwise PyTorch."""
    is_rocm = getattr(getattr(sys.modules.get("torch"), "version", None), "hip", None)
    if not is_rocm and isinstance(found := _on_cupy(), Backend):
        return found
    with suppress(ImportError):
        import torch

        if torch.cuda.is_available():
            from asynctensor._devices.cuda.on_torch import TorchCudaBackend

            return TorchCudaBackend()
    if is_rocm:
        raise PlaceError("the place 'cuda' needs a GPU, and this ROCm build of PyTorch found none; 'sim:0' needs none")
    driver = "" if os.path.exists("/proc/driver/nvidia") else " No NVIDIA driver was found."
    raise PlaceError(
        f"the place 'cuda' needs a GPU, and either a build of PyTorch that can use it or CuPy, which {_on_cupy()}."
        f"{driver} Check nvidia-smi and CUDA_VISIBLE_DEVICES. For CuPy, install the extra that matches the driver's "
        "CUDA version: asynctensor[cuda13] or asynctensor[cuda12]. 'sim:0' works without a GPU"
    )


def may_load() -> bool:
    """For `pinned`, which is no reason to import PyTorch."""
    torch = sys.modules.get("torch")
    return (torch is not None and torch.cuda.is_available()) or isinstance(_on_cupy(), Backend)


@cache  # looking again is slow, and every pinned allocation asks
def _on_cupy() -> Backend | str:
    """The backend, or what is wrong with CuPy."""
    try:
        import cupy

        if int(cupy.__version__.partition(".")[0]) < _OLDEST_CUPY:
            return f"is too old ({cupy.__version__}, where {_OLDEST_CUPY} is needed)"
        backend = CudaBackend()
    except ImportError as error:
        return "is not installed" if error.name == "cupy" else f"failed to import ({str(error).strip()})"
    except RuntimeError as error:
        return f"found no GPU ({error})"
    try:
        cupy.cuda.nvrtc.getVersion()  # CuPy imports and finds a GPU without it, but can then run no kernel
    except RuntimeError as error:
        return f"lacks its compiler, NVRTC ({error})"
    return backend
