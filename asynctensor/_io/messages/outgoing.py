"""Send a message that the call has prepared. `start_sending` and the coroutines run on the caller's event loop."""

from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from itertools import accumulate

import numpy as np

from asynctensor._engine.ordering import PathUse
from asynctensor._engine.pipeline import MOST_VIEWS, Pipeline
from asynctensor._engine.regions import Regions, distinct
from asynctensor._engine.write_file import FileContents, write_contents
from asynctensor._formats.safetensors.writer import BLOCK_BYTES
from asynctensor._io.messages.counting import Call
from asynctensor._io.messages.encode import ALIGNMENT, Encoded, record_payload
from asynctensor._io.write.contents import records_contents, safetensors_contents
from asynctensor._io.write.payload import CapturedPayload
from asynctensor._runtime.job import Job
from asynctensor._runtime.settings import MIB
from asynctensor._stores.file_object import key_of
from asynctensor._stores.stream.pump import ITEM_BYTES, IteratorSink, MessageSink, StreamSink, StreamSource

_LARGEST_PIECE_BYTES = 128 * MIB


async def send_message(
    sink: StreamSink, message: Encoded | CapturedPayload, *, checksum: bool = False, record_header: bytes | None = None
) -> None:
    with Call("send", f"the send to {sink.name}") as call:
        if isinstance(message, Encoded):
            if await sink.write_if_free(message.data):
                call.sent(message.tensor_bytes, sink.route)
                return
            message = record_payload(np.frombuffer(message.data, np.uint8))  # a job keeps its place in the line
            record_header = b""
        job = call.new_job()
        start_sending(job, sink, message, key=key_of(sink.stream), checksum=checksum, record_header=record_header)
        del message  # it holds the arrays
        await sink.pump(job)


async def iterate_message(message: Encoded | CapturedPayload, *, checksum: bool) -> AsyncIterator[bytes]:
    """A job starts with the first item, so an iterator that is never used holds up nothing."""
    sink = IteratorSink("the iterator")
    with Call("send", f"the send to {sink.name}") as call:
        if isinstance(message, Encoded):
            for start in range(0, len(message.data), ITEM_BYTES):
                yield message.data[start : start + ITEM_BYTES]
            call.sent(message.tensor_bytes, sink.route)
            return
        job = call.new_job()
        start_sending(job, sink, message, checksum=checksum)
        del message
        async with aclosing(sink.items(job)) as items:
            async for item in items:
                yield item


def start_sending(
    job: Job[None],
    sink: MessageSink,
    payload: CapturedPayload,
    *,
    key: str | None = None,
    checksum: bool = False,
    record_header: bytes | None = None,
) -> None:
    """The caller pumps `sink`. Jobs with one `key` take turns."""

    async def work(pipeline: Pipeline) -> None:
        sink.before_last_byte = payload.sources.check_on_host
        contents: FileContents
        if record_header is not None:
            contents = records_contents(payload, {0: record_header})
        else:
            rows = range(len(payload.entries))
            tree = payload.description()
            contents = safetensors_contents(payload, rows, {}, checksum=checksum, tree=tree, alignment=ALIGNMENT)
        sink.announce(contents.nbytes)
        if contents.regions.dtypes == contents.dtypes:
            enlarge_pieces(sink, contents.regions, list(accumulate(contents.regions.sizes)))
        await write_contents(pipeline, contents, sink, payload.gathered)

    path = None if key is None else PathUse(key, writes=True)
    payload.launch(job, work, path, tracked=False)  # or one stalled peer would hold up every `ctx.wait()`


def enlarge_pieces(end: MessageSink | StreamSource, regions: Regions, offsets: Sequence[int]) -> None:
    """Each piece costs the loop a round trip to a lane, so make them as large as can be without needing a buffer.

    `offsets` are those of the tensors, in order.
    """
    if all(place.is_host for place in distinct(regions.places)) and not regions.converted_rows(regions.dtypes):
        most = MOST_VIEWS - 2  # the header, and a tensor cut by the piece's end
        spans = (last - first for first, last in zip(offsets, offsets[most:], strict=False))
        end.piece_bytes = max(end.piece_bytes, min([_LARGEST_PIECE_BYTES, *spans]) // BLOCK_BYTES * BLOCK_BYTES)
