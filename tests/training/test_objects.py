"""Objects with `state_dict` in the state of either Checkpointer."""

import asyncio
import collections
import dataclasses
import threading
from pathlib import Path

import numpy as np
import pytest

import asynctensor as at

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(params=["one", "many"])
def ckpt(request, tmp_path):
    from asynctensor.integrations import dcp

    with (at.Checkpointer if request.param == "one" else dcp.Checkpointer)(tmp_path) as checkpointer:
        yield checkpointer


class Holder:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@dataclasses.dataclass
class Progress:
    epoch: int = 0


Pair = collections.namedtuple("Pair", "left right")


def training(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(200, 200), torch.nn.BatchNorm1d(200), torch.nn.Linear(200, 200))
    model[2].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    return {"model": model, "more": [optimizer, {"scheduler": scheduler}], "random": torch.default_generator}


def train(state):
    optimizer, more = state["more"]
    optimizer.zero_grad()
    state["model"](torch.randn(3, 200)).square().sum().backward()
    optimizer.step()
    more["scheduler"].step()


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_run_goes_on_as_if_it_had_not_stopped(ckpt, is_warm):
    state = training(0)
    train(state)
    ckpt.save(1, state, changed_by=state["more"][0]).result(60)
    for _ in range(3):
        train(state)

    fresh = training(1)
    if is_warm:
        train(fresh)
    address = fresh["model"][0].weight.data_ptr()
    step, restored = ckpt.restore(out=fresh).result(60)
    assert (step, restored, fresh["model"][0].weight.data_ptr()) == (1, fresh, address)
    for _ in range(3):
        train(fresh)
    torch.testing.assert_close(fresh["model"].state_dict(), state["model"].state_dict(), rtol=0, atol=0)


def test_the_step_decides_what_an_object_gets(ckpt):
    large = torch.arange(20_000.0)
    saved = {"grown": large, "fits": large + 1, "twin": large + 2, "new": {3: np.arange(2)}, "empty": {}}
    saved |= {"counts": {"a": 1}, "progress": Progress(4), "pair": Pair(1, Path("p")), "inner": Holder(x=1)}
    ckpt.save(1, {"holder": Holder(**saved)}).result(60)

    fits, inner = torch.zeros(20_000), Holder(x=0)
    holder = Holder(
        grown=torch.zeros(19_000), fits=fits, twin=fits, gone=torch.zeros(30_000), empty={1: 2}, inner=inner
    )
    holder.state |= {"counts": collections.defaultdict(int), "progress": Progress(), "pair": Pair(0, 0)}
    ckpt.restore(out={"holder": holder}).result(60)
    state = holder.state
    assert list(state) == list(saved)
    for name in ("grown", "fits", "twin"):
        assert torch.equal(state[name], saved[name])
    assert state["fits"] is fits
    assert (type(state["new"][3]), state["new"][3].tolist(), state["empty"]) == (np.ndarray, [0, 1], {})
    assert (state["counts"]["b"], state["progress"], state["pair"].right) == (0, Progress(4), Path("p"))
    assert (state["inner"], inner.state) == (inner, {"x": 1})


def test_what_does_not_fit_is_refused_by_name(ckpt):
    model = torch.nn.Linear(2, 2)
    ckpt.save(1, {"model": model, "holder": Holder(x=1)}).result(60)
    with pytest.raises(at.MismatchError, match=r"'model.weight' has shape \(2, 2\), but \(2, 3\)"):
        ckpt.restore(out={"model": torch.nn.Linear(3, 2)}).result(60)
    other = Holder(x=5)
    with pytest.raises(at.MismatchError, match=r"no state for 'others\.0'"):
        ckpt.restore(out={"others": [other]}).result(60)
    with pytest.raises(ValueError, match="takes only its whole state"):
        ckpt.restore(out={"holder": other}, keys="model")
    with pytest.raises(ValueError, match="per_rank"):
        ckpt.restore(per_rank="all")

    wider = torch.nn.Linear(2, 2)
    wider.gate = torch.nn.Parameter(torch.ones(1))
    with pytest.raises(at.MismatchError, match=r"no source for 'model\.gate'"):
        ckpt.restore(out={"model": wider}).result(60)
    ckpt.restore(out={"model": wider, "others": [other]}, missing="keep").result(60)
    assert (wider.weight.tolist(), wider.gate.item(), other.state) == (model.weight.tolist(), 1, {"x": 5})


def test_a_module_is_restored_alone_or_lazily(ckpt):
    model = torch.nn.Linear(2, 3)
    ckpt.save(1, {"model": model, "step": 1}).result(60)
    for fresh, options in ((torch.nn.Linear(2, 3), {"keys": "model"}), (torch.nn.LazyLinear(3), {})):
        ckpt.restore(out={"model": fresh}, **options).result(60)
        assert torch.equal(fresh.weight, model.weight)
    assert ckpt.restore().result(60)[1]["model"].keys() == {"weight", "bias"}


def test_a_restore_leaves_the_event_loop_free(ckpt):
    ticked = threading.Event()

    class Waiting(Holder):
        def load_state_dict(self, state):
            self.state = ticked.wait(60)

    async def restore():
        restoring = ckpt.restore(out={"holder": holder})
        asyncio.get_running_loop().call_soon(ticked.set)
        await restoring

    holder = Waiting(x=1)
    ckpt.save(1, {"holder": holder}).result(60)
    asyncio.run(restore())
    assert holder.state is True
