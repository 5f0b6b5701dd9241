"""The memory of a Checkpointer's snapshots, which is kept from one save to the next.

There is one buffer on the host, and with `"device"` one on each device. Arrays are placed on their own device while
it has room, and then on the host. With `"auto"`, those that would take too much of the host's memory get no copy.
"""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Literal, NamedTuple, TypeAlias

from asynctensor._background.host_memory import HostArena, laid_out
from asynctensor._background.snapshot import Copies
from asynctensor._devices.backend import device_errors
from asynctensor._devices.place import Place
from asynctensor._devices.registry import backend_of
from asynctensor._engine.region import Region
from asynctensor._engine.regions import Regions, distinct, pick
from asynctensor._errors import DeviceError
from asynctensor._formats.safetensors.writer import widest_first
from asynctensor._interop.frameworks.registry import JAX, TENSOR, TORCH
from asynctensor._io.write.payload import CapturedPayload
from asynctensor._runtime import cgroups
from asynctensor._runtime.fork import keep_forever
from asynctensor._runtime.settings import HUGE_PAGE, PAGE, round_up
from asynctensor.layout._dtypes import UINT8

Mode: TypeAlias = Literal["auto", "device", "host", "none"]
MODES = ("auto", "device", "host", "none")

_DEVICE_ALIGNMENT = 256  # of each tensor, for wide loads
_DEVICE_HEADROOM = 1 / 8  # of a device's total; arbitrary, for steps that need more than those so far


class _Placement(NamedTuple):
    buffer: Region
    offsets: dict[int, int]  # by row


class SnapshotMemory:
    """The buffers grow to fit. One save at a time uses them."""

    def __init__(self, mode: Mode) -> None:
        self._mode = mode
        self._process = os.getpid()
        self._on_device: dict[Place, Region] = {}
        self._on_host: HostArena | None = None
        self._last: tuple[object, Copies] | None = None  # a layout, and the copies that it was given

    def free(self) -> None:
        if self._process != os.getpid():  # the buffers are the parent's
            keep_forever((self._on_device, self._on_host))
            self._process = os.getpid()
        self._on_device = {}
        self._on_host = None
        self._last = None

    def assign(self, payload: CapturedPayload, files: Sequence[Sequence[int]]) -> Copies:
        """Find room for the rows of `files`. It may block."""
        if self._process != os.getpid():
            self.free()
        regions = payload.captured.regions
        rows = self._rows_to_copy(payload, files)
        layout = (files, rows, regions.places, regions.shapes, regions.dtypes)
        if self._last is not None and self._last[0] == layout:  # as in most saves, and the caller is waiting
            return self._last[1]
        self._last = None

        placements: list[_Placement] = []
        if self._mode == "device":
            placements += self._place_on_devices(payload, rows)
        on_devices = {row for placement in placements for row in placement.offsets}
        others = sorted(set(rows) - on_devices)
        if others and self._mode != "none":
            placements += self._place_on_host(payload, files, others)

        copied: list[int] = []
        room = Regions()
        for buffer, offsets in placements:
            copied += offsets
            room += laid_out(regions.take(list(offsets)), buffer, offsets.values())
        copies = Copies(copied, room, is_streamed=len(copied) < len(rows))
        if not copies.is_streamed:
            self._last = (layout, copies)
        return copies

    def _rows_to_copy(self, payload: CapturedPayload, files: Sequence[Sequence[int]]) -> list[int]:
        regions, frameworks = payload.captured.regions, payload.captured.frameworks
        rows = [row for file in files for row in file if regions.sizes[row]]
        if self._mode == "auto":  # JAX's cannot change, but on a device, holding one could keep it from being donated
            return [row for row in rows if not (frameworks[row] is JAX and regions.places[row].is_host)]
        return rows

    def _place_on_devices(self, payload: CapturedPayload, rows: list[int]) -> list[_Placement]:
        placements = []
        for place in payload.captured.places:
            own = [row for row in rows if payload.captured.regions.places[row] is place]
            if place.is_host or not own:
                continue
            with suppress(DeviceError):  # out of memory; any other fault will also fail the copy
                offsets = self._reserve_on_device(payload, place, own)
                if offsets:
                    placements.append(_Placement(self._on_device[place], offsets))
        return placements

    def _place_on_host(
        self, payload: CapturedPayload, files: Sequence[Sequence[int]], rows: list[int]
    ) -> list[_Placement]:
        with suppress(OSError, MemoryError):
            offsets = self._reserve_on_host(payload, files, rows)
            if offsets and self._on_host is not None:
                places = distinct(pick(payload.captured.regions.places, offsets))
                return [_Placement(self._on_host.pinned_for(places), offsets)]
        return []

    def _reserve_on_device(self, payload: CapturedPayload, place: Place, rows: list[int]) -> dict[int, int]:
        """Grow the device's buffer, and give the offset of each row that has room."""
        held = self._on_device[place].nbytes if place in self._on_device else 0
        sizes = {row: round_up(payload.regions.sizes[row], _DEVICE_ALIGNMENT) for row in rows}
        if sum(sizes.values()) > held:
            sizes = _fitting(sizes, held + max(0, _spare_on_device(place)))
        if sum(sizes.values()) > held:
            self._on_device.pop(place, None)
            framework = payload.captured.frameworks[rows[0]]
            # What CuPy's pool has once held, PyTorch could not use after the Checkpointer is closed.
            allocator = TORCH if framework is TORCH else TENSOR
            stream = payload.streams.first(place, framework.name)
            self._on_device[place] = allocator.allocate(place, (sum(sizes.values()),), UINT8, None, stream)
            payload.events += payload.streams.events([(place, framework.name)])
        return dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))

    def _reserve_on_host(
        self, payload: CapturedPayload, files: Sequence[Sequence[int]], rows: list[int]
    ) -> dict[int, int]:
        """The same for the host. Each file's tensors lie as they will in the file, so direct I/O writes from here."""
        held = 0 if self._on_host is None else self._on_host.nbytes
        sizes = {row: payload.regions.sizes[row] for row in rows}
        padding = len(files) * PAGE
        if self._mode == "auto" and sum(sizes.values()) + padding > held:
            sizes = _fitting(sizes, held + cgroups.spare_on_host() - padding)
        offsets: dict[int, int] = {}
        end = 0
        for file in files:
            own = [row for row in file if row in sizes]
            end = round_up(end, PAGE)
            for row in pick(own, widest_first(payload.entries.take(own))):
                offsets[row] = end
                end += sizes[row]
        if offsets and (self._on_host is None or end > held):
            self._on_host = None  # so that two are never held
            self._on_host = HostArena(round_up(end, HUGE_PAGE))
        return offsets


def _spare_on_device(place: Place) -> float:
    """Negative where the headroom is already in use, and infinite where only allocating will tell."""
    with device_errors(place, "report its free memory"):
        memory = backend_of(place).free_memory(place.index)
    return math.inf if memory is None else memory[0] - memory[1] * _DEVICE_HEADROOM


def _fitting(sizes: dict[int, int], room: float) -> dict[int, int]:
    chosen = {}
    for row, size in sizes.items():
        if size <= room:
            chosen[row] = size
            room -= size
    return chosen
