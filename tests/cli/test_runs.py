"""The commands that know the root of a run."""

import math
import os
from pathlib import Path

import numpy as np
import pytest
import torch

import asynctensor as at
from asynctensor.integrations import dcp
from tests.cli.test_commands import cli  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(params=[at.Checkpointer, dcp.Checkpointer], ids=["single", "dcp"])
def run(request, cli):  # noqa: F811
    """Gives the command line, in a folder with the root "run"."""
    with request.param("run") as ckpt:
        for step, loss in (20, math.nan), (10, 0.25):
            ckpt.save(step, {"w": torch.full((500,), step)}, metrics={"loss": loss}).result()
    return cli


def flip_last_byte(folder, pattern="*.safetensors"):
    file = max(Path(folder).glob(pattern), key=lambda path: path.stat().st_size)
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    return file


def health(cli, *arguments):  # noqa: F811
    status, data, _ = cli("steps", *arguments, "--json")
    return status, [row["health"] for row in data.get("steps") or data["versions"]]


def test_steps_lists_size_metrics_and_health_in_the_order_of_commits(run):
    status, data, _ = run("steps", "run", "--json")
    assert [(row["step"], row["metrics"]) for row in data["steps"]] == [(20, {"loss": "nan"}), (10, {"loss": 0.25})]
    assert data["steps"][1]["nbytes"] == sum(path.stat().st_size for path in Path("run/step-00000010").iterdir())
    assert (status, run("steps", "run")[1].splitlines()[2].split()[-1]) == (0, "loss=0.25")
    file = flip_last_byte("run/step-00000020")
    assert health(run, "run") == (0, ["whole", "whole"])
    assert health(run, "run", "--verify") == (1, ["damaged", "verified"])
    os.truncate(file, file.stat().st_size - 1)
    assert health(run, "run") == (1, ["damaged", "whole"])
    assert run("steps", "nowhere")[::2] == (
        1,
        "asynctensor: nowhere: Holds no committed step and no published version\n",
    )


@pytest.mark.parametrize("command", ["inspect", "verify"])
def test_a_root_stands_for_its_latest_step(run, command):
    status, data, _ = run(command, "run", "--json")
    assert (status, Path(data["file"]).name, data["metrics"]) == (0, "step-00000010", {"loss": 0.25})
    assert "metrics: loss=nan" in run(command, "run/step-00000020")[1]


def test_copy(run):
    assert run("copy", "run", "other")[0] == run("copy", "run/step-00000020/", "other")[0] == 0
    assert run("steps", "other", "--json")[1]["steps"] == run("steps", "run", "--json")[1]["steps"]
    flip_last_byte("run/step-00000020")
    for step, root, message in [("20", "third", "is damaged"), ("30", "third", "No step 30"), ("10", "run", "already")]:
        status, _, err = run("copy", f"run/step-000000{step}", root)
        assert status == 1 and message in err
    assert not list(Path("third").glob("step*"))


def test_a_steps_folder_does_not_pass_for_an_empty_root(run):
    assert "is one step, not a root" in run("steps", "run/step-00000020/")[2]
    for kind in at.Checkpointer, dcp.Checkpointer:
        with kind("run/step-00000020") as ckpt, pytest.raises(at.FormatError, match="ask for step 20"):
            ckpt.restore(fallback=True).result()


def test_a_lone_delta_does_not_pass_for_the_weights(cli):  # noqa: F811
    weights = {"w": np.zeros(5000, "f4")}
    with at.Publisher("published") as publisher:
        for index in range(2):
            weights["w"][index] = 1
            publisher.publish(weights).result().result()
    assert cli("inspect", "published", "--json")[1]["nbytes"] == 20_000
    with pytest.raises(at.FormatError, match="versions of a Publisher"):
        at.load("published").result()


def test_a_publishers_root(cli):  # noqa: F811
    weights = {"w": np.zeros(100_000, "f4")}
    with at.Publisher("published") as publisher:
        for index in range(3):
            weights["w"][index] = 1
            publisher.publish(weights).result().result()
    rows = cli("steps", "published", "--json")[1]["versions"]
    assert [(row["version"], row["kind"]) for row in rows] == [(1, "full"), (2, "delta"), (3, "delta")]
    assert cli("inspect", "published", "--json")[1]["nbytes"] == 400_000
    flip_last_byte("published", "delta-00000003*")
    assert health(cli, "published", "--verify") == (1, ["verified", "verified", "damaged"])
