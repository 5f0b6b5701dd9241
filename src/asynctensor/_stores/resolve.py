"""Turn what a caller gave as a source or destination into a location."""

import os
import re
from collections.abc import Mapping
from typing import Any

from asynctensor._stores.base import Location
from asynctensor._stores.local import LocalPath

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")


def locate(target: Any, storage_options: Mapping[str, Any] | None = None) -> Location | None:
    """None for what is neither a path nor a URL."""
    if isinstance(target, Location):
        return target
    text = os.fsdecode(target) if isinstance(target, str | os.PathLike) else None
    url = _URL.match(text) if text is not None else None
    if text is not None and url is not None and url[1].lower() != "file":
        from asynctensor._stores.remote import locate_remote

        return locate_remote(text, storage_options)
    if storage_options:
        raise ValueError("storage_options are for URLs such as s3://bucket/key, not for local files")
    if text is not None and url is not None:
        from urllib.parse import unquote, urlsplit

        parts = urlsplit(text)
        if parts.netloc not in ("", "localhost") or "?" in text or "#" in text:
            raise ValueError(f"{text} is not a local file's URL; write file:///absolute/path, with ? and # escaped")
        text = unquote(parts.path)
    return None if text is None else LocalPath(text)
