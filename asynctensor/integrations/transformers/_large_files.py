"""Take over the writing of a checkpoint's weights and optimizer state from the stock code, which does all the rest.

`save_pretrained` accepts no writer, and only its last call has the tensors under the names that the files need. So
the functions that it and the Trainer write with are replaced for the length of one save.
"""

import sys
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves
from transformers.trainer import OPTIMIZER_NAME

from asynctensor._background import Detached, HostMemory, check_savable, save_file, snapshot_tree, spare_on_host

_SAFETENSORS_WRITERS = (
    ("transformers.modeling_utils", "safe_save_file"),
    ("peft.peft_model", "safe_save_file"),
    ("safetensors.torch", "save_file"),
)
_SHARD_BYTES = 50 * 10**9  # the default of `save_pretrained`
_replacing = threading.RLock()  # two Trainers on threads must not restore each other's replacements


class LargeFile(NamedTuple):
    path: str
    format: str
    metadata: Mapping[str, str] | None
    snapshot: Detached

    def write(self) -> None:
        save_file(self.snapshot.result(), self.path, self.format, self.metadata)


class LargeFiles:
    """Keeps each file's snapshot memory for the next checkpoint. `warn` is told what had to hold up training."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        # By a file's format, and its position among the checkpoint's files of that format.
        self._memory: defaultdict[tuple[str, int], HostMemory] = defaultdict(lambda: HostMemory(kept=1))

    def reserve(self, model: Any, optimizer: Any) -> None:
        """Get memory ready in the background, so that the first checkpoint need not wait for page faults.

        The sizes are estimates. Memory that proves too small is replaced.
        """
        if getattr(model, "peft_config", None):
            weights = _sizes([each for each in model.parameters() if each.requires_grad])
        else:
            weights = _sizes([*model.parameters(), *model.buffers()])
        if sum(weights) > _SHARD_BYTES:
            weights = [_SHARD_BYTES]
        state = _sizes(tree_leaves(list(getattr(optimizer, "state", {}).values())))
        room = spare_on_host()
        for format, sizes in ("safetensors", weights), ("torch", state):
            if 0 < sum(sizes) <= room:
                self._memory[format, 0].reserve(sizes)
                room -= sum(sizes)

    @contextmanager
    def taken_over(self, staged: Path) -> Iterator[list[LargeFile]]:
        """Give the files that are still to be written. Other threads, and files outside `staged`, are left alone."""
        thread = threading.get_ident()
        files: list[LargeFile] = []

        def is_ours(file: object) -> bool:
            return threading.get_ident() == thread and isinstance(file, str | Path) and staged in Path(file).parents

        def save_safetensors(stock: Any, /, tensors: Any, filename: Any, metadata: Any = None, **others: Any) -> None:
            is_weights = not others and is_ours(filename)
            if not (is_weights and self._add(files, dict(tensors), filename, "safetensors", metadata)):
                stock(tensors, filename, metadata=metadata, **others)

        def torch_save(stock: Any, /, obj: Any, f: Any, *more: Any, **others: Any) -> None:
            is_optimizer = not (more or others) and is_ours(f) and Path(f).name == OPTIMIZER_NAME
            if not (is_optimizer and self._add(files, obj, f, "torch", None)):
                stock(obj, f, *more, **others)

        replacements: list[tuple[str, str, Callable[..., None]]] = [("torch", "save", torch_save)]
        replacements += [(module, name, save_safetensors) for module, name in _SAFETENSORS_WRITERS]
        with _replacing, ExitStack() as undo:
            for module, name, ours in replacements:
                if (stock := getattr(sys.modules.get(module), name, None)) is not None:
                    undo.callback(setattr, sys.modules[module], name, stock)
                    setattr(sys.modules[module], name, partial(ours, stock))
            yield files

    def _add(
        self, files: list[LargeFile], tree: Any, path: str, format: str, metadata: Mapping[str, str] | None
    ) -> bool:
        """Take a snapshot of one file's tensors. False if the stock function must write them."""
        position = sum(file.format == format for file in files)
        try:
            _check_plain(tree, keeps_attributes=format == "torch")
            snapshot = snapshot_tree(tree, self._memory[format, position], if_spare=True)
            check_savable(snapshot.tree, format, metadata)
        except (TypeError, ValueError, MemoryError, OSError) as error:
            self._warn(f"training waits while {Path(path).name} is written the stock way, since {error}")
            return False
        files.append(LargeFile(path, format, metadata, snapshot))
        return True


def _sizes(tensors: list[Any]) -> list[int]:
    """Give the bytes of those that get a snapshot. Subclasses get none."""
    return [each.nbytes for each in tensors if type(each) in (torch.Tensor, torch.nn.Parameter) and not each.is_sparse]


def _check_plain(node: Any, *, keeps_attributes: bool) -> None:
    """Raise TypeError for whatever a file of ours would not give back as the very same kind."""
    kind = type(node)
    if kind in (dict, OrderedDict, list, tuple):
        children = [*node, *node.values()] if isinstance(node, dict) else node
        for child in children:
            _check_plain(child, keeps_attributes=keeps_attributes)
    elif kind is torch.Tensor or (kind is torch.nn.Parameter and not keeps_attributes):
        if node.layout is not torch.strided or (keeps_attributes and (vars(node) or node.requires_grad)):
            raise TypeError("it holds a tensor that is sparse or has attributes")
    elif kind not in (type(None), bool, int, float, str, bytes):
        raise TypeError(f"it holds a {kind.__name__}")
