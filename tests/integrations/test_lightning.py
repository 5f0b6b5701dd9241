"""`CheckpointIO` with the real Trainer, and by itself."""

import dataclasses
import enum
import errno
import functools
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import zipfile
from argparse import Namespace
from collections import OrderedDict, UserDict, defaultdict
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

import asynctensor as at
from asynctensor._background import host_memory, writer
from asynctensor._runtime.transfer import job_of
from asynctensor._stores.local.sink import LocalSink
from tests.support import MIB, eventually

torch = pytest.importorskip("torch")
lightning = pytest.importorskip("lightning")

from lightning.fabric.utilities.data import AttributeDict  # noqa: E402
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, Timer  # noqa: E402
from lightning.pytorch.loggers.logger import DummyLogger  # noqa: E402

from asynctensor.integrations.lightning import CheckpointIO, _files, _readers  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Mode(enum.StrEnum):
    FAST = "fast"


class Point(NamedTuple):
    x: int
    y: Path


@dataclasses.dataclass(frozen=True)
class Config:
    width: int
    mode: Mode


class Model(lightning.LightningModule):
    def __init__(self, seed, **settings):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(seed)
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))

    def training_step(self, batch, index):
        self.log("score", float(self.global_step))
        return (self.net(batch) - 1).square().mean()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.arange(48.0).reshape(12, 4).sin(), batch_size=4)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])]


def fit(model, epochs, callbacks=(), *, ours=True, logger=False, **options):
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        plugins=[CheckpointIO()] if ours else [],
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        logger=logger,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, **options)
    return model.state_dict()


@pytest.fixture
def disk(monkeypatch):
    """A write stops before its fsync until the plug-in waits for something, and then fails if `error` is set."""
    state = SimpleNamespace(go=threading.Event(), error=None, waits=0, is_direct=False)
    finish, blocks_until, settle = LocalSink.finish, writer.blocks_until, writer.BackgroundWriter._settle

    def held(sink):
        assert state.is_direct or state.go.wait(60)
        if state.error is not None:
            raise state.error
        finish(sink)

    def wait(future):
        state.waits += 1
        state.go.set()
        blocks_until(future)
        state.go.clear()

    def settled(*args):
        settling = settle(*args)
        wait(job_of(settling).outcome)
        return settling

    def write(*args, real=_files.write):
        state.is_direct = threading.current_thread() is threading.main_thread()
        real(*args)

    monkeypatch.setattr(_files, "write", write)
    monkeypatch.setattr(LocalSink, "finish", held)
    monkeypatch.setattr(writer, "blocks_until", wait)
    monkeypatch.setattr(writer.BackgroundWriter, "_settle", settled)
    yield state
    state.go.set()


@pytest.fixture
def routine(monkeypatch):
    """Every save counts as a routine one of ModelCheckpoint."""
    kept = []
    monkeypatch.setattr(_readers, "unwatched_saver", lambda _: kept.append(ModelCheckpoint()) or kept[-1])


def round_trip(value, path):
    plugin = CheckpointIO()
    plugin.save_checkpoint({"value": value}, path)
    return plugin.load_checkpoint(path, weights_only=False)["value"]


@pytest.mark.parametrize("save_last", [True, "link"])
def test_fit_resumes_to_the_same_weights(tmp_path, save_last):
    def callbacks():
        best = ModelCheckpoint(tmp_path / "run", monitor="score", mode="max", save_top_k=2, save_last=save_last)
        return [best, EarlyStopping("score", mode="max"), Timer()]

    settings = {"args": Namespace(data=Path("data")), "mode": Mode.FAST, "optimizer": torch.optim.Adam}
    fit(Model(0, **settings), 2, callbacks())
    resumed = fit(Model(1, **settings), 4, callbacks(), ckpt_path="last", weights_only=False)
    torch.testing.assert_close(resumed, fit(Model(0), 4, ours=False), rtol=0, atol=0)
    assert sorted(os.listdir(tmp_path / "run")) == ["epoch=2-step=9.ckpt", "epoch=3-step=12.ckpt", "last.ckpt"]
    last = tmp_path / "run" / "last.ckpt"
    assert torch.load(last, weights_only=False)["hyper_parameters"] == {"seed": 1, **settings}


