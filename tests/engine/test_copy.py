import collections
import collections.abc
import dataclasses
import types

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import asynctensor as at
from asynctensor.layout._dtypes import DTYPES
from tests.conftest import DEVICES
from tests.devices.plugins import Minimal
from tests.layout.chains import chains
from tests.support import MIB, assert_same, noise, pattern, to_numpy

PLACES = ["cpu", "pinned", "sim:1", "quad:0", "quad:2", "npu:0", "npu:1", *DEVICES]
NAMES = [name for name, dtype in DTYPES.items() if dtype.kind != "V"]


@pytest.fixture(autouse=True)
def more_backends():
    at.register_backend(Minimal())
    at.register_backend(at.SimBackend("quad", devices=4))


def put(array, place):
    return at.tensor_copy(array, place, framework="tensor").result(60)


@pytest.mark.parametrize("target", PLACES)
@pytest.mark.parametrize("source", PLACES)
def test_every_pair_of_places(source, target, tiny_chunks):
    base = pattern((70, 90))
    there = put(base, source)
    tree = [
        put(noise(MIB + 3), source) if source != "npu:1" else there,
        there,
        there.transpose(0, 1),
        there[::-3, 5:50:2],
    ]
    tree += [put(pattern(shape, "int16"), source) for shape in ((), (0,), (2, 0, 3), (1,))]
    for dtype in (None, "float16", "float64"):
        moved = at.tensor_copy(tree[bool(dtype) :], target, dtype=dtype).result(60)
        for actual, original in zip(moved, tree[bool(dtype) :], strict=True):
            expected = to_numpy(original)
            assert actual.place == target
            assert_same(actual, expected.astype(dtype) if dtype and expected.dtype.kind == "f" else expected)
    assert_same(tree[3], base[::-3, 5:50:2])


@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    chains(),
    st.sampled_from(["cpu", "pinned", "sim:0", "npu:0"]),
    st.sampled_from(["cpu", "pinned", "sim:0", "sim:1", "npu:0"]),
    st.booleans(),
)
def test_any_view_into_a_strided_destination(tiny_chunks, chain, source, target, cast):
    base = chain.base("float32")
    expected = np.asarray(chain.on_numpy(base)).astype("float16" if cast else "float32")
    canvas = np.full([2 * size for size in expected.shape[::-1]], -1, expected.dtype)
    window = tuple(slice(None, None, -2) for _ in expected.shape)
    there = put(canvas, target)
    out = there[window].permute(tuple(range(expected.ndim))[::-1])
    at.tensor_copy(chain.on_tensor(put(base, source)), out=out, cast=cast).result(60)
    canvas[window] = expected.T
    assert_same(there, canvas)


@pytest.mark.parametrize("name", NAMES)
def test_every_dtype(name, device):
    dtype = DTYPES[name].numpy
    x = (noise(60 * dtype.itemsize) % (2 if name == "bool" else 255)).view(dtype).reshape(6, 10)
    assert_same(at.tensor_copy(x.T[::2], device).result(), x.T[::2])
    if hasattr(torch, name):
        tensor = at.tensor_copy(x, framework="torch").result()
        assert tensor.dtype == getattr(torch, name)
        assert_same(at.tensor_copy(tensor.T, device).result(), x.T)


@pytest.mark.parametrize(
    "x", [np.arange(4).astype("M8[s]"), np.array(["a", "bcd"]), np.ones(3, "i2,f8"), np.ones(3, "g")]
)
def test_other_plain_dtypes_move_as_bytes(x):
    assert np.array_equal(to_numpy(put(x[::-1], "sim:0")), x[::-1])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_large_transposed_copies(dtype):
    x = pattern((1500, 1100))
    cube = x.reshape(50, 60, 550)
    for view in (
        x.T,
        x[::-1, ::2].T,
        cube.transpose(2, 0, 1),
        cube.transpose(0, 2, 1),
        np.broadcast_to(x.T[:99], (3, 99, 1500)),
    ):
        out = np.empty(view.shape, dtype)
        at.tensor_copy(view, out=out, cast=True).result()
        assert np.array_equal(out, view.astype(dtype))


def test_a_kernel_is_given_no_unaligned_host_memory(device, as_if_large):
    """As in a file whose header has an odd length. On a full GPU the kernel reads it, and that would be a fault."""
    values = pattern(1000)
    odd = at.tensor_copy(np.zeros(4001, np.uint8), "pinned").result()[1:].view("float32")
    odd[:] = values
    there = at.tensor_copy(odd, device, dtype="float16", framework="tensor").result(60)
    at.tensor_copy(there, out=odd, cast=True).result(60)
    assert_same(odd, values.astype("float16").astype("float32"))


def test_rank_64(device):
    x = pattern((2, 3, 2)).reshape(2, *[1] * 61, 3, 2)[::-1]
    assert_same(at.tensor_copy(x, device).result(), x)


