"""Connections that carry no link, and a process that is short of descriptors."""

import contextlib
import os
import resource
import signal
import socket
import struct
import sys
import time
from pathlib import Path

import pytest
import trio

from tests.mesh.kit import NO_PROBES, Work, caller, member, port_of, spawn, tune
from tests.support.hosts import until
from zlink_trio.mesh.strangers import MOST_BYTES, MOST_STRANGERS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and uses 127/8")

CURVE_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x01CURVE".ljust(55, b"\0")
LARGE_COMMAND = b"\x06" + (16 << 20).to_bytes(8)


@pytest.fixture
def visit():
    """``visit(node)`` gives a plain connection to its port, from 127.0.0.``host``."""

    def visit(node, host=1):
        address, source = ("127.0.0.1", port_of(node.endpoint)), (f"127.0.0.{host}", 0)
        sock = opened.enter_context(socket.create_connection(address, 20, source))
        sock.setblocking(False)
        return sock

    with contextlib.ExitStack() as opened:
        yield visit


def is_open(sock):
    try:
        while sock.recv(4096):
            pass
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def descriptors(pid="self"):
    return len(os.listdir(f"/proc/{pid}/fd"))


async def test_one_stranger_too_many_ends_the_oldest_of_the_largest_crowd(start, visit, caplog):
    server = await start("s", member(secret="s"), NO_PROBES)
    lone = visit(server, host=2)
    crowd = [visit(server) for _ in range(MOST_STRANGERS - 1)]
    await trio.sleep(0.2)
    assert all(map(is_open, [lone, *crowd]))
    crowd.append(visit(server))
    await until(lambda: not is_open(crowd[0]))
    assert all(map(is_open, [lone, *crowd[1:]]))
    assert "connections carry no link" in caplog.text


async def test_a_stranger_may_send_only_so_much(start, visit):
    server = await start("s", member(secret="s"), NO_PROBES)
    sock = visit(server)
    with trio.socket.from_stdlib_socket(sock.dup()) as copy:
        stream = trio.SocketStream(copy)
        await stream.send_all((CURVE_GREETING + LARGE_COMMAND).ljust(MOST_BYTES))
        await trio.sleep(0.2)
        assert is_open(sock)
        await stream.send_all(b"!")
    await until(lambda: not is_open(sock))


async def test_a_stranger_may_stay_only_so_long(start, visit):
    server = await start("s", member(), tune(probe_interval=0.1, peer_timeout=0.3))
    began, sock = trio.current_time(), visit(server)
    await until(lambda: not is_open(sock))
    assert trio.current_time() - began > 0.25


async def test_a_connection_reset_before_it_is_accepted_costs_only_itself(start, processes, visit):
    server = await spawn(processes, "s")
    server.signal(signal.SIGSTOP)
    threads = Path(f"/proc/{server.pid}/task")
    await until(lambda: all("(stopped)" in one.read_text() for one in threads.glob("*/status")))
    with visit(server) as sock:
        sock.sendall(b"\x01\x00\x05\x00text")  # ZMTP 1.0, which has no handshake to answer.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    server.signal(signal.SIGCONT)
    assert (await (await start("c", caller(server))).ask()).by == "s"
    assert await server.stop() == 0


async def test_links_last_and_are_made_while_a_crowd_keeps_coming(start, processes, visit):
    server = await spawn(processes, "s", "--secret", "s", "--peer-timeout", 120)
    early = await start("early", caller(server, secret="s"), NO_PROBES)
    await early.sees_servers(1)
    before, late = descriptors(server.pid), []

    async def join():
        late.append(await start("late", caller(server, secret="s"), NO_PROBES))

    async with trio.open_nursery() as nursery:
        for number in range(600):
            if number == 200:
                nursery.start_soon(join)
            visit(server)
            assert (await early.ask(Work(number))).number == number
    assert (await late[0].ask()).by == "s"
    await until(lambda: descriptors(server.pid) <= before + MOST_STRANGERS + 1)


@pytest.mark.skipif(resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 4096, reason="needs 3,000")
async def test_a_blocked_loop_stops_the_accepting_too(start, visit):
    server = await start("s", member(), NO_PROBES)
    before = descriptors()
    crowd = [visit(server) for _ in range(1400)]
    time.sleep(0.2)
    assert descriptors() - before - len(crowd) <= 1002
    assert (await (await start("c", caller(server))).ask()).by == "s"


@pytest.mark.skipif(resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 4096, reason="needs 3,000")
async def test_a_host_stops_though_a_crowd_has_blocked_libzmq(start, visit):
    server = await start("s", member(), NO_PROBES)
    for _ in range(1400):
        visit(server)
    assert not (await server.app.stop()).forced


SHORT_OF_DESCRIPTORS = """
    import contextlib, os, resource, sys
    import trio
    from tests.mesh.kit import Node, caller, member
    from tests.support.hosts import until

    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    @contextlib.contextmanager
    def leaving(free):
        taken = []
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.dup(0))
        for _ in range(free):
            os.close(taken.pop())
        yield
        for descriptor in taken:
            os.close(descriptor)
"""


async def test_too_few_descriptors_fail_the_start_with_a_clear_error(processes):
    process = processes.script(
        SHORT_OF_DESCRIPTORS
        + """
    async def main():
        await Node("warm", member()).start_and_stop()
        for free in range(16):
            with leaving(free):
                try:
                    await Node("s", member()).start_and_stop()
                    print(free, "started")
                except OSError as error:
                    print(free, error)

    trio.run(main)
    """
    )
    assert await process.wait() == 0
    assert process.output.count("mesh 'm' needs 12 free file descriptors to start") == 12
    assert process.output.count("started") == 4


async def test_losing_a_peer_with_no_descriptor_left_does_not_abort(processes):
    server = await spawn(processes, "s")
    process = processes.script(
        SHORT_OF_DESCRIPTORS
        + """
    async def main():
        node = Node("c", caller(sys.argv[1]))
        async with node.app.running():
            await node.sees_servers(1)
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, 128))
            print("linked")
            await node.sees_servers(0)
            await until(lambda: node.mesh.peers[0].reason)
            resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    trio.run(main)
    """,
        server.endpoint,
    )
    await process.wait_for_output("linked")
    await server.kill()
    assert await process.wait() == 0
