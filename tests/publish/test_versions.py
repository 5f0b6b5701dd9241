"""Pins, rollbacks, `keys`, late joins, and roots that lose files or are made anew."""

import asyncio
import logging
import shutil
import weakref

import ml_dtypes
import numpy as np
import pytest

import asynctensor as at
from asynctensor._devices.memory import map_pages
from asynctensor._formats.published import delta
from asynctensor._publish import downloading
from asynctensor._publish.publishing import VersionWriter
from tests.publish.helpers import assert_weights, catch_up, fetch, publish, weights_at
from tests.support import MIB, eventually, held_stream, noise
from tests.training.helpers import flip


def publish_steps(root, steps, seed=0, **options):
    with at.Publisher(root, **options) as publisher:
        for step in steps:
            publish(publisher, weights_at(step, seed))


def the(root, pattern):
    [path] = root.glob(pattern)
    return path


def test_any_kept_version_can_be_fetched_from_any_other(store, small_segments):
    publish_steps(store.root, range(1, 9), full_every=3, **store.options)
    with at.Subscriber(store.root, **store.options) as subscriber:
        assert subscriber.versions().result(60) == [4, 5, 6, 7, 8]
        out = None
        for version in (5, 8, 7, 4, 4, 6):
            update = fetch(subscriber, version)
            out = update.apply(out, verify=False).result(60)
            assert_weights([update.version, subscriber.version, out], [version, version, weights_at(version)])
        assert fetch(subscriber, 6).changed == []
        assert "frozen" not in fetch(subscriber, 5).changed
        assert fetch(subscriber).version == 8
        with pytest.raises(FileNotFoundError, match=r"Version 3 is no longer kept.*can be fetched is 8"):
            fetch(subscriber, 3)


def test_a_pin_waits_for_its_version_and_outlasts_retention(tmp_path):
    with at.Subscriber(tmp_path) as subscriber:
        pinned = subscriber.fetch(2)
        publish_steps(tmp_path, [1])
        assert not pinned.done()
        publish_steps(tmp_path, [2, 3])
        out = pinned.result(60).apply().result(60)
        publish_steps(tmp_path, [4, 5], full_every=1)
        assert subscriber.versions().result(60) == [4, 5]
        assert_weights(fetch(subscriber, 2).apply(out).result(60), weights_at(2))
        for version, error in [(0, ValueError), (1.0, TypeError), ("2", TypeError)]:
            with pytest.raises(error, match="version"):
                subscriber.fetch(version)


@pytest.mark.parametrize("keys", [None, "embed"])
def test_an_error_names_the_newest_version_that_can_be_fetched(tmp_path, keys):
    publish_steps(tmp_path, range(1, 7))
    subscriber = at.Subscriber(tmp_path, keys=keys)
    for harm, newest, listed in [
        (lambda: the(tmp_path, "delta-00000006-*").unlink(), 5, 5),
        (lambda: flip(the(tmp_path, "version-00000005.json"), -9), 4, 4),
        (lambda: [flip(the(tmp_path, f"delta-0000000{number}-*")) for number in (3, 4)], 2, 4),
    ]:
        harm()
        with pytest.raises(at.FormatError, match=f"the newest version that can be fetched is {listed}$"):
            fetch(subscriber, listed + 1)
        assert subscriber.versions().result(60)[-1] == listed  # it reads no tensors
        if newest < listed:
            with pytest.raises(at.ChecksumError, match=f"delta-00000003.*can be fetched is {newest}$"):
                fetch(subscriber, listed)
        update = fetch(at.Subscriber(tmp_path, keys=keys), newest)
        assert_weights(update.apply().result(60)["embed"], weights_at(newest)["embed"])
    flip(the(tmp_path, "full-*/*.safetensors"))
    with pytest.raises(at.ChecksumError, match="no version can be fetched"):
        fetch(subscriber, 1)


