"""`python -m tests.gpu` must start on a machine that has only the packages that the contributors' guide names."""

import os
import re
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.gpu import REQUIRED
from tests.support import ROOT


def with_dependencies(modules):
    by_module, found = metadata.packages_distributions(), {}
    unseen = [name for module in modules for name in by_module[module]]
    while unseen:
        distribution = metadata.distribution(unseen.pop())
        if found.setdefault(distribution.name, distribution) is distribution:
            needs = map(Requirement, distribution.requires or ())
            unseen += [each.name for each in needs if each.marker is None or each.marker.evaluate({"extra": ""})]
    return found.values()


def test_the_guide_names_what_the_command_requires():
    guide = " ".join((ROOT / "docs" / "internals" / "contributing.md").read_text().lower().split())
    named = re.search(r"it needs ([\w, ]+), and names any that is missing", guide)[1]
    assert sorted(re.split(", | and ", named)) == sorted(REQUIRED)


@pytest.mark.parametrize("also", [(), ("torch",)], ids=["alone", "with PyTorch"])
def test_the_gpu_tests_are_collected_with_those_packages(also, tmp_path):
    packages = Path(sysconfig.get_path("purelib"))
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    bare = tmp_path / packages.relative_to(sys.prefix)
    names = {file.parts[0] for each in with_dependencies([*REQUIRED, *also]) for file in each.files}
    for name in (names - {"..", "__pycache__"}) | {each.name for each in packages.glob("*standin*")}:
        (bare / name).symlink_to(packages / name)
    command = [tmp_path / "bin" / "python", "-m", "tests.gpu", "--jobs", "1", "--collect-only", "-q"]
    ran = subprocess.run(command, cwd=ROOT, env=os.environ, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout[-5000:] + ran.stderr
    assert "tests/devices/test_call_order.py" in ran.stdout
