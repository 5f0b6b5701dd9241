import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
def test_mutated_files_give_a_value_or_a_format_error():
    command = [sys.executable, "-m", "tests.stress.fuzz", "--inputs", "6000", "--seed", "1"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert re.search(r"^total .*\d+ FormatError.*\d+ value", result.stdout, re.MULTILINE)
