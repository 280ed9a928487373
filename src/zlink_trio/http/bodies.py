"""Reads a request's body. Both parsers share this, so they agree on where a request ends."""

from __future__ import annotations

import io

import h11
import trio

from zlink_trio.contracts import ProtocolError
from zlink_trio.http.errors import HttpError
from zlink_trio.http.heads import refusal_of
from zlink_trio.net.connection import READ_SIZE, Connection

_CHUNKED_HEAD = b"POST / HTTP/1.1\r\nHost: -\r\nTransfer-Encoding: chunked\r\n\r\n"
_CHUNKS_PER_PASS = 64


def too_large(limit: int) -> HttpError:
    return HttpError(413, f"the request body is larger than {limit} bytes")


async def read_sized(connection: Connection, start: bytes, size: int) -> tuple[bytes, bytes]:
    """The body that begins with ``start``, and what came after it."""
    body = io.BytesIO()
    missing = size
    data = start
    while len(data) < missing:
        missing -= body.write(data)
        data = await _more(connection, min(missing, 4 * READ_SIZE))
    body.write(data[:missing])
    return body.getvalue(), data[missing:]


async def read_chunked(
    connection: Connection, start: bytes, limit: int, line_limit: int
) -> tuple[bytes, bytes]:
    """The same for a chunked body. Trailers are dropped."""
    reader = h11.Connection(h11.SERVER, max_incomplete_event_size=line_limit)
    reader.receive_data(_CHUNKED_HEAD + start)
    body = io.BytesIO()
    recent = start
    while True:
        for _ in range(_CHUNKS_PER_PASS):
            try:
                event = reader.next_event()
            except h11.RemoteProtocolError as error:
                raise refusal_of(error) from None
            if event is h11.NEED_DATA:
                data = await _more(connection, READ_SIZE)
                reader.receive_data(data)
                recent = recent[-3:] + data
            elif isinstance(event, h11.EndOfMessage):
                rest = reader.trailing_data[0]
                # h11 also ends at a bare LF, where a proxy in front of us may read on.
                if not recent.endswith(b"\r\n\r\n", 0, len(recent) - len(rest)):
                    raise ProtocolError("a chunked body must end with CRLF")
                return body.getvalue(), rest
            elif isinstance(event, h11.Data):
                if body.tell() + len(event.data) > limit:
                    raise too_large(limit)
                body.write(event.data)
        await trio.lowlevel.checkpoint()


async def _more(connection: Connection, size: int) -> bytes:
    if data := await connection.receive(size):
        return data
    raise ProtocolError("the request ended before its body was complete")
