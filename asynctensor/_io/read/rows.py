"""Read rows of a catalog into regions, verified where the file has checksums."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from asynctensor._devices.memory import map_pages
from asynctensor._devices.place import CPU
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.plans.read import Targets, read_regions
from asynctensor._engine.region import Region, boxes, is_bytewise, offsets_of
from asynctensor._engine.regions import Regions, Runs, pick
from asynctensor._engine.transport.mover import ALIGNMENT
from asynctensor._formats.table import Crc, Located
from asynctensor._interop.capture import alike
from asynctensor._io.read.verifying import checks_of, raiser
from asynctensor._io.sources.catalog import Catalog, PickedRows
from asynctensor._io.sources.chunked import Overlap, overlaps
from asynctensor._io.sources.encoded import JoinedPieces
from asynctensor._runtime.settings import round_up
from asynctensor._runtime.tasks import Coro, call
from asynctensor.layout._dtypes import DType

_FILES_AT_ONCE = 2  # the next file starts while the last chunks of one are in flight
_LOCATED_AT_ONCE = 8  # threads that read the headers of boxes


async def read_rows(
    pipeline: Pipeline,
    catalog: Catalog,
    rows: Sequence[int],
    targets: Regions,
    *,
    verify: bool,
    offers_verify: bool = False,
) -> None:
    """Fill each of `targets` from its row. `offers_verify` is that of `raiser`."""
    table = catalog.table
    reads = _Reads(pipeline, catalog, verify=verify, offers_verify=offers_verify, counted=True)
    if catalog.picked is not None and rows:
        reads.add_picked(catalog.picked, targets[0])
        return await reads.run()
    converted = targets.converted_rows(pick(table.dtypes, rows))
    if table.details:
        converted.update(position for position, row in enumerate(rows) if row in table.details)
    for position in sorted(converted):
        reads.add(rows[position], catalog.stored(rows[position]), targets[position])
    offsets = pick(table.offsets, rows)
    files = pick(catalog.file_of, rows) if catalog.file_of else [0] * len(rows)
    for stretch in alike(files):
        own = range(stretch.start, stretch.stop)
        without = set()
        if converted:
            without = {position - own.start for position in converted.intersection(own)}
        reads.targets[files[own.start]].add_plain(Runs.of(targets.take(own), offsets[stretch], without))
    await reads.run()


async def read_elements(pipeline: Pipeline, catalog: Catalog, ranges: Sequence[tuple[int, int, int]]) -> list[Region]:
    """Each of `ranges` is a row, and a first and one past a last element in C order. They come as flat host memory."""
    reads = _Reads(pipeline, catalog, verify=True, offers_verify=False, counted=False)
    results = []
    sizes = [round_up((stop - start) * catalog.table.dtypes[row].itemsize, ALIGNMENT) for row, start, stop in ranges]
    # One mapping, which goes back to the system when dropped. Each lane's heap would keep such blocks.
    address, mapping = map_pages(sum(sizes), internal=False)
    for (row, start, stop), size in zip(ranges, sizes, strict=True):
        stored = catalog.stored(row)
        results.append(result := Region(CPU, address, (stop - start,), None, stored.dtype, mapping))
        address += size
        whole = result.viewed(result.address - start * stored.dtype.itemsize, stored.shape, None)
        for stored_box, target in boxes(stored, whole, start, stop):
            reads.add(row, stored_box, target)
    await reads.run()
    return results


class _Reads:
    """Sorts what is wanted by file and by how it is stored, and then reads it."""

    def __init__(
        self, pipeline: Pipeline, catalog: Catalog, *, verify: bool, offers_verify: bool, counted: bool
    ) -> None:
        self._pipeline = pipeline
        self._catalog = catalog
        self._verify = verify
        self._offers_verify = offers_verify
        self._counted = counted
        self._crcs_of_boxes: defaultdict[int, list[Crc]] = defaultdict(list)  # by file
        self.targets: defaultdict[int, Targets] = defaultdict(Targets)  # by file
        self._encoded: defaultdict[object, list[tuple[JoinedPieces, Targets]]] = defaultdict(list)  # by decoder
        self._unlocated: list[tuple[Overlap, DType]] = []

    def add(self, row: int, stored: Region, target: Region) -> None:
        catalog = self._catalog
        index = catalog.file_index(row)
        detail = catalog.table.details.get(row)
        if detail is not None and detail.chunked is not None:
            for each in overlaps(detail.chunked, stored, target):
                if each.box.locate is None:
                    self.targets[each.box.file].add(each.stored(stored.dtype, each.box.offset, None), each.target)
                else:
                    self._unlocated.append((each, stored.dtype))
        elif detail is None or detail.pieces is None:
            self.targets[index].add(stored, target)
        elif stored.nbytes:
            joined = JoinedPieces(catalog.files[index].source, detail.pieces, catalog.decoded)
            self._encoded[id(detail.pieces[0].decode)].append((joined, Targets().add(stored, target)))

    def add_picked(self, picked: PickedRows, target: Region) -> None:
        if not target.nbytes:
            return
        catalog = self._catalog
        first = picked.first
        rank = picked.distances.ndim
        count = picked.distances.size
        positions = (picked.distances.ravel() + first.address).tolist()
        strides = target.byte_strides
        addresses = (offsets_of(target.shape[:rank], strides[:rank], 0, count) + target.address).tolist()
        one = target.viewed(target.address, first.shape, strides[rank:])
        detail = catalog.table.details.get(0)
        if is_bytewise(one, first) and (detail is None or (detail.pieces is None and detail.chunked is None)):
            runs = Runs(positions, [one.nbytes] * count, addresses, [one.place] * count)
            self.targets[catalog.file_index(0)].add_plain(runs)
            return
        for position, address in zip(positions, addresses, strict=True):
            self.add(0, first.viewed(position, first.shape, first.strides), one.viewed(address, one.shape, one.strides))

    async def run(self) -> None:
        files = self._catalog.files
        if self._unlocated:
            await self._locate_boxes()
        if len(self.targets) == 1:
            await next(self._file_reads())
        else:
            await self._pipeline.run(self._file_reads(), _FILES_AT_ONCE)
        for reads in self._encoded.values():
            for source, targets in reads:
                await read_regions(self._pipeline, source, targets, counted=self._counted)
        used = range(len(files)) if self._encoded else self.targets
        for index in used:
            files[index].source.check_unchanged()

    async def _locate_boxes(self) -> None:
        files = self._catalog.files
        wanted = self._unlocated
        found: list[tuple[Overlap, DType, Located]] = []

        def locate(first: int) -> None:
            for each, dtype in wanted[first::_LOCATED_AT_ONCE]:
                self._pipeline.check()
                assert each.box.locate is not None
                found.append((each, dtype, each.box.locate(files[each.box.file].source)))

        async def share(first: int) -> None:
            await call(files[0].source.pool, locate, first)

        await self._pipeline.run(map(share, range(min(len(wanted), _LOCATED_AT_ONCE))), _LOCATED_AT_ONCE)
        for each, dtype, located in found:
            self.targets[each.box.file].add(each.stored(dtype, located.offset, located.detail), each.target)
            self._crcs_of_boxes[each.box.file] += located.crcs

    def _file_reads(self) -> Iterator[Coro[None]]:
        for index, targets in self.targets.items():
            file = self._catalog.files[index]
            checks = None
            if self._verify:
                damaged = raiser(file, offers_verify=self._offers_verify)
                checks = checks_of(file, targets.ranges(), damaged, self._crcs_of_boxes[index])
            sharing = self._catalog.sharing
            yield read_regions(self._pipeline, file.source, targets, checks, counted=self._counted, sharing=sharing)
