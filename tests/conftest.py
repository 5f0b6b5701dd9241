"""Fixtures for all tests.

Mark an async test `pytest.mark.asyncio`, or `pytest.mark.anyio` if it is to run on each of `every_loop`.
"""

import importlib.util
import inspect
import os
import time
from contextlib import contextmanager
from functools import cache

import pytest

import asynctensor as at
from asynctensor._devices.registry import backend_named
from asynctensor._engine.sources import choice
from asynctensor._interop import capture
from tests.support import skip_without_torch_on_cuda

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

DEVICES = ["sim:0", pytest.param("cuda:0", marks=pytest.mark.gpu)]

if os.environ.get("TEST_ON_LAB"):  # it stays PyTorch's accelerator for good, so it has a run of its own
    from tests.accelerator import lab

    lab.load()
    DEVICES.append(pytest.param("lab:0", marks=pytest.mark.lab))

# A module or a test that imports one of these is skipped where it is missing, as on a borrowed GPU machine.
OPTIONAL = {
    "aiohttp",
    *("boto3", "botocore", "cryptography", "cupy", "fastapi", "httpx", "hypothesis", "jax", "lightning", "matplotlib"),
    *("moto", "obstore", "safetensors", "starlette", "torch", "transformers", "trio", "uvicorn", "uvloop"),
    *("accelerate", "flax", "optax", "peft", "torchao"),
    # The package imports these only for Paddle's files, for printing, for zip archives and for publishing.
    *("google", "google.protobuf", "rich", "zlib_ng", "zstandard"),
}

collect_ignore = ["accelerator", "cuda_standin", "sycl"]  # their tests run only when they are named


@cache
def has_gpu():
    try:
        at.get_context("cuda:0")
    except at.PlaceError:
        return False
    return True


@contextmanager
def skipping_without_optional_packages():
    try:
        yield
    except (ModuleNotFoundError, pytest.Collector.CollectError) as error:
        cause = error if isinstance(error, ModuleNotFoundError) else error.__cause__
        if isinstance(cause, ModuleNotFoundError) and cause.name in OPTIONAL:
            pytest.skip(f"{cause.name} is not installed", allow_module_level=True)
        raise


class Module(pytest.Module):
    def collect(self):
        with skipping_without_optional_packages():
            return super().collect()


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, rather than skip, if there is no GPU")
    parser.addoption("--shard", default="0/1", metavar="I/N", help="run every Nth test, from the one at index I")


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector, obj):
    """A borrowed GPU machine may lack pytest-asyncio, and has anyio's plug-in wherever the package can run."""
    is_marked = inspect.iscoroutinefunction(obj) and any(
        each.name == "asyncio" for each in getattr(obj, "pytestmark", ())
    )
    if is_marked and not collector.config.pluginmanager.hasplugin("asyncio"):
        pytest.mark.anyio(obj)
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "two_gpus" in item.fixturenames:
            item.add_marker("two_gpus")
    yield  # -m and -k choose here
    index, count = map(int, config.getoption("shard").split("/"))
    items[:] = items[index::count]


def pytest_runtest_setup(item):
    marks = list(item.iter_markers("gpu"))
    if marks and not has_gpu():
        (pytest.fail if item.config.getoption("require_gpu") else pytest.skip)("no GPU")
    if any(mark.kwargs.get("torch") for mark in marks):
        skip_without_torch_on_cuda()


@pytest.hookimpl(wrapper=True, specname="pytest_runtest_setup")
def pytest_runtest_setup_of_fixtures():
    with skipping_without_optional_packages():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with skipping_without_optional_packages():
        return (yield)


@pytest.fixture
def two_gpus():
    if backend_named("cuda").device_count() < 2:
        pytest.skip("needs two GPUs")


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


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu(torch=True))])
def torch_place(request):
    """Where PyTorch can compute."""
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


@pytest.fixture
def as_if_large(monkeypatch):
    """Small sources are then read where they lie, as large ones are, and not copied by the call."""
    monkeypatch.setattr(choice, "SMALL_BYTES", -1)
    monkeypatch.setattr(capture, "_MOST_VECTORS", 0)


@pytest.fixture(autouse=True)
def ends_at_rest():
    yield
    deadline = time.monotonic() + 20
    while at.statistics().transfers_in_flight and time.monotonic() < deadline:
        time.sleep(0.005)
    left = at.statistics()
    at.configure(staging_bytes=None, direct_io=None, chunk_bytes=None, lanes=None)
    assert (left.transfers_in_flight, left.staging_in_use) == (0, 0)
