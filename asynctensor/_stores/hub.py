"""`hf://org/name[@revision][/path]` as a location. A file is fetched into huggingface_hub's cache when it is opened."""

import errno
import importlib.util
import os
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar
from urllib.parse import unquote

from asynctensor._runtime.threads import unbounded
from asynctensor._stores.base import Location, Sink, Source
from asynctensor._stores.local.path import LocalPath

T = TypeVar("T")

_OPTIONS = ("token", "cache_dir", "endpoint", "local_files_only")
_PART = r"\w(?:[\w.-]{0,94}\w)?"
_NAME = re.compile(
    rf"(?:(?P<kind>model|dataset|space|kernel)s/)?(?P<repo>{_PART}/{_PART})"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?",
    re.ASCII,
)
_LIST_SECONDS = 30


def locate_url(url: str, storage_options: Mapping[str, Any] | None) -> Location:
    if importlib.util.find_spec("huggingface_hub") is None:
        advice = "hf:// names need huggingface_hub: pip install 'asynctensor[hub]'"
        raise ModuleNotFoundError(advice, name="huggingface_hub")
    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a mapping, not a {type(storage_options).__name__}")
    options = dict(storage_options or {})
    if unknown := [key for key in options if key not in _OPTIONS]:
        raise ValueError(f"storage_options for hf:// are {', '.join(_OPTIONS)}, not {unknown[0]!r}")
    if not isinstance(token := options.get("token"), str | bool | None):
        raise TypeError(f"the token must be a str or a bool, not a {type(token).__name__}")
    if isinstance(token, str) and not re.fullmatch(r"[!-~]+", token):
        raise ValueError("the token in storage_options is empty, or has a space or a character that no token has")
    rest = url.partition("://")[2]
    if re.match(r"[^/]*:[^/]*@", rest) or "?" in rest:  # without the rest, which may hold a secret
        raise ValueError("hf:// names hold no login or query; give a token as storage_options or as HF_TOKEN")
    if rest.startswith("buckets/"):
        raise ValueError(f"{url} is in a bucket of the hub, and only repositories can be read; download it first")
    found = _NAME.fullmatch(rest)
    path = (found["path"] or "").removesuffix("/") if found else ""
    if not found or re.search(r"--|\.\.", found["repo"]) or (path and {"", ".", ".."} & set(path.split("/"))):
        raise ValueError(f"{url} is not a name on the hub; write hf://org/name[@revision][/path]")
    name = "hf://" + rest[: found.end("revision" if found["revision"] else "repo")]
    revision = found["revision"] and unquote(found["revision"])
    return HubPath(_Repository(name, found["repo"], found["kind"], revision, options), path)


