"""What the fuzzer feeds. Each target takes any bytes, and raises only if it has found a fault.

The ``async`` ones give a check that talks to real hosts in memory, on a clock that only it moves.
"""

import contextlib
import itertools
import json
import logging
import re
from math import inf

import h11
import httptools
import trio
import trio.testing
from wsproto.frame_protocol import FrameProtocol, Opcode, ParseFailed

import zlink_trio as zl
from tests.streams.rig import failures, head, packet
from tests.stress import game
from tests.stress.tamper import tampering
from tests.support.web import request
from zlink_trio import wire
from zlink_trio.mesh import wire as mesh_wire
from zlink_trio.net.endpoints import parse_endpoint
from zlink_trio.testing import cluster
from zlink_trio.testing.transport import MemoryTransport
from zlink_trio.wire import websocket

CUT = b"\xfe\xfe"
"""In an input, where one read or one message ends and the next begins."""


def frames(data):
    """Wherever the input is cut, the frames and the verdict are the same."""

    def decode(pieces):
        decoder, found = wire.FrameDecoder(4096), []
        try:
            for piece in pieces:
                decoder.feed(piece)
                for frame in decoder:
                    found.append(frame)
        except zl.ProtocolError as error:
            return found, str(error)
        return found, decoder.buffered

    pieces = data.split(CUT)
    outcome = decode(pieces)
    assert outcome == decode([b"".join(pieces)])
    for frame in outcome[0]:
        assert len(frame.payload) <= 4096
        wire.decode_error(frame.payload)
        with contextlib.suppress(zl.ProtocolError):
            wire.decode_closing(frame.payload)


def websocket_frames(data):
    """The same for WebSocket, and wsproto reads the same payload."""

    def decode(pieces):
        pings = []
        reader = websocket.WebSocketReader(pings.append)
        return b"".join(map(reader.feed, pieces)), pings, reader.close_code

    pieces = data.split(CUT)
    outcome = decode(pieces)
    assert outcome == decode([b"".join(pieces)])
    other, payload = FrameProtocol(client=False, extensions=[]), b""
    other.receive_bytes(b"".join(pieces))
    with contextlib.suppress(ParseFailed):
        for frame in other.received_frames():
            if frame.opcode in (Opcode.TEXT, Opcode.CLOSE):
                break
            if frame.opcode is Opcode.BINARY:
                payload += frame.payload
    assert outcome[0] == payload


class _Tracebacks(logging.Handler):
    def __init__(self):
        super().__init__()
        self.errors = []

    def emit(self, record):
        self.errors += [failure.exc_info[1] for failure in failures([record])]


@contextlib.contextmanager
def no_tracebacks():
    log, heard = logging.getLogger("zlink"), _Tracebacks()
    log.addHandler(heard)
    try:
        yield
    finally:
        log.removeHandler(heard)
    if heard.errors:
        raise heard.errors[0]


async def settle(seconds=0):
    await trio.testing.wait_all_tasks_blocked()
    if seconds:
        trio.lowlevel.current_clock().jump(seconds)
        await trio.testing.wait_all_tasks_blocked()


@contextlib.asynccontextmanager
async def hosts(*configurers):
    clock = trio.lowlevel.current_clock()
    clock.autojump_threshold = 0
    async with cluster(configurers[0], nodes=0) as running:
        for configure in configurers:
            await running.add_node(configure)
        clock.autojump_threshold = inf
        yield running.nodes
        clock.autojump_threshold = 0


async def converse(node, port, data):
    """Send the input, close that half, and give all that comes back before the server closes."""
    sock, _ = await node._network.connect("", port)
    heard = b""
    with no_tracebacks():
        for piece in data.split(CUT):
            with contextlib.suppress(OSError):
                sock.send(piece)
            await settle()
        sock.shutdown(0)
        for waits in itertools.count():
            assert waits < 40, "the connection outlived its client"
            await settle(waits and 0.5)
            try:
                while more := sock.recv(1 << 20):
                    heard += more
            except BlockingIOError:
                continue
            except OSError:
                pass
            sock.close()
            return heard


