"""Links: the handshake, liveness, reconnecting, identity, secrets and bad frames."""

import contextlib
import logging
import signal
import socket
import time

import pytest
import trio
import zmq

import zlink_trio as zl
from tests.mesh.kit import NO_PROBES, Node, Note, Proxy, Work, caller, member, port_of, spawn, tune
from tests.support.hosts import free_port, until
from zlink_trio.mesh import curve, wire

QUICK_PROBES = tune(probe_interval=0.05, peer_timeout=0.4)


async def test_nodes_that_dial_each_other_keep_one_link_and_lose_no_call(start, caplog):
    caplog.set_level(logging.INFO, "zlink.runtime.mesh_node.peer_changed")
    ports = [free_port() for _ in range(3)]
    everyone = [f"tcp://127.0.0.1:{port}" for port in ports]

    async def join(port):
        node = await start(str(port), member(port=port, peers=everyone, node_id=str(port)))
        await until(lambda: len(node.ready_peers) == 2)
        assert {(await node.ask()).by for _ in range(3)} == set(map(str, ports))
        await until(lambda: node.mesh.state is zl.TopologyState.READY)
        assert len(node.mesh.peers) == 2

    async with trio.open_nursery() as nursery:
        for port in ports:
            nursery.start_soon(join, port)
    assert [record.zlink_fields["state"] for record in caplog.records] == ["ready"] * 6


async def test_manual_peers_change_while_the_host_runs(start):
    server = await start("s", member())
    client = await start("c", caller())
    peers = client.get(zl.ChannelRuntimeOptions).mesh_peers("m")
    named = f"tcp://localhost:{port_of(server.endpoint)}"
    peers.connect(server.endpoint)
    peers.connect(named)
    assert (await client.ask()).by == "s"
    await until(lambda: len(client.mesh.peers) == 1)
    peers.disconnect(named)
    assert peers.endpoints == (server.endpoint,)
    assert (await client.ask()).by == "s"
    peers.disconnect(server.endpoint)
    assert not client.mesh.peers
    await until(lambda: not server.mesh.peers)
    peers.connect(server.endpoint)
    assert (await client.ask()).by == "s"
    with pytest.raises(ValueError, match="has no scheme"):
        peers.connect("localhost")


async def test_a_disconnect_in_the_pass_that_links_ends_the_link(start):
    server, client = await start("s", member()), await start("c", caller())
    peers = client.get(zl.ChannelRuntimeOptions).mesh_peers("m")
    for _ in range(20):  # The observer wakes before or after the dialer, by chance.
        peers.connect(server.endpoint)
        async for seen in client.get(zl.RouteMeshRuntime).observe("m"):
            if seen.status.channels["work"].ready_servers:
                break
        peers.disconnect(server.endpoint)
        assert not client.mesh.peers
        await until(lambda: not server.mesh.peers)


async def test_a_disconnect_loses_nothing_that_was_sent(start, caplog):
    server = await start("s", member())
    client = await start("c", caller(server))
    for number in range(300):
        await client.tell(Note(number, padding="x" * 50_000))
    client.get(zl.ChannelRuntimeOptions).mesh_peers("m").disconnect(server.endpoint)
    await until(lambda: not server.mesh.peers and len(server.desk.started) == 300)
    assert "one-way" not in caplog.text


async def test_a_killed_server_fails_its_request_once_and_nothing_is_replayed(start, processes):
    victim = await spawn(processes, "victim", "--id", "a")
    survivor = await start("survivor", member(node_id="b"))
    # No probe is due during the test, so the loss must show through the closed connection.
    client = await start("c", caller(victim, survivor), NO_PROBES)
    await client.sees_servers(2)

    async def kill():
        await victim.wait_for_output("holding 1")
        await victim.kill()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(kill)
        with pytest.raises(zl.Unavailable) as caught:
            await client.ask(Work(1, hold=True), timeout=30)
    assert caught.value.may_have_run
    assert {(await client.ask(Work(2))).by for _ in range(4)} == {"survivor"}
    assert survivor.desk.started == [2] * 4
    report = client.get(zl.Health).report()
    assert (report.readiness, report.liveness) == ("degraded", "healthy")


