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
    b"X-Correlation-Id: %b\r\n%b%b\r\n%b"
)
"""The usual reply: its length, correlation id, ``Date`` and ``Connection`` lines, and body."""

_STATUS_LINES = {
    status: f"HTTP/1.1 {status} {PHRASES.get(status, '')}\r\n".encode()
    for status in range(200, 600)
}
_ID_LINE = b"X-Correlation-Id: %b\r\n"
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
    status, request = context._status, context.request
    own = context.response_headers._lines
    if not _FRAMING.isdisjoint(own):
        own = {name: line for name, line in own.items() if name not in _FRAMING}
    body = type_line = length_line = b""
    if status != 204 and status != 304:
        body, type_line = context._body or b"", context._type_line
        length_line = b"Content-Length: %d\r\n" % len(body)
    parts = (
        _STATUS_LINES[status],
        connection,
        b"" if "content-type" in own else type_line,
        length_line,
        b"" if "x-correlation-id" in own else _ID_LINE % request.correlation_id.encode(),
        b"" if "date" in own else date,
        *own.values(),
        b"\r\n",
        b"" if request.method == "HEAD" else body,
    )
    return b"".join(parts)
