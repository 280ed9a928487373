"""The buffered connection, plain and over TLS, on real sockets."""

import contextlib
import contextvars
import errno
import resource
import ssl

import attrs
import pytest
import trio

from tests.support.hosts import until
from zlink_trio.net.backlogs import Backlogs
from zlink_trio.net.connection import dial
from zlink_trio.net.endpoints import Endpoint
from zlink_trio.net.listener import Capacity, Listener
from zlink_trio.net.network import SocketNetwork
from zlink_trio.net.pump import Pump
from zlink_trio.net.tls import client_context, server_context

LARGE = bytes(range(256)) * 50_000


@pytest.fixture(params=["tcp", "tls"])
def listening(request, server_certificates):
    files = server_certificates
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.load_verify_locations(files.ca)

    @contextlib.asynccontextmanager
    async def listening(serve):
        """Gives a function that connects to ``serve``."""
        endpoint = Endpoint(request.param, "127.0.0.1", 0)
        tls = server_context(files.certificate, files.key) if endpoint.secure else None
        listener = Listener(SocketNetwork(), endpoint, serve, capacity=Capacity(10), tls=tls)
        pump = Pump(SocketNetwork())
        async with trio.open_nursery() as nursery:
            await nursery.start(pump.run)
            await nursery.start(listener.run)
            with contextlib.ExitStack() as opened, trio.fail_after(30):

                async def connect():
                    connection = await dial(pump, listener.endpoint, trusting)
                    opened.callback(connection.abort)
                    return connection

                yield connect
            nursery.cancel_scope.cancel()

    return listening


async def read_all(connection):
    parts = []
    while data := await connection.receive():
        parts.append(data)
    return b"".join(parts)


async def test_the_writes_of_one_pass_arrive_as_one(listening):
    async def serve(connection):
        for _ in range(100):
            connection.write(b"ab")
        assert connection.unsent == 200
        await connection.receive()

    async with listening(serve) as connect:
        assert await (await connect()).receive() == b"ab" * 100


async def test_order_holds_through_a_stall_and_a_close(listening):
    servers, drained = [], []

    async def serve(connection):
        connection.on_drained = lambda: drained.append(connection.unsent)
        connection.write(b"first")
        connection.send(LARGE)
        connection.write(b"queued")
        connection.send(b"last")
        connection.close()
        connection.write(b"dropped")
        servers.append(connection)

    async with listening(serve) as connect:
        client = await connect()
        [server] = await until(lambda: servers)
        assert server.stalled
        assert 0 < server.unsent < len(LARGE)
        assert await read_all(client) == b"first" + LARGE + b"queuedlast"
        assert (client.error, drained) == (None, [0])


async def test_a_peer_that_takes_nothing_is_cut_off(listening):
    errors = []

    async def serve(connection):
        connection.stall_timeout = 0.05
        connection.send(LARGE)
        await connection.receive()
        errors.append(connection.error)

    async with listening(serve) as connect:
        await connect()
        assert isinstance((await until(lambda: errors))[0], TimeoutError)


@pytest.mark.parametrize("grow", ["write", "withhold"])
async def test_past_the_total_backlog_the_peer_that_has_waited_longest_is_cut_off(listening, grow):
    backlogs, servers = Backlogs(3 * len(LARGE)), []

    async def serve(connection):
        connection.backlogs = backlogs
        connection.send(LARGE)
        servers.append(connection)
        await connection.drained()

    async with listening(serve) as connect:
        clients = []
        for _ in range(2):
            clients.append(await connect())
            await until(lambda: len(servers) == len(clients))
        reading, silent = servers
        taken, moved = 0, None
        while moved != [True, False]:
            before = [server.unsent for server in servers]
            taken += len(await clients[0].receive())
            moved = [server.unsent != was for server, was in zip(servers, before, strict=True)]
        room = backlogs.limit - backlogs.total
        assert 0 < room <= len(LARGE)
        getattr(reading, grow)(room if grow == "withhold" else bytes(room))
        assert (backlogs.total, silent.error) == (backlogs.limit, None)
        getattr(reading, grow)(room + 1 if grow == "withhold" else b"!")
        assert (silent.error.errno, reading.error) == (errno.ENOBUFS, None)
        backlogs.limit = 1
        assert (await read_all(clients[0])).startswith(LARGE[taken:])
        assert backlogs.total == 0


