"""Both connectors against a real stream node."""

import contextlib

import attrs
import pytest
import trio
import trustme
from google.protobuf.wrappers_pb2 import StringValue

import zlink_trio as zl
from tests.support.browser import in_browser
from tests.support.hosts import free_port, make_app, until
from zlink_trio import wire
from zlink_trio.connector import CloseReason, Reconnect, open_connector
from zlink_trio.testing import cluster

SCHEMES = ["tcp", "tls", "ws", "wss"]


@attrs.frozen
class Seen:
    text: str
    content_type: str
    metadata: dict[str, str]
    headers: dict[str, str]


@attrs.frozen
class Show(zl.Request[Seen]):
    text: str


@attrs.frozen
class Shout:
    text: str


@attrs.frozen
class Refuse(zl.Request[None]):
    really: bool


class Mirror(zl.Session):
    @zl.handler
    def shout(self, message: Shout) -> None:
        self.context.push(Shout(message.text.upper()), compress=True)

    @zl.handler
    def refuse(self, request: Refuse) -> None:
        if request.really:
            raise zl.Rejected("not you")

    @zl.handler
    def protobuf(self, request: StringValue) -> StringValue:
        return StringValue(value=request.value[::-1])

    def on_packet(self, packet):
        if packet.name == "Reverse":
            return packet.payload[::-1]
        if packet.name != "Show":
            return super().on_packet(packet)
        headers = dict(self.context.handshake.headers)
        return Seen(packet.decode(Show).text, packet.content_type, dict(packet.metadata), headers)


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "a.pem")
    return folder


@pytest.fixture
def urls():
    return {scheme: f"{scheme}://127.0.0.1:{free_port()}" for scheme in [*SCHEMES, "http"]}


@pytest.fixture
def serving(urls, pems):
    def configure(options):
        options.codecs().add_msgpack()
        node = options.add_stream_node("edge").session(Mirror)
        node.configure_tls(certificate_file=pems / "a.pem", private_key_file=pems / "a.pem")
        for scheme in SCHEMES:
            node.listen(urls[scheme])
        http = options.http().listen(urls["http"]).map_stream("/stream", "edge")
        http.map_content("/", "<!doctype html>", "text/html")
        http.map_connector("/zlink.js")

    return lambda: make_app(configure).running()


@pytest.mark.parametrize("scheme", SCHEMES)
async def test_requests_pushes_and_errors_on_every_transport(serving, urls, pems, scheme):
    trust = {"ca_file": pems / "ca.pem"} if scheme in ("tls", "wss") else {}
    async with serving(), open_connector(urls[scheme], **trust) as client:
        for text in ("값", "long " * 12_000):
            seen = await client.request(Show(text), metadata={"locale": "ko-KR"})
            assert (seen.text, seen.metadata) == (text, {"locale": "ko-KR"})
            await client.send(Shout(text), compress=True)
            assert await client.wait_for(Shout) == Shout(text.upper())
        with pytest.raises(zl.Rejected, match="not you"):
            await client.request(Refuse(True))
        with pytest.raises(zl.NotFound):
            await client.request(Refuse(True), name="Unknown")
        with pytest.raises(zl.CapacityExceeded, match="65536"):
            await client.request(Show("x" * 70_000))
        with pytest.raises(zl.ProtocolError, match="reply to 'Show'") as misread:
            await client.request(Show(""), reply=Refuse)
        assert misread.value.may_have_run
        assert await client.request(Refuse(False)) is None


async def test_all_four_codecs(serving, urls):
    codecs = zl.Codecs().add_msgpack()
    async with serving(), open_connector(urls["tcp"], codecs=codecs) as client:
        for content_type in wire.CONTENT_TYPES[1:3]:
            seen = await client.request(Show("a"), content_type=content_type)
            assert (seen.text, seen.content_type) == ("a", content_type)
        assert await client.request(b"\0\xff", name="Reverse", reply=bytes) == b"\xff\0"
        assert (await client.request(StringValue(value="ab"), reply=StringValue)).value == "ba"


