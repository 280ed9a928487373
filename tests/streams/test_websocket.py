import contextlib
import json

import httpx
import pytest
import trio
from websockets.exceptions import ConnectionClosedError
from websockets.trio.client import connect

import zlink_trio as zl
from tests.streams.probe import Probe
from tests.streams.rig import Journal, body, dial, failures, head, packet, serving
from tests.support.hosts import make_app, until
from zlink_trio import CloseReason, wire

ECHO = packet("Echo", {"text": "hi"}, 1)
both_listeners = pytest.mark.parametrize("transport", ["ws", "http"])


async def next_frame(socket):
    """A message must hold whole frames only, as the TypeScript connector needs."""
    while (message := await socket.recv()) == wire.PING:
        pass
    decoder = wire.FrameDecoder()
    decoder.feed(message)
    frame = decoder.next_frame()
    assert decoder.buffered == 0
    return frame


@pytest.mark.parametrize("transport", ["ws", "wss", "http"])
async def test_websockets_is_a_client_like_any_other(transport, tls):
    journal = Journal()
    async with serving(Probe, journal, tls=tls) as edge:
        options = {"proxy": None, "ssl": tls.context if transport == "wss" else None}
        async with connect(edge.url(transport), **options) as socket:
            await socket.send(ECHO)
            assert body(await next_frame(socket)) == {"text": "hi"}
            await socket.send([ECHO[:3], b"", ECHO[3:20], ECHO[20:] + ECHO[:9]])  # Fragments.
            await socket.send(ECHO[9:] + ECHO)
            assert [(await next_frame(socket)).sequence for _ in range(3)] == [1, 1, 1]
            await socket.send(packet("Echo", {"text": "é" * 10_000}, 2) * 3)
            for _ in range(3):
                assert body(await next_frame(socket)) == {"text": "é" * 10_000}
            with trio.fail_after(20):
                await (await socket.ping(b"anyone?")).wait()
            await socket.aclose(4321, "done")
            assert socket.close_code == 4321
        async with connect(edge.url(transport), **options) as socket:
            await socket.send("text")
            notice = wire.decode_closing((await next_frame(socket)).payload)
            assert notice == (CloseReason.ProtocolError, "send binary messages, not text")
            with pytest.raises(ConnectionClosedError):
                await socket.recv()
            assert socket.close_code == 1003
    assert [entry for entry in journal if entry != "connected"] == [
        CloseReason.ClientClose,
        CloseReason.ProtocolError,
    ]


async def test_a_ping_between_fragments_and_a_packet_before_the_close_both_count():
    journal = Journal()
    async with serving(Probe, journal) as edge:
        peer = await edge.dial("ws")
        ws, note = peer.websocket, packet("Note", {"text": "last words"})
        parts = [ws.send_data(note[:5], fin=False), ws.ping(b"?"), ws.send_data(note[5:])]
        await peer.stream.send_all(b"".join([*parts, ws.close(1000), b"ignored"]))
        assert await peer.read() is None
        assert (peer.pongs, peer.close_code) == ([b"?"], 1000)
    assert journal == ["connected", "last words", CloseReason.ClientClose]


@both_listeners
async def test_the_session_sees_the_handshake(transport):
    journal = Journal()
    async with serving(Probe, journal, lambda o: o.http().trust_proxies("127.0.0.1")) as edge:
        url = f"{edge.url(transport).removesuffix('/stream')}/stream?token=a%20b&x="
        peer = await edge.dial(transport, handshake=False)
        request = head(url, Cookie="sid=7", X_Forwarded_For="203.0.113.9")
        status, response = await peer.exchange(request)
        assert (status, "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=" in response) == (101, True)  # RFC 6455 1.3
        seen = (await until(lambda: journal and journal.context)).handshake
        assert (seen.path, dict(seen.query)) == ("/stream", {"token": "a b", "x": ""})
        assert (seen.headers["COOKIE"], seen.cookies) == ("sid=7", {"sid": "7"})
        assert seen.client_address == "203.0.113.9"


