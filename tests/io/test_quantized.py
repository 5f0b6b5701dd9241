"""Packed FP4, its E8M0 scales, and what casts do with values out of range."""

import io
import math

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

import asynctensor as at
from asynctensor._cli import main

BITS = torch.arange(8, dtype=torch.uint8).reshape(2, 4)
PACKED = BITS.view(torch.float4_e2m1fn_x2)
SCALES = torch.tensor([0, 100, 127, 254], dtype=torch.uint8).view(torch.float8_e8m0fnu)


def assert_packed(tensor, bits=BITS):
    assert tensor.dtype == PACKED.dtype
    assert torch.equal(tensor.view(torch.uint8), bits)


def test_fp4_is_saved_as_f4_and_comes_back_as_saved(tmp_path):
    at.save({"w": PACKED, "x": torch.ones(1)}, path := tmp_path / "a.safetensors", dtype="float16").result()
    assert_packed(safetensors.torch.load_file(path)["w"])
    assert at.load(path, framework="numpy").result()["w"].dtype == np.uint8
    for framework in None, "saved", "torch":
        assert_packed(at.load(path, framework=framework).result()["w"])
    with pytest.raises(at.FormatError, match="reshape"):
        at.save(PACKED[0, 0], path)
    at.save(PACKED[0, 0].reshape(1), path).result()


def test_fp4_fills_an_out():
    data, out = safetensors.torch.save({"w": PACKED}), torch.zeros_like(BITS).view(PACKED.dtype)
    assert_packed(at.load(data, out={"w": out}).result()["w"])
    assert torch.equal(at.load(data, out={"w": torch.zeros_like(BITS)}).result()["w"], BITS)
    assert_packed(at.load(data, like={"w": out}).result()["w"])
    with at.open(data) as file:
        assert_packed(file.read("w", np.s_[1, 1:], out=out[0, 1:]).result(), BITS[1, 1:])
    with pytest.raises(at.MismatchError, match="uint8"):
        at.load(safetensors.torch.save({"w": BITS}), out={"w": out}).result()


@pytest.mark.parametrize("incremental", [False, True])
def test_fp4_in_a_checkpoint(tmp_path, incremental):
    with at.Checkpointer(tmp_path, incremental=incremental) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, {"w": PACKED, "tied": PACKED}).result().result()
        assert_packed(checkpointer.restore().result()[1]["tied"])
        assert_packed(checkpointer.restore(out={"w": torch.zeros_like(BITS).view(PACKED.dtype)}).result()[1]["w"])


def test_convert_keeps_fp4(tmp_path):
    paths = [str(tmp_path / name) for name in ("a.pt", "b.safetensors", "c.safetensors", "d.pt")]
    torch.save({"w": PACKED}, paths[0])
    assert main(["convert", *paths[:2]]) == main(["convert", *paths[1:3]]) == main(["diff", *paths[:2]]) == 0
    assert_packed(safetensors.torch.load_file(paths[2])["w"])
    assert main(["convert", *paths[2:], "--format", "torch"]) == 0
    assert_packed(torch.load(paths[3])["w"])


DATA = safetensors.torch.save({"s": SCALES})
CASTS = {
    "load": lambda dtype: at.load(DATA, framework="torch", dtype=dtype).result()["s"],
    "out": lambda dtype: at.load(DATA, out={"s": torch.zeros(4, dtype=dtype)}, cast=True).result()["s"],
    "copy": lambda dtype: at.tensor_copy(SCALES, dtype=dtype).result(),
    "save": lambda dtype: (
        at.save({"s": SCALES}, file := io.BytesIO(), dtype=dtype).result(),
        safetensors.torch.load(file.getvalue())["s"],
    )[1],
}


@pytest.mark.parametrize("call", CASTS)
def test_scales_are_cast_exactly_or_not_at_all(call):
    for dtype in (torch.float16, torch.float8_e5m2):
        with pytest.raises(at.MismatchError, match="cast to bfloat16 or float32"):
            CASTS[call](dtype)
    for dtype in (torch.bfloat16, torch.float32):
        assert CASTS[call](dtype).tolist() == [2.0**-127, 2.0**-27, 1, 2.0**127]


@pytest.mark.parametrize(
    ("dtype", "overflow"),
    [("float16", math.inf), ("float8_e5m2", math.inf), ("float8_e4m3fn", math.nan), ("float8_e5m2fnuz", math.nan)],
)
def test_other_casts_overflow_as_documented(dtype, overflow):
    cast = at.tensor_copy(np.array([1e9, 1e-30], "f4"), dtype=dtype).result()
    assert cast.dtype == getattr(ml_dtypes, dtype, dtype)
    np.testing.assert_equal(cast.astype("f4"), [overflow, 0])


def test_picked_rows_of_fp4_fill_an_out():
    out = torch.zeros_like(BITS).view(PACKED.dtype)
    with at.open(safetensors.torch.save({"w": PACKED})) as file:
        assert_packed(file.read("w", np.array([1, 0]), out=out).result(), BITS[[1, 0]])
