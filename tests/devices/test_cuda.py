"""Real CuPy, PyTorch and JAX arrays on a GPU. A busy stream turns each race into a certain failure."""

import asyncio
import sys

import ml_dtypes
import numpy as np
import pytest

import asynctensor as at
from asynctensor._devices.cuda.streams import stream_handle
from tests.support import KIB, MIB, assert_same, noise, pattern, run_python

pytestmark = pytest.mark.gpu

SIZES = [KIB, 20 * MIB]  # small transfers have streams of their own
SPIN = """extern "C" __global__ void spin(long long cycles) {
  for (long long start = clock64(); clock64() - start < cycles;) {}
}"""
CYCLES = 400_000_000  # about 0.2 s


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this build of PyTorch has no CUDA")
    return module


@pytest.fixture
def jax():
    module = pytest.importorskip("jax")
    if module.default_backend() != "gpu":
        pytest.skip("this build of JAX has no CUDA")
    return module


class Torch:
    name = "torch"

    def __init__(self, torch):
        self.torch = torch
        self.stream, self.using, self.event = torch.cuda.Stream, torch.cuda.stream, torch.cuda.Event
        self.current, self.idle = torch.cuda.current_stream, torch.cuda.synchronize

    def zeros(self, nbytes):
        return self.torch.zeros(nbytes, dtype=self.torch.uint8, device="cuda:0")

    def busy(self):
        self.torch.cuda._sleep(CYCLES)

    def fill(self, array, value):
        array.fill_(value)

    def clone(self, array):
        return array.clone()

    def values(self, array):
        return array.cpu().numpy()

    def is_done(self, stream_or_event):
        return stream_or_event.query()


class Cupy:
    name = "cupy"

    def __init__(self, cupy):
        self.cupy = cupy
        self.event, self.current = cupy.cuda.Event, cupy.cuda.get_current_stream
        self.idle = cupy.cuda.runtime.deviceSynchronize
        self._spin = cupy.RawKernel(SPIN, "spin")

    def stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def using(self, stream):
        return stream

    def zeros(self, nbytes):
        return self.cupy.zeros(nbytes, np.uint8)

    def busy(self):
        self._spin((1,), (1,), (np.int64(CYCLES),))

    def fill(self, array, value):
        array.fill(value)

    def clone(self, array):
        return array.copy()

    def values(self, array):
        return array.get()

    def is_done(self, stream_or_event):
        return stream_or_event.done


@pytest.fixture(params=["torch", "cupy"])
def gpu(request):
    """Kernels, streams and staging are warmed up, since loading any of them waits for the device and hides a race."""
    kit = {"torch": Torch, "cupy": Cupy}[request.param](request.getfixturevalue(request.param))
    for nbytes in SIZES:
        x = kit.zeros(nbytes)
        kit.fill(x, 1)
        at.tensor_copy(at.tensor_copy(kit.clone(x), "cpu").result(), out=x).result()
    kit.busy()
    kit.idle()
    yield kit
    kit.idle()


@pytest.fixture(params=["default stream", "side stream"])
def stream(request, gpu):
    chosen = gpu.current() if request.param == "default stream" else gpu.stream()
    with gpu.using(chosen):
        yield chosen


@pytest.mark.parametrize("nbytes", SIZES)
@pytest.mark.parametrize("target", ["cpu", "pinned", "cuda:0"])
def test_a_source_is_read_after_its_producer_and_before_its_memory_is_reused(gpu, stream, nbytes, target):
    x = gpu.zeros(nbytes)
    gpu.busy()
    gpu.fill(x, 7)
    transfer = at.tensor_copy(x, target)
    del x
    gpu.fill(gpu.zeros(nbytes), 9)
    assert_same(transfer.result(60), np.full(nbytes, 7, np.uint8))


@pytest.mark.parametrize("nbytes", SIZES)
@pytest.mark.parametrize("verb", ["copy", "load"])
def test_a_fresh_destination_is_written_after_the_kernels_that_still_use_it(gpu, stream, tmp_path, nbytes, verb):
    values = noise(nbytes)
    at.save(values, tmp_path / "x").result()
    old = gpu.zeros(nbytes)
    gpu.busy()
    gpu.fill(old, 1)
    del old
    start, source = (at.tensor_copy, values) if verb == "copy" else (at.load, tmp_path / "x")
    new = start(source, "cuda:0", framework=gpu.name).result(60)
    gpu.idle()
    assert_same(gpu.values(new), values)


@pytest.mark.parametrize("nbytes", SIZES)
def test_out_is_written_after_its_earlier_readers(gpu, stream, nbytes):
    x, values = gpu.zeros(nbytes), noise(nbytes)
    gpu.busy()
    before = gpu.clone(x)
    at.tensor_copy(values, out=x).result(60)
    assert not gpu.values(before).any()
    assert_same(gpu.values(x), values)


