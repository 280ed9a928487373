"""The pages of the manual, and the fenced blocks in them."""

import re
import textwrap

from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"
_FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def fenced_blocks(page):
    """The language, the line number of the opening fence and the text of each block."""
    text = page.read_text(encoding="utf-8")
    for found in _FENCE.finditer(text):
        yield found[2], text.count("\n", 0, found.start()) + 1, textwrap.dedent(found[3])


def prose(page):
    return _FENCE.sub("", page.read_text(encoding="utf-8"))
