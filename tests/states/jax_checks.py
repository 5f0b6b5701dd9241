"""Run by test_resume.py in a process of its own, since the number of JAX's devices is fixed at its start."""

import io

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import asynctensor as at

ROWS = NamedSharding(Mesh(np.array(jax.devices()), ("d",)), PartitionSpec("d"))


def saved(tree):
    at.save(tree, file := io.BytesIO()).result()
    return file.getvalue()


def assert_same(got, wanted):
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert (jax.typeof(a), a.sharding, a.committed) == (jax.typeof(b), b.sharding, b.committed)
        assert (a == b).all()


def test_shardings_keys_and_commitment():
    assert len(jax.devices()) == 4

    def make(seed):
        return flax.core.freeze(
            {
                "rows": jax.device_put(jnp.arange(8.0) + seed, ROWS),
                "second": jax.device_put(jnp.full(2, seed, "bfloat16"), jax.devices()[1]),
                "free": jnp.full(2, seed, "int32"),
                "weak": jnp.asarray(0.5 + seed),
                "key": jax.random.key(seed, impl="rbg"),
                "keys": jax.device_put(jax.random.split(jax.random.key(seed), 4), ROWS),
            }
        )

    state, donated = make(1), make(2)
    data = saved(state)
    abstract = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(
            x.shape, x.dtype, sharding=x.sharding if x.committed else None, weak_type=jax.typeof(x).weak_type
        ),
        state,
    )
    jax.tree.map(lambda x: x.delete(), donated)
    for like in make(2), abstract, donated:
        assert_same(at.load(data, like=like).result(), state)
    plain = at.load(data, framework="saved").result()
    assert_same([plain["key"], plain["free"]], [state["key"], state["free"]])
    assert at.load(data, framework="numpy").result()["key"].tolist() == jax.random.key_data(state["key"]).tolist()
    with pytest.raises(at.MismatchError, match="'key' has impl 'rbg', but 'unsafe_rbg' in like"):
        at.load(data, like=state.copy({"key": jax.random.key(0, impl="unsafe_rbg")})).result()


def test_a_step_is_a_number_before_jit_and_an_array_after():
    fresh = TrainState.create(apply_fn=print, params={"w": jnp.ones(2)}, tx=optax.adam(1.0))
    later = jax.jit(lambda state: state.apply_gradients(grads=state.params))(fresh)
    assert_same(at.load(saved(later), like=fresh).result(), later)
    assert_same(at.load(saved(fresh), like=later).result(), jax.jit(lambda state: state)(fresh))
    assert at.load(saved(fresh), like=fresh).result().step == 0
    assert_same(at.tensor_copy(later).result().params, later.params)


def test_nnx_states_and_modules():
    def make(seed):
        return nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(seed)), nnx.Dropout(0.5, rngs=nnx.Rngs(seed)))

    state, like = nnx.state(make(0)), nnx.state(make(1))
    for template in like, nnx.state(nnx.eval_shape(lambda: make(1))):
        assert_same(at.load(saved(state), like=template).result(), state)
    assert_same(like, nnx.state(make(1)))
    assert_same(nnx.state(at.load(saved(make(0)), like=make(1)).result()), state)


def test_a_template_that_was_traced_under_a_mesh():
    with jax.set_mesh(jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Explicit,))):
        make = lambda: jnp.ones(8, out_sharding=PartitionSpec("d"))  # noqa: E731
        assert_same(at.load(saved(make()), like=jax.eval_shape(make)).result(), make())


def test_arrays_that_are_split_in_any_way_are_gathered():
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b"))
    x = np.arange(16).reshape(4, 4).astype(jnp.bfloat16)
    specs = [(), ("a",), (None, "b"), ("b", "a"), (("a", "b"),)] * 2
    got = at.load(saved([jax.device_put(x, NamedSharding(mesh, PartitionSpec(*each))) for each in specs])).result()
    assert [each.tolist() for each in got] == [x.tolist()] * len(specs)
    assert at.Place(jax.devices()[1]) == "cpu"


def test_64_bits_follow_the_caller():
    data = saved(np.array([2**40]))
    with jax.enable_x64(True):
        assert at.load(data, like=jnp.zeros(1, "int64")).result().tolist() == [2**40]
    with pytest.raises(TypeError, match="would narrow int64"):
        at.load(data, jax.devices()[1]).result()


@pytest.mark.parametrize("place", [ROWS, jax.devices()[2]], ids=["sharding", "device"])
def test_places(place, tmp_path):
    x = np.arange(8, dtype="f4")
    wanted = jax.device_put(x, place)
    assert_same(at.load(saved(x), place).result(), wanted)
    assert_same(at.load(saved(x), place, like=jax.ShapeDtypeStruct((8,), "float32")).result(), wanted)
    assert_same(at.tensor_copy(x, place).result(), wanted)
    assert_same(list(at.prefetch([x, x], place)), [wanted, wanted])
    with at.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"w": jnp.asarray(x), "host": np.arange(3)})
        state = ckpt.restore(place=place).result()[1]
    assert_same(state["w"], wanted)
    assert type(state["host"]) is np.ndarray
    with pytest.raises(at.PlaceError, match="only JAX arrays"):
        at.load(saved(x), place, framework="numpy")
