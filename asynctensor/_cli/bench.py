"""`asynctensor bench`: each of our operations in turns with the barest way to move the same bytes."""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from asynctensor._cli import ceilings
from asynctensor._cli.report import Report, size, table
from asynctensor._copy import tensor_copy
from asynctensor._devices.place import CPU, Place
from asynctensor._devices.registry import usable_place
from asynctensor._errors import AsyncTensorError, PlaceError
from asynctensor._io.load import load
from asynctensor._io.save import save
from asynctensor._runtime.settings import MIB, round_up
from asynctensor._types import Array

_LARGEST = 1024 * MIB
_PROBE_BYTES = 32 * MIB
_SECONDS_PER_PASS = 1.5  # the size is chosen for this, so that three rounds of everything end within a minute
_ROUNDS = 3

Action = Callable[[], object]


def run(arguments: argparse.Namespace) -> Report:
    if arguments.plot:  # before measuring, in case it is missing
        from asynctensor._cli.plot import draw
    place = usable_place(arguments.place) if arguments.place else _default_place()
    folder = arguments.path if not os.path.isfile(arguments.path) else os.path.dirname(arguments.path) or "."
    free = shutil.disk_usage(folder).free
    with tempfile.TemporaryDirectory(dir=folder, prefix=".asynctensor-bench-") as scratch:
        nbytes = round_up(arguments.size or _affordable(scratch, place, free), ceilings.BLOCK_BYTES)
        results = _measure(scratch, place, nbytes)
    data = {"path": os.path.abspath(folder), "place": str(place), "nbytes": nbytes, "results": results}
    simulated = " (simulated: these are not a GPU's figures)" if place.kind == "sim" else ""
    title = f"{size(nbytes)} on {place}{simulated} and in {folder!r}; medians of {_ROUNDS}, in GB/s"
    rows = [
        (each["work"], f"{each['gbps']:.2f}", f"{each['ceiling_gbps']:.2f}", f"{each['share']:.0%}", each["ceiling"])
        for each in results
    ]
    if arguments.plot:
        draw(results, title, arguments.plot)
    return Report(
        data, [title, "", *table([("work", "ours", "ceiling", "share", "the ceiling is"), *rows], right={1, 2, 3})]
    )


def _default_place() -> Place:
    try:
        return usable_place("cuda:0")
    except PlaceError:
        return CPU


def _affordable(scratch: str, place: Place, free: int) -> int:
    probe = tensor_copy(np.ones(_PROBE_BYTES, np.uint8), place, framework="tensor").result()
    seconds = _seconds(lambda: save(probe, os.path.join(scratch, "probe")).result())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(_LARGEST, free // 4, memory // 8, int(_PROBE_BYTES * _SECONDS_PER_PASS / seconds)))


def _seconds(action: Action) -> float:
    start = time.perf_counter()
    result = action()  # freed after the clock has stopped
    seconds = time.perf_counter() - start
    del result
    return seconds


def _measure(scratch: str, place: Place, nbytes: int) -> list[dict[str, Any]]:
    values = np.resize(np.frombuffer(np.random.default_rng(0).bytes(MIB + 8), np.uint8), nbytes)
    tensor = tensor_copy(values, place, framework="tensor").result()
    ours = os.path.join(scratch, "ours.safetensors")
    bare = os.path.join(scratch, "bare")
    results = []

    def compare(
        work: str, action: Action, ceiling: str, bare_action: Action, before: Callable[[str], None] | None = None
    ) -> None:
        times: tuple[list[float], list[float]] = ([], [])
        for _ in range(_ROUNDS):
            for seconds, each, path in zip(times, (action, bare_action), (ours, bare), strict=True):
                if before is not None:
                    before(path)
                seconds.append(_seconds(each))
        reached, limit = (nbytes / statistics.median(each) / 1e9 for each in times)
        results.append(
            {"work": work, "gbps": reached, "ceiling": ceiling, "ceiling_gbps": limit, "share": reached / limit}
        )

    def copy(source: Array, target: Array) -> Action:
        return lambda: tensor_copy(source, out=target).result()

    def read() -> Array:
        return load(ours, place, framework="tensor").result()

    pageable = np.ones_like(values)
    if place.is_host:
        compare("copy", copy(tensor, pageable), "memmove on every CPU", lambda: ceilings.copy_memory(pageable, values))
    else:
        pinned = tensor_copy(values, "pinned", framework="tensor").result()
        for kind, host in (("pinned", pinned), ("pageable", values)):
            compare(f"upload, {kind}", copy(host, tensor), "one pinned copy", ceilings.link(tensor, pinned))
        for kind, host in (("pinned", pinned), ("pageable", pageable)):
            compare(f"download, {kind}", copy(tensor, host), "one pinned copy", ceilings.link(pinned, tensor))
    writes = "direct writes of one buffer, and fsync"
    compare(
        "durable save",
        lambda: save(tensor, ours).result(),
        writes,
        lambda: ceilings.write(bare, nbytes),
        ceilings.remove,
    )
    compare("cold load", read, "direct reads into one buffer", lambda: ceilings.read(bare, direct=True), ceilings.evict)
    compare("warm load", read, "cached reads into one buffer", lambda: ceilings.read(bare, direct=False), ceilings.warm)
    if not np.array_equal(tensor_copy(read(), out=pageable).result(), values):
        raise AsyncTensorError("the bytes that came back differ from those that were saved")
    return results
