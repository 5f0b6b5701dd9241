"""Publisher and Subscriber, as a trainer and a server use them."""

import asyncio
import json
import os
import threading
from functools import partial

import anyio
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import asynctensor as at
from asynctensor._devices.pinned import HostBlock
from asynctensor._engine.streams import CallerStreams
from asynctensor._formats.safetensors.dtypes import CODE_OF_DTYPE
from asynctensor._interop.capture import capture
from asynctensor._stores.local.sink import LocalSink
from tests.publish.helpers import assert_weights, catch_up, fetch, publish, weights_at
from tests.support import MIB, assert_same, eventually, held_stream, noise, pattern, to_numpy
from tests.training.helpers import held_writes, no_space, on


@pytest.fixture
def publisher(tmp_path):
    with at.Publisher(tmp_path) as publisher:
        yield publisher


@pytest.fixture
def subscriber(tmp_path):
    with at.Subscriber(tmp_path) as subscriber:
        yield subscriber


@pytest.fixture
def anyio_backend(every_loop):
    return every_loop


def numbers(root, kind):
    return sorted(int(path.name.split("-")[1][:8]) for path in root.glob(f"{kind}-*"))


def large_pair(nbytes=6 * MIB):
    before = noise(nbytes).view("u2")
    after = before.copy()
    after[np.random.default_rng(0).choice(len(after), len(after) // 200)] += 1
    return before, after


@pytest.mark.parametrize("dtype", [each for each in CODE_OF_DTYPE if each.kind != "V"], ids=str)
def test_every_dtype_is_compared_by_its_bits(publisher, subscriber, dtype):
    bits = noise(4000 * dtype.itemsize).view(dtype.bits)  # with NaNs of many payloads
    bits[:2] = 0
    publish(publisher, bits.view(dtype.numpy))
    out = catch_up(subscriber)
    bits[:2] = 1 << (8 * dtype.itemsize - 1), np.iinfo(dtype.bits).max  # -0.0, and a NaN
    bits[-40:] = noise(40 * dtype.itemsize, seed=1).view(dtype.bits)
    publish(publisher, bits.view(dtype.numpy))
    update = fetch(subscriber)
    assert update.apply(out, verify=False).result() is out
    assert (out.tobytes(), update.nbytes < 1200) == (bits.tobytes(), True)


@pytest.mark.parametrize("verify", [True, False])
def test_packed_float4_stays_packed(publisher, subscriber, tmp_path, verify):
    torch = pytest.importorskip("torch")
    codes = torch.arange(4000).to(torch.uint8).view(4, 1000)
    state = {"w": codes.view(torch.float4_e2m1fn_x2)}
    publish(publisher, state)
    made = catch_up(subscriber, framework="saved")
    given = {"w": torch.zeros_like(codes).view(torch.float4_e2m1fn_x2)}
    with at.Subscriber(tmp_path) as second:
        catch_up(second, given)
        codes[2, 7] += 1
        publish(publisher, state)
        for each, out in (subscriber, made), (second, given):
            catch_up(each, out, verify=verify)
            assert out["w"].dtype is torch.float4_e2m1fn_x2
            assert torch.equal(out["w"].view(torch.uint8), codes)


def test_a_subclass_whose_parts_mean_something_else_does_not_fit(publisher, subscriber):
    zeros = pytest.importorskip("torchao.optim.subclass_8bit").OptimState8bit.zeros
    publish(publisher, state := {"m": zeros((256,), signed=True)})
    update, other = fetch(subscriber), zeros((256,), signed=False)
    with pytest.raises(at.MismatchError, match=r"'m' has context\.0 True, but False in out"):
        update.apply({"m": other}).result()
    assert not other.qmap.equal(state["m"].qmap)
    assert update.apply({"m": zeros((256,), signed=True)}).result()["m"].signed


def test_a_jax_device_is_a_place(publisher, subscriber):
    device = pytest.importorskip("jax").devices("cpu")[0]
    publish(publisher, np.arange(3, dtype="f4"))
    array = catch_up(subscriber, None, device)
    assert (array.devices(), array.committed, array.tolist()) == ({device}, True, [0, 1, 2])


def test_an_update_says_what_it_holds(publisher, subscriber, tmp_path):
    assert (publish(publisher, weights_at(0)), subscriber.version) == (1, None)
    first = fetch(subscriber)
    assert (first.version, first.changed) == (1, ["embed", "layer", "hot", "frozen", "counts", "empty", "head"])
    assert subscriber.version is None
    out = first.apply().result()
    for tree, changed in [(weights_at(1), ["embed", "layer", "hot", "counts", "head"]), (weights_at(1), [])]:
        version = publish(publisher, tree)
        update = fetch(subscriber)
        [file] = tmp_path.glob(f"delta-{version:08d}-*")
        assert (update.version, update.nbytes, update.changed) == (version, file.stat().st_size, changed)
        assert_weights(update.apply(out).result(), tree)
        assert subscriber.version == version


def test_a_full_copy_opens_in_safetensors_and_is_cast(tmp_path, place):
    tree = {"w": pattern((30, 20)), "ids": np.arange(4)}
    with at.Publisher(tmp_path, dtype="bfloat16") as publisher:
        publish(publisher, on(place, tree))
    [folder] = tmp_path.glob("full-*")
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    expected = {"w": tree["w"].astype(ml_dtypes.bfloat16), "ids": tree["ids"]}
    assert_weights({name: safetensors.numpy.load_file(folder / index[name])[name] for name in tree}, expected)
    assert_weights(at.load(folder).result(), expected)


@pytest.mark.parametrize("tree", [{}, {"step": 1}, [np.zeros((0, 3))], np.array(1.5), None], ids=repr)
def test_trees_with_next_to_nothing(publisher, subscriber, tree):
    publish(publisher, tree)
    assert_weights(out := catch_up(subscriber), tree)
    publish(publisher, tree)
    assert_weights(catch_up(subscriber, out if tree is not None else {}), tree)


def test_a_tensor_whose_delta_would_not_pay_is_stored_whole(publisher, subscriber):
    publish(publisher, noise(50_000).view("f4"))
    out = catch_up(subscriber)
    publish(publisher, new := noise(50_000, seed=1).view("f4"))
    update = fetch(subscriber)
    assert 50_000 < update.nbytes < 51_000
    assert_same(update.apply(out).result(), new)


def test_tied_tensors_are_stored_once_and_fit_a_tied_or_an_untied_out(tmp_path, publisher):
    before, after = large_pair(MIB)
    publish(publisher, {"a": before, "b": before})
    tied, untied, one = at.Subscriber(tmp_path), at.Subscriber(tmp_path), np.empty_like(before)
    catch_up(tied, {"a": one, "b": one, "c": one})
    two = catch_up(untied)
    publish(publisher, {"a": after, "b": after})
    assert fetch(tied).nbytes < 2 * np.count_nonzero(before != after)
    catch_up(tied, {"a": one, "b": one, "c": one})
    catch_up(untied, two)
    assert_weights([one, two["a"], two["b"]], [after] * 3)
    publish(publisher, {"a": after, "b": before})
    with pytest.raises(at.MismatchError, match="'a' and 'b' differ, but are one array in out"):
        catch_up(tied, {"a": one, "b": one})
    assert_same(one, after)


@pytest.mark.parametrize("verify", [True, False])
def test_out_may_have_any_strides(publisher, subscriber, place, small_segments, tiny_chunks, verify):
    publish(publisher, weights_at(0))
    out = catch_up(subscriber, None, place, framework="tensor")
    out["embed"] = at.as_tensor(on(place, to_numpy(out["embed"]).T.copy())).permute((1, 0))
    out["hot"] = at.as_tensor(on(place, np.repeat(to_numpy(out["hot"]), 2)))[::2]
    out["head"] = to_numpy(out["head"])[::-1].copy()[::-1]
    out["layer"] = to_numpy(out["layer"]).astype(">f4")
    for steps in ([1], [2, 3, 4]):
        for step in steps:
            publish(publisher, weights_at(step))
        result = catch_up(subscriber, out, verify=verify)
        assert_weights(result | {"layer": out["layer"].astype("f4")}, weights_at(steps[-1]))


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu(torch=True))])
def test_a_pytorch_model_follows_its_trainer(tmp_path, subscriber, place):
    import torch

    trainer, server = (torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64)) for _ in range(2))
    out = {name: value.bfloat16() if value.ndim else value for name, value in server.state_dict().items()}
    out = {name: value.to(place) for name, value in out.items()}
    optimizer = torch.optim.AdamW(trainer.parameters(), lr=1e-5)
    with at.Publisher(tmp_path, dtype=torch.bfloat16) as publisher:
        for _ in range(3):
            trainer(torch.randn(8, 64))[0].sum().backward()
            optimizer.step()
            publish(publisher, {name: value.to(place) for name, value in trainer.state_dict().items()})
            catch_up(subscriber, out, verify=False)
            for name, value in trainer.state_dict().items():
                assert torch.equal(out[name].cpu(), value.to(out[name].dtype))
    assert isinstance(catch_up(at.Subscriber(tmp_path), None, place, framework="saved")["0.bias"], torch.Tensor)


