"""`CheckpointIO` with the real Trainer, and by itself."""

import dataclasses
import datetime
import enum
import errno
import gc
import multiprocessing
import os
import pickle
import re
import sys
import threading
from argparse import Namespace
from collections import Counter, OrderedDict, UserDict, defaultdict, deque
from decimal import Decimal
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from safetensors import safe_open

import asynctensor as at
from asynctensor._background import host_memory, writer
from asynctensor._runtime.transfer import job_of
from asynctensor._stores.local.sink import LocalSink
from tests.support import MIB, eventually

torch = pytest.importorskip("torch")
lightning = pytest.importorskip("lightning")

from lightning.fabric.utilities.data import AttributeDict  # noqa: E402
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, Timer  # noqa: E402

from asynctensor.integrations.lightning import CheckpointIO  # noqa: E402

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


def fit(model, epochs, callbacks=(), *, ours=True, ckpt_path=None):
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        plugins=[CheckpointIO()] if ours else [],
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, ckpt_path=ckpt_path)
    return model.state_dict()


@pytest.fixture
def disk(monkeypatch):
    """A write stops before its fsync until the plug-in waits for something, and then fails if `error` is set."""
    state = SimpleNamespace(go=threading.Event(), error=None, waits=0)
    finish, blocks_until, settle = LocalSink.finish, writer.blocks_until, writer.BackgroundWriter._settle

    def held(sink):
        assert state.go.wait(60)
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

    monkeypatch.setattr(LocalSink, "finish", held)
    monkeypatch.setattr(writer, "blocks_until", wait)
    monkeypatch.setattr(writer.BackgroundWriter, "_settle", settled)
    yield state
    state.go.set()


def round_trip(value, path):
    plugin = CheckpointIO()
    plugin.save_checkpoint({"value": value}, path)
    return plugin.load_checkpoint(path)["value"]


@pytest.mark.parametrize("save_last", [True, "link"])
def test_fit_resumes_to_the_same_weights(tmp_path, save_last):
    def callbacks():
        best = ModelCheckpoint(tmp_path / "run", monitor="score", mode="max", save_top_k=2, save_last=save_last)
        return [best, EarlyStopping("score", mode="max"), Timer()]

    settings = {"args": Namespace(data=Path("data")), "mode": Mode.FAST, "optimizer": torch.optim.Adam}
    fit(Model(0, **settings), 2, callbacks())
    resumed = fit(Model(1, **settings), 4, callbacks(), ckpt_path="last")
    torch.testing.assert_close(resumed, fit(Model(0), 4, ours=False), rtol=0, atol=0)
    assert sorted(os.listdir(tmp_path / "run")) == ["epoch=2-step=9.ckpt", "epoch=3-step=12.ckpt", "last.ckpt"]
    last = tmp_path / "run" / "last.ckpt"
    assert CheckpointIO().load_checkpoint(last)["hyper_parameters"] == {"seed": 1, **settings}
    with safe_open(last, "pt") as file:
        assert torch.equal(file.get_tensor("state_dict.net.0.weight"), resumed["net.0.weight"])


def test_fit_resumes_from_a_checkpoint_of_torch_save(tmp_path):
    fit(Model(0, args=Namespace(data=Path("data"))), 2, [ModelCheckpoint(tmp_path, save_last=True)], ours=False)
    resumed = fit(Model(1), 4, ckpt_path=tmp_path / "last.ckpt")
    torch.testing.assert_close(resumed, fit(Model(0), 4, ours=False), rtol=0, atol=0)


def test_model_checkpoint_does_not_reuse_the_name_of_a_file_being_written(tmp_path, disk):
    fit(Model(0), 3, [ModelCheckpoint(tmp_path, "best", monitor="score", save_top_k=3)])
    epochs = {file.name: at.load(file).result()["epoch"] for file in tmp_path.iterdir()}
    assert epochs == {"best.ckpt": 0, "best-v1.ckpt": 1, "best-v2.ckpt": 2}


def test_model_checkpoint_is_wrapped_only_from_a_save_until_the_teardown(tmp_path):
    def is_wrapped():
        return hasattr(ModelCheckpoint.file_exists, "__wrapped__")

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


def test_a_link_to_the_last_checkpoint_never_dangles(tmp_path, disk):
    found = []

    class Watched(ModelCheckpoint):
        def on_train_epoch_end(self, *arguments):
            super().on_train_epoch_end(*arguments)
            found.append((tmp_path / "last.ckpt").exists())

    fit(Model(0), 2, [Watched(tmp_path, save_last="link")])
    assert found == [True, True]


def test_a_background_failure_ends_the_run(tmp_path, disk):
    disk.error = OSError(errno.ENOSPC, "No space left on device")
    with pytest.raises(OSError, match="No space"):
        fit(Model(0), 1, [ModelCheckpoint(tmp_path)])
    assert not os.listdir(tmp_path)


