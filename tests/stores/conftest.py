import os
import uuid

import pytest

from asynctensor._stores.remote.server import server_at
from tests.stores.azurite import azurite_server
from tests.stores.servers import AZURITE, Proxy, WebServer, s3_server


@pytest.fixture(autouse=True)
def no_cloud_variables(monkeypatch):
    """Those of whoever runs the tests could name another endpoint."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def s3():
    with azurite_server() if AZURITE else s3_server() as server:
        yield server


@pytest.fixture(scope="session")
def bucket(s3):
    return s3.new_bucket()


@pytest.fixture
def folder(bucket):
    """The s3:// URL of an empty folder."""
    return f"{bucket}/{uuid.uuid4().hex}"


@pytest.fixture
def proxy(s3):
    server_at.cache_clear()  # an earlier proxy may have had this port
    with Proxy(s3) as server:
        yield server


@pytest.fixture
def web():
    with WebServer() as server:
        yield server
