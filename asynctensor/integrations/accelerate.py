"""The whole state of an accelerate ``Accelerator`` as a tree, which a ``Checkpointer`` saves in the background.

accelerate has no public way to list what it has prepared, so this reads the lists that its own ``save_state`` does.
"""

import random
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.data_loader import SeedableRandomSampler
from accelerate.utils import gather_object
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from asynctensor._interop.matching import Match, Rules, Side
from asynctensor._prefetch.accelerate_state import LoaderInHand
from asynctensor._types import Tree

__all__ = ["load_state", "state_of"]

_SHARDED = ("FSDP", "DEEPSPEED", "MEGATRON_LM", "XLA")
_SHUFFLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def state_of(accelerator: Accelerator) -> dict[str, Any]:
    """Give all that training needs to go on. Call it on every process, and save the result on one.

    The tree holds the prepared models, optimizers, schedulers and gradient scaler, the objects that were registered
    for checkpointing, and each process's random states and data loaders' epochs. Its tensors are the live ones.

    Args:
        accelerator: The accelerator, after ``prepare``.

    Returns:
        A tree for ``Checkpointer.save`` or ``save``.

    Raises:
        ValueError: The state is sharded over the processes, as with FSDP or DeepSpeed. Or a data loader is within an
            epoch whose order cannot be drawn again.

    Example:
        >>> state = state_of(accelerator)
        >>> if accelerator.is_main_process:
        ...     checkpoints.save(step, state).result()
    """
    state: dict[str, Any] = {
        kind: [each.state_dict() for each in objects] for kind, objects in _stateful(accelerator).items()
    }
    own = {
        "random": _random_state(accelerator.device),
        "dataloaders": [
            _loader_state(loader, _running_pass(accelerator, loader)) for loader in accelerator._dataloaders
        ],
    }
    return state | {"step": accelerator.step, "processes": gather_object([own])}


def load_state(accelerator: Accelerator, tree: Tree) -> None:
    """Put back what ``state_of`` gave. Call it on every process.

    With another number of processes than were saved, it warns, and leaves random states and data loaders as they are.

    Args:
        accelerator: The accelerator, after the same calls of ``prepare`` and ``register_for_checkpointing``.
        tree: The state, as ``Checkpointer.restore`` or ``load`` gives it.

    Raises:
        MismatchError: The state has other numbers of objects, or other weights. Nothing has been changed.
        TypeError: ``tree`` is not such a state.
        ValueError: The state is sharded over the processes, as with FSDP or DeepSpeed.

    Example:
        >>> step, state = checkpoints.restore().result()
        >>> load_state(accelerator, state)
    """
    stateful = _stateful(accelerator)
    if not (isinstance(tree, Mapping) and tree.keys() >= {*stateful, "step", "processes"}):
        raise TypeError("tree is not what state_of gave; of the pair that restore gives, pass the second")
    if not isinstance(tree["processes"][0]["random"]["torch"], torch.Tensor):
        raise TypeError("the tensors of tree are not PyTorch's; load it without framework=")
    _check_fits(stateful, tree, len(accelerator._dataloaders))
    for kind, objects in stateful.items():
        for each, state in zip(objects, tree[kind], strict=True):
            each.load_state_dict(state)
    accelerator.step = tree["step"]
    if (count := len(tree["processes"])) != accelerator.num_processes:
        message = (
            f"the state is of {count} process(es), and now there are {accelerator.num_processes}, "
            "so random states and data loaders are not restored"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return
    own = tree["processes"][accelerator.process_index]
    for loader, state in zip(accelerator._dataloaders, own["dataloaders"], strict=True):
        _load_loader(loader, state)
    _set_random_state(own["random"], accelerator.device)


def _stateful(accelerator: Accelerator) -> dict[str, list[Any]]:
    if (kind := accelerator.distributed_type.name) in _SHARDED:
        raise ValueError(
            f"under {kind} no process has the whole state; use accelerator.save_state, "
            "or for FSDP asynctensor.integrations.dcp.Checkpointer"
        )
    return {
        "models": [accelerator.unwrap_model(model, keep_torch_compile=False) for model in accelerator._models],
        "optimizers": accelerator._optimizers,
        "schedulers": accelerator._schedulers,
        "scalers": [] if accelerator.scaler is None else [accelerator.scaler],
        "custom": accelerator._custom_objects,
    }


def _check_fits(stateful: Mapping[str, list[Any]], tree: Tree, loaders: int) -> None:
    counts = {kind: (len(tree[kind]), len(objects)) for kind, objects in stateful.items()}
    counts["dataloaders"] = (len(tree["processes"][0]["dataloaders"]), loaders)
    saved_side, own_side = _weights(stateful["models"], tree["models"])
    match = Match(saved_side, own_side, Rules(role="the accelerator"))
    for kind, (saved, now) in counts.items():
        if saved != now:
            match.problems.append(f"{kind}: {saved} saved, but {now} here")
    for index, (optimizer, state) in enumerate(zip(stateful["optimizers"], tree["optimizers"], strict=False)):
        before = [len(group["params"]) for group in state["param_groups"]]
        present = [len(group["params"]) for group in optimizer.param_groups]
        if before != present:
            match.problems.append(f"optimizers.{index} has groups of {before} parameters, but {present} here")
    match.raise_unless_fits("the state")


def _weights(models: list[Any], states: list[Mapping[str, Any]]) -> tuple[Side, Side]:
    """The saved and the present entries of all models. A lazy parameter or an extra state takes any shape."""
    saved_shapes: dict[str, tuple[int, ...]] = {}
    own_shapes: dict[str, tuple[int, ...]] = {}
    for index, (model, state) in enumerate(zip(models, states, strict=False)):
        for key, value in state.items():
            saved_shapes[f"models.{index}.{key}"] = tuple(value.shape) if torch.is_tensor(value) else ()
        for key, value in model.state_dict().items():
            name = f"models.{index}.{key}"
            if torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value):
                own_shapes[name] = tuple(value.shape)
            else:
                own_shapes[name] = saved_shapes.get(name, ())
    return Side(list(saved_shapes), list(saved_shapes.values())), Side(list(own_shapes), list(own_shapes.values()))


