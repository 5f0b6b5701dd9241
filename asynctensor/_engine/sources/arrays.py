"""What `Sources` needs to know of the arrays behind some regions. The frameworks' adapters know more than this."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from asynctensor._devices.channels import Event
from asynctensor._devices.memory import copy_rows
from asynctensor._devices.place import Place
from asynctensor._engine.footprint import Footprint
from asynctensor._engine.region import Region, dense_order
from asynctensor._engine.regions import Regions, distinct, pick
from asynctensor._engine.sources.sample import Points, points_of
from asynctensor._engine.streams import CallerStreams
from asynctensor._engine.transport.convert import convert
from asynctensor._engine.transport.device_work import DeviceWork
from asynctensor._runtime.settings import round_up
from asynctensor._types import Stream

COPY_ALIGNMENT = 16  # of each copy: that of the widest dtype


class Group(NamedTuple):
    """Rows on one place that the caller can change. On a device, it does so on these streams."""

    place: Place
    streams: Sequence[Stream]
    rows: Sequence[int]


class Arrays:
    """Plain regions, of which all is read. A subclass adds names and version counters, or reads only a part."""

    def __init__(self, regions: Regions, streams: CallerStreams) -> None:
        self.regions = regions
        self.streams = streams

    @property
    def nbytes(self) -> int:
        return self.regions.nbytes

    def footprint(self) -> Footprint:
        return Footprint(self.regions)

    def rows_in(self, footprint: Footprint) -> list[int]:
        return footprint.rows_in(self.regions)

    def groups(self) -> list[Group]:
        return list(self.groups_of(range(len(self.regions)), ""))

    def groups_of(self, rows: range, framework: str) -> Iterator[Group]:
        all_places = self.regions.places
        places = distinct(all_places[rows.start : rows.stop])
        for place in places:
            own = rows if len(places) == 1 else [row for row in rows if all_places[row] is place]
            yield Group(place, self.streams.of(place, framework), own)

    def pinned_events(self) -> list[Event]:
        return self.streams.pinned_events()

    # Noticing a change

    def label(self, row: int) -> str:
        return "the tensor"

    def versions(self) -> list[int | None]:
        """For each row, a number that changes when it is written, where there is one."""
        return [None] * len(self.regions)

    def owns_version(self, row: int) -> bool:
        """Whether its number changes only when its own elements are written."""
        return True

    def is_untouched(self, row: int) -> bool:
        """Whether it is a pinned result of ours that nothing has written since, or been queued to write."""
        return False

    def moved_row(self) -> int | None:
        """One whose framework has moved it to other memory."""
        return None

    def moved_among(self, rows: Sequence[int]) -> int | None:
        """The same for some rows, which is slower. A subclass of which only some are taken overrides it."""
        return self.moved_row()

    def sample_points(self, rows: Sequence[int], *, on_host: bool) -> Points:
        return points_of(self.regions, rows, on_host=on_host)

    def after_reading(self, regions: Regions) -> None:
        """Called with what the job has read, once it reads no more."""

    # Copying

    def copy_offsets(self, rows: Sequence[int]) -> tuple[list[int], int]:
        """Where the copy of each row lies in a buffer, and that buffer's size. Tied rows share a copy."""
        regions = self.regions
        sizes = [round_up(size, COPY_ALIGNMENT) for size in pick(regions.sizes, rows)]
        if len(set(pick(regions.addresses, rows))) == len(rows):
            *offsets, end = accumulate(sizes, initial=0)
            return offsets, end
        by_identity: dict[object, int] = {}
        offsets = []
        end = 0
        for row, size in zip(rows, sizes, strict=True):
            offsets.append(by_identity.setdefault(regions[row].identity(), end))
            if offsets[-1] == end:
                end += size
        return offsets, end

    def copy_of(self, row: int, place: Place, address: int, owner: object) -> Region:
        """It keeps the row's dim order, and its bytes keep their meaning."""
        source = self.regions[row]
        strides = source.strides if dense_order(source) else None
        return Region(place, address, source.shape, strides, source.dtype, owner, source.flags)

    def copy(self, rows: Sequence[int], copies: Regions, work: DeviceWork | None) -> None:
        """Fill these rows of `copies`: at once on the host, and for a device by adding to `work`."""
        regions = self.regions
        flats = []
        for row in rows:
            strided = regions.irregular.get(row)
            if not regions.sizes[row]:
                continue
            if strided is None or strided.strides == copies[row].strides:
                flats.append((copies.addresses[row], regions.addresses[row], regions.sizes[row]))
            elif work is None:
                convert(copies[row], strided)
            else:
                work.elements(copies[row], strided)
        if work is None:
            copy_rows(flats)
        else:
            work.flats(flats)