def _read_with_h11(data):
    while data:
        reader, body = h11.Connection(h11.SERVER), b""
        reader.receive_data(data.lstrip(b"\r\n"))
        while not isinstance(event := reader.next_event(), h11.EndOfMessage):
            assert isinstance(event, h11.Request | h11.Data), "h11 reads on"
            body += getattr(event, "data", b"")
        yield body
        data = reader.trailing_data[0]


def _read_with_llhttp(data):
    """The bodies of the requests that it takes. It stops at the first that it will not."""

    class Bodies(list):
        body = b""

        def on_body(self, part):
            self.body += part

        def on_message_complete(self):
            if not parser.should_upgrade():
                self.append(self.body)
            self.body = b""

    parser = httptools.HttpRequestParser(bodies := Bodies())
    with contextlib.suppress(httptools.HttpParserError, httptools.HttpParserUpgrade):
        parser.feed_data(data)
    return bodies


@contextlib.asynccontextmanager
async def http():
    """A server on each parser answers alike, and ends each request where h11 and llhttp do."""
    bodies = []

    class Witness:
        def before(self, context: zl.HttpContext) -> None:
            bodies.append(context.request.body)

    async def raw(request: zl.HttpRequest) -> zl.HttpResponse:
        parts = request.path, request.route_values, request.query_values, request.cookies
        text = repr((*parts, dict(request.headers), request.client_address, request.scheme))
        return zl.HttpResponse(200, text.encode() + request.body, "text/plain")

    async def typed(request: game.Deposit) -> game.Deposit:
        return request

    def server(parser):
        def configure(options):
            http = options.http().listen(80).parser(parser).use(Witness)
            http.limits(max_header_bytes=512, max_body_bytes=256).trust_proxies("127.0.0.1")
            http.map_get("/r/{name}", raw).map_post("/r/{name}", raw)
            http.map_post("/t/{wallet}", typed).map_content("/", b"page", "text/html")

        return configure

    async def check(data):
        outcomes = []
        for node in nodes:
            bodies.clear()
            heard = await converse(node, 80, data)
            outcomes.append(
                (re.sub(rb"(?i)\r\n(date|x-correlation-id): .*", b"", heard), [*bodies])
            )
        assert outcomes[0] == outcomes[1]
        sent = data.replace(CUT, b"")
        if not re.search(rb"[\x80-\xff]", sent):  # We take such bytes in a target; they do not.
            assert bodies == list(itertools.islice(_read_with_h11(sent), len(bodies)))
            assert all(a == b for a, b in zip(bodies, _read_with_llhttp(sent), strict=False))

    async with hosts(server("h11"), server("httptools")) as nodes:
        yield check


def small_game(options):
    game.declare(options, port=80, durable=False, max_payload_bytes=4096)


@contextlib.asynccontextmanager
async def sessions():
    """The first byte picks TCP, WebSocket or ``map_stream``. The session ends with its client."""

    async def check(data):
        await converse(node, 80 + sum(data[:1]) % 3, data[1:])
        await settle(0.01)
        assert node.get(zl.StreamRuntime).session_count() == 0

    async with hosts(small_game) as (node,):
        yield check


@contextlib.asynccontextmanager
async def links():
    """A peer says a good hello, or with an odd first byte its own, and then anything."""

    async def check(data):
        endpoint = parse_endpoint(node.get(zl.RouteMeshRuntime).status("game").endpoint, ["tcp"])
        settings = node._transport.fabric.listener(endpoint.port).settings
        messages = data[1:].split(CUT)
        if sum(data[:1]) % 2 == 0:
            messages.insert(0, _hello(node._options._locations.store_id))
        with no_tracebacks():
            async with MemoryTransport(node._transport.fabric).open(settings) as sock:
                connection = await sock.dial(endpoint)
                for message in filter(None, messages):
                    connection.send(message)
                    await settle()
            await settle(0.05)
        assert node.alive
        assert await node.get(zl.ChannelClient).request("near", game.Echo("hi")) == "hi"

    async with hosts(small_game) as (node,):
        yield check


