"""Which tensors of a step are stored, and which of them share a file."""

from collections.abc import Sequence

from asynctensor._engine.regions import pick, split_rows
from asynctensor._formats.safetensors.writer import Entries
from asynctensor._runtime.settings import MIB

_FILES = 4  # writes to one file queue on its lock, and each file costs some thirty system calls
_SMALLEST_FILE = 16 * MIB  # each file costs two fsyncs
_LARGEST_FILE = 4096 * MIB
_OWN_FILE_FROM = MIB


def file_bytes_for(total: int) -> int:
    return min(max(-(-total // _FILES), _SMALLEST_FILE), _LARGEST_FILE)


def into_files(entries: Entries, rows: Sequence[int]) -> list[list[int]]:
    sizes = pick(entries.sizes, rows)
    return [pick(rows, group) for group in split_rows(sizes, file_bytes_for(sum(sizes))) if group]


def object_into_files(entries: Entries, rows: Sequence[int]) -> list[list[int]]:
    """A stored object's files are kept while any array in them is, so a large array shares with no other."""
    small = [row for row in rows if entries.sizes[row] < _OWN_FILE_FROM]
    return [[row] for row in rows if entries.sizes[row] >= _OWN_FILE_FROM] + into_files(entries, small)
