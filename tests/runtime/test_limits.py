"""Long chains, no threads to start, and no garbage collector."""

import asyncio
import io
import socket
import sys
import threading
import weakref
from contextlib import suppress

import numpy as np
import pytest

import asynctensor as at
from asynctensor._runtime.threads import ThreadPool, owed_tasks_put_off
from tests.support import MIB, assert_same, eventually, run_python


def test_a_context_outlives_a_long_line_of_cancelled_functions():
    context, go = at.get_context("cpu"), threading.Event()
    slow = context.submit(go.wait, 60)
    line = [context.submit(int) for _ in range(1500)]
    last = context.submit(lambda: 7)
    for each in line:
        each.cancel()
    eventually(lambda: all(each.done() for each in line))
    assert not last.done()
    go.set()
    assert (slow.result(60), last.result(60), context.wait().result(60)) == (True, 7, None)


def test_a_task_does_not_borrow_a_thread_that_holds_a_lock(monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("asynctensor._runtime.threads._start_daemon", refuse)
    lock, found_locked = threading.Lock(), []
    with owed_tasks_put_off(), lock:
        ThreadPool("starved", lambda: 1).submit(lambda: found_locked.append(lock.locked()))
    assert found_locked == [False]


@pytest.mark.parametrize("threads", [0, 1, 3])
def test_calls_work_or_raise_where_threads_run_out(threads, tmp_path):
    code = """
    import asyncio, io, socket, sys, threading, numpy as np, asynctensor as at
    folder, left, start = sys.argv[1], [None] * int(sys.argv[2]), threading.Thread.start
    def limited(thread):
        if not left:
            raise RuntimeError("can't start new thread")
        left.pop()
        start(thread)
    threading.Thread.start = limited
    at.configure(chunk_bytes=4096)
    x, seen = np.arange(200_000), []  # 400 chunks, each of which starts the next
    on_device = at.tensor_copy(x, "sim:0", progress=lambda *figures: seen.append(figures)).result()
    assert seen[-1] == (x.nbytes, x.nbytes)
    saves = [at.save(on_device if n == 200 else x[:n], folder + "/x", durable=False) for n in range(201)]
    assert (at.load(folder + "/x").result() == x).all()
    at.save(x, file := io.BytesIO()).result()
    assert (at.load(io.BytesIO(file.getvalue())).result() == x).all()
    assert at.get_context("cpu").submit(lambda: at.load(folder + "/x").result()[-1]).result() == x[-1]
    with at.Checkpointer(folder + "/steps") as checkpoints:
        checkpoints.save(0, on_device)
    assert (checkpoints.restore().result()[1] == x).all()
    assert at.MapTensor("int64", "float32", (2,)).get(x[:3]).result().shape == (3, 2)
    async def main():
        ours, theirs = socket.socketpair()
        assert ((await asyncio.gather(at.send(ours, x), at.receive(theirs)))[1] == x).all()
    asyncio.run(main())
    batches = iter(at.prefetch([x] * 3, "cpu"))
    try:
        print(len(list(batches)))
    except RuntimeError as error:
        print(error, list(batches))
    """
    done = run_python(code, tmp_path, threads, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == "3\n" or "needs a thread of its own" in done.stdout


def stored(array):
    at.save({"x": array}, file := io.BytesIO()).result()
    return file.getvalue()


class FullDisk(io.RawIOBase):
    def writable(self):
        return True

    def write(self, data):
        raise OSError("no room")


async def send_to_nobody(array, _):
    ours, theirs = socket.socketpair()
    theirs.close()
    with ours:
        await at.send(ours, array)


async def receive_a_part(array, _):
    async def peer():
        yield message[:-1]

    message = stored(array)
    await at.receive(peer(), out={"x": array})


async def receive_from_a_failing_peer(array, _):
    async def peer():
        yield message[:-1]
        raise ConnectionResetError

    message = stored(array)
    await at.receive(peer(), out={"x": array})


async def time_out_in_a_send(array, _):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        async with asyncio.timeout(0.05):
            await at.send(ours, array)


async def checkpoint_under_a_file(array, folder):
    (folder / "file").touch()
    await at.Checkpointer(folder / "file").save(0, array)


async def prefetch_a_failing_source(array, _):
    def source(batches):
        yield batches.pop()
        raise OSError("a shard is missing")

    async for _ in at.prefetch(source([array]), "cpu"):
        pass


def fail_on(array):
    raise OSError("a function failed")


FAILURES = [
    send_to_nobody,
    receive_a_part,
    receive_from_a_failing_peer,
    time_out_in_a_send,
    checkpoint_under_a_file,
    prefetch_a_failing_source,
    pytest.param(lambda array, folder: at.save(array, folder / "missing" / "x"), id="save"),
    pytest.param(lambda array, _: at.save(array, FullDisk()), id="save to a file object"),
    pytest.param(lambda array, _: at.load(stored(array)[:-9] + b"\x07" * 9, out={"x": array}), id="checksum"),
    pytest.param(lambda array, _: at.load(io.BytesIO(stored(array[1:])), out={"x": array}), id="mismatch"),
    pytest.param(lambda array, folder: at.Checkpointer(folder).restore(out=array), id="restore"),
    pytest.param(lambda array, _: at.get_context("cpu").submit(fail_on, array), id="submit"),
]


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.usefixtures("no_collector")
def test_a_failure_lets_go_of_its_memory_without_a_collection(failure, tmp_path):
    async def main():
        array = np.ones(5 * MIB, np.uint8)
        try:
            await failure(array, tmp_path)
        except (OSError, at.AsyncTensorError):
            return weakref.ref(array)
        pytest.fail("it did not fail")

    alive = asyncio.run(main())
    eventually(lambda: alive() is None)


@pytest.mark.usefixtures("no_collector")
def test_a_failed_copy_lets_go_of_its_result_without_a_collection(sim):
    sim.fail(after=1)
    with suppress(at.DeviceError):
        at.tensor_copy(np.ones(20 * MIB, np.uint8), "sim:0").result()
        pytest.fail("it did not fail")
    eventually(lambda: sim.memory_in_use() == 0)


def test_a_finalizer_in_the_middle_of_a_look_up_does_not_disturb_sim(sim):
    earlier = [sim.allocate(0, 100, sim.create_stream(0))]
    wanted = at.tensor_copy(np.arange(1000), "sim:0").result()
    later = at.tensor_copy(np.ones(1000), "sim:0").result()

    def free_after_bisect(frame, event, function):
        if event == "c_return" and function.__name__.startswith("bisect"):
            earlier.clear()

    address = wanted._region().address
    expected = sim._reach(0, address, 8)
    sys.setprofile(free_after_bisect)
    try:
        assert sim._reach(0, address, 8) == expected
    finally:
        sys.setprofile(None)
    assert not earlier
    assert_same(later, np.ones(1000))
