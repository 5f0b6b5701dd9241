"""Background work makes few and large calls, until somebody waits for it."""

import threading

import numpy as np
import pytest

import asynctensor as at
from asynctensor._devices import memory
from asynctensor._stores.local.sink import LocalSink
from tests.support import MIB, assert_same, eventually, noise


@pytest.mark.parametrize("is_awaited", [False, True])
def test_a_save_is_quiet_unless_it_is_awaited(tmp_path, monkeypatch, is_awaited):
    writes, write, create = [], LocalSink.write, LocalSink.__init__

    def noted(sink, offset, views, halt):
        writes.append((sum(map(len, views)), threading.current_thread().name))
        return write(sink, offset, views, halt)

    def created_once_awaited(*args, **options):
        eventually(lambda: started and (started[0]._job.waiters or not is_awaited))
        create(*args, **options)

    monkeypatch.setattr(LocalSink, "write", noted)
    monkeypatch.setattr(LocalSink, "__init__", created_once_awaited)
    started, tree = [], {str(index): noise(MIB, index) for index in range(40)}
    started.append(at.save(tree, tmp_path / "file"))
    if not is_awaited:
        eventually(started[0].done)
    started[0].result(60)
    assert max(size for size, _ in writes) == (8 if is_awaited else 32) * MIB
    assert {name for _, name in writes} == {"asynctensor-lane" if is_awaited else "asynctensor-quiet-lane"}
    for name, array in at.load(tmp_path / "file").result(60).items():
        assert_same(array, tree[name])


@pytest.mark.parametrize("system", ["copies", "refuses", "lacks the call"])
def test_many_runs_in_one_call(system, monkeypatch):
    if system != "copies":
        monkeypatch.setattr(memory, "_copy_between_processes", (lambda *_: -1) if system == "refuses" else None)
    source = noise(3000 * 7).reshape(3000, 7)
    result = np.zeros_like(source)
    start, end = source.ctypes.data, result.ctypes.data + 2999 * 7
    memory.copy_rows_in_one_call([(end - 7 * row, start + 7 * row, 7) for row in range(3000)])
    assert_same(result, source[::-1])
