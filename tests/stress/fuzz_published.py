"""The fuzzer's way to a Subscriber: a root in which one file at a time is replaced, and made to pass its checksums."""

import atexit
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import asynctensor as at
from asynctensor._formats.published import delta, manifest
from asynctensor._publish import fetching
from tests.publish.helpers import assert_weights, catch_up, publish, weights_at


class PublishedRoot:
    """`seeds` has the real contents of each part of version 2. Whatever `parse` accepts must be the right weights."""

    def __init__(self):
        self._root = root = Path(tempfile.mkdtemp())
        atexit.register(shutil.rmtree, root)
        with at.Publisher(root) as publisher:
            publish(publisher, weights_at(1))
            publish(publisher, weights_at(2))
        self._expected = weights_at(2)
        self._manifest, [self._delta] = root / manifest.manifest_name(2), root.glob("delta-*")
        with at.open(self._delta) as file:
            self._metadata = dict(file.metadata)
        self.seeds = {name: array.tobytes() for name, array in at.load(self._delta).result().items()}
        self.seeds |= {"tree": self._metadata[delta.TREE_KEY].encode(), "manifest": self._manifest.read_bytes()}

    def parse(self, part, data):
        parts = self.seeds | {part: data}
        index = np.frombuffer(parts[delta.INDEX], np.uint64, len(parts[delta.INDEX]) // 48 * 6).reshape(-1, 6)
        tensors = {delta.INDEX: index, delta.DATA: np.frombuffer(parts[delta.DATA], np.uint8)}
        at.save(
            tensors, self._delta, metadata=self._metadata | {delta.TREE_KEY: parts["tree"].decode()}, durable=False
        ).result()
        self._manifest.write_bytes(parts["manifest"])
        with mock.patch.object(fetching, "logger"):  # it warns when it goes around a full copy that a manifest claims
            weights = catch_up(at.Subscriber(self._root))
        if part != "tree":
            assert_weights(weights, self._expected)
