"""`hf://` names, through the real huggingface_hub and a hub on loopback."""

import hashlib
import json
import re
import socket
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest

import asynctensor as at
from asynctensor._cli import main
from tests.stores.servers import Reply, Server

constants = pytest.importorskip("huggingface_hub.constants")
TOKEN = "hf_dummy"


class Hub(Server):
    """It has one repository, org/name."""

    def __init__(self):
        super().__init__()
        self.commits, self.revisions = {}, {}

    def push(self, folder, revision="main"):
        files = {str(each.relative_to(folder)): each.read_bytes() for each in folder.rglob("*") if each.is_file()}
        commit = f"{len(self.commits):040x}"
        self.commits[commit], self.revisions[revision] = files, commit

    def downloads(self):
        found = [each.target.partition("/resolve/")[2] for each in self.requests if each.method == "GET"]
        return sorted(each.partition("/")[2] for each in found if each)

    def answer(self, request):
        if request.headers.get("authorization", f"Bearer {TOKEN}") != f"Bearer {TOKEN}":
            return Reply(401, headers={"x-error-message": "Invalid credentials in Authorization header"})
        path = urlsplit(request.target).path
        found = re.fullmatch(r"(?:/api/models)?/org/name(?:/(?:revision|resolve|tree)/([^/]+))?(?:/(.+))?", path)
        if not found:
            return Reply(404 if "authorization" in request.headers else 401, headers={"x-error-code": "RepoNotFound"})
        revision = unquote(found[1] or "main")
        if (files := self.commits.get(commit := self.revisions.get(revision, revision))) is None:
            return Reply(404, headers={"x-error-code": "RevisionNotFound"})
        if "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": len(data), "oid": commit} for name, data in files.items()]
            return Reply(200, json.dumps([*tree, {"type": "directory", "path": "vae", "oid": commit}]).encode())
        if path.startswith("/api"):
            info = {"id": "org/name", "sha": commit, "siblings": []}  # the real hub cuts them short
            return Reply(200, json.dumps(info).encode())
        data = files[unquote(found[2])]
        return Reply(200, data, {"x-repo-commit": commit, "etag": f'"{hashlib.sha1(data).hexdigest()}"'})


def weights(value):
    return {name: np.full(100, value) for name in "ab"}


def value_of(tree):
    (value,) = {int(each[0]) for each in tree.values()}
    return value


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = tmp_path / "repository"
    at.save(weights(1), folder, shard_bytes=800).result()
    (folder / "vae").mkdir()
    at.save(weights(2), folder / "vae/diffusion_pytorch_model.safetensors").result()
    at.save(weights(3), folder / "vae/diffusion_pytorch_model.fp16.safetensors").result()
    (folder / "pytorch_model.bin").write_bytes(b"never fetched")
    with Hub() as server:
        server.push(folder)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        server.options = {"endpoint": server.url, "cache_dir": tmp_path / "cache", "token": TOKEN}
        server.load = lambda name, **more: value_of(at.load(name, storage_options=server.options | more).result(60))
        yield server


def test_one_set_of_weights_is_fetched_once(hub):
    assert hub.load("hf://org/name") == hub.load("hf://org/name@main/") == hub.load("hf://models/org/name") == 1
    shards = [f"model-0000{each}-of-00002.safetensors" for each in (1, 2)]
    assert hub.downloads() == [*shards, "model.safetensors.index.json"]


def test_folders_files_and_revisions(hub, tmp_path):
    at.save(weights(4), tmp_path / "other", shard_bytes=800).result()
    hub.push(tmp_path / "other", "refs/pr/1")
    assert hub.load("hf://org/name/vae") == 2
    assert hub.load("hf://org/name@refs/pr/1") == hub.load("hf://org/name@refs%2Fpr%2F1") == 4
    with at.open("hf://org/name/vae/diffusion_pytorch_model.fp16.safetensors", storage_options=hub.options) as file:
        assert file.read("a").result()[0] == 3


