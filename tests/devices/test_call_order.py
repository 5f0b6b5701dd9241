"""Each verb gives the values that its source had at the call, or raises `SourceChanged`. A small one never raises."""

import asyncio
import io
import mmap
import os
import threading
from contextlib import nullcontext

import numpy as np
import pytest

import asynctensor as at
from asynctensor._devices.channels import current_streams, record_event
from asynctensor._devices.registry import backend_of
from asynctensor._engine.sources import sample
from asynctensor._engine.sources.base import Sources
from tests.devices.holding import held
from tests.support import MIB, assert_same, pattern, to_numpy

SMALL, LARGE = (64, 48), (1024, 768)

in_use = []


def put(values, place):
    return at.tensor_copy(values, place, framework="tensor").result(60)


@pytest.fixture(autouse=True)
def kernels_end_before_their_memory_goes():
    yield
    while in_use:
        finish_kernels(in_use[-1][0].place)
        in_use.pop()


def overwrite(target, source):
    """As a kernel on the current stream does: no counter and no transfer knows of it."""
    dst, src = target._region(), source._region()
    stream = current_streams(dst.place)[0]
    backend_of(dst.place).copy(dst.place.index, stream, dst.address, src.address, src.nbytes, "local")
    in_use.append((target, source))


def finish_kernels(place):
    place = at.Place(place)
    record_event(place, current_streams(place)[0]).synchronize()


def busy(place):
    return nullcontext() if at.Place(place).is_host else held(place)


def after(transfer, read):
    return lambda: read(transfer.result(60))


def loaded(source):
    return at.load(source, framework="numpy").result(60)["x"]


def save(x, folder):
    return after(at.save({"x": x}, folder / "x"), lambda _: loaded(folder / "x"))


def save_shards(x, folder):
    return after(at.save({"x": x}, folder / "shards", shard_bytes=100), lambda _: loaded(folder / "shards"))


def save_to_file_object(x, _):
    return after(at.save({"x": x}, file := io.BytesIO()), lambda _: loaded(file.getvalue()))


def copy_to(place):
    return lambda x, _: after(at.tensor_copy(x, place), to_numpy)


def copy_into(x, _):
    return after(at.tensor_copy(x, out=np.empty(x.shape, "float32")), to_numpy)


def copy_data(x, _):
    target = at.empty(x.shape, "float32")
    return after(target.copy_data(x), lambda _: to_numpy(target))


def copy_rows(x, _):
    out, rows = np.empty(x.shape, "float32"), np.arange(x.shape[0])[::-1]
    return after(at.copy_rows(x, out, src_rows=rows), lambda _: out[::-1])


def flatten(x, _):
    return after(at.flatten([x]), lambda result: to_numpy(result[0]))


def checkpoint(x, folder):
    checkpoints = at.Checkpointer(folder / "steps")
    saving = checkpoints.save(0, {"x": x})

    def read():
        with checkpoints:
            saving.result(60).result(60)
        return loaded(checkpoints.path(0))

    return read


def publish(x, folder):
    pytest.importorskip("zstandard")
    publisher = at.Publisher(folder / "weights")
    publishing = publisher.publish({"x": x})

    def read():
        with publisher:
            publishing.result(60).result(60)
        update = at.Subscriber(folder / "weights").fetch().result(60)
        return update.apply(framework="numpy").result(60)["x"]

    return read


def put_in_table(x, _):
    table, keys = at.MapTensor("int64", "float32", x.shape[1:]), np.arange(x.shape[0])
    return after(table.put(keys, x), lambda _: table.get(keys).result(60))


def send(x, _):
    sending = at.send(file := io.BytesIO(), {"x": x})

    def read():
        asyncio.run(sending)
        return loaded(file.getvalue())

    return read


def iter_bytes(x, _):
    items = at.iter_bytes({"x": x})

    async def join():
        return b"".join([item async for item in items])

    return lambda: loaded(asyncio.run(join()))


VERBS = {
    **{verb.__name__: verb for verb in (save, save_shards, save_to_file_object, copy_into, copy_data, copy_rows)},
    **{verb.__name__: verb for verb in (flatten, checkpoint, publish, put_in_table, send, iter_bytes)},
    "copy_to_cpu": copy_to("cpu"),
    "copy_to_pinned": copy_to("pinned"),
    "copy_in_place": copy_to(None),
}


@pytest.fixture(params=VERBS)
def verb(request):
    """A function that starts it on an array, and gives a function that waits for what was delivered."""
    return VERBS[request.param]


