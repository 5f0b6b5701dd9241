"""Checks of the numbers that public calls take."""

import operator
import re
from contextlib import suppress

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def whole_number(name: str, value: object, *, least: int | None = None, most: int | None = None) -> int:
    number = None
    with suppress(TypeError):
        number = operator.index(value)  # type: ignore[arg-type]
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, not {value!r:.60}")
    if least is not None and number < least:
        raise ValueError(f"{name} is {number}; it must be at least {least}")
    if most is not None and number > most:
        raise ValueError(f"{name} is {number}; it must be at most {most}")
    return number


def byte_count(name: str, value: object, *, least: int = 1) -> int:
    """A whole number, or a size as people type it: 5GB is decimal, and 5GiB or 5G binary."""
    if isinstance(value, str):
        match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *(?:([kmgt])(i?))?(b?)", value.strip().lower())
        if match is None or ("." in match[1] and not match[2]):  # a fraction of a byte is a forgotten unit
            raise ValueError(f"{name} is {value!r:.60}, which is not a size such as 1000000, 5GB or 512MiB")
        base = 1000 if match[4] and not match[3] else 1024
        value = round(float(match[1]) * base ** _UNITS[match[2] or ""])
    return whole_number(name, value, least=least)
