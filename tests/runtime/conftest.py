import gc

import pytest


@pytest.fixture
def no_collector():
    """Cycles then stay, and nothing that an earlier test has dropped is finalised during this one."""
    gc.disable()
    yield
    gc.enable()
