"""The GPU is the caller's: its streams, its memory, its choice of device and its allocators."""

import asyncio
import gc
import json
import tempfile
import weakref
from contextlib import suppress

import ml_dtypes
import numpy as np
import pytest

import asynctensor as at
from asynctensor._devices.context import channels_of
from asynctensor._devices.cuda.streams import stream_handle
from asynctensor._devices.registry import backend_named
from tests.devices.test_cuda import CYCLES, Cupy, cupy, torch  # noqa: F401
from tests.support import KIB, MIB, ROOT, assert_same, eventually, noise, pattern, run_python

pytestmark = pytest.mark.gpu
# ruff: noqa: F811


@pytest.fixture
def per_thread(cupy):
    kit = Cupy(cupy)
    with cupy.cuda.Stream.ptds:
        kit.fill(x := kit.zeros(MIB), 1)
        at.tensor_copy(at.tensor_copy(kit.clone(x), "cpu").result(), out=x).result()
        kit.busy()
        kit.idle()
        yield kit
    kit.idle()


def test_prefetch_under_the_per_thread_stream(per_thread, monkeypatch):
    monkeypatch.setattr("asynctensor._interop.results.imported_frameworks", frozenset)  # a program without PyTorch
    seen = []
    for batch in at.prefetch((np.full(MIB, number, np.uint8) for number in range(6)), "cuda:0"):
        per_thread.busy()
        seen.append(batch.copy())
        del batch
    assert [int(each.get()[0]) for each in seen] == list(range(6))


@pytest.mark.parametrize("snapshot", ["device", "host"])
def test_a_checkpoint_under_the_per_thread_stream_holds_one_step(per_thread, tmp_path, snapshot):
    state = [per_thread.zeros(4 * MIB) for _ in range(6)]

    def fill(value):
        for array in reversed(state):
            array.data.memset_async(value, array.nbytes)

    with at.Checkpointer(tmp_path, snapshot=snapshot) as ckpt:
        ckpt.save(0, state).result().result()
        per_thread.busy()
        fill(1)
        ckpt.save(1, state).result()
        fill(2)
        assert np.unique(ckpt.restore(framework="numpy").result()[1]).tolist() == [1]


@pytest.mark.parametrize("verb", ["copy", "load", "flatten", "reload", "get"])
def test_fresh_results_under_the_per_thread_stream_wait_for_the_last_user_of_their_memory(per_thread, tmp_path, verb):
    values = noise(MIB)
    at.save(values, tmp_path / "x").result()
    there = at.tensor_copy(values, "cuda:0", framework="tensor").result()
    table = at.MapTensor("int64", "uint8", (MIB,), place="cuda:0")
    table.put(np.array([1]), values[None]).result()
    if verb == "reload":
        there.offload().result()
    start = {
        "copy": lambda: at.tensor_copy(values, "cuda:0").result(),
        "load": lambda: at.load(tmp_path / "x", "cuda:0").result(),
        "flatten": lambda: at.flatten([there]).result()[0],
        "reload": lambda: there.reload().result() or there,
        "get": lambda: table.get(np.array([1]), place="cuda:0").result()[0],
    }[verb]
    old = start() if verb != "reload" else per_thread.zeros(MIB)
    per_thread.busy()
    per_thread.fill(per_thread.cupy.asarray(old), 1)
    del old
    new = start()
    per_thread.idle()
    assert_same(new, values)


def fill_the_gpu(torch):
    """PyTorch's cache takes all that is free, as it has after some training."""
    with suppress(ImportError):
        import cupy

        cupy.get_default_memory_pool().free_all_blocks()
    held = []
    for size in (1 << 30, 64 * MIB, 2 * MIB, MIB):
        with suppress(torch.OutOfMemoryError):
            while True:
                held.append(torch.empty(size, dtype=torch.uint8, device="cuda:0"))


@pytest.mark.whole_gpu
@pytest.mark.usefixtures("torch")
def test_a_full_gpu_fails_no_save_load_or_checkpoint():
    ran = run_python("from tests.devices.test_cuda_sharing import on_a_full_gpu; on_a_full_gpu()", cwd=ROOT)
    assert ran.returncode == 0, ran.stderr


def with_odd_header(values):
    """A safetensors file whose data is not aligned."""
    header = json.dumps({"w": {"dtype": "F32", "shape": values.shape, "data_offsets": [0, values.nbytes]}}).encode()
    header += b" " * (1 - len(header) % 2)
    return len(header).to_bytes(8, "little") + header + values.tobytes()


