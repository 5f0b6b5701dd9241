"""The digest that guards the header of a safetensors file that we wrote.

Other tools copy metadata into files that they rewrite, where our digests no longer hold. They also
write JSON their own way, so our header has two traits that theirs lack: a space before its first
colon, and long padding. Either trait with either marker key demands a valid digest, and so no
single flipped bit makes one of our files pass as foreign.
"""

from collections.abc import Mapping

import xxhash

from asynctensor._errors import ChecksumError, FormatError

VERSION = 1
VERSION_KEY = "asynctensor.version"
DIGEST_KEY = "asynctensor.digest"
CONTENT_KEY = f"asynctensor.v{VERSION}"
OPENING = b'{"__metadata__" :'
BLANK_DIGEST = "0" * 16
LEAST_PADDING = 16
_FOREIGN_PADDING = 7  # the most that the reference writer adds


def _field(digest: str) -> bytes:
    return f'"{DIGEST_KEY}":"{digest}"'.encode(errors="replace")


def _digest(blank_header: bytes) -> str:
    state = xxhash.xxh3_64()
    state.update(blank_header)
    return state.hexdigest()


def seal(header: bytes) -> bytes:
    """`header` is the padded JSON, with a blank digest."""
    return header.replace(_field(BLANK_DIGEST), _field(_digest(header)), 1)


def is_sealed(header: bytes, metadata: Mapping[str, str], what: str) -> bool:
    """False for another program's header. Raises for one of ours that is damaged or too new."""
    if not (header.startswith(OPENING) or header.endswith(b" " * (_FOREIGN_PADDING + 1))):
        return False
    if VERSION_KEY not in metadata and DIGEST_KEY not in metadata:
        return False
    version = metadata.get(VERSION_KEY, str(VERSION))
    if version != str(VERSION):
        raise FormatError(
            f"{what} says that it has format version {version:.20}, and this release of asynctensor reads version "
            f"{VERSION}; upgrade asynctensor, unless the header is damaged"
        )
    digest = metadata.get(DIGEST_KEY, "")
    if digest != _digest(header.replace(_field(digest), _field(BLANK_DIGEST), 1)):
        raise ChecksumError(f"the header of {what} is damaged: it does not match its checksum")
    return True
