"""HTTP against Sanic with msgspec, FastAPI on uvicorn, and FastAPI on hypercorn's trio worker."""

from __future__ import annotations

import contextlib
import functools
import json
import resource
import ssl
import tempfile
import urllib.error
import urllib.request
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import attrs
import trustme

from benchmarks.harness import (
    ROOT,
    Peer,
    Row,
    Run,
    Sample,
    Server,
    free_port,
    load_json,
    python,
    server,
    wrk,
)

OURS, SANIC, FASTAPI = (f"benchmarks.http_{name}" for name in ("ours", "sanic", "fastapi"))

DETAILS = {"name": "Friday night", "level": 7, "ranked": True, "tags": ["eu", "casual"]}
GAME = {"game_id": "g1", **DETAILS}


@attrs.frozen(eq=False)
class Work:
    """One request, and the answer that every server must give to it before it is timed."""

    path: str = "/games/g1"
    body: object = DETAILS  # ``None`` makes it a GET.
    answer: object = GAME  # ``None`` for a 404.
    features: tuple[str, ...] = ()
    connections: int = 64
    reconnect: bool = False

    @property
    def payload(self) -> str:
        return "" if self.body is None else json.dumps(self.body, separators=(",", ":"))


def team(size: int) -> Work:
    """A nested body of just under ``size`` bytes, which comes back."""
    count = max(1, (size - 30) // 62)
    players = [
        {"name": f"player-{n:05}", "score": 10.5 + n % 80, "items": [11, 22, 33, 44]}
        for n in range(count)
    ]
    body = {"name": "red", "players": players}
    return Work("/teams", body, body, connections=64 if size < 100_000 else 4)


@contextlib.contextmanager
def serving(module: str, work: Work) -> Iterator[tuple[Server, int, str]]:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 20_000), hard))
    port = free_port()
    url = f"{'https' if 'tls' in work.features else 'http'}://127.0.0.1:{port}{work.path}"
    authority = trustme.CA()
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(trusting)
    command = python("-m", module, port, *work.features)
    with (
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.tempfile() as pem,
        server(command, port=port, env={"BENCHMARK_PEM": pem}) as process,
    ):
        if (answer := ask(url, work, trusting)) != work.answer:
            raise RuntimeError(f"{module} answered {url} with {answer!r:.200}")
        yield process, port, url


def ask(url: str, work: Work, trusting: ssl.SSLContext | None = None) -> object:
    headers = {"Content-Type": "application/json"}
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trusting)
    )
    try:
        with opener.open(
            urllib.request.Request(url, work.payload.encode() or None, headers)
        ) as got:
            return json.load(got)
    except urllib.error.HTTPError as error:
        if error.code == 404:
            return None
        raise


def flat_out(module: str, work: Work, run: Run) -> Sample:
    with serving(module, work) as (process, _, url):
        return hammer(url, work, run, process)


def hammer(url: str, work: Work, run: Run, process: Server) -> Sample:
    lines = ['wrk.headers["Connection"] = "close"'] * work.reconnect
    if work.body is not None:
        lines += ['wrk.method = "POST"', 'wrk.headers["Content-Type"] = "application/json"']
        lines.append(f"wrk.body = [==[{work.payload}]==]")
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "request.lua")
        script.write_text("\n".join(lines))
        refused = work.answer is None
        return wrk(url, run, process, connections=work.connections, script=script, refused=refused)


def through_to_a_spot(ours: bool, run: Run) -> Sample:
    """A gateway and the node behind it, which share the server's core."""
    front, back = free_port(), free_port()
    work = Work("/counters/visits", {"amount": 1})
    with tempfile.TemporaryDirectory() as folder:
        if ours:
            counter = ROOT / "docs" / "examples" / "counter.py"
            node = python(counter, "--store", f"sqlite:///{folder}/store.db", "--http")
            behind, gateway = [*node, back], [*node, front, "--gateway"]
        else:
            behind = python("-m", "benchmarks.mesh_grpc", "server", back)
            gateway = python("-m", FASTAPI, front, "grpc", back)
        with server(behind, port=back) as backend, server(gateway, port=front) as process:
            url = f"http://127.0.0.1:{front}{work.path}"
            if "'total': 1," not in repr(answer := ask(url, work)):
                raise RuntimeError(f"{url} answered {answer!r}")
            sample = hammer(url, work, run, process)
            return attrs.evolve(sample, memory=process.rss() + backend.rss())


@functools.cache
def sanic_rate(run: Run) -> float:
    return flat_out(SANIC, Work(), run).throughput


def paced(module: str, flood: bool, run: Run) -> Sample:
    """Its throughput is 1 / p99, so that the ratio says how many times lower our p99 is."""
    work = Work()
    rate = 1000 if flood else 0.7 * sanic_rate(run)
    request = (
        f"POST {work.path} HTTP/1.1\r\nHost: bench\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(work.payload)}\r\n\r\n{work.payload}"
    )
    with serving(module, work) as (process, port, _):
        arguments = [port, request, rate, run.seconds, *["flood"] * flood]
        latencies = load_json(python("-m", "benchmarks.http_paced", *arguments))
        sample = Sample.of(0, latencies, process.rss())
    return attrs.evolve(sample, throughput=1 / (sample.p99 or 1))


def row(name: str, work: Work, *peers: tuple[str, str, float]) -> Row:
    return Row(
        name,
        partial(flat_out, OURS, work),
        [
            Peer(peer, partial(flat_out, module, work), floor)
            for peer, module, floor in peers or [("FastAPI", FASTAPI, 1.5)]
        ],
    )


def levelled(level: int) -> dict[str, object]:
    return GAME | {"level": level, "ranked": False, "tags": []}


QUERY = "name=Friday+night&level=7&ranked=true&tags=eu&tags=casual"

ROWS = [
    row("typed POST", Work(), ("Sanic + msgspec", SANIC, 1.3), ("FastAPI", FASTAPI, 3)),
    row("on h11", Work(features=("h11",)), ("FastAPI on hypercorn-trio", FASTAPI, 4)),
    row("with Prometheus on", Work(features=("metrics",))),
    row("GET with a query", Work(f"/games/g1?{QUERY}", None)),
    row("nested 100 B", team(100)),
    row("nested 10 KiB", team(10 * 1024)),
    row("nested 1 MiB", team(1024 * 1024)),
    row("1,000 routes", Work("/area500/g1", features=("routes",))),
    row("three middlewares", Work("/visited/g1", answer=levelled(3), features=("middleware",))),
    row("class handler", Work("/class/g1", answer=levelled(8))),
    row("sync handler", Work("/sync/g1")),
    row("error reply", Work("/missing/g1", None, None)),
    row("TLS", Work(features=("tls",))),
    row("new connection each time", Work(reconnect=True)),
    row("5,000 connections", Work(connections=5000)),
    Row(
        "to the mesh to a Spot",
        partial(through_to_a_spot, True),
        [Peer("FastAPI + grpc.aio", partial(through_to_a_spot, False), 1.5)],
    ),
    Row(
        "p99 at 70% of Sanic's top rate",
        partial(paced, OURS, False),
        [Peer("Sanic + msgspec", partial(paced, SANIC, False), 1)],
        unit="1/p99",
    ),
    Row(
        "quiet clients beside a flood",
        partial(paced, OURS, True),
        [Peer("FastAPI", partial(paced, FASTAPI, True))],
        unit="1/p99",
    ),
]
