"""The calls that we make to obstore. All of them block, so they run on threads that may wait for a peer."""

import errno
import os
import re
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import lru_cache
from operator import methodcaller
from typing import Any, TypeVar
from urllib.parse import urlsplit

from asynctensor._runtime.fork import after_fork
from asynctensor._stores import descriptors
from asynctensor._stores.base import FileState, Halted
from asynctensor._stores.remote.errors import OddKey, translated
from asynctensor._stores.remote.probe import probe
from asynctensor._stores.remote.server import server_at, write_retries

T = TypeVar("T")

_VARIABLE_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_", "ab": "AZURE_"}  # by how the scheme starts
_CLIENT_SETTING = re.compile(
    r"(?:aws_|google_|azure_)?(allow_http|allow_invalid_certificates|default_content_type|http[12]_only"
    r"|http2_keep_alive_(?:interval|timeout|while_idle)|pool_max_idle_per_host|(?:connect_|read_|pool_idle_)?timeout"
    r"|proxy_(?:url|ca_certificate|excludes)|randomize_addresses|user_agent)",
    re.IGNORECASE,
)
_ENDPOINT = re.compile(r"(?<!metadata_)(?<!msi_)(endpoint|base_url)", re.IGNORECASE)
_SECRET_WORDS = ("key", "secret", "token", "password", "authorization", "cookie", "service_account", "proxy_url")
# obstore's default of 30 s covers the body too. A download may be long, so only silence ends it.
_READ_TIMEOUTS = {"timeout": "7d", "read_timeout": "30s"}
_WRITE_TIMEOUT = timedelta(minutes=5)  # a request is repeated with its first signature, which S3 takes for 15
_HIDDEN_NAMES = (".metadata", ".asynctensor.claim")  # the only ones before "0" that are looked for in a listing


def checked_options(storage_options: Mapping[str, Any] | None) -> dict[str, Any]:
    """A copy, as keywords of `obstore.store.from_url`."""
    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a mapping, not a {type(storage_options).__name__}")
    options = dict(storage_options or {})
    options = {**(options.pop("config", None) or {}), **options}
    options["client_options"] = dict(options.get("client_options") or {})
    if not isinstance(headers := options["client_options"].get("default_headers", {}), Mapping):
        raise TypeError(f"default_headers must be a mapping, not a {type(headers).__name__}")
    options["client_options"] |= _client_settings(options)
    return {key: value for key, value in options.items() if not _CLIENT_SETTING.fullmatch(str(key))}


def _client_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """obstore takes these among a store's options and variables, but forgets them when it gets `client_options`."""
    return {found[1].lower(): value for key, value in config.items() if (found := _CLIENT_SETTING.fullmatch(str(key)))}


@dataclass(frozen=True)
class _Recipe:
    """What makes a store. Equal ones share connections and fetched credentials."""

    url: str
    identity: Hashable
    options: dict[str, Any] = field(compare=False)


class _Runtime:
    """obstore's threads do not survive a fork, and a request in the child would wait for them for ever."""

    started = False
    lost = False


@after_fork
def _note_fork() -> None:
    _Runtime.lost = _Runtime.started


@lru_cache(maxsize=32)
def _store_for(recipe: _Recipe) -> Any:
    import obstore  # importing only its submodule would not wait for another thread that is importing the package

    # `from_url` would take a cloud's https URL for a bucket, drop its signature and look for credentials.
    make: Callable[..., Any] = obstore.store.HTTPStore.from_url if _is_web(recipe.url) else obstore.store.from_url
    return make(recipe.url, **recipe.options)


