"""`Writer` and `Reader` under the real `dcp.save` and `dcp.load`, in one process."""

import errno
import json
import os
import pickle
import threading

import pytest
from safetensors import safe_open

import asynctensor as at
from asynctensor._background import file_plan
from asynctensor._stores.local.path import LocalPath
from asynctensor._stores.local.sink import LocalSink, temporary_name
from tests.support import MIB

torch = pytest.importorskip("torch")

import torch.distributed.checkpoint as dcp  # noqa: E402
from torch.distributed.checkpoint.default_planner import _EmptyStateDictLoadPlanner  # noqa: E402
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict  # noqa: E402

from asynctensor.integrations.dcp import Reader, Writer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
METADATA = "dcp-metadata.json"


def state_of(seed, device="cpu"):
    torch.manual_seed(seed)
    return {
        "model": {
            "weight": torch.randn(300, 70, device=device, requires_grad=True),
            "transposed": torch.randn(9, 5, device=device).T,
            "half": torch.randn(7, device=device).bfloat16(),
            "mask": torch.randn(6, device=device) > 0,
            "empty": torch.empty(0, 3, device=device),
        },
        "layers": [torch.randn(2), torch.tensor(seed)],
        "__metadata__": torch.randn(1),
        "run": {"epoch": seed, "name": f"run {seed}", "betas": (seed / 10, None)},
    }


def assert_state(actual, expected):
    assert actual["run"] == expected["run"]
    torch.testing.assert_close(actual | {"run": 0}, expected | {"run": 0}, rtol=0, atol=0)


def loaded(folder, state=None, **options):
    state = state_of(99) if state is None else state
    dcp.load(state, storage_reader=Reader(folder, **options))
    return state


def cause(failure):
    return failure.value.failures[0][0]


def data_files(folder):
    return sorted(folder.glob("*.safetensors"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu(torch=True))])
def test_round_trip(tmp_path, tiny_chunks, device):
    dcp.save(state_of(1, device), storage_writer=Writer(tmp_path / "new" / "folder"))
    assert_state(loaded(tmp_path / "new" / "folder", state_of(2, device)), state_of(1, device))


def test_files_are_safetensors_and_json(tmp_path):
    dcp.save(state_of(1), storage_writer=Writer(tmp_path))
    (file,) = data_files(tmp_path)
    with safe_open(file, "pt") as data:
        assert torch.equal(data.get_tensor("model.weight"), state_of(1)["model"]["weight"])
    assert json.loads((tmp_path / METADATA).read_text())["items"]["model.weight"]["shape"] == [300, 70]


def test_metadata_is_pytorchs_own_and_rebuilds_the_state(tmp_path):
    ours = dcp.save(state_of(1), storage_writer=Writer(tmp_path / "ours"))
    theirs = dcp.save(state_of(1), checkpoint_id=tmp_path / "theirs")
    read = Reader(tmp_path / "ours").read_metadata()
    assert (read.state_dict_metadata, read.planner_data) == (theirs.state_dict_metadata, theirs.planner_data)
    assert read.storage_meta.save_id == ours.storage_meta.save_id
    state = {}
    _load_state_dict(state, Reader(tmp_path / "ours"), planner=_EmptyStateDictLoadPlanner(), no_dist=True)
    assert_state(state, state_of(1))
    with pytest.raises(at.FormatError, match="FileSystemReader"):
        Reader(tmp_path / "theirs").read_metadata()


def test_a_large_rank_writes_several_files(tmp_path, monkeypatch):
    monkeypatch.setattr(file_plan, "_SMALLEST_FILE", 1)
    dcp.save(state_of(1), storage_writer=Writer(tmp_path))
    assert len(data_files(tmp_path)) > 1
    assert_state(loaded(tmp_path), state_of(1))


def test_an_empty_state(tmp_path):
    dcp.save({}, storage_writer=Writer(tmp_path / "new"))
    assert Reader(tmp_path / "new").read_metadata().state_dict_metadata == {}


