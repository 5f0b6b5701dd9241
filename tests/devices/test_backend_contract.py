"""What the engine relies on, asked of every backend."""

import numpy as np
import pytest

import asynctensor as at
from asynctensor._devices.backend import StridedMemory
from asynctensor._devices.memory import address_of
from asynctensor._devices.registry import backend_of
from tests.devices.plugins import Minimal
from tests.support import MIB, noise, pattern


class Device:
    def __init__(self, backend):
        self.backend, self.stream = backend, backend.create_stream(0)
        self.kept = []

    def allocate(self, nbytes):
        address, owner = self.backend.allocate(0, nbytes, self.stream)
        self.kept.append(owner)
        return address

    def upload(self, array):
        array = self.pinned(array)
        address = self.allocate(array.nbytes)
        self.backend.copy(0, self.stream, address, address_of(array), array.nbytes, "upload")
        return address

    def download(self, address, like, stream=None):
        array = self.pinned(np.zeros_like(like, order="C"))
        self.backend.copy(0, stream or self.stream, address_of(array), address, array.nbytes, "download")
        self.finish(stream)
        return array

    def pinned(self, array):
        self.kept.append(at.tensor_copy(array, "pinned").result())
        return self.kept[-1]

    def finish(self, stream=None):
        self.backend.synchronize_event(0, self.backend.record_event(0, stream or self.stream))


@pytest.fixture(params=["cpu", "pinned", "sim", "minimal", pytest.param("cuda", marks=pytest.mark.gpu)])
def dev(request):
    made = {"sim": lambda: at.SimBackend(latency=0.003), "minimal": Minimal}
    return Device(made[request.param]() if request.param in made else backend_of(at.Place(request.param, 0)))


@pytest.mark.parametrize("nbytes", [1, 4097, 3 * MIB])
def test_flat_copies_in_stream_order(dev, nbytes):
    data, second = noise(nbytes), dev.allocate(nbytes)
    dev.backend.copy(0, dev.stream, second, dev.upload(data), nbytes, "local")
    assert np.array_equal(dev.download(second, data), data)


def test_an_event_orders_another_stream(dev):
    data, other = noise(4 * MIB), dev.backend.create_stream(0)
    address = dev.upload(data)
    dev.backend.wait_event(0, other, dev.backend.record_event(0, dev.stream))
    assert np.array_equal(dev.download(address, data, other), data)


@pytest.mark.parametrize("direction", ["upload", "download", "local"])
def test_many_copies_of_any_length_and_alignment(dev, direction):
    data = noise(3 * MIB)
    edges = [0, *range(1, 5000, 77), 8192, 16384, len(data)]
    host, target = dev.pinned(data), dev.pinned(np.zeros_like(data))
    src = address_of(host) if direction == "upload" else dev.upload(data)
    dst = address_of(target) if direction == "download" else dev.allocate(len(data))
    rows = [(dst + a, src + a, b - a) for a, b in zip(edges, edges[1:], strict=False)]  # noqa: RUF007
    dev.kept.append(dev.backend.copy_many(0, dev.stream, rows, direction))
    dev.finish()
    assert np.array_equal(target if direction == "download" else dev.download(dst, data), data)


@pytest.mark.parametrize(
    ("to", "of"),
    [
        ("int8", "int8"),
        ("complex128", "complex128"),
        ("float16", "float32"),
        ("bfloat16", "float32"),
        ("float32", "bfloat16"),
    ],
)
def test_strided_copies_where_offered(dev, to, of):
    import ml_dtypes  # noqa: F401

    if not dev.backend.can_copy_strided(to, of):
        pytest.skip("not offered")
    data = pattern((6, 10), of)
    view = data[::-2, 1::3].T
    expected = np.ascontiguousarray(view).astype(to)
    target = dev.pinned(np.zeros_like(expected))
    src = StridedMemory(dev.upload(data) + address_of(view) - address_of(data), view.strides, of, data.itemsize)
    dst = StridedMemory(address_of(target), target.strides, to, target.itemsize)
    dev.backend.copy_strided(0, dev.stream, dst, src, view.shape, "download")
    dev.finish()
    assert target.tobytes() == expected.tobytes()


def test_the_current_stream_is_the_one_in_use(dev):
    before = dev.backend.current_streams(0)[0]
    with dev.backend.use_stream(0, dev.stream):
        assert dev.backend.current_streams(0)[0] == dev.stream
    assert dev.backend.current_streams(0)[0] == before
