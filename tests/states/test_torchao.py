import io

import numpy as np
import pytest
import torch
from torchao import quantization
from torchao.optim.subclass_8bit import OptimState8bit

import asynctensor as at
from tests.states.test_states import saved

CONFIGS = ["Int8WeightOnlyConfig", "Float8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"]


def quantized(config, seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(32, 16)
    quantization.quantize_(model, getattr(quantization, config)())
    return model


def assert_same(got, wanted):
    (names, context), (wanted_names, wanted_context) = got.__tensor_flatten__(), wanted.__tensor_flatten__()
    assert (type(got), got.dtype, names, context) == (type(wanted), wanted.dtype, wanted_names, wanted_context)
    for name in names:
        assert saved(getattr(got, name)) == saved(getattr(wanted, name))


@pytest.mark.parametrize("config", CONFIGS)
def test_quantized_weights_come_back_in_every_way(config):
    state, other = quantized(config, 0).state_dict(), quantized(config, 1).state_dict()
    data = saved(state)
    assert_same(at.load(data, framework="saved").result()["weight"], state["weight"])
    assert_same(at.load(data, like=other).result()["weight"], state["weight"])
    assert_same(at.tensor_copy(state, dtype="float16").result()["weight"], state["weight"])
    cast = at.load(saved(state, dtype="float16"), framework="torch", dtype="bfloat16").result()
    assert cast["bias"].dtype is torch.bfloat16
    assert_same(cast["weight"], state["weight"])
    assert not torch.equal(other["weight"].scale, state["weight"].scale)
    assert at.load(data, out=other).result()["weight"] is other["weight"]
    assert_same(other["weight"], state["weight"])
    assert isinstance(at.load(data, framework="numpy").result()["weight"]["scale"], np.ndarray)


def test_a_subclass_is_copied_also_without_a_container():
    weight, other = (quantized(CONFIGS[0], seed).state_dict()["weight"] for seed in range(2))
    assert_same(at.tensor_copy(weight, "cpu").result(), weight)
    at.tensor_copy(weight, out=other).result()
    assert_same(other, weight)


@pytest.mark.parametrize("role", ["out", "like"])
def test_parts_that_mean_something_else_do_not_fit(role):
    data = saved({"m": OptimState8bit.zeros((256,), signed=True)})
    other = OptimState8bit.zeros((256,), signed=False)
    before = other.qmap.clone()
    with pytest.raises(at.MismatchError, match=f"'m' has context.0 True, but False in {role}"):
        at.load(data, **{role: {"m": other}}).result()
    assert torch.equal(other.qmap, before)


def test_a_class_that_pytorch_does_not_trust_needs_a_template():
    class Own(OptimState8bit):
        pass

    data = saved(tensor := Own.zeros((256,)))
    assert type(at.load(data, framework="torch").result()) is dict
    assert_same(at.load(data, like=tensor).result(), tensor)


def test_a_part_that_two_tensors_share_stays_in_both():
    first, second = OptimState8bit.zeros((256,)), OptimState8bit.zeros((256,))
    second.qmap = first.qmap
    assert_same(at.load(saved([first, second], ties="once"), framework="torch").result()[1], second)
    with pytest.raises(at.FormatError, match="use safetensors"):
        at.save([first], io.BytesIO(), format="torch")


def test_slices_may_not_cut_a_part():
    state = quantized(CONFIGS[0], 0).state_dict()
    data, cut = saved(state), {"weight.qdata": np.s_[:8]}
    with pytest.raises(at.MismatchError, match=r"'weight.qdata'.*part of a tensor subclass"):
        at.load(data, framework="torch", slices=cut).result()
    assert at.load(data, keys="weight", slices=cut).result()["weight.qdata"].shape == (8, 32)
    assert_same(at.load(data, framework="torch", slices={"bias": np.s_[:8]}).result()["weight"], state["weight"])
