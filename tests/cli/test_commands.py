import json
import os
import signal
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

import asynctensor as at
from asynctensor._cli import main
from asynctensor._cli.arguments import parse_size
from tests.io.test_other_formats import EXPECTED, check_file
from tests.support import GOLDEN, MIB, assert_same, noise, pattern


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments):
        try:
            status = main([str(each) for each in arguments])
        except SystemExit as exit:
            status = exit.code
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in arguments and out else out, err

    return run


def test_version_help_and_usage(cli):
    assert cli("--version")[:2] == (0, f"asynctensor {at.__version__}\n")
    for command in ("inspect", "verify", "convert", "diff", "bench", "doctor"):
        assert "--json" in cli(command, "--help")[1]
    for wrong in (
        [],
        ["nope"],
        ["convert", "a"],
        ["convert", "a", "b", "--dtype", "int8"],
        ["convert", "a", "b", "--shard-size", "0"],
        ["convert", "a", "b", "--shard-size", "1GB", "--format", "npy"],
    ):
        assert cli(*wrong)[0] == 2
    assert [parse_size(text) for text in ("12", "5GB", "1.5 KiB", "2m")] == [12, 5 * 10**9, 1536, 2 * MIB]


@pytest.mark.parametrize("command", ["inspect", "verify"])
@pytest.mark.parametrize("content", [None, b"", b"<html>\n</html>", b"\x10" + bytes(7) + b'{"a'])
def test_a_bad_file_is_one_line(cli, tmp_path, command, content):
    if content is not None:
        (tmp_path / "bad").write_bytes(content)
    status, out, err = cli(command, "bad")
    assert (status, out, err.count("\n"), "bad" in err) == (1, "", 1, True)


def test_inspect(cli):
    status, data, _ = cli("inspect", GOLDEN / "safetensors/sharded", "--json")
    assert (status, len(data["files"]), data["checksums"]) == (0, 2, False)
    assert data["totals"]["float32"] == {"tensors": 2, "elements": 20, "nbytes": 80}
    assert ["embed.weight", "bfloat16", "[8,", "4]", "64", "B"] in [
        line.split() for line in cli("inspect", GOLDEN / "safetensors/sharded")[1].splitlines()
    ]


def test_names_are_plain_text(cli):
    name = "[bold]\x1b[2J\n\u202e"
    at.save({name: np.ones(1)}, "a", metadata={name: name}).result()
    at.save({}, "b").result()
    for arguments in (["inspect", "a"], ["diff", "a", "b"], ["convert", "a", "c", "--keys", "nope"]):
        _, out, err = cli(*arguments)
        assert "[bold]\\x1b[2J\\n\\u202e" in out + err
        assert (out + err).replace("\n", "").isprintable()


def test_verify_names_each_damaged_tensor(cli, tmp_path):
    at.save({name: noise(4 * MIB) for name in "abc"}, "x").result()
    assert cli("verify", "x")[::2] == (0, "")
    data = bytearray((tmp_path / "x").read_bytes())
    data[5000] ^= 1
    data[-1] ^= 1
    (tmp_path / "x").write_bytes(data)
    status, report, _ = cli("verify", "x", "--json")
    assert (status, [each["tensor"] for each in report["damaged"]]) == (1, ["a", "c"])
    assert cli("convert", "x", "y")[0] == 1
    assert os.listdir(tmp_path) == ["x"]
    status, out, _ = cli("verify", GOLDEN / "torch/views.pt")
    assert (status, "no checksums" in out) == (0, True)


@pytest.mark.parametrize("name", EXPECTED)
def test_convert_every_golden_file(cli, name):
    status, _, err = cli("convert", GOLDEN / name, "out")
    if any(each["dtype"] in ("complex128", "void16") for each in EXPECTED[name]):
        assert (status, "has no type" in err, os.listdir()) == (1, True, [])
    else:
        check_file("out", EXPECTED[name], "cpu")
        assert cli("diff", GOLDEN / name, "out")[0] == 0


def test_convert_across_many_chunks_with_every_option(cli, tiny_chunks):
    base = torch.randn(300, 200)
    torch.save({"m": {"t": base.T, "s": base[::2, 1::3], "i": torch.arange(5)}, "other": base, "step": 4}, "in.pt")
    assert (
        cli("convert", "in.pt", "folder", "--dtype", "bf16", "--keys", "m.*", "--shard-size", "10KB", "--progress")[0]
        == 0
    )
    assert torch.equal(safetensors.torch.load_file("folder/model-00001-of-00003.safetensors")["m.t"], base.T.bfloat16())
    assert cli("convert", "folder", "all.pdiparams")[0] == 0
    assert cli("convert", "all.pdiparams", "one.npy", "--keys", "1", "--dtype", "float32")[0] == 0
    assert_same(np.load("one.npy"), base[::2, 1::3].bfloat16().float())
    assert cli("convert", "in.pt", "in.pt")[0] == 0
    assert at.load("in.pt").result()["step"] == 4


