"""Seeded runs of publishes, restarts, kills, retention, late joins, pins, rollbacks, damage and replaced roots.

What is applied is what was published, and a new Subscriber can fetch each version that a Publisher reports.
"""

import json
import random
import re
import subprocess
import sys
from dataclasses import dataclass
from fnmatch import fnmatch

import numpy as np
import pytest

import asynctensor as at
from asynctensor._formats.published import manifest
from asynctensor._publish.root import Root
from tests.publish.helpers import assert_weights, fetch, publish, weights_at
from tests.support import ROOT
from tests.training.helpers import on

OPTIONS = {"full_every": 3, "keep": 2}
KEYS = [None, None, ["embed", "h*", "step"], ["layer", "counts", "empty"]]

# It publishes the next versions until it is killed, just before or after one of its changes to the store.
VICTIM = """
import json, os, signal, sys
import asynctensor as at
from asynctensor._stores.local.path import LocalPath, LocalSink
from asynctensor._stores.remote.client import RemoteObject
from tests.publish.helpers import publish, weights_at

root, options, version, seed, width, moments = json.loads(sys.argv[1])
moments = iter(range(moments))

def deadly(function):
    def wrapper(*args, **keywords):
        if next(moments, None) is None: os.kill(os.getpid(), signal.SIGKILL)
        result = function(*args, **keywords)
        if next(moments, None) is None: os.kill(os.getpid(), signal.SIGKILL)
        return result
    return wrapper

for cls, name in [(LocalSink, "publish"), (LocalPath, "remove"), (RemoteObject, "put"), (RemoteObject, "delete")]:
    setattr(cls, name, deadly(getattr(cls, name)))
publisher = at.Publisher(root, **options)
while True:
    version += 1
    assert publish(publisher, weights_at(version, seed, width)) == version
"""


@dataclass
class Server:
    subscriber: at.Subscriber
    keys: list | None
    out: dict | None = None
    holds: dict | None = None  # what `out` should hold
    pending: tuple | None = None  # an update, and what it should give


