"""Tensors with known values, on any place."""

import numpy as np

import asynctensor as at


def tensor_on(place, array):
    return at.tensor_copy(array, place, framework="tensor").result(60)


def counting(shape, dtype="float32"):
    return np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape)


def moved(route):
    return at.statistics().routes.get(route, 0)
