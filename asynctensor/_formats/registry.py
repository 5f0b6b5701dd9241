"""The table of file formats. docs/internals/extending.md shows how to add one."""

from importlib import import_module
from types import ModuleType
from typing import NamedTuple


class Format(NamedTuple):
    """`module` has `read_table` and, if the format has a `name`, `encode_headers`.

    safetensors and torch.save's format are written in other ways, since they hold the tree and checksums of the data.
    """

    title: str  # in messages
    module: str  # inside this package
    signature: bytes  # a regular expression for the start of a file, in which "." is any byte
    name: str | None = None  # what `format=` calls it; None if it is only read
    suffixes: tuple[str, ...] = ()  # in lower case; a save to such a name chooses this format

    def load(self) -> ModuleType:
        """Modules are imported on first use, since most programs only ever meet one format."""
        return import_module(f"asynctensor._formats.{self.module}")


# It has no magic: this is a length under 4 GiB, then "{" or only white space as far as the bytes go.
SAFETENSORS = Format("safetensors", "safetensors.reader", rb".{4}\0{4}(?=.)[ \t\r\n]*(\{|\Z)", "safetensors")

# The first signature that matches wins. safetensors leads, since its length can start with any other's magic.
FORMATS = [
    SAFETENSORS,
    Format(".npy", "npy", rb"\x93NUMPY", "npy", (".npy",)),
    Format("torch.save", "torch.zipped", rb"PK(\x03\x04|\x05\x06)", "torch", (".pt", ".pth", ".ckpt")),
    # A pickle, perhaps in a frame, of PyTorch's magic number.
    Format("torch.save", "torch.legacy", rb"\x80[\x02-\x05](.{9})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"),
    Format("torch.save", "torch.legacy", rb"[IL]119547037146038801333356L?\n"),  # in protocols 0 and 1
    Format(".npz", "torch.zipped", rb"PK\x03\x04"),  # only its entries tell it from the archives of torch.save
    # Protocols 0 and 1 have no magic, so these are the ways in which a container or an array starts.
    Format(
        "pickle", "paddle.pickled", rb"\x80[\x02-\x05]|\([dl]p[01]\n|[}\]]q[\0\1]|c(collections|numpy)[\w.]*\n\w+\n"
    ),
    # Version 0, in a file that is neither blank nor a damaged safetensors file.
    Format("Paddle", "paddle.record_file", rb'(?!\0{20}|.{8}\{")\0{4}', "paddle", (".pdiparams", ".pdtensor")),
]


def writable_formats() -> dict[str, Format]:
    return {each.name: each for each in FORMATS if each.name}


def format_titles() -> str:
    """As in "safetensors, .npy or Paddle"."""
    *titles, last = dict.fromkeys(each.title for each in FORMATS)
    return f"{', '.join(titles)} or {last}"
