"""Real Paddle reads what `save` writes, and `load` reads what it writes."""

import numpy as np
import pytest

import asynctensor as at
from tests.support import assert_same, pattern

paddle = pytest.importorskip("paddle")
pytestmark = pytest.mark.paddle


def test_a_record_with_lod(tmp_path):
    x, lod = pattern((5, 3)), [[0, 2, 5]]
    at.save(at.as_tensor(x, lod=lod), tmp_path / "x.pdtensor").result()
    dense = paddle.base.core.DenseTensor()
    paddle.base.core.load_dense_tensor(dense, str(tmp_path / "x.pdtensor"))
    assert dense.lod() == lod
    assert_same(np.array(dense), x)


def test_an_exported_model_runs_with_weights_that_we_wrote(tmp_path):
    layer, prefix = paddle.nn.Linear(4, 3), str(tmp_path / "model")
    paddle.jit.save(layer, prefix, input_spec=[paddle.static.InputSpec([None, 4], "float32")])
    weights = at.load(prefix + ".pdiparams").result()
    at.save({name: 2 * weights[name] for name in reversed(weights)}, prefix + ".pdiparams").result()
    x = paddle.to_tensor(pattern((2, 4)))
    np.testing.assert_allclose(paddle.jit.load(prefix)(x).numpy(), 2 * layer(x).numpy(), rtol=1e-5)


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_state_dict_across_many_chunks(tmp_path, protocol, tiny_chunks):
    state = paddle.nn.Linear(300, 200).state_dict()
    paddle.save(state, str(tmp_path / "x.pdparams"), protocol=protocol)
    back = at.load(tmp_path / "x.pdparams", "sim:0").result()
    for name, tensor in state.items():
        assert_same(back[name], tensor.numpy())
