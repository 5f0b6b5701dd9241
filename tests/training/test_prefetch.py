"""Batches arrive in order and ahead of use, and nothing outlives the loop over them."""

import asyncio
import contextvars
import dataclasses
import gc
import itertools
import multiprocessing
import threading
from types import SimpleNamespace
from typing import NamedTuple

import anyio
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import asynctensor as at
from asynctensor._prefetch import producer
from tests.support import KIB, assert_same, eventually, held_stream, pattern, to_numpy

KINDS = ["sync", "async"]


@pytest.fixture
def anyio_backend(every_loop):
    return every_loop


class Source:
    """Fills one buffer again and again, as readers often do."""

    def __init__(self, count=None, error=None):
        self.count, self.error = count, error
        self.read, self.closed, self.threads = 0, False, set()

    def sync(self):
        buffer = np.empty(32 * KIB, np.int32)
        try:
            for index in itertools.islice(itertools.count(), self.count):
                self.threads.add(threading.get_ident())
                buffer[:] = index
                self.read += 1
                yield {"x": buffer, "index": index}
            if self.error:
                raise self.error
        finally:
            self.closed = True

    async def in_loop(self):
        batches = self.sync()
        try:
            for batch in batches:
                await anyio.lowlevel.checkpoint()
                yield batch
        finally:
            await anyio.lowlevel.checkpoint()
            batches.close()

    def of(self, kind):
        return self.sync() if kind == "sync" else self.in_loop()


def index_of(batch):
    assert (to_numpy(batch["x"]) == batch["index"]).all()
    return batch["index"]


async def soon(condition):
    with anyio.fail_after(20):
        while not condition():
            await anyio.sleep(0.002)


@pytest.mark.anyio
@pytest.mark.parametrize("kind", KINDS)
async def test_batches_arrive_in_order(place, kind):
    source = Source(7)
    batches = [batch async for batch in at.prefetch(source.of(kind), place, depth=3)]
    assert list(map(index_of, batches)) == list(range(7))
    assert at.as_tensor(batches[0]["x"]).place == place
    assert len(source.threads) == 1
    assert (source.threads == {threading.get_ident()}) == (kind == "async")


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
def test_scalars_and_empty_arrays(place, convert):
    scalar, empty, hollow, usual = (pattern(shape, "int16") for shape in [(), (0,), (2, 0, 3), (3,)])
    batches = [[scalar], [empty], [hollow, usual, scalar], [empty, hollow]]
    source = [list(map(convert, batch)) for batch in batches]
    for arrived, batch in zip(at.prefetch(source, place), batches, strict=True):
        for actual, expected in zip(arrived, batch, strict=True):
            assert_same(actual, expected)


@pytest.mark.parametrize("depth", [1, 2, 20])
@pytest.mark.parametrize("kind", KINDS)
def test_plain_for(device, kind, depth):
    assert list(map(index_of, at.prefetch(Source(7).of(kind), device, depth=depth))) == list(range(7))
    assert list(at.prefetch(Source(0).of(kind), device, depth=depth)) == []


@pytest.mark.anyio
@pytest.mark.parametrize("depth", [1, 3])
async def test_it_reads_ahead_so_far_and_no_further_while_the_loop_is_hogged(sim, depth):
    source = Source(9)
    async for batch in at.prefetch(source.sync(), "sim:0", depth=depth):
        ahead = min(batch["index"] + 1 + depth, 9)
        eventually(lambda count=ahead: source.read >= count)
        eventually(lambda count=ahead - batch["index"]: sim.memory_in_use() == count * 128 * KIB)
        assert source.read == ahead


@pytest.mark.anyio
async def test_an_async_source_gets_to_run_before_a_step_hogs_the_loop(sim):
    source = Source(9)
    async for batch in at.prefetch(source.in_loop(), "sim:0"):
        ahead = min(2, 9 - batch["index"])
        eventually(lambda count=ahead: sim.memory_in_use() >= count * 128 * KIB)
        eventually(lambda: not at.statistics().transfers_in_flight)
        assert source.read <= batch["index"] + 3


def test_new_memory_is_written_only_after_the_consumer_s_own_stream(sim):
    source = Source(3)
    with sim.use_stream(0, sim.create_stream(0)):
        batches = iter(at.prefetch(source.sync(), "sim:0", depth=1))
        first = next(batches)
        eventually(batches._slots[0].arrived.done)
        with held_stream():
            second = next(batches)
            eventually(lambda: sim.memory_in_use() == 384 * KIB)
            third = batches._slots[0]
            assert not threading.Event().wait(0.1) and not third.arrived.done()
        assert list(map(index_of, [first, second, *batches])) == [0, 1, 2]


