"""A PyTorch training loop on the last GPU. Its streams are kept busy, so that a missing wait changes the values."""

import asyncio
import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

import asynctensor as at
from tests.training.helpers import commit, held_writes

torch = pytest.importorskip("torch")

pytestmark = [
    pytest.mark.gpu(torch=True),
    pytest.mark.filterwarnings("ignore:::lightning", "ignore:::torch.distributed"),
]

GPU = torch.device("cuda", 1 if torch.cuda.device_count() > 1 else 0)
SNAPSHOTS = ["device", "host", "none"]


def keep_busy(milliseconds=40):
    with torch.cuda.device(GPU):
        torch.cuda._sleep(milliseconds * 2_000_000)


@pytest.fixture(params=["default stream", "side stream"])
def stream(request):
    """With the default stream, the current device stays GPU 0."""
    if request.param == "default stream":
        yield
    else:
        with torch.cuda.stream(torch.cuda.Stream(GPU)):
            yield
    torch.cuda.synchronize(GPU)


class Net(torch.nn.Module):
    """Beside its weights, it has a buffer of many chunks and a channels-last one, which each step changes."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.last = torch.nn.Linear(16, 32), torch.nn.Linear(32, 1)
        self.register_buffer("large", torch.rand(1 << 19))
        self.register_buffer("image", torch.rand(2, 3, 8, 8).bfloat16().to(memory_format=torch.channels_last))

    def forward(self, batch):
        self.large += 1
        self.image += 1
        return (self.last(self.first(batch).tanh()) - 1).square().mean()


class Training:
    def __init__(self, seed=0):
        self.net = Net(seed).to(GPU)
        self.optimizer = torch.optim.Adam(self.net.parameters(), lr=0.01)

    def step(self, batch, busy=40):
        """An operator may make the host wait, so the last writes are held back too."""
        keep_busy(busy // 4)
        self.optimizer.zero_grad()
        self.net(batch).backward()
        self.optimizer.step()
        keep_busy(busy)
        self.net.large += 1
        self.net.image += 1

    def state(self):
        return {"net": dict(self.net.state_dict()), "optimizer": self.optimizer.state_dict()}

    def frozen(self):
        """A copy in stream order, for which the host does not wait."""
        return copy.deepcopy(self.state())


def batch_of(number, rows=8):
    return torch.rand(rows, 16, generator=torch.Generator().manual_seed(number))


def batches_on_gpu(count):
    return [batch_of(number).to(GPU) for number in range(count)]


def assert_same_bits(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same_bits(actual[key], expected[key])
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same_bits(*pair)
    elif torch.is_tensor(expected):
        assert (actual.dtype, actual.shape, actual.device) == (expected.dtype, expected.shape, expected.device)
        assert torch.equal(*(each.cpu().contiguous().view(-1).view(torch.uint8) for each in (actual, expected)))
    else:
        assert actual == expected


def assert_steps(checkpoints, expected):
    assert checkpoints.steps() == list(expected)
    for step, state in expected.items():
        assert_same_bits(checkpoints.restore(step, place=GPU).result(60)[1], state)


@pytest.mark.parametrize("kind", ["for", "async for"])
def test_prefetch_trains_as_plain_copies_do(stream, kind):
    def refilled():
        buffer = torch.empty(8, 16)
        for number in range(5):
            yield buffer.copy_(batch_of(number))

    async def from_a_task():
        for batch in refilled():
            yield batch

    async def train():
        async for batch in at.prefetch(from_a_task(), GPU):
            ours.step(batch)

    plain, ours = Training(), Training()
    for batch in batches_on_gpu(5):
        plain.step(batch, busy=0)
    if kind == "for":
        for batch in at.prefetch(refilled(), GPU):
            ours.step(batch)
    else:
        asyncio.run(train())
    assert_same_bits(ours.state(), plain.state())


def test_prefetch_does_not_refill_a_batch_that_a_queued_step_reads(stream):
    seen = []
    for batch in at.prefetch((batch_of(number, 8192) for number in range(8)), GPU):
        keep_busy()
        seen.append(batch.clone())
    assert_same_bits(seen, [batch_of(number, 8192).to(GPU) for number in range(8)])


@pytest.mark.parametrize("snapshot", SNAPSHOTS)
def test_each_checkpoint_holds_its_own_step(tmp_path, stream, snapshot):
    training, expected = Training(), {}
    with at.Checkpointer(tmp_path, snapshot=snapshot, incremental=snapshot == "host") as checkpoints:
        for step, batch in enumerate(batches_on_gpu(3)):
            training.step(batch)
            expected[step] = training.frozen()
            checkpoints.save(step, training.state()).result(60)
            training.step(batch, busy=0)
        checkpoints.wait().result(60)
        assert_steps(checkpoints, expected)


def test_a_run_restored_into_a_busy_model_ends_as_the_whole_run(tmp_path, stream):
    whole, resumed, batches = Training(), Training(seed=1), batches_on_gpu(3)
    with at.Checkpointer(tmp_path) as checkpoints:
        whole.step(batches[0])
        commit(checkpoints, 0, whole.state())
        resumed.step(batches[2], busy=150)  # its writes are still queued when the restore starts
        _, state = checkpoints.restore(place=GPU, out={"net": resumed.state()["net"]}).result(60)
    resumed.optimizer.load_state_dict(state["optimizer"])
    for batch in batches[1:]:
        resumed.step(batch, busy=0)
        whole.step(batch, busy=0)
    assert_same_bits(resumed.state(), whole.state())


@pytest.mark.parametrize("snapshot", SNAPSHOTS)
def test_a_loop_that_changes_stream_at_each_step(tmp_path, snapshot):
    training, expected, previous = Training(), {}, torch.cuda.current_stream(GPU)
    batches = batches_on_gpu(3)
    with at.Checkpointer(tmp_path, snapshot=snapshot) as checkpoints:
        for step, batch in enumerate(batches):
            (current := torch.cuda.Stream(GPU)).wait_stream(previous)
            with torch.cuda.stream(previous := current):
                training.net.large += 1  # which would overtake a snapshot that the last stream does not wait for
                keep_busy()
                training.net(batch)
                expected[step] = training.frozen()
                checkpoints.save(step, training.state()).result(60)
        checkpoints.wait().result(60)
        torch.cuda.synchronize(GPU)
        assert_steps(checkpoints, expected)


def test_tensors_dropped_after_a_save_are_not_reused_under_it(tmp_path, stream):
    with at.Checkpointer(tmp_path) as checkpoints:
        keep_busy()
        checkpoints.save(0, {"w": torch.full((1 << 20,), 1.0, device=GPU)}).result(60)
        keep_busy()
        saving = at.save({"w": torch.full((1 << 20,), 2.0, device=GPU)}, tmp_path / "file")
        for _ in range(4):
            torch.full((1 << 20,), -1.0, device=GPU)
        saving.result(60)
        assert_same_bits(checkpoints.restore().result(60)[1], {"w": torch.full((1 << 20,), 1.0)})
    assert_same_bits(at.load(tmp_path / "file", framework="torch").result(60), {"w": torch.full((1 << 20,), 2.0)})


def test_dcp_stages_each_step_and_loads_it_into_a_busy_model(tmp_path, stream):
    import torch.distributed.checkpoint as dcp

    from asynctensor.integrations.dcp import Reader, Stager, Writer

    training, stager, expected, uploads = Training(), Stager(), [], []
    for step, batch in enumerate(batches := batches_on_gpu(3)):
        training.step(batch)
        expected.append(training.frozen())
        writer = Writer(tmp_path / str(step))
        uploads.append(dcp.async_save(training.state(), storage_writer=writer, async_stager=stager, no_dist=True))
        training.step(batch, busy=0)
    for upload in uploads:
        upload.upload_completion.result(60)
    stager.close()
    for step, saved in enumerate(expected):
        training.step(batches[0])
        dcp.load(training.state(), storage_reader=Reader(tmp_path / str(step)), no_dist=True)
        assert_same_bits(training.state(), saved)


@pytest.mark.parametrize("is_distributed", [False, True])
def test_objects_get_their_states_back_on_the_device(tmp_path, stream, is_distributed):
    from asynctensor.integrations import dcp

    class Average:
        weights = None

        def state_dict(self):
            return {"weights": self.weights}

        def load_state_dict(self, state):
            self.weights, self.stream = state["weights"], torch.cuda.current_stream()

    def fresh():
        model = torch.nn.Linear(4, 4).to(GPU)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "average": Average()}

    saved, restored = fresh(), fresh()
    saved["model"](torch.ones(4, device=GPU)).sum().backward()
    saved["optimizer"].step()
    saved["average"].weights = saved["model"].weight.detach() * 2
    with (dcp.Checkpointer if is_distributed else at.Checkpointer)(tmp_path) as checkpoints:
        checkpoints.save(1, saved, changed_by=saved["optimizer"]).result(60)
        checkpoints.restore(out=restored).result(60)
    assert restored["average"].stream == torch.cuda.current_stream()
    assert restored["average"].weights.device == saved["average"].weights.device
    for name, holder in saved.items():
        assert_same_bits(restored[name].state_dict(), holder.state_dict())


def test_lightning_resumes_as_the_whole_run(tmp_path):
    lightning = pytest.importorskip("lightning")
    from lightning.pytorch.callbacks import ModelCheckpoint

    from asynctensor.integrations.lightning import CheckpointIO

    class Module(lightning.LightningModule):
        def __init__(self, seed):
            super().__init__()
            self.net = Net(seed)

        def training_step(self, batch):
            keep_busy()
            return self.net(batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.01)

    def fit(module, folder, resume=None):
        trainer = lightning.Trainer(
            accelerator="cuda",
            devices=[GPU.index],
            max_epochs=2,
            plugins=[CheckpointIO()],
            callbacks=[ModelCheckpoint(tmp_path / folder, "{epoch}", save_top_k=-1)],
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        with torch.cuda.device(GPU):  # or the Trainer would leave it selected
            trainer.fit(module, torch.utils.data.DataLoader(batch_of(0), batch_size=4), ckpt_path=resume)
        return module.state_dict()

    whole = fit(Module(0), "whole")
    assert_same_bits(fit(Module(1), "resumed", tmp_path / "whole" / "epoch=0.ckpt"), whole)
    last = CheckpointIO().load_checkpoint(tmp_path / "whole" / "epoch=1.ckpt", map_location=GPU)
    assert_same_bits(last["state_dict"], {name: tensor.to(GPU) for name, tensor in whole.items()})


@contextmanager
def captured(mode="global"):
    with torch.cuda.device(GPU):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(GPU), capture_error_mode=mode):
            yield graph


def stage(state):
    from asynctensor.integrations.dcp import Stager

    return Stager().stage(state)


CALLS = {
    "download": lambda state, folder: at.tensor_copy(state, "cpu"),
    "upload": lambda state, folder: at.tensor_copy(torch.ones(4), GPU),
    "upload into out": lambda state, folder: at.tensor_copy({"w": torch.ones(4)}, out=state),
    "save": lambda state, folder: at.save(state, folder / "file"),
    "load": lambda state, folder: at.load(folder / "file", GPU, framework="torch"),
    "load into out": lambda state, folder: at.load(folder / "file", out=state),
    "restore": lambda state, folder: at.Checkpointer(folder / "run").restore(place=GPU),
    "checkpoint": lambda state, folder: at.Checkpointer(folder / "run").save(0, state),
    "prefetch": lambda state, folder: next(iter(at.prefetch([torch.ones(4)], GPU))),
    "stage": lambda state, folder: stage(state),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_call_during_a_capture_raises_and_leaves_the_graph_whole(tmp_path, call):
    state = {"w": torch.zeros(4, device=GPU)}
    at.save(state, tmp_path / "file").result(60)
    with captured() as graph:
        state["w"] += 1
        with pytest.raises(at.DeviceError, match="capturing a graph"):
            CALLS[call](state, tmp_path)
        state["w"] += 2
    graph.replay()
    assert_same_bits(at.tensor_copy(state, "cpu").result(60), {"w": torch.full((4,), 3.0)})


@pytest.mark.parametrize("snapshot", SNAPSHOTS)
def test_checkpoints_and_prefetch_between_replays(tmp_path, stream, snapshot):
    net, given, expected = Net(0).to(GPU), torch.zeros(8, 16, device=GPU), {}
    state = {"total": torch.zeros_like(given), "large": net.large, "image": net.image}
    with captured() as graph:
        keep_busy()
        state["total"] += given
        net.large += 1
        net.image += 1
    with at.Checkpointer(tmp_path, snapshot=snapshot) as checkpoints:
        for step, batch in enumerate(at.prefetch(map(batch_of, range(3)), GPU)):
            given.copy_(batch)
            graph.replay()
            expected[step] = copy.deepcopy(state)
            checkpoints.save(step, state).result(60)
        checkpoints.wait().result(60)
        assert_steps(checkpoints, expected)
    assert_same_bits(state["total"], sum(batches_on_gpu(3)))


@pytest.mark.parametrize("snapshot", ["device", "host"])
def test_a_checkpoint_is_written_during_a_capture(tmp_path, monkeypatch, snapshot):
    training, counter = Training(), torch.zeros(4, device=GPU)
    training.step(batch_of(0).to(GPU))
    expected = training.frozen()
    with at.Checkpointer(tmp_path, snapshot=snapshot) as checkpoints, ExitStack() as held:
        reached = held.enter_context(held_writes(monkeypatch))
        pending = checkpoints.save(0, training.state()).result(60)
        assert reached.wait(60)
        with captured() as graph:
            counter += 1
            held.close()
            pending.result(60)
            counter += 2
        graph.replay()
        assert_steps(checkpoints, {0: expected})
    assert counter.tolist() == [3] * 4


def test_another_thread_transfers_during_a_capture(tmp_path):
    state, counter = dict(Net(0).to(GPU).state_dict()), torch.zeros(4, device=GPU)

    def round_trip():
        with torch.cuda.stream(torch.cuda.Stream(GPU)):
            at.save(state, tmp_path / "file").result(60)
            return at.load(tmp_path / "file", GPU, framework="torch").result(60)

    with ThreadPoolExecutor(1) as pool, captured("thread_local") as graph:
        counter += 1
        loaded = pool.submit(round_trip).result(60)
    graph.replay()
    assert_same_bits(loaded, state)
    assert counter.tolist() == [1] * 4


@pytest.mark.parametrize("snapshot", SNAPSHOTS)
def test_training_goes_on_after_a_cancelled_save(tmp_path, monkeypatch, stream, snapshot):
    training, batches = Training(), batches_on_gpu(2)
    with at.Checkpointer(tmp_path, snapshot=snapshot) as checkpoints:
        training.step(batches[0])
        with held_writes(monkeypatch):
            saving = checkpoints.save(0, training.state())
            cancelled = saving if snapshot == "none" else saving.result(60)
            cancelled.cancel()
        with pytest.raises(at.TransferCancelled):
            cancelled.result(60)
        training.step(batches[1])
        expected = training.frozen()
        commit(checkpoints, 1, training.state())
        assert_steps(checkpoints, {1: expected})


def test_a_cancelled_restore_writes_nothing_afterwards(tmp_path, stream):
    state = {"w": torch.ones(1 << 21, device=GPU)}

    async def give_up():
        keep_busy(150)
        task = asyncio.ensure_future(checkpoints.restore(out=state))
        await asyncio.sleep(0.03)  # for its copies to be queued behind the busy stream
        task.cancel()
        await asyncio.wait([task])

    with at.Checkpointer(tmp_path) as checkpoints:
        commit(checkpoints, 0, state)
        asyncio.run(give_up())
        state["w"].fill_(2)
    torch.cuda.synchronize(GPU)
    assert_same_bits(state["w"].cpu(), torch.full((1 << 21,), 2.0))


def test_leaving_a_prefetch_does_not_write_over_later_tensors(stream):
    closed = threading.Event()

    def source():
        try:
            while True:
                yield torch.ones(1 << 18)
        finally:
            closed.set()

    for _ in at.prefetch(source(), GPU, depth=4):
        keep_busy()
        break
    later = [torch.full((1 << 18,), 2.0, device=GPU) for _ in range(4)]
    assert closed.wait(60)
    later += [torch.full((1 << 18,), 2.0, device=GPU) for _ in range(4)]
    at.synchronize(GPU).result(60)
    assert_same_bits(torch.cat(later).cpu(), torch.full((8 << 18,), 2.0))
