"""vLLM's default loader, with our reads. Finding and downloading files, and checking the result, stay vLLM's."""

import copy
import time
from collections.abc import Callable, Iterator
from typing import Any

from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight

from asynctensor._io.open import open
from asynctensor._types import Array
from asynctensor.integrations._vllm.unread import unread_tensors


class Loader(DefaultModelLoader):  # type: ignore[misc]
    """`model_loader_extra_config` may have `verify`, beside the default loader's options."""

    def __init__(self, load_config: Any) -> None:
        options = dict(load_config.model_loader_extra_config or {})
        self._verify = options.pop("verify", True)
        if not isinstance(self._verify, bool):
            raise ValueError(f"verify in model_loader_extra_config must be true or false, not {self._verify!r}")
        as_default = copy.copy(load_config)  # the default loader refuses formats and options that it does not know
        as_default.load_format = "auto"
        as_default.model_loader_extra_config = options
        super().__init__(as_default)

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, Array]]:
        # torchao's files need its own code to be put together, and an encoder alone is chosen by whole files.
        if self.load_config.safetensors_load_strategy == "torchao" or getattr(self, "_encoder_only_lm_prefixes", None):
            yield from super()._get_weights_iterator(source)
            return
        arguments = (source.subfolder, source.revision, source.fall_back_to_pt, source.allow_patterns_overrides)
        paths = self._prepare_weights(source.model_or_path, *arguments)[1]
        self.counter_before_loading_weights: float = self.counter_before_loading_weights or time.perf_counter()
        is_unused = getattr(source, "is_unused_weight", None) or (lambda name: False)

        def is_wanted(name: str) -> bool:
            return not (is_unused(name) or should_skip_weight(name, self.local_expert_ids))

        read = _whole_tensors if get_tp_group().world_size * get_pp_group().world_size == 1 else unread_tensors
        for path in sorted(paths):
            for name, tensor in read(path, is_wanted, self._verify):
                yield source.prefix + name, tensor


def _whole_tensors(path: str, is_wanted: Callable[[str], bool], verify: bool) -> Iterator[tuple[str, Array]]:
    """A lone rank needs everything, so the next tensors are read while vLLM copies one."""
    with open(path, verify=verify) as file:
        if wanted := list(filter(is_wanted, file)):
            yield from file.stream(framework="torch", keys=None if len(wanted) == len(file) else wanted)
