"""The least that each product's client must do, on bare sockets, so that load is cheap to make."""

from __future__ import annotations

import json
import os
import socket
import ssl
import struct
import urllib.parse
import urllib.request
from typing import ClassVar

import msgpack

_TEXT, _BINARY, _PONG = 0x81, 0x82, 0x8A
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _masked(data: bytes, first: int = _BINARY) -> bytes:
    size, mask = len(data), os.urandom(4)
    length = bytes([0x80 | size]) if size < 126 else b"\xfe" + size.to_bytes(2)
    return bytes([first]) + length + mask + bytes(b ^ mask[i % 4] for i, b in enumerate(data))


class Client:
    """One connection. ``keepalive`` goes out every ``period``, as from the product's own client."""

    period: ClassVar[float] = 0
    keepalive = b""

    def __init__(self, url: str, tls: ssl.SSLContext | None) -> None:
        address = urllib.parse.urlsplit(url)
        self.scheme, self.netloc = address.scheme, address.netloc
        self.socket = socket.create_connection((address.hostname, address.port), timeout=20)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls is not None:
            self.socket = tls.wrap_socket(self.socket, server_hostname=address.hostname)
        self._seen = b""

    def enter(self, name: str, room: str | None, ticking: bool) -> None:
        """Shake hands, log in, and join ``room`` if there is one."""
        raise NotImplementedError

    def say(self, text: str) -> bytes:
        """The bytes that have ``text`` broadcast to the room."""
        raise NotImplementedError

    def ask(self, text: str) -> bytes:
        """The bytes of a request that is answered with ``text``."""
        raise NotImplementedError

    def _upgrade(self, target: str) -> None:
        self.socket.sendall(
            f"GET {target} HTTP/1.1\r\nHost: {self.netloc}\r\nUpgrade: websocket\r\n"
            "Connection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"
            "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n".encode()
        )
        self._expect(b" 101 ")
        self._expect(b"\r\n\r\n")

    def _expect(self, text: bytes) -> None:
        while text not in self._seen:
            if not (data := self.socket.recv(65536)):
                raise ConnectionError(f"closed before {text!r}, after {self._seen!r}")
            self._seen += data
        self._seen = self._seen.partition(text)[2]


class Zlink(Client):
    period = 1

    def enter(self, name: str, room: str | None, ticking: bool) -> None:
        if self.scheme.startswith("ws"):
            self._upgrade("/stream")
        self.keepalive = self._frame(b"\x05\x00\x00", "$zlink.heartbeat.ping", b"")
        steps = [("Login", {"name": name}), ("Enter", {"room": room, "ticking": ticking})]
        for packet, message in steps[: 1 if room is None else 2]:
            self.socket.sendall(self._request(packet, message))
            self._expect(b"\xf2\x03")

    def say(self, text: str) -> bytes:
        return self._frame(b"\x01\x01\x00", "Say", json.dumps({"text": text}).encode())

    def ask(self, text: str) -> bytes:
        return self._request("Echo", {"text": text})

    def _request(self, name: str, message: object) -> bytes:
        return self._frame(b"\x02\x01\x01" + (1).to_bytes(8), name, json.dumps(message).encode())

    def _frame(self, start: bytes, name: str, payload: bytes) -> bytes:
        header = b"\xf2" + start + bytes([len(name)]) + name.encode()
        frame = struct.pack("!HI", len(header), len(payload)) + header + payload
        return _masked(frame) if self.scheme.startswith("ws") else frame


class Colyseus(Client):
    period = 3
    keepalive = _masked(b"", _PONG)
    _room_ids: ClassVar[dict[str | None, str]] = {}

    def enter(self, name: str, room: str | None, ticking: bool) -> None:
        call = f"joinById/{self._room_ids[room]}" if room in self._room_ids else "create/chat"
        reservation = urllib.request.Request(
            f"http://{self.netloc}/matchmake/{call}",
            json.dumps({"ticking": ticking}).encode(),
            {"Content-Type": "application/json"},
        )
        with _DIRECT.open(reservation) as reply:
            seat = json.load(reply)
        self._room_ids[room] = seat["roomId"]
        self._upgrade(f"/{seat['processId']}/{seat['roomId']}?sessionId={seat['sessionId']}")
        self._expect(b"none")  # The name of its serializer ends JOIN_ROOM.
        self.socket.sendall(_masked(b"\x0a"))

    def say(self, text: str) -> bytes:
        return _masked(b"\x0d" + msgpack.packb("say") + msgpack.packb({"text": text}))


class Websockets(Client):
    def enter(self, name: str, room: str | None, ticking: bool) -> None:
        self._upgrade(f"/{room}/{name}")

    def say(self, text: str) -> bytes:
        return _masked(json.dumps({"text": text}).encode())


class SocketIo(Client):
    def enter(self, name: str, room: str | None, ticking: bool) -> None:
        self._upgrade("/socket.io/?EIO=4&transport=websocket")
        self._expect(b"pingInterval")
        self.socket.sendall(_masked(b"40", _TEXT))
        self._expect(b'40{"sid"')

    def ask(self, text: str) -> bytes:
        return _masked(b"421" + json.dumps(["echo", {"text": text}]).encode(), _TEXT)


CLIENTS = {"zlink": Zlink, "colyseus": Colyseus, "websockets": Websockets, "socketio": SocketIo}