def _random_state(device: torch.device) -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device.type).get_rng_state(device)
    return state


def _set_random_state(state: Mapping[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"].cpu())
    if device.type in state:
        torch.get_device_module(device.type).set_rng_state(state[device.type].cpu(), device)


def _running_pass(accelerator: Accelerator, loader: Any) -> Any:
    """Find what is giving the loader's batches: itself, a copy from `skip_first_batches`, or `prefetch`'s stand-in."""
    for running in accelerator.gradient_state.dataloader_references:
        if running is None:
            continue
        inner = running.loader if isinstance(running, LoaderInHand) else running
        if inner is loader or _sampler_of(inner) is _sampler_of(loader):
            return running
    return None


def _sampler_of(loader: Any) -> Any:
    """Find the sampler of single indices, under those that batch, shard and skip."""
    for name in "batch_sampler", "sampler":
        if (inner := getattr(loader, name, None)) is not None:
            return _sampler_of(inner)
    return loader


def _check_repeatable(sampler: Any) -> None:
    if not isinstance(sampler, _SHUFFLERS) or hasattr(sampler, "set_epoch"):
        return
    remedy = "use a sampler whose order depends only on set_epoch"
    if isinstance(sampler, RandomSampler):
        remedy = "give the Accelerator dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True)"
    raise ValueError(
        f"a data loader is within an epoch whose order its {type(sampler).__name__} cannot draw again, so a resumed "
        f"run would repeat and skip samples; {remedy}, or save between epochs"
    )


def _loader_state(loader: Any, running: Any) -> dict[str, Any]:
    """What decides the order of its next batches, and where it is within the epoch if it keeps track of that."""
    state = {"epoch": loader.iteration if running is None else running.iteration}
    if running is not None:
        if not running.end_of_dataloader:
            _check_repeatable(_sampler_of(loader))
        elif not loader.use_stateful_dataloader:
            state["epoch"] += 1  # it would count the epoch only when asked for one more batch
    if isinstance(sampler := loader.get_sampler(), SeedableRandomSampler):
        state["seed"] = sampler.initial_seed
    if (generator := getattr(loader, "synchronized_generator", None)) is not None:
        state["generator"] = generator.get_state()
    if loader.use_stateful_dataloader:
        state["position"] = loader.state_dict()
    return state


def _load_loader(loader: Any, state: Mapping[str, Any]) -> None:
    if "position" in state and loader.use_stateful_dataloader:
        loader.load_state_dict(state["position"])
    loader.set_epoch(state["epoch"])
    if "seed" in state and isinstance(sampler := loader.get_sampler(), SeedableRandomSampler):
        sampler.initial_seed = state["seed"]
    if "generator" in state and (generator := getattr(loader, "synchronized_generator", None)) is not None:
        generator.set_state(state["generator"].cpu())
