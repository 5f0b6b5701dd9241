"""Write several files at once."""

from collections.abc import Sequence
from functools import partial

from asynctensor._engine.pipeline import Countdown, Pipeline
from asynctensor._engine.write_file import FileContents, publish, write_published, write_unpublished
from asynctensor._runtime.tasks import call
from asynctensor._stores import descriptors
from asynctensor._stores.base import Location, Sink

_MOST_FILES_AT_ONCE = 8  # writes to one file queue on its lock, so several files go faster than one


async def write_side_by_side(
    pipeline: Pipeline, files: Sequence[tuple[Location, FileContents]], gathered: Countdown, *, durable: bool
) -> None:
    """Write new files, several at once. Local ones get their names only when all are whole.

    After a failure some may have their names; the caller removes those.
    """
    sinks: list[Sink] = []
    width = max(1, min(len(files), max(pipeline.window, 3), _MOST_FILES_AT_ONCE))
    spares: list[object] = []
    if files and files[0][0].is_local:  # the job's own slot covers the first
        spares = list(filter(descriptors.take_spare, [object() for _ in range(width - 1)]))
        width = 1 + len(spares)

    async def write(location: Location, contents: FileContents) -> None:
        create = partial(location.create, durable=durable)
        if location.is_local:
            sinks.append(await write_unpublished(pipeline, contents, location.pool, create, gathered, width))
        else:  # an upload that is left open holds its last part, and a thread
            await write_published(pipeline, contents, location.pool, create, gathered, width)

    try:
        await pipeline.run((write(*file) for file in files), width)
        while sinks:
            pipeline.raise_if_halted()
            await call(sinks[-1].pool, publish, sinks.pop())
    except Exception:
        for sink in sinks:
            await call(sink.pool, sink.abort)
        raise
    finally:
        for each in spares:
            descriptors.give_back(each)