@both_listeners
async def test_no_handshake_ends_the_listener(transport, caplog):
    async with serving(Probe, Journal()) as edge:
        url = edge.url(transport)
        cases = [
            (head(url, Connection="keep-alive, UPGRADE", Upgrade="WebSocket"), {101}),
            (head(url, Host="höst"), {101, 400}),
            (head(url, Sec_WebSocket_Protocol="çhat"), {101}),
            (head(url, Sec_WebSocket_Extensions="permessage-deflate; ;="), {101}),
            (head(url, Origin="http://[", Host="]"), {400, 403}),
            (head(url, Origin="http://" + "ü" * 300), {403}),
            (head(url, Upgrade=None), {426}),
            (head(url, Upgrade="h2c"), {426}),
            (head(url, "POST"), {405, 426}),
            (head(url, Connection=None), {400}),
            (head(url, Host=None), {400}),
            (head(url, Sec_WebSocket_Version="8"), {426}),
            (head(url, Sec_WebSocket_Key=None), {400}),
            (head(url, Sec_WebSocket_Key="kéy"), {400}),
            (head(url, Cookie="x" * 70_000), {431}),
            (head(url + "?a=%ff"), {400}),
            (head(url).replace(b"\r\n", b"\n"), {400}),
            (b"\x16\x03\x01\x02\x00\x01", {400}),
            (b"\x00\xff\r\n\r\n", {400}),
        ]
        for request, expected in cases:
            peer = await edge.dial(transport, handshake=False)
            assert (await peer.exchange(request))[0] in expected, request[:300]
            await peer.aclose()
        for cut in (0, 10):
            peer = await edge.dial(transport, handshake=False)
            await peer.stream.send_all(head(url)[:cut])
            await peer.aclose()
        assert await (await edge.dial(transport)).call("Echo", {"text": ""}) == {"text": ""}
    assert not failures(caplog.records)


@both_listeners
async def test_bytes_right_behind_the_handshake_belong_to_the_stream(transport):
    async with serving(Probe, Journal()) as edge:
        request = head(edge.url(transport))
        eager, stray = [await edge.dial(transport, handshake=False) for _ in range(2)]
        await stray.exchange(request + b"\x00")
        await stray.write(ECHO)
        assert (await stray.closing())[0] is CloseReason.ProtocolError
        await eager.exchange(request + bytes([0x82, 0x80 | len(ECHO), 0, 0, 0, 0]) + ECHO)
        assert body(await eager.read()) == {"text": "hi"}


@both_listeners
@pytest.mark.parametrize(
    ("origins", "allowed", "refused"),
    [
        (
            [],
            [None, "http://game.test", "https://GAME.test:8443"],
            ["https://evil.test", "https://game.test.evil.test", "http://game.test@evil.test"],
        ),
        ([], [], ["null", "", "game.test", "https://evil.test/game.test", "https://a.game.test"]),
        (
            ["HTTPS://Shop.test:443/", "http://bücher.test:81", "capacitor://localhost", "null"],
            ["https://shop.test", "http://xn--bcher-kva.test:81", "capacitor://localhost", "null"],
            ["http://shop.test", "https://shop.test:444"],
        ),
        (["*"], ["https://anyone.test", "null"], []),
    ],
)
async def test_the_origin_check(transport, origins, allowed, refused):
    journal = Journal()
    async with serving(Probe, journal, origins=origins) as edge:
        for origin in allowed + refused:
            peer = await edge.dial(transport, handshake=False)
            request = head(edge.url(transport), Host="game.test:9000", Origin=origin)
            assert (await peer.exchange(request))[0] == (101 if origin in allowed else 403), origin
    assert journal.count("connected") == len(allowed)


async def test_middleware_guards_an_upgrade_and_hands_state_to_the_session():
    class Guard:
        def before(self, context: zl.HttpContext):
            if context.request.query_values.get("token") != "s3":
                raise zl.HttpError(401, "log in first")
            context.request.state["user"] = "ada"
            context.response_headers["Set-Cookie"] = "seen=1"

    journal = Journal()

    def guard(options):
        options.http().use(Guard).map_stream("/rooms/{room}", "edge")

    async with serving(Probe, journal, guard) as edge:
        url = edge.url("http").replace("/stream", "/rooms/7")
        peer = await edge.dial("http", handshake=False)
        assert (await peer.exchange(head(url)))[0] == 401
        peer = await edge.dial("http", handshake=False)
        status, response = await peer.exchange(head(url + "?token=s3"))
        assert (status, "Set-Cookie: seen=1" in response) == (101, True)
        assert await peer.call("Echo", {"text": ""}) == {"text": ""}
        seen = journal.context.handshake
        assert (seen.state, seen.route_values) == ({"user": "ada"}, {"room": "7"})
        assert journal == ["connected"]


async def test_a_listener_with_a_path_serves_only_that():
    def configure(options):
        options.add_stream_node("edge").listen("ws://127.0.0.1:0/play").session(zl.Session)

    async with make_app(configure).running() as app:
        url = app.get(zl.StreamRuntime).url()
        for target, status in ((url + "?a=1", 101), (url + "s", 404)):
            async with contextlib.aclosing(await dial(url, handshake=False)) as peer:
                assert (await peer.exchange(head(target)))[0] == status
        assert json.loads(peer.rest)["error"] == "not_found"


async def test_the_browser_connector_is_served_by_one_call():
    async with (
        serving(Probe, Journal(), lambda o: o.http().map_connector("/zlink.js")) as edge,
        httpx.AsyncClient(trust_env=False, verify=False) as http,
    ):
        response = await http.get(f"{edge.app.get(zl.HttpRuntime).url}/zlink.js")
    assert response.headers["content-type"].startswith("text/javascript")
    assert "export " in response.text
