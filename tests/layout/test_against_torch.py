"""Strides, dim order and the views that NumPy lacks agree with PyTorch."""

from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asynctensor.layout import Layout, default_strides, dim_order, is_channels_last, is_contiguous
from asynctensor.layout._layout import strides_for
from asynctensor.layout._reshaping import reshape
from asynctensor.layout._splitting import chunk, split
from tests.layout.chains import chains, regroupings, seeded, shapes

torch = pytest.importorskip("torch")


def layout_of(tensor):
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.storage_offset())


@seeded(100)
@given(shapes(max_rank=5), st.data())
def test_strides_for_a_dim_order(shape, data):
    order = data.draw(st.permutations(range(len(shape))))
    assert default_strides(shape) == torch.empty(shape).stride()
    assert strides_for(shape, order) == torch.empty_permuted(shape, order).stride()


@pytest.mark.parametrize("shape", [(), (2,), (3, 2), (2, 2, 2), (2, 3, 4, 5)])
def test_dim_order_of_every_permutation(shape):
    for order in permutations(range(len(shape))):
        tensor = torch.empty_permuted(shape, order)
        assert dim_order(tensor.stride()) == tensor.dim_order() == order


@seeded(100)
@given(shapes(min_rank=4, max_rank=5).filter(all), st.data())
def test_channels_last_is_judged_as_torch_judges_it(shape, data):
    rank = len(shape)
    order = data.draw(st.just([0, *range(2, rank), 1]) | st.permutations(range(rank)))
    tensor = torch.empty_permuted(shape, order)
    memory_format = torch.channels_last if rank == 4 else torch.channels_last_3d
    assert is_channels_last(layout_of(tensor)) == tensor.is_contiguous(memory_format=memory_format)


@seeded(200)
@given(chains(max_steps=3), st.data())
def test_reshape_declines_exactly_where_torch_cannot_view(chain, data):
    shape, strides, _ = chain.on_layout()
    tensor = torch.empty_strided(shape, [abs(stride) for stride in strides])  # PyTorch has no negative strides
    layout = layout_of(tensor)
    target = data.draw(regroupings(shape))
    assert is_contiguous(layout) == tensor.is_contiguous()
    try:
        expected = tensor.view(target)
    except RuntimeError:
        assert reshape(layout, target) is None
    else:
        reshaped = reshape(layout, target)
        assert reshaped.shape == expected.shape
        if expected.numel():
            assert all(n == 1 or a == b for n, a, b in zip(*reshaped[:2], expected.stride(), strict=True))


@pytest.mark.parametrize("size", range(8))
def test_split_and_chunk_cut_where_torch_cuts(size):
    tensor = torch.empty(2, size)
    for number in range(1, 9):
        for ours, theirs in ((split, tensor.split), (chunk, tensor.chunk)):
            assert ours(layout_of(tensor), number, 1) == [layout_of(piece) for piece in theirs(number, 1)]