@pytest.mark.parametrize("ours_first", [False, True])
def test_a_run_resumes_bit_for_bit_between_stock_lightning_and_ours(tmp_path, ours_first):
    fit(Model(0), 3, [ModelCheckpoint(tmp_path, save_top_k=-1)], ours=ours_first)
    resumed = fit(Model(1), 4, ours=not ours_first, ckpt_path=tmp_path / "epoch=1-step=6.ckpt")
    torch.testing.assert_close(resumed, fit(Model(0), 4, ours=False), rtol=0, atol=0)


def test_each_stock_way_to_read_opens_the_same_file(tmp_path, monkeypatch):
    for name in "ours", "stock":
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        fit(Model(0), 2, [ModelCheckpoint(tmp_path / "run", save_top_k=-1)], ours=name == "ours")
        (tmp_path / "run").rename("run")
    ours, stock = (tmp_path / name / "run/epoch=0-step=3.ckpt" for name in ("ours", "stock"))
    assert records_of(ours) == records_of(stock)
    weights = torch.load(stock)["state_dict"]
    for found in (
        torch.load(ours, mmap=True)["state_dict"],
        Model.load_from_checkpoint(ours).state_dict(),
        lightning.Fabric(accelerator="cpu").load(ours)["state_dict"],
        at.load(ours).result()["state_dict"],
    ):
        torch.testing.assert_close(found, weights, rtol=0, atol=0)


def records_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist() if "/data" in name}


@pytest.mark.filterwarnings("ignore")
def test_the_command_line_of_lightning_resumes(tmp_path, monkeypatch):
    from lightning.pytorch.cli import LightningCLI

    class Small(Model):
        def __init__(self, seed: int = 0):
            super().__init__(seed)

    options = ["plugins+=asynctensor.integrations.lightning.CheckpointIO", f"default_root_dir={tmp_path}"]
    options += ["accelerator=cpu", "logger=false", "enable_progress_bar=false", "enable_model_summary=false"]
    arguments = ["fit", "--seed_everything=false", *(f"--trainer.{each}" for each in options)]
    LightningCLI(Small, args=[*arguments, "--trainer.max_epochs=1"], save_config_callback=None)
    arguments += ["--trainer.max_epochs=2", f"--ckpt_path={next(tmp_path.rglob('*.ckpt'))}"]
    resumed = LightningCLI(Small, args=arguments, save_config_callback=None).model.state_dict()
    torch.testing.assert_close(resumed, fit(Model(0), 2, ours=False), rtol=0, atol=0)


@pytest.mark.parametrize("reader", [None, "attribute", "logger", "subclass", "own save", "signal"])
def test_only_a_save_that_nobody_looks_at_is_left_to_the_background(tmp_path, disk, reader):
    found = []

    def look():
        found.append((tmp_path / "epoch=0-step=3.ckpt").exists())

    class Logger(DummyLogger):
        def after_save_checkpoint(self, callback):
            look()

    class Subclass(ModelCheckpoint):
        def _save_checkpoint(self, *arguments):
            super()._save_checkpoint(*arguments)
            look()

    class Watch(lightning.Callback):
        def on_train_epoch_start(self, trainer, _):
            if trainer.current_epoch != 1:
                return
            if reader == "attribute":
                assert trainer.checkpoint_callback.best_model_path
            elif reader == "own save":
                trainer.save_checkpoint(tmp_path / "own.ckpt")
            elif reader == "signal":  # as SLURM's
                previous = signal.signal(signal.SIGUSR1, lambda *_: trainer.save_checkpoint(tmp_path / "own.ckpt"))
                signal.raise_signal(signal.SIGUSR1)
                signal.signal(signal.SIGUSR1, previous)
            assert (tmp_path / "own.ckpt").exists() == (reader in ("own save", "signal"))
            look()

        def on_train_end(self, *_):
            assert (tmp_path / "epoch=1-step=6.ckpt").exists()

    saver = (Subclass if reader == "subclass" else ModelCheckpoint)(tmp_path, save_top_k=-1)
    fit(Model(0), 2, [Watch(), saver], logger=Logger() if reader == "logger" else DummyLogger())
    assert set(found) == {reader is not None}


