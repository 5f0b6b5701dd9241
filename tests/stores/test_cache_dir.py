"""`cache_dir` for buckets and web servers."""

import io
import os
import shutil
import subprocess
import sys
import threading
import time
from email.utils import formatdate
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

import asynctensor as at
from tests.stores.servers import Reply, WebServer
from tests.support import MIB, ROOT, assert_same, eventually, noise

LOADER = """
import sys, asynctensor as at
print(at.load(sys.argv[1], mmap=True, storage_options={"cache_dir": sys.argv[2]}).result()["w"].sum())
"""
W = noise(9 * MIB)
OTHER = np.concatenate([W[:-1], ~W[-1:]])  # only its end tells it from W


@pytest.fixture
def load(tmp_path):
    def load(url, options=(), **keywords):
        return at.load(url, storage_options=dict(options, cache_dir=tmp_path / "cache"), **keywords).result(60)

    return load


def cached_files(tmp_path):
    return [each for each in (tmp_path / "cache").rglob("*") if each.is_file()]


def downloads(server):
    """How many times the last byte of a large file was asked for."""
    return sum(each.is_for_data and each.range[1] > W.nbytes for each in server.requests)


def start_loader(url, tmp_path):
    command = [sys.executable, "-c", LOADER, url, tmp_path / "cache"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT)


def test_processes_share_one_download_even_if_the_first_is_killed(web, tmp_path, load):
    web.put(url := f"{web.url}/model.safetensors", at.dumps({"w": W}, checksum=True))
    gate = threading.Event()
    web.meddle = lambda request: request.is_for_data and not gate.wait(60)
    with start_loader(url, tmp_path) as first:
        eventually(lambda: downloads(web) == 1, 60)
        asked = len(web.requests)
        others = [start_loader(url, tmp_path) for _ in range(2)]
        eventually(lambda: sum(not each.is_for_data for each in web.requests[asked:]) >= 2, 60)
        first.kill()
    gate.set()
    assert [int(each.communicate(timeout=60)[0]) for each in others] == [W.sum()] * 2
    assert_same(load(url)["w"], W)
    assert (downloads(web), len(cached_files(tmp_path))) == (2, 1)


def test_shards_in_a_bucket_and_a_new_version(s3, folder, tmp_path, load):
    tree = {"a": noise(MIB), "b": noise(MIB, 1), "step": 1}
    options = s3.options | {"cache_dir": tmp_path / "cache"}
    at.save(tree, folder, shard_bytes=MIB, storage_options=options).result(60)
    assert_same(load(folder, s3.options, mmap=True)["b"], tree["b"])

    s3.put(url := f"{folder}/one.safetensors", safetensors.numpy.save({"w": W}))
    old = load(url, s3.options, mmap=True)
    before = cached_files(tmp_path)
    s3.put(url, safetensors.numpy.save({"w": OTHER}))
    assert_same(load(url, s3.options, mmap=True)["w"], OTHER)
    assert_same(old["w"], W)
    assert len(cached_files(tmp_path)) == len(before)


def test_the_copies_unused_for_longest_make_way(web, tmp_path, load, monkeypatch):
    def small_disk(path):  # four fifths of it hold three copies
        return SimpleNamespace(
            total=4 * MIB, free=4 * MIB - sum(each.stat().st_size for each in cached_files(tmp_path))
        )

    def kept_after(name):
        for each in (tmp_path / "cache").glob("*"):  # as the clock of files is coarse
            os.utime(each, (0, each.stat().st_mtime - 10))
        assert load(f"{web.url}/{name}")["name"] == name
        return "".join(sorted(at.load(each).result()["name"] for each in cached_files(tmp_path)))

    monkeypatch.setattr(shutil, "disk_usage", small_disk)
    for name in "abcdef":
        web.put(f"/{name}", at.dumps({"name": name, "w": noise(MIB)}))
    assert list(map(kept_after, "abcad")) == ["a", "ab", "abc", "abc", "acd"]
    with at.open(f"{web.url}/c", storage_options={"cache_dir": tmp_path / "cache"}):
        assert list(map(kept_after, "bef")) == ["bcd", "bce", "cef"]
    assert len(os.listdir(tmp_path / "cache")) == 3


def test_a_full_disk_evicts_nothing_of_other_programs(web, tmp_path, load, monkeypatch):
    theirs = tmp_path / "cache" / ("a" * 32) / ("b" * 32)  # as named by UUIDs or MD5
    theirs.parent.mkdir(parents=True)
    theirs.write_text("precious")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=MIB, free=0))
    web.put("/x", at.dumps(noise(10)))
    load(f"{web.url}/x")
    assert theirs.read_text() == "precious"


