import subprocess
import sys

from tests.support import ROOT


def test_the_replica_stays_equal():
    command = [sys.executable, ROOT / "examples" / "embeddings.py", "--steps", "20"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("the replica is equal") == 5
