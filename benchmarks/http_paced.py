"""Load at a fixed rate: ``python -m benchmarks.http_paced PORT REQUEST RATE SECONDS [flood]``.

Latency counts from when a request was due, so a server that falls behind cannot hide it. With
``flood``, one more connection pipelines as fast as the server will answer, and is not timed.
"""

from __future__ import annotations

import gc
import json
import select
import socket
import sys
import time
from collections import deque

CONNECTIONS = 64
FLOOD_DEPTH = 2000
OK = b"HTTP/1.1 200"


def connect(port: int, poller: select.epoll) -> socket.socket:
    sock = socket.create_connection(("127.0.0.1", port), timeout=10)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    sock.setblocking(False)
    poller.register(sock, select.EPOLLIN)
    return sock


def measure(port: int, request: bytes, rate: float, seconds: float, flood: bool) -> list[float]:
    poller = select.epoll()
    sockets = {sock.fileno(): sock for sock in (connect(port, poller) for _ in range(CONNECTIONS))}
    flooder = connect(port, poller) if flood else None
    unsent = request * FLOOD_DEPTH * flood
    free = deque(sockets)
    due_at: dict[int, float] = {}
    latencies: list[float] = []
    total, sent, start = int(rate * seconds), 0, time.perf_counter()
    while len(latencies) < total:
        now = time.perf_counter()
        if now > start + seconds + 20:
            raise SystemExit("the server stopped answering")
        while free and sent < total and (due := start + sent / rate) <= now:
            descriptor = free.popleft()
            sockets[descriptor].send(request)
            due_at[descriptor] = due
            sent += 1
        if flooder and unsent and select.select([], [flooder], [], 0)[1]:
            unsent = unsent[flooder.send(unsent) :]
        for descriptor, _ in poller.poll(0):
            if flooder and descriptor not in sockets:
                unsent += request * flooder.recv(1 << 18).count(b"}")
                continue
            data = sockets[descriptor].recv(4096)
            if not (data.startswith((OK, b"{"))):
                raise SystemExit(f"a request failed: {data!r}")
            if data.endswith(b"}"):  # Some servers send the head and the body apart.
                latencies.append(time.perf_counter() - due_at[descriptor])
                free.append(descriptor)
    return latencies[total // 10 :]  # The first requests pay for setting the connections up.


if __name__ == "__main__":
    port, request, rate, seconds, *flood = sys.argv[1:]
    gc.disable()
    print(
        json.dumps(measure(int(port), request.encode(), float(rate), float(seconds), bool(flood)))
    )
