"""What both Checkpointers promise beyond `contract.py`."""

import math
import os
import time

import numpy as np
import pytest

import asynctensor as at
from asynctensor._formats.checkpoint import dcp_metadata, manifest
from asynctensor._stores import lease
from asynctensor._stores.local.path import LocalPath
from tests.training.helpers import no_space
from tests.writers import adapters
from tests.writers.adapters import state_of, version_of
from tests.writers.contract import Contract, only_on

BY_LOSS = {"keep": 1, "keep_best": 1, "best_by": ("loss", "min")}


def commit_file(store, step):
    (name,) = [name for name in store.files() if f"{step:08d}/" in name and ("manifest" in name or "metadata" in name)]
    return name


def data_file(store, step):
    return store.data_files(f"step-{step:08d}/")[0]


def flip(store, name, position):
    data = bytearray(store.get(name))
    data[position] ^= 1
    store.put(name, bytes(data))


DAMAGE = {
    "a missing file": lambda store, step: store.remove(data_file(store, step)),
    "a file cut short": lambda store, step: store.put(name := data_file(store, step), store.get(name)[:-1]),
    "a changed commit": lambda store, step: flip(store, commit_file(store, step), 150),
}


class KeepsSteps(Contract):
    def open(self, store, **options):
        return self.job(store).make(**options)

    def commit(self, checkpointer, step, loss=None, state=None):
        state = self.writer(None).as_state(state or state_of(step))
        checkpointer.save(step, state, metrics=None if loss is None else {"loss": loss}).result(60).result(60)

    def restore(self, checkpointer, step=None, **options):
        step, state = self.writer(None).restore(checkpointer, step, **options)
        assert version_of(state) == step
        return step

    def test_the_latest_is_the_one_committed_last_across_runs(self, store):
        for step in (10, 200, 30, 10):
            self.saved(store, step, keep=None)
        with self.open(store) as checkpointer:
            assert (checkpointer.steps(), self.restore(checkpointer)) == ([200, 30, 10], 10)
        assert len(store.data_files()) == 3

    @only_on("folder")
    def test_the_order_survives_a_clock_that_goes_back(self, store, monkeypatch):
        self.saved(store, 5, keep=2)
        monkeypatch.setattr(time, "time_ns", lambda: 10**15)
        self.saved(store, 4, 3, keep=2)
        assert self.job(store).kept() == [4, 3]

    @pytest.mark.parametrize("is_open", [False, True])
    def test_a_step_that_is_copied_in_takes_its_true_place(self, store, is_open):
        archive = store.beside("archive")
        self.saved(archive, 7, keep=None)
        with self.open(store, keep=3) as checkpointer:
            for step in (100, 200):
                self.commit(checkpointer, step)
            if not is_open:
                checkpointer.__exit__(None, None, None)
            self.saved(archive, 2000, keep=None)
            for name in archive.files():
                store.put(name, archive.get(name))
            assert (checkpointer.steps(), self.restore(checkpointer)) == ([7, 100, 200, 2000], 2000)
            self.commit(checkpointer, 2100)
            assert checkpointer.steps() == [200, 2000, 2100]

    def test_a_job_that_was_held_up_before_its_first_save_does_not_supersede_its_twin(self, store):
        self.saved(store, 100)
        with self.open(store, keep=1) as held_up:
            assert self.restore(held_up) == 100
            self.saved(store, 500)
            with pytest.raises(BlockingIOError, match=r"committed step 500 since.*restore first"):
                self.commit(held_up, 101)
            assert self.restore(held_up) == 500
            self.commit(held_up, 101)  # a rollback, now that it knows

    @only_on("s3")
    def test_a_restarted_run_does_not_wait_for_the_dead_one(self, store, monkeypatch):
        monkeypatch.setattr(lease, "ANSWER_SECONDS", 3600)
        self.saved(store, 1)
        store.put(".checkpointer.lock", b"held 0123456789abcdef 0\n")
        self.saved(store, 2)
        assert store.get(".checkpointer.lock").startswith(b"free")

    @only_on("s3")
    @pytest.mark.parametrize("step", [1, 2], ids=["again", "next"])
    def test_a_twin_takes_over_just_before_the_commit_arrives(self, store, step):
        def take_over(request):
            if request.method == "PUT" and ("manifest" in request.target or "metadata" in request.target):
                store.proxy.meddle = lambda _: None
                self.commit(twin, 9)

        with self.open(store) as old, self.open(store.directly()) as twin:
            self.commit(old, 1)
            store.proxy.meddle = take_over
            with pytest.raises(BlockingIOError):
                self.commit(old, step)
            assert [self.restore(twin, each) for each in twin.steps()] == [1, 9]

    def test_retention_and_metrics_survive_restarts(self, store):
        for step, loss in [(1, 3.0), (2, 1.0), (3, math.nan), (4, 2.0), (9, None), (5, 4.0)]:
            with self.open(store, keep_every=4, **BY_LOSS) as checkpointer:
                self.commit(checkpointer, step, loss)
        with checkpointer:
            assert (checkpointer.steps(), checkpointer.metrics(4)) == ([2, 4, 5], {"loss": 2.0})
            assert checkpointer.best_step() == self.restore(checkpointer, "best") == 2
            checkpointer.delete(2).result(60)
            assert self.restore(checkpointer, "best") == 4
        assert {name.partition("/")[0] for name in store.files()} == {"step-00000004", "step-00000005"}

    @pytest.mark.parametrize("damage", DAMAGE)
    def test_a_step_that_is_damaged_during_the_run_does_not_push_out_the_best(self, store, damage):
        with self.open(store, **BY_LOSS | {"keep": 2}) as checkpointer:
            self.commit(checkpointer, 1, 0.5)
            self.commit(checkpointer, 2, 0.4)
            DAMAGE[damage](store, 2)
            for step in (3, 4, 5):
                self.commit(checkpointer, step, 0.9)
            assert (checkpointer.steps(), self.restore(checkpointer, "best")) == ([1, 4, 5], 1)

    @only_on("folder")
    @pytest.mark.parametrize("call", ["open", "list_states"])
    def test_a_passing_fault_does_not_cost_the_best_step(self, store, monkeypatch, call):
        with self.open(store, **BY_LOSS) as checkpointer:
            for step in (1, 2):
                self.commit(checkpointer, step, step)
        real, faults = getattr(LocalPath, call), [True]
        monkeypatch.setattr(
            LocalPath, call, lambda path: (no_space if "00001" in path.path and faults and faults.pop() else real)(path)
        )
        with checkpointer:
            self.commit(checkpointer, 3, 3)
            self.commit(checkpointer, 4, 4)
        assert (faults, checkpointer.steps()) == ([], [1, 4])

    @only_on("folder")
    def test_changed_metrics_are_damage(self, store):
        with self.open(store) as checkpointer:
            self.commit(checkpointer, 1, 0.125)
        (name,) = [name for name in store.files() if name.endswith(".json") and b"0.125" in store.get(name)]
        store.put(name, store.get(name).replace(b"0.125", b"0.025"))
        with pytest.raises(at.FormatError, match="damaged"):
            checkpointer.metrics(1)

    @only_on("folder")
    def test_metrics_that_lack_the_one_to_rank_by_are_refused(self, store):
        with self.open(store, **BY_LOSS) as checkpointer, pytest.raises(ValueError, match=r"'loss'.*'val/loss'"):
            checkpointer.save(1, {}, metrics={"val/loss": 1})

    def test_a_missing_step_is_no_checkpoint(self, store):
        with self.open(store, **BY_LOSS) as checkpointer:
            for step in (None, "best", 1):
                with pytest.raises(at.NoCheckpoint, match="No checkpoint"):
                    self.restore(checkpointer, step)
            self.commit(checkpointer, 1)
            for call in (self.restore, type(checkpointer).metrics, lambda *_: checkpointer.delete(2).result(60)):
                with pytest.raises(at.NoCheckpoint, match="No step 2"):
                    call(checkpointer, 2)
            with pytest.raises(at.NoCheckpoint, match="No step has the metric 'loss'"):
                self.restore(checkpointer, "best")
            with pytest.raises(TypeError, match="'best', not 'latest'"):
                self.restore(checkpointer, "latest")
        with pytest.raises(ValueError, match="without best_by"):
            self.restore(self.open(store), "best")

    @pytest.mark.parametrize("wanted", [None, "best"])
    def test_a_damaged_step_is_an_error_unless_there_is_a_fallback(self, store, wanted):
        with self.open(store, best_by=("loss", "max")) as checkpointer:
            for step in (1, 2):
                self.commit(checkpointer, step, step)
        flip(store, data_file(store, 2), -1)
        with self.open(store, best_by=("loss", "max")) as checkpointer, pytest.raises(at.ChecksumError):
            self.restore(checkpointer, wanted)
        with self.open(store, best_by=("loss", "max")) as checkpointer:
            with pytest.warns(RuntimeWarning, match="step 2 .* is damaged, so step 1"):
                assert self.restore(checkpointer, wanted, fallback=True) == 1
            store.remove(data_file(store, 1))
            with pytest.raises(at.FormatError):  # which no program takes as leave to start afresh
                self.restore(checkpointer, wanted, fallback=True)

    @only_on("folder")
    def test_a_step_of_a_newer_release_is_not_passed_over(self, store, monkeypatch):
        self.saved(store, 1)
        with monkeypatch.context() as patch:
            patch.setattr(manifest, "VERSION", 2)
            patch.setattr(dcp_metadata, "VERSION", 3)
            self.saved(store, 2, keep=None)
        with pytest.raises(at.NewerFormat, match="upgrade"):
            self.restore(self.open(store), fallback=True)

    def test_the_steps_of_the_other_checkpointer_are_restored_and_left_alone(self, store):
        other = adapters.Checkpointer if self.writer is adapters.DcpCheckpointer else adapters.DcpCheckpointer
        theirs = other(store.root, store.options)
        with theirs.make() as checkpointer:
            checkpointer.save(3, theirs.as_state(state_of(3)), metrics={"loss": 1}).result(60)
        with self.open(store, keep=1) as checkpointer:
            assert (checkpointer.steps(), checkpointer.metrics(3)) == ([3], {"loss": 1})
            assert self.restore(checkpointer) == 3
            with pytest.raises(FileExistsError, match="delete that step first"):
                self.commit(checkpointer, 3)
            for step in (4, 5):
                self.commit(checkpointer, step)
            assert (checkpointer.steps(), self.restore(checkpointer)) == ([3, 5], 5)
            with pytest.raises(BlockingIOError):
                theirs.save(2, state_of(2))

    @only_on("folder")
    @pytest.mark.parametrize("target", ["other/step-00000100", "root/step-00000001", "nowhere"])
    def test_what_a_symlink_leads_to_is_neither_replaced_nor_removed(self, store, target):
        self.saved(other := store.beside("other"), 100)
        with self.open(store, keep=1) as checkpointer:
            self.commit(checkpointer, 1)
            checkpointer.path(100).symlink_to(store.path.parent / target)
            with pytest.raises(FileExistsError, match=r"symlink.*root/step-00000100"):
                self.commit(checkpointer, 100)
            for step in (2, 3):
                self.commit(checkpointer, step)
        assert (checkpointer.path(100).is_symlink(), self.latest(other)) == (True, 100)

    @only_on("folder")
    def test_a_step_that_cannot_be_removed_is_logged_once_and_costs_no_save(self, store, monkeypatch, caplog):
        remove = LocalPath.remove
        monkeypatch.setattr(LocalPath, "remove", lambda file: (no_space if "00001/" in file.path else remove)(file))
        self.saved(store, 1, 2, 3)
        assert self.job(store).kept() == [1, 3]
        assert caplog.text.count("old files of step 1 could not be removed") == 1

    @only_on("folder")
    @pytest.mark.parametrize("options", [{"keep": 24}, {"keep": 1, "keep_every": 2}, BY_LOSS | {"keep_best": 24}])
    def test_retention_looks_at_a_few_steps_however_many_it_keeps(self, store, monkeypatch, options):
        listed, listdir = [], os.listdir
        with self.open(store, **options) as checkpointer:
            for step in range(40):
                if step == 34:
                    monkeypatch.setattr(os, "listdir", lambda path: listed.append(path) or listdir(path))
                self.commit(checkpointer, step, step, {"a": np.ones(1)})
        assert len(listed) / 6 <= 20
