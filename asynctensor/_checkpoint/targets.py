"""The `out` of a restore, which may hold objects with a state: what is filled in place, and what is loaded afterwards.

The step decides what an object gets, and its fresh state only offers memory. A module's parameters must fit the step,
and are filled in place. Any other large tensor of an object is *spare*: it is filled if it happens to fit. All the
rest is new, placed and sharded as `Patterns` says. When everything is read, each object is given its stored state.
"""

import copy
import dataclasses
import sys
from collections import OrderedDict
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from asynctensor._checkpoint.rank_trees import Asked
from asynctensor._errors import MismatchError
from asynctensor._formats.unreadable import lineage
from asynctensor._interop.dtensors import local_of
from asynctensor._interop.frameworks.registry import TORCH, framework_of, is_array
from asynctensor._io.read.options import ReadOptions
from asynctensor._io.read.patterns import Pattern, Patterns
from asynctensor._runtime.settings import KIB
from asynctensor._trees.composites import composite_tag
from asynctensor._trees.stateful import is_stateful, items_of, load_into, replace_leaves, state_of
from asynctensor._trees.walk import Opens, child_name, flatten, nodes, spelled
from asynctensor._types import Array, Tree

_LEAST_SPARE_BYTES = 64 * KIB  # arbitrary: a smaller tensor saves no memory worth having


