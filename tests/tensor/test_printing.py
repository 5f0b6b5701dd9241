"""`to_string`, `str` and `repr`."""

import numpy as np
import pytest

import asynctensor as at
from tests.support import held_stream
from tests.tensor.making import counting, moved, tensor_on


def data_of(tensor, **options):
    return " ".join(tensor.to_string(**options).partition("data: ")[2].split())


def test_the_fields(place):
    tensor = tensor_on(place, at.as_tensor(np.int8([[65, -1], [10, 0]]), lod=[[0, 1, 2]]))
    assert str(tensor).splitlines() == [
        "  - lod: {{0, 1, 2}}",
        f"  - place: {place}",
        "  - shape: [2, 2]",
        "  - layout: NCHW",
        "  - dtype: int8",
        "  - data: [[65 -1]",
        "           [10  0]]",
    ]
    assert data_of(tensor, commas=True) == "[[65, -1], [10, 0]]"
    assert "layout: STRIDED [1, 2]" in str(tensor.transpose(0, 1))
    assert "layout: NHWC" in str(at.empty((2, 3, 4, 5), "int8", dim_order=(0, 2, 3, 1)))


@pytest.mark.parametrize(
    ("array", "dtype", "text"),
    [
        (np.complex128([0.123456789012 - 2j]), None, "[(0.123456789012-2j)]"),
        (np.array(1.5, "float16"), None, "1.5"),
        (np.array([True, False]), None, "[ True False]"),
        (np.zeros((2, 0)), None, "[]"),
        (np.uint16([0x3FC0]), "bfloat16", "[1.5]"),
        (np.uint8([0x1F]), "float4_e2m1fn_x2", "[0x1f]"),
    ],
)
def test_values(array, dtype, text):
    tensor = at.as_tensor(array)
    assert data_of(tensor.view_dtype(dtype) if dtype else tensor) == text


def test_a_summary_fetches_only_what_it_shows(device):
    array = counting((300, 2, 400), "int32")
    tensor, before = tensor_on(device, array), moved(f"{device}->cpu")
    text = data_of(tensor[::-1])
    assert moved(f"{device}->cpu") - before == 6 * 2 * 6 * 4
    assert text == " ".join(np.array2string(array[::-1]).split())


def test_many_short_dims_stay_short():
    text = str(at.as_tensor(np.int8(7)[...]).broadcast_to((2,) * 40))
    assert 0 < text.count("7") <= 1296


def test_states_are_shown_without_touching_the_data(sim):
    tensor = at.empty(3, "float32", "sim:0")
    assert (data_of(tensor), repr(tensor)) == ("<uninitialized>", "<Tensor float32[3] on sim:0, uninitialized>")
    assert sim.memory_in_use() == 0
    with held_stream():
        at.tensor_copy(counting(3), out=tensor)
        assert repr(tensor) == "<Tensor float32[3] on sim:0>"
        offload = tensor.offload()
        assert (data_of(tensor), repr(tensor)) == ("<offloaded>", "<Tensor float32[3] on sim:0, offloaded>")
    offload.result()
    tensor.reset_data()
    assert data_of(tensor) == "<uninitialized>"
