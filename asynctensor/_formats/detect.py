"""Recognise a file by its content, whatever its name: hand it to the reader of its format, or say what it is."""

import re
from collections.abc import Callable

from asynctensor._errors import FormatError
from asynctensor._formats.limits import Budget
from asynctensor._formats.registry import FORMATS, SAFETENSORS, Format, format_titles
from asynctensor._formats.table import ByteRanges, Table

Sibling = Callable[[str], ByteRanges | None]  # opens the file that has the same stem and this suffix, if there is one

_HEAD_BYTES = 4096
_DOWNLOAD = "the download probably failed"
_FETCH = "run `git lfs pull` in its repository, or use the URL that downloads it"
_RESAVE = "if you trust it, read it with torch.load(weights_only=False) and save it again"
_UNPACK = "unpack it first"
_CONVERT = "convert it with the tools of that format"
# Protobuf: a value with a name and a tensor, which has dims and the name of its type.
_MINDSPORE = (
    rb"\x0a.{1,5}\x0a.{1,2}[^\0-\x1f]+\x12.{1,5}(\x08[\x80-\xff]*[\0-\x7f])*\x12.(B?Float|U?Int|Bool|Complex|str)"
)

# What gets mistaken for a file of tensors. They are tried in order on the start of a file that no format claims.
_MISTAKES = [
    (rb"version https://(git-lfs|hawser)", f"a Git LFS pointer, not the file that it points to; {_FETCH}"),
    (rb"/annex/objects/", "a git-annex pointer, not the file that it points to; run `git annex get`"),
    (rb"(?i)(\xef\xbb\xbf)?\s*(<[?!].*)?<(!doctype html|html|head|body)", f"an HTML page; {_DOWNLOAD}"),
    (rb"(\xef\xbb\xbf)?\s*<(\?xml|Error>)", f"an XML document, such as a server's error; {_DOWNLOAD}"),
    (rb'[^{]{0,8}\{\s*"base_code"', "the JSON of a Paddle program; its tensors are in the .pdiparams beside it"),
    (rb'(\xef\xbb\xbf)?\s*\{.*"weight_map"', "a shard index; give its path or URL, so that the shards can be found"),
    (rb"\x1f\x8b\x08", f"compressed with gzip; {_UNPACK}"),
    (rb"\x28\xb5\x2f\xfd", f"compressed with zstd; {_UNPACK}"),
    (rb"\xfd7zXZ\0", f"compressed with xz; {_UNPACK}"),
    (rb"BZh[1-9]1AY", f"compressed with bzip2; {_UNPACK}"),
    (rb"7z\xbc\xaf\x27\x1c", f"a 7-Zip archive; {_UNPACK}"),
    (rb"(?=.{257}ustar)(.{512})*sys_info\0", f"a tar file of PyTorch 0.1; {_RESAVE}"),
    (rb".{257}ustar[\0 ]", f"a tar archive; {_UNPACK}"),
    (rb"GGUF", f"a GGUF model; {_CONVERT}"),
    (rb"\x89HDF\r\n", f"an HDF5 file, such as Keras writes; {_CONVERT}"),
    (rb".{4}TFL3", f"a TensorFlow Lite model; {_CONVERT}"),
    (rb".{4}FT[0-9]{2}", f"an ExecuTorch .ptd file; {_CONVERT}"),
    (rb".{4}ET[0-9]{2}", f"an ExecuTorch program; {_CONVERT}"),
    (_MINDSPORE, f"a MindSpore checkpoint; {_CONVERT}"),
    (rb"PAR1", f"a Parquet table; {_CONVERT}"),
    (rb"\x08[\x03-\x1f][\x12\x3a][^\0]", f"probably an ONNX model; {_CONVERT}"),
    (rb"\x0a.{1,5}\x08\0\x10[\xff\0]", "a Paddle program; its tensors are in the .pdiparams beside it"),
    (rb"\0{20}", "all zeros at its start; it may not have been written or downloaded completely"),
]


class DetectedFile:
    """What a reader is given. It keeps the first bytes, which spares a second request for them."""

    def __init__(self, file: ByteRanges, sibling: Sibling, budget: Budget | None) -> None:
        self._file = file
        self.name = file.name
        self.size = file.size
        self.sibling = sibling
        self.budget = budget or Budget(file.name, file.size)
        self.head = file.read(0, min(file.size, _HEAD_BYTES)) if file.size else b""

    def read(self, offset: int, nbytes: int) -> bytes:
        if offset + nbytes <= len(self.head) or nbytes == 0:
            return self.head[offset : offset + nbytes]
        return self._file.read(offset, nbytes)


def read_table(file: ByteRanges, sibling: Sibling, budget: Budget | None = None) -> Table:
    """Give a `budget` for one of several files."""
    detected = DetectedFile(file, sibling, budget)
    table: Table = _format_of(file, detected.head).load().read_table(detected)
    return table


def _format_of(file: ByteRanges, head: bytes) -> Format:
    for format in FORMATS:
        if re.match(format.signature, head, re.DOTALL):
            return format
    if (mistake := _describe_mistake(head)) is not None:
        raise FormatError(f"{file.name} is {mistake}")
    if head[4:8] == bytes(4) or head[8:10] == b'{"':  # a plausible length or a plausible header, but not both
        return SAFETENSORS
    raise FormatError(
        f"{file.name} is not a {format_titles()} file: it has {file.size} bytes, and starts with {head[:16].hex(' ')}"
    )


def describe_prefix(prefix: bytes) -> str | None:
    """For a stream, which is read only if it is safetensors: what else its first 8 bytes show it to be."""
    if not any(prefix[4:]):
        return None
    if title := next((each.title for each in FORMATS if re.match(each.signature, prefix, re.DOTALL)), None):
        title = "zip archive, such as torch.save and numpy.savez write" if prefix[:2] == b"PK" else f"{title} file"
        return f"a {title}; load reads that from bytes, or from a file that can seek"
    if re.fullmatch(rb"(\xef\xbb\xbf)?[\s -~]+", prefix):
        return f"text, such as an error page or a Git LFS pointer; it starts with {prefix!r}"
    return next((text for pattern, text in _MISTAKES if _UNPACK in text and re.match(pattern, prefix, re.DOTALL)), None)


def _describe_mistake(head: bytes) -> str | None:
    """What follows "the file is" in a message, given the file's first bytes."""
    if not head:
        return "empty (0 bytes); its download or save may not have finished"
    for pattern, description in _MISTAKES:
        if re.match(pattern, head, re.DOTALL):
            return description
    text = head.decode("utf-8-sig", "replace")[:256]  # short of the end, which may cut a character
    if re.search("[\0-\x08\x0e-\x1f\ufffd]", text):
        return None
    kind = "JSON" if text.lstrip().startswith(("{", "[")) else "text"
    return f"{kind}, not a file of tensors; it starts with {text[:60]!r}"
