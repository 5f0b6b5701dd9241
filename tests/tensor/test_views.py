"""Views name the right elements on every place, and copy nothing."""

from itertools import permutations

import numpy as np
import pytest
from hypothesis import given

import asynctensor as at
from asynctensor.layout import Layout
from tests.layout.chains import chains, seeded
from tests.support import assert_same, pattern
from tests.tensor.making import counting, moved, tensor_on


@seeded(200)
@given(chains())
def test_a_chain_on_the_host_is_numpys_view(chain):
    base = chain.base()
    view, expected = chain.on_tensor(at.as_tensor(base)), chain.on_numpy(base)
    assert_same(view.numpy(), expected)
    assert view.is_contiguous() == expected.flags.c_contiguous
    assert not expected.size or np.shares_memory(view.numpy(), base)
    assert_same(at.as_tensor(expected).numpy(), expected)


@seeded(150)
@given(chain=chains())
def test_a_chain_on_a_device_has_numpys_values(device, chain):
    base = chain.base()
    tensor = tensor_on(device, base)
    view, expected = chain.on_tensor(tensor), chain.on_numpy(base)
    assert_same(view, expected)
    assert view.is_contiguous() == expected.flags.c_contiguous
    assert view.storage is tensor.storage
    assert view.base is tensor
    assert view.equals(expected)


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 4), (2, 3, 4, 5)])
def test_dim_order_agrees_with_pytorch(shape):
    torch = pytest.importorskip("torch")
    for order in permutations(range(len(shape))):
        theirs, ours = torch.empty_permuted(shape, order), at.empty(shape, "float32", dim_order=order)
        assert (ours.strides, ours.dim_order) == (theirs.stride(), theirs.dim_order())
        assert at.as_tensor(theirs).dim_order == theirs.dim_order()
        assert ours.permute(order[::-1]).dim_order == theirs.permute(order[::-1]).dim_order()


def test_a_stored_dim_order_survives_ties():
    tensor = at.empty((2, 1, 3, 3), "float32", dim_order=(0, 2, 3, 1))
    assert tensor.dim_order == at.layout.dim_order(tensor) == (0, 2, 3, 1)
    tensor.resize((2, 4, 3, 3))
    assert tensor.strides == (36, 1, 12, 4)


def test_retyped_views(place):
    array = pattern((3, 4), "complex64")
    tensor = tensor_on(place, array)
    assert_same(tensor[::-1].real, array[::-1].real)
    assert_same(tensor[:, 1:].imag, array[:, 1:].imag)
    assert_same(tensor[1:].view_dtype("uint16"), array[1:].view("uint16"))
    assert_same(tensor.apply_view("imag"), array.imag)
    assert_same(tensor.apply_view("view_dtype", "uint8"), array.view("uint8"))
    assert_same(tensor.real.real, array.real)
    with pytest.raises(ValueError, match="float32 tensor has no imaginary"):
        _ = tensor.real.imag


def test_a_copy_into_a_view_writes_only_there(place):
    tensor, expected = at.empty((4, 6), "float32", place), np.zeros((4, 6), "float32")
    expected[1:, ::-2] = counting((3, 3))
    at.tensor_copy(counting((3, 3)), out=tensor[1:, ::-2]).result()
    assert_same(tensor, expected)


def test_saving_a_slice_moves_only_its_bytes(device, tmp_path):
    array = pattern((512, 512))
    tensor, before = tensor_on(device, array), moved(f"{device}->file")
    at.save({"x": tensor[100:108, ::2]}, tmp_path / "x").result()
    assert moved(f"{device}->file") - before == 8 * 256 * 4
    assert_same(at.load(tmp_path / "x").result()["x"], array[100:108, ::2])


def test_registered_views_are_checked_against_the_storage():
    at.register_view("tensor_tests.shift", lambda layout, by: None if by is None else layout._replace(offset=by))
    at.register_view("tensor_tests.ends", lambda layout: [Layout((), (), 0), Layout((), (), 5)], multiple=True)
    tensor = at.as_tensor(counting(6))
    assert tensor[:2].apply_view("tensor_tests.shift", 4).numpy().tolist() == [4, 5]
    assert tensor.apply_view("tensor_tests.shift", None) is None
    assert [each.numpy().item() for each in tensor.apply_view("tensor_tests.ends")] == [0, 5]
    with pytest.raises(ValueError, match="5 to 6, but its storage has 6"):
        tensor[:2].apply_view("tensor_tests.shift", 5)


def test_a_view_remembers_its_base_as_it_was():
    tensor = at.as_tensor(counting((4, 3)))
    view = tensor[1:].transpose(0, 1)
    assert (tensor.base, view.base, view.offset) == (None, tensor, 3)
    tensor.resize((10, 10))
    assert (view.base.shape, view.base.strides) == ((4, 3), (3, 1))
    assert_same(view.base, counting((4, 3)))


def test_iteration_gives_rows():
    tensor = at.as_tensor(counting((2, 2)))
    assert [row.numpy().tolist() for row in tensor] == [[0, 1], [2, 3]]
    with pytest.raises(TypeError, match="rank 0"):
        iter(tensor[0, 0])


@pytest.mark.parametrize(
    ("action", "kind", "message"),
    [
        (lambda t: t[4], IndexError, "index 4 .* size 4"),
        (lambda t: t.transpose(0, 2), ValueError, "dim 2 .* rank 2"),
        (lambda t: t.view((5, -1)), ValueError, "12 elements"),
        (lambda t: t.transpose(0, 1).view(12), ValueError, "tensor_copy"),
        (lambda t: t.transpose(0, 1).reshape(12), ValueError, "tensor_copy"),
        (lambda t: t.as_strided((4, 4), (3, 1), 0), ValueError, "storage has 12"),
        (lambda t: t.as_strided((2,), (-1,), 0), ValueError, "-1 to 0"),
        (lambda t: t.view_dtype("float64"), ValueError, "12 bytes"),
        (lambda t: t.apply_view("nothing"), ValueError, "no view is named"),
    ],
)
def test_a_bad_view_gives_the_numbers(action, kind, message):
    with pytest.raises(kind, match=message):
        action(at.empty((4, 3), "float32"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": (2, -1)}, "negative"),
        ({"shape": (2**62, 1)}, "too large"),
        ({"dim_order": (0, 0)}, "each of the 2 dims"),
        ({"dynamism": "loose"}, "'bounded'"),
        ({"place": "sim:9"}, "no sim:9"),
    ],
)
def test_empty_checks_its_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        at.empty(**{"shape": (2, 3), "dtype": "float32", **options})


def test_in_raises_rather_than_miss_an_element():
    with pytest.raises(TypeError, match="numpy"):
        assert 3 in at.as_tensor(np.arange(5))


@pytest.mark.parametrize("dtype", [">u4", np.dtype(">f4"), [("field", ">u4")]])
def test_a_dtype_of_the_other_byte_order_is_refused(dtype):
    t = at.as_tensor(pattern(4))
    for action in (lambda: t.view_dtype(dtype), lambda: at.empty(4, dtype), lambda: at.tensor_copy(t, dtype=dtype)):
        with pytest.raises(ValueError, match="byte order"):
            action()


def test_iterating_gives_views_of_the_rows():
    t = at.as_tensor(pattern((2, 3)))
    assert [(row.shape, row.offset, row.base is t) for row in t] == [((3,), 0, True), ((3,), 3, True)]
    for action in (lambda: len(t), lambda: 1 in t, lambda: iter(t[0, 0])):
        with pytest.raises(TypeError):
            action()
