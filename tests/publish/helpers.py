"""Weights that follow from a seed, and short forms of the calls."""

import ml_dtypes
import numpy as np

from asynctensor._trees.walk import flatten
from tests.support import assert_same


def weights_at(step, seed=0, width=60):
    """Each step moves a few values a little, many in `hot`, and all in `counts`. `frozen` never changes."""
    rng = np.random.default_rng(seed)
    weights = {
        "embed": rng.standard_normal((50, width)).astype(ml_dtypes.bfloat16),
        "layer": rng.standard_normal((width, 9)).astype("f4"),
        "hot": rng.standard_normal(700).astype("f2"),
        "frozen": rng.standard_normal(40),
        "counts": np.zeros(3, "i8"),
        "empty": np.zeros((0, 2), "f4"),
    }
    for _ in range(step):
        for name, share in {"embed": 0.02, "layer": 0.03, "hot": 0.6}.items():
            bits = weights[name].reshape(-1).view(f"u{weights[name].itemsize}")
            chosen = rng.choice(bits.size, int(bits.size * share), replace=False)
            bits[chosen] += rng.choice([-2, -1, 1, 2], len(chosen)).astype(bits.dtype)
        weights["counts"] = rng.integers(-(2**63), 2**63, 3)
    return weights | {"head": weights["embed"], "step": step}


def publish(publisher, tree):
    return publisher.publish(tree).result(60).result(60)


def fetch(subscriber, version=None):
    return subscriber.fetch(version).result(60)


def catch_up(subscriber, out=None, *args, **options):
    return fetch(subscriber).apply(out, *args, **options).result(60)


def assert_weights(actual, expected):
    """The same containers, plain values and bits."""
    actual, expected = (flatten(tree, lambda node: hasattr(node, "shape")) for tree in (actual, expected))
    assert (actual.skeleton, actual.names) == (expected.skeleton, expected.names)
    for pair in zip(actual.leaves, expected.leaves, strict=True):
        assert_same(*pair)
