"""Every Python block of the README and the manual is a program that runs."""

import os
import re
import subprocess
import sys
import textwrap

import pytest

from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def blocks():
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        for found in FENCE.finditer(text):
            if found[2] in ("python", "py"):
                line = text.count("\n", 0, found.start()) + 1
                # Blank lines in front make a traceback's line numbers those of the page.
                source = "\n" * line + textwrap.dedent(found[3])
                yield pytest.param(source, id=f"{page.name}:{line}")


@pytest.fixture(scope="module")
def runner():
    with subprocess.Popen(
        [sys.executable, "-P", "-W", "error", ROOT / "tests" / "block_runner.py"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": str(ROOT / "src")},
    ) as process:
        yield process


@pytest.mark.parametrize("source", list(blocks()))
def test_the_block_runs(source, runner, tmp_path):
    program = tmp_path / "block.py"
    program.write_text(source, encoding="utf-8")
    print(program, file=runner.stdin, flush=True)
    assert runner.stdout.readline() == "0\n", program.with_suffix(".log").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text(encoding="utf-8")))
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