@pytest.mark.parametrize("harm", [flip, lambda file: file.unlink()])
def test_an_earlier_full_copy_leads_around_a_bad_one(tmp_path, harm, caplog):
    publish_steps(tmp_path, range(1, 5), full_every=2)
    harm(the(tmp_path, "full-00000003-*/*.safetensors"))
    subscriber = at.Subscriber(tmp_path)
    assert subscriber.versions().result(60) == [1, 2, 3, 4]
    assert_weights(catch_up(subscriber), weights_at(4))
    assert "full-00000003" in caplog.text


def test_keys_fetch_only_their_part(tmp_path, place):
    def weights(step):
        tree = {f"layers.{number}.w": noise(5 * MIB, number).view("u2") for number in range(3)}
        for array in tree.values():
            array[: step * 50_000] += noise(step * 100_000, step).view("u2")
        return tree | {"step": step}

    def stage(step):
        return {"layers.0.w": weights(step)["layers.1.w"], "step": step}

    def renumbered(name):  # which also gives another tensor a name that the key matches
        return name.replace("1", "0").replace("2", "1")

    with at.Publisher(tmp_path) as publisher, at.Subscriber(tmp_path, keys=iter(["layers.1", "step"])) as subscriber:
        publish(publisher, weights(0))
        out = None
        for step in (1, 2):
            publish(publisher, weights(step))
            before = at.statistics().routes.get("file->cpu", 0)
            update = fetch(subscriber)
            assert at.statistics().routes["file->cpu"] - before <= update.nbytes < (6 * MIB if step == 1 else 300_000)
            assert update.changed == ["layers.1.w"]
            out = update.apply(out, place, rename=renumbered).result(60)
            assert_weights(out, stage(step))
    with pytest.raises(at.MismatchError, match=r"version 3 in .* has nothing that matches 'layers\.7'"):
        fetch(at.Subscriber(tmp_path, keys="layers.7"))
    with pytest.raises(TypeError, match="keys must be"):
        at.Subscriber(tmp_path, keys=[1])


def test_a_key_may_name_a_value_that_came_after_the_full_copy(tmp_path):
    weights = {"w": np.arange(1000), "other": np.ones(1000)}
    with at.Publisher(tmp_path) as publisher:
        publish(publisher, weights)
        publish(publisher, weights | {"score": 0.5})
    subscriber = at.Subscriber(tmp_path, keys=["w", "score"])
    with pytest.raises(at.MismatchError, match=r"version 1 in .* has nothing that matches 'score'"):
        fetch(subscriber, 1)
    assert_weights(catch_up(subscriber), {"w": weights["w"], "score": 0.5})


@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16])
@pytest.mark.parametrize("as_earlier_releases", [False, True])
def test_joining_late_is_bounded(tmp_path, monkeypatch, dtype, as_earlier_releases):
    monkeypatch.setattr(delta, "SEGMENT_BYTES", 16384)
    monkeypatch.setattr(delta, "_DECODED_AT_ONCE", 1000)
    if as_earlier_releases:
        monkeypatch.setattr(VersionWriter, "is_delta_enough", lambda *_: True)
    rng = np.random.default_rng(0)
    weights = rng.standard_normal(1 << 17, "float32") * 0.02
    with at.Publisher(tmp_path) as publisher:
        for step in range(12):
            weights += rng.standard_normal(weights.size, "float32") * 1e-4
            publish(publisher, published := weights.astype(dtype))
            if not as_earlier_releases and step:
                assert fetch(at.Subscriber(tmp_path)).nbytes < 2.2 * published.nbytes
    live, held = weakref.WeakSet(), []

    def noted(*args, **options):
        address, mapping = map_pages(*args, **options)
        live.add(mapping)
        held.append(sum(map(len, live)))
        return address, mapping

    monkeypatch.setattr(downloading, "map_pages", noted)
    update = fetch(at.Subscriber(tmp_path))
    assert published.nbytes <= max(held) < 2.5 * published.nbytes
    assert_weights(update.apply().result(60), published)


