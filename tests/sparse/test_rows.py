"""Keys, rows, defaults and filters."""

import pickle

import numpy as np
import pytest

import asynctensor as at
from asynctensor.layout._dtypes import DTYPES
from tests.sparse.tools import bare_place, contents, delta, ids, rows_of, table
from tests.support import assert_same, noise, to_numpy


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [("bool", ()), ("uint8", (3,)), ("bfloat16", (5,)), ("float8_e4m3fn", (2, 3)), ("int32", (3,)), ("int64", ()),
     ("complex128", (2,)), ("float32", (0,)), ("float64", (2, 1, 2))],
)  # fmt: skip
@pytest.mark.asyncio
async def test_rows_of_any_dtype_and_shape_keep_their_bits(place, dtype, shape, tmp_path):
    m, kind = at.MapTensor("int32", dtype, shape, place=place), DTYPES[dtype].numpy
    keys = np.int32([-(2**31), -2, -1, 0, 2**31 - 1])
    bits = noise(5 * int(np.prod(shape)) * kind.itemsize) & (1 if dtype == "bool" else 255)
    values = bits.view(kind).reshape(5, *shape)
    assert to_numpy(await m.get(keys[[1, 1, 3]])).shape == (3, *shape)
    await m.put(keys, values)
    assert_same(await m.get(keys[::-1]), values[::-1])
    slices = m.export_slices(rows=5)
    await m.erase(keys[:1])
    await m.put(keys[1:], values[:4])
    ((data, _),) = slices
    assert_same(data.values[np.argsort(data.keys)], values)
    await at.save(m, tmp_path / "m")
    assert contents(await at.load(tmp_path / "m", place)) == contents(m)
    assert_same((await m.export(incremental=True)).values[-1:], np.zeros((1, *shape), kind))


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.asyncio
async def test_large_batches_with_repeats_cross_chunks_and_growth(place, bare, tiny_chunks):
    m, expected, random = table(bare_place() if bare and place == "sim:0" else place), {}, np.random.default_rng(0)
    for turn in range(2):
        keys = random.integers(0, 40_000, 25_000)
        values = rows_of(np.arange(len(keys)), turn)
        m.put(keys, values)
        expected.update(zip(keys.tolist(), values.tolist(), strict=True))
    rows = await m.get(np.arange(40_000), insert_default_value=False, place="cpu")
    assert rows.tolist() == [expected.get(key, [7, 7]) for key in range(40_000)]
    assert len(m) == len(expected)


@pytest.mark.asyncio
async def test_keys_may_have_any_shape_strides_or_byte_order(place):
    m, keys = table(place), np.arange(6).reshape(2, 3)
    values = rows_of(range(6)).reshape(2, 3, 2)
    await m.put(keys.T.astype(">i8"), values.transpose(1, 0, 2).astype(">f4"))
    assert_same(await m.get(keys), values)
    assert_same(await m.get(4), values[1, 1])
    assert_same(await m.get([]), np.empty((0, 2), np.float32))


@pytest.mark.asyncio
async def test_batches_come_from_any_framework_and_rows_go_back_in_kind():
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    m = at.MapTensor("int32", torch.bfloat16, 2)
    values = torch.tensor([[1.0, 2.0], [3.0, 4.0]], dtype=torch.bfloat16, requires_grad=True)
    await m.put(jax.numpy.arange(2) + 1, values.t())
    rows = await m.get(torch.tensor([2, 1], dtype=torch.int32))
    assert (rows.dtype, rows.tolist()) == (torch.bfloat16, [[2, 4], [1, 3]])
    rows = await m.get(jax.numpy.array([1]))
    assert isinstance(rows, jax.Array)
    assert rows.tolist() == [[1, 3]]
    assert isinstance(await m.get([1], framework="tensor"), at.Tensor)


@pytest.mark.asyncio
async def test_batches_and_results_may_be_on_any_place(place, device):
    m = table(place, [9])
    keys, values = await at.tensor_copy((ids(1, 9, 1), rows_of([5, 6, 7])), device, framework="tensor")
    await m.put(keys, values)
    assert (await m.get(keys)).place == place
    rows = await m.get(ids(9, 1, 2), place=device, framework="tensor")
    assert rows.place == device
    assert to_numpy(rows).tolist() == [[6, 6.5], [7, 7.5], [7, 7]]
    await m.erase(keys)
    assert (await m.keys()).tolist() == [2]


