"""Runs the suites and prints one table, with the largest gap to its goal first."""

from __future__ import annotations

import argparse
import compileall
import importlib
import json
import math
import os
import pkgutil
import platform
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs

from benchmarks.harness import ROOT, Row, Run, Sample, measure_row

GOAL = 2.0  # Times the peer, where a row states no floor.


@attrs.frozen
class Result:
    row: str
    unit: str
    ours: Sample
    peer: str | None = None
    theirs: Sample | None = None
    ratio: float | None = None
    floor: float | None = None

    @property
    def headroom(self) -> float:
        return math.inf if self.ratio is None else self.ratio / (self.floor or GOAL)

    @property
    def below_floor(self) -> bool:
        return self.floor is not None and self.headroom < 1


def suites() -> list[str]:
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    return [m.name for m in modules if "_" not in m.name and m.name != "harness"]


def select(wanted: Sequence[str]) -> Iterator[tuple[str, Row]]:
    for choice in wanted or suites():
        suite, _, part = choice.partition("/")
        if suite not in suites():
            sys.exit(f"no suite {suite!r}; there are: {', '.join(suites())}")
        rows = [r for r in importlib.import_module(f"benchmarks.{suite}").ROWS if part in r.name]
        if not rows:
            sys.exit(f"no row of {suite} has {part!r} in its name; see --list")
        yield from ((f"{suite}/{row.name}", row) for row in rows)


def results_of(name: str, row: Row, run: Run) -> list[Result]:
    ours, *others = measure_row(row, run)
    return [
        Result(
            name, row.unit, ours, peer.name, theirs, ours.throughput / theirs.throughput, peer.floor
        )
        for peer, theirs in zip(row.peers, others, strict=True)
    ] or [Result(name, row.unit, ours)]


def figure(value: float | None, scale: float = 1) -> str:
    if value is None:
        return "-"
    return f"{value * scale:,.0f}" if value * scale >= 100 else f"{value * scale:.3g}"


def _cells(sample: Sample | None) -> list[str]:
    if sample is None:
        return ["-"] * 4
    latencies = [figure(sample.p50, 1e3), figure(sample.p99, 1e3)]
    return [figure(sample.throughput), *latencies, figure(sample.memory, 2**-20)]


def table(results: Sequence[Result]) -> str:
    figures = ["p50 ms", "p99 ms", "MiB"]
    lines = [["Work", "Unit", "Ours", *figures, "Peer", "Theirs", *figures, "Ratio", "Floor"]]
    lines += [
        [
            *(r.row, r.unit, *_cells(r.ours), r.peer or "-", *_cells(r.theirs)),
            *(figure(r.ratio), figure(r.floor) + " MISSED" * r.below_floor),
        ]
        for r in sorted(results, key=lambda result: result.headroom)
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def main() -> int:
    cli = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    cli.add_argument("rows", nargs="*", metavar="SUITE[/PART OF A ROW'S NAME]")
    cli.add_argument("--list", action="store_true", help="name the rows and run nothing")
    cli.add_argument("--quick", action="store_true", help="one run of 1 s instead of three of 3 s")
    cli.add_argument(
        "--seconds", type=float, default=3, help="the length of each of the three runs"
    )
    cli.add_argument("--no-peers", action="store_true", help="measure only zlink-trio")
    cli.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    args = cli.parse_args()
    rows = dict(select(args.rows))
    if args.list:
        print(*rows, sep="\n")
        return 0
    compileall.compile_dir(ROOT / "src", quiet=1)  # As pip has done for the peers.
    run = Run(seconds=1, repeats=1, quick=True) if args.quick else Run(args.seconds)
    results: list[Result] = []
    broken = []
    for name, row in rows.items():
        print(f"measuring {name}", file=sys.stderr)
        try:
            results += results_of(name, attrs.evolve(row, peers=()) if args.no_peers else row, run)
        except Exception:
            traceback.print_exc()
            broken.append(name)
    machine = f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"
    print(f"{table(results)}\n\n{machine}; medians of {run.repeats} x {run.seconds:g} s")
    if args.json:
        report = {"machine": machine, "run": run, "results": results, "broken": broken}
        args.json.write_text(json.dumps(report, default=attrs.asdict, indent=2) + "\n")
    if broken:
        print(f"could not be measured: {', '.join(broken)}", file=sys.stderr)
    return int(bool(broken) or any(result.below_floor for result in results))


if __name__ == "__main__":
    sys.exit(main())
