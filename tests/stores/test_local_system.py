"""Rights, syncs, the page cache, locks and descriptors of local files."""

import errno
import fcntl
import os
import struct

import numpy as np
import pytest

import asynctensor as at
from asynctensor._io.write.folder_lock import LOCK_NAME
from asynctensor._stores.local.file_lock import FileLock
from asynctensor._stores.local.path import LocalPath
from tests.support import MIB, eventually, noise, run_python, skip_without_direct_io

TREE = {"a": np.ones(100), "b": np.ones(100)}
ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
ENTRIES = [(1, 6, -1), (2, 6, 1234), (4, 0, -1), (16, 6, -1), (32, 0, -1)]  # u::rw u:1234:rw g::- m::rw o::-
ACL = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in ENTRIES)


def refusing(number):
    def refuse(*arguments):
        raise OSError(number, os.strerror(number))

    return refuse


def set_acl(path, name):
    try:
        os.setxattr(path, name, ACL)
    except (OSError, AttributeError):
        pytest.skip("this filesystem has no ACLs")


@pytest.fixture
def path(tmp_path):
    at.save(TREE, tmp_path / "x").result()
    return tmp_path / "x"


def test_an_acl_is_kept(path):
    set_acl(path, ACCESS)
    at.save(TREE, path).result()
    assert os.getxattr(path, ACCESS) == ACL


def test_a_mask_never_becomes_the_rights_of_the_group(path, monkeypatch):
    set_acl(path, ACCESS)
    monkeypatch.setattr(os, "setxattr", refusing(errno.EINVAL))
    at.save(TREE, path).result()
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_folders_default_acl_does_not_open_a_replaced_file(path):
    set_acl(path.parent, DEFAULT)
    at.save(TREE, path).result()
    assert ACCESS not in os.listxattr(path)


@pytest.mark.skipif(os.getuid() != 0, reason="only root may give a file to any group")
def test_another_group_gets_only_the_rights_of_everyone(path, monkeypatch):
    os.chown(path, -1, 1234)
    path.chmod(0o664)
    monkeypatch.setattr(os, "fchown", refusing(errno.EPERM))
    at.save(TREE, path).result()
    assert path.stat().st_mode & 0o777 == 0o644


def test_a_full_sync_falls_back_only_where_it_is_not_supported(path, monkeypatch):
    synced = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(os, "fsync", synced.append)
    monkeypatch.setattr(fcntl, "fcntl", refusing(errno.ENOTSUP))
    at.save(TREE, path).result()
    assert len(synced) == 2  # the file and its folder
    monkeypatch.setattr(fcntl, "fcntl", refusing(errno.EIO))
    with pytest.raises(OSError, match="Input/output"):
        at.save(TREE, path).result()


@pytest.mark.skipif(os.getuid() != 0, reason="only root may become another user")
def test_another_users_file_is_known_to_be_cold_or_cached(path):
    skip_without_direct_io(path.parent)
    at.save({"w": noise(32 * MIB)}, path).result()
    path.chmod(0o644)
    code = """
        import os, sys
        from asynctensor._stores.syscalls import cached_samples
        file = os.open(sys.argv[1], os.O_RDONLY)
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
        count = lambda: sum(cached_samples(file, 32 << 20, 64))
        by_owner = count()
        os.setuid(65534)
        cold = count()
        os.pread(file, 33 << 20, 0)
        print(by_owner, cold, count())
    """
    by_owner, cold, warm = map(int, run_python(code, path, check=True).stdout.split())
    if by_owner:
        pytest.skip("this filesystem keeps its files in memory")
    assert cold < 32 < warm


def test_transfers_that_wait_at_fifos_hold_up_no_file(tmp_path, path):
    for name in range(120):
        os.mkfifo(tmp_path / str(name))
    waiting = [at.save(TREE, tmp_path / str(name)) for name in range(60)]
    waiting += [at.load(tmp_path / str(name)) for name in range(60, 120)]
    try:
        assert at.load(path).result(60).keys() == TREE.keys()
    finally:
        for each in waiting:
            each.cancel()
    for each in waiting:
        with pytest.raises(at.TransferCancelled):
            each.result(60)


def test_saves_that_wait_for_a_lock_hold_up_no_file(tmp_path, path):
    folders = [LocalPath(str(tmp_path / str(name))) for name in range(50)]
    for each in folders:
        each.make_folder(durable=False)
    locks = [FileLock(each.child(LOCK_NAME).path, each.name, temporary=True) for each in folders]
    waiting = [at.save(TREE, each.path, shard_bytes=1, durable=False) for each in folders]
    try:
        assert at.load(path).result(60).keys() == TREE.keys()
        waiting[0].cancel()
        eventually(waiting[0].done)
        assert not any(each.done() for each in waiting[1:])
    finally:
        for lock in locks:
            lock.release()
    for each in waiting[1:]:
        each.result(60)
    assert [len(each.list()) for each in folders] == [0] + [3] * 49


def test_descriptors_stay_within_a_low_limit(tmp_path, web):
    at.save(TREE, tmp_path / "x").result()
    web.put("/x", (tmp_path / "x").read_bytes())
    code = """
        import resource, sys, numpy as np, asynctensor as at
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        at.configure(direct_io="on")
        tree = {f"t{i}": np.ones(100) for i in range(24)}
        for each in [at.save(tree, f"{sys.argv[1]}/{i}", shard_bytes=800, durable=False) for i in range(24)]:
            each.result()
        files = [at.open(f"{sys.argv[1]}/{i}").__enter__() for i in range(24)]
        loads = [at.load(f"{sys.argv[1]}/{i % 24}") for i in range(48)] + [at.load(sys.argv[2]) for _ in range(300)]
        print(sum(len(each.result()) for each in loads), sum(each.read("t3").result().size for each in files))
    """
    result = run_python(code, tmp_path, f"{web.url}/x")
    assert result.stdout.split() == [str(48 * 24 + 600), "2400"], result.stderr
