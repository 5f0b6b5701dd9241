"""Reading ahead changes nothing that the training loop can see."""

import itertools
import time

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

import asynctensor as at
from tests.support import eventually, to_numpy


class Loader:
    """It gives out its own state, and goes on changing it."""

    def __init__(self):
        self.state = {"position": 0}

    def __len__(self):
        return 10

    def __iter__(self):
        while self.state["position"] < 10:
            self.state["position"] += 1
            yield np.array([self.state["position"]])
        self.state["position"] = 0

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = dict(state)


def numbers(batches):
    return [to_numpy(batch).item() for batch in batches]


def test_the_state_is_that_of_the_batch_in_hand(place):
    loader = Loader()
    batches = at.prefetch(loader, place)
    assert (len(batches), batches.state_dict()) == (10, {"position": 0})
    for number, _ in enumerate(batches, 1):
        if number == 4:
            eventually(lambda: loader.state["position"] == 6)
            break
    state = batches.state_dict()
    resumed = at.prefetch(Loader(), place)
    resumed.load_state_dict(state)
    assert numbers(resumed) == [5, 6, 7, 8, 9, 10]
    assert resumed.state_dict() == {"position": 0}
    batches.load_state_dict(state)
    assert numbers(batches) == [5, 6, 7, 8, 9, 10]


@pytest.mark.asyncio
async def test_the_state_of_an_async_source():
    class AsyncLoader(Loader):
        async def __aiter__(self):
            for batch in Loader.__iter__(self):
                yield batch

    batches = at.prefetch(AsyncLoader(), "cpu")
    assert [(batch.item(), batches.state_dict()["position"]) async for batch in batches] == [
        (n, n) for n in range(1, 11)
    ]


def test_an_iterator_goes_on_after_the_batch_that_a_loop_left_off_with():
    class Steps(Loader):
        def __iter__(self):
            return self

        def __next__(self):
            self.state["position"] += 1
            return np.array([self.state["position"]])

    batches = at.prefetch(Steps(), "cpu")
    assert [numbers(itertools.islice(batches, 3)) for _ in range(2)] == [[1, 2, 3], [4, 5, 6]]


def test_loading_a_state_ends_the_loop_that_is_running():
    batches = at.prefetch(Loader(), "cpu")
    next(iterator := iter(batches))
    batches.load_state_dict({"position": 8})
    with pytest.raises(RuntimeError, match="start a new loop"):
        next(iterator)
    assert numbers(batches) == [9, 10]


def test_a_state_that_cannot_be_taken_troubles_only_whoever_asks():
    loader = Loader()
    loader.state_dict = lambda: 1 / 0
    batches = at.prefetch(loader, "cpu")
    for _ in batches:
        with pytest.raises(ZeroDivisionError):
            batches.state_dict()


def test_it_has_a_length_and_a_state_only_if_its_source_has():
    of_list, of_iterator = at.prefetch([np.ones(1)] * 3, "cpu"), at.prefetch(iter([]), "cpu")
    assert len(of_list) == 3
    assert not any(hasattr(of_iterator, name) for name in ("__len__", "state_dict", "load_state_dict"))
    assert not hasattr(at.prefetch(Accelerator(cpu=True).prepare(DataLoader([1])), "cpu"), "state_dict")


def accumulate(batches_of):
    """Gives the weight after each batch. Another loader runs inside the loop, as an evaluation does."""
    accelerator, model = Accelerator(gradient_accumulation_steps=4, cpu=True), torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    loaders = [DataLoader(torch.arange(1.0, count + 1).view(count, 1)) for count in (10, 5, 2)]
    model, optimizer, *loaders = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1.0), *loaders)
    weights = []
    for batch in batches_of(*loaders[:2]):
        time.sleep(0.005)  # so that the loader is ahead
        assert len(list(loaders[2])) == 2
        with accelerator.accumulate(model):
            accelerator.backward(model(batch).sum())
            optimizer.step()
            optimizer.zero_grad()
        weights.append(model.weight.item())
    assert not accelerator.gradient_state.in_dataloader
    return weights


@pytest.mark.parametrize(
    "source",
    [lambda first, _: first, lambda first, second: itertools.chain(first, second, first)],
    ids=["a loader", "wrapped loaders"],
)
def test_accelerates_gradient_accumulation_gives_the_plain_loops_weights(source):
    assert accumulate(lambda *loaders: at.prefetch(source(*loaders), "cpu")) == accumulate(source)
