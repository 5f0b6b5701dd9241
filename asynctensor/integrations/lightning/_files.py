"""Write and read one Lightning checkpoint, which is a file of `torch.save`. All of it blocks.

PyTorch pickles and unpickles the values, so they are exactly those of stock Lightning. Only the bytes go our way.
"""

import io
import pickle
from contextlib import closing
from typing import Any

import torch
from torch.serialization import DEFAULT_PROTOCOL, location_tag

from asynctensor._background import Location, Source, save_pickled, writing_in_shared_folder
from asynctensor._formats.zip_archive import Archive
from asynctensor.integrations.lightning import _old_files


def pickled(checkpoint: Any) -> tuple[bytes, dict[str, torch.Tensor]]:
    """Give the pickle that `torch.save` would write, and the live bytes of each storage that it refers to."""
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    pickler.dump(checkpoint)
    return stream.getvalue(), {f"storage {key}": each for key, each in enumerate(pickler.storages)}


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, DEFAULT_PROTOCOL)
        self.storages: list[torch.Tensor] = []
        self._keys: dict[tuple[int, type], str] = {}

    def persistent_id(self, value: Any) -> tuple[object, ...] | None:
        if isinstance(value, torch.TypedStorage):
            storage = value._untyped_storage
            kind = getattr(torch, value._pickle_storage_type())
            count = storage.nbytes() // value.dtype.itemsize
        elif isinstance(value, torch.UntypedStorage):
            storage = value
            kind = torch.UntypedStorage
            count = storage.nbytes()
        else:
            return None
        identity = (storage._cdata, kind)  # `torch.load` gives all the views of one entry the same dtype
        if identity not in self._keys:
            self._keys[identity] = str(len(self.storages))
            self.storages.append(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))
        return "storage", kind, self._keys[identity], location_tag(storage), count


def write(file: Location, values: bytes, storages: dict[str, torch.Tensor]) -> None:
    with writing_in_shared_folder(file):
        save_pickled(values, storages, file)


def load(file: Location, map_location: Any, weights_only: bool | None) -> Any:
    with closing(file.open()) as source:
        start = source.read(0, min(source.size, 9))
        is_zip = start.startswith(b"PK\3\4")
        if is_zip or not start.endswith(b"{"):
            stream = _CheckedStream(source, Archive(source) if is_zip else None)
            try:
                return torch.load(stream, map_location=map_location, weights_only=weights_only, mmap=False)
            finally:
                if stream.failure is not None:
                    raise stream.failure from None
    return _old_files.load(file, map_location)


class _CheckedStream(io.RawIOBase):
    """A file for `torch.load`, which reads each entry of an archive in one call, and checks none of their CRCs.

    PyTorch's reader garbles exceptions, so the first is kept in `failure`, and the file then seems to end.
    """

    def __init__(self, source: Source, archive: Archive | None) -> None:
        self.failure: BaseException | None = None
        self._source = source
        self._archive = archive
        self._position = 0
        self._names: dict[tuple[int, int], str] = {}  # by an entry's offset and size
        if archive is not None:
            for name in archive.entries:
                piece = archive.locate(name)
                self._names[piece.offset, piece.nbytes] = name

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._source.size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        nbytes = min(len(view), self._source.size - self._position)
        if self.failure is not None or nbytes <= 0:
            return 0
        try:
            data = self._source.read(self._position, nbytes)
            name = self._names.get((self._position, nbytes))
            if self._archive is not None and name is not None:
                self._archive.check(name, data)
        except BaseException as error:
            self.failure = error
            return 0
        view[:nbytes] = data
        self._position += nbytes
        return nbytes
