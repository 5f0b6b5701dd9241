"""The verbs for byte streams. Each reads or writes exactly one message.

The verbs and `Message.read` run on the caller's event loop. Coroutines that take a `Pipeline` run on our threads.
"""

import math
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from asynctensor._engine.ordering import PathUse
from asynctensor._engine.pipeline import MOST_VIEWS, Pipeline
from asynctensor._engine.regions import Regions, distinct
from asynctensor._engine.write_file import FileContents, write_contents
from asynctensor._errors import LimitError, MismatchError
from asynctensor._formats.safetensors import reader as safetensors
from asynctensor._formats.safetensors.writer import BLOCK_BYTES
from asynctensor._formats.table import MAX_HEADER_BYTES, Table, checked_nbytes
from asynctensor._interop.frameworks.registry import is_array
from asynctensor._io.read.options import Missing, ReadOptions
from asynctensor._io.read.selection import Rename
from asynctensor._io.read.slices import Slices
from asynctensor._io.read.tree import TreeReader
from asynctensor._io.sources.catalog import Catalog, OpenFile
from asynctensor._io.write.contents import check_fits, records_contents, safetensors_contents
from asynctensor._io.write.payload import CapturedPayload
from asynctensor._runtime.arguments import whole_number
from asynctensor._runtime.job import Job
from asynctensor._runtime.settings import KIB, MIB
from asynctensor._stores.file_object import key_of
from asynctensor._stores.stream.pump import IteratorSink, MessageSink, StreamSink, StreamSource
from asynctensor._trees.walk import Opens, Slot
from asynctensor._types import Array, DTypeLike, PlaceLike, Tree
from asynctensor.layout._dims import checked_shape

DEFAULT_MAX_BYTES = 1 << 30
_HEADER_ALLOWANCE = MIB  # beyond `max_bytes`, which counts the tensors
_UNTIL_SENT = "leave it unchanged until the whole message has been sent, or send a copy"
_MESSAGE_ALIGNMENT = 64
_LARGEST_PIECE_BYTES = 128 * MIB
_WIDEST_FLOAT = 8  # bytes


class OverMaxBytes(LimitError):
    """The message may be well formed, but it is larger than the caller allows."""


class _TooLargeForOut(OverMaxBytes, MismatchError):
    """The limit was the size of `out`, so the message is over the limit and does not fit."""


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
    payload = CapturedPayload(array, advice=_UNTIL_SENT, opens=Opens.CONTAINERS)
    header = encode_bare_header(payload.entries[0].dtype, payload.entries[0].shape, "the array")
    return _send(sink, partial(start_sending, sink, key_of(stream), payload, record_header=header))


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
    return _send(sink, partial(start_sending, sink, key_of(stream), message_payload(tree, dtype), checksum=checksum))


async def _send(sink: StreamSink, start: Callable[[], Job[None]]) -> None:
    """The verbs are plain functions, so that they take their arrays at the call even if a task runs this later."""
    job = start()
    del start  # it holds the arrays
    await sink.pump(job)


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
    sink = IteratorSink("the iterator")
    return sink.items(partial(start_sending, sink, None, message_payload(tree, dtype), checksum=checksum))


def message_payload(tree: Tree, dtype: DTypeLike) -> CapturedPayload:
    payload = CapturedPayload(tree, dtype, advice=_UNTIL_SENT)
    check_fits("safetensors", payload, {})
    return payload


def start_sending(
    sink: MessageSink,
    key: str | None,
    payload: CapturedPayload,
    *,
    checksum: bool = False,
    record_header: bytes | None = None,
) -> Job[None]:
    """The caller pumps `sink`, whose `size` is set before the first byte is written."""

    async def work(pipeline: Pipeline) -> None:
        sink.before_last_byte = payload.sources.check_on_host
        contents: FileContents
        if record_header is not None:
            contents = records_contents(payload, {0: record_header})
        else:
            rows = range(len(payload.entries))
            tree = payload.description()
            contents = safetensors_contents(
                payload, rows, {}, checksum=checksum, tree=tree, alignment=_MESSAGE_ALIGNMENT
            )
        sink.size = contents.nbytes
        if contents.regions.dtypes == contents.dtypes:
            _enlarge_pieces(sink, contents.regions, list(accumulate(contents.regions.sizes)))
        await write_contents(pipeline, contents, sink, payload.gathered)

    path = None if key is None else PathUse(key, writes=True)
    job = Job[None](f"the send to {sink.name}", kind="send")
    job.patience = 0
    payload.launch(job, work, path, tracked=False)  # or one stalled peer would hold up every `ctx.wait()`
    return job