def test_the_server_still_decides_who_may_read(web, load):
    web.put(url := f"{web.url}/model", at.dumps({"w": W}))
    load(url)
    web.meddle = lambda request: Reply(403)
    with pytest.raises(PermissionError):
        load(url)


def test_a_signature_does_not_name_the_file_but_another_query_does(web, tmp_path, load):
    web.put(url := f"{web.url}/model", at.dumps({"w": W}))
    for query, count in [("id=1&X-Amz-Signature=secret1", 1), ("id=1&X-Amz-Signature=secret2", 1), ("id=2", 2)]:
        assert_same(load(f"{url}?{query}")["w"], W)
        assert downloads(web) == count
    assert "secret" not in str(cached_files(tmp_path))


@pytest.mark.parametrize("kind", ["safetensors", "npz"])
def test_a_damaged_download_is_not_kept(web, tmp_path, load, kind):
    np.savez(file := io.BytesIO(), w=W)
    web.put(url := f"{web.url}/model", file.getvalue() if kind == "npz" else at.dumps({"w": W}, checksum=True))

    def damage(request):
        reply = web.answer(request)
        if request.range and request.range[0] == 4 * MIB:
            reply.body = bytes([reply.body[0] ^ 1]) + reply.body[1:]
        return reply

    web.meddle = damage
    with pytest.raises(at.ChecksumError):
        load(url)
    assert cached_files(tmp_path) == []
    web.meddle = lambda request: None
    assert_same(load(url)["w"], W)


@pytest.mark.parametrize("damage", ["emptied", "cut", "header", "data"])
def test_a_copy_that_is_damaged_later_is_replaced(web, tmp_path, load, damage):
    web.put(url := f"{web.url}/model", message := at.dumps({"w": W}, checksum=True))
    load(url)
    (file,) = cached_files(tmp_path)
    damaged = {
        "emptied": b"",
        "cut": message[:MIB],
        "header": message.replace(b'"w"', b'"v"', 1),
        "data": message[:-1] + OTHER[-1:].tobytes(),
    }
    file.write_bytes(damaged[damage])
    if damage == "data":
        with pytest.raises(at.ChecksumError, match="cache_dir"):
            load(url)
    assert_same(load(url)["w"], W)
    assert (downloads(web), file.read_bytes() == message) == (2, True)


def test_a_file_that_is_replaced_during_the_download_is_not_kept(web, tmp_path, load):
    web.put(url := f"{web.url}/model", at.dumps({"w": W}))
    other = at.dumps({"w": OTHER})
    web.meddle = lambda request: request.is_for_data and web.put(url, other)
    assert_same(load(url)["w"], OTHER)
    assert [each.read_bytes() == other for each in cached_files(tmp_path)] == [True]


@pytest.mark.parametrize("date", ["none", "recent", "old"])
def test_without_a_tag_only_an_old_date_is_trusted(web, tmp_path, load, date):
    stamp = {"none": None, "recent": formatdate(time.time() + 600, usegmt=True), "old": formatdate(1e9, usegmt=True)}

    def without_tag(request):
        reply = web.answer(request)
        reply.headers |= {"etag": None, "last-modified": stamp[date]}
        return reply

    web.meddle = without_tag
    for array in (W, W if date == "old" else OTHER):
        web.put(url := f"{web.url}/model", safetensors.numpy.save({"w": array}))
        assert_same(load(url, mmap=True)["w"], array)
    assert (downloads(web), len(cached_files(tmp_path))) == (1 if date == "old" else 2, 1)


def test_a_server_without_ranges(tmp_path, load):
    with WebServer(ranges=False) as web:
        web.put(url := f"{web.url}/model", at.dumps({"w": W}, checksum=True))
        assert_same(load(url, mmap=True)["w"], W)
        (file,) = cached_files(tmp_path)
        written = os.stat(file)
        assert_same(load(url, mmap=True)["w"], W)
    assert os.path.samestat(os.stat(file), written)


def test_a_wrong_cache_dir_is_named(web, tmp_path):
    web.put(url := f"{web.url}/model", at.dumps({"w": noise(3)}))
    (tmp_path / "file").touch()
    for wrong, error, message in [
        (True, TypeError, "cache_dir"),
        ("s3://bucket/cache", ValueError, "cache_dir"),
        (tmp_path / "file", OSError, str(tmp_path / "file")),
    ]:
        with pytest.raises(error, match=message):
            at.load(url, storage_options={"cache_dir": wrong}).result(60)
