"""`load`, `open` and the command line on the folders of distributed checkpoints, ours and PyTorch's."""

import datetime
import io
import os
import pickle
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest

import asynctensor as at
from asynctensor._cli import main
from asynctensor._formats.table import StoredBox
from asynctensor._io.file_tools import read_flat
from asynctensor._io.open import catalog_of
from asynctensor._io.sources.chunked import is_tiled
from tests.formats.pickles import Call

torch = pytest.importorskip("torch")
dcp = pytest.importorskip("torch.distributed.checkpoint")

from asynctensor.integrations.dcp import Checkpointer, Writer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
WRITERS = {"ours": Writer, "torch": dcp.FileSystemWriter}
CUBE = np.arange(7 * 5 * 6, dtype="f4").reshape(7, 5, 6)

# The ranks are forked, so that PyTorch is imported once.
RANKS = """
import multiprocessing, sys
import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from asynctensor.integrations.dcp import Writer

def run(rank, root):
    dist.init_process_group("gloo", init_method=f"file://{root}/store", rank=rank, world_size=4)
    line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    cube = torch.arange(210.0).reshape(7, 5, 6)
    model = {
        "rows": distribute_tensor(cube, line, [Shard(0)]),
        "uneven": distribute_tensor(cube, line, [Shard(1)]),
        "grid": distribute_tensor(cube, grid, [Shard(2), Shard(0)]),
        "copies": distribute_tensor(cube, grid, [Replicate(), Shard(1)]),
        "permuted": cube.permute(2, 0, 1).contiguous().permute(1, 2, 0),
    }
    state = {"model": model, "step": 7}
    dcp.save(state, checkpoint_id=f"{root}/torch")
    dcp.save(state, storage_writer=Writer(f"{root}/ours", durable=False))
    dist.destroy_process_group()

ranks = [multiprocessing.get_context("fork").Process(target=run, args=(rank, sys.argv[1])) for rank in range(4)]
for each in ranks:
    each.daemon = True
    each.start()
for each in ranks:
    each.join(120)
    assert each.exitcode == 0
"""
NAMES = ["rows", "uneven", "grid", "copies", "permuted"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("sharded")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run([sys.executable, "-c", RANKS, root], check=True, env=environment)
    return root


@pytest.fixture(params=WRITERS)
def sharded(request, root):
    return root / request.param


@pytest.fixture(params=WRITERS)
def save(request, tmp_path):
    def save(state):
        dcp.save(state, storage_writer=WRITERS[request.param](tmp_path / "saved"), no_dist=True)
        return tmp_path / "saved"

    return save


def run(*arguments):
    return main(list(map(str, arguments)))


def test_sharded_tensors_load_whole(sharded):
    np.testing.assert_equal(at.load(sharded).result(), {"model": dict.fromkeys(NAMES, CUBE), "step": 7})
    out = {"model": {name: torch.zeros(6, 5, 7, dtype=torch.float64).permute(2, 1, 0) for name in NAMES}}
    at.load(sharded, out=out, cast=True).result()
    assert all(np.array_equal(each, CUBE) for each in out["model"].values())
    part = at.load(sharded, "sim:0", keys="model.grid", slices={"model.grid": np.s_[1:6, :, 2:]}).result()
    at.save(part, file := io.BytesIO()).result()
    assert np.array_equal(at.load(file.getvalue()).result()["model.grid"], CUBE[1:6, :, 2:])
    with pytest.raises(ValueError, match="chunks of a distributed checkpoint"):
        at.load(sharded, mmap=True).result()


def test_any_part_of_a_sharded_tensor_is_read(sharded):
    rng = random.Random(0)

    def along(size):
        ends = [rng.choice([None, rng.randrange(size)]) for _ in range(2)]
        return rng.choice([rng.randrange(size), slice(None), *[slice(*ends, rng.choice([1, 1, 2, 4, -1, -3]))] * 3])

    indices = [..., np.s_[None, 3], [6, 0, 0, 3], ([5, 1], 2), ([5, 1], 2, 4)]
    indices += [tuple(map(along, CUBE.shape)) for _ in range(60)]
    with at.open(sharded) as file:
        for name in NAMES:
            for index in indices:
                np.testing.assert_array_equal(file.read(f"model.{name}", index).result(), CUBE[index], strict=True)
        ranges = [(row, *sorted(rng.sample(range(CUBE.size + 1), 2))) for row in range(5) for _ in range(10)]
        for (_, start, stop), region in zip(ranges, read_flat(catalog_of(file), ranges).result(), strict=True):
            assert np.array_equal(region.array(), CUBE.ravel()[start:stop])
        np.testing.assert_equal(dict(file.stream()), {f"model.{name}": CUBE for name in NAMES})


def test_the_commands_read_them(sharded, root, tmp_path, capsys):
    assert run("inspect", sharded) == run("verify", sharded) == run("diff", sharded, root / "ours") == 0
    assert "model.grid" in capsys.readouterr().out
    assert run("convert", sharded, tmp_path / "w", "--strip-prefix", "model.", "--dtype", "f16") == 0
    np.testing.assert_equal(at.load(tmp_path / "w").result(), dict.fromkeys(NAMES, CUBE.astype("f2")))
    assert run("convert", sharded, tmp_path / "w", "--strip-prefix", "model", "--keys", "r*") == 0
    assert list(at.load(tmp_path / "w").result()) == ["rows"]
    assert run("convert", sharded, tmp_path / "w", "--strip-prefix", "mod") == 1
    assert "its names start with 'model'" in capsys.readouterr().err


def test_damage_is_named(sharded, tmp_path, capsys):
    folder = shutil.copytree(sharded, tmp_path / "copy")
    last_row = CUBE[6].tobytes()
    [file, *_] = [path for path in folder.iterdir() if last_row in path.read_bytes()]
    data = file.read_bytes()
    file.write_bytes(data.replace(last_row, bytes(len(last_row))))
    assert run("verify", folder) == 1
    assert "damaged: model.rows" in capsys.readouterr().out
    if sharded.name == "ours":
        with pytest.raises(at.ChecksumError):
            at.load(folder).result()
    file.write_bytes(data[:-10])
    with pytest.raises(at.FormatError, match=file.name):
        at.load(folder).result()
    file.unlink()
    with pytest.raises(at.FormatError, match="one of its files is missing"):
        at.load(folder).result()


def test_the_tree_and_its_values_come_back(save):
    state = {
        "tensors": [torch.tensor(3), torch.ones(0, 2), torch.ones(2).bfloat16(), torch.tensor([1j]).conj()],
        "groups": [{"lr": 0.1, "betas": (0.9, 0.99), "params": [0, 1], "fused": None}],
        "random": ("MT19937", np.arange(624, dtype="u4"), torch.arange(3)),
        "array": np.arange(3.0),
        "long" * 100: "text",
    }
    loaded = at.load(save(state), framework="saved").result()
    for key in ("groups", "long" * 100):
        assert loaded.pop(key) == state.pop(key)
    assert loaded["random"][0] == "MT19937"
    loaded["random"], state["random"] = loaded["random"][1:], state["random"][1:]
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)


