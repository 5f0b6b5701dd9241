"""`TreeReader`: the one way from a catalog to the tree that a caller asked for.

`load`, `restore`, `read`, `stream`, `receive` and `apply` differ in where their tensors come from. Each makes a reader
of its `ReadOptions` on the caller's thread. That checks them, and fixes the arrays of `out` or `like` and the streams
to follow. When the verb has its catalog, the reader takes these steps:

1. **Choose** the tensors and plain values that are wanted, and cut the tensors to their slices (`chosen.py`).
2. **Match** them with the arrays of `out` or `like`, and raise with all the differences (`_interop/matching.py`).
3. **Plan** a `Delivery`. Each tensor goes into an array of `out` or into a new one, shares the new array of the tensor
   that it is tied to, or is skipped. `like.py` says which tree a template gives.
4. **Allocate** the new arrays (`_interop/results.py`), or map them (`mapped.py`), and **read** them all (`rows.py`).
5. **Build** the tree.

The first three are plain functions in `planner.py`, and touch no array. `apply`, whose tensors are in memory or are
deltas, does the fourth step itself. A file may have 100,000 tensors, so all this works on columns, and
only ties, dim orders and the like cost Python code for each tensor that has them.
"""

from typing import Any, NamedTuple, TypeVar

from asynctensor._devices.place import CPU
from asynctensor._engine.allocate import allocate
from asynctensor._engine.compare import have_same_values
from asynctensor._engine.footprint import NOTHING, Footprint
from asynctensor._engine.launch import Work, launch
from asynctensor._engine.ordering import PathUse
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.plans.copy import copy_regions
from asynctensor._engine.region import Region
from asynctensor._engine.regions import Regions, pick
from asynctensor._engine.streams import CallerStreams
from asynctensor._io.read.delivery import Delivery
from asynctensor._io.read.mapped import map_rows, refusal
from asynctensor._io.read.options import ReadOptions
from asynctensor._io.read.planner import Planner
from asynctensor._io.read.rows import read_rows
from asynctensor._io.sources.catalog import Catalog
from asynctensor._runtime.job import Job
from asynctensor._runtime.serial import SerialQueue
from asynctensor._runtime.tasks import call
from asynctensor._runtime.threads import unbounded
from asynctensor._runtime.transfer import Transfer
from asynctensor.layout._dim_order import nests_in_order

T = TypeVar("T")


class TreeReader:
    """It serves one job, which may read several catalogs in turn if the first ones fail."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        streams = CallerStreams()
        self.planner = Planner(options, streams)
        self.out = self.planner.out
        self.results = self.planner.results
        self._events = streams.events()  # last, since it refuses a stream that is capturing a graph

    def launch(
        self,
        job: Job[T],
        work: Work[T],
        path: PathUse | None = None,
        *,
        tracked: bool = True,
        queue: SerialQueue | None = None,
    ) -> Transfer[T]:
        """Start the job. `work` opens a catalog and calls `read`. Unless it is `tracked`, no context waits for it."""
        places = [self.planner.place]
        writes = NOTHING
        if self.out is not None:
            places += self.out.places
            writes = Footprint(self.out.regions)
            self.out.watch(job)
        if self.planner.like is not None:
            places += self.planner.like.places
        if not tracked:
            places = []
        return launch(job, work, writes=writes, path=path, queue=queue, events=self._events, places=places)

    async def read(self, pipeline: Pipeline, catalog: Catalog) -> Any:
        delivery = await self.plan(pipeline.job, catalog)
        if self._options.mmap:
            regions = await self._map(pipeline, delivery)
        else:
            regions = await self._fill(pipeline, delivery)
        return await self.build(delivery, regions)

    async def plan(self, job: Job[Any], catalog: Catalog) -> Delivery:
        """The first three steps. The caller's functions, which may block, get a thread of their own."""
        job.check()
        if self.planner.runs_callers_code:
            return await call(unbounded, self.planner.plan, catalog, job=job)
        return self.planner.plan(catalog)

    async def build(self, delivery: Delivery, regions: Regions) -> Any:
        if delivery.may_block or self.planner.like is not None:  # a template's containers are the caller's code
            return await call(unbounded, delivery.build, regions)
        return delivery.build(regions)

    def begin_writing(self, delivery: Delivery) -> None:
        """Tell the arrays of `out` that they are about to change."""
        if self.out is not None and delivery.match is not None:
            paired = delivery.match.paired_sources()
            targets = delivery.match.targets_of(paired)
            self.out.set_lods(targets, delivery.chosen.catalog.table.lods_of(pick(delivery.chosen.rows, paired)))
            self.out.will_write(targets)

    async def _fill(self, pipeline: Pipeline, delivery: Delivery) -> Regions:
        """Read into `out` and into new arrays. Gives the regions of the latter."""
        chosen = delivery.chosen
        # A stream can be read only once, so what must equal another tensor is read aside and compared afterwards.
        doubles = self._doubles(delivery)
        rows = [*delivery.filled, *delivery.new.rows, *(chosen.rows[each.source] for each in doubles)]
        pipeline.job.total_bytes = chosen.catalog.table.nbytes_of(rows)
        regions = delivery.allocate(self.results, delivery.new)
        pipeline.job.check()
        pipeline.events += self.results.events()
        targets = Regions()
        targets += delivery.targets
        targets += regions
        targets += Regions.of(each.aside for each in doubles)
        self.begin_writing(delivery)
        await self._read_rows(pipeline, chosen.catalog, rows, targets)
        if delivery.match is not None:
            for source, first, target, aside in doubles:
                if not await have_same_values(pipeline, target, aside, target.dtype):
                    delivery.match.add_differing(source, first)
            delivery.match.raise_unless_fits(chosen.catalog.name)
        return regions

    async def _read_rows(self, pipeline: Pipeline, catalog: Catalog, rows: list[int], targets: Regions) -> None:
        offers_verify = "verify" in self._options.offered
        await read_rows(pipeline, catalog, rows, targets, verify=self._options.verify, offers_verify=offers_verify)

    def _doubles(self, delivery: Delivery) -> list["_Double"]:
        if self.out is None or delivery.match is None:
            return []
        doubles = []
        for source, first in delivery.match.doubles().items():
            (row,) = delivery.match.targets_of([first])
            target = self.out.regions[row]
            doubles.append(_Double(source, first, target, allocate(CPU, target.shape, target.dtype)))
        return doubles

    async def _map(self, pipeline: Pipeline, delivery: Delivery) -> Regions:
        """The regions of the new arrays, as views of the files. One that is stored in another dim order is a copy."""
        catalog = delivery.chosen.catalog
        if delivery.chosen.objects:
            raise refusal(f"{catalog.name} holds a MapTensor, which needs a copy")
        new = delivery.new
        pipeline.job.total_bytes = catalog.table.nbytes_of(new.rows)
        regions = await map_rows(pipeline, catalog, new.rows, new.frameworks, new.dtypes, verify=self._options.verify)
        orders = delivery.dim_orders
        copied = [
            at
            for at, row in enumerate(new.rows)
            if row in orders and not nests_in_order(regions[at].shape, regions[at].byte_strides, orders[row])
        ]
        if copied:
            copies = delivery.allocate(self.results, new.take(copied))
            pipeline.job.total_bytes += copies.nbytes
            await copy_regions(pipeline, copies, regions.take(copied))
            for at, copy in zip(copied, copies, strict=True):
                regions[at] = copy
        return regions


class _Double(NamedTuple):
    """One of `Match.doubles`."""

    source: int
    first: int
    target: Region  # which the first is read into
    aside: Region  # which the source is read into