def test_only_the_changed_elements_cross_the_link(publisher, subscriber, device):
    before, after = large_pair()
    publish(publisher, before)
    out = catch_up(subscriber, None, device)
    publish(publisher, after)
    update = fetch(subscriber)

    def crossed():
        return sum(nbytes for route, nbytes in at.statistics().routes.items() if device in route)

    start = crossed()
    update.apply(out, verify=False).result()
    assert 0 <= crossed() - start - 2 * 2 * np.count_nonzero(before != after) < 256
    assert_same(out, after)


def test_a_full_device_still_takes_a_delta(sim, publisher, subscriber):
    publish(publisher, before := pattern(5000))
    out = catch_up(subscriber, None, "sim:0")
    publish(publisher, after := np.where(np.arange(5000) % 700, before, 1))
    sim.memory = sim.memory_in_use()
    catch_up(subscriber, out, verify=False)
    assert_same(out, after)


def test_the_tree_may_change_while_it_is_written(publisher, subscriber, monkeypatch, place):
    tree = on(place, {"w": pattern(5000)})
    with held_writes(monkeypatch) as reached:
        pending = publisher.publish(tree).result(60)
        at.tensor_copy({"w": np.zeros(5000, "f4")}, out=tree).result(60)
        assert reached.wait(60) and not pending.done()
    assert pending.result(60) == 1
    assert_same(catch_up(subscriber)["w"], pattern(5000))


