"""The operations that faults are aimed at. Each stores or reads numbered versions of one state."""

import asyncio
import io
import os

import asynctensor as at
from tests.support import MIB
from tests.writers import adapters
from tests.writers.adapters import state_of as state
from tests.writers.adapters import version_of


def on_device(version):
    return at.tensor_copy(state(version), "sim:0").result(60) if version % 2 else state(version)


class Save:
    """`write` puts each transfer that it starts in `self.running`, for a test to cancel."""

    writes = True
    takes_devices = True  # arrays on the simulated device, which are not PyTorch's

    def __init__(self, folder):
        self.folder, self.path = folder, os.path.join(folder, "state")
        self.running = []

    def started(self, transfer):
        self.running.append(transfer)
        return transfer

    def state(self, version):
        return on_device(version) if self.takes_devices else state(version)

    def prepare(self):
        self.write(state(0))

    def write(self, tree):
        self.started(at.save(tree, self.path)).result(60)

    def read(self):
        return self.read_newest()

    def read_newest(self):
        return version_of(at.load(self.path).result(60))


class Shards(Save):
    def write(self, tree):
        self.started(at.save(tree, self.path, shard_bytes=MIB)).result(60)


class ShardsOverOneFile(Shards):
    def prepare(self):
        os.mkdir(self.path)
        at.save(state(0), os.path.join(self.path, "model.safetensors")).result(60)


class Create(Save):
    def write(self, tree):
        specs = {"frozen": (200_000, "int32"), "a": ((None,), "int32"), "b": ((300, 400), "int32")}
        with at.create(self.path, specs) as writer:
            self.started(writer.write("b", tree["b"][100:], 100))
            for name in ("frozen", "a"):
                self.started(writer.append(name, tree[name]))
            self.started(writer.write("b", tree["b"][:100]))
            for transfer in self.running[-4:]:
                transfer.result(60)


class Checkpoint(Save):
    """With retention, and links to the step that it removes."""

    snapshot = "auto"

    def step_after(self, steps):
        return max(steps, default=0) + 1

    def write(self, tree):
        with at.Checkpointer(self.path, keep=1, incremental=True, snapshot=self.snapshot) as checkpointer:
            saving = self.started(checkpointer.save(self.step_after(checkpointer.steps()), tree))
            self.started(saving.result(60)).result(60)

    def read(self):
        with at.Checkpointer(self.path) as checkpointer:
            for step in checkpointer.steps():  # whatever is listed is whole
                version_of(checkpointer.restore(step).result(60)[1])
        return self.read_newest()

    def read_newest(self):
        with at.Checkpointer(self.path) as checkpointer:
            return version_of(checkpointer.restore().result(60)[1])


class CheckpointAgain(Checkpoint):
    snapshot = "host"

    def step_after(self, steps):
        return 1


class Adapted(Save):
    """A writer of the contract."""

    adapter: type

    def step_after(self, steps):
        return max(steps, default=0) + 1

    def write(self, tree):
        with self.adapter(self.path) as job:
            job.save(self.step_after(job.kept()), tree)

    def read_newest(self):
        return version_of(self.adapter(self.path).read())


class Publish(Adapted):
    """The second version has a delta too."""

    adapter = adapters.Publisher

    def prepare(self):
        super().write(state(0))

    def write(self, tree):
        with at.Publisher(self.path, full_every=1, keep=1) as publisher:
            for _ in range(2):
                self.started(self.started(publisher.publish(tree)).result(60)).result(60)


class Lightning(Adapted):
    takes_devices = False  # only PyTorch's tensors go through the pipeline, and other arrays are pickled
    adapter = adapters.Lightning


class DcpWriter(Adapted):
    takes_devices = False
    adapter = adapters.DcpWriter


class DcpSteps(Adapted):
    takes_devices = False
    adapter = adapters.DcpCheckpointer

    def read(self):
        job = self.adapter(self.path)
        with job.make() as checkpointer:
            for step in checkpointer.steps():  # whatever is listed is whole
                version_of(job.restore(checkpointer, step)[1])
        return self.read_newest()


class DcpStepAgain(DcpSteps):
    def step_after(self, steps):
        return 1


class Trainer(Adapted):
    takes_devices = False
    adapter = adapters.Trainer

    def read(self):
        for step in self.adapter(self.path).kept():  # likewise
            version_of(at.load(os.path.join(self.path, f"checkpoint-{step}/model.safetensors")).result(60))
        return self.read_newest()


class Load(Shards):
    """Its `write` only reads, so what is stored stays version 0."""

    writes = False

    def prepare(self):
        super().write(state(0))

    def write(self, tree):
        self.got = self.started(at.load(self.path, "sim:0")).result(60)


class Receive(Load):
    def write(self, tree):
        file = io.BytesIO()
        asyncio.run(self.exchange(file, tree))

    async def exchange(self, file, tree):
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        self.started(type("Cancels", (), {"cancel": lambda _: loop.call_soon_threadsafe(task.cancel)})())
        await at.send(file, tree, checksum=True)
        file.seek(0)
        self.got = await at.receive(file, "sim:1")


CANCELLABLE = [Save, Shards, ShardsOverOneFile, Create, Checkpoint, CheckpointAgain, Publish]
WRITERS = [*CANCELLABLE, Lightning, DcpWriter, DcpSteps, DcpStepAgain, Trainer]
READERS = [Load, Receive]
