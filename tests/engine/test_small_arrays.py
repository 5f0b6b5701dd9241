"""The short ways: one small host array, and many small arrays packed as rows."""

import numpy as np
import pytest

import asynctensor as at
from tests.support import KIB, assert_same, held_stream, noise, pattern


@pytest.mark.parametrize("shift", [-3, 0, 3])
def test_one_small_array_may_overlap_its_destination(shift):
    memory, expected = noise(KIB), noise(KIB)
    out = memory[8 + shift : 1000 + shift]
    expected[8 + shift : 1000 + shift] = memory[8:1000]
    transfer = at.tensor_copy(memory[8:1000], out=out)
    assert transfer.done() and transfer.released.done()
    assert transfer.result() is out
    assert transfer.progress == (992, 992)
    assert_same(memory, expected)


def test_one_small_array_is_checked_as_any_other():
    x, fixed = pattern(6), pattern(6)
    fixed.flags.writeable = False
    for out in (np.zeros((2, 3), "f4"), np.zeros(6, "i4")):
        with pytest.raises(at.MismatchError):
            at.tensor_copy(x, out=out)
    with pytest.raises(ValueError, match="read-only"):
        at.tensor_copy(x, out=fixed)
    assert np.array_equal(at.tensor_copy(x, out=np.zeros(6, ">f4")).result(), x)
    assert_same(at.tensor_copy(x.astype(">f4")).result(), x)


def test_one_small_tensor_bumps_the_version_of_out():
    torch = pytest.importorskip("torch")
    out = torch.zeros(4)
    version = out._version
    assert at.tensor_copy(torch.ones(4), out=out).result().tolist() == [1] * 4
    assert out._version > version


def test_one_small_array_waits_for_an_earlier_writer(sim):
    values, x = noise(KIB), np.zeros(KIB, np.uint8)
    there = at.tensor_copy(values, "sim:0").result()
    with held_stream():
        at.tensor_copy(there, out=x)
        later = at.tensor_copy(x)
    assert_same(later.result(60), values)


@pytest.mark.parametrize("tiny", [True, False])
def test_packed_arrays_of_mixed_places_sizes_and_strides(request, device, tiny):
    if tiny:
        request.getfixturevalue("tiny_chunks")
    rng, places = np.random.default_rng(0), ["cpu", "pinned", device, "sim:1"]
    values, sources, outs = [], [], []
    for seed in range(40):
        source, target = rng.choice(places, 2)
        group = [noise(int(size), seed) for size in rng.choice([0, 1, 7, 100, 1000, 4096, 9001], rng.integers(1, 9))]
        step = 2 if seed % 5 == 0 else 1
        values += [each[::step] for each in group]
        sources += [each[::step] for each in at.tensor_copy(group, str(source), framework="tensor").result()]
        outs += at.tensor_copy([np.zeros_like(each[::step]) for each in group], str(target)).result()
    transfer = at.tensor_copy(sources, out=outs)
    for results in (transfer.result(60), at.tensor_copy(sources).result(60)):
        for actual, expected in zip(results, values, strict=True):
            assert_same(actual, expected)
    assert transfer.progress == (sum(each.nbytes for each in values),) * 2


def test_more_arrays_than_a_chunk_takes(device):
    values = list(pattern((5000, 3)))
    back = at.tensor_copy(at.tensor_copy(values, device).result(60), "cpu", framework="numpy").result(60)
    assert np.array_equal(back, values)


@pytest.mark.parametrize("size", [2, 200_000])
def test_a_result_made_in_inference_mode_is_a_normal_tensor_at_any_size(size):
    torch = pytest.importorskip("torch")
    with torch.inference_mode():
        assert not at.tensor_copy(torch.ones(size)).result(60).is_inference()


def test_many_tiny_host_arrays_are_copied_by_the_call():
    arrays = [noise(index % 5 * KIB, index) for index in range(1000)]
    transfer = at.tensor_copy(arrays)
    assert transfer.done()
    for copy, array in zip(transfer.result(), arrays, strict=True):
        assert copy.tobytes() == array.tobytes() and not np.shares_memory(copy, array)
