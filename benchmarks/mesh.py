"""Calls between two processes, each on a core of its own, against grpc.aio on uvloop.

A request and its reply both have the stated size. Encrypted rows are CURVE against TLS.
"""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import trustme

from benchmarks.harness import (
    LOAD_CORE,
    Peer,
    Row,
    Run,
    Sample,
    free_port,
    load_json,
    python,
    server,
)

OURS, GRPC = "benchmarks.mesh_zlink", "benchmarks.mesh_grpc"
SIZES = {"100B": (100, 100), "4KiB": (4096, 100), "1MiB": (2**20, 4)}  # Bytes, calls in flight.
BUSY = ("--in-flight", 100)


def measure(module: str, flags: tuple[object, ...], run: Run, *, encrypted: bool = False) -> Sample:
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        if encrypted:
            write_certificates(Path(folder))
            flags = (*flags, "--keys", folder)
        with server(python("-m", module, "server", port, *flags), port=port) as process:
            client = python("-m", module, "client", port, *flags, "--seconds", run.seconds)
            return Sample(**load_json(client), memory=process.rss())


def write_certificates(folder: Path) -> None:
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")


@functools.cache
def peers_top_rate(run: Run) -> float:
    return measure(GRPC, BUSY, run).throughput


def paced(module: str, run: Run) -> Sample:
    return measure(module, ("--rate", 0.7 * peers_top_rate(run)), run)


def beside_a_flood(module: str, run: Run) -> Sample:
    """A serial caller, while another process on its core keeps 100 calls in flight."""
    port = free_port()
    client = python("-m", module, "client", port, "--seconds")
    with (
        server(python("-m", module, "server", port), port=port) as process,
        server([*client, run.seconds + 30, *BUSY], prints="calling", core=LOAD_CORE),
    ):
        return Sample(**load_json([*client, run.seconds]), memory=process.rss())


def both(name: str, measure_one: Callable[[str, Run], Sample]) -> Row:
    ours, theirs = (functools.partial(measure_one, module) for module in (OURS, GRPC))
    return Row(name, ours, [Peer("grpc.aio", theirs)])


def row(name: str, *flags: object, floor: float | None = None, encrypted: bool = False) -> Row:
    ours, theirs = (functools.partial(measure, m, flags, encrypted=encrypted) for m in (OURS, GRPC))
    unit = "msg/s" if {"send", "fanout"} & set(flags) else "req/s"
    return Row(name, ours, [Peer("grpc.aio", theirs, floor)], unit)


def sized(name: str, *flags: object, encrypted: bool = False) -> list[Row]:
    return [
        row(f"{name}-{label}", *flags, "--size", size, "--in-flight", calls, encrypted=encrypted)
        for label, (size, calls) in SIZES.items()
    ]


ROWS = [
    row("request-1KiB-serial", floor=2.0),
    row("request-1KiB-100-in-flight", *BUSY, floor=6.0),
    both("request-1KiB-at-70%-of-the-peers-rate", paced),
    both("request-1KiB-serial-beside-a-flood", beside_a_flood),
    row("node-direct-1KiB", "--how", "direct", *BUSY),
    *sized("json"),
    *sized("msgpack", "--codec", "msgpack"),
    *sized("protobuf", "--codec", "protobuf"),
    *sized("client-server", "--topology", "client-server"),
    *sized("send", "--how", "send"),
    *sized("fanout", "--how", "fanout"),
    *sized("curve", encrypted=True),
]
