"""Random programs, in which each transfer must give what a blocking PyTorch call in its place gives.

Every tensor has a twin on the host, which gets the same operations at once. A large transfer may instead raise
`SourceChanged`, but only if something other than an optimizer's step changed its source before it was released.
"""

import io
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import asynctensor as at

SHAPES = [(1,), (33, 7), (256, 256), (640, 512), (700, 400)]
ACTIONS = 60


class Variable:
    """Its values are whole numbers, so that every device computes the same."""

    def __init__(self, shape, value, place, *, trains=False):
        self.twin = torch.arange(float(np.prod(shape))).reshape(shape) % 97 + value
        self.tensor = self.twin.to(place, copy=True)
        if trains:
            self.tensor = torch.nn.Parameter(self.tensor)
            self.tensor.grad = torch.ones_like(self.tensor)


class Started:
    """It holds no tensor, so that dropping one frees it."""

    def __init__(self, transfer, read, sources, expected):
        self.transfer, self.read, self.expected = transfer, read, expected
        self.sources = [id(each) for each in sources]
        self.is_small = sum(each.nbytes for each in expected) <= 1 << 20
        self.may_fail = False


class Program:
    def __init__(self, seed, place, folder):
        self.random, self.place, self.folder = random.Random(seed), place, folder
        self.on_gpu = place != "cpu"
        self.weights = [Variable(shape, 0, place, trains=True) for shape in SHAPES]
        self.others = [self.new_variable() for _ in range(4)]
        kind = self.random.choice([{"fused": True}, {"foreach": True}, {"foreach": False}])
        self.optimizer = torch.optim.SGD([each.tensor for each in self.weights], lr=1.0, **kind)
        self.streams = [torch.cuda.Stream() for _ in range(2)] if self.on_gpu else []
        self.started, self.checked = [], []
        self.checkpoints = at.Checkpointer(folder / "steps")

    def new_variable(self):
        return Variable(self.random.choice(SHAPES), self.random.randrange(100), self.place)

    def kernel(self):
        variable, amount = self.random.choice(self.others + self.weights), self.random.randrange(1, 9)
        for each in self.started:
            if id(variable) in each.sources and not each.is_small and not each.transfer.released.done():
                each.may_fail = True
        with torch.no_grad():
            self.random.choice([variable.tensor, variable.tensor.data]).add_(amount)  # `.data` has another counter
        variable.twin += amount

    def step(self):
        self.optimizer.step()
        for each in self.weights:
            each.twin -= 1

    def drop(self):
        """The new tensor is likely to get the old one's memory."""
        dropped = self.others.pop(self.random.randrange(len(self.others)))
        if self.on_gpu:
            dropped.tensor.record_stream(torch.cuda.current_stream())
        for each in self.started:
            each.sources = [source for source in each.sources if source != id(dropped)]
        del dropped
        self.others.append(self.new_variable())

    def switch_stream(self):
        if self.on_gpu:
            stream = self.random.choice([torch.cuda.default_stream(), *self.streams])
            stream.wait_stream(torch.cuda.current_stream())
            torch.cuda.set_stream(stream)

    def long_kernel(self):
        if self.on_gpu:
            torch.cuda._sleep(self.random.randrange(20_000_000))

    def transfer(self):
        variables = self.random.sample(self.others + self.weights, self.random.choice([1, 1, 2, 4]))
        view = self.random.choice([lambda x: x, lambda x: x, lambda x: x.t(), lambda x: x[::2]])
        tensors = [view(each.tensor.detach()) for each in variables]
        expected = [view(each.twin).clone() for each in variables]
        verb = self.random.choice([self.copy, self.copy, self.copy_into, self.rows, self.save, self.checkpoint])
        self.started.append(Started(*verb(tensors, expected), variables, expected))

    def copy(self, tensors, _):
        return at.tensor_copy(tensors, self.random.choice(["cpu", "pinned", "sim:0", None])), lambda result: result

    def copy_into(self, tensors, _):
        place = self.random.choice(["cpu", self.place])
        out = [torch.empty(each.shape, device=place) for each in tensors]
        return at.tensor_copy(tensors, out=out), lambda result: result

    def rows(self, tensors, expected):
        rows = [0, -1, 0] if self.random.random() < 0.5 else [0] * 700
        expected[:] = [each[rows] for each in expected]
        return at.copy_rows(tensors, [torch.empty_like(each) for each in expected], src_rows=rows), lambda out: out

    def save(self, tensors, _):
        if self.random.random() < 0.3:
            return at.save(tensors, file := io.BytesIO()), lambda _: at.load(file.getvalue()).result(60)
        path = self.folder / str(self.random.random())
        return at.save(tensors, path, durable=False), lambda _: at.load(path).result(60)

    def checkpoint(self, tensors, _):
        """One at a time, since each raises the failure of the one before."""
        for each in [each for each in self.started if each.read == self.restore]:
            self.check(each)
        return self.checkpoints.save(0, tensors), self.restore

    def restore(self, pending):
        pending.result(60)
        return self.checkpoints.restore().result(60)[1]

    def wait(self):
        if self.started:
            self.check(self.random.choice(self.started))

    def check(self, started):
        self.started.remove(started)
        try:
            result = started.read(started.transfer.result(60))
        except at.SourceChanged:
            if not started.may_fail:
                raise
            self.checked.append("failed")
        else:
            on_host = at.tensor_copy(result, "cpu", framework="torch").result(60)
            torch.testing.assert_close(on_host, started.expected, rtol=0, atol=0)
            self.checked.append("small" if started.is_small else "large")

    def run(self):
        actions = [self.kernel, self.step, self.drop, self.switch_stream, self.long_kernel, self.transfer, self.wait]
        with self.checkpoints, torch.cuda.stream(torch.cuda.default_stream()) if self.on_gpu else nullcontext():
            for action in self.random.choices(actions, [5, 3, 1, 1, 1, 8, 2], k=ACTIONS):
                action()
            while self.started:
                self.wait()
            for each in self.weights + self.others:
                assert torch.equal(each.tensor.detach().cpu(), each.twin)


@pytest.mark.parametrize("seed", range(8))
def test_a_random_program(seed, torch_place, tmp_path):
    program = Program(seed, torch_place, tmp_path)
    program.run()
    assert {"small", "large"} <= set(program.checked)
