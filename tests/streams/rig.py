"""Hosts with a stream node, and a client that does nothing unless it is told to."""

import contextlib
import itertools
import json
import socket
from urllib.parse import urlsplit

import trio
from wsproto.frame_protocol import FrameProtocol, Opcode

import zlink_trio as zl
from tests.support.hosts import make_app
from zlink_trio import wire

PATIENCE = 20
WS_HEADERS = {
    "Upgrade": "websocket",
    "Connection": "Upgrade",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "dGhlIHNhbXBsZSBub25jZQ==",
}


def head(url, method="GET", **changes):
    """A WebSocket handshake. A header that is ``None`` is left out."""
    parts = urlsplit(url)
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    changed = {name.replace("_", "-"): value for name, value in changes.items()}
    headers = {"Host": parts.netloc, **WS_HEADERS, **changed}
    lines = [f"{name}: {value}\r\n" for name, value in headers.items() if value is not None]
    return f"{method} {target} HTTP/1.1\r\n{''.join(lines)}\r\n".encode()


def packet(name, value=None, sequence=0, *, codec=wire.JSON, **options):
    payload = value if isinstance(value, bytes) else json.dumps(value or {}).encode()
    kind = wire.REQUEST if sequence else wire.SEND
    return wire.encode_frame(kind, codec, name, payload, sequence, max_payload=1 << 24, **options)


def failures(records):
    """The log records with a traceback, except the warning that a busy machine can cause."""
    return [r for r in records if r.exc_info and r.name != "zlink.runtime.loop"]


def body(frame):
    return json.loads(frame.payload)


class Peer:
    """Its WebSocket framing is wsproto's. It answers pings only while it reads."""

    def __init__(self, stream):
        self.stream = stream
        self.websocket = None
        self.close_code = None
        self.pongs = []
        self.pings = 0
        self.answers_pings = True
        self._decoder = wire.FrameDecoder(1 << 24)
        self._sequences = itertools.count(1)

    async def exchange(self, request):
        """Send an HTTP request, and give the response's status and head."""
        await self.stream.send_all(request)
        data = b""
        with trio.fail_after(PATIENCE):
            while b"\r\n\r\n" not in data:
                more = await self.stream.receive_some()
                assert more, f"closed after {data!r}"
                data += more
        response, _, self.rest = data.partition(b"\r\n\r\n")
        if response.startswith(b"HTTP/1.1 101"):
            self.websocket = FrameProtocol(client=True, extensions=[])
            self._take(self.rest)
        return int(response.split()[1]), response.decode()

    async def write(self, data):
        await self.stream.send_all(self.websocket.send_data(data) if self.websocket else data)

    async def send(self, name, value=None, **options):
        await self.write(packet(name, value, **options))

    async def ask(self, name, value=None, **options):
        """The frame that answers a request. Nothing else may come first."""
        sequence = next(self._sequences)
        await self.send(name, value, sequence=sequence, **options)
        answer = await self.read()
        assert answer is not None
        assert answer.sequence == sequence, answer
        return answer

    async def call(self, name, value=None, **options):
        answer = await self.ask(name, value, **options)
        assert answer.kind == wire.RESPONSE, answer
        return body(answer)

    async def error(self, name, value=None, **options):
        answer = await self.ask(name, value, **options)
        assert answer.kind == wire.ERROR, answer
        return body(answer)["code"], body(answer)["message"]

    async def read(self):
        """The next frame that is no ping, or ``None`` at the end."""
        with trio.fail_after(PATIENCE):
            while True:
                for frame in self._decoder:
                    if frame.name != wire.PING_NAME:
                        return frame
                    self.pings += 1
                    if self.answers_pings:
                        with contextlib.suppress(trio.BrokenResourceError, trio.BusyResourceError):
                            await self.write(wire.PONG)
                try:
                    data = await self.stream.receive_some()
                except trio.BrokenResourceError:
                    return None
                if not data:
                    return None
                self._take(data)

    async def push(self):
        frame = await self.read()
        assert frame.kind == wire.SEND, frame
        return frame.name, body(frame)

    async def closing(self):
        """The reason and text of the closing notice, which must be the next and last frame."""
        frame = await self.read()
        assert frame.name == wire.CLOSING_NAME, frame
        assert await self.read() is None
        await self.aclose()
        return wire.decode_closing(frame.payload)

    async def aclose(self):
        await trio.aclose_forcefully(self.stream)

    def _take(self, data):
        if self.websocket is None:
            self._decoder.feed(data)
            return
        self.websocket.receive_bytes(data)
        for frame in self.websocket.received_frames():
            if frame.opcode is Opcode.CLOSE:
                self.close_code = frame.payload[0]
            elif frame.opcode is Opcode.PONG:
                self.pongs.append(bytes(frame.payload))
            else:
                assert frame.opcode is Opcode.BINARY
                self._decoder.feed(bytes(frame.payload))


async def dial(url, tls=None, *, handshake=True, small_buffer=False):
    parts = urlsplit(url)
    sock = trio.socket.socket()
    if small_buffer:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    try:
        await sock.connect((parts.hostname, parts.port))
    except OSError:
        sock.close()
        raise
    stream = trio.SocketStream(sock)
    if parts.scheme in ("tls", "wss"):
        stream = trio.SSLStream(stream, tls.context, server_hostname=parts.hostname)
    peer = Peer(stream)
    if handshake and parts.scheme in ("ws", "wss"):
        assert (await peer.exchange(head(url)))[0] == 101
    return peer


class Edge:
    def __init__(self, app, tls, closers):
        self.app = app
        self._tls = tls
        self._closers = closers

    def url(self, transport="tcp"):
        """``http`` stands for the WebSocket on the HTTP port."""
        if transport == "http":
            return f"ws://127.0.0.1:{self.app.get(zl.HttpRuntime).port}/stream"
        urls = self.app.get(zl.StreamRuntime).urls()
        return next(url for url in urls if url.startswith(f"{transport}://"))

    @property
    def sessions(self):
        return self.app.get(zl.StreamRuntime).session_count()

    async def dial(self, transport="tcp", suffix="", **options):
        peer = await dial(self.url(transport) + suffix, self._tls, **options)
        self._closers.push_async_callback(peer.aclose)
        return peer


@contextlib.asynccontextmanager
async def serving(session, *configurers, tls=None, prepare=lambda app: None, **settings):
    """A host that serves ``session`` on every transport, TLS only if ``tls`` is given."""
    # A Peer answers pings only while it reads, and a busy machine can keep it from that for long.
    settings.setdefault("heartbeat_timeout", None)

    def configure(options):
        node = options.add_stream_node("edge", **settings).session(session)
        for scheme in ("tcp", "ws", "tls", "wss")[: 4 if tls else 2]:
            node.listen(f"{scheme}://127.0.0.1:0")
        if tls:
            node.configure_tls(certificate_file=tls.pem, private_key_file=tls.pem)
        options.http().listen(0).map_stream("/stream", "edge")

    app = make_app(configure, *configurers)
    prepare(app)
    async with app.running(), contextlib.AsyncExitStack() as closers:
        yield Edge(app, tls, closers)


class Journal(list):
    """What the server's code did. ``gate`` lets a test hold that code up."""

    def __init__(self):
        self.gate = trio.Event()

    def __call__(self, options):
        options.services().add_singleton(Journal, lambda: self)