def test_the_source_does_not_wait_for_the_consumer_s_stream(sim):
    source = Source(9)
    batches = iter(at.prefetch(source.sync(), "sim:0", depth=2))
    taken = [next(batches)]
    eventually(lambda: all(slot.arrived.done() for slot in batches._slots))
    with held_stream():
        taken += [next(batches), next(batches)]
        eventually(lambda: source.read == 5)
    assert list(map(index_of, [*taken, *batches])) == list(range(9))


@pytest.mark.gpu(torch=True)
def test_batches_are_safe_on_a_busy_side_stream():
    sums = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in at.prefetch((torch.full((1 << 20,), index) for index in range(20)), "cuda"):
            torch.cuda._sleep(10**7)
            sums.append(batch.sum())
        assert [each.item() >> 20 for each in sums] == list(range(20))


@pytest.mark.anyio
@pytest.mark.parametrize("kind", KINDS)
async def test_the_source_s_exception_arrives_in_its_turn(kind):
    seen, error = [], KeyError("shard 3")
    with pytest.raises(KeyError) as raised:
        async for batch in at.prefetch(Source(3, error).of(kind), "sim:0", depth=8):
            seen.append(index_of(batch))
    assert (seen, raised.value, raised.traceback[-1].name) == ([0, 1, 2], error, "sync")


def test_a_bad_batch_or_a_device_fault_arrives_in_its_turn(sim):
    (endless := []).append(endless)
    batches = iter(at.prefetch([np.ones(1), endless, np.ones(1)], "sim:0"))
    assert_same(next(batches), np.ones(1))
    with pytest.raises(at.LimitError, match="contain itself"):
        next(batches)
    assert list(batches) == []
    sim.memory = 100
    with pytest.raises(at.DeviceError, match="out of memory"):
        list(at.prefetch(Source().sync(), "sim:0"))


@pytest.mark.anyio
@pytest.mark.parametrize("kind", KINDS)
async def test_leaving_early_frees_everything(sim, kind):
    source = Source()
    batches = at.prefetch(source.of(kind), "sim:0", depth=4)
    gc.disable()
    try:
        async for batch in batches:
            if batch["index"] == 2:
                break
        del batch
        await soon(lambda: source.closed and not sim.memory_in_use() and not at.statistics().transfers_in_flight)
    finally:
        gc.enable()
    assert source.read <= 7


@pytest.mark.parametrize("kind", KINDS)
def test_an_exception_in_a_plain_loop_frees_everything(sim, kind):
    source = Source()
    with pytest.raises(ZeroDivisionError):
        for _ in at.prefetch(source.of(kind), "sim:0"):
            del _
            raise ZeroDivisionError
    eventually(lambda: source.closed and not sim.memory_in_use())


@pytest.mark.anyio
async def test_a_cancelled_wait_loses_no_batch_and_a_stuck_source_holds_nobody():
    gate = threading.Event()

    def slow():
        for index in range(2):
            gate.wait(60)
            gate.clear()
            yield np.array(index)

    batches = aiter(at.prefetch(slow(), "cpu"))
    with anyio.move_on_after(0.01) as scope:
        await anext(batches)
    gate.set()
    assert (scope.cancelled_caught, await anext(batches)) == (True, 0)
    del batches
    gate.set()


@pytest.mark.parametrize("wraps_anew", [False, True])
def test_a_new_loop_starts_only_when_the_last_one_has_left_the_source(wraps_anew):
    is_reading, gate = threading.Event(), threading.Event()

    class Rewinding:
        def __iter__(self):
            self.position = 0
            while self.position < 4:
                if self.position == 1 and not is_reading.is_set():
                    is_reading.set()
                    gate.wait(60)
                self.position += 1
                yield self.position

    batches = at.prefetch(source := Rewinding(), "cpu", depth=1)
    for _ in batches:
        is_reading.wait(60)
        break
    threading.Timer(0.05, gate.set).start()
    seen = []
    for batch in at.prefetch(source, "cpu", depth=1) if wraps_anew else batches:
        seen.append(batch)
        gate.wait(60)
        eventually(lambda: at.statistics().transfers_in_flight <= 1)
    assert seen == [1, 2, 3, 4]


