"""Network filesystems and mounts of buckets, imitated by the system calls that they refuse."""

import errno
import fcntl
import json
import os

import numpy as np
import pytest

import asynctensor as at
from asynctensor._cli import main
from asynctensor._stores.local import mount
from asynctensor._stores.local.file_lock import FileLock
from tests.support import MIB, assert_same, noise, run_python, skip_without_direct_io


def refusing(number):
    def refuse(*arguments, **options):
        raise OSError(number, os.strerror(number))

    return refuse


@pytest.fixture
def remote_mount(monkeypatch):
    monkeypatch.setattr(os, "O_TMPFILE", 0, raising=False)  # so that opening one fails
    monkeypatch.setattr(mount, "_fit_devices", set())


@pytest.mark.parametrize("shard_bytes", [None, MIB], ids=["one file", "shards"])
@pytest.mark.parametrize("read_bytes", [1, MIB // 2], ids=["in a header", "in the data"])
def test_a_load_starts_again_after_a_stale_handle(tmp_path, monkeypatch, shard_bytes, read_bytes):
    path, preadv, rivals = tmp_path / "model", os.preadv, [True]

    def as_on_nfs(descriptor, views, *rest):
        if sum(map(len, views)) >= read_bytes and rivals and rivals.pop():
            tree = "{name: np.full(1 << 17, 2) for name in 'ab'}"
            run_python(f"import numpy as np, asynctensor as at; at.save({tree}, '{path}', {shard_bytes=}).result()")
        if not os.fstat(descriptor).st_nlink:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return preadv(descriptor, views, *rest)

    at.save({name: np.full(1 << 17, 1) for name in "ab"}, path, shard_bytes=shard_bytes).result()
    monkeypatch.setattr(os, "preadv", as_on_nfs)
    assert np.unique(list(at.load(path).result(60).values())).tolist() == [2]


def test_a_stale_mount_is_not_an_empty_root(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "listdir", refusing(errno.ESTALE))
    with pytest.raises(OSError, match="Stale"):
        at.Checkpointer(tmp_path).steps()


def test_a_lock_with_a_stale_handle_is_no_longer_in_place(tmp_path, monkeypatch):
    lock = FileLock(str(tmp_path / "lock"), "lock", temporary=True)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fstat", refusing(errno.ESTALE))
        patch.setattr(os, "pread", refusing(errno.ESTALE))
        assert (lock.is_in_place(), lock.read(8)) == (False, b"")
    lock.release()


@pytest.mark.parametrize("number", [errno.EFAULT, errno.ENOTSUP])
def test_a_refused_direct_write_goes_through_the_cache(tmp_path, monkeypatch, number):
    skip_without_direct_io(tmp_path)
    pwritev, refused = os.pwritev, []

    def write(descriptor, *rest):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            refused.append(descriptor)
            refusing(number)()
        return pwritev(descriptor, *rest)

    monkeypatch.setattr(os, "pwritev", write)
    at.save(noise(5 * MIB), tmp_path / "x").result()
    assert refused
    assert_same(at.load(tmp_path / "x").result(), noise(5 * MIB))


def test_without_links_and_locks_checkpoints_work(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(os, "link", refusing(errno.EPERM))
    monkeypatch.setattr(fcntl, "fcntl", refusing(524))
    with at.Checkpointer(tmp_path, keep=1, incremental=True) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, {"w": noise(5 * MIB)}).result().result()
        assert_same(checkpoints.restore().result()[1]["w"], noise(5 * MIB))
    main(["doctor", "--json", str(tmp_path)])
    assert json.loads(capsys.readouterr().out)["mount"]["lacks"] == ["hard links", "locks"]


@pytest.mark.parametrize(("call", "lacking"), [("replace", "renames"), ("pwritev", "seeking writes")])
def test_a_mount_that_cannot_finish_a_save_says_so_first(tmp_path, monkeypatch, remote_mount, capsys, call, lacking):
    (tmp_path / "x").write_bytes(b"old")
    monkeypatch.setattr(os, call, refusing(errno.ENOSYS))
    transfer = at.save(noise(MIB), tmp_path / "x")
    with pytest.raises(OSError, match=f"has no {lacking}, .*s3://"):
        transfer.result()
    assert transfer.progress[0] == 0
    assert main(["doctor", str(tmp_path / "new" / "run")]) == 1
    assert f"has no {lacking}" in capsys.readouterr().out
    assert {each.name: each.read_bytes() for each in tmp_path.iterdir()} == {"x": b"old"}
    with at.Checkpointer(tmp_path) as checkpoints, pytest.raises(OSError, match=f"has no {lacking}"):
        checkpoints.save(1, {"w": noise(2 * MIB)}).result()  # the stall, not the write behind it


def test_a_sound_mount_is_tried_once(tmp_path, monkeypatch, remote_mount):
    at.save(noise(9), tmp_path / "x").result()
    monkeypatch.setattr(mount, "lacks", None)
    at.save(noise(9), tmp_path / "x").result()
    assert os.listdir(tmp_path) == ["x"]
