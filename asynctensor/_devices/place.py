"""Where memory lives."""

import re
import sys
from contextlib import suppress
from typing import Any, NoReturn, final

from asynctensor._errors import PlaceError
from asynctensor._types import PlaceLike

KIND_PATTERN = re.compile(r"[a-z][a-z0-9_]*")
_HOST_KINDS = ("cpu", "pinned")
_places: dict[str, "Place"] = {}


@final
class Place:
    """Where memory lives: on the host (``"cpu"`` or ``"pinned"``) or on one device.

    A place cannot be changed, and it equals and hashes as its own string. Making one does not check that the device
    exists.

    Args:
        place: A string such as ``"cuda:1"``, a ``Place``, or a device of PyTorch, CuPy or JAX. A kind without an index,
            such as ``"cuda"`` or ``"xpu"``, means the current device.
        index: The device's number, if ``place`` does not include it.

    Attributes:
        kind: The name of the backend, such as ``"cuda"``.
        index: The device's number, which is 0 on the host.
        is_host: Whether the kind is ``"cpu"`` or ``"pinned"``.

    Raises:
        PlaceError: The arguments do not spell a place.

    Example:
        >>> at.Place("sim", 1) == "sim:1"
        True
    """

    __slots__ = ("_name", "index", "is_host", "kind")

    kind: str
    index: int
    is_host: bool
    _name: str

    def __new__(cls, place: PlaceLike, index: int | None = None) -> "Place":
        if index is None:
            known: Place | None = None
            if type(place) is Place:
                known = place
            elif type(place) is str:
                known = _places.get(place)
            if known is not None:
                return known
        kind, number = _parse(_spelling(place) + ("" if index is None else f":{index}"))
        name = kind if kind in _HOST_KINDS else f"{kind}:{number}"
        new = object.__new__(cls)
        for field, value in {"kind": kind, "index": number, "is_host": kind in _HOST_KINDS, "_name": name}.items():
            object.__setattr__(new, field, value)
        return _places.setdefault(name, new)  # one object per place, so that hot paths compare with `is`

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a Place cannot be changed")

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, str) and self._name == other)

    def __hash__(self) -> int:
        return hash(self._name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Place, (self._name,)

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f"Place({self._name!r})"


def _spelling(place: PlaceLike) -> str:
    library, name = type(place).__module__.partition(".")[0], type(place).__name__
    if isinstance(place, str | Place) or (library, name) == ("torch", "device"):
        return str(place)
    if (library, name) == ("cupy", "Device"):
        return f"cuda:{place.id}"
    if (library, name) == ("jaxlib", "Device") and place.platform in ("cpu", "gpu"):
        return "cpu" if place.platform == "cpu" else f"cuda:{place.local_hardware_id}"
    raise PlaceError(f"{place!r:.80} is not a place; give a string such as 'cpu' or 'cuda:0'")


def _parse(text: str) -> tuple[str, int]:
    kind, colon, digits = text.strip().lower().partition(":")
    if not KIND_PATTERN.fullmatch(kind) or (colon and not re.fullmatch("[0-9]{1,6}", digits)):
        raise PlaceError(f"{text!r:.80} is not a place; write a name and an optional index, as in 'cpu' or 'cuda:0'")
    kind = "cuda" if kind == "gpu" else kind
    if kind in _HOST_KINDS and int(digits or 0):
        raise PlaceError(f"{text!r} is not a place: {kind!r} takes no index")
    if digits:
        return kind, int(digits)
    if kind in _HOST_KINDS:
        return kind, 0
    return kind, _current_device(kind)


def _current_device(kind: str) -> int:
    module, cupy = sys.modules.get(f"torch.{kind}"), sys.modules.get("cupy")
    if module is not None and hasattr(module, "current_device") and getattr(module, "is_initialized", lambda: True)():
        return int(module.current_device())
    if kind == "cuda" and cupy is not None:
        with suppress(RuntimeError):  # no driver: using the place will say so
            return int(cupy.cuda.runtime.getDevice())
    return 0


CPU = Place("cpu")
PINNED = Place("pinned")
