import asynctensor as at
from tests.promises.surface import SNAPSHOT, lines


def test_the_public_names_and_signatures_are_those_of_the_snapshot():
    """So that every change to them shows in review."""
    before, found = set(SNAPSHOT.read_text().splitlines()), set(lines())
    assert sorted(before ^ found) == [], "if these changes are meant, run `python -m tests.promises.surface`"


def test_nothing_else_is_on_show():
    assert {name for name in dir(at) if not name.startswith("_")} == set(at.__all__)
