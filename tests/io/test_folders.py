import json
import os
import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch

import asynctensor as at
from asynctensor._formats.checkpoint import dcp_metadata
from asynctensor._formats.table import Shard
from asynctensor._io.sources import discover, newest
from asynctensor._io.write import shards
from asynctensor._runtime.tasks import call
from asynctensor._runtime.threads import unbounded
from tests.support import GOLDEN, MIB, assert_same, noise, pattern

INDEX = "model.safetensors.index.json"


def test_a_sharded_tree(tmp_path, place):
    tree = {"step": 3, "layers": [noise(MIB + index, index) for index in range(5)], "scalar": pattern(())}
    at.save(at.tensor_copy(tree, place).result(), tmp_path / "a/b", shard_bytes=2 * MIB + 100).result()
    assert sorted(os.listdir(tmp_path / "a/b")) == [*(f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)), INDEX]
    for source in (tmp_path / "a/b", tmp_path / "a/b" / INDEX):
        back = at.load(source, place).result()
        assert (list(back), back["step"]) == (list(tree), 3)
        for actual, expected in zip(back["layers"], tree["layers"], strict=True):
            assert_same(actual, expected)


def test_more_shards_than_descriptors_are_kept(tmp_path):
    tree = {str(index): np.full(2, index) for index in range(200)}
    at.save(tree, tmp_path, shard_bytes=1, durable=False).result()
    before = len(os.listdir("/proc/self/fd"))
    with at.open(tmp_path) as file:
        assert len(os.listdir("/proc/self/fd")) < before + 10
        assert [array[0] for _, array in file.stream()] == list(range(200))


@pytest.mark.parametrize("earlier", [None, 8, 24, 16])
def test_no_stale_file_is_left(tmp_path, earlier):
    old = {name: np.zeros(1) for name in "abcdef"}
    at.save(old, tmp_path if earlier else tmp_path / "model.safetensors", shard_bytes=earlier).result()
    (tmp_path / "config.json").write_text("{}")
    at.save({name: np.ones(1) for name in old}, tmp_path, shard_bytes=16).result()
    shards = set(json.loads((tmp_path / INDEX).read_text())["weight_map"].values())
    assert set(os.listdir(tmp_path)) == {*shards, INDEX, "config.json"}
    assert [each[0] for each in at.load(tmp_path).result().values()] == [1] * 6


def test_shards_of_two_saves_do_not_mix(tmp_path):
    for name in "ab":
        at.save([np.zeros(1), np.ones(1)], tmp_path / name, shard_bytes=1).result()
    shutil.copy(tmp_path / "a/model-00002-of-00002.safetensors", tmp_path / "b")
    with pytest.raises(at.FormatError, match="of one save"):
        at.load(tmp_path / "b").result()
    (tmp_path / "a/model-00002-of-00002.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="00002-of"):
        at.load(tmp_path / "a").result()


@pytest.fixture
def sharded(tmp_path):
    return shutil.copytree(GOLDEN / "safetensors/sharded", tmp_path / "sharded")


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda index: json.dumps(index).encode("utf-8-sig"),
        lambda index: json.dumps(index, indent=4).replace("\n", "\r\n").encode(),
        lambda index: json.dumps(index).encode("utf-16"),
        lambda index: b"\n  " + json.dumps({"weight_map": index["weight_map"]}).encode(),
        lambda index: json.dumps(index).replace('"model-', '"./model-').encode(),
    ],
)
def test_an_index_as_people_save_it(sharded, rewrite):
    expected = at.load(sharded).result()
    (sharded / INDEX).write_bytes(rewrite(json.loads((sharded / INDEX).read_text())))
    back = at.load(sharded).result()
    assert list(back) == list(expected)
    for name in expected:
        assert_same(back[name], expected[name])


@pytest.mark.parametrize("target", ["../outside", "{outside}", "a/../../outside", "..\\outside", "file:outside", "", 5])
def test_an_index_never_reaches_outside_its_folder(sharded, target):
    outside = sharded.parent / "outside"
    at.save({"x": np.ones(1)}, outside).result()
    target = target.format(outside=outside) if isinstance(target, str) else target
    (sharded / INDEX).write_text(json.dumps({"weight_map": {"x": target}}))
    with pytest.raises(at.FormatError, match="inside its folder"):
        at.load(sharded).result()


