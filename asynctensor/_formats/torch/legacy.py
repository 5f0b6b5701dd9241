"""`torch.save` before zip archives: five pickles, then each storage behind a count of its elements."""

from asynctensor._errors import FormatError
from asynctensor._formats.cursor import Cursor
from asynctensor._formats.limits import pickle_limit, quoted
from asynctensor._formats.pickle.tree import PickleSource, build_table
from asynctensor._formats.pickle.unpickler import Unpickler
from asynctensor._formats.table import ByteRanges, Piece, Table
from asynctensor._formats.torch.objects import TORCH_GLOBALS, StorageIndex

_VERSION = 1001
_COUNT_BYTES = 8


def read_table(file: ByteRanges) -> Table:
    cursor = Cursor(file)
    index = StorageIndex()
    reader = Unpickler(cursor, TORCH_GLOBALS, pickle_limit(file), index)
    reader.load()  # the magic number, by which the file was recognised
    if reader.load() != _VERSION:
        raise FormatError(f"{file.name} is a pre-zip torch.save file whose version is not {_VERSION}")
    reader.load()  # describes the writer's machine, but storages are little-endian on all
    root = reader.load()
    keys = reader.load()
    if type(keys) is not list or not all(type(key) is str for key in keys) or sorted(keys) != sorted(index.nbytes):
        raise FormatError(f"{file.name} is damaged: its list of storages is not the {len(index.nbytes)} that it uses")
    # The counts repeat what the pickle said. Each would cost a read, so the file's length is checked instead.
    storages = {}
    for key in keys:
        nbytes = index.nbytes[key]
        offset = cursor.skip(_COUNT_BYTES + nbytes, f"storage {quoted(key)}")
        storages[key] = Piece(offset + _COUNT_BYTES, nbytes)
    if cursor.remaining:
        raise FormatError(
            f"{file.name} has {cursor.remaining} bytes after its last storage; it is damaged, or holds several saves"
        )
    return build_table("torch", root, reader, PickleSource(file, storages=storages))
