import socket

import attrs
import pytest
import trio

import zlink_trio as zl
from tests.streams.probe import Echo, Probe, Text
from tests.streams.rig import Journal, body, dial, serving
from tests.support.hosts import free_port, make_app, until
from zlink_trio import CloseReason

ANY_PORT = "tcp://127.0.0.1:0"


@pytest.mark.parametrize("transport", ["tcp", "ws", "http"])
async def test_a_drain_answers_accepted_requests_and_then_says_why(transport):
    journal = Journal()
    async with serving(Probe, journal) as edge:
        idle, busy = await edge.dial(transport), await edge.dial(transport)
        await busy.send("Hold", sequence=1)
        await until(lambda: "holding" in journal)
        edge.app.request_stop()
        assert await idle.closing() == (CloseReason.ServerDrain, "")
        with pytest.raises(ConnectionRefusedError):
            await dial(edge.url(transport))
        journal.gate.set()
        assert body(await busy.read()) == "done"
        assert await busy.closing() == (CloseReason.ServerDrain, "")
        assert busy.close_code == (None if transport == "tcp" else 1001)
        assert not (await edge.app.stop()).forced
    assert journal.count(CloseReason.ServerDrain) == 2


async def test_a_stuck_handler_forces_the_stop_but_its_client_is_told():
    def hurry(options):
        options.shutdown_timeout = 0.5

    journal = Journal()
    async with serving(Probe, journal, hurry) as edge:
        peer = await edge.dial()
        await peer.send("Hold", sequence=1)
        await until(lambda: "holding" in journal)
        edge.app.request_stop()
        assert await peer.closing() == (CloseReason.ServerDrain, "")
        assert (await edge.app.stop()).reason is zl.ForceReason.DEADLINE_EXCEEDED


async def test_a_client_that_never_reads_does_not_force_the_stop():
    journal = Journal()
    async with serving(Probe, journal, max_unsent_bytes=1 << 26) as edge:
        peer = await edge.dial(small_buffer=True)
        await peer.send("Blow", {"size": 60_000, "count": 200})
        await until(lambda: journal and journal.context._client.outbox.connection.stalled)
        assert not (await edge.app.stop()).forced


async def test_the_runtime_tells_each_nodes_ports():
    def configure(options):
        options.add_stream_node("a").listen(ANY_PORT).listen("ws://127.0.0.1:0").session(zl.Session)
        options.add_stream_node("b").session(zl.Session)
        options.http().listen(0).map_stream("/b", "b")

    async with make_app(configure).running() as app:
        runtime = app.get(zl.StreamRuntime)
        assert runtime.names == ("a", "b")
        assert [url.partition(":")[0] for url in runtime.urls("a")] == ["tcp", "ws"]
        assert not runtime.url("a").endswith(":0")
        assert "stream:a" in [check.name for check in app.health().report().checks]
        with pytest.raises(zl.InvalidOperation, match="name one"):
            runtime.url()
        with pytest.raises(zl.InvalidOperation, match="HttpRuntime"):
            runtime.url("b")
        with pytest.raises(zl.NotFound):
            runtime.urls("c")


async def test_a_taken_port_fails_the_start_and_frees_the_others():
    port = free_port()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = f"ws://127.0.0.1:{taken.getsockname()[1]}"

        def configure(options):
            node = options.add_stream_node("edge").session(zl.Session)
            node.listen(f"tcp://127.0.0.1:{port}").listen(busy)

        with pytest.raises(OSError, match=f"cannot listen on {busy}"):
            await make_app(configure).run()
    with pytest.raises(OSError, match="all attempts"):
        await trio.open_tcp_stream("127.0.0.1", port)


class Missing:
    pass


@attrs.frozen
class Odd:
    value: complex


class Broken(zl.Session):
    def __init__(self, missing: Missing): ...

    @zl.handler
    def first(self, request: Echo) -> Text: ...

    @zl.handler
    def second(self, request: Echo) -> Text: ...

    @zl.handler(name="Other")
    def wrong_reply(self, request: Echo) -> int: ...

    @zl.handler
    def nameless(self) -> None: ...

    @zl.handler(name="$zlink.mine")
    def reserved(self) -> None: ...

    @zl.handler
    def odd(self, message: Odd) -> None: ...

    @zl.actor_handler(client=True)
    def misplaced(self, message: Text) -> None: ...

    def on_disconnected(self, reason): ...


async def test_every_mistake_is_reported_before_any_bind(tls):
    def configure(options):
        def node(name, **settings):
            return options.add_stream_node(name, **settings).listen(ANY_PORT).session(zl.Session)

        node("")
        node("twice")
        node("twice").session(Probe)
        options.add_stream_node("bare")
        options.add_stream_node("broken").listen(ANY_PORT).session(Broken)
        options.add_stream_node("alien").listen("udp://a:1").listen("tcp://a:1/x").session(Text)
        node("keyless").listen("wss://127.0.0.1:0")
        node("plain").configure_tls(certificate_file=tls.pem, private_key_file=tls.pem)
        node("limits", max_connections=0, max_outstanding=1.5, heartbeat_interval="1")
        node("tight", heartbeat_timeout=0.5, max_payload_bytes=1 << 20, bind_timeout=3)
        node("origin", origins=["game.test"])
        node("origins", origins="https://game.test")
        options.http().listen(0).map_stream("/s", "ghost")

    with pytest.raises(zl.ConfigurationError) as raised:
        await make_app(configure).run()
    expected = [
        "needs a name",
        "'twice' is added twice",
        "takes one session class",
        "'bare' has no session class",
        "'bare' has no endpoint",
        "parameter 'missing' needs Missing",
        "Broken.first and Broken.second both handle 'Echo'",
        "Broken.wrong_reply returns int",
        "Broken.nameless has no message class",
        "is reserved",
        "Broken.odd",
        "Broken.misplaced",
        "on_disconnected(self)",
        "wrong scheme",
        "nor a path without WebSocket",
        "subclass of zl.Session, not Text",
        "set certificate_file",
        "no TLS listener",
        "max_connections must be a whole number above 0, not 0",
        "max_outstanding must be",
        "heartbeat_interval must be",
        "heartbeat_timeout must be longer",
        "raise max_unsent_bytes",
        "has a bind_timeout",
        "origin 'game.test' must be written as scheme://host",
        "origins must be a list",
        "add_stream_node('ghost')",
    ]
    assert [text for text in expected if text not in str(raised.value)] == []
    assert len(raised.value.problems) == len(expected)
