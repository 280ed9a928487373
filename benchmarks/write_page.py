"""Puts the results of ``python -m benchmarks --json FILE`` into ``docs/performance.md``.

    python -m benchmarks.write_page FILE [FILE ...]

Each suite's table goes between its two markers. A row in a later file replaces an earlier one.
"""

from __future__ import annotations

import json
import math
import re
import sys
from html import escape
from pathlib import Path

from benchmarks.__main__ import Result, figure
from benchmarks.harness import ROOT, Sample

PAGE = ROOT / "docs/performance.md"
CHART = ROOT / "docs/images/performance.svg"
CHARTED_SUITES = ("http", "mesh", "streams", "connector", "codecs", "hosting")
OTHER_PRODUCTS = (
    "Sanic",
    "FastAPI",
    "grpc",
    "Colyseus",
    "websockets",
    "python-socketio",
    "msgspec",
)


def read(files: list[str]) -> list[Result]:
    results = {}
    for file in files:
        for fields in json.loads(Path(file).read_text())["results"]:
            theirs = fields["theirs"] and Sample(**fields["theirs"])
            result = Result(**fields | {"ours": Sample(**fields["ours"]), "theirs": theirs})
            results[result.row, result.peer] = result
    return list(results.values())


def _latency(sample: Sample | None) -> str:
    if sample is None or sample.p50 is None:
        return ""
    return f"{figure(sample.p50, 1e3)} / {figure(sample.p99, 1e3)}"


def _memory(sample: Sample | None) -> str:
    return "" if sample is None or sample.memory is None else figure(sample.memory, 2**-20)


def table(results: list[Result]) -> str:
    sides = ["p50 / p99 ms", "MiB"]
    lines = [["Work", "Ours", *sides, "Against", "Theirs", *sides, "Ratio", "Floor"], ["---"] * 10]
    for r in sorted(results, key=lambda result: result.ratio or math.inf):
        ratio = "" if r.ratio is None else f"{figure(r.ratio)}x"
        lines.append(
            [
                r.row.partition("/")[2],
                f"{figure(r.ours.throughput)} {f'({r.unit})' if r.unit[0] == '1' else r.unit}",
                *(_latency(r.ours), _memory(r.ours), r.peer or ""),
                figure(r.theirs.throughput) if r.theirs else "",
                *(_latency(r.theirs), _memory(r.theirs)),
                f"**{ratio}**" if r.ratio and r.ratio < 1 else ratio,
                "" if r.floor is None else f"{figure(r.floor)}x" + ", **missed**" * r.below_floor,
            ]
        )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(results: list[Result]) -> str:
    """Bars from 1x on a log scale, one for each row's fastest peer."""
    closest: dict[str, tuple[float, str]] = {}
    for r in results:
        if r.ratio and r.peer and r.peer.startswith(OTHER_PRODUCTS):
            closest[r.row] = min(closest.get(r.row, (math.inf, "")), (r.ratio, r.peer))
    bars = sorted(
        (CHARTED_SUITES.index(suite), -ratio, f"{row} ({peer})")
        for row, (ratio, peer) in closest.items()
        if (suite := row.partition("/")[0]) in CHARTED_SUITES
    )
    height = 44 + 17 * len(bars)

    def x(ratio: float) -> float:
        return round(520 + 62 * math.log2(ratio), 1)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 940 {height}" '
        'font-family="sans-serif" font-size="11" fill="#222">',
        f'<rect width="940" height="{height}" fill="#fff"/>',
    ]
    for mark in (0.25, 0.5, 1, 2, 4, 8, 16, 32):
        shade = "#222" if mark == 1 else "#ddd"
        parts.append(f'<path d="M{x(mark)} 26V{height - 8}" stroke="{shade}"/>')
        parts.append(f'<text x="{x(mark)}" y="19" text-anchor="middle">{mark}x</text>')
    for index, (_, negated, name) in enumerate(bars):
        ratio, top = -negated, 32 + 17 * index
        left, right = sorted((x(1), x(ratio)))
        colour = "#2a7ab0" if ratio >= 1 else "#d1495b"
        parts += [
            f'<text x="370" y="{top + 10}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{left}" y="{top}" width="{right - left:.1f}" height="12" fill="{colour}"/>',
            f'<text x="{right + 4:.1f}" y="{top + 10}">{figure(ratio)}x</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    results = read(sys.argv[1:])

    def fill(marked: re.Match[str]) -> str:
        suite = marked[1]
        rows = [result for result in results if result.row.startswith(f"{suite}/")]
        return f"<!-- {suite} -->\n{table(rows)}\n<!-- end -->" if rows else marked[0]

    PAGE.write_text(re.sub(r"<!-- (\w+) -->.*?<!-- end -->", fill, PAGE.read_text(), flags=re.S))
    CHART.write_text(chart(results))


if __name__ == "__main__":
    main()
