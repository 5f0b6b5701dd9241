"""The streams that a call must follow."""

from collections.abc import Iterable, Sequence
from typing import Any

from asynctensor._devices.channels import Event, current_streams, is_idle, record_event
from asynctensor._devices.context import devices_in_use
from asynctensor._devices.place import PINNED, Place


class CallerStreams:
    """The streams that were current on the caller's thread, for each device and framework in a call."""

    def __init__(self, *places: Place, follows_pinned: bool = True) -> None:
        self._streams: dict[tuple[Place, str], Sequence[Any]] = {}
        self._must_follow_pinned = follows_pinned
        self._busy: list[tuple[Place, Any]] = []  # streams whose work may be using the call's pinned arrays
        for place in places:
            self.add(place)

    def __contains__(self, key: tuple[Place, str]) -> bool:
        return key in self._streams

    def add(self, place: Place, framework: str = "", streams: Sequence[Any] | None = None) -> None:
        """Without `streams`, all of the backend's current ones."""
        if place is PINNED:
            self._follow_pinned()
        elif not place.is_host and (place, framework) not in self._streams:
            self._streams[place, framework] = current_streams(place) if streams is None else streams

    def _follow_pinned(self) -> None:
        """A copy with `non_blocking=True` reads or writes pinned memory in the order of a stream of any device."""
        if self._must_follow_pinned:
            self._must_follow_pinned = False
            for place in devices_in_use():
                self._busy += [(place, stream) for stream in current_streams(place) if not is_idle(place, stream)]

    @property
    def holds_the_host(self) -> bool:
        """Whether the host must wait for a device before it touches the call's pinned arrays."""
        return bool(self._busy)

    def of(self, place: Place, framework: str = "") -> Sequence[Any]:
        return () if place.is_host else self._streams[place, framework]

    def pinned_events(self) -> list[Event]:
        return [record_event(place, stream)._replace(guards_pinned=True) for place, stream in self._busy]

    def first(self, place: Place, framework: str = "") -> Any:
        """The stream to allocate on."""
        return None if place.is_host else self._streams[place, framework][0]

    def events(self, only: Iterable[tuple[Place, str]] | None = None) -> list[Event]:
        """New events. Fresh memory needs them too: work queued before it was allocated may still be using it."""
        keys = self._streams if only is None else [key for key in only if key in self._streams]
        events = [record_event(place, stream) for place, name in keys for stream in self._streams[place, name]]
        if only is None:
            events += self.pinned_events()
        return events
