"""`mirror=` and `copy`, for both Checkpointers in one process. `mirror_ranks.py` has two ranks."""

import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest
import torch

import asynctensor as at
from asynctensor._background.steps import keeper, step_copy
from asynctensor._stores import lease
from asynctensor.integrations import dcp
from tests.stores.servers import Reply
from tests.stress import mirrored
from tests.support import ONE_THREAD, ROOT

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(params=[at.Checkpointer, dcp.Checkpointer], ids=["single", "dcp"])
def kind(request):
    return request.param


def state(step, size=1000):
    return {"w": torch.arange(size) + step, "step": step}


def save(ckpt, *steps):
    for step in steps:
        ckpt.save(step, state(step), metrics={"loss": abs(step - 2)}).result().result()


def restored(ckpt, *arguments):
    step, found = ckpt.restore(*arguments).result()
    assert torch.equal(found["w"], state(step)["w"])
    return step


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def damage(folder):
    file = max(folder.glob("*.safetensors"), key=lambda path: path.stat().st_size)
    file.write_bytes(file.read_bytes()[:-1] + b"?")


@contextmanager
def copies_held(monkeypatch):
    """Gives an event that is set once a copy waits, and the folders that were copied."""
    reached, gate, copied, real = threading.Event(), threading.Event(), [], step_copy.copy_file

    def held(source, *arguments):
        reached.set()
        assert gate.wait(60)
        copied.append(source.parent().basename)
        real(source, *arguments)

    monkeypatch.setattr(step_copy, "copy_file", held)
    try:
        yield reached, copied
    finally:
        gate.set()


def test_due_steps_and_the_last_are_copied_as_they_are_and_outlive_the_local_disk(kind, tmp_path):
    mirror = kind(tmp_path / "mirror", keep=3)
    with kind(tmp_path / "run", keep=1, mirror=mirror, mirror_every=2) as ckpt:
        for step in range(8):
            save(ckpt, step)
            mirror.wait().result()
    assert (kind(tmp_path / "run").steps(), mirror.steps()) == ([7], [4, 6, 7])
    assert files(mirror.path(7)) == files(ckpt.path(7))
    shutil.rmtree(tmp_path / "run")
    ckpt = kind(tmp_path / "run", mirror=mirror, best_by=("loss", "min"))
    assert (ckpt.steps(), ckpt.metrics(6), ckpt.best_step()) == ([4, 6, 7], {"loss": 4}, 4)
    assert [restored(ckpt), restored(ckpt, 6), restored(ckpt, "best")] == [7, 6, 4]


def test_a_slow_mirror_holds_up_no_save_and_skips_to_the_newest_step(kind, tmp_path, monkeypatch):
    mirror = kind(tmp_path / "mirror")
    with kind(tmp_path / "run", keep=1, mirror=mirror) as ckpt, copies_held(monkeypatch) as (reached, copied):
        save(ckpt, 1)
        assert reached.wait(60)
        save(ckpt, 2, 3, 4)
        ckpt.wait().result()
        assert ckpt.steps() == [1, 4]  # retention has spared the step that is being copied
    assert set(copied) == {"step-00000001", "step-00000004"}
    assert (kind(tmp_path / "run").steps(), mirror.steps()) == ([4], [1, 4])


def test_a_step_that_is_replaced_or_deleted_during_its_copy(kind, tmp_path, monkeypatch):
    mirror = kind(tmp_path / "mirror")
    with kind(tmp_path / "run", mirror=mirror) as ckpt, copies_held(monkeypatch) as (reached, _):
        ckpt.save(1, state(99)).result()
        assert reached.wait(60)
        save(ckpt, 1, 2)
        ckpt.delete(2).result()
    assert (mirror.steps(), restored(mirror)) == ([1], 1)
    assert files(mirror.path(1)) == files(ckpt.path(1))


def test_the_latest_step_is_copied_in_place_of_a_deleted_one(kind, tmp_path, monkeypatch):
    mirror = kind(tmp_path / "mirror")
    with kind(tmp_path / "run", mirror=mirror) as ckpt, copies_held(monkeypatch) as (reached, _):
        save(ckpt, 1)
        assert reached.wait(60)
        save(ckpt, 2, 3)
        ckpt.delete(3).result()
    assert mirror.steps() == [1, 2]


def test_a_deleted_step_stays_until_it_is_deleted_from_the_mirror_too(kind, tmp_path):
    mirror = kind(tmp_path / "mirror")
    with kind(tmp_path / "run", mirror=mirror) as ckpt:
        save(ckpt, 1, 2)
        mirror.wait().result()
        ckpt.delete(2).result()
        assert restored(ckpt) == 2
        mirror.delete(2).result()
        assert (ckpt.steps(), restored(ckpt)) == ([1], 1)


