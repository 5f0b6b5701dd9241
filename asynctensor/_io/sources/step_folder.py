"""The folder of one step of a checkpoint: the names of its files, and how they read as one catalog.

Each save to a root has a serial number, which all its files have in their names. So a listing alone gives the order
of commits, damaged ones included, and tells a step's files from leftovers.
"""

import errno
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from asynctensor._errors import FormatError
from asynctensor._formats.checkpoint import manifest
from asynctensor._formats.checkpoint.manifest import DataFile, Manifest
from asynctensor._io.sources.catalog import Catalog, OpenFile
from asynctensor._runtime.tasks import Coro, call
from asynctensor._stores.base import Location
from asynctensor._trees.describe import skeleton_of

OpenFiles: TypeAlias = Callable[[Sequence[Location]], Coro[list[OpenFile]]]

NUMBER = "([0-9]{8}|[1-9][0-9]{8,18})"  # a step or a serial number, in a name
_MANIFEST = re.compile(rf"manifest-{NUMBER}\.json")
_DATA = re.compile(rf"tensors-{NUMBER}-[0-9]{{4,}}\.safetensors")
_TEMPORARY = re.compile(rf"\.(?:manifest|tensors)-{NUMBER}[-.].*\.[0-9a-f]{{12}}\.tmp")


def manifest_name(serial: int) -> str:
    return f"manifest-{serial:08d}.json"


def data_name(serial: int, index: int) -> str:
    return f"tensors-{serial:08d}-{index:04d}.safetensors"


def is_manifest(name: str) -> bool:
    return _MANIFEST.fullmatch(name) is not None


def serial_of(name: str) -> int | None:
    """None for a file that no Checkpointer made."""
    found = _MANIFEST.fullmatch(name) or _DATA.fullmatch(name) or _TEMPORARY.fullmatch(name)
    return None if found is None else int(found[1])


def committed_serial(names: Iterable[str]) -> int | None:
    """Of the save that a folder with these files holds. While a step is replaced it has two manifests."""
    return max((int(found[1]) for name in names if (found := _MANIFEST.fullmatch(name))), default=None)


def read_manifest(file: Location) -> Manifest:
    return manifest.decode(file.read_bytes(manifest.MAX_BYTES), file.name)


def check_identity(file: OpenFile, listed: DataFile) -> None:
    if file.table.checksums is None or file.table.metadata.get(manifest.FILE_ID_KEY) != listed.id:
        raise FormatError(f"{file.source.name} is not the file that its step was saved with; it has been replaced")


def _names_no_file(error: OSError) -> bool:
    """Whether the name is gone, or is a folder or a broken link. Other faults may pass, or lie with the reader."""
    return isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError) or error.errno == errno.ELOOP


async def open_step(folder: Location, name: str, open_files: OpenFiles) -> Catalog:
    """Raises FileNotFoundError if the manifest `name` is not listed, and FormatError if it or a file is missing."""
    try:
        contents = await call(folder.pool, read_manifest, folder.child(name))
        files = await open_files([folder.child(file.name) for file in contents.files])
    except OSError as error:
        if not _names_no_file(error) or name not in (await call(folder.pool, folder.list)):
            raise
        raise FormatError(f"the step in {folder.name} is damaged: one of its files is missing ({error})") from None
    try:
        return _join(folder.name, contents, files)
    except BaseException:
        for file in files:
            file.source.close()
        raise


def _join(what: str, contents: Manifest, files: list[OpenFile]) -> Catalog:
    for file, listed in zip(files, contents.files, strict=True):
        check_identity(file, listed)
    held = [{name: row for row, name in enumerate(file.table.names)} for file in files]
    row_of = {name: row for row, name in enumerate(contents.tensors)}
    rows: list[tuple[str, int, int]] = []
    ties: dict[int, int] = {}
    for name, tensor in contents.tensors.items():
        if isinstance(tensor, str):
            ties[len(rows)] = row_of[tensor]
            rows.append((name, *rows[row_of[tensor]][1:]))
        elif name in held[tensor.file]:
            rows.append((name, tensor.file, held[tensor.file][name]))
        else:
            raise FormatError(f"the step in {what} needs {name!r:.200}, which {files[tensor.file].source.name} lacks")
    catalog = Catalog.of_rows(what, files, rows)
    catalog.ties = ties
    catalog.set_dim_orders(contents.dim_orders)
    catalog.table.metadata = {"step": str(contents.step)}
    catalog.table.tree = (skeleton_of(contents.tree, row_of, what),)
    return catalog