def test_checkpoint_id_redirects_and_pickles_keep_their_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    writer, reader = Writer("first"), Reader("first")
    monkeypatch.chdir(tmp_path.parent)
    writer, reader = pickle.loads(pickle.dumps((writer, reader)))
    dcp.save(state_of(1), storage_writer=writer)
    dcp.save(state_of(2), storage_writer=writer, checkpoint_id=tmp_path / "second")
    state = state_of(0)
    dcp.load(state, storage_reader=reader, checkpoint_id=tmp_path / "second")
    assert_state(state, state_of(2))
    assert_state(loaded(tmp_path / "first"), state_of(1))
    assert Writer.validate_checkpoint_id(tmp_path) and not Reader.validate_checkpoint_id("")
    with pytest.raises(TypeError, match="path or a URL"):
        Writer(None)


def test_a_second_save_removes_only_what_saves_made(tmp_path):
    dcp.save(state_of(1), storage_writer=Writer(tmp_path))
    (old,) = data_files(tmp_path)
    crashed = ["rank00007-0-0123456789ab.safetensors", temporary_name(old.name), temporary_name(METADATA)]
    for name in [*crashed, "mine.safetensors"]:
        (tmp_path / name).touch()
    dcp.save(state_of(2), storage_writer=Writer(tmp_path))
    (new,) = set(os.listdir(tmp_path)) - {METADATA, "mine.safetensors"}
    assert new != old.name and (tmp_path / "mine.safetensors").exists()
    assert_state(loaded(tmp_path), state_of(2))


@pytest.mark.parametrize("file", ["safetensors", "json"])
@pytest.mark.parametrize(("method", "takes_effect"), [("finish", False), ("publish", False), ("publish", True)])
def test_a_failed_save_leaves_one_whole_checkpoint(tmp_path, monkeypatch, file, method, takes_effect):
    dcp.save(state_of(1), storage_writer=Writer(tmp_path))
    before, real = os.listdir(tmp_path), getattr(LocalSink, method)

    def failing(sink):
        if takes_effect or not sink.name.endswith(file):
            real(sink)
        if sink.name.endswith(file):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(LocalSink, method, failing)
    with pytest.raises(dcp.CheckpointException) as failure:
        dcp.save(state_of(2), storage_writer=Writer(tmp_path))
    assert cause(failure).errno == errno.ENOSPC
    committed = takes_effect and file == "json"
    assert_state(loaded(tmp_path), state_of(2 if committed else 1))
    assert file == "json" or sorted(os.listdir(tmp_path)) == sorted(before)
    monkeypatch.undo()
    dcp.save(state_of(3), storage_writer=Writer(tmp_path))
    assert len(os.listdir(tmp_path)) == 2


def test_a_save_that_is_overtaken_fails_and_leaves_the_newer_one(tmp_path):
    class Overtaken(Writer):
        def finish(self, metadata, results):
            dcp.save(state_of(2), storage_writer=Writer(tmp_path))
            super().finish(metadata, results)

    with pytest.raises(dcp.CheckpointException, match="one save at a time"):
        dcp.save(state_of(1), storage_writer=Overtaken(tmp_path))
    assert_state(loaded(tmp_path), state_of(2))


def test_background_saves_may_share_a_writer(tmp_path):
    both_planned = threading.Barrier(2)

    class Abreast(Writer):
        def write_data(self, plan, planner):
            both_planned.wait(60)
            return super().write_data(plan, planner)

    writer = Abreast(tmp_path)
    saves = [dcp.async_save(state_of(n), storage_writer=writer, checkpoint_id=tmp_path / str(n)) for n in (1, 2)]
    for seed, save in enumerate(saves, 1):
        save.result()
        assert_state(loaded(tmp_path / str(seed)), state_of(seed))


@pytest.mark.parametrize("bad", [torch.ones(2, dtype=torch.complex128), torch.ones(2, device="meta")])
def test_a_tensor_that_cannot_be_stored_is_named(tmp_path, bad):
    with pytest.raises(dcp.CheckpointException) as failure:
        dcp.save({"odd": {"one": bad}}, storage_writer=Writer(tmp_path))
    assert "odd.one" in str(cause(failure)) and not os.listdir(tmp_path)


def test_planner_data_is_never_pickled(tmp_path):
    class Planner(dcp.DefaultSavePlanner):
        def create_global_plan(self, plans):
            plans, metadata = super().create_global_plan(plans)
            metadata.planner_data = {"when": threading.Event}
            return plans, metadata

    with pytest.raises(dcp.CheckpointException, match=r"planner_data\.when"):
        dcp.save(state_of(1), storage_writer=Writer(tmp_path), planner=Planner())
    assert not os.listdir(tmp_path)


