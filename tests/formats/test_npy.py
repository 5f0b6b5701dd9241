import io

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from asynctensor._errors import FormatError, LimitError
from asynctensor._formats.npy import encode_header
from asynctensor.layout._dtypes import DTYPES, from_numpy
from tests.formats.reading import assert_same, load, table_of

NUMBERS = [dtype.numpy for dtype in DTYPES.values() if dtype.in_numpy]
OTHERS = [np.dtype(each) for each in ("U3", "S2", "V2", "M8[ms]", "m8[10s]", "g", "i2,f8")]
OTHERS.append(np.dtype([("it's (é→)", "f4", (2, 3)), ("inner", [("a", "u1"), ("True", "?")])]))
SHAPES = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3)


def saved(array, version=None):
    output = io.BytesIO()
    np.lib.format.write_array(output, array, version)
    return output.getvalue()


def with_header(text, payload=b""):
    return b"\x93NUMPY\2\0" + len(text).to_bytes(4, "little") + text.encode() + payload


def header(descr="'<f4'", shape="(1,)", order="False"):
    return f"{{'descr': {descr}, 'fortran_order': {order}, 'shape': {shape}}}"


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    arrays.arrays(st.sampled_from(NUMBERS), SHAPES),
    st.sampled_from("<>"),
    st.sampled_from("CF"),
    st.sampled_from([(1, 0), (2, 0), (3, 0)]),
)
def test_reads_what_numpy_writes(array, byte_order, order, version):
    stored = array.astype(array.dtype.newbyteorder(byte_order), order=order)
    assert_same(load(saved(stored, version)), array)


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
@pytest.mark.parametrize("dtype", NUMBERS + OTHERS, ids=str)
def test_agrees_with_numpy_both_ways(dtype, shape):
    array = np.frombuffer(b"\1\0\0\0" * 100, dtype, int(np.prod(shape))).reshape(shape)
    encoded = encode_header(from_numpy(dtype), shape, "x")
    assert len(encoded) % 64 == 0
    assert_same(np.load(io.BytesIO(encoded + array.tobytes())), array)
    assert_same(load(saved(array)), array)


def test_padded_records():
    dtype = np.dtype("u1,f8,u1", align=True)
    assert table_of(saved(np.zeros(2, dtype))).dtypes[0].numpy == dtype


@pytest.mark.parametrize(
    "dtype",
    [
        *(dtype for dtype in DTYPES.values() if not dtype.in_numpy),
        from_numpy(np.dtype(ml_dtypes.int4)),
        from_numpy(np.dtype([("a", ml_dtypes.bfloat16)])),
    ],
    ids=str,
)
def test_a_dtype_that_would_lose_its_identity_is_not_written(dtype):
    with pytest.raises(FormatError, match=f"out.npy has dtype {dtype.name}"):
        encode_header(dtype, (1,), "out.npy")


def test_headers_of_other_writers():
    text = """{"shape":(2L,1L) ,u'fortran_order':False,\n'descr':'<i2'}"""
    assert_same(load(with_header(text, b"\1\0\2\0")), np.array([[1], [2]], "i2"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (header(shape="(1000, 1000)"), r"shape \(1000, 1000\) needs 4000000 bytes.*truncated"),
        (header(shape="(0,)"), "4 bytes after"),
        (header(shape="(-1,)"), "whole numbers"),
        (header(shape="(True,)"), "whole numbers"),
        (header(shape=f"({2**62}, {2**62}, 0)"), "too large"),
        (header(shape=f"({'9' * 5000},)"), "damaged"),
        (header(shape="(" * 50_000), "damaged"),
        (header(order="0"), "damaged"),
        (header(descr="'\\d'"), "damaged"),
        (header(descr="__import__('os')"), "damaged"),
        (header(descr="'|O'"), "Python objects"),
        (header(descr="[('a', '|O')]"), "Python objects"),
        (header(descr="'<f1'"), "does not know"),
        (header(descr="'|a4'"), "does not know"),
        (header(descr="'|V0'"), "0 bytes"),
        (header(descr="'>U1'"), "big-endian"),
        (header(descr="[('a', '>f4')]"), "big-endian"),
        (header(descr="[('a', '<f2'), ('a', '<f2')]"), "invalid record"),
        (header(descr="[('a', '|V999999999', (9,))]"), "more than NumPy holds"),
    ],
    ids=lambda value: value[:60],
)
@pytest.mark.filterwarnings("error")
def test_refusals(text, message):
    with pytest.raises(FormatError, match=rf"given\.bin.*{message}"):
        table_of(with_header(text, b"abcd"))


def test_a_newer_version_is_named():
    with pytest.raises(FormatError, match=r"version 4\.0"):
        table_of(b"\x93NUMPY\4\0" + saved(np.ones(1))[8:])


def test_limits():
    deep = "[('a', " * 17 + "'<f4'" + ")]" * 17
    for data in (with_header(header(shape=(1,) * 65)), with_header(header(deep)), b"\x93NUMPY\2\0\xff\xff\xff\xff"):
        with pytest.raises(LimitError):
            table_of(data)
