"""Fail each system call and each device call in turn, and cancel at each. Let a rival work before each."""

import asyncio
import errno
import gc
import os
import threading
from itertools import count

import pytest

import asynctensor as at
from tests.stress import scenarios
from tests.stress.rival import Rival
from tests.support import KIB, eventually

SYSTEM_CALLS = (
    "open close dup stat fstat fchown fchmod preadv pwritev fsync link replace rename unlink mkdir rmdir listdir"
)
# The other calls are made by the sinks and the locks, which all writers share.
CALLS_OF_A_LAYOUT = "open pwritev fsync replace rename unlink mkdir rmdir listdir"
DEVICE_CALLS = "allocate create_stream record_event wait_event synchronize_event copy copy_many copy_strided pin"
EXCLUSIVE = [scenarios.Checkpoint, scenarios.DcpSteps, scenarios.Publish]
ALWAYS_HAPPEN = ("close", "synchronize_event")  # these report a failure only after they have had their effect


class Tripwire:
    """Counts the calls that our threads make, and runs `action` at one of them."""

    def __init__(self, monkeypatch, owner, names):
        self.position, self.action, self.tripped = None, None, None
        for name in names.split():
            monkeypatch.setattr(owner, name, self.wrap(name, getattr(owner, name)))

    def arm(self, position, action):
        self.calls, self.position, self.action, self.tripped = count(), position, action, None

    def wrap(self, name, real):
        def call(*arguments, **options):
            ours = self.position is not None and threading.current_thread().name.startswith("asynctensor")
            if ours and next(self.calls) == self.position:
                self.tripped = name
                if name in ALWAYS_HAPPEN:
                    real(*arguments, **options)
                    return self.action()
                self.action()
            return real(*arguments, **options)

        return call


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def leftovers(folder):
    return [name for _, _, names in os.walk(folder) for name in names if name.endswith(".tmp")]


def at_every_call(kind, tmp_path, wire, action, expected):
    at.configure(chunk_bytes=512 * KIB)
    failures, threads = 0, threading.active_count()
    for position in count():
        (folder := tmp_path / str(position)).mkdir()
        scenario = kind(str(folder))
        tree = scenario.state(1)
        scenario.prepare()
        scenario.running.clear()
        before = descriptors()
        wire.arm(position, lambda scenario=scenario: action(scenario))
        try:
            scenario.write(tree)
            failed = False
        except expected:
            failed = True
        finally:
            eventually(lambda: not at.statistics().transfers_in_flight)
            wire.position = None
        failures += failed
        where = f"call {position}, {wire.tripped}"
        assert at.statistics().staging_in_use == 0, where
        assert descriptors() <= before, where
        assert wire.tripped == "unlink" or not leftovers(folder), where
        assert scenario.read() in ([0] if not kind.writes else [0, 1] if failed else [1]), where
        if not (failed or kind.writes):
            assert scenarios.version_of(scenario.got) == (kind is scenarios.Receive), where
        if kind.writes:  # and the next save is not hindered
            scenario.write(scenarios.state(2))
            assert scenario.read() == 2, where
        if wire.tripped is None:
            assert not failed
            break
    gc.collect()
    assert failures > 0
    # Idle threads linger for a while, so the pools and the device's streams may have grown to their limits.
    assert threading.active_count() <= threads + 80


@pytest.mark.parametrize("kind", [*scenarios.WRITERS, scenarios.Load])
def test_each_system_call_fails(kind, tmp_path, monkeypatch, sim):
    def fail(_):
        raise OSError(errno.EIO, "Input/output error")

    calls = CALLS_OF_A_LAYOUT if issubclass(kind, scenarios.Adapted) else SYSTEM_CALLS
    at_every_call(kind, tmp_path, Tripwire(monkeypatch, os, calls), fail, OSError)


@pytest.mark.parametrize("kind", [each for each in scenarios.WRITERS + scenarios.READERS if each.takes_devices])
def test_each_device_call_fails(kind, tmp_path, monkeypatch, sim):
    def fail(_):
        raise RuntimeError("the driver said no")

    at_every_call(kind, tmp_path, Tripwire(monkeypatch, sim, DEVICE_CALLS), fail, at.DeviceError)


@pytest.mark.parametrize("kind", scenarios.CANCELLABLE + scenarios.READERS)
def test_cancelled_at_each_chunk(kind, tmp_path, monkeypatch, sim):
    def cancel(scenario):
        eventually(lambda: scenario.running)
        for transfer in list(scenario.running):
            transfer.cancel()

    owner, calls = (os, "preadv pwritev fsync replace") if kind is not scenarios.Receive else (sim, "copy copy_many")
    at_every_call(
        kind, tmp_path, Tripwire(monkeypatch, owner, calls), cancel, (at.TransferCancelled, asyncio.CancelledError)
    )


@pytest.fixture(scope="module")
def rival():
    with Rival() as process:
        yield process


@pytest.mark.parametrize("ours", ["write", "read"])
@pytest.mark.parametrize("kind", [scenarios.Save, scenarios.Shards, scenarios.ShardsOverOneFile, *EXCLUSIVE])
def test_another_process_saves_before_each_system_call(kind, ours, tmp_path, monkeypatch, rival):
    wire = Tripwire(monkeypatch, os, "open link replace unlink listdir")
    for position in count():
        (folder := tmp_path / str(position)).mkdir()
        scenario = kind(str(folder))
        scenario.prepare()
        wire.arm(position, lambda scenario=scenario: rival.write(scenario, 2))
        try:
            if ours == "read":
                assert scenario.read_newest() in (0, 2)
            else:
                scenario.write(scenarios.state(1))
        finally:
            wire.position = None
        if wire.tripped is None:
            break
        outcome = rival.outcome()
        assert outcome == "saved" or (kind in EXCLUSIVE and (ours, outcome) == ("write", "BlockingIOError"))
        assert scenario.read() in ([2] if ours == "read" else [1, 2]), f"call {position}, {wire.tripped}"
    assert position > 0
