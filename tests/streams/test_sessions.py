import contextlib

import msgpack
import pytest
import trio
from google.protobuf.wrappers_pb2 import StringValue

import zlink_trio as zl
from tests.streams.probe import Echo, Probe, Text
from tests.streams.rig import Journal, body, failures, packet, serving
from tests.support.hosts import until
from zlink_trio import CloseReason, wire
from zlink_trio.connector import open_connector


@pytest.mark.parametrize("transport", ["tcp", "tls", "ws", "wss", "http"])
async def test_a_session_lives_on_each_transport(transport, tls):
    journal = Journal()
    async with serving(Probe, journal, tls=tls) as edge:
        trust = tls.context if transport in ("tls", "wss") else None
        async with open_connector(edge.url(transport), ssl_context=trust) as client:
            assert await client.request(Echo("안녕")) == Text("안녕")
            assert await client.request(Echo("x" * 60_000)) == Text("x" * 60_000)
            await client.send(Text("noted"), name="Note")
            await until(lambda: "noted" in journal)
            assert edge.sessions == 1
            assert journal.context.handshake.transport == transport.replace("http", "ws")
            assert journal.context.handshake.client_address == "127.0.0.1"
            journal.context.push(Text("from outside"))
            assert await client.wait_for(Text) == Text("from outside")
        await until(lambda: edge.sessions == 0)
        journal.context.push(Text("too late"))
    assert journal == ["connected", "noted", CloseReason.ClientClose]


async def test_callbacks_run_in_series_and_other_sessions_go_on():
    journal = Journal()
    async with serving(Probe, journal) as edge:
        peer = await edge.dial()
        await peer.write(packet("Hold", sequence=1) + packet("Note", {"text": "next"}))
        await until(lambda: "holding" in journal)
        assert await (await edge.dial()).call("Echo", {"text": "hi"}) == {"text": "hi"}
        await peer.stream.send_eof()
        journal.gate.set()
        assert body(await peer.read()) == "done"
        await until(lambda: edge.sessions == 1)
        assert journal[-3:] == ["released", "next", CloseReason.ClientClose]


class Wallet:
    pass


async def test_each_connection_has_one_scope_that_closes_after_on_disconnected():
    journal = Journal()

    @contextlib.asynccontextmanager
    async def wallet():
        yield Wallet()
        journal.append("wallet closed")

    class Shop(zl.Session):
        def __init__(self, wallet: Wallet):
            self.wallet = wallet

        @zl.handler(name="Which")
        def which(self, wallet: Wallet, context: zl.MessageContext) -> list[str]:
            assert wallet is self.wallet
            return [str(id(wallet)), self.context.id, context.metadata["locale"]]

        def on_disconnected(self):
            journal.append("disconnected")

    async with serving(Shop, lambda o: o.services().add_scoped(Wallet, wallet)) as edge:
        one, two = await edge.dial(), await edge.dial()
        first, second = [await p.call("Which", metadata={"locale": "ko"}) for p in (one, two)]
        assert first == await one.call("Which", metadata={"locale": "ko"})
        assert [a == b for a, b in zip(first, second, strict=True)] == [False, False, True]
        await one.aclose()
        await until(lambda: len(journal) == 2)
        assert journal == ["disconnected", "wallet closed"]


async def test_failures_are_answered_without_internals_and_the_session_lives(caplog):
    async with serving(Probe, Journal()) as edge:
        peer = await edge.dial()
        assert await peer.error("Crash") == ("InternalFailure", "internal error")
        assert await peer.error("Refuse") == ("Rejected", "not today")
        assert (await peer.error("Nope"))[0] == "NotFound"
        code, message = await peer.error("Echo", {"text": 5})
        assert (code, message.startswith("text: expected str")) == ("ProtocolError", True)
        for payload in (b"", b"{", b"\xff\xfe", b"[" * 60_000):
            assert (await peer.error("Echo", payload))[0] == "ProtocolError"
        assert (await peer.error("Echo", b"\x00", codec=wire.PROTOBUF))[0] == "ProtocolError"
        assert await peer.call("Echo", b'\xef\xbb\xbf{"text":"bom"}') == {"text": "bom"}
    assert [r.getMessage() for r in failures(caplog.records)] == ["Probe.crash failed"]


