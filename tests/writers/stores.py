"""The two kinds of root that the contract runs on, with ways to look at one, damage it, and disturb its writes."""

import os
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from asynctensor._stores.local.sink import LocalSink
from tests.stores.servers import other_name
from tests.training.helpers import no_space


class Store:
    """`root` is its path or URL, and `options` are the `storage_options` for that."""

    @contextmanager
    def before_each_file(self, action):
        """Call `action` before any bytes of a data file are stored."""
        owner, name = self.first_step_of_a_file()
        real = getattr(owner, name)

        def step(sink):
            action()
            return real(sink)

        with mock.patch.object(owner, name, step):
            yield

    def full(self):
        return self.before_each_file(no_space)

    @contextmanager
    def held(self):
        """No file is stored until the block ends. It gives an event that is set once one is waiting."""
        reached, gate = threading.Event(), threading.Event()
        with self.before_each_file(lambda: (reached.set(), gate.wait(60))):
            try:
                yield reached
            finally:
                gate.set()

    def files(self):
        """The size of each file by its path under the root, without locks."""
        return {name: size for name, size in self.all_files().items() if not name.endswith(".lock")}

    def data_files(self, part=""):
        return sorted(name for name, size in self.files().items() if size > 50_000 and part in name)


class Folder(Store):
    options = None

    def __init__(self, parent, name="root"):
        self.path = Path(parent, name)
        self.root = str(self.path)

    def beside(self, name):
        return Folder(self.path.parent, name)

    def first_step_of_a_file(self):
        return LocalSink, "_open_temporary"

    def all_files(self):
        paths = [Path(folder, name) for folder, _, names in os.walk(self.path) for name in names]
        return {str(path.relative_to(self.path)): path.lstat().st_size for path in paths}

    def get(self, name):
        return (self.path / name).read_bytes()

    def put(self, name, data):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_bytes(data)

    def remove(self, name):
        (self.path / name).unlink()

    def back_up(self):
        shutil.copytree(self.path, self.path.with_name("backup"))


class Bucket(Store):
    """Writers reach it through `proxy`."""

    def __init__(self, url, s3, proxy):
        self.root = url
        self.s3 = s3
        self.proxy = proxy
        self.options = proxy.options

    def beside(self, name):
        return Bucket(f"{self.root}-{name}", self.s3, self.proxy)

    def directly(self):
        """The same root by another name and without the proxy, so that nothing in this process orders the two."""
        twin = Bucket(other_name(self.root), self.s3, self.proxy)
        twin.options = self.s3.options
        return twin

    def first_step_of_a_file(self):
        from asynctensor._stores.remote.sink import RemoteSink

        return RemoteSink, "_put_in_turn"

    def all_files(self):
        return self.s3.sizes_under(self.root)

    def get(self, name):
        return self.s3.get(f"{self.root}/{name}")

    def put(self, name, data):
        self.s3.put(f"{self.root}/{name}", data)

    def remove(self, name):
        self.s3.remove(f"{self.root}/{name}")
