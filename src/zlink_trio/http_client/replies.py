"""What a server answered, read within a size limit."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Self, TypeVar

import attrs
import h11
import httpx
import trio

from zlink_trio.contracts import (
    CapacityExceeded,
    DeadlineExceeded,
    FrameworkError,
    InternalFailure,
    ProtocolError,
    Unavailable,
)

Kind = TypeVar("Kind", bound=FrameworkError)

_INFLATED_CHUNK = 256 * 1024


@attrs.frozen
class HttpReply:
    """A whole response, decompressed. Header names match in any letter case."""

    status: int
    headers: Mapping[str, str]
    body: bytes = attrs.field(repr=False)

    @property
    def text(self) -> str:
        """The body in the charset that the server named, or UTF-8."""
        content_type = [(b"content-type", self.headers.get("content-type", "").encode())]
        return httpx.Response(200, headers=content_type, content=self.body).text


class HttpStatusError(InternalFailure):
    """A typed call was answered with a status other than 2xx. ``reply`` keeps the answer.

    If it escapes a handler, the handler's caller learns the status and nothing of the body.
    """

    def __init__(self, reply: HttpReply, detail: str) -> None:
        message = f"an HTTP call was answered with status {reply.status}"
        super().__init__(message, detail=detail, may_have_run=True)
        self.reply = reply
        self.status = reply.status
        self.body = reply.body


@attrs.define
class Call:
    """One call across all its attempts and redirects."""

    label: str
    deadline: float
    may_have_run: bool = False

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Wait no longer than the deadline, and give httpx's errors their kind."""
        try:
            with trio.move_on_at(self.deadline) as scope:
                yield
        except (httpx.LocalProtocolError, h11.LocalProtocolError) as error:
            raise self.error(ProtocolError, "an HTTP request is malformed") from error
        except httpx.TransportError as error:
            raise self.error(Unavailable, "an HTTP call failed on the network", error) from error
        if scope.cancelled_caught:
            raise self.error(DeadlineExceeded, "an HTTP call timed out")

    def error(self, kind: type[Kind], message: str, cause: Exception | None = None) -> Kind:
        detail = f"{self.label}: {_innermost(cause)!r}" if cause else self.label
        return kind(message, detail=detail, may_have_run=self.may_have_run)


def _innermost(error: BaseException) -> BaseException:
    """httpx often wraps the error that says what happened in one that says nothing."""
    while not str(error) and (inner := error.__cause__ or error.__context__):
        error = inner
    return error


class Download:
    """A response whose body is still arriving: ``async for chunk in download``."""

    def __init__(self, response: httpx.Response, call: Call, limit: int) -> None:
        self.status = response.status_code
        self._response = response
        self._call = call
        self._limit = limit
        self._size = 0
        self._chunks: AsyncIterator[bytes] = response.aiter_raw()
        self._inflater: zlib._Decompress | None = None
        self._compressed = b""
        headers = response.headers.copy()
        self._encoding = headers.pop("content-encoding", "").strip().lower() or "identity"
        if self._encoding != "identity":
            headers.pop("content-length", None)
        self.headers: Mapping[str, str] = headers

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        with self._call.step():
            while not (chunk := await self._next()):
                pass
        self._size += len(chunk)
        if self._size > self._limit:
            message = f"an HTTP response is larger than {self._limit} bytes"
            raise self._call.error(CapacityExceeded, message)
        return chunk

    async def read(self) -> HttpReply:
        """The rest of the body."""
        body = bytearray()
        async for chunk in self:
            body += chunk
        return HttpReply(self.status, self.headers, bytes(body))

    async def _next(self) -> bytes:
        if self._encoding == "identity":
            return await anext(self._chunks)
        # httpx would inflate all that arrives at once, a thousand times its size at worst.
        await trio.lowlevel.checkpoint()
        try:
            if chunk := self._inflate():
                return chunk
        except zlib.error as error:
            raise self._undecodable() from error
        try:
            self._compressed += await anext(self._chunks)
        except StopAsyncIteration:
            if self._compressed or (self._inflater and not self._inflater.eof):
                raise self._undecodable() from None
            raise
        return b""

    def _inflate(self) -> bytes:
        chunk = b""
        while not chunk:
            if self._inflater is None or self._inflater.eof:
                if len(self._compressed) < 2:
                    break
                self._inflater = zlib.decompressobj(self._window_bits())
            inflater = self._inflater
            chunk = inflater.decompress(self._compressed, _INFLATED_CHUNK)
            self._compressed = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            if not inflater.eof:
                break
        return chunk

    def _window_bits(self) -> int:
        if self._encoding in ("gzip", "x-gzip"):
            return zlib.MAX_WBITS | 16
        if self._encoding != "deflate":
            raise self._undecodable()
        # Servers send "deflate" both with and without the header of RFC 1950.
        head = int.from_bytes(self._compressed[:2])
        return zlib.MAX_WBITS if head >> 8 & 15 == 8 and head % 31 == 0 else -zlib.MAX_WBITS

    def _undecodable(self) -> ProtocolError:
        message = f"an HTTP response cannot be decoded as {self._encoding[:40]!r}"
        return self._call.error(ProtocolError, message)

    async def aclose(self) -> None:
        # httpx nests async generators and closes only the outermost. A cancellation ends them all.
        with trio.CancelScope() as scope, contextlib.suppress(httpx.HTTPError, httpx.StreamError):
            scope.cancel()
            async for _ in self._chunks:
                pass
        with trio.move_on_after(1, shield=True):
            await self._response.aclose()
