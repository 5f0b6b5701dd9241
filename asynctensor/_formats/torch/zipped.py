"""`torch.save` as a zip archive: `data.pkl`, and one entry for each storage, all in one top folder."""

from asynctensor._errors import FormatError
from asynctensor._formats import npz
from asynctensor._formats.cursor import Cursor, MemoryRanges
from asynctensor._formats.limits import budget_of, pickle_limit, quoted
from asynctensor._formats.pickle.tree import PickleSource, build_table
from asynctensor._formats.pickle.unpickler import Unpickler
from asynctensor._formats.table import MAX_HEADER_BYTES, ByteRanges, Piece, Table
from asynctensor._formats.torch.objects import TORCH_GLOBALS, StorageIndex
from asynctensor._formats.zip_archive import Archive

_PICKLE = "data.pkl"
# A pickle up to this size is read once. A larger one likely holds NumPy payloads, and is checked without being kept.
_SMALL_PICKLE_BYTES = 4 << 20


def read_table(file: ByteRanges, under: str | None = None) -> Table:
    """With `under`, the tree is a dict that has what was saved under that key."""
    archive = Archive(file)
    if under is None and npz.is_npz(archive):
        return npz.read_members(archive, file)
    folder = _top_folder(archive, file.name)
    name = folder + _PICKLE
    piece = archive.locate(name)
    budget = budget_of(file)
    inflated = None
    if piece.decode is not None:
        budget.spend(header_bytes=min(piece.nbytes, MAX_HEADER_BYTES))
        inflated = MemoryRanges(file.name, archive.read(name, MAX_HEADER_BYTES))
    cursor = Cursor(inflated or file, piece.offset, piece.offset + piece.nbytes)
    if inflated is None and piece.nbytes <= _SMALL_PICKLE_BYTES:
        archive.check(name, cursor.peek(piece.nbytes))
    elif inflated is None:
        archive.check_entry(name)

    index = StorageIndex()
    reader = Unpickler(cursor, TORCH_GLOBALS, pickle_limit(file), index, budget)
    root = reader.load()
    if cursor.remaining:
        raise FormatError(f"{file.name} has {cursor.remaining} bytes after the pickle in its entry {quoted(name)}")
    prefix = f"{folder}data/"
    storages = {key: _storage(archive, prefix + key, n, file.name) for key, n in index.nbytes.items()}
    for entry in archive.entries:
        if entry.startswith(prefix) and entry.removeprefix(prefix) not in index.nbytes and entry != prefix:
            raise FormatError(f"{file.name} has the storage {quoted(entry)}, which its pickle does not use")
    source = PickleSource(file, inflated, storages, _is_big_endian(archive, folder + "byteorder", file.name))
    table = build_table("torch", root if under is None else {under: root}, reader, source)
    table.zipped = True
    table.crcs = archive.crcs_of({prefix + key: piece for key, piece in storages.items()})
    return table


def _top_folder(archive: Archive, file_name: str) -> str:
    """With its slash. PyTorch names it after the file, which may have been renamed since."""
    names = archive.entries
    folders = [name.removesuffix(_PICKLE) for name in names if name.split("/", 1)[-1] == _PICKLE]
    if len(folders) == 1 and f"{folders[0]}constants.pkl" in names:
        raise FormatError(
            f"{file_name} is a TorchScript program, not a torch.save file; "
            "save torch.jit.load(path).state_dict() to get its weights"
        )
    if len(folders) == 1:
        return folders[0]
    if folders:
        raise FormatError(f"{file_name} is a zip archive that holds {len(folders)} saves of torch.save")
    examples = ", ".join(map(quoted, list(names)[:3])) or "nothing"
    raise FormatError(f"{file_name} is a zip archive, but not of torch.save or numpy.savez; it holds {examples}")


def _storage(archive: Archive, name: str, nbytes: int, file_name: str) -> Piece:
    if name not in archive.entries:
        raise FormatError(f"{file_name} lacks the entry {quoted(name)}, which holds a storage of {nbytes} bytes")
    piece = archive.locate(name)
    if piece.nbytes != nbytes:
        raise FormatError(f"{file_name}: entry {quoted(name)} has {piece.nbytes} bytes, but its storage has {nbytes}")
    return piece


def _is_big_endian(archive: Archive, name: str, file_name: str) -> bool:
    order = archive.read(name, 64) if name in archive.entries else b"little"
    if order not in (b"little", b"big"):
        raise FormatError(f"{file_name} has the unknown byte order {order!r}")
    return order == b"big"
