"""The note in a step of many ranks. Its name gives the step's place among the commits, and it holds the metrics."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import xxhash

from asynctensor._errors import FormatError
from asynctensor._formats.checkpoint.sealed_json import Parser
from asynctensor._formats.limits import parse_json
from asynctensor._formats.seal import Seal

FORMAT = "asynctensor.dcp-note"
VERSION = 1
MAX_BYTES = 1 << 24

_SEAL = Seal("digest", xxhash.xxh3_64)
_NAME = re.compile(r"save-([0-9]{8,})-([0-9a-zA-Z-]+)\.json")
_START_OF_NAME = re.compile(r"save-[0-9]{8,}-[0-9a-zA-Z.-]+")


class Note(NamedTuple):
    serial: int
    save_id: str
    name: str


def name_for(serial: int, save_id: str) -> str:
    return f"save-{serial:08d}-{save_id}.json"


def notes_among(names: Iterable[str]) -> list[Note]:
    matches = filter(None, map(_NAME.fullmatch, names))
    return [Note(int(found[1]), found[2], found[0]) for found in matches]


def may_start_a_name(stem: str) -> bool:
    return _START_OF_NAME.fullmatch(stem) is not None


def encode(metrics: Mapping[str, float]) -> bytes:
    as_text = {name: repr(value) for name, value in metrics.items()}
    fields = {"format": FORMAT, "version": VERSION, _SEAL.key: _SEAL.blank, "metrics": as_text}
    return _SEAL.fill(json.dumps(fields, separators=(",", ":")).encode())


def decode(data: bytes, what: str) -> dict[str, float]:
    """Give the metrics."""
    parser = Parser(what)
    fields = parse_json(data, what, too_deep="is nested too deeply", invalid="is damaged: it is not JSON ({!s:.100})")
    is_unsealed = type(fields) is dict and list(fields) == ["metrics"]  # as release 0.1 wrote them
    if not is_unsealed:
        fields = parser.document(data, FORMAT, VERSION, _SEAL)
    as_text = parser.typed(fields.get("metrics"), dict, "metrics")
    try:
        return {name: float(parser.typed(text, str, "metrics")) for name, text in as_text.items()}
    except ValueError:
        raise FormatError(f"{what} is damaged: one of its metrics is not a number") from None