@pytest.fixture
def late_jobs(monkeypatch):
    """Jobs read nothing until this is set, as on a busy machine."""
    gate, ready = threading.Event(), Sources.ready

    async def wait(sources, pipeline):
        gate.wait(60)
        await ready(sources, pipeline)

    monkeypatch.setattr(Sources, "ready", wait)
    gate.set()
    yield gate
    gate.set()


def test_a_small_source_may_change_at_once_and_the_call_waits_for_no_device(place, verb, tmp_path, late_jobs):
    first, second = pattern(SMALL), pattern(SMALL, seed=1)
    x, before, later = put(np.zeros_like(first), place), put(first, place), put(second, place)
    verb(x, tmp_path)()  # a driver may wait for the device as it loads a kernel
    late_jobs.clear()
    with busy(place):
        overwrite(x, before)
        read = verb(x, tmp_path)
        overwrite(x, later)
    late_jobs.set()
    assert_same(read(), first)


def test_a_large_source_that_changes_early_fails_the_transfer(place, verb, tmp_path, late_jobs):
    x, later = put(pattern(LARGE), place), put(pattern(LARGE, seed=1), place)
    late_jobs.clear()
    read = verb(x, tmp_path)
    overwrite(x, later)
    finish_kernels(place)
    late_jobs.set()
    with pytest.raises(at.SourceChanged, match="was changed in place") as caught:
        read()
    assert ("Checkpointer" in str(caught.value)) == verb.__name__.startswith("save")
    assert not (tmp_path / "x").exists()


def test_a_large_source_is_read_after_the_work_before_the_call(place, verb, tmp_path):
    values = pattern(LARGE)
    x, before = put(np.zeros_like(values), place), put(values, place)
    verb(x, tmp_path)()
    with busy(place):
        overwrite(x, before)
        read = verb(x, tmp_path)
    assert_same(read(), values)


def test_a_write_in_a_file_that_is_being_created(place, tmp_path, late_jobs):
    values = pattern(SMALL)
    x, later = put(values, place), put(values + 1, place)
    with at.create(tmp_path / "x", {"x": (SMALL, "float32")}) as file:
        late_jobs.clear()
        file.write("x", x)
        overwrite(x, later)
        late_jobs.set()
    assert_same(loaded(tmp_path / "x"), values)


VIEWS = [np.s_[::2], np.s_[:, 3:9], np.s_[:, 5], np.s_[::-1, ::-3], np.s_[7:9], np.s_[:0]]


@pytest.mark.parametrize("to", ["cpu", None])
def test_small_views_in_any_order_and_with_ties(place, to, late_jobs):
    values = pattern(SMALL)
    x, later = put(values, place), put(values + 1, place)
    late_jobs.clear()
    copying = at.tensor_copy([*(x[view] for view in VIEWS), x.permute((1, 0)), x, x], to)
    overwrite(x, later)
    late_jobs.set()
    for copy, expected in zip(
        copying.result(60), [*(values[view] for view in VIEWS), values.T, values, values], strict=True
    ):
        assert_same(copy, expected)


@pytest.mark.parametrize("view", [np.s_[::2], np.s_[:, :400], np.s_[:, ::2], np.s_[::-1], np.s_[:512]])
def test_only_a_change_to_a_views_own_elements_counts(place, view, late_jobs):
    values = pattern(LARGE)
    others = values + 1
    others[view] = values[view]
    x, changes = put(values, place), [put(others, place), put(values + 1, place)]
    for change, expectation in zip(changes, [nullcontext(), pytest.raises(at.SourceChanged)], strict=True):
        late_jobs.clear()
        copying = at.tensor_copy(x[view], "cpu")
        overwrite(x, change)
        finish_kernels(place)
        late_jobs.set()
        with expectation:
            assert_same(copying.result(60), values[view])


@pytest.mark.parametrize("changed", [0, 700, 1499])
def test_a_change_to_one_array_of_many_is_seen_and_named(changed, late_jobs):
    arrays = {f"w{index}": np.zeros(1 if index % 7 == 0 else 1500, "float32") for index in range(1500)}
    late_jobs.clear()
    copying = at.tensor_copy(arrays)
    arrays[f"w{changed}"] += 1
    late_jobs.set()
    with pytest.raises(at.SourceChanged, match=f"'w{changed}' was changed"):
        copying.result(60)


