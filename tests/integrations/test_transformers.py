"""The Hugging Face Trainer, beside the stock one."""

import errno
import json
import os
import shutil
import subprocess
import sys
import threading
import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import peft
import pytest
import safetensors.torch
import torch
import transformers
from transformers.integrations import MLflowCallback

import asynctensor as at
from asynctensor._background import host_memory
from asynctensor._runtime import cgroups
from asynctensor._stores.local.sink import LocalSink
from asynctensor.integrations.transformers import CheckpointMixin, Trainer, _large_files
from asynctensor.integrations.transformers._saves import Saves
from tests.integrations.trainer_runs import Stock, make_model, make_trainer
from tests.support import ONE_THREAD, ROOT, eventually
from tests.writers.contract import without_locks


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)


def names(folder):
    return sorted(os.listdir(folder))


def assert_same_checkpoint(ours, stock):
    assert names(ours) == names(stock)
    for file in stock.glob("*.safetensors"):
        assert_equal(safetensors.torch.load_file(ours / file.name), safetensors.torch.load_file(file))
    if (stock / "optimizer.pt").exists():
        actual, expected = (torch.load(each / "optimizer.pt") for each in (ours, stock))
        assert repr(actual["param_groups"]) == repr(expected["param_groups"])
        assert_equal(actual["state"], expected["state"])


