"""A weight-transfer engine that follows the root of a `Publisher`.

vLLM renames and fuses weights, so deltas cannot be applied to its own. Each rank keeps a host copy under the
published names, and hands vLLM all of it: a level-2 sleep discards the weights, and a direct reload requires them all.

vLLM's worker calls `start_weight_update`, `receive_weights` and `finish_weight_update`, but never the last after a
failure. So the whole reload is part of `receive_weights`, and begins only when every rank has the weights in hand.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo
from vllm.model_executor.model_loader import reload

import asynctensor
from asynctensor._errors import AsyncTensorError, MismatchError
from asynctensor._interop.frameworks.registry import is_array
from asynctensor._interop.matching import listed
from asynctensor._runtime.arguments import whole_number
from asynctensor._trees.walk import flatten
from asynctensor._types import Tree

_FAILED = 2**62
_LEAST_LOOKUP_SECONDS = 10.0  # a short timeout must not refuse a version that is in hand


@dataclass
class Root(WeightTransferInitInfo):  # type: ignore[misc]
    root: str
    storage_options: dict[str, Any] | None = None


@dataclass
class Wanted(WeightTransferUpdateInfo):  # type: ignore[misc]
    version: int | None = None  # the least; without it, any that is newer than the present one
    timeout: float | None = 600.0  # of the wait for each version, in seconds
    exact: bool = False  # that very version, also an older one

    def __post_init__(self) -> None:
        if self.version is not None:
            self.version = whole_number("version", self.version, least=1 if self.exact else 0)
        elif self.exact:
            raise ValueError("exact needs a version")


class UpdateEngine(WeightTransferEngine):  # type: ignore[misc]
    init_info_cls, update_info_cls = Root, Wanted
    supports_draft_weight_update = False
    _subscriber: "asynctensor.Subscriber | None" = None

    def init_transfer_engine(self, init_info: Root) -> None:
        self.shutdown()
        self._subscriber = asynctensor.Subscriber(init_info.root, storage_options=init_info.storage_options)
        self._next = self._subscriber.fetch()  # it downloads while vLLM goes on serving
        self._weights: Tree = None
        self._served = 0  # the version that the model was given last
        self._updated: set[str] = set()  # the tensors that updates have given it, which each later one must replace
        self._is_undefined = False  # the last reload failed

    def start_weight_update(self) -> None:
        pass

    def finish_weight_update(self) -> None:
        pass

    def receive_weights(self, update_info: Wanted) -> None:
        subscriber = self._subscriber
        if subscriber is None:
            raise RuntimeError("call init_weight_transfer_engine with a root before update_weights")
        if self._next.done() and not _has_succeeded(self._next):  # its cause may be gone by now
            self._next = subscriber.fetch()
        if subscriber.version is None:  # the root may have been replaced
            self._served = 0
        version = _highest_of_ranks(partial(self._choose, subscriber, update_info))
        _highest_of_ranks(partial(self._take, subscriber, version, update_info.timeout))
        self._served = version  # also if the model refuses it, so that the next update goes on to a newer one
        self._reload()

    def _choose(self, subscriber: "asynctensor.Subscriber", wanted: Wanted) -> int:
        """Wait for a version that is wanted, and give its number."""
        least = self._served + 1 if wanted.version is None else wanted.version
        if wanted.exact:
            return least
        held = subscriber.version
        if held is not None and held >= least:
            return held
        while (update := self._next.result(wanted.timeout)).version < least:
            try:
                self._apply(subscriber, update)
            finally:
                self._next = subscriber.fetch()
        return update.version

    def _take(self, subscriber: "asynctensor.Subscriber", version: int, timeout: float | None) -> int:
        """Bring the host copy to this very version."""
        fetching = self._next
        is_downloaded = fetching.done() and _has_succeeded(fetching) and fetching.result().version == version
        try:
            is_applied = is_downloaded and self._apply(subscriber, fetching.result())
            fetching.cancel()
            # Since that download, the version may have been withdrawn, or the root replaced.
            fetching = subscriber.fetch(version)
            if subscriber.version == version and timeout is not None:
                timeout = max(timeout, _LEAST_LOOKUP_SECONDS)
            if is_applied and fetching.result(timeout).nbytes == 0:
                return version
            while not self._apply(subscriber, fetching.result(timeout)):
                fetching = subscriber.fetch(version)
        finally:
            fetching.cancel()
            self._next = subscriber.fetch()
        return version

    def _apply(self, subscriber: "asynctensor.Subscriber", update: "asynctensor.Update") -> bool:
        """False if the host copy does not fit the update. The next fetch then starts from a full copy."""
        try:
            self._weights = update.apply(self._weights, framework="torch").result()
            return True
        except MismatchError:  # other names or shapes, or values that a layer has changed in place
            if self._weights is None:
                raise
        self._weights = None
        if subscriber.version is None:  # the update may have only deltas
            return False
        subscriber._progress.forget()  # noqa: SLF001  # no deltas can follow if the new copy finds no memory
        return self._apply(subscriber, update)

    def _reload(self) -> None:
        _, names, tensors = flatten(self._weights, is_array)
        if stale := sorted(self._updated.difference(names)):
            raise MismatchError(
                f"version {self._served} has nothing for {listed(stale)}, so the model would mix it with an earlier "
                "update; if they were only renamed, call init_weight_transfer_engine again",
                stale,
            )
        was_undefined = self._is_undefined
        self._is_undefined = True
        if hasattr(reload, "start_reload"):  # from vLLM 0.34 on
            reload.start_reload(self.model)
            finish = partial(reload.finish_reload, self.model, self.model_config, self.device)
        else:
            reload.initialize_layerwise_reload(self.model)
            finish = partial(reload.finalize_layerwise_reload, self.model, self.model_config)
        try:
            loaded = self.model.load_weights(zip(names, tensors, strict=True))
        except BaseException:
            with suppress(Exception):  # or the next reload would go on with the half-filled layers of this one
                finish()
            raise
        # As at vLLM's own start, quantized models are not checked: they have parameters that no file holds.
        is_checked = loaded is not None and self.model_config.quantization is None
        needs_all = is_checked and (
            was_undefined or self.model_config.enable_sleep_mode or any(map(_is_half_filled, self.model.modules()))
        )
        finish()
        if needs_all:
            _check_all_loaded(self.model, loaded)
        self._updated = set(names)
        self._is_undefined = False

    def shutdown(self) -> None:
        subscriber = self._subscriber
        self._subscriber = None
        self._weights = None
        if subscriber is not None:
            self._next.cancel()
            subscriber.__exit__(None, None, None)


def _has_succeeded(transfer: "asynctensor.Transfer[Any]") -> bool:
    """For one that is done."""
    try:
        transfer.result()
    except Exception:
        return False
    return True


def _is_half_filled(layer: Any) -> bool:
    """vLLM builds a layer anew from what it is given, and leaves the rest undefined. A vocabulary's is padding."""
    info = reload.layerwise.LAYERWISE_INFO.get(layer)
    if info is None or hasattr(layer, "org_vocab_size"):
        return False
    return bool(0 < info.load_numel < (info.load_numel_total or 0))


def _check_all_loaded(model: Any, loaded: Collection[str]) -> None:
    """Raise unless the update was of the whole model. Tied parameters have several names."""
    covered = {id(each) for name, each in model.named_parameters(remove_duplicate=False) if name in loaded}
    missing = [name for name, each in model.named_parameters() if id(each) not in covered]
    if missing:
        raise MismatchError(
            f"the published weights have nothing for {listed(missing)}; publish the frozen tensors too, since the "
            "model may sleep, its last update failed, or a fused layer has only some of its parts",
            missing,
        )


def _highest_of_ranks(step: Callable[[], int]) -> int:
    """Take a step on each of the ranks that serve one copy of the model. If it fails on one, all raise."""
    result = _FAILED
    try:
        result = step()
    finally:
        highest = torch.tensor([result], device="cpu")
        for group in (get_tp_group(), get_pp_group()):
            if group.world_size > 1:
                torch.distributed.all_reduce(highest, torch.distributed.ReduceOp.MAX, group.cpu_group)
    if int(highest) == _FAILED:
        raise AsyncTensorError("another rank could not fetch the update, so no rank has taken it")
    return int(highest)
