"""Which saved tensors stay on their device, since moving them would free nothing or cannot be done."""

import sys
import traceback
import weakref
from itertools import filterfalse

import torch

from asynctensor._interop.optimizer_steps import plain_tensors

_MODULE_CALL = torch.nn.Module._call_impl.__code__


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


class Staying:
    def __init__(self, min_bytes: int) -> None:
        self._min_bytes = max(1, min_bytes)
        self._models: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self._their_storages: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()

    def __contains__(self, tensor: torch.Tensor) -> bool:
        if not _is_plain(tensor) or tensor.is_cpu or tensor.is_meta or tensor.nbytes < self._min_bytes:
            return True
        base = base_of(tensor)
        if isinstance(base, torch.nn.Parameter) or _is_kept_by_autocast(base):
            return True
        if base.grad_fn is not None:
            return False
        self._note_running_model()
        return id(tensor.untyped_storage()) in self._their_storages

    def forget_models(self) -> None:
        self._models.clear()

    def _note_running_model(self) -> None:
        """Nothing marks a buffer or a detached weight, so they are looked up in the outermost module being called.

        A global forward hook could tell that too, but it would break the graphs of `torch.compile`.
        """
        calls = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code is _MODULE_CALL]
        if not calls:
            return
        model = calls[-1].f_locals["self"]
        if id(model) not in self._models:
            self._models[id(model)] = model
            tensors = filterfalse(torch.nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])
            for tensor in plain_tensors(list(tensors)):
                storage = tensor.untyped_storage()
                self._their_storages[id(storage)] = storage


def _is_plain(tensor: torch.Tensor) -> bool:
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided:
        return False
    return not (tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor())


def _is_kept_by_autocast(tensor: torch.Tensor) -> bool:
    """Whether it is the cast of a parameter, which autocast's cache holds to the end of the forward pass."""
    node = tensor.grad_fn
    if node is None or node.name() != "ToCopyBackward0" or not torch.is_autocast_cache_enabled():
        return False
    if not isinstance(getattr(node.next_functions[0][0], "variable", None), torch.nn.Parameter):
        return False
    # Autocast is switched off within the operators that it serves, so only the depth of its blocks tells of it.
    torch.autocast_increment_nesting()
    return bool(torch.autocast_decrement_nesting() and tensor.dtype == torch.get_autocast_dtype(tensor.device.type))
