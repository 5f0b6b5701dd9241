"""What every writer promises. To check one, give it an adapter, and subclass the parts that apply to it:

    class TestMine(Writes, WritesInBackground, OwnsItsRoot):
        writer = MyAdapter

Each test runs on the stores that the adapter lists. `steps_contract.py` has more for the two Checkpointers.
"""

import errno
import fcntl
import gc
import itertools
import multiprocessing
import os
import signal
import threading
import traceback
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

import numpy as np
import pytest

import asynctensor as at
from asynctensor._background import copying
from asynctensor._engine import ordering
from asynctensor._runtime import cgroups
from asynctensor._stores import lease
from asynctensor._stores.local.file_lock import FileLock
from asynctensor._stores.local.path import LocalPath
from tests.stores.servers import Reply
from tests.support import assert_same, eventually
from tests.writers.adapters import state_of, version_of

STATE_BYTES = sum(each.nbytes for each in state_of(0).values())


def only_on(store):
    def mark(test):
        test.store = store
        return test

    return mark


def fork(function):
    """Run `function` in a child, and give its process id."""
    if (child := os.fork()) == 0:
        try:
            function()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    return child


def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def at_rest():
    eventually(lambda: not at.statistics().transfers_in_flight)


@contextmanager
def without_locks():
    """As on a filesystem that has none. The writers of this process do not see each other either."""

    class Unshared(dict):
        def __contains__(self, path):
            return False

    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    with mock.patch.multiple(fcntl, fcntl=refuse, flock=refuse), mock.patch.object(FileLock, "_held", Unshared()):
        yield


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:torch.distributed is")
class Contract:
    writer: type

    def job(self, store, keep=1):
        return self.writer(store.root, store.options, keep)

    def saved(self, store, *versions, keep=1):
        """Save these versions in one job, each under its own number."""
        with self.job(store, keep) as job:
            for version in versions:
                job.save(version, state_of(version))

    def latest(self, store):
        return version_of(self.job(store).read())


class Writes(Contract):
    """For anything that stores a state."""

    def test_the_latest_save_comes_back(self, store):
        self.saved(store, 1, 2)
        self.saved(store, 3)
        assert self.latest(store) == 3
        assert sum(store.files().values()) < 1.1 * STATE_BYTES

    @only_on("folder")
    def test_scalars_and_empty_arrays(self, store, monkeypatch):
        state = {"a": np.array(1.5), "b": np.zeros((2, 0, 3), "f4"), "c": np.arange(5), "d": np.zeros(0, "i1")}
        with self.job(store) as job:
            job.save(1, state)
        fresh = {name: np.zeros_like(each) for name, each in state.items()}
        monkeypatch.setattr("tests.writers.adapters.state_of", lambda _: fresh)
        found = self.job(store).read()
        for name, expected in state.items():
            assert_same(found[name], expected)

    def test_a_failed_save_leaves_the_one_before_and_no_files(self, store):
        with self.job(store) as job:
            job.save(1, state_of(1))
            before = store.files()
            with store.full(), pytest.raises(OSError, match="No space"):
                job.save(2, state_of(2))
            assert (store.files(), self.latest(store)) == (before, 1)
            job.save(3, state_of(3))
        assert self.latest(store) == 3

    def test_files_of_the_users_own_stay(self, store):
        self.saved(store, 1)
        own = ["notes.txt", ".notes.txt.0123456789ab.tmp", "plots/loss.safetensors"]
        for name in own:
            store.put(name, b"mine")
        self.saved(store, 2, 3)
        assert [store.get(name) for name in own] == [b"mine"] * 3

    @only_on("folder")
    def test_what_a_killed_writer_left_goes_before_the_next_one_writes(self, store, monkeypatch):
        """The kill comes before each change of a name in turn. Temporary files have names, as they do on NFS."""
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
        clean = store.beside("clean")
        for version in (1, 3):
            self.saved(clean, version)
        for position in itertools.count():
            root = store.beside(str(position))
            self.saved(root, 1)
            if status_of(fork(lambda root=root, position=position: self.save_until_killed(root, position))) == 0:
                break
            found = self.latest(root)
            assert found in (1, 2), position
            with self.job(root) as job:
                saves, held = max(1, len(job.kept())), []
                with root.before_each_file(lambda root=root, held=held: held.append(root.data_files())):
                    job.start(3, state_of(3))
                    job.wait()
            assert sum(root.all_files().get(name, 0) for name in held[0]) <= 1.1 * STATE_BYTES, position
            assert len(held[0]) <= saves * len(clean.data_files()), (position, held[0])
            assert (self.latest(root), len(root.all_files())) == (3, len(clean.all_files())), position
        assert position > 0

    def save_until_killed(self, store, position):
        calls = itertools.count()

        def lethal(real):
            def call(*arguments, **options):
                if store.root in str(arguments[0]) and next(calls) == position:
                    os.kill(os.getpid(), signal.SIGKILL)
                return real(*arguments, **options)

            return call

        for name in ("replace", "rename", "unlink", "rmdir"):
            setattr(os, name, lethal(getattr(os, name)))
        self.saved(store, 2)

    def test_a_reader_beside_a_writer_gets_whole_states_in_order(self, store):
        self.saved(store, 1)
        last = 12 if store.options is None else 4
        if store.options is None:
            writer = multiprocessing.get_context("fork").Process(target=self.saved, args=(store, *range(2, last + 1)))
        else:
            writer = threading.Thread(target=self.saved, args=(store.directly(), *range(2, last + 1)))
        writer.start()
        found = [1]
        while writer.is_alive():
            found.append(self.latest(store))
        assert found == sorted(found)
        assert self.latest(store) == last

    def test_closing_frees_threads_and_descriptors(self, store):
        def in_use():
            at_rest()
            leases = list(lease._kept)
            files = [os.path.realpath(f"/proc/self/fd/{each}") for each in os.listdir("/proc/self/fd")]
            return [name for name in files if store.root in name], [
                each for each in leases if store.root in each._file.name
            ]

        job = self.job(store)
        for version in (1, 2):  # it can be used again
            with job:
                job.save(version, state_of(version))
            eventually(lambda: in_use() == ([], []))


