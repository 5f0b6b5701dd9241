"""Wrong input raises an error that gives the numbers, and changes nothing."""

import re

import numpy as np
import pytest

import asynctensor as at
from tests.sparse.tools import contents, delta, ids, rows_of, table

TWO, ROWS = ids(1, 5), rows_of([0, 0])


@pytest.mark.parametrize(
    ("method", "args", "error", "words"),
    [
        ("get", [np.float32([1])], at.MismatchError, "float32, but this table's are int64"),
        ("erase", [np.uint64([1])], at.MismatchError, "uint64, but this table's are int64"),
        ("erase", [np.array([True])], at.MismatchError, "bool, but this table's are int64"),
        ("get", [[1, 2.5]], TypeError, "2.5 is a float"),
        ("get", [[True]], TypeError, "True is a bool"),
        ("erase", [[1, 2**63]], ValueError, "9223372036854775808 is not an int64"),
        ("get", ["1"], TypeError, "keys must be an array, not a str"),
        ("put", [TWO, rows_of([0, 0, 0])], at.MismatchError, "shape (3, 2), but keys of shape (2,)"),
        ("put", [TWO, np.zeros((2, 3), "f4")], at.MismatchError, "rows of shape (2,) need (2, 2)"),
        ("put", [TWO, np.zeros((2, 2))], at.MismatchError, "float64, but this table's are float32"),
        ("put", [TWO, 0.0], TypeError, "values must be an array, not a float"),
        ("update", [(TWO, ROWS, np.int32([1]))], at.MismatchError, "shape (1,), but keys have shape (2,)"),
        ("update", [(TWO, ROWS, np.int32([2, 4]))], ValueError, "statuses[1] is 4"),
        ("update", [(TWO, ROWS, np.int8([-1, -1]))], ValueError, "2 of 2"),
        ("update", [(TWO, ROWS, np.float32([1, 1]))], at.MismatchError, "statuses have dtype float32"),
        ("update", [(TWO, ROWS)], TypeError, "tuple of length 2"),
        ("reserve", [-1], ValueError, "n is -1"),
    ],
)
def test_a_wrong_call_raises_at_once(method, args, error, words):
    m = table(keys=[1, 2], evict_filter_value=0)  # so that a tick of the clock would show
    before = contents(m)
    with pytest.raises(error, match=re.escape(words)):
        getattr(m, method)(*args)
    assert contents(m) == before
    assert delta(m) == {1: 1, 2: 1}


def test_keys_are_widened_but_never_narrowed(place):
    m = table(keys=[-1, 2**32 - 1])
    for key, dtype in ((-1, "int32"), (2**32 - 1, "uint32")):
        keys = at.tensor_copy(np.array([key], dtype), place).result()
        assert np.array_equal(m.get(keys, framework="numpy").result(), rows_of([key]))
    assert len(m) == 2
    with pytest.raises(at.MismatchError, match="int64, but this table's are int32"):
        at.MapTensor("int32", "float32", ()).get(ids(2**32))


def test_a_permit_filter_below_one_is_off_and_a_default_may_be_infinite():
    assert table(permit_filter_value=-1, default_value=-np.inf).get([1]).result().tolist() == [[-np.inf, -np.inf]]


def test_wrong_statuses_on_a_device_raise_from_the_wait(device):
    m = table(keys=[1, 2])
    before = contents(m)
    with pytest.raises(ValueError, match=r"statuses\[1\] is 9"):
        m.update(at.tensor_copy((TWO, ROWS, np.int32([2, 9])), device).result()).result()
    assert contents(m) == before


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"key_dtype": "uint64"}, ValueError, "key_dtype is uint64"),
        ({"value_dtype": "U3"}, ValueError, "value_dtype is str96"),
        ({"value_shape": (2, -1)}, ValueError, "(2, -1)"),
        ({"default_value": "xavier"}, ValueError, "'zeros', 'ones', 'normal', 'uniform'"),
        ({"default_value": [1, 2]}, TypeError, "[1, 2]"),
        ({"default_value": 1j}, ValueError, "1j, which float32 cannot hold"),
        ({"default_value": 300, "value_dtype": "uint8"}, ValueError, "300, which uint8 cannot hold"),
        ({"default_value": 0.5, "value_dtype": "int32"}, ValueError, "0.5, which int32 cannot hold"),
        ({"default_value": 1e10, "value_dtype": "float16"}, ValueError, "which float16 cannot hold"),
        ({"default_value": 1000, "value_dtype": "float8_e4m3fn"}, ValueError, "which float8_e4m3fn cannot hold"),
        ({"permit_filter_value": 1.5}, TypeError, "permit_filter_value must be a whole number, not 1.5"),
        ({"evict_filter_value": -1}, ValueError, "evict_filter_value is -1"),
        ({"seed": None}, TypeError, "seed must be a whole number, not None"),
        ({"place": "sim:9"}, at.PlaceError, "sim:9"),
    ],
)
def test_wrong_options(options, error, words):
    with pytest.raises(error, match=re.escape(words)):
        at.MapTensor(**{"key_dtype": "int64", "value_dtype": "float32", "value_shape": (2,), **options})


def test_from_export_validates_first():
    with pytest.raises(at.MismatchError, match=r"\(2, 2\), but keys of shape \(3,\)"):
        at.MapTensor.from_export((ids(1, 2, 3), ROWS, np.int32([1, 1, 1])))
    with pytest.raises(at.MismatchError, match="float32, but this table's are float16"):
        at.MapTensor.from_export((TWO, ROWS, np.int32([1, 1])), value_dtype="float16")


def test_slices_need_a_positive_size():
    with pytest.raises(ValueError, match="rows is 0"):
        table().export_slices(rows=0)


def test_more_than_the_host_can_hold_changes_nothing():
    m = table(keys=[1])
    with pytest.raises(MemoryError, match="bytes"):
        m.reserve(2**55).result()
    assert m.get([1, 2]).result().tolist() == [[1, 1.5], [7, 7]]
