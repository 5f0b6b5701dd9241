"""Views that users register."""

import numpy as np
import pytest

from asynctensor.layout import Layout, _registry
from asynctensor.layout._registry import apply_view, find_view, register_view

ROW = Layout((6,), (1,), 2)


@pytest.fixture(autouse=True)
def private_registry(monkeypatch):
    monkeypatch.setattr(_registry, "_views", dict(_registry._views))


def test_a_calculator_gets_its_arguments_and_may_decline():
    def windows(layout, width, *, name):
        assert name == "a keyword of its own"
        (size,), (stride,), offset = layout
        return Layout((size - width + 1, width), (stride, stride), offset) if width <= size else None

    register_view("windows", windows)
    assert apply_view("windows", ROW, 4, name="a keyword of its own") == Layout((3, 4), (1, 1), 2)
    assert apply_view("windows", ROW, 7, name="a keyword of its own") is None


def test_results_become_tuples_of_plain_ints():
    register_view("loose", lambda layout: (Layout([np.int64(2)], np.array([3]), np.int32(1)),), multiple=True)
    assert repr(apply_view("loose", ROW)) == "[Layout(shape=(2,), strides=(3,), offset=1)]"


@pytest.mark.parametrize("shape", [(2, -1), (-2,)])
def test_every_view_declines_a_dynamic_layout(shape):
    register_view("same", lambda layout: layout)
    for name in _registry._views:
        assert apply_view(name, Layout(shape, (1,) * len(shape))) is None


@pytest.mark.parametrize(
    ("result", "multiple", "error", "message"),
    [
        ([ROW], False, TypeError, "multiple=True"),
        (tuple(ROW), False, TypeError, "must return a Layout"),
        (ROW, True, TypeError, "a list of Layouts"),
        ([ROW, None], True, TypeError, "only Layouts"),
        (Layout((2, 3), (1,)), False, ValueError, "has 2 dims"),
        (Layout((-1,), (1,)), False, ValueError, "negative size"),
        (Layout((1,) * 65, (1,) * 65), False, ValueError, "rank 65"),
        ([Layout((2,), (1,), 0.5)], True, ValueError, "offset must be an integer"),
    ],
)
def test_a_bad_result_names_the_view(result, multiple, error, message):
    register_view("faulty", lambda layout: result, multiple=multiple)
    with pytest.raises(error, match=f"'faulty'.*{message}"):
        apply_view("faulty", ROW)


def test_a_name_is_taken_once():
    before = find_view("reshape")
    with pytest.raises(ValueError, match="'reshape' is already registered"):
        register_view("reshape", lambda layout: layout)
    assert find_view("reshape") is before


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"no view is named 'flip'.*narrow"):
        apply_view("flip", ROW)


def test_registering_needs_a_name_and_a_function():
    with pytest.raises(TypeError, match="must be a string"):
        register_view(len, "length")
    with pytest.raises(TypeError, match="needs a function"):
        register_view("length", None)