@pytest.mark.parametrize("named", [True, False])
def test_on_stream_orders_a_stream_after_the_copy(gpu, named):
    values, producer, consumer = noise(KIB), gpu.stream(), gpu.stream()
    source, x = at.tensor_copy(values, "pinned").result(), gpu.zeros(KIB)
    gpu.idle()

    async def main():
        with gpu.using(producer):
            gpu.busy()
            transfer = at.tensor_copy(source, out=x)
        if named:
            await transfer.on_stream(consumer)
        with gpu.using(consumer):
            if not named:
                await transfer.on_stream()
            return gpu.values(gpu.clone(x))

    assert_same(asyncio.run(main()), values)


@pytest.mark.parametrize("what", ["stream", "event", "place"])
def test_synchronize_ends_after_the_queued_work(gpu, stream, what):
    gpu.busy()
    event = gpu.event()
    event.record(stream)
    at.synchronize({"stream": stream, "event": event, "place": "cuda:0"}[what]).result(60)
    assert gpu.is_done(event)


def test_a_submitted_function_runs_on_the_contexts_stream_after_the_callers(gpu, stream):
    def work(x):
        current = gpu.current()
        gpu.busy()
        return current.cuda_stream if gpu.name == "torch" else current.ptr, gpu.clone(x)

    x = gpu.zeros(KIB)
    gpu.busy()
    gpu.fill(x, 7)
    with at.DeviceContext("cuda:0") as context:
        handle, copied = context.submit(work, x).result(60)
        assert handle == stream_handle(context.stream)
        assert context.stream.done if hasattr(context.stream, "done") else context.stream.query()
    assert (gpu.values(copied) == 7).all()


def test_a_call_while_pytorch_captures_a_graph_is_refused(torch):
    x, graph = torch.zeros(8, device="cuda:0"), torch.cuda.CUDAGraph()
    at.tensor_copy(x, "cpu").result()
    with torch.cuda.graph(graph):
        x.add_(1)
        with pytest.raises(at.DeviceError, match="capturing a graph"):
            at.tensor_copy(x, "cpu")
    graph.replay()
    assert at.tensor_copy(x, "cpu").result().tolist() == [1] * 8


def test_a_call_while_cupy_captures_a_graph_is_refused(cupy):
    x = cupy.zeros(8)
    at.tensor_copy(x, "cpu").result()
    with cupy.cuda.Stream(non_blocking=True) as capturing:
        capturing.begin_capture()
        try:
            with pytest.raises(at.DeviceError, match="capturing a graph"):
                at.tensor_copy(x, "cpu")
        finally:
            capturing.end_capture()


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "complex128", "bool"])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[1::2, 3:]], ids=["whole", "T", "stepped"])
def test_pytorch_dtypes_and_strides_both_ways(torch, name, view):
    values = pattern((64, 48), getattr(ml_dtypes, name, name))
    x = at.tensor_copy(values, "cuda:0", framework="torch").result()
    assert (x.dtype, x.device) == (getattr(torch, name), torch.device("cuda:0"))
    assert x.view(torch.uint8).cpu().numpy().tobytes() == values.tobytes()
    assert_same(view(x), view(values))
    view(values)[...] = other = pattern(view(values).shape, values.dtype, seed=1)
    at.tensor_copy(other, out=view(x)).result()
    assert_same(x, values)


@pytest.mark.parametrize("view", [np.s_[::-1], np.s_[::-2, ::3], np.s_[:, ::-1], np.s_[:0]], ids=str)
def test_cupy_negative_strides_and_empty_arrays(cupy, view):
    values = pattern((33, 20))
    x = cupy.asarray(values)
    assert_same(x[view], values[view])
    assert_same(at.tensor_copy(x[view]).result().get(), values[view])


@pytest.mark.parametrize("narrow", ["float16", "bfloat16", "float32"])
def test_casts_on_the_gpu_equal_the_hosts_down_to_subnormals(cupy, narrow):
    wide = "float64" if narrow == "float32" else "float32"
    edges = [0.0, -0.0, np.inf, -np.inf, 1e-40, -1e-44, 6e-8, 65520.0, 1 + 2**-8, 1 + 2**-11, 1 + 2**-24, 3.4e38]
    values = np.concatenate([pattern(4096, wide), np.array(edges, wide)])
    with np.errstate(all="ignore"):
        expected = values.astype(getattr(ml_dtypes, narrow, narrow))
    narrowed = at.tensor_copy(cupy.asarray(values), dtype=narrow, framework="tensor").result()
    assert_same(narrowed, expected)
    assert_same(at.tensor_copy(narrowed, dtype=wide).result(), expected.astype(wide))


@pytest.mark.parametrize("target", ["cpu", "pinned", "cuda:0"])
def test_many_small_arrays_at_every_alignment(cupy, target):
    values = noise(MIB)
    x, cuts = cupy.asarray(values), [np.s_[257 * i : 257 * i + 1 + 13 * i] for i in range(300)]
    for copied, cut in zip(at.tensor_copy([x[cut] for cut in cuts], target).result(), cuts, strict=True):
        assert_same(copied, values[cut])


