"""Read one message from a stream.

`Message.read` runs on the caller's event loop, and so does all the work for a small, plain message on the host. Any
other is read by a job, whose coroutines take a `Pipeline` and run on our threads.
"""

from functools import partial
from typing import Any

from asynctensor._devices.place import CPU
from asynctensor._engine.pipeline import MOST_VIEWS, Pipeline
from asynctensor._engine.regions import Regions
from asynctensor._errors import MismatchError
from asynctensor._formats.safetensors import reader as safetensors
from asynctensor._formats.table import Table
from asynctensor._interop.frameworks.base import Framework
from asynctensor._io.messages import decode
from asynctensor._io.messages.counting import Call
from asynctensor._io.messages.expect import Specs, as_flat_dict, check_tensors
from asynctensor._io.messages.limit import Limit, TooLargeForOut
from asynctensor._io.messages.outgoing import enlarge_pieces
from asynctensor._io.read.options import ReadOptions
from asynctensor._io.read.tree import TreeReader
from asynctensor._io.sources.catalog import Catalog, OpenFile
from asynctensor._runtime.settings import KIB, MIB
from asynctensor._stores.stream.pump import StreamSource

_WIDEST_FLOAT = 8  # bytes
_LONGEST_HEADER_ON_LOOP = 64 * KIB  # about a millisecond of parsing
_MOST_ON_LOOP = 4 * MIB  # the loop copies a stream's bytes anyway, so a job would add only its own cost
_MOST_READ_AT_ONCE = 64 * KIB  # more is read straight into the results
_DEPOSIT_SHARE = 4  # a peer sends one part in this many before it gets memory that is committed at once