@pytest.mark.asyncio
async def test_a_loop_that_gives_up_on_the_last_one_leaves_no_thread_and_never_starts():
    is_stuck, gate, starts = threading.Event(), threading.Event(), []

    class Stuck:
        def __iter__(self):
            starts.append(None)
            yield 0
            is_stuck.set()
            gate.wait(60)

    def passes():
        return sum(key == id(source) for key, _ in producer._on_threads.copy().values())

    batches = at.prefetch(source := Stuck(), "cpu", depth=1)
    first = iter(batches)
    next(first)
    is_stuck.wait(60)
    del first
    second = aiter(batches)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(second), 0.01)
    second.invalidate()
    eventually(lambda: passes() == 1)
    gate.set()
    eventually(lambda: passes() == 0)
    assert len(starts) == 1


def test_an_async_source_ends_with_its_loop():
    batches = aiter(at.prefetch(Source().in_loop(), "cpu", depth=1))

    async def take(count):
        return [index_of(await anext(batches)) for _ in range(count)]

    assert asyncio.run(take(1)) == [0]
    with pytest.raises(at.TransferCancelled):
        asyncio.run(take(3))


class Pair(NamedTuple):
    x: object
    path: object


@dataclasses.dataclass
class Sample:
    pair: Pair


def test_containers_keep_their_types_and_other_leaves_pass_through(device):
    token = object()
    first, second, third = at.prefetch([Sample(Pair(np.ones(2), token)), token, None], device)
    assert (type(first), type(first.pair), first.pair.path, second, third) == (Sample, Pair, token, token, None)
    assert_same(first.pair.x, np.ones(2))


def test_the_source_sees_the_consumer_s_context():
    epoch = contextvars.ContextVar("epoch")
    epoch.set(3)
    assert list(at.prefetch((epoch.get() for _ in range(1)), "cpu")) == [3]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_data_loader_with_workers_for_two_epochs_and_a_broken_one(place):
    batches = at.prefetch(DataLoader(torch.arange(12), batch_size=4, num_workers=1), place)
    for _ in range(2):
        assert [to_numpy(batch).tolist() for batch in batches] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
    for _ in batches:
        break
    eventually(lambda: not multiprocessing.active_children())


@pytest.mark.parametrize(
    ("arguments", "depth", "error", "message"),
    [
        ((5, "cpu"), 2, TypeError, "not a int"),
        (([], "tpu:0"), 2, at.PlaceError, "tpu"),
        (([], "cpu"), 0, ValueError, "depth is 0"),
        (([], "cpu"), 1.5, TypeError, "depth must be"),
    ],
)
def test_wrong_arguments_raise_at_the_call(arguments, depth, error, message):
    with pytest.raises(error, match=message):
        at.prefetch(*arguments, depth=depth)


@pytest.mark.parametrize("place", ["cpu", "sim:0"])
def test_leaves_that_cannot_be_copied_pass_through(place):
    torch = pytest.importorskip("torch")
    others = [np.array(["a", None]), np.array(["a"], np.dtypes.StringDType()), torch.eye(2).to_sparse(), {1, 2}]
    (batch,) = at.prefetch([{"x": np.arange(3), "others": others}], place)
    assert_same(batch["x"], np.arange(3))
    assert isinstance(batch["x"], np.ndarray if place == "cpu" else at.Tensor)
    assert list(map(id, batch["others"])) == list(map(id, others))


def test_a_namespace_is_copied_beside_a_leaf_that_cannot_be():
    names = np.array(["a", None])
    (batch,) = at.prefetch([SimpleNamespace(x=np.ones(2), names=names)], "sim:0")
    assert isinstance(batch.x, at.Tensor)
    assert batch.names is names


def test_a_tensor_subclass_is_copied_beside_a_leaf_that_cannot_be():
    from torch.testing._internal.two_tensor import TwoTensor

    pair = TwoTensor(torch.ones(2), torch.full((2,), 2.0))
    (batch,) = at.prefetch([{"pair": pair, "names": np.array(["a", None])}], "cpu")
    pair.b.zero_()
    assert batch["pair"].b.tolist() == [2, 2]


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_host():
    torch = pytest.importorskip("torch")
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2, 2), torch.ones(3, 2)], enforce_sorted=False)
    for batch in (*at.prefetch([{"x": packed}], "sim:0"), at.tensor_copy({"x": packed}, "sim:0").result()):
        assert {str(each.place) for each in (batch["x"].data, batch["x"].sorted_indices)} == {"sim:0"}
        assert torch.equal(batch["x"].batch_sizes, packed.batch_sizes)


def test_the_framework_of_the_batches_can_be_chosen():
    (batch,) = at.prefetch([{"x": np.arange(3)}], "cpu", framework="torch")
    assert (type(batch["x"]).__module__, batch["x"].tolist()) == ("torch", [0, 1, 2])
    with pytest.raises(ValueError, match="framework"):
        at.prefetch([], "cpu", framework="tourch")