def on_a_full_gpu():
    """In a process of its own, where no stream has scratch yet."""
    import torch

    expected = torch.randn(64, 64, 3, 3)
    weight = expected.cuda().to(memory_format=torch.channels_last)
    out, half = torch.zeros_like(weight), torch.zeros_like(weight, dtype=torch.bfloat16)
    odd = torch.zeros_like(half)
    table, keys, rows = at.MapTensor("int64", "float32", (4096,), place="cuda:0"), np.arange(300), pattern((300, 4096))
    table.put(keys, rows).result()
    fill_the_gpu(torch)
    with tempfile.TemporaryDirectory() as folder, at.Checkpointer(f"{folder}/run") as ckpt:
        at.save({"w": weight}, f"{folder}/x").result()
        at.load(f"{folder}/x", out={"w": out}).result()
        at.load(f"{folder}/x", out={"w": half}, cast=True).result()
        at.load(with_odd_header(expected.numpy()), out={"w": odd}, cast=True).result()
        ckpt.save(0, {"w": weight, "table": table}).result().result()
        restored = ckpt.restore().result()[1]
    assert torch.equal(out.cpu(), expected)
    assert torch.equal(half.cpu(), expected.bfloat16())
    assert torch.equal(odd.cpu(), expected.bfloat16())
    assert torch.equal(restored["w"], expected)
    assert_same(restored["table"].get(keys).result(), rows)


def test_closed_contexts_strand_no_scratch(cupy):
    source, sizes, contexts = cupy.zeros((2048, 1024), "float32").T, [], []
    for _ in range(5):
        with at.DeviceContext("cuda:0") as context:
            at.tensor_copy(source, out=np.empty(source.shape, "float32"), ctx=context).result()
        contexts.append(context)
        gc.collect()
        sizes.append(backend_named("cuda")._scratch_pool.total_bytes())
    assert 0 < sizes[-1] <= sizes[1]


def test_scratch_never_comes_from_the_programs_allocator(cupy):
    """One that is ordered by a stream hands out memory that the program's queued kernels still use."""
    values, asked = pattern((512, 1024)), []
    small, out = cupy.asarray(values[:8]), cupy.empty(values.shape, "float16")
    before = cupy.cuda.get_allocator()
    cupy.cuda.set_allocator(lambda nbytes: asked.append(nbytes) or before(nbytes))
    try:
        with at.DeviceContext("cuda:0") as context:
            at.tensor_copy(values, out=out, cast=True, ctx=context).result()
            at.tensor_copy(small, out=out[:8], cast=True, ctx=context).result()
    finally:
        cupy.cuda.set_allocator(before)
    assert asked == []
    assert_same(out, values.astype("float16"))


def test_no_stream_of_pytorchs_pool_is_one_of_ours(torch):
    ours = {stream_handle(at.DeviceContext("cuda:0").stream) for _ in range(3)}
    ours.add(stream_handle(channels_of(at.Place("cuda:0")).channel("small").stream))
    assert not ours & {torch.cuda.Stream().cuda_stream for _ in range(64)}


@pytest.mark.usefixtures("cupy", "torch")
@pytest.mark.parametrize("is_old", [True, False], ids=["too old", "without NVRTC"])
def test_a_cupy_that_cannot_serve_is_passed_over(is_old):
    code = f"""
        import cupy, torch, asynctensor as at
        def missing():
            raise RuntimeError("CuPy failed to load libnvrtc.so")
        if {is_old}:
            cupy.__version__ = "13.6.0"
            del cupy.cuda.Stream.from_external
        else:
            cupy.cuda.nvrtc.getVersion = missing
        copies = at.tensor_copy([torch.ones(4, device="cuda"), cupy.asarray([1.0] * 4)], "cpu").result()
        assert [each.tolist() for each in copies] == [[1] * 4] * 2
        assert isinstance(at.get_context("cuda:0").stream, torch.cuda.Stream)
    """
    ran = run_python(code)
    assert ran.returncode == 0, ran.stderr