def test_a_save_that_was_replaced_since_its_copy_is_not_best(kind, tmp_path):
    with kind(tmp_path / "run", mirror=kind(tmp_path / "mirror")) as ckpt:
        save(ckpt, 2)
    with kind(tmp_path / "run") as ckpt:
        ckpt.save(2, state(2), metrics={"loss": 9}).result()
        save(ckpt, 3)
    ckpt = kind(tmp_path / "run", mirror=kind(tmp_path / "mirror"), best_by=("loss", "min"))
    assert (ckpt.best_step(), restored(ckpt, "best")) == (3, 3)


def test_an_older_step_that_is_copied_in_does_not_displace_the_last(kind, tmp_path):
    mirror = kind(tmp_path / "mirror")
    with kind(tmp_path / "old") as old, kind(tmp_path / "run", mirror=mirror, mirror_every=10) as ckpt:
        save(old, 1)
        save(ckpt, 5)
        old.copy(1, ckpt).result()
    assert mirror.steps() == [5]


def test_an_absent_bucket_costs_no_save_and_is_reported(kind, tmp_path, folder, proxy, caplog):
    mirror = kind(folder, storage_options=proxy.options)
    with kind(tmp_path, keep=1, mirror=mirror, mirror_every=2) as ckpt:
        proxy.meddle = lambda request: Reply(403)
        save(ckpt, 2, 3)
        with pytest.raises(PermissionError):
            mirror.wait().result()
        assert "step 2 is saved, but could not be copied" in caplog.text
        with pytest.warns(RuntimeWarning, match="mirror cannot be listed"):
            assert restored(ckpt, 3) == ckpt.restore(fallback=True).result()[0] == ckpt.steps()[-1] == 3
        with pytest.raises(PermissionError):  # the mirror may have a newer step
            ckpt.restore().result()
        with pytest.raises(PermissionError), pytest.warns(RuntimeWarning):  # or this one
            ckpt.restore(1).result()
        with pytest.raises(PermissionError):  # and not NoCheckpoint
            kind(tmp_path / "empty", mirror=mirror).restore().result()
        save(ckpt, 5)
        proxy.meddle = lambda request: None
        save(ckpt, 7)
        mirror.wait().result()
    assert mirror.steps() == [2, 7]
    with pytest.raises(PermissionError), ckpt:
        proxy.meddle = lambda request: Reply(403)
        save(ckpt, 8)
    assert kind(tmp_path).steps() == [8]


def test_a_missing_bucket_is_not_an_empty_mirror(tmp_path, s3):
    misspelt = f"{s3.new_bucket()}-misspelt/run"
    ckpt = at.Checkpointer(tmp_path, mirror=at.Checkpointer(misspelt, storage_options=s3.options))
    for call in (ckpt.steps, lambda: ckpt.restore().result()):
        with pytest.raises(FileNotFoundError, match="misspelt") as raised:
            call()
        assert not isinstance(raised.value, at.NoCheckpoint)


def test_restore_takes_the_newest_intact_step_of_the_two(kind, tmp_path):
    mirror = kind(tmp_path / "mirror")
    with kind(tmp_path / "run", mirror=mirror) as ckpt:
        save(ckpt, 1)
        mirror.wait().result()
        save(ckpt, 2)
    damage(mirror.path(1))
    assert restored(ckpt, 1) == 1  # its own is tried first
    damage(ckpt.path(2))
    with pytest.warns(RuntimeWarning, match="so step 2 of the mirror was restored"):
        assert restored(ckpt, 2) == 2
    damage(mirror.path(2))
    with pytest.raises(at.ChecksumError):
        ckpt.restore(2).result()
    with pytest.warns(RuntimeWarning, match="so step 1 was restored"):
        assert restored(ckpt) == 1


def test_a_new_machine_whose_clock_is_behind_goes_on_from_the_mirror(kind, tmp_path, monkeypatch):
    mirror = kind(tmp_path / "mirror", keep=1)
    with kind(tmp_path / "first", mirror=mirror) as ckpt:
        save(ckpt, 1)
    monkeypatch.setattr(keeper.time, "time_ns", lambda: 10**12)
    with kind(tmp_path / "second", mirror=mirror) as ckpt:
        save(ckpt, restored(ckpt) + 1)
    assert (restored(ckpt), mirror.steps()) == (2, [2])


