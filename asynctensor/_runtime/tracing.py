"""A timeline of every stage, in the trace format that Perfetto and chrome://tracing open."""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from asynctensor._runtime.fork import after_fork

now = time.perf_counter_ns

_recordings: dict[object, list[dict[str, Any]]] = {}
_ids = count()
after_fork(_recordings.clear)


def record(stage: str, start: int, *, track: str | None = None, **details: object) -> None:
    """Note a stage that began at `start` and ends now: on this thread, or on `track` if it waited off-thread."""
    if not _recordings:
        return
    thread = threading.current_thread()
    event = {"name": stage, "ts": start / 1e3, "pid": os.getpid(), "tid": thread.native_id, "args": details}
    events: list[dict[str, Any]]
    if track is None:
        events = [{**event, "ph": "X", "dur": (now() - start) / 1e3, "thread": thread.name}]
    else:
        event |= {"cat": track, "id": next(_ids)}
        events = [{**event, "ph": "b"}, {**event, "ph": "e", "ts": now() / 1e3, "args": {}}]
    for recording in list(_recordings.values()):
        recording.extend(events)


@contextmanager
def trace(path: str | os.PathLike[str]) -> Iterator[None]:
    """Record the stages of transfers that end inside a ``with`` block, and write them as a timeline on leaving it.

    Args:
        path: The JSON file to write, which Perfetto and chrome://tracing open.

    Raises:
        OSError: The file cannot be written. It is opened when the block is entered.

    Example:
        >>> with at.trace("save.json"):
        ...     await at.save(state, "run.safetensors")
    """
    key = object()
    events: list[dict[str, Any]] = []
    with open(os.path.expanduser(path), "w") as file:  # opened first, so that a bad path does not waste the run
        _recordings[key] = events
        try:
            yield
        finally:
            if _recordings.pop(key, None) is not None:  # a forked child leaves the file to its parent
                json.dump({"traceEvents": _with_thread_names(list(events))}, file)


def _with_thread_names(events: list[dict[str, Any]]) -> list[dict[str, Any]]:
    names = {event["tid"]: event["thread"] for event in events if "thread" in event}
    return events + [
        {"name": "thread_name", "ph": "M", "pid": os.getpid(), "tid": tid, "args": {"name": name}}
        for tid, name in names.items()
    ]
