"""An archive of `torch.save` that lies within a larger file, as each item of a distributed checkpoint does."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from asynctensor._errors import FormatError
from asynctensor._formats.limits import Budget, quoted
from asynctensor._formats.table import ByteRanges, Crc, Located, Piece, Table
from asynctensor._formats.torch import zipped
from asynctensor._formats.unreadable import refusal
from asynctensor._formats.zip_archive import Archive
from asynctensor.layout._dtypes import DType

_EDGE_BYTES = 2048  # all the headers of an archive of one tensor lie this near to its ends


class _Window:
    """A range of a file, as a file. Its ends are read once, since each read may be a request to a server."""

    def __init__(self, file: ByteRanges, item: "Embedded") -> None:
        self.budget = item.budget
        self.name = f"{quoted(item.name)} in {file.name}"
        self.size = item.nbytes
        self._file = file
        self._start = item.offset
        self._head = file.read(item.offset, min(item.nbytes, 2 * _EDGE_BYTES)) if item.nbytes else b""
        self._tail = b""

    def read(self, offset: int, nbytes: int) -> bytes:
        if offset + nbytes <= len(self._head) or not nbytes:
            return self._head[offset : offset + nbytes]
        if (within := offset - (self.size - _EDGE_BYTES)) < 0:
            return self._file.read(self._start + offset, nbytes)
        self._tail = self._tail or self._file.read(self._start + self.size - _EDGE_BYTES, _EDGE_BYTES)
        return self._tail[within : within + nbytes]


@dataclass(slots=True)
class Embedded:
    """The caller has checked that it lies within its file."""

    name: str
    offset: int
    nbytes: int
    budget: Budget | None = None  # of the checkpoint, for a value that is read when that is opened
    _located: Located | None = None

    def read_value(self, file: ByteRanges) -> Table:
        """A dict that holds the saved value under `name`. The offsets count in `file`."""
        window = _Window(file, self)
        if window.read(0, min(4, window.size)) != b"PK\3\4":
            return Table("torch", unreadable={self.name: "bytes that are damaged, or that torch.save did not write"})
        table = zipped.read_table(window, under=self.name)
        table.crcs = self._crcs_in_file(table)
        table.offsets = [self.offset + offset for offset in table.offsets]
        moved: dict[object, Callable[[ByteRanges], bytes]] = {}  # views of one payload go on sharing its decoder
        for row, detail in table.details.items():
            if detail.pieces is not None:
                pieces = [
                    Piece(self.offset + offset, nbytes)
                    if decode is None
                    else Piece(offset, nbytes, moved.setdefault(decode, partial(self._decode, decode)))
                    for offset, nbytes, decode in detail.pieces
                ]
                table.offsets[row] = 0
                table.details[row] = replace(detail, pieces=pieces)
        return table

    def locate_tensor(self, dtype: DType, shape: tuple[int, ...], file: ByteRanges) -> Located:
        """Find in `file` the one tensor that it must hold."""
        if self._located is None:
            window = _Window(file, self)
            table = zipped.read_table(window, under=self.name)
            if self.name in table.unreadable:
                raise refusal(f"{window.name} is {table.unreadable[self.name]}")
            if (table.names, table.dtypes, table.shapes) != ([self.name], [dtype], [shape]):
                raise FormatError(
                    f"{window.name} is not the {dtype.name}{list(shape)} that the checkpoint's metadata describes; "
                    "they may be of different saves"
                )
            if (detail := table.details.get(0)) is not None and detail.pieces is not None:
                raise FormatError(f"{window.name} is compressed, which PyTorch's checkpoints never are")
            self._located = Located(self.offset + table.offsets[0], detail, self._crcs_in_file(table))
        return self._located

    def check(self, file: ByteRanges) -> None:
        """Raise if it is damaged."""
        archive = Archive(_Window(file, self))
        for name in archive.entries:
            archive.check_entry(name)

    def _crcs_in_file(self, table: Table) -> list[Crc]:
        return [crc._replace(offset=self.offset + crc.offset) for crc in table.crcs]

    def _decode(self, decode: Callable[[ByteRanges], bytes], file: ByteRanges) -> bytes:
        return decode(_Window(file, self))
