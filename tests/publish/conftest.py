from typing import NamedTuple

import pytest

from asynctensor._stores import lease
from tests.stores.conftest import bucket, folder, no_cloud_variables, proxy, s3  # noqa: F401


@pytest.fixture
def small_segments(monkeypatch):
    """Small tensors then have several."""
    from asynctensor._formats.published import delta  # it needs zstandard, and a conftest cannot be skipped

    monkeypatch.setattr(delta, "SEGMENT_BYTES", 1024)


@pytest.fixture(autouse=True)
def short_leases(monkeypatch):
    monkeypatch.setattr(lease, "LOOK_SECONDS", 0.2)
    monkeypatch.setattr(lease, "ANSWER_SECONDS", 1)


class Store(NamedTuple):
    root: str
    options: dict


@pytest.fixture(params=["local", "s3"])
def store(request, tmp_path):
    if request.param == "local":
        return Store(str(tmp_path / "root"), {})
    return Store(request.getfixturevalue("folder"), {"storage_options": request.getfixturevalue("s3").options})