def test_results_keep_their_kind_where_it_can_live(cupy, torch):
    values = pattern((3, 4))
    tree = {"numpy": values, "torch": torch.from_numpy(values), "tensor": at.as_tensor(values)}
    tree["fp8"] = values.astype(ml_dtypes.float8_e4m3fn)
    there = at.tensor_copy(tree, "cuda:0").result()
    assert [type(each) for each in there.values()] == [torch.Tensor, torch.Tensor, at.Tensor, torch.Tensor]
    back = at.tensor_copy(there, "cpu").result()
    assert [type(each) for each in back.values()] == [torch.Tensor, torch.Tensor, at.Tensor, torch.Tensor]
    for name, array in tree.items():
        assert_same(back[name], array)


def test_a_result_without_a_kind_of_its_own_is_cupys_until_pytorch_is_imported(cupy, torch, monkeypatch, tmp_path):
    at.save({"n": pattern(3), "t": torch.ones(3), "c": cupy.zeros(3)}, path := tmp_path / "a").result()
    assert list(map(type, at.load(path, "cuda:0").result().values())) == [torch.Tensor, torch.Tensor, cupy.ndarray]
    assert list(map(type, at.load(path).result().values())) == [np.ndarray, torch.Tensor, np.ndarray]
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "torch")
        loading = at.load(path, "cuda:0")
    assert list(map(type, loading.result().values())) == [cupy.ndarray] * 3


def test_pytorch_results_come_from_its_allocator_and_keep_channels_last(torch):
    x = torch.randn(8, 16, 32, 32).contiguous(memory_format=torch.channels_last)
    there = at.tensor_copy(x, "cuda:0").result()
    segments = torch.cuda.memory_snapshot()
    assert any(0 <= there.data_ptr() - each["address"] < each["total_size"] for each in segments)
    assert there.stride() == x.stride()
    assert torch.equal(there.cpu(), x)


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn", "bool"])
@pytest.mark.parametrize("shape", [(), (0, 3), (64, 48)], ids=str)
def test_jax_both_ways(jax, name, shape):
    values = pattern(shape, getattr(ml_dtypes, name, name))
    x = at.tensor_copy(values, "cuda:0", framework="jax").result()
    assert {device.platform for device in x.devices()} == {"gpu"}
    assert_same(np.asarray(x), values)
    assert_same(jax.device_put(values).T, values.T)


def test_pinned_tensors_use_no_staging(torch):
    ours = at.tensor_copy(torch.arange(4 * MIB), "pinned").result()
    theirs = torch.zeros_like(ours).pin_memory()
    assert ours.is_pinned()
    at.configure(staging_bytes=32 * MIB)  # starts the peak afresh
    at.tensor_copy(at.tensor_copy(ours, "cuda:0").result(), out=theirs).result()
    assert torch.equal(theirs, ours)
    assert at.statistics().staging_peak == 0


@pytest.mark.parametrize("framework", ["torch", "cupy", "tensor"])
def test_out_of_memory_is_a_device_error_that_leaves_the_gpu_usable(request, framework):
    request.getfixturevalue("torch" if framework == "torch" else "cupy")
    huge = np.broadcast_to(np.uint8(0), (1 << 42,))
    with pytest.raises(at.DeviceError, match=r"cuda:0 failed to allocate.*(?i:out of memory)"):
        at.tensor_copy(huge, "cuda:0", framework=framework).result(60)
    assert_same(at.tensor_copy(noise(KIB), "cuda:0", framework=framework).result(), noise(KIB))


@pytest.mark.usefixtures("two_gpus")
@pytest.mark.parametrize("nbytes", SIZES)
@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("runner", [None, "cuda:0", "cuda:1"])
def test_a_copy_between_gpus_follows_its_producer(gpu, cupy, nbytes, step, runner):
    x = gpu.zeros(nbytes)
    gpu.busy()
    gpu.fill(x, 7)
    there = at.tensor_copy(x[::step], "cuda:1", ctx=runner and at.get_context(runner)).result(60)
    assert at.as_tensor(there).place == "cuda:1"
    assert_same(there, np.full(nbytes // step, 7, np.uint8))
    assert cupy.cuda.runtime.getDevice() == 0


@pytest.mark.usefixtures("two_gpus")
def test_a_submitted_function_keeps_its_device_after_a_call_for_another(cupy):
    def work():
        at.tensor_copy(noise(KIB), "cuda:1").result()
        return cupy.cuda.runtime.getDevice()

    assert at.get_context("cuda:0").submit(work).result(60) == 0


@pytest.mark.usefixtures("two_gpus", "torch")
def test_a_rank_on_the_second_gpu_does_not_start_the_first(cupy):
    ran = run_python("""
        import numpy as np, torch, asynctensor as at
        torch.cuda.set_device(1)
        for framework in ("torch", "cupy", "tensor"):
            there = at.tensor_copy([np.ones(1 << 20), np.ones(0)], "cuda:1", framework=framework).result()
            at.tensor_copy(there, "cpu").result()
        assert not torch._C._cuda_hasPrimaryContext(0)
    """)
    assert ran.returncode == 0, ran.stderr
