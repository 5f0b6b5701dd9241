"""The verbs for byte streams. Each reads or writes exactly one message, and runs on the caller's event loop.

Those that send are plain functions, so that they take their arrays at the call even if a task awaits them later.
"""

import math
from collections.abc import AsyncIterator, Coroutine, Iterable, Sequence
from functools import partial
from typing import Any

from asynctensor._engine.pipeline import SMALL_BYTES, Pipeline
from asynctensor._formats.table import Table, checked_nbytes
from asynctensor._interop.frameworks.registry import is_array
from asynctensor._io.messages.counting import Call
from asynctensor._io.messages.encode import prepare, record_payload
from asynctensor._io.messages.incoming import Message, await_deposit
from asynctensor._io.messages.limit import Limit
from asynctensor._io.messages.outgoing import iterate_message, send_message
from asynctensor._io.read.options import Missing, ReadOptions
from asynctensor._io.read.selection import Rename
from asynctensor._io.read.slices import Slices
from asynctensor._io.read.tree import TreeReader
from asynctensor._io.sources.catalog import Catalog, OpenFile
from asynctensor._runtime.arguments import whole_number
from asynctensor._stores.stream.pump import StreamSink, StreamSource
from asynctensor._trees.walk import Slot
from asynctensor._types import Array, DTypeLike, PlaceLike, Tree
from asynctensor.layout._dims import checked_shape


def tensor_to_stream(stream: object, array: Array) -> Coroutine[Any, Any, None]:
    """Write one array to a byte stream, as Paddle's bare tensor record.

    Args:
        stream: A byte stream of anyio or trio, an asyncio ``StreamWriter``, a socket or a binary file object.
        array: The array, on any place.

    Raises:
        TypeError: ``stream`` is not a byte stream, or ``array`` is not one array.
        FormatError: The record cannot hold the array's dtype.

    Example:
        >>> await at.tensor_to_stream(stream, np.arange(12.0).reshape(3, 4))
    """
    from asynctensor._formats.paddle.record import encode_bare_header

    sink = StreamSink(stream)
    if not is_array(array):
        raise TypeError(f"tensor_to_stream takes one array, not a {type(array).__name__}; send takes trees")
    payload = record_payload(array)
    header = encode_bare_header(payload.entries[0].dtype, payload.entries[0].shape, "the array")
    return send_message(sink, payload, record_header=header)


def send(stream: object, tree: Tree, *, dtype: DTypeLike = None, checksum: bool = False) -> Coroutine[Any, Any, None]:
    """Write an array or a tree to a byte stream, as one message. The bytes are a safetensors file.

    Concurrent sends on one stream go out whole, one after another. If the connection fails, the stream's own exception
    is raised. The message has the values of this call, and is written when the result is awaited. Leave arrays of more
    than 1 MiB in all unchanged until then.

    Args:
        stream: A byte stream of anyio or trio, an asyncio ``StreamWriter``, a socket or a binary file object. It may
            also be a WebSocket of Starlette or aiohttp, or aiohttp's prepared ``StreamResponse``.
        tree: An array or a tree, as for ``save``.
        dtype: A floating-point dtype to cast the floating-point arrays to. Other arrays keep theirs.
        checksum: Whether to send checksums. The arrays are then read twice, since the checksums come first.

    Raises:
        TypeError: ``stream`` is not a byte stream, or the tree has a leaf or a key that cannot be stored.
        FormatError: The format cannot hold the data.

    Example:
        >>> await at.send(stream, {"logits": logits, "request": 7})
    """
    sink = StreamSink(stream)
    return send_message(sink, prepare(tree, dtype, checksum, SMALL_BYTES), checksum=checksum)


def iter_bytes(tree: Tree, *, dtype: DTypeLike = None, checksum: bool = False) -> AsyncIterator[bytes]:
    """Give the bytes of the message that ``send`` would write, piece by piece, as the body of an HTTP request.

    Leave arrays of more than 1 MiB in all unchanged until the iterator has ended or been closed. It can be used once.

    Args:
        tree: An array or a tree, as for ``save``.
        dtype: A floating-point dtype to cast the floating-point arrays to. Other arrays keep theirs.
        checksum: Whether to add checksums. The arrays are then read twice, since the checksums come first.

    Returns:
        An async iterator of ``bytes``, for ``content=`` in httpx or ``data=`` in aiohttp.

    Raises:
        TypeError: The tree has a leaf or a key that cannot be stored.
        FormatError: The format cannot hold the data.

    Example:
        >>> response = await client.post(url, content=at.iter_bytes({"pixels": pixels}))
    """
    return iterate_message(prepare(tree, dtype, checksum, SMALL_BYTES), checksum=checksum)


