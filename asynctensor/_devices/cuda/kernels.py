"""The kernels of the `cuda` backend. Each compiles at its first launch."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import numpy.typing as npt

from asynctensor.layout._dtypes import DTYPES

# Each row moves in the widest words that both of its addresses allow: single bytes are slow across the link.
COPY_ROWS = r"""
template <typename Word> __device__ void copy_row(char* dst, const char* src, size_t n) {
  size_t words = n / sizeof(Word);
  for (size_t i = threadIdx.x; i < words; i += blockDim.x) ((Word*)dst)[i] = ((const Word*)src)[i];
  for (size_t i = sizeof(Word) * words + threadIdx.x; i < n; i += blockDim.x) dst[i] = src[i];
}

extern "C" __global__ void copy_rows(const unsigned long long* table) {
  const unsigned long long* row = table + 3 * (size_t)blockIdx.x;
  unsigned long long dst = row[0], src = row[1], n = row[2], both = dst | src;
  if (both % 16 == 0) copy_row<uint4>((char*)dst, (const char*)src, n);
  else if (both % 4 == 0) copy_row<unsigned int>((char*)dst, (const char*)src, n);
  else if (both % 2 == 0) copy_row<unsigned short>((char*)dst, (const char*)src, n);
  else copy_row<char>((char*)dst, (const char*)src, n);
}"""

# A thread for each word, so that neighbours share a row and their loads merge. Rows may be of any width.
MOVE_ROWS = r"""
typedef unsigned long long u64;
extern "C" __global__ void move_rows(WORD* dst, const WORD* src, const u64* rows, u64 words, u64 width, int scatter) {
  for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < words; i += (u64)gridDim.x * blockDim.x) {
    u64 row = i / width, in_table = rows[row] * width + (i - row * width);
    if (scatter) dst[in_table] = src[i];
    else dst[i] = src[in_table];
  }
}"""
WORDS = {16: "uint4", 8: "uint2", 4: "unsigned int", 2: "unsigned short", 1: "unsigned char"}

# By (destination, source): a statement on the bits of both. Each rounds to even and treats a NaN's payload as the
# host does, where the GPU's own conversions give one NaN for all. Other pairs would round twice here, so they are
# cast on the host. CuPy compiles with -ftz=true, under which a plain cast would turn subnormal values into zeros.
_IS_NAN32 = "(x & 0x7fffffffu) > 0x7f800000u"
CASTS = {
    ("float16", "float32"): (
        'unsigned short r; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(r) : "f"(__uint_as_float(x)));'
        f"unsigned payload = x >> 13 & 0x3ffu; y = {_IS_NAN32} ? (x >> 16 & 0x8000u) | 0x7c00u | payload | !payload : r"
    ),
    ("float32", "float16"): (
        'float r; asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(x));'
        "y = (x & 0x7fffu) > 0x7c00u ? (x & 0x8000u) << 16 | 0x7f800000u | (x & 0x3ffu) << 13 : __float_as_uint(r)"
    ),
    ("float32", "float64"): (
        'float r; asm("cvt.rn.f32.f64 %0, %1;" : "=f"(r) : "d"(__longlong_as_double(x)));'
        "y = x << 1 > 0xffe0000000000000ull ? (x >> 32 & 0x80000000u) | 0x7fc00000u | (x >> 29 & 0x7fffffu)"
        " : __float_as_uint(r)"
    ),
    ("float64", "float32"): (
        'double r; asm("cvt.f64.f32 %0, %1;" : "=d"(r) : "f"(__uint_as_float(x))); unsigned long long wide = x;'
        f"y = {_IS_NAN32} ? wide >> 31 << 63 | 0x7ff8000000000000ull | (wide & 0x7fffffu) << 29"
        " : __double_as_longlong(r)"
    ),
    ("float32", "bfloat16"): "y = (unsigned int)x << 16",
    ("bfloat16", "float32"): f"y = {_IS_NAN32} ? (x >> 16 & 0x8000u) | 0x7fc0u : (x + 0x7fffu + (x >> 16 & 1u)) >> 16",
}


@cache
def copy_rows() -> Any:
    """One block for each (destination, source, bytes) row of a table."""
    import cupy

    return cupy.RawKernel(COPY_ROWS, "copy_rows")


@cache
def move_rows(word_bytes: int) -> Any:
    """Gathers or scatters rows whose addresses and size are multiples of `word_bytes`."""
    import cupy

    return cupy.RawKernel(MOVE_ROWS.replace("WORD", WORDS[word_bytes]), "move_rows")


def split_rows(rows: npt.NDArray[np.uint64], largest: int) -> npt.NDArray[np.uint64]:
    """Cut long rows, so that many blocks share them."""
    pieces = ((rows[:, 2] + np.uint64(largest - 1)) // np.uint64(largest)).astype(np.intp)
    split = np.repeat(rows, pieces, axis=0)
    skipped = ((np.arange(len(split)) - np.repeat(np.cumsum(pieces) - pieces, pieces)) * largest).astype(np.uint64)
    split[:, :2] += skipped[:, None]
    split[:, 2] = np.minimum(split[:, 2] - skipped, np.uint64(largest))
    return split


@cache
def converter(dst: str, src: str) -> tuple[Callable[[Any, Any], object], np.dtype[Any], np.dtype[Any]]:
    """A kernel of (source, target), and the dtypes to view the target and the source as. It allocates nothing."""
    import cupy

    dst_bits, src_bits = (
        np.dtype(np.complex128) if DTYPES[name].itemsize == 16 else DTYPES[name].bits for name in (dst, src)
    )
    operation, name = ("y = x", f"copy_{dst_bits}") if dst == src else (CASTS[dst, src], f"{src}_to_{dst}")
    return cupy.ElementwiseKernel(f"{src_bits} x", f"{dst_bits} y", operation, name), dst_bits, src_bits
