from tests.writers import adapters
from tests.writers.contract import OwnsItsRoot, Writes, WritesInBackground
from tests.writers.steps_contract import KeepsSteps


class TestDcpCheckpointer(Writes, WritesInBackground, OwnsItsRoot, KeepsSteps):
    writer = adapters.DcpCheckpointer


class TestDcpWriter(Writes):
    writer = adapters.DcpWriter


class TestLightning(Writes, WritesInBackground):
    writer = adapters.Lightning


class TestTrainer(Writes, WritesInBackground, OwnsItsRoot):
    writer = adapters.Trainer
