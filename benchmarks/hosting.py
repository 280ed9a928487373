"""What a host costs before and between requests, and what its exporters add to a request."""

from __future__ import annotations

import contextlib
import math
import time
import urllib.request
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Peer, Row, Run, Sample, Server, free_port, load, python, server, wrk


@contextlib.contextmanager
def serving(mode: str) -> Iterator[tuple[Server, str]]:
    port = free_port()
    url = f"http://127.0.0.1:{port}/games/g1"
    with server(python("-m", "benchmarks.hosting_server", mode, port), port=port) as process:
        with urllib.request.urlopen(url) as response:
            assert response.read() == b'{"game_id":"g1"}'
        yield process, url


def importing(statement: str, run: Run) -> Sample:
    began = time.perf_counter()
    load(python("-c", statement))
    seconds = time.perf_counter() - began
    return Sample(1 / seconds, seconds)


def starting(mode: str, run: Run) -> Sample:
    began = time.perf_counter()
    with serving(mode) as (process, _):
        seconds = time.perf_counter() - began
        return Sample(1 / seconds, seconds, memory=process.rss())


def idling(mode: str, run: Run) -> Sample:
    """A probe comes each second. With none, a host may use no time at all to divide by."""
    with serving(mode) as (process, url):
        time.sleep(0.3)
        before, probes = process.cpu_seconds(), math.ceil(run.seconds)
        for _ in range(probes):
            urllib.request.urlopen(url).close()
            time.sleep(1)
        return Sample(probes / (process.cpu_seconds() - before), memory=process.rss())


def requesting(mode: str, run: Run) -> Sample:
    with serving(mode) as (process, url):
        return wrk(url, run, process)


FASTAPI = "FastAPI on uvicorn"

ROWS = [
    Row(
        "import, with the interpreter's start",
        partial(importing, "from zlink_trio import App"),
        [Peer(FASTAPI, partial(importing, "import fastapi, uvicorn"))],
        unit="1/s",
    ),
    Row(
        "start to first response",
        partial(starting, "plain"),
        [Peer(FASTAPI, partial(starting, "fastapi"))],
        unit="1/s",
    ),
    *(
        Row(
            f"idle but for a probe a second, {name}",
            partial(idling, mode),
            [Peer(FASTAPI, partial(idling, "fastapi"))],
            unit="s/CPU-s",
        )
        for name, mode in (("HTTP", "plain"), ("HTTP and a mesh", "mesh"))
    ),
    *(
        Row(
            f"GET with {name}",
            partial(requesting, mode),
            [Peer("ours with no exporter", partial(requesting, "plain"))],
        )
        for name, mode in (("Prometheus metrics", "prometheus"), ("OpenTelemetry spans", "spans"))
    ),
]
