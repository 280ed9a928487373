"""The Python connector beside the clients of websockets and python-socketio, both on uvloop.

Each client talks to its own product's server over WebSocket. Throughput is counted per second of
the client's CPU time, so that the servers' speed stays out of it.
"""

from __future__ import annotations

from functools import partial

from benchmarks.harness import Peer, Row, Run, Sample, free_port, load_json, python, server

PEERS = {"websockets": "websockets", "socketio": "python-socketio"}


def measure(product: str, callers: int, size: int, run: Run) -> Sample:
    port = free_port()
    with server(python("-m", "benchmarks.connector_servers", product, port), port=port):
        client = python("-m", "benchmarks.connector_clients", product, port)
        return Sample(load_json([*client, callers, size, run.seconds]))


def _row(name: str, callers: int, size: int) -> Row:
    peers = [Peer(title, partial(measure, peer, callers, size)) for peer, title in PEERS.items()]
    unit = "req/CPU-s" if callers else "pushes/CPU-s"
    return Row(name, partial(measure, "zlink", callers, size), peers, unit)


ROWS = [
    _row("requests, one at a time", 1, 16),
    _row("requests, 100 in flight", 100, 16),
    _row("requests of 16 KiB, 10 in flight", 10, 16 * 1024),
    _row("pushes, in bursts of 100", 0, 16),
]
