"""vLLM's default loader, with our reads. Finding and downloading files, and checking the result, stay vLLM's."""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from safetensors import SafetensorError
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
        as_default.use_tqdm_on_load = False  # its bar would stay at 0%
        if as_default.safetensors_load_strategy == "eager":  # which is chosen to read whole files over a network
            as_default.safetensors_load_strategy = "prefetch"
        super().__init__(as_default)

    def _prepare_weights(self, *arguments: Any, **options: Any) -> Any:
        prepared = super()._prepare_weights(*arguments, **options)
        self._paths, self._are_safetensors = prepared[1:3]
        return prepared

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, Array]]:
        default = super()._get_weights_iterator(source)  # it finds the files, and reads nothing yet
        paths = sorted(self._paths)
        # torchao's files need its own code to be put together, and an encoder alone is chosen by whole files.
        if self.load_config.safetensors_load_strategy == "torchao" or getattr(self, "_encoder_only_lm_prefixes", None):
            yield from default
            return
        if self._are_safetensors and not self.load_config.model_loader_extra_config.get("enable_multithread_load"):
            # Its first step only maps a tensor. On NFS and Lustre, or if it was asked to, it also starts vLLM's
            # prefetch, in which a machine's ranks share out the files and fill the page cache that we read through.
            with suppress(SafetensorError):  # our own read says more
                next(default, None)
        default.close()
        is_unused = getattr(source, "is_unused_weight", None) or (lambda name: False)

        def is_wanted(name: str) -> bool:
            return not (is_unused(name) or should_skip_weight(name, self.local_expert_ids))

        read = _whole_tensors if get_tp_group().world_size * get_pp_group().world_size == 1 else unread_tensors
        for path in paths:
            for name, tensor in read(path, is_wanted, self._verify):
                yield source.prefix + name, tensor


def _whole_tensors(path: str, is_wanted: Callable[[str], bool], verify: bool) -> Iterator[tuple[str, Array]]:
    """A lone rank needs everything, so the next tensors are read while vLLM copies one."""
    with open(path, verify=verify) as file:
        if wanted := list(filter(is_wanted, file)):
            yield from file.stream(framework="torch", keys=None if len(wanted) == len(file) else wanted)
