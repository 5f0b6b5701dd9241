"""The page for maintainers, followed to the letter on a copy of the package."""

import os
import re
import shutil

from tests.support import ROOT, run_python

COMMAND_LINE = """
from asynctensor._cli import main
assert main(["convert", "mem://models/sharded", "mem://models/converted", "--format", "toy"]) == 0
assert main(["inspect", "mem://models/converted"]) == 0
"""


def test_a_format_a_store_a_backend_and_a_saver_each_take_one_file(tmp_path):
    shutil.copytree(ROOT / "asynctensor", tmp_path / "asynctensor")
    page = (ROOT / "docs/internals/extending.md").read_text()
    uses, new_files, new_lines = [], 0, 0
    for name, code in re.findall(r"^```(?:python|py|text)\n(?:# (asynctensor/\S+)\n)?(.*?)^```", page, re.M | re.S):
        path = tmp_path / name
        if code.startswith("# tests/"):  # tests/writers/test_documented_saver.py runs it
            continue
        if not name:
            uses.append(code)
        elif path.exists():
            path.write_text(path.read_text().replace("\n]\n", f"\n    {code}]\n", 1))
            new_lines += code.count("\n")
        else:
            path.write_text(code)
            new_files += 1
    assert (new_files, new_lines) == (4, 3)

    done = run_python("".join(uses) + COMMAND_LINE, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    assert "mem://models/converted: toy, 2 tensors" in done.stdout
