"""The order of steps, retention, the lock, and what is left after faults."""

import asyncio
import itertools
import os
import shutil
import signal
import threading

import anyio
import numpy as np
import pytest

import asynctensor as at
from asynctensor._background import BackgroundWriter, StepDirectory
from asynctensor._checkpoint.pending_step import PendingStep
from asynctensor._engine import ordering
from asynctensor._formats import seal
from asynctensor._io.sources import step_folder
from asynctensor._sparse import stored
from tests.training.helpers import commit, data_files, flip, held_writes, manifest_of, no_space, restored, state_of


def files_under(root):
    return sorted(str(each.relative_to(root)) for each in root.rglob("*") if each.name != ".checkpointer.lock")


@pytest.mark.parametrize(
    ("options", "left"),
    [({"keep": 2}, [6, 7]), ({"keep": 2, "keep_every": 3}, [3, 6, 7]), ({"keep_every": 3}, [1, 2, 3, 4, 5, 6, 7])],
)
def test_retention(tmp_path, options, left):
    with at.Checkpointer(tmp_path, **options) as checkpoints:
        for step in range(1, 8):
            checkpoints.save(step, state_of(step)).result()
    assert checkpoints.steps() == left
    assert sorted(tmp_path.glob("step-*")) == list(map(checkpoints.path, left))


def test_retention_removes_only_what_a_checkpointer_made(tmp_path):
    root = tmp_path / "run"
    with at.Checkpointer(tmp_path / "other") as other:
        commit(other, 0)
    with at.Checkpointer(root, keep=1) as checkpoints:
        commit(checkpoints, 1)
    checkpoints.path(0).symlink_to(other.path(0))
    shutil.copytree(checkpoints.path(1), root / "best")
    checkpoints.path(5).mkdir()
    own = [checkpoints.path(1) / "notes.txt", checkpoints.path(5) / "model.safetensors", checkpoints.path(6)]
    for file in own:
        file.write_text("mine")
    with checkpoints:
        commit(checkpoints, 2)
    assert all(file.read_text() == "mine" for file in own)
    assert list(checkpoints.path(1).iterdir()) == own[:1]
    assert (at.load(root / "best").result()["step"], restored(other)[0]) == (1, 0)


def test_only_committed_steps_are_named(tmp_path, monkeypatch):
    with at.Checkpointer(tmp_path, keep=1) as checkpoints:
        commit(checkpoints, 5)
        with held_writes(monkeypatch) as reached:
            checkpoints.save(10, state_of(10)).result()
            checkpoints.save(13, state_of(13))
            latest, loaded = checkpoints.restore(), at.load(checkpoints.path(13))
            assert reached.wait(60)
            assert checkpoints.steps() == [5]
        assert latest.result()[1]["w"][0] == loaded.result()["w"][0] == 13
        assert checkpoints.steps() == [13]


def test_a_failure_that_was_seen_is_not_raised_again(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "pwritev", no_space)
    with at.Checkpointer(tmp_path) as checkpoints, pytest.raises(OSError, match="No space"):
        commit(checkpoints, 1)


def test_a_failure_does_not_hide_the_exception_that_leaves_the_block(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(os, "pwritev", no_space)
    with pytest.raises(KeyboardInterrupt) as raised, at.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, state_of(1)).result()
        raise KeyboardInterrupt
    assert "No space" in raised.value.__notes__[0]
    assert "a checkpoint failed" in caplog.text


@pytest.mark.asyncio
async def test_cancelling_a_wait_loses_neither_the_step_nor_its_failure(tmp_path, monkeypatch):
    async with at.Checkpointer(tmp_path) as checkpoints:
        with held_writes(monkeypatch):
            pending = await checkpoints.save(1, state_of(1))
            for waiting in (pending, checkpoints.wait(), checkpoints.save(2, state_of(2))):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(waiting, 0.01)
        await checkpoints.wait()
        assert checkpoints.steps() == [1]
        with held_writes(monkeypatch):
            monkeypatch.setattr(os, "pwritev", no_space)
            await checkpoints.save(3, state_of(3))
            with anyio.move_on_after(0.01):
                await checkpoints.wait()
        with pytest.raises(OSError, match="No space"):
            await checkpoints.wait()