def trained(kind, folder, *args, **options):
    """Gives the trainer and our warnings."""
    trainer = make_trainer(kind, folder, *args, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train()
    return trainer, [str(each.message) for each in caught if str(each.message).startswith("asynctensor")]


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    trained(Stock, folder := tmp_path_factory.mktemp("stock"))
    return folder


def test_killed_runs_resume_bit_for_bit(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.integrations.trainer_runs", tmp_path],
        cwd=ROOT,
        env=os.environ | ONE_THREAD,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stderr[-10_000:]

    def final(run, rank=0):
        return torch.load(tmp_path / run / f"final-{rank}.pt")

    for run in "full", "lora", "ddp":
        assert (tmp_path / f"{run}-left.txt").read_text() == "checkpoint-2"
        assert_equal(final(f"{run}-by-stock"), final(f"{run}-unbroken"))
        assert names(tmp_path / run) == names(tmp_path / f"{run}-unbroken")
        assert_same_checkpoint(tmp_path / run / "checkpoint-2", tmp_path / f"{run}-unbroken" / "checkpoint-2")
    for run in "full", "lora":
        assert_equal(final(run), final(f"{run}-unbroken"))
    assert_equal(final("ddp", 1), final("ddp"))  # both ranks found the best checkpoint
    assert names(tmp_path / "sigterm") == [".trainer.lock", "checkpoint-2", "checkpoint-3"]
    assert names(tmp_path / "sigterm/checkpoint-3") == names(tmp_path / "full/checkpoint-2")
    assert_equal(final("sigterm-by-stock"), final("full-unbroken"))


def test_training_goes_on_while_a_checkpoint_is_written(stock, tmp_path, monkeypatch):
    gate, seen, finish, blocks = threading.Event(), [], LocalSink.finish, []
    monkeypatch.setattr(LocalSink, "finish", lambda sink: (gate.wait(60), finish(sink)))
    block = host_memory.HostBlock
    monkeypatch.setattr(host_memory, "HostBlock", lambda *args, **more: blocks.append(args) or block(*args, **more))

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                eventually(lambda: len(blocks) == 2)  # ahead of the first checkpoint
            if state.global_step == 4:
                seen.extend(tmp_path.glob("checkpoint*"))
                gate.set()

    functions = torch.save, safetensors.torch.save_file, transformers.modeling_utils.safe_save_file
    trainer, warned = trained(Trainer, tmp_path, callbacks=[Watch()])
    assert (seen, warned, names(tmp_path)) == ([], [], names(stock))
    assert len(blocks) == 2  # the memory of the two snapshots served all three checkpoints
    assert functions == (torch.save, safetensors.torch.save_file, transformers.modeling_utils.safe_save_file)
    for name in names(stock):
        assert_same_checkpoint(tmp_path / name, stock / name)
    assert b"asynctensor" in (tmp_path / "checkpoint-6/model.safetensors").read_bytes()
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-6")
    assert_equal(opened.state_dict(), trainer.model.state_dict())


def test_from_pretrained_opens_an_adapter(tmp_path):
    trainer, warned = trained(Trainer, tmp_path, make_model(lora=True), max_steps=2)
    assert warned == []
    assert b"asynctensor" in (tmp_path / "checkpoint-2/adapter_model.safetensors").read_bytes()
    opened = peft.PeftModel.from_pretrained(make_model(), tmp_path / "checkpoint-2")
    assert_equal(opened.state_dict(), trainer.model.state_dict())


@pytest.mark.parametrize(
    "options",
    [
        {"save_total_limit": 2},
        {"save_total_limit": 1, "greater_is_better": True},
        {"save_total_limit": 1, "greater_is_better": False},
        {"save_total_limit": 2, "greater_is_better": True, "save_strategy": "best", "save_only_model": True},
    ],
    ids=str,
)
def test_rotation_and_the_best_model(options, tmp_path, monkeypatch):
    if "greater_is_better" in options:
        options = options | {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    trainers = []
    for kind, folder in (Stock, tmp_path / "stock"), (Trainer, tmp_path / "ours"):
        folder.mkdir()
        monkeypatch.chdir(folder)
        trainers.append(trained(kind, "./out", **options)[0])
    assert_equal(trainers[1].model.state_dict(), trainers[0].model.state_dict())
    assert trainers[1].state.best_model_checkpoint == trainers[0].state.best_model_checkpoint
    assert names(tmp_path / "ours/out") == names(tmp_path / "stock/out")
    for name in names(tmp_path / "stock/out"):
        ours, stock = (
            json.loads((tmp_path / x / "out" / name / "trainer_state.json").read_text()) for x in names(tmp_path)
        )
        assert ours["best_model_checkpoint"] == stock["best_model_checkpoint"]


def test_a_plain_module_in_channels_last(tmp_path):
    class Net(torch.nn.Conv2d):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    for kind, name in (Stock, "stock"), (Trainer, "ours"):
        torch.manual_seed(0)
        net, data = Net(3, 4, 2).to(memory_format=torch.channels_last), [{"x": x} for x in torch.randn(4, 3, 5, 5)]
        net.register_state_dict_post_hook(lambda _, state, *__: state.update(weight=state["weight"].contiguous()))
        assert trained(kind, tmp_path / name, net, data=data, max_steps=2)[1] == []
    assert_same_checkpoint(tmp_path / "ours/checkpoint-2", tmp_path / "stock/checkpoint-2")


def test_a_failed_save_stops_training_and_rotates_nothing(tmp_path, monkeypatch):
    finish = LocalSink.finish

    def fail(sink):
        if "checkpoint-4" in sink.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        finish(sink)

    monkeypatch.setattr(LocalSink, "finish", fail)
    with pytest.raises(OSError, match=r"checkpoint-4 was not completed"):
        trained(Trainer, tmp_path, save_total_limit=1)
    assert names(tmp_path) == ["checkpoint-2"]


def test_an_error_in_training_lets_the_pending_checkpoint_finish(stock, tmp_path):
    class Crash(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            assert state.global_step < 2, "crashed"

    with pytest.raises(AssertionError, match="crashed"):
        trained(Trainer, tmp_path, callbacks=[Crash()])
    assert_same_checkpoint(tmp_path / "checkpoint-2", stock / "checkpoint-2")


def test_a_folder_of_the_same_step_is_replaced_and_keeps_other_files(stock, tmp_path):
    (old := tmp_path / ".replaced-checkpoint/checkpoint-2").mkdir(
        parents=True
    )  # as a kill between two renames leaves it
    (old / "notes.txt").write_text("mine")
    (old / "optimizer.pt").write_text("stale")
    trained(Trainer, tmp_path)
    assert names(tmp_path) == names(stock)
    assert (tmp_path / "checkpoint-2/notes.txt").read_text() == "mine"
    (tmp_path / "checkpoint-2/notes.txt").unlink()
    assert_same_checkpoint(tmp_path / "checkpoint-2", stock / "checkpoint-2")


def test_the_empty_folder_of_a_save_on_sigterm_goes_first(tmp_path):
    (tmp_path / "checkpoint-3").mkdir()
    (tmp_path / "checkpoint-3/checkpoint-is-incomplete.txt").touch()
    saves = Saves()
    with saves.training():
        saves.begin(saves.folder(str(tmp_path), "checkpoint-3"), 3)
    assert names(tmp_path) == []


def test_the_mixin_keeps_what_a_subclass_saves(tmp_path):
    class Extra(Stock):
        def _save_checkpoint(self, model, trial):
            if self.state.global_step != 2:
                super()._save_checkpoint(model, trial)
                for name in f"checkpoint-{self.state.global_step}/extra.pt", "beside.pt":
                    torch.save(self.state.global_step, os.path.join(self._get_output_dir(trial), name))

    assert trained(type("Mixed", (CheckpointMixin, Extra), {}), tmp_path)[1] == []
    assert names(tmp_path) == ["beside.pt", "checkpoint-4", "checkpoint-6"]
    assert (torch.load(tmp_path / "checkpoint-4/extra.pt"), torch.load(tmp_path / "beside.pt")) == (4, 6)
    with pytest.raises(TypeError, match="must come before the Trainer among the bases of Wrong"):
        type("Wrong", (Extra, CheckpointMixin), {})


@pytest.mark.parametrize("reader", ["Upload.on_save", "Later._save_checkpoint"])
def test_code_that_may_open_a_checkpoint_finds_it_whole(reader, stock, tmp_path):
    seen = []

    class Upload(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            seen.append(names(tmp_path / f"checkpoint-{state.global_step}"))

    class Later(Trainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            Upload().on_save(self.args, self.state, self.control)

    kind, callbacks = (Trainer, [Upload()]) if reader == "Upload.on_save" else (Later, None)
    _, warned = trained(kind, tmp_path, callbacks=callbacks)
    assert warned == [f"asynctensor: training waits for each checkpoint, since {reader} may open it"]
    assert seen == [names(stock / "checkpoint-2")] * 3


@pytest.mark.parametrize("cause", ["push_to_hub", "transformers 6.0.0", "too little free memory"])
def test_what_is_not_handled_warns_once_and_saves_the_stock_way(cause, stock, tmp_path, monkeypatch):
    pushed = []
    if cause == "push_to_hub":
        monkeypatch.setattr(Stock, "init_hf_repo", lambda *_, **__: None)
        monkeypatch.setattr(Stock, "_push_from_checkpoint", lambda _, folder: pushed.append(names(folder)))
    elif cause.startswith("transformers"):
        monkeypatch.setattr("asynctensor.integrations.transformers._support.transformers.__version__", "6.0.0")
    else:
        monkeypatch.setattr(cgroups, "spare_on_host", lambda: 0)
        monkeypatch.setattr(_large_files, "spare_on_host", lambda: 0)
    _, warned = trained(Trainer, tmp_path, push_to_hub=cause == "push_to_hub")
    assert [cause in each for each in warned] == [True] * (2 if "memory" in cause else 1)  # one for each file
    assert pushed == ([names(stock / "checkpoint-2")] * 3 if cause == "push_to_hub" else [])
    assert b"asynctensor" not in (tmp_path / "checkpoint-6/model.safetensors").read_bytes()
    assert_same_checkpoint(tmp_path / "checkpoint-6", stock / "checkpoint-6")


def test_an_optimizer_with_other_values_is_pickled_by_pytorch(tmp_path):
    model = make_model()
    optimizer = torch.optim.AdamW([{"params": model.parameters(), "precision": torch.bfloat16}])
    _, warned = trained(Trainer, tmp_path, model, optimizers=(optimizer, None))
    assert warned == ["asynctensor: training waits while optimizer.pt is written the stock way, since it holds a dtype"]
    assert torch.load(tmp_path / "checkpoint-6/optimizer.pt")["param_groups"][0]["precision"] is torch.bfloat16


def test_ties_once_stores_the_names_that_save_pretrained_does(stock, tmp_path):
    at.save(make_model().state_dict(), tmp_path / "model.safetensors", ties="once").result()
    ours, theirs = (safetensors.torch.load_file(x / "model.safetensors") for x in (tmp_path, stock / "checkpoint-2"))
    assert ours.keys() == theirs.keys()


def test_a_job_that_was_held_up_before_its_first_save_does_not_remove_its_twins_checkpoint(tmp_path):
    class HeldUp(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            trained(Trainer, tmp_path, max_steps=4, save_total_limit=1)

    with pytest.raises(BlockingIOError, match="saved step 4 since this run began"):
        trained(Trainer, tmp_path, callbacks=[HeldUp()], max_steps=2, save_total_limit=1)
    assert names(tmp_path) == ["checkpoint-4"]
    trained(Trainer, tmp_path, max_steps=2, save_total_limit=1)  # it may go back, now that it knows
    assert names(tmp_path) == ["checkpoint-2"]


@pytest.mark.parametrize("crashes", [False, True])
def test_a_stock_logger_is_told_of_each_folder_once_it_is_whole(crashes, stock, tmp_path, monkeypatch):
    gate, finish, uploads = threading.Event(), LocalSink.finish, []
    monkeypatch.setattr(LocalSink, "finish", lambda sink: (gate.wait(60), finish(sink)))

    def log_model(name, artifacts, **_):
        uploads.append((name, names(artifacts["model_path"]), threading.current_thread()))

    logger = object.__new__(MLflowCallback)  # without the package, which only its constructor and `setup` need
    logger._initialized = logger._log_artifacts = True
    logger._auto_end_run = False
    logger._ml_flow = SimpleNamespace(pyfunc=SimpleNamespace(log_model=log_model, PythonModel=object))
    logger.on_log = lambda *_, **__: None

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 4:
                assert (uploads, list(tmp_path.glob("checkpoint*"))) == ([], [])
                gate.set()
                if crashes:
                    raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError) if crashes else nullcontext():
        assert trained(Trainer, tmp_path, callbacks=[logger, Watch()], save_total_limit=1)[1] == []
    steps = [2] if crashes else [2, 4, 6]
    assert uploads == [(f"checkpoint-{n}", names(stock / "checkpoint-2"), threading.current_thread()) for n in steps]


@pytest.mark.parametrize("most_files", [0, 3])
def test_where_folders_cannot_be_renamed_it_saves_the_stock_way(most_files, stock, tmp_path, monkeypatch):
    def rename(source, target, real=os.rename):
        if os.path.isdir(source) and len(os.listdir(source)) > most_files:
            raise OSError(errno.EMFILE, "Too many open files")  # as gcsfuse does
        real(source, target)

    monkeypatch.setattr(os, "rename", rename)
    [warning] = trained(Trainer, tmp_path)[1]
    assert "cannot be renamed" in warning
    assert names(tmp_path) == names(stock)
    for name in names(stock):
        assert_same_checkpoint(tmp_path / name, stock / name)


def test_twins_without_locks_do_not_fill_one_folder(tmp_path):
    first, second = Saves(), Saves()
    with without_locks(), first.training(), second.training():
        folders = [saves.folder(str(tmp_path), "checkpoint-2") for saves in (first, second)]
        first.begin(folders[0], 2)
        second.begin(folders[1], 2)
        for folder, text in (folders[1], "second"), (folders[0], "first"):
            folder.staged.mkdir(parents=True, exist_ok=True)
            (folder.staged / "weights").write_text(text)
        first.commit(folders[0], [], None, None)
        with pytest.raises(BlockingIOError):
            first.wait()
        second.commit(folders[1], [], None, None)
    assert (tmp_path / "checkpoint-2/weights").read_text() == "second"


def test_a_save_that_is_made_the_stock_way_takes_the_lock(tmp_path, monkeypatch):
    monkeypatch.setattr("asynctensor.integrations.transformers._support.transformers.__version__", "6.0.0")
    twin = Saves()
    with twin.training(), pytest.raises(BlockingIOError, match="only one Trainer"):
        twin.claim(twin.folder(str(tmp_path), "checkpoint-1"), 1)
        trained(Trainer, tmp_path)
    assert names(tmp_path) == []


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt", "trainer_state.json"])
def test_a_checkpoint_with_a_file_cut_short_does_not_push_out_a_whole_one(name, stock, tmp_path):
    for step in 2, 4:
        shutil.copytree(stock / f"checkpoint-{step}", tmp_path / f"checkpoint-{step}")
    cut = tmp_path / "checkpoint-4" / name
    os.truncate(cut, cut.stat().st_size - 30)
    trained(Trainer, tmp_path, save_steps=6, save_total_limit=2)
    assert names(tmp_path) == ["checkpoint-2", "checkpoint-4", "checkpoint-6"]
