"""vLLM's entry point. Every vLLM process calls it, so it lies outside the package, which it does not import."""

import re
from contextlib import suppress
from typing import Any

NAME = "asynctensor"
OLDEST, NEWEST = 32, 36  # the releases 0.x whose private functions the plug-ins have been checked against
_is_registered = False


def register() -> None:
    """This runs in any release of vLLM, also for those who do not use the plug-ins, and so refuses none."""
    global _is_registered
    if _is_registered:
        return
    from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

    @register_model_loader(NAME)
    class OnFirstUse(BaseModelLoader):  # type: ignore[misc]
        def __new__(cls, load_config: Any) -> Any:
            _check_release()
            from asynctensor.integrations._vllm.loader import Loader

            return Loader(load_config)

    with suppress(ImportError):  # old releases have no such engines
        from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

        WeightTransferEngineFactory.register_engine(NAME, __name__, "UpdateEngine")
    _is_registered = True


def __getattr__(name: str) -> Any:
    """A worker asks for `UpdateEngine` as it starts, if that is its backend."""
    if name != "UpdateEngine":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _check_release()
    from asynctensor.integrations._vllm.updates import UpdateEngine

    return UpdateEngine


def _check_release() -> None:
    from vllm import __version__

    found = re.match(r"0\.(\d+)\.", __version__)
    if found is None or not OLDEST <= int(found[1]) <= NEWEST:
        raise RuntimeError(
            f"asynctensor's plug-ins support vLLM 0.{OLDEST} to 0.{NEWEST}, but this is vLLM {__version__}; "
            "install one of those, or a release of asynctensor that supports this one"
        )