@pytest.mark.asyncio
async def test_a_cancelled_block_still_commits_and_unlocks(tmp_path):
    with anyio.CancelScope() as scope:
        async with at.Checkpointer(tmp_path) as checkpoints:
            await checkpoints.save(1, state_of(1))
            scope.cancel()
            await anyio.sleep_forever()
    assert checkpoints.steps() == [1]
    with at.Checkpointer(tmp_path) as successor:
        commit(successor, 2)


def test_a_pending_step_can_be_cancelled(tmp_path, monkeypatch):
    with at.Checkpointer(tmp_path) as checkpoints, held_writes(monkeypatch):
        assert checkpoints.save(1, state_of(1)).result().cancel()
    assert files_under(tmp_path) == []


@pytest.mark.parametrize("step", [1, 2], ids=["again", "next"])
@pytest.mark.parametrize("call", ["mkdir", "link", "pwritev", "fsync", "replace", "unlink", "listdir"])
def test_each_system_call_fails_in_turn(tmp_path, monkeypatch, caplog, call, step):
    real, frozen = getattr(os, call), np.arange(5000)
    for failing in itertools.count():
        root, calls = tmp_path / str(failing), itertools.count()

        def faulty(*args, calls=calls, failing=failing, **options):
            return (no_space if next(calls) == failing else real)(*args, **options)

        with at.Checkpointer(root, keep=1, incremental=True) as checkpoints:
            commit(checkpoints, 1, state_of(1) | {"frozen": frozen})
            before, note = files_under(root), None
            caplog.clear()
            with monkeypatch.context() as patch:
                patch.setattr(os, call, faulty)
                try:
                    commit(checkpoints, step, state_of(2) | {"frozen": frozen})
                except OSError as error:
                    note = error.__notes__[0]
            state = restored(checkpoints)[1]
            is_saved = note is None
            is_untouched = is_saved and "is saved, but" not in caplog.text
            assert state["w"][-1] == state["step"] == 1 + is_saved
            assert np.array_equal(state["frozen"], frozen)
            assert is_saved or files_under(root) == before
            assert is_untouched == (next(calls) <= failing)
            commit(checkpoints, 3, state_of(3) | {"frozen": frozen})
            assert len(files_under(root)) == 4
        if is_untouched:
            break


@pytest.mark.parametrize("call", ["wait", "restore"])
@pytest.mark.parametrize(("owner", "name"), [(BackgroundWriter, "start"), (ordering, "claim")])
def test_a_signal_handler_cannot_interrupt_a_save_with_a_call(tmp_path, monkeypatch, owner, name, call):
    real, refusals = getattr(owner, name), []

    def handler(*_):
        with pytest.raises(RuntimeError, match="set a flag") as raised:
            getattr(checkpoints, call)()
        refusals.append(raised)

    def interrupted(*args):
        monkeypatch.setattr(owner, name, real)
        signal.raise_signal(signal.SIGUSR1)
        return real(*args)

    earlier = signal.signal(signal.SIGUSR1, handler)
    try:
        with at.Checkpointer(tmp_path) as checkpoints:
            monkeypatch.setattr(owner, name, interrupted)
            commit(checkpoints, 1)
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert (len(refusals), checkpoints.steps(), restored(checkpoints)[1]["w"][0]) == (1, [1], 1)


def test_everything_is_durable_before_the_manifest_and_that_before_any_removal(tmp_path, monkeypatch):
    events = []

    def record(name, describe):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a, **k: (real(*a, **k), events.append((name, describe(*a))))[0])

    with at.Checkpointer(tmp_path, keep=1) as checkpoints:
        commit(checkpoints, 1)
        old, old_folder = manifest_of(checkpoints.path(1)), checkpoints.path(1).stat().st_ino
        record("fsync", lambda descriptor: os.fstat(descriptor).st_ino)
        record("replace", lambda source, target: os.path.basename(target))
        record("unlink", os.path.basename)
        commit(checkpoints, 2)
    folder = checkpoints.path(2)
    committed = events.index(("replace", manifest_of(folder).name))
    for path in (*data_files(folder), manifest_of(folder), folder, tmp_path):
        assert ("fsync", path.stat().st_ino) in events[:committed]
    assert events[committed + 1 :][:3] == [("fsync", folder.stat().st_ino), ("unlink", old.name), ("fsync", old_folder)]


