"""`stream(keys=)` keeps the order given, so that a model's layers come as they are run."""

import runpy
import sys

import numpy as np
import pytest

import asynctensor as at
from tests.support import ROOT

NAMES = ["a.bias", "a.weight", "b.bias", "b.weight", "head"]


@pytest.fixture
def file(tmp_path):
    tree = {name: np.full(4, index) for index, name in enumerate(NAMES)}
    tree["head"] = tree["a.weight"]
    at.save(tree, tmp_path / "model").result()
    with at.open(tmp_path / "model") as opened:
        yield opened


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (NAMES[::-1], NAMES[::-1]),
        (["b", "a"], ["b.bias", "b.weight", "a.bias", "a.weight"]),
        (["b.weight", "*.weight", "b"], ["b.weight", "a.weight", "b.bias"]),
        (["*.weight", "head", "a.weight"], ["a.weight", "b.weight", "head"]),
        (set(NAMES), NAMES),
        ([], []),
    ],
)
def test_the_order_is_that_of_the_keys(file, keys, expected):
    found = [(name, array.tolist()) for name, array in file.stream(keys=keys)]
    assert found == [(name, file.read(name).result().tolist()) for name in expected]


def test_with_new_names_slices_and_ties(file):
    found = dict(file.stream(keys=["HEAD", "b.weight", "A"], rename=str.upper, slices={"B.WEIGHT": np.s_[:1]}))
    assert list(found) == ["HEAD", "B.WEIGHT", "A.BIAS", "A.WEIGHT"]
    assert found["B.WEIGHT"].tolist() == [3]
    assert found["HEAD"] is found["A.WEIGHT"]


def test_the_example_streams_a_model(tmp_path, monkeypatch, capsys, sim):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=12, n_embd=16, n_head=2, vocab_size=64, initializer_range=0.5)
    GPT2LMHeadModel(config).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["offload.py", "--model", str(tmp_path), "--tokens", "2"])
    runpy.run_path(str(ROOT / "examples" / "offload.py"), run_name="__main__")
    assert "The 2 new tokens match" in capsys.readouterr().out
