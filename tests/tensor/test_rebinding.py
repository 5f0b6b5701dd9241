"""`share_data`, `copy_data`, `set_data`, `reset_data` and `resize`."""

import numpy as np
import pytest

import asynctensor as at
from tests.support import MIB, assert_same, eventually, held_stream, noise
from tests.tensor.making import counting, tensor_on


def test_share_data_compares_only_byte_counts(place):
    source, target = tensor_on(place, counting((4, 3))), at.empty(6, "int32")
    target.share_data(source[2:])
    assert (target.place, target.storage, target.base) == (source.place, source.storage, None)
    at.tensor_copy(np.ones((4, 3), "float32"), out=source).result()
    assert_same(target, np.ones(6, "float32").view("int32"))


def test_sharing_from_between_two_elements():
    data, target = noise(16), at.empty(2, "uint32")
    target.share_data(at.as_tensor(data)[3:11])
    assert target.numpy().tobytes() == data[3:11].tobytes()


def test_growing_does_not_spread_over_a_shared_neighbour():
    array, tensor = counting(8), at.empty(4, "float32")
    tensor.share_data(at.as_tensor(array)[:4])
    at.tensor_copy(np.ones(6, "float32"), out=tensor).result()
    assert_same(array, counting(8))
    assert_same(tensor, np.ones(6, "float32"))


def test_copy_data_is_raw_and_in_call_order(place):
    first, second = at.empty((512, 1024), "uint8", place), at.empty(MIB // 8, "uint32", "sim:1")
    data = noise(MIB // 2)
    first.copy_data(data)
    second.copy_data(first)
    first.copy_data(at.empty(MIB // 2, "int8")).result()
    assert_same(second, data.view("uint32"))
    assert_same(first, np.zeros((512, 1024), "uint8"))


def test_copy_data_between_overlapping_views(place):
    tensor = tensor_on(place, counting(5))
    tensor[1:].copy_data(tensor[:4]).result()
    assert_same(tensor, np.array([0, 0, 1, 2, 3], "float32"))


def test_set_data_adopts_a_buffer_and_keeps_it():
    tensor, buffer = at.empty(2, "uint16"), bytearray(range(8))
    tensor.set_data(buffer)
    buffer[0] = 9
    with pytest.raises(BufferError):
        buffer.clear()
    del buffer
    tensor.resize(4)
    assert tensor.numpy().tobytes() == bytes([9, *range(1, 8)])


def test_set_data_of_bytes_is_read_only():
    tensor = at.empty(2, "uint8")
    tensor.set_data(b"ab")
    assert not tensor.numpy().flags.writeable
    for write in (tensor.copy_data, lambda source: at.tensor_copy(source, out=tensor)):
        with pytest.raises(ValueError, match="read-only"):
            write(np.zeros(2, "uint8"))


def test_reset_data_keeps_the_shape_and_earlier_views(place):
    tensor = tensor_on(place, counting((2, 3)))
    view = tensor[1]
    tensor.reset_data()
    assert tensor.shape == (2, 3)
    other = at.empty(6, "float32")
    for use in (at.tensor_copy, other.share_data, other.copy_data, other.set_data, at.Tensor.offload):
        with pytest.raises(ValueError, match="no data: reset_data"):
            use(tensor)
    assert_same(view, counting((2, 3))[1])
    tensor.set_data(np.ones(6, "float32"))
    assert_same(tensor, np.ones((2, 3), "float32"))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda t: t.share_data(at.empty(5, "float32")), "24 bytes, the source 20"),
        (lambda t: t.copy_data(at.empty(7, "float32")), "24 bytes, the source 28"),
        (lambda t: t.share_data(at.empty(12, "float32")[::2]), r"dense.*strides \(2,\)"),
        (lambda t: t[:, :2].copy_data(at.empty(4, "float32")), "the tensor to be dense"),
        (lambda t: t.set_data(bytes(23)), "at least 24 bytes, not 23"),
        (lambda t: t.set_data(memoryview(bytes(48))[::2]), "without gaps"),
        (lambda t: t.resize(6), "rank is fixed at 2"),
        (lambda t: t.resize((2, -3)), "negative"),
        (lambda t: t[:1].resize((1, 2)), "view"),
    ],
)
def test_a_refusal_changes_nothing(action, message):
    tensor = at.as_tensor(counting((2, 3)), lod=[[0, 2]])
    storage = tensor.storage
    with pytest.raises(ValueError, match=message):
        action(tensor)
    assert (tensor.storage, tensor.lod) == (storage, ((0, 2),))
    assert_same(tensor, counting((2, 3)))


def test_static_and_bounded_sizes():
    static, bounded = (at.empty((2, 6), "int8", dynamism=each) for each in ("static", "bounded"))
    static.resize((2, 6))
    with pytest.raises(ValueError, match="static"):
        static.resize((1, 6))
    storage = bounded.storage
    bounded.resize((1, 2))
    bounded.resize((12, 1))
    assert (bounded.shape, bounded.storage) == ((12, 1), storage)
    with pytest.raises(ValueError, match="bounded at 12 elements, and 13"):
        bounded.resize((13, 1))


@pytest.mark.parametrize("rows", [2, 20_000])
def test_growth_keeps_the_bytes_and_adds_zeros(place, rows):
    tensor = at.empty((rows, 3), "float32", place)
    at.tensor_copy(counting((rows, 3)), out=tensor)
    tensor.resize((rows + 2, 3))
    assert_same(tensor, np.concatenate([counting((rows, 3)), np.zeros((2, 3), "float32")]))


def test_a_failed_growth_is_an_error_not_zeros(sim):
    tensor = tensor_on("sim:0", counting(4))
    sim.fail(after=1)  # the zeros, then the copy
    tensor.resize(8)
    eventually(lambda: not at.statistics().transfers_in_flight)
    sim.recover()
    with pytest.raises(ValueError, match="resize failed"):
        at.tensor_copy(tensor)


def test_a_destination_is_resized_to_fit(place):
    source, out = counting((3, 4)).T, at.empty(0, "float32", place)
    assert at.tensor_copy(source, out=out).result() is out
    assert out.dim_order == (1, 0)
    assert_same(out, source)
    for unfit, reason in [
        (at.empty((4, 4), "float32", place, dynamism="static"), "static"),
        (at.empty((4, 2), "float32", place, dynamism="bounded"), "bounded at 8"),
        (at.empty(12, "float32", place, dynamism="bounded"), "rank"),
        (out[1:], "view"),
    ]:
        with pytest.raises(at.MismatchError, match=reason):
            at.tensor_copy(source, out=unfit)


@pytest.mark.parametrize(
    "rebind",
    [at.Tensor.reset_data, lambda t: t.set_data(bytes(4096)), lambda t: t.resize(5000)],
    ids=["reset", "set", "resize"],
)
def test_rebinding_frees_nothing_that_a_transfer_uses(sim, rebind):
    tensor = tensor_on("sim:0", noise(4096))
    with held_stream():
        copy = at.tensor_copy(tensor, "cpu", framework="numpy")
        rebind(tensor)
    assert_same(copy.result(), noise(4096))
    eventually(lambda: sim.memory_in_use() in (0, 5000))