class Machine:
    """Version `n` has the weights of step `n`, of the seed and the width that `published` has for it."""

    def __init__(self, store, place, seed):
        self.store, self.place, self.rng = store, place, random.Random(seed)
        self.root = Root(store.root, store.options.get("storage_options"))
        self.seed, self.width, self.published = 0, 60, {}
        self.is_harmed = False  # whether a file was harmed since the root was last made anew
        self.publisher = at.Publisher(store.root, **OPTIONS, **store.options)
        self.last = 0  # the version that this Publisher has reported last
        self.servers = [self.new_server(keys) for keys in KEYS[1:]]

    def new_server(self, keys=None):
        return Server(at.Subscriber(self.store.root, keys=keys, **self.store.options), keys)

    def expected(self, version, keys=None):
        tree = weights_at(version, *self.published[version])
        return {name: tree[name] for name in tree if keys is None or any(fnmatch(name, key) for key in keys)}

    def newest(self):
        return max(self.root.versions(), default=0)

    def publish(self):
        self.last = version = max(self.last, self.newest()) + 1
        self.published[version] = (self.seed, self.width)
        tree = on(self.place, self.expected(version))
        assert publish(self.publisher, tree | {"head": tree["embed"]}) == version
        assert_weights(fetch(self.new_server().subscriber, version).apply().result(60), self.expected(version))

    def restart(self):
        self.publisher.__exit__(None, None, None)
        self.publisher = at.Publisher(self.store.root, **OPTIONS, **self.store.options)
        self.last = 0

    def reshape(self):
        self.width += 1

    def kill(self):
        self.restart()
        before = self.newest()
        given = [self.store.root, OPTIONS | self.store.options, before, self.seed, self.width, self.rng.randrange(40)]
        done = subprocess.run([sys.executable, "-c", VICTIM, json.dumps(given)], cwd=ROOT, capture_output=True)
        assert done.returncode == -9, done.stderr.decode()
        assert self.newest() >= before
        self.published |= dict.fromkeys(range(before + 1, self.newest() + 1), (self.seed, self.width))

    def harm(self):
        """Delete a file, or change a bit of it."""
        names = [name for name in self.root.names() if not name.startswith(".")]
        if not names:
            return
        self.is_harmed = True
        file = self.root.location.child(name := self.rng.choice(names))
        if manifest.is_full(name):
            file = file.child(self.rng.choice(file.list() or ["none"]))
        if self.rng.random() < 0.5 or file.basename == "none":
            file.remove()
            return
        data = bytearray(file.read_bytes(1 << 20))
        data[self.rng.randrange(len(data))] ^= 1 << self.rng.randrange(8)
        file.write_bytes(bytes(data), durable=True)

    def replace_root(self):
        """Empty it, under the Publisher or before a new one. Other weights follow."""
        if self.rng.random() < 0.5:
            self.restart()
        for name in self.root.names():
            self.root._remove(name)
        self.seed += 1
        self.is_harmed = False
        for _ in range(self.rng.randrange(1, 5)):
            self.publish()

    def join(self):
        self.servers[self.rng.randrange(len(self.servers))] = self.new_server(self.rng.choice(KEYS))

    def fetch(self, server=None):
        """The update may be applied much later, when its files are gone."""
        server = server or self.rng.choice(self.servers)
        newest = self.newest()
        if newest > (server.subscriber.version or 0):
            self.take(server, None, newest)
        elif 0 < newest < server.subscriber.version:
            with pytest.raises(at.FormatError, match="root has been replaced"):
                fetch(server.subscriber)
            server.pending = None

    def pin(self):
        """Go to any version, which is often a rollback."""
        server = self.rng.choice(self.servers)
        versions = server.subscriber.versions().result(60)
        assert self.is_harmed or versions == self.root.versions()
        if versions:
            version = self.rng.choice(versions)
            self.take(server, version, version)
            self.apply(server)

    def take(self, server, wanted, version):
        """Fetch a version. If that fails, follow the error's advice."""
        try:
            update = fetch(server.subscriber, wanted)
        except at.FormatError as error:
            assert self.is_harmed
            advice = re.search(r"(?:no version can be fetched|can be fetched is (\d+))$", str(error))
            if advice[1] is not None and int(advice[1]) < version:
                self.take(server, int(advice[1]), int(advice[1]))
            return
        assert update.version == version
        server.pending = (update, self.expected(version, server.keys))

    def apply(self, server=None):
        server = server or self.rng.choice(self.servers)
        if server.pending is None:
            self.fetch(server)
        if server.pending is None:
            return
        (update, new), server.pending = server.pending, None
        old = server.holds if server.subscriber.version else None
        fits = old is not None and all(np.shape(old[name]) == np.shape(new[name]) for name in new)
        applying = update.apply(server.out if fits else None, self.place, verify=self.rng.random() < 0.5)
        server.out, server.holds = applying.result(60), new
        assert_weights([server.subscriber.version, server.out], [update.version, new])
        arrays = [name for name in new if name != "step"]
        assert update.changed == [name for name in arrays if not old or old[name].tobytes() != new[name].tobytes()]

    def run(self, steps, kills):
        moves = {self.publish: 9, self.apply: 7, self.fetch: 2, self.join: 1, self.restart: 1, self.reshape: 0.5}
        moves |= {self.pin: 4, self.harm: 2}
        plan = self.rng.choices(list(moves), list(moves.values()), k=steps) + [self.kill, self.replace_root] * kills
        self.rng.shuffle(plan)
        for move in [*plan, self.restart, self.publish, self.restart, self.publish]:
            move()
        newest = self.newest()
        for server in self.servers:
            self.take(server, newest, newest)
            self.apply(server)
            assert_weights(server.out, self.expected(newest, server.keys))
        self.restart()
        # Whatever the kills left is gone, with all but the last two versions, which are full copies.
        left = [manifest.version_of(name) for name in self.root.location.list() if not name.endswith(".lock")]
        assert sorted(left) == [newest - 1] * 2 + [newest] * 2


@pytest.mark.parametrize("place", ["cpu", "sim:0", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_each_applied_version_is_the_published_one(store, place, small_segments, request):
    Machine(store, place, seed=request.node.name).run(
        steps=25 if store.options else 70, kills=1 if store.options else 2
    )
