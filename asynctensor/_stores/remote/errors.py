"""obstore's errors as the system's. Its own quote whole URLs and replies, which may hold secrets."""

import errno
import re
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")

_STATUS = re.compile(r"non-2xx status code: (\d{3})([A-Za-z ]*)")
_SERVICE_CODE = re.compile(r"<Code>([A-Za-z.]{1,64})</Code>")
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://\S+")
_ERRNO_OF_STATUS = {
    401: errno.EACCES,
    403: errno.EACCES,
    404: errno.ENOENT,
    410: errno.ENOENT,
    412: errno.ESTALE,
    416: errno.ERANGE,
    501: errno.ENOSYS,
    507: errno.ENOSPC,
}
_ERRNO_OF_CLASS = {
    "FileNotFoundError": errno.ENOENT,
    "PermissionDeniedError": errno.EACCES,
    "UnauthenticatedError": errno.EACCES,
    "PreconditionError": errno.ESTALE,
    "AlreadyExistsError": errno.EEXIST,
    "NotImplementedError": errno.ENOSYS,
}
# For failures without a status, by what obstore says of them. The first match counts.
_FAULTS = (
    (r"RangeNotSupported|NotPartial", errno.ESPIPE, "The server does not serve ranges"),
    (r"MissingContentLength", errno.ENOTSUP, "The server sends no Content-Length; download the file first"),
    (r"ConnectionRefused", errno.ECONNREFUSED, "The server refused the connection"),
    (r"TimedOut|kind: Timeout", errno.ETIMEDOUT, "The server did not answer in time"),
    (r"InvalidCertificate", errno.EIO, "The server's certificate is not trusted"),
    (r"dns error", errno.EHOSTUNREACH, "The server's name could not be resolved"),
    (r"UnexpectedRange", errno.EPROTO, "The server sent another range than was asked for"),
    (r"kind: Body|kind: Decode", errno.EPROTO, "The connection was cut in the middle of a reply"),
    (r"kind: (Connect|Request|Interrupted)\b", errno.ECONNRESET, "The connection failed, or ended before a reply"),
)
_PASSING = (errno.ECONNREFUSED, errno.ECONNRESET, errno.ETIMEDOUT, errno.EHOSTUNREACH)
# The service's own code says more than the status, which is 400 for these.
_ERRNO_OF_CODE = {
    "NotImplemented": errno.ENOSYS,
    "RequestTimeout": errno.ETIMEDOUT,
    "IncompleteBody": errno.ECONNRESET,
}
_ODD_KEY = re.compile(r'Path "(.*?)" contained empty path segment|Error parsing Path "(.*?)": ', re.DOTALL)


class OddKey(OSError):
    """A listing met a key that obstore has no name for, and so gave nothing."""

    key = ""


def status_of(error: OSError) -> int | None:
    """The HTTP status that the server answered with, or None if the failure was not an answer."""
    return getattr(error, "status", None)


def is_passing(error: OSError) -> bool:
    """Whether an outage or a rate limit would cause it."""
    status = status_of(error)
    if status is None or status == 400:
        return error.errno in _PASSING
    return status in (408, 429) or (status >= 500 and status not in (501, 507))


def translated(action: Callable[[], T], name: str, secrets: Iterable[str]) -> T:
    """Call `action`. What it raises is not even the context of the error that takes its place."""
    try:
        return action()
    except Exception as error:
        replacement = _replacement(error, name, secrets)
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # Rust's, which would pass by every `except Exception`
            raise
        replacement = ValueError(
            f"obstore could not make a request for {name}; check the endpoint, which must be a whole URL, and "
            "the credentials and the region, which must have no line breaks"
        )
    raise replacement


def _replacement(error: Exception, name: str, secrets: Iterable[str]) -> Exception:
    text, kind = str(error), type(error).__name__
    if status := _STATUS.search(text):
        detail = f" ({code[1]})" if (code := _SERVICE_CODE.search(text)) else ""
        message = f"The server answered {status[1]}{status[2].rstrip()}{detail}"
        number = _ERRNO_OF_STATUS.get(int(status[1]), errno.EIO)
        if code is not None:
            number = _ERRNO_OF_CODE.get(code[1], number)
        refusal = OSError(number, message, name)
        # A class of our own would lose the one that OSError picks by the errno, such as FileNotFoundError.
        refusal.status = int(status[1])  # type: ignore[attr-defined]
        return refusal
    if found := _ODD_KEY.search(text):
        key = found[1] or found[2]
        problem = "has an empty, '.' or '..' part, or a control character"
        odd = OddKey(errno.EILSEQ, f"The key {key!r:.300} {problem}, and obstore cannot handle it; rename it", name)
        odd.key = key
        return odd
    for pattern, number, message in _FAULTS:
        if re.search(pattern, text):
            return OSError(number, message, name)
    for secret in secrets:
        text = text.replace(secret, "***")
    summary = _URL.sub("the server", text.partition("\n")[0])
    if isinstance(error, ValueError | TypeError) or kind in ("UnknownConfigurationKeyError", "InvalidPathError"):
        return ValueError(f"the URL or the storage_options of {name} are not valid: {summary:.300}")
    return OSError(_ERRNO_OF_CLASS.get(kind, errno.EIO), f"{summary:.300}", name)
