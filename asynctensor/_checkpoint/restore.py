"""Read the step that a `Search` chooses, and try again as long as that says so."""

from typing import Any

from asynctensor._background import Commit, Search, StepDirectory
from asynctensor._engine.pipeline import Pipeline
from asynctensor._errors import FormatError
from asynctensor._io.read.tree import TreeReader
from asynctensor._io.sources import step_folder
from asynctensor._io.sources.discover import open_files
from asynctensor._runtime.tasks import call


async def restore_step(root: StepDirectory, search: Search, reader: TreeReader, pipeline: Pipeline) -> tuple[int, Any]:
    candidates = await call(root.pool, search.candidates)
    while True:
        commit = search.choose(candidates)
        attempt = Pipeline(pipeline.job, pipeline.events)  # a new one, since a failure halts a pipeline
        try:
            state = await _read(attempt, root, commit, reader)
        except (FormatError, OSError) as error:
            candidates = await call(root.pool, search.candidates)
            search.note_failure(commit, error, candidates)
        else:
            search.note_success(commit)
            return commit.step, state


async def _read(pipeline: Pipeline, root: StepDirectory, commit: Commit, reader: TreeReader) -> Any:
    pipeline.job.check()
    pipeline.job.done_bytes = 0
    name = step_folder.manifest_name(commit.serial)
    async with await step_folder.open_step(root.folder(commit.step), name, open_files) as catalog:
        return await reader.read(pipeline, catalog)
