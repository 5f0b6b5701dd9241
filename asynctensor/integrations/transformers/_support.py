"""Which set-ups of a Trainer are saved the stock way, and which need a checkpoint as soon as its save returns."""

from typing import Any

import transformers
from transformers import trainer_utils, utils

_MAJOR_VERSION = "5"
_HOOKS = ("_save_checkpoint", "_get_output_dir", "_maybe_log_save_evaluate", "_finalize_training")
# The loggers that come with transformers, whose `on_save` needs only the folder and the state, and so may come late.
_LOGGERS = (
    "ClearMLCallback",
    "DVCLiveCallback",
    "FlyteCallback",
    "MLflowCallback",
    "NeptuneCallback",
    "SwanLabCallback",
    "TrackioCallback",
    "WandbCallback",
)


def not_handled(trainer: Any) -> str | None:
    is_known = hasattr(trainer_utils, "sort_checkpoints") and all(hasattr(transformers.Trainer, x) for x in _HOOKS)
    if not is_known or transformers.__version__.partition(".")[0] != _MAJOR_VERSION:
        return f"transformers {transformers.__version__}"
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    set_ups = {
        "FSDP": trainer.is_fsdp_enabled,
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "push_to_hub": trainer.args.push_to_hub,
        "XLA": utils.is_torch_xla_available(),
        "SageMaker's model parallelism": utils.is_sagemaker_mp_enabled(),
        "a model that is sharded over ranks": getattr(trainer, "is_distributed_loading_by_transformers", False)
        or getattr(parallelism, "tp_enabled", False),
    }
    return next((name for name, is_on in set_ups.items() if is_on), None)


def reader_of_folder(trainer: Any, mixin: type) -> str | None:
    """The name of a method that runs just after the mixin's save, and may open the checkpoint or read the model."""
    if (owner := _owner(trainer, "_save_checkpoint")) is not mixin:
        return f"{owner.__name__}._save_checkpoint"
    for callback in trainer.callback_handler.callbacks:
        owner = _owner(callback, "on_save")
        is_logger = owner.__module__.startswith("transformers.") and owner.__name__ in _LOGGERS
        if is_logger and getattr(callback, "_log_checkpoints", None) == "best":
            is_logger = False  # Neptune's next evaluation changes what its `on_save` does
        if owner is not transformers.TrainerCallback and not is_logger:
            return f"{owner.__name__}.on_save"
    return None


def _owner(instance: object, method: str) -> type:
    return next((cls for cls in type(instance).__mro__ if method in vars(cls)), type(instance))
