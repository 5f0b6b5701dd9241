"""Find the entries of a zip archive without reading them, and inflate those that are compressed.

`zipfile` reads the directory, which says where each entry's header is but not where its data starts. That takes a read
of the header, unless PyTorch's padding predicts it. A stored entry is then a range of the file, which the engine reads
and verifies against `crcs_of`. A compressed one is a `Piece` with a function that inflates and checks it.
"""

import io
import struct
import zipfile
from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from typing import IO, cast

from zlib_ng import zlib_ng

from asynctensor._errors import ChecksumError, FormatError, LimitError
from asynctensor._formats.limits import check_expansion, quoted
from asynctensor._formats.table import ByteRanges, Crc, Piece

MAX_DIRECTORY_BYTES = 32 << 20

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_END = struct.Struct("<4s16xH")
_ENCRYPTED, _HAS_DESCRIPTOR = 0x1, 0x8
_DESCRIPTOR_BYTES = (16, 24)  # the second in zip64
_TORCH_ALIGNMENT = 64
_PADDING_HEADER_BYTES = 4
_INFLATE_BYTES = 1 << 20
_CHECK_BYTES = 16 << 20
_MAX_DEFLATE_RATIO = 1032
_InflateError = cast(type[Exception], zlib_ng.error)  # its stub calls it an instance
_NO_CRC = 0  # PyTorch can be told to write no checksums


class Archive:
    def __init__(self, file: ByteRanges) -> None:
        self._file = file
        self._offsets: dict[str, int] = {}
        entries, directory_offset = _read_directory(file)
        self.entries = {entry.filename: entry for entry in entries}
        if len(self.entries) != len(entries):
            raise FormatError(f"{file.name} is a zip archive that has two entries of the same name")
        starts = sorted(entry.header_offset for entry in entries)
        self._ends = dict(pairwise([*starts, directory_offset]))
        if len(self._ends) != len(entries) or (starts and not 0 <= starts[0] <= starts[-1] < directory_offset):
            raise FormatError(f"{file.name} is a zip archive whose entries overlap or lie outside it")
        if first := min([*starts[:1], directory_offset]):
            raise _several(file, f"{first} bytes before")
        self._padded_by_torch = False

    def locate(self, name: str) -> Piece:
        """The whole contents of an entry."""
        entry = self.entries[name]
        what = self._what(name)
        if entry.flag_bits & _ENCRYPTED:
            raise FormatError(f"{what} is encrypted")
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FormatError(f"{what} has compression method {entry.compress_type}; only deflate can be read")
        deflated = entry.compress_type == zipfile.ZIP_DEFLATED
        fits = entry.file_size <= _MAX_DEFLATE_RATIO * entry.compress_size
        if not (fits if deflated else entry.file_size == entry.compress_size):
            raise FormatError(f"{what} claims to hold {entry.file_size} bytes in {entry.compress_size}")
        if entry.file_size == 0:
            return Piece(0, 0)
        offset = self._offsets.get(name) or self._predicted_offset(entry) or self._read_offset(entry, what)
        self._offsets[name] = offset
        if not deflated:
            return Piece(offset, entry.file_size)
        check_expansion(entry.file_size, self._file, what)
        return Piece(0, entry.file_size, partial(_inflate, entry, offset, what))

    def read(self, name: str, limit: int) -> bytes:
        """The contents of a small entry, checked."""
        nbytes = self.entries[name].file_size
        if nbytes > limit:
            raise LimitError(f"{self._what(name)} has {nbytes} bytes; the limit is {limit}")
        piece = self.locate(name)
        if piece.decode is not None:
            return piece.decode(self._file)
        data = self._file.read(piece.offset, piece.nbytes)
        self.check(name, data)
        return data

    def read_start(self, name: str, nbytes: int) -> bytes:
        """Up to `nbytes` of an entry, unchecked."""
        entry = self.entries[name]
        piece = self.locate(name)
        if piece.decode is None:
            return self._file.read(piece.offset, min(nbytes, piece.nbytes))
        compressed = self._file.read(self._offsets[name], min(entry.compress_size, 2 * nbytes + 1024))
        try:
            return zlib_ng.decompressobj(-zlib_ng.MAX_WBITS).decompress(compressed, nbytes)
        except _InflateError as error:
            raise FormatError(f"{self._what(name)} cannot be inflated: {error}") from None

    def crcs_of(self, pieces: Mapping[str, Piece]) -> list[Crc]:
        """For `Table.crcs`, given where entries lie. An inflated one is checked as that happens, and so left out."""
        crcs = [
            Crc(piece.offset, piece.nbytes, self.entries[name].CRC)
            for name, piece in pieces.items()
            if piece.nbytes and piece.decode is None and self.entries[name].CRC != _NO_CRC
        ]
        return sorted(crcs)

    def check_entry(self, name: str) -> None:
        """Read an entry of any size, and raise if it is damaged."""
        file = self._file
        piece = self.locate(name)
        if piece.decode is not None:
            piece.decode(file)
            return
        if self.entries[name].CRC == _NO_CRC:
            return
        crc = 0
        end = piece.offset + piece.nbytes
        for start in range(piece.offset, end, _CHECK_BYTES):
            crc = zlib_ng.crc32(file.read(start, min(_CHECK_BYTES, end - start)), crc)
        _check_crc(self.entries[name], crc, self._what(name))

    def check(self, name: str, data: bytes) -> None:
        _check_crc(self.entries[name], zlib_ng.crc32(data), self._what(name))

    def _what(self, name: str) -> str:
        return f"{self._file.name}: entry {quoted(name)}"

    def _predicted_offset(self, entry: zipfile.ZipInfo) -> int | None:
        """Spares a read per tensor. PyTorch pads each header to the next multiple of 64, and the result is
        trusted only if it leaves exactly a descriptor between the data and the next entry."""
        if not (self._padded_by_torch and entry.flag_bits & _HAS_DESCRIPTOR):
            return None
        header_bytes = _LOCAL_HEADER.size + len(entry.filename.encode()) + len(entry.extra) + _PADDING_HEADER_BYTES
        offset = entry.header_offset + header_bytes
        offset += -offset % _TORCH_ALIGNMENT
        return offset if self._ends[entry.header_offset] - offset - entry.compress_size in _DESCRIPTOR_BYTES else None

    def _read_offset(self, entry: zipfile.ZipInfo, what: str) -> int:
        start, end = entry.header_offset, self._ends[entry.header_offset]
        wanted = _LOCAL_HEADER.size + len(entry.filename.encode()) + 2
        header = self._file.read(start, min(wanted, end - start))
        if len(header) < _LOCAL_HEADER.size or not header.startswith(b"PK\3\4"):
            raise FormatError(f"{what} has no header at byte {start}, where the archive's directory puts it")
        _, name_bytes, extra_bytes = _LOCAL_HEADER.unpack_from(header)
        extra_start = _LOCAL_HEADER.size + name_bytes
        offset: int = start + extra_start + extra_bytes
        if offset + entry.compress_size > end:
            raise FormatError(f"{what} ends at byte {offset + entry.compress_size}, but the next starts at byte {end}")
        if (gap := end - offset - entry.compress_size) > max(_DESCRIPTOR_BYTES):
            raise FormatError(f"{what} is followed by {gap} bytes that belong to no entry")
        if extra_bytes and header[extra_start:] == b"FB" and offset % _TORCH_ALIGNMENT == 0:
            self._padded_by_torch = True
        return offset


