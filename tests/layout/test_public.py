"""The functions of ``asynctensor.layout``."""

from types import SimpleNamespace

import numpy as np
import pytest

from asynctensor import layout
from asynctensor.layout import Layout
from asynctensor.layout._layout import strides_for


def dense(shape, order=None):
    return Layout(shape, strides_for(shape, order or range(len(shape))))


NHWC, NDHWC = (0, 2, 3, 1), (0, 2, 3, 4, 1)


def test_the_namespace_has_only_what_it_exports():
    assert {name for name in vars(layout) if not name.startswith("_")} == set(layout.__all__)


def test_a_layout_is_a_value():
    assert {Layout((2,), (1,))} == {Layout(shape=(2,), strides=(1,), offset=0)}
    assert Layout((2,), (1,)) != Layout((2,), (1,), 1)


def test_default_strides_count_zero_as_one():
    assert layout.default_strides((2, 0, 3)) == layout.default_strides([2, 0, 3]) == (3, 3, 1)
    assert layout.default_strides(Layout((2, 3), (1, 2))) == (3, 1)
    assert layout.default_strides(np.array([2, 3])) == (3, 1)
    assert layout.default_strides(()) == ()


def test_strides_need_a_known_shape_and_a_whole_order():
    with pytest.raises(ValueError, match=r"\(2, -1\)"):
        layout.default_strides((2, -1))
    with pytest.raises(ValueError, match=r"\(2, -1\)"):
        strides_for((2, -1), (1, 0))
    with pytest.raises(ValueError, match=r"\(0, 0\).*2 dims"):
        strides_for((2, 3), (0, 0))


@pytest.mark.parametrize(
    ("shape", "strides", "expected"),
    [
        ((), (), True),
        ((2, 1, 3), (3, 99, 1), True),
        ((0, 3), (7, 5), True),
        ((2, 3), (1, 2), False),
        ((3,), (-1,), False),
        ((2, 3), (0, 1), False),
    ],
)
def test_is_contiguous(shape, strides, expected):
    assert layout.is_contiguous(shape, strides) is expected
    assert layout.is_contiguous(Layout(shape, strides, 5)) is expected


def test_is_contiguous_needs_matching_strides_in_elements():
    with pytest.raises(ValueError, match=r"2 dims.*has 1"):
        layout.is_contiguous((2, 3), (1,))
    with pytest.raises(TypeError, match="ndarray"):
        layout.is_contiguous(np.zeros((2, 3)))


def test_wrap_dim():
    assert [layout.wrap_dim(dim, 2) for dim in (-2, -1, 0, np.int8(1))] == [0, 1, 0, 1]
    assert layout.wrap_dim(-1, 0, allow_scalar=True) == 0
    with pytest.raises(TypeError, match=r"1\.0"):
        layout.wrap_dim(1.0, 2)


@pytest.mark.parametrize(("dim", "rank"), [(2, 2), (-3, 2), (0, 0), (-1, 0)])
def test_a_dim_out_of_range(dim, rank):
    with pytest.raises(ValueError, match=f"dim {dim} is out of range for rank {rank}"):
        layout.wrap_dim(dim, rank)


def test_dynamic_and_zero_dims():
    shapes = [(), (2, 0), (2, -1), (-2,)]
    assert [layout.is_dynamic(shape) for shape in shapes] == [False, False, True, True]
    assert [layout.has_zero(shape) for shape in shapes] == [False, True, False, False]
    assert not layout.has_zero(Layout((2,), (0,), 0))
    with pytest.raises(ValueError, match=r"\(3, -2\)"):
        layout.is_dynamic((3, -2))


@pytest.mark.parametrize(
    ("strides", "order"), [((1, 1, 2), (2, 0, 1)), ((9, 1, 3, 1), (0, 2, 1, 3)), ((-3, 1), (0, 1)), ((0, 1), (1, 0))]
)
def test_dim_order_is_a_stable_sort_by_length(strides, order):
    assert layout.dim_order(strides) == layout.dim_order(Layout((2,) * len(strides), strides)) == order


def test_a_stored_dim_order_wins_over_tied_strides():
    tensor = SimpleNamespace(shape=(2, 1, 3, 3), strides=(9, 1, 3, 1), offset=0, dim_order=NHWC)
    assert layout.dim_order(tensor) == NHWC


def test_is_valid_dim_order():
    assert all(map(layout.is_valid_dim_order, [(), [1, 0], NHWC, range(64)]))
    assert not any(map(layout.is_valid_dim_order, [(1,), (0, 0), (-1, 0), (0.0, 1.0), range(65)]))


def test_is_channels_last():
    assert all(map(layout.is_channels_last, [NHWC, list(NDHWC), dense((2, 1, 3, 3), NHWC)]))
    assert not any(map(layout.is_channels_last, [(0, 2, 1), (0, 1, 2, 3), dense((2, 3, 4, 5)), dense((1, 1, 1))]))


def test_same_dim_order():
    default, last, transposed = dense((2, 3, 4, 5)), dense((2, 3, 4, 5), NHWC), dense((2, 3), (1, 0))
    either = dense((2, 1, 3, 3), NHWC)
    assert layout.same_dim_order()
    assert layout.same_dim_order(transposed)
    assert layout.same_dim_order(default, dense((7,)), Layout((2, 3), (12, 2)), either)
    assert layout.same_dim_order(last, dense((2, 3, 4, 5, 6), NDHWC), either)
    assert not layout.same_dim_order(default, either, last)
    assert not layout.same_dim_order(transposed, transposed)


def test_same_dim_order_takes_orders_and_one_list():
    plain, channels_last = dense((2, 3, 4, 5)), dense((2, 3, 4, 5), NHWC)
    assert not layout.same_dim_order([plain, channels_last])
    assert layout.same_dim_order([plain, (0, 1)])
    assert layout.same_dim_order(NHWC, NDHWC, channels_last)
    assert not layout.same_dim_order((1, 0), (1, 0))
    assert layout.same_dim_order((1, 0))


@pytest.mark.parametrize("function", [layout.has_zero, layout.is_dynamic, layout.dim_order, layout.is_channels_last])
def test_an_array_of_data_is_not_read_as_a_list_of_sizes(function):
    with pytest.raises(TypeError, match="array of rank 2"):
        function(np.zeros((2, 3)))


def test_a_memmap_is_an_array_like_any_other(tmp_path):
    mapped = np.memmap(tmp_path / "x", np.int64, "w+", shape=2)
    mapped[:] = 4, 5
    assert layout.default_strides(mapped) == (5, 1)
    with pytest.raises(TypeError, match="lone memmap"):
        layout.is_contiguous(mapped)
