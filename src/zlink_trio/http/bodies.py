"""Reads a request's body. Both parsers share this, so they agree on where a request ends."""

from __future__ import annotations

import io
from typing import Self

import attrs
import h11
import trio

from zlink_trio.contracts import ProtocolError
from zlink_trio.http.errors import HttpError
from zlink_trio.http.heads import refusal_of
from zlink_trio.http.limits import Limits
from zlink_trio.net.connection import READ_SIZE, Connection

_CHUNKED_HEAD = b"POST / HTTP/1.1\r\nHost: -\r\nTransfer-Encoding: chunked\r\n\r\n"
_CHUNKS_PER_PASS = 64


def too_large(limit: int) -> HttpError:
    return HttpError(413, f"the request body is larger than {limit} bytes")


@attrs.define
class Uploads:
    """How much all the bodies that are still arriving may hold, and how much they do."""

    limit: int
    held: int = 0


class Upload:
    """One body. Each read starts with the bytes at hand, and also gives those after the body."""

    __slots__ = ("_body", "_connection", "_counted", "_uploads")

    def __init__(self, connection: Connection, uploads: Uploads) -> None:
        self._connection = connection
        self._uploads = uploads
        self._body = io.BytesIO()
        self._counted = 0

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

    async def read_chunked(self, recent: bytes, limits: Limits) -> tuple[bytes, bytes]:
        """Trailers are dropped."""
        reader = h11.Connection(h11.SERVER, max_incomplete_event_size=limits.max_header_bytes)
        reader.receive_data(_CHUNKED_HEAD + recent)
        while True:
            for _ in range(_CHUNKS_PER_PASS):
                try:
                    event = reader.next_event()
                except h11.RemoteProtocolError as error:
                    raise refusal_of(error) from None
                if event is h11.NEED_DATA:
                    recent = recent[-3:]
                    reader.receive_data(data := await self._more(READ_SIZE))
                    recent += data
                elif isinstance(event, h11.EndOfMessage):
                    rest = reader.trailing_data[0]
                    # h11 also ends at a bare LF, where a proxy in front of us may read on.
                    if not recent.endswith(b"\r\n\r\n", 0, len(recent) - len(rest)):
                        raise ProtocolError("a chunked body must end with CRLF")
                    return self._body.getvalue(), rest
                elif isinstance(event, h11.Data):
                    if self._body.tell() + len(event.data) > limits.max_body_bytes:
                        raise too_large(limits.max_body_bytes)
                    self._body.write(event.data)
            await trio.lowlevel.checkpoint()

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
