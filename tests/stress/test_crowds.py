"""A node under a memory cap, against crowds of clients that never finish what they begin."""

import contextlib
import os
import re
import socket

import pytest
import trio

from tests.streams.rig import head, packet
from tests.stress.game import Echo
from tests.stress.nodes import OFFSETS, Certificate, Cut, Node, block_of_ports
from tests.support.hosts import until
from tests.support.web import request
from zlink_trio.connector import open_connector

GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x01NULL".ljust(55, b"\0")
READY = b"\x04\x1c\x05READY\x0bSocket-Type\0\0\0\x06DEALER"
HUGE = (16 << 20).to_bytes(8)
HTTP = [
    b"POST /ec",
    request("POST /echo", f"Content-Length: {1 << 20}") + b"{",
    request("POST /echo", "Transfer-Encoding: chunked") + b"fffff\r\n{",
    request("GET /ready") * 20,
    head("ws://a/stream"),
    head("ws://a/stream") + b"\x82\xff" + HUGE + b"mask",
]
TCP = [b"\0", packet("Echo", bytes(60_000))[:99], packet("Echo", {"text": "a"}, 1) * 20]
WS = [b"GET / HT", head("ws://a/"), head("ws://a/") + b"\x82\xff" + HUGE + b"mask"]
ZMTP = [
    GREETING[:11],
    GREETING + b"\x06" + HUGE,
    GREETING + READY,
    GREETING + READY + b"\0\0",
    GREETING + READY + b"\x01\x04more",
    GREETING + READY + b"\0\x08no hello",
]
BEGINNINGS = {"http": HTTP, "https": HTTP, "tcp": TCP, "tls": TCP, "ws": WS, "wss": WS}


@pytest.fixture
def make_node(tmp_path):
    def make(*arguments, **options):
        certificate = Certificate(tmp_path, "127.0.0.1")
        node = Node(tmp_path, "127.0.0.1", block_of_ports(), certificate, *arguments, **options)
        made.callback(node.reap)
        return node

    with contextlib.ExitStack() as made:
        yield make


class Crowd(contextlib.AsyncExitStack):
    """Its clients neither read nor close."""

    def __init__(self):
        super().__init__()
        self.streams = []

    async def join(self, port, data=b"", tls=None):
        stream = await self.enter_async_context(await trio.open_tcp_stream("127.0.0.1", port))
        self.streams.append(stream)
        if tls is not None:
            stream = trio.SSLStream(stream, tls, server_hostname="127.0.0.1")
        with contextlib.suppress(trio.BrokenResourceError):
            await stream.send_all(data)


def zeromq_ports(node):
    ports = re.findall(r"listens on tcp://127.0.0.1:(\d+)", node.process.output)
    assert len(ports) == 3
    return map(int, ports)


def descriptors(node):
    """Counted from outside: with none left, the node could not read its own."""
    return len(os.listdir(f"/proc/{node.process.pid}/fd"))


async def back_to(node, fresh):
    # Its own count included the connection that asked for it and the folder that it listed.
    await until(lambda: descriptors(node) <= fresh["descriptors"] - 2, 30)
    return await node.vitals()


async def served_again(node):
    """While a burst is being accepted, no connection is idle yet, and a newcomer may be refused."""
    with trio.fail_after(20):
        while True:
            with contextlib.suppress(Cut):
                if (await node.call("GET /vitals")).status == 200:
                    return
            await trio.sleep(0.05)


async def assert_serves_and_stops(node):
    assert (await node.call("POST /relay", {"text": "hi"})).json() == "hi"
    async with open_connector(node.url("tcp"), reconnect=False) as client:
        assert await client.request(Echo("hi")) == "hi"
    assert await node.process.stop() == 0
    assert not node.faults()


async def test_every_listener_sheds_slow_and_half_open_clients(make_node):
    node = make_node("--patience", 1.5)
    await node.start()
    fresh = await node.vitals()
    async with Crowd() as crowd:
        for half_closed in (True, False, False):
            for scheme, beginnings in BEGINNINGS.items():
                port, secure = node.port + OFFSETS[scheme], scheme in ("https", "tls", "wss")
                await crowd.join(port)
                await crowd.join(port, b"\x16\x03\x01\x02\x00\x01")
                for data in beginnings:
                    await crowd.join(port, data, node.certificate.context if secure else None)
            for port in zeromq_ports(node):
                for data in (b"", *ZMTP):
                    await crowd.join(port, data)
            for stream in crowd.streams if half_closed else ():
                with contextlib.suppress(OSError):
                    stream.socket.shutdown(socket.SHUT_WR)
        after = await back_to(node, fresh)
        assert after["tasks"] <= fresh["tasks"] + 2
        assert after["KiB"] < fresh["KiB"] + 20_000
        await assert_serves_and_stops(node)


async def test_clients_cannot_take_the_descriptors_that_the_host_needs(make_node):
    node = make_node(prefix=["prlimit", "--nofile=400"])
    await node.start()
    fresh = await node.vitals()
    async with Crowd() as crowd:
        for scheme in ("ws", "http"):
            for _ in range(250):
                await crowd.join(node.port + OFFSETS[scheme])
        await served_again(node)
        assert descriptors(node) < 380
    await back_to(node, fresh)
    assert "cannot accept" not in node.process.output
    await assert_serves_and_stops(node)


async def test_a_node_recovers_when_strangers_have_taken_every_descriptor(make_node):
    node = make_node(prefix=["prlimit", "--nofile=110"])
    await node.start()
    fresh = await node.vitals()
    async with Crowd() as crowd:
        port = next(zeromq_ports(node))
        for _ in range(120):
            await crowd.join(port, GREETING + READY)
        await until(lambda: descriptors(node) >= 108)
        await back_to(node, fresh)
        await assert_serves_and_stops(node)
