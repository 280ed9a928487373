"""A server that misbehaves on request, as the real one will not. Its WebSocket is `websockets`'."""

import contextlib
import functools
import json
from pathlib import Path

import trio
from websockets.exceptions import ConnectionClosed
from websockets.trio.server import serve

import zlink_trio as zl
from zlink_trio import connector, wire

SCRIPTS = {
    "/zlink.js": Path(connector.__file__).with_name("zlink.js"),
    "/checks.js": Path(__file__).with_name("checks.js"),
}


def push(name, body, **options):
    return wire.encode_frame(wire.SEND, wire.JSON, name, json.dumps(body).encode(), **options)


class Scripted:
    """Echoes requests, except those named in ``_answer``. ``seen`` has every frame received."""

    def __init__(self):
        self.url = None
        self.seen = []
        self.login_errors = []
        self.reading = True

    def count(self, name):
        return sum(frame.name == name for frame in self.seen)

    async def serve(self, socket):
        decoder, mute = wire.FrameDecoder(), False
        with contextlib.suppress(ConnectionClosed):
            while True:
                decoder.feed(await socket.recv())
                for frame in decoder:
                    self.seen.append(frame)
                    mute = mute or frame.name == "Mute"
                    if frame.name == "Drop":
                        return
                    if frame.name == "Hang up":  # Without waiting for the client to agree.
                        await socket.stream.aclose()
                        return
                    for answer in () if mute else self._answer(frame):
                        await socket.send(answer)
                while not self.reading:
                    await trio.sleep(0.01)

    def _answer(self, frame):
        if frame.name == wire.PING_NAME:
            yield wire.PONG
        elif frame.name == "Say":  # The payload, as it is, in fragments.
            yield [frame.payload[:3], frame.payload[3:]]
        elif frame.name == "FailLogin":
            kind = zl.ErrorKind[json.loads(frame.payload)["code"]]
            self.login_errors.append(zl.FrameworkError.of(kind, "as asked"))
        elif frame.name == "Burst":
            count = json.loads(frame.payload)["count"]
            for start in range(0, count, 1500):
                numbers = range(start, min(start + 1500, count))
                yield b"".join(push("Tick", {"n": n}) for n in numbers)
        if frame.name == "Login" and self.login_errors:
            yield wire.encode_error(self.login_errors.pop(0), frame.sequence)
        elif frame.kind == wire.REQUEST and frame.name != "Never":
            yield wire.encode_frame(
                wire.RESPONSE,
                frame.codec,
                "",
                frame.payload,
                frame.sequence,
                compress=frame.compressed,
            )


def _serve_files(socket, request):
    if "Upgrade" in request.headers:
        return None
    script = SCRIPTS.get(request.path)
    response = socket.respond(200, script.read_text("utf-8") if script else "<!doctype html>")
    del response.headers["Content-Type"]
    response.headers["Content-Type"] = "text/javascript" if script else "text/html"
    return response


async def start_scripted(nursery):
    server = Scripted()
    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    await nursery.start(
        functools.partial(serve, server.serve, listeners=listeners, process_request=_serve_files)
    )
    server.url = f"ws://127.0.0.1:{listeners[0].socket.getsockname()[1]}"
    return server
