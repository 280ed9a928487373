"""One connection's requests, one after another.

The session is its own alarm. While it reads, the alarm answers and closes the connection directly;
only a running handler is cancelled. One cancel scope serves every request until that happens.
"""

from __future__ import annotations

import enum
import random
import re

import trio

from zlink_trio.contracts import FrameworkError, ProtocolError, ShuttingDown
from zlink_trio.hosting.flows import correlation_id
from zlink_trio.http.bodies import read_chunked, read_sized, too_large
from zlink_trio.http.context import SWITCHING, HttpContext, context_of
from zlink_trio.http.errors import HttpError
from zlink_trio.http.heads import check_unfinished
from zlink_trio.http.middleware import fail, time_out
from zlink_trio.http.proxies import Client
from zlink_trio.http.rendering import CLOSE, CONTINUE, KEEP_ALIVE, PLAIN_REPLY, render
from zlink_trio.http.request import HttpRequest
from zlink_trio.http.routes import Route
from zlink_trio.http.site import Site
from zlink_trio.net.alarms import Alarm
from zlink_trio.net.connection import Connection

# At a drain, a client that has connected or begun a head gets this long to finish it.
_LAST_CALL_SECONDS = 0.5

_is_correlation_id = re.compile(rb"[ -~]{1,128}").fullmatch
_random = random.Random()


class Phase(enum.Enum):
    IDLE = enum.auto()
    HEAD = enum.auto()
    BODY = enum.auto()
    HANDLER = enum.auto()
    WRITE = enum.auto()


IDLE, HEAD, BODY, HANDLER, WRITE = Phase


