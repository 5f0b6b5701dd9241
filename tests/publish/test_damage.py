"""Files that are damaged, missing or foreign, rival publishers, and retention under a subscriber's feet."""

import asyncio
import json
import shutil
import tracemalloc

import numpy as np
import pytest
import zstandard

import asynctensor as at
from asynctensor._formats.published import delta, manifest
from asynctensor._publish import fetching
from asynctensor._publish.downloading import Download
from asynctensor._publish.root import Root
from asynctensor._stores import lease
from tests.publish.helpers import assert_weights, catch_up, fetch, publish, weights_at
from tests.stores.servers import Reply
from tests.support import eventually
from tests.training.helpers import flip


def the(root, pattern):
    [path] = root.glob(pattern)
    return path


@pytest.fixture
def behind(tmp_path, small_segments):
    """A root at version 3, with a subscriber and its weights at version 1. "other" is the same run of another seed."""
    subscriber = at.Subscriber(tmp_path / "root")
    with at.Publisher(tmp_path / "root") as publisher, at.Publisher(tmp_path / "other") as other:
        for step in (1, 2, 3):
            publish(publisher, weights_at(step))
            publish(other, weights_at(step, seed=1))
            if step == 1:
                out = catch_up(subscriber)
    return tmp_path / "root", subscriber, out


def swap_in(root, pattern):
    shutil.copy(the(root.parent / "other", pattern), the(root, pattern))


def take_version(root, number):
    swap_in(root, f"version-*{number}.json")
    shutil.copy(the(root.parent / "other", f"delta-0000000{number}-*"), root)


