"""Whole states, and `like=`, for all but JAX."""

import argparse
import collections
import copy
import dataclasses
import datetime
import decimal
import enum
import io
from pathlib import Path

import numpy as np
import pytest
import torch

import asynctensor as at

Pair = collections.namedtuple("Pair", "first second")
Color = enum.Enum("Color", "RED GREEN")
Level = enum.IntEnum("Level", "LOW HIGH")


@dataclasses.dataclass(frozen=True)
class State:
    weights: object
    step: int = 0
    level: Level = Level.LOW
    history: list = dataclasses.field(default_factory=list)


def saved(tree, **options):
    at.save(tree, file := io.BytesIO(), **options).result()
    return file.getvalue()


VALUES = [
    *(Path("a/b"), {1, (2, "x")}, frozenset({Color.RED}), collections.deque([1], 3), range(1, 9, 2), slice(3), 1 - 2j),
    *(bytearray(b"a"), decimal.Decimal("1.10"), datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC), Color.GREEN),
    *(
        datetime.timedelta(1, 2),
        torch.bfloat16,
        torch.device("cuda:1"),
        np.dtype("f2"),
        argparse.Namespace(p=Path("x")),
    ),
]


def test_plain_values_come_back(tmp_path):
    tree = {"values": VALUES, "w": np.ones(1)}
    with at.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, tree).result()
        assert repr(ckpt.restore().result()[1]) == repr(tree)
    assert repr(at.load(saved(tree), like=tree).result()) == repr(tree)
    assert at.load(saved(tree), keys="values.0").result() == {"values.0": Path("a/b")}
    assert at.load(saved(tree), out=tree).result()["w"] is tree["w"]


def test_a_datetime_keeps_its_instant_when_clocks_go_back():
    class Autumn(datetime.tzinfo):
        def utcoffset(self, moment):
            return datetime.timedelta(hours=2 - moment.fold)

    first = datetime.datetime(2024, 10, 27, 2, 30)
    second = first.replace(fold=1)
    data = saved([first, second, second.replace(tzinfo=Autumn())])
    for like in None, [second, first, first]:
        *local, zoned = at.load(data, like=like).result()
        assert repr(local) == repr([first, second])
        assert zoned.isoformat() == "2024-10-27T02:30:00+01:00"


@pytest.mark.parametrize("format", ["safetensors", "torch"])
def test_numpy_strings_keep_trailing_zeros(format):
    values = [np.bytes_(b"a\0"), np.str_("a\0")]
    assert list(map(len, at.load(saved(values, format=format)).result())) == [2, 2]


def test_the_torch_format_holds_the_values_that_pytorch_trusts():
    values = [{1}, 1j, bytearray(b"a"), torch.half, torch.device("cpu")]
    assert torch.load(io.BytesIO(saved(values, format="torch")), weights_only=True) == values
    with pytest.raises(at.FormatError, match=r"'p' \(path\)"):
        saved({"p": Path()}, format="torch")


def test_what_could_not_come_back_is_refused_at_the_save():
    with pytest.raises(TypeError, match="'s' is a set"):
        saved({"s": {State(1, history=())}})


def test_a_value_is_saved_as_it_was_at_the_call():
    seen, file = {1}, io.BytesIO()
    transfer = at.save({"seen": seen}, file)
    seen.add(2)
    transfer.result()
    assert at.load(file.getvalue()).result() == {"seen": {1}}


def test_like_gives_new_arrays_in_the_form_of_the_template():
    data = saved(State(Pair(np.arange(3.0), {"a": np.ones(2, "f4"), "t": np.ones(1)}), 7, Level.HIGH, [0.5, 0.25]))
    assert at.load(data).result()["step"] == 7
    second = {"t": at.empty(1, "float64", "sim:0"), "a": torch.nn.Parameter(torch.empty(2, device="meta"))}
    like = State(Pair(torch.zeros(3, dtype=torch.float64), second))
    got = at.load(data, like=like).result()
    assert (type(got), type(got.weights), got.step, got.history) == (State, Pair, 7, [0.5, 0.25])
    assert got.level is Level.HIGH
    assert (got.weights.first.tolist(), like.weights.first.tolist()) == ([0, 1, 2], [0, 0, 0])
    parameter = got.weights.second["a"]
    assert (type(parameter), parameter.requires_grad, parameter.tolist()) == (torch.nn.Parameter, True, [1, 1])
    assert got.weights.second["t"].place == "sim:0"