def test_a_requeue_that_interrupts_model_checkpoint_finds_its_file(tmp_path, disk, monkeypatch):
    found = []

    def scontrol(command):
        found.append((tmp_path / "hpc_ckpt_1.ckpt").exists())
        return 0

    class Signal(lightning.Callback):
        def on_train_start(self, trainer, _):
            # Lightning's handler runs on top of the hook's frame, as when the signal arrives there.
            handler = functools.partial(trainer._signal_connector._slurm_sigusr_handler_fn, signal.SIGUSR1)
            monkeypatch.setattr(saver, "_should_skip_saving_checkpoint", handler)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setattr("lightning.pytorch.trainer.connectors.signal_connector.call", scontrol)
    saver = ModelCheckpoint(tmp_path)
    fit(Model(0), 1, [Signal(), saver])
    assert found[0]


def test_model_checkpoint_does_not_reuse_the_name_of_a_file_being_written(tmp_path, disk):
    fit(Model(0), 3, [ModelCheckpoint(tmp_path, "best", monitor="score", save_top_k=3)])
    epochs = {file.name: at.load(file).result()["epoch"] for file in tmp_path.iterdir()}
    assert epochs == {"best.ckpt": 0, "best-v1.ckpt": 1, "best-v2.ckpt": 2}


def test_model_checkpoint_is_wrapped_only_from_a_save_until_the_teardown(tmp_path, routine):
    def is_wrapped():
        return hasattr(ModelCheckpoint.file_exists, "__wrapped__") or "best_model_path" in vars(ModelCheckpoint)

    gc.collect()  # the plug-ins that other tests have dropped
    first, second = CheckpointIO(), CheckpointIO()
    first.teardown()
    assert not is_wrapped()
    first.save_checkpoint({}, tmp_path / "first.ckpt")
    second.save_checkpoint({}, tmp_path / "second.ckpt")
    first.teardown()
    assert is_wrapped()
    second.teardown()
    assert not is_wrapped()


def test_a_link_stays_on_the_last_file_that_was_written(tmp_path, disk):
    class Fill(lightning.Callback):
        def on_train_epoch_start(self, trainer, _):
            if trainer.current_epoch == 1:
                disk.error = OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="No space"):
        fit(Model(0), 3, [Fill(), ModelCheckpoint(tmp_path, save_last="link", enable_version_counter=False)])
    assert torch.load(tmp_path / "last.ckpt")["epoch"] == 0


def test_a_background_failure_ends_the_run(tmp_path, disk):
    disk.error = OSError(errno.ENOSPC, "No space left on device")
    with pytest.raises(OSError, match="No space"):
        fit(Model(0), 2, [ModelCheckpoint(tmp_path)])
    assert not os.listdir(tmp_path)


def test_fabric(tmp_path):
    fabric = lightning.Fabric(accelerator="cpu", plugins=[CheckpointIO()])
    saved, state = Model(0).net, {"model": Model(1).net, "step": 0}
    fabric.save(tmp_path / "a.ckpt", {"model": saved, "step": 7})
    fabric.load(tmp_path / "a.ckpt", state)
    torch.testing.assert_close(state["model"].state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert state["step"] == 7


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu(torch=True))])
def test_saves_are_snapshots_in_bounded_memory_and_loads_wait_for_them(tmp_path, disk, routine, monkeypatch, device):
    made, real = [], host_memory.HostBlock
    monkeypatch.setattr(host_memory, "HostBlock", lambda *args, **kw: made.append(real(*args, **kw)) or made[-1])
    plugin, state = CheckpointIO(), {"w": torch.zeros(MIB, device=device), "log": Namespace(steps=[])}
    for step in range(5):
        plugin.save_checkpoint(state, tmp_path / f"{step}.ckpt")
        state["w"] += 1
        state["log"].steps.append(step)
        assert step > 1 or (disk.waits, list(tmp_path.glob("*.ckpt"))) == (0, [])
    assert len(made) == 2
    for step in reversed(range(5)):
        saved = plugin.load_checkpoint(tmp_path / f"{step}.ckpt", map_location=device, weights_only=False)
        assert (saved["w"] == step).all() and saved["w"].device == torch.device(device)
        assert saved["log"].steps == list(range(step))
    plugin.teardown()
    eventually(lambda: all(block._memory is None for block in made))


@pytest.mark.parametrize("fails", [False, True])
def test_a_checkpoint_is_removed_only_when_the_next_is_on_disk(tmp_path, disk, routine, fails):
    plugin, old = CheckpointIO(), tmp_path / "old.ckpt"
    old.touch()
    plugin.save_checkpoint({"w": torch.ones(2)}, tmp_path / "new.ckpt")
    plugin.remove_checkpoint(old)
    assert old.exists()
    if fails:
        disk.error = OSError(errno.EIO, "Input/output error")
        with pytest.raises(OSError, match="Input/output"):
            plugin.teardown()
    plugin.teardown()
    (left,) = tmp_path.iterdir()
    assert left.name == ("old.ckpt" if fails else "new.ckpt")
    plugin.remove_checkpoint(left)
    assert not left.exists()
    with pytest.raises(FileNotFoundError):
        plugin.load_checkpoint(left)


