"""Responses as bytes."""

from __future__ import annotations

import time
from email.utils import formatdate
from math import inf

from zlink_trio.http.context import HttpContext
from zlink_trio.http.errors import PHRASES

CLOSE = b"Connection: close\r\n"
KEEP_ALIVE = b"Connection: keep-alive\r\n"
CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"

PLAIN_REPLY = (
    b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n"
    b"X-Correlation-Id: %b\r\n%b\r\n%b"
)
"""The usual reply. It takes the length, the correlation id, the date's line and the body."""

_STATUS_LINES = {
    status: f"HTTP/1.1 {status} {PHRASES.get(status, '')}\r\n".encode()
    for status in range(200, 600)
}
_FRAMING = frozenset({"connection", "content-length", "transfer-encoding"})


class DateLine:
    """The ``Date`` header, formatted once a second."""

    __slots__ = ("line", "stale_at")

    def __init__(self) -> None:
        self.line = b""
        self.stale_at = -inf

    def at(self, now: float) -> bytes:
        if now >= self.stale_at:
            wall = time.time()
            self.line = f"Date: {formatdate(wall, usegmt=True)}\r\n".encode()
            self.stale_at = now + 1 - wall % 1
        return self.line


def render(context: HttpContext, date: bytes, connection: bytes) -> bytes:
    """The application's headers win over ours, except those that frame the message."""
    status, body = context._status, context._body or b""
    own = context.response_headers._lines
    parts = [_STATUS_LINES[status], connection]
    if status in (204, 304):
        body = b""
    else:
        if "content-type" not in own:
            parts.append(context._type_line)
        parts.append(b"Content-Length: %d\r\n" % len(body))
    if "x-correlation-id" not in own:
        parts.append(b"X-Correlation-Id: %b\r\n" % context.request.correlation_id.encode())
    if "date" not in own:
        parts.append(date)
    if own:
        parts += [line for name, line in own.items() if name not in _FRAMING]
    parts += (b"\r\n", b"" if context.request.method == "HEAD" else body)
    return b"".join(parts)
