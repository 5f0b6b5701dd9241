"""Where stores that speak S3 differ from moto, with the default retries."""

import numpy as np
import pytest
import safetensors.numpy

import asynctensor as at
from asynctensor._stores.remote import sink
from tests.stores.servers import WEED, Reply, options_for
from tests.support import MIB, assert_same, noise


@pytest.fixture
def options(proxy):
    return options_for(proxy.server_port)


def save_steps(root, options, steps=(1, 2, 3)):
    with at.Checkpointer(root, keep=1, storage_options=options) as checkpoints:
        for step in steps:
            checkpoints.save(step, {"w": np.full(4, step)}).result(60).result(60)


def latest(root, options):
    step, state = at.Checkpointer(root, storage_options=options).restore().result(60)
    assert state["w"].tolist() == [step] * 4
    return step


def conditional_writes(proxy):
    return [each for each in proxy.requests if each.method == "PUT" and {"if-match", "if-none-match"} & {*each.headers}]


def test_a_store_that_wants_bare_tags(proxy, folder, options):
    def ceph(request):
        return request.method == "PUT" and request.headers.get("if-match", "").startswith('"') and Reply(412)

    proxy.meddle = ceph
    save_steps(folder, options, (1, 2))
    save_steps(folder, options, (3,))
    assert latest(folder, options) == 3
    assert sum(bool(ceph(each)) for each in proxy.requests) == 1


@pytest.mark.parametrize("refusal", [Reply(501), Reply(400, b"<Error><Code>NotImplemented</Code></Error>")])
def test_a_store_without_conditions_is_asked_once_for_each(proxy, folder, options, refusal):
    proxy.meddle = lambda request: request in conditional_writes(proxy) and refusal
    save_steps(folder, options, (1, 2))
    save_steps(folder, options, (3,))
    assert latest(folder, options) == 3
    assert len(conditional_writes(proxy)) == 2


def test_a_store_without_bulk_deletes(s3, proxy, folder, options):
    proxy.meddle = lambda request: request.method == "POST" and Reply(405)
    save_steps(folder, options)
    assert {key.partition("/")[0] for key in s3.keys_under(folder)} == {".checkpointer.lock", "step-00000003"}


def test_a_store_with_weak_tags(s3, proxy, folder, options):
    def weaken(request):
        if "if-match" in request.headers:
            return Reply(412)
        reply = proxy.answer(request)
        return Reply(reply.status, reply.body, reply.headers | {"etag": "W/" + reply.headers["etag"]})

    at.save(noise(MIB), f"{folder}/x", storage_options=s3.options).result(60)
    proxy.meddle = weaken
    assert_same(at.load(f"{folder}/x", storage_options=options).result(60), noise(MIB))


@pytest.mark.parametrize("fault", ["idle", "cut"])
def test_each_kind_of_request_is_repeated_after_a_passing_fault(s3, proxy, folder, options, fault):
    failed = set()

    def fail_once(request):
        kind = request.method, "list-type" in request.target, "if-match" in request.headers, "lock" in request.target
        if kind in failed:
            return None
        if fault == "idle":
            reply = Reply(400, b"<Error><Code>RequestTimeout</Code></Error>")
        else:
            reply = proxy.answer(request)
            reply.cut_at = len(reply.body) // 2
        if reply.body:
            failed.add(kind)
        return reply

    proxy.meddle = fail_once
    save_steps(folder, options, (1,))
    save_steps(folder, options, (2,))
    assert latest(folder, options) == 2
    assert not any(key.startswith("step-00000001") for key in s3.keys_under(folder))
    assert len(failed) >= 3


def idle_once(proxy, name, part=1):
    faults = [Reply(400, b"<Error><Code>RequestTimeout</Code></Error>")]
    proxy.meddle = lambda request: request.part_number == part and name in request.target and faults and faults.pop()
    return faults