class _Repository:
    """One load's view of it. The first file fixes the commit, so that shards never come from two."""

    def __init__(self, name: str, repo_id: str, kind: str | None, revision: str | None, options: dict[str, Any]):
        self.name = name
        self._options: dict[str, Any] = options | {"repo_id": repo_id, "repo_type": kind, "revision": revision}
        self.only_cached = False

    @cached_property
    def files(self) -> list[str]:
        from huggingface_hub import snapshot_download

        failure: OSError | None = None
        if not self._options.get("local_files_only"):
            try:
                return self._explained(self._files_on_hub)
            except ConnectionError as error:
                failure = error
        offline: dict[str, Any] = self._options | {"local_files_only": True}
        try:
            folder = Path(snapshot_download(**offline, allow_patterns=[]))
        except FileNotFoundError:
            reason = failure.strerror if failure else "local_files_only is set"
            kind = ConnectionError if failure and failure.errno != errno.ENOENT else FileNotFoundError
            raise kind(
                failure.errno if failure else errno.ENOENT, f"Not in the cache, and {reason}", self.name
            ) from None
        self._options, self.only_cached = offline, True
        return [each.relative_to(folder).as_posix() for each in folder.rglob("*") if each.is_file()]

    def _files_on_hub(self) -> list[str]:
        """`repo_info` may leave files out. But it takes a timeout, and gives the commit that all pages then show."""
        from huggingface_hub import HfApi
        from huggingface_hub.hf_api import RepoFile

        api = HfApi(endpoint=self._options.get("endpoint"), token=self._options.get("token"))
        which = {key: self._options[key] for key in ("repo_id", "repo_type", "revision")}
        which["revision"] = api.repo_info(**which, timeout=_LIST_SECONDS).sha
        return [each.path for each in api.list_repo_tree(**which, recursive=True) if isinstance(each, RepoFile)]

    def fetch(self, path: str) -> str:
        from huggingface_hub import hf_hub_download

        # By the revision's name at first, which has the cache note its commit for offline use.
        file: str = self._explained(lambda: hf_hub_download(filename=path, **self._options))
        self._options["revision"] = Path(file).parents[path.count("/")].name
        return file

    def _explained(self, action: Callable[[], T]) -> T:
        """A ConnectionError means that the hub gave no verdict. Its own errors quote signed URLs and headers."""
        from huggingface_hub import errors

        try:
            return action()
        except errors.HFValidationError as error:
            raise ValueError(f"{self.name} is not a name on the hub: {error}") from None
        except errors.OfflineModeIsEnabled:
            failure: OSError = ConnectionError(errno.ENOENT, "HF_HUB_OFFLINE is set")
        except errors.HfHubHTTPError as error:
            failure = self._refusal(error)
        except errors.LocalEntryNotFoundError as error:
            cause = error.__cause__
            is_refusal = isinstance(cause, errors.HfHubHTTPError)
            failure = self._refusal(cause) if is_refusal else _unreachable(cause or error)
        except Exception as error:
            if not type(error).__module__.startswith(("httpx", "httpcore", "requests")):
                raise
            failure = _unreachable(error)
        failure.filename = self.name
        raise failure

    def _refusal(self, error: Any) -> OSError:
        from huggingface_hub import errors

        status, token = error.response.status_code, self._which_token()
        if isinstance(error, errors.GatedRepoError):
            return OSError(errno.EACCES, f"The repository is gated; ask for access on its page. {token} was sent")
        if isinstance(error, errors.RevisionNotFoundError):
            return OSError(errno.ENOENT, f"The repository has no revision {self._options['revision']!r}")
        if isinstance(error, errors.EntryNotFoundError):
            return OSError(errno.ENOENT, "The repository lacks one of the files that it listed")
        # Without a token, the hub answers 401 for a repository that does not exist.
        if status == 404 or (status == 401 and "authorization" not in error.response.request.headers):
            return OSError(errno.ENOENT, f"The hub has no such repository, or it is private. {token} was sent")
        if status in (401, 403):
            return OSError(errno.EACCES, f"The hub answered {status}. {token} was sent, and gives no access")
        return ConnectionError(errno.EIO, f"the hub answered {status}")

    def _which_token(self) -> str:
        from huggingface_hub import get_token

        given = self._options.get("token")
        if isinstance(given, str):
            return "The token in storage_options"
        if given is False or get_token() is None:
            return "No token (HF_TOKEN)"
        return "The token in HF_TOKEN" if os.environ.get("HF_TOKEN") else "The token that `hf auth login` stored"


def _unreachable(error: BaseException) -> OSError:
    return ConnectionError(errno.EHOSTUNREACH, f"the hub could not be reached ({type(error).__name__})")


class HubPath(Location):
    pool = unbounded

    def __init__(self, repository: _Repository, path: str) -> None:
        self._repository, self._path = repository, path
        self.name = self.key = f"{repository.name}/{path}".removesuffix("/")
        self.basename = path.rpartition("/")[2]

    def child(self, relative: str) -> Self:
        return type(self)(self._repository, f"{self._path}/{relative}".removeprefix("/"))

    def parent(self) -> Self:
        return type(self)(self._repository, self._path.rpartition("/")[0])

    def open(self) -> Source:
        if self._path in self._repository.files:
            return LocalPath(self._repository.fetch(self._path), self.name).open()
        if not self._path or self.list():
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), self.name)
        where = "cache, and the hub was not asked or gave no answer" if self._repository.only_cached else "repository"
        raise FileNotFoundError(errno.ENOENT, f"No such file or folder in the {where}", self.name)

    def list(self) -> list[str]:
        prefix = self._path and f"{self._path}/"
        inside = (each.removeprefix(prefix) for each in self._repository.files if each.startswith(prefix))
        return sorted({each.partition("/")[0] for each in inside})

    def check_writable(self) -> NoReturn:
        raise ValueError(f"{self.name} can only be read; save to a folder, and upload that with huggingface_hub")

    def create(self, size: int, *, durable: bool) -> Sink:
        self.check_writable()

    def write_bytes(self, data: bytes, *, durable: bool) -> None:
        self.check_writable()

    def remove(self) -> None:
        self.check_writable()
