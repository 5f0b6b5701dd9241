import asyncio
import gc
import logging
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest

import asynctensor as at
from asynctensor._runtime.transfer import job_of
from tests.support import MIB, assert_same, eventually, held_stream, noise, pattern, run_python


@pytest.fixture
def anyio_backend(every_loop):
    return every_loop


def gated(value=7):
    """A transfer that has begun and cannot stop until the gate opens."""
    gate, began = threading.Event(), threading.Event()
    transfer = at.get_context("cpu").submit(lambda: (began.set(), gate.wait(60), value)[-1])
    began.wait(60)
    return transfer, gate


def open_once_cancelled(transfer, stream):
    """A little later, so that a waiter that does not wait for the device shows."""
    job_of(transfer).cancellation.add_callback(threading.Timer(0.05, stream.open).start)


@pytest.mark.anyio
class TestOnEveryLoop:
    async def test_many_waiters_many_times(self):
        transfer, gate = gated()
        seen = []

        async def wait():
            seen.append(await transfer)

        async with anyio.create_task_group() as group:
            for _ in range(5):
                group.start_soon(wait)
            await anyio.wait_all_tasks_blocked()
            assert not transfer.done()
            gate.set()
        assert [*seen, await transfer, transfer.result()] == [7] * 7

    async def test_result_inside_a_running_loop(self):
        x = pattern((600, 600))
        assert_same(at.tensor_copy(x, "sim:0").result(60), x)

    async def test_cancellation_waits_until_the_memory_is_let_go(self, sim):
        out = at.tensor_copy(np.zeros(4 * MIB, np.uint8), "sim:0").result()
        with held_stream() as stream:
            transfer = at.tensor_copy(noise(4 * MIB), out=out)
            eventually(lambda: at.statistics().staging_in_use)
            left = []

            async def wait():
                try:
                    await transfer
                finally:
                    left.append((transfer.done(), at.statistics().staging_in_use))

            async with anyio.create_task_group() as group:
                group.start_soon(wait)
                await anyio.wait_all_tasks_blocked()
                group.cancel_scope.cancel()
                open_once_cancelled(transfer, stream)
        assert left == [(True, 0)]
        with pytest.raises(at.TransferCancelled):
            await transfer

    @pytest.mark.parametrize("wait", ["shielded", "released", "context", "synchronize"])
    @pytest.mark.usefixtures("as_if_large")
    async def test_some_waits_cancel_only_themselves(self, sim, wait):
        x = pattern(100)
        with held_stream():
            transfer = at.tensor_copy(x, "sim:0")
            waits = {
                "shielded": transfer.shielded,
                "released": lambda: transfer.released,
                "context": at.get_context("sim:0").wait,
                "synchronize": lambda: at.synchronize("sim:0"),
            }
            with anyio.move_on_after(0.02) as scope:
                await waits[wait]()
            assert scope.cancelled_caught
        assert_same(await transfer, x)

    async def test_a_finished_transfer_still_lets_other_tasks_run(self):
        with anyio.move_on_after(0.01) as scope:
            for _ in range(10**6):
                await at.tensor_copy(np.ones(3))
        assert scope.cancelled_caught

    async def test_a_task_group_runs_and_cancels_it(self, sim):
        with held_stream() as stream:
            transfer = at.tensor_copy(noise(2 * MIB), "sim:0")
            async with anyio.create_task_group() as group:
                group.start_soon(lambda: transfer)
                await anyio.wait_all_tasks_blocked()
                group.cancel_scope.cancel()
                open_once_cancelled(transfer, stream)
        with pytest.raises(at.TransferCancelled):
            transfer.result(0)

    async def test_done_callback_runs_on_the_loop(self):
        transfer, gate = gated()
        called, threads = anyio.Event(), []
        transfer.add_done_callback(lambda t: (threads.append((t.result(), threading.current_thread())), called.set()))
        gate.set()
        await called.wait()
        assert threads == [(7, threading.current_thread())]

    async def test_on_stream_comes_back_before_the_copy_and_orders_the_stream(self, sim):
        x, seen = pattern(1000), []
        consumer = at.DeviceContext("sim:0").stream
        with held_stream():
            transfer = at.tensor_copy(x, "sim:0")
            value = await transfer.on_stream(consumer)
            assert not transfer.done()
            address = value._region().address
            consumer.launch(lambda: seen.append(bytes(device_bytes(sim, address, x.nbytes))))
        await at.synchronize(consumer)
        assert seen == [x.tobytes()]

    async def test_on_stream_for_the_host_waits_until_done(self, device):
        x = pattern((700, 700))
        transfer = at.tensor_copy(await at.tensor_copy(x, device), "cpu")
        assert_same(await transfer.on_stream(), x)
        assert transfer.done()


def device_bytes(sim, address, nbytes):
    from asynctensor._devices.memory import MEMORY

    start = sim._reach(0, address, nbytes)
    return MEMORY[start : start + nbytes]


