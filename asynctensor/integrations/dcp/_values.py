"""The plain values of a Checkpointer's step, as the pickled items that `dcp.load` asks a `Reader` for."""

import io
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.checkpoint._nested_dict import flatten_state_dict

from asynctensor._background import Location
from asynctensor._formats.checkpoint.dcp_metadata import TensorItem
from asynctensor._io.read.boxes import Box, read_boxes
from asynctensor._io.sources.dcp_part import Part
from asynctensor._trees.parts import is_composite
from asynctensor._trees.stateful import replace_leaves
from asynctensor._trees.walk import Branch, unflatten
from asynctensor._types import Skeleton


class StepValues:
    """`paths` is the planner data of DCP's default planner, and `values` has what that takes for no tensor."""

    def __init__(self, part: Part) -> None:
        assert part.view is not None
        self._part = part
        self._stand_ins: list[Any] = []
        for name in part.view.names:
            is_tensor = part.origins.get(name, "torch").startswith("torch")
            self._stand_ins.append(torch.empty(0, device="meta") if is_tensor else object())
        self._names = dict(zip(map(id, self._stand_ins), part.view.names, strict=True))
        flat, self.paths = flatten_state_dict(unflatten(_as_parts(part.view.skeleton), self._stand_ins))
        self.values = {name: value for name, value in flat.items() if not isinstance(value, torch.Tensor)}

    def pickled(self, name: str, folder: Location, *, verify: bool) -> io.BytesIO:
        """Give a value as `torch.save` writes it, with any arrays that it holds. It blocks."""

        def read(_: object, leaf: object) -> object:
            if id(leaf) not in self._names:
                return leaf
            item = self._part.contents.items[self._names[id(leaf)]]
            assert isinstance(item, TensorItem)
            whole = torch.empty(item.shape, dtype=getattr(torch, item.dtype), device="cpu")
            boxes = []
            for corner, sizes, stored in item.chunks:
                index = tuple(slice(start, start + size) for start, size in zip(corner, sizes, strict=True))
                boxes.append(Box(stored, (0,) * len(sizes), sizes, whole[index]))
            read_boxes(folder, boxes, verify=verify)
            return whole if isinstance(leaf, torch.Tensor) else whole.numpy()

        data = io.BytesIO()
        torch.save(replace_leaves(self.values[name], read), data)
        data.seek(0)
        return data


def _as_parts(node: Skeleton) -> Skeleton:
    """With each composite array as a dict, since it cannot be made of stand-ins."""
    if type(node) is not Branch:
        return node
    children = list(map(_as_parts, node.children))
    return Branch("dict", node.keys, children) if is_composite(node) else replace(node, children=children)
