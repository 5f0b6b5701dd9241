import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import asynctensor as at
from asynctensor._background import DcpFolder
from asynctensor._formats.checkpoint import dcp_metadata
from asynctensor.integrations.dcp import Checkpointer, Reader, Writer
from tests.integrations import stored_ranks
from tests.support import ONE_THREAD, ROOT

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class Unreadable:
    pass


def state(step):
    return {"w": torch.full((4, 3), float(step)), "step": step}


def test_fsdp_resumes_bit_for_bit_after_a_kill_and_on_another_number_of_ranks(tmp_path):
    def same(first, second):
        return all(
            torch.equal(*pair) for pair in zip(*(torch.load(tmp_path / x) for x in (first, second)), strict=True)
        )

    command = [sys.executable, "-m", "tests.integrations.fsdp_run", tmp_path]
    subprocess.run(command, cwd=ROOT, env=os.environ | ONE_THREAD, check=True)
    assert same("resumed.end", "unbroken.end")
    assert same("three.restored", "unbroken.end")
    assert Checkpointer(tmp_path / "run").steps() == [6, 7]
    for step in range(1, 7):
        state = at.load(Checkpointer(tmp_path / "unbroken").path(step)).result()
        moments = [state["optimizer"]["state"][name]["exp_avg"] for name in state["model"]]
        expected = torch.load(tmp_path / f"unbroken.{step}")
        torch.testing.assert_close([*state["model"].values(), *moments], expected, rtol=0, atol=0)


def test_a_whole_run_on_a_mesh_is_killed_preempted_and_resized():
    command = [sys.executable, "-m", "tests.integrations.whole_run", "tp"]
    subprocess.run(command, cwd=ROOT, env=os.environ | ONE_THREAD, check=True)


def test_the_dicts_of_out_get_the_steps_values(tmp_path):
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(
            1, {"groups": [{"lr": 0.5}], "seen": {1: 2}, "w": torch.ones(2), "grown": np.ones(3)}
        ).result()
        group = {"lr": 0.0}
        out = {"groups": [group], "seen": {7: 0}, "w": torch.zeros(2, dtype=torch.half), "grown": np.zeros(0)}
        checkpointer.restore(out=out)
    assert (group, out["seen"], out["w"].tolist(), len(out["grown"])) == ({"lr": 0.5}, {1: 2}, [1, 1], 3)
    with checkpointer:
        checkpointer.save(2, {"a": {1: 1}, "b": {2: 2}}).result()
        assert checkpointer.restore(out={"a": (empty := {}), "b": empty}).result()[1] == {"a": {1: 1}, "b": {2: 2}}


@pytest.mark.parametrize("kind", [Checkpointer, at.Checkpointer])
def test_out_keeps_a_value_that_the_step_lacks(tmp_path, kind):
    with kind(tmp_path) as checkpointer:
        checkpointer.save(1, {"model": torch.nn.ReLU(), "runs": [{"step": 1}]}).result()
        out = {"model": torch.nn.ReLU(), "runs": [{"step": 1, "best": 9}], "epoch": 0}
        before = repr(out)
        assert checkpointer.restore(out=out).result()[1] == {"model": out["model"], "runs": [{"step": 1}]}
        assert repr(out) == before
        assert repr(checkpointer.restore(out=out, missing="keep").result()[1]) == before


def test_a_step_that_dcp_flattened_restores_into_fresh_objects(tmp_path):
    def fresh():
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.Adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "stateless": torch.nn.ReLU()}

    saved, restored = fresh(), fresh()
    saved["model"](torch.ones(2)).sum().backward()
    saved["optimizer"].step()
    checkpointer = Checkpointer(tmp_path)
    dcp.save(saved | {"other": Unreadable()}, storage_writer=Writer(checkpointer.path(1)), no_dist=True)
    checkpointer.restore(out=restored).result()
    torch.testing.assert_close(restored["optimizer"].state_dict()["state"], saved["optimizer"].state_dict()["state"])
    assert restored["optimizer"].state[restored["model"].bias]["step"] == 1
    assert repr(restored["scheduler"].milestones) == "Counter({3: 1})"
    with pytest.raises(at.FormatError, match="nothing in a file is imported or run"):
        checkpointer.restore(out={"other": None}).result()


