"""Host memory by address. Whoever passes an address keeps its owner alive."""

import ctypes
import mmap
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
import numpy.typing as npt

from asynctensor._runtime.settings import HUGE_PAGE, IOV_MAX, KIB, PAGE, round_up

# The whole address space as bytes: a slice of it is a buffer for any address, at a fraction of an array's cost.
MEMORY = memoryview((ctypes.c_char * sys.maxsize).from_address(0)).cast("B")

# Taking the GIL back from a busy thread can cost 5 ms, so short copies keep it.
KEEP_GIL_BELOW = 256 * KIB

_madvise = ctypes.PyDLL(None).madvise
_madvise_without_gil = ctypes.CDLL(None).madvise
_madvise.argtypes = _madvise_without_gil.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_copy_between_processes = getattr(ctypes.CDLL(None), "process_vm_writev", None)
if _copy_between_processes is not None:
    _copy_between_processes.argtypes = (ctypes.c_int, *[ctypes.c_void_p, ctypes.c_ulong] * 2, ctypes.c_ulong)
    _copy_between_processes.restype = ctypes.c_ssize_t
_MADV_POPULATE_WRITE = 23  # Linux 5.14 and later
_MADV_COLLAPSE = 25  # Linux 6.1 and later
_DATA_FIELD = object.__basicsize__  # an ndarray's data pointer comes first after the object's header


def copy_bytes(dst: int, src: int, nbytes: int) -> None:
    if nbytes < KEEP_GIL_BELOW:
        MEMORY[dst : dst + nbytes] = MEMORY[src : src + nbytes]
    else:
        ctypes.memmove(dst, src, nbytes)


def copy_rows(rows: Iterable[tuple[int, int, int]]) -> None:
    """`copy_bytes` for each, spelled out, as there may be 100,000."""
    memory = MEMORY
    for dst, src, nbytes in rows:
        if nbytes < KEEP_GIL_BELOW:
            memory[dst : dst + nbytes] = memory[src : src + nbytes]
        else:
            ctypes.memmove(dst, src, nbytes)


def copy_rows_in_one_call(rows: Sequence[tuple[int, int, int]]) -> None:
    """`copy_rows`, giving up the GIL once and not for each row. Linux copies a list of runs, a tenth more slowly."""
    if _copy_between_processes is None or len(rows) < 2:
        return copy_rows(rows)
    for first in range(0, len(rows), IOV_MAX):
        some = rows[first : first + IOV_MAX]
        dsts, srcs, sizes = zip(*some, strict=True)
        vectors = np.array([[srcs, sizes], [dsts, sizes]], np.uint64).transpose(0, 2, 1).copy()
        local = address_of(vectors)
        remote = local + vectors.nbytes // 2
        if _copy_between_processes(os.getpid(), local, len(some), remote, len(some), 0) != sum(sizes):
            copy_rows(some)  # a sandbox forbids the call, or the memory is a driver's


_WORDS = MEMORY[: len(MEMORY) // 8 * 8].cast("Q")


def address_of(array: npt.NDArray[Any]) -> int:
    """What `PyArray_DATA` gives. `array.ctypes.data` is ten times slower, which shows with many small tensors."""
    return _WORDS[(id(array) + _DATA_FIELD) >> 3]


def addresses_of(arrays: Iterable[npt.NDArray[Any]]) -> list[int]:
    return [_WORDS[(identity + _DATA_FIELD) >> 3] for identity in map(id, arrays)]


def address_of_buffer(buffer: Any) -> int:
    return address_of(np.frombuffer(buffer, np.uint8))


class _Exported:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__ = interface
        self.owner = owner


def array_at(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...] | None, dtype: np.dtype[Any], owner: object = None
) -> npt.NDArray[Any]:
    """A writable view that keeps `owner` alive. `strides` are in bytes."""
    if 0 in shape:
        return np.empty(shape, dtype)
    interface = {"data": (address, False), "shape": shape, "strides": strides, "typestr": f"|V{dtype.itemsize}"}
    return np.asarray(_Exported(interface | {"version": 3}, owner)).view(dtype)


def advise_huge_pages(address: int, nbytes: int) -> None:
    """Filling fresh memory is bound by page faults, and a huge page saves 511 of 512."""
    if nbytes >= 2 * HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        start = round_up(address, mmap.PAGESIZE)
        _madvise(start, (address + nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE, mmap.MADV_HUGEPAGE)


def join_huge_pages(addresses: list[int], sizes: list[int]) -> None:
    """For fresh blocks from malloc, which maps them side by side and writes a header in front of each.

    That header leaves the 2 MiB around it on small pages, a quarter of a tensor of 8 MiB. Where two of the blocks are
    neighbours, that stretch is made a huge page too.
    """
    if sys.platform != "linux":
        return
    blocks = sorted((start, start + size) for start, size in zip(addresses, sizes, strict=True) if size >= HUGE_PAGE)
    for (_, end), (start, _) in pairwise(blocks):
        if start - end <= 2 * PAGE:
            _madvise_without_gil(start // HUGE_PAGE * HUGE_PAGE, HUGE_PAGE, mmap.MADV_HUGEPAGE)
            _madvise_without_gil(start // HUGE_PAGE * HUGE_PAGE, HUGE_PAGE, _MADV_COLLAPSE)


def advise_small_pages(address: int, nbytes: int) -> None:
    """For whole pages of which few will be touched, where a huge page would commit them all."""
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        _madvise(address, nbytes, mmap.MADV_NOHUGEPAGE)


def populate(address: int, nbytes: int) -> bool:
    """Commit pages without changing a byte of them, if the system can."""
    return sys.platform == "linux" and not _madvise_without_gil(address, nbytes, _MADV_POPULATE_WRITE)


def map_pages(nbytes: int, *, internal: bool, shared: bool = False) -> tuple[int, mmap.mmap]:
    """Page-aligned memory that is committed as it is touched. A forked child does not inherit `internal` memory."""
    flags = (mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE) | mmap.MAP_ANONYMOUS
    mapping = mmap.mmap(-1, round_up(max(nbytes, 1), PAGE), flags=flags)
    address = address_of_buffer(mapping)
    advise_huge_pages(address, nbytes)
    if internal:
        with suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_DONTFORK)
    return address, mapping


_probe = np.empty(1)
if address_of(_probe) != _probe.ctypes.data:
    raise ImportError("asynctensor needs a 64-bit CPython, whose NumPy arrays have the usual C layout")
