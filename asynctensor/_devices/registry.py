"""Find the backend of a place: built in, registered, or named by an entry point."""

import importlib
import threading
from collections.abc import Callable
from functools import cache

from asynctensor._devices import accelerator
from asynctensor._devices.backend import Backend, device_errors
from asynctensor._devices.cuda import choice
from asynctensor._devices.host import HostBackend, PinnedBackend
from asynctensor._devices.place import KIND_PATTERN, Place
from asynctensor._errors import PlaceError
from asynctensor._runtime.fork import after_fork, keep_forever

# The built-in backends: the kind of their places, a module of this package, and what to call there to make one.
# Any other kind is looked for among the entry points, and then among PyTorch's accelerators.
BACKENDS = [
    ("cuda", "cuda.choice", "load"),
    ("sim", "sim", "SimBackend"),
]

ENTRY_POINT_GROUP = "asynctensor.backends"
_RESERVED = ("cpu", "pinned", "cuda", "gpu")

_lock = threading.RLock()
_available: dict[Place, Backend] = {}
_lost_in_fork: dict[str, str] = {}  # the message for each
on_replaced: list[Callable[[str], None]] = []


def backend_if_present(name: str) -> Backend | None:
    try:
        return backend_named(name)
    except PlaceError:
        return None


def pinning_backend() -> Backend | None:
    """The one that the `pinned` place is pinned for."""
    name = accelerator.accelerator_kind() or ("cuda" if "cuda" in _backends or choice.may_load() else None)
    backend = None if name is None else backend_if_present(name)
    return backend if backend is not None and backend.frameworks and backend.device_count() else None


_backends: dict[str, Backend] = {"cpu": HostBackend(), "pinned": PinnedBackend(pinning_backend)}


def register_backend(backend: Backend) -> None:
    """Make the places ``"<backend.name>:<index>"`` usable. A backend of the same name is replaced.

    Args:
        backend: An instance of a subclass of ``Backend``.

    Raises:
        TypeError: ``backend`` is not such an instance.
        ValueError: Its name is reserved, or is not a letter followed by letters, digits and underscores.

    Example:
        >>> at.register_backend(at.SimBackend("slow", latency=0.001))
        >>> t = at.empty(4, "int8", "slow:0")
    """
    if not isinstance(backend, Backend):
        raise TypeError(f"register_backend takes an instance of an asynctensor.Backend, not {backend!r}")
    name = str(getattr(backend, "name", "")).lower()
    if not KIND_PATTERN.fullmatch(name) or name in _RESERVED:
        raise ValueError(
            f"a backend cannot be named {name!r}: use a letter, then letters, digits or '_', "
            f"and none of {', '.join(_RESERVED)}"
        )
    with _lock:
        _backends[name] = backend
        _available.clear()
    for listener in on_replaced:
        listener(name)


def backend_of(place: Place) -> Backend:
    """Raises PlaceError unless the place can be used here."""
    backend = _available.get(place)
    if backend is None:
        with _lock:
            backend = backend_named(place.kind)
            with device_errors(place.kind, "count its devices"):
                count = backend.device_count()
            if place.index >= count:
                raise PlaceError(f"there is no {place}: {place.kind!r} has {count} device(s), numbered from 0")
            _available[place] = backend
    return backend


def usable_place(place: object) -> Place:
    parsed = Place(place)
    backend_of(parsed)
    return parsed


@cache
def gpu_place(index: int) -> Place:
    """`usable_place` for the device of an array, without parsing it for each."""
    return usable_place(Place("cuda", index))


def frameworks_on(place: Place) -> tuple[str, ...]:
    """The names of those whose arrays can live on a device. The backend is built on the first."""
    return backend_of(place).frameworks


def backend_named(name: str) -> Backend:
    with _lock:
        if name not in _backends:
            _backends[name] = _load(name)
        return _backends[name]


def backend_names() -> list[str]:
    from importlib.metadata import entry_points

    plugins = [entry.name.lower() for entry in entry_points(group=ENTRY_POINT_GROUP)]
    built_in = filter(None, [*(kind for kind, _, _ in BACKENDS), accelerator.accelerator_kind()])
    return list(dict.fromkeys(["cpu", "pinned", *built_in, *_backends, *plugins]))


def _load(name: str) -> Backend:
    if name in _lost_in_fork:
        raise PlaceError(_lost_in_fork[name])
    for kind, module, maker in BACKENDS:
        if kind == name:
            made: Backend = getattr(importlib.import_module(f"{__package__}.{module}"), maker)()
            return made
    backend = _load_plugin(name) or accelerator.load(name)
    if backend is None:
        raise PlaceError(
            f"no backend is named {name!r}; the known ones are {', '.join(backend_names())}. "
            "Install its plug-in, or call register_backend"
        )
    return backend


def _load_plugin(name: str) -> Backend | None:
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINT_GROUP):
        if entry.name.lower() == name:
            try:
                found = entry.load()
                backend = found if isinstance(found, Backend) else found()
            except Exception as error:
                raise PlaceError(f"the backend {name!r} ({entry.value}) failed to load: {error!r}") from error
            if not isinstance(backend, Backend):
                raise PlaceError(f"the entry point {entry.value} gave {backend!r}, not an asynctensor.Backend")
            return backend
    return None


@after_fork
def _discard_runtimes() -> None:
    global _lock
    _lock = threading.RLock()
    _available.clear()
    gpu_place.cache_clear()
    for name, backend in list(_backends.items()):
        if not backend.survives_fork:
            keep_forever(_backends.pop(name))
            _lost_in_fork[name] = backend._fork_problem()
