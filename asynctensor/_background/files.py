"""Single files, for a writer's own thread. They are written as background work is: on few lanes, in large chunks."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from asynctensor._engine.pipeline import Pipeline
from asynctensor._engine.write_file import write_published
from asynctensor._formats.safetensors.writer import checked_metadata
from asynctensor._io.save import Destination, SaveTarget
from asynctensor._io.write import torch_file
from asynctensor._io.write.contents import check_fits
from asynctensor._io.write.payload import CapturedPayload
from asynctensor._runtime.job import Job
from asynctensor._stores.base import Location
from asynctensor._stores.descriptors import FileSlot
from asynctensor._stores.local.marks import mark_writing
from asynctensor._stores.local.path import LocalPath
from asynctensor._stores.local.sink import STEM_LENGTH, temporary_stem
from asynctensor._types import Array, Tree


def check_savable(tree: Tree, format: str, metadata: Mapping[str, str] | None = None) -> None:
    """Raise now what `save_file` would raise later for this tree, whose values are not read."""
    check_fits(format, CapturedPayload(tree, advice=None), checked_metadata(metadata))


def save_file(
    tree: Tree, dest: Destination, format: str | None = None, metadata: Mapping[str, str] | None = None
) -> None:
    """Do what `save` does, for a tree that nobody changes, and without waiting for other jobs on `dest`. It blocks."""
    target = SaveTarget(dest, metadata, format)
    payload = CapturedPayload(tree, advice=None)
    target.check_fits(payload)

    async def work(pipeline: Pipeline) -> None:
        async with FileSlot(pipeline.job, needed=target.path.is_local):
            await target.write(pipeline, payload, payload.gathered)

    job = Job[None](f"the save to {target.name}", kind="save")
    payload.launch(job, work, background=True, outlives_main=True).result()


def save_pickled(pickled: bytes, storages: dict[str, Array], file: Location) -> None:
    """Write a file of `torch.save` from its pickle and its storages in their order, as `save_file` would."""
    payload = CapturedPayload(storages, advice=None)
    contents = torch_file.archive(pickled, payload, range(len(storages)), checksum=True)

    async def work(pipeline: Pipeline) -> None:
        async with FileSlot(pipeline.job, needed=file.is_local):
            create = partial(file.create, durable=True)
            await write_published(pipeline, contents, file.pool, create, payload.gathered)

    job = Job[None](f"the save to {file.name}", kind="save")
    payload.launch(job, work, background=True, outlives_main=True).result()


@contextmanager
def writing_in_shared_folder(file: Location) -> Iterator[None]:
    """Make the folder of `file`, and remove the temporary files that killed writers left in it. It blocks.

    This is for a folder without a `RootLock`, where several programs may write files of their own.
    """
    folder = file.parent()
    folder.make_folder(durable=True)
    if not isinstance(folder, LocalPath):
        yield
        return
    mark = mark_writing(folder, file.basename[:STEM_LENGTH], _temporary_files)
    try:
        yield
    finally:
        mark.release()


def _temporary_files(names: list[str]) -> dict[str, str]:
    stems = {name: temporary_stem(name) for name in names}
    return {name: stem for name, stem in stems.items() if stem is not None}
