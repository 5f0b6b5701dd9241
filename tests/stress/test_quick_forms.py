"""The kills and the soak, briefly. `make stress` runs their long forms."""

import subprocess
import sys

from tests.support import ROOT


def run(module, *arguments):
    command = [sys.executable, "-m", f"tests.stress.{module}", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_killed_writer_leaves_the_old_or_the_new_state():
    assert run("kills", "--kills", "48").startswith("48 kills")


def test_soak():
    assert "completed" in run("soak", "--seconds", "10")