def test_a_failed_save_is_raised_as_without_a_mirror(kind, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError), kind(tmp_path / "file/run", mirror=kind(tmp_path / "mirror")) as ckpt:
        ckpt.save(1, state(1))
    assert os.listdir(tmp_path) == ["file"]


def test_copy_goes_to_a_bucket_and_back_and_keeps_the_order_of_commits(kind, tmp_path, folder, s3):
    large = state(1, 3_000_000)  # several parts and blocks
    with kind(tmp_path / "a", keep=1) as a, kind(folder, storage_options=s3.options) as b, kind(tmp_path / "c") as c:
        a.save(1, large).result()
        copying = a.copy(1, b)
        save(a, 2)
        copying.result()
        for _ in range(2):
            a.copy(2, c).result()
        b.copy(1, c).result()
        assert (c.steps(), c.metrics(2)) == ([1, 2], {"loss": 0})
        assert torch.equal(c.restore(1).result()[1]["w"], large["w"])
        save(c, 2)
        with pytest.raises(FileExistsError, match="later save"):
            a.copy(2, c).result()
        with pytest.raises(at.NoCheckpoint):
            a.copy(5, c).result()


@pytest.mark.parametrize("to_bucket", [False, True])
def test_a_damaged_step_is_not_copied(kind, tmp_path, folder, s3, to_bucket):
    other = kind(folder, storage_options=s3.options) if to_bucket else kind(tmp_path / "other")
    with kind(tmp_path / "run") as ckpt, other:
        save(ckpt, 1)
        damage(ckpt.path(1))
        with pytest.raises(at.ChecksumError, match="is damaged"):
            ckpt.copy(1, other).result()
    assert not [*tmp_path.glob("other/step*"), *(key for key in s3.keys_under(folder) if "step" in key)]


def test_a_copy_by_hand_does_not_displace_the_writer_of_a_bucket(tmp_path, folder, s3, monkeypatch):
    monkeypatch.setattr(lease, "LOOK_SECONDS", 0.1)
    live, other = (at.Checkpointer(folder, storage_options=s3.options) for _ in range(2))
    with at.Checkpointer(tmp_path) as ckpt, live, other:
        save(live, 1)
        save(ckpt, 9)
        with pytest.raises(BlockingIOError):
            ckpt.copy(9, other).result()
        save(live, 2)


def test_linked_files_and_a_state_without_arrays_are_copied(tmp_path):
    mirror = at.Checkpointer(tmp_path / "mirror")
    with at.Checkpointer(tmp_path / "run", incremental=True, keep=1, mirror=mirror, mirror_every=2) as ckpt:
        for step, tree in enumerate([{"none": None}, state(2), state(2), {"empty": torch.zeros(0)}]):
            ckpt.save(step, tree).result()
            mirror.wait().result()
    assert (mirror.restore(0).result()[1], restored(mirror, 2)) == ({"none": None}, 2)
    assert mirror.restore().result()[1]["empty"].shape == (0,)


@pytest.mark.asyncio
async def test_the_last_step_is_copied_when_an_error_leaves_the_block(tmp_path):
    mirror = at.Checkpointer(tmp_path / "mirror")
    with pytest.raises(ZeroDivisionError):
        async with at.Checkpointer(tmp_path / "run", mirror=mirror, mirror_every=10) as ckpt:
            await ckpt.save(3, state(3))
            raise ZeroDivisionError
    assert mirror.steps() == [3]


def test_bad_arguments(tmp_path):
    other = at.Checkpointer(tmp_path / "other")
    for options, error, message in [
        ({"mirror": "s3://bucket/run"}, TypeError, "must be another asynctensor.Checkpointer"),
        ({"mirror": dcp.Checkpointer(tmp_path / "other")}, TypeError, "must be another"),
        ({"mirror": at.Checkpointer(tmp_path)}, ValueError, "another root"),
        ({"mirror": at.Checkpointer(tmp_path / "third", mirror=other)}, ValueError, "mirror of its own"),
        ({"mirror_every": 2}, ValueError, "needs a mirror"),
        ({"mirror": other, "mirror_every": 0}, ValueError, "mirror_every"),
    ]:
        with pytest.raises(error, match=message):
            at.Checkpointer(tmp_path, **options)


def test_two_ranks(tmp_path):
    command = [sys.executable, "-m", "tests.writers.mirror_ranks", tmp_path]
    subprocess.run(command, cwd=ROOT, env=os.environ | ONE_THREAD, check=True, timeout=200)


def test_kills_and_an_outage(capsys):
    mirrored.main(["--kills", "2", "--outage", "0.5"])
    assert "during the outage" in capsys.readouterr().out
