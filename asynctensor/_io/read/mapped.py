"""`mmap=True`: results that are copy-on-write views of local files."""

from collections.abc import Iterator, Sequence
from itertools import starmap

from asynctensor._devices.memory import MEMORY, address_of_buffer, array_at
from asynctensor._devices.place import CPU, Place
from asynctensor._engine.checksums import Checks
from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.region import Region
from asynctensor._engine.regions import Regions
from asynctensor._interop.capture import label
from asynctensor._interop.frameworks.base import Framework
from asynctensor._interop.frameworks.registry import NUMPY, TENSOR, TORCH
from asynctensor._io.read.verifying import checks_of, raiser
from asynctensor._io.sources.catalog import Catalog
from asynctensor._runtime.tasks import Coro, call
from asynctensor._runtime.threads import filesystem
from asynctensor._stores.local.source import LocalSource
from asynctensor.layout._dtypes import UINT8, DType


def refusal(reason: str) -> ValueError:
    return ValueError(f"mmap=True gives views of a local file, but {reason}; load it without mmap")


MAPPABLE = (NUMPY, TORCH, TENSOR)


def check_mappable(place: Place, framework: str | None) -> None:
    if place is not CPU:
        raise refusal(f"arrays on {place} need a copy")
    if framework not in (None, "saved", *(each.name for each in MAPPABLE)):
        raise refusal(f"framework={framework!r} needs a copy")


async def map_rows(
    pipeline: Pipeline,
    catalog: Catalog,
    rows: Sequence[int],
    frameworks: Sequence[Framework],
    dtypes: Sequence[DType],
    *,
    verify: bool,
) -> Regions:
    """The region of each row's result, as if its framework had allocated it. `dtypes` are those that are wanted."""
    stored = list(map(catalog.stored, rows))
    for row, framework, region, dtype in zip(rows, frameworks, stored, dtypes, strict=True):
        if (obstacle := _obstacle(catalog, row, framework, region, dtype)) is not None:
            raise refusal(f"{label(catalog.table.names[row])} of {catalog.name} {obstacle}")
    files = list(map(catalog.file_index, rows))
    mappings = {}
    for index in dict.fromkeys(files):
        file = catalog.files[index]
        if not isinstance(file.source, LocalSource):
            raise refusal(f"{file.source.name} is not a path on this machine")
        mapping = await call(filesystem, file.source.map)
        base = address_of_buffer(mapping)
        mappings[index] = (base, mapping)
        if verify:
            own = [region for region, each in zip(stored, files, strict=True) if each == index]
            ranges = sorted(region.bounds() for region in own if region.nbytes)
            if checks := checks_of(file, ranges, raiser(file, offers_verify=True)):
                await pipeline.run(_verify(pipeline, checks, base, ranges))
        file.source.check_unchanged()
    views = zip(frameworks, stored, files, strict=True)
    return Regions.of(_view(framework, region, *mappings[index]) for framework, region, index in views)


def _obstacle(catalog: Catalog, row: int, framework: Framework, stored: Region, dtype: DType) -> str | None:
    """Why a row cannot be a view, if it cannot."""
    detail = catalog.table.details.get(row)
    if dtype is not stored.dtype:
        return f"would be cast from {stored.dtype.name} to {dtype.name}"
    if framework not in MAPPABLE:
        return f"would be copied for {framework.name}"
    if not stored.nbytes:
        return None
    if detail is not None and detail.pieces is not None:
        return "is compressed, encoded or split"
    if detail is not None and detail.chunked is not None:
        return "is stored as chunks of a distributed checkpoint"
    if stored.flags:
        return "is stored big-endian, conjugated or negated"
    if framework is not NUMPY and stored.address % min(stored.dtype.itemsize, 8):
        return "is not aligned in the file, which only NumPy allows"
    if framework is TORCH and min(stored.byte_strides, default=0) < 0:
        return "is sliced with a negative step, which PyTorch has no view for"
    return None


def _verify(pipeline: Pipeline, checks: Checks, base: int, ranges: list[tuple[int, int]]) -> Iterator[Coro[None]]:
    """Hash the mapping itself, which needs no buffer and leaves the pages cached for every process."""
    job = pipeline.job

    async def check(start: int, end: int) -> None:
        checks.hasher(start).update([MEMORY[base + start : base + end]])
        job.advance(min(end - start, max(0, job.total_bytes - job.done_bytes)))

    covered: list[list[int]] = []
    for start, end in starmap(checks.cover, ranges):
        if covered and start <= covered[-1][1]:
            covered[-1][1] = max(end, covered[-1][1])
        else:
            covered.append([start, end])
    _, chunk_bytes = pipeline.piece_and_chunk_bytes(None, checks)
    for start, end in covered:
        for low in range(start, end, chunk_bytes):
            yield check(low, min(end, low + chunk_bytes))


def _view(framework: Framework, stored: Region, base: int, mapping: object) -> Region:
    if not stored.nbytes:
        return framework.allocate(CPU, stored.shape, stored.dtype, None, None)
    region = Region(CPU, base + stored.address, stored.shape, stored.strides, stored.dtype, mapping)
    if framework is NUMPY:
        region.owner = region.array()
    elif framework is TORCH:
        import torch

        # A storage of its own bytes only, or `torch.save` would write the whole file for each tensor.
        low, high = region.bounds()
        storage = torch.from_numpy(array_at(low, (high - low,), None, UINT8.numpy, mapping)).untyped_storage()
        strides = [each // region.dtype.itemsize for each in region.byte_strides]
        empty = torch.empty(0, dtype=getattr(torch, region.dtype.name), device="cpu")
        region.owner = empty.set_(storage, 0, region.shape, strides)
    return region