class Targets:
    """Made on the caller's thread, where it takes the objects' fresh states.

    The arrays for which `is_set_aside` holds are left to the caller to fill. With `updates_out`, the dicts and lists of
    `out` are given the step's items too, and keep the named values that it lacks.
    """

    def __init__(self, options: ReadOptions, is_set_aside: Callable[[Array], bool], *, updates_out: bool) -> None:
        self._given = options
        self._is_set_aside = is_set_aside
        self._updates_out = updates_out
        self._is_flat = options.keys is not None or options.rename is not None
        self._states: dict[str | None, tuple[Any, Tree]] = {}  # by name, each object and its fresh state
        self._inside: set[str | None] = set()  # the names of all the leaves in those states
        self._required: set[str] = set()  # those of them that the step must fill
        self._offered: dict[str, Array] = {}  # the others that are tensors
        self._replaceable: set[str] = set()  # arrays of other frameworks, which DCP takes for values of any shape
        self._numbered: set[str] = set()  # the entries of optimizers' states that go by a parameter's position
        self._addresses: set[int] = set()  # of the tensors that are filled in place
        self._updated: set[int] = set()  # the ids of containers of `out`
        self._left: dict[int, list[str]] = {}  # by those ids, the keys that they keep although the step lacks them
        self._subclasses: dict[str, Array] = {}  # the tensors that a step holds in parts
        self._spare: set[str] = set()
        self._excused: set[str] = set()  # those and the parts of set-aside subclasses; the reader has this very set
        self._has_text_keys = False
        self.patterns = Patterns()
        self.set_aside: dict[str, Array] = {}

        self._fresh = replace_leaves(options.out, self._note_leaf, self._note_holder)
        self.patterns.holders.update(self._states)
        self.patterns.roots.update(map(spelled, items_of(options.out) or ()))
        self._streams = _current_streams() if self._states else []
        self.options = dataclasses.replace(options, patterns=self.patterns)
        if self._states or self.set_aside or self._replaceable or self._subclasses:
            arrays, self._spare = self._arrays()
            self._excused.update(self._spare)
            self.options = dataclasses.replace(self.options, out=arrays, spare=self._excused)

    def asked(self) -> Asked:
        """An optimizer's numbered entries are left out, so that it never asks for one that only another rank saved."""
        if self._given.out is None:
            names = _names_in(self._given.like)
            return Asked(names, names)
        names = _names_in(self._fresh) - self._numbered
        needed = set(_names_in(replace_leaves(self._given.out, lambda _, leaf: leaf, lambda *_: None)))
        needed.update(self._required)
        for name, (holder, state) in self._states.items():
            for inner in _wrapped_parameters(holder, state):
                needed.update(lineage(child_name(name, inner)))
        return Asked(names, names & needed)

    def set_aside_for(self, items: Container[str]) -> dict[str, Array]:
        """What DCP is to fill from a step with these items. `dcp.save` stores a subclass as one item, not in parts."""
        whole = {name: tensor for name, tensor in self._subclasses.items() if name in items}
        self._excused.clear()
        self._excused.update(self._spare, flatten(whole, is_array, opens=Opens.VALUES).names)
        return self.set_aside | whole

    def _note_holder(self, name: str | None, holder: Any) -> Tree:
        torch = sys.modules.get("torch")
        state = state_of(holder)
        self._states[name] = (holder, state)
        if _is_module(holder):
            keys = state if self._is_flat else dict(holder.named_parameters(remove_duplicate=False))
            self._required.update(child_name(name, key) for key in keys)
        elif self._is_flat:
            raise ValueError(
                f"{name or 'out'!r} is a {type(holder).__name__}, which takes only its whole state; "
                "with keys or rename, out may hold modules and arrays"
            )
        elif torch is not None and isinstance(holder, torch.optim.Optimizer) and "param_groups" in state:
            for group, saved in zip(holder.param_groups, state["param_groups"], strict=False):
                for parameter, key in zip(group["params"], saved["params"], strict=False):
                    entry = child_name(child_name(name, "state"), key)
                    self.patterns.parameters[entry] = Pattern.of(parameter)
                    if isinstance(key, int):
                        self._numbered.add(entry)
        replace_leaves(state, lambda inner, leaf: self._note_inside(name, inner, leaf))
        return state

    def _note_inside(self, holder: str | None, inner: str | None, leaf: object) -> object:
        self._inside.add(holder if inner is None else child_name(holder, inner))
        return leaf

    def _note_leaf(self, name: str | None, leaf: Any) -> Any:
        if framework_of(leaf) is not TORCH:
            if self._updates_out and is_array(leaf) and name not in self._inside:
                self._replaceable.add(name or "")
            return leaf
        if sys.modules["torch"].nn.parameter.is_lazy(leaf):
            return None
        if self._is_set_aside(leaf):
            self.set_aside[name or ""] = leaf
            return leaf
        if self._updates_out and composite_tag(leaf):
            self._subclasses[name or ""] = leaf
        self.patterns.by_name[name or ""] = Pattern.of(leaf)
        if name in self._inside and name not in self._required:
            self._offered[name or ""] = leaf
        elif _is_dense(local := local_of(leaf)):
            self._addresses.add(local.data_ptr())
        return leaf

    def _arrays(self) -> tuple[Tree, set[str]]:
        """The tree of the arrays to fill, and the names of the spare ones."""
        spare = self._replaceable.copy()
        for name, tensor in self._offered.items():
            local = local_of(tensor)
            is_usable = _is_dense(local) and local.is_contiguous() and local.nbytes >= _LEAST_SPARE_BYTES
            if is_usable and local.data_ptr() not in self._addresses:  # a fresh average may be the model's own tensor
                self._addresses.add(local.data_ptr())
                spare.add(name)

        def target(name: str | None, leaf: object) -> object:
            if name in self.set_aside or (name in self._inside and name not in self._required and name not in spare):
                return None
            return leaf

        arrays = replace_leaves(self._fresh, target)
        if arrays is None:
            arrays = {}
        return arrays, spare

    @property
    def needs_loading(self) -> bool:
        return bool(self._states) or (self._updates_out and self._given.out is not None)

    def load(self, state: Tree, has_text_keys: bool) -> Tree:
        """Give the objects their parts of `state`, and put them there. It runs the caller's code.

        A step `has_text_keys` if DCP's planner has flattened it, which also drops empty dicts.
        """
        self._has_text_keys = has_text_keys
        with _on_streams(self._streams):
            if not self._is_flat:
                loaded = self._loaded(self._given.out, state, None, self._updates_out)
                return self._without_left(loaded) if self._left else loaded
            for name, (module, fresh) in self._states.items():
                for key in fresh:
                    fresh[key] = state.get(child_name(name, key), fresh[key])
                load_into(module, fresh)
            return state

    def _loaded(self, fresh: Tree, stored: Tree, name: str | None, in_place: bool) -> Tree:
        if not is_stateful(fresh):
            return self._merged(fresh, stored, name, in_place)
        own = self._states[name][1]
        state = self._merged(own, stored, name, in_place=False)
        if _is_module(fresh) and isinstance(state, dict):
            self._fit_module(own, state, name)
        elif self._has_text_keys and isinstance(state, dict) and "param_groups" in state:
            numbers = {str(key): key for group in state["param_groups"] for key in group.get("params", ())}
            state["state"] = {numbers.get(key, key): entry for key, entry in state.get("state", {}).items()}
        try:
            load_into(fresh, state)
        except Exception as error:
            error.add_note(f"It was raised when {name or 'out'!r} was given its stored state.")
            raise
        return fresh

    def _fit_module(self, fresh: dict[str, Any], state: dict[str, Any], name: str | None) -> None:
        for key in fresh.keys() - state.keys():
            if child_name(name, key) in self._required:  # it was filled through a tie
                state[key] = fresh[key]
        if self._has_text_keys or not self._given.strict:  # the former has the layers of all the ranks
            for key in state.keys() - fresh.keys():
                del state[key]

    def _merged(self, fresh: Tree, stored: Tree, name: str | None, in_place: bool) -> Tree:
        """`stored`, in the container types of `fresh`, and with the objects of that."""
        own = items_of(fresh)
        items = items_of(stored)
        if own is None or items is None:
            self._check_none_left(fresh, name)
            return stored
        if self._has_text_keys and isinstance(stored, dict):
            items = _with_typed_keys(own, items)
        for key, child in own.items():
            below = child_name(name, key)
            if key in items:
                items[key] = self._loaded(child, items[key], below, in_place)
            elif isinstance(stored, dict) and self._is_kept(child, below):
                items[key] = child
            else:
                self._check_none_left(child, below)
        in_place = in_place and id(fresh) not in self._updated  # one empty dict may stand for several
        self._updated.add(id(fresh))
        if in_place and isinstance(fresh, dict) and isinstance(stored, dict):
            left = {key: child for key, child in own.items() if isinstance(key, str) and key not in items}
            if left:
                self._left[id(fresh)] = list(left)
                items |= left
        return _in_container(fresh, stored, items, in_place)

    def _without_left(self, node: Tree) -> Tree:
        """The result has only what the step does, so it needs other containers than those of `out`."""
        items = None if is_stateful(node) else items_of(node)
        if items is None:
            return node
        left = self._left.get(id(node), ())
        new = {key: self._without_left(child) for key, child in items.items() if key not in left}
        if not left and all(new[key] is child for key, child in items.items()):
            return node
        empty = copy.copy(node) if isinstance(node, dict | list | tuple) else {}
        return _in_container(node, empty, new, in_place=False)

    def _is_kept(self, fresh: Tree, name: str) -> bool:
        """Whether what the step lacks stays in the result."""
        if self._given.missing == "keep" or (name in self.patterns.by_name and name not in self._inside):
            return True  # the latter was filled through a tie
        state = self._states[name][1] if name in self._states else fresh
        return self._has_text_keys and isinstance(state, Mapping) and not state

    def _check_none_left(self, fresh: Tree, name: str | None) -> None:
        """Raise if there is an object in `fresh`, since the step has no state for it."""
        if self._given.missing == "keep":
            return
        if is_stateful(fresh):
            raise MismatchError(
                f'the step has no state for {name!r} of out; missing="keep" leaves it as it is', [name or ""]
            )
        for key, child in (items_of(fresh) or {}).items():
            self._check_none_left(child, child_name(name, key))


