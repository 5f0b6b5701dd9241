"""Which transfers wait for which, at the level of bytes, paths and queues."""

import threading

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import asynctensor as at
from asynctensor._engine import ordering
from asynctensor._engine.footprint import NOTHING, Footprint
from asynctensor._engine.launch import launch
from asynctensor._engine.ordering import PathUse
from asynctensor._engine.region import region_of_array
from asynctensor._runtime.future import Future
from asynctensor._runtime.job import Job
from tests.support import assert_same, pattern, run_python

POOL = np.zeros((3, 90, 4), np.int16)
STEADY = settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def cuts(size):
    ends = st.integers(0, size)
    return st.builds(slice, ends, ends, st.sampled_from([1, 1, 2, 3, -1, -2])) | st.just(slice(None))


views = st.lists(st.tuples(*map(cuts, POOL.shape)), min_size=1, max_size=3)


def footprint_and_elements(indices):
    touched = np.zeros(POOL.shape, bool)
    for index in indices:
        touched[index] = True
    return Footprint.of(*(region_of_array(POOL[index].T) for index in indices)), touched


@settings(STEADY, max_examples=400)
@given(views, views)
def test_footprints_overlap_exactly_where_elements_do(first, second):
    (ours, touched), (theirs, others) = footprint_and_elements(first), footprint_and_elements(second)
    assert ours.overlaps(theirs) == theirs.overlaps(ours) == (touched & others).any()


class Held:
    """A job that runs until it is let go."""

    def __init__(self, **claims):
        self.job, self.go = Job("a held job", kind="test"), Future()
        self.transfer = launch(self.job, lambda _: self.job.until(self.go), **claims)

    @property
    def is_waiting(self):
        return bool(self.job.blockers())


def end(jobs):
    for each in jobs:
        each.go.set()
    for each in jobs:
        each.transfer.result(60)


@settings(STEADY, max_examples=40)
@given(st.lists(st.tuples(views, st.booleans()), min_size=12, max_size=30))
def test_a_job_waits_if_and_only_if_an_earlier_one_conflicts(claims):
    jobs, earlier = [], []
    try:
        for indices, writes in claims:
            footprint, touched = footprint_and_elements(indices)
            jobs.append(Held(reads=NOTHING if writes else footprint, writes=footprint if writes else NOTHING))
            assert jobs[-1].is_waiting == any((writes or wrote) and (touched & old).any() for old, wrote in earlier)
            earlier.append((touched, writes))
    finally:
        end(jobs)
    assert not ordering.is_memory_claimed()


@pytest.mark.parametrize(
    ("first", "second", "conflict"),
    [
        ("/a/b", "/a/b", True),
        ("/a", "/a/b/c", True),
        ("/a/b/c", "/a/", True),
        ("/a/b", "/a/bc", False),
        ("/a/b", "/a/c", False),
    ],
)
@pytest.mark.parametrize(("first_writes", "second_writes"), [(True, False), (False, True), (False, False)])
def test_paths_conflict_with_themselves_and_their_folders(first, second, conflict, first_writes, second_writes):
    jobs = [Held(path=PathUse(first, first_writes)), Held(path=PathUse(second, second_writes))]
    waited = jobs[1].is_waiting
    end(jobs)
    assert waited == (conflict and (first_writes or second_writes))


def test_a_cancelled_job_lets_nobody_overtake_and_holds_nobody_back():
    memory = Footprint.of(region_of_array(POOL))
    reader, cancelled = Held(reads=memory), Held(writes=memory)
    cancelled.transfer.cancel()
    with pytest.raises(at.TransferCancelled):
        cancelled.transfer.result(60)
    later = [Held(reads=memory), Held(writes=memory)]
    waited = [each.is_waiting for each in later]
    end(later[:1])
    still_waits = later[1].is_waiting
    end([reader, later[1]])
    assert (waited, still_waits) == ([False, True], True)


def test_hundreds_of_cancelled_functions_leave_a_context_usable():
    context, gate = at.DeviceContext("sim:0"), threading.Event()
    first, cancelled = context.submit(gate.wait, 60), [context.submit(int) for _ in range(1500)]
    last = context.submit(gate.is_set)
    for transfer in reversed(cancelled):
        transfer.cancel()
    gate.set()
    assert (first.result(60), last.result(60)) == (True, True)


def test_blocks_of_one_pool_move_without_a_host_copy(device):
    values = pattern((2, 8, 70, 16))
    pool = at.tensor_copy(values, device, framework="tensor").result()
    before = at.statistics().routes.get(f"{device}->cpu", 0)
    at.tensor_copy(pool[:, 1, :, :4], out=pool[:, 5, :, 4:8]).result()
    assert at.statistics().routes.get(f"{device}->cpu", 0) == before
    values[:, 5, :, 4:8] = values[:, 1, :, :4]
    assert_same(pool, values)


def test_thousands_of_reloads_stay_within_the_limit_on_descriptors():
    ran = run_python("""
        import resource, numpy as np, asynctensor as at
        at.register_backend(sim := at.SimBackend())
        tensors = at.tensor_copy([np.full(4, n) for n in range(600)], "sim:0").result()
        for transfer in [each.offload() for each in tensors]:
            transfer.result()
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        sim.latency = 0.002
        for transfer in [each.reload() for each in tensors]:
            transfer.result()
        back = at.tensor_copy(tensors, "cpu", framework="numpy").result()
        assert [each[0] for each in back] == list(range(600))
    """)
    assert ran.returncode == 0, ran.stderr


def test_a_column_is_compared_with_its_neighbours_only(monkeypatch):
    matrix, compared, overlaps = np.zeros((100, 400), np.int32), [], Footprint.overlaps
    columns = [Footprint.of(region_of_array(column)) for column in matrix.T]
    jobs = [Held(writes=each) for each in columns[:-1]]
    try:
        monkeypatch.setattr(Footprint, "overlaps", lambda *pair: compared.append(pair) or overlaps(*pair))
        assert ordering.is_free(columns[-1])
        assert len(compared) < 20
        assert not ordering.is_free(Footprint.of(region_of_array(matrix[50, 200:201])))
        assert not ordering.is_free(Footprint.of(region_of_array(matrix.ravel()[399:401])))  # around a row's end
        assert ordering.is_free(Footprint.of(region_of_array(matrix.ravel()[399:400])))
    finally:
        end(jobs)
