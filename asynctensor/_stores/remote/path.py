"""URLs as locations: objects in a bucket, and files on a web server."""

import base64
import errno
import importlib.util
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NoReturn, Self
from urllib.parse import SplitResult, quote, unquote, urlsplit

from asynctensor._runtime.threads import unbounded
from asynctensor._stores.base import FileState, Location, Sink, Source
from asynctensor._stores.remote.cache import checked_cache_dir, open_through_cache
from asynctensor._stores.remote.client import Client, RemoteObject, checked_options
from asynctensor._stores.remote.errors import status_of
from asynctensor._stores.remote.sink import RemoteSink

_WEB_SCHEMES = ("https", "http")
_WEB_OPTIONS = ("client_options", "retry_config", "cache_dir")
_CONDITIONAL_TRIES = 4  # each spelling of the tag twice


def locate_url(url: str, storage_options: Mapping[str, Any] | None) -> Location:
    """No message here repeats the URL before it is known to hold no secret."""
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    if importlib.util.find_spec("obstore") is None:
        raise ModuleNotFoundError(f"{scheme}:// URLs need obstore: pip install 'asynctensor[remote]'", name="obstore")
    options = checked_options(storage_options)
    if options.get("cache_dir") is not None:
        options["cache_dir"] = checked_cache_dir(options["cache_dir"])
    return _locate_on_web(url, options) if scheme in _WEB_SCHEMES else _locate_in_bucket(scheme, rest, options)


def _locate_in_bucket(scheme: str, rest: str, options: dict[str, Any]) -> "BucketPath":
    bucket, _, path = rest.partition("/")
    if ":" in bucket or re.search(r"\?[\w-]+=", rest):
        raise ValueError(f"{scheme}:// URLs hold only a bucket and a key; give the rest as storage_options")
    if not bucket:
        raise ValueError(f"the URL names no bucket; write {scheme}://bucket/key")
    return BucketPath(Client(f"{scheme}://{bucket}", options), path)


def _locate_on_web(url: str, options: dict[str, Any]) -> "WebPath":
    if unknown := [key for key in options if key not in _WEB_OPTIONS]:
        raise ValueError(f"storage_options for a web server are {', '.join(_WEB_OPTIONS)}, not {unknown[0]!r}")
    parts = None
    with suppress(ValueError):
        candidate = urlsplit(url)
        parts = candidate if candidate.hostname and candidate.port != 0 else None
    if parts is None:
        raise ValueError("the URL has no valid host and port")
    if parts.username is not None:  # obstore would drop them silently
        login = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
        headers = options["client_options"].get("default_headers", {})
        options["client_options"]["default_headers"] = {"authorization": f"Basic {login}", **headers}
    return WebPath(parts._replace(netloc=parts.netloc.rpartition("@")[2], fragment=""), options)


