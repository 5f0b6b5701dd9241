import asynctensor as at
from tests.promises.surface import SNAPSHOT, add_to, lines


def test_the_public_names_and_signatures_are_those_of_the_snapshot():
    """A line may be added, or a signature gain optional arguments. Anything else breaks programs."""
    promised, found = set(SNAPSHOT.read_text().splitlines()), set(lines())
    assert sorted(promised - found) == [], "these were promised"
    assert sorted(found - promised) == [], "these would become promises; see tests/promises/surface.py"


def test_nothing_else_is_on_show():
    assert {name for name in dir(at) if not name.startswith("_")} == set(at.__all__)


def test_renewing_the_snapshot_keeps_a_promise_that_was_broken(tmp_path):
    (snapshot := tmp_path / "surface.txt").write_text("at.gone()\n")
    add_to(snapshot)
    assert set(snapshot.read_text().splitlines()) == {"at.gone()", *lines()}
