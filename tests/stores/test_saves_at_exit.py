"""A save that starts as the program ends, on each Python that is at hand: they differ in when threads may start."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import asynctensor as at
from tests.support import ROOT, run_python

PROGRAM = """
import atexit, json, sys
case, options, *roots = sys.argv[1:]

def save():
    import numpy as np, asynctensor as at
    at.configure(chunk_bytes=1 << 16)
    state = {"w": np.arange(2_500_000)}  # several parts of an upload
    for root in roots:
        given = json.loads(options) if "://" in root else None
        at.save(state, f"{root}/last.safetensors", storage_options=given)
        at.Checkpointer(f"{root}/steps", storage_options=given).save(1, state)

if case == "registered after the import":
    import asynctensor
if case == "the last statement":
    save()
else:
    atexit.register(save)
if case == "registered before the import":
    import asynctensor
"""
CASES = ["the last statement", "registered after the import", "registered before the import", "imported by the handler"]


def find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for candidate in filter(None, [shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python")]):
        if subprocess.run([candidate, "-V"], capture_output=True).returncode == 0:  # a shim may lead nowhere
            return candidate
    pytest.skip(f"python{version} is neither on the PATH nor in pyenv")


@pytest.fixture(scope="module", params=["3.11", "3.12", "3.13", "3.14"])
def python(request):
    """A command and its search path. Another version gets the few packages that it needs, kept in pytest's cache."""
    if request.param == "{}.{}".format(*sys.version_info):
        return sys.executable, str(ROOT)
    found, packages = find_python(request.param), request.config.cache.mkdir(f"python{request.param}")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed, installed = [*project["dependencies"], *project["optional-dependencies"]["remote"]], packages / "installed"
    if not installed.exists() or installed.read_text() != str(needed):
        pip = [sys.executable, "-m", "pip", "--python", found, "install", "--upgrade", "--no-compile"]
        done = subprocess.run([*pip, "--only-binary", ":all:", "--target", packages, *needed], capture_output=True)
        if done.returncode:
            pytest.skip(f"pip could not prepare python{request.param}: {done.stderr[-300:]}")
        installed.write_text(str(needed))
    return found, os.pathsep.join(map(str, [ROOT, packages]))


@pytest.mark.parametrize("case", CASES)
def test_a_save_that_starts_as_the_program_ends_is_stored(python, case, s3, folder, tmp_path):
    command = [python[0], "-c", PROGRAM, case, json.dumps(s3.options), str(tmp_path), folder]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=100, env=os.environ | {"PYTHONPATH": python[1]}
    )
    assert (done.returncode, done.stderr) == (0, "")
    for root, options in ((tmp_path, None), (folder, s3.options)):
        loaded = at.load(f"{root}/last.safetensors", storage_options=options).result()
        step, restored = at.Checkpointer(f"{root}/steps", storage_options=options).restore().result()
        assert step == 1
        assert np.array_equal(loaded["w"], np.arange(2_500_000))
        assert np.array_equal(restored["w"], loaded["w"])


def test_a_program_that_ends_without_closing_frees_its_bucket(s3, folder):
    code = "import json, sys, asynctensor as at\n"
    code += "(kept := at.Checkpointer(sys.argv[1], storage_options=json.loads(sys.argv[2]))).save(1, {})"
    done = run_python(code, folder, json.dumps(s3.options), cwd=ROOT)
    assert (done.returncode, done.stderr) == (0, "")
    assert s3.get(f"{folder}/.checkpointer.lock").startswith(b"free")
    assert at.Checkpointer(folder, storage_options=s3.options).steps() == [1]
