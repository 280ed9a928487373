"""Reads a request's body. Both parsers share this, so they agree on where a request ends."""

from __future__ import annotations

import io
import re
from typing import Self

import attrs
import trio

from zlink_trio.contracts import ProtocolError
from zlink_trio.http.errors import HttpError
from zlink_trio.http.limits import Limits
from zlink_trio.net.connection import READ_SIZE, Connection

# RFC 9112 7.1. h11's own patterns for these take quadratic time over a long run of blanks.
_TEXT = rb"[\t -~\x80-\xff]*+"
_NOT_FRAMING = rb"(?i)(?!content-length:|transfer-encoding:)"
_chunk_start = re.compile(rb"([0-9A-Fa-f]{1,20})(?:;%b|[ \t]*+)\r\n" % _TEXT).fullmatch
_is_trailer = re.compile(_NOT_FRAMING + rb"[-!#$%&'*+.^_`|~\w]++:" + _TEXT + rb"\r\n").fullmatch
_LINES_PER_PASS = 128


def too_large(limit: int) -> HttpError:
    return HttpError(413, f"the request body is larger than {limit} bytes")


@attrs.define
class Uploads:
    """How much all the bodies that are still arriving may hold, and how much they do."""

    limit: int
    held: int = 0


class Upload:
    """One body. Each read starts with the bytes at hand, and also gives those after the body."""

    __slots__ = ("_body", "_connection", "_counted", "_lines", "_uploads")

    def __init__(self, connection: Connection, uploads: Uploads) -> None:
        self._connection = connection
        self._uploads = uploads
        self._body = io.BytesIO()
        self._counted = self._lines = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._uploads.held -= self._counted
        self._body.close()  # The traceback of a refusal must not keep it.

    async def read_sized(self, data: bytes, missing: int) -> tuple[bytes, bytes]:
        while len(data) < missing:
            missing -= self._body.write(data)
            data = await self._more(min(missing, 4 * READ_SIZE))
        self._body.write(data[:missing])
        return self._body.getvalue(), data[missing:]

    async def read_chunked(self, data: bytes, limits: Limits) -> tuple[bytes, bytes]:
        """Extensions and trailers are dropped."""
        buffer = bytearray(data)
        while True:
            if not (start := _chunk_start(await self._line(buffer, limits.max_header_bytes))):
                raise ProtocolError("a chunk must begin with its size in hexadecimal, and CRLF")
            if not (missing := int(start[1], 16)):
                break
            if self._body.tell() + missing > limits.max_body_bytes:
                raise too_large(limits.max_body_bytes)
            while len(buffer) < missing + 2:
                missing -= self._body.write(_cut(buffer, missing))
                buffer += await self._more(READ_SIZE)
            self._body.write(_cut(buffer, missing))
            if _cut(buffer, 2) != b"\r\n":
                raise ProtocolError("a chunk must end with CRLF")
        room = limits.max_header_bytes
        while (line := await self._line(buffer, room)) != b"\r\n":
            if not _is_trailer(line):
                raise ProtocolError("a chunked body must end with its trailers, if any, and CRLF")
            room -= len(line)
        return self._body.getvalue(), bytes(buffer)

    async def _line(self, buffer: bytearray, limit: int) -> bytearray:
        self._lines += 1
        if self._lines % _LINES_PER_PASS == 0:
            await trio.lowlevel.checkpoint()
        seen = 0
        while (end := buffer.find(b"\n", seen, limit)) < 0:
            if (seen := len(buffer)) >= limit:
                raise HttpError(431, "a chunk's extensions or the trailers are too large")
            buffer += await self._more(READ_SIZE)
        return _cut(buffer, end + 1)

    async def _more(self, size: int) -> bytes:
        """Only a body that waits is counted, so slow uploads never keep out a small one."""
        uploads, grown = self._uploads, self._body.tell() - self._counted
        if uploads.held + grown > uploads.limit:
            raise HttpError(503, "too many request bodies are arriving", error="capacity_exceeded")
        uploads.held += grown
        self._counted += grown
        if data := await self._connection.receive(size):
            return data
        raise ProtocolError("the request ended before its body was complete")


def _cut(buffer: bytearray, size: int) -> bytearray:
    part = buffer[:size]
    del buffer[:size]
    return part
