"""What the commands need to know of a root, and of the folder of one step. All of it blocks."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from asynctensor._background import Location, StepDirectory
from asynctensor._background.steps.layouts import LAYOUTS
from asynctensor._cli.report import plain
from asynctensor._errors import FormatError
from asynctensor._io.open import TensorFile, open
from asynctensor._io.sources.catalog import Catalog
from asynctensor._publish.root import Root
from asynctensor._stores.resolve import locate_root


@contextmanager
def open_file_or_root(name: str) -> Iterator[TensorFile]:
    """Open a file as `open` does. Of a root, open the latest step, or the newest version that has a full copy."""
    with ExitStack() as stack:
        try:
            file = stack.enter_context(open(name))
        except FormatError:
            newest = _newest_under(name)
            if newest is None:
                raise
            file = stack.enter_context(open(newest))
        yield file


def _newest_under(name: str) -> Location | None:
    try:
        root = Root(name, None)
        steps = StepDirectory(root.location)
        commits = steps.commits()
        versions = root.versions()
    except (OSError, ValueError):  # it is no folder
        return None
    if commits:
        return steps.folder(commits[-1].step)
    if versions:
        return root.location.child(root.read(root.read(versions[-1]).last_full).full_name)
    return None


def metrics_of(catalog: Catalog) -> dict[str, float | str]:
    """Read the metrics of an open step. Anything else has none."""
    if catalog.table.format != "dcp" and "step" not in catalog.table.metadata:
        return {}
    try:
        folder = locate_root(catalog.name)
        names = folder.list()
    except (OSError, ValueError):  # a file, whose metadata happens to have a step
        return {}
    for layout in LAYOUTS:
        if (commit := layout.commit_in(folder, 0, names)) is not None:
            return as_json(layout.metrics(folder, commit))
    return {}


def as_json(metrics: dict[str, float]) -> dict[str, float | str]:
    """JSON has no NaN or infinity, so those become text."""
    return {name: value if math.isfinite(value) else str(value) for name, value in metrics.items()}


def as_text(metrics: Mapping[str, float | str]) -> str:
    return " ".join(f"{plain(name)}={float(value):.6g}" for name, value in metrics.items())
