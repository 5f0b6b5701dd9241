from tests.writers import adapters
from tests.writers.contract import OwnsItsRoot, Writes, WritesInBackground
from tests.writers.steps_contract import KeepsSteps


class TestCheckpointer(Writes, WritesInBackground, OwnsItsRoot, KeepsSteps):
    writer = adapters.Checkpointer


class TestPublisher(Writes, WritesInBackground, OwnsItsRoot):
    writer = adapters.Publisher


class TestShards(Writes):
    writer = adapters.Shards
