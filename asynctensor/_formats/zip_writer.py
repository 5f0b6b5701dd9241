"""The bytes around the entries of an uncompressed zip archive, laid out as PyTorch does.

Each entry's CRC-32 follows its data, in a descriptor, so an archive can be written in one pass.
"""

import struct
from collections.abc import Sequence

ZIP64_FROM = 0xFFFFFFFF
CRC_OFFSET = 4  # from the end of an entry's data

_IN_ZIP64 = 0xFFFFFFFF  # in the place of a number that the extra field holds
_ALIGNMENT = 64  # of the data, which `torch.load(mmap=True)` uses in place
_FLAGS = 0x808  # a descriptor follows, and names are UTF-8
_DATE = 0x21  # the first day there is, so that equal trees give equal files
_VERSION, _ZIP64_VERSION = 20, 45
_LOCAL = struct.Struct("<4sHHHHHIIIHH")
_CENTRAL = struct.Struct("<4sHHHHHHIIIHHHHHII")
_EXTRA = struct.Struct("<2sH")


class ZipLayout:
    """The archive is `frames[0]`, the first entry's data, `frames[1]` and so on, and then the `directory`.

    The frames have zeros for the CRCs, which the writer fills in. `starts` are the offsets of the entries' data.
    """

    def __init__(self, names: Sequence[str], sizes: Sequence[int]) -> None:
        self.frames: list[bytearray] = []
        self.starts: list[int] = []
        self._entries: list[tuple[bytes, int, int]] = []
        offset = 0
        descriptor = b""
        for name, size in zip(map(str.encode, names), sizes, strict=True):
            header = _local_header(name, size, offset)
            self._entries.append((name, size, offset))
            self.frames.append(bytearray(descriptor + header))
            self.starts.append(offset + len(header))
            descriptor = struct.pack("<4s4xII" if size < ZIP64_FROM else "<4s4xQQ", b"PK\7\10", size, size)
            offset += len(header) + size + len(descriptor)
        self.frames.append(bytearray(descriptor))
        self._end = offset

    def directory(self, crcs: Sequence[int]) -> bytes:
        """Its length does not depend on `crcs`."""
        records = b"".join(_central_header(*entry, crc) for entry, crc in zip(self._entries, crcs, strict=True))
        count = len(crcs)
        size = len(records)
        start = self._end
        versions = (_ZIP64_VERSION, _ZIP64_VERSION)
        short_count = min(count, 0xFFFF)
        return b"".join(
            (
                records,
                struct.pack("<4sQHH8xQQQQ", b"PK\6\6", 44, *versions, count, count, size, start),
                struct.pack("<4sIQI", b"PK\6\7", 0, start + size, 1),
                struct.pack("<4s4xHHII2x", b"PK\5\6", short_count, short_count, _short(size), _short(start)),
            )
        )


def _short(number: int) -> int:
    return number if number < ZIP64_FROM else _IN_ZIP64


def _zip64_extra(numbers: Sequence[int]) -> bytes:
    return struct.pack(f"<HH{len(numbers)}Q", 1, 8 * len(numbers), *numbers) if numbers else b""


def _local_header(name: bytes, size: int, offset: int) -> bytes:
    is_large = size >= ZIP64_FROM
    extra = _zip64_extra([0, 0] if is_large else [])  # it says that the descriptor has wide sizes
    padding = -(offset + _LOCAL.size + len(name) + len(extra) + _EXTRA.size) % _ALIGNMENT
    extra += _EXTRA.pack(b"FB", padding) + b"Z" * padding
    version, blank = (_ZIP64_VERSION, _IN_ZIP64) if is_large else (_VERSION, 0)
    return _LOCAL.pack(b"PK\3\4", version, _FLAGS, 0, 0, _DATE, 0, blank, blank, len(name), len(extra)) + name + extra


def _central_header(name: bytes, size: int, offset: int, crc: int) -> bytes:
    extra = _zip64_extra([number for number in (size, size, offset) if number >= ZIP64_FROM])
    version = _ZIP64_VERSION if extra else _VERSION
    size = _short(size)
    fields = (version, version, _FLAGS, 0, 0, _DATE, crc, size, size, len(name), len(extra), 0, 0, 0, 0)
    return _CENTRAL.pack(b"PK\1\2", *fields, _short(offset)) + name + extra
