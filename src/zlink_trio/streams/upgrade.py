"""The opening handshake of a WebSocket (RFC 6455, section 4.2), and the Origin check."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from urllib.parse import urlsplit

from zlink_trio.contracts import ConfigurationError, FrameworkError, ProtocolError, Rejected
from zlink_trio.http.errors import PHRASES, HttpError, describe_failure
from zlink_trio.http.heads import parse_with_h11, read_head
from zlink_trio.http.proxies import Client, IpNetwork
from zlink_trio.http.request import HttpRequest
from zlink_trio.net.connection import Connection
from zlink_trio.wire.websocket import accept_key

MAX_HEAD_BYTES = 64 * 1024

_is_key = re.compile(r"[A-Za-z0-9+/]{22}==").fullmatch
_DEFAULT_PORTS = {"http": 80, "https": 443}
# A middleware's own of these would contradict the handshake, or the frames that follow it.
_OURS = re.compile(r"connection|upgrade|content-.*|transfer-encoding|sec-websocket-(accept|ext.*)")


class Origins:
    """The pages whose scripts may connect, besides those of the server's own host name.

    Browsers send cookies with a WebSocket from any site, and leave the check to the server.
    """

    def __init__(self, origins: Iterable[str]) -> None:
        if isinstance(origins, str):
            raise ConfigurationError(f"origins must be a list, such as [{origins!r}]")
        self._allowed: set[object] = set()
        for text in origins:
            origin = text if text in ("*", "null") else _parse_origin(str(text))
            if origin is None or (text != "*" and "*" in text):
                raise ConfigurationError(
                    f"origin {text!r} must be written as scheme://host[:port], or be '*' for any"
                )
            self._allowed.add(origin)

    def check(self, request: HttpRequest) -> None:
        text = request.headers.get("origin")
        if text is None or "*" in self._allowed or text in self._allowed:
            return
        origin = _parse_origin(text)
        own = _parse_origin(f"http://{request.headers['host']}")
        if not (origin in self._allowed or (origin and own and origin[1] == own[1])):
            raise Rejected(f"the origin {text[:200]!r} is not among the stream node's origins")


def _parse_origin(text: str) -> tuple[str, str, int | None] | None:
    try:
        parts = urlsplit(text.strip())
        port = parts.port or _DEFAULT_PORTS.get(parts.scheme)
        host = (parts.hostname or "").encode("idna").decode()
    except ValueError:
        return None
    bare = parts.path in ("", "/") and not (parts.query or parts.fragment or "@" in parts.netloc)
    return (parts.scheme, host, port) if parts.scheme and host and bare else None


def acceptance(request: HttpRequest, origins: Origins) -> bytes:
    """The 101 response, unless ``HttpError`` or ``FrameworkError`` says why there is none."""
    headers = request.headers
    if request.method != "GET" or "websocket" not in _tokens(headers.get("upgrade", "")):
        raise HttpError(426, "this endpoint takes only WebSocket", headers={"Upgrade": "websocket"})
    if "upgrade" not in _tokens(headers.get("connection", "")) or "host" not in headers:
        raise ProtocolError("a WebSocket handshake needs 'Connection: Upgrade' and a Host")
    if headers.get("sec-websocket-version") != "13":
        spoken = {"Sec-WebSocket-Version": "13"}
        raise HttpError(426, "only WebSocket version 13 is spoken here", headers=spoken)
    if not _is_key(key := headers.get("sec-websocket-key", "")):
        raise ProtocolError("Sec-WebSocket-Key must be 16 bytes in base64")
    origins.check(request)
    _ = request.query_values  # One that is not UTF-8 fails here, not in the session's code.
    added = {} if request._context is None else request._context.response_headers._lines
    return (
        b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        b"Sec-WebSocket-Accept: %b\r\n%b\r\n"
    ) % (
        accept_key(key.encode()),
        b"".join(line for name, line in added.items() if not _OURS.fullmatch(name)),
    )


def _tokens(value: str) -> list[str]:
    return [token.strip() for token in value.lower().split(",")]


async def read_request(connection: Connection, proxies: Sequence[IpNetwork]) -> HttpRequest:
    """Read a request's head, and leave what follows it unread."""
    head, rest = await read_head(connection, await connection.receive(), MAX_HEAD_BYTES)
    if not head:
        raise ProtocolError("the client left without a handshake")
    method, target, modern, fields = parse_with_h11(head)
    if not modern:
        raise ProtocolError("a WebSocket handshake needs HTTP/1.1")
    connection.unread(rest)
    return HttpRequest(method, target, fields, Client(connection.peer, connection.secure, proxies))


def refusal(error: HttpError | FrameworkError) -> bytes:
    """The response that turns a handshake down, in the form of the HTTP server's errors."""
    status, body = describe_failure(error)
    lines = error.headers._lines.values() if isinstance(error, HttpError) else ()
    return (
        b"HTTP/1.1 %d %b\r\nConnection: close\r\nContent-Type: application/json\r\n"
        b"Content-Length: %d\r\n%b\r\n%b"
    ) % (status, PHRASES.get(status, "").encode(), len(body), b"".join(lines), body)
