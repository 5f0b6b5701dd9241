"""`dumps` and `loads`: one message as bytes, on the caller's thread."""

import math
from collections.abc import Sequence
from typing import Any

from asynctensor._errors import PlaceError
from asynctensor._formats.safetensors import reader as safetensors
from asynctensor._interop.frameworks.registry import NUMPY
from asynctensor._io.messages import decode
from asynctensor._io.messages.counting import Call
from asynctensor._io.messages.encode import Encoded, prepare
from asynctensor._io.messages.limit import Limit
from asynctensor._io.messages.outgoing import start_sending
from asynctensor._io.read.options import ReadOptions
from asynctensor._io.read.tree import TreeReader
from asynctensor._io.write.payload import CapturedPayload
from asynctensor._runtime.future import Future
from asynctensor._runtime.transfer import Transfer
from asynctensor._stores.file_object import BytesSource
from asynctensor._stores.stream.pump import MessageSink
from asynctensor._types import DTypeLike, Tree

_NAME = "the message"
_ROUTE = "bytes"


def dumps(tree: Tree, *, dtype: DTypeLike = None, checksum: bool = False) -> bytes:
    """Give the message that ``send`` would write for arrays on the host. The bytes are a safetensors file.

    This blocks the calling thread for as long as copying the arrays takes. If a transfer is still to fill one of them,
    it waits for that too.

    Args:
        tree: An array or a tree, as for ``save``.
        dtype: A floating-point dtype to cast the floating-point arrays to. Other arrays keep theirs.
        checksum: Whether to add checksums.

    Raises:
        TypeError: The tree has a leaf or a key that cannot be stored.
        FormatError: The format cannot hold the data.
        PlaceError: An array is on a device.

    Example:
        >>> body = at.dumps({"ids": np.arange(3), "request": 7})
    """
    with Call("dumps", "dumps") as call:
        message = prepare(tree, dtype, checksum, math.inf)
        if isinstance(message, Encoded):
            call.sent(message.tensor_bytes, _ROUTE)
            return message.data
        _check_on_host(message)
        sink = _Collector()
        job = call.new_job()
        start_sending(job, sink, message, checksum=checksum)
        Transfer(job).result()
        return sink.joined()


def _check_on_host(payload: CapturedPayload) -> None:
    for place in payload.captured.places:
        if not place.is_host:
            raise PlaceError(
                f"dumps takes arrays on the host, and one is on {place}; await tensor_copy(tree, 'cpu') first, "
                "or use send or iter_bytes"
            )


class _Collector(MessageSink):
    """For arrays whose values are still to come, which only a job can wait for."""

    route = _ROUTE

    def __init__(self) -> None:
        super().__init__(_NAME)
        self._by_offset: dict[int, bytes] = {}

    async def write(self, offset: int, views: Sequence[memoryview], halt: Future[None]) -> None:
        self._by_offset[offset] = b"".join(views)

    def joined(self) -> bytes:
        return b"".join(self._by_offset[offset] for offset in sorted(self._by_offset))


def loads(
    buffer: bytes | bytearray | memoryview, *, framework: str | None = None, max_bytes: int | str | None = None
) -> Any:
    """Give the tree in one message, as new arrays on the host, and verify it if it has checksums.

    This blocks the calling thread for as long as copying the arrays takes.

    Args:
        buffer: The bytes of one safetensors file, such as ``dumps`` gives.
        framework: The kind of the new arrays, as for ``receive``. The default is NumPy's.
        max_bytes: The most bytes that the message's tensors may have. By default there is no limit.

    Raises:
        FormatError: The message is malformed, damaged or cut short, or other bytes follow it.
        LimitError: The message is larger than ``max_bytes``.
        TypeError: ``buffer`` is not bytes.

    Example:
        >>> at.loads(at.dumps({"ids": np.arange(3), "request": 7}))
        {'ids': array([0, 1, 2]), 'request': 7}
    """
    if not isinstance(buffer, bytes | bytearray | memoryview):
        raise TypeError(f"loads takes bytes, not a {type(buffer).__name__}; load takes paths and files")
    limit = Limit(max_bytes)
    kind = decode.plain_framework(framework)
    reader = _reader(framework) if kind is None else None
    with Call("loads", "loads") as call:
        source = BytesSource(buffer, _NAME)
        limit.note_file_size(source.size)
        length = _header_length(source)
        limit.check_header(length, 0, _NAME)
        parsed = decode.parse(source.read(safetensors.PREFIX_BYTES, length), _NAME, kind or NUMPY, flat=False)
        if parsed.size != source.size:
            safetensors.read_table(source)  # it raises, and says which tensor is cut or where the message ends
        limit.check_data(parsed.size - parsed.start, _NAME)
        message = memoryview(buffer).cast("B")
        data = message[parsed.start :]
        decode.verify(parsed, [data], _NAME, offers_verify=False)
        if kind is not None and parsed.is_plain:
            tree = decode.tree_of(parsed, decode.copy_arrays(parsed, data, kind))
        else:
            tree = decode.decode(parsed, message, _NAME, reader or _reader(framework))
        call.received(len(data), _ROUTE)
        return tree


def _header_length(source: BytesSource) -> int:
    length = safetensors.header_length(source.read(0, min(source.size, safetensors.PREFIX_BYTES)), _NAME)
    if safetensors.PREFIX_BYTES + length > source.size:
        raise source.cut_short(source.size, safetensors.PREFIX_BYTES + length)
    return length


def _reader(framework: str | None) -> TreeReader:
    return TreeReader(ReadOptions(framework=framework, offered=(), from_peer=True))
