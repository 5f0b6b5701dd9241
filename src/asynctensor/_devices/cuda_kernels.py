"""The kernels of the `cuda` backend. Each compiles at its first launch, which is on a lane."""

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

# By (destination, source): an expression on the bits of both, or None to leave it to CuPy. Each rounds to even
# as the host does. Other pairs would round twice here, so they are cast on the host.
CASTS = {
    ("float16", "float32"): None,
    ("float32", "float16"): None,
    # CuPy compiles with -ftz=true, under which a plain cast would turn subnormal float32 values into zeros.
    ("float32", "float64"): (
        'float r; asm("cvt.rn.f32.f64 %0, %1;" : "=f"(r) : "d"(__longlong_as_double(x))); y = __float_as_uint(r)'
    ),
    ("float64", "float32"): (
        'double r; asm("cvt.f64.f32 %0, %1;" : "=d"(r) : "f"(__uint_as_float(x))); y = __double_as_longlong(r)'
    ),
    ("float32", "bfloat16"): "y = (unsigned int)x << 16",
    ("bfloat16", "float32"): (
        "y = (x & 0x7fffffffu) > 0x7f800000u ? (x >> 16 & 0x8000u) | 0x7fc0u : (x + 0x7fffu + (x >> 16 & 1u)) >> 16"
    ),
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
def converter(dst: str, src: str) -> tuple[np.dtype[Any], np.dtype[Any], Callable[[Any, Any], object]]:
    """The dtypes to view both sides as, and a function of (target, source) that runs on the current stream."""
    import cupy

    if dst == src:
        bits = np.dtype(np.complex128) if DTYPES[dst].itemsize == 16 else DTYPES[dst].bits
        return bits, bits, cupy.copyto
    operation = CASTS[dst, src]
    if operation is None:
        return np.dtype(dst), np.dtype(src), cupy.copyto
    dst_bits, src_bits = DTYPES[dst].bits, DTYPES[src].bits
    kernel = cupy.ElementwiseKernel(f"{src_bits} x", f"{dst_bits} y", operation, f"{src}_to_{dst}")
    return dst_bits, src_bits, lambda target, source: kernel(source, target)
