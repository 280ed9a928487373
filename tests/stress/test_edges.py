"""Each limit takes what is exactly at it, and refuses one more without harm."""

import contextlib

import pytest
import trio

import zlink_trio as zl
from tests.streams.rig import head, serving
from tests.support.hosts import make_app, until
from tests.support.web import request
from zlink_trio.connector import open_connector

LIMIT = 100_000


async def size(body: bytes) -> int:
    return len(body)


def chunked(body):
    halves = body[:7], body[7:], b""
    start = request("POST /", "Transfer-Encoding: chunked")
    return start + b"".join(b"%x\r\n%b\r\n" % (len(half), half) for half in halves)


@pytest.mark.parametrize("form", [chunked, lambda body: request("POST /", body=body)])
async def test_the_default_limit_on_a_body(web_server, form):
    async with web_server(lambda http: http.map_post("/", size)) as web:
        assert (await web.ask(form(bytes(1 << 20)))).json() == 1 << 20
        assert (await web.ask(form(bytes((1 << 20) + 1)))).status == 413


async def test_stalled_uploads_hold_a_bounded_amount_and_keep_no_small_one_out(web_server):
    def routes(http):
        http.map_post("/", size).limits(max_body_bytes=1000, max_upload_bytes=1998)

    async def begin(sent, missing):
        client = await web.connect()
        await client.send(request("POST /", f"Content-Length: {sent + missing}") + bytes(sent))
        await web.client.post("/", content=b"a")  # By its answer, the other has been read.
        return client

    async with web_server(routes) as web:
        for _ in range(2):
            stalled = [await begin(999, 1), await begin(999, 1)]
            refusal = await (await begin(1, 1)).reply()
            assert (refusal.status, refusal.json()["error"]) == (503, "capacity_exceeded")
            assert (await (await begin(0, 5)).ask(b"small")).json() == 5
            assert (await stalled[0].ask(b"!")).json() == 1000
            await stalled[1].stream.send_eof()
            assert (await stalled[1].reply()).status == 400


@pytest.mark.parametrize("transport", ["ws", "http"])
async def test_the_limit_on_a_websocket_handshake(transport):
    async with serving(zl.Session) as edge:
        room = 64 * 1024 - len(head(edge.url(transport), X=""))
        for padding, status in ((room, 101), (room + 1, 431)):
            peer = await edge.dial(transport, handshake=False)
            assert (await peer.exchange(head(edge.url(transport), X="x" * padding)))[0] == status


def resized(body):
    """The same size back, or one byte more if the first byte asks for it."""
    return body + b"!" * body[0]


async def resize(body: bytes) -> bytes:
    return resized(body)


class Resizer(zl.Spot):
    @zl.handler
    def resize(self, body: bytes) -> bytes:
        return resized(body)


class Player(zl.Actor):
    pass


class Lobby(zl.EntrySpot):
    @zl.actor_handler(client=True)
    def resize(self, player: Player, body: bytes) -> bytes:
        return resized(body)


class Gateway(zl.Session):
    def __init__(self, actors: zl.ActorManager) -> None:
        self._actors = actors

    async def on_connected(self):
        await self.context.bind((await self._actors.get_or_create("player", "p")).ref)


@contextlib.asynccontextmanager
async def two_nodes(heard):
    """The caller's limit is the default. The server's, which is smaller, applies to both."""
    store = zl.MemoryStore()

    async def hear(event: bytes) -> None:
        heard.append(len(event))

    def common(options):
        options.add_location_store(store, poll_interval=0.05)
        options.messaging().secret = "a secret of the test's"

    def server(options):
        options.messaging().max_message_bytes = LIMIT
        mesh = options.add_route_mesh("m").set_routing_id("s").add_handler(resize)
        mesh.channel("near").server().add_handler(resize)
        mesh.add_instance_spot_factory("resizer", Resizer)
        mesh.add_entry_spot(Lobby).add_actor_factory("player", Player)
        options.add_client_server_channel("remote").server().add_handler(resize)
        options.add_fanout_channel("news").enable_subscriber().add_handler(hear)

    def caller(options):
        options.add_route_mesh("m").channel("near").client()
        options.add_client_server_channel("remote").client()
        options.add_fanout_channel("news").enable_publisher()
        edge = options.add_stream_node("edge", max_payload_bytes=LIMIT)
        edge.listen("tcp://127.0.0.1:0").session(Gateway)

    async with make_app(common, server).running(), make_app(common, caller).running() as app:
        await until(lambda: app.get(zl.FanoutRuntime).status("news").subscribers)
        yield app


async def test_the_limits_on_a_message_its_reply_and_its_metadata():
    heard = []
    async with two_nodes(heard) as app:
        channels, routes = app.get(zl.ChannelClient), app.get(zl.RouteClient)
        for call in (
            lambda body, **more: channels.request("near", body, reply=bytes, **more),
            lambda body, **more: channels.request("remote", body, reply=bytes, **more),
            lambda body, **more: routes.request("m", "s", body, reply=bytes, **more),
        ):
            for body, ran in ((bytes(LIMIT + 1), False), (b"\1" * LIMIT, True)):
                with pytest.raises(zl.CapacityExceeded) as caught:
                    await call(body)
                assert caught.value.may_have_run == ran
            with pytest.raises(zl.ProtocolError):
                await call(b"\0", metadata={"k": "v" * 1024})
            assert await call(bytes(LIMIT), metadata={"k": "v" * 1000}) == bytes(LIMIT)

        spots = app.get(zl.SpotClient)
        for length in (LIMIT, 2 << 20, LIMIT):
            with pytest.raises(zl.CapacityExceeded) if length > LIMIT else contextlib.nullcontext():
                reply = await spots.request("r", bytes(length), reply=bytes, activate="resizer")
                assert len(reply) == LIMIT

        publish = app.get(zl.FanoutClient).publish
        with pytest.raises(ValueError, match="255"):
            await publish("news", b"", topic="t" * 256)
        await publish("news", bytes(LIMIT + 1))
        await publish("news", bytes(LIMIT), topic="t" * 255)
        assert await until(lambda: heard) == [LIMIT]
        assert app.get(zl.FanoutRuntime).status("news").dropped == 1


async def test_a_payload_at_the_limit_reaches_an_actor_on_another_node():
    async with two_nodes([]) as app:
        url = app.get(zl.StreamRuntime).url()
        async with open_connector(url, reconnect=False, max_payload=2 * LIMIT) as client:
            with pytest.raises(zl.CapacityExceeded):
                await client.request(b"\1" * LIMIT, name="bytes", reply=bytes)
            assert await client.request(bytes(LIMIT), name="bytes", reply=bytes) == bytes(LIMIT)
            await client.send(bytes(LIMIT + 1), name="bytes")
            with trio.fail_after(20):
                assert (await client.wait_closed()).reason is zl.CloseReason.ProtocolError