class WritesInBackground(Contract):
    """For a writer that takes a snapshot, and lets its caller go on."""

    def test_the_state_may_change_once_the_call_is_back(self, store):
        state = state_of(1)
        with self.job(store) as job:
            with store.held() as reached:
                job.start(1, state)
                for array in state.values():
                    array[...] = -1
                assert reached.wait(60)
            job.wait()
        assert self.latest(store) == 1

    @only_on("folder")
    def test_a_state_that_changes_during_its_snapshot_is_never_saved(self, store, monkeypatch):
        self.saved(store, 1)
        state, copy = state_of(2), copying.copy_regions
        monkeypatch.setattr(copying, "copy_regions", lambda *args: (state["a"].fill(7), copy(*args))[1])
        with pytest.raises(at.SourceChanged, match=r"'(a|storage 1)'"), self.job(store) as job:
            job.save(2, state)
        assert self.latest(store) == 1

    @only_on("folder")
    @pytest.mark.filterwarnings("ignore:asynctensor")
    def test_a_host_without_room_for_a_snapshot_still_saves(self, store, monkeypatch):
        if self.writer.needs_a_copy:
            pytest.skip("it cannot work without a copy")
        monkeypatch.setattr(cgroups, "spare_on_host", lambda: 0)
        monkeypatch.setattr("asynctensor._background.host_memory.HostBlock", None)
        state = {name: each.copy() for name, each in state_of(1).items()}
        with self.job(store) as job:
            job.start(1, state)
            state["a"][...] = -1
        assert self.latest(store) == 1

    @pytest.mark.parametrize("then", ["save", "close"])
    def test_a_failure_that_nobody_waits_for_is_raised_once_by_the_next_call(self, store, then):
        with self.job(store) as job:
            job.save(1, state_of(1))
            with store.full():
                job.start(2, state_of(2))
                at_rest()
            with pytest.raises(OSError, match="No space") as raised:
                job.start(3, state_of(3)) if then == "save" else job.__exit__(None, None, None)
            assert "was not completed" in str(raised.value.__notes__)
            job.wait()
            assert self.latest(store) == 1
            job.save(4, state_of(4))
        assert self.latest(store) == 4

    @only_on("folder")
    def test_a_failure_does_not_hide_the_exception_that_leaves_the_block(self, store):
        with store.full(), pytest.raises(KeyboardInterrupt), self.job(store) as job:
            job.start(1, state_of(1))
            raise KeyboardInterrupt

    @only_on("folder")
    def test_a_program_that_ends_finishes_its_save(self, store):
        def start_and_end():
            store.before_each_file(lambda: threading.Event().wait(0.2)).__enter__()
            self.job(store).start(1, state_of(1))

        program = multiprocessing.get_context("fork").Process(target=start_and_end)
        program.start()
        program.join(60)
        assert (program.exitcode, self.latest(store)) == (0, 1)

    @only_on("folder")
    def test_a_forked_child_leaves_its_parents_save_alone(self, store):
        with self.job(store) as job, store.held() as reached:
            job.start(1, state_of(1))
            assert reached.wait(60)
            assert status_of(fork(lambda: job.__exit__(None, None, None))) == 0
        assert self.latest(store) == 1

    @only_on("folder")
    def test_a_signal_handler_that_interrupts_a_save_is_refused(self, store, monkeypatch):
        claim, refusals = ordering.claim, []

        def handler(*_):
            with pytest.raises(RuntimeError, match="set a flag") as raised:
                job.start(3, state_of(3))
            refusals.append(raised)

        def interrupted(*args):
            monkeypatch.setattr(ordering, "claim", claim)
            signal.raise_signal(signal.SIGUSR1)
            return claim(*args)

        with self.job(store) as job, ExitStack() as undo:
            undo.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, handler))
            job.save(1, state_of(1))
            monkeypatch.setattr(ordering, "claim", interrupted)
            job.save(2, state_of(2))
        assert (len(refusals), self.latest(store)) == (1, 2)


