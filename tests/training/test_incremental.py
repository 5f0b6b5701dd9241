"""Steps that share the files of unchanged tensors."""

import errno
import os
import shutil

import numpy as np
import pytest

import asynctensor as at
from asynctensor._checkpoint import content_hash
from asynctensor._formats.checkpoint import manifest
from asynctensor._runtime.job import Job
from asynctensor._trees.objects import KEPT, revivers
from tests.support import KIB, MIB, assert_same, noise
from tests.training.helpers import commit, data_files, flip, held_writes, manifest_of, new_bytes, no_space, on, restored


def layers(count=20, nbytes=64 * KIB):
    return {f"layer{index}": noise(nbytes, index) for index in range(count)}


def assert_holds(checkpoints, step, state):
    back = restored(checkpoints, step)[1]
    assert list(back) == list(state)
    for name in state:
        assert_same(back[name], state[name])


def refuse_links(monkeypatch):
    def link(source, target, real=os.link, **options):
        if not options:
            raise OSError(errno.EPERM, "Operation not permitted")
        real(source, target, **options)

    monkeypatch.setattr(os, "link", link)


@pytest.mark.parametrize("snapshot", ["auto", "none"])
def test_frozen_tensors_are_written_once_and_any_step_may_be_deleted(tmp_path, place, snapshot):
    state = layers()
    with at.Checkpointer(tmp_path, incremental=True, snapshot=snapshot) as checkpoints:
        commit(checkpoints, 0, on(place, state))
        first = new_bytes(checkpoints.path(0))
        for step in (1, 2, 3):
            state["layer7"][-1] += 1
            commit(checkpoints, step, on(place, state))
            assert 64 * KIB < new_bytes(checkpoints.path(step)) <= first / 10
    for step in (0, 2, 1):
        shutil.rmtree(checkpoints.path(step))
    assert_holds(checkpoints, 3, state)


def test_a_new_run_shares_the_last_run_s_files(tmp_path):
    state = layers()
    for step in range(2):
        with at.Checkpointer(tmp_path, incremental=True) as checkpoints:
            commit(checkpoints, step, state)
    assert data_files(checkpoints.path(1))[0].samefile(*data_files(checkpoints.path(0)))