def test_a_value_that_would_need_a_pickle_is_refused(tmp_path):
    with Checkpointer(tmp_path) as checkpointer:
        with pytest.raises(TypeError, match=r"'other' is a .*Unreadable, which cannot be saved"):
            checkpointer.save(1, {"other": Unreadable()}).result().result()
        assert checkpointer.steps() == []


def test_dcp_loads_a_checkpointers_step(tmp_path):
    def tree(number):
        return state(number) | {"groups": [{"betas": (number, 2)}], "random": ("a", np.full(3, number))}

    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, tree(1)).result()
    dcp.load(loaded := tree(0), storage_reader=Reader(checkpointer.path(1)), no_dist=True)
    assert repr(loaded) == repr(tree(1))


def test_no_tensor_with_a_gap_is_committed_or_read(tmp_path):
    dcp.save(state(1), storage_writer=Writer(tmp_path), no_dist=True)
    folder = DcpFolder(tmp_path, None)
    contents = folder.read()
    contents.items["w"] = contents.items["w"]._replace(shape=(8, 3))
    with pytest.raises(at.FormatError, match="chunks of 'w'"):
        folder.commit(contents, folder.begin(durable=False), lambda: None, durable=False)
    (tmp_path / dcp_metadata.NAME).write_bytes(dcp_metadata.encode(contents))
    with pytest.raises(at.FormatError, match="chunks of 'w'"):
        Reader(tmp_path).read_metadata()


def test_without_overwrite_the_first_save_stays(tmp_path):
    folder = DcpFolder(tmp_path, None)
    overtaken = folder.begin(durable=False, overwrite=False)
    dcp.save(state(1), storage_writer=Writer(tmp_path, overwrite=False), no_dist=True)
    with pytest.raises(dcp.CheckpointException, match="overwrite is False"):
        dcp.save(state(2), storage_writer=Writer(tmp_path, overwrite=False), no_dist=True)
    with pytest.raises(FileExistsError, match="overwrite is False"):
        folder.commit(dcp_metadata.Contents("id", {}), overtaken, lambda: None, durable=False)
    assert at.load(tmp_path).result()["step"] == 1


def test_the_writer_takes_the_tensor_subclasses_that_stock_dcp_does(tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    models = [torch.nn.Linear(32, 16) for _ in range(2)]
    for model in models:
        quantize_(model, Int8WeightOnlyConfig())
    dcp.save(models[0].state_dict(), storage_writer=Writer(tmp_path), no_dist=True)
    dcp.load(models[1].state_dict(), storage_reader=Reader(tmp_path), no_dist=True)
    assert type(models[1].weight) is not torch.nn.Parameter
    assert torch.equal(models[0](x := torch.randn(3, 32)), models[1](x))
    with Checkpointer(tmp_path / "run") as checkpointer:
        dcp.save({"model": models[0]}, storage_writer=Writer(checkpointer.path(1)), no_dist=True)  # as release 0.1 did
        checkpointer.save(2, {"model": models[0]}).result()
        for step in (1, 2):
            for as_out in (lambda model: model, torch.nn.Module.state_dict):
                quantize_(fresh := torch.nn.Linear(32, 16), Int8WeightOnlyConfig())
                checkpointer.restore(step, out={"model": as_out(fresh)}).result()
                assert torch.equal(models[0](x), fresh(x))


def test_a_fresh_optimizer_gets_its_quantized_moments_without_a_pickle(tmp_path, monkeypatch):
    from torchao.optim import AdamW8bit

    def train(optimizer):
        (weight,) = optimizer.param_groups[0]["params"]
        weight.grad = weight.detach().sin()
        with torch.compiler.set_stance("force_eager"):
            optimizer.step()
        return weight

    saved = AdamW8bit([weight := torch.nn.Parameter(torch.randn(64, 64))])
    train(saved)
    fresh = AdamW8bit([torch.nn.Parameter(weight.detach().clone())])
    monkeypatch.setattr(torch, "load", None)
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"optimizer": saved, "w": torch.ones(2)}, changed_by=saved).result()
        checkpointer.restore(out={"optimizer": fresh}).result()
        assert torch.equal(train(fresh), train(saved))
        monkeypatch.setattr(torch.serialization, "get_safe_globals", list)
        with pytest.raises(TypeError, match=r"'optimizer\.state\.0\.exp_avg'.*add_safe_globals"):
            checkpointer.save(2, {"optimizer": saved})
    dcp.load(loaded := {"w": torch.zeros(2)}, storage_reader=Reader(checkpointer.path(1)), no_dist=True)
    assert loaded["w"].tolist() == [1, 1]