def test_a_step_of_many_ranks_loads(tmp_path):
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"model": {"w": torch.ones(2)}, "epoch": 3}, metrics={"loss": 1})
    np.testing.assert_equal(at.load(tmp_path / "step-00000001").result(), {"model": {"w": np.ones(2)}, "epoch": 3})


def test_an_unknown_object_is_passed_over(save):
    folder = save({"w": torch.ones(2), "when": datetime.date.min})
    with pytest.raises(at.FormatError, match=r"'when'.*datetime\.date.*keys='w'"):
        at.load(folder).result()
    assert at.load(folder, keys="w").result()["w"].tolist() == [1, 1]


@pytest.mark.parametrize("source", ["step", "dcp"])
def test_one_command_gives_weights_for_from_pretrained(save, source, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, n_positions=8, vocab_size=16)
    model = transformers.GPT2LMHeadModel(config)
    state = {"model": model.state_dict(), "optimizer": {"m": torch.ones(2)}, "step": 1}
    if source == "step":
        with at.Checkpointer(tmp_path / "run") as checkpointer:
            checkpointer.save(1, state).result().result()
            folder = checkpointer.path(1)
    else:
        folder = save(state)
    config.save_pretrained(tmp_path / "export")
    assert run("convert", folder, tmp_path / "export", "--strip-prefix", "model", "--shard-size", "2KB") == 0
    loaded, info = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(info.values())
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_metadata_that_does_not_fit_is_refused(root, tmp_path):
    folder = shutil.copytree(root / "torch", tmp_path / "copy")
    original = (folder / ".metadata").read_bytes()

    def refused(change, match):
        metadata = pickle.loads(original)
        (folder / ".metadata").write_bytes(pickle.dumps(change(metadata) or metadata))
        with pytest.raises(at.FormatError, match=match):
            at.load(folder).result()

    def stored(**fields):
        return lambda metadata: vars(next(iter(metadata.storage_data.values()))).update(fields)

    refused(lambda metadata: metadata.state_dict_metadata["model.rows"].chunks.__delitem__(0), "leave gaps")
    refused(lambda m: setattr(m.state_dict_metadata["model.rows"].properties, "dtype", torch.int32), "different saves")
    refused(stored(relative_path="../torch/__0_0.distcp"), "not a data file inside its folder")
    refused(stored(transform_descriptors=["stream.zstd/1"]), "compression")
    refused(lambda _: Call(os.mkdir, str(tmp_path / "ran")), "not the metadata of a distributed checkpoint")
    assert not (tmp_path / "ran").exists()