def test_lazy_bits_and_byte_order(place):
    z = torch.randn(40, 30, dtype=torch.complex64)
    for source in (z.conj(), z.conj().imag, z.conj().T, torch.randn(5, requires_grad=True)):
        assert_same(put(source, place), source.detach().resolve_conj().resolve_neg().numpy())
    swapped = pattern((5, 7), "complex64").astype(">c8")
    assert_same(put(swapped, place), swapped.astype("<c8"))
    out = {"z": torch.zeros_like(z).conj(), "n": np.zeros((5, 7), ">c8")}
    at.tensor_copy({"z": put(z, place), "n": put(swapped, place)}, out=out).result()
    assert torch.equal(out["z"], z)
    assert np.array_equal(out["n"], swapped)


def test_a_dense_source_keeps_its_dim_order(place):
    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    there = at.tensor_copy(image, place, framework="tensor").result()
    assert there.strides == image.stride()
    assert at.tensor_copy(there, "cpu", framework="torch").result().stride() == image.stride()
    array = at.tensor_copy(there, "cpu", framework="numpy").result()
    assert (array.strides, array.flags.owndata) == (image.numpy().strides, True)
    assert at.tensor_copy(image[..., ::2]).result().is_contiguous()


@pytest.mark.parametrize(
    ("make", "kind"), [(np.asarray, np.ndarray), (torch.from_numpy, torch.Tensor), (jnp.asarray, jax.Array)]
)
def test_a_result_is_of_the_sources_kind_where_it_can_be(make, kind):
    x = pattern((3, 4))
    source = make(x)
    copy = at.tensor_copy(source, "cpu").result()
    assert isinstance(copy, kind)
    assert not np.shares_memory(np.asarray(copy), np.asarray(source))
    assert isinstance(at.tensor_copy(source, "sim:0").result(), at.Tensor)
    assert_same(copy, x)


def test_pinned_torch_results():
    x = torch.randn(3, 4).T
    pinned = at.tensor_copy(x, "pinned").result()
    assert torch.equal(pinned, x)
    assert (pinned.stride(), pinned.data_ptr() % 4096) == (x.stride(), 0)


def test_jax_still_computing_bfloat16_and_64_bits():
    late = jnp.linalg.matrix_power(jnp.eye(700), 9).astype(jnp.bfloat16)
    back = at.tensor_copy(at.tensor_copy(late, "sim:0").result(), "cpu", framework="jax").result()
    assert_same(back, np.eye(700).astype(ml_dtypes.bfloat16))
    with pytest.raises(TypeError, match="jax_enable_x64"):
        at.tensor_copy(np.ones(3), framework="jax")
    with pytest.raises(ValueError, match="read-only"):
        at.tensor_copy(np.ones(3, "f4"), out=jnp.ones(3))


def test_containers_keep_their_types_and_are_captured_at_the_call():
    @dataclasses.dataclass(frozen=True)
    class Batch:
        x: np.ndarray
        note: object

    point, unknown, x = collections.namedtuple("Point", "x y"), object(), pattern(3)
    tree = {
        1: point(x, None),
        "batch": Batch(x, unknown),
        "default": collections.defaultdict(list, a=x),
        "user": collections.UserDict(a=x),
        "proxy": types.MappingProxyType({"a": x}),
        "list": [x, "text"],
    }
    transfer = at.tensor_copy(tree, "sim:0")
    tree["list"].append(5)
    moved = transfer.result()
    assert [type(each) for each in moved.values()] == [type(each) for each in tree.values()]
    assert (moved["batch"].note, moved["default"].default_factory, moved["list"][1:]) == (unknown, list, ["text"])
    assert tree["user"]["a"] is x
    for leaf in (moved[1].x, moved["batch"].x, moved["user"]["a"], moved["proxy"]["a"]):
        assert leaf.place == "sim:0"
        assert_same(leaf, x)


@pytest.mark.parametrize("size", [10, 3 * MIB])
@pytest.mark.usefixtures("as_if_large")
def test_onto_itself_and_overlapping(place, size):
    data = noise(size)
    x = put(data, place)
    before = at.statistics().routes
    assert at.tensor_copy(x, out=x).result() is x
    assert at.statistics().routes == before
    for target, source in ((np.s_[1:], np.s_[:-1]), (np.s_[:-3], np.s_[3:]), (np.s_[:], np.s_[::-1])):
        at.tensor_copy(x[source], out=x[target]).result()
        data[target] = data[source].copy()
        assert_same(x, data)
    a, b = put(data, place), put(data + 1, place)
    at.tensor_copy([a, b], out=[b, a]).result()
    assert_same(a, data + 1)
    assert_same(b, data)


def test_a_tensor_destination_is_resized(place):
    x, out = pattern((5, 7)).T, at.empty((0,), "float32", place)
    assert at.tensor_copy(x, out=out).result() is out
    assert_same(out, x)


def test_all_mismatches_are_reported_together_before_a_byte_moves():
    out = {"same": np.zeros(2), "shape": np.zeros(3), "dtype": np.zeros(2, "f4"), "missing": np.zeros(2)}
    source = {name: np.ones(2) for name in ("same", "shape", "dtype", "extra")}
    with pytest.raises(at.MismatchError, match=r"(?s)'shape' has shape \(2,\).*'dtype' has dtype float64") as caught:
        at.tensor_copy(source, out=out)
    assert (caught.value.missing, caught.value.unexpected, out["same"].any()) == (["missing"], ["extra"], False)
    with pytest.raises(at.MismatchError, match="int64"):
        at.tensor_copy(np.ones(2, "i8"), out=np.zeros(2), cast=True)