class Message:
    """One that is about to arrive. Making it checks the caller's arguments, and `read` checks the peer's bytes.

    With `flat` it must be a flat dict of arrays, and with `specs` it must have those tensors.
    """

    def __init__(
        self,
        source: StreamSource,
        options: ReadOptions,
        max_bytes: int | str | None,
        *,
        flat: bool = False,
        specs: Specs | None = None,
    ) -> None:
        self._source = source
        self._options = options
        self._limit = Limit(max_bytes)
        self._flat = flat
        self._specs = specs
        self._reader: TreeReader | None = None  # plain options need no checks, and a small message no reader
        self._known_tensors = 0
        self._plain_framework = _plain_framework(options)
        if self._plain_framework is None:
            self._reader = reader = TreeReader(options)
            if reader.out is not None:
                self._known_tensors = len(reader.out.regions)
                if max_bytes is None and self._takes_all(reader):
                    self._limit.fit_to(self._room_in(reader.out.regions))

    @property
    def _casts(self) -> bool:
        return self._options.cast or self._options.dtype is not None

    def _takes_all(self, reader: TreeReader) -> bool:
        return self._options.strict and not reader.planner.selects and self._options.slices is None

    def _room_in(self, out: Regions) -> int:
        return sum(each.size * (_WIDEST_FLOAT if self._casts else each.dtype.itemsize) for each in out)

    def check_length(self, nbytes: int) -> None:
        """Refuse a message that is too long, for a transport that announces the length of the whole."""
        self._limit.check_message(nbytes, self._known_tensors, self._source.name)

    async def read(self, call: Call) -> Any:
        source = self._source
        with source:
            if source.can_seek:
                self._limit.note_file_size(await source.bytes_left())
            prefix = await source.take_first(safetensors.PREFIX_BYTES)
            call.begin()
            length = safetensors.header_length(prefix, source.name)
            self._limit.check_header(length, self._known_tensors, source.name)
            header = bytes(await source.take(length))
            framework = self._plain_framework
            if framework is not None and length <= _LONGEST_HEADER_ON_LOOP:
                parsed = decode.parse(header, source.name, framework, flat=self._flat)
                if parsed.is_plain and parsed.size - parsed.start <= _MOST_ON_LOOP:
                    return await self._read_small(call, parsed, framework)
            reader = self._reader or TreeReader(self._options)
            job = call.new_job()
            reader.launch(job, partial(self._read_tensors, reader, header), tracked=False)  # as with a send
            return await source.pump(job)

    async def _read_small(self, call: Call, parsed: decode.Parsed, framework: Framework) -> Any:
        source = self._source
        source.size = parsed.size
        nbytes = parsed.size - parsed.start
        self._check(parsed.table, nbytes)
        if nbytes <= _MOST_READ_AT_ONCE or len(parsed.table.names) > MOST_VIEWS:
            views = [memoryview(await source.take(nbytes))]
            arrays = decode.copy_arrays(parsed, views[0], framework)
        else:
            arrays, views = decode.new_arrays(parsed, framework)
            for view in views:
                await source.fill(view)
        if self._options.verify:
            decode.verify(parsed, views, source.name, offers_verify="verify" in self._options.offered)
        call.received(nbytes, source.route)
        return decode.tree_of(parsed, arrays)

    def _check(self, table: Table, nbytes: int) -> None:
        self._limit.check_whole(self._source)
        self._limit.check_data(nbytes, self._source.name)
        if self._specs is not None:
            check_tensors(table, self._specs, self._source.name)

    async def _read_tensors(self, reader: TreeReader, header: bytes, pipeline: Pipeline) -> Any:
        source = self._source
        table, source.size = safetensors.parse_header(header, source.name)
        if self._flat:
            table = as_flat_dict(table, source.name)
        catalog = Catalog.of_file(OpenFile(source, table))
        nbytes = source.size - safetensors.PREFIX_BYTES - len(header)
        try:
            self._check(table, nbytes)
        except TooLargeForOut as error:
            raise _explained(error, reader, catalog) from None
        if self._may_go_in_place(reader) and not (table.dim_orders or table.tied_to):
            enlarge_pieces(source, Regions() if reader.out is None else reader.out.regions, sorted(table.offsets))
        await await_deposit(pipeline, source, reader, nbytes)
        return await reader.read(pipeline, catalog)

    def _may_go_in_place(self, reader: TreeReader) -> bool:
        on_host = reader.out is not None or reader.planner.place.is_host  # `enlarge_pieces` looks at `out`
        is_plain = self._takes_all(reader) and not self._casts and self._options.like is None
        return is_plain and on_host and not self._source.keeps_buffers


async def await_deposit(pipeline: Pipeline, source: StreamSource, reader: TreeReader, nbytes: int) -> None:
    """Wait for a share of the `nbytes` that a peer has announced, if the results take all their memory at once.

    Those on the CPU are committed only as they fill. For any others, a header alone could fill a device.
    """
    planner = reader.planner
    places = [planner.place] if planner.like is None else planner.like.places
    if reader.out is None and not source.can_seek and any(place is not CPU for place in places):
        await pipeline.guard(source.wait_for(-(-nbytes // _DEPOSIT_SHARE), pipeline.halt))


def _plain_framework(options: ReadOptions) -> Framework | None:
    """The kind of the results, if the options ask for nothing but new arrays on the CPU."""
    is_plain = (
        (options.place is CPU or (type(options.place) is str and options.place == "cpu"))
        and options.out is None
        and options.like is None
        and options.keys is None
        and options.rename is None
        and options.slices is None
        and options.dtype is None
        and options.missing == "error"
    )
    return decode.plain_framework(options.framework) if is_plain else None


def _explained(error: TooLargeForOut, reader: TreeReader, catalog: Catalog) -> Exception:
    """The error with its cause. The size is only a symptom: some name, shape or dtype differs."""
    catalog.name = "It"
    try:
        reader.planner.plan(catalog)
    except MismatchError as cause:
        return TooLargeForOut(f"{error}. {cause}", cause.missing, cause.unexpected)
    return error