def test_leftovers_are_ignored_and_then_cleared(tmp_path):
    with at.Checkpointer(tmp_path) as checkpoints:
        commit(checkpoints, 1)
        commit(checkpoints, 2)
    manifest_of(checkpoints.path(2)).unlink()
    (checkpoints.path(1) / step_folder.data_name(3, 0)).write_text("partial")
    (checkpoints.path(1) / ".manifest-00000003.json.0123456789ab.tmp").write_text("partial")
    assert (checkpoints.steps(), restored(checkpoints)[0]) == ([1], 1)
    with pytest.raises(at.FormatError, match="never committed"):
        at.load(checkpoints.path(2)).result()
    with checkpoints:
        commit(checkpoints, 3)
    assert len(files_under(tmp_path)) == 6


def as_another_process(tmp_path, step):
    """Gives a function that commits `step` over a copy of the root, and lays the result over the root itself."""
    shutil.copytree(tmp_path / "run", tmp_path / "later")
    with at.Checkpointer(tmp_path / "later", keep=1) as later:
        commit(later, step, state_of(2))
    once = threading.Lock()

    def overtake():
        if once.acquire(blocking=False):
            shutil.rmtree(tmp_path / "run")
            shutil.copytree(tmp_path / "later", tmp_path / "run")

    return overtake


@pytest.mark.parametrize(("step", "reader"), [(1, "restore"), (2, "restore"), (1, "load")])
def test_a_reader_follows_a_writer_that_overtakes_it(tmp_path, monkeypatch, step, reader):
    with at.Checkpointer(tmp_path / "run") as checkpoints:
        commit(checkpoints, 1)
    overtake, read = as_another_process(tmp_path, step), step_folder.read_manifest
    monkeypatch.setattr(step_folder, "read_manifest", lambda file: (read(file), overtake())[0])
    state = restored(checkpoints)[1] if reader == "restore" else at.load(checkpoints.path(1)).result()
    assert state["w"][0] == 2


def test_a_scan_that_falls_between_two_commits_is_made_again(tmp_path, monkeypatch):
    with at.Checkpointer(tmp_path) as checkpoints:
        commit(checkpoints, 2)
    torn, scan = [{1: [], 2: [step_folder.data_name(1, 0)]}], StepDirectory.scan
    monkeypatch.setattr(StepDirectory, "scan", lambda root: torn.pop() if torn else scan(root))
    assert checkpoints.steps() == [2]


def replace_manifest(folder, make):
    file = manifest_of(folder)
    file.unlink()
    make(file)


DAMAGE = {
    "data": lambda folder: flip(*data_files(folder)),
    "header": lambda folder: flip(*data_files(folder), 200),
    "cut": lambda folder: os.truncate(*data_files(folder), 5000),
    "missing": lambda folder: data_files(folder)[0].unlink(),
    "swapped": lambda folder: shutil.copy(*data_files(folder.with_name("step-00000100")), *data_files(folder)),
    "manifest": lambda folder: flip(manifest_of(folder), 150),
    "empty manifest": lambda folder: manifest_of(folder).write_text(""),
    "version digit": lambda folder: manifest_of(folder).write_text(
        manifest_of(folder).read_text().replace('"version":1', '"version":3')
    ),
    "dangling manifest": lambda folder: replace_manifest(folder, lambda file: file.symlink_to("nowhere")),
    "looping manifest": lambda folder: replace_manifest(folder, lambda file: file.symlink_to(file)),
}


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_rolling_back_from_a_damaged_step(tmp_path, damage, incremental):
    with at.Checkpointer(tmp_path, incremental=incremental) as checkpoints:
        commit(checkpoints, 100)
        commit(checkpoints, 200)
    DAMAGE[damage](checkpoints.path(200))
    with at.Checkpointer(tmp_path, keep=1, incremental=incremental) as checkpoints:
        with pytest.raises(at.FormatError, match="step-00000200"):
            restored(checkpoints)
        with pytest.warns(RuntimeWarning, match="step 200 .* is damaged, so step 100 was restored"):
            step, state = restored(checkpoints, fallback=True, out={"w": np.zeros(1000, np.float32)})
        assert step == state["w"].min() == state["w"].max() == 100
        commit(checkpoints, 150, state_of(200))  # the damaged file's values, so that sharing it would show
        assert checkpoints.steps() == [150]
        assert restored(checkpoints)[1]["w"][-1] == 200