def test_what_one_rank_meets_all_ranks_get(tmp_path):
    command = [sys.executable, "-m", "tests.integrations.dcp_checkpointer_ranks", tmp_path]
    subprocess.run(command, cwd=ROOT, env=os.environ | ONE_THREAD, check=True)


@pytest.mark.parametrize("kind", [Checkpointer, at.Checkpointer])
def test_the_stored_step_of_two_ranks_opens_in_one_process(kind):
    first = stored_ranks.sample(0) | {"sharded": stored_ranks.WHOLE}
    with kind(stored_ranks.SAMPLE) as checkpointer:
        assert checkpointer.metrics(7) == {"loss": 0.5}
        assert repr(checkpointer.restore(per_rank="first").result()) == repr((7, first))
        assert repr(at.load(checkpointer.path(7)).result()) == repr(first)
        with pytest.raises(at.MismatchError, match=r"'data\.position', 'data\.seen', 'random'"):
            checkpointer.restore().result()


def test_a_save_by_pytorchs_writer_is_never_passed_over_for_ours(tmp_path):
    dcp.save(state(1), storage_writer=Writer(tmp_path), no_dist=True)
    dcp.save(state(2), checkpoint_id=tmp_path, no_dist=True)
    assert at.load(tmp_path).result()["step"] == 2
    with pytest.raises(at.FormatError, match="PyTorch's own format"):
        Reader(tmp_path).read_metadata()


def test_the_writer_refuses_the_step_of_one_process(tmp_path):
    with at.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state(1)).result()
    with pytest.raises(dcp.CheckpointException, match=r"Holds a step of asynctensor\.Checkpointer"):
        dcp.save(state(2), storage_writer=Writer(checkpointer.path(1)), no_dist=True)


def test_a_live_save_keeps_its_files_when_a_killed_ones_go(tmp_path):
    files = [tmp_path / f"rank00000-0-{digit * 12}.safetensors" for digit in "01"]
    live = DcpFolder(tmp_path, None).begin(durable=False)
    (mark,) = tmp_path.iterdir()
    for is_live in (True, False):
        for file in (*files, mark.with_name(mark.name[:-17] + "0123456789ab.lock")):
            file.touch()
        DcpFolder(tmp_path, None).begin(durable=False).end()
        assert [file.exists() for file in files] == [is_live] * 2
        live.end()


def test_two_different_tensors_never_land_in_one_tied_tensor(tmp_path):
    tied = torch.zeros(4)
    dcp.save({"a": torch.ones(4), "b": torch.ones(4)}, storage_writer=Writer(tmp_path), no_dist=True)
    dcp.load({"a": tied, "b": tied}, storage_reader=Reader(tmp_path), no_dist=True)
    assert tied.tolist() == [1] * 4
    dcp.save({"a": torch.ones(4), "b": torch.arange(4.0)}, storage_writer=Writer(tmp_path), no_dist=True)
    with pytest.raises(dcp.CheckpointException, match="MismatchError"):
        dcp.load({"a": tied, "b": tied}, storage_reader=Reader(tmp_path), no_dist=True)
