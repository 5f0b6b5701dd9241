"""`copy_rows`, against NumPy's assignment by row numbers."""

import threading

import numpy as np
import pytest

import asynctensor as at

GPU = pytest.mark.gpu
ROUTES = [
    *[("cpu", "cpu"), ("cpu", "sim:0"), ("sim:0", "cpu"), ("sim:0", "pinned"), ("sim:0", "sim:0"), ("sim:0", "sim:1")],
    *[pytest.param(*each, marks=GPU) for each in [("cuda:0", "cpu"), ("pinned", "cuda:0"), ("cuda:0", "cuda:0")]],
]
VIEWS = [np.s_[...], np.s_[..., 1:], np.s_[::-1], np.s_[..., ::2]]


def on(place, array):
    return at.tensor_copy(array, place, framework="tensor").result()


def host(array):
    return at.tensor_copy(array, "cpu", framework="numpy").result()


def numbered(*shape):
    return np.arange(np.prod(shape), dtype=np.int32).reshape(shape)


@pytest.mark.parametrize("small_chunks", [False, True])
@pytest.mark.parametrize(("src_place", "out_place"), ROUTES)
def test_rows_move_as_in_numpy(src_place, out_place, small_chunks):
    if small_chunks:
        at.configure(chunk_bytes=4096, staging_bytes=64 << 10)
    rng = np.random.default_rng(0)
    cases = [((50,), 0), ((40, 33), 0), ((9, 1100), 0), ((2, 12, 4, 8), 1), ((3, 5, 7), -1), ((1, 6), 0)]
    for shape, dim in cases:
        for form in range(4):  # which sides have row numbers
            first, second = numbered(*shape), -numbered(*shape)
            view = VIEWS[rng.integers(len(VIEWS))]
            rows = first[view].shape[dim]
            count = int(rng.integers(2 * rows)) if form == 3 else rows
            src_rows, out_rows = (rng.integers(-rows, rows, count) if form & bit else None for bit in (1, 2))
            src, out = on(src_place, first), on(out_place, second)
            transfer = at.copy_rows(src[view], part := out[view], src_rows=src_rows, out_rows=out_rows, dim=dim)
            assert transfer.result() is part
            chosen = np.moveaxis(first[view], dim, 0)[... if src_rows is None else src_rows]
            np.moveaxis(second[view], dim, 0)[... if out_rows is None else out_rows] = chosen
            np.testing.assert_array_equal(host(out), second)


def test_sides_may_differ_in_dim_order_and_byte_order():
    src, out = numbered(6, 5, 4).astype(">i4"), np.zeros((4, 5, 3), np.int32).T
    at.copy_rows(src, out, src_rows=[5, 0, 2]).result()
    np.testing.assert_array_equal(out, src[[5, 0, 2]])


def test_rows_may_swap_within_an_array(place):
    cache = on(place, expected := numbered(6, 300))
    at.copy_rows(cache, cache, src_rows=[0, 1, 2], out_rows=[1, 2, 0]).result()
    np.testing.assert_array_equal(host(cache), expected[[2, 0, 1, 3, 4, 5]])


def test_trees_are_matched_by_name_and_the_numbers_are_fixed_at_the_call(device):
    import torch

    layers = {"k": numbered(8, 3), "v": numbered(9, 2, 2) + 100}
    out, rows = {"v": torch.zeros(2, 2, 2, dtype=torch.int32), "k": np.zeros((2, 3), np.int32)}, torch.tensor([-1, 2])
    transfer = at.copy_rows(on(device, layers), out, src_rows=rows)
    rows[:] = 0
    assert transfer.result() is out
    assert transfer.progress == (56, 56)
    for name, layer in layers.items():
        np.testing.assert_array_equal(out[name], layer[[-1, 2]])


def test_thousands_of_blocks_take_a_few_launches(sim, monkeypatch):
    cache, calls = on("sim:0", blocks := numbered(2100, 1024)), []
    for name in ("copy", "gather_rows", "scatter_rows"):
        real = getattr(sim, name)
        monkeypatch.setattr(sim, name, lambda *args, real=real: calls.append(real) or real(*args))
    rows, spare = np.random.default_rng(0).permutation(2100)[:2000], np.zeros_like(blocks)
    at.copy_rows(cache, spare, src_rows=rows, out_rows=rows).result()
    at.copy_rows(spare, cache, src_rows=rows, out_rows=rows[::-1]).result()
    assert 0 < len(calls) <= 12
    np.testing.assert_array_equal(host(cache)[rows[::-1]], blocks[rows])


def test_a_copy_waits_only_for_those_that_use_its_rows(sim, monkeypatch):
    cache, ones, gate = np.zeros((2, 8, 4), np.int32), on("sim:0", np.ones((2, 2, 4), np.int32)), threading.Event()
    found = np.full((2, 2, 4), -1, np.int32)
    synchronize = sim.synchronize_event
    monkeypatch.setattr(sim, "synchronize_event", lambda *args: gate.wait() and synchronize(*args))
    try:
        held = at.copy_rows(ones, cache, out_rows=[1, 5], dim=1)
        behind = at.copy_rows(cache, found, src_rows=[5, 2], dim=1)
        at.copy_rows(np.full((2, 3, 4), 7, np.int32), cache, out_rows=[0, 4, 6], dim=1).result(20)
        assert not (held.done() or behind.done())
    finally:
        gate.set()
    behind.result()
    assert found[:, :, 0].tolist() == [[1, 0]] * 2
    assert cache[1, :, 3].tolist() == [7, 1, 0, 0, 7, 1, 7, 0]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"src_rows": [0, 4], "out_rows": [0, 1]},
            IndexError,
            "src_rows has row 4 at position 1, but 'b' of src",
        ),
        ({"src_rows": [0], "out_rows": [-5]}, IndexError, "out_rows has row -5 .* 'b' of out has 4 rows"),
        ({"src_rows": [[0]], "out_rows": [0]}, IndexError, r"src_rows has shape \(1, 1\)"),
        ({"src_rows": [True], "out_rows": [0]}, IndexError, "src_rows is a mask"),
        ({"src_rows": slice(2)}, IndexError, "src_rows must be row numbers"),
        ({"src_rows": [0, 1], "out_rows": [0]}, at.MismatchError, r"'a' has shape \(2, 2\), but \(1, 2\) in out"),
        ({"dim": 1}, IndexError, r"dim is 1, but 'b' of src has shape \(4,\)"),
        ({"src": {"a": np.ones((6, 2))}}, at.MismatchError, "no source for 'b'"),
        ({"src": {"a": np.ones((6, 2)), "b": np.ones(4, "f4")}}, at.MismatchError, "'b' has dtype float32"),
        ({"src": "cache"}, TypeError, "src must be an array"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(options, error, message):
    out = {"a": np.zeros((6, 2)), "b": np.zeros(4)}
    with pytest.raises(error, match=message):
        at.copy_rows(**{"src": {"a": np.ones((6, 2)), "b": np.ones(4)}, "out": out} | options)
    assert not (out["a"].any() or out["b"].any())