@pytest.mark.parametrize("damage", ["data", "manifest", "missing"])
def test_a_damaged_step_does_not_count_towards_keep(tmp_path, damage):
    with at.Checkpointer(tmp_path) as checkpoints:
        commit(checkpoints, 100)
        commit(checkpoints, 200)
    DAMAGE[damage](checkpoints.path(200))
    with at.Checkpointer(tmp_path, keep=2) as checkpoints:
        if damage == "data":  # which shows only when it is read
            with pytest.raises(at.ChecksumError):
                restored(checkpoints)
        commit(checkpoints, 150)
        assert checkpoints.steps() == [100, 200, 150]
        commit(checkpoints, 160)
        assert checkpoints.steps() == [150, 160]


def test_with_no_whole_step_fallback_does_not_look_like_a_fresh_start(tmp_path):
    with at.Checkpointer(tmp_path) as checkpoints:
        for step in (1, 2, 3):
            commit(checkpoints, step)
        for step in (1, 2):
            DAMAGE["missing"](checkpoints.path(step))
        with pytest.raises(at.FormatError, match="missing") as raised:
            restored(checkpoints, 2, fallback=True)
    assert "2, 1 were tried" in raised.value.__notes__[0]


@pytest.mark.parametrize("part", ["file", "table", "object"])
def test_a_step_of_a_newer_release_is_not_passed_over(tmp_path, monkeypatch, part):
    newer = {
        "file": (seal, "VERSION", 2),
        "table": (stored, "VERSION", 2),
        "object": (at.MapTensor, "_stored_type", "FutureTensor"),
    }
    with at.Checkpointer(tmp_path) as checkpoints:
        commit(checkpoints, 1)
        with monkeypatch.context() as patch:
            patch.setattr(*newer[part])
            commit(checkpoints, 2, state_of(2) | {"table": at.MapTensor("int64", "float32", ())})
        with pytest.raises(at.NewerFormat, match="upgrade asynctensor"):
            restored(checkpoints, fallback=True)


def test_a_flipped_version_in_a_data_file_is_damage(tmp_path):
    with at.Checkpointer(tmp_path) as checkpoints:
        commit(checkpoints, 1)
        commit(checkpoints, 2)
        (file,) = data_files(checkpoints.path(2))
        file.write_bytes(file.read_bytes().replace(b'version":"1"', b'version":"3"'))
        with pytest.warns(RuntimeWarning, match="step 2 .* is damaged"):
            assert restored(checkpoints, fallback=True)[0] == 1


@pytest.mark.asyncio
async def test_a_failure_that_is_awaited_does_not_cost_a_queued_save(tmp_path, monkeypatch):
    publish = PendingStep.publish
    monkeypatch.setattr(
        PendingStep, "publish", lambda draft, *a: (no_space if draft.commit.step == 1 else publish)(draft, *a)
    )
    async with at.Checkpointer(tmp_path) as checkpoints:
        with held_writes(monkeypatch):
            watcher = asyncio.create_task(await checkpoints.save(1, state_of(1)))
            await asyncio.sleep(0)
            queued = checkpoints.save(2, state_of(2))
        queued.result(60)  # blocks the loop, so the watcher is last to wake
        with pytest.raises(OSError, match="No space"):
            await watcher
    assert checkpoints.steps() == [2]