def test_a_hub_cache_of_symlinks(sharded, tmp_path):
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(list(sharded.iterdir())):
        file.rename(tmp_path / "blobs" / str(number))
        file.symlink_to(f"../blobs/{number}")
    assert len(at.load(sharded).result()) == len(at.load(sharded / INDEX).result()) == 4


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.safetensors": b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n"}, "Git LFS"),
        ({"model.safetensors": b"<!DOCTYPE html><html><body>404</body></html>"}, "HTML"),
        ({"model.safetensors": b""}, "empty"),
        ({"config.json": b"{}"}, "folder without weights.*config.json"),
        ({}, "folder without weights"),
        ({"a.safetensors": b"", "b.safetensors": b""}, "several models"),
        ({"model-00001-of-00002.safetensors": b""}, "no model.safetensors.index.json"),
        ({"diffusion_pytorch_model-00001-of-00003.safetensors": b""}, "has shards such as"),
        ({"diffusion_pytorch_model-00002-of-00002.fp16.safetensors": b""}, "has shards such as"),
        ({"pytorch_model-00001-of-00002.bin": b""}, "has shards such as"),
    ],
)
def test_wrong_things_given_as_a_model(tmp_path, files, message):
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(at.FormatError, match=message):
        at.load(tmp_path).result()


def hub_folder(name):
    import huggingface_hub

    try:
        return huggingface_hub.snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"{name} cannot be fetched: {error}")


@pytest.mark.parametrize(
    ("name", "rename"), [("distilbert/distilgpt2", None), ("openai-community/gpt2", lambda name: f"transformer.{name}")]
)
def test_a_published_model_into_a_real_module(name, rename):
    import transformers

    folder = hub_folder(name)
    reference = transformers.GPT2LMHeadModel.from_pretrained(folder).eval()
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(reference.config)
    model.to_empty(device="cpu").eval().tie_weights()
    with pytest.raises(at.MismatchError, match=r"no place in out for '(transformer\.)?h\.") as caught:
        at.load(folder, out=model.state_dict()).result()
    assert bool(caught.value.missing) == bool(rename)
    at.load(folder, out=model.state_dict(), strict=False, rename=rename).result()
    tokens = torch.arange(8)[None]
    with torch.no_grad():
        assert torch.equal(model(tokens).logits, reference(tokens).logits)


@pytest.mark.parametrize("shard_bytes", [None, 20_000])
def test_transformers_reads_what_we_write_also_after_a_second_save(tmp_path, shard_bytes):
    import transformers

    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=99, bos_token_id=0, eos_token_id=0)
    config.save_pretrained(tmp_path)
    for _ in range(2):
        state = transformers.GPT2LMHeadModel(config).state_dict()
        at.save(state, tmp_path if shard_bytes else tmp_path / "model.safetensors", shard_bytes=shard_bytes).result()
        back = transformers.GPT2LMHeadModel.from_pretrained(tmp_path).state_dict()
        assert all(torch.equal(back[name], state[name]) for name in state)


def test_an_index_that_names_nothing_is_refused(tmp_path):
    (tmp_path / INDEX).write_text('{"weight_map": {}}')
    with pytest.raises(at.FormatError, match="names no files"):
        at.load(tmp_path).result()


def test_the_count_that_a_shard_claims_is_not_allocated(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "Shard", lambda save, position, _, tree: Shard(save, position, 2**60, tree))
    at.save({"a": pattern(3)}, tmp_path, shard_bytes=MIB).result()
    with pytest.raises(at.FormatError, match=f"not the {2**60} of one save"):
        at.load(tmp_path).result()


def test_shards_are_not_saved_where_a_checkpoint_would_hide_them(tmp_path):
    with at.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"old": pattern(3)}).result().result()
        folder = checkpointer.path(1)
    before = sorted(os.listdir(folder))
    with pytest.raises(FileExistsError, match="step of a checkpoint"):
        at.save({"new": pattern(3)}, folder, shard_bytes=MIB).result()
    assert sorted(os.listdir(folder)) == before


def test_a_distributed_checkpoint_is_not_taken_for_a_model(tmp_path):
    at.save({"piece": pattern(3)}, tmp_path / dcp_metadata.new_data_names(0, 1)[0]).result()
    (tmp_path / dcp_metadata.NAME).write_bytes(dcp_metadata.encode(dcp_metadata.Contents("id", {})))
    assert at.load(tmp_path).result() == {}


@pytest.mark.parametrize("name", ["model-00001-of-00001.safetensors", "other-00001-of-00001.safetensors"])
def test_one_shard_of_one_is_whole(tmp_path, name):
    safetensors.numpy.save_file({"w": pattern(3)}, tmp_path / name)
    assert_same(at.load(tmp_path).result()["w"], pattern(3))


def test_our_only_shard_keeps_its_tree_without_the_index(tmp_path):
    at.save({"step": 3, "w": [pattern(3)]}, tmp_path, shard_bytes=MIB).result()
    (tmp_path / INDEX).unlink()
    assert at.load(tmp_path).result()["step"] == 3


