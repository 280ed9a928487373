"""Cuts one connection's input into requests."""

from __future__ import annotations

import enum
import random
import re
from collections.abc import Callable

from zlink_trio.contracts import ProtocolError
from zlink_trio.http.bodies import Upload, too_large
from zlink_trio.http.errors import HttpError
from zlink_trio.http.heads import read_head
from zlink_trio.http.proxies import Client
from zlink_trio.http.rendering import CLOSE, CONTINUE, KEEP_ALIVE
from zlink_trio.http.request import HttpRequest
from zlink_trio.http.site import Site
from zlink_trio.net.connection import Connection

_is_correlation_id = re.compile(rb"[ -~]{1,128}").fullmatch
_random = random.Random()  # Our own, so that an application's random.seed() repeats no ids.


class Phase(enum.Enum):
    IDLE = enum.auto()
    HEAD = enum.auto()
    BODY = enum.auto()
    HANDLER = enum.auto()
    WRITE = enum.auto()


class RequestReader:
    """Try ``take``, then ``read``. Both raise ``ProtocolError`` or ``HttpError`` for bad input."""

    __slots__ = (
        "_client",
        "_connection",
        "_id_format",
        "_modern",
        "_site",
        "_skipped",
        "buffer",
        "count",
        "persistence",
        "unfinished",
    )

    def __init__(self, site: Site, connection: Connection) -> None:
        self._site = site
        self._connection = connection
        self._client = Client(connection.peer, connection.secure, site.proxies)
        self._id_format = b"%024x%%08x" % _random.getrandbits(96)
        self._modern = True
        self._skipped = 0
        self.buffer = b""
        self.count = 0
        self.persistence = b""  # The Connection header that the last request calls for.
        self.unfinished: HttpRequest | None = None  # Its body is being read.

    def take(self) -> HttpRequest | None:
        """The next request, if all of it is in the buffer and it asks for nothing special."""
        data, limits = self.buffer, self._site.limits
        start = data.find(b"\r\n\r\n") + 4
        if not 4 < start <= limits.max_header_bytes or data[0] in b"\r\n":
            return None
        request = self._parse(data[:start])
        fields = request._fields
        end = start + int(fields.get(b"content-length", 0))
        if (
            end > len(data)
            or end - start > limits.max_body_bytes
            or b"transfer-encoding" in fields
            or b"expect" in fields
        ):
            self.unfinished, self.buffer = request, data[start:]
            return None
        request.body = data[start:end]
        self.buffer = data[end:]
        return request

    async def read(self, expect: Callable[[Phase, float], None]) -> HttpRequest | None:
        """The next request, or ``None`` if none has begun. ``expect`` starts each part's clock."""
        if self.unfinished is None:
            expect(Phase.HEAD, self._site.limits.head_timeout)
            if not (head := await self._read_head()):
                return None
            self.unfinished = self._parse(head)
        expect(Phase.BODY, self._site.limits.body_timeout)
        request = self.unfinished
        request.body, self.buffer = await self._read_body(request)
        self.unfinished = None
        return request

    def stand_in(self) -> HttpRequest:
        """What a refusal answers: the request so far, or an empty one."""
        tag = self._id_format % 0
        return self.unfinished or HttpRequest(b"", b"", {}, self._client, tag.decode())

    def _parse(self, head: bytes) -> HttpRequest:
        method, target, self._modern, fields = self._site.parse(head)
        self.count += 1
        if self._modern and fields.get(b"connection", b"keep-alive") == b"keep-alive":
            self.persistence = b""
        else:
            self.persistence = _persistence(fields.get(b"connection", b""), self._modern)
        tag = fields.get(b"x-correlation-id") or fields.get(b"x-request-id")
        if not (tag and _is_correlation_id(tag)):
            tag = self._id_format % self.count
        return HttpRequest(method, target, fields, self._client, tag.decode())

    async def _read_head(self) -> bytes:
        limit = self._site.limits.max_header_bytes
        data, self.buffer = self.buffer, b""
        # Old clients send an empty line after a body (RFC 9112 2.2). It begins no request.
        if data == b"\r\n" and self._skipped != self.count:
            self._skipped = self.count
            return b""
        head, self.buffer = await read_head(self._connection, data, limit)
        return head

    async def _read_body(self, request: HttpRequest) -> tuple[bytes, bytes]:
        limits, connection, fields = self._site.limits, self._connection, request._fields
        size = int(fields.get(b"content-length", 0))
        chunked = b"transfer-encoding" in fields
        if chunked and b"content-length" in fields:
            raise ProtocolError("a request cannot have both Content-Length and Transfer-Encoding")
        if chunked and not self._modern:
            raise ProtocolError("HTTP/1.0 has no Transfer-Encoding")
        if size > limits.max_body_bytes:
            raise too_large(limits.max_body_bytes)
        if self._modern and b"expect" in fields:
            if fields[b"expect"].lower() != b"100-continue":
                raise HttpError(417, "the only expectation that is met is 100-continue")
            if not self.buffer and (chunked or size):
                connection.send(CONTINUE)
        with Upload(connection, self._site.uploads) as upload:
            if chunked:
                return await upload.read_chunked(self.buffer, limits)
            return await upload.read_sized(self.buffer, size)


def _persistence(connection: bytes, modern: bool) -> bytes:
    options = [option.strip() for option in connection.lower().split(b",")]
    if b"close" in options:
        return CLOSE
    return b"" if modern else KEEP_ALIVE if b"keep-alive" in options else CLOSE