def test_both_sides_follow_the_callers_stream(sim, publisher, subscriber):
    before, after = large_pair(MIB)
    publish(publisher, before)
    trained, served, scratch = on("sim:0", before), catch_up(subscriber, None, "sim:0"), on("sim:0", after)

    def kernel(stream, dst, src):
        sim.copy(0, stream, *capture([dst, src], CallerStreams()).regions.addresses, MIB, "local")

    with held_stream() as stream:
        kernel(stream, trained, scratch)
        pending = publisher.publish(trained).result(60)
        kernel(stream, trained, served)  # the next step
    pending.result(60)
    update = fetch(subscriber)
    with held_stream() as stream:
        kernel(stream, scratch, served)  # a request that is under way
        applying = update.apply(served, verify=False)
        with pytest.raises(TimeoutError):
            applying.result(0.05)
    assert_weights([applying.result(60), scratch], [after, before])


def test_a_publisher_holds_two_host_copies_at_most(tmp_path, monkeypatch):
    live, most, start, free = set(), [0], HostBlock.__init__, HostBlock.free

    def noted(block, nbytes, **options):
        start(block, nbytes, **options)
        live.update([id(block)] if nbytes // MIB == 3 else [])
        most[0] = max(most[0], len(live))

    monkeypatch.setattr(HostBlock, "__init__", noted)
    monkeypatch.setattr(HostBlock, "free", lambda block: (live.discard(id(block)), free(block)))
    with at.Publisher(tmp_path, full_every=4) as publisher:
        for step in range(10):
            publisher.publish({"w" if step < 6 else "v": large_pair(3 * MIB)[step % 2]}).result(60)
    assert (most[0], live) == (2, set())


def test_retention_and_the_cheaper_way(tmp_path):
    steady, slow, before = at.Subscriber(tmp_path), at.Subscriber(tmp_path), weights_at(1, width=600)
    with at.Publisher(tmp_path, full_every=3, keep=2) as publisher:
        publish(publisher, before)
        out, stale = catch_up(steady), catch_up(slow)
        for step in range(2, 9):
            publish(publisher, weights_at(step, width=600))
            update = fetch(steady)
            assert update.nbytes < before["embed"].nbytes / 5  # also where there is a full copy
            update.apply(out).result()
        assert (numbers(tmp_path, "full"), numbers(tmp_path, "version")) == ([4, 7], [4, 5, 6, 7, 8])
        update = fetch(slow)
        assert update.nbytes > before["embed"].nbytes and "frozen" not in update.changed
        assert_weights(update.apply(stale).result(), weights_at(8, width=600))
        for seed in range(1, 6):  # deltas nearly as large as the weights
            publish(publisher, tree := weights_at(0, seed, width=600))
        assert_weights(catch_up(steady), tree)  # without out, so from the full copy


def test_a_restart_or_a_new_layout_goes_on_with_a_full_copy(tmp_path, subscriber):
    trees = [{"a": np.ones(3)}, {"a": np.ones(4)}, {"b": np.ones(4)}, {"b": np.ones(4, "i8")}]
    with at.Publisher(tmp_path, keep=9) as publisher:
        for version, tree in enumerate(trees, 1):
            assert (publish(publisher, tree), fetch(subscriber).changed) == (version, list(tree))
            assert_weights(catch_up(subscriber), tree)
    with at.Publisher(tmp_path, keep=9) as publisher:
        assert (publish(publisher, trees[-1]), fetch(subscriber).changed) == (5, [])
    assert (numbers(tmp_path, "full"), numbers(tmp_path, "delta")) == ([1, 2, 3, 4, 5], [])


def test_a_subscriber_follows_across_a_failed_version(tmp_path, publisher, subscriber, monkeypatch):
    publish(publisher, weights_at(0))
    out, names = catch_up(subscriber), sorted(os.listdir(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(LocalSink, "finish", no_space)
        publisher.publish(weights_at(1)).result(60)
        with pytest.raises(OSError, match="No space"):
            publisher.publish(weights_at(2)).result(60)
    assert sorted(os.listdir(tmp_path)) == names
    assert publish(publisher, weights_at(3)) == 2
    assert_weights(catch_up(subscriber, out), weights_at(3))


@pytest.mark.parametrize(("verify", "name"), [(True, "frozen"), (True, "embed"), (False, "embed"), (False, "counts")])
def test_deltas_refuse_an_out_at_another_version(publisher, subscriber, place, verify, name):
    publish(publisher, weights_at(1))
    catch_up(subscriber)
    wrong = weights_at(1) | {name: weights_at(1, seed=1)[name]}
    out = on(place, wrong | {"head": wrong["head"].copy()})
    publish(publisher, weights_at(2))
    with pytest.raises(at.MismatchError, match=f"starts from version 1, but '{name}' of out has other values"):
        catch_up(subscriber, out, verify=verify)
    assert subscriber.version is None
    assert_weights(out, wrong)
    assert_weights(catch_up(subscriber, out), weights_at(2))


def test_an_old_update_cannot_turn_the_version_back(publisher, subscriber):
    publish(publisher, weights_at(0))
    out = catch_up(subscriber)
    publish(publisher, weights_at(0))
    old = fetch(subscriber)  # it changes no element, so it has none to check
    publish(publisher, weights_at(1))
    catch_up(subscriber, out)
    with pytest.raises(at.MismatchError):
        old.apply(out, verify=False).result()


def test_mistakes(tmp_path, publisher, subscriber):
    for make, error, message in [
        (partial(at.Publisher, 3), TypeError, "root must be"),
        (partial(at.Subscriber, "http://127.0.0.1:9/root"), ValueError, "neither listed nor written"),
        (partial(at.Publisher, tmp_path, keep=0), ValueError, "keep"),
        (partial(at.Publisher, tmp_path, full_every=1.5), TypeError, "full_every"),
        (partial(at.Publisher, tmp_path, dtype="int8"), ValueError, "floating-point"),
        (partial(publisher.publish, {"a": object()}), TypeError, "'a' is a object"),
        (partial(publisher.publish, {"t": at.MapTensor("int64", "float32", (2,))}), TypeError, "cannot be published"),
    ]:
        with pytest.raises(error, match=message):
            make()
    publish(publisher, {"a": np.ones(2), "b": np.ones(2)})
    update = fetch(subscriber)
    with pytest.raises(at.MismatchError) as caught:
        update.apply({"a": np.ones(2), "c": np.ones(2)}).result()
    assert (caught.value.missing, caught.value.unexpected) == (["c"], ["b"])
    with pytest.raises(at.MismatchError, match="'b' has dtype float64, but float32 in out"):
        update.apply({"a": np.ones(2), "b": np.ones(2, "f4")}).result()
    publish(publisher, update.apply().result())
    with pytest.raises(ValueError, match="has only changes"):
        fetch(subscriber).apply()


def test_a_cancelled_apply_writes_all_or_nothing(sim, publisher, subscriber, monkeypatch, tiny_chunks):
    before, after = large_pair()
    publish(publisher, before)
    out = catch_up(subscriber, None, "sim:0")
    publish(publisher, after)
    update = fetch(subscriber)
    with held_stream():
        applying = update.apply(out, verify=False)
        applying.cancel()
    with pytest.raises(at.TransferCancelled):
        applying.result(60)
    assert_weights([subscriber.version, out], [1, before])

    began, gate, scatter = threading.Event(), threading.Event(), sim.scatter_rows
    monkeypatch.setattr(sim, "scatter_rows", lambda *args: (began.set(), gate.wait(60), scatter(*args)))
    applying = update.apply(out, verify=False)
    assert began.wait(60) and applying.cancel()
    gate.set()
    applying.result(60)
    assert_weights([subscriber.version, out], [2, after])


def test_a_device_that_fails_while_it_is_written_leaves_no_version(sim, publisher, subscriber, monkeypatch):
    publish(publisher, weights_at(0))
    out = catch_up(subscriber, None, "sim:0")
    publish(publisher, weights_at(1))
    update, scatter = fetch(subscriber), sim.scatter_rows
    monkeypatch.setattr(sim, "scatter_rows", lambda *args: (sim.fail(), scatter(*args)))
    with pytest.raises(at.DeviceError):
        update.apply(out).result(60)
    assert subscriber.version is None


@pytest.mark.anyio
async def test_iteration_waits_for_versions_and_ends_with_the_block(tmp_path):
    seen, applied = [], anyio.Semaphore(0)

    async def follow(subscriber):
        out = None
        async for update in subscriber:
            if update.version != 2:  # one that is passed over does not come again
                out = await update.apply(out)
                assert_weights(out, weights_at(update.version))
            seen.append(update.version)
            applied.release()

    async with anyio.create_task_group() as tasks, at.Subscriber(tmp_path / "new") as subscriber:
        tasks.start_soon(follow, subscriber)
        async with at.Publisher(tmp_path / "new") as publisher:
            for step in (1, 2, 3):
                assert await (await publisher.publish(weights_at(step))) == step
                await applied.acquire()
    assert seen == [1, 2, 3]


@pytest.mark.asyncio
async def test_waiting_fetches_hold_no_lane_and_can_be_cancelled(tmp_path):
    at.configure(lanes=1)
    waiting = [at.Subscriber(tmp_path).fetch() for _ in range(40)]  # more than there are workers or file slots
    await at.save(noise(3 * MIB), tmp_path / "other", durable=False)
    for each in waiting:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(each, 0.001)
    eventually(lambda: not at.statistics().transfers_in_flight)
