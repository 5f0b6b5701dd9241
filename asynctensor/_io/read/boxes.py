"""Read many boxes of stored tensors in one plan, so that a checksum block is read once however many it holds."""

import errno
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from asynctensor._engine.launch import reading
from asynctensor._engine.pipeline import Pipeline
from asynctensor._errors import FormatError
from asynctensor._formats.checkpoint.dcp_metadata import Dims, Stored
from asynctensor._formats.table import Detail
from asynctensor._io.read.options import ReadOptions
from asynctensor._io.read.tree import TreeReader
from asynctensor._io.sources.catalog import Catalog, OpenFile
from asynctensor._io.sources.discover import open_files
from asynctensor._runtime.job import Job
from asynctensor._stores.base import Location
from asynctensor.layout._dtypes import UINT8
from asynctensor.layout._layout import default_strides


class Box(NamedTuple):
    """A part of a stored tensor and the array to fill with it or, without `out`, all of some stored bytes."""

    stored: Stored
    offsets: Dims = ()
    lengths: Dims = ()
    out: Any = None


def read_boxes(folder: Location, boxes: Sequence[Box], *, verify: bool) -> list[Any]:
    """Read the boxes, and give each one's `out`, or its bytes as a new array. It blocks."""
    labelled = {f"{box.stored.name} (read {position})": box for position, box in enumerate(boxes)}
    out = {label: box.out for label, box in labelled.items() if box.out is not None}
    reader = TreeReader(
        ReadOptions(framework="numpy", out=out, cast=True, verify=verify, allocates_rest=True, offered=("verify",))
    )
    job = Job[dict[str, Any]](f"the load of {folder.name}", kind="load")
    work = partial(_read, folder, labelled, reader)
    return list(reader.launch(job, work, reading(folder)).result().values())


async def _read(folder: Location, boxes: dict[str, Box], reader: TreeReader, pipeline: Pipeline) -> Any:
    names = sorted({box.stored.file for box in boxes.values()})
    try:
        files = await open_files([folder.child(name) for name in names])
    except FileNotFoundError as error:
        message = f"A data file is gone; {folder.name} is incomplete, or was replaced while it was being loaded"
        raise FileNotFoundError(errno.ENOENT, message, error.filename) from None
    async with Catalog.of_rows(folder.name, files, ()):  # it closes them, also if they are not what they should be
        return await reader.read(pipeline, _catalog(folder.name, dict(zip(names, files, strict=True)), boxes))


def _catalog(name: str, files: dict[str, OpenFile], boxes: dict[str, Box]) -> Catalog:
    """Make a catalog with a row for each box."""
    held: dict[tuple[str, str], tuple[int, int]] = {}
    for index, (file_name, file) in enumerate(files.items()):
        if file.table.format != "safetensors":
            raise FormatError(f"{file.source.name} is not a safetensors file, as the data files of {name} must be")
        held.update({(file_name, tensor): (index, row) for row, tensor in enumerate(file.table.names)})
    for box in boxes.values():
        if box.stored not in held:
            raise FormatError(f"the metadata of {name} puts {box.stored.name!r} in {box.stored.file}, which lacks it")
    catalog = Catalog.of_rows(name, list(files.values()), ((label, *held[box.stored]) for label, box in boxes.items()))
    table = catalog.table
    for row, box in enumerate(boxes.values()):
        shape, dtype = table.shapes[row], table.dtypes[row]
        if box.out is None:
            fits = dtype is UINT8 and len(shape) == 1
        else:
            fits = _lies_within(box, shape)
        if not fits:
            raise FormatError(
                f"{box.stored.name!r} is {dtype.name}{list(shape)} in {box.stored.file}, which is not what the "
                f"metadata of {name} says"
            )
        if box.out is not None and box.lengths != shape:
            strides = default_strides(shape)
            table.shapes[row] = box.lengths
            table.details[row] = Detail(strides=strides)
            table.offsets[row] += sum(map(int.__mul__, box.offsets, strides)) * dtype.itemsize
    return catalog


def _lies_within(box: Box, shape: Dims) -> bool:
    return len(box.offsets) == len(box.lengths) == len(shape) and all(
        0 <= start <= start + length <= dim for start, length, dim in zip(box.offsets, box.lengths, shape, strict=True)
    )