def test_casts_and_tied_destinations(tmp_path):
    values = torch.arange(6.0)
    state = {"narrow": values, "count": values.long(), "a": values, "b": values}
    dcp.save(state, storage_writer=Writer(tmp_path))
    tied = torch.zeros(6)
    state = loaded(tmp_path, {"narrow": torch.zeros(6).half(), "count": torch.zeros(6), "a": tied, "b": tied})
    assert [tensor.tolist() for tensor in state.values()] == [values.tolist()] * 4
    with pytest.raises(dcp.CheckpointException, match=r"'narrow' is torch\.float32 .* torch\.int64 cannot hold"):
        loaded(tmp_path, {"narrow": values.long()})


def test_a_planner_may_lend_one_buffer_for_every_item(tmp_path):
    scratch = torch.empty(4)

    class Planner(dcp.DefaultLoadPlanner):
        def resolve_tensor(self, item):
            return scratch

        def commit_tensor(self, item, tensor):
            super().resolve_tensor(item).copy_(tensor)

    dcp.save({str(n): torch.full((4,), float(n)) for n in range(3)}, storage_writer=Writer(tmp_path))
    state = {str(n): torch.empty(4) for n in range(3)}
    dcp.load(state, storage_reader=Reader(tmp_path), planner=Planner())
    assert [tensor.tolist() for tensor in state.values()] == [[n] * 4 for n in range(3)]


def test_only_the_blocks_that_are_needed_are_read_and_each_once(tmp_path):
    small = {f"small{n}": torch.full((100,), float(n)) for n in range(200)}
    dcp.save(small | {"large": torch.zeros(3 * MIB)}, storage_writer=Writer(tmp_path / "saved"))
    wanted = {name: torch.empty(100) for name in list(small)[::2]}
    with at.trace(tmp_path / "trace.json"):
        loaded(tmp_path / "saved", wanted)
    assert all(torch.equal(tensor, small[name]) for name, tensor in wanted.items())
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["args"]["bytes"] for event in events if event["name"] == "read") == 4 * MIB


def test_damaged_and_missing_data(tmp_path):
    dcp.save({"w": torch.zeros(10)}, storage_writer=Writer(tmp_path))
    (file,) = data_files(tmp_path)
    file.write_bytes(file.read_bytes()[:-1] + b"\x40")
    with pytest.raises(dcp.CheckpointException) as failure:
        loaded(tmp_path, {"w": torch.ones(10)})
    assert isinstance(cause(failure), at.ChecksumError) and file.name in str(cause(failure))
    assert loaded(tmp_path, {"w": torch.ones(10)}, verify=False)["w"].tolist() == [0] * 9 + [2]
    for other, message in (({"v": torch.ones(10)}, "which lacks it"), ({"w": torch.ones(9)}, "not what the metadata")):
        at.save(other, file).result()
        with pytest.raises(dcp.CheckpointException, match=message):
            loaded(tmp_path, {"w": torch.ones(10)})
    file.unlink()
    with pytest.raises(dcp.CheckpointException, match="A data file is gone"):
        loaded(tmp_path, {"w": torch.ones(10)})
    with pytest.raises(FileNotFoundError, match="No checkpoint was committed"):
        Reader(tmp_path / "nowhere").read_metadata()


def test_a_stale_file_that_cannot_be_removed_does_not_fail_the_save(tmp_path, monkeypatch, caplog):
    def refuse(path):
        raise PermissionError(errno.EACCES, "Permission denied")

    dcp.save(state_of(1), storage_writer=Writer(tmp_path))
    monkeypatch.setattr(LocalPath, "remove", refuse)
    dcp.save(state_of(2), storage_writer=Writer(tmp_path))
    assert "an unused file is left" in caplog.text
    assert_state(loaded(tmp_path), state_of(2))


@pytest.mark.parametrize("use_collectives", [True, False])
def test_a_folder_with_pytorchs_own_checkpoint_is_refused(tmp_path, use_collectives):
    dcp.save(state_of(1), checkpoint_id=tmp_path, use_collectives=use_collectives)
    before = sorted(os.listdir(tmp_path))
    with pytest.raises(dcp.CheckpointException if use_collectives else FileExistsError, match="own format"):
        dcp.save(state_of(2), storage_writer=Writer(tmp_path), use_collectives=use_collectives)
    assert sorted(os.listdir(tmp_path)) == before
