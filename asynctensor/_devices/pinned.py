"""Blocks of page-aligned host memory, which backends may pin, and the pool behind the `pinned` place."""

import bisect
import mmap
import os
import threading
import weakref
from contextlib import suppress
from typing import Literal, TypeAlias

from asynctensor._devices.backend import Backend, EventHandle, device_errors
from asynctensor._devices.memory import array_at, map_pages, populate
from asynctensor._runtime.fork import after_fork, keep_forever
from asynctensor._runtime.settings import MIB, PAGE, round_up
from asynctensor._runtime.threads import unbounded
from asynctensor.layout._dtypes import UINT8

Use: TypeAlias = Literal["ours", "callers", "once"]

_CACHE_BYTES = 1024 * MIB  # of pinned blocks kept for reuse, since unpinning waits for the whole device


class HostBlock:
    """One that is to be pinned must be `internal` or `shared`.

    Otherwise a fork would make it copy-on-write, and the next write would move it away from the pages that the
    device uses. With a `lender`, it is that backend's own pinned memory.
    """

    def __init__(self, nbytes: int, *, internal: bool, shared: bool = False, lender: Backend | None = None) -> None:
        self.nbytes, self.is_lent = nbytes, lender is not None
        self._memory: object
        if lender is None:
            self.address, self._memory = map_pages(nbytes, internal=internal, shared=shared)
        else:
            self.address, self._memory = lender._lend_pinned_memory(nbytes)
        self._internal = internal
        self._pins: dict[Backend, int] = {}
        self._last_uses: list[tuple[Backend, int, EventHandle]] = []  # each with its device
        self._lock = threading.Lock()
        if internal:
            _internal_blocks.add(self)

    @property
    def is_pinned(self) -> bool:
        return bool(self._pins)

    def pin(self, backend: Backend, device: int) -> None:
        """Slow the first time, so never on a loop's thread."""
        if backend in self._pins or type(backend).pin is Backend.pin:
            return
        with self._lock, device_errors(f"{backend.name}:{device}", f"pin {self.nbytes} bytes of host memory"):
            if backend not in self._pins:
                # Fault the pages in first: while a driver pins, it holds up other threads' launches.
                # Other transfers may be using parts of an internal block, so nothing may be written to it.
                if not populate(self.address, self.nbytes) and not self._internal:
                    array_at(self.address, (self.nbytes // PAGE,), (PAGE,), UINT8.numpy).fill(0)
                backend.pin(device, self.address, self.nbytes)
                self._pins[backend] = device

    def follow_current_streams(self, backend: Backend) -> None:
        """Note that the work queued so far on this thread's streams may be using the block."""
        for device in backend.started_devices():
            for stream in backend.current_streams(device):
                if not backend.is_idle(device, stream):
                    self._last_uses.append((backend, device, backend.record_event(device, stream)))

    def is_idle(self) -> bool:
        with suppress(Exception):  # a failed device passes no event
            if all(backend.has_passed(device, event) for backend, device, event in self._last_uses):
                self._last_uses = []
        return not self._last_uses

    def free(self) -> None:
        """From any thread, finalizers included."""
        if self._pins or self._last_uses:
            unbounded.submit(self._unpin_and_unmap)
        else:
            self._release()

    def _unpin_and_unmap(self) -> None:
        try:
            for backend, device, event in self._last_uses:
                backend.synchronize_event(device, event)
            for backend, device in self._pins.items():
                backend.unpin(device, self.address, self.nbytes)
        except Exception:
            keep_forever(self)  # the driver still knows these addresses, so they must not be used again
        else:
            self._release()

    def _release(self) -> None:
        memory, self._memory = self._memory, None
        if isinstance(memory, mmap.mmap):
            memory.close()


class PinnedMemory:
    """Owns one allocation of the `pinned` place.

    A caller may drop an array while a copy that it has queued still uses the memory. So `use` says when the memory may
    be used again: `"ours"` at once, `"callers"` when the streams that were current at the drop have passed that point,
    and `"once"` never, as it is unpinned, which waits for every stream.
    """

    def __init__(self, nbytes: int, backend: Backend | None, device: int | None = None, *, use: Use = "ours") -> None:
        size = round_up(max(nbytes, 1), max(PAGE, 1 << max(0, nbytes.bit_length() - 4)))  # wastes an eighth at most
        if backend is not None and backend._lends_pinned_memory:
            block = HostBlock(size, internal=False, lender=backend)
        else:
            block = _pool.take(size) or HostBlock(size, internal=False, shared=backend is not None)
            if backend is not None:
                block.pin(backend, backend._device_to_pin_with() if device is None else device)
        self.address = block.address
        with _pool.lock:
            _pool.ends[block.address] = block.address + size
            bisect.insort(_pool.starts, block.address)
        weakref.finalize(self, _give_back, block, backend, use, _pool, _pool.forks).atexit = False


def _give_back(block: HostBlock, backend: Backend | None, use: Use, pool: "_Pool", forks: int) -> None:
    """A finalizer, on the thread that dropped the memory."""
    if pool is not _pool:  # inherited through a fork: the parent's driver knows it, ours does not
        if block.is_lent:
            keep_forever(block)
        return
    with pool.lock:
        del pool.ends[block.address]
        pool.starts.remove(block.address)
    # A child that was forked meanwhile shares these pages, and may still be reading the array in them.
    is_reusable = forks == pool.forks and block.nbytes <= _CACHE_BYTES
    is_reusable &= backend is not None and use != "once" and not block.is_lent
    if use != "ours" and backend is not None:
        try:
            block.follow_current_streams(backend)
        except Exception:  # a failed device; unpinning waits for whatever it still runs
            is_reusable = False
    if is_reusable:
        pool.keep(block)
    else:
        block.free()


def can_pin_for(backend: Backend) -> bool:
    """Whether copies between a `HostBlock` of ours and this backend's devices can be queued without blocking."""
    return not backend._lends_pinned_memory


def has_pinned_memory() -> bool:
    return bool(_pool.starts)


def is_pinned(address: int) -> bool:
    """Whether the address lies in a live allocation of the `pinned` place, whichever array wraps it."""
    if not _pool.starts:
        return False
    with _pool.lock, suppress(IndexError, KeyError):  # a collection may free a block between these lines
        start = _pool.starts[bisect.bisect_right(_pool.starts, address) - 1]
        return start <= address < _pool.ends[start]
    return False


class _Pool:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # finalizers take it too
        self.starts: list[int] = []
        self.ends: dict[int, int] = {}
        self.forks = 0
        self._by_age: dict[HostBlock, None] = {}  # the cached blocks, least recently used first
        self._by_size: dict[int, dict[HostBlock, None]] = {}  # likewise
        self._cached_bytes = 0

    def take(self, nbytes: int) -> HostBlock | None:
        """A cached block that no stream is using. The newest keeps the set in use small; the oldest is soonest idle."""
        with self.lock:
            blocks = self._by_size.get(nbytes)
            candidates = [next(reversed(blocks)), next(iter(blocks))] if blocks else []
            for block in candidates:
                if block.is_idle() and self._remove(block):
                    return block
        return None

    def keep(self, block: HostBlock) -> None:
        """Cache a block, in place of those that have gone unused for longest if there is no room."""
        evicted = []
        with self.lock:
            self._by_age[block] = None
            self._by_size.setdefault(block.nbytes, {})[block] = None
            self._cached_bytes += block.nbytes
            while self._cached_bytes > _CACHE_BYTES:
                oldest = next(iter(self._by_age))
                if self._remove(oldest):
                    evicted.append(oldest)
        for each in evicted:
            each.free()

    def _remove(self, block: HostBlock) -> bool:
        """False if a finalizer that interrupted the caller has evicted it."""
        if self._by_age.pop(block, False) is False:
            return False
        del self._by_size[block.nbytes][block]
        self._cached_bytes -= block.nbytes
        return True


_pool = _Pool()
_internal_blocks: weakref.WeakSet[HostBlock] = weakref.WeakSet()


def _count_fork() -> None:
    _pool.forks += 1


os.register_at_fork(before=_count_fork)


@after_fork
def _discard_blocks() -> None:
    global _pool
    # The child has no such mappings, and unmapping their addresses could hit newer ones.
    keep_forever(list(_internal_blocks))
    _pool = _Pool()