def _is_module(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def _names_in(tree: Tree) -> frozenset[str]:
    return frozenset(name for name, _ in nodes(flatten(tree, is_array).skeleton))


def _wrapped_parameters(holder: object, state: Tree) -> list[str]:
    """The names in `state` of the parameters of modules that `holder` has, as a wrapper of `get_state_dict` does."""
    addresses: set[int | None] = set()
    for value in getattr(holder, "__dict__", {}).values():
        for module in filter(_is_module, value if isinstance(value, list | tuple) else [value]):
            addresses.update(map(_address, module.parameters()))
    addresses.discard(None)
    if not addresses:
        return []
    _, names, tensors = flatten(state, lambda leaf: framework_of(leaf) is TORCH)
    return [name for name, tensor in zip(names, tensors, strict=True) if _address(tensor) in addresses]


def _address(tensor: Array) -> int | None:
    if sys.modules["torch"].nn.parameter.is_lazy(tensor) or not _is_dense(local := local_of(tensor)):
        return None
    return local.data_ptr() or None


def _is_dense(tensor: Array) -> bool:
    """Whether it is a plain tensor with memory of its own."""
    torch = sys.modules["torch"]
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return is_plain and tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)


def _with_typed_keys(fresh: dict[Any, Any], stored: dict[Any, Any]) -> dict[Any, Any]:
    """Give keys that were made text the types of the fresh ones."""
    typed = {spelled(key): key for key in fresh}
    if set(map(type, fresh)) == {int}:
        typed |= {key: int(key) for key in stored if type(key) is str and key.removeprefix("-").isdecimal()}
    return {typed.get(key, key): value for key, value in stored.items()}


def _in_container(fresh: Any, stored: Tree, items: dict[Any, Any], in_place: bool) -> Tree:
    """A file keeps a dataclass, a named tuple or a `defaultdict` as a plain container, and `fresh` has the type."""
    if not isinstance(stored, dict):
        if isinstance(stored, tuple):
            is_named = hasattr(fresh, "_make") and len(fresh) == len(items)
            return fresh._make(items.values()) if is_named else tuple(items.values())
        result = fresh if in_place and isinstance(fresh, list) else []
        result[:] = items.values()
        return result
    if dataclasses.is_dataclass(fresh):
        instance = copy.copy(fresh)
        for field, value in items.items():
            object.__setattr__(instance, field, value)
        return instance
    mapping = stored
    if in_place and isinstance(fresh, dict):
        mapping = fresh
    elif isinstance(fresh, dict) and type(fresh) not in (dict, OrderedDict):
        mapping = copy.copy(fresh)
    mapping.clear()
    for key, value in items.items():
        mapping[key] = value
    return mapping


def _current_streams() -> list[tuple[Any, Any]]:
    """PyTorch's module and current stream, for each kind of device that it has started."""
    modules = [getattr(sys.modules.get("torch"), kind, None) for kind in ("cuda", "xpu", "npu")]
    return [(module, module.current_stream()) for module in modules if module and module.is_initialized()]


@contextmanager
def _on_streams(streams: list[tuple[Any, Any]]) -> Iterator[None]:
    """Give this thread the caller's device and stream. `torch.cuda.set_rng_state`, for one, goes by those."""
    with ExitStack() as stack:
        for module, stream in streams:
            stack.enter_context(module.device(stream.device))
            stack.enter_context(module.stream(stream))
        yield