class Client:
    """A bucket, or one file on a web server. It connects at its first request."""

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self.url, self.is_web = url, _is_web(url)
        self.options = options.copy()
        self.cache_dir: str | None = self.options.pop("cache_dir", None)  # the only one that is not obstore's
        prefix = _VARIABLE_PREFIXES.get(url[:2], ())
        self._variables = {name: os.environ[name] for name in os.environ if name.startswith(prefix)}
        self.endpoints = [str(value) for key, value in (self._variables | options).items() if _ENDPOINT.search(key)]
        self.server = server_at((urlsplit(url).netloc if self.is_web else url, *self.endpoints))
        self.retries = options.get("retry_config")  # the caller's, which obstore then applies to reads too

    def store(self, *, writing: bool, in_parts: bool = False) -> Any:
        """obstore repeats only the requests of an upload `in_parts`. It would repeat a 501 too, for minutes."""
        _Runtime.started = True
        given = _client_settings(self._variables) | self.options["client_options"]
        timeouts = {"timeout": _WRITE_TIMEOUT} if writing else _READ_TIMEOUTS
        defaults: dict[str, Any] = {} if "timeout" in given else dict(timeouts)
        if any(each.lower().startswith("http://") for each in (self.url, *self.endpoints)):
            defaults["allow_http"] = True  # the caller wrote it out
        if self.is_web:  # each file has a store, and so idle connections, of its own
            defaults["pool_max_idle_per_host"] = str(max(1, descriptors.limit() // 128))
        if self.retries is None:
            retries = write_retries(_WRITE_TIMEOUT) if in_parts else {"max_retries": 0}
        elif writing:
            retries = {"retry_timeout": write_retries(_WRITE_TIMEOUT)["retry_timeout"], **self.retries}
        else:
            retries = self.retries
        options = self.options | {"client_options": defaults | given, "retry_config": retries}
        if self.url.startswith("s3") and not any("bulk_delete" in key.lower() for key in self._variables | options):
            options["disable_bulk_delete"] = True  # we remove one key at a time, and some stores lack the bulk call
        return _store_for(_Recipe(self.url, _frozen([options, self._variables]), options))

    def secrets(self) -> Iterator[str]:
        headers = self.options["client_options"].get("default_headers") or {}
        named = (self._variables | self.options | self.options["client_options"] | dict(headers)).items()
        values = [value for key, value in named if any(word in key.lower() for word in _SECRET_WORDS)]
        yield from (each for each in (urlsplit(self.url).query, *values) if isinstance(each, str) and len(each) > 3)


class RemoteObject:
    def __init__(self, client: Client, path: str, name: str) -> None:
        self.client, self.path, self.name = client, path, name
        self._never = threading.Event()

    def guarded(self, action: Callable[[], T]) -> T:
        """Whatever touches obstore goes through here."""
        if _Runtime.lost:
            advice = "URLs cannot be used in a fork of a process that has used them; start workers with 'spawn'"
            raise OSError(errno.ENOTSUP, advice, self.name)
        return translated(action, self.name, self.client.secrets())

    def patiently(
        self,
        read: Callable[[], T],
        closed: threading.Event | None = None,
        *,
        first: bool = False,
        short_reply: tuple[int, ...] = (errno.EPROTO,),
    ) -> T:
        """All that only reads goes through here. Once `closed` is set, it raises Halted rather than try again."""
        client, closed = self.client, closed or self._never

        def attempt() -> T:
            with client.server.reads:
                if closed.is_set():
                    raise Halted
                return read()

        def asked_pause() -> float:
            return probe(client.url, client.options["client_options"]).pause if client.is_web else 0.0

        self.guarded(lambda: None)  # in a fork, the server's locks may be held for ever
        through_outage = client.retries is None  # or else obstore has retried as the caller asked
        return client.server.patiently(
            attempt, asked_pause, closed, first=first, through_outage=through_outage, short_reply=short_reply
        )

    def redirected(self) -> "RemoteObject":
        """The same file at the end of its redirects."""
        options = self.client.options
        found = probe(self.client.url, options["client_options"])
        if found.url == self.client.url:
            return self
        client_options = options["client_options"] | {"default_headers": found.headers}
        return RemoteObject(Client(found.url, options | {"client_options": client_options}), "", self.name)

    def get(self, **options: object) -> Any:
        return self.guarded(lambda: self.client.store(writing=False).get(self.path, options=options))

    def put(self, data: bytes, **options: object) -> None:
        self._change(lambda store: store.put(self.path, data, use_multipart=False, **options))

    def put_in_parts(self, pieces: Iterator[bytes], part_bytes: int, at_once: int) -> None:
        options = {"use_multipart": True, "chunk_size": part_bytes, "max_concurrency": at_once}
        self.guarded(lambda: self.client.store(writing=True, in_parts=True).put(self.path, pieces, **options))

    def delete(self) -> None:
        self._change(lambda store: store.delete(self.path))

    def _change(self, request: Callable[[Any], object]) -> None:
        """Repeat a write of one request through an outage. It takes no turn among the reads, which it could stall."""
        self.guarded(lambda: None)  # as in `patiently`
        self.client.server.patiently(
            lambda: self.guarded(lambda: request(self.client.store(writing=True))),
            lambda: 0.0,
            self._never,
            first=False,
            through_outage=self.client.retries is None,
            short_reply=(errno.EPROTO,),
        )

    def states_inside(self) -> dict[str, FileState | None]:
        prefix = self.path and f"{self.path}/"
        try:
            found = self._ask(lambda store: store.list_with_delimiter(self.path or None))
        except OddKey as error:
            if error.key >= f"{prefix}0":
                raise
            return self._states_past_odd_keys(prefix)
        states: dict[str, FileState | None] = dict.fromkeys(found["common_prefixes"])
        for each in found["objects"]:
            states[each["path"]] = FileState(each["size"], each["e_tag"])
        states.pop(self.path, None)  # a marker of the folder itself
        return {path.rpartition("/")[2]: state for path, state in states.items()}

    def _states_past_odd_keys(self, prefix: str) -> dict[str, FileState | None]:
        """A key such as run//log or run/./log fails the page that holds it. Those sort before every digit and letter.

        So this lists from there on, which obstore can do only through all the folders below.
        """
        found = self._ask(lambda store: store.list(self.path or None, offset=f"{prefix}0").collect())
        for name in _HIDDEN_NAMES:
            with suppress(FileNotFoundError):
                found.append(self._ask(methodcaller("head", prefix + name)))
        states: dict[str, FileState | None] = {}
        for each in found:
            name, is_deeper, _ = each["path"].removeprefix(prefix).partition("/")
            states[name] = None if is_deeper else FileState(each["size"], each["e_tag"])
        return states

    def _ask(self, request: Callable[[Any], T]) -> T:
        return self.patiently(lambda: self.guarded(lambda: request(self.client.store(writing=False))))


def _is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def _frozen(value: object) -> Hashable:
    if isinstance(value, Mapping):
        return frozenset((key, _frozen(each)) for key, each in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return value if isinstance(value, Hashable) else id(value)  # the recipe keeps it alive