HARMS = {
    "data": (lambda root: flip(the(root, "delta-00000003-*")), "is damaged"),
    "header": (lambda root: flip(the(root, "delta-00000002-*"), 200), "is damaged"),
    "cut short": (lambda root: (file := the(root, "delta-00000002-*")).write_bytes(file.read_bytes()[:-1]), "trunc"),
    "empty": (lambda root: the(root, "delta-00000002-*").write_bytes(b""), "delta-00000002"),
    "missing delta": (lambda root: the(root, "delta-00000002-*").unlink(), "missing.*delta-00000002"),
    "missing manifest": (lambda root: the(root, "version-*2.json").unlink(), "missing.*version-00000002"),
    "manifest": (lambda root: flip(the(root, "version-*3.json"), -9), "is damaged"),
    "renamed manifest": (lambda root: shutil.copy(the(root, "*2.json"), the(root, "*3.json")), "entry for number"),
    "foreign delta": (lambda root: swap_in(root, "delta-00000002-*"), "not what version 2 was published with"),
    "earlier delta": (lambda root: shutil.copy(*sorted(root.glob("delta-*"))), "not what version 3 was"),
    "foreign version": (lambda root: take_version(root, 2), "belongs to another root"),
    "foreign last version": (lambda root: take_version(root, 3), "belongs to another root"),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_bad_delta_is_an_error_until_the_next_full_copy(behind, harm):
    root, subscriber, out = behind
    HARMS[harm][0](root)
    for each in (subscriber, at.Subscriber(root)):
        with pytest.raises(at.FormatError, match=HARMS[harm][1]) as caught:
            catch_up(each, out)
        assert "verify=False" not in str(caught.value)
    assert_weights([subscriber.version, out], [1, weights_at(1)])
    with at.Publisher(root) as publisher:
        publish(publisher, weights_at(4))
    assert_weights(catch_up(subscriber, out), weights_at(4))


def test_a_full_copy_leads_around_a_bad_delta(tmp_path, caplog):
    with at.Publisher(tmp_path, full_every=2) as publisher, at.Subscriber(tmp_path) as subscriber:
        publish(publisher, weights_at(1))
        out = catch_up(subscriber)
        for step in (2, 3, 4):
            publish(publisher, weights_at(step))
        flip(the(tmp_path, "delta-00000002-*"))
        assert_weights(catch_up(subscriber, out), weights_at(4))
    assert "delta-00000002" in caplog.text


@pytest.mark.parametrize(
    "harm",
    [
        lambda root: flip(the(root, "full-*/*.safetensors")),
        lambda root: the(root, "full-*/*.safetensors").unlink(),
        lambda root: shutil.rmtree(the(root, "full-*")),
        lambda root: swap_in(root, "full-*/*.safetensors"),
    ],
)
def test_a_bad_full_copy_is_an_error(behind, harm):
    root, subscriber, out = behind
    harm(root)
    with pytest.raises(at.FormatError, match="full-00000001"):
        fetch(at.Subscriber(root))
    assert_weights(catch_up(subscriber, out), weights_at(3))  # which does not need it


def test_a_newer_format_is_refused_by_name(behind):
    root, subscriber, _ = behind
    file = the(root, "version-*3.json")
    fields = json.loads(file.read_text()) | {"version": 2, "digest": manifest.SEAL.blank}
    file.write_bytes(manifest.SEAL.fill(json.dumps(fields, separators=(",", ":")).encode()))
    with pytest.raises(at.FormatError, match=r"format version 2.*upgrade"):
        fetch(subscriber)


def test_a_root_that_was_replaced(behind):
    root, subscriber, out = behind
    shutil.rmtree(root)
    (root.parent / "other").rename(root)
    assert_weights(catch_up(subscriber, out), weights_at(3, seed=1))
    shutil.rmtree(root)
    with at.Publisher(root) as publisher:
        publish(publisher, weights_at(0, seed=2))
    with pytest.raises(at.FormatError, match="root has been replaced"):
        fetch(subscriber)
    assert_weights(catch_up(subscriber, out), weights_at(0, seed=2))


@pytest.mark.parametrize("claim", ["its size", "no size", "too little"])
def test_decompression_is_bounded_by_the_index(claim):
    frame = bytearray(zstandard.ZstdCompressor(write_content_size=claim != "no size").compress(bytes(50 << 20)))
    if claim == "too little":
        field = frame.index((50 << 20).to_bytes(4, "little"))
        frame[field : field + 4] = (60).to_bytes(4, "little")
    tracemalloc.start()
    try:
        with pytest.raises(at.FormatError, match="cannot be decompressed"):
            delta.decode(np.frombuffer(frame, "u1"), 10, np.dtype("u2"), 100, "the delta")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("moment", ["_chain", "_read_full_copy", "deltas"])
@pytest.mark.parametrize("is_late", [False, True])
def test_retention_under_a_fetch(store, monkeypatch, moment, is_late):
    owner = Download if moment == "deltas" else fetching._Attempt
    subscriber, original = at.Subscriber(store.root, **store.options), getattr(owner, moment)
    with at.Publisher(store.root, full_every=2, keep=1, **store.options) as publisher:
        publish(publisher, weights_at(1))
        out = None if is_late or moment == "_read_full_copy" else catch_up(subscriber)
        publish(publisher, weights_at(2))

        def overtaken(*args):
            monkeypatch.undo()
            publish(publisher, weights_at(3))
            return original(*args)

        monkeypatch.setattr(owner, moment, overtaken)
        assert_weights(catch_up(subscriber, out), weights_at(3))


def test_a_listing_that_misses_both_the_new_version_and_the_retired_ones(tmp_path, monkeypatch):
    with at.Publisher(tmp_path, full_every=2, keep=1) as publisher:
        for step in (1, 2):
            publish(publisher, weights_at(step))
        chain = fetching._Attempt._chain

        async def overtaken(*args):
            found = await chain(*args)
            monkeypatch.undo()
            publish(publisher, weights_at(3))
            return found

        monkeypatch.setattr(Root, "names", lambda _: [manifest.manifest_name(2)])
        monkeypatch.setattr(fetching._Attempt, "_chain", overtaken)
        assert_weights(catch_up(at.Subscriber(tmp_path)), weights_at(3))


@pytest.mark.asyncio
async def test_a_loop_that_has_applied_nothing_notices_a_replaced_root(behind):
    root, subscriber = behind[0], at.Subscriber(behind[0])
    assert (await anext(subscriber)).version == 3
    shutil.rmtree(root)
    async with at.Publisher(root) as publisher:
        await publisher.publish(weights_at(0))
    with pytest.raises(at.FormatError, match="root has been replaced"):
        await asyncio.wait_for(anext(subscriber), 60)
    assert (await anext(subscriber)).version == 1


def test_the_late_commit_of_a_silent_publisher_is_passed_over(folder, s3, monkeypatch):
    monkeypatch.setattr(lease.Lease, "_keep", lambda _: None)
    first, second = (at.Publisher(folder, storage_options=s3.options) for _ in range(2))
    commit, late = Root.commit, []

    def after_the_late_one(*args):
        while late:
            commit(*late.pop())
        return commit(*args)

    with first, second:
        publish(first, weights_at(1))
        monkeypatch.setattr(Root, "commit", lambda *args: late.append(args) or True)
        publish(first, weights_at(2))
        monkeypatch.setattr(Root, "commit", after_the_late_one)
        assert publish(second, weights_at(3)) == 3
    assert_weights(catch_up(at.Subscriber(folder, storage_options=s3.options)), weights_at(3))


def test_the_wait_for_a_dead_publisher_can_be_cancelled(folder, s3, monkeypatch):
    monkeypatch.setattr(lease, "ANSWER_SECONDS", 3600)
    lock = Root(folder, s3.options).location.child(".publisher.lock")
    lock.write_bytes(b"held 0123456789abcdef 0\n", durable=True)
    with at.Publisher(folder, storage_options=s3.options) as publisher:
        waiting = publisher.publish(weights_at(1))
        eventually(lambda: lock.read_versioned(100)[0].startswith(b"asked"))
        waiting.cancel()
        with pytest.raises(at.TransferCancelled):
            waiting.result(60)


@pytest.mark.parametrize("arrives", ["never", "at once", "during the next"])
def test_a_commit_whose_reply_is_lost(folder, proxy, arrives):
    lost = []

    def meddle(request):
        if request.method == "PUT" and request.target.endswith("version-00000002.json"):
            if not lost:
                lost.append(request)
                if arrives == "at once":
                    proxy.answer(request)
            if request.body == lost[0].body:
                return Reply(403)
            if arrives == "during the next":
                proxy.answer(lost[0])

    proxy.meddle = meddle
    subscriber = at.Subscriber(folder, storage_options=proxy.options)
    with at.Publisher(folder, storage_options=proxy.options) as publisher:
        publish(publisher, weights_at(1))
        out = catch_up(subscriber)
        with pytest.raises(PermissionError):
            publish(publisher, weights_at(2))
        assert publish(publisher, weights_at(3)) == (2 if arrives == "never" else 3)
    assert_weights(catch_up(subscriber, out), weights_at(3))
