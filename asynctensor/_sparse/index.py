"""An open-addressing hash index in NumPy. A whole batch probes together, and each round keeps those not yet settled.

A slot holds only a position, and the key is compared where the caller stores it. So no key value is
reserved, and slots are small enough to leave most of them empty, which keeps the rounds few.
"""

import os
from collections.abc import Iterator
from itertools import count
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Keys: TypeAlias = npt.NDArray[np.int64]
Positions: TypeAlias = npt.NDArray[np.intp]

ABSENT = -1  # as a position; in a slot it means empty
_REMOVED = -2
_MOST_LOAD = 0.4
_BLOCK = 1 << 16  # keys at a time, so that temporaries stay in the cache
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_FOLD = np.uint64(29)  # not 32, which would cancel ids whose halves are equal
# Random, so that no set of ids is slow in every run. No result depends on it.
_SALT = np.uint64(int.from_bytes(os.urandom(8)) | 1)


def _hashed(keys: Keys, bits: int, salt: np.uint64 = _SALT) -> Positions:
    """A product mixes only upwards, so each comes after a fold of the high bits onto the low."""
    mixed = keys.view(np.uint64) >> _FOLD
    mixed ^= keys.view(np.uint64)
    mixed *= salt
    mixed ^= mixed >> _FOLD
    mixed *= _MIXER
    mixed >>= np.uint64(64 - bits)
    return mixed.view(np.intp)


def _blocks(length: int) -> Iterator[slice]:
    return (slice(start, start + _BLOCK) for start in range(0, length, _BLOCK))


class KeyIndex:
    """Has a fixed size. Each round steps one slot further than the last, which reaches every slot."""

    def __init__(self, keys_wanted: int) -> None:
        self._bits = max(4, int(keys_wanted / _MOST_LOAD).bit_length())
        self._slots: npt.NDArray[Any] = np.full(1 << self._bits, ABSENT, np.int32 if self._bits < 32 else np.int64)
        self._has_removed = False
        self.room = int(len(self._slots) * _MOST_LOAD)  # a removal gives none back, as its slot is not empty

    def find(self, keys: Keys, stored: Keys, ends: Positions | None = None) -> Positions:
        """The position of each key in `stored`, or ABSENT. `ends` is filled with the slot where each search ended."""
        positions = np.empty(len(keys), np.intp)
        for block in _blocks(len(keys)):
            self._find(keys[block], stored, positions[block], None if ends is None else ends[block])
        return positions

    def _find(self, keys: Keys, stored: Keys, positions: Positions, ends: Positions | None) -> None:
        at = _hashed(keys, self._bits)
        positions[:] = self._slots.take(at, mode="clip")
        found = positions
        unsettled = None
        for step in count(1):
            if ends is not None:
                ends[slice(None) if unsettled is None else unsettled] = at
            others = stored.take(found, mode="clip") != keys
            others &= found != ABSENT
            if self._has_removed:
                others |= found == _REMOVED
            (again,) = others.nonzero()
            if not len(again):
                return
            unsettled = again if unsettled is None else unsettled.take(again)
            keys = keys.take(again)
            at = self._stepped(at.take(again), step)
            positions[unsettled] = found = self._slots.take(at, mode="clip").astype(np.intp)

    def fill(self, stored: Keys, positions: Positions) -> None:
        """For a new index. Sorted by slot, the writes are sequential and the collisions are neighbours."""
        if self._bits >= 32 or len(stored) >= 2**32:
            return self.add(stored.take(positions), positions)
        self.room -= len(positions)
        packed = np.empty(len(positions), np.intp)
        for block in _blocks(len(positions)):
            packed[block] = _hashed(stored.take(positions[block]), self._bits) << 32 | positions[block]
        packed.sort()
        displaced = np.zeros(len(packed), bool)
        for block in _blocks(len(packed)):
            at = packed[block.start : block.stop + 1] >> 32
            displaced[block.start : block.start + len(at) - 1] = at[:-1] == at[1:]  # the last write wins
            self._slots[at[:_BLOCK]] = packed[block].astype(np.int32)
        losers = packed.compress(displaced) & 0xFFFFFFFF
        for block in _blocks(len(losers)):
            self._add(stored.take(losers[block]), losers[block])

    def add(self, keys: Keys, positions: Positions, ends: Positions | None = None) -> None:
        """For distinct keys that are absent, and no more than `room`.

        `ends` from a `find` since the last `add` are empty slots, which saves nearly all keys a second search.
        """
        self.room -= len(keys)
        if ends is not None:
            self._slots[ends] = claims = positions.astype(self._slots.dtype)
            (lost,) = (self._slots.take(ends, mode="clip") != claims).nonzero()
            keys = keys.take(lost)
            positions = positions.take(lost)
        for block in _blocks(len(keys)):
            self._add(keys[block], positions[block])

    def _add(self, keys: Keys, positions: Positions) -> None:
        slots = self._slots
        at = _hashed(keys, self._bits)
        claims = positions.astype(slots.dtype)
        for step in count(1):
            # Each claims its slot if that is vacant, and reads back who won. Arithmetic is quicker than a mask.
            held = slots.take(at, mode="clip")
            held += (claims - held) * (held < 0)
            slots[at] = held
            (lost,) = (slots.take(at, mode="clip") != claims).nonzero()
            if not len(lost):
                return
            claims = claims.take(lost)
            at = self._stepped(at.take(lost), step)

    def remove(self, keys: Keys, positions: Positions) -> None:
        """For distinct keys that are present."""
        self._has_removed = True
        at = _hashed(keys, self._bits)
        for step in count(1):
            here = self._slots.take(at) == positions
            self._slots[at[here]] = _REMOVED
            (again,) = (~here).nonzero()
            if not len(again):
                return
            positions = positions.take(again)
            at = self._stepped(at.take(again), step)

    def _stepped(self, at: Positions, step: int) -> Positions:
        at += step
        at &= len(self._slots) - 1
        return at


def distinct(keys: Keys) -> tuple[Positions, Positions]:
    """Where each distinct key occurs last, in order; and for every key, which of those it is."""
    everyone = np.arange(len(keys))
    if not _may_repeat(keys):
        return everyone, everyone
    last = everyone.copy()
    unsettled = everyone
    salt = int(_SALT)
    while len(unsettled):
        # Equal keys meet in one slot, where the last write wins. Those that lose to another key try again.
        bits = len(unsettled).bit_length() + 1
        theirs = keys.take(unsettled)
        at = _hashed(theirs, bits, np.uint64(salt))
        slots = np.empty(1 << bits, np.intp)
        slots[at] = unsettled
        last[unsettled] = winners = slots.take(at)
        unsettled = unsettled[keys.take(winners) != theirs]
        salt = salt * int(_MIXER) % 2**64
    (chosen,) = (last == everyone).nonzero()
    everyone[chosen] = np.arange(len(chosen))
    return chosen, everyone.take(last)


def _may_repeat(keys: Keys) -> bool:
    ordered = np.sort(keys)
    return bool((ordered[1:] == ordered[:-1]).any())