def _hello(store_id):
    limits = 1 << 20, 100, 1 << 20
    return mesh_wire.Hello("mesh", "game", "z", "host", store_id, "", *limits, {}).encode()


def _frame(op, head, body=b"", number=1):
    return mesh_wire.pack_header(op, number, 5.0, len(head), len(body)) + head + body


def _masked(data):
    return websocket.binary_message(data, bytes(4))


_GAME = [
    packet("Login", {"name": "a"}, 1) + CUT + packet("Play", None, 2) + packet("Move", None, 3),
    packet("Echo", {"text": "a" * 99}, 1, compress=True, metadata={"k": "v"}) + wire.PING,
    wire.encode_closing(wire.CloseReason.ClientClose, "bye"),
]
_WEBSOCKET = [
    *map(_masked, _GAME),
    b"\x89\x80abcd\x02\x81abcdx\x80\x80abcd\x88\x82\0\0\0\0\x03\xe8",
]
_CHUNKED = request("POST /r/a", "Transfer-Encoding: chunked")
_CALL = b'["near","Echo","application/json",0]'
_LETTER = b'[1,"spot/page/a","Visit","application/json","page",{"type":"page","new":true},"s",true]'


def _letter(verb, stay, place=False):
    args = {"type": "page", "new": True}
    head = [verb, "spot/page/loop", "Visit", "application/json", "page", args, stay, place]
    return _frame(64, json.dumps(head).encode(), b'{"page":"a"}')


# Each of two stays is left with a forwarder that points to the other.
_LOOP = [_letter(1, "s", True), _letter(1, "t"), _letter(9, "s")]
_LOOP += [_letter(1, "t", True), _letter(1, "s"), _letter(9, "t"), _letter(1, "s")]

SEEDS = {
    frames: _GAME,
    websocket_frames: [*_WEBSOCKET, _masked(bytes(500))],
    http: [
        request("GET /r/%41?a=1&b=%20", "Cookie: a=b", "X-Forwarded-For: 10.0.0.1") * 2,
        request("POST /t/a?amount=2", "Content-Type: application/json", body=b'{"amount":1}'),
        request("POST /r/a", "Expect: 100-continue", body=b"abc") + CUT + request("HEAD /"),
        _CHUNKED + b"3;x=y\r\nabc\r\n" + CUT + b"0\r\nA: b\r\n\r\n" + request("GET /r/b"),
        _CHUNKED + b"1;x\r\na\r\n0\r\n\r\n" + _CHUNKED + b"0\r\n\r\n",
        b"GET http://a/ HTTP/1.0\r\nConnection: keep-alive\r\nIf-None-Match: *\r\n\r\n" * 2,
    ],
    sessions: [
        *(b"\1" + data for data in _GAME),
        *(b"\2" + head("ws://a/?a=b", Origin="http://a") + data for data in _WEBSOCKET),
        b"\0" + head("ws://a/stream") + _WEBSOCKET[0],
    ],
    tampering: [bytes([frame, 0, 0]) for frame in range(0, 120, 10)],
    links: [
        b"\1" + _hello("other") + CUT + _frame(mesh_wire.PING, b""),
        b"\0" + _frame(mesh_wire.CHANNEL, _CALL + b'\n[{"k":"v"},{},"",""]', b'{"text":"a"}'),
        b"\0" + _frame(mesh_wire.CHANNEL + 128, _CALL) + CUT + b'{"text":"a"}',
        b"\0" + _frame(mesh_wire.FACTS, b'[{"channels":{"near":1},"draining":true,"objects":{}}]'),
        b"\0" + _frame(mesh_wire.CREDIT, b'["objects",1,1]') + _frame(mesh_wire.BYE, b'["a","b"]'),
        b"\0" + _frame(mesh_wire.ERROR, b'[1,true,"a","b"]'),
        b"\0" + _frame(64, _LETTER, b'{"page":"a"}'),
        b"\0" + CUT.join(_LOOP),
        *(b"\0" + _frame(op, b'["spot/page/a","s"]') for op in range(65, 79)),
    ],
}
