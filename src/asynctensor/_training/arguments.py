"""Checks of the numbers that `Checkpointer` and `prefetch` take."""

import operator
from contextlib import suppress
from typing import Any

_LARGEST_NUMBER = 2**63 - 1


def whole_number(name: str, value: Any, *, least: int) -> int:
    number = None
    with suppress(TypeError):
        number = operator.index(value)
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, not {value!r:.60}")
    if not least <= number <= _LARGEST_NUMBER:
        raise ValueError(f"{name} is {number}; it must be from {least} to 2**63 - 1")
    return number