@pytest.mark.parametrize(
    "pattern", ["version-*1.json", "version-*3.json", "delta-00000002-*", "full-*/*.safetensors", "full-*/*.json"]
)
@pytest.mark.parametrize("harm", [lambda file: file.unlink(), lambda file: file.write_bytes(b"x")])
def test_a_publisher_writes_a_full_copy_when_a_file_is_lost(tmp_path, pattern, harm, caplog):
    with at.Publisher(tmp_path) as publisher, at.Subscriber(tmp_path) as steady:
        for step in (1, 2, 3):
            publish(publisher, weights_at(step))
        out = catch_up(steady)
        harm(file := the(tmp_path, pattern))
        assert [publish(publisher, weights_at(step)) for step in (4, 5)] == [4, 5]
        assert fetch(steady).nbytes < weights_at(5)["embed"].nbytes * 1.5  # it still goes by deltas
        assert_weights(catch_up(steady, out), weights_at(5))
    assert_weights(fetch(at.Subscriber(tmp_path), 4).apply().result(60), weights_at(4))
    assert not list(tmp_path.glob("full-00000005-*"))
    assert file.name in caplog.text


def test_both_sides_notice_an_emptied_root(store):
    root = at.Subscriber(store.root, **store.options)._root
    with at.Publisher(store.root, **store.options) as publisher, at.Subscriber(store.root, **store.options) as steady:
        publish(publisher, weights_at(1))
        out = catch_up(steady)
        for name in root.names():
            root._remove(name)
        with pytest.raises(at.FormatError, match="root has been replaced"):
            fetch(steady)
        assert publish(publisher, weights_at(2)) == 2
        assert_weights(catch_up(steady, out), weights_at(2))


def test_a_new_root_with_as_many_versions_is_noticed(tmp_path):
    publish_steps(tmp_path, [1, 2])
    following, pinned = at.Subscriber(tmp_path), at.Subscriber(tmp_path)
    outs = [catch_up(following), catch_up(pinned)]
    shutil.rmtree(tmp_path)
    publish_steps(tmp_path, [1, 2], seed=1)
    with pytest.raises(at.FormatError, match="root has been replaced"):
        fetch(following)
    assert_weights(catch_up(following, outs[0]), weights_at(2, seed=1))
    assert_weights(fetch(pinned, 2).apply(outs[1]).result(60), weights_at(2, seed=1))


def test_a_missing_bucket_is_an_error(s3):
    subscriber = at.Subscriber("s3://no-such-bucket/run", storage_options=s3.options)
    for start in (subscriber.fetch, subscriber.versions):
        with pytest.raises(FileNotFoundError, match="NoSuchBucket"):
            start().result(60)


def test_a_missing_root_is_waited_for_with_one_line_in_the_log(store, caplog):
    with caplog.at_level(logging.WARNING), at.Subscriber(store.root, **store.options) as subscriber:
        assert subscriber.versions().result(60) == []
        waiting = subscriber.fetch()
        eventually(lambda: "does not exist yet" in caplog.text)
        publish_steps(store.root, [1], **store.options)
        assert waiting.result(60).version == 1
    assert caplog.text.count("does not exist yet") == 1


@pytest.mark.asyncio
async def test_an_update_whose_apply_was_cancelled_is_offered_again(tmp_path, sim):
    async with at.Publisher(tmp_path) as publisher, at.Subscriber(tmp_path) as subscriber:
        await publisher.publish(weights_at(1))
        out = await (await anext(subscriber)).apply(place="sim:0")
        await publisher.publish(weights_at(2))
        update = await anext(subscriber)
        with held_stream():
            applying = update.apply(out)
            applying.cancel()
        with pytest.raises(at.TransferCancelled):
            await applying
        again = await asyncio.wait_for(anext(subscriber), 60)
        assert_weights(await again.apply(out), weights_at(2))


@pytest.mark.asyncio
async def test_a_new_loop_ends_a_rollback_and_a_running_one_does_not(tmp_path):
    publish_steps(tmp_path, [1, 2])
    async with at.Subscriber(tmp_path) as subscriber, asyncio.timeout(60):
        out = None
        for _ in range(2):
            async for update in subscriber:
                out = await update.apply(out)
                break
            assert_weights(out, weights_at(2))
            await (await subscriber.fetch(1)).apply(out)
        waiting = asyncio.create_task(anext(subscriber))
        await asyncio.to_thread(publish_steps, tmp_path, [3])
        assert (await waiting).version == 3
