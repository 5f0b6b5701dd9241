"""The backends of `cpu` and `pinned`. The host has no streams: its work is done when the call returns."""

from collections.abc import Callable, Sequence

import numpy as np

from asynctensor._devices.backend import Backend, Direction
from asynctensor._devices.memory import address_of, copy_bytes
from asynctensor._devices.pinned import PinnedMemory

HOST_ALIGNMENT = 64  # a cache line, and what JAX needs to share memory


class HostBackend(Backend):
    name = "cpu"

    def device_count(self) -> int:
        return 1

    def allocate(self, device: int, nbytes: int, stream: object) -> tuple[int, object]:
        owner = np.empty(nbytes + HOST_ALIGNMENT, np.uint8)
        address = address_of(owner)
        return address + -address % HOST_ALIGNMENT, owner

    def create_stream(self, device: int) -> None:
        return None

    def current_streams(self, device: int) -> Sequence[None]:
        return [None]

    def record_event(self, device: int, stream: object) -> None:
        return None

    def wait_event(self, device: int, stream: object, event: object) -> None:
        return None

    def synchronize_event(self, device: int, event: object) -> None:
        return None

    def copy(self, device: int, stream: object, dst: int, src: int, nbytes: int, direction: Direction) -> None:
        copy_bytes(dst, src, nbytes)


class PinnedBackend(HostBackend):
    """Page-aligned memory, pinned for the machine's accelerator if it has one."""

    name = "pinned"

    def __init__(self, find_backend: Callable[[], Backend | None]) -> None:
        self._find_backend = find_backend

    def allocate(self, device: int, nbytes: int, stream: object) -> tuple[int, object]:
        owner = PinnedMemory(nbytes, self._find_backend(), use="callers")
        return owner.address, owner