def test_a_file_less_than_half_live_is_rewritten_apart_from_what_changes(tmp_path):
    state = layers(10)
    with at.Checkpointer(tmp_path, incremental=True) as checkpoints:
        written = []
        for step, changing in enumerate([0, 5, 6, 6]):
            for index in range(changing):
                state[f"layer{index}"] += 1
            commit(checkpoints, step, state)
            written.append(new_bytes(checkpoints.path(step)) // (64 * KIB))
            assert_holds(checkpoints, step, state)
    assert written == [10, 5, 10, 6]


@pytest.mark.parametrize(
    "change",
    [lambda x: x.view(np.int8), lambda x: x.reshape(2, -1), lambda x: x[:-1], lambda x: on("sim:0", x)],
    ids=["dtype", "shape", "length", "place"],
)
def test_the_same_bytes_with_another_meaning_are_a_change(tmp_path, change):
    with at.Checkpointer(tmp_path, incremental=True) as checkpoints:
        commit(checkpoints, 0, noise(KIB))
        commit(checkpoints, 1, changed := change(noise(KIB)))
        back = restored(checkpoints, place="sim:0")[1]
    assert type(back) is type(changed)
    assert_same(back, changed)


def test_hashes_depend_on_neither_chunks_nor_neighbours_nor_strides(tmp_path, monkeypatch):
    monkeypatch.setattr(content_hash, "_BLOCK_BYTES", 8 * KIB)
    arrays = {"small": noise(100), "empty": noise(0), "large": noise(30_000).reshape(100, 300), "tail": noise(8 * KIB)}

    def hashes(root, state):
        with at.Checkpointer(root, incremental=True, snapshot="none") as checkpoints:
            commit(checkpoints, 0, state)
        tensors = manifest.decode(manifest_of(checkpoints.path(0)).read_bytes(), "").tensors
        return {name: tensors[name].hash for name in arrays}

    expected = hashes(tmp_path / "a", arrays)
    at.configure(chunk_bytes=4096, staging_bytes=64 * KIB)
    reordered = {"other": noise(77), **dict(reversed(arrays.items())), "large": np.asfortranarray(arrays["large"])}
    assert hashes(tmp_path / "b", reordered) == expected
    for position in (0, 8 * KIB - 1, 8 * KIB, 29_999):
        arrays["large"].flat[position] ^= 1
        assert hashes(tmp_path / str(position), arrays)["large"] != expected["large"]
        arrays["large"].flat[position] ^= 1


@pytest.mark.parametrize("obstacle", ["no links", "deleted", "cut", "found damaged"])
def test_a_step_is_written_whole_where_it_cannot_share(tmp_path, monkeypatch, obstacle):
    state = layers()
    with at.Checkpointer(tmp_path, incremental=True) as checkpoints:
        commit(checkpoints, 0, state)
        if obstacle == "no links":
            refuse_links(monkeypatch)
        elif obstacle == "deleted":
            shutil.rmtree(checkpoints.path(0))
        elif obstacle == "cut":
            os.truncate(*data_files(checkpoints.path(0)), 5000)
        else:
            flip(*data_files(checkpoints.path(0)))
            with pytest.raises(at.ChecksumError):
                restored(checkpoints)
        commit(checkpoints, 1, state)
    assert [file.stat().st_nlink for file in data_files(checkpoints.path(1))] == [1]
    assert_holds(checkpoints, 1, state)


class Log:
    """A stored object that only grows, and starts a new base after three deltas."""

    _stored_type = "test log"

    def __init__(self, parts=()):
        self.parts = list(parts)
        self.previous = []

    def _stored_state(self, previous):
        parts = [part.copy() for part in self.parts]

        async def work():
            await job.until(previous)
            self.previous.append(before := previous.result())
            kept = before["count"] if before and len(parts) % 4 != 1 else 0
            return {f"part{n}": KEPT if n < kept else part for n, part in enumerate(parts)} | {"count": len(parts)}

        (job := Job("the log's snapshot", kind="test")).start(work)
        return at.Transfer(job)


@pytest.fixture
def log(monkeypatch):
    monkeypatch.setitem(revivers, Log._stored_type, lambda state, *_: Log(list(state.values())[:-1]))
    return Log([noise(2 * MIB)])


def assert_log(checkpoints, log):
    for actual, expected in zip(restored(checkpoints)[1]["log"].parts, log.parts, strict=True):
        assert_same(actual, expected)


def test_an_object_s_deltas_outlive_the_steps_that_wrote_them(tmp_path, log):
    with at.Checkpointer(tmp_path, incremental=True) as checkpoints:
        wrote_base = []
        for step in range(6):
            commit(checkpoints, step, {"log": log, "w": noise(KIB, step)})
            wrote_base.append(new_bytes(checkpoints.path(step)) > MIB)
            if step:
                shutil.rmtree(checkpoints.path(step - 1))
            assert_log(checkpoints, log)
            log.parts.append(noise(KIB, step))
    assert wrote_base == [True, False, False, False, True, False]
    assert log.previous[:2] == [{}, {"part0": KEPT, "count": 1}]
    assert len(data_files(checkpoints.path(5))) == 4  # the links to the first chain are gone


def test_an_object_is_captured_when_save_comes_back(tmp_path, log, monkeypatch):
    with at.Checkpointer(tmp_path) as checkpoints:
        with held_writes(monkeypatch):
            checkpoints.save(0, {"log": log}).result()
            log.parts[0][:] = 0
        assert_log(checkpoints, Log([noise(2 * MIB)]))


@pytest.mark.parametrize("obstacle", ["not incremental", "no links", "deleted", "another object", "another name"])
def test_an_object_gets_no_previous_that_cannot_be_reached(tmp_path, log, monkeypatch, obstacle):
    with at.Checkpointer(tmp_path, incremental=obstacle != "not incremental") as checkpoints:
        commit(checkpoints, 0, {"other" if obstacle == "another name" else "log": log})
        if obstacle == "no links":
            refuse_links(monkeypatch)
        elif obstacle == "deleted":
            shutil.rmtree(checkpoints.path(0))
        elif obstacle == "another object":
            log = Log([noise(KIB, 5)])
        log.parts.append(noise(KIB))
        commit(checkpoints, 1, {"log": log})
        assert log.previous[-1] == {}
        assert_log(checkpoints, log)


def test_previous_is_the_last_state_that_was_committed(tmp_path, log, monkeypatch):
    with at.Checkpointer(tmp_path, incremental=True, keep=1) as checkpoints:
        commit(checkpoints, 0, {"log": log})
        log.parts.append(noise(KIB, 1))
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(os, "pwritev", no_space)
            commit(checkpoints, 1, {"log": log})
        log.parts.append(noise(KIB, 2))
        commit(checkpoints, 0, {"log": log})
        assert log.previous[-1]["count"] == 1
        assert_log(checkpoints, log)


def test_a_map_tensor_is_stored_as_deltas(tmp_path, place):
    table, keys = at.MapTensor("int64", "float32", (32,), place=place), np.arange(20_000)
    table.get(keys).result()
    with at.Checkpointer(tmp_path, incremental=True, keep=2) as checkpoints:
        commit(checkpoints, 0, {"table": table})
        full = new_bytes(checkpoints.path(0))
        for step in (1, 2, 3):
            table.put(keys[step::100], np.full((200, 32), step, np.float32)).result()
            commit(checkpoints, step, {"table": table})
            assert new_bytes(checkpoints.path(step)) < full * 0.03
        back = restored(checkpoints, place=place)[1]["table"]
    assert len(back) == len(table)
    assert_same(back.get(keys).result(), table.get(keys).result())
