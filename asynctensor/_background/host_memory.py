"""Host memory for snapshots. A block is lent out, and comes back once nothing refers to the copies in it."""

import os
import weakref
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import accumulate

from asynctensor._devices.host import HOST_ALIGNMENT
from asynctensor._devices.memory import populate
from asynctensor._devices.pinned import HostBlock, can_pin_for
from asynctensor._devices.place import CPU, PINNED, Place
from asynctensor._devices.registry import backend_of
from asynctensor._engine.region import Region
from asynctensor._engine.regions import Regions
from asynctensor._errors import DeviceError
from asynctensor._runtime import cgroups
from asynctensor._runtime.future import Future
from asynctensor._runtime.job import blocks_until
from asynctensor._runtime.settings import MIB, PAGE, round_up
from asynctensor._runtime.tasks import submit
from asynctensor._runtime.threads import unbounded
from asynctensor.layout._dtypes import UINT8

_POPULATE_BYTES = 16 * MIB  # other threads cannot map memory during one call


class HostMemory:
    """Keeps the memory of up to `kept` snapshots for later ones. A snapshot that is still in use is never touched."""

    def __init__(self, kept: int) -> None:
        self._kept = kept
        self._cache: BlockCache | None = None
        self._reserving: Future[None] | None = None  # its failure leaves the next snapshot to allocate

    def lay_out(self, originals: Regions, places: Collection[Place], *, if_spare: bool = False) -> Regions:
        """Give room for a copy in C order of each of `originals`, which lie on `places`. It may block.

        With `if_spare` it raises MemoryError, where allocating could get the process killed.
        """
        *offsets, nbytes = accumulate((round_up(size, HOST_ALIGNMENT) for size in originals.sizes), initial=0)
        cache = self._own_cache()
        lacking = nbytes - cache.largest_bytes()
        if if_spare and lacking > 0 and lacking > cgroups.spare_on_host():
            raise MemoryError("the host has too little free memory for a copy")
        return laid_out(originals, HostArena(nbytes, cache).pinned_for(places), offsets)

    def reserve(self, sizes: Iterable[int]) -> None:
        """Start to fault in the memory for arrays of these sizes, so that their first snapshot need not."""
        nbytes = sum(round_up(size, HOST_ALIGNMENT) for size in sizes)
        self._reserving = submit(unbounded, _populate, nbytes, self._own_cache())

    def wait_until_reserved(self) -> None:
        self._own_cache()  # a forked child must not wait for its parent's thread
        if self._reserving is not None:
            blocks_until(self._reserving)

    def release(self) -> None:
        """Free the idle memory now, and that of snapshots in use when they are let go."""
        cache, self._cache = self._cache, None
        if cache is not None:
            cache.close()

    def _own_cache(self) -> "BlockCache":
        if self._cache is None or self._cache.process != os.getpid():
            self._cache = BlockCache(self._kept)
            self._reserving = None
            weakref.finalize(self, self._cache.close).atexit = False
        return self._cache


def _populate(nbytes: int, cache: "BlockCache") -> None:
    """Leave a touched block in `cache`. Pinning it now would invalidate a graph that another thread is capturing."""
    block = HostArena(nbytes, cache).pinned_for([])
    for start in range(0, block.nbytes, _POPULATE_BYTES):
        populate(block.address + start, min(_POPULATE_BYTES, block.nbytes - start))


class BlockCache:
    """Up to `room` blocks that no snapshot is using. Finalizers call it on any thread, so it takes no lock."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._blocks: list[HostBlock] = []
        self.process = os.getpid()

    def take(self, nbytes: int) -> HostBlock:
        with suppress(IndexError):
            while (block := self._blocks.pop()).nbytes < nbytes:
                block.free()
            return block
        return HostBlock(round_up(max(nbytes, 1), PAGE), internal=True)

    def largest_bytes(self) -> int:
        return max((block.nbytes for block in self._blocks.copy()), default=0)

    def give_back(self, block: HostBlock) -> None:
        self._blocks.append(block)
        self._trim()

    def close(self) -> None:
        self._room = 0
        self._trim()

    def _trim(self) -> None:
        with suppress(IndexError):
            while len(self._blocks) > self._room and self.process == os.getpid():  # a forked child has no mapping
                self._blocks.pop(0).free()


class HostArena:
    """Every copy in the block holds this. Without a cache to go back to, the block is freed after the last."""

    def __init__(self, nbytes: int, cache: BlockCache | None = None) -> None:
        cache = cache or BlockCache(room=0)
        self._block = cache.take(nbytes)
        self.nbytes = self._block.nbytes
        weakref.finalize(self, cache.give_back, self._block).atexit = False

    def pinned_for(self, places: Collection[Place]) -> Region:
        """The block, for copies from `places`. Memory that cannot be pinned is filled through staging. It may block."""
        place = CPU
        devices = [place for place in places if not place.is_host]
        if devices and all(can_pin_for(backend_of(device)) for device in devices):
            with suppress(DeviceError):
                for device in devices:
                    self._block.pin(backend_of(device), device.index)
                place = PINNED
        return Region(place, self._block.address, (self.nbytes,), None, UINT8, self)


def laid_out(sources: Regions, buffer: Region, offsets: Iterable[int]) -> Regions:
    """Room for a copy in C order of each of `sources`."""
    count = len(sources)
    addresses = [buffer.address + offset for offset in offsets]
    return Regions(
        [buffer.place] * count, addresses, sources.shapes, sources.dtypes, sources.sizes, [buffer.owner] * count
    )
