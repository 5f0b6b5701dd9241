"""Fixtures for every room. Async tests use anyio's plug-in: mark them `pytest.mark.anyio`."""

import importlib.util
import os
import time
from functools import cache

import pytest

import asynctensor as at

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

DEVICES = ["sim:0", pytest.param("cuda:0", marks=pytest.mark.gpu)]


@cache
def has_gpu():
    try:
        at.get_context("cuda:0")
    except at.PlaceError:
        return False
    return True


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("no GPU")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["asyncio", "uvloop", "trio"])
def every_loop(request):
    """Return this from a module's own `anyio_backend` to run its tests on each loop."""
    if importlib.util.find_spec(request.param) is None:
        pytest.skip(f"{request.param} is not installed")
    return ("asyncio", {"use_uvloop": True}) if request.param == "uvloop" else request.param


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=["cpu", "pinned", *DEVICES])
def place(request):
    return request.param


@pytest.fixture
def sim():
    """A new backend behind "sim:0" and "sim:1", for this test to slow down, fill up or break."""
    backend = at.SimBackend()
    at.register_backend(backend)
    yield backend
    at.register_backend(at.SimBackend())


@pytest.fixture
def tiny_chunks():
    """Small data then crosses many borders of chunks and scratch."""
    at.configure(chunk_bytes=4096, staging_bytes=64 << 10)


@pytest.fixture(autouse=True)
def ends_at_rest():
    yield
    deadline = time.monotonic() + 20
    while at.statistics().transfers_in_flight and time.monotonic() < deadline:
        time.sleep(0.005)
    left = at.statistics()
    at.configure(staging_bytes=None, direct_io=None, chunk_bytes=None, lanes=None)
    assert (left.transfers_in_flight, left.staging_in_use) == (0, 0)
