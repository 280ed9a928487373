"""Reads a request's head, and has one of the two parsers turn it into its parts.

A parser never sees more than a head: other code finds where the head and the body end, so the two
cannot differ on that. Nor can they differ on what is valid. llhttp takes the usual heads, and h11
has the last word on every other.
"""

from __future__ import annotations

import re
import string
from collections.abc import Callable, Iterable
from typing import TypeAlias
from urllib.parse import quote_from_bytes

import h11

from zlink_trio.contracts import ConfigurationError, ProtocolError
from zlink_trio.http.errors import HttpError
from zlink_trio.net.connection import Connection

Fields: TypeAlias = dict[bytes, bytes]
"""Headers by lower-case name. The values of a repeated one are joined."""

Head: TypeAlias = tuple[bytes, bytes, bool, Fields]
"""Method, target, whether the version is 1.1 rather than 1.0, and headers."""

Parser: TypeAlias = Callable[[bytes], Head]
"""Takes a head with its blank line. Raises ``ProtocolError`` or ``HttpError``."""

# h11 lets these through; a proxy in front of us may read them differently (RFC 9112 2.2, 5.2).
_AMBIGUOUS = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]|\r(?!\n)|(?<!\r)\n|\n[ \t]")
_BARE_LINE_FEED = re.compile(rb"(?<!\r)\n")
_LINE_ENDS = "the lines of a request head must end with CRLF"


def choose_parser(name: str) -> Parser:
    if name not in ("auto", "h11", "httptools"):
        raise ConfigurationError(f"parser {name!r} is unknown; use 'auto', 'h11' or 'httptools'")
    if name == "h11":
        return parse_with_h11
    try:
        from zlink_trio.http.llhttp import LlhttpParser
    except ImportError:
        if name == "auto":
            return parse_with_h11
        raise ConfigurationError(
            "the httptools parser needs an extra: pip install 'zlink-trio[fast]'"
        ) from None
    return LlhttpParser().parse


async def read_head(connection: Connection, data: bytes, limit: int) -> tuple[bytes, bytes]:
    """The head that begins with ``data``, and what came after it. Both are empty if none came."""
    head = bytearray()
    total = 0
    while data:
        total += len(data)
        seen = len(head)
        head += data if head else data.lstrip(b"\r\n")
        end = head.find(b"\r\n\r\n", max(seen - 3, 0)) + 4
        if 4 < end <= limit:
            return bytes(head[:end]), bytes(head[end:])
        if total > limit:
            raise HttpError(431, f"the request head is larger than {limit} bytes")
        if head[:1] == b"\x16":
            raise ProtocolError("this port speaks plain HTTP, not TLS")
        if _BARE_LINE_FEED.search(head, seen):
            raise ProtocolError(_LINE_ENDS)
        data = await connection.receive()
    if head:
        raise ProtocolError("the request ended before its head was complete")
    return b"", b""


def parse_with_h11(head: bytes) -> Head:
    if found := _AMBIGUOUS.search(head):
        if found[0] in b"\r\n":
            raise ProtocolError(_LINE_ENDS)
        trouble = "a control character" if len(found[0]) == 1 else "a folded line"
        raise ProtocolError(f"the request head holds {trouble}")
    if not head.isascii():  # curl sends a query as it was typed.
        line, end, rest = head.partition(b"\r\n")
        method, space, line = line.partition(b" ")
        line = quote_from_bytes(line, safe=string.punctuation + " \t").encode()
        head = method + space + line + end + rest
    reader = h11.Connection(h11.SERVER)
    reader.receive_data(head)
    try:
        request = reader.next_event()
    except h11.RemoteProtocolError as error:
        raise _refusal(error) from None
    assert isinstance(request, h11.Request)
    if request.http_version not in (b"1.1", b"1.0"):
        raise HttpError(505, "only HTTP/1.1 and HTTP/1.0 are spoken here")
    return request.method, request.target, request.http_version == b"1.1", _joined(request.headers)


def _refusal(error: h11.RemoteProtocolError) -> Exception:
    """h11's verdict, without the input that it quotes."""
    cause = re.split(r": b(?:ytearray)?[('\"]", str(error))[0]
    status = error.error_status_hint
    return ProtocolError(cause) if status == 400 else HttpError(status, cause)


def _joined(headers: Iterable[tuple[bytes, bytes]]) -> Fields:
    values: dict[bytes, list[bytes]] = {}
    for name, value in headers:
        values.setdefault(name, []).append(value)
    return {
        name: (b"; " if name == b"cookie" else b", ").join(parts) for name, parts in values.items()
    }
