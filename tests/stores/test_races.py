"""A rival saves before each request of a save or a load. Its name for the bucket is another, so nothing orders them."""

import threading
from contextlib import suppress
from itertools import count

import numpy as np
import pytest

import asynctensor as at
from asynctensor._stores import lease
from tests.stores.servers import Reply, other_name

LOST = (FileExistsError, BlockingIOError, FileNotFoundError)  # the last if the rival has removed its files


def state(version):
    return {name: np.full(20_000, version) for name in "ab"}  # more than a file's first request brings


def version_of(tree):
    (version,) = {int(value) for each in tree.values() for value in np.unique(each)}
    return version


class Shards:
    def __init__(self, url, options):
        self.url, self.options = url, options

    def write(self, version):
        at.save(state(version), self.url, shard_bytes=1, storage_options=self.options).result(60)

    def read(self):
        return version_of(at.load(self.url, storage_options=self.options).result(60))


class Steps(Shards):
    def write(self, version):
        with at.Checkpointer(self.url, keep=1, storage_options=self.options) as checkpoints:
            checkpoints.save(min(version, 1), state(version)).result(60).result(60)

    def read(self):
        return version_of(at.Checkpointer(self.url, storage_options=self.options).restore().result(60)[1])


class Distributed(Shards):
    def write(self, version):
        torch, dcp, ours = self.modules()
        tree = {name: torch.from_numpy(each) for name, each in state(version).items()}
        try:
            dcp.save(tree, storage_writer=ours.Writer(self.url, storage_options=self.options), no_dist=True)
        except dcp.CheckpointException as error:
            raise error.failures[0][0] from None

    def read(self):
        torch, dcp, ours = self.modules()
        tree = {name: torch.from_numpy(each) for name, each in state(-1).items()}
        dcp.load(tree, storage_reader=ours.Reader(self.url, storage_options=self.options), no_dist=True)
        return version_of(tree)

    @staticmethod
    def modules():
        modules = "torch", "torch.distributed.checkpoint", "asynctensor.integrations.dcp"
        return map(pytest.importorskip, modules)


def before_request(position, action):
    """Later requests wait until it is done."""
    numbers, lock = count(), threading.Lock()

    def meddle(request):
        with lock:
            if next(numbers) == position:
                action()

    return meddle


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("kind", "ours"), [(Shards, "first"), *((kind, ours) for kind in (Shards, Steps, Distributed) for ours in "wr")]
)
def test_a_rival_saves_before_each_request(s3, proxy, folder, kind, ours, monkeypatch):
    monkeypatch.setattr(lease, "ANSWER_SECONDS", 0.5)  # our writer is held up, and so cannot answer the rival
    for position in count():
        mine, rival = kind(f"{folder}/{position}", proxy.options), kind(other_name(f"{folder}/{position}"), s3.options)
        saved = []
        if ours != "first":
            rival.write(0)
        proxy.meddle = before_request(position, lambda rival=rival, saved=saved: saved.append(rival.write(2) or 2))
        if ours == "r":
            assert mine.read() in (0, 2), position
        else:
            with suppress(LOST):
                saved.append(mine.write(1) or 1)
            assert rival.read() in saved, position
        if 2 not in saved:
            break
    assert position > 2


def test_two_first_saves_never_share_a_name(s3, proxy, folder):
    rival = Shards(other_name(folder), s3.options)
    meddle = before_request(0, lambda: rival.write(2))
    proxy.meddle = lambda request: "-of-" in request.target and meddle(request)
    with pytest.raises(FileExistsError, match="Another save"):
        Shards(folder, proxy.options).write(1)
    assert rival.read() == 2
    assert len(s3.keys_under(folder)) == 3


def test_an_index_whose_reply_is_lost_counts_as_written(proxy, folder):
    def lose_reply(request):
        if request.method == "PUT" and "index" in request.target and proxy.answer(request).status == 200:
            raise ConnectionError

    proxy.meddle, shards = lose_reply, Shards(folder, proxy.options)
    for version in (1, 2):
        shards.write(version)
        assert shards.read() == version


def test_an_index_that_arrives_after_its_save_has_failed_finds_its_shards(proxy, folder):
    def is_commit(request):
        return request.method == "PUT" and "index" in request.target

    shards = Shards(folder, proxy.options)
    shards.write(1)
    proxy.meddle = lambda request: is_commit(request) and Reply(504)
    with pytest.raises(OSError, match="504"):
        shards.write(2)
    assert proxy.answer(next(filter(is_commit, reversed(proxy.requests)))).status in (200, 201)
    assert shards.read() == 2


@pytest.mark.parametrize("kind", [Shards, Steps])
def test_a_store_without_conditional_writes(proxy, folder, kind):
    def is_conditional(request):
        return request.method == "PUT" and not {"if-match", "if-none-match"}.isdisjoint(request.headers)

    proxy.meddle, layout = lambda request: is_conditional(request) and Reply(501), kind(folder, proxy.options)
    for version in (1, 2):
        layout.write(version)
        assert layout.read() == version
