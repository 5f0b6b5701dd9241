"""Which file of a folder is the one to read, judged by the names in it."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from asynctensor._errors import FormatError
from asynctensor._formats.checkpoint import dcp_metadata
from asynctensor._formats.published import manifest as published
from asynctensor._formats.safetensors import shard_index
from asynctensor._interop.matching import listed
from asynctensor._io.sources import step_folder

TORCH_DCP_NAME = ".metadata"
_ORBAX_NAMES = frozenset({"_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt"})
_VARIANT = re.compile(r"\.[\w-]+(?=\.(safetensors|bin)$)")  # the plain weights beside it are the default

# In the order in which transformers looks for the names that it knows, and then any other single model. The patterns
# of one line rank equally, so two files that match them are two models.
_WEIGHTS = (
    [shard_index.SINGLE_NAME],
    [shard_index.INDEX_NAME],
    ["pytorch_model.bin"],
    ["pytorch_model.bin.index.json"],
    ["*.safetensors.index.json"],
    ["*.safetensors"],
    ["*.safetensors.index.*.json"],  # of a variant, such as fp16
    ["*.bin.index.json"],
    ["*model*.bin"],
    ["*.bin.index.*.json"],
    ["*.pdparams"],
    ["*.pdiparams"],
    ["*.pt", "*.pth", "*.ckpt"],
)

# The words by which trainers name the rest of a run's state. "opt" counts only alone, as it is a model's name too.
_TRAINING_STATE = re.compile(
    r"(?<![a-z])(optim|optimi[sz]ers?|schedulers?|sched|(grad)?scaler|samplers?|dataloaders?|rng|random.?states?"
    r"|train(er|ing).?args|trainer.?state)(?![a-z])|^opt(.?state)?\.",
    re.IGNORECASE,
)


def file_to_read(names: Sequence[str], folder: str) -> str:
    """The name of a step's manifest, of an index or of a file of weights. Otherwise it says what the folder is."""
    serial = step_folder.committed_serial(names)
    if serial is not None:
        return step_folder.manifest_name(serial)
    if any(step_folder.serial_of(name) is not None for name in names):
        raise FormatError(f"{folder} holds a step of a checkpoint that was never committed: it has no manifest")
    if dcp_metadata.NAME in names and not {shard_index.SINGLE_NAME, shard_index.INDEX_NAME}.intersection(names):
        # Our `Writer` refuses a folder that has PyTorch's metadata, so where both are, that is the newer save.
        return TORCH_DCP_NAME if TORCH_DCP_NAME in names else dcp_metadata.NAME
    weights = _weights_among(names, folder)
    if weights is not None:
        return weights
    if any(map(dcp_metadata.is_made_by_a_save, names)):
        raise FormatError(f"{folder} holds a distributed checkpoint that was never committed: it has no metadata")
    if TORCH_DCP_NAME in names and any(name.endswith(".distcp") for name in names):
        return TORCH_DCP_NAME
    raise FormatError(f"{folder} {_why_unreadable(names)}")


def _weights_among(names: Sequence[str], folder: str) -> str | None:
    candidates = list(filter(_may_hold_weights, names))
    if any(fnmatchcase(name, "*.index.*.json") for name in names):  # the shards of a variant are read by its index
        candidates = [name for name in candidates if not shard_index.is_one_of_several(name)]
    for patterns in _WEIGHTS:
        matching = [name for name in candidates if any(fnmatchcase(name, pattern) for pattern in patterns)]
        found = [name for name in matching if not _is_variant_of_any(name, matching)]
        if not found:
            continue
        if all(map(shard_index.is_one_of_several, found)):
            raise FormatError(
                f"the folder {folder} has shards such as {found[0]}, but no {shard_index.INDEX_NAME} or like index"
            )
        if len(found) > 1:
            raise FormatError(f"the folder {folder} holds several models ({listed(found)}); name one of them")
        return found[0]
    return None


def _may_hold_weights(name: str) -> bool:
    is_of_one_rank = dcp_metadata.is_made_by_a_save(name)
    is_delta = published.version_of(name) is not None
    return not (name.startswith(".") or is_of_one_rank or is_delta or _TRAINING_STATE.search(name))


def _is_variant_of_any(name: str, names: Sequence[str]) -> bool:
    plain = _VARIANT.sub("", name)
    return plain != name and plain in names


def _why_unreadable(names: Sequence[str]) -> str:
    """What follows the folder's name in the error."""
    if any(name.endswith(".distcp") for name in names):
        if not any(name.endswith(TORCH_DCP_NAME) for name in names):
            return "holds an unfinished distributed checkpoint of PyTorch: it has no .metadata"
        return (
            "holds a distributed checkpoint that each rank saved for itself, with use_collectives=False; "
            "read it with torch.distributed.checkpoint.load"
        )
    if _ORBAX_NAMES.intersection(names):
        return "holds a checkpoint of orbax; restore it with orbax, and save that tree again"
    steps = [name for name in names if fnmatchcase(name, "step-[0-9]*")]
    if steps:
        return f"holds the steps of a Checkpointer; name one, such as {steps[-1]}, or use restore"
    if published.versions_among(list(names)):
        return "holds the versions of a Publisher; read them with a Subscriber"
    finding = f"is a folder without weights, such as {shard_index.SINGLE_NAME}"
    if not names:
        return f"{finding}; it holds nothing"
    return f"{finding}; it holds only {listed(names)}. To read one of those, name it"