def test_boxes_off_a_grid_must_tile_too():
    def boxes(*corners):
        return [StoredBox(corner, shape, 0, 0) for corner, shape in zip(corners, [(2, 1), (1, 1), (1, 1)], strict=True)]

    assert is_tiled((2, 2), boxes((0, 0), (0, 1), (1, 1)))
    assert not is_tiled((2, 2), boxes((0, 0), (0, 1), (1, 0)))
    assert not is_tiled((2, 2), boxes((0, 0), (0, 1), (2, 1)))


def test_an_uncommitted_folder_is_no_model(save):
    folder = save({"w": torch.ones(2)})
    next(folder.glob("*metadata*")).unlink()
    (folder / "note.json").touch()
    with pytest.raises(at.FormatError, match=r"distributed checkpoint.*it has no \.?metadata"):
        at.load(folder).result()


def test_an_orbax_folder_is_refused_by_name(tmp_path):
    orbax = pytest.importorskip("orbax.checkpoint")
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", {"w": np.ones(2)})
    with pytest.raises(at.FormatError, match="checkpoint of orbax"):
        at.load(tmp_path / "saved").result()


def test_a_folder_converts_to_a_file_for_torch_load(sharded, tmp_path):
    assert run("convert", sharded, tmp_path / "whole.pt", "--format", "torch") == 0
    expected = {"model": dict.fromkeys(NAMES, torch.from_numpy(CUBE)), "step": 7}
    torch.testing.assert_close(torch.load(tmp_path / "whole.pt"), expected, rtol=0, atol=0, check_stride=False)


def test_a_tensor_subclass_is_refused_by_name(save):
    quantization = pytest.importorskip("torchao.quantization")
    layer = torch.nn.Linear(4, 4)
    quantization.quantize_(layer, quantization.Int8WeightOnlyConfig(version=2))
    folder = save(layer.state_dict())
    with pytest.raises(at.FormatError, match=r"'weight'.*(Int8Tensor|subclass)"):
        at.load(folder).result()
    assert at.load(folder, keys="bias").result()["bias"].tolist() == layer.bias.tolist()