def test_a_push_during_a_load_is_not_mixed_in(hub, tmp_path):
    at.save(weights(4), tmp_path / "other", shard_bytes=800).result()
    hub.meddle = lambda request: "-of-" in request.target and hub.push(tmp_path / "other")
    assert hub.load("hf://org/name") == 1


def test_the_cache_serves_when_the_hub_does_not(hub, monkeypatch):
    hub.load("hf://org/name")
    hub.meddle = lambda request: Reply(503)
    assert hub.load("hf://org/name") == 1
    with pytest.raises(ConnectionError, match=r"Not in the cache, and the hub answered 503.*org/other"):
        hub.load("hf://org/other")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert hub.load("hf://org/name", endpoint=f"http://127.0.0.1:{unused.getsockname()[1]}") == 1
    hub.requests.clear()
    assert hub.load("hf://org/name", local_files_only=True) == 1
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hub.load("hf://org/name") == 1
    with pytest.raises(FileNotFoundError, match="HF_HUB_OFFLINE"):
        hub.load("hf://org/other")
    with pytest.raises(FileNotFoundError, match="in the cache"):
        hub.load("hf://org/name/vae")
    assert not hub.requests


def test_the_command_line(hub, monkeypatch, capsys):
    hub.load("hf://org/name")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.options["cache_dir"]))
    assert not main(["inspect", "hf://org/name"])
    assert "int64" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "options", "kind", "message"),
    [
        ("org/typo", {}, FileNotFoundError, "no such repository.*hf://org/typo"),
        ("org/typo", {"token": False}, FileNotFoundError, "private. No token"),
        ("org/name@v9", {}, FileNotFoundError, "no revision 'v9'"),
        ("org/name/typo", {}, FileNotFoundError, "in the repository.*org/name/typo"),
        ("org/name", {"token": "hf_secret"}, PermissionError, "token in storage_options"),
        ("org/name", {"token": "hf_secret\n"}, ValueError, "token in storage_options"),
        ("me:hf_secret@org/name", {}, ValueError, "no login"),
        ("org/name", {"region": "x"}, ValueError, "not 'region'"),
        ("gpt2", {}, ValueError, "hf://gpt2 is not a name"),
        ("org/na me", {}, ValueError, "na me is not a name"),
        ("org/name/../x", {}, ValueError, "is not a name"),
    ],
)
def test_mistakes_are_named(hub, name, options, kind, message):
    with pytest.raises(kind, match=message) as caught:
        hub.load(f"hf://{name}", **options)
    assert "hf_secret" not in str(caught.value)


def test_a_gated_repository(hub):
    hub.meddle = lambda request: "resolve" in request.target and Reply(403, headers={"x-error-code": "GatedRepo"})
    with pytest.raises(PermissionError, match=r"gated.*org/name"):
        hub.load("hf://org/name")


def test_the_hub_is_not_written():
    with pytest.raises(ValueError, match="can only be read"):
        at.save(weights(1), "hf://org/name/model.safetensors")


@pytest.mark.parametrize("name", ["Qwen/Qwen2.5-0.5B", "run/model.safetensors", "./a/b", "a/b/c"])
def test_a_bare_name_gets_a_suggestion(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError) as caught:
        at.load(name).result()
    assert (f"hf://{name}" in str(caught.value)) == name.startswith("Qwen")


def test_a_variant_is_loaded_only_where_it_is_the_one_model(tmp_path):
    def add_variant(variant):
        files = {name: f"model.{variant}-0000{at + 1}-of-00002.safetensors" for at, name in enumerate("ab")}
        for name, file in files.items():
            at.save({name: np.full(3, 16)}, tmp_path / file).result()
        (tmp_path / f"model.safetensors.index.{variant}.json").write_text(json.dumps({"weight_map": files}))

    add_variant("fp16")
    assert value_of(at.load(tmp_path).result()) == 16
    add_variant("bf16")
    with pytest.raises(at.FormatError, match=r"several models.*bf16.*fp16"):
        at.load(tmp_path).result()
    at.save(weights(32), tmp_path / "diffusion_pytorch_model.safetensors").result()
    assert value_of(at.load(tmp_path).result()) == 32
