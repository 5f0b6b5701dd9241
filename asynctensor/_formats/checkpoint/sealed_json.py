"""Read the JSON files that commit checkpoints, which name their format and version and hold their own digest."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from asynctensor._errors import FormatError
from asynctensor._formats.limits import parse_json
from asynctensor._formats.seal import Seal, check_version

T = TypeVar("T")


def encode_metrics(metrics: Mapping[str, float]) -> dict[str, float | str]:
    """JSON has no numbers that are not finite, so those are strings."""
    return {name: value if math.isfinite(value) else repr(value) for name, value in metrics.items()}


class Parser:
    """`what` names the file in errors."""

    def __init__(self, what: str) -> None:
        self.what = what

    def document(self, data: bytes, format: str, version: int, seal: Seal, older: Sequence[int] = ()) -> dict[str, Any]:
        """`older` are the versions before `version` that are read as well."""
        invalid = "is damaged or cut short: it is not valid JSON ({!s:.100})"
        fields = parse_json(data, self.what, too_deep="is nested too deeply to belong to a checkpoint", invalid=invalid)
        if type(fields) is not dict or fields.get("format") != format:
            raise FormatError(f"{self.what} is damaged, or is another kind of file: its format is not {format!r}")
        if fields.get("version") in older:
            version = int(fields["version"])
        check_version(self.what, fields.get("version"), version, is_intact=seal.matches(data, fields.get(seal.key)))
        return fields

    def typed(self, value: object, kind: type[T], role: str) -> T:
        if type(value) is not kind:
            raise self.malformed(role)
        return value

    def metrics(self, fields: object) -> dict[str, float]:
        found = self.typed(fields, dict, "metrics")
        if not all(type(value) is float or value in ("nan", "inf", "-inf") for value in found.values()):
            raise self.malformed("metrics")
        return {name: float(value) for name, value in found.items()}

    def malformed(self, role: str) -> FormatError:
        return FormatError(f"{self.what} has a malformed entry for {role}")
