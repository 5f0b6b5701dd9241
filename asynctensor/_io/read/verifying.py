"""Which of a file's checksums a read compares, and what it raises if one does not match.

Our safetensors files have a digest for each block, and a zip archive has a CRC-32 for each entry. A read fetches all of
each block or entry that it touches. An entry may be a whole large tensor, so an open file remembers those that matched,
and later reads of small parts of them fetch only those parts.
"""

import bisect
import math
from collections.abc import Callable, Iterable, Sequence

from asynctensor._engine.checksums import Checks, Digests
from asynctensor._errors import ChecksumError, FormatError
from asynctensor._formats import detect
from asynctensor._formats.table import Crc
from asynctensor._interop.matching import listed
from asynctensor._io.sources.catalog import OpenFile
from asynctensor._runtime.settings import MIB
from asynctensor._stores.base import Source, download_checks

Damaged = Callable[[int, int], object]  # is told where a block or an entry that does not match starts and ends
_HASHED_AT_ONCE = 4 * MIB


def checks_of(
    file: OpenFile, ranges: Iterable[tuple[int, int]], damaged: Damaged, more_crcs: Sequence[Crc] = ()
) -> Checks | None:
    """The checksums that cover these ranges of the file, if it has any. `more_crcs` are those that its table lacks."""
    table = file.table
    if table.checksums is not None:
        start, block_bytes, digests = table.checksums
        return Digests(start, file.source.size, block_bytes, digests, damaged)
    crcs = sorted({*table.crcs, *more_crcs}) if more_crcs else table.crcs
    if not crcs:
        return None
    due = _crcs_due(crcs, ranges, table.sound)
    if not due:
        return None
    from asynctensor._engine.crcs import CrcChecks  # with zlib-ng, which only zip archives need

    def compare(position: int, value: int) -> None:
        crc = due[position]
        if value == crc.value:
            table.sound.add(crc)
        else:
            table.sound.discard(crc)
            damaged(crc.offset, crc.offset + crc.nbytes)

    return CrcChecks([crc.offset for crc in due], [crc.nbytes for crc in due], compare)


def _crcs_due(crcs: Sequence[Crc], ranges: Iterable[tuple[int, int]], sound: set[Crc]) -> list[Crc]:
    """Those of the entries in which the ranges lie, in order."""
    due = set()
    for start, end in ranges:
        position = bisect.bisect_left(crcs, (start + 1,)) - 1
        crc = crcs[position]
        if position < 0 or start >= crc.offset + crc.nbytes:
            continue
        if 2 * (end - start) >= crc.nbytes or crc not in sound:
            due.add(position)
    return [crcs[position] for position in sorted(due)]


def names_between(file: OpenFile, start: int, end: int) -> list[str]:
    table = file.table
    return [
        name
        for name, offset, shape, dtype in zip(table.names, table.offsets, table.shapes, table.dtypes, strict=True)
        if max(offset, start) < min(offset + math.prod(shape) * dtype.itemsize, end)
    ]


def raiser(file: OpenFile, *, offers_verify: bool) -> Damaged:
    """A `damaged` that raises ChecksumError. It advises `verify=False` if the call has that option."""

    def damaged(start: int, end: int) -> None:
        file.source.check_unchanged()
        names = listed([repr(name) for name in names_between(file, start, end)])
        advice = "Use another copy"
        if file.source.drop_cached_copy():
            advice = "That was the copy in cache_dir, which has been removed, so load it again"
        elif offers_verify:
            advice += "; verify=False would read them as they are"
        raise ChecksumError(
            f"{file.source.name} is damaged: bytes {start} to {end}, which hold data of {names}, do not match their "
            f"checksum. {advice}"
        )

    return damaged


def _is_intact(source: Source) -> bool:
    """Whether a whole file matches any checksums that it has. It blocks."""
    try:
        file = OpenFile(source, detect.read_table(source, lambda suffix: None))
        entries = [(crc.offset, crc.offset + crc.nbytes) for crc in file.table.crcs]
        if checks := checks_of(file, entries, raiser(file, offers_verify=False)):
            hasher = checks.hasher(checks.start)
            for start in range(checks.start, checks.end, _HASHED_AT_ONCE):
                hasher.update([memoryview(source.read(start, min(_HASHED_AT_ONCE, checks.end - start)))])
    except FormatError as error:  # any other may be an index or a manifest, which have no table
        return not isinstance(error, ChecksumError)
    return True


download_checks.append(_is_intact)
