"""Make the step of every `torch.optim` optimizer wait for the transfers that are still reading what it will change.

One global hook is registered when the first large transfer starts, and never removed, since PyTorch iterates its hooks
live. It runs before the optimizers' own hooks, which may write too.
"""

import inspect
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from operator import attrgetter
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from asynctensor._devices.channels import order_after
from asynctensor._devices.place import Place
from asynctensor._engine.footprint import Footprint
from asynctensor._engine.regions import Regions, distinct
from asynctensor._engine.sources import readers
from asynctensor._errors import PlaceError
from asynctensor._interop.frameworks.registry import TORCH
from asynctensor._types import Array


class _Memory(NamedTuple):
    """Where some tensors lie, while they have these `pointers`."""

    pointers: list[int]
    on_host: Footprint
    on_devices: Footprint
    devices: list[Place]


_hooks: list[Callable[..., object]] = []
_unhooked: list[FrameType] = []  # the step that was running when the hook was registered, until it has ended
_known: weakref.WeakKeyDictionary[Any, dict[str, _Memory]] = weakref.WeakKeyDictionary()


def _on_new_reader() -> None:
    module = sys.modules.get("torch.optim.optimizer")
    if module is None or not hasattr(module, "register_optimizer_step_pre_hook"):
        return
    if not _hooks:
        _hooks.append(_make_hook())
        module.register_optimizer_step_pre_hook(_hooks[0])
        _unhooked.extend(frame for frame in _callers() if _is_step(frame, module))
    for frame in _unhooked.copy():  # the call comes from its closure, and nothing else can make it wait
        if frame in _callers():
            _wait_for_readers(frame.f_locals["self"])
        else:
            _unhooked.remove(frame)


readers.on_new_reader.append(_on_new_reader)


def _callers() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))


def _is_step(frame: FrameType, module: ModuleType) -> bool:
    return frame.f_globals is vars(module) and "profile_hook_step" in frame.f_code.co_qualname


def _make_hook() -> Callable[..., object]:
    # `torch.compiler.disable` would import the compiler now, which takes seconds.
    wait = sys.modules["torch"]._disable_dynamo(_wait_for_readers)
    state = readers.state

    def followed_by_wait(closure: Callable[..., Any], optimizer: Any) -> Callable[..., Any]:
        """A closure may start a transfer too. Lightning runs the whole training step in one."""

        def run(*args: object, **kwargs: object) -> Any:
            loss = closure(*args, **kwargs)
            if state.is_reading:
                wait(optimizer)
            return loss

        return run

    def before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        """A compiled step traces this, and so has no graph break while nothing is being read."""
        if state.is_reading:
            wait(optimizer)
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": followed_by_wait(kwargs["closure"], optimizer)}
        if len(args) == 2 and callable(args[1]):
            return (args[0], followed_by_wait(args[1], optimizer)), kwargs
        return None

    return before_step


def _wait_for_readers(optimizer: Any) -> None:
    known = _known.setdefault(optimizer, {})
    stepped, gradients = _tensors_of(optimizer)
    # Few steps change the gradients, so a transfer of those that cannot be waited for is not failed for that alone.
    parts = {"stepped": (stepped, "an optimizer's step changed a tensor"), "gradients": (gradients, None)}
    for part, (tensors, change) in parts.items():
        known[part] = memory = _memory_of(tensors, known.get(part))
        events = readers.wait_for_readers(memory.on_host, memory.on_devices, change)
        for place in memory.devices:
            if events and not _is_capturing(place):
                for stream in TORCH.current_streams(place) or ():
                    order_after(place, stream, events)


def _is_capturing(place: Place) -> bool:
    """A step that is being captured into a graph runs nothing now, and its stream may wait for no event of ours."""
    return bool(getattr(getattr(sys.modules["torch"], place.kind), "is_current_stream_capturing", bool)())


def _memory_of(tensors: list[Any], before: _Memory | None) -> _Memory:
    """Describing the tensors costs far more than seeing that they are where they were."""
    torch = sys.modules["torch"]
    tensors = plain_tensors(tensors)
    pointers = list(map(torch.Tensor.data_ptr, tensors))
    if before is not None and before.pointers == pointers:
        return before
    regions = _describe(tensors)
    host = [row for row, place in enumerate(regions.places) if place.is_host]
    others = [row for row, place in enumerate(regions.places) if not place.is_host]
    devices = [place for place in distinct(regions.places) if not place.is_host]
    return _Memory(pointers, Footprint(regions.take(host)), Footprint(regions.take(others)), devices)


def _tensors_of(optimizer: Any) -> tuple[list[Any], list[Any]]:
    """Its parameters and state, and the gradients. A parameter without one may get one from the step's closure."""
    stepped: list[Any] = []
    gradients = []
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            gradient = parameter.grad
            if gradient is not None:
                gradients.append(gradient)
            if gradient is not None or parameter.requires_grad:
                stepped.append(parameter)
    return [*stepped, *state_of(optimizer)], gradients


def state_of(optimizer: Any) -> list[Any]:
    state: list[Any] = []
    for values in optimizer.state.values():
        if isinstance(values, dict):
            state += values.values()
        else:
            state.append(values)
    return state


def plain_tensors(values: list[Any]) -> list[Array]:
    """The tensors that hold the memory of those among `values`: a DTensor's shard, or a quantized tensor's parts."""
    torch = sys.modules["torch"]
    usual = {torch.Tensor, torch.nn.Parameter}
    if usual.issuperset(map(type, values)) and {torch.strided}.issuperset(map(attrgetter("layout"), values)):
        return values
    plain = []
    for each in values:
        if type(each) in usual:
            if each.layout is torch.strided:
                plain.append(each)
        elif isinstance(each, list | tuple):
            plain += plain_tensors(list(each))
        elif hasattr(each, "__tensor_flatten__"):
            plain += plain_tensors([getattr(each, name) for name in each.__tensor_flatten__()[0]])
        elif isinstance(each, torch.Tensor) and type(each).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
            plain += plain_tensors([each.as_subclass(torch.Tensor)])
    return plain


def _describe(tensors: list[Array]) -> Regions:
    """Without those that no transfer can be reading, such as meta tensors."""
    regions = []
    for tensor in tensors:
        with suppress(TypeError, ValueError, RuntimeError, PlaceError):
            regions.append(TORCH.describe(tensor))
    return Regions.of(regions)