def _enlarge_pieces(end: MessageSink | StreamSource, regions: Regions, offsets: Sequence[int]) -> None:
    """Each piece costs the loop a round trip to a lane, so make them as large as can be without needing a buffer.

    `offsets` are those of the tensors, in order.
    """
    if all(place.is_host for place in distinct(regions.places)) and not regions.converted_rows(regions.dtypes):
        most = MOST_VIEWS - 2  # the header, and a tensor cut by the piece's end
        spans = (last - first for first, last in zip(offsets, offsets[most:], strict=False))
        end.piece_bytes = max(end.piece_bytes, min([_LARGEST_PIECE_BYTES, *spans]) // BLOCK_BYTES * BLOCK_BYTES)


async def tensor_from_stream(
    stream: object,
    place: PlaceLike = "cpu",
    *,
    seek: int = 0,
    shape: Sequence[int] | None = None,
    framework: str | None = None,
    max_bytes: int | None = None,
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
    limit = _Limit(max_bytes)
    seek = whole_number("seek", seek)
    part = None if shape is None else checked_shape(shape)
    if seek < 0 or (seek and part is None):
        raise ValueError(f"seek is {seek}; it counts elements from 0, and needs a shape to say how many to read")
    with source.sole_reader():
        await limit.look_at(source)
        prefix = await source.take(paddle_record.PREFIX_BYTES)
        descriptor = await source.take(paddle_record.descriptor_length(prefix, source.name))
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
        catalog = Catalog.of_file(OpenFile(source, table))
        job = Job[Any](f"the read from {source.name}", kind="read")
        job.patience = 0
        reader.launch(job, partial(reader.read, catalog=catalog), tracked=False)
        return await source.pump(job)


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
    max_bytes: int | None = None,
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
        max_bytes: The most bytes that the message's tensors may have, which is checked before any is allocated. It
            defaults to the size of ``out`` if the whole message must fit that, or else to the size of a
            seekable file, or else to 1 GiB.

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
    return await Message(stream, options, max_bytes).read()


class Message:
    """One that is about to arrive. Making it checks the caller's arguments, and `read` checks the peer's bytes."""

    def __init__(self, stream: object, options: ReadOptions, max_bytes: int | None) -> None:
        self.source = StreamSource(stream)
        self._limit = _Limit(max_bytes)
        self._reader = reader = TreeReader(options)
        self._targets = Regions() if reader.out is None else reader.out.regions
        casts = options.cast or options.dtype is not None
        takes_all = options.strict and not (reader.planner.selects or options.slices is not None)
        on_host = reader.out is not None or reader.planner.place.is_host  # `_enlarge_pieces` looks at `out`
        is_plain = takes_all and not casts and options.like is None
        self._may_go_in_place = is_plain and on_host and not self.source.keeps_buffers
        if max_bytes is None and reader.out is not None and takes_all:
            self._limit.fit_to(
                sum(each.size * (_WIDEST_FLOAT if casts else each.dtype.itemsize) for each in self._targets)
            )

    def check_length(self, nbytes: int) -> None:
        """Refuse a message that is too long, for a transport that announces the length of the whole."""
        self._limit.check_message(nbytes, len(self._targets), self.source.name)

    async def read(self) -> Any:
        source = self.source
        with source.sole_reader():
            await self._limit.look_at(source)
            length = safetensors.header_length(await source.take(safetensors.PREFIX_BYTES), source.name)
            self._limit.check_header(length, len(self._targets), source.name)
            header = await source.take(length)
            job = Job[Any](f"the receive from {source.name}", kind="receive")
            job.patience = 0
            self._reader.launch(job, partial(self._read_tensors, header), tracked=False)  # as with a send
            return await source.pump(job)

    async def _read_tensors(self, header: bytes, pipeline: Pipeline) -> Any:
        source = self.source
        table, source.size = safetensors.parse_header(header, source.name)
        self._limit.check_whole(source)
        catalog = Catalog.of_file(OpenFile(source, table))
        try:
            self._limit.check_data(source.size - safetensors.PREFIX_BYTES - len(header), source.name)
        except _TooLargeForOut as error:
            raise self._explained(error, catalog) from None
        if self._may_go_in_place and not (table.dim_orders or table.tied_to):
            _enlarge_pieces(source, self._targets, sorted(table.offsets))
        return await self._reader.read(pipeline, catalog)

    def _explained(self, error: "_TooLargeForOut", catalog: Catalog) -> Exception:
        """The error with its cause. The size is only a symptom: some name, shape or dtype differs."""
        catalog.name = "It"
        try:
            self._reader.planner.plan(catalog)
        except MismatchError as cause:
            return _TooLargeForOut(f"{error}. {cause}", cause.missing, cause.unexpected)
        return error


class _Limit:
    def __init__(self, max_bytes: int | None) -> None:
        self._given = max_bytes is not None
        self._bytes = DEFAULT_MAX_BYTES if max_bytes is None else whole_number("max_bytes", max_bytes)
        if self._bytes < 0:
            raise ValueError(f"max_bytes is {max_bytes}; it cannot be negative")
        self._file_bytes: int | None = None
        self._is_size_of_out = False

    async def look_at(self, source: StreamSource) -> None:
        self._file_bytes = await source.bytes_left()
        if self._file_bytes is not None and not self._given and not self._is_size_of_out:
            self._bytes = self._file_bytes

    def fit_to(self, out_bytes: int) -> None:
        self._bytes = out_bytes
        self._is_size_of_out = True

    def _longest_header(self, known_tensors: int) -> int:
        return self._bytes + _HEADER_ALLOWANCE + known_tensors * KIB

    def check_header(self, length: int, known_tensors: int, what: str) -> None:
        if length > (most := self._longest_header(known_tensors)):
            raise OverMaxBytes(f"{what} announces a header of {length} bytes, and max_bytes allows {most}")

    def check_message(self, nbytes: int, known_tensors: int, what: str) -> None:
        header_bytes = min(self._longest_header(known_tensors), MAX_HEADER_BYTES)
        if nbytes > safetensors.PREFIX_BYTES + header_bytes + self._bytes:
            bound = "out has room for" if self._is_size_of_out else "max_bytes is"
            raise OverMaxBytes(f"{what} has {nbytes} bytes, and {bound} {self._bytes}")

    def check_whole(self, source: StreamSource) -> None:
        if self._file_bytes is not None and source.size > self._file_bytes:
            raise source.cut_short(self._file_bytes, source.size)

    def check_data(self, nbytes: int, what: str) -> None:
        if nbytes > self._bytes and self._is_size_of_out:
            raise _TooLargeForOut(f"{what} announces {nbytes} bytes of tensors, and out has room for {self._bytes}")
        if nbytes > self._bytes:
            raise OverMaxBytes(f"{what} announces {nbytes} bytes of tensors, and max_bytes is {self._bytes}")
