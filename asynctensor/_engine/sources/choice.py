"""Which kind of `Sources` a call gets."""

from collections.abc import Collection

from asynctensor._engine.pipeline import SMALL_BYTES
from asynctensor._engine.regions import pick
from asynctensor._engine.sources.arrays import Arrays, Group
from asynctensor._engine.sources.base import Sources
from asynctensor._engine.sources.copied import CopiedSources
from asynctensor._engine.sources.watched import WatchedSources

UNTIL_RELEASED = "wait for the transfer's `released` before changing it"
MOST_COPIED_BYTES = 4 * SMALL_BYTES  # what the call of a large transfer may copy


def take_sources(
    arrays: Arrays, advice: str = UNTIL_RELEASED, *, stay_on_device: bool = True, also_copied: Collection[int] = ()
) -> Sources:
    """On the caller's thread, once the call has recorded its events, which refuses a stream that is capturing a graph.

    A job that needs the values on the host alone does without `stay_on_device`, and saves a copy. The rows
    `also_copied` are copied even if the transfer is large.
    """
    groups = arrays.groups()
    if arrays.nbytes <= SMALL_BYTES:
        return CopiedSources(arrays, groups, stay_on_device=stay_on_device)
    if not also_copied:
        return WatchedSources(arrays, groups, advice)
    copied = CopiedSources(arrays, _part_of(groups, also_copied, inside=True), stay_on_device=stay_on_device)
    return WatchedSources(arrays, _part_of(groups, also_copied, inside=False), advice, copied)


def take_in_two(
    arrays: Arrays, advice: str, deferred: Collection[int], deferred_advice: str
) -> tuple[Sources, Sources | None]:
    """For a snapshot that reads the `deferred` rows after the caller has gone on.

    The first are the job's. The second are those of the other rows, unless there is so little that the call copies it.
    """
    others = set(range(len(arrays.regions))).difference(deferred)
    groups = arrays.groups()
    if arrays.nbytes <= SMALL_BYTES:
        return CopiedSources(arrays, groups, stay_on_device=True), None
    now = _part_of(groups, others, inside=True)
    later = _part_of(groups, others, inside=False)
    if sum(pick(arrays.regions.sizes, others)) <= MOST_COPIED_BYTES:
        copied = CopiedSources(arrays, now, stay_on_device=True) if others else None
        return WatchedSources(arrays, later, deferred_advice, copied, is_strict=True), None
    first = WatchedSources(arrays, later, deferred_advice, Sources(arrays), is_strict=True)
    return first, WatchedSources(arrays, now, advice)


def _part_of(groups: list[Group], rows: Collection[int], *, inside: bool) -> list[Group]:
    parts = [group._replace(rows=[row for row in group.rows if (row in rows) == inside]) for group in groups]
    return [part for part in parts if part.rows]