async def test_a_one_way_packet_that_fails_gets_an_error_without_a_sequence():
    async with serving(Probe, Journal()) as edge:
        peer = await edge.dial()
        await peer.write(packet("Nope") + packet("Note", {}) + packet("Echo", {"text": "unheard"}))
        errors = [await peer.read(), await peer.read()]
        assert [(e.kind, e.sequence, body(e)["code"]) for e in errors] == [
            (wire.ERROR, 0, "NotFound"),
            (wire.ERROR, 0, "ProtocolError"),
        ]
        assert await peer.call("Note", {"text": "asked"}) is None


async def test_a_reply_that_cannot_be_encoded_is_the_servers_fault():
    class Sloppy(zl.Session):
        @zl.handler
        def echo(self, request: Echo) -> Text:
            return Text(object())

    async with serving(Sloppy) as edge:
        error = await (await edge.dial()).error("Echo", {"text": ""})
    assert error == ("InternalFailure", "internal error")


async def test_all_four_codecs():
    class Polyglot(Probe):
        @zl.handler(name="Proto")
        def proto(self, request: StringValue) -> StringValue:
            return StringValue(value=request.value.upper())

        @zl.handler(name="Raw")
        def raw(self, request: bytes) -> bytes:
            self.context.push(request, name="Copy")
            return request[::-1]

    async with serving(Polyglot, Journal(), lambda o: o.codecs().add_msgpack().add_protobuf()) as e:
        peer = await e.dial()
        assert (await peer.ask("Echo", {"text": "a"})).codec == wire.JSON
        reply = await peer.ask("Echo", msgpack.packb({"text": "b"}), codec=wire.MSGPACK)
        assert (reply.codec, msgpack.unpackb(reply.payload)) == (wire.MSGPACK, {"text": "b"})
        proto = StringValue(value="c").SerializeToString()
        reply = await peer.ask("Proto", proto, codec=wire.PROTOBUF)
        assert (reply.codec, StringValue.FromString(reply.payload).value) == (wire.PROTOBUF, "C")
        await peer.send("Raw", b"\x00\xff", sequence=9, codec=wire.RAW)
        frames = [await peer.read(), await peer.read()]
        assert [(f.name, f.codec, f.payload) for f in frames] == [
            ("Copy", wire.RAW, b"\x00\xff"),
            ("", wire.RAW, b"\xff\x00"),
        ]


async def test_compression_is_on_request():
    async with serving(Probe, Journal()) as edge:
        peer = await edge.dial()
        text = {"text": "la" * 5000}
        for compress in (False, True):
            reply = await peer.ask("Echo", text, compress=compress)
            assert (reply.compressed, body(reply)) == (compress, text)
            await peer.send("Blow", {"size": 5000, "compress": compress})
            pushed = await peer.read()
            assert (pushed.compressed, body(pushed)) == (compress, {"text": "x" * 5000})


async def test_on_packet_takes_what_no_handler_matches():
    class Raw(Probe):
        async def on_packet(self, packet):
            if packet.name == "Typed":
                return Text(packet.decode(Text).text * 2)
            self.journal.append((packet.name, packet.is_request, dict(packet.metadata)))
            return packet.payload

    journal = Journal()
    async with serving(Raw, journal) as edge:
        peer = await edge.dial()
        await peer.send("채팅", b"1", codec=wire.RAW, metadata={"k": "v"})
        assert (await peer.ask("Any", b"\xfe", codec=wire.RAW)).payload == b"\xfe"
        assert await peer.call("Typed", {"text": "a"}) == {"text": "aa"}
        assert (await peer.error("Typed", {}))[0] == "ProtocolError"
        assert await peer.call("Echo", {"text": "b"}) == {"text": "b"}
        assert journal[1:] == [("채팅", False, {"k": "v"}), ("Any", True, {})]


