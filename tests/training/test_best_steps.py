import math

import numpy as np
import pytest

import asynctensor as at
from tests.training.helpers import data_files, flip

BY_LOSS = {"keep": 1, "keep_best": 2, "best_by": ("loss", "min")}


def run(root, losses, start=0, **options):
    with at.Checkpointer(root, **options) as ckpt:
        for step, loss in enumerate(losses, start):
            metrics = None if loss is None else {"loss": loss}
            ckpt.save(step, {"w": np.full(3, step, "f4"), "same": np.ones(2)}, metrics=metrics).result()
    return ckpt


@pytest.mark.parametrize("incremental", [False, True])
def test_the_best_steps_stay_over_restarts(tmp_path, incremental):
    run(tmp_path, [None, 3, 1, math.nan, 2, 9], incremental=incremental, **BY_LOSS)
    ckpt = run(tmp_path, [2, 8], start=6, incremental=incremental, **BY_LOSS)
    assert (ckpt.steps(), ckpt.best_step(), ckpt.metrics(4)) == ([2, 4, 7], 2, {"loss": 2.0})
    assert ckpt.restore(ckpt.best_step()).result()[1]["w"][0] == 2


def test_best_and_periodic_and_last_steps_all_stay(tmp_path):
    ckpt = run(tmp_path, [1, 7, 7, 2, 3, 4], keep=1, keep_every=4, keep_best=1, best_by=("loss", "max"))
    assert ckpt.steps() == [0, 1, 4, 5]


def test_metrics_come_back_and_a_step_may_have_none(tmp_path):
    ckpt = run(tmp_path, [None, math.nan], best_by=("loss", "min"))
    assert (ckpt.best_step(), ckpt.metrics(0)) == (None, {})
    assert math.isnan(ckpt.metrics(1)["loss"])
    ckpt = run(tmp_path, [np.array([0.5], "f4"), -math.inf], best_by=("loss", "min"))
    assert (ckpt.best_step(), ckpt.metrics(0), ckpt.metrics(1)) == (1, {"loss": 0.5}, {"loss": -math.inf})
    with pytest.raises(FileNotFoundError, match="No step 5"):
        ckpt.metrics(5)


def test_delete_takes_its_turn_among_saves(tmp_path):
    with at.Checkpointer(tmp_path, incremental=True) as ckpt:
        state = {"w": np.arange(3)}
        ckpt.save(1, state), ckpt.save(2, state), ckpt.delete(2), ckpt.save(3, state), ckpt.delete(1)
        assert ckpt.restore().result()[1]["w"].tolist() == [0, 1, 2]
        assert ckpt.steps() == [3]
        assert not ckpt.path(1).exists()
        with pytest.raises(FileNotFoundError, match="No step 2"):
            ckpt.delete(2).result()
        with pytest.raises(BlockingIOError):
            at.Checkpointer(tmp_path).delete(3).result()


def test_deleting_a_linked_step_leaves_what_it_leads_to(tmp_path):
    other, ckpt = run(tmp_path / "a", [1]), run(tmp_path / "b", [1], start=1)
    ckpt.path(0).symlink_to(other.path(0))
    with ckpt:
        ckpt.delete(0).result()
    assert (ckpt.steps(), other.restore().result()[0]) == ([1], 0)


def test_mistakes(tmp_path):
    with pytest.raises(ValueError, match="keep_best needs best_by"):
        at.Checkpointer(tmp_path, keep_best=1)
    with pytest.raises(ValueError, match="'min' or 'max'"):
        at.Checkpointer(tmp_path, best_by=("loss", "low"))
    with pytest.raises(TypeError, match="a metric and a direction"):
        at.Checkpointer(tmp_path, best_by="loss")
    with pytest.raises(ValueError, match="without best_by"):
        at.Checkpointer(tmp_path).best_step()
    for metrics in [0.5, {1: 2}, {"loss": "1"}, {"loss": np.ones(2)}, {"loss": 1j}, {"loss": None}]:
        with pytest.raises(TypeError, match="metric"):
            at.Checkpointer(tmp_path).save(0, {}, metrics=metrics)


def test_restore_has_the_options_of_load(tmp_path):
    ckpt = run(tmp_path, [1, 2])
    assert ckpt.restore(dtype="float16").result()[1]["w"].dtype == np.float16
    out = {"v": np.zeros(3, "f8")}
    with pytest.raises(at.MismatchError, match="cast=True"):
        ckpt.restore(out=out, rename={"w": "v"}.get).result()
    assert list(ckpt.restore(out=out, rename={"w": "v"}.get, cast=True).result()[1]) == ["v"]
    assert out["v"].tolist() == [1, 1, 1]


def test_restore_takes_slices_a_warm_start_and_progress(tmp_path):
    ckpt, reports = run(tmp_path, [1, 2]), []
    out = {"w": np.zeros(2, "f4"), "new": np.full(2, 7)}
    with pytest.raises(at.MismatchError, match="missing="):
        ckpt.restore(out=out, slices={"w": slice(2)}).result()
    ckpt.restore(out=out, slices={"w": slice(2)}, missing="keep", progress=lambda *pair: reports.append(pair)).result()
    assert (out["w"].tolist(), out["new"].tolist(), reports[-1]) == ([1, 1], [7, 7], (24, 24))
    flip(*data_files(ckpt.path(1)))
    assert ckpt.restore(verify=False).result()[0] == 1
