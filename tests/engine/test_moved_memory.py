"""A framework moves an array's memory under a transfer: that must give an error, never other bytes or a crash."""

import asyncio
import socket
import threading
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import asynctensor as at
from tests.support import MIB

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("as_if_large")

MOVES = {
    "share_memory_": lambda tensor: tensor.share_memory_(),
    "queue": ForkingPickler.dumps,
    "resize_": lambda tensor: tensor.resize_(4 * tensor.untyped_storage().nbytes()),
    "free": lambda tensor: tensor.untyped_storage().resize_(0),
}
MOVED = "was moved to other memory"


@contextmanager
def queued_behind(array):
    """Transfers of `array` that start in the block wait until its end."""
    go = threading.Event()
    first = at.tensor_copy(at.tensor_copy(array).result(), out=array, progress=lambda *_: go.wait(60))
    while first.progress[0] < first.progress[1]:
        go.wait(0.001)
    try:
        yield
    finally:
        go.set()
    first.result()


def saved(tree, path):
    at.save(tree, path, durable=False).result()
    return path


def restore(tree, folder):
    with at.Checkpointer(folder) as checkpoints:
        checkpoints.save(0, {name: each.clone() for name, each in tree.items()})
    return checkpoints.restore(out=tree)


def clones(tree):
    return {name: each.clone() for name, each in tree.items()}


VERBS = {
    "save": lambda tree, folder: at.save(tree, folder / "x"),
    "shards": lambda tree, folder: at.save(tree, folder, shard_bytes=100),
    "checkpoint": lambda tree, folder: at.Checkpointer(folder).save(0, tree),
    "copy": lambda tree, _: at.tensor_copy(tree),
    "upload": lambda tree, _: at.tensor_copy(tree, "sim:0"),
    "flatten": lambda tree, _: at.flatten(tree),
    "put": lambda tree, _: at.MapTensor("int64", "float32", (1,)).put(tree["first"], tree["w"][:, None]),
    "as_tensor": lambda tree, folder: at.save({name: at.as_tensor(each) for name, each in tree.items()}, folder / "x"),
    "copy into": lambda tree, _: at.tensor_copy(clones(tree), out=tree),
    "load into": lambda tree, folder: at.load(saved(clones(tree), folder / "old"), out=tree),
    "restore into": restore,
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("verb", VERBS)
def test_a_queued_transfer_fails_if_its_memory_has_moved(verb, move, tmp_path):
    gate = torch.arange(1000)
    tree = {"first": gate, "w": torch.ones(1000)} | {str(index): torch.ones(3) for index in range(3)}
    with queued_behind(gate):
        transfer = VERBS[verb](tree, tmp_path)
        MOVES[move](tree["w"])
    with pytest.raises(at.AsyncTensorError, match=MOVED):
        transfer.result(60)
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize("index", [np.s_[5:], np.s_[::3], np.s_[:4]])
def test_views_are_watched_too_and_pass_while_they_stay(index, tmp_path):
    gate, base = np.ones(3), torch.arange(30.0)
    tree = [gate, base[index], base[:0], *base.split(10)]
    assert torch.equal(at.load(saved(tree, tmp_path / "x"), framework="torch").result()[1], base[index])
    with queued_behind(gate):
        transfer = at.save(tree, tmp_path / "x")
        base.share_memory_()
    with pytest.raises(at.AsyncTensorError, match=f"'1' {MOVED}"):
        transfer.result()


def test_a_tensor_that_shrinks_and_is_written_is_seen_to_change(tmp_path):
    tensor, go = torch.ones(100), threading.Event()
    at.save(np.ones(3), tmp_path / "x", progress=lambda *_: go.wait(60))
    transfer = at.save(tensor, tmp_path / "x")
    tensor.resize_(50).fill_(2)
    go.set()
    with pytest.raises(at.AsyncTensorError, match="changed in place"):
        transfer.result()


def test_numpy_that_is_resized_by_force():
    gate, array = np.ones(3), np.ones(1000)
    with queued_behind(gate):
        transfer = at.tensor_copy([gate, array])
        array.resize(10, refcheck=False)
    with pytest.raises(at.AsyncTensorError, match=MOVED):
        transfer.result()


def test_a_tensor_on_memory_that_has_moved_refuses_to_be_read():
    tensor = torch.ones(1000)
    shared = at.as_tensor(tensor)[10:]
    tensor.share_memory_()
    with pytest.raises(ValueError, match="call as_tensor on that array again"):
        np.asarray(shared)
    assert np.asarray(at.as_tensor(tensor)).sum() == 1000


def test_a_receive_that_waits_for_its_peer_writes_nothing_to_freed_memory():
    async def main():
        ours, theirs = socket.socketpair()
        with ours, theirs:
            out = torch.zeros(10 * MIB)  # so large that freeing it unmaps it
            receiving = asyncio.create_task(at.receive(theirs, out={"w": out}))
            await asyncio.sleep(0.01)
            out.share_memory_()
            sending = asyncio.create_task(at.send(ours, {"w": torch.ones(10 * MIB)}))
            with pytest.raises(at.AsyncTensorError, match=MOVED):
                await receiving
            sending.cancel()
            await asyncio.gather(sending, return_exceptions=True)

    asyncio.run(main())


def test_a_source_may_move_once_it_is_released(tmp_path):
    tensor = torch.arange(float(MIB))
    saving = at.save(tensor, tmp_path / "x")
    saving.released.result()
    tensor.untyped_storage().resize_(0)
    saving.result()

    tensor = torch.arange(float(MIB))
    with at.Checkpointer(tmp_path / "steps") as checkpoints:
        checkpoints.save(0, tensor).result()
        tensor.share_memory_()
    assert torch.equal(checkpoints.restore().result()[1], tensor)