def test_an_upload_starts_again_after_an_idle_part(s3, proxy, folder, options):
    faults = idle_once(proxy, "/x")
    at.save(noise(9 * MIB), f"{folder}/x", storage_options=options).result(60)
    assert_same(at.load(f"{folder}/x", storage_options=s3.options).result(60), noise(9 * MIB))
    assert not faults
    assert s3.open_uploads(folder) == []


def test_a_large_shard_is_read_again_for_that(s3, proxy, folder, options, monkeypatch):
    monkeypatch.setattr(sink, "_MOST_KEPT_BYTES", 0)
    monkeypatch.setattr(sink, "_MOST_AT_ONCE", 2)
    faults, tree = idle_once(proxy, "00002-of"), {"small": noise(9), "large": noise(48 * MIB)}
    at.save(tree, folder, shard_bytes=MIB, storage_options=options).result(60)
    for name, array in at.load(folder, storage_options=s3.options).result(60).items():
        assert_same(array, tree[name])
    assert not faults
    assert s3.open_uploads(folder) == []


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("writer", ["Checkpointer", "copy", "Publisher", "dcp"])
def test_a_background_writer_starts_again_even_after_its_last_part(
    s3, proxy, folder, options, monkeypatch, tmp_path, writer
):
    monkeypatch.setattr(sink, "_MOST_KEPT_BYTES", 0)
    faults, tree = idle_once(proxy, ".safetensors", part=2), {"w": noise(9 * MIB)}
    if writer == "Publisher":
        with at.Publisher(folder, storage_options=options) as publisher:
            publisher.publish(tree).result(60).result(60)
    elif writer == "dcp":
        torch, dcp = map(pytest.importorskip, ["torch", "torch.distributed.checkpoint"])
        from asynctensor.integrations.dcp import Writer

        dcp.save({"w": torch.from_numpy(tree["w"])}, storage_writer=Writer(folder, storage_options=options))
    else:
        with at.Checkpointer(folder, storage_options=options) as remote, at.Checkpointer(tmp_path) as local:
            (local if writer == "copy" else remote).save(1, tree).result(60).result(60)
            if writer == "copy":
                local.copy(1, remote).result(60)
    (key,) = [key for key in s3.keys_under(folder) if key.endswith(".safetensors")]
    (stored,) = safetensors.numpy.load(s3.get(f"{folder}/{key}")).values()
    assert_same(stored, tree["w"])
    assert not faults
    assert s3.open_uploads(folder) == []


def test_a_source_that_was_released_is_not_read_again(s3, proxy, folder, options, monkeypatch):
    monkeypatch.setattr(sink, "_MOST_KEPT_BYTES", 0)
    idle_once(proxy, "/x", part=2)
    with pytest.raises(TimeoutError, match="RequestTimeout"):
        at.save(noise(9 * MIB), f"{folder}/x", storage_options=options).result(60)
    assert s3.keys_under(folder) == []


@pytest.mark.skipif(bool(WEED), reason="SeaweedFS tidies such keys")
class TestOddKeys:
    @pytest.mark.parametrize("name", ["run", "run#1 ü"])
    def test_they_do_not_break_a_root(self, s3, folder, name):
        folder = f"{folder}/{name}"
        save_steps(folder, s3.options, (1,))
        s3.put(f"{folder}//log.txt", b"theirs")
        s3.put(f"{folder}/logs/0.txt", b"theirs")
        assert latest(folder, s3.options) == 1
        save_steps(folder, s3.options, (2,))
        assert at.Checkpointer(folder, storage_options=s3.options).steps() == [2]
        assert s3.get(f"{folder}//log.txt") == b"theirs"

    def test_one_that_hides_other_keys_is_named(self, s3, folder):
        save_steps(folder, s3.options, (1,))
        s3.put(f"{folder}/tab\there", b"theirs")
        with pytest.raises(OSError, match=r"tab\\there.*rename it"):
            latest(folder, s3.options)