async def test_what_came_before_a_close_is_still_read(start):
    with zmq.Context() as context, context.socket(zmq.DEALER) as sock:
        port = sock.bind_to_random_port("tcp://127.0.0.1")
        server = await start("s", member(node_id="s", peers=[f"tcp://127.0.0.1:{port}"]))
        await until(lambda: sock.poll(0))
        sock.send(HELLO)
        await until(lambda: server.ready_peers)
        while sock.poll(50):  # Closing with input unread would reset the connection.
            sock.recv()
        for _ in range(200):
            sock.send(note())
    time.sleep(0.1)  # libzmq sees the close before the node has read anything.
    await until(lambda: len(server.desk.started) == 200)


async def test_the_accepting_side_also_sees_a_close_at_once(start, nursery):
    server = await start("s", member(), NO_PROBES)
    proxy = await nursery.start(Proxy(server.endpoint).run)
    await start("c", caller(proxy), NO_PROBES)
    await until(lambda: server.ready_peers)
    proxy.mute_up = True
    proxy.cut()
    await until(lambda: not server.ready_peers)


async def test_a_paused_server_is_dropped_and_links_again_when_it_wakes(start, processes):
    server = await spawn(processes, "s")
    client = await start("c", caller(server), QUICK_PROBES)
    await client.sees_servers(1)
    server.signal(signal.SIGSTOP)
    await client.sees_servers(0)
    server.signal(signal.SIGCONT)
    assert (await client.ask()).by == "s"


@pytest.mark.parametrize("direction", ["mute_up", "mute_down"])
async def test_a_blackhole_costs_that_peer_alone(start, nursery, direction):
    far = await start("far", member(node_id="far"), QUICK_PROBES)
    near = await start("near", member(node_id="near"), QUICK_PROBES)
    proxy = await nursery.start(Proxy(far.endpoint).run)
    client = await start("c", caller(proxy, near), QUICK_PROBES)
    await client.sees_servers(2)
    setattr(proxy, direction, True)
    with trio.fail_after(20):
        while "far" in client.ready_peers:
            await client.tell(Note())
            await trio.sleep(0.01)
    assert client.ready_peers == {"near"}
    setattr(proxy, direction, False)
    await client.sees_servers(2)


async def test_a_restarted_node_takes_over_its_port_and_id(start):
    port = free_port()
    client = await start("c", caller(f"tcp://127.0.0.1:{port}"))
    for life in range(3):
        server = await start(f"life {life}", member(port=port, node_id="fixed"))
        assert (await client.ask(Work(life))).by == f"life {life}"
        await server.app.stop()
        assert server.desk.started == [life]


async def test_two_live_nodes_with_one_id_are_told_so(start, caplog):
    first = await start("first", member(node_id="twin"))
    client = await start("c", caller(first, node_id="z"))
    await client.sees_servers(1)
    second = await start("second", member(node_id="twin", peers=[client, first]))
    await until(lambda: all("two live nodes have the id" in p.reason for p in second.mesh.peers))
    assert {(await client.ask()).by for _ in range(4)} == {"first"}
    assert any(r.levelname == "ERROR" and "'twin'" in r.message for r in caplog.records)
    await first.app.stop()
    assert (await client.ask()).by == "second"


async def test_another_mesh_or_an_unexpected_id_is_refused(start, caplog):
    server = await start("s", member(node_id="s"))
    await start("x", lambda options: options.add_route_mesh("other").connect(server.endpoint))
    await until(lambda: "mesh 'other' cannot link with 'mesh' 'm'" in caplog.text)
    client = await start("c", caller())
    client.get(zl.ChannelRuntimeOptions).mesh_peers("m").connect(server.endpoint, node_id="t")
    await until(lambda: "expected node 't', not 's'" in client.mesh.peers[0].reason)
    assert not client.ready_peers


async def test_a_port_in_use_fails_the_start(start):
    first = await start("first", member())
    with pytest.raises(OSError, match=f"mesh 'm' cannot listen on {first.endpoint}: Address al"):
        await Node("second", member(port=first.endpoint)).start_and_stop()


async def test_ipv6(start):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        where = "tcp://127.0.0.1:0"  # Without IPv6, this checks the endpoint form of listen().
    else:
        where = "tcp://[::1]:0"
    server = await start("s", member(port=where))
    assert server.endpoint.startswith(where[:-1])
    assert (await (await start("c", caller(server))).ask()).by == "s"


