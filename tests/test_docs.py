"""Every Python block of the README and the manual is a program that runs."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.pages import PAGES, TUTORIAL, fenced_blocks, prose
from tests.support.processes import ROOT


def blocks():
    for page in PAGES:
        for language, line, text in fenced_blocks(page):
            if language in ("python", "py") and page != TUTORIAL:  # That has a test of its own.
                # Blank lines in front make a traceback's line numbers those of the page.
                yield pytest.param("\n" * line + text, id=f"{page.name}:{line}")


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


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def leads_somewhere(link):
        file, _, anchor = link.partition("#")
        target = page.parent / (file or page.name)
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!\w+:)([^)\s]+)", re.sub(r"`[^`\n]*`", "", prose(page)))
    assert [link for link in links if not leads_somewhere(link)] == []
