"""Azurite, Microsoft's emulator of Azure's blob storage, in the place of the S3 server."""

import base64
import os
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from itertools import count

from benchmarks.ports import free_port
from tests.stores.servers import AZURITE, SECRET
from tests.support import eventually

ACCOUNT, KEY = "dummy", base64.b64encode(SECRET.encode()).decode()


class Azure:
    """The methods of `S3` that any store has. They use Microsoft's client, so that it is a second opinion."""

    def __init__(self, port):
        from azure.storage.blob import BlobServiceClient

        self.port, self.options = port, self.options_for(port)
        self._service = BlobServiceClient(self.options["endpoint"], {"account_name": ACCOUNT, "account_key": KEY})
        self._numbers = count()

    @staticmethod
    def options_for(port):
        return {"endpoint": f"http://127.0.0.1:{port}/{ACCOUNT}", "account_name": ACCOUNT, "account_key": KEY}

    def new_bucket(self):
        name = f"bucket-{next(self._numbers)}"
        self._service.create_container(name)
        return f"az://{name}"

    def put(self, url, data):
        self._blob(url).upload_blob(data, overwrite=True)

    def get(self, url):
        return self._blob(url).download_blob().readall()

    def remove(self, url):
        self._blob(url).delete_blob()

    def sizes_under(self, url):
        container, _, prefix = f"{url}/".removeprefix("az://").partition("/")
        listed = self._service.get_container_client(container).list_blobs(prefix)
        return {each.name.removeprefix(prefix): each.size for each in listed}

    def keys_under(self, url):
        return sorted(self.sizes_under(url))

    def _blob(self, url):
        return self._service.get_blob_client(*url.removeprefix("az://").split("/", 1))


@contextmanager
def azurite_server():
    port = free_port()
    flags = f"--blobHost 127.0.0.1 --blobPort {port} --disableTelemetry --inMemoryPersistence --skipApiVersionCheck -s"
    command = [os.path.abspath(AZURITE), *flags.split()]
    variables = os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}

    def listens():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with tempfile.TemporaryDirectory() as folder, subprocess.Popen(command, cwd=folder, env=variables) as process:
        try:
            eventually(listens)
            yield Azure(port)
        finally:
            process.kill()