class BucketPath(Location):
    """A key is taken as it is written, without percent-decoding. A folder is only a prefix of keys."""

    pool = unbounded

    def __init__(self, client: Client, path: str) -> None:
        self._client, self._path = client, path.removesuffix("/")
        self._is_folder = not path or path.endswith("/")
        self.name = f"{client.url}/{path}"
        self.key = self.name.removesuffix("/")
        self.basename = self._path.rpartition("/")[2]
        if path and not {"", ".", ".."}.isdisjoint(self._path.split("/")):
            raise ValueError(f"{self.name} has an empty, '.' or '..' part, which a key cannot have")
        self._object = RemoteObject(client, self._path, self.name)

    def child(self, relative: str) -> Self:
        return type(self)(self._client, f"{self._path}/{relative}" if self._path else relative)

    def parent(self) -> Self:
        return type(self)(self._client, self._path.rpartition("/")[0])

    def open(self) -> Source:
        if self._is_folder:
            raise FileNotFoundError(errno.ENOENT, "No object has this prefix", self.name)
        return open_through_cache(self._object)

    def create(self, size: int, *, durable: bool) -> Sink:
        if self._is_folder:
            raise IsADirectoryError(errno.EISDIR, "Is a folder; name a file, or give shard_bytes", self.name)
        return RemoteSink(self._object, size)

    def write_bytes(self, data: bytes, *, durable: bool) -> None:
        self._object.put(data)

    def read_versioned(self, limit: int) -> tuple[bytes, object]:
        def read() -> tuple[bytes, object]:
            try:
                reply = self._object.get()
            except FileNotFoundError:
                return b"", None
            meta = reply.meta
            data = bytes(self._object.guarded(reply.bytes)) if meta["size"] <= limit else b""
            return data, {key: meta[key] for key in ("e_tag", "version") if meta[key]} or data

        return self._object.patiently(read)

    def write_if(self, version: object, data: bytes, *, durable: bool) -> bool:
        server = self._client.server
        condition = "create" if version is None else "update"
        is_bare = server.wants_bare_tags
        tries = 0
        while not isinstance(version, bytes) and condition not in server.lacks_conditions:  # bytes, if it has no tags
            try:
                self._object.put(data, mode=_put_mode(version, is_bare))
            except OSError as error:
                tries += 1
                if error.errno == errno.ENOSYS:
                    server.lacks_conditions.add(condition)
                    break
                is_conflict = error.errno in (errno.ESTALE, errno.EEXIST, errno.ENOENT) or status_of(error) == 409
                if not is_conflict and error.errno not in (errno.ETIMEDOUT, errno.ECONNRESET):
                    raise
                found, now = self.read_versioned(len(data))
                if now != version:
                    return found == data  # a request that got no reply may have taken effect
                if tries == _CONDITIONAL_TRIES:
                    raise
                if error.errno == errno.ESTALE:  # Ceph refuses its own tag unless the quotes are taken off
                    is_bare = not is_bare
            else:
                if condition == "update":
                    server.wants_bare_tags = is_bare
                return True
        return super().write_if(version, data, durable=durable)

    def list(self) -> list[str]:
        return sorted(self.list_states())

    def list_states(self) -> dict[str, FileState | None]:
        with suppress(FileNotFoundError):
            return self._object.states_inside()
        return {}

    def check_bucket_exists(self) -> None:
        """Raise FileNotFoundError for a missing bucket, which `list` takes for an empty one."""
        self._object.states_inside()

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            self._object.delete()


def _put_mode(version: object, is_bare: bool) -> object:
    """obstore's condition for a write over this version."""
    if not isinstance(version, dict):
        return "create"
    if is_bare and "e_tag" in version:
        return version | {"e_tag": version["e_tag"].removeprefix("W/").strip('"')}
    return version


class WebPath(Location):
    """Its neighbours get the same query, which may be a token for the whole folder."""

    pool = unbounded

    def __init__(self, url: SplitResult, options: dict[str, Any]) -> None:
        self._url, self._options = url, options
        self.name = url._replace(query="").geturl()
        self.key = self.name.removesuffix("/")
        self.basename = unquote(url.path.removesuffix("/").rpartition("/")[2])

    def child(self, relative: str) -> Self:
        path = f"{self._url.path.removesuffix('/')}/{quote(relative)}"
        return type(self)(self._url._replace(path=path), self._options)

    def parent(self) -> Self:
        return type(self)(self._url._replace(path=self._url.path.removesuffix("/").rpartition("/")[0]), self._options)

    def open(self) -> Source:
        return open_through_cache(RemoteObject(Client(self._url.geturl(), self._options), "", self.name))

    def list(self) -> list[str]:
        return []

    def check_writable(self) -> NoReturn:
        raise ValueError(f"{self.name} is on a web server, which can only be read; save to s3://, gs:// or az://")

    def create(self, size: int, *, durable: bool) -> Sink:
        self.check_writable()

    def write_bytes(self, data: bytes, *, durable: bool) -> None:
        self.check_writable()

    def remove(self) -> None:
        self.check_writable()