@pytest.mark.parametrize("call", ["load_checkpoint", "remove_checkpoint"])
def test_the_next_call_raises_a_failure_once(tmp_path, routine, call):
    plugin, good = CheckpointIO(), tmp_path / "good.ckpt"
    plugin.save_checkpoint({"epoch": 1}, good)
    plugin.save_checkpoint({"epoch": 2}, good / "inside_a_file.ckpt")
    eventually(lambda: plugin._writer.is_idle)
    with pytest.raises(NotADirectoryError):
        getattr(plugin, call)(good)
    assert plugin.load_checkpoint(good) == {"epoch": 1}


def test_a_pickled_plugin_finds_what_the_original_was_writing(tmp_path, disk, routine):
    plugin = CheckpointIO(storage_options={"region": "only for URLs"})
    plugin.save_checkpoint({"epoch": 1}, tmp_path / "a.ckpt")
    twin = pickle.loads(pickle.dumps(plugin))
    assert (tmp_path / "a.ckpt").exists()
    assert twin.load_checkpoint(tmp_path / "a.ckpt", map_location=lambda storage, _: storage) == {"epoch": 1}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_finishes_its_save_before_it_exits(tmp_path, routine):
    plugin, state = CheckpointIO(), {"w": torch.ones(MIB)}
    plugin.save_checkpoint(state, tmp_path / "parent.ckpt")
    fork = multiprocessing.get_context("fork")
    worker = fork.Process(target=plugin.save_checkpoint, args=(state, tmp_path / "child.ckpt"))
    worker.start()
    worker.join()
    assert worker.exitcode == 0
    for name in ("parent.ckpt", "child.ckpt"):
        assert torch.equal(plugin.load_checkpoint(tmp_path / name)["w"], state["w"])


def test_arrays_keep_their_kind_wherever_they_are(tmp_path):
    value = Namespace(numpy=np.arange(3), by_float={0.5: torch.ones(2)}, other=UserDict(a=torch.tensor(1)))
    saved = round_trip(value, tmp_path / "a.ckpt")
    assert type(saved.numpy) is np.ndarray and saved.numpy.tolist() == [0, 1, 2]
    torch.testing.assert_close([saved.by_float, saved.other], [value.by_float, value.other])


@pytest.mark.filterwarnings("ignore:.*(quantize|[Ss]parse|TypedStorage)")
def test_any_value_is_pickled_as_by_pytorch(tmp_path, routine):
    base, circle = torch.arange(12.0), Namespace()
    circle.again = circle
    value = [
        *(Namespace(path=Path("a")), Mode.FAST, Point(1, Path("y")), Config(3, Mode.FAST), AttributeDict(lr=0.1)),
        *(functools.partial(torch.optim.Adam, lr=0.1), torch.nn.Linear(2, 2), circle, base, base[3:].view(3, 3).T),
        *(base.to_sparse(), base.to(torch.float8_e4m3fn), base.to("meta"), base.to(torch.complex64).conj()),
        *(torch.quantize_per_tensor(base, 0.5, 0, torch.qint8), torch.zeros(0), base.clone().untyped_storage()),
    ]
    loaded = round_trip(value, tmp_path / "ours.ckpt")
    torch.save({"value": value}, tmp_path / "stock.ckpt")
    assert records_of(tmp_path / "ours.ckpt") == records_of(tmp_path / "stock.ckpt")
    assert loaded[9].data_ptr() == loaded[8][3:].data_ptr()
    with pytest.raises(pickle.UnpicklingError, match="weights_only"):
        CheckpointIO().load_checkpoint(tmp_path / "ours.ckpt")


def test_what_cannot_be_pickled_is_refused_at_the_call(tmp_path, routine):
    with pytest.raises(TypeError, match="cannot pickle"):
        CheckpointIO().save_checkpoint({"lock": threading.Lock()}, tmp_path / "a.ckpt")
    assert not os.listdir(tmp_path)