@pytest.mark.asyncio
async def test_only_the_rows_asked_for_cross_the_link(device):
    m = table(device, range(5000))

    async def bytes_moved(call):
        before = at.statistics().routes
        await call()
        after = at.statistics().routes
        return [after.get(route, 0) - before.get(route, 0) for route in (f"cpu->{device}", f"{device}->cpu")]

    assert await bytes_moved(lambda: m.get(ids(1, 2, 3))) == [0, 0]
    assert await bytes_moved(lambda: m.get(ids(1, 2, 3), place="cpu")) == [0, 24]
    await m.export()
    assert await bytes_moved(lambda: m.put(ids(1, 4000), rows_of([0, 0]))) == [16, 0]
    assert await bytes_moved(lambda: m.export(incremental=True)) == [0, 16]
    assert await bytes_moved(lambda: m.reserve(50_000)) == [0, 0]


@pytest.mark.parametrize(("default", "value"), [("zeros", 0), ("ones", 1), (-2.5, -2.5), (np.float16(3), 3)])
@pytest.mark.asyncio
async def test_constant_defaults(default, value):
    assert (await table(default_value=default).get([1])).tolist() == [[value, value]]


@pytest.mark.parametrize(("default", "deviation"), [("normal", 0.01), ("uniform", 0.05 / 3**0.5)])
@pytest.mark.asyncio
async def test_a_first_row_depends_only_on_the_key_and_the_seed(place, default, deviation):
    def new(key_dtype="int64", **options):
        return at.MapTensor(key_dtype, "float32", (33,), default_value=default, **options)

    keys, m = np.arange(-2500, 2500), new("int32", place=place)
    rows = await new().get(keys)
    assert_same(await m.get(np.int32([7, -2500, 7]), insert_default_value=False), rows[[2507, 0, 2507]])
    await m.put(np.int32([7]), rows[:1])
    await m.erase([7])
    assert_same(await m.get(np.int32(keys[::-1])), rows[::-1])
    assert (rows.mean(), rows.std()) == pytest.approx((0, deviation), abs=deviation / 50)
    assert np.abs(np.corrcoef(rows.T) - np.eye(33)).max() < 0.07
    for other in (await new(seed=1).get(keys), np.roll(rows, 1, 0)):
        assert abs(np.corrcoef(rows.ravel(), other.ravel())[0, 1]) < 0.02


@pytest.mark.asyncio
async def test_a_get_that_does_not_insert_changes_nothing():
    m = table(permit_filter_value=2)
    for _ in range(3):
        assert (await m.get([1], insert_default_value=False)).tolist() == [[7, 7]]
    assert (await m.get([1])).tolist() == [[0, 0]]
    assert (len(m), delta(m)) == (0, {})


@pytest.mark.asyncio
async def test_the_permit_filter_counts_whole_batches(place):
    m = table(place, permit_filter_value=3)
    assert to_numpy(await m.get([1, 2, 1, 1, 1, 2]))[:, 0].tolist() == [7, 0, 7, 7, 7, 0]
    await m.put(ids(1, 2, 3), rows_of([1, 2, 3]))
    assert (len(m), delta(m)) == (1, {1: 1})
    await m.erase([2])
    assert to_numpy(await m.get([1, 2, 2]))[:, 0].tolist() == [1, 0, 0]
    await m.update((ids(2, 5), rows_of([2, 5]), np.int32([1, 1])))
    assert to_numpy(await m.get([2, 5]))[:, 0].tolist() == [2, 5]


@pytest.mark.parametrize(("refresh", "left"), [(False, [2]), (True, [1, 2])])
@pytest.mark.asyncio
async def test_a_key_expires_after_more_puts_than_the_limit(refresh, left):
    m = table(keys=[1], evict_filter_value=2, refresh_on_read=refresh)
    for _ in range(2):
        await m.put(ids(2), rows_of([2]))
    assert await m.evict() == 0
    await m.get([1])
    await m.put(ids(2), rows_of([2]))
    assert len(m) == 2
    assert delta(m) == {1: 1 if refresh else 2, 2: 1}
    assert (await m.keys()).tolist() == left


def test_a_table_describes_itself():
    m = table(keys=[1, 2], evict_filter_value=5)
    assert (m.key_dtype, m.value_dtype, m.value_shape, m.shape, m.place) == ("int64", "float32", (2,), (-1, 2), "cpu")
    assert repr(m) == (
        "<MapTensor of 2 keys, int64 -> float32[2], on cpu, default_value=7, "
        "permit_filter_value=1, evict_filter_value=5>"
    )
    with pytest.raises(TypeError, match="use save and load"):
        pickle.dumps(m)
