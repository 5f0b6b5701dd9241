"""Each writer in the form that the contract and the sweeps of `tests/stress` drive.

A state is a flat dict of arrays. The trainers are imported only when their adapter is used.
"""

import os
import re
import tempfile
import warnings
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

import numpy as np

import asynctensor as at
from asynctensor._background import locate


class Writer:
    """One job's writer on a root, which keeps `keep` saves if it can. Making one touches no file.

    A subclass gives `open`, `start` and `read`, and `kept` if it keeps several saves.
    """

    stores = ("folder",)
    needs_a_copy = False  # it cannot save without room for a snapshot

    def __init__(self, root, options=None, keep=1):
        self.root = root
        self.options = options
        self.keep = keep

    @cached_property
    def saver(self):
        return self.open()

    def open(self):
        """Make the thing under test. By default it has `wait` and a `with` block, as a `WriterBlock` does."""
        raise NotImplementedError

    def start(self, number, state):
        """Begin the save with this number, and return once `state` may change."""
        raise NotImplementedError

    def read(self):
        """Give the latest state as a reader would."""
        raise NotImplementedError

    def kept(self):
        """List the numbers of the saves that a reader finds, oldest first."""
        return []

    def wait(self):
        self.saver.wait().result(60)

    def save(self, number, state):
        self.start(number, state)
        self.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.saver.__exit__(*exception)


def as_torch(state):
    import torch

    return {name: torch.from_numpy(each) if isinstance(each, np.ndarray) else each for name, each in state.items()}


def numbers_in(folder, pattern):
    matches = [re.fullmatch(pattern, name) for name in os.listdir(folder)] if os.path.isdir(folder) else []
    return sorted(int(found[1]) for found in matches if found)


def newest_of(numbers, read):
    """Read the last of `numbers()`, again if a writer removes it meanwhile, as the reader of a plain folder must."""
    while True:
        number = numbers()[-1]
        try:
            return read(number)
        except FileNotFoundError:
            if number in numbers():
                raise


class Checkpointer(Writer):
    stores = ("folder", "s3")

    def make(self, **options):
        return at.Checkpointer(self.root, storage_options=self.options, **options)

    def open(self):
        return self.make(keep=self.keep)

    def as_state(self, state):
        return state

    def restore(self, checkpointer, step=None, **options):
        return checkpointer.restore(step, **options).result(60)

    def start(self, number, state):
        self.saver.save(number, self.as_state(state)).result(60)

    def read(self):
        with self.make() as checkpointer:
            return self.restore(checkpointer)[1]

    def kept(self):
        return self.make().steps()


class DcpCheckpointer(Checkpointer):
    def make(self, **options):
        from asynctensor.integrations import dcp

        warnings.filterwarnings("ignore", "torch.distributed is")
        return dcp.Checkpointer(self.root, storage_options=self.options, **options)

    def as_state(self, state):
        return as_torch(state)

    def restore(self, checkpointer, step=None, **options):
        return checkpointer.restore(step, out=as_torch(state_of(-1)), **options).result(60)


class Publisher(Writer):
    """Every version has a full copy, and all but a Publisher's first have a delta too."""

    stores = ("folder", "s3")
    needs_a_copy = True

    def open(self):
        self.pending = []
        return at.Publisher(self.root, full_every=1, keep=self.keep or 1000, storage_options=self.options)

    def start(self, number, state):
        publisher = self.saver
        self.pending.clear()  # a later call raises their failures
        self.pending.append(publisher.publish(state).result(60))

    def wait(self):
        while self.saver and self.pending:
            self.pending.pop().result(60)

    def __exit__(self, *exception):
        publisher = self.saver
        self.pending.clear()
        publisher.__exit__(*exception)

    def read(self):
        with at.Subscriber(self.root, storage_options=self.options) as subscriber:
            return subscriber.fetch().result(60).apply().result(60)

    def kept(self):
        from asynctensor._publish.root import Root

        return Root(self.root, self.options).versions()


class Blocking(Writer):
    """A writer whose call returns when it has ended, and which holds nothing afterwards."""

    stores = ("folder", "s3")

    def open(self):
        return ExitStack()

    def wait(self):
        pass

    def read(self):
        return at.load(self.root, storage_options=self.options).result(60)


class Shards(Blocking):
    def start(self, number, state):
        at.save(state, self.root, shard_bytes=100_000, storage_options=self.options).result(60)


class DcpWriter(Blocking):
    def start(self, number, state):
        import torch.distributed.checkpoint as dcp

        from asynctensor.integrations.dcp import Writer

        warnings.filterwarnings("ignore", "torch.distributed is")
        try:
            dcp.save(as_torch(state), storage_writer=Writer(self.root, storage_options=self.options), no_dist=True)
        except dcp.CheckpointException as wrapper:
            raise wrapper.failures[0][0] from None


class Lightning(Writer):
    stores = ("folder", "s3")

    def open(self):
        from asynctensor.integrations.lightning import CheckpointIO

        return CheckpointIO(storage_options=self.options)

    def start(self, number, state):
        self.saver._save(as_torch(state), locate(f"{self.root}/last.ckpt", self.options), in_background=True)

    def wait(self):
        self.saver._writer.wait().result(60)

    def read(self):
        return self.open().load_checkpoint(f"{self.root}/last.ckpt")

    def __exit__(self, kind, error, traceback):
        with suppress(OSError if error else ()):
            self.saver.teardown()


class Trainer(Writer):
    """It makes the calls of `train` around a save, for a model whose buffers are the state."""

    def open(self):
        import torch
        from transformers import TrainingArguments

        from asynctensor.integrations.transformers import Trainer

        options = {"save_only_model": True, "save_total_limit": self.keep, "use_cpu": True, "report_to": []}
        with tempfile.TemporaryDirectory() as unused:  # the constructor makes its output folder
            trainer = Trainer(torch.nn.Linear(1, 1), TrainingArguments(unused, **options))
        trainer.args.output_dir = self.root
        self.training = ExitStack()
        self.training.enter_context(trainer._background_saves.training())
        trainer._background_saves.is_scheduled = True
        return trainer

    def start(self, number, state):
        trainer = self.saver
        trainer.model.state_dict = lambda: as_torch(state)
        trainer.state.global_step = number
        try:
            trainer._save_checkpoint(trainer.model, None)
        finally:
            vars(trainer.model).pop("state_dict", None)

    def wait(self):
        self.saver._background_saves.wait()

    def kept(self):
        return numbers_in(self.root, r"checkpoint-(\d+)")

    def read(self):
        return newest_of(self.kept, lambda n: at.load(Path(self.root, f"checkpoint-{n}/model.safetensors")).result(60))

    def __exit__(self, *exception):
        if vars(self).pop("saver", None) is not None:
            self.training.__exit__(*exception)


def state_of(version):
    """Over a MiB, so that it runs on the lanes. "frozen" lets an incremental checkpoint link a file."""
    values = np.arange(200_000, dtype=np.int32)
    return {"frozen": values, "a": values + version, "b": (values[:120_000] * version).reshape(400, 300).T}


def version_of(state):
    """Fails unless the state is wholly one version."""
    state = at.tensor_copy(state, "cpu", framework="numpy").result(60)
    version = int(state["a"][0])
    assert state.keys() == state_of(version).keys()
    assert all(np.array_equal(state[name], expected) for name, expected in state_of(version).items()), "a mixed state"
    return version