def test_a_damaged_tensor_is_refused(tmp_path):
    round_trip(torch.full([64], 7, dtype=torch.uint8), path := tmp_path / "a.ckpt")
    path.write_bytes(path.read_bytes().replace(b"\7" * 64, b"\7" * 63 + b"\6"))
    with pytest.raises(at.ChecksumError, match="data/0"):
        CheckpointIO().load_checkpoint(path)


def test_what_else_stock_lightning_does_with_paths(tmp_path):
    plugin = CheckpointIO()
    torch.save({"w": torch.ones(3)}, tmp_path / "legacy.ckpt", _use_new_zipfile_serialization=False)
    assert plugin.load_checkpoint(tmp_path / "legacy.ckpt", {"cuda:0": "cpu"})["w"].tolist() == [1, 1, 1]
    assert round_trip(5, "memory://run/a.ckpt") == 5
    plugin.remove_checkpoint("memory://run/a.ckpt")
    (tmp_path / "sharded.ckpt/inner").mkdir(parents=True)
    plugin.remove_checkpoint(tmp_path / "sharded.ckpt")
    assert os.listdir(tmp_path) == ["legacy.ckpt"]


@pytest.mark.parametrize(
    ("tag", "parts", "expected"),
    [
        ("pairs", ["ordered", [0.5], [1]], OrderedDict({0.5: 1})),
        ("attribute_dict", {"lr": 1}, AttributeDict(lr=1)),
        ("defaultdict", ["list", {"a": [1]}], defaultdict(list, a=[1])),
        ("torch_size", [2, 3], torch.Size([2, 3])),
        ("enum", [f"{__name__}:Mode", "FAST"], Mode.FAST),
        ("definition", "torch.optim.adam:Adam", torch.optim.Adam),
        ("named_tuple", [f"{__name__}:Point", {"x": 1, "y": 2}], Point(1, 2)),
        ("dataclass", [f"{__name__}:Config", {"width": 1, "mode": 2}], Config(1, 2)),
    ],
)
def test_the_values_of_the_first_release(tmp_path, tag, parts, expected):
    tree = {"a": {"__asynctensor__": tag, "value": parts}}
    at.save(tree, tmp_path / "a.ckpt", format="safetensors", metadata={"asynctensor_lightning": "1"}).result()
    actual = CheckpointIO().load_checkpoint(tmp_path / "a.ckpt")["a"]
    assert (type(actual), actual) == (type(expected), expected)


@pytest.mark.parametrize(
    ("version", "tag", "value", "message"),
    [
        ("2", "set", [], "format version 2"),
        ("1", "hologram", [], "unknown kind 'hologram'"),
        ("1", "range", "x", "cannot be made again"),
        ("1", "definition", "colorsys_unimported:f", "import its module"),
        ("1", "enum", ["builtins:print", 1], "no longer what it was"),
        ("1", "dataclass", ["threading:Event", {}], "no longer what it was"),
    ],
)
def test_files_that_cannot_be_read(tmp_path, version, tag, value, message):
    tree = {"a": {"__asynctensor__": tag, "value": value}}
    at.save(tree, tmp_path / "a.ckpt", format="safetensors", metadata={"asynctensor_lightning": version}).result()
    modules = set(sys.modules)
    with pytest.raises(at.FormatError, match=message):
        CheckpointIO().load_checkpoint(tmp_path / "a.ckpt")
    assert all(name.startswith("asynctensor") for name in set(sys.modules) - modules)


@pytest.mark.parametrize("make", [torch.ones, np.ones])
@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)])
def test_scalars_and_empty_arrays_keep_their_kind(tmp_path, make, shape):
    for values in ([make(shape), make(5), make(shape), make(3), make(shape)], [make(shape)], []):
        for actual, expected in zip(round_trip(values, tmp_path / "a.ckpt"), values, strict=True):
            assert type(actual) is type(expected)
            torch.testing.assert_close(actual, expected)


def test_tensors_keep_their_dim_order(tmp_path):
    moment = torch.randn(5, 3, 2, 4).to(memory_format=torch.channels_last)
    plugin = CheckpointIO()
    plugin.save_checkpoint({"optimizer_states": [{"state": {0: {"exp_avg": moment}}}]}, tmp_path / "a.ckpt")
    loaded = plugin.load_checkpoint(tmp_path / "a.ckpt")["optimizer_states"][0]["state"][0]["exp_avg"]
    plugin.teardown()
    assert (loaded.stride(), torch.equal(loaded, moment)) == (moment.stride(), True)
