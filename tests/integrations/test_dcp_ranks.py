"""Real ranks, started by torchrun. Most of the checks are in dcp_ranks.py, since a launch takes seconds."""

from pathlib import Path

import pytest

from tests.support import torchrun

pytest.importorskip("torch")

RANK_SCRIPT = Path(__file__).with_name("dcp_ranks.py")


def test_two_ranks_save_and_three_load_with_another_sharding(tmp_path):
    torchrun(2, RANK_SCRIPT, "save", tmp_path)

    def prefixes(folder):
        return sorted(path.name.split("-")[0] for path in (tmp_path / folder).glob("[!.]*"))

    assert prefixes("saved_twice") == ["dcp", "rank00000", "rank00001"]
    assert prefixes("never_committed") == ["rank00000"]
    assert prefixes("unshared0") == []
    torchrun(3, RANK_SCRIPT, "load", tmp_path)