async def tensor_from_stream(
    stream: object,
    place: PlaceLike = "cpu",
    *,
    seek: int = 0,
    shape: Sequence[int] | None = None,
    framework: str | None = None,
    max_bytes: int | str | None = None,
) -> Any:
    """Read one of Paddle's bare tensor records, and leave the stream after it.

    Args:
        stream: A byte stream of anyio or trio, an asyncio ``StreamReader``, a socket or a binary file object.
        place: Where new arrays go, such as ``"cpu"``, ``"pinned"`` or ``"cuda:0"``.
        seek: The first element to read, counted in the flattened tensor. It needs ``shape``.
        shape: The shape of the part to read. By default the whole tensor is read.
        framework: The kind of the new arrays, as for ``load``. The peer does not choose it: the default is NumPy's on
            the host, and on a device PyTorch's if that is imported, or else CuPy's.
        max_bytes: The most bytes that the result may have. It defaults to the size of a seekable file, else 1 GiB.

    Returns:
        The array.

    Raises:
        EOFError: The stream ended before a record began.
        FormatError: The record is malformed or cut short.
        LimitError: The result would be larger than ``max_bytes``.
        ValueError: ``seek`` and ``shape`` do not lie within the tensor.

    Example:
        >>> second_row = await at.tensor_from_stream(stream, seek=4, shape=(4,))
    """
    from asynctensor._formats.paddle import record as paddle_record

    source = StreamSource(stream)
    reader = TreeReader(ReadOptions(place, framework, offered=(), from_peer=True))
    limit = Limit(max_bytes)
    seek = whole_number("seek", seek)
    part = None if shape is None else checked_shape(shape)
    if seek < 0 or (seek and part is None):
        raise ValueError(f"seek is {seek}; it counts elements from 0, and needs a shape to say how many to read")
    with Call("read", f"the read from {source.name}", is_idle=True) as call, source:
        if source.can_seek:
            limit.note_file_size(await source.bytes_left())
        prefix = await source.take_first(paddle_record.PREFIX_BYTES)
        call.begin()
        descriptor = bytes(await source.take(paddle_record.descriptor_length(prefix, source.name)))
        dtype, stored = paddle_record.parse_descriptor(descriptor, source.name)
        start = len(prefix) + len(descriptor)
        if part is None:
            part = stored
        source.size = start + checked_nbytes(stored, dtype.itemsize, f"the tensor in {source.name}")
        limit.check_whole(source)
        if seek + math.prod(part) > math.prod(stored):
            raise ValueError(
                f"seek {seek} and shape {part} end at element {seek + math.prod(part)}, "
                f"but the tensor in {source.name} has {math.prod(stored)}"
            )
        limit.check_data(math.prod(part) * dtype.itemsize, source.name)
        table = Table("paddle", tree=(Slot(0),))
        table.add("", dtype, part, start + seek * dtype.itemsize)
        await source.skip_to(table.offsets[0])
        job = call.new_job()
        reader.launch(job, partial(_read_record, source, table, reader), tracked=False)
        return await source.pump(job)


async def _read_record(source: StreamSource, table: Table, reader: TreeReader, pipeline: Pipeline) -> Any:
    """The job's work, on our threads."""
    await await_deposit(pipeline, source, reader, table.nbytes_of([0]))
    return await reader.read(pipeline, Catalog.of_file(OpenFile(source, table)))


async def receive(
    stream: object,
    place: PlaceLike = "cpu",
    *,
    framework: str | None = None,
    out: Tree = None,
    like: Tree = None,
    keys: str | Iterable[str] | None = None,
    rename: Rename | None = None,
    slices: Slices | None = None,
    strict: bool = True,
    missing: Missing = "error",
    dtype: DTypeLike = None,
    cast: bool = False,
    verify: bool = True,
    max_bytes: int | str | None = None,
) -> Any:
    """Read one safetensors message from a byte stream, and verify it if it has checksums.

    After a failure in the middle of a message, close the stream, since the start of the next one is lost.

    Args:
        stream: A byte stream of anyio or trio, an asyncio ``StreamReader``, a socket or a binary file object. It may
            also be an async iterable of bytes, a response or request of httpx or aiohttp, Starlette's request, or a
            WebSocket of Starlette or aiohttp.
        place: Where new arrays go, such as ``"cpu"``, ``"pinned"`` or ``"cuda:0"``.
        framework: The kind of the new arrays, as for ``load``. The peer does not choose it: the default is NumPy's on
            the host, and on a device PyTorch's if that is imported, or else CuPy's.
        out: An array or a tree of arrays to fill in place.
        like: A template, in whose form the tree comes back, as for ``load``.
        keys: The names, glob patterns or names of subtrees to keep. The rest of the message is passed over.
        rename: A function from a name in the message to a new name, or to ``None`` to skip that tensor or value.
        slices: The part of each tensor to keep, as for ``load``.
        strict: Whether it is an error if the message has a tensor that ``out`` or ``like`` lacks.
        missing: ``"keep"`` leaves what ``out`` or ``like`` has and the message lacks as it is.
        dtype: A floating-point dtype to cast the floating-point arrays to. Other arrays keep theirs.
        cast: Whether an array of ``out`` or ``like`` may have another floating-point dtype than its source.
        verify: Whether to check the data against the message's checksums, if it has any.
        max_bytes: The most bytes that the message's tensors may have, as a number or a size such as ``"64MB"``. It
            is checked before any is allocated, and defaults to the size of ``out`` if the whole message must fit that,
            or else to the size of a seekable file, or else to 1 GiB.

    Returns:
        The tree that was sent.

    Raises:
        EOFError: The stream ended before a message began.
        FormatError: The message is malformed, damaged or cut short.
        LimitError: The message is larger than ``max_bytes``.
        MismatchError: The message does not fit ``out`` or ``like``, or a key matches nothing.
        OSError: A response has an HTTP status of 400 or more.

    Example:
        >>> request = await at.receive(stream, "cuda:0", max_bytes=64 << 20)
    """
    options = ReadOptions(
        place=place,
        framework=framework,
        out=out,
        like=like,
        keys=keys,
        rename=rename,
        slices=slices,
        strict=strict,
        missing=missing,
        dtype=dtype,
        cast=cast,
        verify=verify,
        from_peer=True,
    )
    source = StreamSource(stream)
    message = Message(source, options, max_bytes)
    with Call("receive", f"the receive from {source.name}", is_idle=True) as call:
        return await message.read(call)
