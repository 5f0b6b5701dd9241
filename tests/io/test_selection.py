"""`keys=` together with `out=`: no array is left unfilled by a key that is spelled another way."""

import numpy as np
import pytest

import asynctensor as at


@pytest.fixture
def path(tmp_path):
    at.save({"model": {"a": np.ones(2), "b": np.full(2, 2.0)}, "opt": np.ones(1)}, tmp_path / "x").result()
    return tmp_path / "x"


def zeros(*names):
    return {name: np.zeros(2) for name in names}


def without_prefix(name):
    return name.removeprefix("model.")


@pytest.mark.parametrize("strict", [True, False])
def test_keys_that_select_none_of_out_are_an_error(path, strict):
    with pytest.raises(at.MismatchError) as raised:
        at.load(path, keys="model", out=zeros("a", "b"), strict=strict).result()
    assert list(raised.value.missing) == ["a", "b"]


def test_keys_in_the_spelling_of_the_file_excuse_no_stranger(path):
    with pytest.raises(at.MismatchError) as raised:
        at.load(path, keys="model.*", rename=without_prefix, out=zeros("a", "b", "c")).result()
    assert list(raised.value.missing) == ["c"]


@pytest.mark.parametrize("key", ["model.a", "a"])
def test_what_keys_leave_out_of_the_file_stays_as_it_is(path, key):
    out = zeros("a", "b")
    assert list(at.load(path, keys=key, rename=without_prefix, out=out).result()) == ["a"]
    assert (out["a"].tolist(), out["b"].tolist()) == ([1, 1], [0, 0])


def test_keys_in_the_spelling_of_out_excuse_a_new_head(path):
    out = zeros("model.a", "model.b", "head")
    at.load(path, keys="model", out=out).result()
    assert [each[0] for each in out.values()] == [1, 2, 0]


def test_a_lone_array_that_out_lacks_gives_none(tmp_path):
    np.save(tmp_path / "x.npy", np.ones(2))
    assert at.load(tmp_path / "x.npy", out={}, strict=False).result() is None


def test_an_empty_key_matches_nothing(tmp_path):
    at.save({"a": np.ones(2)}, tmp_path / "x").result()
    with pytest.raises(at.MismatchError, match="nothing that matches ''"):
        at.load(tmp_path / "x", keys="").result()
