"""Write one file: its header, its tensors and their checksums, and then the steps of its commit."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, cast

from asynctensor._engine.checksums import Digests
from asynctensor._engine.pipeline import Countdown, Pipeline
from asynctensor._engine.plans.write import Fetch, WritePlan, header_region
from asynctensor._engine.regions import Regions, sizes_of
from asynctensor._runtime import tracing
from asynctensor._runtime.tasks import call
from asynctensor._runtime.threads import ThreadPool
from asynctensor._stores.base import Sink
from asynctensor._stores.descriptors import leave_slot
from asynctensor.layout._dtypes import DType


class Header(Protocol):
    """Its length is fixed before the data has been hashed, so that it can be written twice."""

    nbytes: int
    block_bytes: int

    def encode(self, digests: bytes | bytearray | None = None) -> bytes: ...


class Trailer(NamedTuple):
    """The end of a file, which `encode` makes from the CRC of each span of `sizes[i]` bytes from `starts[i]`.

    The file also has four blank bytes for each CRC, `gap` bytes after its span.
    """

    starts: list[int]
    sizes: list[int]
    gap: int
    encode: Callable[[list[int]], bytes]
    nbytes: int


@dataclass(slots=True)
class FileContents:
    """`regions` follow each other, in `dtypes`, after the `header` or before the `trailer` if there is one."""

    regions: Regions
    dtypes: list[DType]
    header: Header | None = None
    checksum: bool = False
    fetch: Fetch | None = None
    digests: bytes = b""  # once they are known
    trailer: Trailer | None = None
    tied_bytes: int = 0  # of tensors that count as progress, but are stored only under another name

    @property
    def nbytes(self) -> int:
        around = self.header or self.trailer
        return sum(sizes_of(self.regions.shapes, self.dtypes)) + (around.nbytes if around else 0)


async def write_contents(
    pipeline: Pipeline, contents: FileContents, sink: Sink, gathered: Countdown, share: int = 1
) -> bytes | None:
    """Gives the header that `sink` is still to be patched with, if any."""
    header = contents.header
    plan = WritePlan(pipeline, contents.regions, contents.dtypes, header.nbytes if header else 0, contents.fetch)
    digests = Digests(plan.start, plan.end, header.block_bytes) if header and contents.checksum else None
    if contents.tied_bytes:
        await gathered.count_and_wait(contents.tied_bytes)
        pipeline.job.advance(contents.tied_bytes)
    if contents.trailer is not None:
        from asynctensor._engine.crc_sink import CrcSink  # with zlib-ng, which only zip archives need

        filling = CrcSink(sink, contents.trailer)
        await plan.write(cast(Sink, filling) if contents.checksum else sink, None, gathered, share)
        await pipeline.guard(filling.write_held_back(pipeline.halt))
        await pipeline.guard(sink.write(plan.end, [memoryview(contents.trailer.encode(filling.crcs))], pipeline.halt))
    elif header is None:
        await plan.write(sink, None, gathered, share)
    elif sink.can_patch and (digests or not sink.waits_on_peer):
        if sink.waits_on_peer:  # it takes its bytes in order, so a blank header goes first
            await pipeline.guard(sink.write(0, [memoryview(header.encode())], pipeline.halt))
        await plan.write(sink, digests, gathered, share)
        contents.digests = bytes(digests.values if digests else b"")
        return header.encode(contents.digests)
    else:
        if digests:
            await plan.hash(digests)
        first = header_region(header.encode(digests.values if digests else None))
        regions = Regions.of([first])
        regions += contents.regions
        plan = WritePlan(pipeline, regions, [first.dtype, *contents.dtypes], 0, contents.fetch)
        await plan.write(sink, None, gathered, share)
    return None


async def write_unpublished(
    pipeline: Pipeline,
    contents: FileContents,
    pool: ThreadPool,
    create: Callable[[int], Sink],
    gathered: Countdown,
    share: int = 1,
) -> Sink:
    """The sink is finished, and the caller must `publish` or `abort` it."""
    sink = await _create(pipeline, contents, pool, create)
    await _write_or_abort(pipeline, contents, sink, gathered, share)
    return sink


async def write_published(
    pipeline: Pipeline,
    contents: FileContents,
    pool: ThreadPool,
    create: Callable[[int], Sink],
    gathered: Countdown,
    share: int = 1,
) -> None:
    """An upload may start again until `gathered` has finished. A part's failure can show as late as in `publish`."""
    attempt = 1
    while True:
        sink = await _create(pipeline, contents, pool, create)
        if attempt >= sink.attempts:
            await _write_or_abort(pipeline, contents, sink, gathered, share)
            return await call(sink.pool, publish, sink)
        counted = _Tally(gathered)
        try:
            with pipeline.branch() as branch:
                await _write_or_abort(branch, contents, sink, counted, share)
            return await call(sink.pool, publish, sink)
        except Exception as error:
            # Once the sources are released, they may hold other values.
            if pipeline.halt.done() or not sink.is_worth_repeating(error) or not gathered.take_back(counted.total):
                pipeline.fail(error)
                raise
        pipeline.job.advance(-min(counted.total, pipeline.job.done_bytes))
        attempt += 1


async def _create(pipeline: Pipeline, contents: FileContents, pool: ThreadPool, create: Callable[[int], Sink]) -> Sink:
    sink = await call(pool, create, contents.nbytes)
    pipeline.job.patience = min(pipeline.job.patience, sink.patience)
    if sink.waits_on_peer:  # a path may turn out to be a FIFO
        leave_slot(pipeline.job)
    return sink


class _Tally(Countdown):
    """Passes the counts of one attempt on, and adds them up."""

    def __init__(self, whole: Countdown) -> None:
        super().__init__(0, lambda: None)
        self._whole = whole

    @property
    def total(self) -> int:
        return -self._left

    def count(self, amount: int) -> Awaitable[object] | None:
        super().count(amount)
        return self._whole.count(amount)


async def _write_or_abort(
    pipeline: Pipeline, contents: FileContents, sink: Sink, gathered: Countdown, share: int
) -> None:
    try:
        header = await write_contents(pipeline, contents, sink, gathered, share)
        await call(sink.pool, finish, sink, header)
        pipeline.raise_if_halted()
    except Exception:
        await call(sink.pool, sink.abort)
        raise


def finish(sink: Sink, header: bytes | None) -> None:
    began = tracing.now()
    if header is not None:
        sink.patch(header)
    sink.finish()
    tracing.record("sync", began, sink=sink.name)


def publish(sink: Sink) -> None:
    began = tracing.now()
    try:
        sink.publish()
    finally:
        sink.abort()
    tracing.record("commit", began, sink=sink.name)
