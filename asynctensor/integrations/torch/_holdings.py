"""The tensors that modules and optimizers hold, each with the way to put another in its place."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from asynctensor._background.deferral import optimizers_in

# PyTorch's optimizers read these on the host in each step, unless they are fused or capturable.
_HOST_SCALARS = ("step", "mu_product")


class Holding(NamedTuple):
    name: str
    tensor: torch.Tensor
    replace: Callable[[torch.Tensor], object]
    parameter: torch.Tensor | None = None  # the one that this is, or is the gradient of, whole or in part
    whole: "Holding | None" = None  # the subclass that this is a part of

    def rebind(self, moved: torch.Tensor) -> None:
        if isinstance(self.tensor, torch.nn.Parameter):
            _set_data(self.tensor, moved)
        else:
            self.replace(moved.requires_grad_(self.tensor.requires_grad))
        if self.whole is not None:
            _follow_parts(self.whole)


def owners_in(objects: object) -> list[Any]:
    if isinstance(objects, torch.nn.Module):
        return [objects]
    if isinstance(objects, list | tuple):
        return [owner for each in objects for owner in owners_in(each)]
    if isinstance(objects, torch.optim.Optimizer):
        return optimizers_in(objects)
    raise TypeError(f"move takes a module, an optimizer or a list of them, not a {type(objects).__name__}")


def reshard(owners: list[Any]) -> None:
    """A module of FSDP may hold gathered copies in place of its parameters."""
    for owner in owners:
        for module in _sharded_modules(owner):
            module.reshard()


def holdings_of(owners: list[Any]) -> Iterator[Holding]:
    """Rebind them in this order, since a parameter takes only a gradient that is on its own device."""
    for owner in owners:
        find = _of_module if isinstance(owner, torch.nn.Module) else _of_optimizer
        for holding in find(owner):
            if not isinstance(holding.tensor, torch.nn.Parameter):
                yield from _parts_of(holding)
                continue
            parameter = holding.tensor
            yield from _parts_of(holding._replace(parameter=parameter))
            if parameter.grad is not None:
                replace = partial(setattr, parameter, "grad")
                yield from _parts_of(Holding(f"{holding.name}.grad", parameter.grad, replace, parameter))


def _of_module(root: torch.nn.Module) -> Iterator[Holding]:
    for prefix, module in root.named_modules():
        for tensors in (module._parameters, module._buffers):
            for key, tensor in tensors.items():
                if tensor is not None:
                    yield Holding(f"{prefix}.{key}".lstrip("."), tensor, partial(tensors.__setitem__, key))
    for module in _sharded_modules(root):
        for sharded in _sharded_parameters(module):  # FSDP gathers from a padded view of each shard
            name = "_sharded_param_data"
            yield Holding(name, getattr(sharded, name), partial(setattr, sharded, name))


def _sharded_modules(owner: object) -> list[Any]:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    if kind is None or not isinstance(owner, torch.nn.Module):
        return []
    return [module for module in owner.modules() if isinstance(module, kind)]


def _sharded_parameters(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [sharded for group in groups if group is not None for sharded in group.fsdp_params]


def _of_optimizer(optimizer: Any) -> Iterator[Holding]:
    counting_on_device: set[int] = set()
    for group in optimizer.param_groups:
        if group.get("fused") or group.get("capturable"):
            counting_on_device.update(map(id, group["params"]))
    for index, parameter in enumerate(optimizer.state):
        for holding in _within(optimizer.state, parameter, f"state.{index}"):
            is_host_scalar = holding.name.rpartition(".")[2] in _HOST_SCALARS and holding.tensor.is_cpu
            if not is_host_scalar or id(parameter) in counting_on_device:
                yield holding


def _within(container: Any, key: object, name: str) -> Iterator[Holding]:
    value = container[key]
    if isinstance(value, torch.Tensor):
        if isinstance(container, tuple):  # it cannot take another
            yield Holding(name, value, partial(_set_data, value))
        else:
            yield Holding(name, value, partial(container.__setitem__, key))
    elif isinstance(value, dict):
        for inner in value:
            yield from _within(value, inner, f"{name}.{inner}")
    elif isinstance(value, list | tuple):
        for index in range(len(value)):
            yield from _within(value, index, f"{name}.{index}")


def _parts_of(holding: Holding) -> Iterator[Holding]:
    """Itself, or the plain tensors of a subclass, such as a DTensor's shard."""
    wrapper = holding.tensor
    if not hasattr(wrapper, "__tensor_flatten__"):
        yield holding
        return
    for name in wrapper.__tensor_flatten__()[0]:
        part = getattr(wrapper, name)
        if isinstance(part, torch.Tensor):
            replace = partial(setattr, wrapper, name)
            yield from _parts_of(Holding(holding.name, part, replace, holding.parameter, holding))


def _follow_parts(whole: Holding) -> None:
    """Have a subclass report the device of its parts, once they are all there."""
    wrapper = whole.tensor
    names, context = wrapper.__tensor_flatten__()
    parts = {name: getattr(wrapper, name) for name in names}
    devices = {part.device for part in parts.values() if isinstance(part, torch.Tensor)}
    if len(devices) == 1 and wrapper.device not in devices:
        whole.rebind(type(wrapper).__tensor_unflatten__(parts, context, wrapper.shape, wrapper.stride()))


def _set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    if torch._has_compatible_shallow_copy_type(tensor, data):
        tensor.data = data
    else:
        _swap_in(tensor, data)


def _swap_in(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """For a device outside PyTorch's own tree, whose tensors cannot be given the host's data or the reverse."""
    if type(data) is torch.Tensor:
        other = torch.Tensor._make_subclass(type(tensor), data)
    else:
        other = data
    other.requires_grad_(tensor.requires_grad)
    vars(other).update(vars(tensor))
    if tensor.grad is not None and tensor.grad.device == other.device:  # any other is rebound next
        other.grad = tensor.grad
    torch.utils.swap_tensors(tensor, other)
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if getattr(tensor, name):
            setattr(tensor, name, getattr(tensor, name))  # which registers them with what it has become