class Session(Alarm):
    __slots__ = (
        "_buffer",
        "_client",
        "_count",
        "_id_format",
        "_overdue",
        "_persistence",
        "_phase",
        "_request",
        "_site",
        "_skipped",
        "connection",
        "scope",
        "upgrade",
    )

    scope: trio.CancelScope

    def __init__(self, site: Site, connection: Connection) -> None:
        super().__init__(site.alarms)
        self._site = site
        self.connection = connection
        self._client = Client(connection.peer, connection.secure, site.proxies)
        self._id_format = b"%024x%%08x" % _random.getrandbits(96)
        self._count = 0
        self._buffer = b""
        self._phase = IDLE
        self._request: HttpRequest | None = None
        self._persistence = b""  # The reply's Connection header.
        self._overdue = False
        self._skipped = 0
        self.upgrade: tuple[Route, HttpRequest, bytes] | None = None

    async def run(self) -> None:
        """Serve until the connection is closing, or ``upgrade`` is set."""
        site, connection = self._site, self.connection
        task = trio.lowlevel.current_task()
        try:
            while not connection.closing and self.upgrade is None:
                self._overdue = False
                with trio.CancelScope() as self.scope:
                    while not (connection.closing or self._overdue or self.upgrade):
                        task.context = site.variables.copy()  # In force after the next wait.
                        if connection.unsent:
                            self._phase = WRITE
                            await connection.drained()
                        if self._buffer:  # One pipelined request for each loop pass.
                            await trio.lowlevel.checkpoint()
                        else:
                            self._phase = IDLE
                            limits = site.limits
                            wait = limits.idle_timeout if self._count else limits.head_timeout
                            self.set(site.alarms.now() + wait)
                            site.idle[self] = None
                            if site.draining:
                                self.hurry()
                            self._buffer = await connection.receive()
                            site.idle.pop(self, None)
                            if not self._buffer:
                                return
                        await self._exchange()
        finally:
            site.idle.pop(self, None)
            self.clear()

    def ring(self) -> None:
        limits = self._site.limits
        if self._phase is HANDLER:
            self._overdue = True
            self.scope.cancel()
        elif self._phase is IDLE:
            self.close_if_idle()
        elif self._phase is not WRITE:
            seconds = limits.head_timeout if self._phase is HEAD else limits.body_timeout
            self.refuse(
                ShuttingDown("the server is stopping")
                if self._site.draining
                else HttpError(408, f"the {self._phase.name.lower()} took over {seconds:g} s")
            )

    def close_if_idle(self) -> bool:
        """Close, unless a request has begun to arrive."""
        self._site.idle.pop(self, None)
        if self._phase is not IDLE or self.connection.has_input():
            return False
        self.connection.linger = False
        self.connection.close()
        return True

    def hurry(self) -> None:
        """The server is draining: wait less for what has not arrived."""
        site = self._site
        if self._phase is IDLE and self._count:
            self.close_if_idle()
        elif self._phase in (IDLE, HEAD):
            self.set(min(self.deadline, site.alarms.now() + _LAST_CALL_SECONDS, site.reads_end))
        elif self._phase is BODY:
            self.set(min(self.deadline, site.reads_end))

    def refuse(self, error: HttpError | FrameworkError, request: HttpRequest | None = None) -> None:
        """Answer a request that cannot be read to its end, and so close."""
        if self.connection.closing:
            return
        request = request or self._request
        if request is None:
            request = HttpRequest(b"", b"", {}, self._client, (self._id_format % 0).decode())
        context = HttpContext(request, self._site.router.find(request))
        context._fail(error, error)
        self._persistence = CLOSE
        self._reply(context, self._site.alarms.now())

    async def _exchange(self) -> None:
        """Read the request that begins in the buffer, and answer it."""
        site = self._site
        limits = site.limits
        data = self._buffer
        try:
            end = data.find(b"\r\n\r\n") + 4
            if not 4 < end <= limits.max_header_bytes or data[0] <= 13:
                data, end = await self._read_head(data)
                if not data:
                    return
            method, target, modern, fields = site.parse(data[:end])
            self._count += 1
            tag = fields.get(b"x-correlation-id") or fields.get(b"x-request-id")
            if not (tag and _is_correlation_id(tag)):
                tag = self._id_format % self._count
            request = HttpRequest(method, target, fields, self._client, tag.decode())
            correlation_id.set(request.correlation_id)
            size = int(fields.get(b"content-length", 0))
            if (
                end + size <= len(data)
                and size <= limits.max_body_bytes
                and b"transfer-encoding" not in fields
                and b"expect" not in fields
            ):
                request.body = data[end : end + size]
                self._buffer = data[end + size :]
            else:
                await self._read_body(request, data[end:], size, modern)
        except (HttpError, ProtocolError) as error:
            self.refuse(error)
            return
        finally:
            self._request = None
        if self.connection.closing:
            return
        self._persistence = b""
        if not modern or fields.get(b"connection", b"keep-alive") != b"keep-alive":
            self._persistence = _persistence(fields.get(b"connection", b""), modern)

        route = site.router.find(request)
        observer = site.observer
        span = observer.begin(request, route) if observer.telemetry.tracing else None
        began = site.alarms.now()
        self._phase = HANDLER
        self.set(began + limits.handler_timeout)
        observer.active.value += 1
        try:
            if site.pipeline is not None:
                await site.pipeline.run(context_of(request, route), self)
            else:
                result = await route.invoke(route.bind(request), request, None)
                if (
                    type(result) is route.plain_reply
                    and request._context is None
                    and method != b"HEAD"
                    and not (self._persistence or site.draining or span)
                ):
                    body = route.encode(result)
                    date = site.date.at(began)
                    self.connection.send(PLAIN_REPLY % (len(body), tag, date, body))
                    observer.count(request, route, 200, len(body), began)
                    return
                context_of(request, route)._settle(result)
        except Exception as error:
            fail(context_of(request, route), error, route.name)
        except BaseException as error:
            if self._overdue:
                time_out(context_of(request, route), limits.handler_timeout)
                self._reply(context_of(request, route), began)
            else:
                self.refuse(ShuttingDown("the server stopped", may_have_run=True), request)
            if span:
                span.end(error)
            raise
        finally:
            observer.active.value -= 1
        context = context_of(request, route)
        if route.upgrade is not None and context._status == SWITCHING:
            self.upgrade = (route, request, self._buffer)
            observer.count(request, route, SWITCHING, 0, began)
        else:
            self._reply(context, began)
        if span:
            span.set("http.response.status_code", context._status)
            span.end(context.error if context._status >= 500 else None)

    def _reply(self, context: HttpContext, began: float) -> None:
        site, connection, request = self._site, self.connection, context.request
        asked_to_close = self._persistence is CLOSE
        own = context.response_headers._lines.get("connection", b"")
        persistence = CLOSE if site.draining or b"close" in own.lower() else self._persistence
        connection.send(render(context, site.date.at(began), persistence))
        size = 0 if request.method == "HEAD" else len(context._body or b"")
        site.observer.count(request, context._route, context._status, size, began)
        request._context = None  # They refer to each other; spare the garbage collector.
        if persistence is CLOSE:
            # A client that asked for this, and was read to the end, has nothing more on its way.
            connection.linger = (
                not asked_to_close or self._phase is not HANDLER or bool(self._buffer)
            )
            connection.close()

    async def _read_head(self, start: bytes) -> tuple[bytes, int]:
        """Input that holds a whole head, and where that ends; nothing if no request has begun."""
        limit = self._site.limits.max_header_bytes
        self._expect(HEAD, self._site.limits.head_timeout)
        self._buffer = b""
        # Old clients send an empty line after a body (RFC 9112 2.2). It begins no request.
        if start == b"\r\n" and self._skipped != self._count:
            self._skipped = self._count
            return b"", 0
        head = bytearray()
        data = start
        total = 0
        while data:
            total += len(data)
            seen = len(head)
            head += data if head else data.lstrip(b"\r\n")
            end = head.find(b"\r\n\r\n", max(seen - 3, 0)) + 4
            if 4 < end <= limit:
                return bytes(head), end
            if total > limit:
                raise HttpError(431, f"the request head is larger than {limit} bytes")
            check_unfinished(head, seen)
            data = await self.connection.receive()
        if head:
            raise ProtocolError("the request ended before its head was complete")
        return b"", 0

    async def _read_body(self, request: HttpRequest, start: bytes, size: int, modern: bool) -> None:
        limits, connection, fields = self._site.limits, self.connection, request._fields
        self._request = request
        self._expect(BODY, limits.body_timeout)
        chunked = b"transfer-encoding" in fields
        if chunked and b"content-length" in fields:
            raise ProtocolError("a request cannot have both Content-Length and Transfer-Encoding")
        if chunked and not modern:
            raise ProtocolError("HTTP/1.0 has no Transfer-Encoding")
        if size > limits.max_body_bytes:
            raise too_large(limits.max_body_bytes)
        if modern and b"expect" in fields:
            if fields[b"expect"].lower() != b"100-continue":
                raise HttpError(417, "the only expectation that is met is 100-continue")
            if not start and (chunked or size):
                connection.send(CONTINUE)
        request.body, self._buffer = await (
            read_chunked(connection, start, limits.max_body_bytes, limits.max_header_bytes)
            if chunked
            else read_sized(connection, start, size)
        )

    def _expect(self, phase: Phase, seconds: float) -> None:
        self._phase = phase
        self.set(self._site.alarms.now() + seconds)
        if self._site.draining:
            self.hurry()


def _persistence(connection: bytes, modern: bool) -> bytes:
    options = [option.strip() for option in connection.lower().split(b",")]
    if b"close" in options:
        return CLOSE
    return b"" if modern else KEEP_ALIVE if b"keep-alive" in options else CLOSE
