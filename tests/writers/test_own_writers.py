import pytest

from asynctensor._publish.root import Root
from tests.writers import adapters
from tests.writers.adapters import state_of
from tests.writers.contract import OwnsItsRoot, Writes, WritesInBackground, only_on, without_locks
from tests.writers.steps_contract import KeepsSteps


class TestCheckpointer(Writes, WritesInBackground, OwnsItsRoot, KeepsSteps):
    writer = adapters.Checkpointer


class TestPublisher(Writes, WritesInBackground, OwnsItsRoot):
    writer = adapters.Publisher

    @only_on("folder")
    def test_a_version_whose_files_a_twin_removed_just_before_the_commit_is_a_failure(self, store, monkeypatch):
        commit = Root.commit

        def overtaken(root, version):
            with store.full(), pytest.raises(OSError, match="No space"):
                twin.save(5, state_of(5))
            return commit(root, version)

        with without_locks(), self.job(store) as old, self.job(store) as twin:
            old.save(1, state_of(1))
            with monkeypatch.context() as patch:
                patch.setattr(Root, "commit", overtaken)
                assert self.is_refused(old, 2)
            twin.save(6, state_of(6))
        assert self.latest(store) == 6


class TestShards(Writes):
    writer = adapters.Shards
