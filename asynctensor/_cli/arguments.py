"""The commands' arguments and help."""

import argparse
from collections.abc import Sequence
from os.path import expanduser

from asynctensor._devices.place import Place
from asynctensor._formats.registry import format_titles, writable_formats
from asynctensor._interop.results import cast_dtype
from asynctensor._runtime.arguments import byte_count

_FILE = f"a {format_titles()} file, a shard index, a model folder or a checkpoint; a path or a URL"
_FILE_OR_ROOT = f"{_FILE}. A root stands for its latest step, or for its newest version with a full copy"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    top = parser()
    arguments = top.parse_args(argv)
    if arguments.command == "convert" and arguments.shard_size and arguments.format not in (None, "safetensors"):
        top.error(f"--shard-size writes safetensors, so it cannot go with --format {arguments.format}")
    return arguments


def parser() -> argparse.ArgumentParser:
    from asynctensor import __version__

    top = argparse.ArgumentParser(
        prog="asynctensor",
        description="Look into, check, convert and compare tensor files, without the framework that wrote them.",
        epilog="Exit status: 0 is fine, 1 a finding or a bad file, 2 wrong usage.",
    )
    top.add_argument("--version", action="version", version=f"asynctensor {__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, details: str = "", *, bar: bool = False) -> argparse.ArgumentParser:
        each = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}. {details}")
        each.add_argument("--json", action="store_true", help="print the result as JSON")
        if bar:
            note = "show a progress bar on stderr (default: if that is a terminal)"
            each.add_argument("--progress", action=argparse.BooleanOptionalAction, help=note)
        return each

    inspect = command("inspect", "list a file's tensors, with totals by dtype", "Only headers are read.")
    inspect.add_argument("file", metavar="FILE", help=_FILE_OR_ROOT)

    details = "Checksums cover blocks of 4 MiB, so every tensor with bytes in a bad block is named."
    verify = command("verify", "check a file against its checksums", details, bar=True)
    verify.add_argument("file", metavar="FILE", help=_FILE_OR_ROOT)

    details = "They are in the order of their commits. The exit status is 1 if any is damaged."
    steps = command("steps", "list a run's steps or published versions, with size, health and metrics", details)
    steps.add_argument("root", metavar="ROOT", help="the root of a Checkpointer or a Publisher; a path or a URL")
    steps.add_argument("--verify", action="store_true", help="also read all data, and check them against checksums")

    details = "Its data are verified on the way, and it is committed in one step. Nothing else is removed."
    copy = command("copy", "copy a step to another root", details)
    copy.add_argument("step", metavar="STEP", help="a step's folder, or a root for its latest step; a path or a URL")
    copy.add_argument("root", metavar="ROOT", help="the root to copy it to")

    details = "It streams, so a file may be larger than memory. DEST is replaced in one step, or not at all."
    convert = command("convert", "write a file in another format, dtype or sharding", details, bar=True)
    convert.add_argument("src", metavar="SRC", help=_FILE)
    convert.add_argument("dest", metavar="DEST", help="the new file; with --shard-size, a folder")
    formats = writable_formats()
    suffixes = ", ".join(each.suffixes[0] for each in formats.values() if each.suffixes)
    note = f"default: by DEST's suffix ({suffixes}), else safetensors"
    convert.add_argument("--format", choices=list(formats), help=note)
    convert.add_argument("--dtype", type=_float_dtype, help="cast floating-point tensors, as in --dtype bfloat16")
    note = "keep only these names or glob patterns, as a flat dict"
    convert.add_argument("--keys", nargs="+", action="extend", metavar="KEY", help=note)
    note = "keep only the tensors under this name, and take it off theirs, as in --strip-prefix model"
    convert.add_argument("--strip-prefix", metavar="PREFIX", help=note)
    convert.add_argument(
        "--shard-size", type=parse_size, metavar="SIZE", help="write shards of this size, as in 5GB or 512MiB"
    )

    details = "Tensors that differ in dtype are compared by value too. The exit status is 1 if anything differs."
    diff = command("diff", "compare two files' names, shapes, dtypes and values", details)
    diff.add_argument("a", metavar="A", help=_FILE)
    diff.add_argument("b", metavar="B", help="the file to compare it with")

    bench = command("bench", "measure this machine's disk and link, and what asynctensor reaches of each")
    note = "a folder on the disk to measure (default: the current one); the files made there are removed"
    bench.add_argument("path", metavar="PATH", nargs="?", default=".", type=expanduser, help=note)
    bench.add_argument(
        "--place", type=_place, help="where the tensors live (default: cuda:0 if there is one, else cpu)"
    )
    bench.add_argument(
        "--size", type=parse_size, help="the bytes to move (default: up to 1GiB, to end within a minute)"
    )
    bench.add_argument(
        "--plot", metavar="FILE", type=expanduser, help="draw the results; needs the extra asynctensor[plot]"
    )

    doctor = command("doctor", "show the devices, packages, settings and fast paths found here")
    doctor.add_argument(
        "path", metavar="PATH", nargs="?", default=".", type=expanduser, help="a folder whose filesystem to try"
    )
    return top


def parse_size(text: str) -> int:
    try:
        return byte_count("it", text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _float_dtype(text: str) -> str:
    try:
        return str(cast_dtype(text))
    except (TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _place(text: str) -> Place:
    try:
        return Place(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