def test_filling_a_torch_tensor_bumps_its_version():
    weight = torch.ones(3, requires_grad=True)
    loss = (weight * weight).sum()
    at.tensor_copy(np.zeros(3, "f4"), out=weight).result()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"out": np.broadcast_to(np.zeros(1), 3)}, ValueError),
        ({"out": torch.zeros(1, dtype=torch.float64).expand(3)}, ValueError),
        ({"out": "x"}, TypeError),
        ({"out": np.zeros(3), "place": "sim:0"}, at.PlaceError),
        ({"place": "sim:0", "framework": "numpy"}, at.PlaceError),
        ({"place": "cpu", "framework": "cupy"}, at.PlaceError),
        ({"framework": "tensorflow"}, ValueError),
        ({"dtype": "int32"}, ValueError),
        ({"dtype": "float7"}, TypeError),
        ({"progress": "yes"}, TypeError),
        ({"ctx": "cpu"}, TypeError),
    ],
)
def test_wrong_arguments_raise_at_the_call(options, error):
    with pytest.raises(error):
        at.tensor_copy(np.ones(3), **options)


def test_a_tensor_without_memory_is_refused():
    torch = pytest.importorskip("torch")
    zeros = torch._efficientzerotensor(3)
    with pytest.raises(ValueError, match=r"'grad' cannot be used: it has no memory.*clone"):
        at.tensor_copy({"grad": zeros})
    assert at.tensor_copy(zeros.clone()).result().tolist() == [0, 0, 0]


def test_records_keep_their_values_or_are_refused():
    assert at.tensor_copy(np.array([(1, 2.0, 3)], ">i4,>f4,u1")).result().tolist() == [(1, 2.0, 3)]
    with pytest.raises(TypeError, match="mix byte orders"):
        at.tensor_copy(np.array([(1, 2.0)], "<i4,>f4"))


def test_a_closed_context_refuses_a_copy_before_out_is_resized(device):
    context, out = at.DeviceContext(device), at.empty((2,), "float32", device)
    context.close().result(60)
    with pytest.raises(RuntimeError, match="closed"):
        at.tensor_copy(np.ones((3, 4), "float32"), out=out, ctx=context)
    assert out.shape == (2,)


class Wrapper(collections.abc.MutableMapping):
    def __init__(self, **items):
        self.inner = items

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


class SlotWrapper(Wrapper):
    __slots__ = ("inner",)


class NestedWrapper(Wrapper):
    inner = property(lambda self: self.groups[0]["main"])

    def __init__(self, **items):
        self.groups = [{"main": Wrapper(**items)}]


class Delegating(Wrapper):
    def __getattr__(self, name):
        return self.inner[name] if name in self.inner else object.__getattribute__(self, name)


class AttrDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


def from_transformers(name):
    def make(**items):
        transformers = pytest.importorskip("transformers")
        return transformers.BatchEncoding(items) if name == "encoding" else transformers.utils.ModelOutput(**items)

    return make


@pytest.mark.parametrize(
    "make",
    [Wrapper, SlotWrapper, NestedWrapper, Delegating, AttrDict, *map(from_transformers, ["encoding", "output"])],
)
@pytest.mark.parametrize("verb", ["tensor_copy", "prefetch"])
def test_a_mapping_of_any_make_is_copied_and_its_source_left_alone(make, verb):
    x, ids = pattern(3), [1, 2]
    source = make(x=x, ids=ids)
    [moved] = at.prefetch([source], "sim:0") if verb == "prefetch" else [at.tensor_copy(source, "sim:0").result()]
    assert (source["x"] is x, source["ids"] is ids, list(source)) == (True, True, ["x", "ids"])
    assert (type(moved), moved["x"].place, moved["ids"]) == (type(source), "sim:0", ids)
    assert_same(moved["x"], x)
    if hasattr(source, "x"):
        assert (source.x is x, moved.x is moved["x"]) == (True, True)


def test_a_mapping_whose_items_cannot_be_copied_is_refused():
    class Remote(Wrapper):
        inner = property(lambda self: elsewhere)

    elsewhere = {"x": (x := pattern(3))}
    with pytest.raises(TypeError, match="Remote shares its items"):
        at.tensor_copy(object.__new__(Remote), "sim:0").result()
    assert elsewhere["x"] is x


def test_the_arrays_in_namespaces_and_deques_are_copied():
    def history(value):
        return types.SimpleNamespace(last=torch.full((3,), value), window=collections.deque([np.full(2, value)], 4))

    source, out = history(1), history(0)
    copied = at.tensor_copy(source, "cpu").result()
    at.tensor_copy(source, out=out).result()
    source.last.zero_()
    source.window[0].fill(0)
    for result in (copied, out):
        assert (result.last.tolist(), result.window[0].tolist(), result.window.maxlen) == ([1, 1, 1], [1, 1], 4)
