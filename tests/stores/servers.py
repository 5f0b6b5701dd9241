"""Servers on loopback: an object store, a web server, and a proxy to the store. The last two misbehave on demand."""

import hashlib
import http.client
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from benchmarks.ports import free_port

KEY_ID, SECRET = "dummy-key-id", "dummy-secret-key"
WEED = os.environ.get("ASYNCTENSOR_TEST_WEED")  # SeaweedFS's program, to use in place of moto
AZURITE = os.environ.get("ASYNCTENSOR_TEST_AZURITE")  # likewise; see azurite.py
QUICK_RETRIES = {
    "max_retries": 3,
    "backoff": {"init_backoff": timedelta(milliseconds=1), "max_backoff": timedelta(milliseconds=5), "base": 2},
}


def options_for(port):
    return {
        "endpoint": f"http://127.0.0.1:{port}",
        "access_key_id": KEY_ID,
        "secret_access_key": SECRET,
        "region": "us-east-1",
    }


def other_name(url):
    """The same place by another scheme, so that nothing in this process orders the writers of the two."""
    scheme, _, rest = url.partition("://")
    return {"s3": "s3a://", "az": "azure://"}[scheme] + rest


class S3:
    """`client` is boto3's, so that it is a second opinion."""

    options_for = staticmethod(options_for)

    def __init__(self, port):
        import boto3
        from botocore.config import Config

        self.port, self.options = port, options_for(port)
        self.client = boto3.client(
            "s3",
            endpoint_url=self.options["endpoint"],
            aws_access_key_id=KEY_ID,
            aws_secret_access_key=SECRET,
            region_name="us-east-1",
            config=Config(signature_version="s3v4", retries={"total_max_attempts": 1}, read_timeout=30),
        )
        self._numbers = itertools.count()

    def new_bucket(self):
        name = f"bucket-{next(self._numbers)}"
        self.client.create_bucket(Bucket=name)
        return f"s3://{name}"

    def put(self, url, data):
        self.client.put_object(**self.address(url), Body=data)

    def get(self, url):
        return self.client.get_object(**self.address(url))["Body"].read()

    def remove(self, url):
        self.client.delete_object(**self.address(url))

    def sizes_under(self, url):
        bucket, prefix = self.address(url + "/").values()
        listed = self.client.list_objects_v2(Bucket=bucket, Prefix=prefix).get("Contents", [])
        return {each["Key"].removeprefix(prefix): each["Size"] for each in listed}

    def keys_under(self, url):
        return sorted(self.sizes_under(url))

    def open_uploads(self, url):
        bucket, prefix = self.address(url).values()
        listed = self.client.list_multipart_uploads(Bucket=bucket).get("Uploads", [])
        return [each["Key"] for each in listed if each["Key"].startswith(prefix)]

    @staticmethod
    def address(url):
        bucket, _, key = url.removeprefix("s3://").partition("/")
        return {"Bucket": bucket, "Key": key}


@contextmanager
def s3_server():
    from botocore.exceptions import BotoCoreError, ClientError

    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+") as log:
        port, *others = (free_port() for _ in range(8))
        moto = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
        command = _seaweedfs(Path(folder), port, others) if WEED else moto
        with subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process:
            try:
                server = S3(port)
                for _ in range(600):
                    assert process.poll() is None, Path(log.name).read_text()
                    with suppress(BotoCoreError, ClientError):
                        server.client.list_buckets()
                        break
                    time.sleep(0.1)
                yield server
            finally:
                process.kill()


def _seaweedfs(folder, port, others):
    identity = {"name": "tests", "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
    flags = dict(zip([*names, "s3.port.grpc"], others, strict=True)) | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 200,
        "filer.localSocket": folder / "filer.sock",
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.ip.bind": "127.0.0.1",
        "s3.localSocket": folder / "s3.sock",
        "s3.port": port,
        "s3.port.iceberg": 0,
    }
    return [os.path.abspath(WEED), "server", *(f"-{name}={value}" for name, value in flags.items())]


@dataclass
class Request:
    method: str
    target: str
    headers: dict  # with names in lower case
    body: bytes

    @property
    def range(self):
        """The first byte and one past the last."""
        found = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", ""))
        return found and (int(found[1]), int(found[2]) + 1)

    @property
    def is_for_data(self):
        return self.method == "GET" and bool(self.range) and self.range[0] > 0

    @property
    def part_number(self):
        found = re.search(r"partNumber=(\d+)", self.target)
        return found and int(found[1])


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    cut_at: int | None = None  # close the connection after this many bytes of the body


class Server(ThreadingHTTPServer):
    """`meddle(request)` may give a reply in place of `answer(request)`, or wait first."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.meddle = lambda request: None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), OSError):  # clients do hang up
            super().handle_error(request, address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 30

    def serve(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, self.rfile.read(int(headers.get("content-length", 0))))
        self.server.requests.append(request)
        reply = self.server.meddle(request) or self.server.answer(request)
        self.send_response_only(reply.status)
        for name, value in ({"content-length": len(reply.body)} | reply.headers).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else reply.body[: reply.cut_at])
        self.close_connection = reply.cut_at is not None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def log_message(self, *arguments):
        pass


class WebServer(Server):
    def __init__(self, *, ranges=True):
        super().__init__()
        self.ranges, self._files = ranges, {}

    def put(self, url, data):
        self._files[unquote(urlsplit(url).path)] = data, f'"{hashlib.sha1(data).hexdigest()}"'

    def answer(self, request):
        data, tag = self._files.get(unquote(urlsplit(request.target).path), (None, None))
        if data is None:
            return Reply(404)
        if not (self.ranges and request.range):
            return Reply(200, data, {"etag": tag})
        start, end = request.range[0], min(request.range[1], len(data))
        if start >= end:
            return Reply(416)
        return Reply(206, data[start:end], {"etag": tag, "content-range": f"bytes {start}-{end - 1}/{len(data)}"})


class Proxy(Server):
    def __init__(self, s3):
        super().__init__()
        self._port = s3.port
        self.options = s3.options_for(self.server_port) | {"retry_config": QUICK_RETRIES}

    def answer(self, request):
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=30)
        try:
            connection.request(request.method, request.target, request.body, request.headers)
            reply = connection.getresponse()
            headers = {name.lower(): value for name, value in reply.getheaders()}
            for name in ("content-length", "transfer-encoding", "connection"):
                headers.pop(name, None)
            return Reply(reply.status, reply.read(), headers)
        finally:
            connection.close()