VERBS = """
import asyncio, gc, io, sys, tempfile, threading, time
import numpy as np, torch, asynctensor as at
try:
    import cupy
except ImportError:
    cupy = None

KINDS = ("cupy" if cupy else "torch", "tensor")
selects = sys.argv[1] == "selects"
if selects:
    torch.cuda.set_device(1)
x = torch.ones(512, 1024, device="cuda:1") if selects else at.tensor_copy(torch.ones(512, 1024), "cuda:1").result()
folder = tempfile.TemporaryDirectory()
path = folder.name + "/x"

def checkpoints():
    for mode in ("device", "host", "none"):
        with at.Checkpointer(f"{folder.name}/{mode}", snapshot=mode) as ckpt:
            ckpt.save(0, {"x": x}).result().result()
            ckpt.restore(place="cuda:1").result()

def private_context():
    with at.DeviceContext("cuda:1") as context:
        context.submit(x.clone).result()
        at.tensor_copy(x.T, "cpu", ctx=context).result()

def torch_events():
    with torch.cuda.device(1):
        (event := torch.cuda.Event()).record()
    at.synchronize(event).result()

def events():
    with cupy.cuda.Device(1):
        ours, theirs = cupy.cuda.Event(), torch.cuda.Event()
        ours.record(), theirs.record()
        at.synchronize(ours).result(), at.synchronize(theirs).result()
        time.sleep(0.1)
        del ours

def tensors():
    made = at.empty((1024,), "float32", "cuda:1")
    made.copy_data(x[0]).result(), made.offload().result(), made.reload().result()
    assert made.equals(x[0])
    at.as_tensor(type("Foreign", (), {"__cuda_array_interface__": made.__cuda_array_interface__})())

def table():
    rows = at.MapTensor("int64", "float32", (1024,), place="cuda:1")
    rows.put(np.arange(512), x).result(), rows.get(np.arange(9)).result(), at.save(rows, path + "2").result()

async def streams():
    await at.send(file := io.BytesIO(), x)
    await at.receive(io.BytesIO(file.getvalue()), "cuda:1", framework="torch")
    await at.tensor_copy(x).on_stream()

def on_a_new_thread():
    thread = threading.Thread(target=lambda: at.tensor_copy(x, "cpu").result())
    thread.start(), thread.join()

verbs = {
    "pinned": lambda: at.tensor_copy(torch.ones(1 << 20), "pinned").result(),
    "prefetch": lambda: list(at.prefetch([torch.ones(1 << 18), np.ones(9)] * 2, "cuda:1")),
    "copy": lambda: [at.tensor_copy(list(x[:20]), "cuda:1", framework=each).result() for each in KINDS],
    "save": lambda: at.save({"x": x.T}, path, dtype="float16").result(),
    "load": lambda: at.load(path, "cuda:1", framework="torch").result(),
    "submit": lambda: at.get_context("cuda:1").submit(int).result(),
    "flatten": lambda: at.flatten([x, x]).result(),
    "synchronize": lambda: at.synchronize("cuda:1").result(),
    "streams": lambda: asyncio.run(streams()),
    **{each.__name__: each for each in (checkpoints, private_context, tensors, table, on_a_new_thread)},
    **({"events": events if cupy else torch_events} if selects else {}),
}
for name, verb in verbs.items():
    verb()
    gc.collect()
    assert not torch._C._cuda_hasPrimaryContext(0), f"{name} started GPU 0"
    assert torch.cuda.current_device() == int(selects), f"{name} changed the current device"
"""


@pytest.mark.usefixtures("two_gpus", "torch")
@pytest.mark.parametrize("rank", ["selects", "only names its device"])
def test_no_verb_starts_another_gpu_or_changes_the_current_one(rank):
    ran = run_python(VERBS, rank, timeout=280)
    assert ran.returncode == 0, ran.stderr


@pytest.mark.usefixtures("two_gpus", "cupy")
def test_a_thread_that_has_selected_no_gpu_neither_starts_the_first_nor_leaves_it():
    ran = run_python("""
        import ctypes, cupy, numpy as np, asynctensor as at
        at.tensor_copy(at.tensor_copy(np.ones(1 << 20), "cuda:1").result(), "cpu").result()
        visit = lambda: at.synchronize("cuda:1") and cupy.cuda.runtime.getDevice()
        assert at.get_context("cpu").submit(visit).result() == 0
        flags, started = ctypes.c_uint(), ctypes.c_int()
        ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(started))
        assert (cupy.cuda.runtime.getDevice(), started.value) == (0, 0)
    """)
    assert ran.returncode == 0, ran.stderr


def test_no_call_undoes_the_callers_choice_of_stream(cupy):
    mine = cupy.cuda.Stream(non_blocking=True).use()
    try:
        assert at.empty((4,), "float32", "cuda:0").__cuda_array_interface__["stream"] == mine.ptr
        assert cupy.cuda.get_current_stream().ptr == mine.ptr
    finally:
        cupy.cuda.Stream.null.use()


