"""As much of S3 as the library uses, in memory and on loopback, with each connection held to a rate.

A general S3 server on the same cores would be the bottleneck. This one checks no signature.
"""

import multiprocessing
import re
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

_MODIFIED = "<LastModified>2025-01-01T00:00:00.000Z</LastModified>"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        began, url = time.perf_counter(), urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        key, query = unquote(url.path).removeprefix("/bucket").lstrip("/"), dict(parse_qsl(url.query, True))
        with self.server.lock:
            status, reply, headers = self.answer(key, query, body)
        time.sleep(max(0, began + (len(body) + len(reply)) / self.server.rate - time.perf_counter()))
        self.send_response_only(status)
        for name, value in {"content-length": len(reply), **headers}.items():
            self.send_header(name, value)
        with suppress(ConnectionError):  # the stress tests kill their clients
            self.end_headers()
            self.wfile.write(reply)

    do_GET = do_PUT = do_POST = do_DELETE = serve

    def answer(self, key, query, body):
        objects, uploads, tag = self.server.objects, self.server.uploads, f'"{uuid.uuid4().hex}"'
        if "list-type" in query:
            return 200, self.listing(query.get("prefix", "")), {}
        if "delete" in query:
            keys = re.findall("<Key>(.*?)</Key>", body.decode())
            for each in keys:
                objects.pop(each, None)
            deleted = "".join(f"<Deleted><Key>{each}</Key></Deleted>" for each in keys)
            return 200, f"<DeleteResult>{deleted}</DeleteResult>".encode(), {}
        if self.command == "DELETE":
            objects.pop(key, None)
            return 204, b"", {}
        if "uploads" in query:
            uploads[key] = {}
            return 200, b"<Result><UploadId>1</UploadId></Result>", {}
        if "partNumber" in query:
            uploads[key][int(query["partNumber"])] = body
            return 200, b"", {"etag": tag}
        if "uploadId" in query:
            objects[key] = b"".join(part for _, part in sorted(uploads.pop(key).items())), tag
            return 200, f"<Result><ETag>{tag}</ETag></Result>".encode(), {}
        if self.command == "PUT":
            if self.headers.get("if-none-match") and key in objects:
                return 412, b"", {}
            objects[key] = body, tag
            return 200, b"", {"etag": tag}
        if key not in objects:
            return 404, b"", {}
        data, tag = objects[key]
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", ""))):
            return 200, data, {"etag": tag}
        start, end = int(asked[1]), min(int(asked[2]) + 1, len(data))
        return 206, memoryview(data)[start:end], {"etag": tag, "content-range": f"bytes {start}-{end - 1}/{len(data)}"}

    def listing(self, prefix):
        entries = {}
        for key, (data, _) in self.server.objects.items():
            if key.startswith(prefix):
                name, is_folder, _ = key.removeprefix(prefix).partition("/")
                entries[name] = (
                    f"<CommonPrefixes><Prefix>{prefix}{name}/</Prefix></CommonPrefixes>"
                    if is_folder
                    else f"<Contents><Key>{key}</Key><Size>{len(data)}</Size>{_MODIFIED}</Contents>"
                )
        return f"<ListBucketResult>{''.join(sorted(entries.values()))}</ListBucketResult>".encode()

    def log_message(self, *arguments):
        pass


def _serve(rate, ports):
    ThreadingHTTPServer.request_queue_size = 128
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.rate, server.objects, server.uploads, server.lock = rate, {}, {}, threading.Lock()
        ports.put(server.server_port)
        server.serve_forever()


@contextmanager
def slow_s3(rate):
    """Gives the storage options for s3://bucket. The server is a process of its own."""
    spawn = multiprocessing.get_context("spawn")
    server = spawn.Process(target=_serve, args=(rate, ports := spawn.Queue()))
    server.start()
    try:
        endpoint = f"http://127.0.0.1:{ports.get(timeout=60)}"
        yield {"endpoint": endpoint, "access_key_id": "dummy", "secret_access_key": "dummy", "region": "us-east-1"}
    finally:
        server.kill()
        server.join()
