"""Every Python snippet in the manual runs, top to bottom within its page, and every link leads somewhere."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT, run_python

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
RUN_ELSEWHERE = {"README.md", "remote.md"}  # tests/stores runs remote.md against a server

RUNNER = """
import ast, asyncio, inspect, re, sys, types
page = open(sys.argv[1]).read()
module = sys.modules["page"] = types.ModuleType("page")

async def main():
    for snippet in re.finditer(r"^```python\\n(.*?)^```", page, re.M | re.S):
        source = "\\n" * page.count("\\n", 0, snippet.start(1)) + snippet[1]
        result = eval(compile(source, sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), vars(module))
        if inspect.iscoroutine(result):
            await result

asyncio.run(main())
"""


@pytest.mark.parametrize(
    "page",
    [each for each in PAGES if "```python" in each.read_text() and each.name not in RUN_ELSEWHERE],
    ids=lambda page: page.name,
)
def test_snippets(page, tmp_path):
    done = run_python(RUNNER, page, cwd=tmp_path, timeout=280)
    assert done.returncode == 0, done.stderr


def test_each_script_of_the_readme_runs_when_pasted(tmp_path):
    scripts = re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)
    assert len(scripts) == 3
    for script in scripts:
        done = run_python(script, cwd=tmp_path, timeout=280)
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.S)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
            anchor
        )


def example(name, *arguments, cwd, **options):
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / name, *arguments], cwd=cwd, capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_quickstart_with_a_given_model(tmp_path):
    output = example("quickstart.py", "--model", ROOT / "tests/data/golden/torch/nested.pt", cwd=tmp_path)
    assert "Every byte of 4 tensors is equal" in output


def test_quickstart_offline(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    output = example("quickstart.py", cwd=tmp_path)
    assert ("generated weights" in output, output.count("GB/s"), "is equal" in output) == (True, 4, True)


def test_dump_embeddings(tmp_path):
    assert "reads back equal" in example("dump_embeddings.py", "--batches", "20", cwd=tmp_path)
