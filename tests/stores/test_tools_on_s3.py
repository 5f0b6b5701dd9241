"""Checkpointer, the DCP plug-in, the command line and the manual, on S3."""

import ast
import json
import re
import subprocess
import sys

import pytest

import asynctensor as at
from tests.stores.servers import KEY_ID, SECRET, Reply
from tests.support import MIB, ROOT, assert_same, noise, pattern


@pytest.fixture
def variables(s3, monkeypatch):
    for name, value in {
        "ENDPOINT_URL": s3.options["endpoint"],
        "ACCESS_KEY_ID": KEY_ID,
        "SECRET_ACCESS_KEY": SECRET,
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.asyncio
async def test_checkpoints_are_kept_restored_and_removed(s3, folder, device, incremental):
    frozen = await at.tensor_copy(noise(9 * MIB), device)
    async with at.Checkpointer(folder, keep=2, incremental=incremental, storage_options=s3.options) as checkpoints:
        for step in (1, 2, 3):
            await checkpoints.save(step, {"frozen": frozen, "w": pattern(100, seed=step), "step": step})
    checkpoints = at.Checkpointer(folder, storage_options=s3.options)
    step, state = await checkpoints.restore(place=device)
    assert (checkpoints.steps(), step, state["step"]) == ([2, 3], 3, 3)
    assert_same(state["frozen"], frozen)
    assert_same((await at.load(checkpoints.path(2), storage_options=s3.options))["w"], pattern(100, seed=2))
    if not incremental:
        assert len({key.split("/")[0] for key in s3.keys_under(folder) if "/" in key}) == 2


@pytest.mark.asyncio
async def test_a_failed_checkpoint_leaves_the_last_good_one(s3, proxy, folder):
    async with at.Checkpointer(folder, keep=1, storage_options=proxy.options) as checkpoints:
        await (await checkpoints.save(1, {"w": noise(10)}))
        before = s3.keys_under(folder)
        proxy.meddle = lambda request: request.part_number == 2 and Reply(500)
        with pytest.raises(OSError, match="500"):
            await (await checkpoints.save(2, {"w": noise(9 * MIB)}))
        assert (await checkpoints.restore())[0] == 1
    assert (s3.keys_under(folder), s3.open_uploads(folder)) == (before, [])


@pytest.mark.filterwarnings("ignore:step 2 of")
@pytest.mark.asyncio
async def test_a_damaged_checkpoint_is_passed_over(s3, folder):
    async with at.Checkpointer(folder, storage_options=s3.options) as checkpoints:
        with pytest.raises(FileNotFoundError):
            await checkpoints.restore()
        for step in (1, 2):
            await (await checkpoints.save(step, {"w": noise(1000, step)}))
        (name,) = (key for key in s3.keys_under(checkpoints.path(2)) if key.endswith(".safetensors"))
        url = f"{checkpoints.path(2)}/{name}"
        s3.put(url, s3.get(url)[:-4] + b"oops")
        assert (await checkpoints.restore(fallback=True))[0] == 1


@pytest.mark.asyncio
async def test_a_failing_server_is_no_reason_to_fall_back(proxy, folder):
    async with at.Checkpointer(folder, storage_options=proxy.options) as checkpoints:
        for step in (1, 2):
            await (await checkpoints.save(step, {"w": noise(1000, step)}))
        proxy.meddle = lambda request: "step-00000002/tensors" in request.target and Reply(503)
        with pytest.raises(OSError, match="503"):
            await checkpoints.restore(fallback=True)


@pytest.mark.asyncio
async def test_a_manifest_that_arrives_after_its_save_has_failed_finds_its_files(s3, proxy, folder):
    def is_commit(request):
        return request.method == "PUT" and "manifest" in request.target

    async with at.Checkpointer(folder, keep=1, storage_options=proxy.options) as checkpoints:
        await (await checkpoints.save(1, {"w": noise(10)}))
        proxy.meddle = lambda request: is_commit(request) and Reply(504)
        with pytest.raises(OSError, match="504"):
            await (await checkpoints.save(2, {"w": noise(10, 2)}))
        assert checkpoints.steps() == [1]
        assert proxy.answer(next(filter(is_commit, reversed(proxy.requests)))).status == 200
        assert_same((await checkpoints.restore())[1]["w"], noise(10, 2))
        proxy.meddle = lambda request: None
        await checkpoints.save(3, {"w": noise(10)})
    assert {key.split("/")[0] for key in s3.keys_under(folder)} == {".checkpointer.lock", "step-00000003"}


def test_a_web_server_is_not_taken_for_a_run_without_checkpoints(web):
    with pytest.raises(ValueError, match="neither listed nor written"):
        at.Checkpointer(f"{web.url}/run")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoints(s3, folder):
    torch, dcp = pytest.importorskip("torch"), pytest.importorskip("torch.distributed.checkpoint")
    from asynctensor.integrations.dcp import Reader, Writer

    for seed in (0, 1):
        state = {"w": torch.from_numpy(pattern((2200, 1000), seed=seed)), "step": seed}
        dcp.save(state, storage_writer=Writer(folder, storage_options=s3.options))
    restored = {"w": torch.zeros(2200, 1000), "step": None}
    dcp.load(restored, storage_reader=Reader(folder, storage_options=s3.options))
    assert (torch.equal(restored["w"], state["w"]), restored["step"]) == (True, 1)
    assert sum(key.endswith(".safetensors") for key in s3.keys_under(folder)) == 1


def test_the_command_line(s3, folder, variables, tmp_path):
    def run(*arguments):
        return subprocess.run(
            [sys.executable, "-m", "asynctensor", *arguments], capture_output=True, text=True, timeout=60
        )

    at.save({"first": pattern(3 * MIB), "second": pattern(7)}, local := tmp_path / "file").result(60)
    file, shards = f"{folder}/file", f"{folder}/shards"
    assert run("convert", local, file).returncode == 0
    assert run("convert", file, shards, "--shard-size", "1MiB").returncode == 0
    assert "second" in json.dumps(json.loads(run("inspect", "--json", shards).stdout))
    assert run("diff", shards, local).returncode == 0
    assert run("verify", file).returncode == 0
    s3.put(file, s3.get(file)[:-4] + b"oops")
    assert run("verify", file).returncode == 1
    missing = run("inspect", f"{folder}/absent")
    assert (missing.returncode, len(missing.stderr.splitlines())) == (1, 1)


@pytest.mark.asyncio
async def test_the_manual_runs_as_written(s3, variables, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    s3.client.create_bucket(Bucket="models")
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/remote.md").read_text(), re.DOTALL))
    await eval(compile(code, "remote.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names := {})
    assert (names["step"], names["rows"].shape, list(names["bias"])) == (100, (10, 1024), ["bias"])
    assert "404" in capsys.readouterr().out
