import pytest

from asynctensor._stores import lease
from tests.stores.conftest import bucket, folder, no_cloud_variables, proxy, s3  # noqa: F401
from tests.writers.stores import Bucket, Folder

pytest.register_assert_rewrite("tests.writers.contract", "tests.writers.steps_contract")


def pytest_generate_tests(metafunc):
    """A test of the contract runs on each store that its writer supports, unless it names one."""
    if "store" in metafunc.fixturenames:
        only = getattr(metafunc.function, "store", None)
        stores = [each for each in metafunc.cls.writer.stores if only in (None, each)]
        metafunc.parametrize("store", stores, indirect=True)


@pytest.fixture
def store(request, tmp_path, monkeypatch):
    if request.param == "folder":
        return Folder(tmp_path)
    monkeypatch.setattr(lease, "LOOK_SECONDS", 0.2)
    monkeypatch.setattr(lease, "ANSWER_SECONDS", 20)
    return Bucket(*map(request.getfixturevalue, ("folder", "s3", "proxy")))
