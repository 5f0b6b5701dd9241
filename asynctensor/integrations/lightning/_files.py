"""Write and read one Lightning checkpoint, which is one safetensors file. Both block."""

import json
from typing import Any

import torch

import asynctensor
from asynctensor import FormatError, NewerFormat
from asynctensor._background import Location, read_again_if_replaced, save_file, writing_in_shared_folder
from asynctensor._trees.walk import flatten, unflatten
from asynctensor.integrations.lightning._values import decode

VERSION_KEY = "asynctensor_lightning"
VERSION = "1"
_ORDERS_KEY = "asynctensor_lightning_dim_orders"  # in the files of release 0.1, whose headers have no dim orders


def write(file: Location, encoded: Any) -> None:
    with writing_in_shared_folder(file):
        save_file(encoded, file, "safetensors", {VERSION_KEY: VERSION})


def load(file: Location) -> Any:
    """The arrays are on the host."""
    return read_again_if_replaced(lambda: _load(file))


def _load(file: Location) -> Any:
    with asynctensor.open(file) as opened:
        metadata = opened.metadata
    version = metadata.get(VERSION_KEY)
    if version is None:  # another program's file, such as one of `torch.save`
        return asynctensor.load(file, framework="torch").result()
    if version != VERSION:
        raise NewerFormat(
            f"{file.name} is a Lightning checkpoint of format version {version:.20}, and this release of "
            f"asynctensor reads version {VERSION}; upgrade asynctensor"
        )
    tree = asynctensor.load(file, framework="saved").result()
    if _ORDERS_KEY in metadata:
        tree = _in_dim_orders(tree, metadata[_ORDERS_KEY], file.name)
    return decode(tree, file.name)


def _in_dim_orders(tree: Any, orders_as_json: str, what: str) -> Any:
    skeleton, names, tensors = flatten(tree, torch.is_tensor)
    try:
        orders = json.loads(orders_as_json)
        for row, (name, tensor) in enumerate(zip(names, tensors, strict=True)):
            if name in orders:
                tensors[row] = torch.empty_permuted(tensor.shape, orders[name], dtype=tensor.dtype).copy_(tensor)
    except (ValueError, TypeError, RuntimeError) as error:
        raise FormatError(f"{_ORDERS_KEY} in {what} is damaged: {error!s:.200}") from None
    return unflatten(skeleton, tensors)
