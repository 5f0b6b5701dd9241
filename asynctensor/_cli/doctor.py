"""`asynctensor doctor`."""

import argparse
import importlib
import os
import platform
import tempfile
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from typing import Any

import numpy as np

from asynctensor import __version__
from asynctensor._cli.report import Report, plain, size, table
from asynctensor._copy import tensor_copy
from asynctensor._devices.place import Place
from asynctensor._devices.registry import backend_named, backend_names, pinning_backend
from asynctensor._errors import AsyncTensorError, PlaceError
from asynctensor._runtime.settings import MIB, settings, usable_cpus
from asynctensor._stores import syscalls
from asynctensor._stores.local import mount
from asynctensor._stores.local.file_lock import FileLock
from asynctensor._stores.local.sink import temporary_name
from asynctensor._stores.resolve import is_remote

_PACKAGES = ("numpy", "anyio", "ml_dtypes", "protobuf", "xxhash", "rich")
_OPTIONAL = ("cupy-cuda13x", "cupy-cuda12x", "cupy", "torch", "jax", "paddlepaddle", "obstore", "matplotlib")


def run(arguments: argparse.Namespace) -> Report:
    folder = _nearest_folder(arguments.path)
    with suppress(ImportError):
        importlib.import_module("torch")  # only then is its accelerator known
    backends = {name: _backend(name) for name in backend_names()}
    data: dict[str, Any] = {
        "version": __version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cpus": usable_cpus(),
        "settings": asdict(settings()),
        "packages": {name: _version(name) for name in (*_PACKAGES, *_OPTIONAL)},
        "backends": backends,
        "disk": _disk(folder),
        "mount": _mount(folder),
    }
    tuning = settings()
    rows = [
        ("asynctensor", f"{__version__} on Python {data['python']}, {data['platform']}, {data['cpus']} usable CPUs"),
        ("packages", ", ".join(f"{name} {version}" for name, version in data["packages"].items() if version)),
        (
            "settings",
            f"{tuning.lanes} lanes, chunks of {size(tuning.chunk_bytes)}, staging up to {size(tuning.staging_bytes)}, "
            f"direct I/O {tuning.direct_io}",
        ),
        *((name, plain(found["status"])) for name, found in backends.items()),
        ("disk", plain(f"{data['disk']['path']}: {data['disk']['status']}")),
        ("saves", plain(data["mount"]["status"])),
    ]
    broken = [name for name, found in backends.items() if found["devices"] and not found["works"]]
    finding = None
    if broken:
        finding = f"a test copy failed on {', '.join(broken)}"
    elif set(mount.NEEDED).intersection(data["mount"]["lacks"] or ()):
        finding = f"nothing can be saved in {folder}"
    return Report(data, table(rows), finding)


def _nearest_folder(path: str) -> str:
    """Before a run, its folder may not be there yet."""
    if is_remote(path):
        raise ValueError("doctor tries a folder on this machine, not a URL")
    path = os.path.realpath(path)
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    return path


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _backend(name: str) -> dict[str, Any]:
    try:
        backend = backend_named(name)
        devices = backend.device_count()
    except PlaceError as error:
        return {"devices": 0, "works": False, "status": f"not available: {error}"}
    try:
        if devices:
            _round_trip(Place(name, 0))
    except AsyncTensorError as error:
        return {"devices": devices, "works": False, "status": f"FAILED: {error}"}
    notes = {"cpu": "host memory", "sim": "simulated, for tests", "pinned": _pinned_note()}
    status = f"{notes.get(name, f'{devices} device(s)')}; a test copy came back whole" if devices else "no devices"
    if name not in notes:
        status += f"; served by {backend.describe()}"
    return {"devices": devices, "works": bool(devices), "status": status}


def _pinned_note() -> str:
    backend = pinning_backend()
    if backend is None:
        return "page-aligned host memory, as there is no GPU to register it with"
    return f"host memory registered with {backend.name.upper()}"


def _round_trip(place: Place) -> None:
    """Large, strided and many small tensors, so that every kind of copy and kernel runs once."""
    large = np.arange(MIB, dtype=np.int32).reshape(1024, -1)
    tree = [large, *large[:16]]
    there = tensor_copy(tree, place, framework="tensor").result()
    back = tensor_copy([*there, there[0][::2, ::-3]], "cpu", framework="numpy").result()
    if not all(map(np.array_equal, back, [*tree, large[::2, ::-3]])):
        raise AsyncTensorError("a test copy came back changed")


def _disk(folder: str) -> dict[str, Any]:
    found: dict[str, Any] = {"path": folder, "direct_io": False}
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            in_memory = syscalls.is_in_memory(file.fileno())
            direct = syscalls.reopen_direct(file.fileno(), os.O_RDONLY)
            syscalls.close_quietly(direct)
    except OSError as error:
        return found | {"status": f"not tried, as no file can be made there ({error.strerror})"}
    if in_memory:
        return found | {"status": "a filesystem in memory, so no direct I/O is needed"}
    if direct is None:
        return found | {"status": "direct I/O is refused, so everything goes through the page cache"}
    return found | {"direct_io": True, "status": "direct I/O is accepted, for cold reads and durable writes"}


def _mount(folder: str) -> dict[str, Any]:
    try:
        lacks = mount.lacks(folder)
        if missing := [each for each in lacks if each in mount.NEEDED]:
            return {"lacks": lacks, "status": f"REFUSED. {mount.refusal(missing)}"}
        lock = FileLock(os.path.join(folder, temporary_name("trial")), folder, temporary=True)
        lock.release()
    except OSError as error:
        return {"lacks": None, "status": f"not tried, as no file can be made there ({error.strerror})"}
    notes = ["renames and seeking writes work"]
    if mount.LINKS in lacks:
        notes.append("no hard links, so an incremental checkpoint writes every tensor")
    if not lock.is_enforced:
        lacks.append("locks")
        notes.append("no locks, so a root's second writer takes over, and saves of shards do not take turns")
    if not lacks:
        notes.append("so do hard links and locks")
    return {"lacks": lacks, "status": "; ".join(notes)}
