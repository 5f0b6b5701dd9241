"""`asynctensor copy`."""

import argparse
from contextlib import closing

from asynctensor._background import Retention, StepDirectory, StepKeeper
from asynctensor._background.steps.directory import step_of_folder
from asynctensor._background.steps.step_copy import copy_step
from asynctensor._cli.report import Report, plain
from asynctensor._interop.peers import Peers
from asynctensor._stores.resolve import locate_root


def run(arguments: argparse.Namespace) -> Report:
    location = locate_root(arguments.step.rstrip("/") or "/")
    step = step_of_folder(location.basename)
    source = StepDirectory(location if step is None else location.parent())
    commit = source.find(step, source.commits())
    destination = StepDirectory(locate_root(arguments.root))
    if destination.location.key == source.location.key:
        raise ValueError(f"step {commit.step} is in {destination.name} already; give another root")
    with closing(StepKeeper(destination, commit.layout, Retention())) as keeper:
        copy_step(source, commit.step, keeper, Peers())
    names = source.folder(commit.step).name, destination.folder(commit.step).name
    data = {"step": commit.step, "src": names[0], "dest": names[1]}
    return Report(data, [f"copied {plain(names[0])} to {plain(names[1])}, and every checksum matches"])