def test_asyncio_functions_take_it():
    async def main():
        x = pattern((600, 600))
        transfer = at.tensor_copy(x)
        tasks = [asyncio.create_task(transfer), asyncio.create_task(transfer), asyncio.ensure_future(transfer)]
        results = await asyncio.gather(transfer, asyncio.wait_for(transfer, 60), *tasks)
        assert all(each is results[0] for each in results)
        assert "Transfer" in repr(tasks[0])
        return results[0]

    assert_same(asyncio.run(main()), asyncio.run(main()))


@pytest.mark.parametrize("steps_before", [0, 2])
def test_cancelled_twice_also_before_its_first_step(sim, steps_before):
    async def main():
        with held_stream():
            transfer = at.tensor_copy(noise(2 * MIB), "sim:0")
            eventually(lambda: at.statistics().staging_in_use)
            task, other = asyncio.create_task(transfer), asyncio.create_task(transfer.shielded())
            for _ in range(steps_before):
                await asyncio.sleep(0)
            for _ in range(2):
                task.cancel()
                await asyncio.sleep(0.02)
            assert not task.done()
        with pytest.raises(asyncio.CancelledError):
            await task
        with pytest.raises(at.TransferCancelled):
            await other

    asyncio.run(main())


def test_two_loops_wait_for_one_transfer():
    transfer, gate = gated()
    seen = []
    threads = [threading.Thread(target=lambda: seen.append(asyncio.run(transfer.shielded()))) for _ in range(2)]
    for thread in threads:
        thread.start()
    gate.set()
    for thread in threads:
        thread.join()
    assert seen == [7, 7]


def test_timeout_leaves_the_work_running():
    transfer, gate = gated()
    with pytest.raises(TimeoutError):
        transfer.result(0.01)
    gate.set()
    assert transfer.result(60) == 7
    assert transfer.cancel() is False


def test_ctrl_c_cancels_the_work_also_when_the_kernel_gives_it_to_another_thread():
    transfer, gate = gated()

    def interrupt():
        eventually(lambda: sys._current_frames()[threading.main_thread().ident].f_code.co_name == "blocks_until")
        time.sleep(0.1)
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        try:
            eventually(lambda: job_of(transfer).cancelled)
        finally:
            gate.set()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(1) as pool:
            interrupting = pool.submit(interrupt)
            with pytest.raises(KeyboardInterrupt):
                transfer.result()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert interrupting.exception() is None


def test_released_never_raises_and_cannot_be_cancelled(tmp_path):
    transfer = at.save(np.ones(3), tmp_path / "missing" / "x")
    assert transfer.released.cancel() is False
    assert transfer.released.result(60) is None
    with pytest.raises(FileNotFoundError):
        transfer.result()


def test_progress_is_rising_complete_and_off_the_lanes():
    at.configure(chunk_bytes=MIB)
    calls = []
    report = lambda done, total: calls.append((done, total, threading.current_thread().name))  # noqa: E731
    transfer = at.tensor_copy(noise(9 * MIB), "sim:0", progress=report)
    transfer.result()
    assert calls[-1][:2] == transfer.progress == (9 * MIB, 9 * MIB)
    assert calls == sorted(calls)
    assert not any("lane" in name for *_, name in calls)


def test_a_failing_progress_function_does_not_cost_the_save(tmp_path, caplog):
    at.save(np.ones(3), tmp_path / "x", progress=lambda *_: 1 / 0).result()
    assert_same(at.load(tmp_path / "x").result(), np.ones(3))
    assert "progress function failed" in caplog.text


def test_progress_bar_goes_to_stderr(tmp_path):
    code = "import asynctensor as at, numpy, sys; at.save(numpy.ones(9), sys.argv[1], progress=True).result()"
    done = run_python(code, tmp_path / "[red]x")
    assert (done.stdout, "100%" in done.stderr) == ("", True)


def test_waiting_for_itself_from_a_progress_function_raises():
    box, errors, ready = [], [], threading.Event()

    def report(*_):
        ready.wait(60)
        try:
            box[0].result()
        except RuntimeError as error:
            errors.append(error)

    box.append(at.tensor_copy(np.ones(3), progress=report))
    ready.set()
    box[0].result(60)
    assert "never end" in str(errors[0])


def test_only_an_uncollected_failure_is_logged(tmp_path, caplog):
    with pytest.raises(FileNotFoundError):
        at.load(tmp_path / "collected").result()
    at.load(tmp_path / "dropped")
    eventually(lambda: gc.collect() < 0 or str(tmp_path / "dropped") in caplog.text)
    assert [record.levelno for record in caplog.records if str(tmp_path) in record.getMessage()] == [logging.ERROR]
    assert str(tmp_path / "collected") not in caplog.text


def test_a_dropped_handle_keeps_its_source_until_done(sim):
    x = pattern((700, 700))
    expected, out = x.copy(), at.tensor_copy(np.zeros_like(x), "sim:0").result()
    alive = weakref.ref(x)
    with held_stream():
        at.tensor_copy(x, out=out)
        del x
        gc.collect()
        assert alive() is not None
    assert_same(out, expected)
    eventually(lambda: alive() is None)