async def test_a_secret_encrypts_the_link(start, nursery):
    server = await start("s", member(secret="open sesame"))
    proxy = await nursery.start(Proxy(server.endpoint).run)
    client = await start("c", caller(proxy, secret="open sesame\r\n"))
    assert (await client.ask(Work(padding="attack at dawn"))).by == "s"
    assert proxy.seen
    assert b"attack at dawn" not in proxy.seen


@pytest.mark.parametrize(("ours", "theirs"), [("one", "two"), ("one", None), (None, "two")])
async def test_a_peer_without_the_secret_gets_no_link_and_both_logs_say_why(
    start, caplog, ours, theirs
):
    caplog.set_level(logging.INFO, "zlink.mesh")
    server = await start("s", member(secret=ours))
    client = await start("c", caller(server, secret=theirs))

    def logged(text):
        return any(text in line and "secret=" in line for line in caplog.messages)

    await until(lambda: logged("refused a connection") and logged("cannot link with"))
    with pytest.raises(zl.Unavailable):
        await client.ask(timeout=0.01)
    assert not server.mesh.peers


@contextlib.contextmanager
def stranger(endpoint, **options):
    """A bare ZeroMQ socket that can say anything to a node."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as sock:
        sock.linger = 0
        for name, value in options.items():
            setattr(sock, name, value)
        sock.connect(endpoint)
        yield sock


async def test_knowing_only_the_servers_public_key_is_not_enough(start, caplog):
    server = await start("s", member(secret="one"))
    public, secret = zmq.curve_keypair()
    keys = {"curve_publickey": public, "curve_secretkey": secret}
    known = curve.derive_keys("one").server_public
    with stranger(server.endpoint, curve_serverkey=known, **keys) as sock:
        sock.send(HELLO)
        await until(lambda: "does not come from the secret" in caplog.text)
    assert not server.mesh.peers


HELLO = wire.Hello("mesh", "m", "zz", "host", "", "", 1000, 10, 1000, {}).encode()


def frame(op, head=b"", body=b"", number=0):
    return wire.pack_header(op, number, 5.0, len(head), len(body)) + head + body


def note(channel="work", depth=0):
    head = wire.dump(channel, "Note", "application/json", depth)
    return frame(wire.CHANNEL, head, b'{"hold": true}')


BAD = {
    "not a zlink-trio node": [b"GET / HTTP/1.1"],
    "wire version 9": [wire.MAGIC + b"\x09[]"],
    "wrong shape": [wire.MAGIC + b"\x01[1, 2]"],
    "cut short": [HELLO, b"\x10\x00"],
    "longer than its batch": [HELLO, note()[:-1]],
    "op 9 is unknown": [HELLO, frame(9)],
    "not JSON": [HELLO, frame(wire.CHANNEL, b"\xff")],
    "never announced": [HELLO, note("other")],
    "weights have the wrong shape": [HELLO, frame(wire.FACTS, wire.dump({"channels": [1]}))],
    "never used": [HELLO, frame(wire.CREDIT, wire.dump("lane", 1, 1))],
    "more than its credit": [HELLO, note() * 9],
}


@pytest.mark.parametrize("cause", BAD)
async def test_a_bad_frame_costs_only_its_link(start, caplog, cause):
    server = await start("s", member(node_id="s"), tune(credit_messages=8))
    client = await start("c", caller(server, node_id="c"))
    await client.sees_servers(1)
    with stranger(server.endpoint) as sock:
        for message in BAD[cause]:
            sock.send(message)
        await until(lambda: cause in caplog.text)
    assert server.ready_peers == {"c"}
    assert (await client.ask()).by == "s"
    with stranger(server.endpoint) as sock:
        sock.send_multipart([HELLO, b"a part too many"])
        await until(lambda: "zz" in server.ready_peers)


async def test_an_oversized_frame_costs_only_its_link(start):
    server = await start("s", member(node_id="s"), tune(max_message_bytes=1000))
    with stranger(server.endpoint) as sock:
        sock.send(HELLO)
        await until(lambda: server.ready_peers)
        sock.send(frame(wire.CHANNEL, body=bytes(2 * 2**20)))
        await until(lambda: not server.ready_peers)
    client = await start("c", caller(server))
    with pytest.raises(zl.CapacityExceeded, match="the limit is 1000"):
        await client.ask(Work(padding="x" * 1000))
    assert (await client.ask()).by == "s"
