"""The counts in `statistics()`, and the debug log."""

import logging
import re
import threading
from collections import Counter

import numpy as np
import pytest

import asynctensor as at


def test_transfers_are_counted_by_kind_and_logged(tmp_path, caplog, sim, monkeypatch, no_collector):
    caplog.set_level(logging.DEBUG, "asynctensor")
    before, gate, context = at.statistics(), threading.Event(), at.get_context("sim:0")
    at.save(np.ones(4), path := tmp_path / "x.safetensors", durable=False).result()
    on_device = at.load(path, "sim:0").result()
    with pytest.raises(FileNotFoundError):
        at.load(tmp_path / "missing").result()
    synchronize = sim.synchronize_event
    monkeypatch.setattr(sim, "synchronize_event", lambda *args: gate.wait() and synchronize(*args))
    first, second = (at.tensor_copy(np.ones(4), out=on_device) for _ in range(2))
    second.cancel()
    with pytest.raises(at.TransferCancelled):
        second.result()
    gate.set()
    first.result()
    context.wait().result()

    after = at.statistics()
    assert Counter(after.transfers) - Counter(before.transfers) == {"save": 1, "load": 2, "tensor_copy": 2}
    assert Counter(after.failures) - Counter(before.failures) == {"load": 1}
    assert set(Counter(after.seconds) - Counter(before.seconds)) == {"save", "load", "tensor_copy"}
    assert [re.sub(r" and [\d.]+ s$", "", line) for line in caplog.messages] == [
        f"the save to {path} ended after 32 bytes",
        f"the load of {path} ended after 32 bytes",
        f"the load of {tmp_path / 'missing'} failed with FileNotFoundError after 0 bytes",
        "tensor_copy was cancelled after 0 bytes",
        "tensor_copy ended after 32 bytes",
    ]


def test_an_offload_with_nothing_to_do_counts_as_an_offload(tmp_path, no_collector):
    tensor = at.as_tensor(np.ones(4))
    before = Counter(at.statistics().transfers)
    for _ in range(2):
        tensor.offload(tmp_path / "x").result()
    counted = Counter(at.statistics().transfers) - before
    assert counted == {"offload": 2}
