"""NumPy's `.npz`: a zip archive of `.npy` files, stored or deflated."""

from asynctensor._errors import FormatError
from asynctensor._formats import npy
from asynctensor._formats.cursor import MemoryRanges
from asynctensor._formats.limits import Budget, budget_of, check_tensor_count, check_total_expansion, quoted
from asynctensor._formats.numpy_types import array_detail
from asynctensor._formats.table import ByteRanges, Detail, Piece, Table
from asynctensor._formats.zip_archive import Archive

_SUFFIX = ".npy"
_USUAL_HEADER_BYTES = 256


def is_npz(archive: Archive) -> bool:
    """`numpy.savez` without arrays writes an empty archive."""
    names = archive.entries
    has_arrays = any(name.endswith(_SUFFIX) for name in names)
    return not names or (has_arrays and not any(name.endswith("data.pkl") for name in names))


def read_members(archive: Archive, file: ByteRanges) -> Table:
    check_tensor_count(len(archive.entries), file)
    table = Table("npz", zipped=True)
    budget = budget_of(file)
    pieces = {}
    for entry, info in archive.entries.items():
        if entry.endswith(_SUFFIX) and not entry.startswith("__MACOSX/"):
            pieces[entry] = archive.locate(entry)
            _add_array(table, archive, entry, pieces[entry], f"{file.name}: entry {quoted(entry)}", budget)
        elif info.file_size:
            table.unreadable[entry] = "a file that is not a .npy array"
    if clash := table.unreadable.keys() & table.names:
        raise FormatError(f"{file.name} has two entries that both give the name {quoted(clash.pop())}")
    check_total_expansion(sum(piece.nbytes for piece in pieces.values()), file.size, file.name)
    table.crcs = archive.crcs_of(pieces)
    return table


def _add_array(table: Table, archive: Archive, entry: str, piece: Piece, what: str, budget: Budget) -> None:
    name = entry.removesuffix(_SUFFIX)
    start = archive.read_start(entry, _USUAL_HEADER_BYTES)
    if (needed := npy.header_bytes(start)) > len(start):
        start = archive.read_start(entry, needed)
    description, fortran_order, shape, offset = npy.read_header(MemoryRanges(what, start))
    budget.spend(header_bytes=offset, steps=max(0, offset - _USUAL_HEADER_BYTES))
    if description == "|O":
        table.unreadable[name] = "a NumPy array of Python objects"
        return
    nbytes = piece.nbytes - offset
    dtype, swapped = npy.checked_dtype(description, shape, nbytes, what)
    detail = array_detail(shape, fortran_order, swapped)
    if not nbytes:  # no read will ever look at it
        archive.check_entry(entry)
    elif piece.decode is not None:
        detail = detail or Detail()
        detail.pieces = [Piece(offset, nbytes, piece.decode)]
    table.add(name, dtype, shape, piece.offset + offset if nbytes else 0, detail)