def test_a_template_that_does_not_fit_lists_every_difference_and_is_unchanged(tmp_path):
    state = {"shape": np.ones(2), "dtype": np.ones(2), "extra": np.ones(1), "fits": np.ones(1), "s": State(1)}
    like = {"shape": np.zeros(3), "dtype": np.zeros(2, "f4"), "lost": np.zeros(1), "fits": np.zeros(1), "epoch": 0}
    like["s"] = Pair(0, 0)
    before = copy.deepcopy(like)
    with at.Checkpointer(tmp_path) as ckpt, pytest.raises(at.MismatchError) as caught:
        ckpt.save(1, state)
        ckpt.restore(like=like, fallback=True).result()
    for part in ["'shape' has shape (2,), but (3,) in like", "float64, but float32 in like", "'s.step' is a plain"]:
        assert part in str(caught.value)
    assert (list(caught.value.missing), list(caught.value.unexpected)) == (["lost", "epoch", "s.0", "s.1"], ["extra"])
    assert repr(like) == repr(before)


def test_like_with_the_other_options():
    data = saved({"model": {"w": np.arange(4.0)}, "other": np.ones(1), "step": 3})
    like = {"model": {"w": np.zeros(4, "f2")}}
    got = at.load(data, like=like, strict=False, cast=True).result()
    assert repr(got) == repr({"model": {"w": np.arange(4, dtype="f2")}})
    assert at.load(data, like=like | {"step": 0}, keys="model", dtype="float16").result()["step"] == 3
    got = at.load(data, like={"v": np.zeros(2)}, rename={"model.w": "v"}.get, slices={"v": np.s_[2:]}).result()
    assert got["v"].tolist() == [2, 3]
    for options in {"out": like}, {"mmap": True}:
        with pytest.raises(ValueError, match="like"):
            at.load(data, like=like, **options)
    with pytest.raises(TypeError, match="like must be"):
        at.load(data, like="torch")


def test_a_flat_file_fills_a_tied_model_on_the_meta_device():
    with torch.device("meta"):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    got = at.load(saved({"0.weight": torch.eye(2)}), like=model.state_dict()).result()
    assert got["0.weight"] is got["1.weight"]
    model.load_state_dict(got, assign=True)
    assert model(torch.ones(2)).tolist() == [1, 1]


def test_a_map_tensor_in_a_template():
    table = at.MapTensor("int64", "float32", (1,))
    table.put(np.array([5]), np.ones((1, 1), "f4")).result()
    got = at.load(saved(State(table)), like=State(at.MapTensor("int64", "float32", (1,)))).result()
    assert got.weights.keys().result().tolist() == [5]


@pytest.mark.parametrize("zipped", [True, False])
def test_saved_kinds_of_a_torch_file(zipped):
    torch.save({"t": torch.ones(1), "n": np.ones(1)}, file := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    got = at.load(file.getvalue(), framework="saved").result()
    assert (type(got["t"]), type(got["n"])) == (torch.Tensor, np.ndarray)


def test_a_template_with_new_names_gets_the_files_plain_values():
    data = saved({"module": {"w": np.ones(2), "lr": 0.5}, "step": 3})
    like = {"w": np.zeros(2), "lr": 0.0, "step": 0}
    got = at.load(data, like=like, rename=lambda name: name.removeprefix("module.")).result()
    assert (got["w"].tolist(), got["lr"], got["step"]) == ([1, 1], 0.5, 3)