def _inflate(entry: zipfile.ZipInfo, offset: int, what: str, file: ByteRanges) -> bytes:
    """Memory grows with what really comes out, and never beyond the size that the directory gave."""
    inflater = zlib_ng.decompressobj(-zlib_ng.MAX_WBITS)
    output = io.BytesIO()
    crc = 0
    end = offset + entry.compress_size
    for start in range(offset, end, _INFLATE_BYTES):
        compressed = file.read(start, min(_INFLATE_BYTES, end - start))
        try:
            block = inflater.decompress(compressed, entry.file_size - output.tell() + 1)
        except _InflateError as error:
            raise FormatError(f"{what} cannot be inflated: {error}") from None
        output.write(block)
        crc = zlib_ng.crc32(block, crc)
        if inflater.unused_data or output.tell() > entry.file_size:
            break
    if output.tell() != entry.file_size or not inflater.eof or inflater.unused_data:
        raise FormatError(f"{what} does not inflate to the {entry.file_size} bytes that it claims")
    _check_crc(entry, crc, what)
    return output.getvalue()


def _check_crc(entry: zipfile.ZipInfo, crc: int, what: str) -> None:
    if entry.CRC not in (crc, _NO_CRC):
        raise ChecksumError(f"{what} is damaged: its CRC-32 is {crc:08x}, but {entry.CRC:08x} was written")


def _several(file: ByteRanges, where: str) -> FormatError:
    return FormatError(
        f"{file.name} has {where} its last whole zip archive; it is damaged, or holds several saves. "
        "A .distcp file holds several, and can be read only with the rest of its folder"
    )


def _read_directory(file: ByteRanges) -> tuple[list[zipfile.ZipInfo], int]:
    """`zipfile` finds an archive among other bytes, which would then go unread."""
    seekable = _Seekable(file)
    failure: Exception
    try:
        with zipfile.ZipFile(cast(IO[bytes], seekable)) as archive:
            seekable.seek(-_END.size - len(archive.comment), io.SEEK_END)
            if _END.unpack(seekable.read(_END.size)) == (b"PK\5\6", len(archive.comment)):
                return archive.infolist(), archive.start_dir
        failure = _several(file, "bytes after")
    except _ReadFailed as failed:
        failure = failed.error
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError, struct.error) as error:
        failure = FormatError(
            f"{file.name} starts as a zip archive, as torch.save and numpy.savez write, but its directory cannot be "
            f"read ({quoted(str(error))}); the file may be truncated at {file.size} bytes, or hold several saves"
        )
    raise failure


class _ReadFailed(Exception):
    """Carries an error past `zipfile`, which would take an `OSError` for a damaged archive."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class _Seekable:
    """As much of a file object as `zipfile` needs to list entries. Its several looks at the end share one read."""

    def __init__(self, file: ByteRanges) -> None:
        self._file = file
        self._position = 0
        self._tail_start = max(0, file.size - 2048)
        self._tail: bytes | None = None

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("an offset lies before the start of the file")
        self._position = position
        return position

    def read(self, nbytes: int = -1) -> bytes:
        start = min(self._position, self._file.size)
        self._position = self._file.size if nbytes < 0 else min(start + nbytes, self._file.size)
        try:
            return self._read(start, self._position - start)
        except Exception as error:
            raise _ReadFailed(error) from None

    def _read(self, start: int, nbytes: int) -> bytes:
        if nbytes > MAX_DIRECTORY_BYTES:
            raise LimitError(
                f"{self._file.name} has a zip directory of {nbytes} bytes; the limit is {MAX_DIRECTORY_BYTES}"
            )
        if start < self._tail_start:
            return self._file.read(start, nbytes)
        if self._tail is None:
            self._tail = self._file.read(self._tail_start, self._file.size - self._tail_start)
        return self._tail[start - self._tail_start :][:nbytes]