def test_convert_keeps_sub_byte_types(cli, tmp_path):
    text = b'{"x":{"dtype":"F4","shape":[2,4],"data_offsets":[0,4]}}'
    (tmp_path / "a").write_bytes(len(text).to_bytes(8, "little") + text + bytes(range(4)))
    cli("convert", "a", "b")
    assert cli("inspect", "b", "--json")[1]["tensors"] == [{"name": "x", "dtype": "F4", "shape": [2, 4], "nbytes": 4}]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_partial_file(tmp_path, number):
    at.save(noise(30 * MIB), tmp_path / "in").result()
    code = f"""if True:
        import os, signal, sys, time
        from contextlib import suppress
        from asynctensor._cli import main
        from asynctensor._runtime.job import active_jobs
        signal.signal(signal.SIGINT, signal.default_int_handler)
        del os.O_TMPFILE
        write, once = os.pwritev, [{int(number)}]
        def interrupt(*arguments):
            if len(arguments[1][0]) > 1:  # not the trial of the mount
                with suppress(IndexError):
                    os.kill(os.getpid(), once.pop())
                while not any(job.cancelled for job in list(active_jobs)):
                    time.sleep(0.01)
            return write(*arguments)
        os.pwritev = interrupt
        sys.exit(main(["convert", "in", "out"]))
    """
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr, os.listdir(tmp_path)) == (130, "asynctensor: interrupted\n", ["in"])


def test_diff(cli):
    big = pattern(9_000_000)
    changed = big.copy()
    changed[[5, -1]] += [0.5, 4]
    nan, wide = np.array([np.nan, 1.0]), np.array([2**62, -(2**62)])
    at.save({"big": big, "nan": nan, "same": nan, "wide": wide, "shape": nan, "gone": nan, "step": 1}, "a").result()
    at.save(
        {
            "big": changed,
            "nan": nan[::-1],
            "same": nan,
            "wide": wide + np.array([1, 0]),
            "shape": nan[:1],
            "new": nan,
            "step": 2,
        },
        "b",
    ).result()
    status, data, _ = cli("diff", "a", "b", "--json")
    found = {each.pop("name"): each for each in data["changed"]}
    assert (status, data["only_in_a"], data["only_in_b"]) == (1, ["gone"], ["new"])
    assert found == {
        "big": {"differing_elements": 2, "largest_difference": pytest.approx(4)},
        "nan": {"differing_elements": 2, "largest_difference": "inf"},
        "wide": {"differing_elements": 1, "largest_difference": 1},
        "shape": {"shape": [[2], [1]]},
        "step": {"value": ["1", "2"]},
    }


def test_diff_keeps_apart_the_leaves_that_share_a_name(cli):
    at.save({"a.b": 1, "a": {"b": np.zeros(2), "c": 1}, "a.c": 5}, "a").result()
    at.save({"a.b": 1, "a": {"b": np.ones(2), "c": 2}, "a.c": 5}, "b").result()
    assert cli("diff", "a", "b", "--json")[1]["changed"] == [
        {"name": "a.b", "differing_elements": 2, "largest_difference": 1},
        {"name": "a.c", "value": ["1 and 5", "2 and 5"]},
    ]


def test_diff_of_ints_of_any_size(cli):
    at.save({"same": 10**5000, "other": 2**20000}, "a").result()
    at.save({"same": 10**5000, "other": 1}, "b").result()
    assert cli("diff", "a", "b", "--json")[1]["changed"] == [{"name": "other", "value": [hex(2**20000), "1"]}]


def test_convert_keeps_the_order_of_a_list_that_another_tool_has_sorted(cli):
    arrays = [np.full(2, index) for index in range(12)]
    at.save(arrays, "a").result()
    with safetensors.safe_open("a", "pt") as file:
        safetensors.torch.save_file(safetensors.torch.load_file("a"), "sorted", file.metadata())
    assert cli("convert", "sorted", "b.pdiparams")[0] == 0
    assert [each[0] for each in at.load("b.pdiparams").result()] == list(range(12))


def test_doctor(cli):
    status, data, _ = cli("doctor", "--json")
    assert (status, data["backends"]["sim"]["works"], data["packages"]["numpy"]) == (0, True, np.__version__)
    assert data["backends"]["cuda"]["works"] or "asynctensor[cuda13]" in data["backends"]["cuda"]["status"]


def test_bench(cli, tmp_path, place):
    pytest.importorskip("matplotlib")
    status, data, _ = cli("bench", "--place", place, "--size", "8MiB", "--json", "--plot", "plot.png")
    assert (status, os.listdir(tmp_path)) == (0, ["plot.png"])
    assert {"durable save", "cold load", "warm load"} < {each["work"] for each in data["results"]}
    assert all(each["share"] == each["gbps"] / each["ceiling_gbps"] > 0 for each in data["results"])


def test_verify_decodes_what_is_deflated(cli, tmp_path):
    torch.save({"good": torch.ones(9), "bad": torch.from_numpy(noise(50_000))}, "plain.pt")
    with zipfile.ZipFile("plain.pt") as plain, zipfile.ZipFile("x.pt", "w", zipfile.ZIP_DEFLATED) as packed:
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
        middle = packed.getinfo("plain/data/1").header_offset + 25_000
    assert cli("verify", "x.pt")[0] == 0
    data = bytearray((tmp_path / "x.pt").read_bytes())
    data[middle] ^= 1
    (tmp_path / "x.pt").write_bytes(data)
    with pytest.raises(at.FormatError):
        at.load("x.pt").result()
    status, report, _ = cli("verify", "x.pt", "--json")
    assert (status, report["damaged"]) == (1, [{"file": "x.pt", "tensor": "bad"}])