def test_a_save_leaves_the_shards_of_other_models(tmp_path):
    (other := tmp_path / "text_encoder-00001-of-00002.safetensors").touch()
    at.save({"w": pattern(3)}, tmp_path, shard_bytes=MIB).result()
    assert other.exists()


@pytest.mark.parametrize("rewrite", [safetensors.numpy.save_file, lambda *arguments: at.save(*arguments).result()])
def test_a_rewritten_shard_never_drops_the_tree(tmp_path, rewrite):
    shard = "model-0000{}-of-00003.safetensors".format
    for name in "abcd":
        at.save({"step": 3, "w": [np.zeros(1)] * 3}, tmp_path / name, shard_bytes=1).result()
    rewrite({"w.1": np.ones(1)}, tmp_path / "a" / shard(2))
    assert at.load(tmp_path / "a").result() == {"step": 3, "w": [0, 1, 0]}
    shutil.copy(tmp_path / "b" / shard(3), tmp_path / "a")
    rewrite({"w.1": np.ones(1), "extra": np.ones(1)}, tmp_path / "b" / shard(2))
    rewrite({"w.0": np.ones(1)}, tmp_path / "c" / shard(1))
    for name, message in zip("abc", ["of one save", "'extra'.*no place", "first shard"], strict=True):
        with pytest.raises(at.FormatError, match=message):
            at.load(tmp_path / name).result()


@pytest.mark.parametrize("tree", [{}, [], None, {"a": 1}])
def test_a_sharded_tree_without_arrays(tmp_path, tree):
    at.save(tree, tmp_path / "new", shard_bytes=9).result()
    assert at.load(tmp_path / "new").result() == tree
    at.save([pattern(3), pattern(3)], tmp_path / "new", shard_bytes=9).result()
    assert len(at.load(tmp_path / "new").result()) == 2
    at.save(tree, tmp_path / "new", shard_bytes=9).result()
    assert (at.load(tmp_path / "new").result(), os.listdir(tmp_path / "new")) == (tree, ["model.safetensors"])


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)])
@pytest.mark.parametrize("position", [0, 1, 2, None])
def test_scalars_and_empty_arrays_in_shards(tmp_path, shape, position):
    tree = [] if position is None else [pattern(5), pattern(3)]
    tree.insert(position or 0, pattern(shape))
    at.save(tree, tmp_path, shard_bytes=1).result()
    for actual, expected in zip(at.load(tmp_path).result(), tree, strict=True):
        assert_same(actual, expected)


def test_a_shard_that_is_a_fifo_is_refused(tmp_path):
    (tmp_path / INDEX).write_text('{"weight_map": {"x": "fifo"}}')
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(at.FormatError, match="cannot seek"):
        at.load(tmp_path).result(20)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("model.pth optimizer.pt", "model.pth"),
        ("last.ckpt optimizer_0.pt lr_scheduler.pt scaler.pt rng_state_0.pth", "last.ckpt"),
        ("weights.pt optimizer.safetensors opt.pt", "weights.pt"),
        ("opt-125m.pt mp_rank_00_optim_states.pt", "opt-125m.pt"),
        ("best.pth last.pt", "several models"),
        ("scheduler.pt rng_state.pth training_args.bin", "without weights"),
        ("Optimizer.pt", "name it"),
    ],
)
def test_the_rest_of_a_training_state_is_never_taken_for_the_weights(names, expected, tmp_path):
    for name in names.split():
        at.save({name: np.ones(1)}, tmp_path / name).result()
    if expected in names.split():
        assert list(at.load(tmp_path).result()) == [expected]
    else:
        with pytest.raises(at.FormatError, match=expected):
            at.load(tmp_path).result()


def test_a_writer_that_always_wins_does_not_keep_a_reader_for_ever(tmp_path, monkeypatch):
    open_files, attempts = discover.open_files, []

    def save():
        at.save({"a": np.ones(4), "b": np.ones(4)}, tmp_path / "new", shard_bytes=32, durable=False).result()
        (tmp_path / "model").mkdir(exist_ok=True)
        (tmp_path / "new" / INDEX).replace(tmp_path / "model" / INDEX)  # whose shards are gone by the time it is read

    async def after_a_new_save(locations):
        attempts.append(locations)
        await call(unbounded, save)
        return await open_files(locations)

    save()
    monkeypatch.setattr(discover, "open_files", after_a_new_save)
    with pytest.raises(FileNotFoundError):
        at.load(tmp_path / "model").result(60)
    assert len(attempts) == newest.MOST_ATTEMPTS
