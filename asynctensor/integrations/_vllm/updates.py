"""A weight-transfer engine that follows the root of a `Publisher`.

vLLM renames and fuses weights, so deltas cannot be applied to its own. Each rank keeps a host copy under the
published names, and hands vLLM the tensors that have changed.
"""

import re
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo
from vllm.model_executor.model_loader import reload

import asynctensor
from asynctensor._errors import AsyncTensorError, MismatchError
from asynctensor._interop.frameworks.registry import is_array
from asynctensor._trees.walk import flatten
from asynctensor._types import Tree

_BLOCK = re.compile(r"(?:.*?\.)??\d+\.")  # a name up to its first number, such as "model.layers.7."
_FAILED = 2**62


@dataclass
class Root(WeightTransferInitInfo):  # type: ignore[misc]
    root: str
    storage_options: dict[str, Any] | None = None


@dataclass
class Wanted(WeightTransferUpdateInfo):  # type: ignore[misc]
    version: int | None = None  # the least; without it, any that is newer than the present one
    timeout: float | None = 600.0  # of the wait for each version, in seconds


class UpdateEngine(WeightTransferEngine):  # type: ignore[misc]
    init_info_cls, update_info_cls = Root, Wanted
    supports_draft_weight_update = False
    _subscriber: "asynctensor.Subscriber | None" = None

    def init_transfer_engine(self, init_info: Root) -> None:
        self.shutdown()
        self._subscriber = asynctensor.Subscriber(init_info.root, storage_options=init_info.storage_options)
        self._next = self._subscriber.fetch()  # it downloads while vLLM goes on serving
        self._weights: Tree = None
        self._stale: set[str] = set()  # the names that vLLM has older values for than the host copy

    def start_weight_update(self) -> None:
        (getattr(reload, "start_reload", None) or reload.initialize_layerwise_reload)(self.model)

    def finish_weight_update(self) -> None:
        (getattr(reload, "finish_reload", None) or reload.finalize_layerwise_reload)(self.model, self.model_config)

    def receive_weights(self, update_info: Wanted) -> None:
        subscriber = self._subscriber
        if subscriber is None:
            raise RuntimeError("call init_weight_transfer_engine with a root before update_weights")
        least = (subscriber.version or 0) + 1 if update_info.version is None else update_info.version
        while True:  # a rank that finds a newer version than the others takes them with it
            try:
                while (subscriber.version or 0) < least:
                    self._apply_next(subscriber, update_info.timeout)
            except BaseException:
                _range_over_ranks(_FAILED)
                raise
            oldest, least = _range_over_ranks(subscriber.version or 0)
            if least == _FAILED:
                raise AsyncTensorError("another rank could not fetch the update, so no rank has taken it")
            if oldest == least:
                break
        # vLLM builds a layer anew from what it is given, so a tensor goes with all that may be fused with it.
        _, names, tensors = flatten(self._weights, is_array)
        blocks = set(map(_block_of, self._stale))
        self.model.load_weights(pair for pair in zip(names, tensors, strict=True) if _block_of(pair[0]) in blocks)
        self._stale.clear()

    def _apply_next(self, subscriber: "asynctensor.Subscriber", timeout: float | None) -> None:
        try:
            update = self._next.result(timeout)
            self._stale.update(update.changed)
            try:
                self._weights = update.apply(self._weights, framework="torch").result()
            except MismatchError:  # other names or shapes; the next fetch starts from a full copy
                if self._weights is None:
                    raise
                self._weights = None
        finally:
            if self._next.done():
                self._next = subscriber.fetch()

    def shutdown(self) -> None:
        subscriber = self._subscriber
        self._subscriber = None
        self._weights = None
        if subscriber is not None:
            self._next.cancel()
            subscriber.__exit__(None, None, None)


def _block_of(name: str) -> str:
    """The names without a number, among them embeddings that may be tied, form one block."""
    found = _BLOCK.match(name)
    return found[0] if found else ""


def _range_over_ranks(version: int) -> tuple[int, int]:
    """The lowest and the highest among the ranks that serve one copy of the model."""
    both = torch.tensor([-version, version], device="cpu")
    for group in (get_tp_group(), get_pp_group()):
        if group.world_size > 1:
            torch.distributed.all_reduce(both, torch.distributed.ReduceOp.MAX, group.cpu_group)
    return -int(both[0]), int(both[1])
