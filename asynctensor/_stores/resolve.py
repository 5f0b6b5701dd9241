"""Turn a path or URL into a location. docs/internals/extending.md shows how to add a store."""

import os
import re
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from asynctensor._stores.base import Location
from asynctensor._stores.local.path import LocalPath

# The URL schemes of each store, of which messages name the first, and the module of this package that has its
# `locate_url`. That is imported on first use.
STORES = [
    (["s3", "s3a"], "remote.path"),
    (["gs"], "remote.path"),
    (["az", "azure", "abfs", "abfss"], "remote.path"),
    (["https", "http"], "remote.path"),
    (["hf"], "hub"),
]

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_COLLAPSED_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/(?!/)")  # what `pathlib` makes of one
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.)(@[^/]+)?", re.ASCII)
_FILE_SUFFIX = re.compile(r"\.(safetensors|bin|pth?|ckpt|np[yz]|json|pkl|pd\w+)$")


def suggest_hub(error: FileNotFoundError, location: Location) -> None:
    """For a missing path that reads like a model's name."""
    if location.is_local and _HUB_NAME.fullmatch(location.name) and not _FILE_SUFFIX.search(location.name):
        error.strerror = f"{error.strerror} (for a model on the Hugging Face Hub, write hf://{location.name})"
        error.args = error.errno, error.strerror  # each waiter's copy is made from these


def is_remote(target: object) -> bool:
    """Whether it is the URL of something other than a local file."""
    url = _URL.match(os.fsdecode(target)) if isinstance(target, str | os.PathLike) else None
    return url is not None and url[1].lower() != "file"


def locate(target: object, storage_options: Mapping[str, Any] | None = None) -> Location | None:
    """None for what is neither a path nor a URL."""
    if isinstance(target, Location):
        return target
    text = os.fsdecode(target) if isinstance(target, str | os.PathLike) else None
    if text is not None and (collapsed := _COLLAPSED_URL.match(text)):
        raise ValueError(  # without the rest, which may hold a secret
            f"a path that starts with {collapsed[0]} looks like a URL that went through pathlib; pass "
            f"{collapsed[0]}/... as a str, or give a local folder of that name by its absolute path"
        )
    if text is not None and is_remote(text):
        return _locate_in_store(text, storage_options)
    if storage_options:
        raise ValueError("storage_options are for URLs such as s3://bucket/key, not for local files")
    if text is not None and _URL.match(text):
        from urllib.parse import unquote, urlsplit

        parts = urlsplit(text)
        if parts.netloc not in ("", "localhost") or "?" in text or "#" in text:
            raise ValueError(f"{text} is not a local file's URL; write file:///absolute/path, with ? and # escaped")
        text = unquote(parts.path)
    return None if text is None else LocalPath(os.path.expanduser(text))


def locate_root(root: object, storage_options: Mapping[str, Any] | None = None) -> Location:
    """Locate a folder that must be listed and written, as the root of checkpoints or of published weights is."""
    location = locate(root, storage_options)
    if location is None:
        raise TypeError(f"root must be the path or URL of a folder, not a {type(root).__name__}")
    try:
        location.check_writable()
    except ValueError:  # or it would seem empty, which a program takes as leave to start afresh
        raise ValueError(
            f"{location.name} is on a web server, where a root can be neither listed nor written; "
            "give a folder, or an s3://, gs:// or az:// URL"
        ) from None
    return location


def _locate_in_store(url: str, storage_options: Mapping[str, Any] | None) -> Location:
    scheme = url.partition("://")[0].lower()
    for schemes, module in STORES:
        if scheme in schemes:
            location: Location = import_module(f"asynctensor._stores.{module}").locate_url(url, storage_options)
            return location
    known = ", ".join(f"{schemes[0]}://" for schemes, _ in STORES)
    raise ValueError(f"{scheme}:// is not a known kind of URL; use {known} or a path")