def test_pytorch_does_not_reuse_a_submitted_functions_result_while_the_caller_reads_it(torch):
    context, go = at.DeviceContext("cuda:0"), []
    first = context.submit(lambda: {"x": torch.full((MIB,), 1, device="cuda:0")}).result()

    def second():
        eventually(lambda: go)
        return torch.full((MIB,), 2, device="cuda:0")

    later = context.submit(second)
    read = torch.empty_like(first["x"])
    torch.cuda._sleep(CYCLES)
    read.copy_(first["x"])
    del first
    go.append(True)
    later.result()
    assert read.cpu().unique().tolist() == [1]


def test_cupy_does_not_reuse_a_submitted_functions_result_while_the_caller_reads_it(cupy):
    context, go, kit = at.DeviceContext("cuda:0"), [], Cupy(cupy)
    first = context.submit(cupy.full, MIB, 1).result()

    def second():
        eventually(lambda: go)
        return cupy.full(MIB, 2)

    later = context.submit(second)
    kit.busy()
    read = first.copy()
    del first
    go.append(True)
    later.result()
    assert np.unique(read.get()).tolist() == [1]


def test_pytorch_may_wait_on_the_stream_of_a_context_that_is_gone(torch, cupy):
    context, x = at.DeviceContext("cuda:0"), torch.ones(MIB, device="cuda:0")
    stream = torch.cuda.ExternalStream(context.stream.ptr)
    x.record_stream(stream)
    gone = weakref.ref(context)
    del context
    eventually(lambda: gc.collect() is not None and gone() is None)
    del x
    stream.synchronize()
    assert torch.ones(3, device="cuda:0").sum().item() == 3


def test_pinned_memory_is_not_copy_on_write_and_a_child_keeps_its_values():
    ran = run_python("""
        import os, numpy as np, asynctensor as at
        at.get_context("cuda:0")
        pinned = at.tensor_copy(np.full(1 << 20, 7, np.uint8), "pinned").result()
        for line in open("/proc/self/maps"):
            low, high = (int(each, 16) for each in line.split()[0].split("-"))
            assert not low <= pinned.ctypes.data < high or line.split()[1].endswith("s"), line
        wait, wake = os.pipe()
        if not (child := os.fork()):
            os.read(wait, 1)
            os._exit(int(np.unique(pinned).tolist() != [7]))
        del pinned
        kept = [at.tensor_copy(np.zeros(1 << 20, np.uint8), "pinned").result() for _ in range(3)]
        os.write(wake, b"!")
        assert os.waitpid(child, 0)[1] == 0
    """)
    assert ran.returncode == 0, ran.stderr


def test_pytorchs_generic_stream_is_a_stream(torch):
    values, side = noise(KIB), torch.Stream("cuda:0")
    source, x = at.tensor_copy(values, "pinned").result(), torch.zeros(KIB, dtype=torch.uint8, device="cuda:0")

    async def main():
        torch.cuda._sleep(CYCLES)
        await at.tensor_copy(source, out=x).on_stream(side)
        await at.synchronize(side)
        return torch.cuda.current_stream().query()

    assert asyncio.run(main())
    assert_same(x, values)


@pytest.mark.parametrize("wrong", ["cuda:0", 1.5, True, -1])
def test_what_is_no_stream_is_a_type_error_even_after_the_copy_has_ended(wrong):
    transfer = at.tensor_copy(noise(KIB), "cuda:0")
    transfer.result()
    with pytest.raises(TypeError, match="is not a CUDA stream"):
        asyncio.run(transfer.on_stream(wrong))


def test_cupy_takes_a_bfloat16_tensor_with_its_bytes(cupy):
    values = pattern(6, ml_dtypes.bfloat16)
    taken = cupy.asarray(at.tensor_copy(values, "cuda:0", framework="tensor").result())
    assert taken.get().tobytes() == values.tobytes()


@pytest.mark.parametrize(
    ("source", "target"),
    [
        pair[::step]
        for pair in [("float32", "float16"), ("float32", "bfloat16"), ("float64", "float32")]
        for step in (1, -1)
    ],
)
def test_a_cast_gives_a_nan_the_same_bits_as_on_the_host(source, target):
    dtype = np.dtype(getattr(ml_dtypes, source, source))
    bits = np.dtype(f"u{dtype.itemsize}")
    infinity, quiet = np.array([np.inf, np.nan], dtype).view(bits).tolist()
    nans = [quiet, quiet | 1, infinity | 1, quiet | (quiet ^ infinity) - 1, infinity | (quiet ^ infinity) >> 1]
    values = np.array(nans + [each | 1 << 8 * bits.itemsize - 1 for each in nans], bits).view(dtype)
    there = at.tensor_copy(values, "cuda:0", framework="tensor").result()
    assert_same(at.tensor_copy(there, dtype=target).result(), at.tensor_copy(values, dtype=target).result())
