"""Real ranks, started by torchrun. Most of the checks are in dcp_ranks.py, since a launch takes seconds."""

from pathlib import Path

import pytest

from tests.support import run_python, torchrun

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


def test_a_program_that_ends_with_a_save_pending_frees_the_group_first(tmp_path):
    code = """
    import sys, weakref, torch.distributed as dist
    from asynctensor._runtime.job import before_python_ends
    from asynctensor.integrations.dcp import Checkpointer

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    checkpointer = Checkpointer(sys.argv[1])
    group = weakref.ref(checkpointer._open_ranks.group)
    checkpointer.save(1, {"epoch": 3})
    before_python_ends.append(lambda: print(group(), checkpointer.steps()))
    """
    done = run_python(code, tmp_path)
    assert (done.returncode, done.stdout) == (0, "None [1]\n"), done.stderr
