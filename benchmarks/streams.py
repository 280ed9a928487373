"""Client sessions beside Colyseus, websockets and python-socketio.

Throughput is counted per second of the servers' CPU time, because the load generator may be the
first to run out of its core.
"""

from __future__ import annotations

import contextlib
import functools
import json
import resource
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs
import trustme

from benchmarks.harness import Peer, Row, Run, Sample, free_port, load_json, python, server
from benchmarks.streams_load import Job, Work

COLYSEUS = Path(__file__).with_name("streams_colyseus")
NAMES = {"colyseus": "Colyseus", "websockets": "websockets", "socketio": "python-socketio"}
IDLE_BUDGET = 40 * 1024

BUSY_ROOM = Work(speakers=20)
REQUESTS = Work(speakers=100, requests=True)

Place = tuple[str, list[int], str | None]  # The URL, the servers' process ids and the CA file.


@contextlib.contextmanager
def _ours(scheme: str, gateway: bool) -> Iterator[Place]:
    url, ca_file = f"{scheme}://127.0.0.1:{free_port()}", None
    ours = python("-m", "benchmarks.streams_server")
    commands = [[*ours, "--listen", url]]
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        if scheme in ("tls", "wss"):
            authority, ca_file, pem = trustme.CA(), f"{folder}/ca.pem", f"{folder}/server.pem"
            authority.cert_pem.write_to_path(ca_file)
            authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
            commands[0] += ["--pem", pem]
        if gateway:
            store = ["--store", f"sqlite:///{folder}/store.db"]
            commands = [[*ours, *store], [*commands[0], *store, "--gateway"]]
        yield url, [stack.enter_context(server(c, prints="serving")).pid for c in commands], ca_file


@contextlib.contextmanager
def _theirs(product: str) -> Iterator[Place]:
    port = free_port()
    command = python("-m", "benchmarks.streams_peers", product, port)
    if product == "colyseus":
        if not (COLYSEUS / "node_modules").exists():
            install = ["npm", "install", "--no-package-lock", "--no-audit", "--no-fund"]
            subprocess.run(install, cwd=COLYSEUS, check=True, capture_output=True)
        command = ["node", COLYSEUS / "server.js", port]
    with server(command, port=port, env={"NODE_ENV": "production"}) as process:
        yield f"ws://127.0.0.1:{port}", [process.pid], None


def _drive(product: str, work: Work, run: Run, scheme: str = "ws", gateway: bool = False) -> Any:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with _ours(scheme, gateway) if product == "zlink" else _theirs(product) as (url, pids, ca):
        job = attrs.asdict(Job(product, url, pids, run.seconds, work, ca))
        return load_json(python("-m", "benchmarks.streams_load", json.dumps(job)))


def throughput(product: str, work: Work, run: Run, **setting: Any) -> Sample:
    result = _drive(product, work, run, **setting)
    rate = result["deliveries"] / result["cpu"]
    if not result["latencies"]:
        return Sample(rate, memory=result["memory"])
    return Sample.of(rate, result["latencies"], result["memory"])


def tail_latency(product: str, work: Work, run: Run) -> Sample:
    result = _drive(product, work, run)
    sample = Sample.of(0, result["latencies"], result["memory"])
    assert sample.p99 is not None
    return attrs.evolve(sample, throughput=1 / sample.p99)


@functools.cache
def _top_rate(product: str, work: Work, run: Run) -> float:
    result = _drive(product, work, run)
    return float(len(result["latencies"]) / result["seconds"])


def paced_by(peer: str) -> Callable[[str, Work, Run], Sample]:
    def measure(product: str, work: Work, run: Run) -> Sample:
        return tail_latency(product, attrs.evolve(work, rate=0.7 * _top_rate(peer, work, run)), run)

    return measure


def density(product: str, work: Work, run: Run) -> Sample:
    if product == "budget":
        return Sample(2**20 / IDLE_BUDGET)
    result = _drive(product, work, run)
    grown = (result["memory"] - result["empty"]) / 2**20
    return Sample(work.rooms * work.size / grown, memory=result["memory"])


def _row(
    name: str,
    work: Work,
    floors: dict[str, float | None],
    measure: Callable[..., Sample] = throughput,
    unit: str = "deliveries/CPU-s",
    **setting: Any,
) -> Row:
    peers = [
        Peer(NAMES.get(product, "40 KiB each"), functools.partial(measure, product, work), floor)
        for product, floor in floors.items()
    ]
    return Row(name, functools.partial(measure, "zlink", work, **setting), peers, unit)


_ROOMS: dict[str, float | None] = {"colyseus": None, "websockets": None}

ROWS = [
    _row("room of 100, 20 speaking", BUSY_ROOM, {**_ROOMS, "colyseus": 2.5}),
    _row("room of 100, one speaking", Work(speakers=1), {**_ROOMS, "colyseus": 0.9}),
    _row("request to an actor, 100 clients", REQUESTS, {"socketio": 2}, unit="req/CPU-s"),
    _row(
        "10,000 idle sessions, each with an actor",
        Work(rooms=100, joins=False),
        {"budget": 1, "websockets": None},
        density,
        "sessions/MiB",
    ),
    _row("busy room at 70% load", BUSY_ROOM, {"colyseus": 1}, paced_by("colyseus"), "1 s / p99"),
    _row("requests at 70% load", REQUESTS, {"socketio": 1}, paced_by("socketio"), "1 s / p99"),
    _row(
        "quiet client beside a flood",
        Work(size=1, speakers=1, requests=True, rate=200, flood=True),
        {"socketio": None},
        tail_latency,
        "1 s / p99",
    ),
    _row("25 rooms of 4, all speaking", Work(rooms=25, size=4, speakers=4), _ROOMS),
    _row("room of 2,000, 20 speaking", Work(size=2000, speakers=20), _ROOMS),
    _row("busy room, 4 KiB messages", attrs.evolve(BUSY_ROOM, padding=4096), _ROOMS),
    _row("1,000 rooms of 4 at 20 Hz", Work(rooms=1000, size=4, ticking=True), {"colyseus": None}),
    _row("busy room behind a gateway process", BUSY_ROOM, {"colyseus": None}, gateway=True),
    *(_row(f"busy room over {name}", BUSY_ROOM, {}, scheme=name) for name in ("tcp", "tls", "wss")),
]