def test_fabric(tmp_path):
    fabric = lightning.Fabric(accelerator="cpu", plugins=[CheckpointIO()])
    saved, state = Model(0).net, {"model": Model(1).net, "step": 0}
    fabric.save(tmp_path / "a.ckpt", {"model": saved, "step": 7})
    fabric.load(tmp_path / "a.ckpt", state)
    torch.testing.assert_close(state["model"].state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert state["step"] == 7


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu(torch=True))])
def test_saves_are_snapshots_in_bounded_memory_and_loads_wait_for_them(tmp_path, disk, monkeypatch, device):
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
        saved = plugin.load_checkpoint(tmp_path / f"{step}.ckpt", map_location=device)
        assert (saved["w"] == step).all() and saved["w"].device == torch.device(device)
        assert saved["log"].steps == list(range(step))
    plugin.teardown()
    eventually(lambda: all(block._memory is None for block in made))


@pytest.mark.parametrize("fails", [False, True])
def test_a_checkpoint_is_removed_only_when_the_next_is_on_disk(tmp_path, disk, fails):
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
def test_the_next_call_raises_a_failure_once(tmp_path, call):
    plugin, good = CheckpointIO(), tmp_path / "good.ckpt"
    plugin.save_checkpoint({"epoch": 1}, good)
    plugin.save_checkpoint({"epoch": 2}, good / "inside_a_file.ckpt")
    eventually(lambda: plugin._writer.is_idle)
    with pytest.raises(NotADirectoryError):
        getattr(plugin, call)(good)
    assert plugin.load_checkpoint(good) == {"epoch": 1}


def test_a_pickled_plugin_finds_what_the_original_was_writing(tmp_path, disk):
    plugin = CheckpointIO(storage_options={"region": "only for URLs"})
    plugin.save_checkpoint({"epoch": 1}, tmp_path / "a.ckpt")
    twin = pickle.loads(pickle.dumps(plugin))
    assert (tmp_path / "a.ckpt").exists()
    assert twin.load_checkpoint(tmp_path / "a.ckpt", map_location=lambda storage, _: storage) == {"epoch": 1}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_finishes_its_save_before_it_exits(tmp_path):
    plugin, state = CheckpointIO(), {"w": torch.ones(MIB)}
    plugin.save_checkpoint(state, tmp_path / "parent.ckpt")
    fork = multiprocessing.get_context("fork")
    worker = fork.Process(target=plugin.save_checkpoint, args=(state, tmp_path / "child.ckpt"))
    worker.start()
    worker.join()
    assert worker.exitcode == 0
    for name in ("parent.ckpt", "child.ckpt"):
        assert torch.equal(plugin.load_checkpoint(tmp_path / name)["w"], state["w"])


def test_common_values_come_back_as_they_were(tmp_path):
    values = [
        *(Namespace(a=Namespace(b=Path("/x"))), SimpleNamespace(a=1), AttributeDict(lr=0.1), PurePosixPath("a/b")),
        *(Mode.FAST, re.I | re.M, Point(1, Path("y")), Config(3, Mode.FAST)),
        *({1, (2, 3)}, frozenset("a"), deque([1], 4), range(1, 9, 2), slice(None, 3), 1 + 2j, bytearray(b"x")),
        *(torch.bfloat16, torch.channels_last, torch.device("cuda:1"), torch.Size([2, 3]), np.dtype("int16")),
        *(torch.nn.ReLU, torch.nn.functional.gelu, torch.relu, np.float32, np.float32(2), Decimal("0.1")),
        *(datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC), datetime.date(2020, 1, 2), datetime.timedelta(1, 2)),
        *({0.5: 1, (1, 2): 2, None: 3, Mode.FAST: 4}, OrderedDict({1.5: 1}), Counter({3: 1}), Counter({0.5: 1})),
        *(defaultdict(list, a=[1]), defaultdict(None), {"__asynctensor__": "set", "value": []}, float("inf"), 2**80),
    ]
    for actual, expected in zip(round_trip(values, tmp_path / "a.ckpt"), values, strict=True):
        assert (type(actual), actual) == (type(expected), expected)


def test_arrays_keep_their_kind_wherever_they_are(tmp_path):
    value = Namespace(numpy=np.arange(3), by_float={0.5: torch.ones(2)}, other=UserDict(a=torch.tensor(1)))
    saved = round_trip(value, tmp_path / "a.ckpt")
    assert type(saved.numpy) is np.ndarray and saved.numpy.tolist() == [0, 1, 2]
    torch.testing.assert_close([saved.by_float, saved.other], [value.by_float, dict(value.other)])


@pytest.mark.parametrize("bad", [torch.nn.ReLU(), lambda: 0, defaultdict(lambda: 0), Namespace(inner=object())])
def test_other_values_are_refused_by_name_at_the_call(tmp_path, bad):
    with pytest.raises(TypeError, match=r"'hyper_parameters\.odd(\.inner)?' is a .*save_hyperparameters\(ignore="):
        CheckpointIO().save_checkpoint({"hyper_parameters": {"odd": bad}}, tmp_path / "a.ckpt")
    assert not os.listdir(tmp_path)


def test_a_value_that_contains_itself(tmp_path):
    value = Namespace()
    value.again = value
    with pytest.raises(at.LimitError, match="contain itself"):
        round_trip(value, tmp_path / "a.ckpt")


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