class OwnsItsRoot(Contract):
    """For a writer that keeps a series of saves under a root, and removes old ones."""

    def is_refused(self, job, version):
        try:
            job.save(version, state_of(version))
        except BlockingIOError as error:
            assert "only one" in str(error)
            return True
        return False

    def test_a_second_job_is_refused_until_the_first_has_closed(self, store):
        with self.job(store) as second:
            with self.job(store) as first:
                first.save(5, state_of(5))
                assert self.is_refused(second, 2)
                first.save(6, state_of(6))
                assert self.latest(store) == 6
            second.save(7, state_of(7))
        assert self.latest(store) == 7

    def test_a_preempted_job_never_supersedes_its_twin(self, store):
        with self.job(store) as preempted, self.job(store) as twin:
            preempted.save(100, state_of(100))
            if self.is_refused(twin, 500):
                assert not self.is_refused(preempted, 101)
            else:
                assert self.is_refused(preempted, 101)
                assert self.latest(store) == 500

    @only_on("folder")
    def test_a_backup_of_the_folder_does_not_release_the_lock(self, store):
        def rival():
            assert self.is_refused(self.job(store), 2)

        with self.job(store) as job:
            job.save(1, state_of(1))
            store.back_up()
            assert status_of(fork(rival)) == 0

    @only_on("folder")
    def test_the_lock_ends_with_a_killed_job_although_its_workers_live_on(self, store):
        until_the_end, end = os.pipe()

        def job_with_a_worker():
            job = self.job(store)
            job.save(1, state_of(1))
            running, is_running = os.pipe()
            fork(lambda: (os.close(end), os.write(is_running, b"."), os.read(until_the_end, 1)))
            os.read(running, 1)
            os.kill(os.getpid(), signal.SIGKILL)

        with open(end, "wb"), open(until_the_end, "rb"):
            assert status_of(fork(job_with_a_worker)) == -signal.SIGKILL
            self.saved(store, 2)

    def test_a_writer_that_is_dropped_lets_go(self, store):
        self.job(store).save(5, state_of(5))
        at_rest()

        def is_free():  # the thread that ended its save may hold it a moment longer
            gc.collect()
            return not self.is_refused(successor, 4)

        with self.job(store) as successor:
            eventually(is_free, 60)
        assert self.latest(store) == 4

    @pytest.mark.parametrize("moment", ["between saves", "during a save", "and has closed since"])
    def test_a_job_that_could_not_refuse_its_twin_is_fenced_for_good(self, store, monkeypatch, moment):
        """In a folder the filesystem has no locks. In a bucket the job is silent, as a suspended one is."""
        monkeypatch.setattr(lease.Lease, "_keep", lambda _: None)
        monkeypatch.setattr(lease, "ANSWER_SECONDS", 0.2)
        elsewhere = store if store.options is None else store.directly()
        with without_locks(), self.job(store) as old, self.job(elsewhere) as twin:
            old.save(1, state_of(1))
            if moment == "during a save":
                reached, gate, first = threading.Event(), threading.Event(), [True]
                with store.before_each_file(lambda: first and first.pop() and (reached.set(), gate.wait(60))):
                    old.start(9, state_of(9))
                    assert reached.wait(60)
                    try:
                        twin.save(5, state_of(5))
                    finally:
                        gate.set()
                    with pytest.raises(OSError):
                        old.wait()
            else:
                twin.save(5, state_of(5))
            if moment == "and has closed since":  # which may remove the lock's file
                twin.__exit__(None, None, None)
            for version in (3, 600):
                assert self.is_refused(old, version)
                assert self.latest(store) == 5
            twin.save(6, state_of(6))
        assert self.latest(store) == 6

    @only_on("s3")
    def test_what_a_writer_left_in_a_bucket_goes_before_the_next_one_writes(self, store, monkeypatch):
        """It is cut off from the bucket before each of its writes in turn, and so can clear nothing away."""
        monkeypatch.setattr(lease, "ANSWER_SECONDS", 0.1)
        for position in itertools.count(1):
            root, writes = store.beside(str(position)), itertools.count()
            self.saved(root.directly(), 1)
            clean, is_cut_off = len(root.data_files()), []

            def cut_off(request, position=position, writes=writes, is_cut_off=is_cut_off):
                if request.method != "GET" and next(writes) == position:
                    is_cut_off.append(True)
                return Reply(403) if is_cut_off else None

            store.proxy.meddle = cut_off
            with suppress(PermissionError):
                self.saved(root, 2)
            if not is_cut_off:
                break
            held = []
            with self.job(root.directly()) as job:
                saves = len(job.kept())
                assert version_of(job.read()) in (1, 2), position
                with root.before_each_file(lambda root=root, held=held: held.append(root.data_files())):
                    job.save(3, state_of(3))
            assert len(held[0]) <= saves * clean, (position, held[0])
            assert (self.latest(root.directly()), len(root.data_files())) == (3, clean), position
        assert position > 2

    def test_retention_never_removes_the_save_just_made(self, store):
        self.saved(store, 5, 4)  # the run has gone back
        assert self.latest(store) == 4

    def test_retention_counts_only_saves_that_are_whole_now(self, store):
        with self.job(store, keep=2) as job:
            job.save(1, state_of(1))
            first = store.data_files()
            job.save(2, state_of(2))
            store.remove([name for name in store.data_files() if name not in first][-1])
            listed = job.kept()  # without the second, if that was its only file
            job.save(3, state_of(3))
            assert job.kept() == [1, *listed[1:], 3]
            job.save(4, state_of(4))
            assert job.kept() == [3, 4]

    @only_on("folder")
    def test_the_cost_of_a_save_does_not_grow_with_the_saves_that_are_kept(self, store, monkeypatch):
        calls, costs = [], {}
        for owner, name in [(LocalPath, "open"), (os, "listdir"), (os, "scandir")]:
            real = getattr(owner, name)
            monkeypatch.setattr(owner, name, lambda *args, real=real: calls.append(None) or real(*args))
        with self.job(store, keep=None) as job:
            for number in range(1, 21):
                calls.clear()
                job.save(number, {"a": np.full(3, number)})
                costs[number] = len(calls)
        assert costs[20] <= costs[4]