@pytest.mark.parametrize("transport", ["tcp", "ws"])
async def test_close_lets_the_reply_out_first_and_takes_no_more_packets(transport):
    journal = Journal()
    async with serving(Probe, journal) as edge:
        peer = await edge.dial(transport)
        await peer.write(packet("Logout", sequence=1) + packet("Note", {"text": "late"}))
        assert body(await peer.read()) == "bye"
        assert await peer.closing() == (CloseReason.ClientClose, "see you")
    assert journal == ["connected", CloseReason.ClientClose]


@pytest.mark.parametrize(
    ("error", "told"), [(zl.Rejected("no token"), "no token"), (OSError("db1"), "internal error")]
)
async def test_on_connected_can_turn_a_client_away(error, told):
    class Bouncer(Probe):
        async def on_connected(self):
            await self.journal.gate.wait()
            raise error

    journal = Journal()
    async with serving(Bouncer, journal) as edge:
        peer = await edge.dial()
        await peer.send("Note", {"text": "sneaked in"})
        journal.gate.set()
        assert body(await peer.read())["message"] == told
        assert await peer.closing() == (CloseReason.ClientClose, told)
    assert journal == []


async def test_the_constructor_has_the_context_and_its_failure_is_logged_as_its_own(caplog):
    class Eager(zl.Session):
        def __init__(self):
            self.context.push(Text(self.context.handshake.transport))
            raise KeyError

    async with serving(Eager) as edge:
        peer = await edge.dial("ws")
        assert await peer.push() == ("Text", {"text": "ws"})
        assert body(await peer.read())["code"] == "InternalFailure"
        await peer.closing()
    assert [r.getMessage() for r in failures(caplog.records)] == ["the constructor of Eager failed"]


async def test_a_failing_on_disconnected_is_logged_and_harms_nobody(caplog):
    class Clumsy(Probe):
        def on_disconnected(self):
            raise RuntimeError

    async with serving(Clumsy, Journal()) as edge:
        await (await edge.dial("ws")).aclose()
        await until(lambda: "Clumsy.on_disconnected failed" in caplog.messages)
        assert await (await edge.dial()).call("Echo", {"text": ""}) == {"text": ""}


async def test_binding_without_a_mesh_is_not_configured():
    class Lonely(zl.Session):
        @zl.handler(name="Bind")
        async def bind(self) -> None:
            await self.context.bind(zl.ActorRef("a", "t", "g", "m", "n"))

    async with serving(Lonely) as edge:
        assert await (await edge.dial()).error("Bind") == (
            "NotConfigured",
            "this host has no actors",
        )


async def test_a_ping_is_answered_and_a_silent_client_is_closed():
    journal = Journal()
    async with serving(Probe, journal, heartbeat_interval=0.05, heartbeat_timeout=0.5) as edge:
        peer = await edge.dial()
        peer.answers_pings = False
        began = trio.current_time()
        await peer.write(wire.PING)
        assert (await peer.read()).name == wire.PONG_NAME
        assert await peer.closing() == (CloseReason.HeartbeatTimeout, "")
        assert trio.current_time() - began >= 0.5
        assert peer.pings >= 8
    assert journal[-1] is CloseReason.HeartbeatTimeout


async def test_neither_listening_nor_a_long_handler_trips_the_heartbeat():
    journal = Journal()
    async with serving(Probe, journal, heartbeat_interval=0.02, heartbeat_timeout=0.8) as edge:
        listener = await edge.dial()
        await until(lambda: journal)
        context = journal.context
        waiter = await edge.dial()
        waiter.answers_pings = False

        async def release_later():
            await until(lambda: min(listener.pings, waiter.pings) > 45)
            context.push(Text("still here"))
            journal.gate.set()

        async with trio.open_nursery() as tasks:
            tasks.start_soon(release_later)
            tasks.start_soon(listener.push)
            assert await waiter.call("Hold") == "done"
        assert context.close_reason is None


async def test_a_client_that_vanishes_during_a_handler_is_noticed():
    journal = Journal()
    async with serving(Probe, journal, heartbeat_interval=0.02) as edge:
        peer = await edge.dial()
        await peer.send("Hold")
        await until(lambda: "holding" in journal)
        await peer.aclose()
        assert await until(lambda: journal.context.close_reason) is CloseReason.TransportError
        journal.gate.set()
    assert journal[-2:] == ["released", CloseReason.TransportError]
