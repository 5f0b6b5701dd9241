"""`changed_by`: which arrays of a state change only in an optimizer's step, and so may be copied until the next.

Those are the optimizer's parameters and its state. Scalars such as step counters are left out, since other code sets
them too, and so are frozen parameters, which may be an EMA, and the weights that a forward pass renormalizes. If any of
the rest changes in another way, the check of its `Sources` fails the save. That needs the version counter, so a view is
left out too if its storage holds an array that may change.
"""

import gc
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import compress, count, repeat
from operator import attrgetter, is_, le
from typing import Any

from asynctensor._engine.regions import pick
from asynctensor._interop.capture import Captured
from asynctensor._interop.frameworks.registry import ARRAY_TYPES, TORCH
from asynctensor._interop.optimizer_steps import plain_tensors, state_of
from asynctensor._trees.stateful import replace_leaves
from asynctensor._types import Tree

ADVICE = (
    "with changed_by, the optimizer's tensors may change only in its step until they have been copied; "
    "wait for the second transfer's `released` before any other change, or save without changed_by"
)

_embeddings: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # all that were found, by id
_searched_for: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # optimizers, with parameter counts
_searched_in: weakref.WeakSet[Any] = weakref.WeakSet()  # modules


def with_states(tree: Tree, state_of_holder: Callable[[str | None, Any], Tree]) -> Tree:
    """The tree with each object's state in its place. It runs the caller's code.

    It notes the modules' embeddings on the way, since the collector cannot find those after `gc.freeze()`.
    """
    nn = sys.modules.get("torch.nn")

    def for_holder(name: str | None, holder: Any) -> Tree:
        if nn is not None and isinstance(holder, nn.Module) and holder not in _searched_in:
            _searched_in.add(holder)
            kinds = (nn.Embedding, nn.EmbeddingBag)
            _embeddings.update({id(each): each for each in holder.modules() if isinstance(each, kinds)})
        return state_of_holder(name, holder)

    return replace_leaves(tree, lambda _, leaf: leaf, for_holder, ARRAY_TYPES)


def optimizers_in(changed_by: object) -> list[Any]:
    """Raises TypeError unless this is None, an optimizer, or several."""
    if changed_by is None:
        return []
    module = sys.modules.get("torch.optim.optimizer")
    if isinstance(changed_by, list | tuple | set):
        return [optimizer for each in changed_by for optimizer in optimizers_in(each)]
    if module is None or not isinstance(changed_by, module.Optimizer):
        kind = type(changed_by).__name__
        raise TypeError(f"changed_by takes a torch.optim optimizer or a list of them, not a {kind}")
    if isinstance(changed_by, Iterable):  # one that stands for several, as torchtitan's does
        return optimizers_in(list(changed_by))
    return [changed_by]


def deferred_rows(captured: Captured, optimizers: list[Any]) -> set[int]:
    """On the caller's thread. Tensors are matched by their memory, since a `state_dict` has other objects for them."""
    if not optimizers or captured.exported:  # no stream can hold back the next use of a JAX array
        return set()
    pointer_of = sys.modules["torch"].Tensor.data_ptr
    owned: dict[int, int] = {}  # the size of the tensor at each pointer
    renormalized: list[Any] = []
    for optimizer in optimizers:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        trained = filter(attrgetter("requires_grad"), parameters)
        tensors = plain_tensors([*trained, *state_of(optimizer)])
        owned.update(zip(map(pointer_of, tensors), map(attrgetter("nbytes"), tensors), strict=True))
        if _searched_for.get(optimizer) != len(parameters):
            _find_embeddings()
            _searched_for[optimizer] = len(parameters)
    for reference in _embeddings.valuerefs():  # a copy, since another thread may be saving too
        embedding = reference()
        if embedding is not None and getattr(embedding, "max_norm", None) is not None:
            renormalized += embedding.parameters()
    for pointer in map(pointer_of, plain_tensors(renormalized)):
        owned.pop(pointer, None)

    regions = captured.regions
    rows = list(compress(count(), map(is_, captured.frameworks, repeat(TORCH))))
    rows = list(compress(rows, pick(regions.shapes, rows)))
    room = map(owned.get, map(pointer_of, pick(captured.leaves, rows)), repeat(-1))
    rows = list(compress(rows, map(le, pick(regions.sizes, rows), room)))
    return _without_shared_storages(set(rows), list(map(id, regions.all_owners())))


def _without_shared_storages(deferred: set[int], storages: list[int]) -> set[int]:
    """`storages` has the id of each row's."""
    shared = {storage for row, storage in enumerate(storages) if row not in deferred}
    return {row for row in deferred if storages[row] not in shared}


def _find_embeddings() -> None:
    """Nothing leads from a parameter to its module, so the collector finds them. That is slow, and is done once."""
    nn = sys.modules["torch"].nn
    classes = (*_with_subclasses(nn.Embedding), *_with_subclasses(nn.EmbeddingBag))
    _embeddings.update({id(each): each for each in gc.get_referrers(*classes) if type(each) in classes})


def _with_subclasses(cls: type[object]) -> Iterator[type[object]]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _with_subclasses(subclass)
