"""What the commands print: errors, progress and tables."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Sequence


class CommandError(Exception):
    """Ends the command with one line and exit code 1."""


def printable(value: object) -> str:
    """Text from a store or a file, made unable to move the cursor or start a line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))


def complain(message: object) -> None:
    # A URL typed in the wrong place would come back with its password.
    line = re.sub(r"(?<=:/)(/?)\S*@", r"\1***@", printable(message))
    print(f"zlink-trio: {line}", file=sys.stderr)


def counted(count: int, noun: str = "object") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more


def table(titles: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [titles, *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


class Progress:
    """A line on stderr each second, for work that takes longer than that."""

    def __init__(self, doing: str, total: int | None = None) -> None:
        self._doing = doing
        self._total = total
        self._done = 0
        self._shown_at = time.monotonic()

    def advance(self, count: int) -> None:
        self._done += count
        if (now := time.monotonic()) >= self._shown_at + 1:
            self._shown_at = now
            of = counted(self._done)
            if self._total is not None:
                of = f"{self._done:,} of {counted(self._total)}"
            print(f"{self._doing}: {of}", file=sys.stderr)