async def test_writing_to_a_peer_that_left_raises_nothing(listening):
    ended = trio.Event()

    async def serve(connection):
        while not connection.closing:
            connection.write(b"x")
            await trio.lowlevel.checkpoint()
        ended.set()

    async with listening(serve) as connect:
        client = await connect()
        await client.receive()
        client.abort()
        await ended.wait()
        assert await client.receive() == b""


async def test_a_cancelled_receive_loses_nothing_and_close_wakes_the_reader(listening):
    async def echo(connection):
        while data := await connection.receive():
            connection.send(data)

    async with listening(echo) as connect, trio.open_nursery() as nursery:
        client = await connect()
        with trio.move_on_after(0.01):
            await client.receive()
        client.send(b"a")
        await until(client.has_input)
        with trio.move_on_after(0):
            await client.receive()
        assert await client.receive() == b"a"
        nursery.start_soon(client.receive)
        await trio.testing.wait_all_tasks_blocked()
        client.close()


async def test_a_fault_ends_only_its_connection(listening, caplog):
    async def serve(connection):
        connection.send(b"%d" % (1 // int(await connection.receive())))

    async with listening(serve) as connect:
        for sent, answer in [(b"0", b""), (b"1", b"1")]:
            client = await connect()
            client.send(sent)
            assert await read_all(client) == answer
    assert "ZeroDivisionError" in caplog.text


def test_servers_together_leave_256_descriptors_but_each_admits_16(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (1024, 1024))
    monkeypatch.setattr(Capacity, "_in_process", set())
    first, second = Capacity(10_000), Capacity(10_000)
    assert [first.admit(object()) for _ in range(769)] == [True] * 768 + [False]
    assert [second.admit(object()) for _ in range(17)] == [True] * 16 + [False]


async def test_a_client_verifies_the_chain_and_the_name(server_certificates, nursery):
    async def greet(connection):
        connection.send(b"hello")

    files = server_certificates
    tls = server_context(files.certificate, files.key)
    pump = Pump(SocketNetwork())
    endpoint = Endpoint("tls", "localhost", 0)
    listener = Listener(pump.network, endpoint, greet, capacity=Capacity(10), tls=tls)
    await nursery.start(pump.run)
    await nursery.start(listener.run)
    by_address = attrs.evolve(listener.endpoint, host="127.0.0.1")
    trusting = client_context(files.ca)
    with pytest.raises(ssl.SSLCertVerificationError, match="issuer"):
        await dial(pump, by_address)
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        await dial(pump, listener.endpoint, trusting)
    client = await dial(pump, by_address, trusting)
    assert await read_all(client) == b"hello"
    await client.aclose()


async def test_feed_runs_in_the_readers_context_and_keeps_faults_to_the_reader(listening):
    whose, seen = contextvars.ContextVar("whose"), []

    async def serve(connection):
        def take(data):
            seen.append((whose.get(), data))
            connection.write(b"next")
            if data == b"fail":
                raise KeyError
            return data != b"stop"

        whose.set("reader")
        seen.append(await connection.feed(take))
        with pytest.raises(KeyError):
            await connection.feed(take)
        seen.append(await connection.feed(take))

    words = [b"one", b"two", b"stop", b"fail", b"last"]
    async with listening(serve) as connect:
        client = await connect()
        for word in words:
            client.send(word)
            assert await client.receive() == b"next"
        await client.aclose()
        await until(lambda: len(seen) == 7)
    taken = [("reader", word) for word in words]
    assert seen == [*taken[:3], True, *taken[3:], False]
