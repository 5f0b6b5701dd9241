"""Real Paddle tensors as sources, as `out` and as results."""

import gc
import json
import weakref

import ml_dtypes
import numpy as np
import pytest

import asynctensor as at
from tests.support import assert_same, held_stream

paddle = pytest.importorskip("paddle")
pytestmark = pytest.mark.paddle

VALUES = np.arange(12, dtype="float32").reshape(3, 4)
TYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "complex64", "complex128"]


def on_host(array, **options):
    return paddle.to_tensor(array, place=paddle.CPUPlace(), **options)


@pytest.mark.parametrize("dtype", [*TYPES, "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_every_dtype_as_source_and_result(dtype):
    source, expected = on_host(VALUES).astype(dtype), VALUES.astype(getattr(ml_dtypes, dtype, dtype))
    assert_same(at.as_tensor(source).numpy(), expected)
    result = at.tensor_copy(source).result()
    assert (type(result), result.dtype) == (paddle.Tensor, source.dtype)
    assert result.data_ptr() != source.data_ptr()
    assert_same(result, expected)


def test_bfloat16_is_stored_apart_from_uint16(tmp_path):
    at.save({"half": on_host(VALUES).astype("bfloat16"), "bits": VALUES.astype("uint16")}, tmp_path / "x").result()
    data = (tmp_path / "x").read_bytes()
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    assert (header["half"]["dtype"], header["bits"]["dtype"]) == ("BF16", "U16")
    assert_same(at.load(tmp_path / "x", framework="saved").result()["half"], VALUES.astype(ml_dtypes.bfloat16))


def test_views_share_memory(place):
    source = on_host(VALUES)
    for view, expected in ((source[1:, ::2], VALUES[1:, ::2]), (source[::-1], VALUES[::-1]), (source.T, VALUES.T)):
        assert_same(at.tensor_copy(view, place).result(), expected)
    at.as_tensor(source[1:]).numpy()[0, 0] = -1
    assert source[1, 0].item() == -1


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)])
def test_scalars_and_empty_tensors(shape):
    result = at.tensor_copy(paddle.ones(shape, "int32").cpu()).result()
    assert_same(result.numpy(), np.ones(shape, "int32"))


def test_a_layers_parameters_are_saved_and_filled(tmp_path):
    trained, fresh = paddle.nn.Linear(4, 2), paddle.nn.Linear(4, 2)
    version = fresh.weight.inplace_version
    at.save(trained.state_dict(), tmp_path / "x").result()
    at.load(tmp_path / "x", out=fresh.state_dict()).result()
    assert not fresh.weight.stop_gradient
    assert fresh.weight.inplace_version > version
    assert_same(fresh(paddle.to_tensor(VALUES)).numpy(), trained(paddle.to_tensor(VALUES)).numpy())


def test_a_result_computes_and_owns_its_memory():
    result = at.tensor_copy(on_host(VALUES, stop_gradient=False).T, dtype="float64").result()
    gc.collect()
    result.stop_gradient = False
    (result * result).sum().backward()
    assert_same(result.grad.numpy(), 2 * VALUES.T.astype("float64"))


def test_the_lod_of_a_dense_tensor(tmp_path):
    dense = paddle.base.core.DenseTensor()
    dense.set(VALUES, paddle.CPUPlace())
    dense.set_lod([[0, 1, 3]])
    assert at.as_tensor(dense).lod == ((0, 1, 3),)
    assert at.tensor_copy(dense).result().get_tensor().lod() == [[0, 1, 3]]
    at.save(dense, tmp_path / "x").result()
    loaded = at.load(tmp_path / "x", framework="tensor").result()
    assert loaded.lod == ((0, 1, 3),)
    assert loaded.equals(dense)


def test_a_transfer_keeps_memory_that_paddle_lets_go(sim):
    values = np.arange(1 << 18, dtype="float32")
    source, out = on_host(values), at.empty(1 << 18, "float32", "sim:0")
    with held_stream():
        at.tensor_copy(np.zeros_like(values), out=out)
        copy = at.tensor_copy(source, out=out)
        source._clear_data()
        reused = paddle.full([1 << 18], -1.0)
    assert_same(copy.result(), values)
    assert reused[0].item() == -1


def test_dlpack_to_paddle_shares_and_lets_go():
    array = VALUES.copy()
    theirs, alive = paddle.from_dlpack(at.as_tensor(array)[:, 1:]), weakref.ref(array)
    assert theirs.data_ptr() == array.ctypes.data + 4
    del array
    assert_same(theirs.numpy(), VALUES[:, 1:])
    del theirs
    assert alive() is None


def test_unusable_tensors_are_named():
    cleared = on_host(VALUES)
    cleared.get_tensor()._clear()
    with pytest.raises(ValueError, match=r"'w' .* no memory"):
        at.tensor_copy({"w": cleared})
    with pytest.raises(TypeError, match=r"'w' .* not dense"):
        at.tensor_copy({"w": on_host(VALUES).to_sparse_coo(2)})
