"""What every suite is made of.

A suite is a module ``benchmarks/<area>.py``, with no underscore in its name, that defines ``ROWS``.
Servers and load generators live in ``<area>_*.py`` and are started with ``python -m``, because a
script run from this folder would take ``http.py`` for the standard library's.

    def post(server_module: str, run: Run) -> Sample:
        port = free_port()
        with server(python("-m", server_module, port), port=port) as process:
            return wrk(f"http://127.0.0.1:{port}/", run, process, connections=64)

    ROWS = [Row("post", partial(post, OURS), [Peer("Sanic", partial(post, SANIC), floor=1.0)])]
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, TypeAlias

import attrs

ROOT = Path(__file__).parents[1]
SERVER_CORE = min(os.sched_getaffinity(0))
LOAD_CORE = max(os.sched_getaffinity(0))

Command: TypeAlias = Sequence[object]


@attrs.frozen
class Run:
    """How long one measurement lasts, and how often it is repeated."""

    seconds: float = 3.0
    repeats: int = 3
    quick: bool = False


@attrs.frozen
class Sample:
    """One measurement. More ``throughput`` is better; latencies are seconds, memory is bytes."""

    throughput: float
    p50: float | None = None
    p99: float | None = None
    memory: float | None = None

    @classmethod
    def of(cls, throughput: float, latencies: Sequence[float], memory: float | None) -> Sample:
        cuts = statistics.quantiles(latencies, n=100, method="inclusive")
        return cls(throughput, cuts[49], cuts[98], memory)


Measure: TypeAlias = Callable[[Run], Sample]


@attrs.frozen
class Peer:
    """Another product doing the same work. Ours must reach ``floor`` times its throughput."""

    name: str
    measure: Measure
    floor: float | None = None


@attrs.frozen
class Row:
    name: str
    measure: Measure
    peers: Sequence[Peer] = ()
    unit: str = "req/s"


def measure_row(row: Row, run: Run) -> list[Sample]:
    """The medians of ours and of each peer. They take turns, so that drift hits all alike."""
    measures = [row.measure, *(peer.measure for peer in row.peers)]
    rounds = [[measure(run) for measure in measures] for _ in range(run.repeats)]
    return [_median(samples) for samples in zip(*rounds, strict=True)]


def _median(samples: Sequence[Sample]) -> Sample:
    columns = zip(*map(attrs.astuple, samples), strict=True)
    medians: list[Any] = [None if None in c else statistics.median(c) for c in columns]
    return Sample(*medians)


@attrs.frozen
class Server:
    process: subprocess.Popen[bytes]
    _log: IO[bytes]

    @property
    def pid(self) -> int:
        return self.process.pid

    @property
    def output(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def cpu_seconds(self) -> float:
        return cpu_seconds(self.pid)

    def rss(self) -> int:
        return rss(self.pid)


def cpu_seconds(pid: int) -> float:
    """User and system time of all threads of a process."""
    # The clock that clock_getcpuclockid(3) gives on Linux. /proc counts only in steps of 10 ms.
    return time.clock_gettime(~pid << 3 | 2)


def rss(pid: int) -> int:
    """Resident memory in bytes."""
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def python(*arguments: object) -> list[object]:
    return [sys.executable, *arguments]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _pinned(command: Command, core: int | None) -> list[str]:
    return [str(word) for word in (*(() if core is None else ("taskset", "-c", core)), *command)]


@contextlib.contextmanager
def server(
    command: Command,
    *,
    port: int | None = None,
    prints: str = "",
    core: int | None = SERVER_CORE,
    env: Mapping[str, str] | None = None,
) -> Iterator[Server]:
    """Run a server on ``core``. It is ready once it accepts on ``port`` and ``prints`` a text."""
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            _pinned(command, core),
            stdout=log,
            stderr=subprocess.STDOUT,
            cwd=ROOT,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **(env or {})},
        )
        started = Server(process, log)
        try:
            deadline = time.monotonic() + 30
            while not (prints in started.output and (port is None or _accepts(port))):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command} did not become ready:\n{started.output}")
                time.sleep(0.02)
            yield started
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2)
            process.kill()
            process.wait()


def _accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def load(command: Command, *, core: int | None = LOAD_CORE, timeout: float = 300) -> str:
    """Run a load generator on the other core, and give what it printed."""
    done = subprocess.run(
        _pinned(command, core), capture_output=True, text=True, cwd=ROOT, timeout=timeout
    )
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def load_json(command: Command, *, core: int | None = LOAD_CORE, timeout: float = 300) -> Any:
    """Like ``load``, for a generator whose last line is JSON."""
    return json.loads(load(command, core=core, timeout=timeout).splitlines()[-1])


def wrk(
    url: str,
    run: Run,
    target: Server,
    *,
    connections: int = 64,
    script: Path | None = None,
    refused: bool = False,
) -> Sample:
    """Load ``url`` with wrk. A failed request voids the run, unless all should be ``refused``."""
    options = ["-t1", f"-c{connections}", f"-d{max(1, round(run.seconds))}s", "--latency"]
    options += ["--timeout", "10s"]
    report = load(["wrk", *options, *(("-s", script) if script else ()), url])
    if ("Non-2xx" in report) != refused or "Socket errors" in report:
        raise RuntimeError(f"requests failed:\n{report}{target.output}")
    seconds = {"us": 1e-6, "ms": 1e-3, "s": 1.0}
    p50, p99 = (
        float(value) * seconds[unit]
        for value, unit in re.findall(r"^\s+(?:50|99)%\s+([\d.]+)(\w+)", report, re.MULTILINE)
    )
    return Sample(float(report.split("Requests/sec:")[1].split()[0]), p50, p99, target.rss())