@pytest.mark.parametrize("scheme", ["tls", "wss"])
async def test_an_unknown_authority_or_a_wrong_name_is_refused(serving, urls, pems, scheme):
    misnamed = urls[scheme].replace("127.0.0.1", "localhost")
    async with serving():
        for url, trust in ((urls[scheme], {}), (misnamed, {"ca_file": pems / "ca.pem"})):
            with pytest.raises(zl.Unavailable, match="certificate verify failed"):
                async with open_connector(url, **trust):
                    pytest.fail("not connected")


async def test_headers_reach_a_node_on_the_http_port(serving, urls):
    url = urls["http"].replace("http", "ws") + "/stream?name=é x"
    async with serving(), open_connector(url, headers={"Authorization": "Bearer a"}) as client:
        assert (await client.request(Show(""))).headers["authorization"] == "Bearer a"


async def test_a_failed_one_way_packet_reaches_on_error(serving, urls):
    errors = []
    async with serving(), open_connector(urls["ws"], on_error=errors.append) as client:
        await client.send(Refuse(True))
        await until(lambda: errors)
    assert [(type(error), error.message) for error in errors] == [(zl.Rejected, "not you")]


async def test_a_client_rides_out_a_restart(serving, urls):
    ends = []

    async def greet(client):
        await client.send(Shout("hello"))

    async with contextlib.AsyncExitStack() as stack:
        first = await stack.enter_async_context(serving())
        async with open_connector(
            urls["ws"],
            on_connected=greet,
            on_disconnected=ends.append,
            reconnect=Reconnect(first=0.01, longest=0.05),
        ) as client:
            shouts = client.pushes(Shout)
            assert await anext(shouts) == Shout("HELLO")
            await first.stop()
            async with serving():
                assert await anext(shouts) == Shout("HELLO")
                assert [end.reason for end in ends] == [CloseReason.ServerDrain]


async def test_the_browser_connector(serving, urls):
    script = """async () => {
      const client = await (await import("/zlink.js")).connect("/stream");
      const text = "값 ".repeat(9000);
      const options = { metadata: { a: "값" }, compress: true };
      const seen = await client.request("Show", { text }, options);
      client.send("Shout", { text: "hi ".repeat(999) });
      return [
        seen.text === text,
        seen.metadata,
        (await client.waitFor("Shout")).text === "HI ".repeat(999),
        [...(await client.request("Reverse", Uint8Array.of(1, 2)))],
        await client.request("Refuse", { really: false }),
        await client.request("Refuse", { really: true }).catch((e) => [e.code, e.message]),
      ];
    }"""
    async with serving():
        got = await in_browser(lambda browser: browser.open(urls["http"]).evaluate(script))
    assert got == [True, {"a": "값"}, True, [2, 1], None, ["Rejected", "not you"]]


async def test_a_server_that_turns_clients_away_is_not_hammered(autojump_clock):
    visits = []

    class Doorman(zl.Session):
        def on_connected(self):
            visits.append(trio.current_time())
            raise zl.Rejected("not tonight")

    def configure(options):
        options.add_stream_node("edge").listen("tcp://127.0.0.1:9000").session(Doorman)

    async with cluster(configure, nodes=1) as nodes:
        await nodes.connect(reconnect=True, on_error=lambda error: None)
        await trio.sleep(60)
        assert 12 < len(visits) < 32


async def test_it_gives_up_after_its_attempts(autojump_clock):
    def configure(options):
        options.add_stream_node("edge").listen("tcp://127.0.0.1:9000").session(Mirror)

    async with cluster(configure, nodes=1) as nodes:
        client = await nodes.connect(reconnect=Reconnect(first=8, longest=8, attempts=3))
        await nodes.nodes[0].crash()
        crashed = trio.current_time()
        ended = await client.wait_closed()
        assert 12 <= trio.current_time() - crashed <= 24
        assert ended.reason is CloseReason.TransportError
        assert "cannot connect" in str(ended.__cause__)