@pytest.mark.parametrize("count", [3, 300])
@pytest.mark.parametrize("dim", [0, 1])
def test_a_few_rows_of_a_large_array_are_a_small_transfer(place, count, dim, late_jobs):
    values, rows = pattern(LARGE), np.random.default_rng(0).choice(768, count // (1 + dim))
    x, later, expected = put(values, place), put(values + 1, place), values.take(rows, dim)
    late_jobs.clear()
    copying = at.copy_rows(x, np.empty_like(expected), src_rows=rows, dim=dim)
    overwrite(x, later)
    late_jobs.set()
    assert_same(copying.result(60), expected)


@pytest.mark.parametrize("shape", [SMALL, LARGE])
def test_a_source_that_an_earlier_transfer_fills(place, shape, tmp_path):
    """It is taken before the caller hears of that transfer's end, and the other sources at the call."""
    values, go = pattern(shape), threading.Event()
    x, y, later = put(np.zeros_like(values), place), put(values[:4], place), put(values + 1, place)
    at.save(np.ones(1), tmp_path / "x", progress=lambda *_: go.wait(60))  # so the next save starts late
    filling = at.tensor_copy(values, out=x, progress=lambda *_: None)
    saving = at.save({"x": x, "y": y}, tmp_path / "x")
    filling.result(60)
    overwrite(x, later)
    finish_kernels(place)
    go.set()
    with pytest.raises(at.SourceChanged, match="'x'") if shape is LARGE else nullcontext():
        saving.result(60)
        assert_same(loaded(tmp_path / "x"), values)


@pytest.mark.asyncio
async def test_a_result_that_was_handed_over_is_a_source_in_stream_order(device):
    values = pattern(SMALL)
    later = put(values + 1, device)
    await at.tensor_copy(put(values, device), "cpu")
    with held(device):
        x = await at.tensor_copy(values, device, framework="tensor").on_stream()
        copying = at.tensor_copy(x, "cpu")
        overwrite(x, later)
    assert_same(await copying, values)


def test_a_small_transfer_is_released_whatever_it_waits_for(place, tmp_path):
    x, go = put(pattern(SMALL), place), threading.Event()
    at.save(np.ones(1), tmp_path / "x", progress=lambda *_: go.wait(60))
    saving = at.save(x, tmp_path / "x")
    saving.released.result(60)
    assert not saving.done()
    go.set()
    saving.result(60)


def test_a_full_device_still_copies_a_small_source_within_itself(sim):
    values = pattern(SMALL)
    x, out = put(values, "sim:0"), put(values + 1, "sim:0")
    sim.memory = sim.memory_in_use()
    assert_same(at.tensor_copy(x, out=out).result(60), values)


def test_the_statistics_name_the_sources_own_place(device, tmp_path):
    x = put(pattern(SMALL), device)
    before = at.statistics().routes.get(f"{device}->file", 0)
    at.save(x, tmp_path / "x").result(60)
    assert at.statistics().routes[f"{device}->file"] - before == x.nbytes


@pytest.mark.asyncio
async def test_the_peer_of_a_failed_send_never_gets_a_whole_message(place):
    tree = {"x": put(pattern(LARGE), place), "last": pattern(MIB)}
    later, received = put(pattern(LARGE, seed=1), place), []
    with pytest.raises(at.SourceChanged, match="send a copy"):
        async for item in at.iter_bytes(tree):
            received.append(item)
            overwrite(tree["x"], later)
            finish_kernels(place)
    with pytest.raises(at.FormatError):
        await at.load(b"".join(received))


def test_an_offload_stores_the_values_of_its_call(late_jobs):
    small, large = pattern(SMALL), pattern(LARGE)
    expected, tensors = small.copy(), [at.as_tensor(small), at.as_tensor(large)]
    late_jobs.clear()
    offloads = [tensor.offload() for tensor in tensors]
    small += 1
    large += 1
    late_jobs.set()
    with pytest.raises(at.SourceChanged):
        offloads[1].result(60)
    offloads[0].result(60)
    tensors[0].reload().result(60)
    assert_same(tensors[0], expected)


def test_a_call_reads_little_of_a_mapped_file_that_is_not_in_memory(tmp_path, monkeypatch):
    values = pattern(4 * MIB)
    with open(tmp_path / "x", "wb+") as file:
        file.write(values.tobytes())
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        mapping = mmap.mmap(file.fileno(), 0)
    mapping.madvise(mmap.MADV_RANDOM)
    on_caller, read, caller = [], sample._read, threading.get_ident()

    def counted(addresses, width):
        on_caller.append(len(addresses) if threading.get_ident() == caller else 0)
        return read(addresses, width)

    monkeypatch.setattr(sample, "_read", counted)
    faults = sample._disk_faults()
    copying = at.tensor_copy(np.frombuffer(mapping, "float32"))
    was_cold = sample._disk_faults() > faults
    assert_same(copying.result(60), values)
    if not was_cold:
        pytest.skip("this file system keeps its files in memory")
    assert sum(on_caller) == 2
